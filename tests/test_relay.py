"""A few long rows, whose stages run side by side."""

import math
import random
import types

import pytest
import torch
from cells import LayerNormLSTM, Nested, sequence
from family_cells import FAMILIES
from oracle import compare, gradients, random_flags, tensors
from random_cells import RandomCell
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import launch, threads
from anyrnn._trace import cache as trace_cache


@pytest.fixture(autouse=True)
def workers(monkeypatch, thread_count):
    """Their count in each launch, on two threads."""
    counts, call = [], threads.Task.__call__
    monkeypatch.setattr(threads.Task, "__call__", lambda *args: counts.append(args[1]) or call(*args))
    monkeypatch.setattr(threads, "PATIENCE", math.inf)
    thread_count(2)
    return counts


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(trace_cache, "traces", trace_cache.TraceCache())
    for name, value in {"RELAY_WORK": 0, "RELAY_BLOCKS": 0, "MIN_BLOCK_TOKENS": 3, "MAX_BLOCK_TOKENS": 3}.items():
        monkeypatch.setattr(launch, name, value)


def test_the_bits_are_those_of_one_thread(workers):
    cell, x, flags = LayerNormLSTM(70, 67), torch.randn(1501, 1, 70, requires_grad=True), random_flags(1501, 1)
    flags["lengths"], upstream = [1400], torch.randn(1501, 1, 67)

    def run(count):
        torch.set_num_threads(count)
        workers.clear()
        results = tensors(anyrnn.scan(cell, x, **flags))
        results += gradients(results[:1], [upstream], [x, *cell.parameters()])
        results += tensors(torch.no_grad()(anyrnn.scan)(cell, x, **flags))
        assert set(workers) == {count}
        return results

    expected = run(1)
    for count in (2, 3, 2):
        assert all(map(torch.equal, run(count), expected))


@pytest.mark.parametrize("cell_type", [nn.GRUCell, Nested])
def test_against_the_float64_loop(cell_type, small_blocks, workers):
    cell = cell_type(7, 19)
    for steps in (1, 3, 4, 7, 10, 38):
        x = sequence(cell, steps, 1, 7)
        compare(cell, x)
        compare(cell, x, reverse=True, floor=0.1, **random_flags(steps, 1))
    compare(cell, x, memory="60kB")
    assert 2 in workers


@pytest.mark.parametrize(("rows", "count", "tasks"), [(2, 4, 4), (2, 3, 3), (3, 7, 7), (3, 64, 9)])
def test_several_rows_with_threads_to_spare(rows, count, tasks, small_blocks, workers, monkeypatch):
    monkeypatch.setattr(threads, "available", lambda: count)
    cell, x = nn.GRUCell(2, 19), torch.randn(38, rows, 2)
    compare(cell, x, floor=0.1, **random_flags(38, rows) | {"lengths": None, "mask": None})
    compare(cell, x, floor=0.1, lengths=[38, 37, 36][:rows])
    assert tasks in workers or (count == 3 and 2 in workers)


@pytest.mark.parametrize("name", ["additive-attention", "embedding"])
def test_family(name, small_blocks, workers):
    family = FAMILIES[name](23, 1, 19)
    compare(family.cell, family.x, context=family.context)
    assert 2 in workers


@pytest.mark.parametrize("seed", range(3))
def test_random_cells(seed, small_blocks):
    cell, x, context = RandomCell(random.Random(seed), 7), torch.randn(14, 1, 7), torch.randn(1, 9, 7)
    compare(cell, x, context=context, backend="auto", floor=0.1, tolerance=3e-5)


@pytest.mark.parametrize(("on_threads", "launches"), [([0.5] * 5, 5), ([9], 1), ([0.5, 0.5, 1.9, 1.9, 0.5], 4)])
def test_threads_are_given_up_once_they_have_lost(on_threads, launches, monkeypatch):
    spent, costs, shared = [], iter(on_threads), []

    def task(workers, job, in_turn):
        shared.append(not in_turn)
        spent.append(1 if in_turn else next(costs))

    monkeypatch.setattr(threads, "PATIENCE", 0)
    monkeypatch.setattr(threads, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))
    run = threads.AdaptiveLaunch(task, 3)
    for _ in range(8):
        run(3, 0)
    assert shared == [False] * 3 + [True] * launches + [False] * (5 - launches)


def test_a_bad_index_is_reported(small_blocks):
    family = FAMILIES["embedding"](23, 1, 19)
    family.x[17] = 1 << 20
    with pytest.raises(IndexError):
        anyrnn.scan(family.cell, family.x, backend="fused")
