"""A converted layer beside torch's own, over widths, batch sizes and lengths, in float32."""

import argparse
import copy
import functools
import itertools
import random
import statistics
import time
from unittest import mock

import torch
from measure import geometric_mean, require_same, worst_error
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import anyrnn
from anyrnn._run import route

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
    """Torch's time over the converted layer's, and whether the kernels ran."""
    ours = anyrnn.convert(copy.deepcopy(stock))
    upstream = None
    if mode.endswith("training"):
        upstream = torch.randn(
            *data_of(x).shape[:-1], (stock.proj_size or stock.hidden_size) * (1 + stock.bidirectional)
        )
    calls = [make_call(layer, x, upstream) for layer in (stock, ours)]
    expected, found = (call() for call in calls)
    if worst_error(found, expected) > 1e-5:
        exact = make_call(copy.deepcopy(stock).double(), x, upstream)()
        require_same("anyrnn", found, exact, worst_error(expected, exact))
    rounds = [[seconds_for(call, args.seconds) for call in calls] for _ in range(args.rounds)]
    with torch.set_grad_enabled(upstream is not None):
        fused = route.kernels_win(ours, x)
    return statistics.median(a / b for a, b in rounds), fused


def work(layer, steps, rows):
    return steps * rows * sum(weight.numel() for weight in layer.parameters())


def random_layer(seed, args, calls=16):
    """Tries the cost rule on random calls that it sends to the kernels."""
    chance = random.Random(seed)

    def size(least, most):
        return round(least * (most / least) ** chance.random())

    kind, width, hidden = args.kinds[seed % len(args.kinds)], size(2, 1000), size(8, 400)
    options = {"num_layers": chance.choice([1, 2]), "bidirectional": chance.random() < 0.5}
    if kind == "LSTM" and chance.random() < 0.25:
        options["proj_size"] = hidden // 2
    stock, found = getattr(nn, kind)(width, hidden, **options), {}
    for _ in range(100 * calls):
        mode, steps, rows = chance.choice(args.modes), size(4, 200), size(1, 256)
        if len(found) < calls and work(stock, steps, rows) <= args.most * 1e9:
            x = make_input(mode, steps, rows, width)
            with torch.set_grad_enabled(mode.endswith("training")):
                fused = route.kernels_win(stock, x)
            if fused:
                found[f"{mode}, T={steps}, B={rows}"] = compare(stock, x, mode, args)
    if found:
        worst = min(found, key=found.get)
        print(f"{stock}: {len(found)} calls, the least {found[worst][0]:.2f}x ({worst})", flush=True)
    return list(found.values())


def table(kind, mode, steps, args):
    print(f"\n{kind}, {mode}, T={steps}\n{'H':>6}" + "".join(f"{f'B={rows}':>9}" for rows in args.rows))
    results = []
    for hidden in args.widths:
        width = args.input or hidden
        stock = getattr(nn, kind)(width, hidden)
        line = f"{hidden:>6}"
        for rows in args.rows:
            if work(stock, steps, rows) > args.most * 1e9:
                line += f"{'-':>8} "
                continue
            speedup, fused = compare(stock, make_input(mode, steps, rows, width), mode, args)
            line += f"{speedup:8.2f}{' ' if fused else '*'}"
            results.append((speedup, fused))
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
    parser.add_argument("--random", type=int, metavar="LAYERS", help="so many random layers instead of the tables")
    parser.add_argument("--most", type=float, default=20, help="skips calls of more multiply-adds, in billions")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.01, help="for each turn")
    parser.add_argument("--force", action="store_true", help="runs the kernels whatever the cost rule says")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print("Torch's time over the converted layer's, the median of the rounds. With *, the call went to torch's op.")
    results = []
    with mock.patch.object(route, "kernels_win", (lambda *_: True) if args.force else route.kernels_win):
        for seed in range(args.random or 0):
            results += random_layer(seed, args)
        for shape in () if args.random else itertools.product(args.kinds, args.modes, args.steps):
            results += table(*shape, args)
    print()
    for name, fused in (("kernels", True), ("torch's op", False)):
        if speedups := [speedup for speedup, route in results if route == fused]:
            summary = f"least {min(speedups):.2f}x, geometric mean {geometric_mean(speedups):.2f}x"
            print(f"{len(speedups)} shapes on {name}: {summary}")


if __name__ == "__main__":
    main()
