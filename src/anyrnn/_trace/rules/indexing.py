"""Rules for indexing by tensors: embeddings, gathers, and the scatters that are their gradients."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from anyrnn._compiler.graph import MIXES_ROWS
from anyrnn._compiler.ir import Check, Kind, Node, Shape
from anyrnn._compiler.views import Strides, dense_strides
from anyrnn._core.errors import NotFusable
from anyrnn._trace.rules.table import NoKernel, Result, rule
from anyrnn._trace.traced import Traced, checked, pointwise, positions

Indices = Sequence[Traced | None]


class _Selection(NamedTuple):
    """Runs of `width` elements of a tensor, which together have `shape`."""

    runs: Node
    width: int
    shape: Shape
    axis: int | None


def _in_range(index: Traced, size: int, wraps: bool = False) -> Traced:
    index = index.to(torch.int64)
    if wraps:
        index = pointwise("where", pointwise("lt", index, 0), index + size, index)
    ok = pointwise("bitwise_and", pointwise("ge", index, 0), pointwise("lt", index, size))
    return checked(ok, index, Check(IndexError, f"an index is out of range for {size} entries", 0))


def _own_row(index: Traced) -> Traced:
    """For `x[torch.arange(len(x)), ...]`."""
    batch, source = index.batch, index.node.base
    spellings = [("arange", (batch.rows,)), ("arange", (0, batch.rows)), ("tensor", (list(range(batch.rows)),))]
    counts = source.op == "torch" and (source.params.name, tuple(source.params.args)) in spellings
    in_order = index.node is source or index.node.params.is_dense
    if not (counts and in_order and index.node.shape == (batch.rows,)):
        raise NotFusable(MIXES_ROWS)
    return batch.full(index.shape, 0, torch.int64)


def _select(x: Traced, indices: Indices) -> _Selection:
    """As `x[*indices]`, for indices that are in range."""
    given = [dim for dim, index in enumerate(indices) if index is not None]
    first, last = given[0], given[-1]
    if len(given) != last + 1 - first or (x.axis is not None and (x.axis > last or x.shape[x.axis] != 1)):
        raise NoKernel
    rank = max(len(index.shape) for index in indices if index is not None)
    flat = None
    for dim, (index, stride) in enumerate(zip(indices, dense_strides(x.shape[: last + 1]))):
        if index is None:
            index = positions(x, dim, per_row=True).reshape((x.full_shape[dim], *[1] * (first - dim - 1 + rank)))
        flat = index * stride if flat is None else flat + index * stride
    assert flat is not None
    if flat.lead != 1 or (x.axis is not None and flat.axis is None):
        raise NoKernel
    same_for_all = x.axis is not None and flat.node.op == "copy" and flat.node.args[0].kind is Kind.SHARED
    trailing = x.shape[last + 1 :]
    node = flat.node.args[0] if same_for_all else flat.node
    return _Selection(node, math.prod(trailing), flat.shape + trailing, flat.axis)


def _take(x: Traced, indices: Indices) -> Traced:
    index, width, shape, axis = _select(x, indices)
    return Traced(x.batch, x.graph.take(x.node, index, width, shape), shape, axis)


def _put(x: Traced, indices: Indices, values: Any) -> Traced:
    """The values, added into zeros like `x`."""
    index, width, shape, axis = _select(x, indices)
    if x.axis is None and (axis is not None or (isinstance(values, Traced) and values.axis is not None)):
        raise NoKernel
    full_shape = Traced(x.batch, index, shape, axis).full_shape
    values = values.to(x.dtype) if isinstance(values, Traced) else x.batch.full((), values, x.dtype)
    values = values.reshape(values.full_shape[max(len(values.shape) - len(shape), 0) :]).expand(full_shape)
    if values.lead != 1:
        raise NoKernel
    return replace(x, node=x.graph.put(values.node, index, width, x.shape))


def _checked_indices(x: Traced, indices: Indices) -> Indices:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise NotFusable("gives a result whose size depends on the data")
    return [
        index if index is None else _own_row(index) if dim == x.axis else _in_range(index, x.shape[dim], wraps=True)
        for dim, index in enumerate(indices)
    ]


def _along(x: Traced, dim: int, index: Traced) -> Indices:
    """For `index_select`."""
    dim = x.feature_axis(dim)
    return [*[None] * dim, _in_range(index.reshape((math.prod(index.full_shape),)), x.shape[dim])]


def _without_repeats(x: Traced, dim: int, index: Traced) -> Indices | None:
    """An index that has been expanded over the last axes picks whole runs."""
    node = index.node.args[0] if index.node.op == "copy" else index.node
    if node.op != "view" or index.full_shape[dim + 1 :] != x.full_shape[dim + 1 :] or (x.axis or 0) > dim:
        return None
    given = iter(node.params.strides)
    strides = [next(given) if size > 1 else 0 for size in index.shape]
    if any(strides[dim + 1 :]) or (index.axis or 0) > dim:
        return None
    is_shared = node.kind is Kind.SHARED and not any(strides[:dim]) and index.full_shape[:dim] == x.full_shape[:dim]
    kept = slice(dim if is_shared else 0, dim + 1)
    picked = x.graph.view(node.args[0], Strides(index.shape[kept], tuple(strides[kept]), node.params.offset))
    if is_shared:
        return _along(x, dim, Traced(x.batch, picked, index.shape[kept], None))
    picked = picked if index.axis is None else x.graph.for_each_row(picked)
    narrow = replace(index, node=picked, shape=index.shape[kept])
    return [*(positions(narrow, axis, per_row=True) for axis in range(dim)), _in_range(narrow, x.shape[dim])]


def _for_each(x: Traced, dim: int, index: Traced) -> Indices:
    """For `gather`."""
    dim = x.feature_axis(dim)
    if x.axis is not None and index.axis != x.axis:
        raise NotFusable(MIXES_ROWS)
    if index.axis not in (None, dim) and (x.axis is None or index.shape[index.axis] != 1):
        raise NoKernel
    if (narrow := _without_repeats(x, dim, index)) is not None:
        return narrow
    return [
        _in_range(index, x.shape[dim]) if axis == dim else positions(index, axis, per_row=True)
        for axis in range(len(x.shape))
    ]


@rule("embedding")
def embedding(out: Result, weight: Traced, index: Traced, *_: Any) -> Traced:
    return _take(weight, [_in_range(index, weight.shape[weight.feature_axis(0)])])


@rule("index")
def index_(out: Result, x: Traced, indices: Indices) -> Traced:
    return _take(x, _checked_indices(x, indices))


@rule("index_select")
def index_select(out: Result, x: Traced, dim: int, index: Traced) -> Traced:
    return _take(x, _along(x, dim, index))


@rule("gather")
def gather(out: Result, x: Traced, dim: int, index: Traced, **_: Any) -> Traced:
    return _take(x, _for_each(x, dim, index))


@rule("flip")
def flip(out: Result, x: Traced, dims: Sequence[int]) -> Traced:
    for dim in map(x.feature_axis, dims):
        x = _take(x, [*[None] * dim, pointwise("sub", x.shape[dim] - 1, positions(x, dim)).reshape([x.shape[dim]])])
    return x


@rule("index_add")
def index_add(out: Result, x: Traced, dim: int, index: Traced, values: Traced, alpha: float = 1) -> Traced:
    return x + _put(x, _along(x, dim, index), values * alpha)


@rule("scatter_add")
def scatter_add(out: Result, x: Traced, dim: int, index: Traced, values: Traced) -> Traced:
    if values.full_shape != index.full_shape:
        raise NoKernel
    return x + _put(x, _for_each(x, dim, index), values)


@rule("scatter")
def scatter(out: Result, x: Traced, dim: int, index: Traced, source: Any, **options: Any) -> Traced:
    """For one position in each vector. Among several, which one wins would be a matter of order."""
    dim = x.feature_axis(dim)
    alone = tuple(1 if axis == dim else size for axis, size in enumerate(out.shape))
    if options or index.full_shape != alone or (isinstance(source, Traced) and source.full_shape != alone):
        raise NoKernel
    hit = pointwise("eq", positions(x, dim), _in_range(index, x.shape[dim]))
    return pointwise("where", hit, source, x, dtype=out.dtype)


@rule("index_put")
def index_put(out: Result, x: Traced, indices: Indices, values: Traced, accumulate: bool = False) -> Traced:
    mask = indices[0]
    if mask is not None and mask.dtype is torch.bool:
        if len(indices) > 1 or values.shape or accumulate:
            raise NotFusable("has no kernel")
        mask = mask.reshape(mask.full_shape + (1,) * (len(x.shape) - len(mask.shape)))
        return pointwise("where", mask, values, x, dtype=out.dtype)
    indices = _checked_indices(x, indices)
    if accumulate:
        return x + _put(x, indices, values)
    if any(index is not None and index.node.size > 1 for index in indices):  # they might repeat
        raise NoKernel
    return pointwise("where", _put(x.to(torch.bool), indices, 1), _put(x, indices, values), x)
