"""A hash table from rows of integers to their positions in an array, with a whole batch looked up in one call.

A dict would take 100 bytes for each key and a turn of Python for each lookup. This is open addressing with
linear probing. A bucket holds a position plus one, or 0; the keys themselves stay in the caller's array.
"""

import ctypes
import functools
import os
from typing import Any

import numpy as np

from anyrnn._batch.layout import Integers
from anyrnn._codegen.cpu import jit
from anyrnn._codegen.cpu.code import I64, POINTER, Code, Value, new_module
from anyrnn._codegen.cpu.target import host

# Unknown to whoever chooses the keys, who could otherwise make them all collide. No result depends on it.
_SEED = int.from_bytes(os.urandom(7), "little")
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_AHEAD = 8


class KeyMap:
    """In all methods, `keys` and `queries` are contiguous int64 `[count, width]`."""

    def __init__(self, capacity: int) -> None:
        self._buckets = np.zeros(max(16, 1 << (2 * capacity - 1).bit_length()), dtype=np.int64)
        self.capacity = len(self._buckets) // 2  # the caller never adds more
        self._plain: dict[bytes, int] = {}  # in their place, where no generated code may run

    def find(self, keys: Integers, queries: Integers) -> Integers:
        """The position of each query in `keys`, or -1."""
        return self._call("probe", keys, queries, None)

    def add(self, keys: Integers, queries: Integers, positions: Integers) -> Integers:
        """Given `keys[positions] == queries`, adds those that are missing. Gives the position that each then has."""
        return self._call("probe", keys, queries, positions)

    def remove(self, keys: Integers, queries: Integers) -> None:
        self._call("remove", keys, queries, None)

    def _call(self, name: str, keys: Integers, queries: Integers, positions: Integers | None) -> Integers:
        arrays = (keys, queries) if positions is None else (keys, queries, positions)
        assert all(array.dtype == np.int64 and array.flags.c_contiguous for array in arrays)
        assert keys.shape[1] == queries.shape[1]
        if not _routines():
            return self._call_in_python(name, queries, positions)
        found = np.empty(len(queries), dtype=np.int64)
        buckets = self._buckets
        _routines()[name](
            *(buckets.ctypes.data, len(buckets) - 1, _SEED, keys.ctypes.data, keys.shape[1]),
            *(queries.ctypes.data, len(queries), found.ctypes.data, 0 if positions is None else positions.ctypes.data),
        )
        return found

    def _call_in_python(self, name: str, queries: Integers, positions: Integers | None) -> Integers:
        act = self._plain.pop if name == "remove" else self._plain.get if positions is None else self._plain.setdefault
        defaults = [-1] * len(queries) if positions is None else positions.tolist()
        return np.array([act(query.tobytes(), default) for query, default in zip(queries, defaults)], np.int64)


@functools.cache
def _routines() -> dict[str, Any]:
    if not jit.may_execute():
        return {}
    module = new_module()
    _Routine(module, "probe").probe()
    _Routine(module, "remove").remove()
    code = jit.load(module, host())
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 9)
    return {"kept alive": code, **{name: signature(address) for name, address in code.addresses.items()}}


class _Routine:
    def __init__(self, module: Any, name: str) -> None:
        self._code = Code(module, name, [POINTER, I64, I64, POINTER, I64, POINTER, I64, POINTER, POINTER])
        self._buckets, self._mask, self._seed, self._keys, self._width = self._code.parameters[:5]
        self._queries, self._count, self._found, self._positions = self._code.parameters[5:]

    def _row(self, array: Value, position: Value) -> Value:
        return array + position * self._width * 8

    def _home(self, key: Value) -> Value:
        mixed = self._code.variable(self._seed)
        with self._code.loop(self._width) as column:
            mixed.value ^= key[column]
            for multiplier in _MULTIPLIERS:
                product = mixed.value * multiplier
                mixed.value = product ^ product.unsigned_shift(32)
        return mixed.value & self._mask

    def _search(self, query: Value, home: Value) -> Value:
        """The bucket that holds the query, or the empty one where it would go."""
        code = self._code
        bucket = code.variable(home)
        with code.repeat() as only_while:
            entry = self._buckets[bucket.value]
            only_while(entry.ne(0))
            difference = code.variable(0)
            with code.loop(self._width) as column:
                difference.value |= query[column] ^ self._row(self._keys, entry - 1)[column]
            only_while(difference.value.ne(0))
            bucket.value = (bucket.value + 1) & self._mask
        return bucket.value

    def probe(self) -> None:
        code, buckets, found = self._code, self._buckets, self._found
        with code.loop(self._count) as i:
            found[i] = self._home(self._row(self._queries, i))
        with code.loop(self._count) as i:
            # In a large table, both the bucket and the key that it points to miss the cache.
            far, near = (found[(i + ahead).at_most(self._count - 1)] for ahead in (2 * _AHEAD, _AHEAD))
            code.prefetch(buckets + far * 8)
            code.prefetch(self._row(self._keys, buckets[near] - 1))
            bucket = self._search(self._row(self._queries, i), found[i])
            with code.when(buckets[bucket].eq(0) & self._positions.convert("ptrtoint", I64).ne(0)):
                buckets[bucket] = self._positions[i] + 1
            found[i] = buckets[bucket] - 1
        code.finish()

    def remove(self) -> None:
        """Later entries move back into the gap, so that no search ends there too early."""
        code, buckets, mask = self._code, self._buckets, self._mask
        with code.loop(self._count) as i:
            query = self._row(self._queries, i)
            first = self._search(query, self._home(query))
            with code.when(buckets[first].ne(0)):
                gap, bucket = code.variable(first), code.variable(first)
                with code.repeat() as only_while:
                    bucket.value = (bucket.value + 1) & mask
                    entry = buckets[bucket.value]
                    only_while(entry.ne(0))
                    displaced = (bucket.value - self._home(self._row(self._keys, entry - 1))) & mask
                    with code.when(displaced >= (bucket.value - gap.value) & mask):
                        buckets[gap.value] = entry
                        gap.value = bucket.value
                buckets[gap.value] = 0
        code.finish()
