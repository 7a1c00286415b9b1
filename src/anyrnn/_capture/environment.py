"""The state of torch around a call, and tensors that are not plain memory."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils._python_dispatch import TorchDispatchMode

from anyrnn._transfer import CPU

_PLAIN = (Tensor, nn.Parameter)
_STRIDED = torch.strided


def find_obstacle(tensors: Iterable[Tensor], device: torch.device, casts: bool = False) -> str | None:
    """Why this call must go through torch's own ops, where transforms, modes and subclasses can see them.

    With `casts`, the backend follows autocast itself.
    """
    if torch._C._are_functorch_transforms_active():
        return "it is called under a torch.func transform"
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return "it is called under a tracer or a TorchDispatchMode"
    if device != CPU and device.type == "meta":
        return "its tensors are on the meta device"
    if not casts and autocast_dtype(device):
        return "it is called under autocast"
    if (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    ):
        return "a hook is registered for all modules, and must run at every step"
    forward_mode = forward_ad._current_level >= 0
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return f"it is given a tensor of the subclass {type(tensor).__name__}"
        if tensor.layout is not _STRIDED or not torch._C._has_storage(tensor):
            return "it is given a sparse or batched tensor"
        if forward_mode and forward_ad.unpack_dual(tensor).tangent is not None:
            return "it is given a dual tensor of forward-mode autograd"
    return None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def matmul_precision() -> str:
    """Of float32 products on a GPU."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def is_intercepted() -> bool:
    """A quick and rough test, which holds whenever torch's state could be an obstacle, and during backward."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._is_any_autocast_enabled()
        or torch._C._current_graph_task_id() != -1
        or forward_ad._current_level >= 0
    )


def is_transformed(tensors: Iterable[Tensor]) -> bool:
    """The tensors stand for more than their values, so they cannot be copied about outside the graph."""
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing() or forward_ad._current_level >= 0:
        return True
    return any(type(tensor) not in _PLAIN or tensor.is_meta or not torch._C._has_storage(tensor) for tensor in tensors)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """During backward: `retain_graph` holds."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def watching_draws() -> Iterator[list[str]]:
    """Gathers the names of the ops that draw random numbers."""
    drawn: list[str] = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if draws(func, args, kwargs or {}):
                drawn.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    with Watching():  # type: ignore[no-untyped-call]
        yield drawn


def draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Ops such as attention are marked as random even when their dropout is off."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = {argument.name: argument.default_value for argument in op._schema.arguments}
    given.update(zip(list(given), args), **kwargs)
    return all(given.get(name, True) not in (0, False) for name in ("dropout_p", "dropout", "train", "training"))


@contextlib.contextmanager
def isolated(grad: bool) -> Iterator[None]:
    """Hides the caller's autograd settings from a trial run, and the run from a checkpoint around the call.

    Its backward stays on this thread. A GPU's own thread may be in another backward, waiting for a lock held here.
    """
    autograd = torch._C._autograd
    hooks = []
    while pair := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
            torch.autograd.set_detect_anomaly(False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


def uncompiled(cell: nn.Module) -> nn.Module:
    """The module inside the wrapper that `torch.compile(cell)` returns."""
    inner = cell._modules.get("_orig_mod") if type(cell).__name__ == "OptimizedModule" else None
    return cell if inner is None else inner
