"""anyrnn.nn's LSTM, GRU and RNN against torch's own in float64."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch
from oracle import assert_close, each, gradients, tensors
from test_packed import jagged, packed, padded
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

import anyrnn
from anyrnn._backends.cpu.runner import CpuRunner
from anyrnn._nn import costs, layers

DESIGNS = [
    ("LSTM", {"num_layers": 3, "bidirectional": True}),
    ("LSTM", {"bidirectional": True, "proj_size": 4, "bias": False, "batch_first": True}),
    ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("RNN", {"num_layers": 2, "nonlinearity": "relu"}),
    ("RNN", {"bias": False}),
]
designs = pytest.mark.parametrize(("kind", "options"), DESIGNS)
LENGTHS = [3, 9, 1, 9, 6]
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def sweeps(monkeypatch):
    """Even small calls go to the kernels. The list grows by one for each forward scan on them."""
    seen, forward = [], CpuRunner.forward
    monkeypatch.setattr(costs, "kernels_win", lambda *_: True)
    monkeypatch.setattr(CpuRunner, "forward", lambda *args: seen.append(1) or forward(*args))
    return seen


def pair(kind, options=None):
    ours, theirs = (getattr(home, kind)(3, 7, **options or {}) for home in (anyrnn.nn, nn))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def flat(result):
    y, state = result
    return tensors((padded(y) if isinstance(y, PackedSequence) or y.is_nested else y, state))


def assert_alike(ours, theirs, run_ours, run_theirs, *arguments):
    """Results and all gradients, under the same seed. `theirs` becomes float64."""
    sides, upstream = [], None
    for layer, run, dtype in ((ours, run_ours, torch.float32), (theirs.double(), run_theirs, torch.float64)):
        given = each(lambda leaf, dtype=dtype: leaf.detach().to(dtype).requires_grad_(), arguments)
        torch.manual_seed(1)
        results = flat(run(layer, *given))
        upstream = upstream or [torch.randn(leaf.shape) for leaf in results]
        sides.append(results + gradients(results, upstream, [*tensors(given), *layer.parameters()]))
    for position, (found, expected) in enumerate(zip(*sides, strict=True)):
        assert_close(found if found is None else found.cpu(), expected, f"tensor {position}")


def call(layer, *arguments):
    return layer(*arguments)


def turn(layer, sequence):
    return sequence.transpose(0, 1) if layer.batch_first else sequence


def random_state(layer, x):
    return each(torch.randn_like, type(layer).forward(layer, x)[1])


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


def piece_by_piece(layer, x, hx, lengths, mask, starts):
    """Torch's layer on the steps that a row takes between two starts. Only the outer pieces see `hx` and the end."""
    x, ys, finals = turn(layer, x), [], []
    directions = 1 + layer.bidirectional
    forth = (torch.arange(layer.num_layers * directions) % directions == 0)[:, None]
    for row, length in enumerate(lengths):
        own = each(lambda leaf, row=row: leaf[:, row], hx)
        y = x.new_zeros(len(x), directions * (layer.proj_size or layer.hidden_size))
        cuts, ends = [0, *(t for t in range(1, length) if starts[t, row]), length], []
        for first, end in itertools.pairwise(cuts):
            kept = torch.where(forth, first == 0 and not (length and starts[0, row]), end == length)
            state = each(lambda leaf, kept=kept: leaf * kept, own)
            if steps := [t for t in range(first, end) if mask[t, row]]:
                y[steps], state = layer(x[steps, row], state)
            ends.append(state)
        ys.append(y)
        finals.append(each(lambda last, first: torch.where(forth, last, first), ends[-1], ends[0]))
    return turn(layer, torch.stack(ys, 1)), each(lambda *leaves: torch.stack(leaves, 1), *finals)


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
    assert {name for name in dir(ours) if not name.startswith("__")} == {
        name for name in dir(theirs) if not name.startswith("__")
    }
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    assert ours.flatten_parameters() is None
    assert not any(ours.load_state_dict(theirs.state_dict()))
    assert list(inspect.signature(ours.forward).parameters)[:2] == ["input", "hx"]


H = torch.zeros(1, 5, 7)
X = torch.zeros(9, 5, 3)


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
@pytest.mark.parametrize("route", ["torch", "kernels", "packing", "pieces", "flags", "jagged"])
def test_a_state_that_does_not_fit_is_refused(kind, route, monkeypatch):
    monkeypatch.setattr(costs, "kernels_win", lambda *_: route == "kernels")
    monkeypatch.setattr(layers, "prefers_packing", lambda *_: route in ("packing", "pieces"))
    layer, good = getattr(anyrnn.nn, kind)(3, 7, 2), torch.zeros(2, 5, 7)
    sorted_rows = [nn.utils.rnn.pack_padded_sequence(X, lengths) for lengths in ([9] * 5, [9, 9, 6, 3, 1])]
    inputs, options = {
        "packing": ([X], {"lengths": LENGTHS}),
        "pieces": ([X], {"starts": torch.ones(9, 5)}),
        "flags": ([packed(X, LENGTHS)], {"starts": torch.ones(9, 5)}),
        "jagged": ([jagged(X, LENGTHS)], {}),
    }.get(route, ([packed(X, LENGTHS), *sorted_rows], {}))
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
