"""Copies of a frozen cell's weights. A write to one would not reach the cell, so it raises."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrnn._core.trees import tensors_in
from anyrnn._torch import without_torch_function
from anyrnn._watch.record import memory_of

_REFUSAL = (
    "a frozen cell's state_dict() holds copies, so a write to one cannot reach the cell; "
    "clone it and pass the result to load_state_dict, or change the original and freeze it again"
)


class ReadOnly(Tensor):
    """So are its views, `.data` among them. Whatever has memory of its own is an ordinary tensor."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.detach().clone(), spec)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(_REFUSAL)
        with without_torch_function():
            own = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]
            versions = [tensor._version for tensor in own]
            result = func(*args, **kwargs or {})
            if versions != [tensor._version for tensor in own]:
                raise RuntimeError(_REFUSAL)
            if isinstance(result, np.ndarray) and not result.flags.owndata:
                result.flags.writeable = False
            memories = set(map(memory_of, own))
            for tensor in tensors_in(result):
                if type(tensor) is Tensor and memory_of(tensor) in memories:
                    tensor.__class__ = cls
        return result


def read_only_copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):  # or it would not count its writes
        copy = tensor.detach().clone()
    if type(copy) is Tensor:
        copy.__class__ = ReadOnly
    return copy
