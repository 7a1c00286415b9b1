"""What a `Stateful` holds apart from its cell: the table, a lock, and each thread's `scratch` and `connected`."""

import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch.utils.data import get_worker_info

from anyrnn._state.connection import Connection
from anyrnn._state.table import Table


class Scope(NamedTuple):
    table: Table
    connection: Connection | None = None


class Store:
    def __init__(self, table: Table) -> None:
        self.lock = threading.RLock()
        self.table = table
        self.tables = [table]  # with those of open scratch blocks
        self.scope = contextvars.ContextVar("scope", default=Scope(table))  # noqa: B039
        _stores.add(self)

    def current(self) -> Scope:
        """A task that was started inside a block may outlive it."""
        table, connection = self.scope.get()
        if table.closed:
            return Scope(self.table.settled())
        return Scope(table.settled(), connection if connection and connection.open else None)

    def for_writing(self) -> Scope:
        """As `current`, for a change that must not be lost with a worker's copy of the table."""
        scope = self.current()
        if not scope.table.made_in_worker and get_worker_info() is not None:
            raise RuntimeError(
                "this Stateful is a DataLoader worker's copy, so what it stores would reach neither the main process "
                "nor the other workers. Call it in the main process. For state that the worker alone needs, enter "
                "scratch() or build the Stateful inside the worker; to only read, use step(update=False)."
            )
        return scope

    def for_saving(self, method: str) -> Table:
        """The real table. Inside `scratch`, either table could be meant, and the wrong one would ruin a checkpoint."""
        if self.current().table is not self.table:
            raise RuntimeError(
                f"{method} was called inside scratch(), whose table is temporary and would take the real one's place "
                f"in the checkpoint; call {method} after the block. keys() and state() read the temporary table."
            )
        return self.table

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        with self.lock:
            outer, table = self.current(), Table()
        self.tables.append(table)
        token = self.scope.set(Scope(table))
        try:
            with self.connected() if outer.connection else contextlib.nullcontext():
                yield
        finally:
            with self.lock:
                self.tables.remove(table)
                table.become(Table())
                table.closed = True
            self.scope.reset(token)

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        with self.lock:
            table, outer = self.current()
        if outer is not None:
            yield
            return
        connection = Connection()
        with self.lock:
            table.connections.append(connection)
        token = self.scope.set(Scope(table, connection))
        try:
            yield
        finally:
            with self.lock:
                table.connections.remove(connection)
                connection.close()
            self.scope.reset(token)


_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


def _after_fork() -> None:
    for store in _stores:
        store.lock = threading.RLock()
        for table in store.tables:
            table.version = object()  # so that a server asks again whether it may write


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
