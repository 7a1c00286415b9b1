"""A tile of a matrix product inside a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anyrnn._codegen.triton import ops
from anyrnn._codegen.triton.source import Buffer, Lines, Source
from anyrnn._codegen.triton.tiles import Place, both, load, power_of_two, tiles
from anyrnn._compiler.ir import Node

# The least that `tl.dot` takes along the summed axis, and the least that is worth it along the other.
MIN_DOT = 16
# Products with the same left side share a loop, up to this many, and so many bytes of weights at each turn.
MAX_SHARED, MAX_BYTES = 4, 32 << 10
# Of the summed axis, over all products of a turn. Without tensor cores, both sides are held in registers.
MAX_PLAIN_DEPTH = 32

# `tl.dot` hands float32 to the tensor cores as it is, and they drop its last 13 bits. That shrinks every product, and
# over many steps the state. So both sides are first rounded to nearest, with ties away from zero as in `cvt.rna`.
# A NaN is left alone, because the carry could turn it into a zero.
_HALF, _KEPT = 1 << 12, -1 << 13
_TO_TF32 = (
    f"tl.where({{0}} == {{0}}, "
    f"(({{0}}.to(tl.int32, bitcast=True) + {_HALF}) & {_KEPT}).to(tl.float32, bitcast=True), {{0}})"
)


def is_tf32(dtype: torch.dtype, precision: str) -> bool:
    return dtype is torch.float32 and precision == "tf32"


def to_tf32(matrix: Tensor) -> Tensor:
    """Weights are rounded once for a launch, and not by each program at each step."""
    rounded = ((matrix.view(torch.int32) + _HALF) & _KEPT).view(torch.float32)
    return torch.where(matrix.isnan(), matrix, rounded)


class Product(NamedTuple):
    total: str
    node: Node
    columns: Place


def multiply(
    source: Source, lines: Lines, products: list[Product], width: int, left_side: Callable[[Place, int], str]
) -> None:
    """`left_side` gives a tile of their common left side, `[rows, so many]`, in its own dtype."""
    (_, depth, _), dtype, tiling = products[0].node.params, products[0].node.dtype, source.tiling
    tensor_cores = dtype.itemsize < 4 or tiling.precision != "ieee"
    for first in range(0, len(products), MAX_SHARED):
        group = products[first : first + MAX_SHARED]
        most = MAX_BYTES // (width * dtype.itemsize) if tensor_cores else MAX_PLAIN_DEPTH
        turn = max(min(power_of_two(depth), most // power_of_two(len(group))), MIN_DOT)
        lines.add(*[f"{product.total} = {ops.full((tiling.rows, width), 0, dtype)}" for product in group])
        with tiles(source, lines, depth, turn, "None, :") as along:
            left = left_side(along, turn)
            if is_tf32(dtype, tiling.precision):
                left = source.let(lines, "rounded", _TO_TF32.format(left))
            down = source.let(lines, "i", f"{along.start} + tl.arange(0, {turn})[:, None]")
            for total, node, columns in group:
                # Tensor cores read along the summed axis, and plain products across it.
                turned, plain = (
                    f"{columns.element} * {depth} + {down}",
                    f"{down} * {node.params[2]} + {columns.element}",
                )
                at = Place(
                    f"({turned if tensor_cores else plain})",
                    both(along.within and f"({down} < {depth})", columns.within),
                )
                weights = load(source, Buffer("turned" if tensor_cores else "matrix", node), at)
                lines.add(f'{total} = dot({left}, {weights}, {total}, input_precision="{tiling.precision}")')
