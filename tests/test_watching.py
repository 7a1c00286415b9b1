"""A kernel is used again only while the cell computes the same, and to find that out leaves no trace."""

import array
import bisect
import collections
import configparser
import contextlib
import contextvars
import copy
import cProfile
import ctypes
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import operator
import os
import pickle
import queue
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cells import Elman, LayerNormLSTM
from oracle import assert_as_by_hand, assert_close, by_hand, compare
from torch import nn

import anyrnn
from anyrnn._torch import redispatch
from anyrnn._trace import cache as trace_cache
from anyrnn._watch.scope import forget_scopes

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
    for _ in range(3):  # so that a change meets a step that is only replayed
        anyrnn.scan(cell, X, backend="fused")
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


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_an_iterator_is_advanced_by_the_loop_alone():
    numbers = itertools.count(1)
    cell = Elman(shape=lambda z: z / next(numbers))
    assert "iterator numbers" in anyrnn.explain(cell, X).reason
    anyrnn.scan(cell, X)
    assert next(numbers) == len(X) + 1


@pytest.mark.filterwarnings("ignore:anyrnn runs")
@pytest.mark.parametrize("name", ["thread", "array", "context variable", "queue"])
def test_a_count_outside_ordinary_objects(name):
    local, numbers, items = threading.local(), array.array("i", [0]), queue.SimpleQueue()
    local.count, variable = 0, contextvars.ContextVar("count", default=0)
    count, read = {
        "thread": (lambda: setattr(local, "count", local.count + 1), lambda: local.count),
        "array": (lambda: numbers.append(0), lambda: len(numbers) - 1),
        "context variable": (lambda: variable.set(variable.get() + 1), variable.get),
        "queue": (lambda: items.put(None), items.qsize),
    }[name]
    anyrnn.scan(Elman(shape=lambda z: (count(), z)[1]), X)
    assert read() == len(X)


def test_a_state_that_only_backward_reads():
    compare(Elman(shape=lambda z: z.relu() ** 0.0), X)


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_an_attribute_of_a_tensor():
    gain = torch.ones(5)
    cell = Elman(shape=lambda z: z * getattr(gain, "multiplier", 1.0) * gain)
    fused_equals_loop(cell)
    gain.multiplier = 2.0
    assert_as_by_hand(cell, X, torch.zeros(2, 5))


def test_configs_with_as_many_but_other_attributes():
    class Defaults:
        rate, gain = 0.1, 1.0

    for name in ("rate", "gain"):
        setattr(config := Defaults(), name, 3.0)
        fused_equals_loop(Elman(shape=lambda z, config=config: z * config.gain))


def test_a_file_and_a_patch_to_torch(tmp_path, monkeypatch):
    path = tmp_path / "gain"
    cell = Elman(shape=lambda z: F.relu(z) * float(path.read_text()))
    results = []
    for text, relu in (("1", torch.relu), ("2", torch.relu), ("2", torch.sin)):
        path.write_text(text)
        if redispatch:  # older versions of torch do not show what is inside F.relu
            monkeypatch.setattr(torch, "relu", relu)
        results.append(float(fused_equals_loop(cell).sum()))
    assert len(set(results)) == (3 if redispatch else 2)


def test_a_patch_to_torchs_own_cell(monkeypatch):
    cell, forward = nn.GRUCell(3, 5), nn.GRUCell.forward
    before = fused_equals_loop(cell)
    monkeypatch.setattr(nn.GRUCell, "forward", lambda self, x, h=None: forward(self, x, h) / 2)
    assert not torch.allclose(fused_equals_loop(cell), before)


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_a_function_mode_of_the_users():
    class Scaling(torch.overrides.TorchFunctionMode):
        gain = 2.0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) * self.gain if func is torch.tanh else func(*args, **kwargs or {})

    cell = Elman()
    fused_equals_loop(cell)
    with Scaling() as mode:
        for mode.gain in (2.0, 0.5):
            assert_as_by_hand(cell, X, torch.zeros(2, 5))


@pytest.mark.filterwarnings("ignore:anyrnn runs")
@pytest.mark.parametrize("rows", [4, 1500])
def test_a_batch_size_that_is_treated_apart(rows):
    cell = Elman(shape=lambda z: z * 2 if len(z) == rows else z)
    for count in (3, rows, 3):
        assert_as_by_hand(cell, torch.randn(3, count, 3), torch.zeros(count, 5))


def test_sizes_that_follow_the_rows_need_one_trace(captures):
    cell = Elman(hidden=6, shape=lambda z: z.view(len(z) * 2, 3).softmax(-1).view(len(z), 6) + z.new_ones(len(z), 1))
    for rows in (1, 2, 3, 6, 12):
        compare(cell, torch.randn(3, rows, 3))
    assert len(captures) == 1


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_torchscript_and_compiled_helpers():
    @torch.jit.script
    def scripted(z, gain: float):
        return z.sin() * gain

    settings = Config()
    for helper in (scripted, torch.compile(lambda z, gain: z.sin() * gain, backend="eager")):
        cell = Elman(shape=lambda z, helper=helper: helper(z, settings.gain))
        for settings.gain in (1.5, 2.5, 3.5):
            fused_equals_loop(cell)


@pytest.mark.parametrize("way", ["scan", "memory", "fuse"])
def test_a_compiled_helper_is_watched_without_its_compiler(way):
    compiled = []

    def backend(graph, _):
        compiled.append(torch._C._len_torch_function_stack())
        print("compiling")
        return graph

    torch.compiler.reset()
    squash = torch.compile(lambda z: z.tanh(), backend=backend, fullgraph=True)
    slope = torch.compile(lambda y, gradient: gradient * (1 - y * y), backend=backend, fullgraph=True)

    class Squash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            y = squash(z)
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, gradient):
            return slope(*ctx.saved_tensors, gradient)

    def loop(weight, x, squash):
        h, outputs = x.new_zeros(3, 5), []
        for x_t in x:
            h = squash(x_t + h @ weight)
            outputs.append(h)
        return torch.stack(outputs)

    weight, x, upstream = (torch.randn(5, 5) / 3).requires_grad_(), torch.randn(37, 3, 5), torch.randn(37, 3, 5)
    if way == "fuse":
        fused = anyrnn.fuse(loop)
        y = [fused(weight, x, lambda z: Squash.apply(z)) for _ in range(2)][-1]
        assert [entry.backend for entry in anyrnn.report(fused)] == ["fused"]
    else:
        options = {"backend": "reference", "memory": "1MB"} if way == "memory" else {"backend": "fused"}
        y = anyrnn.scan(lambda x_t, h: (Squash.apply(x_t + h @ weight),) * 2, x, torch.zeros(3, 5), **options)[0]
    expected = loop(weight.double(), x.double(), torch.tanh).float()
    found, wanted = ((each, *torch.autograd.grad(each, weight, upstream)) for each in (y, expected))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-5)
    assert not any(compiled)
    squash(torch.randn(2))
    assert compiled


def test_what_the_step_does_not_read_counts_for_nothing():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.other = Elman(), nn.Linear(2, 2)
            self.words, self.batches = {str(number): [number] for number in range(50_000)}, iter(range(9))
            self.logger = logging.getLogger("a model")
            self.other.register_forward_hook(print)
            self.register_forward_hook(lambda *_: None)

        def step(self, x, h):
            self.logger.debug("a step")
            return self.cell(x, h)

        def forward(self, x):
            self.calls = next(self.batches) + len(self.words)
            return anyrnn.scan(self.step, x, torch.zeros(2, 5), backend="fused")[0]

    model = Model()
    assert_close(model(X), by_hand(model.cell, X, torch.zeros(2, 5))[0])


class Truncating(Elman):
    """While it has a period, it counts its steps, in a way that shows in no op until the period is over."""

    def __init__(self, where):
        super().__init__()
        self.period, self.where = None, where
        self.steps, self.stats, self.seen, self.clock = 0, {"steps": 0}, [], Clock()

    def count(self):
        global STEPS
        if self.where == "attribute":
            self.steps += 1
        elif self.where == "dict":
            self.stats["steps"] += 1
        elif self.where == "list":
            self.seen.append(None)
        elif self.where == "object":
            self.clock.tick()
        elif self.where == "built name":
            getattr(self, "".join(["st", "ats"]))["steps"] += 1
        else:
            STEPS += 1
        return self.steps + self.stats["steps"] + len(self.seen) + self.clock.time + STEPS

    def forward(self, x, h):
        return super().forward(x, h.detach() if self.period and self.count() % self.period == 0 else h)


class Clock:
    time = 0

    def tick(self):
        self.time += 1


STEPS = 0


@pytest.mark.filterwarnings("ignore:anyrnn runs")
@pytest.mark.parametrize("memory", [None, 400_000])
@pytest.mark.parametrize("where", ["attribute", "dict", "list", "object", "built name", "global"])
def test_a_counter_that_is_switched_on_later(where, memory, monkeypatch):
    cell, x, upstream = Truncating(where), torch.randn(60, 2, 3), torch.randn(60, 2, 5)
    fused_equals_loop(cell)
    cell.period = 7
    twin, results = copy.deepcopy(cell).double(), []
    for module in (cell, twin):
        monkeypatch.setitem(globals(), "STEPS", 0)
        for _ in range(2):
            run = functools.partial(anyrnn.scan, memory=memory) if module is cell else by_hand
            y, _ = run(module, x.to(module.from_x.weight.dtype), module.initial_state(2))
            results.append(torch.autograd.grad(y, module.from_h.weight, upstream.to(y.dtype))[0])
        assert module.count() == 121
    for ours, theirs in zip(results[:2], results[2:]):
        assert_close(ours, theirs)
    cell.period = None
    assert anyrnn.explain(cell, x).backend == "fused"


def test_a_cache_that_the_first_step_fills():
    class Caching(Elman):
        @functools.cached_property
        def gain(self):
            return 0.5

        def forward(self, x, h):
            self.rows = len(x)
            return super().forward(x, h) * self.gain

    fused_equals_loop(cell := Caching())
    assert cell.rows == 2


@pytest.mark.filterwarnings("ignore:anyrnn runs")
@pytest.mark.parametrize("reseed", [torch.random.fork_rng, lambda: contextlib.nullcontext(torch.manual_seed(5))])
def test_a_cell_that_sets_the_generator(reseed):
    def noisy(z):
        with reseed():
            return z + torch.randn_like(z)

    cell, results = Elman(shape=noisy), []
    for run in (anyrnn.scan, by_hand):
        torch.manual_seed(1)
        results.append([run(cell, X, torch.zeros(2, 5))[0], torch.rand(3)])
    list(map(assert_close, *results))


def test_other_threads_keep_their_writes_and_their_draws():
    forget_scopes()
    shared, drawn, asked, done = types.SimpleNamespace(gain=0.7, served=0), [], queue.Queue(), queue.Queue()

    def serve():
        while asked.get():
            shared.served += 1
            drawn.append(float(torch.rand((), dtype=torch.float64)))
            done.put(True)

    def let_it_serve(frame, event, _):
        """In the middle of every run of the step."""
        if event == "call" and frame.f_code is step.__code__:
            asked.put(True)
            done.get()

    def step(z):
        return F.dropout(z, 0.3) * shared.gain

    (thread := threading.Thread(target=serve)).start()
    earlier = sys.gettrace()
    sys.settrace(let_it_serve)
    try:
        anyrnn.scan(Elman(shape=step), X, backend="fused")
    finally:
        sys.settrace(earlier)
        asked.put(False)
        thread.join()
    assert 5 < shared.served == len(drawn) == len(set(drawn))


class Tally:
    """Each method counts without a plain assignment."""

    def __init__(self):
        self.items, self.numbers, self.table, self.layer = [], np.zeros(1), collections.Counter(), nn.Identity()
        self.note, self.put = self.items.append, functools.partial(self.table.update, "a")
        self.layer.seen, self.keep, self.grow = 0, setattr, self.items.__iadd__
        self.defaults, self.long, self.large = collections.defaultdict(int), [0] * 2000, {at: [0] for at in range(2000)}
        self.tensor, self.optimizer = torch.zeros(1), torch.optim.SGD([torch.zeros(1)], 0)
        self.tensor.uses = 0

    def by_a_bound_method(self):
        self.note(0)

    def by_a_partial(self):
        self.put()

    def by_an_operator(self):
        items = self.items
        items += [0]

    def by_an_arrays_operator(self):
        numbers = self.numbers
        numbers += 1

    def by_a_ufunc(self):
        np.subtract(self.numbers, -1, self.numbers)

    def by_a_function(self):
        operator.setitem(self.table, "a", self.table["a"] + 1)

    def by_a_special_method(self):
        self.grow([0])

    def by_reading_a_missing_key(self):
        return self.defaults[len(self.defaults)]

    def by_a_library(self):
        bisect.insort_left(self.items, 0)

    def by_an_operator_on_a_long_list(self):
        self.long += [0]

    def by_an_item_of_a_large_dict(self):
        self.large[7][0] += 1

    def by_a_tensors_attribute(self):
        self.tensor.uses += 1

    def by_an_optimizers_setting(self):
        self.optimizer.param_groups[0]["lr"] += 1

    def by_another_name(self):
        self.keep(self.layer, "seen", self.layer.seen + 1)

    def count(self):
        lengths = len(self.items) + len(self.defaults) + len(self.long) - 2000
        numbers = int(self.numbers[0]), self.table["a"], self.layer.seen, self.large[7][0], self.tensor.uses
        return lengths + sum(numbers) + self.optimizer.param_groups[0]["lr"]


@pytest.fixture
def idle_thread():
    """As tqdm, torch.compile and notebooks leave one."""
    forget_scopes()
    (thread := threading.Thread(target=(stop := threading.Event()).wait)).start()
    yield
    stop.set()
    thread.join()


@pytest.mark.filterwarnings("ignore:anyrnn runs")
@pytest.mark.parametrize("memory", [None, 90_000])
@pytest.mark.parametrize("way", [name for name in vars(Tally) if name.startswith("by_")])
def test_its_own_writes_are_not_taken_for_another_threads(way, memory, idle_thread):
    x, found = torch.randn(60, 2, 3), []
    for run in (functools.partial(anyrnn.scan, memory=memory), by_hand):
        torch.manual_seed(0)
        count = getattr(tally := Tally(), way)
        cell = Elman(shape=lambda z, count=count, tally=tally: (count(), z / tally.count())[1])
        y = run(cell, x, torch.zeros(2, 5))[0]
        found.append([y, *torch.autograd.grad(y.square().sum(), cell.parameters())])
        assert tally.count() == len(x)
    list(map(assert_close, *found))


@pytest.mark.filterwarnings("ignore:anyrnn runs")
@pytest.mark.parametrize("memory", [None, 90_000])
@pytest.mark.parametrize("normed", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_nor_are_those_of_torchs_own_code(normed, memory, idle_thread):
    x, found = torch.randn(60, 2, 3), []
    for run in (functools.partial(anyrnn.scan, memory=memory), by_hand):
        torch.manual_seed(0)
        cell = Elman(shape=normed(nn.Linear(5, 5)))
        nn.init.orthogonal_([*cell.parameters()][-1]).data.mul_(torch.linspace(0.8, 1, 5))  # u and v are far from rest
        y = run(cell, x, torch.zeros(2, 5))[0]
        found.append([y, *cell.buffers(), *torch.autograd.grad(y.square().sum(), cell.parameters())])
    list(map(assert_close, *found))


def drawing_evenly():
    engine = torch.quasirandom.SobolEngine(5, scramble=True, seed=0)
    return lambda z: z + engine.draw(1)


def scheduled():
    scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.zeros(1)], 1.0), 0.9)
    return lambda z: (scheduler.step(), z * scheduler.get_last_lr()[0])[1]


def observed():
    observer = torch.ao.quantization.RecordingObserver()
    return lambda z: observer(z) / len(observer.tensor_val)


def hooking():
    layer, handles = nn.Identity(), []
    return lambda z: (handles or handles.append(layer.register_forward_hook(lambda *args: args[2] / 2)), layer(z))[1]


def caching_noise():
    mask = functools.lru_cache(lambda size: torch.rand(size))
    return lambda z: z * mask(5)


@pytest.mark.filterwarnings("ignore:anyrnn runs", "ignore:Detected call")
@pytest.mark.parametrize("make", [drawing_evenly, scheduled, observed, hooking, caching_noise])
def test_effects_inside_torchs_objects_and_caches_happen_once(make):
    found = []
    for run in (anyrnn.scan, by_hand):
        torch.manual_seed(3)
        found.append(run(Elman(shape=make()), X, torch.zeros(2, 5))[0])
    assert_close(*found)


def test_a_step_that_repeats_does_no_arithmetic():
    fused_equals_loop(cell := LayerNormLSTM(3, 5))
    with torch.profiler.profile() as profile:
        anyrnn.scan(cell, X, backend="fused")
    assert not any("layer_norm" in event.name for event in profile.events())


@pytest.mark.parametrize("way", ["print", "log", "write"])
def test_output_comes_once_for_each_step(way, capsys, caplog):
    logger = logging.getLogger("a cell")
    ways = {"print": print, "log": logger.error, "write": lambda text: sys.stdout.write(text)}
    cell = Elman(shape=lambda z, say=ways[way]: (say("a step"), z)[1])
    with pytest.warns(UserWarning, match="prints, logs or writes"):
        anyrnn.scan(cell, X)
    anyrnn.scan(cell, X)
    assert (capsys.readouterr().out + caplog.text).count("a step") == 2 * len(X)


def test_under_a_profiler():
    with cProfile.Profile() as profile:
        fused_equals_loop(Elman(shape=lambda z: z.cos()))
        helper(X)
    assert any(entry.code is helper.__code__ for entry in profile.getstats())


def test_one_step_needs_no_kernel(captures):
    compare(Elman(), X[:1], backend="auto")
    assert not captures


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


def test_an_index_that_never_settles_goes_to_the_loop(captures):
    settings = types.SimpleNamespace(shift=0)
    cell = Elman(hidden=17, shape=lambda z: z.roll(settings.shift, 1))
    trace_cache.notes_on(cell).retraces_left = 3

    def run():
        for settings.shift in range(1, 9):
            assert_as_by_hand(cell, X, torch.zeros(2, 17))

    with pytest.warns(UserWarning, match="keeps changing"):
        run()
    assert len(captures) == 3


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


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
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


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_classes_of_one_name_with_other_functions_as_forward():
    def counting(self, x, h):
        self.count += 1
        return h + x * self.count

    x = torch.ones(6, 2, 3)
    for forward in [lambda self, x, h: h + x] * 3 + [counting]:
        cell = type("Cell", (nn.Module,), {"forward": forward})()
        cell.count = 0
        final = anyrnn.scan(cell, x, x[0])[1]
    assert (cell.count, final[0, 0]) == (6, 22)
