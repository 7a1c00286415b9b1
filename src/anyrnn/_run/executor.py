"""Runs a program over a layout. A backend runs its core, and the executor the stages around that:

1. *noise*, drawn step by step, and so the very numbers that the reference loop draws;
2. what is *hoisted* ahead of the core and left to torch: work on the context, and ops that have no kernel;
3. the *core*;
4. what is hoisted behind it.

Noise that all rows share makes other weights at each step, so all stages then run once for each step.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Grid, Layout
from anyrnn._batch.operands import Operands
from anyrnn._batch.segments import Segment, single_steps
from anyrnn._batch.tokens import Tokens
from anyrnn._codegen.backend import Gradients, Runner, Sums, Tape, Upstream, Weights
from anyrnn._codegen.cpu import memory, pointwise
from anyrnn._codegen.cpu.binder import Binder
from anyrnn._codegen.cpu.pipeline import PipelineRunner
from anyrnn._codegen.cpu.runner import CpuRunner
from anyrnn._codegen.staged import StagedRunner
from anyrnn._codegen.triton import ops as triton_ops
from anyrnn._codegen.triton.runner import TritonRunner
from anyrnn._compiler.ir import Draw, Kind, Node
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.program import Program, in_float32, is_half_precision
from anyrnn._compiler.sizes import Extents
from anyrnn._core.devices import CPU
from anyrnn._core.errors import NotFusable, logger
from anyrnn._core.specs import RowSpec
from anyrnn._run.hoisted import HoistedStages
from anyrnn._trace.cache import remember
from anyrnn._trace.capture import MAX_EXTENTS

# For each step that runs on its own, beside its tensors.
STEP_BYTES = 16 << 10

_BACKENDS: dict[str, tuple[Callable[[Node], bool], Callable[..., Runner]]] = {
    "fused": (pointwise.SUPPORT.has_kernel, CpuRunner),
    "triton": (triton_ops.SUPPORT.has_kernel, TritonRunner),
    "staged": (lambda _: True, StagedRunner),
    "staged as traced": (lambda _: True, StagedRunner),
    "staged with kernels": (lambda _: True, lambda *args: StagedRunner(*args, kernels=True)),  # type: ignore[misc]
}


def bind(program: Program, backend: str) -> "Executor":
    """Raises `NotFusable` if the backend cannot run it."""
    found = program.executors.get(backend)
    if found is None:
        try:
            found = Executor(program, backend)
        except NotFusable as refusal:
            found = str(refusal)
            logger.debug("route: not %s, because %s", backend, found)
        found = program.executors.setdefault(backend, found)
    if isinstance(found, str):
        raise NotFusable(found)
    executor: Executor = found
    return executor


class _Parts(NamedTuple):
    """The plan of a tape that holds the noise, then the core's tensors, then the hoisted stages'."""

    core: Any
    core_end: int
    blocks: list[Tokens]


class Executor:
    def __init__(self, program: Program, backend: str) -> None:
        self.source = program
        self.casts = is_half_precision(program)  # a call's tensors may then have other dtypes than the program
        if self.casts and program.device == CPU and backend not in ("triton", "staged as traced"):
            program = in_float32(program)
        self.program, self.noise = program, program.step.noise
        self.shared_noise = [draw.node for draw in self.noise if draw.node.kind is Kind.SHARED]
        if program.has_extents and backend == "triton":
            raise NotFusable("the length of its context changes, and GPU kernels are compiled for one length")
        self.hoisted: HoistedStages | None = None
        self.core: Runner = PipelineRunner(program) if backend == "sliced" else self._make_core(*_BACKENDS[backend])
        self.is_core_alone = not self.noise and not self.hoisted
        self.free_tokens = self.core.free_tokens if self.is_core_alone else 0
        self.faults: dict[Any, str | None] = {}  # of GPU kernels, as `verify` has found them
        self._sized: dict[Extents, Executor] = {}

    def _make_core(self, runs: Callable[[Node], bool], make: Callable[..., Runner]) -> Runner:
        program = self.program
        sweeps = [program.forward, program.backward()]
        if program.step.context or not all(runs(node) for sweep in sweeps for node in sweep.before + sweep.after):
            self.hoisted = HoistedStages(program, runs)
        return make(*map(self.core_of, sweeps), program.interface)

    def at(self, extents: Extents) -> "Executor":
        """For a program with run-time sizes. It shares all that has been compiled. May raise `NotFusable`."""
        if not extents.values:
            return self
        if (sized := self._sized.get(extents)) is None:
            assert isinstance(self.core, (CpuRunner, StagedRunner)) and self.hoisted
            sized = copy.copy(self)
            sized.core, sized.hoisted = self.core.at(extents), self.hoisted.at(extents)
            sized.source, sized.program = self.source.at(extents), self.program.at(extents)
            sized.noise = [
                draw._replace(node=extents.node(draw.node), outer=extents(draw.outer)) for draw in self.noise
            ]
            sized.shared_noise = list(map(extents.node, self.shared_noise))
            remember(self._sized, extents, sized, MAX_EXTENTS)
        return sized

    def binder(self, sweep: Sweep, layout: Layout, has_initial: bool, plan: Any = None) -> Binder | None:
        if self.is_core_alone and isinstance(self.core, CpuRunner):
            return self.core.binder(sweep, layout, has_initial, plan)
        return None

    def can_halt(self) -> bool:
        parts = self.hoisted and self.hoisted.parts(self.program.forward)
        by_torch = self.shared_noise or (parts and (parts.ahead.gives or parts.behind.gives))
        return isinstance(self.core, CpuRunner) and not by_torch

    def row_bytes(self) -> int:
        """What a row needs beside its tape and its state."""
        return self.core.row_bytes if isinstance(self.core, PipelineRunner) else 0

    def core_of(self, sweep: Sweep) -> Sweep:
        return self.hoisted.parts(sweep).core if self.hoisted else sweep

    def tape_costs(self) -> tuple[int, int]:
        """The bytes that forward and backward need for each token, and for each step."""
        token, step = self.core.tape_costs()
        token += self.hoisted.token_bytes() if self.hoisted else 0
        if self.noise:
            token += 32 + 2 * sum(draw.node.nbytes for draw in self.noise if draw.node.kind is Kind.ROW)
            step += 256 * len(self.noise) + sum(node.nbytes for node in self.shared_noise)
        if self.shared_noise:
            step += STEP_BYTES + 64 * token  # a kernel rounds its tape up
        return token, step

    def forward(
        self, layout: Layout, weights: Weights, operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        """As `Runner.forward`."""
        if self.is_core_alone:
            return self.core.forward(layout, weights, operands, outputs, tape)
        if not self.shared_noise:
            return self._forward(layout, weights, operands, outputs, tape)
        state, tensors, plans = operands.state, list[Tensor](), []
        for segment in single_steps(layout):
            own = None if tape is None else Tape()
            with segment.writing(dict(enumerate(outputs))) as pieces:
                given = _operands_of(segment, operands, state)
                state = self._forward(segment.alone(), weights, given, list(pieces.values()), own)
            if own is not None:
                plans.append((segment, own.plan, slice(len(tensors), len(tensors) + len(own.tensors))))
                tensors += own.tensors
        if tape is not None:
            tape.tensors, tape.plan = tensors, plans
        return state

    def _forward(
        self, layout: Layout, weights: Weights, operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        noise = [draw.given(weights) for draw in self.noise]
        drawn = draw_noise(noise, layout, self.program.device) if noise else []
        weights, operands = self._with_noise(drawn, weights, operands)
        blocks, taped = list[Tokens](), list[Tensor]()
        if self.hoisted:
            blocks = self.hoisted.blocks(layout)
            run = self.hoisted.begin(self.program.forward, layout, weights, operands, blocks)
            operands = run.ahead([])
            results = run.with_own_outputs(dict(enumerate(outputs))) if outputs or run.parts.behind.gives else {}
            outputs = [results[at] for at in sorted(results)]
        final = self.core.forward(layout, weights, operands, outputs, tape)
        if self.hoisted:
            taped = run.behind(results, keeps_tape=tape is not None)
        if tape is not None:
            tape.plan = _Parts(tape.plan, len(drawn) + len(tape.tensors), blocks)
            tape.tensors = drawn + tape.tensors + taped
        return final

    def backward(
        self,
        sweep: Sweep,
        layout: Layout,
        tape: Tape,
        weights: Weights,
        operands: Operands,
        upstream: Upstream,
        input_grads: dict[int, Tensor],
    ) -> Gradients:
        """As `Runner.backward`."""
        if not self.shared_noise:
            backward = self.core.backward if self.is_core_alone else self._backward
            return backward(sweep, layout, tape, weights, operands, upstream, input_grads)
        state_grads, weight_sums, initial_sums, context_sums = upstream.state, Sums(), Sums(), Sums()
        for segment, plan, tensors in reversed(tape.plan):
            own, given = Tape(tape.tensors[tensors], plan), _operands_of(segment, operands, operands.state)
            grads = Upstream(
                [grad if grad is None else segment.take([grad])[0] for grad in upstream.outputs], state_grads
            )
            with segment.writing(input_grads) as pieces:
                found = self._backward(sweep, segment.alone(), own, weights, given, grads, pieces)
            state_grads = [found.state.get(position) for position in range(len(state_grads))]
            weight_sums.add_all(found.weights)
            initial_sums.add_all(found.initial)
            context_sums.add_all(found.constants)
        return Gradients(dict(weight_sums), found.state, dict(initial_sums), dict(context_sums))

    def _backward(
        self,
        sweep: Sweep,
        layout: Layout,
        tape: Tape,
        weights: Weights,
        operands: Operands,
        upstream: Upstream,
        input_grads: dict[int, Tensor],
    ) -> Gradients:
        plan: _Parts = tape.plan
        weights, operands = self._with_noise(tape.tensors[: len(self.noise)], weights, operands)
        core_tape = Tape(tape.tensors[len(self.noise) : plan.core_end], plan.core)
        if not self.hoisted:
            return self.core.backward(sweep, layout, core_tape, weights, operands, upstream, input_grads)
        # A loss on only some results may leave other work to torch.
        blocks = plan.blocks or self.hoisted.blocks(layout, sweep)
        run = self.hoisted.begin(sweep, layout, weights, operands, blocks, tape.tensors[plan.core_end :])
        operands, results = run.ahead(upstream.outputs), run.with_own_outputs(input_grads)
        found = self.core.backward(run.parts.core, layout, core_tape, weights, operands, upstream, results)
        run.behind(results, keeps_tape=False)
        found.weights, found.constants = run.finish(results, found)
        return found

    def _with_noise(self, drawn: list[Tensor], weights: Weights, operands: Operands) -> tuple[Weights, Operands]:
        shared = {draw.node.params: leaf for draw, leaf in zip(self.noise, drawn) if draw.node.kind is Kind.SHARED}
        return weights | shared if shared else weights, dataclasses.replace(operands, computed={"noise": drawn})


def new_input_grads(program: Program, sweep: Sweep, layout: Layout) -> dict[int, Tensor]:
    specs = enumerate(program.interface.sequences)
    return {position: memory.new_sequence(layout, spec) for position, spec in specs if position in sweep.outputs}


def _operands_of(segment: Segment, operands: Operands, state: list[Tensor]) -> Operands:
    return Operands(segment.take(operands.inputs), state, operands.initial, operands.constants)


def draw_noise(noise: Sequence[Draw], layout: Layout, device: torch.device) -> list[Tensor]:
    """A sequence for each row's own noise. Shared noise is that of the last step."""
    layout = Grid(*layout.shape) if layout.halts else layout
    if isinstance(layout, Grid):
        taken = layout.taken()[::-1] if layout.reverse else layout.taken()
        sizes, (times, columns) = [size for size in taken.sum(1).tolist() if size], np.nonzero(taken)
        times = layout.steps - 1 - times if layout.reverse else times
    else:
        _, sizes, times = layout.packed()
        columns = np.zeros_like(times)
    specs = [RowSpec(draw.node.shape, draw.dtype, device) for draw in noise]
    per_row = [draw.node.kind is Kind.ROW for draw in noise]
    packed = [spec.empty(len(times)) if own else spec.zeros() for spec, own in zip(specs, per_row)]
    pieces = [whole.split(sizes) if own else [whole] * len(sizes) for whole, own in zip(packed, per_row)]
    for targets in zip(*pieces) if sizes else ():
        for target, draw in zip(targets, noise):
            draw.fill(target)

    def laid_out(tokens: Tensor) -> Tensor:
        if isinstance(layout, Grid) and layout.full:
            sequence = tokens.view(*layout.shape, *tokens.shape[1:])
            return sequence.flip(0) if layout.reverse else sequence
        sequence = layout.new_sequence(*RowSpec.of(tokens))
        Tokens.at(times, columns, device).write(sequence, tokens)
        return sequence

    packed = [tokens.to(draw.node.dtype) for tokens, draw in zip(packed, noise)]
    return [laid_out(tokens) if own else tokens for tokens, own in zip(packed, per_row)]
