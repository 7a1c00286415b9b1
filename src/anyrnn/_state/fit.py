"""Matches the table's state with what the cell takes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from anyrnn._batch.layout import DeviceGrid, Grid, Integers
from anyrnn._batch.operands import ROWS
from anyrnn._cell.function import FunctionCell, name_of
from anyrnn._cell.stock import stock_state_count
from anyrnn._core import trees
from anyrnn._core.errors import sketch
from anyrnn._core.specs import RowSpec
from anyrnn._run.arguments import Inputs, read_rows
from anyrnn._run.bound_cell import BoundCell, Cell, read_cell
from anyrnn._run.frozen import Frozen
from anyrnn._state.columns import Columns, describe_rows, is_convertible
from anyrnn._state.snapshot import Unreadable
from anyrnn._state.table import Table
from anyrnn._watch.snapshot import ObjectSnapshot
from anyrnn._watch.zeros import NotZeros


def fitted_columns(
    bound: BoundCell, table: Table, inputs: Inputs | None, rows: int = ROWS, given: bool = False
) -> Columns | None:
    """The table's state, or an empty one if it has none. Without `inputs`, None if the cell does not say its state.

    With `given`, the caller has a state that will do.
    """
    if table.state is not None and table.fitted:
        return table.state
    try:
        blank = _blank(bound, inputs, rows)
    except Exception as error:
        # Another library's `initial_state` may take something other than a number of rows.
        if (table.state is None and not given) or (isinstance(error, ValueError) and bound.has_initial_state):
            raise
        blank = None  # the cell cannot say, so what set_state or load gave stands, and a start means zeros
    if table.state is None:
        return blank
    if blank is not None:
        conform(table, blank)
    table.fitted = blank is not None or inputs is not None
    return table.state


def require_zero_start(bound: BoundCell, table: Table, inputs: Inputs, slots: Integers) -> None:
    """New keys and starts begin from zeros, which must be what the cell makes of None on their own first step.

    `slots` has -1 for a new key. The first call has been tested already, to find the state.
    """
    if stock_state_count(bound.cell) or bound.has_initial_state or not table.size:
        return
    layout = inputs.layout
    restarts = layout.has_starts and (isinstance(layout, DeviceGrid) or bool(np.any(np.asarray(layout.starts))))
    if not len(new := np.flatnonzero((slots < 0) | restarts)):
        return
    try:
        bound.zero_state(inputs.x, inputs.context, inputs.leaves, inputs.layout, new)
    except NotZeros:
        raise
    except ValueError:  # it does not take None, and its state has come from set_state or load
        return


def conform(table: Table, blank: Columns) -> None:
    stored = table.state
    assert stored is not None
    order = trees.leaf_order(stored.structure, blank.structure)
    alike = is_convertible if table.convertible else operator.eq
    if order is None or not all(alike(stored.specs[position], spec) for position, spec in zip(order, blank.specs)):
        raise ValueError(
            f"the stored state is {describe_rows(stored.structure, stored.specs)}, but the cell's is "
            f"{describe_rows(blank.structure, blank.specs)}; convert the whole module with .to(), or call clear()"
        )
    stored.renest(blank.structure)
    table.state, table.convertible, table.version = stored.cast(blank.specs, len(table.used_at)), False, object()
    if table.history is not None and (log := table.history.log) is not None:
        log.state.renest(blank.structure)
        table.history.log = log._replace(state=log.state.cast(blank.specs, log.capacity))
    for connection in table.connections:
        connection.reorder(order)


def _blank(bound: BoundCell, inputs: Inputs | None, rows: int) -> Columns | None:
    if bound.has_initial_state:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):  # the table outlives that
            leaves, structure = trees.flatten(bound.initial_state(rows), f"initial_state({rows})")
        if not leaves:
            raise ValueError("the cell's initial_state must hold at least one tensor, but holds none")
        read_rows(trees.unflatten(structure, leaves), f"initial_state({rows})", rows, leaves[0].device)
        return Columns(structure, list(map(RowSpec.of, leaves)))
    if inputs is None and (inputs := _made_up_inputs(bound.cell)) is None:
        return None
    structure, slots, *_ = bound.zero_state(inputs.x, inputs.context, inputs.leaves, inputs.layout)
    if _is_autocast(inputs.leaves[0]):
        dtype = next((weight.dtype for weight in bound.cell.parameters()), torch.get_default_dtype())
        slots = tuple(spec._replace(dtype=dtype) if spec.dtype.is_floating_point else spec for spec in slots)
    return Columns(structure, slots)


def _made_up_inputs(cell: nn.Module) -> Inputs | None:
    if stock_state_count(cell) is None:
        return None
    x = next(cell.parameters()).new_zeros(1, 1, vars(cell)["input_size"])
    return Inputs([x], trees.LEAF, trees.NOTHING, Grid(1, 1), [])


def in_order(tree: object, name: str, rows: int, columns: Columns) -> list[Tensor]:
    """The leaves of a state of so many rows, which must be nested, shaped and placed like the table's."""
    leaves = trees.flatten_like(columns.structure, tree)
    if leaves is None or not all(_fits(leaf, spec, rows) for leaf, spec in zip(leaves, columns.specs)):
        raise ValueError(
            f"{name} must be {describe_rows(columns.structure, columns.specs)} with N = {rows}, like the stored state, "
            f"but is {sketch(tree)}; give one row for each key, and convert it with .to()"
        )
    return leaves


def _fits(leaf: Tensor, spec: RowSpec, rows: int) -> bool:
    # Under autocast a float may have any precision.
    casts = leaf.is_floating_point() and spec.dtype.is_floating_point and _is_autocast(leaf)
    return leaf.shape == (rows, *spec.features) and leaf.device == spec.device and (leaf.dtype is spec.dtype or casts)


def _is_autocast(leaf: Tensor) -> bool:
    return not leaf.is_meta and torch.is_autocast_enabled(leaf.device.type)


def require_storable(state: Sequence[Tensor], columns: Columns) -> None:
    for name, leaf, spec in zip(trees.paths(columns.structure, "state"), state, columns.specs):
        if torch.promote_types(leaf.dtype, spec.dtype) is not spec.dtype and not _fits(leaf, spec, len(leaf)):
            raise TypeError(
                f"the cell turns {name} from {spec.dtype} into {leaf.dtype}, which the table would round; "
                "make the initial state of that dtype"
            )


def _unwrapped(given: Cell) -> nn.Module:
    cell = read_cell(given)
    return cell._inner if isinstance(cell, Frozen) else cell


def identity(given: Cell) -> dict[str, Any]:
    """Not the weights' values, which training changes. A frozen or compiled cell counts as itself."""
    cell = _unwrapped(given)
    shapes = [list(weight.shape) for weight in cell.parameters() if not nn.parameter.is_lazy(weight)]
    name = name_of(cell) if isinstance(cell, FunctionCell) else parametrize.type_before_parametrizations(cell).__name__
    return {"class": name, "parameters": sorted(shapes)}


def adapt(table: Table, bound: BoundCell, live: Table) -> None:
    """As `load_state_dict` does, brings what was read to the cell's device and precision, as soon as they are known."""
    if table.state is None:
        return
    weights = [*bound.cell.parameters(), *ObjectSnapshot(bound.cell).tensors]
    log = table.history.log if table.history else None
    empty = any(spec.device.type == "meta" for spec in table.state.specs + (log.inputs.specs if log else ()))
    if empty and not any(weight.is_meta for weight in weights):
        raise Unreadable("it is on the meta device, and holds no values")
    table.convertible = True
    blank = live.state if live.fitted else fitted_columns(bound, Table(), None, given=True)
    if blank is not None:
        try:
            conform(table, blank)
        except ValueError as error:
            raise Unreadable(f"it is the state of another cell: {str(error).partition(';')[0]}") from error
    elif weights:
        table.convert(lambda tensor: tensor.to(weights[0].device))
