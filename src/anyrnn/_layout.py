"""Which steps each row takes, and where they lie in `x`. A *token* is one step that one row takes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]

# The bits of `marks`.
START, DETACH, SKIP = 1, 2, 4


@dataclass(slots=True)
class Grid:
    """A padded batch. The flags are `[steps, rows]` whatever `batch_first` is, and never the caller's memory."""

    steps: int
    rows: int
    lengths: Integers | None = None
    mask: Flags | None = None
    starts: Flags | None = None
    detach: Flags | None = None
    reverse: bool = False
    batch_first: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """The leading sizes of `x` and `y`."""
        return self.steps, self.rows

    @property
    def full(self) -> bool:
        return self.lengths is None and self.mask is None

    def inside(self) -> Flags:
        """`[steps, rows]`: the step lies within its row's length."""
        if self.lengths is None:
            return np.ones((self.steps, self.rows), dtype=np.bool_)
        return np.arange(self.steps)[:, None] < self.lengths

    def taken(self) -> Flags:
        """`[steps, rows]`: the row takes the step."""
        if self.mask is None:
            return self.inside()
        return self.mask if self.lengths is None else self.mask & self.inside()

    def counts(self) -> Integers:
        """`[rows]`: how many steps each row takes."""
        if self.mask is not None:
            return np.asarray(self.taken().sum(0, dtype=np.int64))
        return np.full(self.rows, self.steps, dtype=np.int64) if self.lengths is None else self.lengths

    def marks(self) -> NDArray[np.uint8] | None:
        """`[steps, rows]`: all flags in one byte, with START and DETACH acting before their step.

        That holds in either direction, so a backend need not know how `reverse` moves the boundaries.
        """
        if self.mask is None and self.starts is None and self.detach is None:
            return None
        marks = np.zeros((self.steps, self.rows), dtype=np.uint8)
        for flags, bit in ((self.starts, START), (self.detach, DETACH)):
            if flags is not None and self.reverse:
                marks[:-1] |= (flags & self.inside())[1:] * np.uint8(bit)
            elif flags is not None:
                marks |= flags * np.uint8(bit)
        if self.mask is not None:
            marks |= ~self.mask * np.uint8(SKIP)
        return marks

    def tokens(self) -> "Tokens":
        """Without regard to `reverse`."""
        rows, times = np.nonzero(self.taken().T)
        if self.starts is None or not self.steps:
            return Tokens(times, rows, np.zeros_like(rows), np.zeros(self.rows, dtype=np.int64))
        seen = (self.starts & self.inside()).cumsum(0)
        return Tokens(times, rows, seen[times, rows], seen[-1])

    def new_sequence(self, features: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A `[steps, rows, ...]` result that is contiguous in the caller's order and zero where no step writes."""
        shape = (self.steps, self.rows, *features)
        if self.batch_first:
            order = (1, 0, *range(2, len(shape)))
            tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        else:
            tensor = torch.empty(shape, dtype=dtype, device=device)
        return tensor if self.full else tensor.zero_()


class Ragged:
    """A list of events, each a step of one row. `x` and `y` are `[events, 1, ...]`, and nothing is padded."""

    __slots__ = ("events", "lengths", "offsets", "rows", "shape", "starts")
    reverse = batch_first = False

    def __init__(self, lengths: Integers, events: Integers, starts: Flags | None = None) -> None:
        """`events` are positions in the list: those of row 0 in their order, then those of row 1, and so on."""
        self.lengths, self.events, self.starts = lengths, events, starts
        self.offsets = lengths.cumsum() - lengths
        self.rows, self.shape = len(lengths), (len(events), 1)

    def counts(self) -> Integers:
        return self.lengths

    def marks(self) -> NDArray[np.uint8] | None:
        return None if self.starts is None else self.starts[:, None] * np.uint8(START)

    def tokens(self) -> "Tokens":
        columns = np.zeros_like(self.events)
        if self.starts is None:
            return Tokens(self.events, columns, columns, np.zeros_like(self.lengths))
        seen = np.concatenate([[0], self.starts[self.events].cumsum()])
        before = seen[self.offsets]
        return Tokens(
            self.events, columns, seen[1:] - before.repeat(self.lengths), seen[self.offsets + self.lengths] - before
        )

    def packed(self) -> tuple[Integers, list[int], Integers]:
        """The rows by falling length; how many take a first step, a second, and so on; and those steps' events."""
        order = np.argsort(-self.lengths, kind="stable")
        sizes = self.rows - np.bincount(self.lengths)[:-1].cumsum()
        ranks = np.arange(len(sizes)).repeat(sizes)
        return order, sizes.tolist(), self.events[self.offsets[order][ranges(0, sizes)] + ranks]

    def new_sequence(self, features: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty((*self.shape, *features), dtype=dtype, device=device)


Layout = Grid | Ragged


class Tokens(NamedTuple):
    """Those of row 0 in their order, then those of row 1, and so on."""

    times: Integers  # with `columns`, the index into `x`
    columns: Integers
    starts_so_far: Integers  # in its row, up to and with this step
    starts_in_all: Integers  # for each row


def ranges(firsts: Integers | int, counts: Integers) -> Integers:
    """`range(first, first + count)` for each pair, end to end."""
    ends = counts.cumsum()
    shifts: Integers = (firsts + counts - ends).repeat(counts)
    return np.arange(len(shifts)) + shifts
