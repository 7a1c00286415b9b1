"""Tensors past 2^31 elements, where a 32-bit offset would wrap. `make test-huge` runs these, in 11 GB."""

import os

import pytest
import torch
from cells import Elman
from oracle import assert_close, row_by_row
from torch import nn

import anyrnn

pytestmark = pytest.mark.skipif(not os.environ.get("HUGE"), reason="make test-huge runs it")


@pytest.fixture(autouse=True)
def _strict_kernels():
    """Replaces conftest's, which would write to all memory."""
    torch.manual_seed(0)


@pytest.mark.parametrize(("inputs", "hidden", "batch_first"), [(1024, 3, False), (1024, 3, True), (3, 1024, False)])
def test_inputs_outputs_and_their_gradients(inputs, hidden, batch_first):
    """Only steps at both ends are taken, so most pages of `x` and of the upstream gradient are never made."""
    steps, rows, cell = 2100, 1025, Elman(inputs, hidden)
    turn = (lambda leaf: leaf.transpose(0, 1)) if batch_first else (lambda leaf: leaf)
    times, chosen = torch.tensor([0, 1, steps - 2, steps - 1])[:, None], torch.tensor([0, rows - 2, rows - 1])
    leading = (rows, steps) if batch_first else (steps, rows)
    x, upstream, mask = torch.empty(*leading, inputs), torch.empty(*leading, hidden), torch.zeros(leading, dtype=bool)
    assert max(x.numel(), upstream.numel()) > 2**31
    few, few_upstream = torch.randn(4, 3, inputs), torch.randn(4, 3, hidden)
    turn(x)[times, chosen], turn(upstream)[times, chosen], turn(mask)[times, chosen] = few, few_upstream, True

    y, _ = anyrnn.scan(cell, x.requires_grad_(), mask=mask, batch_first=batch_first, backend="fused")
    x_grad, *grads = torch.autograd.grad(y, [x, *cell.parameters()], upstream)
    few = few.double().requires_grad_()
    expected, _ = row_by_row(cell.double(), few, cell.initial_state(3), None)
    expected_grads = torch.autograd.grad(expected, [few, *cell.parameters()], few_upstream.double())
    found = [turn(y.detach())[times, chosen], turn(x_grad)[times, chosen], *grads]
    for pair in zip(found, [expected, *expected_grads], strict=True):
        assert_close(*pair)
    assert [whole.count_nonzero() for whole in (y, x_grad)] == [part.count_nonzero() for part in found[:2]]


class Leaky(nn.Module):
    """A wide state between a narrow input and output."""

    returns_output = True

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(width))

    def initial_state(self, n):
        return self.gain.new_zeros(n, len(self.gain))

    def forward(self, x, h):
        h = torch.tanh(h * self.gain / 4 + x)
        return h.mean(1, keepdim=True), h


def test_a_tape():
    cell, rows = Leaky(1024), 64
    kept = anyrnn.explain(cell, torch.randn(2, rows, 1, requires_grad=True)).bytes_per_step
    steps = 4 * 2**31 * 33 // 32 // (rows * kept)
    x, upstream = torch.randn(steps, rows, 1, requires_grad=True), torch.randn(steps, rows, 1)
    y, _ = anyrnn.scan(cell, x, backend="fused")
    assert max(saved.nbytes for saved in y.grad_fn.saved_tensors) > 4 * 2**31
    (grad,) = torch.autograd.grad(y, x, upstream)
    few = x.detach()[:, [0, -1]].double().requires_grad_()
    expected, _ = anyrnn.scan(cell.double(), few, backend="reference")
    assert_close(y[:, [0, -1]], expected)
    assert_close(grad[:, [0, -1]], torch.autograd.grad(expected, few, upstream[:, [0, -1]].double())[0])


class Parity(nn.Module):
    def initial_state(self, n):
        return torch.zeros(n, dtype=torch.bool)

    def forward(self, x, odd):
        return odd ^ x


def test_steps_of_all_rows_together():
    x = (torch.rand(1000, 1000) < 0.5).repeat(2200, 1)
    y, _ = anyrnn.scan(Parity(), x, backend="fused")
    assert y.numel() > 2**31
    assert torch.equal(y[0], x[0])
    assert torch.equal(y[1:] ^ y[:-1], x[1:])


@torch.no_grad()
def test_a_state_table():
    cell, keys = Leaky(1024), torch.arange(2**21 + 2**14)
    rnn, x = anyrnn.Stateful(anyrnn.freeze(cell)), torch.randn(4, len(keys), 1)
    for part in keys.split(2**14):
        rnn.step(x[0, part], keys=part)
    ends = keys[[0, -2, -1]]
    for step in x[1:]:
        rnn.step(step[ends], keys=ends)
    assert_close(rnn.state(ends), row_by_row(cell.double(), x[:, ends].double(), cell.initial_state(3), None)[1])
