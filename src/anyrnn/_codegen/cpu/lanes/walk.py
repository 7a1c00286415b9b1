"""Emits the walk of a worker over its items: chunk by chunk, tile by tile, and run by run.

A *band* is the rows that a tile has in its lanes, or else one row. An *item* is some tiles of a band, through all of
time. A row of `n` steps has `n + 1` *positions*, each with the record of the flags that act there. A *run* is steps
with no flag between them, in which no row ends.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from anyrnn._batch.layout import DETACH, START
from anyrnn._codegen.cpu import flush, pointwise
from anyrnn._codegen.cpu.code import I64, POINTER, Code, Value, new_module, vector
from anyrnn._codegen.cpu.frame import Job, JobLayout
from anyrnn._codegen.cpu.lanes.moves import ADD, ADD_WIDE, READ, WRITE, Lanes, clear, move
from anyrnn._codegen.cpu.lanes.tile import Tile
from anyrnn._codegen.cpu.walk import FLAG_BITS, advance
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.slices import Port

RECORD, RUN = "record", "run"
# The fields of an item. Those that add to the same results have copies of their own, which `copies` number.
ITEM = (
    "first_row",
    "rows",
    "band",
    "first_chunk",
    "first_group",
    "end_group",
    "first_tile",
    "end_tile",
    "lane_copy",
    "copy",
)


def emit_kernel(tile: Tile, backward: bool, flushes: bool) -> tuple[Any, JobLayout]:
    """Functions of `(first worker, end, job)`."""
    module, layout = new_module(), JobLayout()
    for name in (RECORD, RUN):
        code = Code(module, name, [I64, I64, POINTER])
        first, end, address = code.parameters
        address.raw.add_attribute("noalias")
        job = Job(layout, address)
        if name == RECORD:
            _record(code, job)
        else:
            with (
                code.loop(end, first) as worker,
                code.loop(job.pointer("bounds")[worker + 1], job.pointer("bounds")[worker]) as at,
            ):
                _Walk(tile, job, worker, job.pointer("items") + at * (8 * len(ITEM)), backward, flushes).emit()
        code.finish()
    return module, layout


def _record(code: Code, job: Job) -> None:
    cursor = code.reserve(I64)
    with code.loop(job.number("row_count")) as row:
        cursor.store(0)
        with code.loop(job.pointer("counts")[row] + 1) as position:
            job.pointer("records")[job.pointer("first_records")[row] + position] = advance(job, row, cursor)


class _Walk:
    def __init__(self, tile: Tile, job: Job, worker: Value, item: Value, backward: bool, flushes: bool) -> None:
        self._tile, self._job, self._code, self._worker = tile, job, worker.code, worker
        self._backward, self._flushes, self._sizes = backward, flushes, tile.sliced.sizes
        self._item = {name: item[at] for at, name in enumerate(ITEM)}
        self._scratch = job.pointer("scratch") + worker * tile.scratch_bytes
        self._edges = self._scratch + tile.places["edges"]
        self._rows = job.pointer("rows") + self._item["first_row"] * 8
        self._has_records = job.number("records").ne(0)
        # One row waits for each op, and meanwhile has time to read and write its sequences.
        self._in_place = self._code.value(0).ne(0) if self._sizes else self._item["rows"].eq(1) & ~self._has_records

    def emit(self) -> None:
        code, job, tile, item = self._code, self._job, self._tile, self._item
        longest = job.pointer("counts")[self._rows[0]]
        first, end = job.number("first_chunk"), job.number("end_chunk").at_most(longest // tile.chunk + 1)
        groups, lane_tiles = tile.tiles
        if not self._sizes:  # or idle lanes might compute on subnormal numbers
            code.clear(self._scratch, tile.places["spare"])
        with code.loop(end - first) as passed:
            chunk = end - 1 - passed if self._backward else first + passed
            self._begin = chunk * tile.chunk
            self._steps = (longest - self._begin).at_most(tile.chunk)
            self._find_runs()
            with (
                code.loop(item["end_group"], item["first_group"]) as group,
                code.loop(item["end_tile"], item["first_tile"]) as at,
            ):
                self._place(group, at)
                number = group * lane_tiles + at
                slot = job.pointer("carry") + (item["band"] * (groups * lane_tiles) + number) * tile.carry_bytes
                kept = ((item["first_chunk"] + chunk) * (groups * lane_tiles) + number) * (
                    tile.state_bytes if self._backward else tile.carry_bytes
                )
                self._read()
                (self._back if self._backward else self._forth)(slot, job.pointer("tape") + kept)
                with code.when(~self._in_place):
                    self._write()

    def _place(self, group: Value, lane_tile: Value) -> None:
        """The last tile is moved back to end with its axis, so no access leaves that."""
        lanes, self._coordinates = self._tile.vectors.lanes, []
        self._lanes, self._skipped = Lanes(lanes, 1, 0), None
        if self._sizes:
            first = (lane_tile * lanes).at_most(self._sizes[0] - lanes)
            self._skipped = lane_tile * lanes - first if self._tile.is_masked else None
            self._lanes, self._coordinates = Lanes(lanes, lanes, 0, self._skipped), [first]
        for size in self._sizes[1:]:
            self._coordinates.append(group - group // size * size)
            group = group // size

    @contextlib.contextmanager
    def _members(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each row of the band: its lane, its number, and how many of its steps are left as the chunk begins."""
        with (
            contextlib.nullcontext(self._code.value(0)) if self._sizes else self._code.loop(self._item["rows"]) as lane
        ):
            yield lane, self._rows[lane], self._job.pointer("counts")[self._rows[lane]] - self._begin

    def _record(self, row: Value, step: Value) -> Value:
        return self._job.pointer("records")[self._job.pointer("first_records")[row] + self._begin + step]

    def _flags(self, row: Value, step: Value) -> Value:
        flags = self._code.variable(0)
        with self._code.when(self._has_records):
            flags.value = self._record(row, step) & (START | DETACH)
        return flags.value

    def _find_runs(self) -> None:
        """The last chunk ends with a run of no steps, for the last position."""
        code, edges, chunk = self._code, self._edges, self._tile.chunk
        runs, step = code.variable(0), code.variable(0)
        with code.repeat() as only_while:
            here = step.value
            edges[runs.value], following = here, code.variable(chunk)
            runs.value += 1
            with self._members() as (_, row, left):
                with code.when(left > here):
                    following.value = following.value.at_most(left)
                with code.when(self._has_records):
                    later = code.variable(here + 1)
                    with code.repeat() as search_while:
                        search_while(later.value < following.value.at_most(left))
                        with code.when((self._record(row, later.value) & (START | DETACH)).ne(0)):
                            following.value = later.value
                        later.value += 1
            step.value = following.value
            only_while((here < self._steps) & (step.value < chunk))
        self._runs = runs.value
        edges[self._runs] = self._steps

    def _move(self, how: str, node: Node, port: Port, inside: Value, outside: Value) -> None:
        size = 8 if how == ADD_WIDE else node.dtype.itemsize
        outside += sum((at * (stride * size) for at, stride in zip(self._coordinates, port.strides)), 0)
        move(how, node, port, inside, outside, self._lanes._replace(stride=port.strides[0] if port.strides else 0))

    def _move_carry(self, how: str, role: str, key: str, slot: Value, lane: Value, row: Value) -> None:
        """A tensor that is not given stands for zeros, and nothing is written to it."""
        for position, (node, _, port) in getattr(self._tile.sliced, role).items():
            inside = slot + (lane * node.dtype.itemsize + getattr(self._tile, role)[position])
            outside = self._job.row((key, position), row)
            with self._code.either(self._job.has((key, position))) as (given, missing):
                with given:
                    self._move(how, node, port, inside, outside)
                with missing:
                    if how == READ:
                        clear(node, inside, self._lanes)

    def _start(self, role: str, slot: Value, step: Value) -> None:
        code = self._code
        with self._members() as (lane, row, left), code.when(step <= left):
            is_start = (self._flags(row, step) & START).ne(0)
            with code.when(is_start):
                self._move_carry(READ, role, "initial", slot, lane, row)

    def _valid(self, step: Value) -> tuple[Value, Value]:
        code = self._code
        if self._sizes:
            return code.value(0) if self._skipped is None else self._skipped, code.value(self._lanes.pitch)
        going = code.variable(0)
        with self._members() as (_, _, left):
            going.value += (left > step).choose(1, 0)
        return code.value(0), going.value

    def _run(self, slot: Value, states: Value, first: Value, end: Value) -> None:
        tile, job, row = self._tile, self._job, self._rows[0]
        run = functools.partial(tile.run, self._scratch, slot, states, first, end, self._valid(first), self._backward)
        with self._code.when(~self._in_place):
            run({})
        if self._sizes:
            return
        with self._code.when(self._in_place):
            streams, reads = {}, {node: ("read", at) for at, node in enumerate(tile.reads)}
            for place in tile.ports:
                origin, stride = self._origin(key := reads.get(place, place), row)
                is_given = job.has(key)
                streams[place] = is_given.choose(origin, self._scratch + tile.places[place]), is_given.choose(stride, 0)
            run(streams)

    def _origin(self, key: Any, row: Value) -> tuple[Value, Value]:
        """Without records: where a sequence has the chunk's first step, and the stride to the next."""
        job, stride = self._job, self._job.time_stride(key)
        is_reversed = job.number("reverse").ne(0)
        first = is_reversed.choose(job.pointer("counts")[row] - 1 - self._begin, self._begin)
        return job.row(key, row) + first * stride, is_reversed.choose(-stride, stride)

    def _forth(self, slot: Value, checkpoint: Value) -> None:
        code, tile = self._code, self._tile
        with code.when(self._begin.eq(0)):
            if not self._sizes:
                code.clear(slot, tile.carry_bytes)
            with self._members() as (lane, row, _):
                self._move_carry(READ, "carry", "first_carry", slot, lane, row)
        with code.when(self._job.number("tape").ne(0) & (self._steps > 0)):
            code.copy(checkpoint, slot, tile.carry_bytes)
        with code.loop(self._runs) as run:
            first, end = self._edges[run], self._edges[run + 1]
            self._start("carry", slot, first)
            with self._members() as (lane, row, left), code.when(left.eq(first)):
                self._move_carry(WRITE, "carry", "last_carry", slot, lane, row)
            self._run(slot, slot, first, end)

    def _back(self, slot: Value, checkpoint: Value) -> None:
        code, tile = self._code, self._tile
        states = self._scratch + tile.places["states"]
        if tile.again:
            with code.loop(self._runs) as run, code.when(self._edges[run] < self._edges[run + 1]):
                first, own = self._edges[run], states + run * tile.state_bytes
                here = own + first * tile.state_bytes
                code.copy(here, run.eq(0).choose(checkpoint, here + -tile.state_bytes), tile.state_bytes)
                self._start("state", here, first)
                tile.run_again(self._scratch, own, first, self._edges[run + 1])
        for node in tile.totals:
            code.clear(self._scratch + tile.places["buffer", node], tile.vectors.bytes_of(node))
        if not self._sizes:
            with code.when(self._steps < tile.chunk):
                code.clear(slot, tile.carry_bytes)
        with code.loop(self._runs) as passed:
            run = self._runs - 1 - passed
            first, end = self._edges[run], self._edges[run + 1]
            with flush.flushing(code) if self._flushes else contextlib.nullcontext():
                self._run(slot, states + run * tile.state_bytes, first, end)
            with self._members() as (lane, row, left), code.when(first <= left):
                self._pass_back(slot, lane, row, first, left)
        with self._members() as (lane, _, _):
            for at, (node, port) in enumerate(tile.sliced.totals):
                inside = self._scratch + (lane * 4 + tile.places["buffer", node])
                total = self._job.pointer(("total", at)) + self._worker * (8 * sum(tile.total_sizes))
                self._move(ADD_WIDE, node, port, inside, total)

    def _pass_back(self, slot: Value, lane: Value, row: Value, step: Value, left: Value) -> None:
        code, flags = self._code, self._flags(row, step)
        with code.when(left.eq(step)):
            self._move_carry(READ, "carry", "first_carry", slot, lane, row)
        with code.when(flags.eq(START)):
            self._move_carry(ADD_WIDE, "carry", "initial_grads", slot, lane, row)
        with code.when(flags.ne(0)):
            for position, (node, _, _) in self._tile.sliced.carry.items():
                clear(node, slot + (lane * node.dtype.itemsize + self._tile.carry[position]), self._lanes)
        with code.when((self._begin + step).eq(0)):
            self._move_carry(WRITE, "carry", "last_carry", slot, lane, row)

    def _read(self) -> None:
        tile = self._tile
        for at, (node, port) in enumerate(tile.reads.items()):
            if port.base.kind is Kind.SHARED:
                self._move(READ, node, port, self._scratch + tile.places[node], self._job.pointer(("read", at)))
            else:
                with self._code.when(~self._in_place | (tile.again is not None)):
                    self._move_steps(READ, node, port, node, ("read", at), 0)

    def _write(self) -> None:
        for at, (node, port) in enumerate(self._tile.sliced.outputs):
            copy = self._item["lane_copy" if port.partial == {0} else "copy"] * self._job.number(("copy", at))
            with self._code.when(self._job.has(("output", at))):
                self._move_steps(ADD if port.partial else WRITE, node, port, ("output", at), ("output", at), copy)

    def _move_steps(self, how: str, node: Node, port: Port, place: Any, key: Any, shift: Value | int) -> None:
        code, job, tile = self._code, self._job, self._tile
        start, pitch, size = self._scratch + tile.places[place], tile.pitches[place], node.dtype.itemsize

        def each_step(steps: Value, inside: Value, row: Value, act: Callable[[Value, Value], None]) -> None:
            stride, outside = job.time_stride(key), job.row(key, row) + shift
            with code.when(~self._has_records):
                origin, signed = self._origin(key, row)
                with code.loop(steps) as passed:
                    step = steps - 1 - passed if self._backward else passed  # as chunks go, for the prefetcher
                    act(inside + step * pitch, origin + (step * signed + shift))
            with code.when(self._has_records), code.loop(steps) as step:
                act(inside + step * pitch, outside + (self._record(row, step) >> FLAG_BITS) * stride)

        def one_lane(inside: Value, outside: Value) -> None:
            self._move(how, node, port, inside, outside)

        def all_lanes(inside: Value, outside: Value) -> None:
            source, target = (outside, inside) if how == READ else (inside, outside)
            target.store(source.load(vector(pointwise.memory_type(node.dtype), tile.vectors.lanes)))

        are_adjacent = code.value(0).ne(0)
        if not self._sizes and port.base.size == 1:
            are_adjacent = (
                job.number("is_full").ne(0) & self._item["rows"].eq(tile.vectors.lanes) & job.row_stride(key).eq(size)
            )
            with code.when(are_adjacent):
                each_step(self._steps, start, self._rows[0], all_lanes)
        with code.when(~are_adjacent), self._members() as (lane, row, left):
            each_step(left.at_most(self._steps), start + lane * size, row, one_lane)
