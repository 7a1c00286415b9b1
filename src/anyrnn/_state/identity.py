"""What saved state says of the cell that it belongs to, and how it is made to fit that cell's dtype and device."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from anyrnn._frozen import Frozen
from anyrnn._state.fit import fitted_columns
from anyrnn._state.snapshot import Unreadable
from anyrnn._state.table import Table
from anyrnn._subject import Subject, read_cell


def _unwrapped(cell: nn.Module) -> nn.Module:
    cell = read_cell(cell)
    return cell.inner if isinstance(cell, Frozen) else cell


def identity(cell: nn.Module) -> dict[str, Any]:
    """Not the weights' values, which training changes. A frozen or compiled cell counts as itself."""
    cell = _unwrapped(cell)
    shapes = [list(weight.shape) for weight in cell.parameters() if not nn.parameter.is_lazy(weight)]
    return {"class": parametrize.type_before_parametrizations(cell).__name__, "parameters": sorted(shapes)}


def adapt(table: Table, subject: Subject) -> None:
    """As `load_state_dict` does, moves what was read to the weights' device and precision."""
    if table.state is None:
        return
    weights = [weight for weight in subject.recognised.weights if weight.is_floating_point()]
    blank = fitted_columns(subject, Table(), None)
    ours = {slot.dtype for slot in (blank.slots if blank else ()) if slot.dtype.is_floating_point}
    ours = ours or {weight.dtype for weight in weights}
    theirs = {slot.dtype for slot in table.state.slots if slot.dtype.is_floating_point}
    device = blank.slots[0].device if blank else weights[0].device if weights else None
    # A mix of precisions is somebody's choice, and is left alone.
    dtypes = dict(zip(theirs, ours)) if len(ours) == len(theirs) == 1 else {}

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device or tensor.device, dtypes.get(tensor.dtype, tensor.dtype))

    table.convert(convert)
    try:
        fitted_columns(subject, table, None)
    except ValueError as error:
        raise Unreadable(f"it is the state of another cell: {str(error).partition(';')[0]}") from error
