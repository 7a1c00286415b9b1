"""Torch's functions that have no kernel, written in ops that have. This is above autograd, so derivatives follow.

Each takes torch's own arguments, after a `Spelling`. It gives `NotImplemented` where torch's op is the better one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, return_types
from torch.nn import functional

# Of a row. Beyond these, torch's own ops are faster, even between a kernel's steps.
MAX_WINDOW_ELEMENTS, MAX_MATRIX_SIDE, MAX_SORTED, MAX_PICKED = 1 << 16, 32, 128, 16
MAX_TAPS = 64


class Spelling(NamedTuple):
    row_size: Callable[[Tensor], int]  # the elements that a row has of a tensor; 0 for a weight
    require: Callable[[Tensor], None]  # unless all of these hold, the call takes the reference loop
    is_only_way: bool  # torch's op cannot be used instead


RESPELLED: dict[Any, Callable[..., Any]] = {}


def _respells(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(spell: Callable[..., Any]) -> Callable[..., Any]:
        RESPELLED.update(dict.fromkeys(functions, spell))
        return spell

    return register


# Convolution and pooling. Channels go last, where vectors run along them.


def _each_axis(value: int | Sequence[int], axes: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (axes // len(values))


def _padded(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    flat = [width for pair in reversed(widths) for width in pair]
    return functional.pad(x, (0, 0, *flat), value=value) if any(flat) else x


def _taps(x: Tensor, axis: int, size: int, stride: int, dilation: int) -> list[Tensor]:
    """What each place of a window sees as it slides along a negative `axis`."""
    reach = (x.shape[axis] - dilation * (size - 1) - 1) // stride * stride + 1
    after = (slice(None),) * (-axis - 1)
    keys: list[Any] = [(..., slice(tap * dilation, tap * dilation + reach, stride), *after) for tap in range(size)]
    return [x[key] for key in keys]


def _all_taps(x: Tensor, windows: Sequence[tuple[int, int, int]]) -> list[Tensor]:
    taps = [x]
    for axis, window in enumerate(windows, -len(windows) - 1):
        taps = [inner for outer in taps for inner in _taps(outer, axis, *window)]
    return taps


@_respells(torch.conv1d, torch.conv2d)
def convolve(
    how: Spelling,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    axes, sizes = weight.dim() - 2, weight.shape[2:]
    is_large = how.row_size(input) * sizes.numel() > MAX_WINDOW_ELEMENTS and not how.is_only_way
    if how.row_size(weight) or is_large or (groups > 1 and min(weight.shape[1], groups // 8) > 1):
        return NotImplemented
    windows = list(zip(sizes, _each_axis(stride, axes), _each_axis(dilation, axes)))
    if padding == "same":
        spans = [spacing * (size - 1) for size, _, spacing in windows]
        widths = [(span // 2, span - span // 2) for span in spans]
    else:
        widths = [(width, width) for width in _each_axis(0 if padding == "valid" else padding, axes)]
    x = input.movedim(-axes - 1, -1)
    if groups > 1 and weight.shape[1] == 1:
        if sizes.numel() > MAX_TAPS:
            return NotImplemented
        x = x.unsqueeze(-1).expand(*x.shape, len(weight) // groups).flatten(-2)
        pairs = zip(_all_taps(_padded(x, widths), windows), weight.flatten(1).t().contiguous())
        y = functools.reduce(torch.add, [tap * factors for tap, factors in pairs])
    else:
        parts = []
        for columns, filters in zip(x.chunk(groups, -1), weight.chunk(groups)):
            columns = _padded(columns, widths)
            for axis in reversed(range(axes)):
                columns = torch.cat(_taps(columns, axis - axes - 1, *windows[axis]), -1)
            parts.append(functional.linear(columns, filters.movedim(1, -1).flatten(1)))
        y = torch.cat(parts, -1)
    y = y if bias is None else y + bias
    return y.movedim(-1, -axes - 1).contiguous()


def _pooled(axes: int, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, fill: float) -> list[Tensor]:
    windows = list(zip(*(_each_axis(value, axes) for value in (size, stride or size, dilation))))
    widths = [(width, width) for width in _each_axis(padding, axes)]
    return _all_taps(_padded(x.movedim(-axes - 1, -1), widths, fill), windows)


def _max_pool(
    axes: int,
    how: Spelling,
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if ceil_mode or return_indices or math.prod(_each_axis(kernel_size, axes)) > MAX_TAPS:
        return NotImplemented
    best, *others = _pooled(axes, input, kernel_size, stride, padding, dilation, -math.inf)
    for tap in others:  # the first of equal maxima gets the gradient
        best = torch.where((tap > best) | tap.isnan(), tap, best)
    return best.movedim(-1, -axes - 1).contiguous()


def _average_pool(
    axes: int,
    how: Spelling,
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    count: Any = math.prod(_each_axis(kernel_size, axes))
    if ceil_mode or count > MAX_TAPS:
        return NotImplemented
    if not count_include_pad:
        ones = torch.ones(1, *input.shape[-axes:], dtype=input.dtype, device=input.device)
        count = sum(_pooled(axes, ones, kernel_size, stride, padding, 1, 0))
    total = functools.reduce(torch.add, _pooled(axes, input, kernel_size, stride, padding, 1, 0))
    return (total / (divisor_override or count)).movedim(-1, -axes - 1).contiguous()


for _axes in (1, 2):
    for _home in (torch, functional):  # torch 2.11 does not show the one inside the other
        RESPELLED[getattr(_home, f"max_pool{_axes}d")] = functools.partial(_max_pool, _axes)
    RESPELLED[getattr(functional, f"avg_pool{_axes}d")] = functools.partial(_average_pool, _axes)


@_respells(torch.batch_norm)
def batch_norm(
    how: Spelling,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Any:
    if not training or not how.is_only_way:
        return NotImplemented
    x = input.movedim(1, -1)
    others, count = list(range(x.dim() - 1)), x.numel() // x.shape[-1]
    mean = x.mean(others)
    deviation = x - mean
    variance = (deviation * deviation).mean(others)
    for running, new in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
        if running is not None:
            running.copy_(running.detach() * (1 - momentum) + new.detach() * momentum)
    y = deviation * (variance + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1).contiguous()


# Linear algebra. Where a pivot is near zero, it is for torch to say whether the matrix is singular.


def _tolerance(matrix: Tensor) -> float:
    return 4 * matrix.shape[-1] * torch.finfo(matrix.dtype).eps


class Inversion(torch.autograd.Function):
    """Gauss-Jordan elimination with partial pivoting. Gives the inverse, the determinant, its sign and its log."""

    @staticmethod
    def forward(ctx: Any, how: Spelling, matrix: Tensor) -> tuple[Tensor, ...]:
        size = matrix.shape[-1]
        lines = torch.arange(size, device=matrix.device)
        least = matrix.abs().amax(-2) * _tolerance(matrix)
        rest = torch.cat([matrix, (lines[:, None] == lines).to(matrix.dtype).expand_as(matrix)], -1)
        pivots = []
        for k in range(size):
            own = best = rest[..., k : k + 1, :]
            sign: Any = 1.0
            if k < size - 1:
                chosen = rest[..., k:, :1].abs().argmax(-2, keepdim=True) + k
                best = rest.gather(-2, chosen.expand_as(own))
                rest = torch.where(lines[:, None] == chosen, own, rest)
                sign = torch.where(chosen[..., 0, 0] == k, 1.0, -1.0)
            pivots.append(best[..., 0, 0] * sign)
            scaled = best[..., 1:] / best[..., :1]
            rest = torch.where(lines[:, None] == k, scaled, rest[..., 1:] - rest[..., :1] * scaled)
        stacked = torch.stack(pivots, -1)
        how.require(stacked.abs() > least)
        determinant, signs = (_product(leaf) for leaf in (stacked, stacked.sign()))
        ctx.save_for_backward(rest, determinant)
        ctx.mark_non_differentiable(signs)
        ctx.set_materialize_grads(False)
        return rest, determinant, signs, stacked.abs().log().sum(-1)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, Any]:
        (inverse, determinant), (of_inverse, of_determinant, _, of_log) = ctx.saved_tensors, grads
        terms = [] if of_inverse is None else [-(inverse.mT @ of_inverse @ inverse.mT)]
        terms += [] if of_determinant is None else [(of_determinant * determinant)[..., None, None] * inverse.mT]
        terms += [] if of_log is None else [of_log[..., None, None] * inverse.mT]
        return None, functools.reduce(torch.add, terms) if terms else None


def _on_matrix(spell: Callable[..., Any]) -> Callable[..., Any]:
    def checked(how: Spelling, matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("check_errors", None)
        fits = matrix.dim() > 1 and 0 < matrix.shape[-1] <= MAX_MATRIX_SIDE and matrix.dtype is torch.float32
        return spell(how, matrix, *args, **kwargs) if fits else NotImplemented

    return checked


def _inverted(how: Spelling, matrix: Tensor) -> Any:
    return Inversion.apply(how, matrix)  # type: ignore[no-untyped-call]


@_respells(torch.linalg.inv, torch.inverse, Tensor.inverse)
@_on_matrix
def inverse(how: Spelling, matrix: Tensor) -> Any:
    return _inverted(how, matrix)[0] if how.row_size(matrix) else torch.linalg.inv_ex(matrix, check_errors=True)[0]


@_respells(torch.linalg.det, torch.det, Tensor.det)
@_on_matrix
def determinant(how: Spelling, matrix: Tensor) -> Any:
    return _inverted(how, matrix)[1]


@_respells(torch.linalg.slogdet, torch.slogdet, Tensor.slogdet)
@_on_matrix
def signed_log_determinant(how: Spelling, matrix: Tensor) -> Any:
    return return_types.linalg_slogdet(_inverted(how, matrix)[2:])  # type: ignore[attr-defined]


@_respells(torch.logdet, Tensor.logdet)
@_on_matrix
def log_determinant(how: Spelling, matrix: Tensor) -> Any:
    _, _, sign, log = _inverted(how, matrix)
    return torch.where(sign < 0, math.nan, log)


@_respells(torch.linalg.solve)
@_on_matrix
def solve(how: Spelling, matrix: Tensor, other: Tensor, *, left: bool = True) -> Any:
    if other.dim() == 1 or other.shape == matrix.shape[:-1]:
        return (inverse(how, matrix) @ other.unsqueeze(-1)).squeeze(-1)
    return inverse(how, matrix) @ other if left else other @ inverse(how, matrix)


@_respells(torch.linalg.solve_triangular)
@_on_matrix
def solve_triangular(
    how: Spelling, matrix: Tensor, other: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    lines = torch.arange(matrix.shape[-1], device=matrix.device)
    inside = lines[:, None] <= lines if upper else lines[:, None] >= lines
    triangle = torch.where(inside, matrix, 0)
    triangle = torch.where(lines[:, None] == lines, 1, triangle) if unitriangular else triangle
    inverted = torch.where(inside, inverse(how, triangle), 0)
    return inverted @ other if left else other @ inverted


@_respells(torch.linalg.cholesky, torch.cholesky, Tensor.cholesky)
@_on_matrix
def cholesky(how: Spelling, matrix: Tensor, upper: bool = False) -> Any:
    """It reads one triangle, but its gradient is symmetric."""
    matrix = matrix.mT if upper else matrix
    mean = (matrix + matrix.mT) / 2
    rest, lines = matrix.detach() + (mean - mean.detach()), torch.arange(matrix.shape[-1], device=matrix.device)
    columns, is_positive = [], []
    for k in range(len(lines)):
        is_positive.append(rest[..., k, 0] > matrix[..., k, k].abs() * _tolerance(matrix))
        column = torch.where(lines >= k, rest[..., 0] / rest[..., k : k + 1, 0].sqrt(), 0)
        columns.append(column)
        rest = rest[..., 1:] - column[..., None] * column[..., None, k + 1 :] if k + 1 < len(lines) else rest
    how.require(torch.stack(is_positive, -1))
    return torch.stack(columns, -2 if upper else -1)


@_respells(torch.cholesky_solve, Tensor.cholesky_solve)
def cholesky_solve(how: Spelling, other: Tensor, factor: Tensor, upper: bool = False) -> Any:
    factor = factor.mT if upper else factor
    inverted = inverse(how, factor.detach().tril() + (factor - factor.detach()))
    return inverted if inverted is NotImplemented else inverted.mT @ (inverted @ other)


def _with_info(name: str, spell: Callable[..., Any]) -> None:
    def spelled(how: Spelling, matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not how.row_size(matrix) or (result := spell(how, matrix, *args, **kwargs)) is NotImplemented:
            return NotImplemented
        info = matrix.new_zeros(matrix.shape[:-2], dtype=torch.int32)
        return getattr(return_types, f"linalg_{name}")((result, info))

    RESPELLED[getattr(torch.linalg, name)] = spelled


_with_info("inv_ex", inverse)
_with_info("solve_ex", solve)
_with_info("cholesky_ex", cholesky)


# Products. Torch's own derivatives divide, and so must ask whether there is a zero.


def _product(x: Tensor) -> Tensor:
    while (size := x.shape[-1]) > 1:
        half = size // 2
        x = torch.cat([x[..., :half] * x[..., half : 2 * half], x[..., 2 * half :]], -1)
    return x[..., 0]


@_respells(torch.prod, Tensor.prod)
def product(how: Spelling, input: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if dtype is not None or not input.is_floating_point() or not input.numel():
        return NotImplemented
    if dim is None:
        return _product(input.flatten())
    result = _product(input.movedim(dim, -1))
    return result.unsqueeze(dim) if keepdim else result


@_respells(torch.cumprod, Tensor.cumprod)
def running_product(how: Spelling, input: Tensor, dim: int, dtype: Any = None) -> Any:
    if dtype is not None or not input.is_floating_point():
        return NotImplemented
    x, shift = input.movedim(dim, -1), 1
    while shift < x.shape[-1]:
        x, shift = torch.cat([x[..., :shift], x[..., shift:] * x[..., :-shift]], -1), 2 * shift
    return x.movedim(-1, dim).contiguous()


# Sorting. Of equal elements, the earlier comes first.


def _first_in_order(how: Spelling, input: Tensor, count: int, dim: int, descending: bool) -> Any:
    """The values and their positions."""
    x = input.movedim(dim, -1)
    size, keys = x.shape[-1], x.detach()
    if not 0 < count <= size or input.dtype is torch.bool:
        return NotImplemented
    places = torch.arange(size, device=x.device)
    if count <= MAX_PICKED and 3 * count < size and input.is_floating_point():
        keys, picks = keys if descending else -keys, []
        is_left = torch.ones_like(keys, dtype=torch.bool)
        for _ in range(count):
            best = torch.where(is_left, keys, -math.inf).amax(-1, keepdim=True)
            picks.append(torch.where(is_left & (keys == best), places, size - 1).amin(-1, keepdim=True))
            is_left = is_left & (places != picks[-1])
        order = torch.cat(picks, -1)
    elif size <= MAX_SORTED:
        own, other = keys.unsqueeze(-2), keys.unsqueeze(-1)
        is_ahead = (other > own if descending else other < own) | ((other == own) & (places[:, None] < places))
        ranks = is_ahead.sum(-2, dtype=torch.int32)
        is_at = ranks.unsqueeze(-1) == places[:count].int()
        order = torch.where(is_at, places[:, None].int(), 0).amax(-2).long()
    else:
        return NotImplemented
    how.require(~keys.isnan())
    return tuple(leaf.movedim(-1, dim).contiguous() for leaf in (x.gather(-1, order), order))


@_respells(torch.sort, Tensor.sort)
def sort(how: Spelling, input: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    found = _first_in_order(how, input, input.shape[dim], dim, descending)
    return found if found is NotImplemented else return_types.sort(found)


@_respells(torch.argsort, Tensor.argsort)
def argsort(how: Spelling, input: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    found = _first_in_order(how, input, input.shape[dim], dim, descending)
    return found if found is NotImplemented else found[1]


@_respells(torch.topk, Tensor.topk)
def topk(how: Spelling, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    found = _first_in_order(how, input, k, dim, largest) if sorted else NotImplemented
    return found if found is NotImplemented else return_types.topk(found)
