"""The kernels' own exp, log and so on, over the whole range of float32."""

import math

import pytest
import torch
from expressions import EDGES, NAMES, Apply
from torch import nn

import anyrnn


def fused(function, values):
    x = values.view(1, -1, 16)
    return anyrnn.scan(Apply(function), x, torch.zeros_like(x[0]), backend="fused")[0].flatten()


@pytest.mark.parametrize("name", NAMES)
def test_accuracy_to_a_few_units_in_the_last_place(name):
    sizes = torch.logspace(-44, 38, 40_000)
    values = torch.cat(
        [sizes, -sizes, torch.linspace(-110, 110, 80_000), torch.rand(16_002) * 4 - 2, torch.tensor(EDGES)]
    )
    function = getattr(torch, name)
    # Below the smallest normal number there is no relative accuracy to be had.
    torch.testing.assert_close(
        fused(function, values), function(values.double()).float(), rtol=4e-7, atol=1.2e-38, equal_nan=True
    )


def test_gates_saturate_exactly():
    large = torch.logspace(math.log10(18), 38, 1600)
    assert (fused(torch.sigmoid, large) == 1).all()
    assert (fused(torch.sigmoid, -large - 100) == 0).all()
    assert (fused(torch.tanh, large) == 1).all()
    assert (fused(torch.tanh, -large) == -1).all()


def test_a_held_state_does_not_leak():
    cell = nn.LSTMCell(1, 3)
    with torch.no_grad():
        cell.bias_ih[:6] = torch.tensor([-200.0] * 3 + [30.0] * 3)
    held = torch.randn(2, 3)
    _, (_, c) = anyrnn.scan(cell, torch.randn(10_000, 2, 1), (torch.zeros(2, 3), held), backend="fused")
    assert torch.equal(c, held)


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        torch.sign,
        lambda x: x.clamp(-1, 1),
        lambda x: torch.maximum(x, x.roll(1, 1)) + torch.minimum(x, x.roll(1, 1)),
        lambda x: x.amax(1, keepdim=True).expand_as(x),
        lambda x: x.argmin(1, keepdim=True).expand_as(x).float(),
        lambda x: (x * 2.5).round(),
    ],
)
def test_nan_and_ties_as_in_torch(function):
    values = torch.tensor([*EDGES, 0.2, 0.6, *range(-8, 8)])
    torch.testing.assert_close(fused(function, values), function(values.view(2, 16)).flatten(), equal_nan=True)
