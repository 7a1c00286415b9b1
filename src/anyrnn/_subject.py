"""What the user passes as `cell`, brought to the one thing that the rest knows: a module that takes a step."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DataParallel, DistributedDataParallel

from anyrnn import _tree
from anyrnn._capture.environment import uncompiled
from anyrnn._capture.registry import Recognised, recognise, seal
from anyrnn._cell.call import Form
from anyrnn._cell.layers import step_of
from anyrnn._cell.probe import ZeroState
from anyrnn._cell.samples import Slot
from anyrnn._cell.watch import Watch


@dataclass(slots=True)
class Subject:
    owner: nn.Module  # outlives the call, which `cell` need not
    cell: nn.Module
    recognised: Recognised
    batch_first: bool  # it is a layer that was built so

    @property
    def has_initial_state(self) -> bool:
        """Only a method counts: a parameter of that name is not something to call."""
        cell = self.cell
        return callable(getattr(type(cell), "initial_state", None) or vars(cell).get("initial_state")) or (
            "initial_state" in cell._modules or (isinstance(cell, ScriptModule) and hasattr(cell, "initial_state"))
        )

    @property
    def tensors(self) -> list[Tensor]:
        """All that the cell may read, even where its guard cannot vouch for it."""
        if self.recognised.unsettled or self.recognised.profile.obstacle:
            return [*Watch(self.cell).tensors.values(), *self.cell.parameters()]
        return self.recognised.weights

    def initial_state(self, rows: int) -> Any:
        method: Any = self.cell.initial_state
        return method(rows)

    def zero_state(self, x: _tree.Structure, context: _tree.Structure, inputs: list[Tensor]) -> ZeroState:
        slots = tuple([Slot.of(leaf, 2) for leaf in inputs])
        stateless = Form(x, context, _tree.NOTHING)
        return self.recognised.profile.zero_state(self.cell, stateless, slots, self.recognised.weights)


class Sealed(nn.Module):
    """A module that vouches for its own subject."""

    inner: nn.Module
    sealed: Subject | None  # None if `inner` must be checked at every call after all


def read_cell(cell: Any) -> nn.Module:
    if not isinstance(cell, nn.Module):
        given = f"the class {cell.__name__}" if isinstance(cell, type) else f"a {type(cell).__name__}"
        raise TypeError(
            f"cell must be an nn.Module that takes one step, but is {given}; "
            "put the step in a module's forward(x, state) and pass an instance"
        )
    inner = uncompiled(cell)
    if isinstance(inner, (DataParallel, DistributedDataParallel)):
        raise TypeError(
            f"cell must not be wrapped in {type(inner).__name__}, which would hide its initial_state and communicate "
            "at every step; wrap the whole model, and call anyrnn in its forward"
        )
    return inner


def read_subject(cell: Any, insist: bool = False, sealed: bool = False) -> Subject:
    """With `insist`, the cell is traced anew however often it changes. With `sealed`, it never changes."""
    owner = read_cell(cell)
    if isinstance(owner, Sealed):
        return owner.sealed or read_subject(owner.inner, insist)
    step, batch_first = (step_of(owner), owner.batch_first) if isinstance(owner, nn.RNNBase) else (owner, False)
    return Subject(owner, step, seal(step) if sealed else recognise(step, insist, owner), batch_first)
