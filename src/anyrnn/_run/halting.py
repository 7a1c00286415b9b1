"""A run whose rows decide when they end.

Forward keeps no tape, since it cannot know how long one would be. Backward runs the same kernel again, on the lengths
that forward has found, and so meets the same bits.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from anyrnn._batch.layout import Grid
from anyrnn._batch.operands import Operands
from anyrnn._core.generators import drawing_again, random_state, set_random_state
from anyrnn._run.autograd import Grads, WholeRun
from anyrnn._run.executor import draw_noise

# Noise is drawn for some steps ahead, which rows may not take. A launch costs as much as so many numbers.
LAUNCH_DRAWS = 4000
MOST_STEPS_AHEAD = 256


class HaltingRun(WholeRun):
    layout: Grid

    def _forward(self, tensors: Sequence[Tensor], keeps_tape: bool) -> tuple[list[Tensor], list[Tensor]]:
        executor, grid, program = self.executor, self.layout, self.executor.program
        _, given_weights, operands = self.split(tensors)
        weights = dict(zip(program.weight_keys, given_weights))
        outputs = [grid.new_sequence(*spec) for spec in program.interface.outputs]
        if executor.noise:
            self._draws = random_state(program.device)
            state = self._with_noise(weights, operands, outputs)
        else:
            state = executor.forward(grid, weights, operands, outputs, None)
        self._lengths = state[-2].numpy().copy()
        return outputs + state, []

    def _with_noise(
        self, weights: dict[tuple[str, int], Tensor], given: Operands, outputs: list[Tensor]
    ) -> list[Tensor]:
        """The generator is left as a loop would leave it that stops when all rows have ended."""
        executor, device, state, taken = self.executor, self.executor.program.device, given.state, 0
        per_step = self.layout.rows * sum(draw.node.size for draw in executor.noise)
        while True:
            steps = math.isqrt(max(taken, 16) * LAUNCH_DRAWS // per_step) + 1
            steps = min(steps, MOST_STEPS_AHEAD, self.layout.steps - taken)
            part = dataclasses.replace(self.layout, steps=steps, lengths=np.where(state[-1].numpy(), 0, steps))
            operands = Operands([leaf[:steps] for leaf in given.inputs], state, [], given.constants)
            draws = random_state(device)
            state = executor.forward(part, weights, operands, [leaf[taken : taken + steps] for leaf in outputs], None)
            if (used := int(state[-2].max()) - taken) < steps:
                set_random_state(device, draws)
                draw_noise([draw.given(weights) for draw in executor.noise], Grid(used, part.rows), device)
            taken += steps
            if taken == self.layout.steps or state[-1].all():
                return state

    def _backward(
        self, tensors: Sequence[Tensor], tape: list[Tensor], upstream: Grads, needed: Sequence[bool]
    ) -> Grads:
        steps, count = int(self._lengths.max()), len(self.executor.program.interface.outputs)
        tensors = [leaf[:steps] if at == self.weights_end else leaf for at, leaf in enumerate(tensors)]
        upstream = [grad if grad is None or at >= count else grad[:steps] for at, grad in enumerate(upstream)]
        grid = dataclasses.replace(self.layout, steps=steps, lengths=self._lengths)
        again = WholeRun(grid, self.split(tensors).operands, self.executor, None)
        with drawing_again(self.executor.program.device, self._draws):
            _, tape = again._forward(tensors, True)
        return again._backward(tensors, tape, upstream, needed)
