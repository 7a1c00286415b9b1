"""What is left of an iterator, read without advancing it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_OVER_SEQUENCES = {
    type(make(sequence)) for make in (iter, reversed) for sequence in ([], (), range(1), np.zeros(1))  # type: ignore[operator]
}


class Column(NamedTuple):
    source: Any  # None where the positions are themselves the items
    positions: range


Items = Column | list[Any]  # a list for a tuple of items, as from `zip`


def items_of(iterator: Iterator[Any], met: set[int] | None = None) -> Items | None:
    """None unless it is made of ranges and sequences. Those say how they would be pickled, which is all of it."""
    kind, met = type(iterator), set() if met is None else met
    if (kind not in _OVER_SEQUENCES and kind not in (zip, enumerate)) or id(iterator) in met:
        return None
    met.add(id(iterator))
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


def count_of(items: Items) -> int:
    return len(items.positions) if isinstance(items, Column) else min(map(count_of, items))
