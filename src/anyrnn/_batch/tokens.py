"""The tokens of a layout in blocks: in no particular order, or packed by step as in a PackedSequence."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import DETACH, SKIP, START, Flags, Grid, Integers, Layout, Ragged, ranges
from anyrnn._core.devices import CPU, uploaded


class Tokens(NamedTuple):
    times: Tensor | slice  # a slice of whole steps
    columns: Tensor  # for whole steps it may be `[steps, rows]`

    @staticmethod
    def at(times: Integers, columns: Integers, device: torch.device) -> "Tokens":
        return Tokens(*(uploaded(np.ascontiguousarray(index), device) for index in (times, columns)))

    @property
    def size(self) -> int:
        return self.columns.numel()

    def read(self, sequence: Tensor) -> Tensor:
        if isinstance(self.times, slice):
            return sequence[self.times].flatten(0, 1)
        return sequence[self.times, self.columns]

    def write(self, sequence: Tensor, values: Tensor) -> None:
        if isinstance(self.times, slice):
            target = sequence[self.times]
            target.copy_(values.reshape(target.shape))
        else:
            sequence[self.times, self.columns] = values.reshape(self.size, *sequence.shape[2:])


def blocks_of(layout: Layout, most: int, device: torch.device) -> list[Tokens]:
    if isinstance(layout, Grid) and layout.full and 0 < layout.rows <= most:
        stride, rows = most // layout.rows, torch.arange(layout.rows, device=device)
        firsts = range(0, layout.steps, stride)
        return [Tokens(slice(t, t + stride), rows.expand(min(stride, layout.steps - t), -1)) for t in firsts]
    if isinstance(layout, Grid):
        times, columns = np.nonzero(layout.taken())
    else:
        times, columns = np.sort(layout.events), np.zeros_like(layout.events)
    return [Tokens.at(times[at : at + most], columns[at : at + most], device) for at in range(0, len(times), most)]


# The packing of a small call without lengths or flags is kept for the next of its size.
MAX_KEPT_TOKENS = 1 << 14


class Boundary(NamedTuple):
    """What the flags since a row's last step come to, as `[rows]` bools; None where no row has the flag."""

    start: Tensor | None
    detach: Tensor | None


OPEN = Boundary(None, None)


class Block(NamedTuple):
    tokens: Tokens
    sizes: list[int]  # of its steps
    boundaries: list[Boundary]

    @property
    def places(self) -> Tensor:
        """Of its tokens within their steps."""
        return torch.from_numpy(ranges(0, np.array(self.sizes))).to(self.tokens.columns.device)


class _Packed(NamedTuple):
    order: Integers
    sizes: list[int]
    places: tuple[Integers, Integers]  # for each token
    flags: tuple[Flags, Flags]
    end_flags: tuple[Flags, Flags]  # for each row


class Packing:
    def __init__(self, layout: Layout, block_tokens: int, device: torch.device) -> None:
        order, sizes, places, flags, end_flags = _grid(layout) if isinstance(layout, Grid) else _ragged(layout)

        def boundary(*flags: Flags) -> Boundary:
            return Boundary(*(torch.from_numpy(rows).to(device) if rows.any() else None for rows in flags))

        self.order = torch.from_numpy(order).to(device)
        self._restore = torch.from_numpy(np.argsort(order)).to(device)
        self._is_sorted = bool((order[1:] > order[:-1]).all())
        self.end = boundary(*end_flags)
        self.blocks = []
        in_place = isinstance(layout, Grid) and layout.full and not layout.reverse
        flagged = any(of.any() for of in flags)
        edges = [0, *itertools.accumulate(sizes)]
        for _, group in itertools.groupby(range(len(sizes)), lambda step: edges[step] // block_tokens):
            steps = list(group)
            times, columns = (of[edges[steps[0]] : edges[steps[-1] + 1]] for of in places)
            tokens = Tokens.at(times, columns, device)
            tokens = tokens._replace(times=slice(steps[0], steps[-1] + 1)) if in_place else tokens
            boundaries = [boundary(*(of[edges[k] : edges[k + 1]] for of in flags)) if flagged else OPEN for k in steps]
            self.blocks.append(Block(tokens, [sizes[k] for k in steps], boundaries))

    def sorted(self, rows: Tensor) -> Tensor:
        return self._copy(rows, self.order)

    def restored(self, rows: Tensor) -> Tensor:
        return self._copy(rows, self._restore)

    def _copy(self, rows: Tensor, order: Tensor) -> Tensor:
        return rows.clone(memory_format=torch.contiguous_format) if self._is_sorted else rows[order]


def pack(layout: Layout, block_tokens: int, device: torch.device) -> Packing:
    plain = isinstance(layout, Grid) and layout.full and not layout.has_starts and layout.detach is None
    if plain and device == CPU and layout.shape[0] * layout.rows <= MAX_KEPT_TOKENS:
        return _pack_plain(*layout.shape, layout.reverse, block_tokens)
    return Packing(layout, block_tokens, device)


@functools.lru_cache(maxsize=8)
def _pack_plain(steps: int, rows: int, reverse: bool, block_tokens: int) -> Packing:
    return Packing(Grid(steps, rows, reverse=reverse), block_tokens, CPU)


def _ragged(layout: Ragged) -> _Packed:
    order, sizes, events = layout.packed()
    never, no_rows = np.zeros(len(events), dtype=np.bool_), np.zeros(layout.rows, dtype=np.bool_)
    start = never if layout.starts is None else layout.starts[events]
    return _Packed(order, sizes, (events, np.zeros_like(events)), (start, never), (no_rows, no_rows))


def _grid(grid: Grid) -> _Packed:
    order = np.argsort(-grid.counts(), kind="stable")
    # Arrays below are [steps + 1, rows], in the order of the walk, with one more step for the row's end.
    walk = np.arange(grid.steps + 1)[:, None]
    lengths = np.full(grid.rows, grid.steps) if grid.lengths is None else grid.lengths[order]
    times = lengths - 1 - walk if grid.reverse else np.broadcast_to(walk, (len(walk), grid.rows))
    inside = walk < lengths
    marks = np.zeros(inside.shape, dtype=np.uint8)
    if (given := grid.marks()) is not None:
        marks[inside] = given[times[inside], np.broadcast_to(order, inside.shape)[inside]]
    taken = inside & (marks & SKIP == 0)

    def latest(events: np.ndarray) -> np.ndarray:
        return np.maximum.accumulate(np.where(events, walk, -1), axis=0)

    previous = np.concatenate([np.full((1, grid.rows), -1), latest(taken)[:-1]])
    started = latest(marks & START != 0)
    start = started > previous
    detach = latest(marks & DETACH != 0) > np.maximum(previous, started)
    ranks = np.cumsum(taken, axis=0)[taken] - 1
    tokens = np.argsort(ranks * grid.rows + np.nonzero(taken)[1])
    places = times[taken][tokens], np.broadcast_to(order, taken.shape)[taken][tokens]
    flags = start[taken][tokens], detach[taken][tokens]
    return _Packed(order, np.bincount(ranks).tolist(), places, flags, (start[-1], detach[-1]))
