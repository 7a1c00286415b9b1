"""CUDA's autocast, which gives ops other precisions than the CPU's does. `make test-cuda` runs these without a GPU."""

import copy

import pytest
import torch
from cells import Elman
from expressions import EXPRESSIONS, USES_OF_WEIGHTS, Weighted
from family_cells import FAMILIES
from gpu import DEVICE, moved
from gpu_precision import assert_as_the_loop
from oracle import assert_close, gradients, random_flags, tensors
from torch import nn
from ways_in import ALL, _no_whole_tape_under_a_budget, example  # noqa: F401

import anyrnn
from anyrnn._codegen.triton import ops
from anyrnn._run import execute, route

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression(name):
    cell = Elman(3, 19, EXPRESSIONS[name])
    cell.from_x.bias = cell.from_h.bias = None  # the kernels add one after rounding, which can tip a threshold
    assert_as_the_loop(cell, torch.randn(3, 5, 3), torch.randn(5, 19))


@pytest.mark.parametrize("name", USES_OF_WEIGHTS)
def test_use_of_weights(name):
    assert_as_the_loop(Weighted(USES_OF_WEIGHTS[name]), torch.randn(3, 5, 3), torch.randn(5, 6))


@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, flagged):
    sizes = {"nodes": 7} if name == "graph" else {}  # its usual 200 are too many for Triton's interpreter
    family, flags = FAMILIES[name](4, 3, 28, **sizes), random_flags(4, 3) if flagged else {}
    dtype = torch.bfloat16 if name == "additive-attention" else torch.float16  # it masks with a number past float16
    backend = "auto" if name == "conv-lstm" else "triton"
    assert_as_the_loop(family.cell, family.x, context=family.context, dtype=dtype, backend=backend, **flags)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cell_type", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_torchs_cells(cell_type, dtype):
    assert_as_the_loop(cell_type(7, 19), torch.randn(4, 3, 7), dtype=dtype, **random_flags(4, 3))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("kind", ALL)
def test_each_way_in(kind, dtype, tolerance, launched):
    model, exact, x = example(kind)
    model.to(DEVICE)

    def run(x):
        with torch.autocast("cuda", dtype):
            return model(x.to(DEVICE)).cpu()

    y, expected = run(x), exact(x.double())
    upstream = [torch.randn(y.shape)]
    ours, theirs = (
        [leaf, *gradients([leaf], upstream, [*of.parameters()])] for leaf, of in ((y, model), (expected, exact))
    )
    for found, wanted in zip(ours, theirs, strict=True):
        assert_close(found.cpu(), wanted, tolerance=tolerance, floor=0.1)
    assert launched


@pytest.mark.parametrize("flags", [["lengths"], ["lengths", "mask", "starts"]])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("layer_type", [anyrnn.nn.LSTM, anyrnn.nn.GRU, anyrnn.nn.RNN])
def test_layers(layer_type, packs, flags, launched, monkeypatch):
    if packs:
        monkeypatch.setattr(route, "GPU_WIDEST", 0)
    layer, x, found = layer_type(3, 5, 2, bidirectional=True), torch.randn(4, 6, 3), []
    flags = {name: value for name, value in random_flags(4, 6).items() if name in flags}
    flags["lengths"][0] = 0
    state = torch.randn(2, 4, 6, 5)
    for place in ((DEVICE,), (torch.float64,)):
        own, hx = copy.deepcopy(layer).to(*place), state.to(*place).requires_grad_()
        with torch.autocast("cuda"):
            results = tensors(own(x.to(*place), tuple(hx) if layer.mode == "LSTM" else hx[0], **flags))
        assert place != (DEVICE,) or {leaf.dtype for leaf in results} == {torch.float16}
        torch.manual_seed(1)
        upstream = [torch.randn(leaf.shape).to(leaf.device) for leaf in results]
        found.append(moved(results + gradients(results, upstream, [hx, *own.parameters()]), "cpu"))
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs, tolerance=0.01)
    assert bool(launched) != packs


def test_a_layer_whose_kernels_fail_is_packed(captures, monkeypatch):
    monkeypatch.setitem(ops._FLOATS, "tanh", "tl.no_such({0})")
    monkeypatch.setattr(execute, "run_reference", None)
    layer, x = anyrnn.nn.GRU(3, 5).to(DEVICE), torch.randn(4, 2, 3, device=DEVICE)
    assert_close(layer(x, lengths=[4, 2])[0][:2], layer(x)[0][:2])


def test_a_scaler_skips_an_overflow_and_then_trains():
    rnn, x = anyrnn.Stateful(nn.LSTMCell(3, 5)).to(DEVICE), torch.randn(4, 2, 3, device=DEVICE)
    optimizer, scaler = (
        torch.optim.SGD(rnn.parameters(), 0.1),
        torch.amp.GradScaler(init_scale=2.0**22, backoff_factor=2**-12),
    )
    for overflows in (True, False):
        plain = copy.deepcopy(rnn)
        plain(x).sum().backward()
        with torch.autocast("cuda"):
            loss = rnn(x).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        for ours, theirs in zip(rnn.parameters(), plain.parameters()):
            assert_close(theirs - ours, 0.1 * theirs.grad * (not overflows), tolerance=0.01)
        optimizer.zero_grad()


@pytest.mark.parametrize("prepare", [lambda cell: cell, anyrnn.freeze])
def test_serving_keeps_the_table_in_full_precision(prepare):
    cell, x = nn.LSTMCell(3, 5).to(DEVICE), torch.randn(4, 2, 3, device=DEVICE)
    rnn = anyrnn.Stateful(prepare(cell))
    with torch.inference_mode(), torch.autocast("cuda"):
        y = torch.stack([rnn.step(step, keys=["a", "b"]) for step in x])
    assert [y.dtype, *(leaf.dtype for leaf in rnn.state())] == [torch.float16, torch.float32, torch.float32]
    for ours, theirs in zip(tensors((y, rnn.state())), tensors(anyrnn.scan(cell, x, backend="reference"))):
        assert_close(ours, theirs, tolerance=0.01)
