"""Draws a cell's noise for another runner: step by step, and so the very numbers that the reference loop draws."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from anyrnn._backends.runner import Gradients, Runner, Sums, Tape, Upstream
from anyrnn._backends.segments import Segment, single_steps
from anyrnn._backends.tokens import Tokens
from anyrnn._cell.call import Operands
from anyrnn._cell.samples import Slot
from anyrnn._compiler.ir import Draw, Kind
from anyrnn._compiler.partition import Sweep
from anyrnn._layout import Grid, Layout

# For each step that runs on its own, beside its tensors.
STEP_BYTES = 16 << 10


def _draw(noise: Sequence[Draw], layout: Layout, device: torch.device) -> list[Tensor]:
    """A sequence for each row's own noise. Shared noise is that of the last step."""
    if isinstance(layout, Grid):
        taken = layout.taken()[:: -1 if layout.reverse else 1]
        sizes, (times, columns) = [size for size in taken.sum(1).tolist() if size], np.nonzero(taken)
        times = layout.steps - 1 - times if layout.reverse else times
    else:
        _, sizes, times = layout.packed()
        columns = np.zeros_like(times)
    slots = [Slot(node.shape, node.dtype, device) for node, *_ in noise]
    per_row = [draw.node.kind is Kind.ROW for draw in noise]
    packed = [slot.empty(len(times)) if own else slot.zeros() for slot, own in zip(slots, per_row)]
    pieces = [whole.split(sizes) if own else [whole] * len(sizes) for whole, own in zip(packed, per_row)]
    for targets in zip(*pieces) if sizes else ():
        for target, draw in zip(targets, noise):
            draw.fill(target)

    def laid_out(tokens: Tensor, slot: Slot) -> Tensor:
        if isinstance(layout, Grid) and layout.full:
            sequence = tokens.view(*layout.shape, *slot.features)
            return sequence.flip(0) if layout.reverse else sequence
        Tokens.at(times, columns, device).write(sequence := layout.new_sequence(*slot), tokens)
        return sequence

    return [laid_out(tokens, slot) if own else tokens for tokens, slot, own in zip(packed, slots, per_row)]


class NoisyRunner:
    free_tokens = 0

    def __init__(self, core: Runner, noise: list[Draw], device: torch.device) -> None:
        self.core, self.name, self._noise, self._device = core, core.name, noise, device

    def tape_costs(self) -> tuple[int, int]:
        token, step = self.core.tape_costs()
        own, shared = ([node.nbytes for node, *_ in self._noise if node.kind is of] for of in (Kind.ROW, Kind.SHARED))
        return token + 2 * sum(own) + 32, step + sum(shared) + 256 * len(self._noise)

    def drawback(self, layout: Layout) -> str | None:
        return self.core.drawback(layout)

    def _with_noise(
        self, drawn: Sequence[Tensor], weights: dict[int, Tensor], operands: Operands
    ) -> tuple[dict[int, Tensor], Operands]:
        shared = {draw.node.params[1]: leaf for draw, leaf in zip(self._noise, drawn) if draw.node.kind is Kind.SHARED}
        # Shared noise has a place among the inputs too, which is never read.
        return weights | shared if shared else weights, replace(operands, inputs=[*operands.inputs, *drawn])

    def forward(
        self, layout: Layout, weights: dict[int, Tensor], operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        drawn = _draw([draw.given(weights) for draw in self._noise], layout, self._device)
        final = self.core.forward(layout, *self._with_noise(drawn, weights, operands), outputs, tape)
        if tape is not None:
            tape.tensors = drawn + tape.tensors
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
        count = len(self._noise)
        given = self._with_noise(tape.tensors[:count], weights, operands)
        return self.core.backward(sweep, layout, Tape(tape.tensors[count:], tape.plan), *given, upstream, input_grads)


class StepwiseRunner:
    """For noise that all rows share, which makes other weights at each step: every step is a call of its own."""

    free_tokens = 0

    def __init__(self, core: Runner) -> None:
        self.core, self.name = core, core.name

    def tape_costs(self) -> tuple[int, int]:
        token, step = self.core.tape_costs()
        return token, step + STEP_BYTES + 64 * token  # a kernel rounds its tape up

    def drawback(self, layout: Layout) -> str | None:
        return self.core.drawback(Grid(1, layout.rows))

    def forward(
        self, layout: Layout, weights: dict[int, Tensor], operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        state, tensors, plans = operands.state, list[Tensor](), []
        for segment in single_steps(layout):
            own = None if tape is None else Tape()
            with segment.writing(dict(enumerate(outputs))) as pieces:
                given = _operands_of(segment, operands, state)
                state = self.core.forward(segment.alone(), weights, given, list(pieces.values()), own)
            if own is not None:
                plans.append((segment, own.plan, slice(len(tensors), len(tensors) + len(own.tensors))))
                tensors += own.tensors
        if tape is not None:
            tape.tensors, tape.plan = tensors, plans
        return state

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
        state_grads, sums = upstream.state, (Sums(), Sums(), Sums())
        for segment, plan, tensors in reversed(tape.plan):
            own, given = Tape(tape.tensors[tensors], plan), _operands_of(segment, operands, operands.state)
            grads = Upstream(
                [grad if grad is None else segment.take([grad])[0] for grad in upstream.outputs], state_grads
            )
            with segment.writing(input_grads) as pieces:
                found = self.core.backward(sweep, segment.alone(), own, weights, given, grads, pieces)
            state_grads = [found.state.get(position) for position in range(len(state_grads))]
            for total, parts in zip(sums, (found.weights, found.initial, found.constants)):
                total.add_all(parts)
        return Gradients(dict(sums[0]), found.state, dict(sums[1]), dict(sums[2]))


def _operands_of(segment: Segment, operands: Operands, state: list[Tensor]) -> Operands:
    return Operands(segment.take(operands.inputs), state, operands.initial, operands.constants)
