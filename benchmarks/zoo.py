"""scan on each cell of the torchrecurrent package, beside that package's own layer: float32, forward and backward."""

import argparse
import statistics

import torch
import torchrecurrent
from measure import geometric_mean, ratio, require_same, take_turns, worst_error
from speed import read_shape
from torch import nn
from workloads import Case

import anyrnn

NAMES = sorted(name.removesuffix("Cell") for name in torchrecurrent.__all__ if name.endswith("Cell"))


class DelayLine(nn.Module):
    """tauGRU's layer, not its cell, keeps the earlier states that the cell takes as a third argument."""

    def __init__(self, cell, delay):
        super().__init__()
        self.cell, self.delay = cell, delay

    def initial_state(self, n):
        return tuple(self.cell.weight_hh.new_zeros(n, self.cell.hidden_size) for _ in range(1 + self.delay))

    def forward(self, x, state):
        return self.cell(x, state[0], state[-1]), *state[:-1]


def cell_of(layer):
    return DelayLine(layer.cells[0], layer.delay) if isinstance(layer, torchrecurrent.tauGRU) else layer.cells[0]


def compared(name, layer, steps, rows):
    """The case, its contenders once they agree with the float64 loop, and a float32 loop's own error."""
    x, upstream = (torch.randn(steps, rows, layer.hidden_size) for _ in range(2))
    case = Case(cell_of(layer), x.requires_grad_(), upstream)
    contenders = {"anyrnn": case.ours, "layer": case.train(lambda: layer(case.x)[0], layer)}
    exact = case.reference(torch.float64)
    rounding = max(worst_error(case.reference(torch.float32, nudge), exact) for nudge in (-1, 0, 1))
    for who, run in contenders.items():
        require_same(f"{name} by {who}", run(), exact, rounding)
    return case, contenders, rounding


def measure(name, steps, rows, hidden, seconds):
    torch.manual_seed(0)
    layer = getattr(torchrecurrent, name)(hidden, hidden)
    case, contenders, rounding = compared(name, layer, steps, rows)
    # Some cells are so chaotic that anything passes over all the steps. Over a few, only the right result does.
    compared(name, layer, min(steps, 8), rows)
    return take_turns(contenders, seconds), anyrnn.explain(case.cell, case.x).backend, rounding


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    parser.add_argument("--shape", type=read_shape, default="M", help="S, M, L, XL, or T,B,H")
    parser.add_argument("--seconds", type=float, default=2, help="for each cell")
    args = parser.parse_args(argv)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, T, B, H = {args.shape}")
    print("Ratios are the layer's time over anyrnn's: the median, with quartiles.")
    medians = {}
    for name in args.only:
        times, backend, rounding = measure(name, *args.shape, args.seconds)
        ours, theirs = (1e3 * statistics.median(times[who]) for who in ("anyrnn", "layer"))
        speedup = ratio(times["layer"], times["anyrnn"])
        medians[name] = speedup.median
        note = f"; a float32 loop is itself off by {rounding:.0e}" if rounding > 1e-4 else ""
        print(f"  {name:<23}{ours:7.2f} ms   layer {theirs:7.2f} ms   {speedup!s:<24}{backend}{note}", flush=True)
    least = min(medians, key=medians.get)
    print(f"geometric mean {geometric_mean(medians.values()):.2f}x, least {medians[least]:.2f}x ({least})")


if __name__ == "__main__":
    main()
