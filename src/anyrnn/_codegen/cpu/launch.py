"""A compiled sweep, and how it is launched."""

import array
import copy
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._codegen.backend import FixedWeights, Weights
from anyrnn._codegen.cpu import jit, memory, threads
from anyrnn._codegen.cpu.arguments import Arguments, plain_address
from anyrnn._codegen.cpu.frame import scratch_layout
from anyrnn._codegen.cpu.kernel import GATHER, PREPARE, RUN, emit_kernel
from anyrnn._codegen.cpu.plan import MAX_PHASES, WorkSplit
from anyrnn._codegen.cpu.schedule import CACHE_LINE, Region, Schedule, round_up
from anyrnn._codegen.cpu.target import Target
from anyrnn._codegen.cpu.walk import RELAY
from anyrnn._compiler.compound import failure
from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.sizes import FIXED, Extents, count_extents
from anyrnn._core.modes import outside_transforms

# A block is as large as stays in the second-level cache, but deep enough for its products to run at full rate.
BLOCK_BYTES = 256 << 10
MIN_BLOCK_TOKENS, MAX_BLOCK_TOKENS = 96, 192
MAX_TILE_ROWS = 48
# Python sees Ctrl-C only between launches, so in one a worker does no more multiply-adds than this.
WORK_PER_LAUNCH = 1 << 32
# Fewer bytes of weights, or of their gradients, are dealt with sooner by one thread than by waking the others.
SHARED_BYTES, RELAY_SHARED_BYTES = 48 << 10, 1 << 20
# A relay moves each token between cores, which this much overlapped work repays. It needs some blocks to fill.
RELAY_WORK, RELAY_BLOCKS = 1 << 14, 8
# The blocks of a short one may be this small, or have this much work.
MIN_RELAY_TOKENS, MIN_RELAY_BLOCK_WORK = 12, 1 << 22
# Each of its workers has room for the sums, though only one needs it.
MAX_RELAY_SUM_BYTES = 12 << 20

_TAPE_KEYS = ("records", "end_records", "no_tape", ("capacity", Region.TAPE))
_LAUNCH_KEYS = ("panels", "packed", "scratch", "report", "phase", "launch")


def work_per_token(sweep: Sweep) -> int:
    return 256 + _work(sweep.before + sweep.loop + sweep.after)


def _work(nodes: Iterable[Node]) -> int:
    """Roughly, in multiply-adds."""
    nodes = [node for node in nodes if node.op != "view"]
    return sum(math.prod(node.params) if node.op in ("matmul", "outer") else _pass_work(node) for node in nodes)


def _pass_work(node: Node) -> int:
    return 64 + 8 * (node.args[0].size if node.op == "dot" else node.size)


class LaidOut(NamedTuple):
    """Weights in the form that kernels read."""

    values: Values
    panels: Tensor


class Kernel:
    def __init__(
        self, sweep: Sweep, target: Target, recorded: bool, frozen: bool, forward: Schedule | None = None
    ) -> None:
        """Backward must have the tiles of `forward`."""
        self.schedule = Schedule(sweep.hoisting_only_products(), target.lanes)
        self.module, job = emit_kernel(self.schedule, recorded)
        self._code = jit.load(self.module, target)
        self._prepare, self._run, self._gather = (
            threads.Task(self._code.addresses[name]) for name in (PREPARE, RUN, GATHER)
        )

        self._operands = [key for key in job.places if isinstance(key, Node) and key.kind is Kind.SHARED]
        finishing = [arg for node in sweep.finish for arg in node.args] + list(sweep.weight_grads.values())
        shared = ancestors(self._operands + [node for node in finishing if node.kind is Kind.SHARED])
        self._weights = [node for node in shared if node.op == "input"]
        self._once = Evaluator([node for node in shared if node.op != "input"], memory.CPU)
        read_by_torch = {*finishing, *(arg for node in shared for arg in node.args)}
        self._computed_from = [node for node in self._weights if node in read_by_torch]
        self._finish = Evaluator(sweep.finish, memory.CPU)
        self._frozen = frozen and not count_extents(shared)
        self._prepared: dict[Schedule, LaidOut] = {}

        self._forward = forward or self.schedule
        self.places, self._job_size, self._recorded = job.places, job.size, recorded
        hoisted = self.schedule.sweep.before + self.schedule.sweep.after
        self._work = work_per_token(sweep), _work(hoisted), _work(self.schedule.sweep.loop)
        self._sums = []
        for node, total in self.schedule.accumulators.items():
            with outside_transforms():
                like = torch.empty(
                    node.shape[:: -1 if total.transposed else 1], dtype=torch.float32, device=memory.META
                )
                self._sums.append((node, memory.empty_like(like.t() if total.transposed else like), job.places[node]))
        self._tape_places, self._launch_places = (
            [job.places.get(key, -1) for key in keys] for keys in (_TAPE_KEYS, _LAUNCH_KEYS)
        )
        if not self.schedule.extents and not self._forward.extents:
            self._set_sizes(FIXED)

    def at(self, extents: Extents) -> "Kernel":
        sized = copy.copy(self)
        sized._set_sizes(extents)
        return sized

    def _set_sizes(self, extents: Extents) -> None:
        schedule, sweep, places = self.schedule, self.schedule.sweep, self.places
        self._extents, (work, hoisted_work, loop_work) = extents, map(extents, self._work)
        self._operand_places = [(node, places[node], extents(node.nbytes)) for node in self._operands]
        self._tape_pitch, self._tape_slack = extents(schedule.pitches[Region.TAPE]), schedule.slack[Region.TAPE]
        self.tape_bytes_per_token = self._tape_pitch + 8 if self._recorded else 0
        tokens = BLOCK_BYTES // (extents(schedule.pitches[Region.BLOCK]) + self._tape_pitch + 1)
        self.tile_rows = min(-(-MAX_TILE_ROWS // self._forward.row_weight), self._forward.most_rows(extents))
        least = max(min(-(-MIN_BLOCK_TOKENS // schedule.row_weight), schedule.most_rows(extents)), self.tile_rows)
        tokens = self._block_tokens = min(max(tokens, least), MAX_BLOCK_TOKENS)
        relays = min(hoisted_work, loop_work) >= RELAY_WORK and schedule.accumulator_bytes <= MAX_RELAY_SUM_BYTES
        least = max(MIN_RELAY_TOKENS, MIN_RELAY_BLOCK_WORK // work)
        self._relay_tokens = RELAY_BLOCKS * min(tokens, least) if relays else math.inf
        self._hoisted_share = hoisted_work / max(hoisted_work + loop_work, 1)
        layout = scratch_layout(schedule, self.tile_rows, tokens, extents=extents)
        self._scratch_bytes = layout["scratch_bytes"]
        # A carry that is not given is read from here, at a stride of 0.
        widest = max((extents(node.nbytes) for node, _ in sweep.carry.values()), default=0)
        self._zeros = array.array("b", bytes(widest))
        constants = {**layout, "blocks_per_launch": max(WORK_PER_LAUNCH // (work * tokens), 1)}
        constants.update({("extent", at): extent for at, extent in enumerate(extents.values)})
        for position in sweep.carry:
            constants["first_carry", position] = self._zeros.buffer_info()[0]
            constants["initial", position] = 0 if sweep.backward else self._zeros.buffer_info()[0]
        self._constants = array.array("q", bytes(8 * (self._job_size + 1)))
        for key, number in constants.items():
            self._constants[places.get(key, -1)] = number
        self._planned: tuple[WorkSplit | None, array.array[int]] = None, self._constants

    def arguments(self, plan: WorkSplit) -> Arguments:
        """Calls of one size have one plan, which is written once."""
        last, job = self._planned
        if last is not plan:
            arguments = Arguments(self.places, self._constants)
            arguments.update(plan.arguments)
            self._planned = plan, (job := arguments.job)
        return Arguments(self.places, job)

    def tape_bytes(self, plan: WorkSplit, tokens: int | None = None) -> int:
        """The same on any number of threads, as torch's checkpoint requires."""
        tokens = plan.tokens if tokens is None else tokens
        return (
            self._tape_pitch * round_up(tokens, CACHE_LINE) + self._tape_slack + 8 * (tokens + MAX_PHASES * plan.rows)
        )

    def _add_tape(self, arguments: Arguments, plan: WorkSplit, workers: int, tape: Tensor | None) -> None:
        tokens = workers * self._block_tokens if tape is None else plan.tokens
        size = self.tape_bytes(plan, tokens)
        start = arguments.whole("tape", memory.allocate(size) if tape is None else tape, size, torch.uint8)
        end_records = start + size - 8 * plan.pieces
        job, (records_at, end_records_at, no_tape_at, capacity_at) = arguments.job, self._tape_places
        job[records_at], job[end_records_at] = end_records - 8 * tokens, end_records
        job[no_tape_at], job[capacity_at] = tape is None, round_up(tokens, CACHE_LINE)

    def _evaluate(self, weights: Weights) -> Values:
        values = {node: weights[node.params] for node in self._weights}
        for node in self._computed_from:
            values[node] = values[node].reshape(node.shape)
        return self._once(values, 0, self._extents)

    def laid_out(self, weights: Weights) -> LaidOut:
        """Of a frozen cell, or of `FixedWeights`."""
        kept = weights.prepared if isinstance(weights, FixedWeights) and not self._frozen else self._prepared
        if self.schedule not in kept:
            values, arguments = self._evaluate(weights), Arguments(self.places, self._constants)
            panels = memory.allocate(self.schedule.panel_bytes)
            for node in self._operands:
                values[node] = values[node].contiguous()
                arguments.whole(node, values[node], self._extents(node.size), node.dtype)
            with memory.Scratch(self._scratch_bytes) as start:
                arguments.update({"panels": panels.data_ptr(), "scratch": start, "workers": 1})
                self._prepare(1, arguments.address)
            kept[self.schedule] = LaidOut(values, panels)
        laid_out: LaidOut = kept[self.schedule]
        return laid_out

    def _helpers(self, plan: WorkSplit) -> int:
        """The spare threads that take the work outside the loops. There are none if they would hold those up."""
        if plan.phases > 1 or plan.tokens < self._relay_tokens * plan.workers:
            return 0
        spare = min(threads.available() - plan.workers, 2 * plan.workers)
        return spare if spare > 0 and spare >= min(1.25 * self._hoisted_share, 1) * plan.workers else 0

    def launch(
        self, arguments: Arguments, plan: WorkSplit, weights: Weights, tape: Tensor | None, may_relay: bool = True
    ) -> dict[int, Tensor]:
        """Runs the sweep, and gives the gradients of the weights, if any."""
        laid_out = self.laid_out(weights) if self._frozen or isinstance(weights, FixedWeights) else None
        values = dict(laid_out.values) if laid_out else self._evaluate(weights)
        schedule, job, address, workers = self.schedule, arguments.job, arguments.address, plan.workers
        for node, place, nbytes in self._operand_places:
            job[place] = plain_address(values[node], node.dtype, nbytes) or arguments.whole(
                node, values[node], self._extents(node.size), node.dtype
            )
        tasks, helpers = workers, self._helpers(plan) if may_relay else 0
        run = threads.AdaptiveLaunch(self._run, len(RELAY)) if helpers else self._run
        if helpers:
            outside = np.arange(helpers) * 2 * workers // helpers
            arguments.integers("first_workers", np.concatenate([outside, np.arange(2 * workers, 3 * workers + 1)]))
            tokens = max(plan.tokens // (workers * max(RELAY_BLOCKS, 1)), min(plan.rows, self.tile_rows))
            arguments.update({"block_tokens": min(tokens, self._block_tokens)})
            arguments.update({"relays": workers, "workers": 3 * workers})
            tasks, workers = workers + helpers, 3 * workers
        scratch_bytes = self._scratch_bytes
        if self._sums and max(plan.tokens // plan.workers, plan.longest) > schedule.spill_tokens:
            scratch_bytes += schedule.accumulator_bytes
            arguments.update({"spills": True, "scratch_bytes": scratch_bytes})
        for node, new_total, place in self._sums:
            values[node] = total = new_total()
            job[place] = total.data_ptr()
        if self.tape_bytes_per_token:
            self._add_tape(arguments, plan, workers, tape)

        report = array.array("q", [0, 0])  # whether work is left, and which check has failed
        panel_bytes = 0 if laid_out else schedule.panel_bytes
        alone = max(panel_bytes, schedule.accumulator_bytes) <= (RELAY_SHARED_BYTES if helpers else SHARED_BYTES)
        panels_at, packed_at, scratch_at, report_at, phase_at, launch_at = self._launch_places
        job[report_at] = report.buffer_info()[0]
        with memory.Scratch(panel_bytes + workers * scratch_bytes) as start:
            job[panels_at], job[packed_at] = (laid_out.panels.data_ptr(), 1) if laid_out else (start, 0)
            job[scratch_at] = start + panel_bytes
            self._prepare(tasks, address, alone)
            for phase in range(plan.phases)[:: -1 if schedule.sweep.backward else 1]:
                job[phase_at], report[0] = phase, 1
                while report[0]:
                    report[0] = 0
                    run(tasks, address)
                    job[launch_at] += 1
                    if report[1]:
                        raise failure(schedule.checks[report[1] - 1])
            if self._sums:
                self._gather(tasks, address, alone)

        if not schedule.sweep.backward:
            return {}
        self._finish(values, 0, self._extents)
        return {position: values[node] for position, node in schedule.sweep.weight_grads.items()}
