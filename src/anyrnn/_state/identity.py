"""What saved state says of the cell that it belongs to, and how it is made to fit that cell's dtype and device."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from anyrnn._cell.function import FunctionCell, name_of
from anyrnn._cell.snapshot import Snapshot
from anyrnn._frozen import Frozen
from anyrnn._state.fit import conform, fitted_columns
from anyrnn._state.snapshot import Unreadable
from anyrnn._state.table import Table
from anyrnn._subject import Cell, Subject, read_cell


def _unwrapped(given: Cell) -> nn.Module:
    cell = read_cell(given)
    return cell._inner if isinstance(cell, Frozen) else cell


def identity(given: Cell) -> dict[str, Any]:
    """Not the weights' values, which training changes. A frozen or compiled cell counts as itself."""
    cell = _unwrapped(given)
    shapes = [list(weight.shape) for weight in cell.parameters() if not nn.parameter.is_lazy(weight)]
    name = name_of(cell) if isinstance(cell, FunctionCell) else parametrize.type_before_parametrizations(cell).__name__
    return {"class": name, "parameters": sorted(shapes)}


def adapt(table: Table, subject: Subject, live: Table) -> None:
    """As `load_state_dict` does, brings what was read to the cell's device and precision, as soon as they are known."""
    if table.state is None:
        return
    weights = [*subject.cell.parameters(), *Snapshot(subject.cell).tensors]
    log = table.history.log if table.history else None
    empty = any(slot.device.type == "meta" for slot in table.state.slots + (log.inputs.slots if log else ()))
    if empty and not any(weight.is_meta for weight in weights):
        raise Unreadable("it is on the meta device, and holds no values")
    table.convertible = True
    blank = live.state if live.fitted else fitted_columns(subject, Table(), None, given=True)
    if blank is not None:
        try:
            conform(table, blank)
        except ValueError as error:
            raise Unreadable(f"it is the state of another cell: {str(error).partition(';')[0]}") from error
    elif weights:
        table.convert(lambda tensor: tensor.to(weights[0].device))
