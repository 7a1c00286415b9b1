"""What surrounds a fused loop: modules, other callers, errors, effects and memory."""

import copy
import functools
import gc
import inspect
import io
import linecache
import pickle
import threading
import traceback
import weakref

import loops
import pytest
import torch
from like_plain import arguments, assert_like_plain, backends
from oracle import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyrnn
from anyrnn._loops import driver, rows

X = torch.randn(30, 4, 3)
quietly = pytest.mark.filterwarnings("ignore:anyrnn.fuse has fused nothing")


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm, self.__gain, self.h = nn.GRUCell(3, 5), nn.Identity(), 0.5, None

    def forward(self, x):
        self.h, ys = None, []
        for x_t in x:
            self.h = self.norm(self.cell(x_t, self.h)) * self.__gain
            ys.append(self.h)
        return torch.stack(ys)

    def last(self, x):
        return Looping.forward(self, x)[-1]


def assert_same(model, plain, x=X):
    for _ in range(2):
        ys = [each(x) for each in (model, plain)]
        assert_close(*ys)
        grads = [torch.autograd.grad(y, list(each.parameters()), ys[1].cos()) for y, each in zip(ys, (model, plain))]
        for ours, theirs in zip(*grads):
            assert_close(ours, theirs, tolerance=1e-4, floor=1)


def test_a_model_is_changed_in_place_and_others_are_not():
    plain, code = nn.Sequential(Looping(), nn.Linear(5, 2)), Looping.forward.__code__
    model = copy.deepcopy(plain)
    assert anyrnn.fuse(anyrnn.fuse(model)) is model
    assert_same(model, plain)
    assert_close(model[0].h, plain[0].h)
    assert_close(model[0].last(X), plain[0].last(X))
    (entry,) = anyrnn.report(model)
    assert (entry.backend, entry.reason, entry.calls) == ("fused", None, 3) and entry.source in str(
        anyrnn.report(model)
    )
    assert not anyrnn.report(plain) and Looping.forward.__code__ is code
    assert list(model.state_dict()) == list(plain.state_dict())
    assert list(inspect.signature(model[0].forward).parameters) == ["x"]
    assert vars(anyrnn.revert(model)[0]).keys() == vars(plain[0]).keys()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate):
    model = anyrnn.fuse(Looping())
    with torch.no_grad():
        model(X)
    twin = duplicate(model)
    twin.cell.bias_hh.data += 1
    assert_same(twin, anyrnn.revert(copy.deepcopy(twin)))
    assert backends(twin) == {"fused"} and not torch.allclose(twin(X), model(X))


def test_batch_norm_keeps_its_statistics():
    plain = Looping()
    plain.norm = nn.BatchNorm1d(5)
    model, x = anyrnn.fuse(copy.deepcopy(plain)), torch.randn(20, 17, 3)
    assert_same(model, plain, x)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert backends(model) == {"fused"}


def test_a_hook_runs_at_every_step_and_no_more():
    model, seen = anyrnn.fuse(Looping()), []
    model(X)
    model.cell.register_forward_hook(lambda *_: seen.append(1))
    model(X)
    assert len(seen) == len(X) and "forward hook" in anyrnn.report(model)[0].reason


@quietly
@pytest.mark.parametrize("effect", ["print", "write", "optimizer"])
def test_an_effect_happens_once_for_each_step(effect, capsys, tmp_path):
    weight = nn.Parameter(torch.zeros(()))
    weight.grad, optimizer = torch.ones(()), torch.optim.SGD([weight], 1)
    effects = {"print": print, "write": lambda: (tmp_path / str(len([*tmp_path.iterdir()]))).touch()}
    act = effects.get(effect, optimizer.step)

    @anyrnn.fuse
    def run(x, after):
        h = x[0]
        for t in range(len(x)):
            h = (h + x[t]).tanh()
            if t >= after:
                act()

    for after in (99, 99, 14, 0):
        run(X, after)
    assert len(capsys.readouterr().out) + len([*tmp_path.iterdir()]) - weight.item() == 16 + 30


def test_an_error_comes_from_the_users_line():
    def run(words, table):
        h = table[0]
        for word in words:
            h = (h + nn.functional.embedding(word, table)).tanh()
        return h

    fused, words, table = anyrnn.fuse(run), torch.zeros(40, 2).long(), torch.randn(5, 3)
    fused(words, table)
    words[33] = 7
    with pytest.raises(IndexError) as caught:
        fused(words, table)
    frames = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
    assert (frames[-1].name, frames[-1].line) == ("run", "h = (h + nn.functional.embedding(word, table)).tanh()")


SOURCE = "def run(x, h, w):\n    for x_t in x:\n        h = (x_t + h @ w).tanh()\n    return h\n"


def test_source_as_a_notebook_keeps_it_or_none_or_stale(monkeypatch):
    for name, kept, reason in (
        ("<cell 1>", SOURCE, None),
        ("<none>", "", "not kept"),
        ("<old>", SOURCE.replace("+", "-"), "not what"),
    ):
        monkeypatch.setitem(linecache.cache, name, (len(kept), None, kept.splitlines(True), name))
        exec(compile(SOURCE, name, "exec"), namespace := {"__name__": "__main__"})
        fused = anyrnn.fuse(namespace["run"])
        with pytest.warns(UserWarning, match=reason) if reason else torch.enable_grad():
            assert_like_plain(namespace["run"], fused, arguments(20, 3, 5))
        assert backends(fused) == {"reference" if reason else "fused"}


def test_partials_methods_and_generators():
    x, h, w = arguments(20, 3, 5)
    fused = anyrnn.fuse(functools.partial(loops.by_range, w=w))
    assert_close(fused(x, h)[0], expected := loops.by_range(x, h, w)[0])
    generator, method = anyrnn.fuse(loops.states), anyrnn.fuse(Looping().last)
    assert_close(torch.stack(list(generator(x, h, w))), expected)
    method(X)
    assert backends(fused) == backends(generator) == backends(method) == {"fused"}
    assert anyrnn.revert(generator) is loops.states


@pytest.mark.parametrize("target", [3, nn.GRU])
def test_bad_targets(target):
    with pytest.raises(TypeError, match="fuse takes a module"):
        anyrnn.fuse(target)
    with pytest.raises(TypeError, match="expected a module"):
        anyrnn.report(target)


def test_a_scan_that_differs_from_the_loop_is_not_used(monkeypatch):
    run = rows.Scan.run
    monkeypatch.setattr(
        rows.Scan,
        "run",
        lambda scan: (found := run(scan))._replace(outputs={at: y + 1 for at, y in found.outputs.items()}),
    )
    with pytest.warns(UserWarning, match="does not give what the loop gives"):
        assert_like_plain(loops.by_range, anyrnn.fuse(loops.by_range), arguments(40, 3, 5), tolerance=0)


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
@pytest.mark.parametrize("name", ["by_range", "a_summed_loss", "noise", "the_index_as_a_number"])
def test_a_second_derivative(name):
    fused, found = anyrnn.fuse(loops.FUSED[name]), []
    for function in (loops.FUSED[name], fused, fused):
        torch.manual_seed(0)
        x, h, w = (leaf.requires_grad_() for leaf in arguments(20, 3, 5))
        slope = torch.autograd.grad(function(x, h, w)[0].square().sum(), x, create_graph=True)[0]
        found.append(torch.autograd.grad(slope.square().sum(), w)[0])
        assert_close(found[-1], found[0], tolerance=1e-4)


@pytest.mark.parametrize("way", ["retain", "hook", "grad", "backward"])
def test_the_gradient_at_a_step_is_refused(way):
    x, h, w = (leaf.requires_grad_() for leaf in arguments(40, 3, 5))
    hs = anyrnn.fuse(loops.while_the_list_is_short)(x, h, w)
    ways = {
        "retain": lambda: (hs[20].retain_grad(), hs[-1].sum().backward()),
        "hook": lambda: hs[20].register_hook(print),
        "grad": lambda: torch.autograd.grad(hs[-1].sum(), [w, hs[20]], allow_unused=True),
        "backward": lambda: torch.stack(hs).sum().backward(inputs=[hs[20]]),
    }
    with pytest.raises(RuntimeError, match=r"anyrnn\.revert"):
        ways[way]()


def test_the_gradient_at_the_final_state_is_whole():
    fused = anyrnn.fuse(loops.by_range)
    for function in (loops.by_range, fused, fused, fused):
        ys, h, _ = function(*(leaf.requires_grad_() for leaf in arguments(40, 3, 5)))
        assert torch.equal(torch.autograd.grad(ys.sum() + h.sum(), h)[0], torch.full((3, 5), 2.0))


@pytest.mark.parametrize("duplicate", [copy.copy, lambda model: model._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_itself(duplicate):
    model = anyrnn.fuse(Looping())
    twin = duplicate(model)
    twin(X)
    assert "h" in vars(twin) and vars(model).get("h") is None and twin.forward.__self__ is twin


def test_a_global_hook_runs_at_every_step_and_no_more():
    model, seen = anyrnn.fuse(Looping()), []
    model(X)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(X)
    assert seen.count(model.cell) == len(X)


@pytest.mark.parametrize("name", ["backwards_into_a_buffer", "by_range", "state_in_containers"])
def test_nothing_outlives_a_call(name):
    fused = anyrnn.fuse(loops.FUSED[name])
    for number in range(3):
        x, h, w = arguments(40, 3, 5)
        gc.disable()
        try:
            fused(x, h, w.requires_grad_())
            kept = weakref.ref(x)
            del x
            if not number:  # tracing leaves cycles
                gc.collect()
            assert kept() is None
        finally:
            gc.enable()


@quietly
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(reentrant):
    model, x = anyrnn.fuse(Looping()), X.clone().requires_grad_()
    expected = torch.autograd.grad(Looping.forward(model, x).sum(), x)[0]
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, expected)


def test_another_thread_runs_the_same_code_as_written():
    x, h, w = arguments(40, 3, 5)
    scans = []

    def other():
        loops.by_range(x, h, w)
        scans.append(driver.active.scans)

    @anyrnn.fuse
    def run():
        loops.by_range(x, h, w)
        (thread := threading.Thread(target=other)).start()
        thread.join()

    run()
    assert scans == [0] and backends(run) == {"fused"}


class Reading(nn.LSTM):
    def forward(self, x, hx=None):
        return super().forward(x, hx)[0]

    def width(self):
        return self.hidden_size


def test_a_subclass_is_converted_and_keeps_its_methods():
    plain, x = Reading(3, 16), torch.randn(64, 32, 3)
    layer = pickle.loads(pickle.dumps(anyrnn.convert(copy.deepcopy(plain))))
    assert isinstance(layer, Reading) and isinstance(layer, anyrnn.nn.LSTM) and layer.width() == 16
    assert not isinstance(plain, anyrnn.nn.LSTM) and not isinstance(nn.LSTM(1, 1), anyrnn.nn.LSTM)
    assert_same(layer, plain, x)
    assert backends(layer) == {"fused"}
    assert anyrnn.revert(layer).__class__ is Reading
    assert anyrnn.revert(anyrnn.nn.GRU(1, 1)).__class__ is anyrnn.nn.GRU


def test_a_forward_that_is_kept_on_the_instance():
    layer = nn.GRU(3, 5)
    layer.inner, layer.forward = layer.forward, lambda *args, **options: layer.inner(*args, **options)
    assert not anyrnn.convert(layer)(X, lengths=[30, 0, 2, 2])[0][:, 1].any()


def test_no_layer_warns():
    with pytest.warns(UserWarning, match="found no LSTM"):
        anyrnn.convert(Looping())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantiz", "ignore:.*deprecated")
def test_tools_that_match_the_class_or_script():
    model = anyrnn.fuse(nn.Sequential(nn.LSTM(3, 5)))
    assert torch.ao.quantization.quantize_dynamic(model)[0]._get_name() == "DynamicQuantizedLSTM"
    torch.jit.save(scripted := torch.jit.script(model), io.BytesIO())
    assert model[0].__class__ is anyrnn.nn.LSTM
    assert_close(scripted(X)[0], model(X)[0])
