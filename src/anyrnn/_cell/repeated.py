"""The net under all that a twin cannot know of: a second run must give what the first gave."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Relative. Without grad, torch takes other routes through some layers, which round differently.
TOLERANCE = 1e-3
DIGEST_TOLERANCE = 1e-4


def digest(leaves: Sequence[Tensor]) -> float:
    """One number that depends on every element."""
    return sum(map(_finite_mass, leaves))


def _finite_mass(leaf: Tensor) -> float:
    sizes = leaf.detach().to(torch.promote_types(leaf.dtype, torch.float32)).abs()
    total = float(sizes.sum())
    return total if math.isfinite(total) else float(sizes.nan_to_num_(0, 0, 0).sum())


def require_repeated(
    found: Sequence[Tensor], expected: Sequence[Tensor], digests: tuple[float, float], name: str
) -> None:
    if abs(digests[0] - digests[1]) > DIGEST_TOLERANCE * digests[1] or not all(map(_close, found, expected)):
        raise RuntimeError(
            f"{name} gave another result when backward ran it again, so its gradient would be wrong; what it computes "
            "must not depend on grad mode, or on lists, dicts, globals or other objects that it changes as it runs"
        )


def _close(ours: Tensor, theirs: Tensor) -> bool:
    if torch.equal(ours, theirs):
        return True
    ours, theirs = (leaf.detach().to(torch.promote_types(leaf.dtype, torch.float32)) for leaf in (ours, theirs))
    scale = float(theirs.abs().nan_to_num(0, 0, 0).max()) if theirs.numel() else 0
    return torch.allclose(ours, theirs.to(ours.dtype), rtol=0, atol=TOLERANCE * scale, equal_nan=True)
