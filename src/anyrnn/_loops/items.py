"""What is left of an iterator, read without advancing it."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

ENDLESS = 1 << 48
_OVER_SEQUENCES = {
    type(make(sequence))
    for make in (iter, reversed)
    for sequence in ([], (), range(1), np.zeros(1))  # type: ignore[operator]
}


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
    make, arguments, *rest = iterator.__reduce__()
    if kind in _OVER_SEQUENCES:
        source: Any = arguments[0]
        done = rest[0] if rest and rest[0] is not None else 0
        if not isinstance(source, (range, list, tuple, np.ndarray)):
            return None
        if isinstance(source, range):
            return Column(None, source[done:])
        return Column(source, range(done, -1, -1) if make is reversed and len(source) else range(done, len(source)))
    parts = [items_of(part, met) for part in (arguments if kind is zip else arguments[:1])]  # type: ignore[arg-type]
    if not parts or any(part is None for part in parts):
        return None
    start: Any = arguments[-1]
    return parts if kind is zip else [Column(None, range(start, start + count_of(parts))), *parts]


def over_tensors(items: Items, whole: Tensor | None = None) -> Items:
    """Takes the pieces of a tensor from that tensor. `whole` is the one that the items are of, if that is known."""
    if not isinstance(items, Column):
        return list(map(over_tensors, items))
    pieces = items.source
    if whole is not None:
        return Column(whole, items.positions)
    if type(pieces) is not tuple or len(pieces) < 2 or set(map(type, pieces)) != {Tensor}:
        return items
    first, stride = pieces[0], pieces[1].storage_offset() - pieces[0].storage_offset()
    kinds = {(piece.shape, piece.stride(), piece.dtype, piece.requires_grad, id(piece._base)) for piece in pieces}
    are_even = all(map(int.__eq__, map(Tensor.storage_offset, pieces), itertools.count(first.storage_offset(), stride)))
    if len(kinds) > 1 or first.requires_grad or first._base is None or stride < 1 or not are_even:
        return items
    return Column(first.as_strided((len(pieces), *first.shape), (stride, *first.stride())), items.positions)


def every(items: Items, first: int, period: int) -> Items:
    if isinstance(items, Column):
        return Column(items.source, items.positions[first::period])
    return [every(part, first, period) for part in items]


def count_of(items: Items) -> int:
    return len(items.positions) if isinstance(items, Column) else min(map(count_of, items))
