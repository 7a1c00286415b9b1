"""The cells and calls that `history=` takes, warns of and refuses."""

import random

import pytest
import torch
from cells import Elman
from oracle import assert_close
from torch import nn

import anyrnn
from anyrnn._state import history

X, CHUNK = torch.ones(2, 3), torch.ones(4, 2, 3)


def test_history_warns_once_of_an_encoder():
    rnn = anyrnn.Stateful(nn.LSTMCell(3, 5), history=2)
    with pytest.warns(UserWarning, match="Move the encoder into the cell") as caught:
        list(map(rnn.step, CHUNK.clone().requires_grad_()))
    assert [warning.filename for warning in caught if "encoder" in str(warning.message)] == [__file__]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (nn.Dropout(1e-6), "draws random numbers"),
        (lambda h: h * random.random(), "in Python"),
        (nn.BatchNorm1d(5), "mixes rows"),
    ],
)
@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_history_refuses_a_cell_that_does_not_repeat(shape, message):
    rnn = anyrnn.Stateful(Elman(shape=shape), history=1)
    with pytest.raises(ValueError, match=f"history cannot replay.*{message}"):
        rnn(torch.randn(4, 2, 3))
    assert len(rnn.keys()) == 0
    if isinstance(shape, nn.Module):
        assert rnn.eval()(CHUNK).shape == (4, 2, 5)


def test_unbounded_history_has_a_limit(monkeypatch):
    monkeypatch.setattr(history, "MAX_STEPS", 7)
    rnn = anyrnn.Stateful(nn.GRUCell(3, 5), history=None)
    rnn(CHUNK)
    with pytest.raises(ValueError, match="at most 7 steps"):
        rnn(CHUNK)
    rnn.detach()
    rnn(CHUNK)


class Tokens(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.embed, self.after, self.cell = nn.Embedding(9, 3), after, nn.GRUCell(3, 5)

    def initial_state(self, n):
        return torch.zeros(n, 5)

    def forward(self, token, h):
        return self.cell(self.after(self.embed(token - 1)), h)


def dropping_hook():
    after = nn.Identity()
    after.register_forward_hook(lambda *args: nn.functional.dropout(args[2]))
    return after


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (nn.Dropout(), "draws random"),
        (dropping_hook(), "draws random"),
        (nn.BatchNorm1d(3), "mixes rows"),
        (nn.utils.spectral_norm(nn.Linear(3, 3)), "changes itself"),
    ],
)
def test_history_judges_a_cell_on_the_real_input(after, message):
    with pytest.raises(ValueError, match=message):
        anyrnn.Stateful(Tokens(after), history=1, backend="reference").step(torch.tensor([1, 4, 7]))


def test_history_outlasts_an_attribute_that_keeps_changing():
    class Annealed(Elman):
        def forward(self, x, h):
            return super().forward(x, h) * (self.temperature > 0)

    cell, x = Annealed(), torch.randn(30, 2, 3)
    rnn = anyrnn.Stateful(cell, history=None, backend="reference")
    for cell.temperature, events in enumerate(x, 1):
        y = rnn.step(events)
    expected = anyrnn.scan(cell, x, backend="reference")[1]
    list(map(assert_close, *[torch.autograd.grad(of.sum(), cell.parameters()) for of in (y, expected)]))


def test_history_of_a_complex_state():
    class Spinning(nn.Module):
        def __init__(self):
            super().__init__()
            self.angle = nn.Parameter(torch.randn(3))

        def initial_state(self, n):
            return torch.zeros(n, 3, dtype=torch.complex64)

        def forward(self, x, z):
            return z * torch.exp(1j * self.angle) + x

    rnn = anyrnn.Stateful(cell := Spinning(), history=None, backend="reference")
    last = [rnn.step(x) for x in CHUNK][-1], anyrnn.scan(cell, CHUNK, backend="reference")[1]
    assert_close(*[torch.autograd.grad(z.real.sum(), cell.angle)[0] for z in last])


def test_history_warns_of_an_encoder_even_if_the_cell_learns_nothing():
    with pytest.warns(UserWarning, match="Move the encoder"):
        anyrnn.Stateful(anyrnn.freeze(nn.GRUCell(3, 5)), history=2).step(X.clone().requires_grad_())


def test_a_refused_call_in_lower_precision_does_not_round_the_history():
    rnn = anyrnn.Stateful(nn.GRUCell(3, 5), history=2)
    rnn(CHUNK)
    with pytest.raises(TypeError, match="x is bfloat16"):
        rnn(CHUNK.bfloat16())
    assert torch.equal(rnn.snapshot()["tensors"]["history.inputs.0"], CHUNK[-2:].transpose(0, 1).flatten(0, 1))
