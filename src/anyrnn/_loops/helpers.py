"""What the rewritten copy of a body calls, where Python would ask a `Varying` for a single value."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from anyrnn._loops.body import running
from anyrnn._loops.collected import Growing, WrittenList
from anyrnn._loops.tracks import Track, positions_in, varies
from anyrnn._loops.varying import Varying, Wrong, lifted


class _Indexed:
    """A sequence that takes a `Varying` for an index."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __getitem__(self, index: Any) -> Any:
        source, body = self.source, running.body
        if isinstance(source, (np.ndarray, range)):
            parts = index if type(index) is tuple else (index,)
            found = lifted(lambda *at: self.source[at if type(index) is tuple else at[0]], *parts)
            return source[index] if found is NotImplemented else found
        if type(index) is not Varying or index.is_constant:
            return source[index]
        return body.read(Track(source), positions_in(index, len(source), body.span))

    def __setitem__(self, index: Any, value: Any) -> None:
        guess = running.body.guess
        if type(self.source) is list and varies(index) and id(self.source) not in guess.lists:
            guess.lists[id(self.source)] = self.source, 0
            raise Wrong
        self.source[index] = value

    def __delitem__(self, index: Any) -> None:
        del self.source[index]


class _Picked:
    """`x[i]` of a tensor, where the next index follows at once. Both together may pick from a track."""

    def __init__(self, source: Tensor, first: tuple[int, ...] | None = None) -> None:
        self.source, self.first = source, first

    def _whole(self, index: Any) -> tuple[Any, ...]:
        return *(self.first or ()), *(index if type(index) is tuple else (index,))

    def __getitem__(self, index: Any) -> Any:
        if self.first is None:
            return _Picked(self.source, (index,)) if type(index) is int else self.source[index]
        return self.source[self._whole(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.source[self._whole(index)] = value


class Helpers:
    @staticmethod
    def indexed(source: Any) -> Any:
        return _Indexed(source) if type(source) in (list, tuple, range, np.ndarray) else source

    @staticmethod
    def indexed_twice(source: Any) -> Any:
        return _Picked(source) if issubclass(type(source), Tensor) else Helpers.indexed(source)

    @staticmethod
    def called(function: Any) -> Any:
        if function is len:
            return _length
        if function is type:
            return _type
        if function is not int and function is not float and getattr(function, "__self__", None) is not math:
            return function

        def call(*args: Any, **kwargs: Any) -> Any:
            found = NotImplemented if kwargs else lifted(function, *args)
            return function(*args, **kwargs) if found is NotImplemented else found

        return call


def _type(value: Any, *rest: Any) -> Any:
    return value.__class__ if type(value) in (Varying, WrittenList, Growing) else type(value, *rest)


def _length(value: Any) -> Any:
    return Varying(value.lengths(), value.body.span) if type(value) is WrittenList and value.growth else len(value)
