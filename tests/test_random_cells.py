"""Cells put together at random from the supported ops, on every backend. Set CELLS in the environment for more."""

import os
import random

import pytest
import torch
from oracle import assert_close, compare, gradients, random_flags, scan, tensors
from random_cells import CPU_OPS, OPS, RandomCell


@pytest.mark.parametrize("seed", range(int(os.environ.get("CELLS", "24"))))
@pytest.mark.parametrize("kernels", ["fused", "triton"])
@pytest.mark.sampled
def test_every_backend_agrees_with_the_float64_loop(seed, kernels):
    choose = random.Random(seed)
    width, length = choose.choice([3, 7, 16, 19, 33]), choose.choice([1, 2, 9, 17])
    steps, rows = choose.randint(1, 7), choose.randint(1, 9)
    cell, x, context = RandomCell(choose, width), torch.randn(steps, rows, width), torch.randn(rows, length, width)
    options = {name: value for name, value in random_flags(steps, rows).items() if choose.random() < 0.5}
    options |= {name: choose.random() < 0.3 for name in ("reverse", "batch_first")}
    backends = [
        kernels if all(op in OPS + CPU_OPS * (kernels == "fused") for op, *_ in cell.program) else "auto",
        "staged",
        "reference",
    ]
    for backend in backends:
        compare(cell, x, context=context, backend=backend, floor=0.1, tolerance=3e-5, **options)

    # A loss on one result alone has a backward of its own.
    options.pop("batch_first")
    chosen, sources, found = choose.randrange(len(cell.results)), [x, context, *cell.parameters()], []
    for backend in reversed(backends):
        results = tensors(scan(cell, x.requires_grad_(), context=context.requires_grad_(), backend=backend, **options))
        found.append(gradients([results[chosen]], [results[chosen].detach().cos()], sources))
        for ours, theirs in zip(found[-1], found[0]):
            assert_close(ours, theirs, floor=0.1, tolerance=3e-5)
