"""Cuts a layout into stretches of time that run one after another on all rows."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Grid, Layout, Ragged, ranges

# For each row of a segment, in its plan and its layout.
_PLAN_BYTES = 16
# Of the events' index, while they are being grouped and sorted.
_INDEX_COPIES = 4


class Costs(NamedTuple):
    """In bytes."""

    token: int  # of tape
    step: int  # of tape, however many rows take it
    checkpoint: int
    held: int = 0  # however short a segment is


class Segment(NamedTuple):
    layout: Layout
    times: slice  # of the sequences. A ragged segment has them whole, and only some of their events.

    def alone(self) -> Layout:
        """The layout of what `take` gives."""
        if isinstance(layout := self.layout, Grid):
            return layout
        starts = None if layout.starts is None else layout.starts[layout.events]
        return Ragged(layout.lengths, np.arange(len(layout.events)), starts)

    def _index(self) -> slice | Tensor:
        return self.times if isinstance(self.layout, Grid) else torch.from_numpy(self.layout.events)

    def take(self, sequences: Sequence[Tensor]) -> list[Tensor]:
        """Its own steps and no others."""
        return [leaf[self._index()] for leaf in sequences]

    def put(self, sequence: Tensor, piece: Tensor) -> None:
        sequence[self._index()] = piece.to(sequence.dtype)

    @contextlib.contextmanager
    def writing(self, sequences: dict[int, Tensor]) -> Iterator[dict[int, Tensor]]:
        """Gives its own steps of new sequences, to be filled in."""
        if isinstance(self.layout, Grid):
            yield {key: sequence[self.times] for key, sequence in sequences.items()}
            return
        size = len(self.layout.events)
        pieces = {key: sequence.new_empty(size, *sequence.shape[1:]) for key, sequence in sequences.items()}
        yield pieces
        for key, piece in pieces.items():
            self.put(sequences[key], piece)


def single_steps(layout: Layout) -> Iterator[Segment]:
    """In the order that they run. There is always one."""
    if isinstance(layout, Grid):
        for t in range(layout.steps)[:: -1 if layout.reverse else 1] or [0]:
            yield Segment(layout.between(t, min(t + 1, layout.steps)), slice(t, t + 1))
        return
    for k in range(layout.lengths.max(initial=1)):
        yield Segment(_between(layout, k, k + 1), slice(None))


def _between(layout: Ragged, first: int, last: int) -> Ragged:
    lengths = (layout.lengths - first).clip(0, last - first)
    return Ragged(lengths, layout.events[ranges(layout.offsets + first, lengths)], layout.starts, layout.shape[0])


class Timeline:
    """A layout as `steps` steps, in the order that they run, of at most `step_bytes` each."""

    def __init__(self, layout: Layout, costs: Costs) -> None:
        self.layout, self.step_bytes = layout, (costs.token + _PLAN_BYTES) * layout.rows + costs.step
        if isinstance(layout, Grid):
            self.steps = layout.steps if layout.lengths is None else int(layout.lengths.max(initial=0))
            self.held_bytes = sum(
                flags.nbytes for flags in (layout.mask, layout.starts, layout.detach) if flags is not None
            )
            self.whole_bytes = costs.token * int(layout.counts().sum()) + costs.step * self.steps
        else:
            # Its steps grow thinner, so as many as cost the same as the first count as one.
            sizes = layout.rows - np.bincount(layout.lengths)[:-1].cumsum()
            self._ends = (sizes * (costs.token + _PLAN_BYTES) + costs.step).cumsum()
            self.whole_bytes = int(self._ends[-1])
            self.steps = -(-self.whole_bytes // self.step_bytes)
            self.held_bytes = self.step_bytes + _INDEX_COPIES * layout.events.nbytes + self._ends.nbytes
        self.held_bytes += costs.held
        self.whole_bytes += costs.held

    def segment(self, start: int, end: int) -> Segment:
        layout = self.layout
        if isinstance(layout, Grid):
            start, end = min(start, self.steps), min(end, self.steps)
            start, end = (self.steps - end, self.steps - start) if layout.reverse else (start, end)
            return Segment(layout.between(start, end), slice(start, end))
        first, last = self._ends.searchsorted([start * self.step_bytes, end * self.step_bytes], "right")
        return Segment(_between(layout, first, last), slice(None))
