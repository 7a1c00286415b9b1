"""One step of a sealed cell, with no gradient, on rows of a state table that are read and written in place."""

import array
import struct
import sys
import time
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anyrnn._backends.cpu import jit, memory, threads
from anyrnn._backends.cpu.arguments import Arguments
from anyrnn._backends.cpu.code import Value
from anyrnn._backends.cpu.frame import Frame, scratch_layout
from anyrnn._backends.cpu.kernel import emit_tasks
from anyrnn._backends.cpu.launch import LaidOut
from anyrnn._backends.cpu.schedule import CACHE_LINE, Schedule
from anyrnn._backends.cpu.stages import emit_product, emit_stage
from anyrnn._backends.cpu.target import Target
from anyrnn._compiler.ir import Node
from anyrnn._layout import Integers

TILE_ROWS, FEW_ROWS = 36, 3
# The rows of a large table lie far apart, so each is asked for this many rows early.
ROWS_AHEAD = 4
MAX_PREFETCH_BYTES = 1024


class Stepper:
    def __init__(self, schedule: Schedule, weights: LaidOut, target: Target, rows_per_worker: int) -> None:
        module, job = emit_tasks(schedule, {"step": _emit_step})
        self._code = jit.load(module, target)
        self.task = threads.Task(self._code.addresses["step"])
        self.sweep, self.places, self._rows_per_worker = schedule.sweep, job.places, rows_per_worker
        layout = scratch_layout(schedule, TILE_ROWS, TILE_ROWS)
        self.scratch_bytes = layout["scratch_bytes"]
        self._weights, self._base = weights, Arguments(job.places, array.array("q", bytes(8 * (job.size + 1))))
        self._base.update({**layout, "panels": weights.panels.data_ptr()})
        for node in job.places:
            if isinstance(node, Node):
                # A copy: torch moves a weight to shared memory when it sends the cell to another process.
                self._base.whole(node, weights.values[node].detach().clone(), node.size, node.dtype)

    def workers(self, rows: int) -> int:
        return 1 if rows < 2 * self._rows_per_worker else min(rows // self._rows_per_worker, threads.available())

    def bind(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        table: Sequence[Tensor],
        used_at: NDArray[np.float64],
        slots: Integers,
        update: bool,
    ) -> Arguments:
        """`slots` are distinct rows of `table` and `used_at`, which the job does not keep alive, so they can grow."""
        arguments, rows = Arguments(self.places, self._base.job), len(slots)
        for node, key in self.sweep.inputs.items():
            arguments.given(key, inputs[key[1]], (rows,), node)
        for position, output in enumerate(outputs):
            arguments.own(("results", position), output, 1)
        for position, (node, _) in self.sweep.carry.items():
            arguments.table(position, table[position], node)
        arguments.integers("slots", slots)
        now = int.from_bytes(struct.pack("=d", time.time()), sys.byteorder, signed=True)
        arguments.update({"rows": rows, "update": update, "used_at": used_at.ctypes.data, "now": now})
        return arguments

    def run(self, arguments: Arguments, rows: int) -> None:
        workers = self.workers(rows)
        tile = min(TILE_ROWS, -(-rows // workers))
        claimed = array.array("q", [workers * tile])
        with memory.Scratch(workers * self.scratch_bytes) as start:
            arguments.update({"scratch": start, "workers": workers, "tile": tile, "claimed": claimed.buffer_info()[0]})
            self.task(workers, arguments.address)


class Repeater:
    """A bound step, to be taken again and again on other inputs and outputs of the same shapes."""

    def __init__(self, stepper: Stepper, arguments: Arguments, x: Tensor, y: Tensor) -> None:
        """`x` and `y` are the only input and output, and contiguous."""
        workers = stepper.workers(len(x))
        tile = min(TILE_ROWS, -(-len(x) // workers))
        scratch, claimed = memory.allocate(workers * stepper.scratch_bytes), array.array("q", [0])
        arguments.update({"scratch": scratch.data_ptr(), "workers": workers, "tile": tile})
        arguments.update({"claimed": claimed.buffer_info()[0]})

        def together() -> None:
            claimed[0] = workers * tile
            stepper.task(workers, arguments.address)

        self._alive, self._job = (stepper, arguments, scratch), arguments.job
        self._call = stepper.task.alone(arguments.address) if workers == 1 else together
        self._clock = memoryview(self._job).cast("B").cast("d")[stepper.places["now"] :]
        self._x_place, self._y_place = stepper.places.get(("inputs", 0), -1), stepper.places["results", 0]
        self._shape, self._dtype, self._nbytes, self._y = x.shape, x.dtype, x.nbytes, y

    def take(self, x: Tensor) -> Tensor | None:
        """None if `x` is not plain memory of the same shape."""
        try:
            address, storage = x.data_ptr(), x.untyped_storage()
            if x.shape != self._shape or x.dtype is not self._dtype or not x.is_cpu or not x.is_contiguous():
                return None
        except RuntimeError:  # it is sparse or nested
            return None
        if not address or address + self._nbytes > storage.data_ptr() + storage.nbytes() or x.is_neg():
            return None
        y, job = torch.empty_like(self._y), self._job
        job[self._x_place], job[self._y_place], self._clock[0] = address, y.data_ptr(), time.time()
        self._call()
        return y


def _emit_stages(frame: Frame, size: Value) -> None:
    """A few rows wait for the weights. So every other step begins with those that the last one left in the cache."""
    code, schedule, turns = frame.code, frame.schedule, frame.scratch("progress")
    items = [item for stage in schedule.stages.values() for item in stage if isinstance(item, Node)]
    leading = [node for node in items if node.op == "matmul" and node.args[0].base.op == "input"]
    turns[0] += 1
    with code.either((turns[0] & 1).eq(0) | (size > FEW_ROWS)) as (onward, back):
        with onward:
            for node in leading:
                emit_product(frame, node, 0, size)
        with back:
            for node in reversed(leading):
                emit_product(frame, node, 0, size, last_first=True)
    for stage in schedule.stages:
        emit_stage(frame, stage, 0, size, leading)


def _emit_step(frame: Frame) -> None:
    code, job, sweep = frame.code, frame.job, frame.schedule.sweep
    slots, end, tile = job.pointer("slots"), job.number("rows"), job.number("tile")
    top = code.variable(frame.worker * tile)
    with code.repeat() as only_while:
        only_while(top.value < end)
        size = (end - top.value).at_most(tile)

        def move(node: Node, key: tuple[str, int], inward: bool) -> None:
            start, pitch = frame.address(node, 0)
            with code.loop(size) as place:
                row = top.value + place
                outside = job.row(key, slots[row] if key[0] == "table" else row)
                if inward and key[0] == "table":
                    later = job.row(key, slots[(row + ROWS_AHEAD).at_most(end - 1)])
                    for offset in range(0, min(node.nbytes, MAX_PREFETCH_BYTES), CACHE_LINE):
                        code.prefetch(later + offset)
                inside = start + place * pitch
                code.copy(*((inside, outside) if inward else (outside, inside)), node.nbytes)

        for node, key in sweep.inputs.items():
            move(node, key, inward=True)
        for position, (entering, _) in sweep.carry.items():
            move(entering, ("table", position), inward=True)
        _emit_stages(frame, size)
        for position, node in sweep.outputs.items():
            move(node, ("results", position), inward=False)
        with code.when(job.number("update").ne(0)):
            for position, (_, leaving) in sweep.carry.items():
                move(leaving, ("table", position), inward=False)
            with code.loop(size) as place:
                job.pointer("used_at")[slots[top.value + place]] = job.number("now")
        # No row's result depends on who computes it, so the faster worker takes more.
        with code.either(job.number("workers").eq(1)) as (alone, together):
            with alone:
                top.value += tile
            with together:
                top.value = job.pointer("claimed").claim(tile)
