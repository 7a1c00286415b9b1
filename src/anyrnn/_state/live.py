"""The short way for a frozen cell: one step of known, distinct keys, straight on the table's memory."""

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn._arguments import Call, Events
from anyrnn._backends.cpu.runner import CpuRunner
from anyrnn._backends.cpu.stepper import Repeater
from anyrnn._capture.environment import find_obstacle, is_intercepted
from anyrnn._cell.call import Form, Operands, Stepped
from anyrnn._cell.samples import Slot
from anyrnn._dispatch import choose
from anyrnn._layout import Grid, Integers
from anyrnn._state.keys import Keys, read_keys
from anyrnn._state.store import Store
from anyrnn._state.table import Table
from anyrnn._subject import Cell, Sealed, Subject
from anyrnn._transfer import CPU
from anyrnn._tree import LEAF, NOTHING


class Live:
    """For one subject, and inputs and state of one form."""

    def __init__(self, subject: Subject, table: Table, events: Events, backend: str) -> None:
        assert table.state is not None
        self._subject, self._form = subject, _form_of(table, events)
        self._last_rows = 0
        inputs = events.laid_out(Grid(1, events.size))
        operands = Operands(inputs.leaves, [slot.zeros(inputs.layout.rows) for slot in table.state.slots], [])
        call = Call.of(subject, Form(inputs.x, inputs.context, table.state.structure), operands, inputs.layout)
        call.keyed = True
        with torch.no_grad():
            route = choose(call, backend)
        assert subject.seal is not None
        self._capture, self.stepper, self._version = route.capture, None, subject.seal.version
        if route.capture and route.record and route.record.sealed and isinstance(route.runner, CpuRunner):
            self.stepper = route.runner.stepper(route.capture.by_position(route.record))

    def suits(self, subject: Subject, table: Table, events: Events) -> bool:
        same = subject is self._subject and subject.seal is not None and subject.seal.version is self._version
        return same and self._form == _form_of(table, events)

    def step(self, table: Table, leaves: list[Tensor], slots: Integers, update: bool) -> Stepped:
        assert self.stepper and self._capture and table.state
        outputs = [slot.empty(len(slots)) for slot in self._capture.output_slots]
        arguments = self.stepper.bind(leaves, outputs, table.state.tensors, table.used_at, slots, update)
        self.stepper.run(arguments, len(slots))
        if update:
            table.detach(slots)
        return Stepped(outputs, self._capture.output_structure, [])

    def shortcut(self, cell: Cell, store: Store, events: Events, slots: Integers, keyless: bool) -> "Shortcut | None":
        """For the step just taken, if it is as large as the last, with one tensor in and out."""
        table, rows = store.current().table, len(slots)
        assert self.stepper and self._capture and table.state
        repeats, self._last_rows = rows == self._last_rows, rows
        bare = (events.x, events.context, self._capture.output_structure) == (LEAF, NOTHING, LEAF)
        if not repeats or not bare or not isinstance(cell, Sealed):
            return None
        x, y, slots = Slot.of(events.leaves[0]).empty(rows), self._capture.output_slots[0].empty(rows), slots.copy()
        arguments = self.stepper.bind([x], [y], table.state.tensors, table.used_at, slots, True)
        return Shortcut(Repeater(self.stepper, arguments, x, y), cell, store, slots, keyless)


class Shortcut:
    """Repeats a step of one size, for as long as the table's slots stay as they are. Every line here is felt."""

    def __init__(self, repeater: Repeater, cell: Sealed, store: Store, slots: Integers, keyless: bool) -> None:
        """`slots` is the array that the repeater reads."""
        self._take, self._cell, self._subject, self._store = repeater.take, cell, cell.sealed, store
        assert cell.sealed.seal is not None
        self._seal, self._checks = cell.sealed.seal, cell.sealed.seal.checks
        self._version, self._slots, self._keyless = store.scope.get().table.version, slots, keyless

    def take(self, cell: nn.Module | None, x: Tensor, keys: object) -> Tensor | None:
        """None if the call must go the long way."""
        if cell is not self._cell or self._cell.sealed is not self._subject or (keys is None) is not self._keyless:
            return None
        if self._checks and not (self._seal.checks is self._checks and self._seal.holds()):
            return None
        if type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()) or is_intercepted():
            return None
        with self._store.lock:
            table = self._store.scope.get().table
            if table.version is not self._version or table.connections:
                return None
            return self._take(x) if keys is None or self._aim(table, read_keys(keys)) else None

    def _aim(self, table: Table, keys: Keys) -> bool:
        if keys.size != len(self._slots):
            return False
        self._slots[:] = table.find(keys)
        found = np.sort(self._slots)
        return bool(found[0] >= 0 and (keys.size == 1 or (found[1:] != found[:-1]).all()))


def is_plain(leaves: list[Tensor]) -> bool:
    if find_obstacle(leaves, CPU) is not None:
        return False
    for leaf in leaves:
        if leaf.is_nested or not leaf.is_cpu or (leaf.requires_grad and torch.is_grad_enabled()):
            return False
    return True


def _form_of(table: Table, events: Events) -> object:
    assert table.state is not None
    return events.x, events.context, list(map(Slot.of, events.leaves)), table.state.structure, table.state.slots
