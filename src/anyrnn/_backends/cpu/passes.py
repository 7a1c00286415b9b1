"""Emits a stage: its passes, products and sums, over a run of consecutive tokens."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from anyrnn._backends.cpu import fringe, matmul, pointwise
from anyrnn._backends.cpu.code import F32, I32, VOID, Code, Value, vector
from anyrnn._backends.cpu.frame import Frame
from anyrnn._backends.cpu.schedule import Pass, reads
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.ops import REDUCTIONS
from anyrnn._compiler.views import Layout

# A loop takes this many registers' worth at a time, so that their long chains of dependent ops overlap.
INTERLEAVE, COSTLY_INTERLEAVE = 2, 4
# Of a product that is taken from its last columns to its first.
STRIP_PANELS = 8


def emit_stage(frame: Frame, name: str, first: Value | int, count: Value, done: Sequence[Node] = ()) -> None:
    for item in frame.schedule.stages[name]:
        if isinstance(item, Node) and item in done:
            continue
        if isinstance(item, Pass):
            frame.code.comment(f"{name}: {' '.join(node.op for node in item.nodes) or 'copy'}")
            _emit_pass(frame, item, first, count)
        else:
            frame.code.comment(f"{name}: {item.op}")
            {"matmul": emit_product, "outer": _emit_outer, "total": _emit_total}[item.op](frame, item, first, count)


class _Access(NamedTuple):
    start: Value
    pitch: int
    layout: Layout
    dtype: torch.dtype

    def _places(self, token: Value, index: list[Value]) -> tuple[Value, int]:
        strides = [stride * self.dtype.itemsize for stride in self.layout.strides]
        offset = token * self.pitch + self.layout.offset * self.dtype.itemsize
        return self.start + sum((i * stride for i, stride in zip(index, strides)), offset), strides[-1]

    def load(self, token: Value, index: list[Value], lanes: int) -> Value:
        address, stride = self._places(token, index)
        element = pointwise.memory_type(self.dtype)
        if stride == self.dtype.itemsize:
            loaded = address.load(vector(element, lanes))
        elif stride == 0:
            loaded = address.load(element).splat(lanes)
        else:
            loaded = address.code.vector([(address + lane * stride).load(element) for lane in range(lanes)])
        return pointwise.from_memory(loaded, self.dtype)

    def store(self, token: Value, index: list[Value], value: Value) -> None:
        address, stride = self._places(token, index)
        value = pointwise.to_memory(value)
        if stride == self.dtype.itemsize:
            address.store(value)
        else:
            for lane in range(value.lanes):
                (address + lane * stride).store(value.lane(lane))


def _loop_lanes(size: int, lanes: int, most: int) -> int:
    """The widest vector, up to `most` registers, that fits in `size` and adds no work."""
    if size < lanes:
        return 1 << size.bit_length() - 1
    registers = math.ceil(size / lanes)
    return lanes * max(n for n in (1, 2, 4, 8) if n <= most and registers % n == 0 and n * lanes <= size)


@contextmanager
def _vector_loop(code: Code, size: int, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Gives each vector's position. The last is moved back to end with the row, so no access leaves it.

    Computing an element twice is harmless, except to a sum: for those, also gives which lanes are new.
    """
    with code.loop(size, step=lanes) as position:
        if size % lanes == 0:
            yield position, None
        else:
            moved = position.at_most(size - lanes)
            yield moved, code.lane_numbers(lanes) >= (position - moved).convert("trunc", I32).splat(lanes)


def _emit_pass(frame: Frame, item: Pass, first: Value | int, count: Value) -> None:
    schedule = frame.schedule
    loads = {}
    for node in reads(item):
        if node.op != "const" and node.kind is Kind.SHARED:
            source, layout = schedule.shared_operand(node)
            loads[node] = _Access(frame.job.pointer(source), 0, layout, node.dtype)
        elif node.op != "const":
            buffer = schedule.buffers[schedule.base(node)]
            loads[node] = _Access(frame.entry(buffer, first), buffer.pitch, schedule.layout(node), node.dtype)
    stores = [_Access(frame.entry(to, first), to.pitch, layout, value.dtype) for value, to, layout in item.stores]
    reduced = {
        node: _Access(*frame.address(node, first), Layout.dense((*node.shape, 1)), node.dtype)
        for node in item.nodes
        if node.op in REDUCTIONS
    }
    with frame.code.apart([count, *(access.start for access in [*loads.values(), *stores, *reduced.values()])]) as code:
        count, *starts = code.parameters
        inside = iter(starts)
        loads = {node: access._replace(start=next(inside)) for node, access in loads.items()}
        stores = [access._replace(start=next(inside)) for access in stores]
        reduced = {node: access._replace(start=next(inside)) for node, access in reduced.items()}
        _emit_loops(item, count, loads, stores, reduced, schedule.lanes)


def _emit_loops(
    item: Pass,
    count: Value,
    loads: dict[Node, _Access],
    stores: list[_Access],
    reduced: dict[Node, _Access],
    register: int,
) -> None:
    code = count.code
    shape = item.shape
    if not shape or (not reduced and all(access.layout.is_dense for access in [*loads.values(), *stores])):
        shape = (math.prod(shape),)
        loads = {
            node: access._replace(layout=Layout.dense(shape, access.layout.offset)) for node, access in loads.items()
        }
        stores = [access._replace(layout=Layout.dense(shape, access.layout.offset)) for access in stores]
    lanes = _loop_lanes(shape[-1], register, COSTLY_INTERLEAVE if item.costly else INTERLEAVE)

    def constant(value: float, dtype: torch.dtype) -> Value:
        return code.value(value, vector(pointwise.register_type(dtype), lanes))

    with code.loop(count) as token, code.loops(shape[:-1]) as outer:
        partial = {node: code.variable(constant(_neutral(node), node.dtype)) for node in reduced}
        with _vector_loop(code, shape[-1], lanes) as (position, is_new):
            index = [*outer, position]
            values = {node: constant(node.params, node.dtype) for node in reads(item) if node.op == "const"}

            def value_of(node: Node) -> Value:
                if node not in values:
                    values[node] = loads[node].load(token, index, lanes)
                return values[node]

            for node in item.nodes:
                args = [value_of(arg) for arg in node.args]
                if node.op in REDUCTIONS:
                    term = is_new.choose(args[0], 0) if node.op == "sum" and is_new is not None else args[0]
                    partial[node].value = pointwise.apply(REDUCTIONS[node.op], node.dtype, partial[node].value, term)
                elif node.op == "const":
                    values[node] = constant(node.params, node.dtype)
                elif node.op == "cast":
                    values[node] = pointwise.cast(args[0], node.args[0].dtype, node.dtype)
                else:
                    values[node] = pointwise.apply(node.op, node.args[-1].dtype, *args)
            for store, access in zip(item.stores, stores):
                access.store(token, index, value_of(store.value))
        for node, access in reduced.items():
            combine = functools.partial(pointwise.apply, REDUCTIONS[node.op], node.dtype)
            access.store(token, outer, partial[node].value.across_lanes(combine))


def _neutral(reduction: Node) -> float:
    if reduction.op == "sum":
        return 0
    if reduction.dtype is torch.bool:
        return reduction.op == "amin"
    if reduction.dtype.is_floating_point:
        return math.inf if reduction.op == "amin" else -math.inf
    return torch.iinfo(reduction.dtype).max if reduction.op == "amin" else torch.iinfo(reduction.dtype).min


def emit_product(frame: Frame, node: Node, first: Value | int, count: Value, last_first: bool = False) -> None:
    code, schedule = frame.code, frame.schedule
    m, k, n = node.params
    result, result_pitch = frame.address(node, first)
    left, left_pitch = frame.address(node.args[0], first)
    packed = frame.job.pointer("panels") + schedule.panels[schedule.weight_of(node)]
    panels, columns = schedule.split_columns(n, k)
    # In rising order, so that what one row's last vector spills into the next is overwritten.
    with code.loop(m) as i:
        to, rows = result + i * (4 * n), (left + i * (4 * k), left_pitch)
        if last_first:
            with code.loop(panels, step=STRIP_PANELS) as passed:
                end = panels - passed
                start = (end - STRIP_PANELS).at_least(0)
                done = start * (4 * schedule.lanes)
                code.call(
                    matmul.PRODUCT, VOID, to + done, result_pitch, *rows, packed + done * k, k, end - start, count
                )
        else:
            code.call(matmul.PRODUCT, VOID, to, result_pitch, *rows, packed, k, panels, count)
        if columns:
            edge = 4 * (n - columns)
            code.call(f"{fringe.PRODUCT}_{columns}", VOID, to + edge, result_pitch, *rows, packed + edge * k, k, count)


def _emit_outer(frame: Frame, node: Node, first: Value | int, count: Value) -> None:
    code, total = frame.code, frame.schedule.accumulators[node]
    factors = [frame.address(arg, first) for arg in node.args]
    (left, left_pitch), (right, right_pitch) = reversed(factors) if total.transposed else factors
    result, packed = frame.scratch("accumulators") + total.offset, frame.scratch("block_panels")
    panels, columns = frame.schedule.split_columns(total.width, total.height)
    with code.loop(node.params[0]) as i:
        rows, source = (left + i * (4 * total.height), left_pitch), right + i * (4 * total.width)
        code.call(matmul.PACK, VOID, packed, source, right_pitch, 4, count, total.width, 0, panels)
        code.call(matmul.ADD_OUTER, VOID, result, total.pitch, *rows, packed, count, panels, total.height)
        if columns:
            done = 4 * (total.width - columns)
            arguments = result + done, total.pitch, *rows, source + done, right_pitch, count, total.height
            code.call(f"{fringe.ADD_OUTER}_{columns}", VOID, *arguments)


def _emit_total(frame: Frame, node: Node, first: Value | int, count: Value) -> None:
    source, pitch = frame.address(node.args[0], first)
    result = frame.scratch("accumulators") + frame.schedule.accumulators[node].offset
    add_into(result, source, node.size, frame.schedule.lanes, count, pitch)


def add_into(
    result: Value, source: Value, size: int, lanes: int, count: Value | int = 1, pitch: Value | int = 0
) -> None:
    """Adds `count` rows of `size` floats to the row at `result`."""
    code = result.code
    register = vector(F32, _loop_lanes(size, lanes, 8))
    with _vector_loop(code, size, register.count) as (position, is_new):
        total = code.variable(code.value(0, register))
        with code.loop(count) as token:
            total.value += (source + (token * pitch + position * 4)).load(register)
        place = result + position * 4
        place.store(place.load(register) + (total.value if is_new is None else is_new.choose(total.value, 0)))
