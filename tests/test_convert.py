"""convert, which calls of a converted layer go to the kernels, and the layers' benchmark and example."""

import copy
import json
import re

import chorales
import layers
import pytest
import torch
from oracle import assert_close
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence

import anyrnn


class Mine(nn.GRU):
    pass


def test_only_the_classes_change():
    shared, calls = nn.GRU(3, 7), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    parts = {"a": shared, "b": nn.Sequential(shared, nn.RNN(3, 7)), "c": nn.LSTM(3, 7).eval(), "d": Mine(3, 7)}
    model = nn.ModuleDict(parts)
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


def ragged(steps, rows, width):
    return pack_padded_sequence(torch.zeros(steps, rows, width), [steps] * (rows - 1) + [1])


@pytest.mark.parametrize(
    ("layer", "x", "training", "threads", "fused"),
    [
        (nn.GRU(3, 7), torch.zeros(6, 1, 3), True, 2, True),
        (nn.GRU(3, 7), torch.zeros(6, 1, 3), False, 2, False),
        (nn.GRU(3, 7).requires_grad_(False), torch.zeros(6, 1, 3), True, 2, False),
        (nn.GRU(3, 7), torch.zeros(30, 3), False, 2, True),
        (nn.GRU(3, 7), torch.zeros(2, 999, 3), True, 2, False),
        (nn.GRU(3, 7), torch.zeros(99, 0, 3), True, 2, False),
        (nn.GRU(3, 7, batch_first=True), torch.zeros(99, 2, 3), True, 2, False),
        (nn.GRU(3, 7), ragged(6, 2, 3), True, 2, False),
        (nn.RNN(3, 7), torch.zeros(6, 1, 3), True, 2, False),
        (nn.LSTM(3, 7), torch.zeros(64, 32, 3), True, 2, True),
        (nn.LSTM(3, 7), torch.zeros(64, 32, 3), True, 64, False),
        (nn.LSTM(3, 7), torch.zeros(64, 2, 3), True, 2, False),
        (nn.LSTM(3, 7), ragged(64, 2, 3), True, 2, True),
        (nn.LSTM(3, 7), pack_padded_sequence(torch.zeros(64, 2, 3), [64, 64]), True, 2, False),
        (nn.LSTM(3, 512), torch.zeros(64, 32, 3), True, 2, False),
        (nn.GRU(3, 512), torch.zeros(24, 1, 3), True, 2, False),
        (nn.RNN(3, 1024), torch.zeros(10, 65, 3), True, 1, False),
    ],
)
def test_the_route_of_a_call(layer, x, training, threads, fused, monkeypatch, launches):
    stock = copy.deepcopy(layer)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with torch.set_grad_enabled(training):
        assert_close(anyrnn.convert(layer)(x)[0].data, stock(x)[0].data)
    assert bool(launches) == fused


def test_the_benchmark_agrees_with_torch(capsys):
    options = ["--steps", "3", "--widths", "7", "--input", "3", "--rows", "2", "--rounds", "1", "--seconds", "1e-4"]
    layers.main([*options, "--force"])
    assert "12 shapes on kernels" in capsys.readouterr().out


def test_the_chorales_example_learns_alike_on_both_layers(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(chorales, "HIDDEN", 7)
    monkeypatch.setattr(chorales, "DROPOUT", 0.0)
    songs = [[[60, 64, 67], [], [21, 108]] * repeats for repeats in range(1, 10)]
    (path := tmp_path / "chorales.json").write_text(json.dumps({"train": songs, "valid": songs[:3], "test": songs[3:]}))
    chorales.main([str(path), "--epochs", "1"])
    chorales.main([str(path), "--epochs", "8", "--compare"])
    early, ours, theirs = map(float, re.findall(r"test NLL ([\d.]+)", capsys.readouterr().out))
    assert ours < early - 1 and ours == pytest.approx(theirs, abs=0.002)
