"""A float that changes between calls becomes an argument of the kernel."""

import types

import pytest
import torch
import torch.nn.functional as F
from cells import Elman
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_as_by_hand, assert_close, compare, random_flags
from torch import nn

import anyrnn

NOW = types.SimpleNamespace(value=0.5)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return (z > 0).to(z.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + NOW.value * ctx.saved_tensors[0].abs()) ** 2


TABLE = torch.linspace(-1, 1, 5)
USES = {
    "temperature": lambda z, v: (z / (v + 0.1)).softmax(-1),
    "leak": lambda z, v: (1 - v) * z + v * z.sin(),
    "beside an equal constant": lambda z, v: z * v + 0.5,
    "lerp": lambda z, v: torch.lerp(z, z.sin(), v),
    "alpha": lambda z, v: torch.sub(z, z.cos(), alpha=v),
    "clamp": lambda z, v: z.clamp(-v - 0.1, v + 0.1),
    "threshold": lambda z, v: torch.where(z > v, z, v * 0.3),
    "leaky_relu": lambda z, v: F.leaky_relu(z, v),
    "elu": lambda z, v: F.elu(z, v),
    "softplus": lambda z, v: F.softplus(z, v + 1.5),
    "power": lambda z, v: (z.abs() + 1) ** (v + 0.05),
    "epsilon": lambda z, v: F.layer_norm(z, (5,), eps=v / 10 + 1e-3),
    "full": lambda z, v: z + torch.full_like(z, v) + torch.tensor(v * 2),
    "on a weight": lambda z, v: z * (TABLE * v).exp(),
    "in backward": lambda z, v: Spike.apply(z) + z,
    "dropout": lambda z, v: F.dropout(z, v * 0.9),
    "noise": lambda z, v: z + torch.empty_like(z).normal_(0, v + 0.1),
    "bernoulli": lambda z, v: z * torch.empty_like(z).bernoulli_(v * 0.8 + 0.1),
    "gumbel": lambda z, v: F.gumbel_softmax(z, v + 0.5),
}


@pytest.mark.parametrize("name", USES)
def test_it_costs_one_more_trace(name, captures):
    cell, x = Elman(shape=lambda z: USES[name](z, NOW.value)), torch.randn(5, 3, 3)
    for NOW.value in (0.5, 0.4, 0.77, 1.0, 0.0, 0.31, 0.5):
        assert_as_by_hand(cell, x, torch.randn(3, 5), backend="fused")
    assert len(captures) == 2


@pytest.mark.parametrize("values", [(0.0, 0.1, 0.2, 0.0), (1, 0.9, 0.8, 1), (3, 4, 5, 0.5)])
def test_it_may_begin_at_zero_or_as_an_integer(values, captures):
    use = USES["dropout"] if 0 in values else torch.div
    cell = Elman(shape=lambda z: use(z, NOW.value))
    for NOW.value in values:
        assert_as_by_hand(cell, torch.randn(5, 3, 3), torch.randn(3, 5), backend="fused")
    assert len(captures) == 2


@pytest.mark.parametrize(("backend", "memory"), [("fused", 3000), ("staged", None), ("triton", None)])
def test_on_every_backend(backend, memory):
    cell = Elman(shape=lambda z: z * NOW.value + F.leaky_relu(z, NOW.value))
    for NOW.value in (0.3, 0.6, 0.9):
        compare(cell, torch.randn(9, 3, 3), backend=backend, memory=memory, **random_flags(9, 3))


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_backward_has_the_number_of_its_own_call():
    cell, x = Elman(shape=lambda z: z * NOW.value), torch.randn(5, 3, 3, requires_grad=True)
    results = []
    for backend in ("fused", "reference"):
        total = 0
        for NOW.value in (0.3, 0.6, 0.9):
            total = total + anyrnn.scan(cell, x, backend=backend)[0].sum()
        NOW.value = 2.0
        (first,) = torch.autograd.grad(total, x, retain_graph=True)
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        results.append([first, *torch.autograd.grad(slope.square().sum(), cell.parameters())])
    list(map(assert_close, *results))


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_a_float_that_decides_a_size():
    def shape(z):
        return z + F.interpolate(z[:, None], scale_factor=NOW.value).sum(-1)

    for NOW.value in (1.5, 1.55, 1.58, 2.5):
        assert_as_by_hand(Elman(shape=shape), torch.randn(4, 3, 3), torch.randn(3, 5))


class Changeable(nn.Module):
    def __init__(self):
        super().__init__()
        self.from_x, self.from_h, self.drop = nn.Linear(3, 5), nn.Linear(5, 5), nn.Dropout(0.0)
        self.config = {"leak": 0.5, "activation": "tanh", "depth": 1, "cut": False, "spikes": False}
        self.extra = torch.zeros(5)

    def forward(self, x, h):
        z = self.from_x(x)
        for _ in range(self.config["depth"]):
            z = getattr(torch, self.config["activation"])(z + self.from_h(h.detach() if self.config["cut"] else h))
        z = Spike.apply(z - 0.1) + z if self.config["spikes"] else z
        return torch.lerp(h, self.drop(z) + self.extra, self.config["leak"])


def set_config(name):
    return lambda cell, value: cell.config.update({name: value})


def changes(change, values):
    return st.tuples(st.just(change), values)


RATES = st.sampled_from([0.0, 1.0]) | st.floats(0.05, 0.95)
CHANGES = st.one_of(
    changes(set_config("leak"), RATES),
    changes(set_config("activation"), st.sampled_from(["tanh", "sin"])),
    changes(set_config("depth"), st.integers(1, 2)),
    changes(set_config("cut"), st.booleans()),
    changes(set_config("spikes"), st.booleans()),
    changes(lambda cell, rate: setattr(cell.drop, "p", rate), RATES),
    changes(lambda cell, value: setattr(NOW, "value", value), RATES),
    changes(lambda cell, mode: cell.train(mode), st.booleans()),
    changes(lambda cell, shape: setattr(cell, "extra", torch.randn(shape)), st.sampled_from([(), (5,)])),
    changes(lambda cell, tied: setattr(cell.from_h, "bias", cell.from_x.bias if tied else None), st.booleans()),
    changes(lambda cell, trains: cell.from_h.weight.requires_grad_(trains), st.booleans()),
    changes(lambda cell, factor: cell.from_h.weight.data.mul_(factor), st.floats(0.5, 1.2)),
)


@settings(max_examples=10)
@given(st.lists(st.tuples(CHANGES, st.integers(1, 5)), min_size=6, max_size=6))
def test_a_cell_that_changes_in_random_ways(history):
    torch.manual_seed(0)
    cell, NOW.value = Changeable(), 0.5
    for (change, value), rows in history:
        change(cell, value)
        x, h = torch.randn(5, rows, 3, requires_grad=True), torch.randn(rows, 5, requires_grad=True)
        trained = [weight for weight in cell.parameters() if weight.requires_grad]
        assert_as_by_hand(cell, x, h, [x, h, *trained], backend="fused")
