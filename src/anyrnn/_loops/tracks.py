"""Tensors and lists that a loop indexes by its step.

A *track* is such a sequence, and a *slot* is what one index picks from it at each step. A slot that is read is an input
of the scan, unless an earlier step has written there. One that is written is an output.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrnn._loops.places import Path, leaves_of
from anyrnn._loops.varying import NUMBERS, Span, Unfusable, Varying, count_equal, values_of, varying

_ALL = slice(None)
_UNLIKE = "the items of a list that it reads are not alike"


class Track(NamedTuple):
    source: Any  # a tensor, a list or a tuple
    axis: int = 0  # once the `fixed` axes are gone
    fixed: tuple[tuple[int, int], ...] = ()  # other axes, each with the index that all steps take

    @property
    def key(self) -> tuple[Any, ...]:
        return id(self.source), self.axis, self.fixed

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.source, Tensor)

    @property
    def source_axis(self) -> int:
        return [axis for axis in range(self.source.dim()) if axis not in dict(self.fixed)][self.axis]

    def time_first(self) -> Tensor:
        view: Tensor = self.source
        for axis, index in reversed(self.fixed):
            view = view.select(axis, index)
        return view.movedim(self.axis, 0) if self.axis else view

    def is_apart_from(self, other: "Track") -> bool:
        theirs = dict(other.fixed)
        return self.source is other.source and any(theirs.get(axis, index) != index for axis, index in self.fixed)


@dataclass(eq=False)
class Slot:
    track: Track
    positions: list[int]
    width: int | None = None  # of a slice, which keeps its axis
    value: Any = None  # as it is now, in the step
    is_written: bool = False
    given: dict[Path, Any] = field(default_factory=dict)  # the parts of the copy that the step has got of a list's item

    def parts(self) -> dict[Path, Any]:
        """Those of the trial that stand for what is in the track."""
        return {(): self.value} if self.track.is_tensor else self.given

    def stride(self, steps: int) -> int:
        """0 unless the positions move on evenly."""
        first, stride = self.positions[0], self.positions[1] - self.positions[0]
        return stride if count_equal(self.positions, itertools.count(first, stride), steps) == steps else 0

    def at(self, position: int) -> Any:
        track = self.track
        if not track.is_tensor:
            return track.source[position]
        if self.width is None:
            return track.time_first()[position]
        return track.time_first()[position : position + self.width].movedim(0, track.axis)

    def read(self, steps: int, path: Path, copies: bool) -> Tensor:
        """One leaf at each of so many steps."""
        track, positions = self.track, self.positions[:steps]
        if not track.is_tensor:
            items = [track.source[position] for position in positions]
            items = [leaves_of(item)[path] for item in items] if path else items
            if len(set(map(_kind_of, items))) > 1:
                raise Unfusable(_UNLIKE)
            return torch.stack(items)
        view = track.time_first()
        if self.width is not None:
            view = view.unfold(0, self.width, 1).movedim(-1, track.axis + 1)
        if not (stride := self.stride(steps)):
            return view[torch.tensor(positions)]
        if abs(stride) != 1 or steps != len(view):  # the backward of a slice makes a copy
            view = view[min(positions[0], positions[-1]) : max(positions[0], positions[-1]) + 1 : abs(stride)]
        return view.flip(0) if stride < 0 else view.clone(memory_format=torch.contiguous_format) if copies else view

    def write_tensor(self, values: Tensor) -> None:
        steps, view = len(values), self.track.time_first()
        positions, stride = self.positions[:steps], self.stride(steps)
        if self.width is not None:
            index = (torch.tensor(positions)[:, None] + torch.arange(self.width)).flatten()
            view[index] = values.movedim(self.track.axis + 1, 1).flatten(0, 1)
        elif stride > 0:
            view[positions[0] : positions[-1] + 1 : stride] = values
        else:
            view[positions[-1] : positions[0] + 1 : -stride] = values.flip(0)


def _kind_of(leaf: Any) -> Any:
    return (
        (leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad)
        if isinstance(leaf, Tensor)
        else isinstance(leaf, NUMBERS)
    )


def positions_in(index: Any, length: int | list[int], span: Span, room: int = 1) -> list[int]:
    """Negative ones count from the end. `length` may be one for each step."""
    given = list(itertools.islice(values_of(index), len(index.values) if type(index) is Varying else len(length)))  # type: ignore[arg-type]
    if not isinstance(given[0], int) or isinstance(given[0], bool):
        given = list(map(operator.index, given))
    if isinstance(length, int) and min(given) >= 0 and max(given) + room <= length:
        return given
    lengths = itertools.repeat(length) if isinstance(length, int) else length
    positions = [at + size if at < 0 else at for at, size in zip(given, lengths)]
    is_inside = (0 <= at <= size - room for at, size in zip(positions, lengths))
    span.cut_where_unequal(is_inside, itertools.repeat(True), "an index is out of range")
    return positions


def as_columns(slot: Slot, span: Span) -> dict[Path, Any]:
    """The leaves of a list's item: the first step's tensors, a `Varying` for each number, and what all steps share."""
    items = [slot.track.source[position] for position in slot.positions[: span.steps]]
    if isinstance(items[0], Tensor):
        span.cut_where_unequal(map(_kind_of, items), itertools.repeat(_kind_of(items[0])), _UNLIKE)
        return {(): items[0]}
    first = leaves_of(items[0])
    rows: list[dict[Path, Any]] = [{(): item} for item in items] if () in first else list(map(leaves_of, items))
    span.cut_where_unequal((row.keys() for row in rows), itertools.repeat(first.keys()), _UNLIKE)
    for path, leaf in first.items():
        column = [row[path] for row in rows[: span.steps]]
        if isinstance(leaf, (Tensor, *NUMBERS)):
            span.cut_where_unequal(map(_kind_of, column), itertools.repeat(_kind_of(leaf)), _UNLIKE)
            first[path] = leaf if isinstance(leaf, Tensor) else varying(column[: span.steps], span)
        elif count_equal(map(id, column), itertools.repeat(id(leaf)), len(column)) < len(column):
            raise Unfusable(f"each step takes another {type(leaf).__name__}")
    return first


class Access(NamedTuple):
    """An index into a tensor, taken apart."""

    track: Track
    positions: list[int]
    width: int | None
    rest: tuple[Any, ...]  # the index into the slot; empty if it takes all


def varies(part: Any) -> bool:
    parts = (part.start, part.stop, part.step) if type(part) is slice else (part,)
    return any(type(each) is Varying and not each.is_constant for each in parts)


def plain(part: Any) -> Any:
    if type(part) is slice:
        return slice(plain(part.start), plain(part.stop), plain(part.step))
    return part.constant("a size or an index changes from step to step") if type(part) is Varying else part


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or type(part) is bool:
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8) else 1


def read_access(source: Tensor, index: Sequence[Any], span: Span, fixes_later_axes: bool) -> Access:
    """Some part of the index `varies`."""
    parts: list[Any] = []
    for part in index:
        parts += [_ALL] * (source.dim() - sum(map(_axes_taken, index))) if part is Ellipsis else [part]
    at = next(position for position, part in enumerate(parts) if varies(part))
    moving, before, after = parts[at], list(map(plain, parts[:at])), list(map(plain, parts[at + 1 :]))
    *axes, axis = itertools.accumulate(map(_axes_taken, before), initial=0)
    fixed = tuple((own, range(source.shape[own])[part]) for own, part in zip(axes, before) if type(part) is int)
    time, width, length = axis - len(fixed), None, source.shape[axis]
    if fixes_later_axes:
        later = zip(itertools.accumulate(map(_axes_taken, after), initial=axis + 1), after)
        fixed += tuple((own, range(source.shape[own])[part]) for own, part in later if type(part) is int)
        after = [part for part in after if type(part) is not int]
    if type(moving) is slice:
        if moving.start is None or moving.stop is None or plain(moving.step) not in (None, 1):
            raise Unfusable("it takes a slice that grows or shrinks")
        width, after = plain(moving.stop - moving.start), [_ALL, *after]
        if width < 1 or not (moving.start >= 0 or moving.stop < 0):
            raise Unfusable("it takes an empty slice", 1)
        moving = moving.start
    rest = [part for part in before if type(part) is not int] + after
    is_all = all(type(part) is slice and part == _ALL for part in rest)
    positions = positions_in(moving, length, span, width or 1)
    return Access(Track(source, time, fixed), positions, width, () if is_all else tuple(rest))
