"""Matches the table's state with what the cell takes."""

import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn import _tree
from anyrnn._arguments import Inputs, read_rows
from anyrnn._cell.call import sketch
from anyrnn._cell.samples import Slot
from anyrnn._cell.stock import stock_state_count
from anyrnn._cell.tokens import ROWS
from anyrnn._cell.zeros import NotZeros
from anyrnn._layout import Grid, Integers
from anyrnn._state.columns import Columns, describe_rows, is_convertible
from anyrnn._state.table import Table
from anyrnn._subject import Subject


def fitted_columns(
    subject: Subject, table: Table, inputs: Inputs | None, rows: int = ROWS, given: bool = False
) -> Columns | None:
    """The table's state, or an empty one if it has none. Without `inputs`, None if the cell does not say its state.

    With `given`, the caller has a state that will do.
    """
    if table.state is not None and table.fitted:
        return table.state
    try:
        blank = _blank(subject, inputs, rows)
    except Exception as error:
        # Another library's `initial_state` may take something other than a number of rows.
        if (table.state is None and not given) or (isinstance(error, ValueError) and subject.has_initial_state):
            raise
        blank = None  # the cell cannot say, so what set_state or load gave stands, and a start means zeros
    if table.state is None:
        return blank
    if blank is not None:
        conform(table, blank)
    table.fitted = blank is not None or inputs is not None
    return table.state


def require_zero_start(subject: Subject, table: Table, inputs: Inputs, slots: Integers) -> None:
    """New keys and starts begin from zeros, which must be what the cell makes of None on their own first step.

    `slots` has -1 for a new key. The first call has been tested already, to find the state.
    """
    if stock_state_count(subject.cell) or subject.has_initial_state or not table.size:
        return
    if not len(new := np.flatnonzero((slots < 0) | inputs.layout.has_starts)):
        return
    try:
        subject.zero_state(inputs.x, inputs.context, inputs.leaves, inputs.layout, new)
    except NotZeros:
        raise
    except ValueError:  # it does not take None, and its state has come from set_state or load
        return


def conform(table: Table, blank: Columns) -> None:
    stored = table.state
    assert stored is not None
    order = _tree.leaf_order(stored.structure, blank.structure)
    alike = is_convertible if table.convertible else operator.eq
    if order is None or not all(alike(stored.slots[position], slot) for position, slot in zip(order, blank.slots)):
        raise ValueError(
            f"the stored state is {describe_rows(stored.structure, stored.slots)}, but the cell's is "
            f"{describe_rows(blank.structure, blank.slots)}; convert the whole module with .to(), or call clear()"
        )
    stored.renest(blank.structure)
    table.state, table.convertible, table.version = stored.cast(blank.slots, len(table.used_at)), False, object()
    if table.history is not None and (log := table.history.log) is not None:
        log.state.renest(blank.structure)
        table.history.log = log._replace(state=log.state.cast(blank.slots, log.capacity))
    for connection in table.connections:
        connection.reorder(order)


def _blank(subject: Subject, inputs: Inputs | None, rows: int) -> Columns | None:
    if subject.has_initial_state:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):  # the table outlives that
            leaves, structure = _tree.flatten(subject.initial_state(rows), f"initial_state({rows})")
        if not leaves:
            raise ValueError("the cell's initial_state must hold at least one tensor, but holds none")
        read_rows(_tree.unflatten(structure, leaves), f"initial_state({rows})", rows, leaves[0].device)
        return Columns(structure, list(map(Slot.of, leaves)))
    if inputs is None and (inputs := _made_up_inputs(subject.cell)) is None:
        return None
    structure, slots, *_ = subject.zero_state(inputs.x, inputs.context, inputs.leaves, inputs.layout)
    if _is_autocast(inputs.leaves[0]):
        dtype = next((weight.dtype for weight in subject.cell.parameters()), torch.get_default_dtype())
        slots = tuple(slot._replace(dtype=dtype) if slot.dtype.is_floating_point else slot for slot in slots)
    return Columns(structure, slots)


def _made_up_inputs(cell: nn.Module) -> Inputs | None:
    if stock_state_count(cell) is None:
        return None
    x = next(cell.parameters()).new_zeros(1, 1, vars(cell)["input_size"])
    return Inputs([x], _tree.LEAF, _tree.NOTHING, Grid(1, 1), [])


def in_order(tree: object, name: str, rows: int, columns: Columns) -> list[Tensor]:
    """The leaves of a state of so many rows, which must be nested, shaped and placed like the table's."""
    leaves = _tree.flatten_like(columns.structure, tree)
    if leaves is None or not all(_fits(leaf, slot, rows) for leaf, slot in zip(leaves, columns.slots)):
        raise ValueError(
            f"{name} must be {describe_rows(columns.structure, columns.slots)} with N = {rows}, like the stored state, "
            f"but is {sketch(tree)}; give one row for each key, and convert it with .to()"
        )
    return leaves


def _fits(leaf: Tensor, slot: Slot, rows: int) -> bool:
    # Under autocast a float may have any precision.
    casts = leaf.is_floating_point() and slot.dtype.is_floating_point and _is_autocast(leaf)
    return leaf.shape == (rows, *slot.features) and leaf.device == slot.device and (leaf.dtype is slot.dtype or casts)


def _is_autocast(leaf: Tensor) -> bool:
    return not leaf.is_meta and torch.is_autocast_enabled(leaf.device.type)


def require_storable(state: Sequence[Tensor], columns: Columns) -> None:
    for name, leaf, slot in zip(_tree.paths(columns.structure, "state"), state, columns.slots):
        if torch.promote_types(leaf.dtype, slot.dtype) is not slot.dtype and not _fits(leaf, slot, len(leaf)):
            raise TypeError(
                f"the cell turns {name} from {slot.dtype} into {leaf.dtype}, which the table would round; "
                "make the initial state of that dtype"
            )
