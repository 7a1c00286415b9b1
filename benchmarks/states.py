"""Large and small states beside the best peers, on one thread. `make bench` installs those."""

import argparse
import copy
import os
import statistics
import time
from typing import NamedTuple

import numpy as np
import state_cells as cells
import state_peers as peers
import torch
from measure import in_new_process, peak_during, ratio, require_same, take_turns, worst_error
from scaling import on_threads

import anyrnn
from anyrnn._codegen.cpu import threads

CHECKED_STEPS = 512


class Case(NamedTuple):
    cell: cells.Shaped
    steps: int
    rows: int
    peers: list

    def tensors(self, steps=None):
        torch.manual_seed(0)
        x = self.cell.inputs(steps or self.steps, self.rows)
        inputs = [leaf.clone().requires_grad_() for leaf in (x if isinstance(x, tuple) else [x])]
        first = scanned(self.cell, [leaf[:1] for leaf in inputs], backend="reference")
        return inputs, torch.randn(len(inputs[0]), *first.shape[1:])


CASES = {
    "delta": Case(cells.Delta(16, 128, 128), 512, 1, [peers.chunked_delta, peers.onnx_delta]),
    "small-delta": Case(cells.Delta(4, 64, 64), 512, 1, [peers.chunked_delta, peers.onnx_delta]),
    "mamba-2": Case(cells.Mamba2(24, 64, 128), 512, 1, [peers.chunked_gla]),
    "mlstm": Case(cells.MLSTM(4, 64, 64), 512, 1, [peers.chunked_mlstm]),
    "mamba": Case(cells.Mamba(1536, 16), 512, 1, [peers.jax_mamba]),
    "biquad": Case(cells.Biquad(), 100_000, 1, [peers.jax_biquad, peers.scipy_biquad]),
    "biquads": Case(cells.Biquad(), 100_000, 8, [peers.jax_biquad, peers.scipy_biquad]),
}


def scanned(cell, inputs, **options):
    return anyrnn.scan(cell, tuple(inputs) if len(inputs) > 1 else inputs[0], **options)[0]


def ours(cell, inputs, upstream, **options):
    return peers.in_torch(lambda: scanned(cell, inputs, **options), cell, inputs, upstream)


def check(case):
    inputs, upstream = case.tensors(CHECKED_STEPS)
    wide = [leaf.detach().double().requires_grad_() for leaf in inputs]
    exact = ours(copy.deepcopy(case.cell).double(), wide, upstream.double(), backend="reference")[1]()
    rounding = worst_error(ours(case.cell, inputs, upstream, backend="reference")[1](), exact)
    for make in (ours, *case.peers):
        for run in filter(None, make(case.cell, inputs, upstream)):
            found = [leaf if torch.is_tensor(leaf) else torch.from_numpy(np.array(leaf)) for leaf in run()]
            require_same(make.__name__, found, exact[: len(found)], rounding)


def speed(name, seconds):
    check(case := CASES[name])
    given = case.tensors()
    made = {make.__name__: make(case.cell, *given) for make in (ours, *case.peers)}
    for mode, at in (("training", 1), ("inference", 0)):
        times = take_turns({peer: runs[at] for peer, runs in made.items() if runs[at]}, seconds)
        own = times.pop("ours")
        best = min(times, key=lambda peer: statistics.median(times[peer]))
        print(f"  {mode:<10}{1e3 * statistics.median(own):8.2f} ms   {ratio(times[best], own)} over {best}", flush=True)


def _peak(name, steps, budget):
    case = CASES[name]
    torch.set_num_threads(1)
    ours(case.cell, *case.tensors(2))[1]()
    inputs, upstream = case.tensors(steps)
    outside = sum(leaf.nbytes for leaf in (*inputs, upstream)) if budget else 0  # y and the gradients
    return (peak_during(ours(case.cell, inputs, upstream, memory=budget)[1]) - outside) / 1e6


def memory(name, _):
    steps = CASES[name].steps
    calls = (steps, None), (10 * steps, None), (10 * steps, "64MB")
    peaks = [in_new_process(_peak, name, *call) for call in calls]
    print("  training peak {:.0f} MB; at ten times the steps {:.0f} MB, or {:.0f} of a 64 MB budget".format(*peaks))


def length(name, seconds):
    case = CASES[name]
    runs = {factor: ours(case.cell, *case.tensors(factor * case.steps))[1] for factor in (10, 1)}
    print(f"  ten times the steps take {ratio(*take_turns(runs, seconds).values())} the time")


def two_threads(name, seconds):
    case = CASES[name]
    for mode, run in zip(("inference", "training"), ours(case.cell, *case.tensors())):
        times = take_turns({count: on_threads(count, run) for count in (1, 2)}, seconds)
        print(f"  {mode} on two threads: {ratio(*times.values())}")
    torch.set_num_threads(1)


def simulated(name, _):
    """Workers run in turn, and only the longest of each launch counts. Work outside the kernels counts whole."""
    case, spared, found = CASES[name], [], []
    train, originals = ours(case.cell, *case.tensors())[1], (threads.Task.__call__, threads.available)

    def in_turn(task, workers, job, _=False):
        ends = [time.perf_counter()]
        for worker in range(workers):
            task._call(worker, worker + 1, job)
            ends.append(time.perf_counter())
        spared.append(ends[-1] - ends[0] - np.diff(ends).max())

    def seconds():
        spared.clear()
        start = time.perf_counter()
        train()
        return time.perf_counter() - start - sum(spared)

    for workers in (1, 8, 16, 64):
        threads.Task.__call__, threads.available = in_turn, lambda workers=workers: workers
        found.append(f"{workers}: {1e3 * statistics.median(seconds() for _ in range(7)):.2f} ms")
    threads.Task.__call__, threads.available = originals
    print("  simulation of training, by workers:", ", ".join(found))


def main(argv=None):
    parts = {part.__name__: part for part in (speed, memory, length, two_threads, simulated)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seconds", type=float, default=2, help="for each ratio")
    args = parser.parse_args(argv)
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    os.environ["NPROC"] = "1"  # the size of XLA's own pool of threads
    torch.set_num_threads(1)
    for name in args.cases:
        print(name)
        for part in args.parts:
            parts[part](name, args.seconds)


if __name__ == "__main__":
    main()
