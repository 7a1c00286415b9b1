"""Reads and writes each kind of mutable Python object alike, as contents under keys."""

import contextlib
import copy
import enum
import operator
import pickle
import random
from typing import Any, NamedTuple

import numpy as np

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

_MISSING = object()


class Kind(enum.Enum):
    ATTRIBUTES = enum.auto()  # an object's `__dict__`, or a module's parameters, buffers or submodules
    ITEMS = enum.auto()  # a dict
    NAMES = enum.auto()  # some of a Python module's globals
    CLASS = enum.auto()  # some of its attributes
    SLOTS = enum.auto()
    CELL = enum.auto()  # of a closure
    # These have no keys, and change as a whole.
    SEQUENCE = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()


_ATTRIBUTES, _ITEMS, _NAMES = Kind.ATTRIBUTES, Kind.ITEMS, Kind.NAMES


def contents_of(kind: Kind, value: Any, keys: Any) -> Any:
    if kind is _ATTRIBUTES or kind is _ITEMS:
        return dict(value)
    if kind is _NAMES or kind is Kind.CLASS:
        namespace = value if kind is _NAMES else vars(value)
        return {key: namespace[key] for key in keys if key in namespace}
    if kind is Kind.SLOTS:
        return {key: getattr(value, key) for key in keys if hasattr(value, key)}
    if kind is Kind.CELL:
        with contextlib.suppress(ValueError):  # it is empty
            return {next(iter(keys)): value.cell_contents}
        return {}
    if kind is Kind.SEQUENCE:
        return list(value)
    if kind is Kind.ARRAY:
        return copy.copy(value)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if isinstance(value, random.Random) else value.get_state()


class Holder(NamedTuple):
    kind: Kind
    value: Any
    owner: Any  # what a user would call it by: the object whose `__dict__` it is
    keys: Any  # where only some count
    contents: Any  # when it was first met

    def present(self) -> Any:
        return contents_of(self.kind, self.value, self.keys)

    def changed(self, before: Any) -> list[Any]:
        """The keys under which it holds other objects now. A holder without keys has the key ""."""
        kind = self.kind
        now = self.value if kind is _ATTRIBUTES else self.present()
        if type(before) is dict and kind is not Kind.GENERATOR:
            if len(now) == len(before) and all(map(operator.is_, list(now.values()), before.values())):
                return []
            return [key for key in {**before, **now} if before.get(key, _MISSING) is not now.get(key, _MISSING)]
        if kind is Kind.SEQUENCE:
            same = len(now) == len(before) and all(map(operator.is_, now, before))
        elif kind is Kind.ARRAY:
            same = _as_bytes(now) == _as_bytes(before)
        else:
            same = now == before if isinstance(self.value, random.Random) else _as_bytes(now) == _as_bytes(before)
        return [] if same else [""]

    def put_back(self, contents: Any, keys: list[Any]) -> None:
        kind, value = self.kind, self.value
        if kind is Kind.SEQUENCE:
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(contents)
        elif kind is Kind.ARRAY:
            value[... if isinstance(value, np.ndarray) else slice(None)] = contents
        elif kind is Kind.GENERATOR:
            _set_draws(value, contents)
        else:
            for key in keys:
                self._put(key, contents.get(key, _MISSING))

    def _put(self, key: Any, item: Any) -> None:
        if self.kind in (_ATTRIBUTES, _ITEMS, _NAMES):
            if item is _MISSING:
                self.value.pop(key, None)
            else:
                self.value[key] = item
            return
        name = "cell_contents" if self.kind is Kind.CELL else key
        if item is _MISSING:
            delattr(self.value, name)
        else:
            setattr(self.value, name, item)


def _as_bytes(state: Any) -> bytes:
    return pickle.dumps(state, protocol=4)


def _set_draws(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
