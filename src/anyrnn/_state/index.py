"""From keys to *slots*, the rows of a state table, and back."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Integers
from anyrnn._codegen.cpu.keymap import KeyMap
from anyrnn._state.columns import grown
from anyrnn._state.keys import INTEGERS, STRINGS, Keys

# Makes a change that has been prepared, so that it cannot fail. To run it twice is harmless.
Change = Callable[[], None]


class IntegerIndex:
    def __init__(self, kind: str, width: int) -> None:
        self.kind = kind
        self._keys = np.zeros((0, width), dtype=np.int64)
        self._map = KeyMap(0)
        self._high_bit: str | None = None  # what the stored keys that have it mean by it

    def find(self, keys: Keys) -> Integers:
        values = _integers(keys)
        if self._high_bit and _high_bit(keys) not in (None, self._high_bit):
            raise ValueError(
                f"integer keys must fit in int64, or all in uint64, but {_high_bit(keys)} keys are given and "
                f"{self._high_bit} ones are stored; convert them to strings"
            )
        return self._map.find(self._keys, values)

    def add(self, keys: Keys, slots: Integers, capacity: int, used: Callable[[], Integers]) -> Change:
        """`capacity` is the table's. `used` gives the slots that have keys already."""
        values, high_bit = _integers(keys), self._high_bit or _high_bit(keys)
        self._keys = grown(self._keys, capacity, 0)
        if (needed := int(slots.max()) + 1) > self._map.capacity:
            larger, old = KeyMap(needed), used()
            larger.add(self._keys, self._keys[old], old)
            self._map = larger

        def change() -> None:
            self._keys[slots], self._high_bit = values, high_bit
            self._map.add(self._keys, values, slots)

        return change

    def remove(self, slots: Integers) -> None:
        self._map.remove(self._keys, self._keys[slots])

    def at(self, slots: Integers) -> Keys:
        values = self._keys[slots]
        return Keys(values, self.kind, self._high_bit == _HUGE and bool((values < 0).any()))


class StringIndex:
    kind = STRINGS

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._keys = np.full(0, None, dtype=object)

    def find(self, keys: Keys) -> Integers:
        return np.fromiter(map(self._slots.get, _strings(keys), itertools.repeat(-1)), np.int64, keys.size)

    def add(self, keys: Keys, slots: Integers, capacity: int, used: Callable[[], Integers]) -> Change:
        self._keys = grown(self._keys, capacity, None)

        def change() -> None:
            self._keys[slots] = np.array(keys.values, dtype=object)
            self._slots.update(zip(_strings(keys), slots.tolist()))

        return change

    def remove(self, slots: Integers) -> None:
        for key in self._keys[slots]:
            self._slots.pop(key, None)
        self._keys[slots] = None

    def at(self, slots: Integers) -> Keys:
        return Keys(self._keys[slots].tolist(), STRINGS)


Index = IntegerIndex | StringIndex

_HUGE = "2^63 or larger"


def index_for(keys: Keys) -> Index:
    return StringIndex() if isinstance(keys.values, list) else IntegerIndex(keys.kind, keys.values.shape[1])


def as_given(keys: Keys) -> Tensor | list[str]:
    if isinstance(keys.values, list):
        return keys.values
    values = keys.values[:, 0] if keys.kind == INTEGERS else keys.values
    return torch.from_numpy(values.view(np.uint64) if keys.unsigned else values)


def _high_bit(keys: Keys) -> str | None:
    return None if _integers(keys).min() >= 0 else _HUGE if keys.unsigned else "negative"


def _integers(keys: Keys) -> Integers:
    assert isinstance(keys.values, np.ndarray)
    return keys.values


def _strings(keys: Keys) -> list[str]:
    assert isinstance(keys.values, list)
    return keys.values
