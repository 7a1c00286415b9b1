"""A few steps with no gradient, on rows of a state table that are read and written in place."""

import array
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anyrnn._batch.layout import SKIP, START
from anyrnn._codegen.backend import FixedWeights, Weights
from anyrnn._codegen.cpu import jit, memory, threads
from anyrnn._codegen.cpu.arguments import Arguments
from anyrnn._codegen.cpu.code import I8, I64, Value
from anyrnn._codegen.cpu.frame import Frame, scratch_layout
from anyrnn._codegen.cpu.kernel import emit_tasks
from anyrnn._codegen.cpu.launch import Kernel
from anyrnn._codegen.cpu.schedule import CACHE_LINE
from anyrnn._codegen.cpu.stages import FEW_ROWS, emit_product, emit_stage
from anyrnn._codegen.cpu.target import Target
from anyrnn._compiler.ir import Node
from anyrnn._compiler.program import Interface
from anyrnn._compiler.sizes import FIXED
from anyrnn._core.specs import RowSpec

TILE_ROWS = 36
# The rows of a large table lie far apart, so each is asked for this many rows early.
ROWS_AHEAD = 4
MAX_PREFETCH_BYTES = 1024


class Stepper:
    """The code. What it works on is in a `StepJob`."""

    def __init__(self, kernel: Kernel, target: Target, rows_per_worker: int) -> None:
        module, job = emit_tasks(kernel.schedule, {"step": _emit_steps})
        self._code = jit.load(module, target)
        self.task = threads.Task(self._code.addresses["step"])
        self.kernel, self.places, self.size, self._rows_per_worker = kernel, job.places, job.size, rows_per_worker
        self.tile_rows = min(TILE_ROWS, kernel.schedule.most_rows(FIXED))
        self.scratch = scratch_layout(kernel.schedule, self.tile_rows, self.tile_rows)

    def workers(self, rows: int) -> int:
        """A step that can fail must know of all its rows before it writes to the table."""
        if rows < 2 * self._rows_per_worker or self.kernel.schedule.checks:
            return 1
        return min(rows // self._rows_per_worker, threads.available())


class StepJob:
    """Arguments that stay from call to call, so that a call sets only what is new. Every line of a call is felt."""

    def __init__(
        self, stepper: Stepper, interface: Interface, sequences: int, has_time: bool, batch_first: bool
    ) -> None:
        """So many inputs have steps, if the call `has_time` at all. The others are its context."""
        self._sequences = sequences
        self._stepper, self._interface, self._batch_first, self._has_time = stepper, interface, batch_first, has_time
        self._sweep, places = stepper.kernel.schedule.sweep, stepper.places
        self._arguments = Arguments(places, array.array("q", bytes(8 * (stepper.size + 3))))
        self._job, self._spare = self._arguments.job, stepper.size
        self._clock = memoryview(self._job).cast("B").cast("d")[places["now"] :]
        self._flag_places = places["marks"], places["update"]
        # The tile that is next to be taken, which check has failed, and whether the launch has ended.
        self._report = array.array("q", [0, 0, 0])
        self._zeros = array.array("b", bytes(max(node.nbytes for node, _ in self._sweep.carry.values())))
        zeros: dict[Hashable, int] = {
            ("initial", position): self._zeros.buffer_info()[0] for position in self._sweep.carry
        }
        self._arguments.update({**stepper.scratch, **zeros, "report": self._report.buffer_info()[0]})
        self.can_fail = bool(stepper.kernel.schedule.checks)
        self.shape, self.steps, self.rows = torch.Size(), 0, 0  # of the first input
        self._alive: dict[str, object] = {}

    def set_weights(self, weights: Weights) -> None:
        laid_out = self._stepper.kernel.laid_out(FixedWeights(weights.items()))
        self._arguments.update({"panels": laid_out.panels.data_ptr()})
        for node in self._stepper.places:
            if isinstance(node, Node):
                # A copy: torch moves a weight to shared memory when it sends the cell to another process.
                self._arguments.whole(node, laid_out.values[node].detach().clone(), node.size, node.dtype)
        self._alive["weights"] = laid_out, self._arguments.release()

    def set_table(self, table: Sequence[Tensor], used_at: NDArray[np.float64]) -> None:
        """The job does not keep these alive, so that they can grow."""
        for position, (node, _) in self._sweep.carry.items():
            self._arguments.table(position, table[position], node)
        self._arguments.update({"used_at": used_at.ctypes.data})

    def set_initial(self, initial: Sequence[Tensor]) -> None:
        for position, (node, _) in self._sweep.carry.items():
            self._arguments.given(("initial", position), initial[position], (self.rows,), node)
        self._alive["initial"] = self._arguments.release()

    def resize(self, shape: torch.Size, most_tokens: int) -> bool:
        """For a call whose first input has this shape. False if the job cannot take that."""
        stepper, interface, axes = self._stepper, self._interface, 1 + self._has_time
        if len(shape) < axes or shape[axes:] != interface.sequences[0].features:
            return False
        leading = tuple(shape[:axes])
        steps, rows = (1, shape[0]) if axes == 1 else leading[::-1] if self._batch_first else leading
        if (
            not steps * rows
            or (steps > 1 and steps * rows > most_tokens)
            or (self.can_fail and rows > stepper.tile_rows)
        ):
            return False
        self.shape, self.steps, self.rows = torch.Size(), steps, rows

        def place(key: Hashable, spec: RowSpec, over_time: bool) -> int:
            at, nbytes = stepper.places.get(key, self._spare), math.prod(spec.features) * spec.dtype.itemsize
            self._job[at + 1] = nbytes * (steps if over_time and self._batch_first else 1)
            self._job[at + 2] = nbytes * (1 if self._batch_first else rows) if over_time else 0
            return at

        self._inputs, self._outputs = [], []
        for position, spec in enumerate(interface.sequences):
            over_time = position < self._sequences
            sizes = torch.Size((*(leading if over_time else (rows,)), *spec.features))
            nbytes = sizes.numel() * spec.dtype.itemsize
            self._inputs.append((place(("inputs", position), spec, over_time), sizes, spec.dtype, nbytes))
        for position, spec in enumerate(interface.outputs):
            like = torch.empty((*leading, *spec.features), dtype=spec.dtype, device=memory.META)
            self._outputs.append((place(("results", position), spec, True), memory.empty_like(like)))
        # Where each row's state is read, or -1 for the initial state; and where it is written.
        self.sources, self.targets = slots = np.empty((2, rows), np.int64)
        workers, address = stepper.workers(rows), self._arguments.address
        tile = min(stepper.tile_rows, -(-rows // workers))
        scratch = memory.allocate(workers * stepper.scratch["scratch_bytes"])
        self._arguments.update({"sources": slots.ctypes.data, "targets": slots.ctypes.data + 8 * rows})
        self._arguments.update({"steps": steps, "rows": rows, "workers": workers, "tile": tile})
        self._arguments.update({"scratch": scratch.data_ptr()})

        def together() -> None:
            self._report[0] = workers * tile
            stepper.task(workers, address)

        self.launch = stepper.task.alone(address) if workers == 1 else together
        self._alive["scratch"], self.shape = scratch, shape
        return True

    def prepare(self, inputs: list[Tensor], marks: NDArray[Any] | None, update: bool) -> list[Tensor] | None:
        """Gives the outputs that `launch` will fill, or None if the inputs do not fit. Keep those alive until then.

        The first input must have the job's `shape`.
        """
        job, position = self._job, 0
        for place, shape, dtype, nbytes in self._inputs:
            leaf = inputs[position]
            try:
                if (position and leaf.shape != shape) or leaf.dtype is not dtype or not leaf.is_cpu or leaf.is_neg():
                    return None
                leaf = inputs[position] = leaf if leaf.is_contiguous() else leaf.contiguous()
                address, storage = leaf.data_ptr(), leaf.untyped_storage()
            except RuntimeError:  # it is sparse or nested, which it would take longer to ask
                return None
            if not address or address + nbytes > storage.data_ptr() + storage.nbytes():
                return None
            job[place], position = address, position + 1
        outputs = []
        for place, new_output in self._outputs:
            outputs.append(output := new_output())
            job[place] = output.data_ptr()
        marks_place, update_place = self._flag_places
        job[marks_place] = 0 if marks is None else marks.__array_interface__["data"][0]
        job[update_place], self._clock[0] = update, time.time()
        return outputs

    def has_failed(self) -> bool:
        failed, self._report[1] = self._report[1], 0
        return failed != 0

    def launch_once(self) -> Callable[[], None]:
        """A launch that may be called again, and then does nothing."""
        self._report[2] = 0
        return lambda: None if self._report[2] else self.launch()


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


def _emit_steps(frame: Frame) -> None:
    code, job = frame.code, frame.job
    end, tile, report = job.number("rows"), job.number("tile"), job.pointer("report")
    top = code.variable(frame.worker * tile)
    with code.repeat() as only_while:
        only_while(top.value < end)
        with code.loop(job.number("steps")) as t:
            _Tile(frame, top.value, (end - top.value).at_most(tile), t).emit()
        # No row's result depends on who computes it, so the faster worker takes more.
        with code.either(job.number("workers").eq(1)) as (alone, together):
            with alone:
                top.value += tile
            with together:
                top.value = report.claim(tile)
    report[2] = code.value(1)


class _Tile:
    """One step of `size` rows, from row `top` on. A row that skips the step is computed too, and its result dropped."""

    def __init__(self, frame: Frame, top: Value, size: Value, t: Value) -> None:
        self._frame, self._code, self._job, self._top, self._size, self._t = frame, frame.code, frame.job, top, size, t

    def _mark(self, row: Value) -> Value:
        marks, mark = self._job.pointer("marks"), self._code.variable(0)
        with self._code.when(marks.convert("ptrtoint", I64).ne(0)):
            mark.value = (marks + (self._t * self._job.number("rows") + row)).load(I8).convert("zext", I64)
        return mark.value

    def _state_before(self, position: int, place: Value, mark: Value) -> Value:
        job, row = self._job, self._top + place
        slot, initial = job.pointer("sources")[row], job.row(("initial", position), row)
        stored = (slot < 0).choose(initial, job.row(("table", position), slot))
        return (mark & START).ne(0).choose(initial, self._t.eq(0).choose(stored, self._carried(position, place)))

    def _carried(self, position: int, place: Value) -> Value:
        return self._frame.entry(self._frame.schedule.carry[position], 0, place)

    def _address(self, node: Node, place: Value) -> Value:
        start, pitch = self._frame.address(node, 0)
        return start + place * pitch

    def emit(self) -> None:
        code, job, sweep, t = self._code, self._job, self._frame.schedule.sweep, self._t
        with code.loop(self._size) as place:
            row = self._top + place
            mark, later = self._mark(row), job.pointer("targets")[(row + ROWS_AHEAD).at_most(job.number("rows") - 1)]
            for node, key in sweep.inputs.items():
                code.copy(self._address(node, place), job.row(key, row, t), node.nbytes)
            for position, (node, _) in sweep.carry.items():
                for offset in range(0, min(node.nbytes, MAX_PREFETCH_BYTES), CACHE_LINE):
                    code.prefetch(job.row(("table", position), later) + offset)
                code.copy(self._address(node, place), self._state_before(position, place, mark), node.nbytes)
        _emit_stages(self._frame, self._size)
        stores = t.eq(job.number("steps") - 1) & job.number("update").ne(0) & job.pointer("report")[1].eq(0)
        with code.loop(self._size) as place:
            row = self._top + place
            mark, slot = self._mark(row), job.pointer("targets")[row]
            for position, node in sweep.outputs.items():
                output = job.row(("results", position), row, t)
                with code.either((mark & SKIP).eq(0)) as (taken, skipped):
                    with taken:
                        code.copy(output, self._address(node, place), node.nbytes)
                    with skipped:
                        code.clear(output, node.nbytes)
            for position, (_, node) in sweep.carry.items():
                after = (
                    (mark & SKIP).eq(0).choose(self._address(node, place), self._state_before(position, place, mark))
                )
                code.copy(
                    stores.choose(job.row(("table", position), slot), self._carried(position, place)),
                    after,
                    node.nbytes,
                )
            with code.when(stores):
                job.pointer("used_at")[slot] = job.number("now")
