"""One call on a table: recall the keys' state with whatever gradient it is due, run the cell, store the result."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Flags, Integers, Ragged
from anyrnn._batch.operands import Operands
from anyrnn._cell.reach import trained_by
from anyrnn._cell.step import StepResult, StepSpec
from anyrnn._cell.stock import is_stock
from anyrnn._core import trees
from anyrnn._core.errors import warn
from anyrnn._core.modes import has_derivative, is_trial, value_of
from anyrnn._run.arguments import Call, Inputs
from anyrnn._run.bound_cell import BoundCell
from anyrnn._run.execute import run, run_route
from anyrnn._run.route import Route, choose
from anyrnn._state.columns import Columns, replaced, take
from anyrnn._state.connection import Connection
from anyrnn._state.fit import fitted_columns, in_order, require_storable, require_zero_start
from anyrnn._state.history import History
from anyrnn._state.keys import Keys
from anyrnn._state.replaying import at_places, require_repeatable, states_at, without_revealed
from anyrnn._state.table import Table
from anyrnn._watch.probe import check_fit
from anyrnn._watch.scope import Irreversible


@dataclass
class Policy:
    history: int | None
    batch_first: bool
    backend: str
    memory: int | None = None
    warned: bool = False


class Advance:
    def __init__(self, bound: BoundCell, table: Table, connection: Connection | None, policy: Policy) -> None:
        self._bound, self._table, self._policy = bound, table, policy
        self._grad = torch.is_grad_enabled()
        self._connection = connection if self._grad else None
        self.route: Route | None = None  # that its call has taken
        self._set_replays(table.history is not None)

    def _set_replays(self, learns: bool) -> None:
        self._replays = self._grad and self._policy.history != 0 and learns
        # History needs the state before each step. Under a budget it cannot be had for all steps at once.
        self._reveals = self._replays and self._policy.memory is None
        self._memory = self._policy.memory, 2 if self._replays else 1

    def _learns(self, inputs: Inputs, columns: Columns) -> bool:
        cell, layout = self._bound.cell, inputs.layout
        if any(map(has_derivative, cell.parameters())) or (
            self._bound.has_initial_state and trained_by(cell.initial_state)
        ):
            return True
        if is_stock(cell):
            return False
        operands = Operands(inputs.leaves, [spec.zeros(layout.rows) for spec in columns.specs], [])
        weights = check_fit(cell, StepSpec(inputs.x, inputs.context, columns.structure), operands, layout)[1]
        return any(map(has_derivative, weights))

    def call(self, inputs: Inputs, keys: Keys, slots: Integers, update: bool, keyless: bool) -> StepResult:
        """`keys` are distinct, one for each row of the layout, and `slots` is what the table finds for them."""
        bound, table, layout = self._bound, self._table, inputs.layout
        if update and is_trial():
            raise Irreversible("it stores state in a Stateful of its own")
        columns = fitted_columns(bound, table, inputs, layout.rows)
        assert columns is not None
        if (device := inputs.leaves[0].device) != columns.specs[0].device:
            raise ValueError(f"x is on {device}, but the state is on {columns.specs[0].device}; move one with .to()")
        require_zero_start(bound, table, inputs, slots)
        if self._grad and self._policy.history != 0:
            self._set_replays(self._learns(inputs, columns))
        form = StepSpec(inputs.x, inputs.context, columns.structure, reveals_state=self._reveals)
        restarts = layout.has_starts
        initial = self._initial(columns, slots, restarts or self._reaches_initial(slots))
        continues = moves = layout.counts() > 0
        if self._replays or self._connection:
            by_row = layout.restarts()
            continues, moves = by_row.continues, moves | by_row.starts
        if self._replays:
            history = table.with_history()
            kept = history.plan(slots, by_row, self._policy.history) if update else None
            with history.admitting(trees.pair(inputs.x, inputs.context), inputs.leaves):
                state = self._recall(columns, slots, initial, continues)
        else:
            state = self._recall(columns, slots, initial, continues)
        # A learned initial state stays in the graph even when unused, or DDP would wait for its gradient.
        initial = initial if restarts or any(leaf.requires_grad for leaf in initial) else []
        call = Call.of(bound, form, Operands(inputs.leaves, state, initial, inputs.constants), layout, *self._memory)
        call.keyed, call.skips_initial = not keyless, not initial and bound.has_initial_state
        call.may_be_served = not self._grad
        route = self.route = choose(call, self._policy.backend)
        stepped = run_route(route, self._policy.backend)
        is_pure = route.capture is not None and not route.capture.program.step.noise and not route.finish
        if (
            self._replays and not is_pure and all(value_of(leaf) is not None for leaf in stepped.state)
        ):  # vmap allows no comparison
            require_repeatable(call)
        if self._grad and self._policy.history != 0:
            self._warn_of_encoder(inputs)
        if self._reveals:
            stepped, began_from = without_revealed(stepped)
        if not update or not keys.size:
            return stepped

        require_storable(stepped.state, columns)
        linked = np.flatnonzero(moves | (slots < 0))
        slots, changes = table.write(keys, slots, columns, stepped.state)
        if self._replays and kept is not None:
            places = layout.last_steps(kept.new)
            steps = at_places(inputs.leaves, places)
            states = at_places(began_from, places) if self._reveals else states_at(call, self._policy.backend, places)
            history.admit(trees.pair(form.x, form.context), inputs.leaves)
            changes.append(history.record(slots, kept, trees.pair(form.x, form.context), steps, columns, states))

        def finish() -> None:
            table.fitted, table.rows = True, layout.rows if keyless else table.rows
            if not self._replays and table.history is not None:
                table.history.cut(slots)
            for connection in table.connections:
                connection.unlink(slots[linked] if self._grad else slots)
            if self._connection:
                self._connection.link(slots[linked], linked, stepped.state)

        table.commit([*changes, finish])
        return stepped

    def state(self, columns: Columns, slots: Integers) -> list[Tensor]:
        """Copies, with a gradient only inside a connection."""
        with torch.set_grad_enabled(self._connection is not None):
            initial = self._initial(columns, slots, self._connection is not None and self._reaches_initial(slots))
            wanted = np.full(len(slots), self._connection is not None)
            return [leaf.clone() for leaf in self._recall(columns, slots, initial, wanted)]

    def _reaches_initial(self, slots: Integers) -> bool:
        history = self._table.history
        return self._replays and history is not None and bool(history.from_initial[slots[slots >= 0]].any())

    def _initial(self, columns: Columns, slots: Integers, wanted: bool) -> list[Tensor]:
        """Empty where it is zeros, or of no use."""
        if not self._bound.has_initial_state or not (wanted or (slots < 0).any()):
            return []
        return in_order(self._bound.initial_state(len(slots)), f"initial_state({len(slots)})", len(slots), columns)

    def _recall(self, columns: Columns, slots: Integers, initial: list[Tensor], wanted: Flags) -> list[Tensor]:
        """Only the `wanted` rows get their past: a gradient of zero for the others could still meet a NaN there."""
        known = slots >= 0
        if known.all():
            state = columns.take(slots)
        else:
            state = [leaf.to(spec.dtype) for leaf, spec in zip(initial, columns.specs)]
            state = state or [spec.zeros(len(slots)) for spec in columns.specs]
            if len(rows := np.flatnonzero(known)):
                state = replaced(state, rows, columns.take(slots[rows]))
        if self._connection:
            state, found = self._connection.attach(state, slots, wanted)
            wanted = wanted & ~found
        if self._replays and self._table.history is not None:
            state = self._replay(self._table.history, columns, state, slots, initial, np.flatnonzero(wanted & known))
        return state

    def _replay(
        self,
        history: History,
        columns: Columns,
        state: list[Tensor],
        slots: Integers,
        initial: list[Tensor],
        rows: Integers,
    ) -> list[Tensor]:
        counts = history.counts[slots[rows]]
        learned = history.from_initial[slots[rows]] & any(map(has_derivative, initial))
        if len(unmoved := rows[learned & (counts == 0)]):
            state = _with_gradient_of(take(initial, unmoved), state, unmoved)
        rows, learned, counts = rows[counts > 0], learned[counts > 0], counts[counts > 0]
        if not len(rows) or history.log is None:
            return state
        inputs, first = history.replay(slots[rows])
        if learned.any():
            first = _with_gradient_of(take(initial, rows[learned]), first, np.flatnonzero(learned))
        x, context = history.log.inputs.structure.children
        operands = Operands([leaf.unsqueeze(1) for leaf in inputs], first, [])
        form = StepSpec(x, context, columns.structure, reveals_state=self._reveals)
        call = Call.of(self._bound, form, operands, Ragged(counts, np.arange(len(inputs[0]))), *self._memory)
        call.keyed = True
        return _with_gradient_of(run(call, self._policy.backend).state, state, rows)

    def _warn_of_encoder(self, inputs: Inputs) -> None:
        if not self._policy.warned and any(leaf.requires_grad for leaf in inputs.leaves):
            self._policy.warned = True
            warn(
                "anyrnn's history trains the cell only: earlier steps are replayed from copies of x, so whatever "
                "computed x or context gets the gradient of this call's steps alone. Move the encoder into the cell."
            )


def _minus_zero(source: Tensor) -> Tensor:
    """Zeros, with the gradient of `-source`."""
    if source.is_complex():
        return torch.view_as_complex(_minus_zero(torch.view_as_real(source.resolve_conj())))
    return (source.detach() - source).nan_to_num(0)


def _with_gradient_of(sources: list[Tensor], values: list[Tensor], rows: Integers) -> list[Tensor]:
    """The same values to the bit, with the gradient of these rows passed on to the sources."""
    index = torch.from_numpy(rows)
    return [
        value.index_add(0, index.to(value.device), _minus_zero(source).to(value.dtype), alpha=-1)
        if has_derivative(source)
        else value
        for source, value in zip(sources, values)
    ]
