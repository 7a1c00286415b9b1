"""Made-up tensors for trial runs. They come from a generator of their own, so the user's seed is untouched."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

_Result = TypeVar("_Result")


class Slot(NamedTuple):
    """What one row of a tensor looks like."""

    features: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor, leading: int = 1) -> "Slot":
        return Slot(tuple(tensor.shape[leading:]), tensor.dtype, tensor.device)

    def empty(self, rows: int) -> Tensor:
        return torch.empty((rows, *self.features), dtype=self.dtype, device=self.device)

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros((*leading, *self.features), dtype=self.dtype, device=self.device)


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

    def rows(self, slot: Slot, count: int, signed: bool = False) -> Tensor:
        """Unless `signed`, the values suit logarithms, roots and probabilities."""
        if slot.dtype.is_floating_point or slot.dtype.is_complex:
            values = self._uniform((count, *slot.features), -0.9 if signed else 0.1, 0.9)
            return values.to(slot.device, slot.dtype)
        if slot.dtype is torch.bool:
            return (self._uniform((count, *slot.features), 0, 1) < 0.5).to(slot.device)
        return slot.zeros(count).fill_(self._integer)

    def weight(self, tensor: Tensor) -> Tensor:
        """A copy with no zeros, because a weight that starts at zero would hide whatever it multiplies."""
        copy = tensor.clone()
        if copy.is_floating_point() and copy.layout is torch.strided:
            copy = torch.where(
                copy == 0, self._uniform(tuple(copy.shape), 0.05, 0.15).to(copy.device, copy.dtype), copy
            )
        return copy
