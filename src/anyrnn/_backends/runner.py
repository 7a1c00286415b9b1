"""What a backend offers. All tensors here are outside autograd."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from anyrnn._compiler.partition import Sweep
from anyrnn._layout import Grid


@dataclass(slots=True)
class Tape:
    """What forward leaves for backward. The tensors pass through autograd's saving, and so through its hooks."""

    tensors: list[Tensor]
    plan: Any


@dataclass(slots=True)
class Gradients:
    """By position; a position that is missing has no gradient."""

    weights: dict[int, Tensor]
    inputs: dict[int, Tensor]
    state: dict[int, Tensor]
    initial: dict[int, Tensor]


class Runner(Protocol):
    name: str

    def forward(
        self,
        grid: Grid,
        weights: dict[int, Tensor],
        inputs: list[Tensor],
        state: list[Tensor],
        initial: list[Tensor],
    ) -> tuple[list[Tensor], list[Tensor], Tape]:
        """The outputs and the final state. An empty `initial` means zeros."""

    def backward(
        self,
        sweep: Sweep,
        grid: Grid,
        tape: Tape,
        weights: dict[int, Tensor],
        inputs: list[Tensor],
        output_grads: list[Tensor | None],
        final_grads: list[Tensor | None],
    ) -> Gradients: ...
