"""The ops `anyrnn::scan` and `anyrnn::scan_backward`, which hold a program as text. `_registration` defines them.

`tensors` are flat, in the order of the program's `Interface`. With `batch_first`, sequences and flags are rows
first. A program with noise has the op `noisy_scan`, whose `serial` keeps a compiler from merging two equal calls,
and `beside` shows it the device whose generator is used.

The size of a tape depends on the lengths, so it is no result of the op. The last result is a small *ticket* instead,
which the tape lives as long as. Where that is gone, or none was kept, backward runs forward again.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrnn._batch.flags import read_grid
from anyrnn._batch.layout import DeviceGrid
from anyrnn._batch.operands import Operands
from anyrnn._compiler.program import Program
from anyrnn._compiler.serialize import from_text
from anyrnn._core.errors import describe, logger
from anyrnn._core.generators import drawing_again, random_state
from anyrnn._core.modes import outside_tracers
from anyrnn._core.no_dynamo import no_dynamo
from anyrnn._run.autograd import Run, WholeRun
from anyrnn._run.checkpoint.bounded import bounded_run
from anyrnn._run.checkpoint.compiled import CompiledEngine
from anyrnn._run.route import choose_executor

_NUMBER_BYTES = 8

_tapes: dict[int, tuple[Run, list[Tensor]]] = {}
_numbers = itertools.count(1)


class OpCall(NamedTuple):
    """The arguments of the op."""

    text: str
    tensors: Sequence[Any]
    lengths: Any
    mask: Any
    starts: Any
    detach: Any
    reverse: bool
    batch_first: bool
    memory: int | None
    backend: str
    keeps_tape: bool
    serial: int
    beside: Any

    def program(self) -> Program:
        return from_text(self.text, self.tensors[-1].device)

    def groups(self, program: Program) -> list[list[Tensor]]:
        """The weights, sequences, context, state and initial state. The sequences are time first."""
        interface, remaining = program.interface, iter(self.tensors)
        parts = interface.weights, interface.sequences, interface.context, interface.state, interface.state
        groups = [list(itertools.islice(remaining, len(part))) for part in parts]
        groups[1] = [self.turned(leaf) for leaf in groups[1]]
        return groups

    def turned(self, sequence: Any) -> Any:
        return sequence.transpose(0, 1) if self.batch_first and sequence is not None else sequence

    def turn_outputs(self, results: Sequence[Any], count: int) -> list[Any]:
        return [*map(self.turned, results[:count]), *results[count:]]


def op_for(program: Program) -> Any:
    return (torch.ops.anyrnn.noisy_scan if program.step.noise else torch.ops.anyrnn.scan).default


def _prepare(call: OpCall, program: Program, keeps_tape: bool) -> tuple[Run, list[Tensor]]:
    weights, sequences, *rest = groups = call.groups(program)
    steps, rows = sequences[0].shape[:2]
    _require_fit(program, groups, steps, rows)
    flags = {"mask": call.mask, "starts": call.starts, "detach": call.detach}
    layout = read_grid(steps, rows, program.device, call.reverse, call.batch_first, call.lengths, **flags)
    operands = Operands.of(sequences, *rest)
    executor, reason, _ = choose_executor(program, call.backend, layout, weights)
    logger.debug("route of the op, %d steps of %d rows: %s", steps, rows, reason or executor.core.name)
    run: Run | None = None
    if keeps_tape and call.memory is not None and layout.counts().any():
        run = bounded_run(CompiledEngine(executor, weights, operands, None), operands, layout, call.memory)
    return run or WholeRun(layout, operands, executor, None), weights + operands.flat()


def _require_fit(program: Program, groups: list[list[Tensor]], steps: int, rows: int) -> None:
    """A traced graph takes any tensors."""
    interface = program.interface
    by_row = interface.context + 2 * interface.state
    specs, leading = interface.sequences + by_row, [(steps, rows)] * len(interface.sequences) + [(rows,)] * len(by_row)
    for leaf, sizes, spec in zip(itertools.chain(*groups[1:]), leading, specs):
        casts = interface.autocast and leaf.is_floating_point() and spec.dtype.is_floating_point
        if leaf.shape != (*sizes, *spec.features) or (leaf.dtype is not spec.dtype and not casts):
            raise ValueError(
                f"this anyrnn program was traced for {describe(spec.zeros(1).expand(*sizes, *spec.features))} here, "
                f"time first, but is given {describe(leaf)}; only the numbers of steps and rows may change"
            )


def _forward(*arguments: Any) -> list[Tensor]:
    call = OpCall(*arguments)
    program = call.program()
    run, tensors = _prepare(call, program, call.keeps_tape)
    number = next(_numbers)
    ticket = torch.empty(_NUMBER_BYTES, dtype=torch.uint8, device="cpu")
    ticket.view(torch.int64).fill_(number)
    if program.step.noise:
        ticket = torch.cat([ticket, random_state(program.device)])
    with torch.no_grad():
        results, tape = run.forward(tensors, call.keeps_tape)
    if isinstance(run.layout, DeviceGrid):
        run.layout.require_valid()
    if call.keeps_tape:
        _tapes[number] = run, tape
        weakref.finalize(ticket.untyped_storage(), _tapes.pop, number, None).atexit = False
    return [*_fresh(call.turn_outputs(results, len(program.interface.outputs)), call.tensors), ticket]


def _fresh(results: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
    """A compiler counts on results that are contiguous, and have memory of their own."""
    taken, fresh = {leaf.untyped_storage().data_ptr() for leaf in given}, []
    for leaf in results:
        is_own = leaf.is_contiguous() and not leaf.storage_offset() and leaf.untyped_storage().data_ptr() not in taken
        fresh.append(leaf if is_own else leaf.clone(memory_format=torch.contiguous_format))
        taken.add(fresh[-1].untyped_storage().data_ptr())
    return fresh


def fake_forward(*arguments: Any) -> list[Tensor]:
    call = OpCall(*arguments)
    with outside_tracers():
        program = call.program()
        ticket_bytes = _NUMBER_BYTES + (len(random_state(program.device)) if program.step.noise else 0)
    x = call.tensors[len(program.interface.weights)]
    leading, rows = x.shape[:2], x.shape[0 if call.batch_first else 1]
    outputs = [x.new_empty((*leading, *spec.features), dtype=spec.dtype) for spec in program.interface.outputs]
    state = [x.new_empty((rows, *spec.features), dtype=spec.dtype) for spec in program.interface.state]
    return [*outputs, *state, x.new_empty(ticket_bytes, dtype=torch.uint8, device="cpu")]


def _backward(ticket: Tensor, upstream: Sequence[Tensor | None], wanted: list[bool], *arguments: Any) -> list[Tensor]:
    call = OpCall(*arguments)
    program = call.program()
    with torch.no_grad():
        kept = _tapes.get(int(ticket[:_NUMBER_BYTES].clone().view(torch.int64)))
        if kept is None:
            run, tensors = _prepare(call, program, True)
            with drawing_again(program.device, ticket[_NUMBER_BYTES:].clone() if program.step.noise else None):
                tape = run.forward(tensors, True)[1]
        else:
            (run, tape), tensors = kept, list(itertools.chain(*call.groups(program)))
        grads = run.backward(tensors, tape, call.turn_outputs(upstream, len(program.interface.outputs)), wanted)
        sequences = slice(run.weights_end, run.sequences_end)
        grads[sequences] = map(call.turned, grads[sequences])
        pairs = itertools.compress(zip(grads, call.tensors), wanted)
        found = [leaf.new_zeros(leaf.shape) if grad is None else grad.to(leaf.dtype) for grad, leaf in pairs]
        return _fresh(found, [*call.tensors, *(grad for grad in upstream if grad is not None)])


def fake_backward(ticket: Tensor, upstream: Any, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [leaf.new_empty(leaf.shape) for leaf in itertools.compress(OpCall(*arguments).tensors, wanted)]


def set_up(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    call = OpCall(*inputs)
    ctx.call = call._replace(tensors=(), lengths=None, mask=None, starts=None, detach=None, beside=None)
    ctx.save_for_backward(output[-1], call.lengths, call.mask, call.starts, call.detach, *call.tensors)
    ctx.set_materialize_grads(False)


def differentiate_forward(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    ticket, lengths, mask, starts, detach, *tensors = ctx.saved_tensors
    call = ctx.call._replace(tensors=tensors, lengths=lengths, mask=mask, starts=starts, detach=detach)
    with outside_tracers():
        program = call.program()
        if not program.interface.differentiable:
            raise RuntimeError(
                "this anyrnn program was traced without gradients; trace it again where they are enabled"
            )
        upstream = [grad if has else None for grad, has in zip(upstream, program.has_gradient)]
        sweep = program.backward([grad is not None for grad in upstream])
    interface = program.interface
    has_gradient = [position in sweep.weight_grads for position in interface.weights]
    has_gradient += [position in sweep.outputs for position in range(len(interface.sequences + interface.context))]
    has_gradient += [position in sweep.carry for position in range(len(interface.state))] * 2
    wanted = [has and need for has, need in zip(has_gradient, ctx.needs_input_grad[1])]
    found = iter(torch.ops.anyrnn.scan_backward(ticket, upstream, wanted, *call) if any(wanted) else ())
    return None, [next(found) if want else None for want in wanted], *[None] * (len(call) - 2)


def differentiate_backward(ctx: Any, *_: Any) -> Any:
    raise RuntimeError(
        "anyrnn has no second derivative in a compiled, exported or traced graph; call the model itself for that"
    )


forward, backward = no_dynamo(_forward), no_dynamo(_backward)
