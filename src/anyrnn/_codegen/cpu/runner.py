"""Runs a captured cell as generated kernels."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._batch.layout import Grid, Layout
from anyrnn._batch.operands import Operands
from anyrnn._codegen.backend import SPILL_STEPS, Gradients, Tape, Upstream, Weights
from anyrnn._codegen.cpu import memory, threads
from anyrnn._codegen.cpu.arguments import Arguments
from anyrnn._codegen.cpu.binder import Binder
from anyrnn._codegen.cpu.launch import Kernel, work_per_token
from anyrnn._codegen.cpu.plan import WorkSplit, halting_plan, make_plan
from anyrnn._codegen.cpu.pointwise import SUPPORT
from anyrnn._codegen.cpu.schedule import Region, Schedule
from anyrnn._codegen.cpu.stepper import Stepper
from anyrnn._codegen.cpu.target import host
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.program import Interface
from anyrnn._compiler.sizes import FIXED, Extents, count_extents
from anyrnn._core.modes import outside_transforms
from anyrnn._core.specs import RowSpec

# Less forward work than this, in multiply-adds, is done before another thread has woken.
WORK_PER_WORKER = 400_000
# In backward each worker sums gradients as large as the weights. Beyond two workers, they share this much.
MAX_SUM_BYTES = 256 << 20
MAX_BINDERS = 32


class CpuRunner:
    name = "fused"
    free_tokens = 1 << 20

    def __init__(self, forward: Sweep, backward: Sweep, interface: Interface) -> None:
        self.sweep, self._interface, self._target = forward, interface, host()
        for sweep in (forward, backward):
            SUPPORT.require(sweep)
        if count_extents(interface):
            Schedule(backward.hoisting_only_products(), self._target.lanes)  # raises if it cannot have run-time sizes
        self._compiled: dict[Sweep, Kernel] = {}
        self._binders: dict[tuple[Any, ...], Binder] = {}
        self._stepper: Stepper | None = None
        self._work = work_per_token(forward)
        if not count_extents(interface):
            self._set_sizes(FIXED)
        self.matrix_bytes = self._compile(forward).schedule.panel_bytes
        self._most_workers = max(MAX_SUM_BYTES // (self.matrix_bytes + 1), 2)

    def at(self, extents: Extents) -> "CpuRunner":
        sized = copy.copy(self)
        sized._interface = self._interface.with_specs(extents.specs)
        sized._set_sizes(extents)
        return sized

    def _set_sizes(self, extents: Extents) -> None:
        self._extents, self._kernels = extents, {} if extents.values else self._compiled
        specs = self._interface.sequences + self._interface.outputs
        self._widest_token = max(math.prod(spec.features) * spec.dtype.itemsize for spec in specs)
        self._tokens_per_worker = -(-WORK_PER_WORKER // extents(self._work))

    def _compile(self, sweep: Sweep) -> Kernel:
        if sweep not in self._compiled:
            forward = self._compile(self.sweep).schedule if sweep.backward else None
            kernel = Kernel(sweep, self._target, self._interface.differentiable, self._interface.frozen, forward)
            self._compiled.setdefault(sweep, kernel)
        return self._compiled[sweep]

    def kernel(self, sweep: Sweep) -> Kernel:
        if sweep not in self._kernels:
            kernel = self._compile(sweep)
            self._kernels.setdefault(sweep, kernel.at(self._extents) if self._extents.values else kernel)
        return self._kernels[sweep]

    def binder(self, sweep: Sweep, layout: Layout, has_initial: bool, split: WorkSplit | None) -> Binder | None:
        """Only for a small, full grid, and only for the first few sizes. Backward must have the `split` of forward."""
        if type(layout) is not Grid or not layout.full or layout.halts:
            return None
        workers = split or threads.available()
        key = sweep, layout.steps, layout.rows, layout.reverse, layout.batch_first, has_initial, workers
        if (found := self._binders.get(key)) is not None:
            return found
        is_small = 0 < layout.steps * layout.rows * self._widest_token < memory.LARGE_BYTES
        carries_flags = max(sweep.carry, default=0) >= len(self._interface.state)
        if not is_small or carries_flags or len(self._binders) >= MAX_BINDERS:
            return None
        split = split or make_plan(layout, self._most_workers, self._tokens_per_worker)
        with outside_transforms():
            made = Binder(self.kernel(sweep), split, layout, self._interface, has_initial)
        return self._binders.setdefault(key, made)

    def stepper(self) -> Stepper:
        if self._stepper is None:
            self._stepper = Stepper(self.kernel(self.sweep), self._target, self._tokens_per_worker)
        return self._stepper

    def tape_costs(self) -> tuple[int, int]:
        return self.kernel(self.sweep).tape_bytes_per_token, 0

    def forward(
        self, layout: Layout, weights: Weights, operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        sweep = self.sweep
        kernel = self.kernel(sweep)
        sizes = self._most_workers, self._tokens_per_worker
        halts = layout.halts and tape is None  # with a tape, the lengths are known
        plan = halting_plan(layout, *sizes) if halts and isinstance(layout, Grid) else make_plan(layout, *sizes)
        arguments = kernel.arguments(plan)
        self._add_sequences(arguments, sweep, layout, operands.by_role(), dict(enumerate(outputs)))
        self._add_constants(arguments, sweep, layout, operands.constants)
        final = self._add_carry(arguments, sweep, layout, operands.state)
        for position, leaf in enumerate(operands.initial):
            arguments.given(("initial", position), leaf, (layout.rows,), self._extents.node(sweep.carry[position][0]))
        arguments.update({"no_outputs": not outputs, "halts": halts})
        arguments.layout(layout)
        if tape is not None:
            size = kernel.tape_bytes(plan)
            if tape.room is None or tape.room.nbytes < size:
                tape.room, tape.tensors = None, []
                tape.room = memory.allocate(max(size, tape.room_bytes))
            tape.tensors, tape.plan = [tape.room if tape.room.nbytes == size else tape.room[:size]], plan
        kernel.launch(arguments, plan, weights, None if tape is None else tape.tensors[0], may_relay=not halts)
        return list(final.values())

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
        kernel = self.kernel(sweep)
        arguments = kernel.arguments(tape.plan)
        self._add_sequences(arguments, sweep, layout, operands.by_role(upstream.outputs), input_grads)
        row_sums = self._add_constants(arguments, sweep, layout, operands.constants)
        state_grads = self._add_carry(arguments, sweep, layout, upstream.state)
        initial_grads = {}
        for position, leaf in enumerate(operands.initial):
            if leaf.requires_grad and position in sweep.carry:
                initial_grads[position] = self._interface.state[position].zeros(layout.rows)
                arguments.own(("initial", position), initial_grads[position], 1)
        spilled = []
        if tape.plan.longest > SPILL_STEPS:
            partials = {(Region.ROW, len(sweep.constants) + at): partial for at, partial in row_sums.items()}
            spilled = _add_totals(arguments, partials | {("initial", at): grad for at, grad in initial_grads.items()})
        weight_grads = kernel.launch(arguments, tape.plan, weights, tape.tensors[0])
        for partial, total in spilled:
            partial += total
        return Gradients(weight_grads, state_grads, initial_grads, row_sums)

    def _add_carry(
        self, arguments: Arguments, sweep: Sweep, layout: Layout, first: Sequence[Tensor | None]
    ) -> dict[int, Tensor]:
        """Gives the tensors that the last carry will be written to."""
        last = {}
        for position, (entering, _) in sweep.carry.items():
            node = self._extents.node(entering)
            if (leaf := first[position]) is not None:
                arguments.given(("first_carry", position), leaf, (layout.rows,), node)
            features = node.shape if sweep.backward else self._interface.state[position].features
            last[position] = arguments.new_rows(("last_carry", position), layout.rows, features, node)
        return last

    def _add_sequences(
        self,
        arguments: Arguments,
        sweep: Sweep,
        layout: Layout,
        given: Mapping[str, Sequence[Any]],
        results: Mapping[int, Tensor],
    ) -> None:
        for node, (role, position) in sweep.inputs.items():
            arguments.given((role, position), given[role][position], layout.shape, self._extents.node(node))
        for position in sweep.outputs if results else ():
            arguments.own(("results", position), results[position], 2)

    def _add_constants(
        self, arguments: Arguments, sweep: Sweep, layout: Layout, constants: list[Tensor]
    ) -> dict[int, Tensor]:
        """Gives the tensors that the rows' sums will be added to."""
        if not sweep.constants and not sweep.row_sums:
            return {}
        extents = self._extents
        sums = [
            RowSpec(extents.shape(node.shape), node.dtype, memory.CPU).zeros(layout.rows) for node in sweep.row_sums
        ]
        pairs = [*zip(sweep.constants, constants), *zip(sweep.row_sums, sums)]
        for position, (node, tensor) in enumerate(pairs):
            arguments.whole((Region.ROW, position), tensor, layout.rows * extents(node.size), node.dtype)
        return dict(enumerate(sums))


def _add_totals(arguments: Arguments, partials: Mapping[Any, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pairs each of the rows' sums with the total that the kernel spills it into."""
    pairs = [(partial, torch.zeros_like(partial)) for partial in partials.values()]
    for key, (_, total) in zip(partials, pairs):
        arguments.whole(("totals", key), total, total.numel(), torch.float32)
    return pairs
