"""Emits a pass: vector loops over one shape, for a run of consecutive tokens."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from anyrnn._codegen.cpu import pointwise
from anyrnn._codegen.cpu.code import F32, I32, Code, Type, Value, Variable, vector
from anyrnn._codegen.cpu.frame import Frame
from anyrnn._codegen.cpu.schedule import Buffer, Pass, Region, Schedule, reads
from anyrnn._compiler.ir import Kind, Node, Shape
from anyrnn._compiler.ops import REDUCTIONS
from anyrnn._compiler.sizes import Size, is_multiple, typical
from anyrnn._compiler.views import Strides

# A loop takes this many registers' worth at a time, so that their long chains of dependent ops overlap.
INTERLEAVE, COSTLY_INTERLEAVE = 2, 4


class _Token(NamedTuple):
    number: Value
    row: Value


class _Span(NamedTuple):
    """One vector of a row."""

    position: Value
    is_new: Value | None = None  # which lanes, if an earlier vector has had some, or some lie beyond the row
    inside: Value | None = None  # how many lanes lie within the row, if not all do

    def load(self, address: Value, of: Type) -> Value:
        return address.load(of) if self.inside is None or self.is_new is None else address.load_where(self.is_new, of)

    def store(self, address: Value, value: Value) -> None:
        if self.inside is None or self.is_new is None:
            address.store(value)
        else:
            address.store_where(self.is_new, value)

    def lane(self, number: int) -> Value | int:
        """One beyond the row stands for the last within it."""
        return number if self.inside is None else (self.inside - 1).at_most(number)

    def where_new(self, value: Value, otherwise: Value | int) -> Value:
        return value if self.is_new is None else self.is_new.choose(value, otherwise)


class _Access(NamedTuple):
    start: Value
    pitch: int
    layout: Strides
    dtype: torch.dtype
    by_row: bool = False

    def _places(self, token: _Token, index: list[Value]) -> tuple[Value, int]:
        strides = [stride * self.dtype.itemsize for stride in self.layout.strides]
        offset = (token.row if self.by_row else token.number) * self.pitch + self.layout.offset * self.dtype.itemsize
        return self.start + sum((i * stride for i, stride in zip(index, strides)), offset), strides[-1]

    def load(self, token: _Token, index: list[Value], span: _Span, lanes: int) -> Value:
        address, stride = self._places(token, index)
        element = pointwise.memory_type(self.dtype)
        if stride == self.dtype.itemsize:
            loaded = span.load(address, vector(element, lanes))
        elif stride == 0:
            loaded = address.load(element).splat(lanes)
        else:
            loaded = address.code.vector([(address + span.lane(lane) * stride).load(element) for lane in range(lanes)])
        return pointwise.from_memory(loaded, self.dtype)

    def store(self, token: _Token, index: list[Value], span: _Span, value: Value) -> None:
        address, stride = self._places(token, index)
        value = pointwise.to_memory(value)
        if stride == self.dtype.itemsize:
            span.store(address, value)
        else:
            for lane in range(value.lanes)[:: 1 if span.inside is None else -1]:
                (address + span.lane(lane) * stride).store(value.lane(lane))


def _loop_lanes(size: int, lanes: int, most: int) -> int:
    """The widest vector, up to `most` registers, that fits in `size` and adds no work."""
    if isinstance(size, Size):
        widths = [n * lanes for n in (1, 2, 4, 8) if n <= most]
        return max([lanes, *(width for width in widths if is_multiple(size, width) or 8 * width <= typical(size))])
    if size < lanes:
        return 1 << size.bit_length() - 1
    registers = math.ceil(size / lanes)
    return lanes * max(n for n in (1, 2, 4, 8) if n <= most and registers % n == 0 and n * lanes <= size)


def _spans(code: Code, size: int, lanes: int) -> Iterator[_Span]:
    """A loop over a row. The last vector is moved back to end with the row, so no access leaves it.

    Computing an element twice is harmless, except to a sum. A row of a run-time size may be shorter than a vector,
    so it ends with a masked one, for which the loop's body is emitted again.
    """
    if is_multiple(size, lanes):
        with code.loop(size, step=lanes) as position:
            yield _Span(position)
    elif isinstance(size, Size):
        whole = code.value(size) & -lanes
        with code.loop(whole, step=lanes) as position:
            yield _Span(position)
        count = code.value(size) - whole
        with code.when(count.ne(0)):
            yield _Span(whole, code.lane_numbers(lanes) < count.convert("trunc", I32).splat(lanes), count)
    else:
        with code.loop(size, step=lanes) as position:
            moved = position.at_most(size - lanes)
            yield _Span(moved, code.lane_numbers(lanes) >= (position - moved).convert("trunc", I32).splat(lanes))


def emit_pass(frame: Frame, item: Pass, first: Value | int, count: Value) -> None:
    schedule = frame.schedule

    def access(buffer: Buffer, layout: Strides, node: Node) -> _Access:
        return _Access(frame.entry(buffer, first), buffer.pitch, layout, node.dtype, buffer.region is Region.ROW)

    loads = {}
    for node in reads(item):
        if node.op != "const" and node.kind is Kind.SHARED:
            source, layout = schedule.shared_operand(node)
            loads[node] = _Access(frame.job.pointer(source), 0, layout, node.dtype)
        elif node.op != "const":
            loads[node] = access(schedule.buffers[schedule.base(node)], schedule.layout(node), node)
    stores = [access(to, layout, value) for value, to, layout, _ in item.stores]
    reduced = {
        node: access(schedule.buffers[node], _without_axis(item.shape, node.params), node)
        for node in item.nodes
        if node.op in REDUCTIONS
    }
    accesses = [*loads.values(), *stores, *reduced.values()]
    given = {"count": count}
    if any(access.by_row for access in accesses):
        given["rows"] = frame.scratch("block_rows") + first * 8
    if any(node.op == "checked" for node in item.nodes):
        given["failed"] = frame.job.pointer("report") + 8
    with frame.code.apart([*given.values(), *(access.start for access in accesses)]) as code:
        inside = iter(code.parameters)
        given = {name: next(inside) for name in given}
        loads = {node: access._replace(start=next(inside)) for node, access in loads.items()}
        stores = [access._replace(start=next(inside)) for access in stores]
        reduced = {node: access._replace(start=next(inside)) for node, access in reduced.items()}
        _Loops(schedule, item, given, loads, stores, reduced).emit()


def _without_axis(shape: Shape, axis: int) -> Strides:
    """Of a reduction's result, as it is indexed in the pass."""
    return Strides.dense((*shape[:axis], 1, *shape[axis + 1 :]))


@dataclass
class _Loops:
    schedule: Schedule
    item: Pass
    given: dict[str, Value]
    loads: dict[Node, _Access]
    stores: list[_Access]
    reduced: dict[Node, _Access]

    def _flatten(self) -> Shape:
        shape, accesses = self.item.shape, [*self.loads.values(), *self.stores]
        if shape and (self.reduced or not all(access.layout.is_dense for access in accesses)):
            return shape
        shape = (math.prod(shape),)
        flat = [access._replace(layout=Strides.dense(shape, access.layout.offset)) for access in accesses]
        self.loads, self.stores = dict(zip(self.loads, flat)), flat[len(self.loads) :]
        return shape

    def _constant(self, value: float, dtype: torch.dtype) -> Value:
        return self._code.value(value, vector(pointwise.register_type(dtype), self._lanes))

    def emit(self) -> None:
        code = self._code = self.given["count"].code
        shape, axis = self._flatten(), self.item.axis
        down = axis is not None and axis < len(shape) - 1
        interleave = COSTLY_INTERLEAVE if self.item.costly or down else INTERLEAVE
        self._lanes = _loop_lanes(shape[-1], self.schedule.lanes, interleave)
        is_long = not isinstance(shape[-1], Size) and shape[-1] >= interleave * self.schedule.lanes
        if down and is_long and not self.item.costly:
            self._lanes = interleave * self.schedule.lanes  # each sum waits on itself, so a partly used vector is free
        with code.loop(self.given["count"]) as number:
            token = _Token(number, self.given["rows"][number] if "rows" in self.given else number)
            if axis is not None and down:
                self._down_columns(token, shape, axis)
            else:
                self._along_rows(token, shape)

    def _start_reductions(self) -> dict[Node, Variable]:
        return {node: self._code.variable(self._constant(neutral(node), node.dtype)) for node in self.reduced}

    def _along_rows(self, token: _Token, shape: Shape) -> None:
        with self._code.loops(shape[:-1]) as outer:
            partial = self._start_reductions()
            for span in _spans(self._code, shape[-1], self._lanes):
                self._compute(token, [*outer, span.position], span, partial, along_row=True)
            for node, access in self.reduced.items():
                combine = functools.partial(pointwise.apply, REDUCTIONS[node.op], node.dtype)
                access.store(token, outer, _Span(token.number), partial[node].value.across_lanes(combine))

    def _down_columns(self, token: _Token, shape: Shape, axis: int) -> None:
        """Each lane has a result of its own."""
        code, others = self._code, (*shape[:axis], 1, *shape[axis + 1 : -1])
        with code.loops(others) as outer:
            for span in _spans(code, shape[-1], self._lanes):
                partial = self._start_reductions()
                with code.loop(shape[axis]) as depth:
                    index = [*outer[:axis], depth, *outer[axis + 1 :], span.position]
                    self._compute(token, index, span, partial, along_row=False)
                for node, access in self.reduced.items():
                    access.store(token, [*outer, span.position], span, partial[node].value)

    def _compute(
        self, token: _Token, index: list[Value], span: _Span, partial: dict[Node, Variable], along_row: bool
    ) -> None:
        values = {node: self._constant(node.params, node.dtype) for node in reads(self.item) if node.op == "const"}

        def value_of(node: Node) -> Value:
            if node not in values:
                values[node] = self.loads[node].load(token, index, span, self._lanes)
            return values[node]

        for node in self.item.nodes:
            args = [value_of(arg) for arg in node.args]
            if node.op in REDUCTIONS:
                total = reduce(node, partial[node].value, args)
                partial[node].value = span.where_new(total, partial[node].value) if along_row else total
            elif node.op == "const":
                values[node] = self._constant(node.params, node.dtype)
            elif node.op == "cast":
                values[node] = pointwise.cast(args[0], node.args[0].dtype, node.dtype)
            elif node.op == "checked":
                with self._code.when(span.where_new(~args[0], 0).any()):
                    self.given["failed"][0] = self.schedule.checks.index(node) + 1
                values[node] = args[0].choose(args[1], node.params.harmless)
            else:
                values[node] = pointwise.apply(node.op, node.args[-1].dtype, *args)
        for store, access in zip(self.item.stores, self.stores):
            value = value_of(store.value)
            if store.adds:
                value = access.load(token, index, span, self._lanes) + span.where_new(value, 0)
            access.store(token, index, span, value)


def reduce(node: Node, total: Value, args: list[Value]) -> Value:
    if node.op == "dot" and total.is_float:
        return args[0].fma(args[1], total)
    term = pointwise.apply("mul", node.dtype, *args) if node.op == "dot" else args[0]
    return pointwise.apply(REDUCTIONS[node.op], node.dtype, total, term)


def neutral(reduction: Node) -> float:
    if reduction.op in ("sum", "dot"):
        return 0
    if reduction.dtype is torch.bool:
        return reduction.op == "amin"
    if reduction.dtype.is_floating_point:
        return math.inf if reduction.op == "amin" else -math.inf
    return torch.iinfo(reduction.dtype).max if reduction.op == "amin" else torch.iinfo(reduction.dtype).min


def spill(total: Value, partial: Value, size: int, lanes: int) -> None:
    """Adds `size` floats to `total`, and leaves in `partial` what that rounds off, as in Kahan's summation."""
    register = vector(F32, _loop_lanes(size, lanes, 1))
    with total.code.apart([total, partial]) as code:
        for span in _spans(code, size, register.count):
            places = [start + span.position * 4 for start in code.parameters]
            old, term = (span.load(place, register) for place in places)
            new = old + term
            span.store(places[0], new)
            span.store(places[1], (new - new).eq(0).choose(term - (new - old), 0))  # infinity has no rounding error


def add_into(
    result: Value, source: Value, size: int, lanes: int, count: Value | int = 1, pitch: Value | int = 0
) -> None:
    """Adds `count` rows of `size` floats to the row at `result`."""
    code = result.code
    register = vector(F32, _loop_lanes(size, lanes, 8))
    for span in _spans(code, size, register.count):
        total = code.variable(code.value(0, register))
        with code.loop(count) as token:
            total.value += span.load(source + (token * pitch + span.position * 4), register)
        place = result + span.position * 4
        span.store(place, span.load(place, register) + span.where_new(total.value, 0))
