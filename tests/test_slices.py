"""Large states that run slice by slice, and narrow ones with rows in a vector's lanes."""

import copy
import random

import pytest
import torch
from oracle import assert_close, compare, each, random_flags, row_by_row, tensors
from sliced_cells import SLICED, RandomSliced
from state_cells import Delta
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import pipeline as runner
from anyrnn._codegen.cpu import threads
from anyrnn._codegen.cpu.lanes import launch
from anyrnn._codegen.cpu.target import host
from anyrnn._compiler import pipeline
from anyrnn._core.errors import NotFusable
from anyrnn._trace import cache as trace_cache

CLOSE = {"tolerance": 2e-5, "floor": 0.1}
kinds = pytest.mark.parametrize("name", ["broadcast", "mlstm", "mamba", "smoother"])


@pytest.fixture(autouse=True)
def launches(monkeypatch, small_slices):
    """The workers of each launch of a sliced kernel."""
    seen, plan = [], launch.LaneKernel.plan
    monkeypatch.setattr(launch.LaneKernel, "plan", lambda *args: seen.append((made := plan(*args)).workers) or made)
    return seen


@pytest.mark.parametrize("name", SLICED)
def test_a_spelling_is_sliced_and_right(name, launches):
    cell = SLICED[name]()
    compare(cell, cell.inputs(70, 2), **CLOSE)
    assert launches
    x, state = cell.inputs(67, 3), each(lambda leaf: (torch.rand(leaf.shape) * 2).to(leaf), cell.initial_state(3))
    compare(cell, x, state, **random_flags(67, 3), **CLOSE)
    compare(cell, x, reverse=True, batch_first=True, **random_flags(67, 3), **CLOSE)


@pytest.mark.parametrize("name", ["flat", "biquad"])
@pytest.mark.parametrize(("steps", "rows"), [(2, 1), (64, 8), (65, 9), (16, 17), (0, 2), (3, 0)])
def test_sizes_at_the_edges_of_chunks_and_bands(name, steps, rows):
    cell = SLICED[name]()
    if steps and rows:
        compare(cell, cell.inputs(steps, rows), **CLOSE)
        compare(cell, cell.inputs(steps, rows), lengths=torch.randint(steps + 1, (rows,)), reverse=True, **CLOSE)
    else:
        y, state = anyrnn.scan(cell, cell.inputs(steps, rows), backend="fused")
        assert y.shape[:2] == (steps, rows) and not any(leaf.any() for leaf in tensors(state))


@pytest.mark.parametrize("seed", range(12))
def test_random_cells(seed, monkeypatch):
    monkeypatch.setattr(pipeline, "LARGE", 1)
    cell = RandomSliced(random.Random(seed))
    compare(cell, cell.inputs(19, 3), **random_flags(19, 3), **CLOSE)


@pytest.mark.parametrize("lanes", [4, 8])
@pytest.mark.parametrize("name", ["transposed", "biquad"])
def test_other_vector_widths(name, lanes, monkeypatch, captures):
    monkeypatch.setattr(runner, "host", lambda: host()._replace(lanes=lanes))
    cell = SLICED[name]()
    compare(cell, cell.inputs(19, 3), **random_flags(19, 3), **CLOSE)


@pytest.mark.parametrize("name", ["broadcast", "mamba"])
@pytest.mark.parametrize("workers", [2, 7])
def test_one_row_is_shared_among_workers(name, workers, monkeypatch, launches):
    monkeypatch.setattr(launch, "WORK_PER_WORKER", 1)
    monkeypatch.setattr(launch, "WORK_PER_LAUNCH", 1)
    monkeypatch.setattr(threads, "available", lambda: workers)
    cell = SLICED[name]()
    compare(cell, cell.inputs(70, 1), starts=torch.rand(70, 1) < 0.1, **CLOSE)
    assert min(launches) > 1
    compare(cell, cell.inputs(70, 3), lengths=[70, 2, 0], **CLOSE)


@pytest.mark.parametrize("name", ["momentum", "mlstm", "biquad"])
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_loss_on_one_result(name, is_refused, monkeypatch):
    cell = SLICED[name]()
    x, wide = each(torch.Tensor.requires_grad_, cell.inputs(20, 2)), copy.deepcopy(cell).double()
    found = tensors(anyrnn.scan(cell, x, lengths=[20, 7], backend="fused"))
    first = wide.initial_state(2)
    expected = tensors(row_by_row(wide, each(torch.Tensor.double, x), first, first, lengths=[20, 7]))

    def refuse(*_):
        raise NotFusable("it is told to")

    if is_refused:
        monkeypatch.setattr(runner.PipelineRunner, "stages", refuse)
    for ours, theirs in zip(found, expected, strict=True):
        upstream = torch.randn_like(ours)
        grads = [torch.autograd.grad(y, tensors(x), upstream.to(y), True, allow_unused=True) for y in (ours, theirs)]
        for left, right in zip(*grads):
            assert (left is None) == (right is None)
            assert_close(left, right, **CLOSE)


@kinds
def test_padding_and_rows_stay_apart(name):
    cell, lengths = SLICED[name](), torch.tensor([9, 3, 0])
    x = cell.inputs(9, 3)
    for leaf in tensors(x):
        leaf[3:, 1] = leaf[:, 2] = torch.nan
    compare(cell, x, lengths=lengths, **CLOSE)


@kinds
def test_a_budget_gives_the_same(name):
    cell = SLICED[name]()
    x = cell.inputs(300, 2)
    kept = anyrnn.explain(cell, each(torch.Tensor.requires_grad_, x)).bytes_per_step
    state = sum(leaf.nbytes for leaf in tensors(cell.initial_state(2)))
    compare(cell, x, memory=200 * kept + 12 * state + 10_000, **random_flags(300, 2) | {"lengths": [300, 250]}, **CLOSE)


@pytest.mark.parametrize("name", ["broadcast", "mamba"])
def test_a_budget_on_keyed_events(name):
    cell, keys, found = SLICED[name](), torch.randint(2, (300,)), []
    x = each(torch.Tensor.requires_grad_, cell.inputs(300))
    for options in ({"memory": "400kB"}, {"backend": "reference"}):
        y = anyrnn.Stateful(cell, **options).step(x, keys=keys)
        found.append([y, *torch.autograd.grad(y, x, y.detach().cos())])
    each(assert_close, *found)


def test_context_and_noise(launches):
    class Conditioned(Delta):
        def forward(self, x, s, context):
            y, s = super().forward((x[0], x[1], nn.functional.dropout(x[2], self.p) * context, *x[3:]), s)
            return y + context, s

    cell = Conditioned(3, 37, 21)
    cell.p, x, context = 0.0, cell.inputs(20, 3), torch.randn(3, 3, 21)
    compare(cell, x, context=context, **random_flags(20, 3), **CLOSE)
    assert launches
    cell.p, results = 0.3, []
    for backend in ("fused", "reference"):
        torch.manual_seed(1)
        y, _ = anyrnn.scan(cell, x, context=context.requires_grad_(), backend=backend)
        results.append([y, *torch.autograd.grad(y, context, torch.randn_like(y))])
    each(assert_close, *results)


@pytest.mark.parametrize("name", ["broadcast", "biquad"])
def test_keys_and_serving(name):
    cell, keys = SLICED[name](), torch.randint(5, (40,))
    x, found = cell.inputs(40), []
    for backend in ("fused", "reference"):
        found.append(anyrnn.Stateful(cell, backend=backend).step(each(torch.Tensor.requires_grad_, x), keys=keys))
    assert_close(*found)
    assert_close(*(torch.autograd.grad(y, tensors(x)[0], torch.ones_like(y))[0] for y in found))
    stream, x = anyrnn.Stateful(anyrnn.freeze(cell)), cell.inputs(6, 2)
    steps = [stream.step(each(lambda leaf, t=t: leaf[t], x)) for t in range(6)]
    assert_close(torch.stack(steps), anyrnn.scan(cell, x, backend="reference")[0])


def test_slices_that_feed_each_other_stay_whole(launches):
    class Normalised(Delta):
        def forward(self, x, s):
            y, s = super().forward(x, s)
            return y, s / (1 + s.square().mean((1, 2, 3), keepdim=True))

    cell = Normalised(2, 33, 32)
    compare(cell, cell.inputs(9, 2), **CLOSE)
    assert not launches


def test_explain_shows_the_slices(monkeypatch):
    monkeypatch.setattr(trace_cache, "traces", trace_cache.TraceCache())
    cell = Delta(4, 64, 64)
    report = anyrnn.explain(cell, each(torch.Tensor.requires_grad_, cell.inputs(9, 2)))
    assert report.backend == "fused" and "in slices" in str(report) and "define" in report.code
    assert report.bytes_per_step < 4 * 64 * 64 * 4 / 8
