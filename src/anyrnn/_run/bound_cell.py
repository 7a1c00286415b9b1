"""What the user passes as `cell`, brought to the one thing that the rest knows: a module that takes a step."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DataParallel, DistributedDataParallel

from anyrnn._batch.layout import Layout
from anyrnn._batch.operands import KEYED_ROWS, first_tokens, made_up_tokens
from anyrnn._cell.function import FunctionCell
from anyrnn._cell.step import StepSpec
from anyrnn._cell.stock import mappable, step_of
from anyrnn._core.errors import NotFusable
from anyrnn._core.modes import is_intercepted, suspended_transforms
from anyrnn._core.specs import RowSpec, with_fitting_integers
from anyrnn._core.trees import LEAF, NOTHING, Structure
from anyrnn._torch import in_transform, missing
from anyrnn._trace.frozen_guard import FrozenGuard
from anyrnn._watch.stand_ins import StandIns
from anyrnn._watch.zeros import ZeroState, find_zero_state, stock_zero_state, zero_state_again

Cell = Callable[..., Any]


@dataclass(slots=True)
class BoundCell:
    owner: nn.Module  # outlives the call, which `cell` need not
    cell: nn.Module
    batch_first: bool = False  # it is a layer that was built so
    guard: FrozenGuard | None = None  # if it is frozen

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
        form = StepSpec(x, context, NOTHING)
        kind = (form, *[RowSpec.of(leaf, 2) for leaf in inputs]) if self.guard else None
        if self.guard and kind in self.guard.zero_states:
            return self.guard.zero_states[kind]
        if in_transform() and not missing:  # what is proven of one sample holds for all
            stand_ins = StandIns()
            with suspended_transforms(), contextlib.suppress(NotFusable, ValueError):
                plain = BoundCell(self.owner, stand_ins.cell(cell), guard=self.guard)
                if (found := plain.zero_state(x, context, list(map(stand_ins.of, inputs)), layout, rows)).proven:
                    return found._replace(record=None)
        count = layout.rows if rows is None else min(len(rows), KEYED_ROWS)
        found = (not is_intercepted() and zero_state_again(cell, form, inputs, count)) or _find(
            cell, form, inputs, layout, rows
        )
        if self.guard and found.proven and found.record and self.guard.covers(found.record):
            self.guard.zero_states[kind] = found._replace(record=None)
        return found


def _find(cell: nn.Module, form: StepSpec, inputs: list[Tensor], layout: Layout, rows: Any) -> ZeroState:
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


class FrozenBase(nn.Module):
    """A module that has been bound once and for all."""

    _inner: nn.Module
    _bound: BoundCell


def read_cell(cell: Any) -> nn.Module:
    if inspect.isclass(cell) or not callable(cell):
        given = f"the class {cell.__name__}" if inspect.isclass(cell) else f"a {type(cell).__name__}"
        raise TypeError(f"cell must be a module or a function that takes one step, as cell(x, state), but is {given}")
    if not isinstance(cell, nn.Module):
        return FunctionCell(cell)
    inner = cell._orig_mod if type(cell).__name__ == "OptimizedModule" else cell  # of `torch.compile(cell)`
    assert isinstance(inner, nn.Module)
    if isinstance(inner, (DataParallel, DistributedDataParallel)):
        raise TypeError(
            f"cell must not be wrapped in {type(inner).__name__}, which would hide its initial_state and communicate "
            "at every step; wrap the whole model, and call anyrnn in its forward"
        )
    return inner


def bind_cell(cell: Any) -> BoundCell:
    owner = read_cell(cell)
    if isinstance(owner, FrozenBase):
        assert owner._bound.guard is not None
        owner._bound.guard.refresh()
        return owner._bound
    if isinstance(owner, nn.RNNBase):
        return BoundCell(owner, step_of(owner), owner.batch_first)
    return BoundCell(owner, owner)
