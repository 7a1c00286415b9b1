"""What watching a step costs, and training while a Python float changes at every call."""

import argparse
import itertools

import torch
from measure import ratio, require_same, take_turns
from speed import SHAPES
from torch import nn
from torch.nn import functional

import anyrnn


class Scheduled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gru, self.temperature, self.rate = nn.GRUCell(width, width), 1.0, 0.0

    def forward(self, x, h):
        return self.gru(functional.dropout(x, self.rate) if self.rate else x, h) / self.temperature


class Watched(nn.LSTMCell):
    """The same kernel as torch's cell has, but a subclass may do anything."""


def loop(cell, x, state):
    outputs = []
    for x_t in x:
        state = cell(x_t, state)
        outputs.append(state if isinstance(state, torch.Tensor) else state[0])
    return torch.stack(outputs), state


def training(run, cell, x, state, before=lambda: None):
    upstream = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))

    def contender():
        before()
        y, _ = run(cell, x, state)
        return y, *torch.autograd.grad(y, [x, *cell.parameters()], upstream)

    return contender


def changing_float(name, first, seconds):
    cell, x = Scheduled(32), torch.randn(128, 16, 32, requires_grad=True)

    def annealing():
        calls = itertools.count()
        return lambda: (torch.manual_seed(0), setattr(cell, name, first * 0.99999 ** next(calls)))

    contenders = {run: training(run, cell, x, torch.zeros(16, 32), annealing()) for run in (anyrnn.scan, loop)}
    for _ in range(3):
        require_same(name, *(run() for run in contenders.values()), 0)
    times = take_turns(contenders, seconds)
    print(f"  {name:<12}{ratio(times[loop], times[anyrnn.scan])}", flush=True)


def watched_over_unwatched(name, seconds):
    steps, rows, width = SHAPES[name]
    x, state = torch.randn(steps, rows, width, requires_grad=True), (torch.zeros(rows, width),) * 2
    cells = {kind: kind(width, width) for kind in (Watched, nn.LSTMCell)}
    contenders = {kind: training(anyrnn.scan, cell, x, state) for kind, cell in cells.items()}
    times = take_turns(contenders, seconds)
    print(f"  {name:<4}{ratio(times[Watched], times[nn.LSTMCell])}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="for each line")
    args = parser.parse_args(argv)
    print("A training call of a subclass of nn.LSTMCell, which is watched, over one of nn.LSTMCell")
    for name in SHAPES:
        watched_over_unwatched(name, args.seconds)
    print("\nA GRU of width 32 on 16 rows, with a float that is new at each call: the loop's time over anyrnn's")
    changing_float("temperature", 2.0, args.seconds)
    changing_float("rate", 0.3, args.seconds)


if __name__ == "__main__":
    main()
