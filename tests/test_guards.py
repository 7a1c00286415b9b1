"""A trace is used again only while the cell would compute the same."""

import array
import collections
import configparser
import contextvars
import copy
import ctypes
import dataclasses
import enum
import gc
import itertools
import os
import pickle
import types
import weakref

import numpy as np
import pytest
import torch
from cells import Elman, LayerNormLSTM
from oracle import assert_close, compare
from torch import nn

import anyrnn
from anyrnn._capture import registry

X = torch.linspace(-2, 2, 24).view(4, 2, 3)
GAIN = 1.0
SETTINGS = types.SimpleNamespace(gain=1.0, table={"gains": [1.0]})
OFFSET = torch.zeros(5)


@dataclasses.dataclass(slots=True)
class Config:
    gain: float = 1.0


def helper(z, gain=1.0):
    return z * GAIN * gain


class Tunable(Elman):
    class_gain = 1.0

    def __init__(self):
        super().__init__()
        self.temperature, self.activation, self.config = 1.0, torch.tanh, Config()
        self.plain, self.array, self.steps_trained = torch.ones(5), np.ones(5, np.float32), 0
        self.register_buffer("scale", torch.ones(5))
        self.inner = nn.LeakyReLU(0.1)

    @property
    def gain(self):
        return self.config.gain * self.class_gain * SETTINGS.gain * SETTINGS.table["gains"][0]

    def forward(self, x, h):
        z = helper(self.inner(self.mix(x, h))) * self.gain / self.temperature + OFFSET
        z = z * self.scale * self.plain * torch.from_numpy(self.array) * (1 if self.training else 2)
        return self.activation(z + self.shift if hasattr(self, "shift") else z)


def fused_equals_loop(cell):
    found, expected = (anyrnn.scan(cell, X, backend=backend)[0] for backend in ("fused", "reference"))
    assert_close(found, expected)
    weights = [weight for weight in cell.parameters() if weight.requires_grad]
    for ours, theirs in zip(*(torch.autograd.grad(y.square().sum(), weights) for y in (found, expected))):
        assert_close(ours, theirs)
    return found.detach()


CHANGES = {
    "attribute": lambda cell, patch: setattr(cell, "temperature", 3.0),
    "new attribute": lambda cell, patch: setattr(cell, "shift", 0.5),
    "eval": lambda cell, patch: cell.eval(),
    "function attribute": lambda cell, patch: setattr(cell, "activation", torch.sigmoid),
    "config object": lambda cell, patch: setattr(cell.config, "gain", 2.0),
    "attribute of torch's layer": lambda cell, patch: setattr(cell.inner, "negative_slope", 0.9),
    "submodule": lambda cell, patch: setattr(cell, "inner", nn.Tanh()),
    "bias removed": lambda cell, patch: setattr(cell.from_h, "bias", None),
    "buffer written": lambda cell, patch: cell.scale.mul_(2),
    "buffer replaced": lambda cell, patch: setattr(cell, "scale", torch.rand(5)),
    "plain tensor": lambda cell, patch: setattr(cell, "plain", torch.rand(1)),
    "array written": lambda cell, patch: cell.array.fill(2),
    "weight through .data": lambda cell, patch: cell.from_h.weight.data.add_(0.3),
    "weight transposed": lambda cell, patch: setattr(cell.from_h.weight, "data", cell.from_h.weight.data.t()),
    "weights tied": lambda cell, patch: setattr(cell.from_h, "bias", cell.from_x.bias),
    "class attribute": lambda cell, patch: patch.setattr(Tunable, "class_gain", 2.0),
    "inherited method": lambda cell, patch: patch.setattr(
        Elman, "mix", lambda self, x, h: self.from_x(x) - self.from_h(h)
    ),
    "method overridden": lambda cell, patch: patch.setattr(
        Tunable, "mix", lambda self, x, h: self.from_x(x) - self.from_h(h)
    ),
    "forward of the instance": lambda cell, patch: setattr(cell, "forward", types.MethodType(Elman.forward, cell)),
    "global of a helper": lambda cell, patch: patch.setitem(globals(), "GAIN", 2.0),
    "global tensor": lambda cell, patch: patch.setitem(globals(), "OFFSET", torch.ones(5)),
    "default argument": lambda cell, patch: patch.setattr(helper, "__defaults__", (2.0,)),
    "global object": lambda cell, patch: patch.setattr(SETTINGS, "gain", 2.0),
    "nested container": lambda cell, patch: patch.setitem(SETTINGS.table, "gains", [2.0]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name, monkeypatch):
    cell = Tunable()
    before = fused_equals_loop(cell)
    CHANGES[name](cell, monkeypatch)
    assert not torch.allclose(fused_equals_loop(cell), before, atol=1e-3)


def test_a_closure_is_watched():
    gain, shift = 1.0, torch.zeros(5)
    cell = Elman(shape=lambda z: z * gain + shift)
    results = [fused_equals_loop(cell)]
    gain = 2.0
    results.append(fused_equals_loop(cell))
    shift.add_(1)
    assert len({float(y.sum()) for y in [*results, fused_equals_loop(cell)]}) == 3


def holders():
    """Each is a way to hold a number, as the holder, how to read it, and how to change it."""
    table, parent, variable = {"gain": 1.0}, Config(), contextvars.ContextVar("gain", default=1.0)
    owner, mode = nn.Module(), enum.Enum("Mode", "FAST").FAST
    owner.gain = mode.gain = 1.0
    parser = configparser.ConfigParser(defaults={"gain": "1"})
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {
        "UserDict": (collections.UserDict(table), lambda held: held["gain"], lambda held: held.update(gain=2.0)),
        "mapping proxy": (types.MappingProxyType(table), lambda held: held["gain"], lambda _: table.update(gain=2.0)),
        "configparser": (
            parser,
            lambda held: held.getfloat("DEFAULT", "gain"),
            lambda held: held.set("DEFAULT", "gain", "2"),
        ),
        "array": (array.array("d", [1]), lambda held: held[0], lambda held: held.insert(0, 2)),
        "ctypes": (ctypes.c_double(1), lambda held: held.value, lambda held: setattr(held, "value", 2)),
        "context variable": (variable, lambda held: held.get(), lambda held: held.set(2.0)),
        "weak reference": (weakref.ref(owner), lambda held: held().gain, lambda _: setattr(owner, "gain", 2.0)),
        "weak proxy": (weakref.proxy(owner), lambda held: held.gain, lambda _: setattr(owner, "gain", 2.0)),
        "slots": (parent, lambda held: held.gain, lambda held: setattr(held, "gain", 2.0)),
        "enum": (mode, lambda held: held.gain, lambda held: setattr(held, "gain", 2.0)),
        "scheduler": (schedule, lambda held: held.get_last_lr()[0], lambda held: (optimizer.step(), held.step())),
        "environment": (None, lambda _: float(os.getenv("TEST_GAIN", "1")), lambda _: os.environ.update(TEST_GAIN="2")),
    }


@pytest.mark.parametrize("name", holders())
def test_a_number_is_watched_wherever_it_is_held(name, monkeypatch):
    monkeypatch.setenv("TEST_GAIN", "1")
    held, read, change = holders()[name]
    cell = Elman(shape=lambda z: z * read(held))
    before = fused_equals_loop(cell)
    change(held)
    assert not torch.allclose(fused_equals_loop(cell), before, atol=1e-3)


def test_what_cannot_be_watched_is_not_fused():
    numbers = itertools.repeat(1.0)
    assert "no guard can look into" in anyrnn.explain(Elman(shape=lambda z: z * next(numbers)), X).reason
    gain = torch.ones(5)
    cell = Elman(shape=lambda z: z * getattr(gain, "multiplier", 1.0))
    fused_equals_loop(cell)
    gain.multiplier = 2.0
    assert "attribute of a tensor" in anyrnn.explain(cell, X).reason


def test_weights_that_are_untied_or_thawed():
    cell = Elman(5, 5)
    cell.from_x.weight = cell.from_h.weight
    cell.from_x.bias.requires_grad_(False)
    compare(cell, torch.randn(4, 2, 5))
    cell.from_x.weight = nn.Parameter(torch.randn(5, 5))
    compare(cell, torch.randn(4, 2, 5))
    cell.from_x.bias.requires_grad_(True)
    compare(cell, torch.randn(4, 2, 5))


def test_a_fused_optimizer_step_is_seen():
    cell = nn.LSTMCell(3, 5)
    optimizer = torch.optim.Adam(cell.parameters(), lr=0.3, fused=True)
    for _ in range(2):
        anyrnn.scan(cell, X)[0].sum().backward()
        optimizer.step()
        fused_equals_loop(cell)


def test_a_backward_that_reads_a_global(monkeypatch):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            return z.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * GAIN

    for cell in (Elman(shape=lambda z: Scaled.apply(z)), Elman(shape=Scaled.apply)):
        for gain in (1.0, 3.0):
            monkeypatch.setitem(globals(), "GAIN", gain)
            fused_equals_loop(cell)


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], registry.capture
    monkeypatch.setattr(registry, "capture", lambda *args: made.append(args[3]) or capture(*args))
    monkeypatch.setattr(registry, "_profiles", {})
    return made


def test_one_trace_serves_all_sizes_and_copies(captures):
    cell = Tunable()
    for steps, rows in [(4, 2), (1, 1), (7, 33), (0, 5), (2, 2003)]:
        cell.steps_trained += 1
        for twin in (cell, copy.deepcopy(cell), pickle.loads(pickle.dumps(cell))):
            anyrnn.scan(
                twin, torch.randn(steps, rows, 3), lengths=[steps // 2] * rows, reverse=rows > 2, backend="fused"
            )
    assert len(captures) == 1


def test_switching_back_and_forth_traces_each_way_once(captures):
    cell = Tunable()
    for round_number in range(50):
        anyrnn.scan(cell.train(round_number % 2 == 0), X)
    assert len(captures) == 2


def test_an_attribute_that_never_settles_goes_to_the_loop(captures, monkeypatch):
    monkeypatch.setattr(registry, "MAX_RETRACES", 3)
    cell = Tunable()

    def anneal():
        for _ in range(10):
            cell.temperature *= 0.9
            assert_close(anyrnn.scan(cell, X)[0], anyrnn.scan(cell, X, backend="reference")[0])

    with pytest.warns(UserWarning, match="temperature keeps changing.*buffer"):
        anneal()
    assert len(captures) <= 4


def test_the_cell_is_left_as_it_was_and_not_kept_alive():
    cell = LayerNormLSTM(3, 11)
    before = [dict(vars(module)) for module in cell.modules()], list(cell.parameters())
    anyrnn.scan(cell, X)[0].sum().backward()
    assert [vars(module) for module in cell.modules()] == before[0]
    assert all(type(new) is nn.Parameter and new is old for new, old in zip(cell.parameters(), before[1]))
    alive = [weakref.ref(cell), weakref.ref(cell.from_h.weight)]
    del cell, before
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_call_without_grad_does_not_spoil_later_ones(mode, captures):
    cell = LayerNormLSTM(3, 5)
    with mode():
        anyrnn.scan(cell, X, backend="fused")
    compare(cell, X)


def test_functional_call():
    class Model(nn.Module):
        def __init__(self, backend):
            super().__init__()
            self.cell, self.backend = nn.GRUCell(3, 5), backend

        def forward(self, x):
            return anyrnn.scan(self.cell, x, backend=self.backend)[0]

    seeds = {name: torch.randn_like(weight, requires_grad=True) for name, weight in Model("").named_parameters()}
    grads = []
    for backend in ("fused", "reference"):
        y = torch.func.functional_call(Model(backend), {name: seed / 2 for name, seed in seeds.items()}, X)
        first = torch.autograd.grad(y.square().sum(), list(seeds.values()), create_graph=True)
        grads.append([*first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), list(seeds.values()))])
    for ours, theirs in zip(*grads):
        assert_close(ours, theirs)


def test_the_fields_of_a_named_tuple_can_be_read():
    Pair = collections.namedtuple("Pair", "h total")

    class Summing(Elman):
        def initial_state(self, n):
            return Pair(h := super().initial_state(n), h + 1)

        def forward(self, x, state):
            return Pair(h := super().forward(x, state.h), state.total + h)

    compare(Summing(), torch.randn(4, 2, 3))
