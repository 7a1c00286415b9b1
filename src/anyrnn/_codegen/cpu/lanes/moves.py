"""Copies between the caller's tensors and a tile's own memory, in which the lanes of each element lie side by side."""

import itertools
import math
import operator
from typing import NamedTuple

from anyrnn._codegen.cpu import pointwise
from anyrnn._codegen.cpu.code import F64, Value, vector
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.slices import Port
from anyrnn._compiler.views import dense_strides

READ, WRITE, ADD, ADD_WIDE = "read", "write", "add", "add in float64"
MAX_WIDTH = 64


class Lanes(NamedTuple):
    """Those that a copy takes."""

    pitch: int  # all that the tile has
    taken: int
    stride: int  # in the tensor, in elements
    skipped: Value | None = None  # so many have been added by the tile before


def move(how: str, node: Node, port: Port, inside: Value, outside: Value, lanes: Lanes) -> None:
    """One value of `node`. The tensor's address is that of the tile's first slice."""
    code, size, layout = inside.code, node.dtype.itemsize, port.inner.merged()
    wide = 8 if how == ADD_WIDE else size
    has_lanes = node.kind is Kind.ROW
    # Each is a size, a stride inside and one outside.
    dims = [
        (n, d * (lanes.pitch if has_lanes else 1), s)
        for n, d, s in zip(layout.shape, dense_strides(layout.shape), layout.strides)
    ]
    dims += [(lanes.taken, 1, lanes.stride)] if has_lanes else [] if dims else [(1, 1, 1)]
    width = math.gcd(dims[-1][0], MAX_WIDTH) if dims[-1][1:] == (1, 1) else 1
    of = vector(pointwise.memory_type(node.dtype), width)
    shape = [*(n for n, _, _ in dims[:-1]), dims[-1][0] // width]
    with code.loops([n for n in shape if n > 1]) as counters:
        remaining = iter(counters)
        index = [next(remaining) if n > 1 else code.value(0) for n in shape]
        index[-1] *= width
        here = inside + sum((at * (own * size) for at, (_, own, _) in zip(index, dims)), 0)
        there = outside + sum((at * (own * wide) for at, (_, _, own) in zip(index, dims)), layout.offset * wide)
        if how == READ:
            here.store(there.load(of))
            return
        value = here.load(of)
        if how != WRITE and has_lanes and lanes.skipped is not None:
            skipped = (lanes.skipped - index[-1]).convert("trunc", code.lane_numbers(1).element).splat(width)
            value = (code.lane_numbers(width) >= skipped).choose(value, 0)
        value = value.convert("fpext", F64) if how == ADD_WIDE else value
        there.store(value if how == WRITE else there.load(value.type) + value)


def move_row(how: str, node: Node, port: Port, inside: Value, outside: Value, lanes: int) -> None:
    """For a tile whose lanes all have the same row. It has no loop, so `inside` may be in registers."""
    element, size, (shape, strides, offset) = pointwise.memory_type(node.dtype), node.dtype.itemsize, port.inner
    for at, index in enumerate(itertools.product(*map(range, shape))):
        here = inside + at * lanes * size
        there = outside + (offset + sum(map(operator.mul, index, strides))) * size
        if how == READ:
            here.store(there.load(element).splat(lanes))
        else:
            there.store(here.load(vector(element, lanes)).lane(0))


def clear(node: Node, inside: Value, lanes: Lanes) -> None:
    code, size = inside.code, node.dtype.itemsize
    if lanes.taken == lanes.pitch:
        code.clear(inside, node.nbytes * lanes.pitch)
        return
    with code.loop(node.size) as element:
        code.clear(inside + element * (size * lanes.pitch), size * lanes.taken)
