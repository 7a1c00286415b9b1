"""The plain PyTorch loop: the specification of `scan`, and the way every cell can run."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn._batch.layout import Flags, Grid, Layout, Ragged
from anyrnn._batch.operands import Operands
from anyrnn._cell.step import StepResult, StepSpec, stepper
from anyrnn._torch import is_tracing
from anyrnn._watch.probe import check_fit, first_step


def run_reference(
    cell: nn.Module, form: StepSpec, operands: Operands, layout: Layout, room: Sequence[Tensor] = ()
) -> StepResult:
    """Calls the cell once for each step, on the rows that take it. The outputs are laid out like the inputs.

    Without grad, a grid's outputs may be given their `room`, which must be zero where no row takes a step.
    """
    if isinstance(layout, Ragged):
        return _run_ragged(cell, form, operands, layout)
    if layout.halts:
        return _run_halting(cell, form, operands, layout)
    if layout.full and layout.starts is None and layout.detach is None and all(layout.shape):
        return _run_plain(cell, form, operands, layout, room)
    return _run_grid(cell, form, operands, layout, room)


def _by_step(operands: Operands) -> list[tuple[Tensor, ...]]:
    """The context is not taken from its repeats, whose gradient would hold all steps."""
    return [(*leaves, *operands.constants) for leaves in zip(*[leaf.unbind(0) for leaf in operands.sequences])]


def _run_plain(cell: nn.Module, form: StepSpec, operands: Operands, grid: Grid, room: Sequence[Tensor]) -> StepResult:
    """Every row takes every step, and meets no boundary."""
    steps = list(enumerate(_by_step(operands)))
    (t, inputs), *later = reversed(steps) if grid.reverse else steps
    step = stepper(cell, form)
    first = first_step(cell, form, inputs, operands.state, step)
    outputs, state = _Outputs(first, grid, room), first.state
    outputs.put(t, None, first.outputs)
    for t, inputs in later:
        results, _, state = step(inputs, state)
        outputs.put(t, None, results)
    return StepResult(tie(outputs.finish(), operands.initial), first.structure, tie(own(state), operands.initial))


def _run_halting(cell: nn.Module, form: StepSpec, operands: Operands, grid: Grid) -> StepResult:
    """The cell gets all rows. One that has ended repeats its last step, since what would follow may be anything."""
    inputs, step = [leaf[0] for leaf in operands.sequences] + operands.constants, stepper(cell, form)
    state = final = operands.state
    ended, outputs = np.zeros(grid.rows, np.bool_), list[list[Tensor]]()
    while len(outputs) < grid.steps and not ended.all():
        stepped = step(inputs, state) if outputs else first_step(cell, form, inputs, state, step)
        outputs.append(own(stepped.outputs))
        ending = ~ended & (np.array(stepped.state[-1].tolist()) | (len(outputs) == grid.steps))
        final, ended = _select(ending, stepped.state, final), ended | ending
        state = _select(ended, state, stepped.state)
    is_taken = torch.arange(len(outputs), device=final[-2].device)[:, None] < final[-2]
    y = []
    for leaf in map(torch.stack, zip(*outputs)):
        y.append(grid.new_sequence(tuple(leaf.shape[2:]), leaf.dtype, leaf.device))
        y[-1][: len(leaf)] = leaf.masked_fill(~is_taken.view(*is_taken.shape, *[1] * (leaf.dim() - 2)), 0)
    return StepResult(y, stepped.structure, final)


def _run_ragged(cell: nn.Module, form: StepSpec, operands: Operands, layout: Ragged) -> StepResult:
    """Rows are sorted by falling length, so that a step costs only what its own rows do."""
    if not layout.shape[0]:
        return _without_steps(cell, form, operands, layout, operands.state)
    order, sizes, events = layout.packed()
    inputs = [leaf.squeeze(1).split(sizes) for leaf in _take(operands.inputs, torch.from_numpy(events))]
    starts = None if layout.starts is None else np.split(layout.starts[events], np.cumsum(sizes))
    state = _take(operands.state, torch.from_numpy(order))
    initial = _take(operands.initial, torch.from_numpy(order)) or [torch.zeros_like(leaf) for leaf in state]
    outputs, ended, step = [], [], stepper(cell, form)
    for k, size in enumerate(sizes):
        if size < len(state[0]):
            ended.append(own([leaf[size:] for leaf in state]))
            state, initial = ([leaf[:size] for leaf in leaves] for leaves in (state, initial))
        if starts is not None:
            state = _select(starts[k], initial, state)
        arguments = [parts[k] for parts in inputs], state
        stepped = step(*arguments) if k else first_step(cell, form, *arguments, step)
        outputs.append(own(stepped.outputs))
        state = stepped.state
    y = _take([torch.cat(parts).unsqueeze(1) for parts in zip(*outputs)], torch.from_numpy(events.argsort()))
    state = _take([torch.cat(parts) for parts in zip(state, *reversed(ended))], torch.from_numpy(order.argsort()))
    return StepResult(tie(y, operands.initial), stepped.structure, tie(state, operands.initial))


def _run_grid(cell: nn.Module, form: StepSpec, operands: Operands, grid: Grid, room: Sequence[Tensor]) -> StepResult:
    inside, taken = grid.inside(), grid.taken()
    counts = cast(list[int], taken.sum(1).tolist())
    inputs = _by_step(operands)
    has_boundaries = grid.detach is not None or grid.starts is not None
    initial = operands.initial or [torch.zeros_like(leaf) for leaf in operands.state if grid.has_starts]

    def cross_boundary(t: int, state: list[Tensor]) -> list[Tensor]:
        if grid.detach is not None:
            state = _select(grid.detach[t] & inside[t], [leaf.detach() for leaf in state], state)
        if grid.starts is not None:
            state = _select(grid.starts[t] & inside[t], initial, state)
        return state

    state, flags_lead = operands.state, grid.flags_lead or not grid.reverse
    step, borrowed = stepper(cell, form), False  # whether the state may still be the cell's own tensors
    outputs: _Outputs | None = None
    for t in reversed(range(grid.steps)) if grid.reverse else range(grid.steps):
        if has_boundaries and flags_lead:
            state = cross_boundary(t, state)
        if counts[t]:
            rows = None if counts[t] == grid.rows else torch.from_numpy(np.flatnonzero(taken[t]))
            if rows is not None and borrowed:
                state = own(state)
            given = rows
            if rows is not None and form.keeps_places:
                # The others repeat a row that does take the step, since their own tokens may be anything.
                given = torch.from_numpy(np.where(taken[t], np.arange(grid.rows), taken[t].argmax()))
            arguments = (inputs[t], state) if given is None else (_take(inputs[t], given), _take(state, given))
            stepped = step(*arguments) if outputs else first_step(cell, form, arguments[0], arguments[1], step)
            if rows is not None and form.keeps_places:
                stepped = StepResult(_take(stepped.outputs, rows), stepped.structure, _take(stepped.state, rows))
            outputs = outputs or _Outputs(stepped, grid, room)
            outputs.put(t, rows, stepped.outputs)
            state, borrowed = stepped.state if rows is None else _put(state, rows, stepped.state), rows is None
        if has_boundaries and not flags_lead and t > 0:
            state = cross_boundary(t, state)

    if outputs is None:
        return _without_steps(cell, form, operands, grid, state)
    y, state = outputs.finish(), own(state) if borrowed else state
    return StepResult(tie(y, operands.initial), outputs.structure, tie(state, operands.initial))


class _Outputs:
    """Gathers `y`: stacked at the end under autograd, and otherwise written in place as it comes."""

    def __init__(self, first: StepResult, grid: Grid, room: Sequence[Tensor]) -> None:
        self.structure = first.structure
        self._grid = grid
        self._blanks = [] if grid.full else [leaf.new_zeros((grid.rows, *leaf.shape[1:])) for leaf in first.outputs]
        self._steps: dict[int, list[Tensor]] = {}
        self._whole = None
        if not torch.is_grad_enabled() and not is_tracing():  # whose check wants the same ops without grad
            shape = (grid.rows, grid.steps) if grid.batch_first else (grid.steps, grid.rows)
            fresh = (self._time_first(leaf.new_zeros((*shape, *leaf.shape[1:]))) for leaf in first.outputs)
            self._whole = list(room or fresh)
            self._places = list(zip(*[sequence.unbind(0) for sequence in self._whole]))

    def _time_first(self, sequence: Tensor) -> Tensor:
        return sequence.transpose(0, 1) if self._grid.batch_first else sequence

    def put(self, t: int, rows: Tensor | None, outputs: list[Tensor]) -> None:
        padded = outputs if rows is None else _put(self._blanks, rows, outputs)
        if self._whole is None:
            self._steps[t] = own(outputs) if rows is None else padded
        elif padded:
            for place, output in zip(self._places[t], padded):
                place.copy_(output)

    def finish(self) -> list[Tensor]:
        if self._whole is not None:
            return self._whole
        steps = [self._steps.get(t, self._blanks) for t in range(self._grid.steps)]
        return [self._time_first(torch.stack(leaf, int(self._grid.batch_first))) for leaf in zip(*steps)]


def _without_steps(
    cell: nn.Module, form: StepSpec, operands: Operands, layout: Layout, state: list[Tensor]
) -> StepResult:
    stepped, weights = check_fit(cell, form, operands, layout)
    y = [layout.new_sequence(tuple(leaf.shape[1:]), leaf.dtype, leaf.device).zero_() for leaf in stepped.outputs]
    sources = [*operands.inputs, *operands.initial, *cell.parameters(), *weights]
    return StepResult(tie(y, sources), stepped.structure, tie(own(state), sources))


def own(results: Sequence[Tensor]) -> list[Tensor]:
    """A cell may keep what it returns, as it would a buffer, and change it when it is next called."""
    return [leaf.clone() for leaf in results]


def tie(results: list[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """Gives the sources a gradient of zero rather than none, so that backward works and DDP does not wait."""
    nothing = [leaf.unsqueeze(0)[:0].sum().real for leaf in sources if leaf.requires_grad]
    if not nothing or not torch.is_grad_enabled():
        return results
    return [leaf + sum(zero.to(leaf) for zero in nothing) if leaf.is_floating_point() else leaf for leaf in results]


def _take(leaves: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [leaf.index_select(0, rows.to(leaf.device)) for leaf in leaves]


def _put(old: list[Tensor], rows: Tensor, new: list[Tensor]) -> list[Tensor]:
    return [_put_leaf(whole, rows, part) for whole, part in zip(old, new)]


def _put_leaf(old: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    dtype = torch.promote_types(old.dtype, new.dtype)  # they differ under autocast
    return old.to(dtype).index_copy(0, rows.to(old.device), new.to(dtype))


def _select(rows: Flags, chosen: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    """A selection and never a product, so that a NaN on the other side stays there."""
    if not rows.any():
        return others
    flags = torch.from_numpy(rows)
    return [
        torch.where(flags.to(old.device).view(-1, *[1] * (old.dim() - 1)), new, old) for new, old in zip(chosen, others)
    ]
