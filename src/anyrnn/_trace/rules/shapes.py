"""Rules for ops that make, move or join elements without computing with them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from anyrnn._compiler.views import Strides
from anyrnn._core.errors import NotFusable
from anyrnn._trace.rules.table import NoKernel, Result, rule
from anyrnn._trace.traced import Traced, cat, pointwise

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "prims.squeeze")
_IDENTITIES = ("alias", "detach", "clone", "prims.view_of", "prims.clone", "_conj", "conj_physical")


@rule(*_RESHAPES, *_IDENTITIES, structural=True)
def reshape(out: Result, x: Traced, *_: Any, **__: Any) -> Traced:
    if out.dtype is not x.dtype:  # it reads the bits as another dtype
        raise NoKernel
    return x.reshape(out.shape)


@rule("_to_copy", "prims.convert_element_type")
def convert(out: Result, x: Traced, *_: Any, **__: Any) -> Traced:
    return x.to(out.dtype)


@rule("_neg_view")
def negated(out: Result, x: Traced) -> Traced:
    return pointwise("neg", x)


@rule("copy")
def copy(out: Result, _: Traced, source: Traced, *__: Any) -> Traced:
    return source.to(out.dtype).expand(out.shape)


@rule("expand", structural=True)
def expand(out: Result, x: Traced, *_: Any, **__: Any) -> Traced:
    return x.expand(out.shape)


@rule("prims.broadcast_in_dim", structural=True)
def broadcast_in_dim(out: Result, x: Traced, shape: Sequence[int], dims: Sequence[int]) -> Traced:
    sizes = dict(zip(dims, x.full_shape))
    return x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)


@rule("as_strided", structural=True)
def as_strided(out: Result, x: Traced, shape: Sequence[int], strides: Sequence[int], offset: int | None = 0) -> Traced:
    per_row = int(x.axis is not None)
    layout = Strides(tuple(shape[per_row:]), tuple(strides[per_row:]), offset or 0)
    by_rows = x.axis == 0 and x.lead == 1 and (*shape[:1], *strides[:1]) == (out.batch.rows, x.node.size)
    if (per_row and not by_rows) or layout.end > x.node.size:
        raise NotFusable("has no kernel")
    return Traced(x.batch, x.graph.view(x.node, layout), (1,) * per_row + layout.shape, x.axis)


@rule("repeat", structural=True)
def repeat(out: Result, x: Traced, counts: Sequence[int]) -> Traced:
    sizes = (1,) * (len(counts) - len(x.shape)) + x.full_shape
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    return spaced.expand([n for pair in zip(counts, sizes) for n in pair]).reshape(out.shape)


@rule("t", "transpose", structural=True)
def transpose(out: Result, x: Traced, first: int = 0, second: int = -1) -> Traced:
    return x.transpose(first, second)


@rule("permute", "prims.transpose", structural=True)
def permute(out: Result, x: Traced, order: Sequence[int]) -> Traced:
    return x.permute(order)


@rule("slice", structural=True)
def slice_(
    out: Result, x: Traced, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Traced:
    return x.slice(dim, start, end, step)


@rule("select", structural=True)
def select(out: Result, x: Traced, dim: int, index: int) -> Traced:
    if dim == x.axis == 0 and x.node in x.batch.alike:  # each row has the value, but the tensor has no axis for them
        return Traced(x.batch, x.node, x.shape[1:], None)
    return x.slice(dim, index, index + 1 or None).reshape(out.shape)


@rule("unbind", structural=True)
def unbind(out: Result, x: Traced, dim: int = 0) -> list[Traced]:
    return [select(out, x, dim, index) for index in range(x.full_shape[dim])]


@rule("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes", structural=True)
def split(out: Result, x: Traced, sizes: int | Sequence[int], dim: int = 0) -> list[Traced]:
    if isinstance(sizes, int):
        sizes = [sizes] * math.ceil(x.full_shape[dim] / sizes)
    return [x.slice(dim, *edges) for edges in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@rule("cat", structural=True)
def cat_(out: Result, parts: Sequence[Traced], dim: int = 0) -> Traced:
    filled = [part.to(out.dtype) for part in parts if 0 not in part.shape]
    return cat(filled, dim) if filled else out.full(0)


@rule("stack", structural=True)
def stack(out: Result, parts: Sequence[Traced], dim: int = 0) -> Traced:
    shape = list(out.shape)
    shape[dim] = 1
    return cat_(out, [part.reshape(shape) for part in parts], dim)


@rule("slice_scatter", structural=True)
def slice_scatter(
    out: Result,
    x: Traced,
    source: Traced,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Traced:
    dim %= len(x.shape)
    taken = range(x.full_shape[dim])[start:end:step]
    if not taken:
        return x
    middle = [source]
    if step > 1 and len(taken) > 1:
        # All elements but the last lead a group of `step`, whose other elements stay.
        before, groups, after = x.full_shape[:dim], len(taken) - 1, x.full_shape[dim + 1 :]
        old = x.slice(dim, taken[0], taken[-1]).reshape((*before, groups, step, *after))
        new = source.slice(dim, 0, groups).reshape((*before, groups, 1, *after))
        woven = cat([new.to(out.dtype), old.slice(dim + 1, 1, None)], dim + 1)
        middle = [woven.reshape((*before, groups * step, *after)), source.slice(dim, groups, None)]
    if len(taken) == x.full_shape[dim]:
        return source.to(out.dtype)
    return cat_(out, [x.slice(dim, 0, taken[0]), *middle, x.slice(dim, taken[-1] + 1, None)], dim)


@rule("select_scatter", structural=True)
def select_scatter(out: Result, x: Traced, source: Traced, dim: int, index: int) -> Traced:
    shape = list(out.shape)
    shape[dim] = 1
    return slice_scatter(out, x, source.reshape(shape), dim, index, index + 1 or None)


@rule("slice_backward", structural=True)
def slice_backward(out: Result, grad: Traced, _: Any, dim: int, start: int, end: int, step: int) -> Traced:
    return slice_scatter(out, out.full(0), grad, dim, start, end, step)


@rule("select_backward", structural=True)
def select_backward(out: Result, grad: Traced, _: Any, dim: int, index: int) -> Traced:
    return select_scatter(out, out.full(0), grad, dim, index)


@rule("roll")
def roll(out: Result, x: Traced, shifts: Sequence[int], dims: Sequence[int] = ()) -> Traced:
    if not dims:
        return roll(out, x.reshape([math.prod(out.shape)]), shifts, [0]).reshape(out.shape)
    for shift, dim in zip(shifts, dims):
        if cut := -shift % x.full_shape[dim]:
            x = cat([x.slice(dim, cut, None), x.slice(dim, 0, cut)], dim)
    return x


@rule("constant_pad_nd")
def pad(out: Result, x: Traced, widths: Sequence[int], value: float = 0) -> Traced:
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2]), 1):
        x = x.slice(-back, max(-before, 0), min(after, 0) or None)
        parts = [x]
        for position, width in ((0, before), (2, after)):
            if width > 0:
                shape = list(x.full_shape)
                shape[-back] = width
                parts.insert(position, out.batch.full(shape, value, out.dtype))
        x = cat(parts, -back)
    return x


_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


@rule("zeros", "zeros_like", "new_zeros", "zero", *_EMPTY, structural=True)
def zeros(out: Result, *_: Any, **__: Any) -> Traced:
    return out.full(0)


@rule("ones", "ones_like", "new_ones", structural=True)
def ones(out: Result, *_: Any, **__: Any) -> Traced:
    return out.full(1)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor", structural=True)
def full(out: Result, *args: Any, **_: Any) -> Traced:
    value = args[-1]
    return value.to(out.dtype).expand(out.shape) if isinstance(value, Traced) else out.full(value)
