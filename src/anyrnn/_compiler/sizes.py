"""Sizes that are known only at run time.

An *extent* is an axis of the context that may differ from call to call, such as a source's padded length. A `Size` is a
polynomial in the extents, and stands wherever the IR has an integer. It is no `int`, so code that does not expect one
fails, and never goes on with a wrong number. A comparison or a division gives the answer that holds for all extents
from 2 up, or raises `Undecided`. A choice that only affects speed goes by the `typical` value.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from anyrnn._compiler.ir import Node, Shape
from anyrnn._core.errors import NotFusable
from anyrnn._core.specs import RowSpec

TYPICAL_EXTENT = 64

Monomial = tuple[int, ...]  # the numbers of the extents that are multiplied, in order

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Undecided(NotFusable):
    def __init__(self) -> None:
        super().__init__("it uses the length of its context in a way that needs a kernel for each length")


def polynomial(terms: Mapping[Monomial, int]) -> int:
    """A plain integer if it is constant."""
    kept = {monomial: terms[monomial] for monomial in sorted(terms, key=lambda m: (-len(m), m)) if terms[monomial]}
    return Size(kept) if any(kept) else kept.get((), 0)


def _terms(size: int) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


class Size(_Integer):
    def __init__(self, terms: dict[Monomial, int]) -> None:
        """Highest degree first."""
        self.terms, self._hash = terms, hash(tuple(terms.items()))

    def at(self, extents: Sequence[Any]) -> Any:
        return sum(math.prod([extents[at] for at in monomial], start=factor) for monomial, factor in self.terms.items())

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, (int, Size)):
            return NotImplemented
        ours, theirs = self.terms, _terms(other)
        return polynomial({monomial: ours.get(monomial, 0) + theirs.get(monomial, 0) for monomial in ours | theirs})

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, (int, Size)):
            return NotImplemented
        terms: Counter[Monomial] = Counter()
        for (left, first), (right, second) in itertools.product(self.terms.items(), _terms(other).items()):
            terms[tuple(sorted(left + right))] += first * second
        return polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __divmod__(self, other: Any) -> Any:
        return _divided(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _divided(other, self)

    def __floordiv__(self, other: Any) -> Any:
        return _divided(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return _divided(other, self)[0]

    def __mod__(self, other: Any) -> Any:
        return _divided(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return _divided(other, self)[1]

    def __lt__(self, other: Any) -> bool:
        return _is_negative(self - other)

    def __gt__(self, other: Any) -> bool:
        return _is_negative(other - self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        """As Python, for generated code."""
        terms = []
        for monomial, factor in self.terms.items():
            terms.append("*".join([str(factor)] * (factor != 1 or not monomial) + [f"n{at}" for at in monomial]))
        return terms[0] if len(terms) == 1 and "*" not in terms[0] else f"({' + '.join(terms)})"


def _is_negative(size: int) -> bool:
    if not isinstance(size, Size):
        return size < 0
    shifted = size.at([polynomial({(at,): 1, (): 2}) for at in range(count_extents(size))]).terms
    least = shifted.pop((), 0)
    if least >= 0 and min(shifted.values()) > 0:
        return False
    if least < 0 and max(shifted.values()) < 0:
        return True
    raise Undecided


def _divided(size: int, divisor: int) -> tuple[int, int]:
    (leading, unit), quotient = next(iter(_terms(divisor).items())), 0
    while terms := [
        {tuple((Counter(monomial) - Counter(leading)).elements()): factor // unit}
        for monomial, factor in _terms(size).items()
        if monomial and Counter(leading) <= Counter(monomial) and factor % unit == 0
    ]:
        part = polynomial(terms[0])
        quotient, size = quotient + part, size - part * divisor
    if not isinstance(size, Size) and not isinstance(divisor, Size):
        return quotient + size // divisor, size % divisor
    if size < 0:
        quotient, size = quotient - 1, size + divisor
    if size != 0 and not 0 <= size < divisor:
        raise Undecided
    return quotient, size


def is_multiple(size: int, unit: int) -> bool:
    """For all extents."""
    try:
        return size % unit == 0
    except Undecided:
        return False


def typical(size: int) -> int:
    return size.at([TYPICAL_EXTENT] * count_extents(size)) if isinstance(size, Size) else size


def sizes_in(value: Any) -> Iterator[Size]:
    """In a node's shape and parameters, or in any part of those."""
    if isinstance(value, Size):
        yield value
    elif isinstance(value, Node):
        yield from sizes_in((value.shape, value.params))
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from sizes_in(item)
    elif dataclasses.is_dataclass(value):
        yield from sizes_in(vars(value))


def count_extents(value: Any) -> int:
    """One more than the highest number among those that it uses."""
    return max((at + 1 for size in sizes_in(value) for monomial in size.terms for at in monomial), default=0)


class Extents:
    """Those of one call. It turns sizes into integers."""

    def __init__(self, values: Sequence[int] = ()) -> None:
        self.values = tuple(values)
        self._sizes: dict[Size, int] = {}
        self._nodes: dict[Node, Node] = {}

    def __call__(self, size: int) -> int:
        if not isinstance(size, Size):
            return size
        if (found := self._sizes.get(size)) is None:
            found = self._sizes[size] = size.at(self.values)
        return found

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self, shape)) if self.values else shape

    def specs(self, specs: tuple[RowSpec, ...]) -> tuple[RowSpec, ...]:
        return tuple([RowSpec(self.shape(features), *rest) for features, *rest in specs])  # type: ignore[arg-type]

    def node(self, node: Node) -> Node:
        """A stand-in with plain integers in its shape."""
        if not self.values:
            return node
        if (found := self._nodes.get(node)) is None:
            shape = self.shape(node.shape)
            found = self._nodes[node] = node if shape == node.shape else dataclasses.replace(node, shape=shape)
        return found


FIXED = Extents()
