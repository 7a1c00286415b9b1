"""A converted layer beside torch's own, over widths, batch sizes and lengths: float32, one layer, input = hidden."""

import argparse
import copy
import functools
import itertools
import json
import statistics
import time
from unittest import mock

import torch
from measure import geometric_mean, require_same, worst_error
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import anyrnn
from anyrnn._nn import costs

MODES = ("training", "inference", "packed-training", "packed-inference")


def make_input(mode, steps, rows, width):
    x = torch.randn(steps, rows, width)
    if mode.startswith("packed"):
        lengths = torch.randint(max(steps // 10, 1), steps + 1, (rows,))
        lengths[rows // 2] = steps
        x = pack_padded_sequence(x, lengths, enforce_sorted=False)
    return x


def data_of(x):
    return x.data if isinstance(x, PackedSequence) else x


def make_call(layer, x, upstream):
    """Without `upstream` it is inference."""
    dtype = layer.weight_hh_l0.dtype
    data = data_of(x).to(dtype).detach().requires_grad_(upstream is not None)
    x = x._replace(data=data) if isinstance(x, PackedSequence) else data
    sources, upstream = [data, *layer.parameters()], None if upstream is None else upstream.to(dtype)

    def call():
        with torch.set_grad_enabled(upstream is not None):
            y = data_of(layer(x)[0])
        return [y] if upstream is None else [y, *torch.autograd.grad(y, sources, upstream)]

    return call


def seconds_for(call, least):
    """Of one call, from a run of them. The first is not timed if it is short: it wakes threads and fills caches."""
    start = time.perf_counter()
    call()
    if (first := time.perf_counter() - start) > 10 * least:
        return first
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < least:
        call()
        count += 1
    return spent / count


def compare(stock, x, mode, args):
    """Torch's time over the converted layer's, torch's time, and whether the kernels ran."""
    ours = anyrnn.convert(copy.deepcopy(stock))
    upstream = None
    if mode.endswith("training"):
        upstream = torch.randn(*data_of(x).shape[:-1], stock.hidden_size * (1 + stock.bidirectional))
    calls = [make_call(layer, x, upstream) for layer in (stock, ours)]
    expected, found = (call() for call in calls)
    if worst_error(found, expected) > 1e-5:
        exact = make_call(copy.deepcopy(stock).double(), x, upstream)()
        require_same("anyrnn", found, exact, worst_error(expected, exact))
    rounds = [[seconds_for(call, args.seconds) for call in calls] for _ in range(args.rounds)]
    with torch.set_grad_enabled(upstream is not None):
        fused = costs.kernels_win(ours, x)
    return statistics.median(a / b for a, b in rounds), statistics.median(a for a, _ in rounds), fused


def table(kind, mode, steps, args):
    print(f"\n{kind}, {mode}, T={steps}\n{'H':>6}" + "".join(f"{f'B={rows}':>9}" for rows in args.rows))
    results = []
    for hidden in args.widths:
        width = args.input or hidden
        stock = getattr(nn, kind)(width, hidden, args.depth, bidirectional=args.bidirectional)
        line = f"{hidden:>6}"
        for rows in args.rows:
            if steps * rows * sum(weight.numel() for weight in stock.parameters()) > args.most * 1e9:
                line += f"{'-':>8} "
                continue
            speedup, seconds, fused = compare(stock, make_input(mode, steps, rows, width), mode, args)
            line += f"{speedup:8.2f}{' ' if fused else '*'}"
            shape = {"kind": kind, "mode": mode, "T": steps, "B": rows, "I": width, "H": hidden}
            results.append({**shape, "speedup": speedup, "torch_seconds": seconds, "fused": fused})
        print(line, flush=True)
    return results


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    numbers = functools.partial(parser.add_argument, nargs="+", type=int)
    parser.add_argument("--kinds", nargs="+", choices=("LSTM", "GRU", "RNN"), default=["LSTM", "GRU", "RNN"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    numbers("--steps", default=[2, 16, 64])
    numbers("--widths", default=[16, 64, 256, 1024])
    numbers("--rows", default=[1, 4, 32, 256])
    parser.add_argument("--input", type=int, help="the width of the input, if not the hidden one")
    parser.add_argument("--depth", type=int, default=1)
    parser.add_argument("--bidirectional", action="store_true")
    parser.add_argument("--most", type=float, default=40, help="skips calls of more multiply-adds, in billions")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.01, help="for each turn")
    parser.add_argument("--force", action="store_true", help="runs the kernels whatever the cost rule says")
    parser.add_argument("--json", help="a file to append the results to, one on each line")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print("Torch's time over the converted layer's, the median of the rounds. With *, the call went to torch's op.")
    results = []
    with mock.patch.object(costs, "kernels_win", (lambda *_: True) if args.force else costs.kernels_win):
        for shape in itertools.product(args.kinds, args.modes, args.steps):
            results += table(*shape, args)
    if args.json:
        with open(args.json, "a") as file:
            file.writelines(json.dumps(result) + "\n" for result in results)
    print()
    for name, fused in (("kernels", True), ("torch's op", False)):
        if speedups := [result["speedup"] for result in results if result["fused"] == fused]:
            summary = f"least {min(speedups):.2f}x, geometric mean {geometric_mean(speedups):.2f}x"
            print(f"{len(speedups)} shapes on {name}: {summary}")


if __name__ == "__main__":
    main()
