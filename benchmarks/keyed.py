"""Training with Stateful: per-row history, events with skewed keys, and very many keys."""

import argparse
import csv
import gzip
import itertools
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from measure import in_new_process, peak_during, ratio, require_same, status_bytes, take_turns
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import anyrnn

WIDTH = 64


def history(steps, plain_steps):
    """Four rows, one step and one backward at a time. Every fifth step, two rows in turn are detached."""
    torch.manual_seed(0)
    cell, halves = nn.LSTMCell(WIDTH, WIDTH), torch.tensor([[True, False] * 2, [False, True] * 2])
    rnn, state = anyrnn.Stateful(cell, history=None), None

    def ours(t, x):
        grads = torch.autograd.grad(rnn.step(x).sum(), cell.parameters())
        if t % 5 == 4:
            rnn.detach(halves[t % 2].nonzero()[:, 0])
        return grads

    def plain(t, x):
        nonlocal state
        state = cell(x, state)
        grads = torch.autograd.grad(state[0].sum(), cell.parameters(), retain_graph=True)
        if t % 5 == 4:
            state = tuple(torch.where(halves[t % 2, :, None], leaf.detach(), leaf) for leaf in state)
        return grads

    print("History: ms for a step and its backward, and resident MB, around each step")
    results = {}
    for name, run, count in (("history=None", ours, steps), ("plain autograd", plain, plain_steps)):
        torch.manual_seed(1)
        times, line = [], f"  {name:<16}"
        for t in range(count):
            x, start = torch.randn(4, WIDTH), time.perf_counter()
            grads = run(t, x)
            times.append(time.perf_counter() - start)
            if t == plain_steps - 1:
                results[name] = grads
            if t + 1 in (20, plain_steps, count // 4, count // 2, count):
                recent = statistics.median(times[-max(t // 10, 10) :])
                line += f"   {t + 1}: {recent * 1e3:.2f} ms, {status_bytes('VmRSS') / 1e6:.0f} MB"
        print(line, flush=True)
    require_same("history=None", *results.values(), 0)


def read_earthquakes(folder):
    """Voxels of 0.1 by 0.1 degrees by 5 km, and each event's place and magnitude."""
    events = []
    for path in sorted(Path(folder).glob("*.csv.gz")):
        with gzip.open(path, "rt", encoding="utf-8", errors="replace") as file:
            events += [
                [row[name] or 0 for name in ("latitude", "longitude", "depth", "mag")] for row in csv.DictReader(file)
            ]
    if not events:
        raise SystemExit(f"{folder} holds no *.csv.gz of the catalogue")
    events = np.array(events, dtype=np.float64)
    voxels = np.floor(events[:, :3] / [0.1, 0.1, 5]).astype(np.int64)
    return torch.from_numpy(voxels), torch.from_numpy((events - events.mean(0)) / events.std(0)).float()


def made_up_events(count):
    rng = np.random.default_rng(0)
    voxels = np.unravel_index((rng.zipf(1.15, count) + 3) % 9000 // 2, (30, 30, 10))
    return torch.from_numpy(np.stack(voxels, 1)), torch.randn(count, 4)


def pack(ids):
    """The distinct ids by falling count, how many take each step, and the events in packed order."""
    distinct, rows, counts = ids.unique(return_inverse=True, return_counts=True)
    order = counts.argsort(descending=True, stable=True)
    by_row = rows.argsort(stable=True)
    ranks = torch.empty_like(rows)
    ranks[by_row] = torch.arange(len(ids)) - (counts.cumsum(0) - counts)[rows[by_row]]
    return distinct[order], ranks.bincount(), (ranks * len(distinct) + order.argsort()[rows]).argsort()


def events(voxels, x, seconds):
    torch.manual_seed(0)
    layer, cell = nn.LSTM(4, WIDTH), nn.LSTMCell(4, WIDTH)
    cell.load_state_dict({name.removesuffix("_l0"): weight for name, weight in layer.state_dict().items()})
    upstream, x = torch.randn(len(x), WIDTH), x.requires_grad_()
    # The peers get their keys as dense numbers, made beforehand.
    ids = voxels.unique(dim=0, return_inverse=True)[1]
    counts = ids.bincount()
    print(f"\nEvents: {len(x):,} of {len(counts):,} keys, with median {counts.median()} and most {counts.max():,}")

    def epoch(run, module, size):
        def contender():
            step, parts, total = run(), [], 0
            for start in range(0, len(x), size):
                chosen = slice(start, start + size)
                y = step(chunk := x[chosen].detach().requires_grad_(), chosen)
                dx, *grads = torch.autograd.grad(y, [chunk, *module.parameters()], upstream[chosen])
                parts.append((y.detach(), dx))
                total = total + torch.cat([grad.flatten() for grad in grads])
            return *map(torch.cat, zip(*parts)), total

        return contender

    def ours():
        rnn = anyrnn.Stateful(cell)
        return lambda chunk, chosen: rnn.step(chunk, keys=voxels[chosen])

    def with_table(recur):
        def begin():
            table = torch.zeros(2, len(counts), WIDTH)

            def step(chunk, chosen):
                rows, sizes, order = pack(ids[chosen])
                y, final = recur(chunk[order], sizes, tuple(table[:, rows]))
                table[:, rows] = torch.stack(final).detach()
                return y[order.argsort()]

            return step

        return begin

    def packed_layer(data, sizes, state):
        y, (h, c) = layer(PackedSequence(data, sizes), tuple(leaf[None] for leaf in state))
        return y.data, (h[0], c[0])

    def packed_loop(data, sizes, state):
        outputs, ended = [], []
        for events in data.split(sizes.tolist()):
            if len(events) < len(state[0]):
                ended.append([leaf[len(events) :] for leaf in state])
                state = tuple(leaf[: len(events)] for leaf in state)
            state = cell(events, state)
            outputs.append(state[0])
        return torch.cat(outputs), [torch.cat(parts) for parts in zip(state, *reversed(ended))]

    for size in (1024, 8192, len(x)):
        contenders = {
            "anyrnn": epoch(ours, cell, size),
            "packed LSTMCell loop": epoch(with_table(packed_loop), cell, size),
        }
        if size <= 8192:  # its backward takes time in proportion to the events times the longest key's
            contenders["packed nn.LSTM"] = epoch(with_table(packed_layer), layer, size)
        found = contenders["anyrnn"]()
        for name in list(contenders)[1:]:
            require_same(name, contenders[name](), found, 0)
        times = take_turns(contenders, seconds, least_rounds=3)
        own = times.pop("anyrnn")
        ratios = "   ".join(f"{name} {ratio(theirs, own)}" for name, theirs in times.items())
        print(f"  {size:>7,} events a call: {statistics.median(own):.2f} s for all   {ratios}", flush=True)


def filled(cell, count):
    """With ids spread over all 64 bits."""
    rnn = anyrnn.Stateful(cell)
    with torch.no_grad():
        for start in range(0, count, 20_000):
            numbers = torch.arange(start, min(start + 20_000, count))
            rnn.step(torch.randn(len(numbers), WIDTH), keys=scattered(numbers))
    return rnn


def scattered(numbers):
    return numbers * 0x2545F4914F6CDD1D


def stored_keys(few, many, seconds):
    print(f"\nA step with {many:,} keys stored, over one with {few:,}")
    cell, rng = nn.LSTMCell(WIDTH, WIDTH), np.random.default_rng(0)
    for title, module in (("training", cell), ("frozen", anyrnn.freeze(cell))):
        tables, line = {count: filled(module, count) for count in (few, many)}, f"  {title:<10}"
        for size in sorted({1, few // 10, few}):
            x = torch.randn(size, WIDTH)

            def contender(count, size=size, x=x, tables=tables):
                batches = itertools.cycle(
                    [scattered(torch.from_numpy(rng.choice(count, size, False))) for _ in range(500_000 // (size + 50))]
                )

                def run():
                    y = tables[count].step(x, keys=next(batches))
                    return y.requires_grad and torch.autograd.grad(y, cell.parameters(), x)

                return run

            times = take_turns({count: contender(count) for count in tables}, seconds)
            line += f"   {size} keys: {statistics.median(times[few]) * 1e6:.0f} us, {ratio(times[many], times[few])}"
        print(line, flush=True)


def peak_for_keys(cell_type, count):
    """Over the bytes of the keys and their state, and the seconds that filling took."""
    cell = cell_type(WIDTH, WIDTH)
    row_bytes = 8 + 4 * WIDTH * (2 if cell_type is nn.LSTMCell else 1)
    filled(cell, 10)
    tables, start = [], time.perf_counter()
    peak, seconds = peak_during(lambda: tables.append(filled(cell, count))), time.perf_counter() - start
    if len(tables[0].keys()) != count:
        raise SystemExit("keys were lost")
    return peak / (count * row_bytes), seconds


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["history", "events", "stored", "memory"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--earthquakes", metavar="FOLDER", help="of github.com/NCEDC/NCSS-catalogs; else made-up events"
    )
    parser.add_argument("--scale", type=float, default=1, help="of all sizes")
    parser.add_argument("--seconds", type=float, default=4, help="for each ratio")
    args = parser.parse_args(argv)

    def scaled(count, least):
        return max(int(count * args.scale), least)

    if "history" in args.parts:
        history(scaled(20_000, 40), scaled(600, 20))
    if "events" in args.parts:
        events(
            *read_earthquakes(args.earthquakes) if args.earthquakes else made_up_events(scaled(200_000, 50)),
            args.seconds,
        )
    if "stored" in args.parts:
        stored_keys(1000, scaled(1_000_000, 2000), args.seconds)
    if "memory" in args.parts:
        print(f"\nPeak memory for {scaled(10_000_000, 1000):,} keys, over the bytes of their state and keys")
        for cell_type in (nn.GRUCell, nn.LSTMCell):
            share, seconds = in_new_process(peak_for_keys, cell_type, scaled(10_000_000, 1000))
            print(f"  {cell_type.__name__:<10}{share:.2f}x, filled in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
