"""One row of state for each key. A change is first prepared, which may fail, and then made, which cannot."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor
from torch.utils.data import get_worker_info

from anyrnn._batch.layout import Integers
from anyrnn._core.no_dynamo import no_dynamo
from anyrnn._state.columns import Columns, grown, room_for, storable
from anyrnn._state.connection import Connection
from anyrnn._state.history import History
from anyrnn._state.index import Change, Index, index_for
from anyrnn._state.keys import INTEGERS, Keys


class Table:
    @no_dynamo
    def __init__(self) -> None:
        self.connections: list[Connection] = []
        self.version = object()  # a new one whenever slots or their memory change
        self.closed = False  # it was a scratch table
        # A spawned DataLoader worker unpickles its dataset before it counts as a worker.
        self.made_in_worker = get_worker_info() is not None
        self.pending: Sequence[Change] = ()
        self.convertible = False  # the state was loaded, and may yet be brought to the cell's dtype and device
        self.index: Index | None = None
        self.state: Columns | None = None
        self.history: History | None = None
        self.fitted = False  # the state is known to be nested and shaped as the cell has it
        self.rows: int | None = None  # of the calls without keys
        self.used_at = np.zeros(0)  # by slot, in seconds since the epoch; NaN where there is no key
        self.end = 0  # no slot from here on has been used
        self._free, self._free_count = np.zeros(0, dtype=np.int64), 0

    def become(self, other: "Table") -> None:
        contents = {**vars(other), "connections": self.connections, "made_in_worker": self.made_in_worker}
        for connection in self.connections:
            connection.unlink()
        vars(self).update(contents)

    def commit(self, changes: Sequence[Change]) -> None:
        """A signal's handler may raise or read in between. The changes are then all made first."""
        self.pending = changes
        try:
            for change in changes:
                change()
        except BaseException:
            self.pending = changes
            self.settled()
            raise
        self.pending = ()

    def settled(self) -> "Table":
        for change in self.pending:
            change()
        self.pending = ()
        return self

    @property
    def size(self) -> int:
        return self.end - self._free_count

    def find(self, keys: Keys) -> Integers:
        """The slot of each key, or -1."""
        if self.index is None or not keys.size:
            return np.full(keys.size, -1)
        if keys.kind != self.index.kind:
            raise TypeError(
                f"keys must be {self.index.kind}, the kind that was used first, but are {keys.kind}; "
                "convert them, or call clear() to begin again"
            )
        return self.index.find(keys)

    def _used(self) -> Integers:
        return np.flatnonzero(~np.isnan(self.used_at[: self.end]))

    def slots(self) -> Integers:
        """Of all keys, in the order that users see."""
        slots = self._used()
        if self.rows is not None and self.index is not None:  # rows keep their order, whichever slots they have
            slots = slots[np.asarray(self.index.at(slots).values)[:, 0].argsort(kind="stable")]
        return slots

    def keys(self, slots: Integers) -> Keys:
        return Keys(np.zeros((0, 1), dtype=np.int64), INTEGERS) if self.index is None else self.index.at(slots)

    def write(
        self, keys: Keys, slots: Integers, columns: Columns, state: Sequence[Tensor]
    ) -> tuple[Integers, list[Change]]:
        """Prepares to store a row for each of these distinct keys, and gives the slots that they will have.

        `slots` is what `find` gave, and `columns` is the table's state, or new if it has none.
        """
        state = list(map(storable, state))
        changes: list[Change] = []
        if len(new := np.flatnonzero(slots < 0)):
            slots = slots.copy()
            slots[new], changes = self.admit(keys if len(new) == len(slots) else keys.at(new), columns)
        state = [leaf.detach().to(spec.device, spec.dtype) for leaf, spec in zip(state, columns.specs)]
        now = time.time()

        def change() -> None:
            columns.put(slots, state)
            self.state, self.used_at[slots] = columns, now

        return slots, [*changes, change]

    def admit(self, keys: Keys, columns: Columns) -> tuple[Integers, list[Change]]:
        """Prepares to give slots to these new keys. Their rows are yet to be written."""
        free_count = max(self._free_count - keys.size, 0)
        end = self.end + keys.size - (self._free_count - free_count)
        slots = np.arange(self.end, end)
        if self._free_count:
            slots = np.concatenate([np.sort(self._free[free_count : self._free_count]), slots])
        capacity = len(self.used_at) if end <= len(self.used_at) else room_for(end)
        if capacity > len(self.used_at) or columns is not self.state:
            self.version = object()
            columns.reserve(capacity)
            if self.history is not None:
                self.history.reserve(capacity)
            self.used_at = grown(self.used_at, capacity, np.nan)
        index = self.index or index_for(keys)

        def change() -> None:
            self.index, self.end, self._free_count = index, end, free_count

        return slots, [index.add(keys, slots, capacity, self._used), change]

    def with_history(self) -> History:
        if self.history is None:
            history = History()
            history.reserve(len(self.used_at))
            self.history = history
        return self.history

    def detach(self, slots: Integers | None) -> None:
        if self.history is not None:
            self.history.cut(slots)
        for connection in self.connections:
            connection.unlink(slots)

    def forget(self, slots: Integers) -> None:
        """`slots` are distinct, and in use."""
        if (index := self.index) is None or not len(slots):
            return
        first, free_count = self._free_count, self._free_count + len(slots)
        if free_count > len(self._free):
            self._free = grown(self._free, room_for(free_count), 0)

        def change() -> None:
            self.detach(slots)
            index.remove(slots)
            self.used_at[slots], self._free[first:free_count], self._free_count = np.nan, slots, free_count
            self.version = object()
            self.rows = self.rows if self.size else None

        self.commit([change])

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        if self.state is not None:
            self.state, self.version = self.state.converted(convert, len(self.used_at)), object()
        if self.history is not None:
            self.history.convert(convert)
