"""Decoders beside plain loops: `generate`, and training on sources whose padded length changes with each batch."""

import argparse
import itertools
import statistics
import time

import torch
from measure import ratio, take_turns
from torch import nn

import anyrnn

WORDS, END = 100, 0


class Speaker(nn.Module):
    """The end mark gains on the other words at each step, so that an untrained row ends within 40."""

    def __init__(self, width, samples):
        super().__init__()
        self.words, self.gru, self.head = nn.Embedding(WORDS, width), nn.GRUCell(width, width), nn.Linear(width, WORDS)
        self.register_buffer("end", 30.0 * (torch.arange(WORDS) == END))
        self.samples = samples

    def forward(self, token, state):
        h, left = self.gru(self.words(token), state[0]), state[1] - 1
        logits = self.head(h) - left * self.end
        return torch.multinomial(logits.softmax(1), 1)[:, 0] if self.samples else logits.argmax(1), (h, left)


def plain_decoding(cell, token, state, steps):
    tokens, done = [], torch.zeros(len(token), dtype=torch.bool)
    for _ in range(steps):
        token, state = cell(token, state)
        tokens.append(token.masked_fill(done, 0))
        done = done | (token == END)
        if done.all():
            break
    return torch.stack(tokens)


def generation(samples, grad, seconds, rows=16, width=64, steps=1000):
    cell, first = Speaker(width, samples), torch.randint(1, WORDS, (rows,))
    state = torch.zeros(rows, width), torch.linspace(4.5, 39.5, rows)[torch.randperm(rows), None]
    contenders = {
        "anyrnn": lambda: anyrnn.generate(cell, first, state, steps=steps, until=lambda token: token == END)[0],
        "loop": lambda: plain_decoding(cell, first, state, steps),
    }
    with torch.set_grad_enabled(grad):
        found, expected = (torch.manual_seed(1) and run() for run in contenders.values())
        if not torch.equal(found[: len(expected)], expected):
            raise SystemExit("generate differs from its loop")
        return take_turns(contenders, seconds)


class Attending(nn.GRUCell):
    def forward(self, x, h, context):
        return super().forward(x + ((context @ h[:, :, None]).softmax(1) * context).sum(1), h)


def changing_lengths(steps=25, rows=8, width=32, lengths=range(20, 60)):
    """The times of each length's first call and of a later one, and the loop's. One other length has come before."""
    cell, x, h = Attending(width, width), torch.randn(steps, rows, width), torch.zeros(rows, width)

    def loop(context):
        return torch.stack(list(itertools.accumulate(x, lambda h, x: cell(x, h, context), initial=h))[1:])

    def scan(context):
        return anyrnn.scan(cell, x, h, context=context)[0]

    def timed(run, length):
        context, start = torch.randn(rows, length, width, requires_grad=True), time.perf_counter()
        run(context).sum().backward()
        return time.perf_counter() - start

    for run in (scan, loop) * 3:
        timed(run, lengths[0] - 1)
    first, _, later, looped = ([timed(run, length) for length in lengths] for run in (scan, scan, scan, loop))
    return first, later, looped


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    print("Ratios are the loop's time over anyrnn's: the median, with quartiles.")
    rows = {}
    for name, samples, grad in (
        ("greedy", False, False),
        ("greedy, with grad", False, True),
        ("sampling", True, False),
    ):
        rows[name] = generation(samples, grad, args.seconds).values()
    first, later, looped = changing_lengths()
    rows |= {"a new source length": (first, looped), "a length that has come before": (later, looped)}
    for name, (ours, theirs) in rows.items():
        print(f"  {name:<32}{1e3 * statistics.median(ours):8.2f} ms   {ratio(theirs, ours)}")


if __name__ == "__main__":
    main()
