"""scan beside the user's own loop, for a cell of each family: forward and backward. It fails below the floor."""

import argparse
import contextlib
import copy
import statistics
import warnings

import torch
from family_cells import FAMILIES
from measure import ratio, require_same, take_turns, worst_error
from speed import read_shape
from torch.nn.utils import parametrize

import anyrnn

LARGE = ("conv-encoder", "conv-lstm", "graph")  # these run at a quarter of T and of B
FLOOR = 0.9


def loop(cell, x, context):
    extra = {} if context is None else {"context": context}
    state, outputs = cell.initial_state(x.shape[1]), []
    for x_t in x.unbind(0):
        if cell.returns_output:
            y, state = cell(x_t, state, **extra)
        else:
            state = cell(x_t, state, **extra)
            y = state[0] if isinstance(state, tuple) else state
        outputs.append(y)
    return torch.stack(outputs)


def scan(cell, x, context):
    return anyrnn.scan(cell, x, context=context)[0]


def setting(family):
    return parametrize.cached() if family.cached else contextlib.nullcontext()


def contender(run, family, upstream, dtype=torch.float32, nudge=0):
    """Gives the output and every gradient, with the arguments moved by `nudge` units in their last place."""
    cell = family.cell if dtype == torch.float32 else copy.deepcopy(family.cell).to(dtype)
    sources, upstream = list(cell.parameters()), upstream.to(dtype)

    def own(tensor):
        if not tensor.is_floating_point():
            return tensor
        sources.append((tensor.view(torch.int32) + nudge).view(torch.float32).to(dtype).requires_grad_())
        return sources[-1]

    x = own(family.x)
    context = family.context and tuple({name: own(leaf) for name, leaf in of.items()} for of in family.context)

    def train():
        with setting(family):
            y = run(cell, x, context)
        return y, *torch.autograd.grad(y, sources, upstream)

    return train


def seeded(run):
    """So that random cells draw the same masks."""
    torch.manual_seed(1)
    return run()


def measure(name, steps, rows, hidden, seconds, dtype):
    torch.manual_seed(0)
    family = FAMILIES[name](steps, rows, hidden)
    with torch.no_grad():
        upstream = torch.randn_like(loop(family.cell, family.x, family.context))
    contenders = {"anyrnn": contender(scan, family, upstream, dtype), "loop": contender(loop, family, upstream, dtype)}
    exact = seeded(contender(loop, family, upstream, torch.float64))
    rounding = max(worst_error(seeded(contender(loop, family, upstream, nudge=nudge)), exact) for nudge in (-1, 0, 1))
    require_same(name, seeded(contenders["anyrnn"]), exact, rounding)
    with setting(family):
        backend = anyrnn.explain(family.cell, family.x, context=family.context).backend
    return take_turns(contenders, seconds), backend if dtype == torch.float32 else ""


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="NAME")
    parser.add_argument("--shape", type=read_shape, default="M", help="S, M, L, XL, or T,B,H")
    parser.add_argument("--seconds", type=float, default=3, help="for each family")
    parser.add_argument("--float64", action="store_true", help="which has no kernels")
    args = parser.parse_args(argv)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, T, B, H = {args.shape}")
    print("Ratios are the loop's time over anyrnn's: the median, with quartiles.")
    slow = []
    for name in args.only:
        steps, rows, hidden = args.shape
        if name in LARGE:
            steps, rows = max(steps // 4, 1), max(rows // 4, 1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "anyrnn")  # the table names the backend
            times, backend = measure(
                name, steps, rows, hidden, args.seconds, torch.float64 if args.float64 else torch.float32
            )
        ours, theirs = (1e3 * statistics.median(times[who]) for who in ("anyrnn", "loop"))
        speedup = ratio(times["loop"], times["anyrnn"])
        print(f"  {name:<20}{ours:8.2f} ms   loop {theirs:8.2f} ms   {speedup!s:<24}{backend}", flush=True)
        slow += [name] * (speedup.median < FLOOR)
    if slow and args.seconds:
        raise SystemExit(f"Below {FLOOR}x the loop: {', '.join(slow)}")


if __name__ == "__main__":
    main()
