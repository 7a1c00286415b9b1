"""Whether two results are the same, within rounding."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.func import debug_unwrap

from anyrnn._core.modes import has_values

PIECE_SIZE = 1 << 16


def difference(found: Tensor | None, expected: Tensor | None) -> tuple[float, float]:
    """The largest error, and the largest finite element that is expected. None counts as zeros.

    Under vmap they are over all that it maps. Tensors without values, as on the meta device, never differ.
    """
    given = [side for side in (expected, found) if side is not None]
    if not given or not all(has_values(debug_unwrap(side)) for side in given):
        return 0.0, 0.0
    if given[0].numel() != given[-1].numel():
        return math.inf, 0.0
    zeros = given[0].new_zeros(()).expand(given[0].shape)
    sides = [zeros if side is None else side.detach().reshape(zeros.shape) for side in (found, expected)]
    error = scale = 0.0
    for ours, theirs in zip(*map(_pieces, sides)):
        # Whether an overflow ends as NaN or as an infinity is a matter of rounding.
        same = (ours == theirs) | ((ours.isnan() | theirs.isnan()) & ~ours.isfinite() & ~theirs.isfinite())
        errors = torch.where(same, 0, ours - theirs).abs().nan_to_num(math.inf, math.inf)
        error = max(error, float(debug_unwrap(errors).max()))
        scale = max(scale, float(debug_unwrap(theirs.abs().nan_to_num(0, 0)).max()))
    return error, scale


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """A weight's gradient may be most of the memory."""
    if tensor.numel() <= PIECE_SIZE:
        pieces = [tensor] if tensor.numel() else []
    else:
        longest = tensor.shape.index(max(tensor.shape))
        pieces = list(tensor.chunk(-(-tensor.numel() // PIECE_SIZE), longest))
    return (piece.cpu().to(torch.complex128 if piece.is_complex() else torch.float64) for piece in pieces)


def is_close(found: Tensor | None, expected: Tensor | None, tolerance: float = 0.0, floor: float = 1.0) -> bool:
    """Relative to the largest element, or to `floor` if that is larger. Integers must be equal."""
    if found is not None and expected is not None and has_values(found) and has_values(expected):
        if found.device == expected.device and found.dtype is expected.dtype and torch.equal(found, expected):
            return True
        if not (expected.is_floating_point() or expected.is_complex()):
            tolerance = 0.0
    error, scale = difference(found, expected)
    return error <= tolerance * max(scale, floor)


def all_close(
    found: Sequence[Tensor | None], expected: Sequence[Tensor | None], tolerance: float = 0.0, floor: float = 1.0
) -> bool:
    return all(is_close(ours, theirs, tolerance, floor) for ours, theirs in zip(found, expected, strict=True))


def rounding_of(tensors: Sequence[Tensor], least: float) -> float:
    """A tolerance for results of these dtypes."""
    return max([least, *(4 * torch.finfo(leaf.dtype).eps for leaf in tensors if leaf.is_floating_point())])
