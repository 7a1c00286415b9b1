"""A layout as kernels read it, on the device. Nothing here waits for the device.

Tokens are numbered as they lie in the caller's memory, taken or not. Step `k` of a row is the token
`firsts[row] + k * stride`, or in a ragged layout the one that `events` has there.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import DETACH, SKIP, START, Grid, Layout, Ragged
from anyrnn._core.devices import uploaded

# Kernels are compiled for pointers that are multiples of this.
ALIGNMENT = 16


class Phase(NamedTuple):
    """The first so many rows are all that take the steps from `low` up to `high`."""

    rows: int
    low: int
    high: int


class Walk:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.device, self.rows, self.shape = device, layout.rows, layout.shape
        self.tokens, self._batch_first = layout.shape[0] * layout.shape[1], layout.batch_first
        self.stride = self.row_stride = 1
        self.events: Tensor | None = None
        self.order: Tensor | None = None  # of the rows, if they are sorted
        self.marks: Tensor | None = None
        self.idle: Tensor | None = None  # `[tokens, 1]`: no row takes it
        if isinstance(layout, Grid):
            self._grid(layout)
        else:
            self._ragged(layout)

    def _ragged(self, layout: Ragged) -> None:
        """Longest first, so that a block's rows end together, and those that go on are a prefix."""
        assert len(layout.events) == self.tokens
        order = np.argsort(-layout.lengths, kind="stable")
        lengths = layout.lengths[order]
        self.order, self.lengths, self.firsts, self.events = (
            uploaded(array, self.device) for array in (order, lengths, layout.offsets[order], layout.events)
        )
        self.marks = None if (marks := layout.marks()) is None else uploaded(marks.ravel(), self.device)
        self.phases, low = [], 0
        while rows := int((lengths > low).sum()):  # until half of its rows have ended
            self.phases.append(Phase(rows, low, low := int(lengths[rows // 2])))

    def _grid(self, grid: Grid) -> None:
        lengths, mask, starts, detach = grid.on(self.device)
        self.phases = [Phase(grid.rows, 0, grid.steps)]
        self.stride, self.row_stride = (1, max(grid.steps, 1)) if grid.batch_first else (grid.rows, 1)
        self.lengths = torch.full((grid.rows,), grid.steps, device=self.device) if lengths is None else lengths
        self.firsts = torch.arange(0, grid.rows * self.row_stride, self.row_stride, device=self.device)
        if grid.reverse:
            self.firsts, self.stride = self.firsts + (self.lengths - 1) * self.stride, -self.stride
        if grid.full and starts is None and detach is None:
            return
        inside = None if lengths is None else torch.arange(grid.steps, device=self.device)[:, None] < lengths
        marks = torch.zeros(grid.shape, dtype=torch.uint8, device=self.device)
        for flags, bit in ((starts, START), (detach, DETACH)):
            if flags is not None and grid.reverse and not grid.flags_lead:
                marks[:-1].add_((flags if inside is None else flags & inside)[1:], alpha=bit)
            elif flags is not None:
                marks.add_(flags, alpha=bit)
        taken = inside if mask is None else mask if inside is None else mask & inside
        if taken is not None:
            marks.add_(idle := ~taken, alpha=SKIP)
            self.idle = self.flat(idle)
        self.marks = self.flat(marks)

    def _as_in_memory(self, sequence: Tensor) -> Tensor:
        return sequence.transpose(0, 1) if self._batch_first else sequence

    def lies_flat(self, sequence: Tensor) -> bool:
        return self._as_in_memory(sequence).is_contiguous() and is_aligned(sequence)

    def flat(self, sequence: Tensor) -> Tensor:
        """`[tokens, features]`: a view if it `lies_flat`."""
        return dense(self._as_in_memory(sequence)).view(self.tokens, sequence.shape[2:].numel())

    def unflat(self, tokens: Tensor, features: tuple[int, ...]) -> Tensor:
        return self._as_in_memory(tokens.view(*self.shape[:: -1 if self._batch_first else 1], *features))

    def sorted(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows.index_select(0, self.order)

    def restored(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else torch.empty_like(rows).index_copy_(0, self.order, rows)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0


def dense(tensor: Tensor) -> Tensor:
    """As a kernel can read it."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor if is_aligned(tensor) else tensor.clone()
