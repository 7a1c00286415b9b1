"""What the user passes as `cell`, brought to the one thing that the rest knows: a module that takes a step."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DataParallel, DistributedDataParallel

from anyrnn._capture.environment import is_intercepted, uncompiled
from anyrnn._capture.seal import Seal
from anyrnn._capture.transforms import mappable
from anyrnn._cell.call import Form
from anyrnn._cell.function import FunctionCell
from anyrnn._cell.layers import step_of
from anyrnn._cell.samples import Slot, with_fitting_integers
from anyrnn._cell.tokens import KEYED_ROWS, first_tokens, made_up_tokens
from anyrnn._cell.zeros import ZeroState, find_zero_state, stock_zero_state, zero_state_again
from anyrnn._layout import Layout
from anyrnn._tree import LEAF, NOTHING, Structure

Cell = Callable[..., Any]


@dataclass(slots=True)
class Subject:
    owner: nn.Module  # outlives the call, which `cell` need not
    cell: nn.Module
    batch_first: bool = False  # it is a layer that was built so
    seal: Seal | None = None  # if it is frozen

    @property
    def has_initial_state(self) -> bool:
        """Only a method counts: a parameter of that name is not something to call."""
        cell = self.cell
        return callable(getattr(type(cell), "initial_state", None) or vars(cell).get("initial_state")) or (
            "initial_state" in cell._modules or (isinstance(cell, ScriptModule) and hasattr(cell, "initial_state"))
        )

    def initial_state(self, rows: int) -> Any:
        method: Any = self.cell.initial_state
        return method(rows)

    def zero_state(
        self, x: Structure, context: Structure, inputs: list[Tensor], layout: Layout, rows: Any = None
    ) -> ZeroState:
        """Tested on these `rows`, by default all."""
        cell = self.cell
        if x is LEAF and context is NOTHING and (stock := stock_zero_state(cell, inputs[0], 2)):
            return stock
        form = Form(x, context, NOTHING)
        kind = (form, *[Slot.of(leaf, 2) for leaf in inputs]) if self.seal else None
        if self.seal and kind in self.seal.zero_states:
            return self.seal.zero_states[kind]
        count = layout.rows if rows is None else min(len(rows), KEYED_ROWS)
        found = (not is_intercepted() and zero_state_again(cell, form, inputs, count)) or _find(
            cell, form, inputs, layout, rows
        )
        if self.seal and found.proven and found.record and self.seal.covers(found.record):
            self.seal.zero_states[kind] = found._replace(record=None)
        return found


def _find(cell: nn.Module, form: Form, inputs: list[Tensor], layout: Layout, rows: Any) -> ZeroState:
    with mappable():
        if tokens := first_tokens(inputs, [], layout, exact=True):
            steps = tokens[0] if rows is None else [leaf[rows] for leaf in tokens[0]]
            if rows is not None and len(rows) > KEYED_ROWS:
                few = find_zero_state(cell, form, [leaf[:KEYED_ROWS] for leaf in steps], layout.has_starts)
                if few.proven:
                    return few
            return find_zero_state(cell, form, steps, layout.has_starts)
        return with_fitting_integers(
            lambda sampler: find_zero_state(cell, form, made_up_tokens(inputs, [], sampler)[0])
        )


class Sealed(nn.Module):
    """A module that vouches for its own subject."""

    _inner: nn.Module
    sealed: Subject


def read_cell(cell: Any) -> nn.Module:
    if inspect.isclass(cell) or not callable(cell):
        given = f"the class {cell.__name__}" if inspect.isclass(cell) else f"a {type(cell).__name__}"
        raise TypeError(f"cell must be a module or a function that takes one step, as cell(x, state), but is {given}")
    if not isinstance(cell, nn.Module):
        return FunctionCell(cell)
    inner = uncompiled(cell)
    if isinstance(inner, (DataParallel, DistributedDataParallel)):
        raise TypeError(
            f"cell must not be wrapped in {type(inner).__name__}, which would hide its initial_state and communicate "
            "at every step; wrap the whole model, and call anyrnn in its forward"
        )
    return inner


def read_subject(cell: Any) -> Subject:
    owner = read_cell(cell)
    if isinstance(owner, Sealed):
        assert owner.sealed.seal is not None
        owner.sealed.seal.refresh()
        return owner.sealed
    if isinstance(owner, nn.RNNBase):
        return Subject(owner, step_of(owner), owner.batch_first)
    return Subject(owner, owner)
