"""Reads the arguments of a chunk or a step, and sends it the shortest way that is right."""

from typing import Any

from anyrnn import _tree
from anyrnn._arguments import Events, read_events, read_sequences, read_switch
from anyrnn._capture.eager import eager
from anyrnn._capture.environment import in_backward
from anyrnn._flags import read_event_flags
from anyrnn._layout import Grid, Integers
from anyrnn._state.advance import Advance, Policy
from anyrnn._state.keys import INTEGERS, Keys, into_rows, read_keys, row_numbers
from anyrnn._state.live import Live, Shortcut, is_plain
from anyrnn._state.store import Store
from anyrnn._state.table import Table
from anyrnn._subject import Cell, Subject, read_subject


class Calls:
    def __init__(self, store: Store, policy: Policy) -> None:
        self.store, self.policy = store, policy
        self._live: Live | None = None
        self.shortcut: Shortcut | None = None

    def chunk(self, cell: Cell, x: Any, keys: Any, **options: Any) -> Any:
        _require_plain_call()
        with self.store.lock:
            table, connection = self.store.for_writing()
            subject = read_subject(cell)
            inputs = read_sequences(subject, x, batch_first=self.policy.batch_first, **options)
            given = _read_keys(keys, inputs.layout.rows, "rows", table)
            if keys is not None:
                given.require_distinct("a chunk has one row for each key, and step() takes repeated ones")
            advance = Advance(subject, table, connection, self.policy)
            y, structure, _ = advance.call(inputs, given, table.find(given), True, keys is None)
        return _tree.unflatten(structure, [leaf.transpose(0, 1) for leaf in y] if inputs.layout.batch_first else y)

    @eager
    def step(self, cell: Cell, x: Any, keys: Any, starts: Any, context: Any, update: bool) -> Any:
        _require_plain_call()
        with self.store.lock:
            update = read_switch(update, "update")
            table, connection = self.store.for_writing() if update else self.store.current()
            subject = read_subject(cell)
            events = read_events(x, context)
            flags = read_event_flags(starts, "starts", events.size)
            given = _read_keys(keys, events.size, "events", table)
            given, layout = into_rows(given, flags, distinct=keys is None)
            slots = table.find(given)
            simple = isinstance(layout, Grid) and connection is None and (flags is None or not flags.any())
            if simple and (live := self._live_for(subject, table, events, slots)):
                stepped = live.step(table, events.leaves, slots, update)
                if update:
                    table.rows = events.size if keys is None else table.rows
                    self.shortcut = live.shortcut(cell, self.store, events, slots, keys is None)
                return _tree.unflatten(stepped.structure, stepped.outputs)
            advance = Advance(subject, table, connection, self.policy)
            y, structure, _ = advance.call(events.laid_out(layout), given, slots, update, keys is None)
        return _tree.unflatten(structure, [leaf.flatten(0, 1) for leaf in y])

    def _live_for(self, subject: Subject, table: Table, events: Events, slots: Integers) -> Live | None:
        if not (subject.seal and table.fitted and events.size and slots.min() >= 0):
            return None
        if not is_plain(events.leaves):
            return None
        if self._live is None or not self._live.suits(subject, table, events):
            self._live = Live(subject, table, events, self.policy.backend)
        return self._live if self._live.stepper else None


def _require_plain_call() -> None:
    if in_backward():
        raise RuntimeError(
            "Stateful was called during backward, as activation checkpointing does, and would advance its state "
            "twice; call it outside the checkpoint, and bound its memory with scan(memory=) or Stateful(memory=)"
        )


def _read_keys(keys: Any, count: int, what: str, table: Table) -> Keys:
    if keys is not None:
        if (given := read_keys(keys)).size != count:
            raise ValueError(f"keys must have one entry for each of the {count} {what} of x, but has {given.size}")
        return given
    if table.index is not None and table.index.kind != INTEGERS:
        raise TypeError(f"keys must be given, because the stored keys are {table.index.kind}")
    if table.rows not in (None, count):
        raise ValueError(
            f"x must have {table.rows} {what}, like the earlier calls without keys, but has {count}; "
            "pass keys= to say which they are, or call clear() to begin again"
        )
    return row_numbers(count)
