"""What one row of a tensor looks like, and made-up tensors like that. Those leave the user's seed untouched."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

LARGE = 1 << 20
_new_tuple = tuple.__new__  # a named tuple's own constructor is Python, and every call makes several

_Result = TypeVar("_Result")


class RowSpec(NamedTuple):
    """What one row of a tensor looks like."""

    features: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor, leading: int = 1) -> "RowSpec":
        return _new_tuple(RowSpec, (tuple(tensor.shape)[leading:], tensor.dtype, tensor.device))

    # Given by position, a size takes torch half as long again to read.
    def empty(self, rows: int) -> Tensor:
        return torch.empty(size=(rows, *self.features), dtype=self.dtype, device=self.device)

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros(size=(*leading, *self.features), dtype=self.dtype, device=self.device)


def with_fitting_integers(attempt: "Callable[[Sampler], _Result]") -> _Result:
    """Integers are all 0, which is a valid index, or if that fails all 1, which is a valid length."""
    try:
        return attempt(Sampler(0))
    except Exception:
        with contextlib.suppress(Exception):
            return attempt(Sampler(1))
        raise


class Sampler:
    def __init__(self, integer: int = 0) -> None:
        self._integer = integer
        self._generator = np.random.default_rng(0)  # not torch's, which vmap refuses

    def _uniform(self, shape: tuple[int, ...], low: float, high: float) -> Tensor:
        return torch.from_numpy(np.asarray(self._generator.uniform(low, high, shape), dtype=np.float32))

    def rows(self, spec: RowSpec, count: int, signed: bool = False) -> Tensor:
        """Unless `signed`, the values suit logarithms, roots and probabilities."""
        if spec.dtype.is_floating_point or spec.dtype.is_complex:
            values = self._uniform((count, *spec.features), -0.9 if signed else 0.1, 0.9)
            return values.to(spec.device, spec.dtype)
        if spec.dtype is torch.bool:
            return (self._uniform((count, *spec.features), 0, 1) < 0.5).to(spec.device)
        return spec.zeros(count).fill_(self._integer)

    def weight(self, tensor: Tensor) -> Tensor:
        """With no zeros, because a weight that starts at zero would hide whatever it multiplies. It may be the same."""
        if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_meta:
            return tensor.clone()
        size = tensor.numel()
        # A large weight has a few zeros by chance, and is not worth a copy for those.
        if size > LARGE and not tensor.is_inference() and tensor.count_nonzero() > size // 2:
            return tensor
        filling = self._uniform(tuple(tensor.shape[-1:] if size > LARGE else tensor.shape), 0.05, 0.15)
        return torch.where(tensor == 0, filling.to(tensor.device, tensor.dtype), tensor)
