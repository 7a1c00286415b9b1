"""convert, and which calls of a converted layer go to the kernels."""

import copy

import pytest
import torch
from oracle import assert_close
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import anyrnn


class Mine(nn.GRU):
    pass


def test_only_the_classes_change():
    shared, calls = nn.GRU(3, 7), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    layers = {"a": shared, "b": nn.Sequential(shared, nn.RNN(3, 7)), "c": nn.LSTM(3, 7).eval(), "d": Mine(3, 7)}
    model = nn.ModuleDict(layers)
    before, random_state = [*model.modules(), *model.parameters()], torch.get_rng_state()
    assert anyrnn.convert(anyrnn.convert(model)) is model
    assert all(old is new for old, new in zip(before, [*model.modules(), *model.parameters()], strict=True))
    kinds = [type(layer) for layer in model.modules() if isinstance(layer, nn.RNNBase)]
    assert kinds == [anyrnn.nn.GRU, anyrnn.nn.RNN, anyrnn.nn.LSTM, Mine]
    assert torch.equal(torch.get_rng_state(), random_state) and not model["c"].training
    shared(torch.zeros(0, 2, 3), lengths=[0, 0])
    assert calls == [1]


def test_the_root_may_be_a_layer():
    layer = nn.LSTM(3, 7)
    assert anyrnn.convert(layer) is layer and type(layer) is anyrnn.nn.LSTM
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        anyrnn.convert([layer])


def test_a_parametrized_layer():
    layer, x = parametrizations.weight_norm(nn.GRU(3, 7).double(), "weight_hh_l0"), torch.randn(4, 2, 3).double()
    sibling = copy.deepcopy(layer)
    anyrnn.convert(layer)
    assert not isinstance(sibling, anyrnn.nn.GRU)
    assert_close(copy.deepcopy(layer)(x, lengths=[4, 4])[0], sibling(x)[0])
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is anyrnn.nn.GRU
    assert_close(layer(x)[0], sibling(x)[0])
