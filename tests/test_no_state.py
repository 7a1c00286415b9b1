"""`state=None` gives what the loop from None gives, or raises; and a given state needs no `initial_state`."""

import functools

import pytest
import torch
from cells import Elman
from oracle import assert_as_by_hand, assert_close, by_hand
from torch import nn

import anyrnn

NOT_ZEROS = "does not treat a state of None as zeros"


class Peak(nn.Module):
    def forward(self, x, h):
        return x if h is None else torch.maximum(h, x)


@pytest.mark.parametrize("frozen", [False, True])
def test_it_is_decided_on_each_calls_own_input(frozen):
    cell, x = anyrnn.freeze(Peak()) if frozen else Peak(), torch.rand(5, 40, 3)
    for _ in range(3):
        assert_close(anyrnn.scan(cell, x)[0], x.cummax(0).values)
    x[-1, 37, 1] = -1
    anyrnn.scan(cell, x)
    for options in ({"reverse": True}, {"mask": torch.arange(5)[:, None] >= 4 * (torch.arange(40) == 37)}):
        with pytest.raises(ValueError, match=NOT_ZEROS):
            anyrnn.scan(cell, x, **options)


def test_each_new_key_counts():
    chunks = [{"x": torch.ones(2, 3), "keys": [0, 1]}, {"x": -torch.ones(1, 3), "keys": [1]}]
    rnn = anyrnn.Stateful(Peak())
    for chunk in chunks:
        rnn.step(**chunk)
    chunks.append({"x": torch.tensor([[1.0] * 3, [-1.0] * 3]), "keys": [0, 2]})
    for run in (lambda: rnn.step(**chunks[-1]), lambda: anyrnn.fold(Peak(), chunks)):
        with pytest.raises(ValueError, match=NOT_ZEROS):
            run()
    assert rnn.keys().tolist() == [0, 1]


def test_a_learned_state_that_is_still_zeros():
    start, gru = torch.zeros(5, requires_grad=True), nn.GRUCell(3, 5)

    def cell(x, h):
        return gru(x[0], start.expand(len(x[0]), 5) if h is None else torch.where(x[1], start, h))

    x = torch.randn(4, 2, 3)
    anyrnn.scan(cell, (x, torch.ones(4, 2, 1, dtype=torch.bool)))
    with pytest.raises(ValueError, match=NOT_ZEROS):
        anyrnn.scan(cell, (x, torch.zeros(4, 2, 1, dtype=torch.bool)))


def average(x, h):
    return x if h is None else 0.9 * h + 0.1 * x


def test_gradients_and_later_starts_count_too():
    x, starts = torch.randn(4, 2, 3) * torch.arange(4.0).view(4, 1, 1), torch.eye(4, 2).roll(2, 0)
    assert_close(anyrnn.scan(average, x)[0], by_hand(average, x, None)[0])
    (rnn := anyrnn.Stateful(average))(x)
    for run in (
        lambda: anyrnn.scan(average, x.clone().requires_grad_()),
        lambda: anyrnn.scan(average, x, starts=starts),
        lambda: rnn(x, starts=starts),
    ):
        with pytest.raises(ValueError, match=NOT_ZEROS):
            run()


@pytest.mark.parametrize("bias", [False, True])
def test_a_layer_that_none_skips(bias):
    layer, x = nn.Linear(3, 3, bias), torch.randn(4, 2, 3)

    def cell(x, h):
        return torch.tanh(x if h is None else x + layer(h))

    if not bias:
        return assert_as_by_hand(cell, x, None, [layer.weight])
    nn.init.zeros_(layer.bias)
    with pytest.raises(ValueError, match=NOT_ZEROS):
        anyrnn.scan(cell, x)


def test_a_draw_that_none_skips():
    with pytest.raises(ValueError, match=NOT_ZEROS):
        anyrnn.scan(lambda x, h: x if h is None else x + nn.functional.dropout(h), torch.randn(4, 2, 3))


def test_a_setting_that_only_one_branch_reads():
    class Starting(nn.GRUCell):
        start, gain = 0.0, 1.0

        def forward(self, x, h):
            return super().forward(x, torch.full((len(x), 5), self.start) if h is None else h * self.gain)

    cell, x = Starting(3, 5), torch.randn(4, 2, 3)
    for cell.gain in (1.0, 2.0, 3.0):
        assert_as_by_hand(cell, x, None, backend="fused")
    cell.start = 0.5
    with pytest.raises(ValueError, match=NOT_ZEROS):
        anyrnn.scan(cell, x)


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_torchs_cell_whose_weights_are_fetched_for_each_step():
    cell, x, calls = nn.GRUCell(3, 5), torch.randn(4, 2, 3), []
    expected, weights, forward = by_hand(cell, x, None)[0], cell.state_dict(), cell.forward

    @functools.wraps(forward)
    def fetching(*args):
        calls.append(None)
        cell.load_state_dict(weights, assign=True)
        result = forward(*args)
        cell.to("meta")
        return result

    cell.to("meta").forward = fetching
    assert_close(anyrnn.scan(cell, x, backend="reference")[0], expected)
    assert len(calls) == len(x)


class Foreign(nn.GRUCell):
    def initial_state(self, example):
        return example.new_zeros(len(example), self.hidden_size)


def test_another_librarys_initial_state_is_left_alone():
    cell, x, h = Foreign(3, 5), torch.randn(4, 2, 3), torch.randn(2, 5)
    assert_as_by_hand(cell, x, h, backend="fused")
    rnn = anyrnn.Stateful(cell)
    rnn.set_state(None, h)
    assert_close(torch.cat([rnn(x[:2]), rnn(x[2:])]), by_hand(cell, x, h)[0])


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_only_what_an_unused_initial_state_trains_gets_zeros(backend):
    class Learned(Elman):
        def __init__(self):
            super().__init__()
            self.seed, self.grow, self.spare = nn.Parameter(torch.ones(2)), nn.Linear(2, 5), nn.Parameter(torch.ones(1))

        def grown(self):
            return self.grow(self.seed)

        def initial_state(self, n):
            raise AssertionError(self.grown().expand(n, 5))

    cell = Learned()
    anyrnn.scan(cell, torch.randn(4, 2, 3), torch.randn(2, 5), backend=backend)[0].sum().backward()
    assert not any(weight.grad.any() for weight in (cell.seed, *cell.grow.parameters()))
    assert cell.spare.grad is None
