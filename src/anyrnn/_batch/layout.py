"""Which steps each row takes, and where they lie in `x`. A *token* is one step that one row takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from anyrnn._core.devices import uploaded

Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]
Places = tuple[Integers, Integers]  # an index into the first two axes of `x`

# The bits of `marks`.
START, DETACH, SKIP = 1, 2, 4
ARRAYS = ("lengths", "mask", "starts", "detach")


class Restarts(NamedTuple):
    """For each row."""

    continues: Flags  # it takes a step from the state that it was given
    starts: Flags  # it has a start
    steps_since: Integers  # that it takes after its last start, or in all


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
    flags_lead: bool = False  # even in reverse, `starts` and `detach` act before their step
    # A row ends with the step that sets the last leaf of its state. The leaf before that counts its steps. Noise is
    # drawn for all rows for as long as any goes on.
    halts: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """The leading sizes of `x` and `y`."""
        return self.steps, self.rows

    @property
    def full(self) -> bool:
        return self.lengths is None and self.mask is None

    @property
    def has_starts(self) -> bool:
        return self.starts is not None

    def on(self, device: torch.device) -> list[torch.Tensor | None]:
        """Its `ARRAYS`."""
        return [self._on(name, device) for name in ARRAYS]

    def _on(self, name: str, device: torch.device) -> torch.Tensor | None:
        return None if (array := getattr(self, name)) is None else uploaded(array, device)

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

    def counts_by_step(self) -> Integers:
        return np.asarray(self.taken().sum(1, dtype=np.int64))

    def boundaries(self, start: int, end: int) -> list[Flags | None]:
        """`starts` and `detach` for these steps, as they act before their step in either direction.

        In reverse, the flags of step `t` act after it, and so before step `t - 1`, if `t` lies within the row.
        """
        if not self.reverse or self.flags_lead:
            return [None if flags is None else flags[start:end] for flags in (self.starts, self.detach)]
        behind = np.arange(start + 1, end + 1)
        inside = behind[:, None] < (self.steps if self.lengths is None else self.lengths)
        behind = behind.clip(max=self.steps - 1)
        return [None if flags is None else flags[behind] & inside for flags in (self.starts, self.detach)]

    def marks(self) -> NDArray[np.uint8] | None:
        """`[steps, rows]`: the mask and the `boundaries` in one byte, which is all that a backend knows of them."""
        if self.mask is None and self.starts is None and self.detach is None:
            return None
        marks = np.zeros(self.shape, dtype=np.uint8) if self.mask is None else ~self.mask * np.uint8(SKIP)
        for flags, bit in zip(self.boundaries(0, self.steps), (START, DETACH)):
            if flags is not None:
                marks |= flags * np.uint8(bit)
        return np.ascontiguousarray(marks)

    def marks_with_padding(self) -> NDArray[np.uint8]:
        """For a backend that takes no lengths: a step past its row's length is skipped."""
        marks = self.marks()
        return np.where(self.inside(), np.uint8(0) if marks is None else marks, np.uint8(SKIP))

    def between(self, start: int, end: int) -> "Grid":
        """These steps alone. A boundary at their edge goes to the part that runs after it."""
        lengths = None if self.lengths is None else (self.lengths - start).clip(0, end - start)
        mask = None if self.mask is None else self.mask[start:end]
        starts, detach = self.boundaries(start, end)
        return Grid(end - start, self.rows, lengths, mask, starts, detach, self.reverse, self.batch_first, True)

    def first_steps(self) -> Places:
        """For each row that takes any. This and the next two methods take no account of `reverse`."""
        rows = np.arange(self.rows)
        return np.zeros_like(rows) if self.mask is None else self.mask.argmax(0), rows

    def last_steps(self, counts: Integers) -> Places:
        """So many of each row, row by row."""
        rows = np.arange(self.rows)
        if self.mask is None:
            return ranges(self.counts() - counts, counts), rows.repeat(counts)
        times = [np.flatnonzero(taken)[-count:] for taken, count in zip(self.taken().T, counts) if count]
        return np.concatenate([rows[:0], *times]), rows.repeat(counts)

    def restarts(self) -> Restarts:
        counts = self.counts()
        if self.starts is None or not self.steps:
            return Restarts(counts > 0, np.zeros(self.rows, dtype=np.bool_), counts)
        starts = self.starts & self.inside()
        some, last = np.asarray(starts.any(0)), self.steps - 1 - starts[::-1].argmax(0)
        since = (self.taken() & (np.arange(self.steps)[:, None] >= last)).sum(0)
        at_once = some & (starts.argmax(0) <= self.first_steps()[0])
        return Restarts((counts > 0) & ~at_once, some, np.where(some, since, counts))

    def new_sequence(self, features: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A `[steps, rows, ...]` result that is contiguous in the caller's order and zero where no step writes."""
        shape = (self.steps, self.rows, *features)
        if self.batch_first:
            order = (1, 0, *range(2, len(shape)))
            tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        else:
            tensor = torch.empty(size=shape, dtype=dtype, device=device)
        return tensor if self.full and not self.halts else tensor.zero_()


class Held(NamedTuple):
    """Lengths or flags that were given on the device."""

    tensor: torch.Tensor  # forced into range, so that kernels can run before it is known to be valid
    fetch: Callable[[], Any]  # checks it on the host, and gives the array
    is_valid: Callable[[], bool]


class DeviceGrid(Grid):
    """Some of its arrays stay on the device, and are fetched only if the host reads them."""

    __slots__ = ("_held",)

    def hold(self, held: dict[str, Held]) -> None:
        self._held = held
        for name in held:
            delattr(self, name)

    def __getattr__(self, name: str) -> Any:
        if name not in ARRAYS:
            raise AttributeError(name)
        setattr(self, name, array := self._held[name].fetch())
        return array

    @property
    def full(self) -> bool:
        return self._held.keys().isdisjoint(("lengths", "mask")) and super().full

    @property
    def has_starts(self) -> bool:
        return "starts" in self._held or super().has_starts

    def _on(self, name: str, device: torch.device) -> torch.Tensor | None:
        return self._held[name].tensor if name in self._held else super()._on(name, device)

    def require_valid(self) -> None:
        for held in self._held.values():
            if not held.is_valid():
                held.fetch()


class Ragged:
    """A list of events, each a step of one row. `x` and `y` are `[events, 1, ...]`, and nothing is padded."""

    __slots__ = ("events", "lengths", "offsets", "rows", "shape", "starts")
    reverse = batch_first = halts = False

    def __init__(self, lengths: Integers, events: Integers, starts: Flags | None = None, size: int = 0) -> None:
        """`events` are positions in the list: those of row 0 in their order, then those of row 1, and so on.

        `size` is that of the list, if some of its events belong to no row.
        """
        self.lengths, self.events, self.starts = lengths, events, starts
        self.offsets = lengths.cumsum() - lengths
        self.rows, self.shape = len(lengths), (size or len(events), 1)

    @property
    def has_starts(self) -> bool:
        return self.starts is not None

    def counts(self) -> Integers:
        return self.lengths

    def marks(self) -> NDArray[np.uint8] | None:
        return None if self.starts is None else self.starts.view(np.uint8)[:, None]  # START is 1

    def first_steps(self) -> Places:
        return self.events[self.offsets.clip(max=len(self.events) - 1)], np.zeros_like(self.lengths)

    def last_steps(self, counts: Integers) -> Places:
        events = self.events[ranges(self.offsets + self.lengths - counts, counts)]
        return events, np.zeros_like(events)

    def restarts(self) -> Restarts:
        since, some, continues = self.lengths.copy(), np.zeros(self.rows, dtype=np.bool_), self.lengths > 0
        if self.starts is not None:
            tokens = np.flatnonzero(self.starts[self.events])
            rows = (self.offsets + self.lengths).searchsorted(tokens, "right")
            np.minimum.at(since, rows, self.offsets[rows] + self.lengths[rows] - tokens)
            some[rows], continues[rows[tokens == self.offsets[rows]]] = True, False
        return Restarts(continues, some, since)

    def packed(self) -> tuple[Integers, list[int], Integers]:
        """The rows by falling length; how many take a first step, a second, and so on; and those steps' events."""
        order = np.argsort(-self.lengths, kind="stable")
        sizes = self.rows - np.bincount(self.lengths)[:-1].cumsum()
        ranks = np.arange(len(sizes)).repeat(sizes)
        return order, sizes.tolist(), self.events[self.offsets[order][ranges(0, sizes)] + ranks]

    def new_sequence(self, features: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty((*self.shape, *features), dtype=dtype, device=device)


Layout = Grid | Ragged


def ranges(firsts: Integers | int, counts: Integers) -> Integers:
    """`range(first, first + count)` for each pair, end to end."""
    ends = counts.cumsum()
    shifts: Integers = (firsts + counts - ends).repeat(counts)
    return np.arange(len(shifts)) + shifts
