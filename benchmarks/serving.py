"""Each form of serving call, beside one plain step of the same `GRUCell`, on one thread."""

import argparse
import itertools
import statistics

import torch
from measure import ratio, require_same, take_turns
from torch import nn

import anyrnn

CALLS = 200  # in each timed turn
BLOCK = 8


class Conditioned(nn.GRUCell):
    def forward(self, x, h, context):
        return super().forward(x + context, h)


class Nested(nn.GRUCell):
    def forward(self, x, h):
        h = super().forward(x["audio"] * x["gain"], h)
        return {"state": h, "level": h[:, :1]}, h


class Subclass(nn.GRUCell):
    """It is watched at each call, unless it is frozen."""


def forms(width):
    """For each: the class of its cell, whether that is frozen, and its call. All begin with the same step."""
    x, block, keys = torch.randn(1, width), torch.randn(BLOCK, 1, width), map(str, itertools.count())
    block[0], no, zeros = x, torch.tensor([False]), torch.zeros(1, width)
    nested = {"audio": x, "gain": torch.ones(1, 1)}
    return x, {
        "a step": (nn.GRUCell, True, lambda rnn: rnn.step(x)),
        "a step of a known key": (nn.GRUCell, True, lambda rnn: rnn.step(x, keys=["caller"])),
        "a step with starts": (nn.GRUCell, True, lambda rnn: rnn.step(x, starts=no)),
        "a step with context": (Conditioned, True, lambda rnn: rnn.step(x, context=zeros)),
        "a step with nested x and output": (Nested, True, lambda rnn: rnn.step(nested)["state"]),
        f"a block of {BLOCK} steps": (nn.GRUCell, True, lambda rnn: rnn(block)),
        "a step of a new string key": (nn.GRUCell, True, lambda rnn: rnn.step(x, keys=[next(keys)])),
        "an unfrozen step": (nn.GRUCell, False, lambda rnn: rnn.step(x)),
        "an unfrozen step of a subclass": (Subclass, False, lambda rnn: rnn.step(x)),
    }


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=48)
    parser.add_argument("--seconds", type=float, default=2, help="for each form")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    plain, h = nn.GRUCell(args.width, args.width), torch.zeros(1, args.width)
    x, calls = forms(args.width)
    print("The time of a call of Stateful, and the plain step's time over that: the median, with quartiles.")
    for name, (kind, frozen, call) in calls.items():
        cell = kind(args.width, args.width)
        cell.load_state_dict(plain.state_dict())
        rnn = anyrnn.Stateful(anyrnn.freeze(cell) if frozen else cell)
        require_same(name, [call(rnn).flatten()[: args.width]], [plain(x, h)[0]], 0)
        contenders = {
            "anyrnn": lambda call=call, rnn=rnn: [call(rnn) for _ in range(CALLS)],
            "plain": lambda: [plain(x, h) for _ in range(CALLS)],
        }
        times = take_turns(contenders, args.seconds)
        microseconds = statistics.median(times["anyrnn"]) / CALLS * 1e6
        print(f"  {name:<34}{microseconds:6.1f} us   {ratio(times['plain'], times['anyrnn'])}", flush=True)


if __name__ == "__main__":
    main()
