"""The GPU kernels' results in half precision, beside the loop's."""

import copy

import torch
from gpu import DEVICE, moved
from oracle import assert_close, each, gradients, tensors
from ways_in import ALL, _no_whole_tape_under_a_budget, example  # noqa: F401

import anyrnn


def outcome(cell, given, backend, dtype, options):
    cell, given = copy.deepcopy(cell).to(DEVICE), moved(given, DEVICE)
    x, state, context = given = each(lambda leaf: leaf.detach().requires_grad_(leaf.is_floating_point()), given)
    torch.manual_seed(1)
    with torch.autocast("cuda", dtype):
        results = tensors(anyrnn.scan(cell, x, state, context=context, backend=backend, **options))
    upstream = [torch.randn(leaf.shape).to(DEVICE, dtype) for leaf in results]
    return results + gradients(results, upstream, [*tensors(given), *cell.parameters()])


def assert_as_the_loop(cell, x, state=None, context=None, dtype=torch.float16, backend="triton", **options):
    ours, theirs = (outcome(cell, (x, state, context), way, dtype, options) for way in (backend, "reference"))
    for position, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
        # The loop's state stays float32 for as long as some row holds the one that was given.
        assert found is None or expected is None or found.dtype == expected.dtype or (position and options)
        assert_close(found, expected, f"tensor {position}", tolerance=8 * torch.finfo(dtype).eps)
