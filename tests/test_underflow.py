"""Backward rounds subnormal results to zero, but only where that cannot matter."""

import copy
import platform

import pytest
import torch
from cells import Elman
from oracle import assert_close, compare, python, row_by_row
from torch import nn

import anyrnn

TINY = torch.finfo(torch.float32).tiny
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 flushes")


def count_subnormals(tensor):
    return int(((tensor != 0) & (tensor.abs() < TINY)).sum())


def zero_state(cell, rows):
    zeros = torch.zeros(rows, 19, dtype=torch.float64)
    return (zeros, zeros) if isinstance(cell, nn.LSTMCell) else zeros


def gradients_of_the_last_step(cell, x, scale=1.0, **options):
    """Ours and the float64 loop's: of x, and then of the weights."""
    upstream, wide, state = (
        scale * torch.randn(x.shape[1], 19),
        copy.deepcopy(cell).double(),
        zero_state(cell, x.shape[1]),
    )
    x, wide_x = x.requires_grad_(), x.detach().double().requires_grad_()
    ours = torch.autograd.grad(
        anyrnn.scan(cell, x, backend="fused", **options)[0][-1], [x, *cell.parameters()], upstream
    )
    last = row_by_row(wide, wide_x, state, state)[0][-1]
    return ours, torch.autograd.grad(last, [wide_x, *wide.parameters()], upstream.double())


def normalised(z):
    return z / (z.square().mean(1, keepdim=True) + 4).sqrt()


FADING = {
    "lstm": lambda: nn.LSTMCell(7, 19),
    "gru": lambda: nn.GRUCell(7, 19),
    "relu": lambda: nn.RNNCell(7, 19, nonlinearity="relu"),
    "normalised": lambda: Elman(7, 19, normalised),
}


@on_x86
@pytest.mark.parametrize("memory", [None, "100kB"])
@pytest.mark.parametrize("name", FADING)
def test_a_fading_gradient_is_right_until_it_is_too_small_for_float32(name, memory):
    ours, exact = gradients_of_the_last_step(FADING[name](), torch.randn(301, 3, 7), memory=memory)
    assert count_subnormals(exact[0]) > 100
    assert count_subnormals(ours[0]) == 0
    errors, sizes = (ours[0] - exact[0]).abs().amax((1, 2)), exact[0].abs().amax((1, 2))
    assert (errors <= 1e-5 * sizes + 20 * TINY).all()
    for found, expected in zip(ours, exact, strict=True):
        assert_close(found, expected)


@on_x86
@pytest.mark.parametrize("leaf", [0, 1])
def test_a_gradient_of_the_final_state_fades_to_zero_too(leaf):
    x = torch.randn(301, 3, 7, requires_grad=True)
    anyrnn.scan(nn.LSTMCell(7, 19), x, lengths=[301, 250, 5], backend="fused")[1][leaf].sum().backward()
    assert x.grad[x.grad != 0].abs().min() < 100 * TINY
    assert count_subnormals(x.grad) == 0


def test_a_tiny_loss_keeps_its_precision():
    for found, expected in zip(*gradients_of_the_last_step(nn.LSTMCell(7, 19), torch.randn(9, 5, 7), 1e-30)):
        assert_close(found, expected, floor=0)


class Rescaled(nn.Module):
    """Its state is so large that the state's gradient is subnormal, while the weights' is not."""

    returns_output = True

    def __init__(self, read):
        super().__init__()
        self.read, self.gate = read, nn.Linear(7, 19)

    def initial_state(self, n):
        return self.gate.weight.new_zeros(n, 19)

    def forward(self, x, total):
        return self.read(total, x), total + 1e37 * self.gate(x).sigmoid()


READS = {
    "log": lambda total, x: (total + 1e37).log(),
    "quotient": lambda total, x: total / (1e37 + 1e36 * x[:, :1].abs()),
    "exponential": lambda total, x: total * (x[:, :1].sign() - 85).exp(),
}


@pytest.mark.parametrize("name", READS)
def test_a_cell_that_makes_much_of_little_keeps_subnormal_gradients(name):
    cell = Rescaled(READS[name])
    ours, exact = gradients_of_the_last_step(cell, torch.randn(3, 5, 7), 0.1)
    for found, expected in zip(ours, exact, strict=True):
        assert_close(found, expected, floor=0)


class Threshold(nn.Module):
    """Backward computes the subnormal product again, to compare it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(19))

    def initial_state(self, n):
        return self.weight.new_zeros(n, 19)

    def forward(self, x, h):
        return torch.where(x * x > 0, h + self.weight, h)


def test_a_branch_on_a_subnormal_value_goes_the_same_way_in_backward():
    compare(Threshold(), torch.full((5, 3, 19), 1e-20))


class SignOfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, x):
        return h / 4 + x

    @staticmethod
    def backward(ctx, grad):
        return grad / 4, grad.sign()


class Signed(nn.Module):
    returns_output = True

    def forward(self, x, h):
        return x, SignOfGradient.apply(h, x)


def test_a_branch_on_a_subnormal_gradient_is_taken():
    x = torch.randn(70, 3, 19, requires_grad=True)
    anyrnn.scan(Signed(), x, torch.zeros(3, 19), backend="fused")[1].sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))


def test_forward_keeps_subnormal_numbers():
    cell = nn.RNNCell(19, 19, bias=False, nonlinearity="relu")
    cell.load_state_dict({"weight_ih": torch.eye(19), "weight_hh": torch.eye(19) / 2})
    y, _ = anyrnn.scan(cell, torch.zeros(149, 3, 19), torch.ones(3, 19), backend="fused")
    assert torch.equal(y[:, 0, 0].double(), 0.5 ** torch.arange(1, 150).double())


@on_x86
@pytest.mark.parametrize("flushes", [False, True])
def test_every_thread_gets_its_own_mode_back(flushes):
    program = f"""
        import torch, anyrnn
        torch.set_flush_denormal({flushes})
        torch.set_num_threads(2)
        anyrnn.scan(torch.nn.GRUCell(7, 19), torch.randn(301, 64, 7), backend="fused")[0].sum().backward()
        print(torch.full((1 << 20,), 1e-20).square().view(torch.int32).ne(0).float().mean().item())
    """
    assert float(python(program)) == (not flushes)
