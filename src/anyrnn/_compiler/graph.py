"""Builds nodes, simplifying as it goes. Equal nodes are one object.

No rule reorders arithmetic or assumes finite values, so results round as the user's own code does.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from anyrnn._compiler.ir import Check, Kind, Node, TorchCall
from anyrnn._compiler.ops import POINTWISE, READ_DENSELY, Linear, linearity
from anyrnn._compiler.sizes import Size, Undecided, count_extents
from anyrnn._compiler.views import Strides, dense_strides, squeeze
from anyrnn._core.errors import NotFusable

MAX_NODES = 5000
MAX_TERMS, PIECE_TERMS = 1 << 14, 1 << 10


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self.source = ""  # given to new nodes

    def add(
        self,
        op: str,
        args: Sequence[Node],
        params: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        kind: Kind | None = None,
    ) -> Node:
        kind = kind or result_kind(op, args)
        if kind is not Kind.SHARED and op != "const" and (0 in shape or any(not arg.size for arg in args)):
            if 0 in shape and op != "input":
                return self.const(0, shape, dtype, kind)
            raise NotFusable("has a tensor with no features")
        # By `repr`, NaN equals itself and -0.0 differs from 0.0.
        key = (op, tuple(args), repr(params), squeeze(shape), dtype, kind)
        if key not in self._nodes:
            if len(self._nodes) >= MAX_NODES:
                raise NotFusable(f"takes the step past the limit of {MAX_NODES} operations")
            self._nodes[key] = Node(op, tuple(args), params, squeeze(shape), dtype, kind, len(self._nodes), self.source)
        return self._nodes[key]

    def input(self, role: str, position: int, shape: Sequence[int], dtype: torch.dtype, shared: bool = False) -> Node:
        kind = Kind.SHARED if shared or role == "weights" else Kind.ROW
        return self.add("input", (), (role, position), shape, dtype, kind)

    def const(self, value: float, shape: Sequence[int], dtype: torch.dtype, kind: Kind = Kind.SHARED) -> Node:
        if isinstance(value, Size):
            pass
        elif dtype is torch.bool:
            value = bool(value)
        elif dtype.is_floating_point or dtype.is_complex:
            value = float(value)
        elif not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
            raise NotFusable(f"uses the constant {value} as {dtype}")
        else:
            value = int(value)
        return self.add("const", (), value, shape, dtype, Kind.ROW if kind is Kind.ROW else Kind.SHARED)

    def zeros_like(self, node: Node) -> Node:
        return self.const(0, node.shape, node.dtype, node.kind)

    def for_each_row(self, node: Node) -> Node:
        if node.kind is Kind.SUMMED:
            raise NotFusable(MIXES_ROWS)
        if node.op == "const":
            return self.const(node.params, node.shape, node.dtype, Kind.ROW)
        return node if node.kind is Kind.ROW else self.add("copy", [node], None, node.shape, node.dtype, Kind.ROW)

    def dense(self, node: Node) -> Node:
        """The same value, with each row's elements next to each other in memory."""
        return self.pointwise("copy", node) if node.op == "view" and not node.params.is_dense else node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if node.dtype is dtype:
            return node
        if node.kind is Kind.SUMMED and not dtype.is_floating_point:
            raise NotFusable(MIXES_ROWS)
        if node.equals(0) or node.equals(1):
            return self.const(node.params, node.shape, dtype, node.kind)
        return self.add("cast", [node], None, node.shape, dtype)

    def pointwise(self, op: str, *args: Node) -> Node:
        assert all(arg.shape == args[0].shape for arg in args), (op, args)
        kind = result_kind(op, args)
        simpler = self._simplify(op, args)
        if simpler is not None:
            return self.for_each_row(simpler) if kind is Kind.ROW else simpler
        dtype = torch.bool if POINTWISE[op].compares else args[-1].dtype
        return self.add(op, args, None, args[0].shape, dtype, kind)

    def _simplify(self, op: str, args: Sequence[Node]) -> Node | None:
        identity = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op)
        if identity is not None and args[1].equals(identity):
            return args[0]
        if identity is not None and op in ("add", "mul") and args[0].equals(identity):
            return args[1]
        if op == "add" and all(map(_is_flat_cat, args)) and any(part.equals(0) for arg in args for part in arg.args):
            # The gradients of slices arrive padded with zeros; adding them part by part makes one join.
            with contextlib.suppress(Undecided):
                edges = sorted({edge for arg in args for edge in _edges(arg)})
                layouts = [Strides.dense([stop - start], start) for start, stop in itertools.pairwise(edges)]
                parts = [self.pointwise("add", *(self.view(arg, layout) for arg in args)) for layout in layouts]
                return self.cat(parts, 1, args[0].shape)
        return None

    def view(self, source: Node, layout: Strides) -> Node:
        layout = layout.squeezed()
        if layout == Strides.dense(source.shape):
            return source
        if 0 in layout.shape:
            return self.const(0, layout.shape, source.dtype, source.kind)
        if source.op == "const":
            return self.const(source.params, layout.shape, source.dtype, source.kind)
        with contextlib.suppress(Undecided):
            if (simpler := self._simpler_view(source, layout)) is not None:
                return simpler
        source = self.pointwise("copy", source) if source.op == "view" else source
        return self.add("view", [source], layout, layout.shape, source.dtype)

    def _simpler_view(self, source: Node, layout: Strides) -> Node | None:
        if source.op == "view" and (composed := layout.through(source.params)) is not None:
            return self.view(source.args[0], composed)
        if _is_flat_cat(source) and (simpler := self._view_of_parts(source, layout)) is not None:
            return simpler
        if source.op == "cat":
            return self._view_of_woven(source, layout)
        if _is_outer_product(source) and not layout.is_dense and math.prod(layout.shape) == source.size:
            # Multiplying in the new order costs nothing, and transposing the product would.
            return self.pointwise("mul", *(self.view(arg, layout) for arg in source.args))
        return None

    def _view_of_parts(self, joined: Node, layout: Strides) -> Node | None:
        pieces = []
        for part, start in zip(joined.args, _edges(joined)):
            first, last = max(layout.offset - start, 0), min(layout.end - start, part.size)
            if last - first == layout.end - layout.offset:
                return self.view(part, layout._replace(offset=first))
            if first < last:
                pieces.append((part, Strides.dense([last - first], first)))
        if layout.is_dense and math.prod(layout.shape) < joined.size:
            return self.cat([self.view(*piece) for piece in pieces], 1, layout.shape)
        return None

    def _view_of_woven(self, joined: Node, layout: Strides) -> Node | None:
        """Of parts whose elements take turns, as those of complex numbers do."""
        count = len(joined.args)
        if any(part.size != joined.params for part in joined.args) or any(step % count for step in layout.strides):
            return None
        offset, part = divmod(layout.offset, count)
        return self.view(joined.args[part], Strides(layout.shape, tuple(s // count for s in layout.strides), offset))

    def reshape(self, source: Node, shape: Sequence[int]) -> Node:
        return self.view(source, Strides.dense(shape))

    def cat(self, parts: Sequence[Node], outer: int, shape: Sequence[int]) -> Node:
        if outer == 1:
            parts = [piece for part in parts for piece in (part.args if _is_flat_cat(part) else [part])]
        kind = result_kind("cat", parts)
        if kind is Kind.ROW:
            parts = [self.for_each_row(part) for part in parts]
        if len(parts) == 1:
            return self.reshape(parts[0], shape)
        if all(part.equals(0) for part in parts):
            return self.const(0, shape, parts[0].dtype, kind)
        return self.add("cat", parts, outer, shape, parts[0].dtype, kind)

    def reduce(self, op: str, axis: int, *args: Node) -> Node:
        shape, length = args[0].shape, args[0].shape[axis]
        is_float_sum = op in ("sum", "dot") and args[0].dtype is torch.float32 and result_kind(op, args) is Kind.ROW
        if is_float_sum and not count_extents(shape) and length > MAX_TERMS:
            return self._sum_in_pieces(op, axis, args)
        return self.add(op, args, axis, shape[:axis] + shape[axis + 1 :], args[0].dtype)

    def _sum_in_pieces(self, op: str, axis: int, args: Sequence[Node]) -> Node:
        """A kernel adds terms one by one, and its error would grow with their number."""
        shape, strides = args[0].shape, dense_strides(args[0].shape)

        def summed(pieces: int, terms: int, first: int) -> Node:
            sizes = (*shape[:axis], pieces, terms, *shape[axis + 1 :])
            steps = (*strides[:axis], terms * strides[axis], *strides[axis:])
            parts = [self.view(arg, Strides(sizes, steps, first * strides[axis])) for arg in args]
            if terms == 1:
                return self.pointwise("mul", *parts) if op == "dot" else parts[0]
            return self.reduce(op, axis + (pieces > 1), *parts)

        pieces, rest = divmod(shape[axis], PIECE_TERMS)
        total = self.reduce("sum", axis, summed(pieces, PIECE_TERMS, 0))
        return self.pointwise("add", total, summed(1, rest, pieces * PIECE_TERMS)) if rest else total

    def reduce_all(self, op: str, node: Node) -> Node:
        return self.reduce(op, 0, self.reshape(node, (node.size,))) if node.shape else node

    def running(self, op: str, axis: int, source: Node) -> Node:
        return self.add(op, [self.dense(source)], axis, source.shape, source.dtype)

    def take(self, source: Node, index: Node, width: int, shape: Sequence[int]) -> Node:
        args = [self.dense(source), self.dense(index)]
        return self.add("take", args, (source.size // width, width), shape, source.dtype)

    def put(self, rows: Node, index: Node, width: int, shape: Sequence[int]) -> Node:
        args = [self.dense(self.for_each_row(rows) if index.kind is Kind.ROW else rows), self.dense(index)]
        return self.add("put", args, (math.prod(shape) // width, width), shape, rows.dtype)

    def checked(self, ok: Node, value: Node, check: Check) -> Node:
        return self.add("checked", [ok, value], check, value.shape, value.dtype)

    def selected(self, flag: Node, value: Node) -> Node:
        """The value where a row's one flag holds, and zero elsewhere."""
        spread = self.view(flag, Strides(value.shape, (0,) * len(value.shape)))
        return self.pointwise("where", spread, value, self.const(0, value.shape, value.dtype))

    def steps(self, *factors: Node) -> Node:
        return self.add("steps", factors, None, factors[0].shape, factors[0].dtype, Kind.ROW)

    def matmul(self, rows: Node, weight: Node, m: int, k: int, n: int) -> Node:
        if weight.kind is not Kind.SHARED:
            raise NotFusable(MIXES_ROWS)
        return self.add("matmul", [self.dense(rows), weight], (m, k, n), (m, n), rows.dtype)

    def outer(self, left: Node, right: Node, m: int, k: int, n: int) -> Node:
        return self.add("outer", [self.dense(left), self.dense(right)], (m, k, n), (k, n), left.dtype)

    def total(self, rows: Node) -> Node:
        return self.add("total", [self.dense(rows)], None, rows.shape, rows.dtype)

    def torch_call(
        self, call: TorchCall, args: Sequence[Node], shape: Sequence[int], dtype: torch.dtype, kind: Kind | None = None
    ) -> Node:
        return self.add("torch", args, call, shape, dtype, kind)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        """The op of `node` on other arguments."""
        self.source = node.source
        if node.op == "view":
            return self.view(args[0], node.params)
        if node.op == "cat":
            return self.cat(args, node.params, node.shape)
        if node.op == "copy" and node.kind is not args[0].kind:
            return self.for_each_row(args[0])
        if node.op in POINTWISE and node.op != "cast":
            return self.pointwise(node.op, *args)
        if node.op in READ_DENSELY:
            args = [arg if node.op == "matmul" and arg.kind is not Kind.ROW else self.dense(arg) for arg in args]
        kind = node.kind if node.op in ("torch", "input", "const") else None
        return self.add(node.op, args, node.params, node.shape, node.dtype, kind)


def _is_outer_product(node: Node) -> bool:
    return node.op == "mul" and all(arg.is_broadcast for arg in node.args)


def _is_flat_cat(node: Node) -> bool:
    return node.op == "cat" and node.params == 1


def _edges(joined: Node) -> list[int]:
    return [0, *itertools.accumulate(part.size for part in joined.args)]


MIXES_ROWS = "mixes the rows of the batch"


def result_kind(op: str, args: Sequence[Node]) -> Kind:
    kinds = {arg.kind for arg in args}
    if Kind.SUMMED not in kinds:
        if op in ("outer", "total"):
            return Kind.SUMMED
        return Kind.ROW if Kind.ROW in kinds else Kind.SHARED
    if Kind.ROW in kinds:
        raise NotFusable(MIXES_ROWS)
    # Backends add up all steps before they apply such an op, which is right only if it is linear.
    if not is_linear(linearity(op), args, [arg.kind is Kind.SUMMED for arg in args]):
        raise NotFusable(f"{MIXES_ROWS}: it is not linear in a sum over them")
    return Kind.SUMMED


def is_linear(linear: Linear, args: Sequence[Node], chosen: Sequence[bool]) -> bool:
    """In the chosen arguments together, while the others stay as they are."""
    summed = [position for position, flag in enumerate(chosen) if flag]
    homogeneous = [flag or arg.equals(0) for arg, flag in zip(args, chosen)]
    match linear:
        case Linear.JOINTLY:
            return all(homogeneous)
        case Linear.EACH:
            return len(summed) == 1
        case Linear.FIRST:
            return summed == [0]
        case Linear.BRANCHES:
            return 0 not in summed and all(homogeneous[1:])
    return False
