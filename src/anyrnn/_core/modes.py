"""The state of torch around a call: transforms, tracers and autocast, and tensors that are not plain memory."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from anyrnn import _torch
from anyrnn._core.devices import CPU
from anyrnn._torch import (
    count_dispatch_modes,
    count_function_modes,
    forward_level,
    global_hooks,
    graph_task_id,
    has_storage,
    in_autocast,
    in_forward_mode,
    in_transform,
    is_tracing,
)

PLAIN = (Tensor, nn.Parameter)
_STRIDED = torch.strided


def find_obstacle(tensors: Iterable[Tensor], device: torch.device) -> str | None:
    """Why this call must go through torch's own ops, where transforms, modes and subclasses can see them."""
    if _torch.missing:
        return f"this version of torch has no {_torch.missing[0]}; a later anyrnn may do without it"
    if in_transform():
        return "it is called under a torch.func transform other than vmap and one grad"
    if count_dispatch_modes() or is_tracing() or is_trial():
        return "it is called under a tracer or a TorchDispatchMode"
    if device != CPU and device.type == "meta":
        return "its tensors are on the meta device"
    if any(global_hooks):
        return "a hook is registered for all modules, and must run at every step"
    return find_unplain(tensors)


def find_unplain(tensors: Iterable[Tensor]) -> str | None:
    forward_mode = in_forward_mode()
    for tensor in tensors:
        if type(tensor) not in PLAIN:
            return f"it is given a tensor of the subclass {type(tensor).__name__}"
        if tensor.layout is not _STRIDED or not has_storage(tensor):
            return "it is given a sparse or batched tensor"
        if forward_mode and forward_ad.unpack_dual(tensor).tangent is not None:
            return "it is given a dual tensor of forward-mode autograd"
    return None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = in_autocast() and device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def autocast_state() -> tuple[torch.dtype | None, ...]:
    """Empty where it is off."""
    return (
        (autocast_dtype(CPU), autocast_dtype(torch.accelerator.current_accelerator() or CPU)) if in_autocast() else ()
    )


def matmul_precision() -> str:
    """Of float32 products on a GPU."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def is_intercepted() -> bool:
    """A quick and rough test, which holds whenever torch's state could be an obstacle, and during backward."""
    return (
        in_transform()
        or count_dispatch_modes() > 0
        or is_tracing()
        or graph_task_id() != -1
        or forward_level() >= 0
        or (count_function_modes() > 0 and is_trial())
    )


def is_transformed(tensors: Iterable[Tensor]) -> bool:
    """The tensors stand for more than their values, so they cannot be copied about outside the graph."""
    return in_transform() or is_tracing() or in_forward_mode() or not all(map(has_values, tensors))


def has_values(tensor: Tensor) -> bool:
    """It is neither on the meta device nor fake, and no transform has wrapped it."""
    return type(tensor) in PLAIN and not tensor.is_meta and has_storage(tensor)


def in_backward() -> bool:
    return graph_task_id() != -1


def function_modes() -> list[Any]:
    return [_torch.function_mode_at(at) for at in range(count_function_modes())]


def is_trial() -> bool:
    """anyrnn is watching a step, which may itself call anyrnn."""
    return count_function_modes() > 0 and any(getattr(mode, "is_trial", False) for mode in function_modes())


def transforms() -> list[str]:
    """Those of torch.func that are in force, outermost first: "Vmap", "Grad", "Jvp" or "Functionalize"."""
    return [name_of_transform(level.key()) for level in _torch.transform_stack() or ()]


name_of_transform = functools.cache(operator.attrgetter("name"))  # which takes microseconds to read


def has_derivative(tensor: Tensor) -> bool:
    """Backward or forward. A wrapper does not say what the transforms around it need, so it counts as having one."""
    if tensor.requires_grad:
        return True
    if _torch.is_wrapped(tensor):
        return tensor.is_floating_point() or tensor.is_complex()
    return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def value_of(tensor: Tensor) -> Tensor | None:
    """Without the wrappers of `grad` and `jvp`. None under others, such as `vmap`, where it has no one value."""
    while _torch.is_grad_wrapper(tensor):
        tensor = _torch.unwrapped(tensor)
    return None if _torch.is_wrapped(tensor) else tensor


@contextlib.contextmanager
def isolated(grad: bool) -> Iterator[None]:
    """Hides the caller's autograd settings from a trial run, and the run from a checkpoint around the call.

    Its backward stays on this thread. A GPU's own thread may be in another backward, waiting for a lock held here.
    """
    with (
        _torch.without_saved_tensor_hooks(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Tensors that are made or written here belong to no transform, nor to inference mode."""
    with torch.inference_mode(False), _torch.without_functorch():
        yield


@contextlib.contextmanager
def suspended_transforms(most: int | None = None) -> Iterator[None]:
    """Leaves so many of the innermost transforms for a while, by default all."""
    levels = [_torch.pop_transform() for _ in range(most or len(_torch.transform_stack() or ()))]
    try:
        yield
    finally:
        for level in reversed(levels):
            _torch.push_transform(level)


@contextlib.contextmanager
def function_modes_replaced(modes: Iterable[Any]) -> Iterator[None]:
    earlier = [_torch.pop_function_mode() for _ in range(count_function_modes())]
    for mode in modes:
        _torch.push_function_mode(mode)
    try:
        yield
    finally:
        while count_function_modes():
            _torch.pop_function_mode()
        for mode in reversed(earlier):
            _torch.push_function_mode(mode)


@contextlib.contextmanager
def outside_tracers() -> Iterator[None]:
    """Ops run on real tensors here, unseen by torch.compile, torch.export and torch.jit.trace."""
    tracing = _torch.get_tracing_state()
    if tracing:
        _torch.set_tracing_state(None)
    try:
        with function_modes_replaced(()), _torch.without_dispatch_modes(), suspended_transforms():
            yield
    finally:
        if tracing:
            _torch.set_tracing_state(tracing)


def needs_eager() -> bool:
    """A mode of this thread must see each op of a function that the user has compiled."""
    if not count_function_modes() and not count_dispatch_modes():
        return False
    modes = [*function_modes(), *map(_torch.dispatch_mode_at, range(count_dispatch_modes()))]
    return any(getattr(mode, "needs_eager", False) for mode in modes)
