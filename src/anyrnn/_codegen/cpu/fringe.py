"""The last one to three columns of a product, which would fill only a little of a panel.

Their vectors run along another dimension: the depth in a product, and the height in a sum of outer products.
"""

from typing import Any

from anyrnn._codegen.cpu.code import F32, I32, I64, POINTER, Code, vector
from anyrnn._codegen.cpu.schedule import MAX_FRINGE

PACK, PRODUCT, ADD_OUTER = "anyrnn_fringe_pack", "anyrnn_fringe_product", "anyrnn_fringe_outer"

# Rows of a product, or vectors of a sum, that are in registers at once.
TILE = 4


def emit_routines(module: Any, lanes: int) -> None:
    _emit_pack(module)
    for columns in range(1, MAX_FRINGE + 1):
        _emit_product(module, lanes, columns)
        _emit_outer(module, lanes, columns)


def _emit_pack(module: Any) -> None:
    """Lays the columns end to end."""
    code = Code(module, PACK, [POINTER, POINTER, I64, I64, I64, I64])
    packed, source, down, across, depth, columns = code.parameters
    with code.loop(columns) as column, code.loop(depth) as k:
        (packed + (column * depth + k) * 4).store((source + (k * down + column * across)).load(F32))
    code.finish()


def _emit_product(module: Any, lanes: int, columns: int) -> None:
    """`result = left @ right`, for a depth of at least one vector."""
    code = Code(module, f"{PRODUCT}_{columns}", [POINTER, I64, POINTER, I64, POINTER, I64, I64])
    result, result_stride, left, left_stride, packed, depth, rows = code.parameters
    register = vector(F32, lanes)
    with code.loop(rows, step=TILE) as first:
        band = [(first + i).at_most(rows - 1) for i in range(TILE)]
        sums = [[code.variable(code.value(0, register)) for _ in range(columns)] for _ in band]
        # The first vector gives what the whole ones behind it leave over.
        odd = depth & (lanes - 1)
        counted = code.lane_numbers(lanes) < odd.convert("trunc", I32).splat(lanes)
        for row, row_sums in zip(band, sums):
            for j, total in enumerate(row_sums):
                product = (left + row * left_stride).load(register) * (packed + depth * (4 * j)).load(register)
                total.value = counted.choose(product, 0)
        starts = [left + row * left_stride for row in band]
        with code.loop(depth * 4, odd * 4, 4 * lanes) as k:
            parts = [(packed + depth * (4 * j) + k).load(register) for j in range(columns)]
            for start, row_sums in zip(starts, sums):
                numbers = (start + k).load(register)
                for part, total in zip(parts, row_sums):
                    total.value = numbers.fma(part, total.value)
        for row, row_sums in zip(band, sums):
            for j, total in enumerate(row_sums):
                (result + (row * result_stride + 4 * j)).store(total.value.across_lanes(lambda a, b: a + b))
    code.finish()


def _emit_outer(module: Any, lanes: int, columns: int) -> None:
    """`result += left.T @ right`, for at least `TILE` vectors of rows. Neither factor is packed."""
    code = Code(module, f"{ADD_OUTER}_{columns}", [POINTER, I64, POINTER, I64, POINTER, I64, I64, I64])
    result, result_stride, left, left_stride, right, right_stride, depth, rows = code.parameters
    tile = vector(F32, TILE * lanes)
    spilled = code.reserve(tile)
    with code.loop(rows, step=TILE * lanes) as position:
        first = position.at_most(rows - TILE * lanes)
        sums = [code.variable(code.value(0, tile)) for _ in range(columns)]
        with code.loop(depth) as k:
            numbers = (left + (k * left_stride + first * 4)).load(tile)
            for j, total in enumerate(sums):
                total.value = numbers.fma((right + (k * right_stride + 4 * j)).load(F32).splat(tile.count), total.value)
        for j, total in enumerate(sums):
            spilled.store(total.value)
            with code.loop(first + TILE * lanes, position) as row:
                place = result + (row * result_stride + 4 * j)
                place.store(place.load(F32) + (spilled + (row - first) * 4).load(F32))
    code.finish()
