"""What history needs of a call: the states that its steps began from, and a cell whose steps can be replayed."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Grid, Places
from anyrnn._batch.operands import Operands
from anyrnn._batch.segments import Costs, Timeline
from anyrnn._cell.function import name_of
from anyrnn._cell.step import StepResult, take_step
from anyrnn._core.compare import all_close, rounding_of
from anyrnn._core.modes import autocast_dtype, isolated
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._run.arguments import Call
from anyrnn._run.execute import run_quietly
from anyrnn._trace.cache import notes_on
from anyrnn._watch.holders import Kind
from anyrnn._watch.probe import MISFITS, some_tokens
from anyrnn._watch.record import Recording
from anyrnn._watch.sandbox import trial
from anyrnn._watch.snapshot import HOOKS, ObjectSnapshot

PIECE_BYTES = 4 << 20


def without_revealed(stepped: StepResult) -> tuple[StepResult, list[Tensor]]:
    """Splits the result of a form that reveals its state."""
    count = len(stepped.outputs) - len(stepped.state)
    return StepResult(stepped.outputs[:count], stepped.structure.children[0], stepped.state), stepped.outputs[count:]


def at_places(sequences: list[Tensor], places: Places) -> list[Tensor]:
    index = tuple(map(torch.from_numpy, places))
    return [leaf.detach()[index] for leaf in sequences]


@torch.no_grad()
def states_at(call: Call, backend: str, places: Places) -> list[Tensor]:
    """Runs the call once more, a piece at a time."""
    (times, columns), operands = places, call.operands
    found, state = [RowSpec.of(leaf).empty(len(times)) for leaf in operands.state], operands.state
    if not len(times):
        return found
    row_bytes = sum(leaf[0].nbytes for leaf in state) + sum(leaf[0, 0].nbytes for leaf in operands.inputs)
    timeline = Timeline(call.layout, Costs(2 * row_bytes, 0, 0))
    stride, form = max(PIECE_BYTES // timeline.step_bytes, 1), call.form._replace(reveals_state=True)
    for start in range(0, timeline.steps, stride):
        segment = timeline.segment(start, start + stride)
        piece = Operands(segment.take(operands.inputs), state, operands.initial)
        stepped = run_quietly(dataclasses.replace(call, form=form, operands=piece, layout=segment.alone()), backend)
        state, began_from = stepped.state, without_revealed(stepped)[1]
        if isinstance(segment.layout, Grid):
            wanted = np.flatnonzero((times >= segment.times.start) & (times < segment.times.stop))
            local = times[wanted] - segment.times.start
        else:
            _, wanted, local = np.intersect1d(times, segment.layout.events, assume_unique=True, return_indices=True)
        for target, rows in zip(found, at_places(began_from, (local, columns[wanted]))):
            target[torch.from_numpy(wanted)] = rows.to(target.dtype)
    return found


def require_repeatable(call: Call) -> None:
    """For a call that has just run."""
    known, snapshot = notes_on(call.owner), ObjectSnapshot(call.cell)
    hooks = [key for module in snapshot.hooked for name in HOOKS for key in getattr(module, name)]
    rates = [
        item
        for holder in snapshot.holders.values()
        if holder.kind is Kind.ATTRIBUTES
        for item in holder.contents.values()
    ]
    fingerprint = hash((snapshot.fingerprint(), *hooks, *[rate == 0 for rate in rates if type(rate) is float]))
    if known.repeatable == fingerprint or not call.layout.counts().any():
        return
    with isolated(False):
        fault = _find_fault(call)
    if fault:
        raise ValueError(
            f"history cannot replay the steps of {name_of(call.owner)}, because it {fault}; use history=0 with "
            "connected(), or move that part out of the cell"
        )
    known.repeatable = fingerprint


def _find_fault(call: Call) -> str | None:
    inputs, state = some_tokens(call.operands, call.layout)
    if state[0].is_meta:
        return None
    sampler = Sampler()
    swaps = {id(weight): sampler.weight(weight.detach()) for weight in call.cell.parameters()}
    with trial(call.cell, Recording(swaps=swaps)) as run:

        def step(inputs: list[Tensor], state: list[Tensor]) -> list[Tensor]:
            return take_step(call.cell, call.form, inputs, state).state

        first, present = step(inputs, state), run.sandbox.snapshot.present()
        second = step(inputs, state)
        counts = [
            run.sandbox.snapshot.name_of(holder.owner, key)
            for holder, keys in run.sandbox.snapshot.changes(present)
            for key in keys
            if key != "" and type(holder.present().get(key)) is int
        ]
        try:
            # The first row again, among other neighbours.
            others = step([leaf[[0, 0, -1]] for leaf in inputs], [_among_strangers(leaf, sampler) for leaf in state])
        except MISFITS:  # made-up state need not suit it
            others = first
    tolerance = 3e-2 if autocast_dtype(state[0].device) else rounding_of(first, 1e-4)
    if run.log.drawing or any(holder.kind is Kind.GENERATOR for holder, _ in run.sandbox.changes):
        return f"draws random numbers ({next(iter(run.log.drawing.values()), 'in Python')})"
    if counts:
        return f"changes itself as it runs: it counts in {counts[0]}"
    if not all_close(first, second):
        return "changes itself as it runs"
    if not all_close([leaf[0] for leaf in first], [leaf[0] for leaf in others], tolerance):
        return "mixes rows, and a replay has other rows"
    return None


def _among_strangers(leaf: Tensor, sampler: Sampler) -> Tensor:
    return torch.cat([leaf[:1], sampler.rows(RowSpec.of(leaf), 2)]) if leaf.is_floating_point() else leaf[[0, 0, -1]]
