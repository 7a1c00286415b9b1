"""Segments on a backend's runner. They use the same kernels as an unbounded run, so results are the same bits."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from anyrnn._batch.layout import Grid, Layout, Ragged
from anyrnn._batch.operands import Operands
from anyrnn._batch.segments import Costs, Segment
from anyrnn._codegen.backend import FixedWeights, Tape, Upstream, Weights, with_flags
from anyrnn._core.generators import drawing_again, from_bytes, random_state, to_bytes
from anyrnn._run.autograd import CallTensors, Loop
from anyrnn._run.checkpoint.engine import TENSOR_BYTES, Backward, Checkpoint
from anyrnn._run.executor import Executor, new_input_grads
from anyrnn._run.verify import has_faulty_backward, staged_like

# A kernel rounds its tape up to so many tokens.
ROUNDING_TOKENS = 64


class CompiledEngine:
    def __init__(self, executor: Executor, weights: list[Tensor], operands: Operands, loop: Loop | None) -> None:
        self.executor: Executor | None = executor
        self._executor, self._program, self._loop = executor, executor.program, loop
        self._device = executor.program.device
        self.weights, self.free_tokens = weights, executor.free_tokens
        token_bytes, step_bytes = executor.tape_costs()
        # A sequence whose rows are not contiguous is copied, and so may be a gradient of the outputs.
        copied = [leaf for leaf in operands.sequences if not self.free_tokens or not leaf[:1, :1].is_contiguous()]
        token_bytes += sum(leaf[:1, :1].nbytes for leaf in copied)
        sizes = [leaf.nbytes for leaf in operands.state]
        if executor.noise:
            sizes.append(len(random_state(self._device)))
        held = len(operands.state[0]) * executor.row_bytes()
        self.costs = Costs(token_bytes, step_bytes, sum(size + TENSOR_BYTES for size in sizes), held)
        self._given: tuple[Sequence[Tensor], FixedWeights] | None = None
        self._last_tape: Tape | None = None

    def begin(self, state: list[Tensor]) -> Checkpoint:
        return Checkpoint(state, to_bytes(random_state(self._device)) if self._executor.noise else None)

    def _drawing_again(self, cell_state: bytes | None) -> AbstractContextManager[None]:
        return drawing_again(self._device, None if cell_state is None else from_bytes(cell_state))

    def _place(self, given: CallTensors, segment: Segment) -> tuple[Layout, Segment]:
        """The layout to run, and how to cut sequences for it. A runner that makes none of its own reads in place."""
        if self.free_tokens and isinstance(segment.layout, Ragged):
            return segment.layout, Segment(Grid(*given.layout.shape), segment.times)
        return segment.alone(), segment

    def _operands(self, given: CallTensors, cut: Segment, start: Checkpoint) -> tuple[Weights, Operands]:
        whole = given.operands
        if self._given is None or self._given[0] is not given.weights:
            self._given = given.weights, FixedWeights(zip(self._program.weight_keys, given.weights))
        return self._given[1], Operands(cut.take(whole.inputs), start.state, whole.initial, whole.constants)

    def _new_tape(self, leaf_bytes: int) -> Tape:
        return Tape(room_bytes=leaf_bytes + ROUNDING_TOKENS * self.costs.token)

    def advance(
        self,
        given: CallTensors,
        segment: Segment,
        start: Checkpoint,
        outputs: list[Tensor] | None,
        tape: Tape | None = None,
    ) -> Checkpoint:
        if outputs == []:
            outputs += [given.layout.new_sequence(*spec) for spec in self._program.interface.outputs]
        layout, cut = self._place(given, segment)
        with (
            self._drawing_again(start.cell_state if outputs is None else None),
            cut.writing(dict(enumerate(outputs or []))) as pieces,
        ):
            return self.begin(
                self._executor.forward(layout, *self._operands(given, cut, start), [*pieces.values()], tape)
            )

    def finish(
        self, given: CallTensors, segment: Segment, start: Checkpoint, outputs: list[Tensor], leaf_bytes: int
    ) -> Checkpoint:
        self._last_tape = self._new_tape(leaf_bytes)
        final, self._given = self.advance(given, segment, start, outputs, self._last_tape), None
        return final

    def reverse(self, given: CallTensors, segment: Segment, start: Checkpoint, back: Backward) -> None:
        taped, self._last_tape = self._last_tape, None
        if back.carried is None:
            sweep = self._program.backward([grad is not None for grad in back.outputs + back.state])
            back.carried, back.state = (sweep, taped or self._new_tape(back.leaf_bytes)), with_flags(back.state, sweep)
            back.inputs.update(new_input_grads(self._program, sweep, given.layout))
        (sweep, tape), (layout, cut) = back.carried, self._place(given, segment)
        weights, operands = self._operands(given, cut, start)
        executor = self._executor
        if has_faulty_backward(executor, weights, layout, sweep):
            executor, taped, tape = staged_like(executor), None, Tape()
        if taped is None:
            tape.tensors = []
            with self._drawing_again(start.cell_state):
                executor.forward(layout, weights, operands, [], tape)
        upstream = Upstream([None if grad is None else cut.take([grad])[0] for grad in back.outputs], back.state)
        with cut.writing(back.inputs) as input_grads:
            found = executor.backward(sweep, layout, tape, weights, operands, upstream, input_grads)
        back.state = [found.state.get(position) for position in range(len(back.state))]
        for index, position in enumerate(self._program.interface.weights):
            back.weights.add(index, found.weights.get(position))
        back.initial.add_all(found.initial)
        back.constants.add_all(found.constants)

    def again(self, given: CallTensors, start: Checkpoint) -> list[Tensor]:
        assert self._loop is not None
        with self._drawing_again(start.cell_state):
            return self._loop(given)
