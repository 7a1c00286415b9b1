"""A result counts as it was when the cell returned it, even if the cell keeps it and changes it later."""

import functools

import pytest
import torch
from budgets import least_for
from oracle import assert_close
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import anyrnn

pytestmark = pytest.mark.filterwarnings("ignore:anyrnn runs")

STEPS, ROWS = 13, 3


class Counting(nn.Module):
    """Its count is an output and a part of the state. With `lend`, both are views of its own buffer."""

    def __init__(self, lend):
        super().__init__()
        torch.manual_seed(0)
        self.lend, self.from_x = lend, nn.Linear(2, 5)
        self.register_buffer("count", torch.zeros(1, 1))

    def initial_state(self, n):
        return torch.zeros(n, 5), torch.zeros(n, 1)

    def forward(self, x, state):
        self.count += 1
        count = (self.count if self.lend else self.count.clone()).expand(len(x), 1)
        h = torch.tanh(self.from_x(x) + state[0] + state[1] / 10)
        return (h, count), (h, count)


def assert_lending_changes_nothing(run):
    """`run` gives `y` and the state. It runs twice, since the second call may not change the first's results."""

    def results(lend):
        cell = Counting(lend)
        (y, state), _ = run(cell), run(cell)
        grads = torch.autograd.grad((y[0] * y[1]).sum(), cell.parameters()) if y[0].requires_grad else ()
        return [*y, *state, *grads]

    for found, expected in zip(results(True), results(False), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("grad", [True, False])
def test_a_count_goes_up_by_one(grad):
    with torch.set_grad_enabled(grad):
        (_, counts), _ = anyrnn.scan(Counting(lend=True), torch.randn(STEPS, ROWS, 2))
    assert counts[:, 0, 0].tolist() == list(range(1, STEPS + 1))


@pytest.mark.parametrize("how", ["grad", "no_grad", "memory"])
@pytest.mark.parametrize(
    "options",
    [{}, {"lengths": [13, 4, 9]}, {"mask": torch.arange(STEPS * ROWS).view(STEPS, ROWS) % 7 != 4, "reverse": True}],
)
def test_scan(options, how):
    run = functools.partial(anyrnn.scan, x=torch.randn(STEPS, ROWS, 2), **options)
    memory = 2 * least_for(functools.partial(run, Counting(False))) if how == "memory" else None
    with torch.set_grad_enabled(how != "no_grad"):
        assert_lending_changes_nothing(functools.partial(run, memory=memory))


@pytest.mark.parametrize("grad", [True, False])
def test_keyed_events(grad):
    x, keys = torch.randn(STEPS, 2), torch.tensor([0, 1, 0, 2, 0, 1, 0, 1, 0, 0, 2, 1, 0])

    def run(cell):
        rnn = anyrnn.Stateful(cell)
        return rnn.step(x, keys=keys), rnn.state()

    with torch.set_grad_enabled(grad):
        assert_lending_changes_nothing(run)


@pytest.mark.parametrize("grad", [True, False])
def test_fold(grad):
    chunks = [{"x": torch.randn(5, 2), "keys": torch.tensor([0, 1, 0, 2, 0]) + n} for n in range(3)]

    def run(cell):
        result = anyrnn.fold(cell, chunks)
        return result.output, result.state

    with torch.set_grad_enabled(grad):
        assert_lending_changes_nothing(run)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_the_gradient_of_a_sum_that_the_cell_keeps_with_its_graph(backend):
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(ROWS, 2)

        def forward(self, x, state):
            return self.total.add_(x), state

    x, upstream = torch.randn(STEPS, ROWS, 2, requires_grad=True), torch.randn(STEPS, ROWS, 2)
    y, _ = anyrnn.scan(Summing(), x, torch.zeros(ROWS, 1), backend=backend)
    assert_close(y, x.double().cumsum(0))
    assert_close(torch.autograd.grad(y, x, upstream)[0], upstream.double().flip(0).cumsum(0).flip(0))


class Spoiling(nn.Module):
    """From step `since` on, it spoils its last output."""

    def __init__(self, spoil, since):
        super().__init__()
        self.spoil, self.since, self.steps = spoil, since, 0

    def forward(self, x, state):
        if self.steps >= self.since:
            self.spoil(self.last)
        self.steps, self.last = self.steps + 1, 2 * x
        return self.last, state


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("since", [1, 5])
@pytest.mark.parametrize("spoil", [torch.Tensor.zero_, torch.Tensor.detach_, lambda output: output.data.zero_()])
def test_an_output_that_is_spoilt_afterwards_is_right(spoil, since, packed):
    x, cell = torch.randn(STEPS, ROWS, 2, requires_grad=True), Spoiling(spoil, since)
    if packed:
        y = anyrnn.scan(cell, pack_padded_sequence(x, ROWS * [STEPS]), torch.zeros(ROWS, 1))[0].data.view_as(x)
    else:
        y = anyrnn.scan(cell, x, torch.zeros(ROWS, 1))[0]
    upstream = torch.randn(STEPS, ROWS, 2)
    assert_close(y, 2 * x)
    assert_close(torch.autograd.grad(y, x, upstream)[0], 2 * upstream)
