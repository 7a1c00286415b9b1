"""Compares GPU kernels with the staged backend at their first use, on a few made-up steps.

The kernels pass through a compiler and a driver that differ from machine to machine, so they are not taken on trust.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Grid
from anyrnn._batch.operands import Operands
from anyrnn._codegen.backend import Tape, Upstream, Weights, with_flags
from anyrnn._codegen.cpu.pipeline import PipelineRunner
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.program import Program
from anyrnn._core.compare import is_close
from anyrnn._core.errors import first_line, warn
from anyrnn._core.generators import drawing_again, random_state
from anyrnn._core.modes import matmul_precision
from anyrnn._core.specs import RowSpec, Sampler, with_fitting_integers
from anyrnn._run.executor import Executor, bind, new_input_grads
from anyrnn._trace.crosscheck import DRAWS, tolerance_of
from anyrnn._watch.guard import checked_on_host

STEPS, ROWS = 3, 3


def find_fault(kernels: Executor, weights: Weights, backward: Sweep | None = None) -> str | None:
    """What is wrong with the kernels for forward, and for this backward or else the usual one."""
    program = kernels.program
    if backward is None and program.interface.differentiable:
        backward = program.backward()
    key = backward, matmul_precision()
    if key not in kernels.faults:
        with torch.no_grad(), torch.autocast(program.device.type, enabled=False):
            try:
                fault = with_fitting_integers(lambda sampler: _compare(kernels, weights, backward, sampler))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                fault = f"its GPU kernels cannot be checked on made-up input ({first_line(error)})"
        kernels.faults[key] = fault
    return kernels.faults[key]


def has_faulty_backward(kernels: Executor, weights: Weights, sweep: Sweep) -> bool:
    """A loss that uses only some results may need kernels that forward could not know of."""
    if isinstance(kernels.core, PipelineRunner):
        return not kernels.core.can_run(sweep)
    if kernels.core.name != "triton":
        return False
    is_new = (sweep, matmul_precision()) not in kernels.faults
    fault = find_fault(kernels, weights, sweep)
    if fault and is_new:
        warn(f"anyrnn runs a cell's backward with torch's ops, because {fault}.")
    return fault is not None


def staged_like(kernels: Executor) -> Executor:
    """In the same precision, so that it takes the same sweeps."""
    return bind(kernels.program, "staged as traced")


def _compare(kernels: Executor, weights: Weights, backward: Sweep | None, sampler: Sampler) -> str | None:
    program = kernels.program
    weights = {key: sampler.weight(weight.detach()) for key, weight in weights.items()}
    tolerance = STEPS * tolerance_of(program.step, program.device)
    for _ in range(DRAWS):
        trial = _trial(program, weights, backward, sampler)
        with checked_on_host():
            expected = trial(staged_like(kernels))
        try:
            found = trial(kernels)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"its GPU kernels fail to compile or launch ({first_line(error)})"
        if found.keys() == expected.keys() and all(is_close(found[at], expected[at], tolerance) for at in found):
            return None
    return "its GPU kernels disagree with the staged backend"


def _trial(
    program: Program, weights: Weights, backward: Sweep | None, sampler: Sampler
) -> Callable[[Executor], dict[object, Tensor]]:
    interface = program.interface
    layout = Grid(STEPS, ROWS, np.array([STEPS, STEPS - 1, STEPS]), starts=np.eye(STEPS, ROWS, 1, np.bool_))

    def sequence(spec: RowSpec, signed: bool = False) -> Tensor:
        return sampler.rows(spec, STEPS * ROWS, signed).view(STEPS, ROWS, *spec.features)

    context = [sampler.rows(spec, ROWS) for spec in interface.context]
    state, initial, state_grads = ([sampler.rows(spec, ROWS) for spec in interface.state] for _ in range(3))
    initial = [leaf.requires_grad_(leaf.is_floating_point()) for leaf in initial]
    operands = Operands.of(list(map(sequence, interface.sequences)), context, state, initial)
    output_grads: list[Tensor | None] = [sequence(spec, True) for spec in interface.outputs]
    draws = random_state(program.device)

    def run(executor: Executor) -> dict[object, Tensor]:
        outputs, tape = [layout.new_sequence(*spec) for spec in interface.outputs], Tape()
        with drawing_again(program.device, draws):
            results = [dict(enumerate(executor.forward(layout, weights, operands, outputs, tape) + outputs))]
        if backward is not None:
            upstream = Upstream(output_grads, with_flags([*state_grads], backward))
            written = new_input_grads(program, backward, layout)
            grads = executor.backward(backward, layout, tape, weights, operands, upstream, written)
            results += [written, grads.weights, grads.state, grads.constants]
            results.append({at: grad for at, grad in grads.initial.items() if at < len(initial)})
        return {(kind, at): tensor for kind, part in enumerate(results) for at, tensor in part.items()}

    return run
