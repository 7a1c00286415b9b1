"""Segments on a backend's runner. They use the same kernels as an unbounded run, so results are the same bits."""

from contextlib import AbstractContextManager

from torch import Tensor

from anyrnn._autograd import new_input_grads, run_again
from anyrnn._backends.runner import Runner, Tape, Upstream, Weights, with_flags
from anyrnn._backends.segments import Costs, Segment
from anyrnn._capture.capture import Capture
from anyrnn._cell.call import Operands
from anyrnn._cell.generator import drawing_again, random_state
from anyrnn._cell.observe import AsCalled
from anyrnn._cell.stowed import from_bytes, to_bytes
from anyrnn._layout import Grid, Layout, Ragged
from anyrnn._memory.engine import TENSOR_BYTES, Checkpoint, Flow, Given

# A kernel rounds its tape up to so many tokens.
ROUNDING_TOKENS = 64


class CompiledEngine:
    def __init__(self, called: AsCalled, capture: Capture, runner: Runner, weights: list[Tensor], operands: Operands):
        self._called, self._capture, self._runner = called, capture, runner
        self._device = capture.signature.inputs[0].device
        self.weights = weights
        self.structure, self.free_tokens = capture.output_structure, runner.free_tokens
        token_bytes, step_bytes = runner.tape_costs()
        # A sequence whose rows are not contiguous is copied, and so may be a gradient of the outputs.
        copied = [leaf for leaf in operands.sequences if not self.free_tokens or not leaf[:1, :1].is_contiguous()]
        token_bytes += sum(leaf[:1, :1].nbytes for leaf in copied)
        sizes = [leaf.nbytes for leaf in operands.state] + ([len(moment)] if (moment := self.begin([]).moment) else [])
        self.costs = Costs(token_bytes, step_bytes, sum(size + TENSOR_BYTES for size in sizes))
        self._given: tuple[list[Tensor], Weights] | None = None
        self._last_tape: Tape | None = None

    def begin(self, state: list[Tensor]) -> Checkpoint:
        return Checkpoint(state, to_bytes(random_state(self._device)) if self._capture.program.step.noise else None)

    def _drawing_again(self, moment: bytes | None) -> AbstractContextManager[None]:
        return drawing_again(self._device, None if moment is None else from_bytes(moment))

    def _place(self, given: Given, segment: Segment) -> tuple[Layout, Segment]:
        """The layout to run, and how to cut sequences for it. A runner that makes none of its own reads in place."""
        if self.free_tokens and isinstance(segment.layout, Ragged):
            return segment.layout, Segment(Grid(*given.layout.shape), segment.times)
        return segment.alone(), segment

    def _operands(self, given: Given, cut: Segment, start: Checkpoint) -> tuple[Weights, Operands]:
        whole = given.operands
        if self._given is None or self._given[0] is not given.weights:
            self._given = given.weights, Weights(zip(self._capture.weights_read, given.weights))
        return self._given[1], Operands(cut.take(whole.inputs), start.state, whole.initial, whole.constants)

    def _new_tape(self, leaf_bytes: int) -> Tape:
        return Tape(room_bytes=leaf_bytes + ROUNDING_TOKENS * self.costs.token)

    def advance(
        self, given: Given, segment: Segment, start: Checkpoint, outputs: list[Tensor] | None, tape: Tape | None = None
    ) -> Checkpoint:
        if outputs == []:
            outputs += [given.layout.new_sequence(*slot) for slot in self._capture.output_slots]
        layout, cut = self._place(given, segment)
        with (
            self._drawing_again(start.moment if outputs is None else None),
            cut.writing(dict(enumerate(outputs or []))) as pieces,
        ):
            return self.begin(
                self._runner.forward(layout, *self._operands(given, cut, start), [*pieces.values()], tape)
            )

    def finish(
        self, given: Given, segment: Segment, start: Checkpoint, outputs: list[Tensor], leaf_bytes: int
    ) -> Checkpoint:
        self._last_tape = self._new_tape(leaf_bytes)
        final, self._given = self.advance(given, segment, start, outputs, self._last_tape), None
        return final

    def reverse(self, given: Given, segment: Segment, start: Checkpoint, flow: Flow) -> None:
        taped, self._last_tape = self._last_tape, None
        if flow.carried is None:
            sweep = self._capture.program.backward([grad is not None for grad in flow.outputs + flow.state])
            flow.carried, flow.state = (sweep, taped or self._new_tape(flow.leaf_bytes)), with_flags(flow.state, sweep)
            flow.inputs.update(new_input_grads(self._capture, sweep, given.layout))
        (sweep, tape), (layout, cut) = flow.carried, self._place(given, segment)
        weights, operands = self._operands(given, cut, start)
        if taped is None:
            tape.tensors = []
            with self._drawing_again(start.moment):
                self._runner.forward(layout, weights, operands, [], tape)
        upstream = Upstream([None if grad is None else cut.take([grad])[0] for grad in flow.outputs], flow.state)
        with cut.writing(flow.inputs) as input_grads:
            found = self._runner.backward(sweep, layout, tape, weights, operands, upstream, input_grads)
        flow.state = [found.state.get(position) for position in range(len(flow.state))]
        for index, position in enumerate(self._capture.weights_read):
            flow.weights.add(index, found.weights.get(position))
        flow.initial.add_all(found.initial)
        flow.constants.add_all(found.constants)

    def again(self, given: Given, start: Checkpoint) -> list[Tensor]:
        with self._drawing_again(start.moment):
            stepped = run_again(self._called, self._capture, given.weights, given.operands, given.layout)
        return stepped.outputs + stepped.state

    def differentiable(self, results: list[Tensor]) -> list[bool]:
        step = self._capture.program.step
        return [grad is not None for grad in step.output_grads + step.next_state_grads]
