"""Segments on a backend's runner. They use the same kernels as an unbounded run, so results are the same bits."""

import torch
from torch import Tensor, nn

from anyrnn._autograd import with_flags
from anyrnn._backends.runner import Runner, Tape, Upstream, Weights
from anyrnn._capture.capture import Capture
from anyrnn._cell.call import Operands
from anyrnn._memory.engine import TENSOR_BYTES, Checkpoint, Flow, Given
from anyrnn._memory.segments import Costs, Segment
from anyrnn._reference import run_reference

# A kernel rounds its tape up to so many tokens.
ROUNDING_TOKENS = 64


class CompiledEngine:
    def __init__(self, cell: nn.Module, capture: Capture, runner: Runner, weights: list[Tensor], operands: Operands):
        self._cell, self._capture, self._runner = cell, capture, runner
        self.weights = [weights[position] for position in capture.weights_read]
        self.structure, self.free_tokens = capture.output_structure, runner.free_tokens
        token_bytes, step_bytes = runner.tape_costs()
        rows = max(len(operands.state[0]), 1)
        token_bytes += sum(leaf.nbytes for leaf in operands.constants if leaf.requires_grad) // rows
        # A sequence whose rows are not contiguous is copied, and so may be a gradient of the outputs.
        strided = [leaf for leaf in operands.sequences if not leaf[:1, :1].is_contiguous()]
        token_bytes += sum(leaf[:1, :1].nbytes for leaf in strided)
        self.costs = Costs(token_bytes, step_bytes, sum(leaf.nbytes + TENSOR_BYTES for leaf in operands.state))
        self._given: tuple[list[Tensor], Weights] | None = None
        self._last_tape: Tape | None = None

    def begin(self, state: list[Tensor]) -> Checkpoint:
        return Checkpoint(state)

    def _operands(self, given: Given, segment: Segment, start: Checkpoint) -> tuple[dict[int, Tensor], Operands]:
        operands = Operands(segment.of(given.operands.inputs), start.state, given.operands.initial)
        if self._given is None or self._given[0] is not given.weights:
            self._given = given.weights, Weights(zip(self._capture.weights_read, given.weights))
        return self._given[1], operands

    def _new_tape(self, leaf_bytes: int) -> Tape:
        return Tape(room_bytes=leaf_bytes + ROUNDING_TOKENS * self.costs.token)

    def advance(
        self, given: Given, segment: Segment, start: Checkpoint, outputs: list[Tensor] | None, tape: Tape | None = None
    ) -> Checkpoint:
        if outputs == []:
            outputs += [given.layout.new_sequence(*slot) for slot in self._capture.output_slots]
        weights, operands = self._operands(given, segment, start)
        return Checkpoint(self._runner.forward(segment.layout, weights, operands, segment.of(outputs or []), tape))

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
        (sweep, tape), layout = flow.carried, segment.layout
        weights, operands = self._operands(given, segment, start)
        if taped is None:
            self._runner.forward(layout, weights, operands, [], tape)
        input_grads = {}
        for position in sweep.outputs:
            slot = self._capture.signature.inputs[position]
            if position >= len(given.operands.sequences):
                input_grads[position] = layout.new_sequence(*slot)
                continue
            if position not in flow.inputs:
                flow.inputs[position] = given.layout.new_sequence(*slot)
            input_grads[position] = flow.inputs[position][segment.times]
        upstream = Upstream([None if grad is None else grad[segment.times] for grad in flow.outputs], flow.state)
        found = self._runner.backward(sweep, layout, tape, weights, operands, upstream, input_grads)
        flow.state = [found.state.get(position) for position in range(len(flow.state))]
        for index, position in enumerate(self._capture.weights_read):
            flow.weights.add(index, found.weights.get(position))
        for position, grad in found.initial.items():
            flow.initial.add(position, grad)
        for position in input_grads.keys() - flow.inputs.keys():
            flow.constants.add(position, input_grads[position].sum(0))

    def again(self, given: Given, start: Checkpoint) -> list[Tensor]:
        cell, signature = self._capture.revive(self._cell, given.weights), self._capture.signature
        with torch.autocast(signature.inputs[0].device.type, enabled=False):
            stepped = run_reference(cell, signature.form, given.operands, given.layout)
        return stepped.outputs + stepped.state

    def differentiable(self, results: list[Tensor]) -> list[bool]:
        step = self._capture.program.step
        return [grad is not None for grad in step.output_grads + step.next_state_grads]
