"""Copies of a frozen cell's weights. A write to one would not reach the cell, so it raises."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn._core.trees import tensors_in
from anyrnn._torch import without_torch_function
from anyrnn._watch.record import memory_of

_REFUSAL = (
    "a frozen cell's state_dict() holds copies, so a write to one cannot reach the cell; "
    "clone it and pass the result to load_state_dict, or change the original and freeze it again"
)


def _refuse(*_: Any, **__: Any) -> Any:
    raise RuntimeError(_REFUSAL)


class ReadOnly(Tensor):
    """So are its views, `.data` among them. Whatever has memory of its own is an ordinary tensor."""

    # Torch does not count or show these writes.
    set_ = apply_ = map_ = map2_ = _refuse
    data, real, imag = (property(getattr(Tensor, name).__get__, _refuse) for name in ("data", "real", "imag"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.detach().clone(), spec)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            own = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]
            versions = [tensor._version for tensor in own]
            result = func(*args, **kwargs or {})
            if versions != [tensor._version for tensor in own]:
                raise RuntimeError(_REFUSAL)
            if isinstance(result, np.ndarray) and not result.flags.owndata:
                result.flags.writeable = False
            memories = set() if func is Tensor.module_load else set(map(memory_of, own))
            for tensor in tensors_in(result):
                if type(tensor) is Tensor and memory_of(tensor) in memories:
                    tensor.__class__ = cls
        return result


def _adopted(module: nn.Module, name: str, tensor: Any) -> Any:
    """A module that takes a copy as its own weight, as with `assign=True`, may write to it."""
    if type(tensor) is not ReadOnly:
        return None
    with without_torch_function():
        plain = tensor.detach()
    return nn.Parameter(plain, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else plain


@functools.cache
def _let_modules_adopt() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_adopted)
    nn.modules.module.register_module_buffer_registration_hook(_adopted)


def read_only_copy(tensor: Tensor) -> Tensor:
    _let_modules_adopt()
    with torch.inference_mode(False):  # or it would not count its writes
        copy = tensor.detach().clone()
    if type(copy) is Tensor:
        copy.__class__ = ReadOnly
    return copy
