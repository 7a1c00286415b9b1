"""A scan under a budget, as one node of the graph."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrnn._backends.segments import Segment, Timeline
from anyrnn._capture.environment import is_transformed
from anyrnn._cell.call import Operands, Stepped, gradients
from anyrnn._layout import Layout, Ragged, ranges
from anyrnn._memory.engine import Checkpoint, Engine, Flow, Given
from anyrnn._memory.schedule import Advance, Plan, Reverse, choose_plan, least_budget, moves


def run_bounded(engine: Engine, operands: Operands, layout: Layout, budget: int, shares: int = 1) -> Stepped | None:
    """None if the whole tape fits. The run may use one of so many equal `shares` of the budget."""
    order = None
    if isinstance(layout, Ragged):  # sorted now, its rows have the same order in each segment as in the whole
        order = np.argsort(-layout.lengths, kind="stable")
        lengths = layout.lengths[order]
        layout = Ragged(lengths, layout.events[ranges(layout.offsets[order], lengths)], layout.starts)
    timeline = Timeline(layout, engine.costs)
    if timeline.whole_bytes <= budget // shares:
        return None
    sizes = timeline.steps, timeline.step_bytes, engine.costs.checkpoint
    plan = choose_plan(*sizes, budget // shares - timeline.held_bytes)
    if plan is None:
        least = shares * min(timeline.held_bytes + least_budget(*sizes), timeline.whole_bytes)
        raise ValueError(
            f"memory must be at least {least} bytes for this call, which needs the tape of a step and a few states "
            f"of its {layout.rows} rows, but is {budget}; raise it, or use fewer rows"
        )
    state, initial = (_reordered(leaves, order) for leaves in (operands.state, operands.initial))
    groups = engine.weights, operands.sequences, operands.constants, state, initial
    run = _Run(engine, timeline, plan, [len(group) for group in groups])
    results = list(_Bounded.apply(run, *itertools.chain(*groups)))  # type: ignore[no-untyped-call]
    final = _reordered(results[-len(state) :], None if order is None else order.argsort())
    return Stepped(results[: -len(state)], engine.structure, final)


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


@dataclass
class _Run:
    engine: Engine
    timeline: Timeline
    plan: Plan
    counts: list[int]  # of the weights, sequences, constants, state and initial state among the tensors

    def given(self, tensors: Any) -> Given:
        remaining = iter(tensors)
        weights, sequences, constants, state, initial = (list(itertools.islice(remaining, n)) for n in self.counts)
        layout = self.timeline.layout
        inputs = sequences + [leaf.expand(layout.shape[0], *leaf.shape) for leaf in constants]
        return Given(layout, weights, Operands(inputs, state, initial, constants))

    @property
    def leaves(self) -> int:
        return -(-self.timeline.steps // self.plan.leaf)

    @property
    def leaf_bytes(self) -> int:
        return self.plan.leaf * self.timeline.step_bytes

    def leaf(self, number: int) -> Segment:
        return self.timeline.segment(number * self.plan.leaf, (number + 1) * self.plan.leaf)

    def moves(self) -> Iterator[Advance | Reverse]:
        return moves(self.leaves, self.plan.states)

    def keeping(self, first: Checkpoint) -> _Kept:
        return _Kept(first, min(self.plan.states, self.leaves))

    def advance(self, given: Given, move: Advance, state: Checkpoint, outputs: list[Tensor] | None) -> Checkpoint:
        leaf = self.plan.leaf
        stride, end = max(self.engine.free_tokens // given.layout.rows, leaf), min(move.end * leaf, self.timeline.steps)
        for start in range(move.start * leaf, end, stride):
            state = self.engine.advance(given, self.timeline.segment(start, min(start + stride, end)), state, outputs)
        return state

    def backward(self, given: Given, kept: _Kept, flow: Flow) -> None:
        """`kept` is all that forward has left, or only its first."""
        for move in itertools.islice(self.moves(), len(kept.stack) - 1, None):
            if isinstance(move, Advance):
                kept.push(self.advance(given, move, kept.stack[-1], None))
            else:
                self.engine.reverse(given, self.leaf(move.leaf), kept.stack.pop(), flow)


class _Bounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, outputs = run.given(tensors), list[Tensor]()
        kept = run.keeping(run.engine.begin(given.operands.state))
        for move in run.moves():
            if isinstance(move, Reverse):
                final = run.engine.finish(given, run.leaf(move.leaf), kept.stack[-1], outputs, run.leaf_bytes).state
                break
            kept.push(run.advance(given, move, kept.stack[-1], outputs))
        # Checkpoints are not saved through autograd, which would hold them all until backward has ended.
        ctx.run, ctx.first_moment, ctx.kept = run, kept.stack[0].moment, kept
        ctx.save_for_backward(*[tensor.clone() if tensor.is_inference() else tensor for tensor in tensors])
        ctx.set_materialize_grads(False)
        results = outputs + [leaf.clone() for leaf in final]
        ctx.mark_non_differentiable(
            *[leaf for leaf, has in zip(results, run.engine.differentiable(results)) if not has]
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        run: _Run = ctx.run
        tensors, needed = list(ctx.saved_tensors), ctx.needs_input_grad[1:]
        grads = [grad if grad is None or not grad.is_sparse else grad.to_dense() for grad in upstream]
        if not (present := [grad for grad in grads if grad is not None]):
            return (None,) * (len(tensors) + 1)
        if (create_graph := torch.is_grad_enabled()) or is_transformed(present):
            with torch.enable_grad():
                sources = [leaf.view_as(leaf) if need else leaf.detach() for leaf, need in zip(tensors, needed)]
                given = run.given(sources)
                results = run.engine.again(given, Checkpoint(given.operands.state, ctx.first_moment))
                return None, *gradients(results, grads, [*given.weights, *sources[len(given.weights) :]], create_graph)

        with torch.enable_grad():  # only so that views of the tensors say whether they require grad
            given = run.given([leaf.detach().requires_grad_(need) for leaf, need in zip(tensors, needed)])
        weights, sequences, constants, state, initial = run.counts
        first = Checkpoint(given.operands.state, ctx.first_moment)
        kept, ctx.kept = ctx.kept or run.keeping(first), None
        kept.stack[0] = first
        flow = Flow(grads[:-state], grads[-state:], {}, run.leaf_bytes)
        with torch.autocast(present[0].device.type, enabled=False):
            run.backward(given, kept, flow)
        found = [
            *map(flow.weights.get, range(weights)),
            *map(flow.inputs.get, range(sequences)),
            *map(flow.constants.get, range(sequences, sequences + constants)),
            *flow.state[:state],
            *map(flow.initial.get, range(initial)),
        ]
        return None, *[
            None if grad is None or not need else grad if grad.shape == leaf.shape else grad.reshape(leaf.shape)
            for grad, leaf, need in zip(found, tensors, needed)
        ]
