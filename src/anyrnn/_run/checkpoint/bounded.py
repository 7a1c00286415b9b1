"""A scan under a budget."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Layout, Ragged, ranges
from anyrnn._batch.operands import Operands
from anyrnn._batch.segments import Segment, Timeline
from anyrnn._run import autograd
from anyrnn._run.autograd import CallTensors, Grads, Run
from anyrnn._run.checkpoint.engine import Backward, Checkpoint, Engine
from anyrnn._run.checkpoint.schedule import Advance, CheckpointSchedule, Reverse, choose_schedule, least_budget, moves


def run_bounded(
    engine: Engine, operands: Operands, layout: Layout, budget: int, shares: int = 1
) -> list[Tensor] | None:
    """The outputs and the final state, or None if the whole tape fits.

    The run may use one of so many equal `shares` of the budget.
    """
    order = None
    if isinstance(layout, Ragged):  # sorted now, its rows have the same order in each segment as in the whole
        order = np.argsort(-layout.lengths, kind="stable")
        lengths = layout.lengths[order]
        layout = Ragged(lengths, layout.events[ranges(layout.offsets[order], lengths)], layout.starts)
    state, initial = (_reordered(leaves, order) for leaves in (operands.state, operands.initial))
    operands = Operands(operands.inputs, state, initial, operands.constants)
    if (run := bounded_run(engine, operands, layout, budget, shares)) is None:
        return None
    results = list(autograd.apply(run, *engine.weights, *operands.flat()))
    return results[: -len(state)] + _reordered(results[-len(state) :], None if order is None else order.argsort())


def bounded_run(engine: Engine, operands: Operands, layout: Layout, budget: int, shares: int = 1) -> Run | None:
    timeline = Timeline(layout, engine.costs)
    if timeline.whole_bytes <= budget // shares:
        return None
    sizes = timeline.steps, timeline.step_bytes, engine.costs.checkpoint
    plan = choose_schedule(*sizes, budget // shares - timeline.held_bytes)
    if plan is None:
        least = shares * min(timeline.held_bytes + least_budget(*sizes), timeline.whole_bytes)
        raise ValueError(
            f"memory must be at least {least} bytes for this call, which needs the tape of a step and a few states "
            f"of its {layout.rows} rows, but is {budget}; raise it, or use fewer rows"
        )
    return _BoundedRun(engine, timeline, plan, operands)


def _reordered(leaves: list[Tensor], order: Any) -> list[Tensor]:
    return leaves if order is None else [leaf[torch.from_numpy(order)] for leaf in leaves]


class _Kept:
    """A stack of checkpoints in one allocation. Scattered among freed tensors, each would pin more than its size."""

    def __init__(self, first: Checkpoint, most: int) -> None:
        self.stack, self._most = [first], most
        self._room: list[Tensor] = []

    def push(self, checkpoint: Checkpoint) -> None:
        self._room = self._room or [leaf.new_empty(self._most - 1, *leaf.shape) for leaf in checkpoint.state]
        places = [room[len(self.stack) - 1] for room in self._room]
        state = [
            place.copy_(leaf) if place.dtype is leaf.dtype else leaf for place, leaf in zip(places, checkpoint.state)
        ]
        self.stack.append(checkpoint._replace(state=state))


class _BoundedRun(Run):
    """A *leaf* is a stretch of steps whose tape is kept whole."""

    def __init__(self, engine: Engine, timeline: Timeline, schedule: CheckpointSchedule, operands: Operands) -> None:
        super().__init__(timeline.layout, len(engine.weights), operands, engine.executor)
        self._engine, self._timeline, self._schedule = engine, timeline, schedule
        self._leaves, self._leaf_bytes = -(-timeline.steps // schedule.leaf), schedule.leaf * timeline.step_bytes
        # Checkpoints are not saved through autograd, which would hold them all until backward has ended.
        self._kept: _Kept | None = None
        self._first_cell_state: Any = None

    def _leaf(self, number: int) -> Segment:
        return self._timeline.segment(number * self._schedule.leaf, (number + 1) * self._schedule.leaf)

    def _keeping(self, first: Checkpoint) -> _Kept:
        return _Kept(first, min(self._schedule.states, self._leaves))

    def _advance(
        self, given: CallTensors, move: Advance, state: Checkpoint, outputs: list[Tensor] | None
    ) -> Checkpoint:
        leaf, timeline = self._schedule.leaf, self._timeline
        stride, end = max(self._engine.free_tokens // given.layout.rows, leaf), min(move.end * leaf, timeline.steps)
        for start in range(move.start * leaf, end, stride):
            state = self._engine.advance(given, timeline.segment(start, min(start + stride, end)), state, outputs)
        return state

    def _forward(self, tensors: Sequence[Tensor], keeps_tape: bool) -> tuple[list[Tensor], list[Tensor]]:
        given = self.split(tensors)
        kept, outputs = self._keeping(self._engine.begin(given.operands.state)), list[Tensor]()
        for move in moves(self._leaves, self._schedule.states):
            if isinstance(move, Reverse):
                final = self._engine.finish(given, self._leaf(move.leaf), kept.stack[-1], outputs, self._leaf_bytes)
                break
            kept.push(self._advance(given, move, kept.stack[-1], outputs))
        self._kept, self._first_cell_state = kept, kept.stack[0].cell_state
        return outputs + [leaf.clone() for leaf in final.state], []

    def _backward(
        self, tensors: Sequence[Tensor], tape: list[Tensor], upstream: Grads, needed: Sequence[bool]
    ) -> Grads:
        with torch.enable_grad():  # only so that views of the tensors say whether they require grad
            given = self.split([leaf.detach().requires_grad_(need) for leaf, need in zip(tensors, needed)])
        operands = given.operands
        first, count = Checkpoint(operands.state, self._first_cell_state), len(operands.state)
        kept, self._kept = self._kept or self._keeping(first), None
        kept.stack[0] = first
        back = Backward(upstream[:-count], upstream[-count:], {}, self._leaf_bytes)
        for move in itertools.islice(moves(self._leaves, self._schedule.states), len(kept.stack) - 1, None):
            if isinstance(move, Advance):
                kept.push(self._advance(given, move, kept.stack[-1], None))
            else:
                self._engine.reverse(given, self._leaf(move.leaf), kept.stack.pop(), back)
        return [
            *map(back.weights.get, range(len(given.weights))),
            *map(back.inputs.get, range(len(operands.sequences))),
            *map(back.constants.get, range(len(operands.sequences), len(operands.inputs))),
            *back.state[:count],
            *map(back.initial.get, range(len(operands.initial))),
        ]

    def _again(self, sources: list[Tensor]) -> list[Tensor]:
        given = self.split(sources)
        results = self._engine.again(given, Checkpoint(given.operands.state, self._first_cell_state))
        sources[: len(given.weights)] = given.weights
        return results
