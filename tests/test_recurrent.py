"""nn.Recurrent against torch's stacked layers, and against the float64 loop for each cell."""

import copy
import pickle

import pytest
import torch
from cells import Elman, Nested, sequence
from oracle import BACKENDS, assert_close, gradients, random_flags, row_by_row, tensors
from torch import nn
from unpadded import LENGTHS, WithContext, jagged, packed, padded

import anyrnn
from anyrnn.nn import Recurrent

PUBLIC = [backend for backend in BACKENDS if backend != "staged"]


def assert_same(found, expected, sources, exact_sources):
    found, expected = tensors(found), tensors(expected)
    upstream = [torch.randn(leaf.shape) for leaf in found]
    found, expected = (
        found + gradients(found, upstream, sources),
        expected + gradients(expected, upstream, exact_sources),
    )
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_close(ours, theirs, f"tensor {position}")


@pytest.mark.parametrize("form", [None, packed, jagged])
def test_like_a_bidirectional_layer(form):
    layer = nn.RNN(3, 5, 2, bidirectional=True, dropout=0.0 if form else 0.4)
    cells = [nn.RNNCell(size, 5) for size in (3, 3, 10, 10)]
    for ours, theirs in zip(nn.ModuleList(cells).parameters(), layer.parameters(), strict=True):
        ours.data.copy_(theirs)
    rnn = Recurrent(cells[::2], reverse_cells=cells[1::2], dropout=layer.dropout)
    x, hx = torch.randn(9, 5, 3, requires_grad=True), torch.randn(4, 5, 5, requires_grad=True)
    torch.manual_seed(1)
    y, state = rnn(form(x, LENGTHS) if form else x, hx.unbind(), backend="fused")
    torch.manual_seed(1)
    exact_y, h = layer.double()(packed(x.double(), LENGTHS) if form else x.double(), hx.double())
    y, exact_y = (padded(y), padded(exact_y)) if form else (y, exact_y)
    sources = [x, hx, *nn.ModuleList(cells).parameters()]
    assert_same((y, state), (exact_y, h.unbind()), sources, [x, hx, *layer.parameters()])


@pytest.mark.parametrize("backend", PUBLIC)
@pytest.mark.parametrize(("reverse", "batch_first", "memory"), [(False, False, None), (True, True, "1MB")])
def test_flags_reach_every_cell_and_context_those_that_take_it(backend, reverse, batch_first, memory):
    rnn = Recurrent(nn.Sequential(Elman(3, 3), WithContext()), dropout=0.5, batch_first=batch_first).eval()
    x, context = torch.randn(9, 5, 3, requires_grad=True), torch.randn(5, 5, requires_grad=True)
    flags, first = random_flags(9, 5), torch.randn(5, 5)
    turn = (lambda leaf: leaf.transpose(0, min(leaf.dim() - 1, 1))) if batch_first else (lambda leaf: leaf)
    options = {name: turn(value) for name, value in flags.items()} | {"memory": memory, "backend": backend}
    y, state = rnn(turn(x), (None, first), context=context, reverse=reverse, **options)
    low, high = wide = copy.deepcopy(rnn.cells).double()
    middle, low_state = row_by_row(low, x.double(), *[low.initial_state(5)] * 2, reverse=reverse, **flags)
    exact, high_state = row_by_row(
        high, middle, first.double(), high.initial_state(5), context=context.double(), reverse=reverse, **flags
    )
    sources = [[x, context, *of.parameters()] for of in (rnn, wide)]
    assert_same((turn(y), state), (exact, low_state, high_state), *sources)


def test_memory_is_shared_among_the_cells():
    rnn, x = Recurrent([Elman(9, 9), Elman(9, 9)]), torch.randn(900, 5, 9)
    with pytest.raises(ValueError, match=r"memory must be at least (\d+) bytes.*but is 100;") as caught:
        rnn(x, memory=100)
    least = int(str(caught.value).split()[5])
    assert torch.equal(rnn(x, memory=least)[0], rnn(x)[0])
    with pytest.raises(ValueError, match=f"at least {least // 2} bytes"):
        anyrnn.scan(rnn.cells[0], x, memory=100)


def test_nested_outputs_are_joined_leaf_by_leaf():
    rnn = pickle.loads(pickle.dumps(Recurrent(Nested(3, 5), reverse_cells=Nested(3, 5))))
    x = sequence(rnn.cells[0], 4, 2, 3)
    y, state = rnn(x, backend="reference")
    back, final = anyrnn.scan(rnn.reverse_cells[0], x, reverse=True, backend="reference")
    assert y["positive"].shape == (4, 2, 10) and torch.equal(y["read"][..., 2:], back["read"])
    assert torch.equal(state[1]["memory"].h, final["memory"].h)


def test_a_batch_first_layer_makes_all_cells_so():
    rnn = Recurrent([Elman(), nn.GRU(5, 2, batch_first=True)])
    assert [len(leaf) for leaf in rnn(torch.zeros(2, 9, 3), backend="reference")[1]] == [2, 2]


class Summed(Elman):
    def forward(self, x, h):
        return h.sum(1), h


X = torch.zeros(4, 2, 3)


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (lambda: Recurrent([]), ValueError, "cells must hold at least one"),
        (lambda: Recurrent(nn.GRUCell), TypeError, "the class GRUCell"),
        (lambda: Recurrent([Elman(), torch.tanh]), TypeError, "cell must be an nn.Module"),
        (lambda: Recurrent([Elman()] * 2, reverse_cells=Elman()), ValueError, "reverse_cells must hold one cell for"),
        (lambda: Recurrent(Elman(), dropout=2), ValueError, "dropout must be"),
        (lambda: Recurrent(Elman(), batch_first="no"), TypeError, "batch_first must be"),
        (lambda: Recurrent(Elman())(X, torch.zeros(2, 5)), ValueError, "one entry for each of the 1 cells"),
        (lambda: Recurrent(Elman())(X, context=X[0]), TypeError, "no cell takes it"),
        (lambda: Recurrent(Summed(), reverse_cells=Summed())(X, backend="reference"), ValueError, "axis of features"),
    ],
)
def test_bad_argument(run, error, message):
    with pytest.raises(error, match=message):
        run()


def test_in_a_compiled_model():
    rnn, x = Recurrent([Elman(3, 3), Elman(3, 3)]), torch.randn(9, 5, 3)
    assert torch.equal(torch.compile(rnn, backend="eager")(x, lengths=LENGTHS)[0], rnn(x, lengths=LENGTHS)[0])


def test_nested_dicts_are_joined_by_key():
    class Labelled(nn.Module):
        def __init__(self, order):
            super().__init__()
            self.order = order

        def forward(self, x, h):
            return (h, {key: x * {"a": 1, "b": 2}[key] for key in self.order}), h

    rnn, state = Recurrent(Labelled("ab"), reverse_cells=Labelled("ba")), [torch.zeros(2, 1)] * 2
    (_, y), _ = rnn(torch.ones(3, 2, 1), state, backend="reference")
    assert (y["a"][0, 0].tolist(), y["b"][0, 0].tolist()) == ([1, 1], [2, 2])


def test_context_goes_through_a_wrapper_only_if_its_cell_takes_it():
    with pytest.raises(TypeError, match="no cell takes it"):
        Recurrent(anyrnn.cells.Zoneout(nn.GRUCell(3, 5), 0.1))(torch.randn(4, 2, 3), context=torch.randn(2, 3))
