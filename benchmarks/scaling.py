"""How an LSTM's time follows threads, steps and rows, and its speed at the edges: one row, no grad, a tiny call."""

import argparse
import statistics

import torch
from measure import geometric_mean, ratio, require_same, take_turns
from speed import SHAPES
from workloads import dense, ragged

import anyrnn


def checked(case):
    require_same("anyrnn", case.ours(), case.reference(torch.float64), 0)
    return case


def report(name, first, second, seconds):
    """Gives the first one's time over the second's."""
    slower, faster = take_turns({"first": first, "second": second}, seconds).values()
    times = " / ".join(f"{1e3 * statistics.median(own):.2f}" for own in (slower, faster))
    print(f"  {name:<28}{ratio(slower, faster)}   {times} ms", flush=True)
    return ratio(slower, faster).median


def on_threads(count, run):
    def contender():
        if torch.get_num_threads() != count:  # this rebuilds a pool of threads, so only a turn's untimed call does it
            torch.set_num_threads(count)
        run()

    return contender


def threads(seconds):
    print("One thread's time over two threads'")
    before, matrix = torch.get_num_threads(), torch.randn(1024, 1024)
    report("torch.mm, 1024^3", *(on_threads(count, lambda: matrix @ matrix) for count in (1, 2)), seconds)
    for name in ("M", "L", "XL"):
        steps, rows, _ = SHAPES[name]
        skewed = dense(*SHAPES[name])
        skewed.options["lengths"] = (
            (steps * torch.linspace(1, 0.1, rows) ** 3).long().clamp(min=1)[torch.randperm(rows)]
        )
        for kind, case in (("dense", dense(*SHAPES[name])), ("lengths from 1 to T", skewed)):
            report(f"{name}, {kind}", *(on_threads(count, checked(case).ours) for count in (1, 2)), seconds)
    torch.set_num_threads(before)


def sizes(seconds):
    print("Time over that of the shape itself")
    for name in ("M", "L"):
        steps, rows, hidden = SHAPES[name]
        base, short = dense(steps, rows, hidden), checked(ragged(steps, rows, hidden))
        report(f"{name}, ten times the steps", dense(10 * steps, rows, hidden).ours, base.ours, seconds)
        report(f"{name}, ten times the rows", dense(steps, 10 * rows, hidden).ours, base.ours, seconds)
        report(f"{name}, {short.flop / base.flop:.0%} of the steps taken", short.ours, base.ours, seconds)


def edges(seconds):
    print("nn.LSTM's time over anyrnn's")
    shapes = {
        "one long row": (10_000, 1, 64),
        "one long, wide row": (1000, 1, 256),
        "one short, wide row": (128, 1, 256),
    }
    for name, shape in {**shapes, "a tiny call": (4, 2, 16)}.items():
        case = checked(dense(*shape))
        report(name, case.peers["nn.LSTM"], case.ours, seconds)


def fading(seconds):
    print("A loss on the last of 256 steps, whose gradient fades through the subnormal numbers")
    every, last = (dense(256, *SHAPES["M"][1:]) for _ in range(2))
    last.upstream[:-1] = 0
    report("nn.LSTM over anyrnn", last.peers["nn.LSTM"], checked(last).ours, seconds)
    report("over a loss on every step", last.ours, every.ours, seconds)


def inference(seconds):
    print("nn.LSTM's time over anyrnn's, under no_grad")
    found = []
    for name, (steps, rows, hidden) in SHAPES.items():
        layer, x = torch.nn.LSTM(hidden, hidden), torch.randn(steps, rows, hidden)
        cell = torch.nn.LSTMCell(hidden, hidden)
        cell.load_state_dict({key.removesuffix("_l0"): weight for key, weight in layer.state_dict().items()})
        pair = [lambda layer=layer, x=x: layer(x)[:1], lambda cell=cell, x=x: anyrnn.scan(cell, x)[:1]]
        with torch.no_grad():
            require_same("anyrnn", pair[1](), pair[0](), 0)
            found.append(report(name, *pair, seconds))
    print(f"  geometric mean {geometric_mean(found):.2f}x")


def main(argv=None):
    parts = {part.__name__: part for part in (threads, sizes, edges, fading, inference)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seconds", type=float, default=4, help="for each ratio")
    args = parser.parse_args(argv)
    for name in args.parts:
        parts[name](args.seconds)


if __name__ == "__main__":
    main()
