"""Any callable is a cell, and every tensor that it reads gets its gradient."""

import functools
import itertools

import numpy as np
import pytest
import torch
from cells import Elman
from oracle import assert_as_by_hand, assert_close, by_hand
from torch import nn

import anyrnn

pytestmark = pytest.mark.filterwarnings("ignore:anyrnn's history trains the cell only")

MATRIX = torch.linspace(-1, 1, 25).view(5, 5).sin().requires_grad_()
DERIVED = None


def from_globals(x, h):
    return torch.tanh(x + h @ MATRIX)


def from_a_result(x, h):
    return torch.tanh(x + h @ DERIVED + h @ MATRIX)


def with_arguments(x, h, matrix, *, gain):
    return torch.tanh(x + h @ matrix) * gain


class Plain:
    """It is no module."""

    def __init__(self):
        self.layer, self.bias = nn.Linear(5, 5), torch.randn(5, requires_grad=True)

    def __call__(self, x, h):
        return torch.tanh(x + self.layer(h) + self.bias)

    def step(self, x, h):
        return self(x, h).sin()


class Feedback(torch.autograd.Function):
    """Only its backward reads `other`."""

    @staticmethod
    def forward(ctx, h, matrix, other):
        ctx.save_for_backward(h, other)
        return h @ matrix

    @staticmethod
    def backward(ctx, grad):
        h, other = ctx.saved_tensors
        return grad @ other, h.T @ grad, None


def kinds():
    """Each is a cell and the leaves that it trains."""
    global DERIVED
    DERIVED = MATRIX + MATRIX.T
    matrix, other, plain, module = torch.randn(5, 5, requires_grad=True), torch.randn(5, 5), Plain(), Elman(5, 5)
    doubled, array = matrix + matrix, np.linspace(0.5, 1, 5, dtype=np.float32)
    held = [*plain.layer.parameters(), plain.bias]
    return {
        "globals": (from_globals, [MATRIX]),
        "a global result": (from_a_result, [MATRIX]),
        "closure": (lambda x, h: torch.tanh(x + h @ matrix * torch.from_numpy(array)), [matrix]),
        "a result": (lambda x, h: torch.tanh(x + h @ doubled - h @ matrix), [matrix]),
        "partial": (functools.partial(with_arguments, matrix=matrix, gain=0.9), [matrix]),
        "object": (plain, held),
        "method": (plain.step, held),
        "another module": (lambda x, h: module(x, h) + plain(x, h), [*module.parameters(), *held]),
        "custom backward": (lambda x, h: torch.tanh(x + Feedback.apply(h, matrix, other)), [matrix]),
    }


@pytest.mark.parametrize("memory", [None, 20_000])
@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("name", kinds())
def test_scan(name, backend, memory):
    (cell, sources), x = kinds()[name], torch.randn(47, 3, 5, requires_grad=True) / 2
    memory = memory and (memory if backend == "fused" else 20 * memory)
    assert_as_by_hand(cell, x, torch.randn(3, 5), [x, *sources], backend=backend, memory=memory)


@pytest.mark.parametrize("name", kinds())
def test_check_and_explain(name):
    (cell, sources), x, h = kinds()[name], torch.randn(7, 3, 5), torch.randn(3, 5)
    assert anyrnn.explain(cell, x, h).backend == "fused"
    trained = [key for key in anyrnn.check(cell, x, h) if key.startswith("the gradient")]
    assert len(trained) >= 2 + len(sources)
    assert all(source.grad is None for source in sources)


@pytest.mark.parametrize("name", kinds())
@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_second_derivatives(name):
    (cell, sources), x, h = kinds()[name], torch.randn(5, 3, 5, requires_grad=True), torch.randn(3, 5)
    results = []
    for run in (functools.partial(anyrnn.scan, backend="fused"), by_hand):
        (slope,) = torch.autograd.grad(run(cell, x, h)[0].sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), sources, retain_graph=True))
    for ours, theirs in zip(*results):
        assert_close(ours, theirs, tolerance=1e-4)


@pytest.mark.parametrize("how", ["history", "connected", "fold"])
@pytest.mark.parametrize("name", kinds())
def test_state_by_key(name, how):
    (step, sources), x, upstream = kinds()[name], torch.randn(3, 4, 3, 5), torch.randn(3, 5)

    def cell(x, h):
        return step(x, torch.zeros_like(x) if h is None else h)

    if how == "fold":
        h = anyrnn.fold(cell, ({"x": chunk.flatten(0, 1), "keys": [0, 1, 2] * 4} for chunk in x)).output
    else:
        rnn = anyrnn.Stateful(cell, history=None if how == "history" else 0)
        with rnn.connected() if how == "connected" else torch.enable_grad():
            h = [rnn(chunk) for chunk in x][-1][-1]
    expected = by_hand(cell, x.flatten(0, 1), None)[1]
    assert_close(h, expected)
    grads = (torch.autograd.grad(result, sources, upstream, retain_graph=True) for result in (h, expected))
    list(map(assert_close, *grads))


def test_folds_other_parts_may_be_functions_of_globals():
    cell, x = nn.GRUCell(5, 5).requires_grad_(False), torch.randn(6, 2, 5)
    events = ({"x": step, "keys": [0, 1]} for step in x)
    loss = anyrnn.fold(cell, events, encode=lambda x: x @ MATRIX, loss=lambda y, _: (y @ MATRIX).square()).loss
    expected = (by_hand(cell, x @ MATRIX, None)[0] @ MATRIX).square().sum()
    assert_close(*(torch.autograd.grad(total, MATRIX)[0] for total in (loss, expected)))


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_a_global_that_goes_straight_into_a_custom_function():
    other = torch.randn(5, 5)
    x = torch.randn(5, 3, 5)
    assert_as_by_hand(lambda x, h: torch.tanh(x + Feedback.apply(h, MATRIX, other)), x, torch.randn(3, 5), [MATRIX])


def test_a_new_function_at_each_call_needs_no_new_trace(captures):
    for rows in (2, 3, 4):
        matrix = torch.randn(5, 5, requires_grad=True)
        x, h = torch.randn(4, rows, 5), torch.randn(rows, 5)
        assert_as_by_hand(lambda x, h, matrix=matrix: torch.tanh(x + h @ matrix), x, h, [matrix], backend="fused")
    assert len(captures) == 1


def test_a_modules_own_step_keeps_its_initial_state():
    cell, x, starts = Elman(), torch.randn(6, 2, 3), torch.rand(6, 2) < 0.4
    cell.initial_state = lambda n: torch.ones(n, 5)
    for step in (cell.forward, functools.partial(cell)):
        assert_close(anyrnn.scan(step, x, starts=starts)[0], anyrnn.scan(cell, x, starts=starts)[0])


@pytest.mark.parametrize(("backend", "steps"), list(itertools.product(["fused", "reference"], [0, 4])))
def test_a_part_of_the_state_that_is_never_read(backend, steps):
    x, state = torch.randn(steps, 2, 5), [torch.randn(2, 5, requires_grad=True) for _ in range(2)]
    _, final = anyrnn.scan(lambda x, state: (state[0] + x, state[0] * x), x, tuple(state), backend=backend)
    grads = torch.autograd.grad(final[0].sum() + final[1].sum(), state, allow_unused=True)
    assert grads[0] is not None
    assert grads[1] is None if steps else torch.equal(grads[1], torch.ones(2, 5))
