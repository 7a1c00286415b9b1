"""The state that a wrapped cell begins from when it has no `initial_state`."""

from typing import Any

from torch import nn

from anyrnn import _tree
from anyrnn._cell.call import Form
from anyrnn._cell.probe import find_zero_state
from anyrnn._cell.samples import Slot
from anyrnn._cell.twin import _parametrizations_uncached


def zero_state(cell: nn.Module, x: Any, context: Any) -> Any:
    (steps, x_structure), (constants, context_structure) = _tree.flatten(x, "x"), _tree.flatten(context, "context")
    form = Form(x_structure, context_structure, _tree.NOTHING)
    with _parametrizations_uncached():  # the probe's made-up weights must not enter the caller's cache
        found = find_zero_state(cell, form, [Slot.of(leaf) for leaf in steps + constants])
    return _tree.unflatten(found.structure, [slot.zeros(len(steps[0])) for slot in found.slots])
