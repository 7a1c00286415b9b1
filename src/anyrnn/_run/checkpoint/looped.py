"""Segments in the reference loop. Forward runs the cell itself, and backward a replayer that is set back in time."""

import array
import contextlib
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from anyrnn._batch.layout import Grid, Layout
from anyrnn._batch.operands import Operands
from anyrnn._batch.segments import Costs, Segment
from anyrnn._cell.function import name_of
from anyrnn._cell.step import StepResult, StepSpec
from anyrnn._core.trees import LEAF
from anyrnn._rerun.repeated import digest, require_repeated
from anyrnn._rerun.replayer import Replayer
from anyrnn._run.autograd import CallTensors
from anyrnn._run.checkpoint.engine import TENSOR_BYTES, Backward, Checkpoint
from anyrnn._run.checkpoint.estimate import tape_costs
from anyrnn._run.executor import Executor
from anyrnn._run.reference import run_reference
from anyrnn._watch.probe import some_tokens


class LoopEngine:
    free_tokens = 0
    executor: Executor | None = None

    def __init__(self, cell: nn.Module, form: StepSpec, operands: Operands, layout: Layout) -> None:
        self._cell, self._form = cell, form
        self._replayer = Replayer(cell, copy_weights=False)
        inputs, state = ([_apart(leaf, True) for leaf in leaves] for leaves in some_tokens(operands, layout))
        with self._replayer.learning():
            token_bytes, step_bytes, read = tape_costs(cell, form, inputs, state, layout)
        self._replayer.choose_sources(read)
        self.weights, self.structure = self._replayer.sources, LEAF
        state_bytes = sum(leaf.nbytes + TENSOR_BYTES for leaf in operands.state)
        self.costs = Costs(token_bytes, step_bytes, state_bytes + self._replayer.cell_state_bytes())
        self._digests = array.array("d")  # of each leaf's outputs
        self._final: list[Tensor] = []
        self._first: tuple[Segment, Checkpoint] | None = None

    def begin(self, state: list[Tensor]) -> Checkpoint:
        return Checkpoint(state, self._replayer.cell_state(self._cell))

    def _run(self, cell: nn.Module, segment: Segment, operands: Operands, room: Sequence[Tensor] = ()) -> StepResult:
        return run_reference(cell, self._form, operands, segment.alone(), room)

    def advance(
        self, given: CallTensors, segment: Segment, start: Checkpoint, outputs: list[Tensor] | None
    ) -> Checkpoint:
        operands = Operands(segment.take(given.operands.inputs), start.state, given.operands.initial)
        if outputs is None:
            with self._replayer.at(start.cell_state) as cell:
                return Checkpoint(self._run(cell, segment, operands).state, self._replayer.cell_state(cell))
        learns = self._first is None and self._replayer.has_hooks  # which the trials have left out
        self._first = self._first or (segment, start)
        room = segment.take(outputs) if isinstance(segment.layout, Grid) else []
        with self._replayer.learning() if learns else contextlib.nullcontext():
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
        self, given: CallTensors, segment: Segment, start: Checkpoint, outputs: list[Tensor], leaf_bytes: int
    ) -> Checkpoint:
        final = self.advance(given, segment, start, outputs)
        first, self._first = self._first, None
        assert first is not None
        self._replayer.finish(first[1].cell_state, lambda cell: self._rerun(cell, given, *first))
        return final

    def _rerun(
        self, cell: nn.Module, given: CallTensors, segment: Segment, start: Checkpoint
    ) -> tuple[Operands, StepResult]:
        inputs = given.operands.inputs
        operands = Operands(
            [_apart(leaf, whole.requires_grad) for leaf, whole in zip(segment.take(inputs), inputs)],
            [_apart(leaf, True) for leaf in start.state],
            [_apart(leaf, leaf.requires_grad) for leaf in given.operands.initial],
        )
        return operands, self._run(cell, segment, operands)

    def reverse(self, given: CallTensors, segment: Segment, start: Checkpoint, back: Backward) -> None:
        inputs, (end_state, leaf) = given.operands.inputs, back.carried or (self._final, len(self._digests) - 1)
        upstream = [None if grad is None else segment.take([grad])[0] for grad in back.outputs] + back.state
        with self._replayer.at(start.cell_state, grad=True) as cell:
            operands, stepped = self._rerun(cell, given, segment, start)
            digests = digest(stepped.outputs), self._digests[leaf]
            require_repeated(stepped.state, end_state, digests, name_of(self._cell))
            own = operands.inputs + operands.state + operands.initial
            weight_grads, grads = self._replayer.gradients(stepped.outputs + stepped.state, upstream, own)
        for position, grad in enumerate(weight_grads):
            back.weights.add(position, grad)
        for position, grad in enumerate(grads[: len(inputs)]):
            if grad is not None and position >= len(given.operands.sequences):
                back.constants.add(position, grad.sum(0))
            elif grad is not None:
                if position not in back.inputs:
                    back.inputs[position] = given.layout.new_sequence(grad.shape[2:], grad.dtype, grad.device).zero_()
                segment.put(back.inputs[position], grad)
        back.state, back.carried = (
            grads[len(inputs) :][: len(start.state)],
            ([part.clone() for part in start.state], leaf - 1),
        )
        for position, grad in enumerate(grads[len(inputs) + len(start.state) :]):
            back.initial.add(position, grad)

    def again(self, given: CallTensors, start: Checkpoint) -> list[Tensor]:
        with self._replayer.at(start.cell_state, grad=True, weights=cast(list[Tensor], given.weights)) as cell:
            stepped = run_reference(cell, self._form, given.operands, given.layout)
        return stepped.outputs + stepped.state


def _apart(leaf: Tensor, needs_grad: bool) -> Tensor:
    return leaf.detach().requires_grad_(needs_grad and (leaf.is_floating_point() or leaf.is_complex()))
