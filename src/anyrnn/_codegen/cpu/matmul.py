"""Matrix products for any sizes. They are compiled once for the machine, and every cell's kernels call them.

The right factor is first packed into *panels*, each one vector wide and `depth` deep. A register tile of a few
rows by a few panels then runs down the depth. Strides are in bytes. The result's rows are written in whole
vectors, so they need room for a last, partly used one.
"""

from typing import Any

from anyrnn._codegen.cpu import flush, fringe
from anyrnn._codegen.cpu.code import F32, I64, POINTER, VOID, Code, Value, Variable, new_module, vector
from anyrnn._codegen.cpu.schedule import CACHE_LINE
from anyrnn._codegen.cpu.target import Target

PACK, PRODUCT, ADD_OUTER = "anyrnn_pack", "anyrnn_product", "anyrnn_add_outer"

TILE_ROWS = 6
PACKED_ROWS = 8
UNROLL = 4
PREFETCH_BYTES = 512
# All rows pass over one strip of panels before the next. A weight's strip stays in the first-level cache.
# In a sum it is the result that comes from afar, so strips are as wide as the second level allows.
STRIP_BYTES = {PRODUCT: 16 << 10, ADD_OUTER: 192 << 10}


def emit_library(target: Target) -> Any:
    module = new_module()
    _emit_pack(module, target.lanes)
    for name in (PRODUCT, ADD_OUTER):
        for rows in range(1, TILE_ROWS + 1):
            _emit_band(module, target, name, rows)
        _emit_product(module, target, name)
    fringe.emit_routines(module, target.lanes)
    flush.emit_routines(module, target)
    return module


def _emit_pack(module: Any, lanes: int) -> None:
    """Packs the panels `first` to `last` of a `[depth, width]` matrix. The last column fills a short panel."""
    code = Code(module, PACK, [POINTER, POINTER, I64, I64, I64, I64, I64, I64])
    packed, source, down, across, depth, width, first, last = code.parameters
    # Rows that lie side by side are read a few at a time across all panels, in the order that prefetchers follow.
    chunk = across.eq(4).choose(PACKED_ROWS, depth.at_least(1))
    with code.loop(depth, step=chunk) as top, code.loop(last, first) as panel:
        column, bottom = panel * lanes, (top + chunk).at_most(depth)
        target = packed + panel * depth * (4 * lanes)
        with code.either(across.eq(4) & (column + lanes <= width)) as (side_by_side, apart):
            with side_by_side, code.loop(bottom, top) as k:
                (target + k * (4 * lanes)).store((source + (k * down + column * 4)).load(vector(F32, lanes)))
            with apart:
                columns = [source + (column + lane).at_most(width - 1) * across for lane in range(lanes)]
                with code.loop(bottom, top) as k:
                    (target + k * (4 * lanes)).store(code.vector([(start + k * down).load(F32) for start in columns]))
    code.finish()


def _tile_widths(target: Target, rows: int) -> list[int]:
    """In panels, widest first. A tile's sums, one row of panels and one broadcast must fit in registers."""
    widest = min((target.registers - 1) // (rows + 1), 8) if rows > 1 else 8
    return sorted({widest, *(width for width in (4, 2, 1) if width < widest)}, reverse=True)


def _emit_band(module: Any, target: Target, name: str, rows: int) -> None:
    """`rows` rows of the result, across `panels` panels."""
    code = Code(module, f"{name}_{rows}", [POINTER, I64, POINTER, I64, POINTER, I64, I64])
    result, result_stride, left, left_stride, packed, depth, panels = code.parameters
    size = 4 * target.lanes
    register = vector(F32, target.lanes)
    row_step, depth_step = (4, left_stride) if name == ADD_OUTER else (left_stride, 4)
    done = code.variable(0)
    # A sum's bands are thin only where its whole result is, which is too rare to have wider tiles.
    widths = _tile_widths(target, TILE_ROWS if name == ADD_OUTER else rows)
    for width in widths:
        with code.repeat() as only_while:
            first = done.value
            only_while(first + width <= panels)
            places = [[result + (result_stride * i + (first + j) * size) for j in range(width)] for i in range(rows)]
            if name == ADD_OUTER:
                for row in places:
                    for place in row[:: max(CACHE_LINE // size, 1)]:
                        code.prefetch(place)
            sums = [[code.variable(code.value(0, register)) for _ in range(width)] for _ in range(rows)]
            tops = [packed + (first + j) * depth * size for j in range(width)]
            starts = [left + row_step * i for i in range(rows)]
            # Only the tiles that do most of the work repay the time to compile them unrolled.
            hot = width == widths[0] and rows >= (TILE_ROWS if name == ADD_OUTER else TILE_ROWS - 2)
            unrolled = depth & -UNROLL
            for start, stop, count in [(0, unrolled, UNROLL), (unrolled, depth, 1)] if hot else [(0, depth, 1)]:
                with code.loop(stop, start, count) as k:
                    numbers, vectors = [row + k * depth_step for row in starts], [top + k * size for top in tops]
                    for ahead in range(count):
                        if count > 1 and name == PRODUCT and ahead * size % CACHE_LINE == 0:
                            for address in vectors:
                                code.prefetch(address + (ahead * size + PREFETCH_BYTES))
                        _multiply_add(
                            [at + ahead * depth_step for at in numbers], [at + ahead * size for at in vectors], sums
                        )
            for row, row_sums in zip(places, sums):
                for place, total in zip(row, row_sums):
                    place.store(total.value + place.load(register) if name == ADD_OUTER else total.value)
            done.value = first + width
    code.finish()


def _multiply_add(left: list[Value], right: list[Value], sums: list[list[Variable]]) -> None:
    """One step down the depth, given the addresses of its numbers and of its vectors."""
    parts = [address.load(sums[0][0].value.type) for address in right]
    for address, row in zip(left, sums):
        factor = address.load(F32).splat(parts[0].lanes)
        for part, total in zip(parts, row):
            total.value = factor.fma(part, total.value)


def _emit_product(module: Any, target: Target, name: str) -> None:
    """PRODUCT: `result = left @ right`. ADD_OUTER: `result += left.T @ right`. `rows` are the result's."""
    code = Code(module, name, [POINTER, I64, POINTER, I64, POINTER, I64, I64, I64])
    result, result_stride, left, left_stride, packed, depth, panels, rows = code.parameters
    size = 4 * target.lanes
    # A strip is a whole number of the widest tile that its bands use.
    full, thin = (_tile_widths(target, count)[0] for count in (TILE_ROWS, TILE_ROWS - 2))
    width = (rows <= 2 * (TILE_ROWS - 2)).choose(thin, full)
    strip = (code.value(STRIP_BYTES[name] // size) // width // depth.at_least(1)).at_least(1) * width
    strip = (rows <= TILE_ROWS).choose(panels, strip)
    with code.loop(panels, step=strip) as first:
        done = code.variable(0)
        with code.repeat() as only_while:
            row = done.value
            only_while(row < rows)
            band = _band_rows(rows - row)
            for count in range(1, TILE_ROWS + 1):
                with code.when(band.eq(count)):
                    code.call(
                        f"{name}_{count}",
                        VOID,
                        result + (row * result_stride + first * size),
                        result_stride,
                        left + row * (4 if name == ADD_OUTER else left_stride),
                        left_stride,
                        packed + first * depth * size,
                        depth,
                        (panels - first).at_most(strip),
                    )
            done.value = row + band
    code.finish()


def _band_rows(remaining: Value) -> Value:
    """The last bands share their rows evenly, because a thin band cannot keep the multipliers busy."""
    band = remaining.at_most(TILE_ROWS)
    for bands in range(TILE_ROWS - 1, 1, -1):
        among_last = (remaining > (bands - 1) * TILE_ROWS) & (remaining <= bands * TILE_ROWS)
        band = among_last.choose((remaining + bands - 1) // bands, band)
    return band
