"""Autocast, bfloat16 and float16 on the CPU: float32 arithmetic inside, and the loop's dtypes outside."""

import contextlib
import copy

import pytest
import torch
from cells import Elman, LayerNormLSTM
from models import Attending, Learned, Spike, with_context
from oracle import assert_close, each, random_flags, tensors
from torch import nn

import anyrnn

CELLS = {
    "LSTM": lambda: nn.LSTMCell(3, 5),
    "GRU": lambda: nn.GRUCell(3, 5),
    "RNN": lambda: nn.RNNCell(3, 5),
    "LayerNorm": lambda: LayerNormLSTM(3, 5),
    "learned state": Learned,
    "custom backward": lambda: Elman(shape=Spike.apply),
    "context": Attending,
    "two layers": lambda: nn.GRU(3, 5, 2),
}
WAYS = [(dtype, casts) for dtype in (torch.bfloat16, torch.float16) for casts in (True, False)]


def results(cell, x, context, upstream=None, **options):
    x = x.detach().requires_grad_()
    arguments = with_context(x) if isinstance(cell, Attending) else {"x": x}
    with context:
        found = tensors(anyrnn.scan(cell, **arguments, **options))
    upstream = upstream or [torch.randn(leaf.shape).bfloat16() for leaf in found]
    grads = torch.autograd.grad(found, [x, *cell.parameters()], list(map(torch.Tensor.to, upstream, found)))
    return [*found, *grads], upstream


@pytest.mark.parametrize(("dtype", "casts"), WAYS)
@pytest.mark.parametrize("name", CELLS)
def test_the_loops_dtypes_and_one_rounding(name, dtype, casts):
    cell, x = CELLS[name](), torch.randn(19, 5, 3)
    cell, x = (cell, x) if casts else (cell.to(dtype), x.to(dtype))
    context = torch.autocast("cpu", dtype) if casts else contextlib.nullcontext()
    for flags in ({}, random_flags(19, 5), {"memory": "10kB"} if name != "context" else {}):
        found, upstream = results(cell, x, context, backend="fused", **flags)
        if not flags:
            looped, _ = results(cell, x, context, backend="reference")
            assert [leaf.dtype for leaf in found] == [leaf.dtype for leaf in looped]
        flags.pop("memory", None)
        exact, _ = results(
            copy.deepcopy(cell).double(), x.double(), torch.enable_grad(), upstream, backend="reference", **flags
        )
        for ours, theirs in zip(found, exact, strict=True):
            assert_close(ours, theirs, tolerance=max(torch.finfo(ours.dtype).eps, 1e-5), floor=0.1)


@pytest.mark.parametrize("noise", [nn.Dropout(0.3), lambda z: z + torch.randn_like(z)])
def test_noise_is_the_loops(noise):
    cell, x, found = Elman(shape=noise).bfloat16(), torch.randn(6, 5, 3).bfloat16(), []
    for backend in ("fused", "reference"):
        torch.manual_seed(1)
        found.append(anyrnn.scan(cell, x, backend=backend)[0])
    assert_close(*found, tolerance=0.05)


def test_a_rounding_that_a_float32_cell_asks_for_is_kept():
    cell, x = Elman(shape=lambda z: 100 * (z - z.bfloat16().float())), torch.randn(2, 5, 3)
    y = anyrnn.scan(cell, x)[0]
    assert y.abs().max() > 0.01
    assert_close(y[0], cell(x[0], cell.initial_state(5)), tolerance=1e-3)


def test_a_warm_cell_follows_autocast_on_and_off():
    cell, x = Elman(), torch.randn(4, 2, 3)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            for _ in range(4):
                assert anyrnn.scan(cell, x, backend="fused")[0].dtype is (dtype or torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["GRU", "RNN"])
def test_layers_give_torchs_dtypes(kind, dtype):
    theirs, x = getattr(nn, kind)(3, 5, 2), torch.randn(60, 3, 3, dtype=dtype)
    ours = anyrnn.convert(copy.deepcopy(theirs))
    with torch.autocast("cpu"):
        for options in ({}, {"lengths": [60] * 3}):
            for found, expected in zip(ours(x, **options), theirs(x)):
                assert found.dtype is expected.dtype
                assert_close(found, expected, tolerance=0.05)


def test_stateful_keeps_its_table_in_the_weights_precision():
    cell, x = nn.RNNCell(3, 5), torch.randn(3, 4, 2, 3)
    rnn = anyrnn.Stateful(cell, backend="fused")
    with torch.autocast("cpu"):
        y = torch.cat([rnn(chunk) for chunk in x])
    assert (y.dtype, rnn.state().dtype) == (torch.bfloat16, torch.float32)
    assert_close(y, each(torch.detach, anyrnn.scan(cell, x.flatten(0, 1))[0]), tolerance=0.02)
