"""The short way for a frozen cell: one step of known, distinct keys, straight on the table's memory."""

import time

import torch
from torch import Tensor, nn

from anyrnn import _tree
from anyrnn._arguments import Call, Inputs
from anyrnn._backends.cpu.runner import CpuRunner
from anyrnn._backends.cpu.stepper import Repeater
from anyrnn._capture.environment import find_obstacle, in_backward
from anyrnn._cell.call import Form, Operands, Stepped
from anyrnn._cell.samples import Slot
from anyrnn._dispatch import choose
from anyrnn._layout import Integers
from anyrnn._state.table import Table
from anyrnn._subject import Sealed, Subject

CPU = torch.device("cpu")


class Live:
    """For one subject, and inputs and state of one form."""

    def __init__(self, subject: Subject, table: Table, inputs: Inputs, backend: str) -> None:
        assert table.state is not None
        self.subject, self._form = subject, _form_of(table, inputs.leaves, inputs.x, inputs.context, 2)
        state = [slot.zeros(inputs.layout.rows) for slot in table.state.slots]
        form = Form(inputs.x, inputs.context, table.state.structure)
        with torch.no_grad():
            self._capture, runner, _ = choose(
                Call.of(subject, form, Operands(inputs.leaves, state, []), inputs.layout), backend
            )
        weights = dict(enumerate(subject.recognised.weights))
        self.stepper = runner.stepper(weights) if isinstance(runner, CpuRunner) else None

    def suits(
        self, subject: Subject, table: Table, leaves: list[Tensor], x: _tree.Structure, context: _tree.Structure
    ) -> bool:
        return subject is self.subject and self._form == _form_of(table, leaves, x, context, 1)

    def step(self, table: Table, leaves: list[Tensor], slots: Integers, update: bool) -> Stepped:
        assert self.stepper and self._capture and table.state
        outputs = [slot.empty(len(slots)) for slot in self._capture.output_slots]
        self.stepper.run(self.stepper.bind(leaves, outputs, table.state.tensors, slots, update), len(slots))
        if update:
            table.used_at[slots] = time.time()
            table.detach(slots)
        return Stepped(outputs, self._capture.output_structure, [])

    def shortcut(
        self, cell: nn.Module, table: Table, x: object, context: object, stepped: Stepped, slots: Integers
    ) -> "Shortcut | None":
        """For the step without keys that has just been taken, if it is small and has one tensor in and out."""
        assert self.stepper and table.state
        if not isinstance(x, Tensor) or context is not None or stepped.structure != _tree.LEAF or not x.is_contiguous():
            return None
        if self.stepper.workers(len(slots)) > 1 or not isinstance(cell, Sealed):
            return None
        x, y = torch.empty_like(x), torch.empty_like(stepped.outputs[0])
        repeat = Repeater(self.stepper, self.stepper.bind([x], [y], table.state.tensors, slots, True), x, y)
        return Shortcut(repeat, cell, table, slots)


class Shortcut:
    """Repeats a step without keys, for as long as the table's slots stay as they are."""

    def __init__(self, repeat: Repeater, cell: Sealed, table: Table, slots: Integers) -> None:
        self._repeat, self._cell, self._subject = repeat, cell, cell.sealed
        self._version, self._slots = table.version, slots

    def __call__(self, cell: nn.Module, table: Table, x: Tensor) -> Tensor | None:
        """None if the call must go the long way."""
        if cell is not self._cell or self._cell.sealed is not self._subject or table.version is not self._version:
            return None
        if table.connections or table.history is not None or in_backward() or not is_plain([x]):
            return None
        y = self._repeat(x)
        if y is not None:
            table.used_at[self._slots] = time.time()
        return y


def is_plain(leaves: list[Tensor]) -> bool:
    if find_obstacle(leaves, CPU) is not None:
        return False
    for leaf in leaves:
        if leaf.is_nested or not leaf.is_cpu or (leaf.requires_grad and torch.is_grad_enabled()):
            return False
    return True


def _form_of(table: Table, leaves: list[Tensor], x: _tree.Structure, context: _tree.Structure, leading: int) -> object:
    assert table.state is not None
    return x, context, [Slot.of(leaf, leading) for leaf in leaves], table.state.structure, table.state.slots
