"""The op in terms of torch's own `scan`, which the ONNX exporter turns into a loop."""

import functools
from typing import Any

import torch
from torch import Tensor

from anyrnn import _torch
from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.ir import Kind, ancestors
from anyrnn._compiler.time import constant_over_time
from anyrnn._core.errors import NotFusable
from anyrnn._core.modes import outside_tracers
from anyrnn._graph.op import OpCall


def _as_loop(*arguments: Any) -> list[Tensor]:
    call = OpCall(*arguments)
    with outside_tracers():
        program = call.program()
    step, device, interface = program.step, program.device, program.interface
    if step.noise:
        raise NotFusable(
            f"anyrnn cannot export this cell to ONNX, because it draws noise at {step.noise[0].node.source}; export it "
            "in eval mode, or draw the noise outside and pass it in x"
        )
    weights, sequences, context, state, initial = ([leaf.detach() for leaf in group] for group in call.groups(program))
    steps, rows = sequences[0].shape[:2]
    state, initial = ([leaf.to(spec.dtype) for leaf, spec in zip(of, interface.state)] for of in (state, initial))
    initial = initial or [torch.zeros_like(leaf) for leaf in state]

    nodes = ancestors(step.outputs + step.next_state)
    constant = constant_over_time(nodes, step.context)
    outside = [node for node in nodes if node.kind is Kind.SHARED or node in constant]
    inside = [node for node in nodes if node not in set(outside) and node.op != "input"]
    by_key = dict(zip(program.weight_keys, weights))
    values = {node: by_key[node.params].reshape(node.shape) for node in outside if node.params in program.weight_keys}
    values |= {node: leaf.reshape(rows, *node.shape) for node, leaf in zip(step.context, context)}
    Evaluator([node for node in outside if node.op != "input"], device, portable=True)(values, rows)
    used = {*step.outputs, *step.next_state, *(arg for node in inside for arg in node.args)}
    given = [node for node in outside if node in used]
    evaluate = Evaluator(inside, device, portable=True)

    taken = torch.ones(steps, rows, dtype=torch.bool, device=device)
    times = torch.arange(steps, device=device)[:, None]
    within = taken if call.lengths is None else times < call.lengths.to(device)
    taken = within if call.mask is None else within & (call.turned(call.mask) != 0)
    starts = ~taken.new_ones(steps, rows) if call.starts is None else within & (call.turned(call.starts) != 0)
    starts = starts & (times > 0) if call.reverse else starts
    is_padded, restarts = call.lengths is not None or call.mask is not None, call.starts is not None
    # Padding may be anything, such as an index out of range.
    sequences = [_where(taken, leaf, torch.zeros_like(leaf)) if is_padded else leaf for leaf in sequences]
    xs = [leaf.flip(0) if call.reverse else leaf for leaf in (taken, starts, *sequences)]

    def body(*tensors: Tensor) -> list[Tensor]:
        old, (takes, begins, *rest) = list(tensors[: len(state)]), tensors[len(state) :]
        x, rest = rest[: len(sequences)], rest[len(sequences) :]
        fresh, constants = rest[: len(state)], rest[len(state) :]
        if restarts and not call.reverse:
            old = list(map(functools.partial(_where, begins), fresh, old))
        count = takes.shape[0]
        own: Values = dict(zip(given, constants))
        own |= {
            node: leaf.reshape(count, *node.shape) for node, leaf in zip(step.inputs[: len(x)] + step.state, x + old)
        }
        evaluate(own, count)
        y = [own[node].reshape(count, *spec.features) for node, spec in zip(step.outputs, interface.outputs)]
        new = [own[node].reshape(leaf.shape) for node, leaf in zip(step.next_state, old)]
        if is_padded:
            y = [_where(takes, leaf, torch.zeros_like(leaf)) for leaf in y]
            new = list(map(functools.partial(_where, takes), new, old))
        if restarts and call.reverse:
            new = list(map(functools.partial(_where, begins), fresh, new))
        return [leaf.clone(memory_format=torch.contiguous_format) for leaf in new + y]

    carry = [leaf.clone(memory_format=torch.contiguous_format) for leaf in state]
    results = _torch.optional(_torch.SCAN)(body, carry, xs, (*initial, *(values[node] for node in given)))
    outputs = [call.turned(leaf.flip(0) if call.reverse else leaf).contiguous() for leaf in results[len(state) :]]
    return [*outputs, *results[: len(state)], torch.zeros(8, dtype=torch.uint8, device="cpu")]


def _where(flags: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    flags = flags.reshape(*flags.shape, *[1] * (chosen.dim() - flags.dim()))
    # ONNX Runtime has no such op for bools.
    return (flags & chosen) | (~flags & other) if chosen.dtype is torch.bool else torch.where(flags, chosen, other)


def register() -> None:
    _torch.decompose_for_onnx(
        dict.fromkeys([torch.ops.anyrnn.scan.default, torch.ops.anyrnn.noisy_scan.default], _as_loop)
    )
