"""The table of rules. A rule takes the op's `Result`, then the op's own arguments with tensors as `Traced`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from anyrnn._compiler.ir import Shape
from anyrnn._core.errors import NotFusable
from anyrnn._trace.traced import Batch, Traced

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)


class NoKernel(NotFusable):
    """The op has no rule for these arguments, but may be left to torch."""

    def __init__(self) -> None:
        super().__init__("has no kernel")


class Result(NamedTuple):
    """What torch says of the op's (first) result."""

    batch: Batch
    shape: Shape
    dtype: torch.dtype
    overload: str
    strides: Shape

    def full(self, value: float) -> Traced:
        return self.batch.full(self.shape, value, self.dtype)


RULES: dict[str, Rule] = {}

# Rules for these apply to weights too. Other ops on weights alone are left to torch, as they are.
STRUCTURAL: set[str] = set()


def rule(*names: str, structural: bool = False) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names, function))
        if structural:
            STRUCTURAL.update(names)
        return function

    return register
