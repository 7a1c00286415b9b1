"""The net under all that a replayer cannot know of: a second run must give what the first gave."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anyrnn._core.compare import all_close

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
    if abs(digests[0] - digests[1]) > DIGEST_TOLERANCE * digests[1] or not all_close(
        found, expected, TOLERANCE, floor=0
    ):
        raise RuntimeError(
            f"{name} gave another result when backward ran it again, so its gradient would be wrong; what it computes "
            "must not depend on grad mode, or on lists, dicts, globals or other objects that it changes as it runs"
        )
