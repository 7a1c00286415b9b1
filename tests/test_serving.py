"""Every form of call without a gradient runs straight on the table, with the results of the float64 loop."""

import copy
import random
from collections import namedtuple

import pytest
import torch
from cells import Elman, LayerNormLSTM, Nested, sequence
from models import Attending, FromNone, Learned
from oracle import assert_close, each, random_flags, tensors
from torch import nn

import anyrnn
from anyrnn._state.calls import Calls


class Conditioned(nn.GRUCell):
    def forward(self, x, h, context):
        return super().forward(x * context["gain"], h)


CELLS = {
    "GRU": lambda: nn.GRUCell(3, 5),
    "two layers": lambda: nn.LSTM(3, 5, 2),
    "LayerNorm": lambda: LayerNormLSTM(3, 5),
    "nested": lambda: Nested(3, 5),
    "learned state": Learned,
    "from None": FromNone,
    "context": lambda: Conditioned(3, 5),
    "tokens": Attending,
}


@pytest.fixture
def ordinary(monkeypatch):
    """Counts the calls that no server has taken, by the `Stateful` that they were on."""
    calls = []
    for name in ("step", "chunk"):
        method = getattr(Calls, name)
        monkeypatch.setattr(Calls, name, lambda self, *a, _run=method, **k: calls.append(self) or _run(self, *a, **k))
    with torch.no_grad():
        yield lambda rnn: calls.count(rnn._calls)


def arguments(cell, steps, rows):
    if isinstance(cell, Attending):
        x = {"token": torch.randint(9, (steps, rows)), "noise": torch.randn(steps, rows, 3)}
        return x, {"context": torch.randn(rows, 2, 3)}
    extra = {"context": {"gain": torch.randn(rows, 3)}} if isinstance(cell, Conditioned) else {}
    return sequence(cell, steps, rows, 3), extra


def wide(tree):
    return each(lambda leaf: leaf.double() if leaf.is_floating_point() else leaf, tree)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("name", CELLS)
def test_random_calls(name, frozen, ordinary):
    cell, chance, batch_first = CELLS[name](), random.Random(name), name in ("GRU", "nested")
    rnn = anyrnn.Stateful(anyrnn.freeze(cell) if frozen else cell, batch_first=batch_first)
    exact = anyrnn.Stateful(copy.deepcopy(cell).double(), batch_first=batch_first, backend="reference")
    pool = [f"key {number}" for number in range(70)] if frozen else list(range(70))
    for _ in range(60):
        rows, steps = chance.choice([1, 2, 5, 41]), chance.choice([0, 0, 1, 4])
        keys, (x, extra) = chance.sample(pool, rows), arguments(cell, steps or 1, rows)
        flags = {name: of for name, of in random_flags(steps or 1, rows).items() if chance.random() < 0.3}
        flags.pop("detach", None)
        if not steps:
            x, flags = each(lambda leaf: leaf[0], x), {"starts": flags["starts"][0]} if "starts" in flags else {}
            flags["update"] = chance.random() < 0.8
        elif batch_first:
            x, flags = each(lambda leaf: leaf.transpose(0, 1), x), {name: of.t() for name, of in flags.items()}
        found = (rnn if steps else rnn.step)(x, keys=keys, **flags, **extra)
        expected = (exact if steps else exact.step)(wide(x), keys=keys, **flags, **wide(extra))
        assert list(rnn.keys()) == list(exact.keys())
        for ours, theirs in zip(tensors((found, rnn.state())), tensors((expected, exact.state())), strict=True):
            assert ours.is_contiguous()
            assert_close(ours, theirs, floor=0.1)
        if chance.random() < 0.2:
            rnn.forget(keys[:2])
            exact.forget(keys[:2])
    has_slow_starts = name == "tokens" or (not frozen and name in ("from None", "context"))
    assert ordinary(rnn) < (60 if has_slow_starts else 9)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("name", CELLS)
def test_a_served_call_has_the_bits_of_a_first_one(name, frozen, ordinary):
    cell = CELLS[name]()
    warm = anyrnn.Stateful(anyrnn.freeze(cell) if frozen else cell)
    x, extra = arguments(cell, 5, 3)
    for call in (lambda rnn: rnn(x, **extra), lambda rnn: rnn.step(each(lambda leaf: leaf[0], x), **extra)):
        for _ in range(3):
            call(warm)
        cold, before = copy.deepcopy(warm), ordinary(warm)
        assert all(map(torch.equal, tensors(call(warm)), tensors(call(cold))))
        assert ordinary(warm) == before


@pytest.mark.filterwarnings("ignore:anyrnn runs")
@pytest.mark.parametrize("kind", [nn.RNNCell, Elman])
def test_an_unfrozen_cell_is_followed(kind, ordinary):
    cell, x = kind(3, 5), torch.randn(2, 3)
    rnn = anyrnn.Stateful(cell)
    last = list(cell.parameters())[-1]
    for change in (
        lambda: last.data.add_(1),
        lambda: last.detach().numpy().fill(0.2),
        lambda: cell.load_state_dict(kind(3, 5).state_dict(), assign=True),
        lambda: setattr(cell, *(("nonlinearity", "relu") if kind is nn.RNNCell else ("shape", torch.sin))),
        lambda: cell.register_forward_hook(lambda module, args, h: h / 2),
    ):
        for _ in range(5):
            rnn.step(x)
        assert rnn._calls.step_servers
        change()
        expected = cell(x, rnn.state())
        assert_close(rnn.step(x), expected)


def test_a_bad_token_raises_and_stores_nothing(ordinary):
    cell = Attending()
    rnn, (x, extra) = anyrnn.Stateful(anyrnn.freeze(cell)), arguments(cell, 4, 3)
    for _ in range(3):
        rnn(x, **extra)
    before, x["token"][3, 1] = rnn.state(), 9
    with pytest.raises(IndexError):
        rnn(x, **extra)
    assert torch.equal(rnn.state()["h"], before["h"])
    assert rnn(x, lengths=[4, 3, 4], **extra).isfinite().all()


def test_other_names_are_another_form(ordinary):
    Pair, Turned = namedtuple("Pair", "a b"), namedtuple("Turned", "b a")
    rnn, a, b = (
        anyrnn.Stateful(lambda x, h: x.a - x.b + (0 if h is None else 0 * h)),
        torch.ones(2, 3),
        torch.zeros(2, 3),
    )
    for _ in range(4):
        assert rnn.step(Pair(a, b)).mean() == 1
    assert rnn.step(Turned(a, b)).mean() == -1
