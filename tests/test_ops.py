"""What must fuse, op by op, forward and backward."""

import pytest
import torch
from cells import Elman
from expressions import (
    EXPRESSIONS,
    USES_OF_WEIGHTS,
    Weighted,
)
from oracle import COMPILED, compare
from torch import nn
from torch.nn.utils import parametrizations


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize("backend", COMPILED)
def test_expression(name, backend):
    cell, x = Elman(3, 19, EXPRESSIONS[name]), torch.randn(3, 5, 3)
    compare(cell, x, torch.randn(5, 19), backend=backend)


@pytest.mark.parametrize("name", USES_OF_WEIGHTS)
@pytest.mark.parametrize("backend", COMPILED)
def test_use_of_weights(name, backend):
    cell, x = Weighted(USES_OF_WEIGHTS[name]), torch.randn(3, 5, 3)
    compare(cell, x, torch.randn(5, 6), backend=backend)


def test_parametrised_and_frozen_weights():
    cell = Elman(3, 19)
    parametrizations.weight_norm(cell.from_h)
    cell.from_x.weight.requires_grad_(False)
    compare(cell, torch.randn(4, 5, 3))


@pytest.mark.parametrize("backend", ["fused", "triton"])
def test_batch_norm_and_dropout_in_eval(backend):
    cell = Elman(3, 19, nn.Sequential(nn.BatchNorm1d(19), nn.Dropout(0.5))).eval()
    cell.shape[0].running_var.uniform_(0.5, 2)
    compare(cell, torch.randn(4, 5, 3), backend=backend)


def test_custom_function_with_a_nonlinear_backward():
    class ClipGradient(torch.autograd.Function):
        @staticmethod
        def forward(x, limit):
            return x.view_as(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.limit = inputs[1]

        @staticmethod
        def backward(ctx, grad):
            clipped = grad.clone()
            clipped[grad.abs() > 2 * ctx.limit] = 0
            return clipped.clamp(-ctx.limit, ctx.limit), None

    cell = Elman(3, 19, lambda z: ClipGradient.apply(z, 0.5))
    compare(cell, torch.randn(6, 5, 3), lengths=[6, 2, 0, 5, 6])
