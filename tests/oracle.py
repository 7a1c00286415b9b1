"""The meaning of scan as a float64 loop over each row alone. It shares no code with the package."""

import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import gpu
import torch
from torch.utils._pytree import tree_leaves, tree_map

import anyrnn
from anyrnn._run.arguments import read_call
from anyrnn._run.execute import run
from anyrnn._scan import as_given

BACKENDS = ["fused", "staged", "reference"] + ["triton"] * gpu.HAS_TRITON
COMPILED = ["fused", "staged"] + ["triton"] * gpu.HAS_TRITON


def scan(cell, x, state=None, *, backend, **options):
    """`anyrnn.scan`, with the staged backend too, and on the GPU for its kernels."""
    if backend == "triton":
        return gpu.scan(cell, x, state, backend=backend, **options)
    if backend != "staged":
        return anyrnn.scan(cell, x, state, backend=backend, **options)
    call = read_call(cell, x, state, **options)
    return as_given(call, run(call, backend))


def each(function, tree, *others):
    return tree_map(lambda leaf, *rest: None if leaf is None else function(leaf, *rest), tree, *others)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def widen(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def row_by_row(
    cell, x, state, initial, *, lengths=None, mask=None, starts=None, detach=None, context=None, reverse=False
):
    steps, rows = tensors(x)[0].shape[:2]

    def step(x_t, s, b):
        extra = {} if context is None else {"context": each(lambda leaf: leaf[b : b + 1], context)}
        result = cell(x_t, s, **extra)
        return result if getattr(cell, "returns_output", False) else (tensors(result)[0], result)

    def boundary(s, t, b):
        if detach is not None and detach[t, b]:
            s = each(torch.Tensor.detach, s)
        return each(lambda leaf: leaf[b : b + 1], initial) if starts is not None and starts[t, b] else s

    with torch.no_grad():
        first = step(each(lambda leaf: leaf.new_ones(1, *leaf.shape[2:]), x), each(lambda leaf: leaf[:1], state), 0)
    blank = each(torch.zeros_like, first[0])
    ys, finals = [], []
    for b in range(rows):
        s, y = each(lambda leaf, b=b: leaf[b : b + 1], state), [blank] * steps
        times = range(steps if lengths is None else int(lengths[b]))
        for t in reversed(times) if reverse else times:
            if not reverse:
                s = boundary(s, t, b)
            if mask is None or mask[t, b]:
                y[t], s = step(each(lambda leaf, t=t, b=b: leaf[t, b : b + 1], x), s, b)
            if reverse and t > 0:
                s = boundary(s, t, b)
        ys.append(each(lambda *leaves: torch.stack(leaves), *y))
        finals.append(s)
    return each(lambda *leaves: torch.cat(leaves, 1), *ys), each(lambda *leaves: torch.cat(leaves), *finals)


def assert_close(found, expected, name="", tolerance=1e-5, floor=1e-3):
    """Relative to the tensor's largest element. None counts as zeros."""
    if found is None and expected is None:
        return
    found = torch.zeros_like(expected) if found is None else found
    expected = torch.zeros_like(found) if expected is None else expected
    assert found.shape == expected.shape, name
    if found.numel():
        error = (found.detach().double() - expected.detach().double()).abs().max()
        scale = expected.detach().double().abs().max().clamp(min=floor)
        assert error <= tolerance * scale, f"{name} is off by {error / scale:.1e} relative"


def gradients(results, upstream, sources):
    pairs = [(result, grad.to(result.dtype)) for result, grad in zip(results, upstream) if result.requires_grad]
    wanted = [source for source in sources if source.requires_grad]
    if not pairs:
        return [None] * len(sources)
    results, upstream = zip(*pairs)
    found = iter(torch.autograd.grad(results, wanted, upstream, allow_unused=True))
    return [next(found) if source.requires_grad else None for source in sources]


def compare(cell, x, state=None, *, backend="fused", batch_first=False, tolerance=1e-5, floor=1e-3, **options):
    """Checks outputs, final state and every gradient. `x` and the flags are time first, whatever `batch_first` is."""
    context, memory = options.pop("context", None), options.pop("memory", None)
    given = each(lambda leaf: leaf.detach().requires_grad_(leaf.is_floating_point()), (x, state, context))
    turn = (lambda leaf: leaf.transpose(0, 1)) if batch_first else (lambda leaf: leaf)
    flags = {name: turn(options[name]) for name in ("mask", "starts", "detach") if options.get(name) is not None}
    y, final = scan(
        cell,
        each(turn, given[0]),
        given[1],
        context=given[2],
        memory=memory,
        backend=backend,
        batch_first=batch_first,
        **options | flags,
    )
    assert all(leaf.is_contiguous() for leaf in tensors(y))
    found = tensors((each(turn, y), final))

    wide_cell = copy.deepcopy(cell).double()
    wide = each(lambda leaf: widen(leaf.detach()).requires_grad_(leaf.is_floating_point()), given)
    initial = cell_initial(wide_cell, final)
    expected = tensors(
        row_by_row(wide_cell, wide[0], initial if state is None else wide[1], initial, context=wide[2], **options)
    )

    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert widen(ours).dtype == theirs.dtype
        assert_close(ours, theirs, f"result {position}", tolerance, floor)
    upstream = [torch.randn(leaf.shape) for leaf in found]
    sources = {f"argument {position}": leaf for position, leaf in enumerate(tensors(given))} | dict(
        cell.named_parameters()
    )
    ours = gradients(found, upstream, list(sources.values()))
    theirs = gradients(expected, upstream, [*tensors(wide), *wide_cell.parameters()])
    for name, left, right in zip(sources, ours, theirs, strict=True):
        assert_close(left, right, f"gradient of {name}", tolerance, floor)
    return y, final


def by_hand(cell, x, h, taken=None):
    """The batched loop, for a cell that returns one tensor. Rows that have not `taken` a step keep their state."""
    outputs = []
    for t, x_t in enumerate(x):
        new = cell(x_t, h)
        h = new if taken is None else torch.where(taken[t, :, None], new, h)
        outputs.append(new if taken is None else new * taken[t, :, None])
    return torch.stack(outputs), h


def assert_as_by_hand(cell, x, h, sources=None, taken=None, **options):
    """On the very same cell, for what cannot be copied. Both runs draw the same numbers, and as many."""
    sources = list(cell.parameters()) if sources is None else sources
    results = []
    for loop in (lambda: anyrnn.scan(cell, x, h, **options), lambda: by_hand(cell, x, h, taken)):
        torch.manual_seed(7)
        found = loop()
        upstream = [torch.randn(leaf.shape) for leaf in found]
        wanted = [leaf for leaf in found if leaf.requires_grad]
        grads = torch.autograd.grad(wanted, sources, upstream, retain_graph=True, allow_unused=True) if wanted else ()
        results.append([*found, *upstream, *grads])
    for position, (ours, theirs) in enumerate(zip(*results, strict=True)):
        assert (ours is None) == (theirs is None), position
        assert_close(ours, theirs, f"tensor {position}")


def cell_initial(cell, like):
    if hasattr(cell, "initial_state"):
        return each(widen, cell.initial_state(len(tensors(like)[0])))
    return each(lambda leaf: torch.zeros_like(widen(leaf)), like)


def random_flags(steps, rows):
    return {
        "lengths": torch.randint(0, steps + 1, (rows,)),
        "mask": torch.rand(steps, rows) < 0.8,
        "starts": torch.rand(steps, rows) < 0.15,
        "detach": torch.rand(steps, rows) < 0.15,
    }


def python(source, env=None, timeout=180):
    """Runs a program in a new process, with the tests' helpers at hand, and gives what it printed."""
    folders = [Path(__file__).parent, Path(__file__).parent.parent / "benchmarks"]
    env = {**(env or os.environ)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, folders), env.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        capture_output=True,
        text=True,
        env=env,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
