"""Gradients that sum over very many tokens. Terms of one sign, and above all equal ones, show a serial sum's drift."""

import copy

import pytest
import torch
from decoders import ATTENTIONS, ROWS, Decoder, source
from gpu import HAS_TRITON
from oracle import assert_close, compare, gradients, random_flags, scan
from torch import nn

import anyrnn
from anyrnn._codegen import backend as runner
from anyrnn._codegen.backend import Sums
from anyrnn._codegen.cpu import kernel, launch, schedule
from anyrnn._codegen.cpu import runner as cpu_runner
from anyrnn._compiler import compound, evaluate
from anyrnn._trace import cache as trace_cache

EPISODE = 5


class Cell(nn.Module):
    """Has every kind of sum: matrices, biases, the context and a learned initial state."""

    def __init__(self, kind="plain"):
        super().__init__()
        self.kind, self.inner, self.gate = kind, nn.RNNCell(2, 3), nn.Linear(2, 2)
        self.first, self.filter = nn.Parameter(torch.rand(3)), nn.Conv1d(1, 1, 1)

    def initial_state(self, n):
        return self.first.expand(n, 3)

    def forward(self, x, h, context):
        if self.kind == "hoisted":
            x = self.gate(x).logcumsumexp(1) * context[:, 0, :2]
        if self.kind == "convolution":
            x = self.filter(x[:, None])[:, 0]
        if self.kind == "attention":
            return self.inner(x, h) + ((context @ h[:, :, None]).sigmoid() * context).sum(1)
        return self.inner(x, h) + context[:, 0]


def assert_exact_over_episodes(cell, steps, rows, backend="auto", **options):
    """All episodes of all rows are the same, so one of them in float64 gives the sum."""
    x, context, upstream = torch.rand(EPISODE, 1, 2), torch.rand(1, 2, 3), torch.randn(EPISODE, 1, 3)
    wide, wide_context = copy.deepcopy(cell).double(), context.double().requires_grad_()
    h, ys = wide.initial_state(1), []
    for x_t in x.double():
        ys.append(h := wide(x_t, h, wide_context))
    episodes = steps // EPISODE
    expected = gradients([torch.stack(ys)], [upstream * episodes], [wide_context, *wide.parameters()])

    context = context.repeat(rows, 1, 1).requires_grad_()
    starts = (torch.arange(steps) % EPISODE == 0)[:, None].expand(steps, rows)
    y, _ = scan(cell, x.repeat(episodes, rows, 1), context=context, starts=starts, backend=backend, **options)
    found = gradients([y], [upstream.repeat(episodes, rows, 1)], [context, *cell.parameters()])
    assert_close(found[0], expected[0].expand(rows, 2, 3), "context")
    for (name, _), ours, theirs in zip(cell.named_parameters(), found[1:], expected[1:]):
        assert_close(ours, None if theirs is None else theirs * rows, name)
    return found


@pytest.fixture(params=[1, 2])
def _threads(request, thread_count):
    thread_count(request.param)


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("kind", ["plain", "hoisted", "attention"])
@pytest.mark.parametrize(("steps", "rows"), [(5, 200_003), (333_335, 3), (1_000_005, 1)])
def test_a_million_tokens(kind, steps, rows):
    assert_exact_over_episodes(Cell(kind), steps, rows)


@pytest.mark.parametrize(("steps", "rows"), [(5, 200_003), (6005, 1)])
def test_the_staged_backend(steps, rows):
    assert_exact_over_episodes(Cell(), steps, rows, "staged")


@pytest.mark.parametrize(("steps", "rows"), [(5, 200_003), (200_005, 1)])
def test_a_weight_of_an_op_that_is_left_to_torch(steps, rows):
    assert_exact_over_episodes(Cell("convolution"), steps, rows)


def test_many_segments():
    assert_exact_over_episodes(Cell(), 20_005, 3, memory="150kB")


@pytest.mark.skipif(not HAS_TRITON, reason="it needs Triton")
def test_gpu_kernels_keep_small_terms_beside_a_large_one():
    """Backward meets the large one first. The interpreter is too slow for a row that drifts by its length."""

    class Adding(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Parameter(torch.ones(3))

        def initial_state(self, n):
            return self.first.expand(n, 3)

        def forward(self, x, h, context):
            return (h + context) * x

    cell, context, upstream = Adding(), torch.ones(1, 3, requires_grad=True), torch.ones(33, 1, 3)
    upstream[-1] = 2**24
    y, _ = scan(cell, torch.ones(33, 1, 3), context=context, starts=torch.ones(33, 1), backend="triton")
    for grad in gradients([y], [upstream], [context, cell.first]):
        assert (grad == 2**24 + 32).all()


@pytest.fixture
def _frequent_spills(monkeypatch):
    monkeypatch.setattr(trace_cache, "traces", trace_cache.TraceCache())
    monkeypatch.setattr(schedule, "SPILL_TOKENS", 7)
    monkeypatch.setattr(compound, "PIECE_TERMS", 3)
    monkeypatch.setattr(compound, "FACTORS_PER_RESULT", 0)
    monkeypatch.setattr(evaluate, "PIECE_ROWS", 3)
    monkeypatch.setattr(runner, "SPILL_TERMS", 2)
    for module in (runner, cpu_runner, kernel):
        monkeypatch.setattr(module, "SPILL_STEPS", 3)
    for name, value in {"RELAY_WORK": 0, "RELAY_BLOCKS": 0, "MIN_BLOCK_TOKENS": 5, "MAX_BLOCK_TOKENS": 5}.items():
        monkeypatch.setattr(launch, name, value)


@pytest.mark.usefixtures("_frequent_spills")
@pytest.mark.parametrize("backend", ["fused", "staged"])
def test_spills_among_flags_and_segments(backend):
    for name in ("keys projected in the cell", "keys convolved in the cell"):
        cell, x, state = Decoder(ATTENTIONS[name]), torch.randn(23, ROWS, 3), torch.randn(ROWS, 18)
        compare(cell, x, state, context=source(), backend=backend, floor=0.1, **random_flags(23, ROWS))
    for options in ({}, {"reverse": True, "memory": "120kB"}):
        x, context = torch.randn(211, 3, 2), torch.randn(3, 2, 3)
        compare(Cell("attention"), x, context=context, backend=backend, **random_flags(211, 3), **options)


@pytest.mark.usefixtures("_frequent_spills")
def test_a_relay_spills_where_one_thread_does(thread_count):
    runs = []
    for count in (1, 2, 2):
        thread_count(count)
        torch.manual_seed(1)
        runs.append([grad for grad in assert_exact_over_episodes(Cell(), 305, 1) if grad is not None])
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*runs))


@pytest.mark.usefixtures("_frequent_spills")
def test_an_infinite_sum_stays_infinite():
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(3))

        def forward(self, x, h):
            return x + self.bias

    cell, upstream = Shift(), torch.ones(41, 1, 3)
    upstream[33, 0, :2] = torch.tensor([torch.inf, torch.nan])
    y, _ = anyrnn.scan(cell, torch.ones(41, 1, 3), torch.zeros(1, 3), backend="fused")
    sums = Sums()
    for term in upstream.flip(0):
        sums.add(0, term[0])
    for total in (sums[0], torch.autograd.grad(y, cell.bias, upstream)[0]):
        torch.testing.assert_close(total, torch.tensor([torch.inf, torch.nan, 41]), equal_nan=True)


@pytest.mark.parametrize("sparse", [range(0), range(70), range(60, 140), range(200)])
def test_sums_of_many_terms_sparse_or_dense(sparse):
    sums, term = Sums(), torch.rand(3, 5)
    count = 200 if sparse else 20_003
    for number in range(count):
        sums.add("weight", term.to_sparse() if number in sparse else term)
    assert sums["weight"].is_sparse == (len(sparse) == count)
    assert_close(sums["weight"].to_dense(), term.double() * count)
    assert sums.get("other") is None
