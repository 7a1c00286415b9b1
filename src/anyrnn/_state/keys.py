"""Keys as people hold them, brought to int64 rows or to a list of strings."""

import itertools
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from anyrnn._batch.flags import to_array
from anyrnn._batch.layout import Flags, Grid, Integers, Layout, Ragged
from anyrnn._codegen.cpu.keymap import KeyMap

_EXPECTED = "keys must be integers [N], integer coordinates [N, D] or strings [N]"
_MISSING = ("NoneType", "NAType", "NaTType", "MaskedConstant")


class Keys(NamedTuple):
    values: Integers | list[str]  # integers are contiguous `[N, D]`, with D = 1 for plain ones
    kind: str  # as a message says it
    unsigned: bool = False  # some are 2^63 or more, and are held as the int64 with the same bits

    @property
    def size(self) -> int:
        return len(self.values)

    def at(self, positions: Integers) -> "Keys":
        if isinstance(self.values, list):
            return Keys(list(map(self.values.__getitem__, positions.tolist())), self.kind)
        return Keys(self.values[positions], self.kind, self.unsigned)

    def show(self, position: int) -> str:
        if isinstance(self.values, list):
            return repr(self.values[position])
        numbers = self.values[position].view(np.uint64 if self.unsigned else np.int64).tolist()
        return str(numbers[0] if self.kind == INTEGERS else tuple(numbers))

    def first_seen(self) -> Integers | None:
        """For each key, the position where it first occurs. None if all are distinct."""
        if self.size < 2:
            return None
        positions = np.arange(self.size)
        if isinstance(self.values, list):
            seen: dict[str, int] = {}
            firsts = np.fromiter(map(seen.setdefault, self.values, itertools.count()), np.int64, self.size)
        else:
            firsts = KeyMap(self.size).add(self.values, self.values, positions)
        return None if (firsts == positions).all() else firsts

    def require_distinct(self, advice: str) -> None:
        if (firsts := self.first_seen()) is not None:
            again = int(np.flatnonzero(firsts != np.arange(self.size))[0])
            raise ValueError(
                f"keys must be distinct, but keys[{firsts[again]}] and keys[{again}] are both "
                f"{self.show(again)}; {advice}"
            )


INTEGERS, STRINGS = "integers", "strings"


def row_numbers(rows: int) -> Keys:
    return Keys(np.arange(rows, dtype=np.int64)[:, None], INTEGERS)


def into_rows(keys: Keys, starts: Flags | None, distinct: bool = False) -> tuple[Keys, Layout]:
    """For events: a row for each distinct key, in the order that they first occur."""
    if distinct or (firsts := keys.first_seen()) is None:
        return keys, Grid(1, keys.size, starts=None if starts is None else starts[None])
    counts = np.bincount(firsts)
    rows = np.flatnonzero(counts)
    # Sorting each event's position along with its key is several times faster than a stable argsort.
    events = np.sort(firsts * keys.size + np.arange(keys.size)) % keys.size
    return keys.at(rows), Ragged(counts[rows], events, starts)


def read_keys(keys: Any) -> Keys:
    """The result may share the caller's memory, and is not kept."""
    if isinstance(keys, (list, tuple)):
        return _from_objects(keys)
    if isinstance(keys, (str, bytes, int, np.generic)):
        raise TypeError(f"{_EXPECTED}, but is the single value {keys!r}; put it in a list")
    if isinstance(keys, (Set, Mapping)) or hasattr(keys, "__next__"):
        raise TypeError(f"{_EXPECTED}, but is a {type(keys).__name__}; convert it with list()")
    if isinstance(keys, Tensor) and keys.is_floating_point() and keys.numel():
        raise _floats(str(keys.dtype), bool(keys.isnan().any()))
    if isinstance(keys, np.ma.MaskedArray) and np.ma.is_masked(keys):
        raise _missing(int(np.nonzero(np.ma.getmaskarray(keys))[0][0]), "masked")
    if not isinstance(keys, (Tensor, np.ndarray)):
        _require_no_nulls(keys)
        if hasattr(keys, "itertuples") and len(set(keys.dtypes)) > 1:  # NumPy would make floats of int64 and uint64
            return _from_objects(list(keys.itertuples(index=False)))
    return _from_array(to_array(keys, "keys"))


def _require_no_nulls(keys: Any) -> None:
    """Arrow's nulls must be asked for: on their way to NumPy, those of a dictionary column become values."""
    if hasattr(keys, "itertuples"):
        columns = [column for _, column in keys.items()]
    else:
        columns = keys.columns if hasattr(keys, "schema") and hasattr(keys, "num_columns") else [keys]
    for column in columns:
        if getattr(column, "null_count", 0) and hasattr(column, "to_pylist"):
            raise _missing(column.to_pylist().index(None), "null")
        if getattr(column, "hasnans", False) if getattr(column, "nlevels", 1) == 1 else False:
            raise _missing(int(np.argmax(np.asarray(column.isna()))), "NaN or null")


def _from_array(array: NDArray[Any]) -> Keys:
    kind = array.dtype.kind
    if array.ndim not in (1, 2) or array.shape[1:] == (0,):
        raise ValueError(f"{_EXPECTED}, but has shape {list(array.shape)}")
    if kind in "OUST":
        return _from_objects(array.tolist())
    if kind not in "iu" and len(array):
        if kind == "f":
            gaps = np.nonzero(np.isnan(array))[0]
            raise _missing(int(gaps[0]), "NaN or null") if len(gaps) else _floats(str(array.dtype), False)
        advice = "to choose by a mask, pass the keys that it selects" if kind == "b" else "convert them to integers"
        raise TypeError(f"{_EXPECTED}, but holds {array.dtype}; {advice}")
    unsigned = kind == "u" and array.dtype.itemsize == 8 and len(array) > 0 and int(array.max()) >= 1 << 63
    values = np.ascontiguousarray(array, dtype=np.int64)
    if array.ndim == 1:
        return Keys(values[:, None], INTEGERS, unsigned)
    return Keys(values, f"coordinates of {array.shape[1]} integers", unsigned)


def _from_objects(items: Any) -> Keys:
    """NumPy alone would take True for 1, and 1 for "1" beside a string."""
    types = set(map(type, items))
    if types == {str}:
        return Keys(list(items), STRINGS)
    if types and all(issubclass(of, (str, bytes)) for of in types):
        return Keys(list(map(_as_text, items)), STRINGS)
    if any(issubclass(of, (Tensor, np.ndarray)) for of in types):
        items = [item.tolist() if isinstance(item, (Tensor, np.ndarray)) else item for item in items]
        types = set(map(type, items))
    shape: tuple[int, ...] = (len(items),)
    if types and all(issubclass(of, (tuple, list)) for of in types):
        widths = set(map(len, items))
        if len(widths) > 1:
            raise ValueError(f"{_EXPECTED}, but holds coordinates of {min(widths)} and of {max(widths)} numbers")
        shape, items = (len(items), *widths), list(itertools.chain.from_iterable(items))
        items = (
            [item.tolist() if isinstance(item, Tensor) else item for item in items]
            if Tensor in set(map(type, items))
            else items
        )
        types = set(map(type, items))
    if bool in types or not all(issubclass(of, (int, np.integer)) for of in types):
        raise _explain(items, shape[1] if len(shape) > 1 else 1)
    return _from_array(_as_integers(items if types == {int} else list(map(int, items))).reshape(shape))


def _as_text(item: str | bytes) -> str:
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else str.__str__(item)


def _as_integers(items: list[int]) -> NDArray[Any]:
    try:
        return np.array(items, dtype=np.int64)
    except OverflowError:
        if min(items) >= 0 and max(items) < 1 << 64:
            return np.array(items, dtype=np.uint64)
    raise ValueError(
        f"integer keys must fit in int64, or all in uint64, but range from {min(items)} to {max(items)}; "
        "convert them to strings"
    )


def _explain(items: list[Any], width: int) -> Exception:
    for position, item in enumerate(items):
        if type(item).__name__ in _MISSING or (isinstance(item, (float, np.floating)) and item != item):
            return _missing(position // width, repr(item))
    if any(isinstance(item, (float, np.floating)) for item in items):
        return _floats("floats", False)
    if all(isinstance(item, (str, bytes)) for item in items):
        return TypeError(f"{_EXPECTED}, but holds rows of strings; pass one column, or join each row into one string")
    names = sorted({type(item).__name__ for item in items})
    return TypeError(f"{_EXPECTED}, all of one kind, but holds values of type {' and '.join(names)}")


def _missing(position: int, what: str) -> Exception:
    return ValueError(f"keys must have no missing values, but keys[{position}] is {what}; drop or fill those events")


def _floats(what: str, gaps: bool) -> Exception:
    if gaps:
        return ValueError(f"keys must have no missing values, but holds NaN ({what}); drop or fill those events")
    return TypeError(f"{_EXPECTED}, but holds floats ({what}), which can merge distinct ids; convert them to integers")
