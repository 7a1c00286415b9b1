"""Tensors that torch.func has wrapped, and the plain ones that must outlive a transform."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from anyrnn._cell.mappable import MappableCells


def has_derivative(tensor: Tensor) -> bool:
    """Backward or forward. A wrapper does not say what the transforms around it need, so it counts as having one."""
    if tensor.requires_grad:
        return True
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.is_floating_point() or tensor.is_complex()
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def value_of(tensor: Tensor) -> Tensor | None:
    """Without the wrappers of `grad` and `jvp`. None under others, such as `vmap`, where it has no one value."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return None if _functorch.is_functorch_wrapped_tensor(tensor) else tensor


def in_vmap() -> bool:
    return any(level.key() == _functorch.TransformType.Vmap for level in _functorch.get_interpreter_stack() or ())


def mappable() -> contextlib.AbstractContextManager[object]:
    """For running a cell itself."""
    return MappableCells() if in_vmap() or forward_ad._current_level >= 0 else contextlib.nullcontext()


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """Tensors that are made or written here belong to no transform, nor to inference mode."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        yield
