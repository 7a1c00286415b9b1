"""What a backend offers. All tensors here are outside autograd."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from anyrnn._cell.call import Operands
from anyrnn._compiler.partition import Sweep
from anyrnn._layout import Layout


@dataclass(slots=True)
class Tape:
    """What forward leaves for backward. The tensors pass through autograd's saving, and so through its hooks."""

    tensors: list[Tensor] = field(default_factory=list)
    plan: Any = None
    room: Tensor | None = None  # the memory that the tensors lie in
    room_bytes: int = 0  # the most that later uses will need


class Weights(dict[int, Tensor]):
    """By position. They do not change while this object lives, so a backend may keep what it has made of them."""

    def __init__(self, pairs: Iterable[tuple[int, Tensor]]) -> None:
        super().__init__(pairs)
        self.prepared: dict[Any, Any] = {}


@dataclass(slots=True)
class Gradients:
    """By position; a position that is missing has no gradient."""

    weights: dict[int, Tensor]
    state: dict[int, Tensor]
    initial: dict[int, Tensor]
    constants: dict[int, Tensor] = field(default_factory=dict)  # by position among the inputs, or the row sums


class Sums(dict[Any, Tensor]):
    """Gradients that add up over segments."""

    def add(self, key: Any, grad: Tensor | None) -> None:
        if grad is None:
            return
        total = self.get(key)
        if total is None:
            self[key] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
        elif total.is_sparse:  # as from an embedding
            self[key] = (total + grad).coalesce() if grad.is_sparse else grad + total
        else:
            total += grad

    def add_all(self, grads: dict[int, Tensor]) -> None:
        for key, grad in grads.items():
            self.add(key, grad)


class Upstream(NamedTuple):
    """The gradients of a scan's results; None for a result that the loss does not use."""

    outputs: list[Tensor | None]
    state: list[Tensor | None]


def with_flags(state_grads: list[Tensor | None], sweep: Sweep) -> list[Tensor | None]:
    """Adds the flags that say whether each leaf of the state has a gradient, where the sweep carries them."""
    return state_grads + [
        None if grad is None or position not in sweep.carry else grad.new_ones(len(grad), dtype=torch.float32)
        for position, grad in enumerate(state_grads, len(state_grads))
    ]


class Runner(Protocol):
    name: str
    free_tokens: int  # a forward that keeps nothing takes next to no memory for this many

    def tape_costs(self) -> tuple[int, int]:
        """The bytes that forward and backward need for each token, and for each step."""

    def drawback(self, layout: Layout) -> str | None:
        """Why the staged backend would be faster for this call."""

    def forward(
        self, layout: Layout, weights: dict[int, Tensor], operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        """Gives the final state. `outputs` are from `new_sequence`, or an empty list if they are not wanted.

        `tape` is filled in for backward. What it holds from an earlier use may be written over.
        """

    def backward(
        self,
        sweep: Sweep,
        layout: Layout,
        tape: Tape,
        weights: dict[int, Tensor],
        operands: Operands,
        upstream: Upstream,
        input_grads: dict[int, Tensor],
    ) -> Gradients:
        """`input_grads` has a new sequence for each of the sweep's outputs, other than those of the context."""
