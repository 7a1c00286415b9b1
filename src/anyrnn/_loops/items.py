"""What is left of an iterator, read without advancing it."""

import itertools
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._loops.varying import MIN_SPAN

ENDLESS, MAX_SELECTED = 1 << 48, 2
_SEQUENCES: list[Any] = [[], (), range(1), np.zeros(1)]
_OVER_SEQUENCES = {*map(type, map(iter, _SEQUENCES)), *map(type, map(reversed, _SEQUENCES))}


class Unbound:
    """`tensor.unbind(axis)`, which is put off while only a few of the pieces are taken."""

    def __init__(self, tensor: Tensor, axis: int = 0) -> None:
        self._length, self.is_skipping = tensor.size(axis), False
        self.tensor, self.axis = tensor, axis % tensor.dim()
        self._pieces: Sequence[Tensor] = ()
        self._taken, self._has_grad = 0, torch.is_grad_enabled()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> Tensor | None:
        if position >= self._length:
            raise IndexError
        if self.is_skipping:
            return None
        self._taken += 1
        if self._pieces:
            return self._pieces[position]
        with torch.set_grad_enabled(self._has_grad):
            if self._taken <= MAX_SELECTED:  # each has a backward as large as the whole
                return self.tensor.select(self.axis, position)
            self._pieces = self.tensor.unbind(self.axis)
        return self._pieces[position]


def lazily(value: Any) -> Any:
    return Unbound(value) if type(value) is Tensor and value.dim() and len(value) > MIN_SPAN else value


def iterating(function: Any) -> Any:
    """For a call whose result goes straight to a loop."""
    if function is enumerate or function is zip:
        return lambda *args, **kwargs: function(*map(lazily, args), **kwargs)
    own = getattr(function, "__self__", None) if type(function) is types.BuiltinMethodType else None
    if function is not torch.unbind and (type(own) is not Tensor or function.__name__ != "unbind"):
        return function

    def unbind(*args: Any, **kwargs: Any) -> Any:
        given: list[Any] = [own, *args] if type(own) is Tensor else list(args)
        given += [kwargs.get("dim", 0), None]
        tensor, axis = given[:2]
        is_plain = type(tensor) is Tensor and type(axis) is int and -tensor.dim() <= axis < tensor.dim()
        return Unbound(tensor, axis) if is_plain and tensor.size(axis) > MIN_SPAN else function(*args, **kwargs)

    return unbind


class Column(NamedTuple):
    source: Any  # None where the positions are themselves the items
    positions: range


Items = Column | list[Any]  # a list for a tuple of items, as from `zip`


def items_of(iterator: Iterator[Any], met: set[int] | None = None) -> Items | None:
    """None unless it is made of ranges and sequences. Those say how they would be pickled, which is all of it."""
    kind, met = type(iterator), set() if met is None else met
    if (kind not in _OVER_SEQUENCES and kind not in (zip, enumerate, itertools.count)) or id(iterator) in met:
        return None
    met.add(id(iterator))
    if kind is itertools.count:
        found = re.fullmatch(r"count\((-?\d+)\)", repr(iterator))
        return found and Column(None, range(int(found[1]), int(found[1]) + ENDLESS))
    reduced: Any = iterator.__reduce__()
    make, arguments, *rest = reduced
    if kind in _OVER_SEQUENCES:
        source: Any = arguments[0]
        done = rest[0] if rest and rest[0] is not None else 0
        if not isinstance(source, (range, list, tuple, np.ndarray, Unbound)):
            return None
        if isinstance(source, range):
            return Column(None, source[done:])
        return Column(source, range(done, -1, -1) if make is reversed and len(source) else range(done, len(source)))
    parts = [items_of(part, met) for part in (arguments if kind is zip else arguments[:1])]
    if not parts or any(part is None for part in parts):
        return None
    start: Any = arguments[-1]
    return parts if kind is zip else [Column(None, range(start, start + count_of(parts))), *parts]


def skip(iterator: Iterator[Any], steps: int) -> None:
    sources = _sources(items_of(iterator) or [])
    lazy = [source for source in sources if type(source) is Unbound]
    for source in lazy:
        source.is_skipping = True
    next(itertools.islice(iterator, steps, steps), None)
    for source in lazy:
        source.is_skipping = False


def _sources(items: Items) -> list[Any]:
    return [items.source] if isinstance(items, Column) else [source for part in items for source in _sources(part)]


def every(items: Items, first: int, period: int) -> Items:
    if isinstance(items, Column):
        return Column(items.source, items.positions[first::period])
    return [every(part, first, period) for part in items]


def count_of(items: Items) -> int:
    return len(items.positions) if isinstance(items, Column) else min(map(count_of, items))
