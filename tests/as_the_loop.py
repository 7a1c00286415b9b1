"""Compares a call with a hand-written float64 loop over the whole batch, on a copy of the cell."""

import copy
import dataclasses
import warnings

import torch
from torch import nn

import anyrnn


def leaves_of(tree):
    if dataclasses.is_dataclass(tree):
        tree = vars(tree)
    if isinstance(tree, (tuple, list, dict)):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_of(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def widened(tensor):
    wide = tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)
    return wide if tensor.is_floating_point() or tensor.is_complex() else tensor.clone()


def wide_copy(cell):
    held = [value for module in cell.modules() for value in (*vars(module).values(), *module._buffers.values())]
    copies = {id(leaf): widened(leaf) for leaf in leaves_of([value for value in held if not isinstance(value, dict)])}
    copies |= {id(leaf): nn.Parameter(widened(leaf), leaf.requires_grad) for leaf in cell.parameters()}
    return copy.deepcopy(cell, copies)


def stored_in(cell):
    return [leaf for module in cell.modules() for leaf in leaves_of(dict(sorted(_attributes(module))))]


def _attributes(module):
    return [(name, value) for name, value in (vars(module) | module._buffers).items() if not name.startswith("_")]


def assert_near(found, expected, tolerance, name):
    if found is None or expected is None:
        assert all(leaf is None or not leaf.any() for leaf in (found, expected)), name
        return
    assert found.shape == expected.shape and widened(found).dtype == expected.dtype, name
    if found.numel():
        error = (widened(found) * 1.0 - expected.detach() * 1.0).abs().max()
        assert error <= tolerance * (expected.detach() * 1.0).abs().max().clamp(min=0.1), f"{name} is off by {error}"


def loop(cell, x, state, context, starts, detach, reverse):
    """The cell gives `(output, state)`, and its state is a tensor or a tuple."""
    outputs = {}

    def boundary(t, leaf):
        rows = (slice(None), *[None] * (leaf.dim() - 1))
        leaf = leaf if detach is None else torch.where(detach[t][rows], leaf.detach(), leaf)
        return leaf if starts is None else torch.where(starts[t][rows], 0, leaf)

    def crossed(t):
        return tuple(boundary(t, leaf) for leaf in state) if isinstance(state, tuple) else boundary(t, state)

    for t in reversed(range(len(x))) if reverse else range(len(x)):
        state = state if reverse else crossed(t)
        outputs[t], state = cell(x[t], state, **({} if context is None else {"context": context}))
        state = crossed(t) if reverse and t else state
    return torch.stack([outputs[t] for t in range(len(x))]), state


def assert_as_the_loop(
    cell, x, state, *, context=None, starts=None, detach=None, reverse=False, tolerance=2e-5, backend="fused", **options
):
    """Results, gradients, and the tensors that the cell is left with."""
    twin, is_tuple = wide_copy(cell), isinstance(state, tuple)
    given = [
        leaf.detach().requires_grad_(leaf.is_floating_point() or leaf.is_complex())
        for leaf in leaves_of((x, state, context))
    ]
    wide = [widened(leaf).requires_grad_(leaf.requires_grad) for leaf in given]

    def arguments(leaves):
        nested = tuple(leaves[1 : 1 + len(state)]) if is_tuple else leaves[1]
        return leaves[0], nested, None if context is None else leaves[-1]

    ours_x, ours_state, ours_context = arguments(given)
    flags = {"starts": starts, "detach": detach, "reverse": reverse}
    with warnings.catch_warnings(action="ignore" if backend == "auto" else "error"):
        found = leaves_of(
            anyrnn.scan(cell, ours_x, ours_state, context=ours_context, backend=backend, **flags, **options)
        )
    expected = leaves_of(loop(twin, *arguments(wide), **flags))
    found, expected = found + stored_in(cell), expected + stored_in(twin)
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_near(ours, theirs, tolerance, f"result {position}")
    used = [at for at, leaf in enumerate(expected) if leaf.requires_grad]
    upstream = {at: torch.randn_like(found[at]) for at in used}
    grads = []
    for results, sources in ((found, [*given, *cell.parameters()]), (expected, [*wide, *twin.parameters()])):
        pairs = [results[at] for at in used], [upstream[at].to(results[at].dtype) for at in used]
        sources = [leaf for leaf in sources if leaf.requires_grad]
        grads.append(torch.autograd.grad(pairs[0], sources, pairs[1], allow_unused=True))
    for position, (ours, theirs) in enumerate(zip(*grads, strict=True)):
        assert_near(ours, theirs, tolerance, f"gradient {position}")


class Step(nn.Module):
    """A function of `(self, x, state)` with random weights of the given shapes. Its state is also its output."""

    def __init__(self, function, dtype=torch.float32, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, nn.Parameter(torch.randn(part, dtype=dtype) / 3) if type(part) is tuple else part)

    def forward(self, x, state, **context):
        following = self.function(self, x, state, **context)
        return leaves_of(following)[0], following
