"""Emits a stage over a run of consecutive tokens: its passes, and the ops that take whole rows."""

from collections.abc import Callable, Sequence

import torch

from anyrnn._codegen.cpu import fringe, matmul, pointwise
from anyrnn._codegen.cpu.code import F32, F64, VOID, Value, vector
from anyrnn._codegen.cpu.frame import Frame
from anyrnn._codegen.cpu.passes import add_into, emit_pass
from anyrnn._codegen.cpu.schedule import MANY_VECTORS, Pass
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.ops import RUNNING
from anyrnn._compiler.sizes import typical
from anyrnn._compiler.views import dense_strides

# Of a product that is taken from its last columns to its first.
STRIP_PANELS = 8
# So few rows wait for so large a weight. Every other step then begins with what the last one left in the cache.
FEW_ROWS, TO_AND_FRO_BYTES = 3, 384 << 10


def emit_stage(frame: Frame, name: str, first: Value | int, count: Value, done: Sequence[Node] = ()) -> None:
    for item in frame.schedule.stages[name]:
        if isinstance(item, Node) and item in done:
            continue
        if isinstance(item, Pass):
            frame.code.comment(f"{name}: {' '.join(node.op for node in item.nodes) or 'copy'}")
            emit_pass(frame, item, first, count)
        elif name == "loop" and item.op == "matmul" and 4 * item.params[1] * item.params[2] >= TO_AND_FRO_BYTES:
            frame.code.comment("loop: matmul")
            is_odd = ((frame.code.value(first) // count) & 1).ne(0)
            with frame.code.either(is_odd & (count * item.params[0] <= FEW_ROWS)) as (back, onward):
                with back:
                    emit_product(frame, item, first, count, last_first=True)
                with onward:
                    emit_product(frame, item, first, count)
        else:
            frame.code.comment(f"{name}: {item.op}")
            _WHOLE_ROWS[item.op](frame, item, first, count)


def emit_product(frame: Frame, node: Node, first: Value | int, count: Value, last_first: bool = False) -> None:
    code, schedule = frame.code, frame.schedule
    m, k, n = node.params
    result, result_pitch = frame.address(node, first)
    left, left_pitch = frame.address(node.args[0], first)
    packed = frame.job.pointer("panels") + schedule.panels[schedule.weight_of(node)]
    panels, columns = schedule.split_columns(n, k)
    if m == 1 or last_first:
        _by_vector(frame, node, first, count, last_first)
        return
    with code.either(count < m) as (few_tokens, many_tokens):
        with few_tokens, code.loop(count) as token:
            to, rows = result + token * result_pitch, (left + token * left_pitch, 4 * k)
            # A last panel that is partly used spills into the next vector, so it goes first.
            whole = min(panels, n // schedule.lanes)
            done = 4 * whole * schedule.lanes
            if whole < panels:
                code.call(matmul.PRODUCT, VOID, to + done, 4 * n, *rows, packed + done * k, k, 1, m)
            code.call(matmul.PRODUCT, VOID, to, 4 * n, *rows, packed, k, whole, m)
            if columns:
                code.call(f"{fringe.PRODUCT}_{columns}", VOID, to + done, 4 * n, *rows, packed + done * k, k, m)
        with many_tokens:
            _by_vector(frame, node, first, count, last_first)


def _by_vector(frame: Frame, node: Node, first: Value | int, count: Value, last_first: bool) -> None:
    """The first vector of all tokens, then the second, so that what one spills into the next is overwritten."""
    code, schedule = frame.code, frame.schedule
    m, k, n = node.params
    result, result_pitch = frame.address(node, first)
    left, left_pitch = frame.address(node.args[0], first)
    packed = frame.job.pointer("panels") + schedule.panels[schedule.weight_of(node)]
    panels, columns = schedule.split_columns(n, k)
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
    # The depth of each product is either the tokens or the vectors of one.
    vectors, sizes = code.value(node.params[0]), (4 * total.height, 4 * total.width)
    by_token = typical(node.params[0]) >= MANY_VECTORS
    (products, *steps), (depth, *strides) = [(vectors, *sizes), (count, left_pitch, right_pitch)][
        :: -1 if by_token else 1
    ]
    with code.loop(products) as i:
        rows, source = (left + i * steps[0], strides[0]), right + i * steps[1]
        code.call(matmul.PACK, VOID, packed, source, strides[1], 4, depth, total.width, 0, panels)
        code.call(matmul.ADD_OUTER, VOID, result, total.pitch, *rows, packed, depth, panels, total.height)
        if columns:
            done = 4 * (total.width - columns)
            arguments = result + done, total.pitch, *rows, source + done, strides[1], depth, total.height
            code.call(f"{fringe.ADD_OUTER}_{columns}", VOID, *arguments)


def _emit_total(frame: Frame, node: Node, first: Value | int, count: Value) -> None:
    source, pitch = frame.address(node.args[0], first)
    result = frame.scratch("accumulators") + frame.schedule.accumulators[node].offset
    add_into(result, source, node.size, frame.schedule.lanes, count, pitch)


def _address(frame: Frame, node: Node, first: Value | int) -> tuple[Value, int]:
    return (frame.job.pointer(node), 0) if node.kind is Kind.SHARED else frame.address(node, first)


def _emit_indexed(frame: Frame, node: Node, first: Value | int, count: Value) -> None:
    code, width, size = frame.code, node.params[1], node.dtype.itemsize
    addresses = [_address(frame, value, first) for value in (node, *node.args)]
    with code.loop(count) as token:
        result, source, index = (start + token * pitch for start, pitch in addresses)
        if node.op == "put":
            code.clear(result, node.nbytes)
        with code.loop(node.args[1].size) as position:
            here, there = position * (width * size), index[position] * (width * size)
            if node.op == "take":
                code.copy(result + here, source + there, width * size)
            else:
                with code.loop(width * size, step=size) as offset:
                    places = result + (there + offset), source + (here + offset)
                    total = pointwise.apply("add", node.dtype, *(_load(place, node.dtype) for place in places))
                    places[0].store(pointwise.to_memory(total))


def _emit_running(frame: Frame, node: Node, first: Value | int, count: Value) -> None:
    """Floats are combined in float64, as torch does."""
    code, length, inner = frame.code, node.shape[node.params], dense_strides(node.shape)[node.params]
    (result, result_pitch), (source, source_pitch) = (frame.address(value, first) for value in (node, *node.args))
    floats = node.dtype.is_floating_point
    with code.loop(count) as token, code.loop(node.size, step=length * inner) as outer, code.loop(inner) as column:
        total = code.variable(
            code.value(node.op == "cumprod", vector(F64 if floats else pointwise.register_type(node.dtype), 1))
        )
        with code.loop(length) as step:
            offset = (outer + column + step * inner) * node.dtype.itemsize
            value = _load(source + (token * source_pitch + offset), node.dtype)
            value = value.convert("fpext", F64) if floats else value
            total.value = value = pointwise.apply(RUNNING[node.op], node.dtype, total.value, value)
            value = value.convert("fptrunc", F32) if floats else pointwise.to_memory(value)
            (result + (token * result_pitch + offset)).store(value)


def _load(address: Value, dtype: torch.dtype) -> Value:
    return pointwise.from_memory(address.load(vector(pointwise.memory_type(dtype), 1)), dtype)


_WHOLE_ROWS: dict[str, Callable[[Frame, Node, Value | int, Value], None]] = {
    "matmul": emit_product,
    "outer": _emit_outer,
    "total": _emit_total,
    **dict.fromkeys(("take", "put"), _emit_indexed),
    **dict.fromkeys(RUNNING, _emit_running),
}
