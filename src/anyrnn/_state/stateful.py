"""The public `Stateful`."""

import copy
import numbers
import os
import pickle
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

import numpy as np
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from anyrnn._batch.layout import Integers
from anyrnn._core import trees
from anyrnn._core.no_dynamo import no_dynamo
from anyrnn._core.specs import RowSpec
from anyrnn._run.arguments import read_backend, read_memory, read_rows, read_switch
from anyrnn._run.bound_cell import Cell, bind_cell, read_cell
from anyrnn._state.advance import Advance, Policy
from anyrnn._state.calls import Calls
from anyrnn._state.columns import Columns
from anyrnn._state.file import read_file, write_file
from anyrnn._state.fit import adapt, fitted_columns, identity, in_order
from anyrnn._state.index import as_given
from anyrnn._state.keys import read_keys, row_numbers
from anyrnn._state.snapshot import Snapshot, Unreadable, from_snapshot, to_snapshot
from anyrnn._state.store import Store
from anyrnn._state.table import Table


class Stateful(nn.Module):
    """Runs a cell, and keeps one state for each key between calls.

    >>> import torch, anyrnn
    >>> rnn = anyrnn.Stateful(torch.nn.LSTMCell(4, 16))
    >>> for x in torch.randn(2, 10, 3, 4):  # two chunks of three sequences
    ...     rnn(x).sum().backward()
    >>> rnn.clear()
    >>> y = rnn.step(torch.randn(3, 4), keys=["ada", "bob", "ada"])
    >>> rnn.keys()
    ['ada', 'bob']

    Each call is its own graph, so nothing needs detaching. A call that raises changes nothing.

    Args:
        cell: As for `scan`. If it is no module, the weights that it reads are not among `parameters()`.
        history: How many of a key's earlier steps the gradient reaches; None for all since its last start or
            `detach`. They are replayed from copies of their inputs, with the current weights.
        batch_first: A chunk, its output and its flags are `[B, T, ...]`.
        memory: As for `scan`, for each call.
        backend: As for `scan`.
    """

    __module__ = "anyrnn"  # the name that pickles use

    def __init__(
        self,
        cell: Cell,
        *,
        history: int | None = 0,
        batch_first: bool = False,
        memory: int | str | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if history is not None and (isinstance(history, bool) or not isinstance(history, numbers.Integral)):
            raise TypeError(f"history must be a number of steps, or None for all, but is {history!r}")
        if history is not None and history < 0:
            raise ValueError(f"history must be 0 or more steps, or None for all, but is {history}")
        read_cell(cell)
        self.cell = cell
        policy = Policy(
            None if history is None else int(history),
            read_switch(batch_first, "batch_first"),
            read_backend(backend),
            read_memory(memory),
        )
        self._calls = Calls(Store(Table()), policy)

    def forward(
        self,
        x: Any,
        *,
        keys: Any = None,
        lengths: Any = None,
        mask: Any = None,
        starts: Any = None,
        context: Any = None,
    ) -> Any:
        """Takes a chunk `[T, B, ...]` of B distinct keys, by default `0..B-1`. The rest is as for `scan`."""
        for server in () if is_dynamo_compiling() else self._calls.chunk_servers:
            y = server.take(self._modules.get("cell") or self.cell, x, keys, starts, context, True, lengths, mask)
            if y is not None:
                return y
        return self._calls.chunk(self.cell, x, keys, lengths=lengths, mask=mask, starts=starts, context=context)

    def step(self, x: Any, *, keys: Any = None, starts: Any = None, context: Any = None, update: bool = True) -> Any:
        """Takes events `[N, ...]`; a repeated key takes its own in order. With `update=False`, nothing is stored."""
        for server in () if is_dynamo_compiling() else self._calls.step_servers:
            y = server.take(self._modules.get("cell") or self.cell, x, keys, starts, context, update, None, None)
            if y is not None:
                return y
        return self._calls.step(self.cell, x, keys, starts, context, update)

    @no_dynamo
    def state(self, keys: Any = None) -> Any:
        """Copies, row first, in the order of `keys()` by default. An unknown key has the initial state."""
        with self._calls.store.lock:
            table, connection = self._calls.store.current()
            slots = table.slots() if keys is None else table.find(read_keys(keys))
            bound = bind_cell(self.cell)
            if (columns := fitted_columns(bound, table, None, len(slots))) is None:
                raise ValueError(
                    f"the state of {type(bound.owner).__name__} has no known shape before the first call; "
                    "make a call first, or give the cell a method initial_state(n)"
                )
            advance = Advance(bound, table, connection, self._calls.policy)
            return trees.unflatten(columns.structure, advance.state(columns, slots))

    @no_dynamo
    def set_state(self, keys: Any, state: Any) -> None:
        """Stores copies, and cuts these keys' history. `keys=None` means the keys of `state()`, or else `0..B-1`."""
        with self._calls.store.lock:
            table, connection = self._calls.store.for_writing()
            leaves, structure = trees.flatten(state, "state")
            if not leaves or not leaves[0].dim():
                raise ValueError("state must hold tensors with one row for each key, but holds none")
            keyless = keys is None and not table.size
            if keys is None:
                given = row_numbers(len(leaves[0])) if keyless else table.keys(table.slots())
            else:
                given = read_keys(keys)
                given.require_distinct("give each key one state")
            read_rows(state, "state", given.size, leaves[0].device, "keys")
            columns = fitted_columns(bind_cell(self.cell), table, None, given.size, given=True)
            columns = columns or Columns(structure, list(map(RowSpec.of, leaves)))
            leaves = in_order(state, "state", given.size, columns)
            if not given.size:
                return
            linked = [leaf.clone() for leaf in leaves] if connection else []
            slots, changes = table.write(given, table.find(given), columns, leaves)

            def finish() -> None:
                table.rows = given.size if keyless else table.rows
                table.detach(slots)
                if connection:
                    connection.link(slots, np.arange(given.size), linked)

            table.commit([*changes, finish])

    @no_dynamo
    def keys(self) -> Tensor | list[str]:
        """The stored keys, in the order of `state()`."""
        with self._calls.store.lock:
            return as_given(self._table.keys(self._table.slots()))

    @no_dynamo
    def detach(self, keys: Any = None) -> None:
        """Later calls' gradients stop here for these keys, by default all. Their values are kept."""
        with self._calls.store.lock:
            self._table_to_change().detach(None if keys is None else self._stored(keys))

    @no_dynamo
    def forget(self, keys: Any) -> None:
        """Drops the state of these keys. Unknown ones are ignored."""
        with self._calls.store.lock:
            self._table_to_change().forget(self._stored(keys))

    @no_dynamo
    def forget_idle(self, seconds: float) -> None:
        """Drops the keys that nothing has been stored for in the last so many seconds."""
        if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
            raise TypeError(f"seconds must be a number, but is {seconds!r}")
        if not seconds >= 0:
            raise ValueError(f"seconds must be 0 or more, but is {seconds}")
        with self._calls.store.lock:
            table = self._table_to_change()
            table.forget(np.flatnonzero(table.used_at <= time.time() - min(seconds, 1e18)))

    @no_dynamo
    def clear(self) -> None:
        """Drops all state. Keys may then be of another kind, and a call without keys of another size."""
        with self._calls.store.lock:
            self._table_to_change().become(Table())

    def connected(self) -> AbstractContextManager[None]:
        """This thread's calls inside the block share one ordinary graph, which is let go of on exit."""
        return self._calls.store.connected()

    def scratch(self) -> AbstractContextManager[None]:
        """Inside the block this thread has an empty table, as for validation. The real one is back on exit.

        `save` and `snapshot` raise inside it. Copies and pickles carry the real table.
        """
        return self._calls.store.scratch()

    @no_dynamo
    def snapshot(self) -> Snapshot:
        """Keys, state and history as plain data for a checkpoint, which loads with `weights_only=True`."""
        with self._calls.store.lock:
            return to_snapshot(self._calls.store.for_saving("snapshot()"), identity(self.cell))

    def restore(self, data: Snapshot) -> None:
        """Replaces all state by a snapshot's."""
        self._restore(lambda: data, "the snapshot")

    @no_dynamo
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the snapshot to a safetensors file, which is replaced atomically. Calls wait until it is written."""
        with self._calls.store.lock:
            table = self._calls.store.for_saving("save()")
            write_file(os.fspath(path), to_snapshot(table, identity(self.cell), copy=False))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces all state by a file's. If the file is damaged or another cell's, raises and changes nothing."""
        self._restore(lambda: read_file(os.fspath(path)), f"the state file {os.fspath(path)}")

    @no_dynamo
    def _restore(self, read: Callable[[], Snapshot], name: str) -> None:
        try:
            table = from_snapshot(read(), identity(self.cell), self._calls.policy.history)
            with self._calls.store.lock:
                current = self._table_to_change()
                adapt(table, bind_cell(self.cell), current)
                current.become(table)
        except Unreadable as reason:
            raise ValueError(f"cannot load {name}, because {reason}") from reason.__cause__

    @property
    def _table(self) -> Table:
        return self._calls.store.current().table

    def _table_to_change(self) -> Table:
        return self._calls.store.for_writing().table

    def _stored(self, keys: Any) -> Integers:
        slots = self._table.find(read_keys(keys))
        return np.unique(slots[slots >= 0])

    def extra_repr(self) -> str:
        policy = self._calls.policy
        return f"history={policy.history}, batch_first={policy.batch_first}, backend={policy.backend!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._calls.store.lock:
            nn.Module._apply(self, fn, recurse)
            for table in self._calls.store.tables:
                table.convert(fn)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        state = self._as_data(plain=False)
        calls = state.pop("_calls")
        twin.__setstate__({**copy.deepcopy(state, memo), "_calls": calls})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """In the versioned form, so that a pickle opens in later releases too."""
        state = self._as_data(plain=True)
        if get_spawning_popen() is not None:
            state["_calls"] = _ByValue(state["_calls"])
        return state

    def _as_data(self, plain: bool) -> dict[str, Any]:
        store, policy = self._calls.store, self._calls.policy
        with store.lock:
            snapshot = to_snapshot(store.table.settled(), identity(self.cell), plain=plain)
        options = {
            "history": policy.history,
            "batch_first": policy.batch_first,
            "memory": policy.memory,
            "backend": policy.backend,
        }
        return {**nn.Module.__getstate__(self), "_calls": {"options": options, "snapshot": snapshot}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        policy = Policy(**state["_calls"]["options"])
        table = from_snapshot(state["_calls"]["snapshot"], None, policy.history)
        nn.Module.__setstate__(self, {**state, "_calls": Calls(Store(table), policy)})


class _ByValue:
    """Torch sends a tensor to a spawned process as an open file, which a temporary one closes before the start."""

    def __init__(self, data: object) -> None:
        self._pickled = pickle.dumps(data)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)
