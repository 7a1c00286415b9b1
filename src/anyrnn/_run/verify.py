"""Compares GPU kernels with the staged backend at their first use, on a few made-up steps.

The kernels pass through a compiler and a driver that differ from machine to machine, so they are not taken on trust.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Grid, Layout, Ragged
from anyrnn._batch.operands import Operands
from anyrnn._codegen.backend import Tape, Upstream, Weights, with_flags
from anyrnn._codegen.cpu.pipeline import PipelineRunner
from anyrnn._codegen.triton import graphs
from anyrnn._codegen.triton.runner import TritonRunner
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

# A row starts again after so many steps, so that rounding does not grow with the length of the trial.
STEPS, ROWS = 3, 3


def find_fault(kernels: Executor, weights: Weights, like: Layout, backward: Sweep | None = None) -> str | None:
    """What is wrong with the kernels for forward, and for this backward or else the usual one, on such a layout."""
    program = kernels.program
    if backward is None and program.interface.differentiable:
        backward = program.backward()
    key = backward, matmul_precision(), isinstance(like, Ragged)
    if key not in kernels.faults:
        with torch.no_grad(), torch.autocast(program.device.type, enabled=False):
            try:
                fault = with_fitting_integers(lambda sampler: _compare(kernels, weights, like, backward, sampler))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                fault = f"its GPU kernels cannot be checked on made-up input ({first_line(error)})"
        kernels.faults[key] = fault
    return kernels.faults[key]


def has_faulty_backward(kernels: Executor, weights: Weights, like: Layout, sweep: Sweep) -> bool:
    """A loss that uses only some results may need kernels that forward could not know of."""
    if isinstance(kernels.core, PipelineRunner):
        return not kernels.core.can_run(sweep)
    if kernels.core.name != "triton":
        return False
    is_new = (sweep, matmul_precision(), isinstance(like, Ragged)) not in kernels.faults
    fault = find_fault(kernels, weights, like, sweep)
    if fault and is_new:
        warn(f"anyrnn runs a cell's backward with torch's ops, because {fault}.")
    return fault is not None


def staged_like(kernels: Executor) -> Executor:
    """In the same precision, so that it takes the same sweeps."""
    return bind(kernels.program, "staged as traced")


def _trial_layout(kernels: Executor, like: Layout) -> Layout:
    """It has rows for a second program, and steps for a CUDA graph where there may be one."""
    core, program = kernels.core, kernels.program
    assert isinstance(core, TritonRunner)
    plan = core.plan(kernels.core_of(program.forward))
    rows = max([ROWS, *(segment.kernel.tiling.rows + 1 for segment in plan.loop if segment.kernel)])
    replays = plan.stepwise and graphs.can_capture(program.device)
    steps = graphs.STEPS_PER_GRAPH * graphs.MIN_REPLAYS + 2 if replays else STEPS
    lengths = steps - np.arange(rows) % 2
    times = np.arange(steps)[:, None]
    starts = (times % STEPS == np.arange(rows) % STEPS) & ((times > 0) | (np.arange(rows) > 0))
    if isinstance(like, Ragged):
        return Ragged(lengths, np.arange(lengths.sum())[::-1].copy(), starts.T[(times < lengths).T][::-1].copy())
    return Grid(steps, rows, lengths, starts=starts)


def _compare(kernels: Executor, weights: Weights, like: Layout, backward: Sweep | None, sampler: Sampler) -> str | None:
    program = kernels.program
    weights = {key: sampler.weight(weight.detach()) for key, weight in weights.items()}
    tolerance = STEPS * tolerance_of(program.step, program.device)
    for _ in range(DRAWS):
        trial = _trial(program, weights, _trial_layout(kernels, like), backward, sampler)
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
    program: Program, weights: Weights, layout: Layout, backward: Sweep | None, sampler: Sampler
) -> Callable[[Executor], dict[object, Tensor]]:
    interface, (steps, columns) = program.interface, layout.shape

    def sequence(spec: RowSpec, signed: bool = False) -> Tensor:
        return sampler.rows(spec, steps * columns, signed).view(steps, columns, *spec.features)

    context = [sampler.rows(spec, layout.rows) for spec in interface.context]
    state, initial, state_grads = ([sampler.rows(spec, layout.rows) for spec in interface.state] for _ in range(3))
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
