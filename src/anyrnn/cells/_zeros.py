"""The state that a wrapped cell begins from when it has no `initial_state`."""

from typing import Any

from torch import nn

from anyrnn import _tree
from anyrnn._cell.call import Form
from anyrnn._cell.zeros import find_zero_state


def zero_state(cell: nn.Module, x: Any, context: Any) -> Any:
    (steps, x_structure), (constants, context_structure) = _tree.flatten(x, "x"), _tree.flatten(context, "context")
    form = Form(x_structure, context_structure, _tree.NOTHING)
    found = find_zero_state(cell, form, steps + constants)
    return _tree.unflatten(found.structure, [slot.zeros(len(steps[0])) for slot in found.slots])
