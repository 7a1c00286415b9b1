"""Compares GPU kernels with the staged backend at their first use, on a few made-up steps.

The kernels pass through a compiler and a driver that differ from machine to machine, so they are not taken on trust.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from anyrnn._backends.runner import Gradients, Runner, Tape, Upstream, with_flags
from anyrnn._capture.capture import Capture
from anyrnn._capture.crosscheck import DRAWS, is_close, tolerance_of
from anyrnn._capture.environment import matmul_precision
from anyrnn._cell.call import Operands
from anyrnn._cell.generator import drawing_again, random_state
from anyrnn._cell.rehearsal import rehearsed
from anyrnn._cell.samples import Sampler, Slot, with_fitting_integers
from anyrnn._compiler.partition import Sweep
from anyrnn._errors import first_line
from anyrnn._layout import Grid, Layout

STEPS, ROWS = 3, 3


class VerifiedRunner:
    def __init__(self, core: Runner, staged: Runner, capture: Capture) -> None:
        self.core, self.name, self.free_tokens = core, core.name, 0
        self._staged, self._capture = staged, capture
        self._device = capture.signature.inputs[0].device
        self._faults: dict[tuple[Sweep | None, str], str | None] = {}

    def fault(self, weights: dict[int, Tensor], backward: Sweep | None = None) -> str | None:
        """What is wrong with the kernels for forward, and for this backward or else the usual one."""
        if backward is None and self._capture.signature.differentiable:
            backward = self._capture.program.backward()
        if (key := (backward, matmul_precision())) not in self._faults:
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                try:
                    self._faults[key] = with_fitting_integers(lambda sampler: self._compare(weights, backward, sampler))
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    self._faults[key] = f"its GPU kernels cannot be checked on made-up input ({first_line(error)})"
        return self._faults[key]

    def _compare(self, weights: dict[int, Tensor], backward: Sweep | None, sampler: Sampler) -> str | None:
        weights = {position: sampler.weight(weight.detach()) for position, weight in weights.items()}
        tolerance = STEPS * tolerance_of(self._capture.program.step, self._device)
        for _ in range(DRAWS):
            trial = self._trial(weights, backward, sampler)
            with rehearsed():
                expected = trial(self._staged)
            try:
                found = trial(self.core)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return f"its GPU kernels fail to compile or launch ({first_line(error)})"
            if found.keys() == expected.keys() and all(is_close(found[at], expected[at], tolerance) for at in found):
                return None
        return "its GPU kernels disagree with the staged backend"

    def _trial(
        self, weights: dict[int, Tensor], backward: Sweep | None, sampler: Sampler
    ) -> Callable[[Runner], dict[object, Tensor]]:
        capture, signature = self._capture, self._capture.signature
        layout = Grid(STEPS, ROWS, np.array([STEPS, STEPS - 1, STEPS]), starts=np.eye(STEPS, ROWS, 1, np.bool_))

        def sequence(slot: Slot, signed: bool = False) -> Tensor:
            return sampler.rows(slot, STEPS * ROWS, signed).view(STEPS, ROWS, *slot.features)

        count = len(signature.inputs) - signature.constants
        constants = [sampler.rows(slot, ROWS) for slot in signature.inputs[count:]]
        inputs = [*map(sequence, signature.inputs[:count]), *(leaf.expand(STEPS, *leaf.shape) for leaf in constants)]
        state, initial, state_grads = ([sampler.rows(slot, ROWS) for slot in signature.state] for _ in range(3))
        initial = [leaf.requires_grad_(leaf.is_floating_point()) for leaf in initial]
        operands = Operands(inputs, state, initial, constants)
        output_grads: list[Tensor | None] = [sequence(slot, True) for slot in capture.output_slots]
        moment = random_state(self._device)

        def run(runner: Runner) -> dict[object, Tensor]:
            outputs, tape = [layout.new_sequence(*slot) for slot in capture.output_slots], Tape()
            with drawing_again(self._device, moment):
                results = [dict(enumerate(runner.forward(layout, weights, operands, outputs, tape) + outputs))]
            if backward is not None:
                upstream = Upstream(output_grads, with_flags([*state_grads], backward))
                written = {at: layout.new_sequence(*signature.inputs[at]) for at in backward.outputs if at < count}
                grads = runner.backward(backward, layout, tape, weights, operands, upstream, written)
                results += [written, grads.weights, grads.state, grads.constants]
                results.append({at: grad for at, grad in grads.initial.items() if at < len(initial)})
            return {(kind, at): tensor for kind, part in enumerate(results) for at, tensor in part.items()}

        return run

    def tape_costs(self) -> tuple[int, int]:
        return self.core.tape_costs()

    def drawback(self, layout: Layout) -> str | None:
        return self.core.drawback(layout)

    def forward(
        self, layout: Layout, weights: dict[int, Tensor], operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        moment = random_state(self._device) if tape is not None and self._capture.program.step.noise else None
        final = self.core.forward(layout, weights, operands, outputs, tape)
        if tape is not None:
            tape.plan = tape.plan, moment
        return final

    def backward(
        self,
        sweep: Sweep,
        layout: Layout,
        tape: Tape,
        weights: dict[int, Tensor],
        operands: Operands,
        upstream: Upstream,
        input_grads: dict[int, Tensor],
    ) -> Gradients:
        """A loss that uses only some results may need kernels that forward could not know of."""
        (plan, moment), is_new = tape.plan, (sweep, matmul_precision()) not in self._faults
        runner, tape = self.core, Tape(tape.tensors, plan)
        if fault := self.fault(weights, sweep):
            if is_new:
                warnings.warn(f"anyrnn runs a cell's backward with torch's ops, because {fault}.", stacklevel=1)
            runner, tape = self._staged, Tape()
            with drawing_again(self._device, moment):
                runner.forward(layout, weights, operands, [], tape)
        return runner.backward(sweep, layout, tape, weights, operands, upstream, input_grads)
