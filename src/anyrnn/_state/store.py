"""What a `Stateful` holds apart from its cell: the table, a lock, and each thread's `scratch` and `connected`."""

import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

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


def _unlock_after_fork() -> None:
    for store in _stores:
        store.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
