"""Every private name of torch that anyrnn uses, each with a fallback.

If a name that watching or tracing needs is gone, it is listed in `missing`, and every call takes the reference loop,
which needs none of them. The fallbacks only have to keep that loop right. A name that is `optional` costs one feature.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

missing: list[str] = []


def optional(path: str, fallback: Any = None) -> Any:
    """`path` is a module and a name in it, as in `torch._C:DispatchKey.CPU`."""
    module, _, name = path.partition(":")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return fallback


def _needed(path: str, fallback: Any = None) -> Any:
    found = optional(path, missing)
    if found is missing:
        missing.append(path.replace(":", "."))
        return fallback
    return found


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_: value


# What is in force around a call.
is_tracing: Callable[[], bool] = optional("torch._C:_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
in_autocast_but_mps: Callable[[], bool] = optional("torch._C:_is_any_autocast_enabled", _always(True))
in_transform: Callable[[], bool] = _needed("torch._C:_are_functorch_transforms_active", _always(False))
graph_task_id: Callable[[], int] = optional("torch._C:_current_graph_task_id", _always(-1))
keeps_graph: Callable[[], bool] = optional("torch._C:_autograd._get_current_graph_task_keep_graph", _always(True))
has_storage: Callable[[torch.Tensor], bool] = _needed("torch._C:_has_storage", _always(True))
get_tracing_state = _needed("torch._C:_get_tracing_state")
set_tracing_state = _needed("torch._C:_set_tracing_state")
global_hooks: list[dict[int, Any]] = [
    _needed(f"torch.nn.modules.module:_global_{name}", {})
    for name in ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
]
_needed("torch.autograd.forward_ad:_current_level")
forward_level: Callable[[], Any] = functools.partial(vars(forward_ad).get, "_current_level", -1)
_needed("torch.nn.utils.parametrize:_cache_enabled")

# It takes tuples of sizes and strides, and a dtype. It passes by the dispatcher, and so takes half the time.
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = optional(
    "torch._C:_dynamo.guards._empty_strided_cpu",
    lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device="cpu"),
)

# Modes.
count_function_modes: Callable[[], int] = _needed("torch._C:_len_torch_function_stack", _always(0))
function_mode_at = _needed("torch._C:_get_function_stack_at", _always(None))
push_function_mode = _needed("torch._C:_push_on_torch_function_stack")
pop_function_mode = _needed("torch._C:_pop_torch_function_stack")
count_dispatch_modes: Callable[[], int] = _needed("torch._C:_len_torch_dispatch_stack", _always(0))
dispatch_mode_at = _needed("torch._C:_get_dispatch_stack_at", _always(None))
push_dispatch_mode = _needed("torch._C:_push_on_torch_dispatch_stack")
pop_dispatch_mode = _needed("torch._C:_pop_torch_dispatch_stack")
_dispatch_mode = _needed("torch._C:_get_dispatch_mode")
_FAKE_KEY = _needed("torch._C:_TorchDispatchModeKey.FAKE")
without_torch_function = _needed("torch._C:DisableTorchFunction", contextlib.nullcontext)
without_torch_dispatch = _needed("torch._C:_DisableTorchDispatch", contextlib.nullcontext)
without_dispatch_modes = _needed("torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)
TorchDispatchMode: Any = _needed("torch.utils._python_dispatch:TorchDispatchMode", object)
# Runs one of torch's Python functions so that a function mode sees the ops inside it. Older versions lack it.
redispatch = optional("torch.overrides:redispatch_function")


def around_scripting(context: Callable[[Any], contextlib.AbstractContextManager[None]]) -> None:
    """From now on, torch.jit.script looks at a module inside this context."""
    if (create := optional("torch.jit._recursive:create_script_module")) is None:
        return

    @functools.wraps(create)
    def create_script_module(model: Any, *args: Any, **kwargs: Any) -> Any:
        with context(model):
            return create(model, *args, **kwargs)

    optional("torch.jit:_recursive").create_script_module = create_script_module


# torch.func.
without_functorch = _needed("torch._C:_DisableFuncTorch", contextlib.nullcontext)
transform_stack = _needed("torch._C:_functorch.get_interpreter_stack", _always(None))
push_transform = _needed("torch._C:_functorch.push_dynamic_layer_stack")
pop_transform = _needed("torch._C:_functorch.pop_dynamic_layer_stack")
is_wrapped = _needed("torch._C:_functorch.is_functorch_wrapped_tensor", _always(False))
is_grad_wrapper = _needed("torch._C:_functorch.is_gradtrackingtensor", _always(False))
unwrapped = _needed("torch._C:_functorch.get_unwrapped")
batch_dim_of = _needed("torch._C:_functorch.maybe_get_bdim")
unwrap_batched = _needed("torch._C:_functorch._unwrap_batched")
_vmap_level = _needed("torch._C:_functorch.CVmapInterpreterPtr")
add_batch_dim = _needed("torch._C:_functorch._add_batch_dim")

# Autograd.
sequence_number: Callable[[], int] = _needed("torch.autograd:_get_sequence_nr", _always(0))
current_autograd_node = _needed("torch._C:_current_autograd_node")
set_grad_enabled = _needed("torch._C:_set_grad_enabled")
tracking_views = _needed("torch.autograd.grad_mode:_force_original_view_tracking")
top_saved_tensor_hooks = _needed("torch._C:_autograd._top_saved_tensors_default_hooks", _always(None))
_push_saved_tensor_hooks = _needed("torch._C:_autograd._push_saved_tensors_default_hooks")
_pop_saved_tensor_hooks = _needed("torch._C:_autograd._pop_saved_tensors_default_hooks")

# Tracing.
FakeTensorMode: Any = _needed("torch._subclasses.fake_tensor:FakeTensorMode", object)
FakeTensor: Any = _needed("torch._subclasses.fake_tensor:FakeTensor", ())
FunctionalTensor: Any = _needed("torch._subclasses.functional_tensor:FunctionalTensor", ())
FunctionalTensorMode = _needed("torch._subclasses.functional_tensor:FunctionalTensorMode")
disable_functional_mode = _needed("torch._subclasses.functional_tensor:disable_functional_mode")
decompositions = _needed("torch._decomp:decomposition_table", {})
tree_leaves, tree_map, tree_map_only = (
    _needed(f"torch.utils._pytree:{name}") for name in ("tree_leaves", "tree_map", "tree_map_only")
)
pytree_nodes: dict[type, Any] = optional("torch.utils._pytree:SUPPORTED_NODES", {})
OpOverload: Any = _needed("torch._ops:OpOverload")
COMPOSITE_KEY = _needed("torch._C:DispatchKey.CompositeExplicitAutograd")
CPU_KEY = _needed("torch._C:DispatchKey.CPU")
TO_COPY = _needed("torch:ops.aten._to_copy.default")
is_all_true = optional("torch:_is_all_true")
recurrent_ops = _needed("torch:_VF", torch)

# Methods that are called on torch's own objects.
for _method in (
    "torch:ops.aten.add.Tensor._schema",
    "torch:ops.aten.add.Tensor._op_dk",
    "torch:ops.aten.add.Tensor._overloadname",
    "torch._ops:OpOverload._can_decompose",
    "torch.autograd.function:BackwardCFunction._sequence_nr",
    "torch.autograd.function:BackwardCFunction._input_metadata",
    "torch:Tensor._is_zerotensor",
    "torch:UntypedStorage._cdata",
):
    _needed(_method)

# For torch.compile and the ONNX exporter. Those that would import the compiler are looked up when it is in use.
frame_evaluation = optional("torch._C:_dynamo.eval_frame")
DYNAMO = "torch._dynamo"
VARIABLE_BUILDER = "torch._dynamo.variables.builder:VariableBuilder"
DYNAMO_UTILS, AS_RUNTIME_ERROR = "torch._dynamo.utils", "_wrap_graph_break_with_torch_runtime_err"
CURRENT_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx"
STANCE = "torch._dynamo.eval_frame:DynamoStance"
COMPILER_ENTRY = "torch._dynamo.convert_frame"
UNSUPPORTED = "torch._dynamo.exc:Unsupported"
autocast_in_graph = [optional(f"torch.amp:_{name}_autocast") for name in ("enter", "exit")]
DYNAMO_CONFIG = "torch._dynamo:config"
COMPTIME = "torch._dynamo.comptime:comptime"
WRAP = "torch._higher_order_ops.wrap:wrap"
SCAN = "torch._higher_order_ops.scan:scan_op"

# The path of the library that has torch's threads.
extension_path: str = optional("torch._C:__file__", "")


def decompose_for_onnx(ours: dict[Any, Callable[..., Any]]) -> None:
    """For that exporter alone. Inductor objects to an op of torch's common table that it is to leave whole."""
    if (create := optional("torch.onnx._internal.exporter._decomp:create_onnx_friendly_decomposition_table")) is None:
        return

    @functools.wraps(create)
    def create_table(*args: Any, **kwargs: Any) -> Any:
        return ours | create(*args, **kwargs)

    setattr(importlib.import_module(create.__module__), create.__name__, create_table)


def translator_of(context: Any) -> Any:
    """Dynamo's state, from what `comptime` passes."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def variable_of(local: Any) -> Any:
    return local._i_will_not_complain_if_bc_breaks_VariableTracker()


def paths_being_traced(builder: Any) -> list[str]:
    """The files of the frames that Dynamo is in, innermost first."""
    paths = []
    with contextlib.suppress(AttributeError):
        frame = builder.tx.output.current_tx
        while frame is not None:
            paths.append(frame.f_code.co_filename)
            frame = frame.parent
    return paths


def names_being_traced(builder: Any) -> tuple[str, ...]:
    """In the innermost frame's code."""
    with contextlib.suppress(AttributeError):
        return tuple(builder.tx.output.current_tx.f_code.co_names)
    return ()


def count_traced(op: str) -> int:
    """So far, by torch.jit.trace."""
    return len(get_tracing_state().graph().findAllNodes(op))


def is_fake_mode_active() -> bool:
    """As under torch.export, and the tracers below torch.compile."""
    return not missing and _dispatch_mode(_FAKE_KEY) is not None


def vmap_size(level: Any) -> int:
    return int(_vmap_level(level).batchSize())


def in_forward_mode() -> bool:
    return bool(forward_level() >= 0)


def is_exporting() -> bool:
    """Under torch.compile, torch 2.11 answers its public function with True."""
    return bool(getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()))


def is_caching() -> bool:
    """Inside `parametrize.cached()`."""
    return bool(getattr(parametrize, "_cache_enabled", 0))


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """Suspends `parametrize.cached()`, whose weights a copy of a cell would share with the original."""
    enabled = getattr(parametrize, "_cache_enabled", 0)
    if enabled:
        parametrize._cache_enabled = 0
    try:
        yield
    finally:
        if enabled:
            parametrize._cache_enabled += enabled


def skip_frame(function: Callable[..., Any], with_callees: bool = False) -> None:
    """torch.compile may trace through the function, but never compiles it as a frame of its own."""
    with contextlib.suppress(AttributeError):
        actions = frame_evaluation._FrameAction
        strategy = frame_evaluation._FrameExecStrategy(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)
        frame_evaluation.set_code_exec_strategy(function.__code__, strategy)


class LightDispatchMode(TorchDispatchMode):  # type: ignore[misc]
    """Touches nothing outside its thread, and does not import the compiler."""

    def __init__(self) -> None:
        pass

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        push_dispatch_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        pop_dispatch_mode(None)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Hides a trial from a checkpoint around the call."""
    hooks = []
    while not missing and (pair := top_saved_tensor_hooks(True)):
        hooks.append(pair)
        _pop_saved_tensor_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            _push_saved_tensor_hooks(*pair)


@contextlib.contextmanager
def watching_frees() -> Iterator[list[int]]:
    """On exit, holds the size of each block that this thread made and freed. Empty while the user profiles.

    It uses the profiler that is local to a thread, since Kineto is one for the process, and slow to start.
    """
    autograd: Any = torch.autograd
    sizes: list[int] = []
    stop = None
    with contextlib.suppress(AttributeError, TypeError):
        if not autograd._profiler_enabled() and not autograd.profiler._is_profiler_enabled:
            shapes, memory, stacks, flops, modules = False, True, False, False, False
            extras, disable = torch._C._profiler._ExperimentalConfig(), autograd._disable_profiler_legacy
            config = autograd.ProfilerConfig(autograd.ProfilerState.CPU, shapes, memory, stacks, flops, modules, extras)
            autograd._enable_profiler_legacy(config)
            stop = disable
    try:
        yield sizes
    finally:
        events = [event for thread in stop() for event in thread] if stop else []
    changes = [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]
    sizes += [-change for change in changes if change < 0]


def in_autocast() -> bool:
    return in_autocast_but_mps() or torch.is_autocast_enabled("mps")
