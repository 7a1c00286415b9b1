"""Python numbers that change between calls, as arguments of a kernel.

Torch works on such a number in C++ before any op sees it: dropout's `p` arrives as `1 - p`. So the step is traced with
a *marker* in the number's place, a value near it that nothing else has, and each constant that is a known function of a
marker becomes a weight, which Python computes at each call. The two traces of a step have different markers, so one
that got into the IR in any other way makes them differ, and the number then stays a constant.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMULAS: tuple[Callable[[float], float], ...] = (
    lambda v: v,
    lambda v: 1 - v,
    lambda v: -v,
    lambda v: v - 1,
    lambda v: 1 / v,
    lambda v: 1 / (1 - v),
    lambda v: v * v,
    math.sqrt,
    math.log,
)
COMPLEMENT = 1
_FLOAT32_ROUNDING = 2.0**-23


class Derived(NamedTuple):
    """A weight that follows from one of a record's numbers."""

    position: int  # among the weights
    number: int  # among the numbers
    formula: int

    def value(self, numbers: Sequence[float]) -> float:
        """NaN where the formula has none."""
        try:
            return float(FORMULAS[self.formula](numbers[self.number]))
        except (ArithmeticError, ValueError):
            return math.nan

    def tensor(self, numbers: Sequence[float]) -> Tensor:
        return torch.scalar_tensor(self.value(numbers), dtype=torch.float64, device="cpu")


class Markers:
    def __init__(self, numbers: Sequence[float], free: Sequence[int], first_position: int, seed: int) -> None:
        """`free` are the positions of the numbers that change."""
        self.values = {at: _near(numbers[at], rank + seed * len(free)) for rank, at in enumerate(free)}
        pairs = [(at, formula) for at in free for formula in range(len(FORMULAS))]
        self._known = [Derived(position, *pair) for position, pair in enumerate(pairs, first_position)]
        self.used: set[Derived] = set()

    def find(self, value: Any) -> Derived | None:
        if not isinstance(value, float) or value.is_integer():
            return None
        markers: Any = self.values
        errors = {known: abs(known.value(markers) / value - 1) for known in self._known} if value else {}
        found = min(
            (known for known in errors if errors[known] <= _FLOAT32_ROUNDING), key=errors.__getitem__, default=None
        )
        if found is not None:
            self.used.add(found)
        return found


def _near(value: float, rank: int) -> float:
    """A little closer to zero, which keeps its sign, and keeps a probability one."""
    share = 0.01 + 0.02 * ((rank + 1) * math.sqrt(2) % 1)
    return value * (1 - share) if value else share
