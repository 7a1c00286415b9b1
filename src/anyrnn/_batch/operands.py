"""The tensors of one scan, and the arguments of a single step taken from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import DeviceGrid, Grid, Layout
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._torch import without_saved_tensor_hooks

# With two rows, `h, c = state` would also unpack a single tensor.
ROWS = 3
# Of a keyed call, so many rows are watched. Most keys may have a single event, so all would cost as much as the call.
KEYED_ROWS = 16

Tokens = tuple[list[Tensor], list[Tensor]]


def first_tokens(
    inputs: Sequence[Tensor], state: Sequence[Tensor], layout: Layout, limit: int | None = None, exact: bool = False
) -> Tokens | None:
    """A step that each row takes, for up to `limit` rows. None if no row takes any.

    A row that takes none has another's, since its own may be anything. With `exact`, it is the first to run.
    """
    if not layout.rows or not layout.shape[0]:
        return None
    backwards = exact and layout.reverse
    if isinstance(layout, DeviceGrid) and not layout.full and not exact and limit is None:
        times, rows = _on_device(layout, inputs[0].device)
        return _gathered(inputs, state, times, rows, rows)
    if isinstance(layout, Grid) and (layout.full or (not backwards and _all_begin(layout))):
        tokens = [leaf[-1 if backwards else 0] for leaf in inputs], [*state]
        return tokens if limit is None else ([leaf[:limit] for leaf in tokens[0]], [leaf[:limit] for leaf in state])
    active = layout.counts() > 0
    if not active.any():
        return None
    places = layout.first_steps()
    if backwards and isinstance(layout, Grid):
        places = layout.steps - 1 - layout.taken()[::-1].argmax(0), places[1]
    chosen = np.where(active, np.arange(layout.rows), active.argmax())[:limit]
    times, columns, rows = (torch.from_numpy(index) for index in (places[0][chosen], places[1][chosen], chosen))
    return _gathered(inputs, state, times, columns, rows)


def _gathered(
    inputs: Sequence[Tensor], state: Sequence[Tensor], times: Tensor, columns: Tensor, rows: Tensor
) -> Tokens:
    with without_saved_tensor_hooks():
        return [leaf[times, columns] for leaf in inputs], [leaf[rows] for leaf in state]


def _all_begin(grid: Grid) -> bool:
    return bool((grid.lengths is None or grid.lengths.all()) and (grid.mask is None or grid.mask[0].all()))


def _on_device(grid: DeviceGrid, device: torch.device) -> tuple[Tensor, Tensor]:
    """Without making the host wait."""
    lengths: Any
    lengths, mask, *_ = grid.on(device)
    taken = torch.ones(grid.shape, dtype=torch.bool, device=device) if mask is None else mask
    if lengths is not None:
        taken = taken & (torch.arange(grid.steps, device=device)[:, None] < lengths)
    active = taken.any(0)
    rows = torch.where(active, torch.arange(grid.rows, device=device), active.byte().argmax())
    return taken.byte().argmax(0)[rows], rows


def made_up_tokens(inputs: Sequence[Tensor], state: Sequence[Tensor], sampler: Sampler, rows: int = 0) -> Tokens:
    """Like those of a call, which require grad where its own do."""
    rows = rows or ROWS
    steps = [sampler.rows(RowSpec.of(leaf, 2), rows) for leaf in inputs]
    steps = [step.requires_grad_() if leaf.requires_grad else step for step, leaf in zip(steps, inputs)]
    return steps, [sampler.rows(RowSpec.of(leaf), rows) for leaf in state]


@dataclass(slots=True)
class Operands:
    """The tensors of one scan, flat."""

    inputs: list[Tensor]  # [T, B, ...]; context is among them, repeated over time by a stride of 0
    state: list[Tensor]  # [B, ...]
    initial: list[Tensor]  # [B, ...], or empty where a start means zeros
    constants: list[Tensor] = field(default_factory=list)  # that context itself, [B, ...], where it is known
    computed: dict[str, Any] = field(default_factory=dict)  # further sequences, by role: "noise" and "hoisted"

    @staticmethod
    def of(
        sequences: Sequence[Tensor], context: Sequence[Tensor], state: Sequence[Tensor], initial: Sequence[Tensor]
    ) -> "Operands":
        inputs = [*sequences]
        for leaf in context:
            inputs.append(leaf.expand(inputs[0].shape[0], *leaf.shape))
        return Operands(inputs, [*state], [*initial], [*context])

    def flat(self) -> list[Tensor]:
        return self.sequences + self.constants + self.state + self.initial

    def by_role(self, output_grads: Sequence[Tensor | None] = ()) -> dict[str, Any]:
        """All that a sweep may read at each step. Each is indexed by position."""
        return {"inputs": self.inputs, "output_grads": output_grads, **self.computed}

    @property
    def sequences(self) -> list[Tensor]:
        return self.inputs[: len(self.inputs) - len(self.constants)]
