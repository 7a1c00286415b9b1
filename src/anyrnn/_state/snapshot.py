"""A table as plain data and back. docs/state-format.md is the specification; every version must stay readable."""

import itertools
from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anyrnn._batch.layout import Integers, ranges
from anyrnn._core import trees
from anyrnn._core.errors import describe, dtype_name
from anyrnn._core.specs import RowSpec
from anyrnn._core.trees import LEAF, MAX_DEPTH, NOTHING, Structure
from anyrnn._state.columns import Columns, take
from anyrnn._state.history import History
from anyrnn._state.index import index_for
from anyrnn._state.keys import STRINGS, Keys, read_keys
from anyrnn._state.table import Table

FORMAT, VERSION = "anyrnn.Stateful", 1

Snapshot = dict[str, Any]


class Unreadable(ValueError):
    """Its text completes "cannot load ..., because"."""


def to_snapshot(table: Table, cell: dict[str, Any], copy: bool = True, plain: bool = True) -> Snapshot:
    """Without `copy`, its tensors may be the table's own memory. Without `plain`, it names the user's classes."""
    nesting = to_plain if plain else lambda structure: structure
    slots = table.slots()
    keys = table.keys(slots)
    tensors = _key_tensors(keys) | {"used_at": torch.from_numpy(table.used_at[slots])}
    snapshot = {"format": FORMAT, "version": VERSION, "cell": cell, "rows": table.rows, "state": None, "inputs": None}
    snapshot["keys"] = None if table.index is None else keys.kind.split()[0]
    snapshot["unsigned"] = keys.unsigned
    if table.state is not None:
        snapshot["state"] = nesting(table.state.structure)
        in_place = not copy and np.array_equal(slots, np.arange(len(slots)))
        state = [leaf[: len(slots)] for leaf in table.state.tensors] if in_place else table.state.take(slots)
        tensors |= _numbered("state", state)
    if (history := table.history) is not None and history.log is not None:
        snapshot["inputs"] = nesting(history.log.inputs.structure)
        inputs, states = history.steps(slots)
        tensors["history.counts"] = torch.from_numpy(history.counts[slots])
        tensors["history.from_initial"] = torch.from_numpy(history.from_initial[slots])
        tensors |= _numbered("history.inputs", inputs) | _numbered("history.state", states)
    return snapshot | {"tensors": tensors}


def _numbered(name: str, leaves: list[Tensor]) -> dict[str, Tensor]:
    return {f"{name}.{position}": leaf for position, leaf in enumerate(leaves)}


def _key_tensors(keys: Keys) -> dict[str, Tensor]:
    if isinstance(keys.values, np.ndarray):
        return {"keys": torch.from_numpy(keys.values)}
    encoded = [key.encode(errors="surrogatepass") for key in keys.values]
    return {
        "keys": torch.from_numpy(np.frombuffer(b"".join(encoded), np.uint8).copy()),
        "key_lengths": torch.from_numpy(np.fromiter(map(len, encoded), np.int64, len(encoded))),
    }


def require_known_format(name: Any, version: Any) -> None:
    if name != FORMAT:
        raise Unreadable("it is not state that anyrnn saved")
    if type(version) is not int or version < 1:
        raise Unreadable(f"it is corrupt: its format version is {version!r}")
    if version > VERSION:
        raise Unreadable(f"its format version {version} is newer than this anyrnn's, {VERSION}; upgrade anyrnn")


def from_snapshot(snapshot: Any, cell: dict[str, Any] | None, depth: int | None) -> Table:
    """A new table, with at most `depth` steps of history. `cell` is what the snapshot's must equal, if anything."""
    if not isinstance(snapshot, Mapping):
        raise Unreadable(f"it is a {type(snapshot).__name__}, and not what snapshot() returns")
    require_known_format(snapshot.get("format"), snapshot.get("version"))
    try:
        if cell is not None and snapshot["cell"] != cell:
            raise Unreadable(f"it is the state of another cell, {_show(snapshot['cell'])}, and this is {_show(cell)}")
        return _read(snapshot, depth)
    except Unreadable:
        raise
    except KeyError as error:
        raise Unreadable(f"it is corrupt: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise Unreadable(f"it is corrupt: {error}") from error


def _show(cell: dict[str, Any]) -> str:
    return f"{cell['class']} with parameters of the shapes {cell['parameters']}"


def _read(snapshot: Mapping[str, Any], depth: int | None) -> Table:
    tensors, table = snapshot["tensors"], Table()
    keys = _read_keys(snapshot)
    if keys.first_seen() is not None:
        raise ValueError("a key occurs twice")
    if snapshot["state"] is None:
        if keys.size:
            raise ValueError("it has keys but no state")
        return table
    structure = from_plain(snapshot["state"])
    state = _leaves(tensors, "state", structure, keys.size)
    used_at = _array(tensors, "used_at", torch.float64, (keys.size,))
    if not np.isfinite(used_at).all():
        raise ValueError("a time of use is not finite")
    rows = snapshot["rows"]
    if rows is not None and (type(rows) is not int or rows < 0 or snapshot["keys"] != "integers"):
        raise ValueError(f"its number of rows is {rows!r}")
    table.state, table.rows = Columns(structure, list(map(RowSpec.of, state))), rows
    if snapshot["keys"] is not None:
        table.index = index_for(keys)
    if keys.size:
        table.commit(table.write(keys, np.full(keys.size, -1), table.state, state)[1])
        table.used_at[: keys.size] = used_at
    if snapshot["inputs"] is not None and depth != 0:
        table.history = _read_history(snapshot, table.state, keys.size, depth)
        table.history.reserve(len(table.used_at))
    return table


def _read_keys(snapshot: Mapping[str, Any]) -> Keys:
    tensors, kind = snapshot["tensors"], snapshot["keys"]
    if kind == STRINGS:
        lengths = _counts(tensors, "key_lengths", len(tensors["key_lengths"]), len(tensors["keys"]))
        text = _array(tensors, "keys", torch.uint8, (int(lengths.sum()),)).tobytes()
        edges = itertools.pairwise([0, *lengths.cumsum().tolist()])
        return Keys([text[start:end].decode(errors="surrogatepass") for start, end in edges], STRINGS)
    if kind not in (None, "integers", "coordinates") or tensors["keys"].dim() != 2:
        raise ValueError(f"its keys are not of the kind {kind!r}")
    count, width = tensors["keys"].shape
    values = _array(tensors, "keys", torch.int64, (count if kind else 0, width if kind == "coordinates" else 1))
    values = values.view(np.uint64) if snapshot["unsigned"] else values
    return read_keys(values if kind == "coordinates" else values[:, 0])


def _read_history(snapshot: Mapping[str, Any], like: Columns, keys: int, depth: int | None) -> History:
    tensors, structure = snapshot["tensors"], from_plain(snapshot["inputs"])
    counts = _counts(tensors, "history.counts", keys, len(tensors["history.state.0"]))
    inputs = _leaves(tensors, "history.inputs", structure, int(counts.sum()))
    states = _leaves(tensors, "history.state", like.structure, int(counts.sum()))
    if tuple(map(RowSpec.of, states)) != like.specs or len(structure.children) != 2:
        raise ValueError("its history does not fit its state")
    kept = counts if depth is None else np.minimum(counts, min(depth, 1 << 62))
    from_initial = _array(tensors, "history.from_initial", torch.bool, (keys,)) & (kept == counts)
    latest = ranges(counts.cumsum() - kept, kept)
    columns = Columns.holding(structure, take(inputs, latest)), Columns.holding(like.structure, take(states, latest))
    return History.holding(*columns, kept.copy(), from_initial)


def _counts(tensors: Mapping[str, Tensor], name: str, size: int, most: int) -> Integers:
    counts = _array(tensors, name, torch.int64, (size,))
    if size and not 0 <= counts.min() <= counts.max() <= most:
        raise ValueError(f"its {name} are out of range")
    return counts


def _array(tensors: Mapping[str, Tensor], name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> NDArray[Any]:
    tensor = tensors[name]
    if tensor.dtype is not dtype or tensor.shape != shape:
        raise ValueError(f"its {name} should be {dtype_name(dtype)}{list(shape)}, but is {describe(tensor)}")
    return tensor.numpy(force=True)


def _leaves(tensors: Mapping[str, Tensor], name: str, structure: trees.Structure, rows: int) -> list[Tensor]:
    leaves = [tensors[f"{name}.{position}"] for position in range(max(len(trees.paths(structure, name)), 1))]
    for leaf in leaves:
        if leaf.shape[:1] != (rows,) or leaf.layout is not torch.strided or structure == trees.NOTHING:
            raise ValueError(f"its {name} should have {rows} rows, but holds {describe(leaf)}")
    return leaves


def to_plain(structure: Structure) -> Any:
    if structure in (LEAF, NOTHING):
        return "tensor" if structure == LEAF else None
    items = [to_plain(child) for child in structure.children]
    if issubclass(structure.kind, dict):
        for key in structure.keys:
            if not isinstance(key, (str, int)):
                raise TypeError(
                    f"a dict of tensors can be saved if its keys are strings or integers, but one is {key!r}"
                )
        return {
            "items": items,
            "keys": [str.__str__(key) if isinstance(key, str) else int(key) for key in structure.keys],
        }
    if (fields := trees.field_names(structure)) is not None:
        return {"items": items, "fields": list(fields)}
    return {"items": items}


def from_plain(plain: Any, depth: int = 0) -> Structure:
    """Raises ValueError, TypeError or KeyError if it is malformed."""
    if isinstance(plain, Structure):
        return plain
    if plain is None or plain == "tensor":
        return NOTHING if plain is None else LEAF
    if depth > MAX_DEPTH:
        raise ValueError(f"its tensors nest more than {MAX_DEPTH} deep")
    children = tuple([from_plain(item, depth + 1) for item in plain["items"]])
    names = plain.get("keys", plain.get("fields", range(len(children))))
    if not len(children) == len(names) == len(set(names)):
        raise ValueError("its tensors and their names do not match")
    if not all(isinstance(name, (str, int)) for name in names):
        raise ValueError("the names of its tensors are not strings or integers")
    if "keys" in plain:
        return Structure(dict, tuple(names), children)
    return Structure(namedtuple("State", names, rename=True) if "fields" in plain else tuple, (), children)
