"""Emits the kernel of a sweep: moves tokens in and out, carries the state, and runs the stages.

Its job has three sorts of keys: a shared or summed `Node`, for that value's address; `(role, position)`, for a
tensor of rows; and the plain names of the plan, the scratch layout and the launch.

Backward adds its terms to partial sums in float32. In a long call it *spills* them into totals every so often, so
that their error does not grow with the number of tokens. Where it does so depends on the plan alone.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from anyrnn._batch.layout import DETACH, START
from anyrnn._codegen.backend import SPILL_STEPS
from anyrnn._codegen.cpu import flush, fringe, matmul
from anyrnn._codegen.cpu.code import I8, I64, POINTER, VOID, Code, Value, new_module
from anyrnn._codegen.cpu.frame import PROGRESS, Frame, Job, JobLayout
from anyrnn._codegen.cpu.passes import add_into, spill
from anyrnn._codegen.cpu.plan import MAX_PHASES
from anyrnn._codegen.cpu.schedule import Region, Schedule
from anyrnn._codegen.cpu.stages import emit_stage
from anyrnn._codegen.cpu.walk import Walk
from anyrnn._compiler.ir import Node
from anyrnn._compiler.underflow import may_flush

PREPARE, RUN, GATHER = "prepare", "run", "gather"


def emit_kernel(schedule: Schedule, recorded: bool) -> tuple[Any, JobLayout]:
    """All workers finish one function before any begins the next."""
    return emit_tasks(
        schedule, {PREPARE: _prepare, RUN: lambda frame: _Run(frame, Walk(frame, recorded)).emit(), GATHER: _gather}
    )


def emit_tasks(schedule: Schedule, tasks: dict[str, Callable[[Frame], None]]) -> tuple[Any, JobLayout]:
    """Functions of `(first worker, end, job)`."""
    module, layout = new_module(), JobLayout()
    for name, emit in tasks.items():
        code = Code(module, name, [I64, I64, POINTER])
        first, end, job = code.parameters
        job.raw.add_attribute("noalias")
        arguments = Job(layout, job)
        code.extents = [arguments.number(("extent", at)) for at in range(schedule.extents)]
        # A thread of a relay may have several workers.
        bounds = [code.variable(first), code.variable(end)]
        with code.when(arguments.number("relays").ne(0)):
            for bound in bounds:
                bound.value = arguments.pointer("first_workers")[bound.value]
        with code.loop(bounds[1].value, bounds[0].value) as worker:
            emit(Frame(code, arguments, schedule, worker))
        code.finish()
    return module, layout


def _prepare(frame: Frame) -> None:
    """Unless the cell is frozen, weights are packed at every call: an optimizer's change may leave no trace."""
    code, job, schedule = frame.code, frame.job, frame.schedule
    code.clear(frame.scratch("progress"), 8 * len(PROGRESS) * MAX_PHASES)
    if schedule.accumulators:
        relays = job.number("relays")
        with code.when(relays.eq(0) | ((frame.worker & 1).ne(0) & (frame.worker < 2 * relays))):
            code.clear(frame.scratch("accumulators"), schedule.accumulator_bytes)
            with code.when(job.number("spills").ne(0)):
                code.clear(frame.scratch("totals"), schedule.accumulator_bytes)
    with code.when(job.number("packed").eq(0)):
        _pack(frame)


def _pack(frame: Frame) -> None:
    code, job, schedule = frame.code, frame.job, frame.schedule
    for weight, offset in schedule.panels.items():
        panels, columns = schedule.split_columns(weight.width, weight.depth)
        source = job.pointer(weight.base) + 4 * weight.start
        packed, sizes = job.pointer("panels") + offset, (4 * weight.down, 4 * weight.across, weight.depth)
        code.call(matmul.PACK, VOID, packed, source, *sizes, weight.width, *frame.share(panels))
        if columns:
            done = 4 * panels * schedule.lanes
            with code.when(frame.worker.eq(0)):
                code.call(
                    fringe.PACK, VOID, packed + done * weight.depth, source + done * weight.across, *sizes, columns
                )


def _gather(frame: Frame) -> None:
    """Adds up the workers' sums, always in the same order. Of a relay's workers, only the second has any."""
    code, job = frame.code, frame.job
    relays, pitch = job.number("relays"), job.number("scratch_bytes")
    start = job.pointer("scratch") + relays.eq(0).choose(0, pitch)
    workers = relays.eq(0).choose(job.number("workers"), relays), relays.eq(0).choose(pitch, 2 * pitch)
    for node, total in frame.schedule.accumulators.items():
        first, end = frame.share(total.height)
        with code.loop(end, first) as line:
            result = job.pointer(node) + line * (4 * total.width)
            code.clear(result, 4 * total.width)
            with code.loop(job.number("spills") + 1) as level:
                part = level.eq(0).choose(job.number("accumulators"), job.number("totals"))
                shares = start + (part + total.offset + line * total.pitch)
                add_into(result, shares, total.width, frame.schedule.lanes, *workers)


class _Run:
    def __init__(self, frame: Frame, walk: Walk) -> None:
        self.frame, self.walk = frame, walk
        self.code, self.job, self.sweep = frame.code, frame.job, frame.schedule.sweep

    def emit(self) -> None:
        frame, walk, code = self.frame, self.walk, self.code
        with flush.flushing(code) if may_flush(self.sweep) else contextlib.nullcontext(), walk.blocks():
            if self.sweep.constants or self.sweep.row_sums:
                with walk.steps() as step, walk.tokens_of(*step) as token:
                    frame.scratch("block_rows")[token.number] = token.row
            with code.when(walk.runs("before")):
                self._move_tokens(list(self.sweep.inputs.items()), inward=True)
                emit_stage(frame, "before", 0, walk.tokens)
                self._spill("before")
            with code.when(walk.runs("loop")):
                self._emit_loop()
                self._spill("loop")
            with code.when(walk.runs("after")):
                emit_stage(frame, "after", 0, walk.tokens)
                self._spill("after")
                outputs = [(node, ("results", position)) for position, node in self.sweep.outputs.items()]
                with code.when(self.job.number("no_outputs").eq(0)):
                    self._move_tokens(outputs, inward=False)
            if walk.may_halt:
                walk.halt(lambda place: self._carried(max(self.sweep.carry), place).load(I8).ne(0), self._exchange)
            with code.when(walk.runs("loop") & walk.closes_tile), walk.rows() as (place, row):
                self._close_row(place, row)

    def _exchange(self, row: Value, place: Value, other: Value) -> None:
        for position, (node, _) in self.sweep.carry.items():
            spare = self.job.row(("last_carry", position), row)
            here, there = self._carried(position, place), self._carried(position, other)
            for target, source in ((spare, here), (here, there), (there, spare)):
                self.code.copy(target, source, node.nbytes)

    def _spill(self, stage: str) -> None:
        """The sums that this stage adds to: in a relay, the others belong to other workers."""
        frame, code, job, schedule = self.frame, self.code, self.job, self.frame.schedule
        if stage == "after" and schedule.accumulators:
            with code.when(job.number("spills").ne(0) & self.walk.passes_tokens(schedule.spill_tokens)):
                sums = frame.scratch("totals"), frame.scratch("accumulators")
                spill(*sums, schedule.accumulator_bytes // 4, schedule.lanes)
        by_row: dict[tuple[Region | str, int], Node] = {
            (Region.ROW, buffer.offset): node
            for node, buffer in schedule.row_sums.items()
            if schedule.stage_of(node) == stage
        }
        if stage == "loop" and self.sweep.backward:
            by_row.update({("initial", position): node for position, (node, _) in self.sweep.carry.items()})
        for key, node in by_row.items():
            totals = job.pointer(("totals", key))  # the launcher gives no address if all rows are short
            with code.when(totals.convert("ptrtoint", I64).ne(0)), self.walk.rows_passing_steps(SPILL_STEPS) as row:
                partial = job.row(key, row) if key[0] == "initial" else job.pointer(key) + row * node.nbytes
                spill(totals + row * node.nbytes, partial, node.size, schedule.lanes)

    def _emit_loop(self) -> None:
        walk, code = self.walk, self.code
        with code.when(walk.opens_tile), walk.rows() as (place, row):
            self._open_row(place, row)
        with walk.steps() as (first, size):
            self._move_carry(first, size, inward=True)
            emit_stage(self.frame, "loop", first, size)
            self._move_carry(first, size, inward=False)

    def _carried(self, position: int, place: Value) -> Value:
        return self.frame.entry(self.frame.schedule.carry[position], 0, place)

    def _move_tokens(self, sequences: list[tuple[Node, tuple[str, int]]], inward: bool) -> None:
        for node, key in sequences:
            start, pitch = self.frame.address(node, 0)
            with self.walk.steps() as step, self.walk.tokens_of(*step) as token:
                outside = self.job.row(key, token.row, token.time)
                inside = start + token.number * pitch
                self.code.copy(*((inside, outside) if inward else (outside, inside)), node.nbytes)

    def _open_row(self, place: Value, row: Value) -> None:
        for position, (node, _) in self.sweep.carry.items():
            ends = [self.job.row((role, position), row) for role in ("last_carry", "first_carry")]
            given = self.walk.resumes(place).choose(*ends)
            if self.sweep.backward:
                self._pass_back(position, place, row, self.walk.end_record(place), given)
            else:
                self.code.copy(self._carried(position, place), given, node.nbytes)

    def _close_row(self, place: Value, row: Value) -> None:
        record = self.code.value(0) if self.sweep.backward else self.walk.end_record(place)
        for position, (node, _) in self.sweep.carry.items():
            self.code.copy(
                self.job.row(("last_carry", position), row), self._source(position, place, row, record), node.nbytes
            )

    def _source(self, position: int, place: Value, row: Value, record: Value) -> Value:
        """Where the carry comes from. A start chooses an address, so nothing of the old state survives it."""
        carried = self._carried(position, place)
        if self.sweep.backward:
            return carried
        return (record & START).ne(0).choose(self.job.row(("initial", position), row), carried)

    def _move_carry(self, first: Value, size: Value, inward: bool) -> None:
        nodes = {position: pair[0 if inward else 1] for position, pair in self.sweep.carry.items()}
        addresses = {position: self.frame.address(node, first) for position, node in nodes.items()}
        with self.walk.tokens_of(first, size) as token:
            for position, (start, pitch) in addresses.items():
                value, nbytes = start + token.place * pitch, nodes[position].nbytes
                if inward:
                    self.code.copy(value, self._source(position, token.place, token.row, token.record), nbytes)
                elif self.sweep.backward:
                    self._pass_back(position, token.place, token.row, token.record, value)
                else:
                    self.code.copy(self._carried(position, token.place), value, nbytes)

    def _pass_back(self, position: int, place: Value, row: Value, record: Value, grad: Value) -> None:
        """Takes a gradient across a boundary: on to the step before, to the initial state, or nowhere."""
        code, node = self.code, self.sweep.carry[position][0]
        carried, flags = self._carried(position, place), record & (START | DETACH)
        with code.either(flags.eq(0)) as (onward, stopped):
            with onward:
                code.copy(carried, grad, node.nbytes)
            with stopped:
                code.clear(carried, node.nbytes)
                # The launcher zeroes the initial state's gradient, or gives no address if nobody needs it.
                wanted = self.job.row(("initial", position), self.code.value(0)).convert("ptrtoint", I64).ne(0)
                with code.when(flags.eq(START) & wanted):
                    add_into(self.job.row(("initial", position), row), grad, node.size, self.frame.schedule.lanes)
