"""Exact gradients in bounded memory: `scan(memory=)` beside nn.LSTM and torch.utils.checkpoint, and `fold`.

Linux only. Each peak comes from a process of its own.
"""

import argparse
import functools
import statistics
import time

import torch
from measure import in_new_process, peak_during, ratio, require_same, status_bytes, take_turns
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyrnn

SHAPE = (8192, 32, 16, 128)  # T, B, input, hidden
SHARES = (0.2, 0.05, 0.01, 0.005, 0.002)  # of the unbounded memory
PIECES = (512, 128)  # steps in each checkpoint of nn.LSTM


def training_step(how, shape, setting):
    """`how` is a backend, with `setting` as its memory, or "nn.LSTM", with `setting` steps in each checkpoint."""
    steps, rows, inputs, hidden = shape
    torch.manual_seed(0)
    module = (nn.LSTM if how == "nn.LSTM" else nn.LSTMCell)(inputs, hidden)
    x, upstream = torch.randn(steps, rows, inputs, requires_grad=True), torch.randn(steps, rows, hidden)

    def forward(x):
        if how != "nn.LSTM":
            return anyrnn.scan(module, x, memory=setting, backend=how)[0]
        if setting is None:
            return module(x)[0]
        state, pieces = None, []
        for piece in x.split(setting):
            y, state = checkpoint(module, piece, state, use_reentrant=False)
            pieces.append(y)
        return torch.cat(pieces)

    def run(length=steps):
        y = forward(own := x[:length].detach().requires_grad_())
        return y, *torch.autograd.grad(y, [own, *module.parameters()], upstream[:length])

    return run


def peak_bytes(how, shape, setting):
    """Resident memory beyond x, y and their gradients."""
    run = training_step(how, shape, setting)
    run(2)
    steps, rows, inputs, hidden = shape
    return peak_during(run) - 4 * steps * rows * (inputs + hidden)


def against_budget(shape, backend, shares, pieces, rounds, plot):
    print("T={} B={} input={} hidden={}".format(*shape), f"on the {backend} backend")
    whole = in_new_process(peak_bytes, backend, shape, None)
    settings = [(backend, None), *[(backend, int(share * whole)) for share in shares]]
    settings += [("nn.LSTM", size) for size in (None, *pieces) if pieces]
    contenders = {setting: training_step(setting[0], shape, setting[1]) for setting in settings}
    expected = contenders[backend, None]()
    for setting, run in contenders.items():
        require_same(str(setting), run(), expected, 0)
    del expected
    times, curves = take_turns(contenders, 0, rounds), {}
    for how, setting in settings:
        peak, slower = in_new_process(peak_bytes, how, shape, setting), ratio(times[how, setting], times[backend, None])
        if how == "nn.LSTM":
            name = "nn.LSTM" + (f", checkpoints of {setting} steps" if setting else "")
        else:
            name = f"memory={setting / 1e6:.1f} MB ({setting / whole:.1%})" if setting else "memory=None"
        median = statistics.median(times[how, setting])
        print(f"  {name:<38} peak {peak / 1e6:7.1f} MB {median:6.2f} s   {slower} the unbounded time", flush=True)
        curves.setdefault(how, []).append((max(peak / 1e6, 1), median))
    if plot:
        draw(curves, shape, plot)


def draw(curves, shape, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for how, points in curves.items():
        label = "nn.LSTM, under torch.utils.checkpoint" if how == "nn.LSTM" else "anyrnn.scan(memory=)"
        axes.plot(*zip(*points), "o-", label=label)
        axes.annotate("unbounded", points[0], (0, 7), textcoords="offset points", ha="center", fontsize=8)
    axes.set(xscale="log", xlabel="Peak MB beyond x, y and their gradients", ylabel="Seconds for a training step")
    axes.set(ylim=(0, 1.1 * axes.get_ylim()[1]), title="LSTM, T={} B={} input={} hidden={}".format(*shape))
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=110)


class Folding:
    """An encoder, a cell and a read-out of the volume, on made-up events in chunks."""

    def __init__(self, events, chunk):
        torch.manual_seed(0)
        self.model = nn.ModuleList([nn.Linear(4, 16), nn.LSTMCell(16, 64), nn.Linear(64, 1)])
        self.events, self.chunk = events, chunk

    def chunks(self):
        generator = torch.Generator().manual_seed(0)
        for _ in range(self.events // self.chunk):
            keys = (torch.rand(self.chunk, 3, generator=generator).square() * torch.tensor([30, 30, 10])).long()
            yield {"x": torch.randn(self.chunk, 4, generator=generator), "keys": keys}

    def finish(self, keys, output):
        loss = self.model[2](anyrnn.to_dense(keys, output, (30, 30, 10))).square().mean()
        return loss, *torch.autograd.grad(loss, self.model.parameters())

    def folded(self):
        result = anyrnn.fold(self.model[1], self.chunks(), encode=self.model[0])
        return self.finish(result.keys, result.output)

    def in_memory(self, at_once):
        rnn, chunks = anyrnn.Stateful(self.model[1]), list(self.chunks())
        chunks = [{name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}] if at_once else chunks
        with rnn.connected():
            for chunk in chunks:
                rnn.step(self.model[0](chunk["x"]), keys=chunk["keys"])
            return self.finish(rnn.keys(), rnn.state()[0])


def fold_costs(events, chunk):
    """The process's whole peak, what the fold adds to it, and the seconds."""
    Folding(2 * chunk, chunk).folded()
    before, start = status_bytes("VmRSS"), time.perf_counter()
    added = peak_during(Folding(events, chunk).folded)
    return before + added, added, time.perf_counter() - start


def folds(events, rounds):
    print("fold: an encoder, an LSTM of width 64 and a read-out, on 9,000 keys")
    for chunk in (events // 200, events // 50):
        case = Folding(events, chunk)
        contenders = {"fold": case.folded, "connected()": functools.partial(case.in_memory, False)}
        contenders["one step()"] = functools.partial(case.in_memory, True)
        require_same("fold", case.folded(), case.in_memory(True), 0)
        times = take_turns(contenders, 0, rounds)
        ours = times.pop("fold")
        ratios = "   ".join(f"{ratio(ours, theirs)} that of {name}" for name, theirs in times.items())
        print(f"  {events:,} events in chunks of {chunk:,}: {statistics.median(ours):.2f} s   {ratios}", flush=True)


def longer_folds(events, rounds):
    """Each long fold runs amid ten short ones, so that both lengths meet the machine's noise for as long."""
    runs = {events: [], 10 * events: []}
    for count in rounds * [*5 * [events], 10 * events, *5 * [events]]:
        runs[count].append(in_new_process(fold_costs, count, events // 50))
    times = []
    for count, costs in runs.items():
        peak, added, took = map(statistics.median, zip(*costs))
        times.append([seconds for *_, seconds in costs])
        print(f"  {count:>10,} events: {took:5.1f} s, peak {peak / 1e6:.0f} MB, {added / 1e6:.0f} above the start")
    short = [statistics.fmean(times[0][first : first + 10]) for first in range(0, 10 * rounds, 10)]
    print(f"  ten times the events take {ratio(times[1], short)} the time", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["budget", "loop", "million", "fold", "longer"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shape", type=lambda text: tuple(map(int, text.split(","))), default=SHAPE, help="T,B,I,H")
    parser.add_argument("--shares", nargs="+", type=float, default=SHARES, help="budgets, over the unbounded memory")
    parser.add_argument("--pieces", nargs="*", type=int, default=PIECES, help="steps in a checkpoint of nn.LSTM")
    parser.add_argument("--events", type=int, default=1_000_000, help="for fold; the longer run has ten times as many")
    parser.add_argument("--rounds", type=int, default=9, help="for each set of ratios")
    parser.add_argument("--long-rounds", type=int, default=5, help="for the longer fold")
    parser.add_argument("--plot", metavar="FILE", help="draws time against memory; needs matplotlib")
    args = parser.parse_args(argv)
    if "budget" in args.parts:
        against_budget(args.shape, "fused", args.shares, args.pieces, args.rounds, args.plot)
    if "loop" in args.parts:
        against_budget((args.shape[0] // 2, *args.shape[1:]), "reference", [0.05], [], args.rounds, None)
    if "million" in args.parts:
        peak = in_new_process(peak_bytes, "fused", (1_000_000, 8, 16, 64), "64MB")
        print(f'T=1,000,000 B=8 input=16 hidden=64 with memory="64MB": peak {peak / 1e6:.1f} MB', flush=True)
    if "fold" in args.parts:
        folds(args.events, args.rounds)
    if "longer" in args.parts:
        longer_folds(args.events, args.long_rounds)


if __name__ == "__main__":
    main()
