"""The bridge to autograd: a whole scan is one node of the graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyrnn._backends.runner import Gradients, Runner, Tape, Upstream, with_flags
from anyrnn._capture.capture import Capture
from anyrnn._capture.environment import find_obstacle
from anyrnn._cell.call import Operands, Stepped, gradients
from anyrnn._cell.generator import drawing_again, random_state
from anyrnn._cell.observe import AsCalled
from anyrnn._compiler.partition import Sweep
from anyrnn._layout import Layout
from anyrnn._reference import run_reference


@dataclass(slots=True)
class _Call:
    called: AsCalled | None  # where there will be a backward
    capture: Capture
    runner: Runner  # held for backward, along with its machine code
    layout: Layout
    moment: Tensor | None  # the random state that a cell with noise began from

    def split(self, tensors: Any) -> tuple[list[Tensor], Operands]:
        weights, signature = len(self.capture.weights_read), self.capture.signature
        inputs = weights + len(signature.inputs)
        state, sequences = inputs + len(signature.state), inputs - signature.constants
        leaves, constants = [*tensors[weights:sequences]], [*tensors[sequences:inputs]]
        for leaf in constants:
            leaves.append(leaf.expand(self.layout.shape[0], *leaf.shape))
        return tensors[:weights], Operands(leaves, tensors[inputs:state], tensors[state:], constants)

    def forward(self, tensors: Any, tape: Tape | None) -> tuple[list[Tensor], list[Tensor]]:
        weights, operands = self.split(tensors)
        by_position = dict(zip(self.capture.weights_read, weights))
        outputs = [self.layout.new_sequence(*slot) for slot in self.capture.output_slots]
        return outputs, self.runner.forward(self.layout, by_position, operands, outputs, tape)


def run_compiled(
    called: AsCalled | None, capture: Capture, runner: Runner, weights: list[Tensor], operands: Operands, layout: Layout
) -> Stepped:
    """`weights` are those that the capture reads."""
    replays = capture.program.step.noise and capture.signature.differentiable
    call = _Call(called, capture, runner, layout, random_state(operands.state[0].device) if replays else None)
    tensors = weights + operands.sequences + operands.constants + operands.state + operands.initial
    if capture.signature.differentiable:
        results = list(_apply(call, *tensors))
        outputs, final = results[: len(capture.output_slots)], results[len(capture.output_slots) :]
    else:
        outputs, final = call.forward(tensors, None)
    return Stepped(outputs, capture.output_structure, final)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, final = call.forward(tensors, tape := Tape())
        ctx.call, ctx.plan, ctx.count = call, tape.plan, len(tensors)
        ctx.save_for_backward(
            *[tensor.clone() if tensor.is_inference() else tensor for tensor in tensors], *tape.tensors
        )
        ctx.set_materialize_grads(False)
        step = call.capture.program.step
        grads = step.output_grads + step.next_state_grads
        if None in grads:
            ctx.mark_non_differentiable(*[result for result, grad in zip(outputs + final, grads) if grad is None])
        return (*outputs, *final)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        saved = list(ctx.saved_tensors)
        tensors, tape = saved[: ctx.count], Tape(saved[ctx.count :], ctx.plan)
        needed = ctx.needs_input_grad[1:]
        grads = [grad if grad is None or not grad.is_sparse else grad.to_dense() for grad in upstream]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (len(tensors) + 1)
        # A kernel is opaque to autograd: derivatives of its results would silently be zero.
        if torch.is_grad_enabled() or find_obstacle(given, given[0].device):
            return None, *_through_reference(call, tensors, needed, grads)

        capture = call.capture
        weights, operands = call.split(tensors)
        count = len(capture.output_slots)
        sweep = capture.program.backward([grad is not None for grad in grads])
        by_position = dict(zip(capture.weights_read, weights))
        input_grads = new_input_grads(capture, sweep, call.layout)
        upstream_grads = Upstream(grads[:count], with_flags(grads[count:], sweep))
        found = call.runner.backward(sweep, call.layout, tape, by_position, operands, upstream_grads, input_grads)
        found.state = without_unread(found.state, capture, call.layout)
        return None, *_in_order(found, input_grads, capture.weights_read, operands, tensors, needed)


# `Function.apply` first looks through its arguments for torch.func, whose calls never come this way.
_apply: Any = super(torch.autograd.Function, _Scan).apply


def new_input_grads(capture: Capture, sweep: Sweep, layout: Layout) -> dict[int, Tensor]:
    slots = capture.signature.inputs[: len(capture.signature.inputs) - capture.signature.constants]
    return {position: layout.new_sequence(*slot) for position, slot in enumerate(slots) if position in sweep.outputs}


def without_unread(state_grads: dict[int, Tensor], capture: Capture, layout: Layout) -> dict[int, Tensor]:
    """A leaf that the step never reads has a gradient only in rows that take no step."""
    read = capture.program.step.state_grads
    if None not in read or not layout.shape[0] or not (getattr(layout, "full", False) or layout.counts().all()):
        return state_grads
    return {position: grad for position, grad in state_grads.items() if position < len(read) and read[position]}


def _in_order(
    found: Gradients,
    input_grads: dict[int, Tensor],
    weights_read: tuple[int, ...],
    operands: Operands,
    tensors: list[Tensor],
    needed: tuple[bool, ...],
) -> list[Tensor | None]:
    sequences = len(operands.sequences)
    grads = [*map(found.weights.get, weights_read), *map(input_grads.get, range(sequences))]
    grads += map(found.constants.get, range(sequences, len(operands.inputs)))
    grads += map(found.state.get, range(len(operands.state)))
    grads += map(found.initial.get, range(len(operands.initial)))
    # Autograd may adopt a tensor as a weight's `.grad`, so two must not get the same memory. Context is alike.
    storages, written = set(), range(len(weights_read), len(weights_read) + sequences)
    for position, (grad, need) in enumerate(zip(grads, needed)):
        if grad is None or not need:
            grads[position] = None
            continue
        if position not in written:
            storage = grad.untyped_storage().data_ptr()
            grad = grad.clone() if storage in storages or not grad.is_contiguous() else grad
            storages.add(storage)
        grads[position] = grad if grad.shape == (shape := tensors[position].shape) else grad.reshape(shape)
    return grads


def run_again(called: AsCalled, capture: Capture, weights: list[Tensor], operands: Operands, layout: Layout) -> Stepped:
    """In the reference loop, for an ordinary graph."""
    form = capture.signature.form
    with capture.signature.casting(), called.cell(form, operands, layout, capture.tensors_read, weights) as cell:
        return run_reference(cell, form, operands, layout)


def _through_reference(
    call: _Call, tensors: list[Tensor], needed: tuple[bool, ...], upstream: list[Tensor | None]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    device = call.capture.signature.inputs[0].device
    with torch.enable_grad(), torch.autocast(device.type, enabled=False), drawing_again(device, call.moment):
        # A view for each, or a tensor that is given twice, or that another is computed from, would count twice.
        sources = [tensor.view_as(tensor) if need else tensor.detach() for tensor, need in zip(tensors, needed)]
        weights, operands = call.split(sources)
        assert call.called is not None
        stepped = run_again(call.called, call.capture, weights, operands, call.layout)
        return gradients(stepped.outputs + stepped.state, upstream, sources, create_graph)
