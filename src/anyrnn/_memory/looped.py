"""Segments in the reference loop. Forward runs the cell itself, and backward a twin that is set back in time."""

import array
import contextlib
from collections.abc import Sequence

from torch import Tensor, nn

from anyrnn._backends.segments import Costs, Segment
from anyrnn._cell.call import Form, Operands, Stepped
from anyrnn._cell.function import name_of
from anyrnn._cell.probe import some_tokens
from anyrnn._cell.repeated import digest, require_repeated
from anyrnn._cell.twin import Twin
from anyrnn._layout import Grid, Layout
from anyrnn._memory.engine import TENSOR_BYTES, Checkpoint, Flow, Given
from anyrnn._memory.estimate import tape_costs
from anyrnn._reference import run_reference
from anyrnn._tree import LEAF


class LoopEngine:
    free_tokens = 0

    def __init__(self, cell: nn.Module, form: Form, operands: Operands, layout: Layout) -> None:
        self._cell, self._form = cell, form
        self._twin = Twin(cell, copy_weights=False)
        inputs, state = ([_apart(leaf, True) for leaf in leaves] for leaves in some_tokens(operands, layout))
        with self._twin.learning():
            token_bytes, step_bytes, read = tape_costs(cell, form, inputs, state, layout)
        self._twin.choose_sources(read)
        self.weights, self.structure = self._twin.sources, LEAF
        state_bytes = sum(leaf.nbytes + TENSOR_BYTES for leaf in operands.state)
        self.costs = Costs(token_bytes, step_bytes, state_bytes + self._twin.moment_bytes())
        self._digests = array.array("d")  # of each leaf's outputs
        self._final: list[Tensor] = []
        self._first: tuple[Segment, Checkpoint] | None = None

    def begin(self, state: list[Tensor]) -> Checkpoint:
        return Checkpoint(state, self._twin.moment(self._cell))

    def _run(self, cell: nn.Module, segment: Segment, operands: Operands, room: Sequence[Tensor] = ()) -> Stepped:
        return run_reference(cell, self._form, operands, segment.alone(), room)

    def advance(self, given: Given, segment: Segment, start: Checkpoint, outputs: list[Tensor] | None) -> Checkpoint:
        operands = Operands(segment.take(given.operands.inputs), start.state, given.operands.initial)
        if outputs is None:
            with self._twin.at(start.moment) as cell:
                return Checkpoint(self._run(cell, segment, operands).state, self._twin.moment(cell))
        learns = self._first is None and self._twin.has_hooks  # which the trials have left out
        self._first = self._first or (segment, start)
        room = segment.take(outputs) if isinstance(segment.layout, Grid) else []
        with self._twin.learning() if learns else contextlib.nullcontext():
            pieces, self.structure, state = self._run(self._cell, segment, operands, room)
        if not outputs:
            outputs += [given.layout.new_sequence(leaf.shape[2:], leaf.dtype, leaf.device) for leaf in pieces]
        if not room:
            for sequence, piece in zip(outputs, pieces):
                segment.put(sequence, piece)
        self._final = state
        self._digests.append(digest(pieces))
        return self.begin(state)

    def finish(
        self, given: Given, segment: Segment, start: Checkpoint, outputs: list[Tensor], leaf_bytes: int
    ) -> Checkpoint:
        final = self.advance(given, segment, start, outputs)
        first, self._first = self._first, None
        assert first is not None
        self._twin.finish(first[1].moment, lambda cell: self._rerun(cell, given, *first))
        return final

    def _rerun(self, cell: nn.Module, given: Given, segment: Segment, start: Checkpoint) -> tuple[Operands, Stepped]:
        inputs = given.operands.inputs
        operands = Operands(
            [_apart(leaf, whole.requires_grad) for leaf, whole in zip(segment.take(inputs), inputs)],
            [_apart(leaf, True) for leaf in start.state],
            [_apart(leaf, leaf.requires_grad) for leaf in given.operands.initial],
        )
        return operands, self._run(cell, segment, operands)

    def reverse(self, given: Given, segment: Segment, start: Checkpoint, flow: Flow) -> None:
        inputs, (end_state, leaf) = given.operands.inputs, flow.carried or (self._final, len(self._digests) - 1)
        upstream = [None if grad is None else segment.take([grad])[0] for grad in flow.outputs] + flow.state
        with self._twin.at(start.moment, grad=True) as cell:
            operands, stepped = self._rerun(cell, given, segment, start)
            digests = digest(stepped.outputs), self._digests[leaf]
            require_repeated(stepped.state, end_state, digests, name_of(self._cell))
            own = operands.inputs + operands.state + operands.initial
            weight_grads, grads = self._twin.gradients(stepped.outputs + stepped.state, upstream, own)
        for position, grad in enumerate(weight_grads):
            flow.weights.add(position, grad)
        for position, grad in enumerate(grads[: len(inputs)]):
            if grad is not None and position >= len(given.operands.sequences):
                flow.constants.add(position, grad.sum(0))
            elif grad is not None:
                if position not in flow.inputs:
                    flow.inputs[position] = given.layout.new_sequence(grad.shape[2:], grad.dtype, grad.device).zero_()
                segment.put(flow.inputs[position], grad)
        flow.state, flow.carried = (
            grads[len(inputs) :][: len(start.state)],
            ([part.clone() for part in start.state], leaf - 1),
        )
        for position, grad in enumerate(grads[len(inputs) + len(start.state) :]):
            flow.initial.add(position, grad)

    def again(self, given: Given, start: Checkpoint) -> list[Tensor]:
        with self._twin.at(start.moment, grad=True, weights=given.weights) as cell:
            stepped = run_reference(cell, self._form, given.operands, given.layout)
        return stepped.outputs + stepped.state

    def differentiable(self, results: list[Tensor]) -> list[bool]:
        return [leaf.is_floating_point() or leaf.is_complex() for leaf in results]


def _apart(leaf: Tensor, needs_grad: bool) -> Tensor:
    return leaf.detach().requires_grad_(needs_grad and (leaf.is_floating_point() or leaf.is_complex()))
