"""torch's one-directional layers in place of a cell."""

import copy
import functools

import pytest
import torch
from oracle import BACKENDS, assert_close, each, scan, tensors
from torch import nn
from torch.nn.utils import parametrizations, prune

import anyrnn

LAYERS = [
    functools.partial(nn.LSTM, 3, 19),
    functools.partial(nn.LSTM, 3, 7, 3, proj_size=4, batch_first=True),
    functools.partial(nn.GRU, 3, 7, 2, bias=False),
    functools.partial(nn.RNN, 3, 7, 2, nonlinearity="relu"),
    lambda: nn.RNN(3, 1, 2, dropout=0.5).eval(),
    lambda: parametrizations.weight_norm(nn.GRU(3, 7), "weight_hh_l0"),
]


def turned(state):
    return each(lambda leaf: leaf.transpose(0, 1).contiguous(), state)


def assert_like_the_layer(layer, run, wide=None):
    x, wide = torch.randn(5, 3, 3, requires_grad=True), wide or copy.deepcopy(layer).double()
    state = each(torch.randn_like, wide(x.double())[1])
    y, final = wide(x.double(), state)
    found, expected = tensors(run(x, each(torch.Tensor.float, turned(state)))), tensors((y, turned(final)))
    list(map(assert_close, found, expected))
    upstream = list(map(torch.randn_like, found))
    ours = torch.autograd.grad(found, [x, *layer.parameters()], upstream)
    list(map(assert_close, ours, torch.autograd.grad(expected, [x, *wide.parameters()], upstream)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("make", LAYERS)
def test_scan(make, backend):
    layer = make()
    assert_like_the_layer(layer, functools.partial(scan, layer, backend=backend))


@pytest.mark.parametrize("make", LAYERS[:3])
def test_stateful(make):
    layer = make()
    rnn, time = anyrnn.Stateful(layer, backend="fused"), int(layer.batch_first)

    def run(x, state):
        with rnn.connected():
            rnn.set_state(None, state)
            first, rest = rnn.step(x.select(time, 0)), rnn(x.narrow(time, 1, x.shape[time] - 1))
            return torch.cat([first.unsqueeze(time), rest], time), rnn.state()

    assert_like_the_layer(layer, run)


def test_a_layer_with_a_hook_or_its_own_forward_is_called_itself():
    class Doubling(nn.LSTM):
        def forward(self, x, state=None):
            return super().forward(2 * x, state)

    pruned, doubling = nn.GRU(3, 7), Doubling(3, 7, 2, batch_first=True)
    wide = copy.deepcopy(pruned).double()
    for of in (pruned, wide):
        prune.l1_unstructured(of, "weight_hh_l0", 0.5)
        of.weight_hh_l0_orig.data.mul_(2)
        of.register_forward_hook(lambda _, given, result: (-result[0], result[1]))
    with pytest.warns(UserWarning, match="anyrnn runs GRU in the reference loop.*hook"):
        assert_like_the_layer(pruned, functools.partial(anyrnn.scan, pruned), wide)
    assert_like_the_layer(doubling, functools.partial(anyrnn.scan, doubling, backend="reference"))


def test_dropout_between_layers_fuses():
    layer, x, results = nn.GRU(3, 7, 2, dropout=0.5), torch.randn(4, 2, 3), []
    for seed, backend in ((1, "fused"), (1, "reference"), (2, "fused")):
        torch.manual_seed(seed)
        results.append(anyrnn.scan(layer, x, backend=backend))
    (y, h), reference, (other_y, other_h) = results
    list(map(assert_close, (y, h), reference))
    assert torch.equal(h[:, 0], other_h[:, 0])
    assert not torch.equal(y, other_y)


def test_check_and_a_state_in_torchs_order():
    layer, x = nn.LSTM(3, 7, 2), torch.randn(4, 5, 3)
    assert anyrnn.check(layer, x)["the gradient of weight_hh_l1"] < 1e-5
    with pytest.raises(ValueError, match=r"state\[0\] must be row first"):
        anyrnn.scan(layer, x, layer(x)[1])
    with pytest.raises(ValueError, match=r"\[rows, 2, size\]"):
        anyrnn.scan(layer, x, (torch.zeros(5, 7),) * 2)
