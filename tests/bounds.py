"""Every kind of generated code, on odd sizes, between guard pages. As a program: `bounds.py ROUNDS`."""

import faulthandler
import os
import random
import resource
import sys

import guard_pages
import numpy as np
import torch
from cells import Elman, LayerNormLSTM, Nested, sequence
from expressions import EXPRESSIONS
from oracle import assert_close, compare, random_flags, tensors
from random_cells import RandomCell
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import kernel, launch, plan, runner, schedule, stepper, stretch
from anyrnn._codegen.cpu.target import host
from anyrnn._state.keys import Keys
from anyrnn._trace import cache as trace_cache

WIDTHS = [1, 2, 3, 5, 7, 9, 15, 17, 19, 31, 33, 35, 66, 67, 99]
# That of anyrnn.check. What is read from outside a buffer is NaN, or ends the process.
CLOSE = {"floor": 0.1, "tolerance": 1e-4}
without_grad = torch.no_grad()(anyrnn.scan)


def scans(choose):
    """Forward and backward, padded and without gradients."""
    inputs, hidden = choose.choice(WIDTHS), choose.choice(WIDTHS[2:])
    cell = choose.choice([nn.GRUCell, LayerNormLSTM, Nested])(inputs, hidden)
    for steps, rows in [(1, 1), (choose.randint(20, 29), 1), (choose.randint(2, 9), choose.randint(2, 13))]:
        x, flags = sequence(cell, steps, rows, inputs), random_flags(steps, rows)
        yield lambda x=x: compare(cell, x, **CLOSE)
        yield lambda x=x, flags=flags: compare(cell, x, reverse=True, batch_first=True, **flags, **CLOSE)
        yield lambda x=x, flags=flags: agree(lambda backend: without_grad(cell, x, backend=backend, **flags))


def events(choose):
    """The ragged layout, the key map as it grows and shrinks, and the frozen step with its short way."""
    inputs, hidden, width = choose.choice(WIDTHS), choose.choice(WIDTHS), choose.randint(1, 3)
    cell, count = nn.LSTMCell(inputs, hidden), choose.randint(1, 23)
    x, keys = torch.randn(2 * count, inputs), torch.randint(-3, 4, (2 * count, width))

    def run(backend):
        rnn = anyrnn.Stateful(anyrnn.freeze(cell), backend=backend)
        results = [rnn.step(x, keys=keys)]
        stored = rnn.keys()
        for chosen in (stored, stored.flip(0), stored, stored[-1:], stored[:1], stored[-1:]):
            results.append(rnn.step(x[: len(chosen)], keys=chosen))
        rnn.forget(stored[::2])
        return results, rnn.state(keys)

    yield lambda: agree(run)


def stretches(choose):
    """The staged backend's kernels, on either side of an op that has none."""
    cell = Elman(3, choose.choice(WIDTHS), lambda z: (z.sin() * z + 1).logcumsumexp(1).cos() * z.sigmoid())
    x = torch.randn(3, choose.randint(1, 9), 3)
    yield lambda: compare(cell, x, backend="auto", **CLOSE)


def expressions(choose):
    """Context, products within a row, indexing and the other ops."""
    width, rows = choose.choice([3, 7, 19, 33]), choose.randint(1, 9)
    cell, x = RandomCell(choose, width), torch.randn(4, rows, width)
    context = torch.randn(rows, choose.choice([1, 9, 17]), width)
    yield lambda: compare(cell, x, context=context, backend="auto", **random_flags(4, rows), **CLOSE)


def ops(name):
    cell = Elman(3, 19, EXPRESSIONS[name])
    yield lambda: compare(cell, torch.randn(3, 7, 3), **CLOSE)


def agree(run):
    for found, expected in zip(tensors(run("fused")), tensors(run("reference")), strict=True):
        assert_close(found, expected, **CLOSE)


def guard(fence, cases, apart):
    """Tiles and blocks are tiny when set apart, so that their last entries are used."""
    trace_cache.traces.clear()
    fence.apart = apart
    launch.MAX_TILE_ROWS, stepper.TILE_ROWS = (3, 3) if apart else (48, 36)
    launch.MIN_BLOCK_TOKENS, launch.MAX_BLOCK_TOKENS = (6, 6) if apart else (96, 192)
    schedule.SPILL_TOKENS, kernel.SPILL_STEPS, runner.SPILL_STEPS = (5, 3, 3) if apart else (8192, 128, 128)
    launch.RELAY_WORK, launch.RELAY_BLOCKS = 0, 1
    for case in cases:
        for fence.side in ("before", "behind"):
            case()
    fence.release()


def main(rounds):
    faulthandler.enable()
    torch.set_num_threads(2)
    runner.WORK_PER_WORKER, stretch.WORK_PER_WORKER, plan.MIN_WAKINGS_SAVED = 1, 1, 0
    fence = guard_pages.install()
    for seed in range(rounds):
        target = host()._replace(lanes=(8, 4, 16)[seed % 3])
        runner.host = stretch.host = lambda target=target: target
        for kind in (scans, events, stretches, expressions):
            for apart in (False, True) if rounds > 1 or kind is scans else (kind is events,):
                torch.manual_seed(seed)
                print(f"seed {seed}, {kind.__name__}, {apart=}", file=sys.stderr)
                guard(fence, kind(random.Random(seed)), apart)
        for name in list(EXPRESSIONS)[seed::rounds] if rounds > 1 else ():
            print(f"seed {seed}, {name}", file=sys.stderr)
            guard(fence, ops(name), apart=True)
    print(dict(fence.launches))
    return fence


def end_with_too_little(fence):
    """How a process ends when no buffer is short, and then when each of several lacks its last bytes."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)
    cell, x, endings = Elman(3, 8), torch.randn(7, 3, 3), []

    def run():
        compare(cell, x)
        Keys(np.ones((2, 1), np.int64), "integers").first_seen()

    guard(fence, [run], apart=True)
    for name, missing in [(None, 0), (("inputs", 0), 1), ("end_records", 1), ("inner", 32), ("keys", 9)]:
        if not (child := os.fork()):
            fence.shortfall[name] = missing
            run()
            os._exit(0)
        endings.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    return endings


if __name__ == "__main__":
    main(int(sys.argv[1]))
