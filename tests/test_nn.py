"""anyrnn.nn's LSTM, GRU and RNN against torch's own in float64."""

import copy
import inspect
import pickle

import pytest
import torch
from layer_pairs import DESIGNS, LENGTHS, X, assert_alike, call, designs, flat, pair, piece_by_piece, random_state, turn
from layer_pairs import sweeps as sweeps
from oracle import assert_close
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint
from unpadded import jagged, packed

import anyrnn
from anyrnn._nn import layers
from anyrnn._run import route

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@designs
@pytest.mark.parametrize("form", ["padded", "unbatched", "packed", "one step"])
@pytest.mark.parametrize("given", [False, True])
def test_like_torch(kind, options, form, given, sweeps):
    ours, theirs = pair(kind, options)
    x = torch.randn(1 if form == "one step" else 9, 5, 3)
    x = x[:, 0] if form == "unbatched" else x if form == "packed" else turn(ours, x)
    shape = (lambda x: packed(x, LENGTHS)) if form == "packed" else (lambda x: x)

    def run(layer, x, hx):
        return layer(shape(x), hx)

    assert_alike(ours, theirs, run, run, x, random_state(theirs, shape(x)) if given else None)
    assert len(sweeps) == ours.num_layers * (1 + ours.bidirectional)


@pytest.mark.parametrize(("kind", "options"), DESIGNS[::2][:2] + DESIGNS[3:4])
@pytest.mark.parametrize("shape", [lambda x: x, lambda x: packed(x, LENGTHS)])
@pytest.mark.parametrize("training", [True, False])
def test_dropout_draws_what_torch_draws(kind, options, shape, training, sweeps):
    ours, theirs = (layer.train(training) for layer in pair(kind, options | {"dropout": 0.4}))

    def run(layer, x):
        y, state = layer(shape(x))
        return nn.functional.dropout(flat((y, None))[0]), state

    x, results = torch.randn(9, 5, 3, requires_grad=True), []
    for layer in (ours, theirs):
        torch.manual_seed(1)
        results.append(flat(run(layer, x)))
    list(map(assert_close, *results))
    assert_alike(ours, theirs, run, run, x)
    assert sweeps


@designs
@pytest.mark.parametrize("used", ["lengths", "mask", "starts", "lengths mask starts"])
def test_keywords(kind, options, used, sweeps):
    ours, theirs = pair(kind, options)
    lengths = [3, 8, 0, 8, 6] if "lengths" in used else [9] * 5
    mask, starts = torch.rand(9, 5) < (0.7 if "mask" in used else 2), torch.rand(9, 5) < 0.25 * ("starts" in used)
    keywords = {"lengths": lengths, "mask": turn(ours, mask), "starts": turn(ours, starts)}
    x = turn(ours, torch.randn(9, 5, 3))
    hx = random_state(theirs, x)
    turn(ours, x)[~mask | (torch.arange(9)[:, None] >= torch.tensor(lengths))] = torch.nan
    assert_alike(
        ours,
        theirs,
        lambda layer, *given: layer(*given, **{name: keywords[name] for name in used.split()}),
        lambda layer, *given: piece_by_piece(layer, *given, lengths, mask, starts),
        x,
        hx,
    )
    assert sweeps


@designs
@pytest.mark.parametrize(("form", "lengths"), [(jagged, [3, 9, 0, 9, 6]), (packed, LENGTHS)])
def test_unpadded_input_with_starts(kind, options, form, lengths, sweeps):
    ours, theirs = pair(kind, options)
    x, starts = torch.randn(9, 5, 3), torch.rand(9, 5) < 0.25

    def exact(layer, x, hx):
        y, state = piece_by_piece(layer, turn(layer, x), hx, lengths, torch.ones(9, 5), starts)
        return turn(layer, y), state

    hx = random_state(theirs, turn(ours, x))
    assert_alike(
        ours, theirs, lambda layer, x, hx: layer(form(x, lengths), hx, starts=turn(ours, starts)), exact, x, hx
    )
    assert sweeps


def test_jagged_input_with_dropout():
    layer, x = pair("GRU", DESIGNS[2][1] | {"dropout": 1.0})[0], torch.randn(9, 5, 3)
    list(map(assert_close, flat(layer(jagged(x, LENGTHS))), flat(layer(packed(x, LENGTHS)))))


@pytest.mark.parametrize("length", [4, [4], torch.tensor(4)])
def test_keywords_for_unbatched_input(length):
    (ours, theirs), x = pair(*DESIGNS[2]), torch.randn(9, 3)
    y, h = ours(x, lengths=length, mask=torch.arange(9) != 1)
    list(map(assert_close, (y[[0, 2, 3]], h), theirs(x[[0, 2, 3]])))
    assert y.shape == (9, 14) and not y[4:].any()


@pytest.mark.parametrize(("steps", "rows"), [(0, 2), (4, 0)])
def test_empty_input_with_lengths(steps, rows):
    y, h = pair(*DESIGNS[3])[0](torch.zeros(steps, rows, 3), hx := torch.randn(2, rows, 7), lengths=[0] * rows)
    assert y.shape == (steps, rows, 7) and torch.equal(h, hx)


@designs
def test_construction_is_torchs(kind, options):
    layers = []
    for home in (anyrnn.nn, nn):
        torch.manual_seed(3)
        layers.append(getattr(home, kind)(3, 7, **options, dtype=torch.float64, device="cpu"))
    ours, theirs = layers
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    assert {name for name in dir(ours) if not name.startswith("__")} - {"_original", "_abc_impl"} == {
        name for name in dir(theirs) if not name.startswith("__")
    }
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    assert ours.flatten_parameters() is None
    assert not any(ours.load_state_dict(theirs.state_dict()))
    assert list(inspect.signature(ours.forward).parameters)[:2] == ["input", "hx"]


H = torch.zeros(1, 5, 7)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("x", "h"),
    [
        (X[0, 0], None),
        (X[None], None),
        (torch.zeros(9, 5, 4), None),
        (X.double(), None),
        (X.long(), None),
        (X, H[0]),
        (X[:, 0], H),
        (X, H[:, :1]),
        (X, H.expand(2, 5, 7)),
        (packed(X, LENGTHS), H[..., :6]),
    ],
)
def test_errors_are_torchs(kind, x, h, sweeps):
    (ours, theirs), hx = pair(kind), (h, h) if kind == "LSTM" and h is not None else h
    with pytest.raises((ValueError, RuntimeError)) as expected:
        theirs(X if isinstance(x, PackedSequence) else x, hx)  # torch's LSTM checks only padded input
    with pytest.raises(expected.type) as found:
        ours(x, hx)
    assert str(found.value) == str(expected.value)
    with pytest.raises(expected.type):
        ours(x, hx, starts=torch.zeros(9, 5))
    assert not sweeps


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("way", ["torch", "kernels", "packing", "pieces", "flags", "jagged"])
def test_a_state_that_does_not_fit_is_refused(kind, way, monkeypatch):
    monkeypatch.setattr(route, "kernels_win", lambda *_: way == "kernels")
    monkeypatch.setattr(layers, "prefers_packing", lambda *_: way in ("packing", "pieces"))
    layer, good = getattr(anyrnn.nn, kind)(3, 7, 2), torch.zeros(2, 5, 7)
    sorted_rows = [nn.utils.rnn.pack_padded_sequence(X, lengths) for lengths in ([9] * 5, [9, 9, 6, 3, 1])]
    inputs, options = {
        "packing": ([X], {"lengths": LENGTHS}),
        "pieces": ([X], {"starts": torch.ones(9, 5)}),
        "flags": ([packed(X, LENGTHS)], {"starts": torch.ones(9, 5)}),
        "jagged": ([jagged(X, LENGTHS)], {}),
    }.get(way, ([packed(X, LENGTHS), *sorted_rows], {}))
    shapes = [(1, 5, 7), (3, 5, 7), (2, 1, 7), (2, 4, 7), (2, 6, 7), (2, 5, 1), (2, 5, 8), (5, 7), (2, 5, 7, 1)]
    for x in inputs:
        layer(x, (good, good) if kind == "LSTM" else good, **options)
        for bad in [*map(torch.zeros, shapes), good.double(), good.bfloat16(), good.long(), good.to("meta")]:
            for hx in [(bad, good), (good, bad), (bad, bad)] if kind == "LSTM" else [bad]:
                with pytest.raises(RuntimeError, match=r"Expected hidden|hx .*must be"):
                    layer(x, hx, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lengths": [10] * 5}, ValueError, r"lengths\[0\] is 10"),
        ({"mask": torch.ones(5, 9)}, ValueError, r"mask must have shape \[T, B\]"),
        ({"input": X[:, 0], "starts": torch.ones(9, 1)}, ValueError, r"starts must have shape \[9\]"),
        ({"input": packed(X, LENGTHS), "lengths": LENGTHS}, ValueError, "lengths must be None"),
        ({"input": packed(X[..., :2], [9] * 5)}, RuntimeError, "input_size"),
        ({"input": jagged(X[..., :2], LENGTHS)}, RuntimeError, "input_size"),
        ({"input": jagged(X, LENGTHS), "hx": (H[:, :4], H)}, RuntimeError, r"Expected hidden\[0\] size"),
        ({"hx": H, "lengths": LENGTHS}, TypeError, "pair of tensors"),
        ({"input": X.numpy(), "lengths": LENGTHS}, TypeError, "input must be a tensor"),
    ],
)
def test_bad_keyword_call(arguments, error, message):
    with pytest.raises(error, match=message):
        anyrnn.nn.LSTM(3, 7)(**{"input": X} | arguments)


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), lambda layer: layer.double().float()],
)
def test_copies_and_conversions(change, sweeps):
    ours, theirs = pair("LSTM")
    ours(X)
    assert b"anyrnn._" not in pickle.dumps(ours)
    assert_alike(change(ours), theirs, call, call, torch.randn(9, 5, 3))
    assert len(sweeps) == 2


def drop_weight(layer):
    """As AWD-LSTM does: the weight is set anew as a plain attribute before each call."""
    layer.raw = layer._parameters.pop("weight_hh_l0")
    layer.register_forward_pre_hook(lambda of, _: setattr(of, "weight_hh_l0", nn.functional.dropout(of.raw)))


def tie(layer):
    layer.bias_hh_l0 = layer.bias_ih_l0


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0"),
        lambda layer: nn.utils.weight_norm(layer, "weight_hh_l0"),
        lambda layer: nn.utils.parametrize.register_parametrization(layer, "weight_ih_l0", nn.Dropout()),
        drop_weight,
        tie,
    ],
)
def test_weights_that_are_computed(change, sweeps):
    layers = pair("LSTM")
    for layer in layers:
        change(layer)
    for _ in range(2):
        assert_alike(*layers, call, call, torch.randn(9, 5, 3))
    assert len(sweeps) == 2


def test_functional_call(sweeps):
    ours, theirs = pair("LSTM")
    weights = {name: torch.randn_like(weight) / 3 for name, weight in ours.named_parameters()}

    def run(layer, x, weights):
        return torch.func.functional_call(layer, weights, x)

    assert_alike(ours, theirs, run, run, torch.randn(9, 5, 3), weights)
    assert_alike(ours, theirs, call, call, torch.randn(9, 5, 3))
    assert len(sweeps) == 2


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_checkpoint_second_derivatives_and_writes_to_results(sweeps):
    def run(layer, x):
        y, h = checkpoint(layer, x, use_reentrant=False)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0], h.relu_()

    ours, theirs = pair("GRU")
    assert_alike(ours, theirs, run, run, torch.randn(9, 5, 3))
    assert not ours(X)[1].detach_().requires_grad
    assert sweeps


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad(mode, sweeps):
    (ours, theirs), x = pair("GRU"), torch.randn(9, 5, 3)
    with mode():
        list(map(assert_close, ours(x), theirs(x)))
    assert sweeps
