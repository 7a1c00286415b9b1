"""Compares a fused function with the same function untouched, in float64 too."""

import torch
from as_the_loop import assert_near
from torch.utils._pytree import tree_flatten

import anyrnn


def arguments(steps, rows, width, dtype=torch.float32):
    draw = torch.Generator().manual_seed(steps)
    shapes = (steps, rows, width), (rows, width), (width, width)
    return [
        (torch.randn(shape, generator=draw) / scale).to(dtype) for shape, scale in zip(shapes, (1, 1, 2 * width**0.5))
    ]


def outcome(function, given, grad):
    """All that it returns, its gradients, and the generator's state."""
    given = [leaf.clone().requires_grad_(grad) for leaf in given]
    torch.manual_seed(5)
    with torch.set_grad_enabled(grad):
        leaves, structure = tree_flatten(function(*given))
    state, draw = torch.get_rng_state(), torch.Generator().manual_seed(1)
    used = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    upstream = [torch.randn(leaf.shape, generator=draw).to(leaf.dtype) for leaf in used]
    grads = torch.autograd.grad(used, given, upstream, allow_unused=True) if used else ()
    return structure, leaves, grads, state


def assert_like_plain(function, fused, given, grad=True, tolerance=1e-4):
    ours, plain = outcome(fused, given, grad), outcome(function, given, grad)
    assert ours[0] == plain[0] and torch.equal(ours[3], plain[3])
    for at, (found, expected) in enumerate(zip([*ours[1], *ours[2]], [*plain[1], *plain[2]], strict=True)):
        if not isinstance(expected, torch.Tensor) and not isinstance(found, torch.Tensor):
            assert type(found) is type(expected) and found == expected, at
        elif found is None or expected is None:
            assert_near(found, expected, 0, f"tensor {at}")
        else:
            assert (found.dtype, found.requires_grad) == (expected.dtype, expected.requires_grad), at
            wide = torch.complex128 if expected.is_complex() else torch.float64
            assert_near(found.to(wide), expected.to(wide), tolerance, f"tensor {at}")


def backends(target):
    return {entry.backend for entry in anyrnn.report(target)}
