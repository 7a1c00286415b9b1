"""Runs generated code with every buffer against pages that cannot be touched, so a stray access ends the process.

Each launch is made on copies. Every pointer that the code takes from its job is moved to memory of exactly its
buffer's size, and a pointer of unknown size is an error. That leaves the machine code as users get it.

The buffers inside a tape or a worker's scratch memory lie at offsets that are compiled in. With `apart`, the code
asks for the address of each, and they too get pages of their own.

`install` changes the package for good, so it is for a process of its own.
"""

import array
import ctypes
import functools
import mmap
import sys
import threading
import types
from collections import Counter, defaultdict

import numpy as np
import torch
from llvmlite import ir

from anyrnn._batch import layout as _layout
from anyrnn._codegen.cpu import arguments, frame, jit, keymap, launch, memory, plan, stepper, stretch, threads
from anyrnn._codegen.cpu.code import I64, POINTER, Value
from anyrnn._codegen.cpu.schedule import Region, round_up
from anyrnn._state import table

GUARD_BYTES = 1 << 20
# Each of these shares an allocation with others, and ends where the next begins.
SHARING = {"panels", "scratch", "tape", "records", "end_records", "token_bounds", "lengths", *plan.Pieces._fields}

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class Fence:
    def __init__(self):
        self.side = "behind"  # or "before": where the guard touches the buffer
        self.apart = False  # for code that is generated from now on
        self.shortfall = Counter()  # bytes to withhold from a buffer, by name, to show that the guards work
        self.launches = Counter()
        self._pointers = defaultdict(dict)  # by module: the places in its job that hold pointers, and their keys
        self._tasks, self._lock = {}, threading.Lock()
        self._locate = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(self._inner)
        self.release()

    def release(self):
        """Until then all buffers are kept alive, so that an address stands for one only."""
        self._known, self._guarded = {}, {}

    def know(self, address, size, owner):
        if size >= self._known.get(address, (0,))[0]:
            self._known[address] = size, [owner, self._known.get(address)]

    def know_array(self, numbers):
        if numbers is not None:
            self.know(numbers.ctypes.data, numbers.nbytes, numbers)
        return numbers

    def guarded(self, address, size):
        """The stand-in for these bytes, which starts as NaN."""
        if (key := (address, size, self.side)) not in self._guarded:
            room = round_up(size, mmap.PAGESIZE)
            pages = mmap.mmap(-1, room + 2 * GUARD_BYTES, mmap.MAP_PRIVATE)
            start = np.frombuffer(pages, np.uint8).ctypes.data + GUARD_BYTES
            assert _protect(start - GUARD_BYTES, GUARD_BYTES, 0) == _protect(start + room, GUARD_BYTES, 0) == 0
            start += room - size if self.side == "behind" else 0
            ctypes.memset(start, 255, size)
            self._guarded[key] = start, pages
        return self._guarded[key][0]

    def on_copies(self, call, spans):
        """`call` is given the copy's address for each `(address, size)`. What it changes is copied back."""
        moved = [self.guarded(*span) for span in spans]
        originals = [_bytes_at(*span).copy() for span in spans]
        for address, original in zip(moved, originals):
            _bytes_at(address, len(original))[:] = original
        call(*moved)
        for span, address, original in zip(spans, moved, originals):
            after = _bytes_at(address, len(original))
            np.copyto(_bytes_at(*span), after, where=after != original)

    def _size(self, key, address, pointers):
        if key not in SHARING:
            return self._known[address][0] - self.shortfall[key]
        start = max(start for start in self._known if start <= address)
        end = start + self._known[start][0]
        assert address <= end, f"{key} points into no known buffer"
        return min([end, *(other for other in pointers if address < other)]) - address - self.shortfall[key]

    def _launch(self, call, task, workers, job, *options):
        name, places, layout = self._tasks[task._address]
        self.launches[name] += 1
        numbers = _bytes_at(job, 8 * layout.size).view(np.int64).copy()
        pointers = {place: int(numbers[place]) for place in places if numbers[place]}
        spans = [(at, self._size(places[place], at, pointers.values())) for place, at in pointers.items()]

        def run(moved_job, *moved):
            _bytes_at(moved_job, numbers.nbytes).view(np.int64)[list(pointers)] = moved
            call(task, workers, moved_job, *options)

        self.on_copies(run, [(numbers.ctypes.data, numbers.nbytes), *spans])

    def _inner(self, address, size):
        with self._lock:  # workers share the tape
            return self.guarded(-address, size - self.shortfall["inner"])

    def _emit_locate(self, start, size):
        code, signature = start.code, ir.FunctionType(I64, [I64, I64])
        address = ir.Constant(I64, ctypes.cast(self._locate, ctypes.c_void_p).value)
        function = code.builder.inttoptr(address, signature.as_pointer())
        found = code.builder.call(function, [start.convert("ptrtoint", I64).raw, size.raw])
        return Value(code, found).convert("inttoptr", POINTER)


def _wraps(owner, name):
    """Puts the decorated function in the place of a method, which it is given first."""

    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))

    return replace


def install():
    fence = Fence()
    _learn_sizes(fence)
    _move_launches(fence)
    _set_inner_buffers_apart(fence)
    # Nothing has room to spare.
    memory.MAX_KEPT_BYTES, table.room_for = 0, lambda rows: rows
    return fence


def _learn_sizes(fence):
    @_wraps(torch.Tensor, "data_ptr")
    def _(original, tensor):
        if sys._getframe(2).f_globals["__name__"].startswith("anyrnn._codegen.cpu"):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            fence.know(original(tensor), (last + 1) * tensor.itemsize if tensor.numel() else 0, tensor.detach())
        return original(tensor)

    class Array(array.array):
        def buffer_info(self):
            fence.know_array(np.frombuffer(self, np.uint8))
            return super().buffer_info()

    launch.array = stepper.array = stretch.array = types.SimpleNamespace(array=Array)
    for layout in (_layout.Grid, _layout.Ragged):
        _wraps(layout, "marks")(lambda original, self: fence.know_array(original(self)))

    @_wraps(arguments.Arguments, "integers")
    def _(original, self, key, numbers):
        original(self, key, fence.know_array(np.ascontiguousarray(numbers, np.int64)))

    @_wraps(launch.Kernel, "launch")
    def _(original, self, job, division, *rest, **options):
        fence.know_array(division._table)
        fence.know_array(np.frombuffer(self._zeros, np.uint8))
        return original(self, job, division, *rest, **options)

    @_wraps(stepper.StepJob, "set_table")
    def _(original, self, state, used_at):
        fence.know_array(np.frombuffer(self._zeros, np.uint8))
        return original(self, state, fence.know_array(used_at))

    @_wraps(stepper.StepJob, "prepare")
    def _(original, self, inputs, marks, update):
        fence.know_array(self.sources)
        fence.know_array(self.targets)
        return original(self, inputs, fence.know_array(marks), update)


def _move_launches(fence):
    layouts = {}

    @_wraps(frame.Job, "pointer")
    def _(original, job, key):
        pointer = original(job, key)
        fence._pointers[pointer.code.module][job._layout.places[key]] = key
        layouts[pointer.code.module] = job._layout
        return pointer

    @_wraps(jit, "load")
    def _(original, module, target):
        code = original(module, target)
        if module in layouts:
            places, layout = fence._pointers.pop(module), layouts.pop(module)
            fence._tasks.update({address: (name, places, layout) for name, address in code.addresses.items()})
        return code

    _wraps(threads.Task, "__call__")(fence._launch)
    threads.Task.alone = lambda task, job: functools.partial(task, 1, job)
    routines = keymap._routines()

    @_wraps(keymap.KeyMap, "_call")
    def _(original, self, name, keys, queries, positions):
        def routine(buckets, mask, seed, stored, width, asked, count, found, placed):
            def run(*at):
                routines[name](at[0], mask, seed, at[1], width, at[2], count, at[3], placed and at[4])

            fence.launches[name] += 1
            sizes = 8 * (mask + 1), keys.nbytes - fence.shortfall["keys"], queries.nbytes, 8 * count, 8 * count
            fence.on_copies(run, [*zip((buckets, stored, asked, found, placed or found), sizes)])

        keymap._routines = lambda: {name: routine}
        return original(self, name, keys, queries, positions)


def _set_inner_buffers_apart(fence):
    @_wraps(frame.Frame, "scratch")
    def _(original, self, part):
        if not fence.apart or part in (*Region, "accumulators", "totals"):  # a worker reads the others' sums
            return original(self, part)
        rows, tokens = self.job.number("tile_rows"), self.job.number("block_tokens")
        sums = [
            (node.params[0], total.pitch) for node, total in self.schedule.accumulators.items() if node.op == "outer"
        ]
        sizes = {"progress": rows.like(8 * len(frame.PROGRESS) * plan.MAX_PHASES), "cursors": rows * 8}
        panels = [tokens.at_least(vectors) * pitch for vectors, pitch in sums]
        sizes["block_panels"] = functools.reduce(Value.at_least, panels, tokens.like(0))
        return fence._emit_locate(original(self, part), sizes.get(part, tokens * 8))

    @_wraps(frame.Frame, "entry")
    def _(original, self, buffer, token, row=0):
        address = original(self, buffer, token, row)
        if not fence.apart or buffer.region is Region.ROW:
            return address
        job = self.job
        if buffer.region is Region.TAPE:
            region, count = job.pointer("tape"), job.number("tape_tokens")
        else:
            region = self.scratch(buffer.region)
            count = job.number("tile_rows" if buffer.region is Region.STEP else "block_tokens")
        start = region + (job.number(("capacity", buffer.region)) * buffer.offset + buffer.stagger)
        offset = address.convert("ptrtoint", I64) - start.convert("ptrtoint", I64)
        return fence._emit_locate(start, count * buffer.pitch) + offset

    @_wraps(launch.Kernel, "_add_tape")
    def _(original, self, job, division, workers, tape):
        original(self, job, division, workers, tape)
        job.update({"tape_tokens": workers * self._block_tokens if tape is None else division.tokens})
