"""Reads and checks the arguments of a chunk or a step that no server has taken."""

from typing import Any

import torch

from anyrnn._batch.flags import read_event_flags
from anyrnn._core import trees
from anyrnn._core.modes import in_backward
from anyrnn._core.no_dynamo import no_dynamo
from anyrnn._run.arguments import read_events, read_sequences, read_switch
from anyrnn._run.bound_cell import Cell, bind_cell
from anyrnn._run.route import serves_context
from anyrnn._state.advance import Advance, Policy
from anyrnn._state.keys import INTEGERS, Keys, into_rows, read_keys, row_numbers
from anyrnn._state.serve import Servers
from anyrnn._state.store import Store
from anyrnn._state.table import Table
from anyrnn._torch import is_tracing


class Calls:
    def __init__(self, store: Store, policy: Policy) -> None:
        self.store, self.policy = store, policy
        self.chunk_servers, self.step_servers = Servers(), Servers()

    @no_dynamo
    def chunk(self, cell: Cell, x: Any, keys: Any, **options: Any) -> Any:
        _require_plain_call()
        with self.store.lock:
            table, connection = self.store.for_writing()
            bound = bind_cell(cell)
            inputs = read_sequences(bound, x, batch_first=self.policy.batch_first, **options)
            given = _read_keys(keys, inputs.layout.rows, "rows", table)
            if keys is not None:
                given.require_distinct("a chunk has one row for each key, and step() takes repeated ones")
            if (bound.guard or not torch.is_grad_enabled()) and serves_context(
                inputs.constants, inputs.layout.shape[0]
            ):
                inputs = inputs._replace(constants=[])  # it is then read at each step, as a server does
            advance = Advance(bound, table, connection, self.policy)
            y, structure, _ = advance.call(inputs, given, table.find(given), True, keys is None)
            self.chunk_servers.offer(cell, bound, self.store, advance.route, has_time=True)
        return trees.unflatten(structure, [leaf.transpose(0, 1) for leaf in y] if inputs.layout.batch_first else y)

    @no_dynamo
    def step(self, cell: Cell, x: Any, keys: Any, starts: Any, context: Any, update: bool) -> Any:
        _require_plain_call()
        with self.store.lock:
            update = read_switch(update, "update")
            table, connection = self.store.for_writing() if update else self.store.current()
            bound = bind_cell(cell)
            events = read_events(x, context)
            flags = read_event_flags(starts, "starts", events.size)
            given = _read_keys(keys, events.size, "events", table)
            given, layout = into_rows(given, flags, distinct=keys is None)
            advance = Advance(bound, table, connection, self.policy)
            y, structure, _ = advance.call(events.laid_out(layout), given, table.find(given), update, keys is None)
            self.step_servers.offer(cell, bound, self.store, advance.route, has_time=False)
        return trees.unflatten(structure, [leaf.flatten(0, 1) for leaf in y])


def _require_plain_call() -> None:
    if is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError(
            "anyrnn cannot export or trace a Stateful, because its table would become a constant; export a model that "
            "calls anyrnn.scan with the state as an input, or use anyrnn.export_onnx on the cell"
        )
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
