"""Stand-ins for what a loop collects its results in. They do only what can be done for all steps at once."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch

from anyrnn._loops.guess import Growth, Guess
from anyrnn._loops.pieces import joining
from anyrnn._loops.places import Opaque
from anyrnn._loops.tracks import Slot, Track, plain, positions_in
from anyrnn._loops.varying import Span, Unfusable, Varying, Wrong

_READS_ALL = "each step reads all of something that it makes longer"


class Reader(Protocol):
    """The body."""

    guess: Guess
    span: Span

    def slot(self, track: Track, positions: list[int]) -> Slot: ...

    def read(self, track: Track, positions: list[int]) -> Any: ...


class _Backwards:
    """A list, seen from its end."""

    def __init__(self, real: list[Any]) -> None:
        self._real = real

    def __len__(self) -> int:
        return len(self._real)

    def __getitem__(self, position: int) -> Any:
        return self._real[~position]

    def __setitem__(self, positions: slice, items: Sequence[Any]) -> None:
        self._real.reverse()
        self._real[positions] = items
        self._real.reverse()


class WrittenList:
    """Stands for a list that the loop appends to or stores in."""

    def __init__(self, body: Reader, real: list[Any], growth: int) -> None:
        self.body, self.real, self.growth, self.appended = body, real, growth, 0
        self._at_front = id(real) in body.guess.fronts
        self.source: Any = _Backwards(real) if self._at_front else real  # it grows at its end

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def lengths(self) -> list[int]:
        first = len(self.real) + self.appended
        return [first + step * self.growth for step in range(self.body.span.steps + 1)]

    def append(self, value: Any) -> None:
        if self._at_front:
            raise Unfusable("it adds to both ends of a list")
        self._add(value)

    def insert(self, index: Any, value: Any) -> None:
        if plain(index) != 0:
            raise Unfusable("it inserts into the middle of a list")
        if not self._at_front:
            self.body.guess.fronts.add(id(self.real))
            raise Wrong
        self._add(value)

    def _add(self, value: Any) -> None:
        if self.appended == self.growth:
            self.body.guess.lists[id(self.real)] = self.real, self.growth + 1
            raise Wrong
        self._store(self.lengths(), value)
        self.appended += 1

    def extend(self, values: Any) -> "WrittenList":
        for value in values:
            self.append(value)
        return self

    __iadd__ = extend

    def _store(self, positions: list[int], value: Any) -> None:
        slot = self.body.slot(Track(self.source), positions)
        slot.value, slot.is_written = value, True

    def _positions(self, index: Any) -> list[int]:
        if type(index) is slice:
            raise Unfusable("it takes a slice of a list that it writes to")
        return positions_in(~index if self._at_front else index, self.lengths(), self.body.span)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice and index.stop is index.step is None and type(index.start) is int and index.start < 0:
            if (missing := -index.start - self.lengths()[0]) > 0:
                raise Unfusable("it takes a slice of a list that it writes to", missing)
            return [self[at] for at in range(index.start, 0)]
        return self.body.read(Track(self.source), self._positions(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        self._store(self._positions(index), value)

    def __bool__(self) -> bool:
        return bool(Varying(self.lengths(), self.body.span))

    def __len__(self) -> int:
        return int(Varying(self.lengths(), self.body.span).constant("it needs the length of a list that grows"))

    def __iter__(self) -> Any:
        raise Unfusable("each step reads all of a list that it writes to")

    __eq__ = __repr__ = __reversed__ = __contains__ = __iter__  # type: ignore[assignment]


class Growing(Opaque):
    """Stands for a tensor, a tuple or a list that each step replaces with a longer one. Its new parts go to a list."""

    def __init__(self, parts: WrittenList, growth: Growth, real: Any) -> None:
        self.parts, self.growth, self.real, self.version = parts, growth, real, parts.appended

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    @property
    def is_latest(self) -> bool:
        return self.version == self.parts.appended

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unfusable(_READS_ALL, 1)

    __getattr__ = __iter__ = __len__ = __eq__ = __setitem__ = __repr__ = _refuse

    def __bool__(self) -> bool:
        return self._refuse() if self.growth.axis is not None or not self.real else True

    def _extended(self, parts: Sequence[Any], at_front: bool) -> "Growing":
        if not self.is_latest or at_front != self.growth.at_front:
            self._refuse()
        self.parts.extend(reversed(parts) if at_front else parts)
        return Growing(self.parts, self.growth, self.real)

    def _plus(self, other: Any, at_front: bool) -> "Growing":
        is_alike = type(other) is type(self.real) and self.growth.axis is None
        return self._extended(other, at_front) if is_alike else self._refuse()

    def __radd__(self, other: Any) -> "Growing":
        return self._plus(other, True)

    def __add__(self, other: Any) -> "Growing":
        return self._plus(other, False)

    def __iadd__(self, other: Any) -> "Growing":
        return self._plus(other, False) if type(self.real) is tuple else self._refuse()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """With this, torch takes it for an argument. The trial's mode takes the calls that it can."""
        raise Unfusable(_READS_ALL, 1)

    def concatenated(self, tensors: Sequence[Any], dim: int = 0) -> "Growing":
        at_front = tensors[0] is not self
        others = tensors[:-1] if at_front else tensors[1:]
        if dim % self.real.dim() != self.growth.axis or any(type(other) is Growing for other in others):
            self._refuse()
        if any(other.dtype != self.real.dtype for other in others):
            self._refuse()
        return self._extended([other.clone() for other in others], at_front)

    def __getitem__(self, index: Any) -> Any:
        """Only from its newest part."""
        axis, at_front = self.growth
        if not self.is_latest:
            self._refuse()
        if axis is None:
            return self.parts[-1] if type(index) is int and index == (0 if at_front else -1) else self._refuse()
        parts = list(index) if type(index) is tuple else [index]
        is_plain = all(type(part) in (int, slice) for part in parts) and axis < len(parts) and not at_front
        return self.parts[-1].clone()[index] if is_plain and parts[axis] in (-1, slice(-1, None)) else self._refuse()

    def joined(self, parts: Sequence[Any]) -> Any:
        """With the parts of all steps."""
        axis, at_front = self.growth
        parts = parts[::-1] if at_front else parts
        new = type(self.real)(parts) if axis is None else joining(torch.cat)(parts, axis)
        pair = (new, self.real) if at_front else (self.real, new)
        return pair[0] + pair[1] if axis is None else torch.cat(pair, axis)
