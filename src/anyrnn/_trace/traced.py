"""A tensor of the trace: its IR node, and where its rows lie.

The trace runs on a number of rows that no other size is a multiple of, so a dimension holds the rows exactly
when that number divides it. Each method is the op as it would be on one row, with the rule for the row axis.

A step may also be traced on a single row, which then is a whole batch. No tensor has a row axis there, and only the
kinds of their nodes tell rows from weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from anyrnn._compiler.graph import MIXES_ROWS, Graph, is_linear
from anyrnn._compiler.ir import Argument, Check, Draw, Kind, Node, Shape, TorchCall
from anyrnn._compiler.ops import REDUCTIONS, linearity
from anyrnn._compiler.time import is_wide
from anyrnn._compiler.views import Strides, dense_strides, squeeze
from anyrnn._core.errors import NotFusable
from anyrnn._torch import TO_COPY
from anyrnn._trace.numbers import Derived, Markers

# Up to this many slices are combined one by one, as pointwise work.
_MAX_SLICES_COMBINED = 4


@dataclass(frozen=True)
class Batch:
    graph: Graph
    rows: int
    device: torch.device
    markers: Markers
    is_one_row: bool = False  # so `rows` is only a size that nothing has
    is_exported: bool = False
    alike: set[Node] = field(default_factory=set)  # inputs in which all rows are the same
    noise: list[Draw] = field(default_factory=list)
    requirements: list[tuple[Node, str]] = field(default_factory=list)  # a flag for each row, and its source
    products: dict[Node, tuple["Traced", "Traced"]] = field(default_factory=dict)  # of two matrices of one row

    def require(self, flags: Node) -> None:
        self.requirements.append((self.graph.reduce_all("amin", flags), self.graph.source))

    def summed(self, node: Node) -> Node:
        """Over rows and steps, of a weight's gradient within one row. The sum goes inward as far as it can."""
        graph = self.graph
        if node.equals(0) or node.kind is Kind.SUMMED:
            return graph.const(0, node.shape, node.dtype) if node.equals(0) else node
        graph.source = node.source
        if node in self.products:
            left, right = self.products[node]
            (k, m), n = left.shape, right.shape[1]
            return graph.outer(left.transpose(0, 1).node, right.node, m, k, n)
        of_rows = [arg.kind is Kind.ROW and not arg.equals(0) for arg in node.args]
        passes = node.op in ("view", "cat", "copy", "add", "sub", "neg", "mul", "div", "where") and any(of_rows)
        if not passes or not is_linear(linearity(node.op), node.args, of_rows):
            return graph.total(graph.for_each_row(node))
        return graph.rebuild(node, [self.summed(arg) if arg.kind is Kind.ROW else arg for arg in node.args])

    def number(self, derived: Derived) -> Node:
        return self.graph.input("weights", derived.position, (), torch.float64)

    def const(self, value: float, shape: Shape, dtype: torch.dtype, kind: Kind = Kind.SHARED) -> Node:
        """A weight, if the value follows from a number that changes."""
        graph, derived = self.graph, self.markers.find(value)
        if derived is None:
            return graph.const(value, shape, dtype, kind)
        if not dtype.is_floating_point:
            raise NotFusable("rounds a number that changes")
        call = TorchCall(TO_COPY, (Argument(0, ()),), {"dtype": dtype, "device": self.device})
        node = graph.view(graph.torch_call(call, [self.number(derived)], (), dtype), Strides(shape, (0,) * len(shape)))
        return graph.for_each_row(node) if kind is Kind.ROW else node

    def split(self, shape: Sequence[int]) -> tuple[Shape, int | None]:
        """A tensor's shape as that of one row, and its row axis."""
        axes = [axis for axis, size in enumerate(shape) if size and size % self.rows == 0]
        if len(axes) > 1:
            raise NotFusable(MIXES_ROWS)
        shape = [size // self.rows if axis in axes else size for axis, size in enumerate(shape)]
        return tuple(shape), axes[0] if axes else None

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> "Traced":
        shape, axis = self.split(shape)
        return Traced(self, self.const(value, shape, dtype, Kind.SHARED if axis is None else Kind.ROW), shape, axis)


@dataclass(frozen=True)
class Traced:
    batch: Batch
    node: Node
    shape: Shape  # as it would be for one row
    axis: int | None  # has the rows as a factor; None for a shared or summed value
    lead: int = 1  # the factor of that axis that is outside the rows, as in `[S, rows]` flattened

    @property
    def graph(self) -> Graph:
        return self.batch.graph

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def full_shape(self) -> Shape:
        return tuple(size * self.batch.rows if axis == self.axis else size for axis, size in enumerate(self.shape))

    def feature_axis(self, dim: int) -> int:
        dim %= len(self.shape)
        if dim == self.axis:
            raise NotFusable(MIXES_ROWS)
        return dim

    def node_axis(self, dim: int) -> int:
        return len(squeeze(self.shape[:dim]))

    def _view(self, shape: Sequence[int], strides: Sequence[int], offset: int, axis: int | None) -> "Traced":
        node = self.graph.view(self.node, Strides(tuple(shape), tuple(strides), offset))
        return Traced(self.batch, node, tuple(shape), axis, self.lead)

    def to(self, dtype: torch.dtype) -> "Traced":
        return replace(self, node=self.graph.cast(self.node, dtype))

    def reshape(self, full_shape: Sequence[int]) -> "Traced":
        shape, axis = (tuple(full_shape), None) if self.axis is None else self.batch.split(full_shape)
        reshaped = self._view(shape, dense_strides(shape), 0, axis)
        if self.axis is None or (axis is not None and self.node.op == "const"):
            return reshaped
        lead, rest = divmod(math.prod(self.shape[: self.axis]) * self.lead, math.prod(shape[:axis]) or 1)
        if axis is None or rest or not lead or shape[axis] % lead:
            raise NotFusable(MIXES_ROWS)
        return replace(reshaped, lead=lead)

    def permute(self, order: Sequence[int]) -> "Traced":
        order = [dim % len(self.shape) for dim in order]
        strides = dense_strides(self.shape)
        axis = None if self.axis is None else order.index(self.axis)
        return self._view([self.shape[dim] for dim in order], [strides[dim] for dim in order], 0, axis)

    def transpose(self, first: int, second: int) -> "Traced":
        order = list(range(len(self.shape)))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def expand(self, full_shape: Sequence[int]) -> "Traced":
        old = self.reshape((1,) * (len(full_shape) - len(self.shape)) + self.full_shape)
        shape, axis = self.batch.split(full_shape)
        if old.axis is None and axis is not None and old.shape[axis] != 1:
            raise NotFusable("uses a tensor that is as long as the batch but does not come from its rows")
        strides = [stride * (size != 1) for size, stride in zip(old.shape, dense_strides(old.shape))]
        expanded = old._view(shape, strides, 0, axis)
        return expanded if axis is None else replace(expanded, node=self.graph.for_each_row(expanded.node))

    def slice(self, dim: int, start: int | None, stop: int | None, step: int = 1) -> "Traced":
        taken = range(self.full_shape[dim])[start:stop:step]
        if len(taken) == self.full_shape[dim]:
            return self
        dim = self.feature_axis(dim)
        shape, strides = list(self.shape), list(dense_strides(self.shape))
        offset = taken.start * strides[dim]
        shape[dim], strides[dim] = len(taken), strides[dim] * step
        return self._view(shape, strides, offset, self.axis)

    def reduce(self, op: str, dims: Sequence[int]) -> "Traced":
        """Keeps the dimensions, with size 1."""
        result = self
        for dim in sorted({dim % len(self.shape) for dim in dims if self.shape}, reverse=True):
            if dim == self.axis and op != "sum":
                raise NotFusable(MIXES_ROWS)
            result = result._reduce_features(op, dim)
        if self.axis is not None and self.axis in [dim % len(self.shape) for dim in dims]:
            return Traced(self.batch, self.graph.total(result.node), result.shape, None)
        return result

    def _reduce_features(self, op: str, dim: int) -> "Traced":
        count, stride = self.shape[dim], dense_strides(self.shape)[dim]
        shape = (*self.shape[:dim], 1, *self.shape[dim + 1 :])
        kept = Strides(shape, dense_strides(self.shape)).squeezed()
        if count == 1:
            return self
        if op == "sum" and self.node.op == "mul" and is_wide(self.node):
            node = self.graph.reduce("dot", self.node_axis(dim), *self.node.args)
        elif stride > 1 and 0 < count <= _MAX_SLICES_COMBINED:
            node, *others = [self.graph.view(self.node, kept._replace(offset=i * stride)) for i in range(count)]
            for other in others:
                node = self.graph.pointwise(REDUCTIONS[op], node, other)
        else:
            node = self.graph.reduce(op, self.node_axis(dim), self.node)
        return replace(self, node=node, shape=shape)

    def mm(self, other: "Traced") -> "Traced":
        (m, k), n = self.shape, other.shape[1]
        if self.batch.is_one_row:
            return self._within_row(other)
        match self.axis, other.axis:
            # Each row has many vectors, as in attention, and the weight only one.
            case 0, None if m > 1 and 1 in (k, n) and other.node.kind is Kind.SHARED:
                return self * other if k == 1 else (self * other.transpose(0, 1)).reduce("sum", [1])
            case 1, 0 if k > 1 and 1 in (m, n):
                return (self.transpose(0, 1) * other).reduce("sum", [0]).reshape((m, n))
            case 0, None:
                return replace(self, node=self.graph.matmul(self.node, other.node, m, k, n), shape=(m, n))
            case None, 1:
                return other.transpose(0, 1).mm(self.transpose(0, 1)).transpose(0, 1)
            case 1, 0 if _common_lead([self, other]):
                node = self.graph.outer(self.transpose(0, 1).node, other.node, k, m, n)
                return Traced(self.batch, node, (m, n), None)
        raise NotFusable(MIXES_ROWS)

    def _within_row(self, other: "Traced") -> "Traced":
        (m, k), n = self.shape, other.shape[1]
        if other.node.kind is Kind.SHARED:
            return replace(self, node=self.graph.matmul(self.node, other.node, m, k, n), shape=(m, n))
        if self.node.kind is Kind.SHARED:
            return other.transpose(0, 1).mm(self.transpose(0, 1)).transpose(0, 1)
        product = (self.reshape((m, k, 1)) * other.reshape((1, k, n))).reduce("sum", [1]).reshape((m, n))
        self.batch.products[product.node] = self, other
        return product

    def __add__(self, other: Any) -> "Traced":
        return pointwise("add", self, other)

    def __sub__(self, other: Any) -> "Traced":
        return pointwise("sub", self, other)

    def __mul__(self, other: Any) -> "Traced":
        return pointwise("mul", self, other)

    def __truediv__(self, other: Any) -> "Traced":
        return pointwise("div", self, other)


def pointwise(op: str, *operands: Any, dtype: torch.dtype | None = None) -> Traced:
    """Broadcasts, and converts the operands to `dtype`: by default, that of the first tensor."""
    tensors = [operand for operand in operands if isinstance(operand, Traced)]
    batch, dtype = tensors[0].batch, dtype or tensors[op == "where"].dtype
    full_shape = torch.broadcast_shapes(*(tensor.full_shape for tensor in tensors))
    per_row = any(tensor.axis is not None for tensor in tensors)
    shape, axis = batch.split(full_shape) if per_row else (tuple(full_shape), None)
    nodes = []
    for position, operand in enumerate(operands):
        if not isinstance(operand, Traced):
            nodes.append(batch.const(operand, shape, dtype))
            continue
        node = operand.to(torch.bool if op == "where" and position == 0 else dtype).expand(full_shape).node
        # A weight stays shared, so that nothing holds a copy of it for each row.
        nodes.append(node.args[0] if operand.axis is None and axis is not None and node.op == "copy" else node)
    node = batch.graph.pointwise(op, *nodes)
    return Traced(batch, node if axis is None else batch.graph.for_each_row(node), shape, axis, _common_lead(tensors))


def _common_lead(tensors: Sequence[Traced]) -> int:
    leads = {tensor.lead for tensor in tensors if tensor.axis is not None and tensor.node.op != "const"}
    if len(leads) > 1:
        raise NotFusable(MIXES_ROWS)
    return leads.pop() if leads else 1


def checked(ok: Traced, value: Traced, check: Check) -> Traced:
    return replace(value, node=value.graph.checked(ok.node, value.node, check))


def positions(x: Traced, dim: int, per_row: bool = False) -> Traced:
    """0, 1, 2, ... along `dim`, ready to broadcast against `x`. With `per_row`, each row is its own row 0."""
    shape = tuple(size if axis == dim % len(x.shape) else 1 for axis, size in enumerate(x.full_shape))
    if per_row and dim == x.axis:
        return x.batch.full(shape, 0, torch.int64)
    call = TorchCall(torch.ops.aten.arange.default, (x.shape[x.feature_axis(dim)],), {"device": x.batch.device})
    return Traced(x.batch, x.graph.torch_call(call, [], shape, torch.int64), shape, None)


def cat(parts: Sequence[Traced], dim: int) -> Traced:
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(part.axis != first.axis for part in parts):
        raise NotFusable(MIXES_ROWS)
    dim = first.feature_axis(dim)
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    node = first.graph.cat([part.node for part in parts], math.prod(shape[:dim]), shape)
    return Traced(first.batch, node, shape, first.axis, _common_lead(parts))
