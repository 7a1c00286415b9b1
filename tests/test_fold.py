"""fold, to_dense, and calls inside DataLoader workers."""

import copy
import gc
import os
import signal
import types

import pytest
import torch
from cells import Elman, Nested
from oracle import assert_close, gradients, python, tensors
from streams import Encode, Loss, in_float64, stream
from torch import nn
from torch.utils.data import DataLoader, Dataset

import anyrnn


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("used", ["output", "state", "loss", "output state loss"])
def test_against_the_float64_loop(backend, nested, used, tmp_path):
    chunks = stream([0, 5, 31, 3, 0, 1, 17])
    model = nn.ModuleList([Nested(3, 5) if nested else nn.LSTMCell(3, 5), Encode(nested), Loss(2 if nested else 5)])
    wide = copy.deepcopy(model).double()
    result = anyrnn.fold(model[0], iter(chunks), encode=model[1], loss=model[2], spool=tmp_path, backend=backend)
    expected = type(result)(*in_float64(wide, chunks, None if nested else (torch.zeros(1, 5),) * 2))
    assert result.keys.tolist() == expected.keys
    found, exact = (tensors([getattr(of, name) for name in used.split()]) for of in (result, expected))
    list(map(assert_close, found, exact))
    upstream = [torch.randn(leaf.shape) for leaf in found]
    assert len(os.listdir(tmp_path)) == 1
    ours = gradients(found, upstream, list(model.parameters()))
    assert not os.listdir(tmp_path)
    list(map(assert_close, ours, gradients(exact, upstream, list(wide.parameters()))))


def connected(cell, chunks, encode, loss):
    rnn = anyrnn.Stateful(cell)
    with rnn.connected():
        total = sum(loss(rnn.step(encode(c["x"]), keys=c["keys"], starts=c["starts"]), c) for c in chunks)
        return rnn.state(), total


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_random_modules_and_whatever_happens_to_them_before_backward():
    encode = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 5), nn.ReLU(inplace=True))
    model = nn.ModuleList([Elman(5, 5, nn.Dropout(0.3)), encode, Loss(5)])
    encode[3].weight = model[0].from_h.weight
    twin, chunks = copy.deepcopy(model), stream([9, 14, 6])

    def drawing():
        torch.manual_seed(1)
        for chunk in chunks:
            torch.rand(1)
            yield chunk

    state, total = connected(twin[0], drawing(), twin[1], twin[2])
    (state.sum() + total).backward()
    result = anyrnn.fold(model[0], drawing(), encode=model[1], loss=model[2])
    for weight in model.parameters():
        weight.data.mul_(2)
    for chunk in chunks:
        chunk["x"].zero_()
    model.eval()
    model[0].shape.p, before = 0.9, torch.get_rng_state()
    (result.state.sum() + result.loss).backward()
    assert torch.equal(torch.get_rng_state(), before)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, floor=1)
    list(map(assert_close, model.buffers(), twin.buffers()))


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_second_derivatives_and_functions_as_parts():
    cell, chunks, gain = nn.GRUCell(4, 5), stream([9, 14]), torch.randn(4, requires_grad=True)
    parts = {"encode": lambda x: x * gain, "loss": lambda y, chunk: y[:, 0] * chunk["target"]}
    result = anyrnn.fold(cell, chunks, **parts)
    found = []
    for state, total in (
        (result.state, result.loss),
        connected(cell, chunks, parts["encode"], lambda *a: parts["loss"](*a).sum()),
    ):
        (slope,) = torch.autograd.grad(state.square().sum() + total, gain, create_graph=True)
        found.append([slope, *torch.autograd.grad(slope.square().sum(), [gain, *cell.parameters()])])
    list(map(assert_close, *found))


HEAD = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
SETTINGS = types.SimpleNamespace(scale=1e-5, seen=0)


def global_loss(y, chunk):
    SETTINGS.seen += len(y)
    return y.sum() + SETTINGS.scale * HEAD(y).square().sum()


def test_globals_count_as_they_were_and_are_touched_once(monkeypatch):
    cell, chunks, found = nn.GRUCell(4, 5), stream([9, 14]), []
    hook = HEAD[0].weight.register_hook(lambda grad: grad / 2)
    found.append(torch.autograd.grad(connected(cell, chunks, nn.Identity(), global_loss)[1], HEAD[0].weight)[0])
    result = anyrnn.fold(cell, chunks, loss=global_loss)
    monkeypatch.setattr(SETTINGS, "scale", 2e-5)
    HEAD[2].weight.data.mul_(3)
    before = copy.deepcopy((SETTINGS, HEAD.state_dict()))
    found.append(torch.autograd.grad(result.loss, HEAD[0].weight)[0])
    hook.remove()
    assert_close(*found, floor=0)
    assert before[0] == SETTINGS
    assert all(map(torch.equal, before[1].values(), HEAD.state_dict().values()))


def test_a_large_buffer_that_changes_without_a_trace():
    class Drifting(nn.Linear):
        def forward(self, x):
            self.drift.data.add_(0.1)
            return super().forward(x) + self.drift[:4]

    encode, cell, chunks = Drifting(4, 4), nn.GRUCell(4, 5), stream([9, 14, 5])
    encode.register_buffer("drift", torch.zeros(100_000))
    expected = connected(cell, chunks, copy.deepcopy(encode), lambda y, _: y.sum())[0]
    states = anyrnn.fold(cell, chunks, encode=encode).state, expected
    assert_close(*[torch.autograd.grad(state.sum(), cell.weight_ih)[0] for state in states])


def test_cached_parametrisations_and_lazy_modules_are_refused():
    cell, encode = nn.GRUCell(4, 5), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    result = anyrnn.fold(cell, stream([5]), encode=encode)
    with nn.utils.parametrize.cached():
        assert encode.weight.requires_grad
        assert all(grad.any() for grad in torch.autograd.grad(result.output.sum(), encode.parameters()))
        with pytest.raises(ValueError, match=r"parametrize\.cached"):
            anyrnn.fold(cell, stream([5]), encode=encode)
    with pytest.raises(ValueError, match="run it once first"):
        anyrnn.fold(cell, stream([5]), encode=nn.LazyLinear(4))


def test_retain_graph_and_a_second_backward(tmp_path):
    cell = nn.GRUCell(4, 5)
    result = anyrnn.fold(cell, stream([9, 14]), spool=tmp_path)
    first = torch.autograd.grad(result.output.sum(), cell.parameters(), retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(result.output.sum(), cell.parameters())))
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        result.output.sum().backward()


class Chunks(Dataset):
    def __init__(self, fail=None):
        self.fail = fail

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == self.fail:
            raise ValueError("a broken file")
        return stream([20], seed=index)[0]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_through_workers(context):
    cell, found = nn.GRUCell(4, 5), []
    for events in (
        DataLoader(Chunks(), None, num_workers=2, multiprocessing_context=context),
        DataLoader(Chunks(), None),
    ):
        result = anyrnn.fold(cell, events)
        found.append([result.output, *torch.autograd.grad(result.output.sum(), cell.parameters())])
    assert all(map(torch.equal, *found))


def test_nothing_is_left_behind(tmp_path):
    cell = nn.GRUCell(4, 5)

    def interrupted():
        yield from stream([5, 5])
        assert os.listdir(tmp_path)
        raise KeyboardInterrupt

    for events, error in ((interrupted(), KeyboardInterrupt), (DataLoader(Chunks(2), None, num_workers=2), ValueError)):
        with pytest.raises(error) as caught:
            anyrnn.fold(cell, events, spool=tmp_path)
        assert caught.traceback
        assert not os.listdir(tmp_path)
    gc.disable()
    try:
        volume = anyrnn.to_dense(*anyrnn.fold(cell, stream([5]), spool=tmp_path)[:2], 12)
        assert os.listdir(tmp_path)
        del volume
        assert not os.listdir(tmp_path)
    finally:
        gc.enable()
    with torch.no_grad():
        anyrnn.fold(cell, stream([5]), spool=tmp_path / "unused")
    anyrnn.fold(anyrnn.freeze(cell), stream([5]), spool=tmp_path / "unused")
    assert not os.listdir(tmp_path)


def test_a_full_disk_an_exit_and_a_kill(tmp_path):
    printed = python(f"""
        import os, resource, signal, torch, anyrnn
        from streams import stream
        torch.set_num_threads(1)
        cell, folder = torch.nn.GRUCell(4, 5), {str(tmp_path)!r}
        kept = anyrnn.fold(cell, stream([9]), spool=folder)
        if not (child := os.fork()):
            result = anyrnn.fold(cell, stream([9]), spool=folder)
            os.kill(os.getpid(), signal.SIGKILL)
        print(os.waitpid(child, 0)[1], len(os.listdir(folder)))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, -1))
        try:
            anyrnn.fold(cell, stream([1000] * 5), spool=folder)
        except OSError as error:
            print(len(os.listdir(folder)), error)
        torch.autograd.grad(kept.output.sum(), cell.weight_hh, retain_graph=True)
    """)
    assert printed.startswith(f"{int(signal.SIGKILL)} 2\n1 ")
    assert f"could not write what backward needs to {tmp_path}" in printed
    assert not os.listdir(tmp_path)


ONE = {"x": torch.ones(2, 4), "keys": [1, 2]}


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        (ONE, {}, "put a single chunk in a list"),
        ([], {}, "at least one chunk"),
        ([ONE, (1, 2)], {}, "chunk 1 is a tuple"),
        ([{"x": ONE["x"]}], {}, r"has only \['x'\]"),
        ([ONE | {"x": torch.ones(2, 4, requires_grad=True)}], {}, "'x' of chunk 0 does.*encode="),
        ([ONE | {"more": [torch.ones(2, requires_grad=True)]}], {}, "'more' of chunk 0 does"),
        ([ONE | {"keys": [1]}], {}, "one entry for each of the 2 events of x"),
        ([ONE, ONE | {"keys": ["a", "b"]}], {}, "the kind that was used first"),
        ([ONE | {"starts": [1]}], {}, "starts must have shape"),
        ([ONE], {"encode": nn.Linear}, "encode must be a module"),
        ([ONE], {"loss": lambda y, chunk: 1.0}, "loss must return a tensor"),
        ([ONE | {"hook": lambda: 0}], {"loss": lambda y, chunk: y.sum()}, "cannot be pickled"),
    ],
)
def test_bad_arguments(events, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        anyrnn.fold(nn.GRUCell(4, 5), events, spool=tmp_path, **options)
    assert not os.listdir(tmp_path)


def test_weights_that_change_during_the_stream():
    cell = nn.GRUCell(4, 5)
    with pytest.raises(RuntimeError, match="changed while fold was reading"):
        anyrnn.fold(cell, (ONE | {"more": cell.weight_hh.data.mul_(0.5)} for _ in range(2)))


class Inside(Dataset):
    def __init__(self, cell):
        self.cell, self.frozen, self.x = cell, anyrnn.freeze(cell), torch.randn(300, 16, 4)

    def __len__(self):
        return 1

    def __getitem__(self, _):
        calls = [
            lambda cell: anyrnn.scan(cell, self.x)[1],
            lambda cell: anyrnn.Stateful(cell)(self.x)[-1],
            lambda cell: anyrnn.fold(cell, [{"x": x, "keys": range(16)} for x in self.x]).output,
        ]
        results, errors = [call(self.frozen) for call in calls], []
        with torch.no_grad():
            results += [call(self.cell) for call in calls]
        for call in calls:
            try:
                call(self.cell)
            except RuntimeError as error:
                errors.append(str(error))
        return results, errors


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_inside_a_worker_only_inference_works(context):
    data = Inside(nn.GRUCell(4, 64))
    _, expected = anyrnn.scan(data.cell, data.x)
    ((results, errors),) = DataLoader(data, None, num_workers=1, multiprocessing_context=context, timeout=120)
    assert [torch.equal(result, expected) for result in results] == [True] * 6
    assert ["a graph cannot leave its process" in error and "anyrnn.fold" in error for error in errors] == [True] * 3


def test_to_dense():
    keys, values = torch.tensor([[1, 0, 2], [0, 3, 0], [1, 3, 2]]), torch.randn(3, 2, 2, requires_grad=True)
    volume = anyrnn.to_dense(keys, {"a": values, "b": values[:, 0, 0] < 9}, (2, 4, 3))
    assert volume["a"].shape == (2, 4, 3, 2, 2)
    assert volume["b"].nonzero().tolist() == sorted(keys.tolist())
    assert torch.equal(volume["a"][tuple(keys.T)], values)
    assert not volume["a"][~volume["b"]].any()
    upstream = torch.randn(2, 4, 3, 2, 2)
    assert torch.equal(torch.autograd.grad(volume["a"], values, upstream)[0], upstream[tuple(keys.T)])
    assert anyrnn.to_dense([], torch.ones(0, 5), (2, 3)).shape == (2, 3, 5)
    assert anyrnn.to_dense([2], torch.ones(1), 3).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("keys", "shape", "message"),
    [
        ([(0, 0), (2, 1)], (2, 3), r"inside shape \(2, 3\), but keys\[1\] is \(2, 1\)"),
        ([(0, -1), (1, 1)], (2, 3), r"keys\[0\] is \(0, -1\)"),
        ([(0, 2**64 - 1), (1, 1)], (2, 3), "inside shape"),
        ([(1, 1), (1, 1)], (2, 3), "distinct"),
        ([(0, 0), (1, 1)], (2, 3, 4), "one coordinate for each size"),
        ([(0, 0)], (2, 3), "one row for each of the 1 keys"),
        (["a", "b"], (2,), "are strings"),
        ([(0, 0), (1, 1)], (2.0, 3), "shape must be a sequence of integers"),
        ([(0, 0), (1, 1)], (10**6, 10**6), "limit of 16 GiB"),
    ],
)
def test_to_dense_refuses(keys, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        anyrnn.to_dense(keys, torch.ones(2, 5), shape)


def test_sparse_gradients_add_up():
    cell, encode = nn.GRUCell(4, 5), nn.Embedding(12, 4, sparse=True)
    chunks = [chunk | {"x": chunk["keys"].flip(0)} for chunk in stream([9, 14, 5])]
    states = anyrnn.fold(cell, chunks, encode=encode).state, connected(cell, chunks, encode, lambda y, _: y.sum())[0]
    assert_close(*[torch.autograd.grad(state.sum(), encode.weight)[0].to_dense() for state in states])
