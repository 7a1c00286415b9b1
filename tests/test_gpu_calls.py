"""Calls on a GPU: the first-use check, lengths and flags that stay there, state, and the layers' routes."""

import copy
import os

import pytest
import torch
from cells import Elman, LayerNormLSTM
from gpu import DEVICE, moved
from keyed_oracle import KeyedLoop
from layer_pairs import assert_alike, designs, pair, piece_by_piece, random_state, turn
from oracle import assert_close, compare, each, gradients, python, random_flags, scan, tensors
from streams import Encode, Loss, in_float64, stream
from torch import nn

import anyrnn
from anyrnn._batch import flags as flag_reading
from anyrnn._batch.layout import DeviceGrid, Ragged
from anyrnn._codegen.triton import interpreter, jit, ops
from anyrnn._codegen.triton.runner import TritonRunner
from anyrnn._nn import layers
from anyrnn._run import route

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Without one, CPU tensors are treated as if they were."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(flag_reading, "may_hold", lambda device: True)
        monkeypatch.setattr(route, "is_for_gpu", lambda *_: True)


@pytest.mark.parametrize(
    ("wrong", "reason"), [("math.sin({0})", "disagree with the staged backend"), ("tl.no_such({0})", "fail to compile")]
)
def test_faulty_kernels_are_never_used(wrong, reason, as_on_a_gpu, captures, monkeypatch):
    monkeypatch.setitem(ops._FLOATS, "tanh", wrong)
    cell, x = Elman().to(DEVICE), torch.randn(4, 3, 3, device=DEVICE)
    with pytest.warns(UserWarning, match=f"with torch's ops.*{reason}") as caught:
        found = [anyrnn.scan(cell, x)[0] for _ in range(2)]
    assert len(caught) == 1 and caught[0].filename == __file__
    assert_close(found[1], anyrnn.scan(cell, x, backend="reference")[0])
    assert anyrnn.explain(cell, x).backend == "staged"
    for backend in ("fused", "triton"):
        with pytest.raises(anyrnn.NotFusable, match=reason):
            anyrnn.scan(cell, x, backend=backend)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_the_check_reaches_a_second_program_and_ragged_input(is_ragged, as_on_a_gpu, captures, monkeypatch):
    seen, forward = [], TritonRunner.forward
    monkeypatch.setattr(TritonRunner, "forward", lambda *args: seen.append(args[:2]) or forward(*args))
    rnn, x = anyrnn.Stateful(Elman().to(DEVICE)), torch.randn(3, 3, device=DEVICE)
    rnn.step(x, keys=[1, 2, 1]) if is_ragged else rnn(x[:, None])
    (runner, trial), (_, call) = seen[0], seen[-1]
    assert isinstance(trial, Ragged) == isinstance(call, Ragged) == is_ragged
    assert trial.rows > runner.plan(runner._forward).loop[0].kernel.tiling.rows


def test_an_old_card_has_no_kernels(monkeypatch):
    monkeypatch.setattr(interpreter, "is_on", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert "this card has 7.5" in jit.why_not(torch.device("cuda"))


def test_a_faulty_backward_that_forward_could_not_know_of(captures, monkeypatch):
    cell, x, found = Elman(shape=nn.Dropout(0.3)).to(DEVICE), torch.randn(4, 3, 3, device=DEVICE), []
    for backend in ("triton", "reference"):
        torch.manual_seed(1)
        found.append(anyrnn.scan(cell, x, backend=backend)[1].sum())
    monkeypatch.setitem(ops._FLOATS, "sub", "{0} + {1}")
    with pytest.warns(UserWarning, match="backward with torch's ops.*disagree"):
        assert_close(*(torch.autograd.grad(loss, cell.from_h.weight)[0] for loss in found))


def test_the_check_runs_once_and_draws_nothing(launched, captures):
    cell, x = Elman(shape=nn.Dropout(0.3)).to(DEVICE), torch.randn(2, 2, 3, device=DEVICE)
    counts, results = [], []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(anyrnn.scan(cell, x, backend="triton")[0])
        counts.append(len(launched))
    assert torch.equal(*results) and counts[1] - counts[0] < counts[0] / 2


def test_triton_is_optional_and_imported_late():
    source = """
        import sys, torch, anyrnn
        cell, x = torch.nn.GRUCell(2, 3), torch.randn(2, 2, 2)
        assert "triton" not in sys.modules
        {}
        anyrnn.scan(cell, x, backend="fused")
        try:
            anyrnn.scan(cell, x, backend="triton")
        except anyrnn.NotFusable as error:
            print(error)
    """
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    assert "TRITON_INTERPRET=1" in python(source.format(""), env)
    assert "pip install triton" in python(source.format("sys.modules['triton'] = None"), env)


def test_float64_is_left_to_the_staged_backend(as_on_a_gpu):
    cell, x = Elman().double().to(DEVICE), torch.randn(2, 2, 3, dtype=torch.float64, device=DEVICE)
    assert anyrnn.explain(cell, x).backend == "staged"
    with pytest.raises(anyrnn.NotFusable, match="float64"):
        anyrnn.scan(cell, x, backend="triton")


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_flags_are_not_fetched(reverse, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(DeviceGrid, "__getattr__", lambda _, name: pytest.fail(f"{name} was fetched"))
    flags = random_flags(5, 4)
    flags.update(lengths=flags["lengths"].int(), starts=flags["starts"].float())
    compare(Elman(), torch.randn(5, 4, 3), backend="triton", reverse=reverse, batch_first=reverse, **flags)


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("hidden", [64, 300])
def test_a_padded_call_does_not_synchronise(hidden):
    cell, x = LayerNormLSTM(8, hidden).cuda(), torch.randn(40, 5, 8, device="cuda")
    for flags in (random_flags(40, 5), moved(random_flags(40, 5), DEVICE)):
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            try:
                anyrnn.scan(cell, x, **flags)[0].sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert cell.norm_c.weight.grad.isfinite().all()


@pytest.mark.parametrize("backend", ["staged", "reference"])
def test_other_backends_fetch_them(backend, as_on_a_gpu):
    compare(Elman(), torch.randn(5, 4, 3), backend=backend, batch_first=True, **random_flags(5, 4))


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("lengths", [1, 4], r"lengths\[1\] is 4"),
        ("lengths", [-1, 2], r"lengths\[0\] is -1"),
        ("lengths", [1.0, 2.0], "must hold integers"),
        ("lengths", [1], r"must have shape \[2\]"),
        ("starts", [[0, 1], [2, 0], [0, 0]], r"starts\[1, 0\] is 2"),
        ("mask", [[0, 1], [1, torch.nan], [0, 0]], r"mask\[1, 1\] is nan"),
    ],
)
def test_wrong_ones_raise_and_change_nothing(name, value, error, backend, as_on_a_gpu):
    cell, x, wrong = moved((Elman().to(DEVICE), torch.randn(3, 2, 3), {name: torch.tensor(value)}), DEVICE)
    rnn = anyrnn.Stateful(cell, backend=backend)
    for call in (lambda: anyrnn.scan(cell, x, backend=backend, **wrong), lambda: rnn(x, **wrong)):
        with pytest.raises((ValueError, TypeError), match=error):
            call()
    assert not len(rnn.keys())


def test_they_may_be_overwritten_before_backward(as_on_a_gpu):
    cell, found = Elman().to(DEVICE), []
    for overwrites in (False, True):
        torch.manual_seed(1)
        x, flags = moved((torch.randn(5, 4, 3), random_flags(5, 4)), DEVICE)
        y, _ = anyrnn.scan(cell, x, backend="triton", **flags)
        for tensor in flags.values() if overwrites else ():
            tensor.zero_()
        found.append(torch.autograd.grad(y.sum(), cell.from_h.weight)[0])
    assert torch.equal(*found)


def test_the_output_may_be_overwritten_before_backward():
    cell, x, found = Elman(), torch.randn(4, 2, 3), []
    for backend in ("triton", "reference"):
        found.append(torch.autograd.grad(scan(cell, x, backend=backend)[0].relu_().sum(), cell.from_h.weight)[0])
    assert_close(*found)


@pytest.mark.parametrize("memory", [None, "12kB"])
def test_stateful_with_history(memory, as_on_a_gpu):
    cell = Elman()
    rnn = anyrnn.Stateful(copy.deepcopy(cell).to(DEVICE), history=3, memory=memory, backend="triton")
    loop = KeyedLoop(cell, 3)
    x, keys, starts = torch.randn(14, 3), torch.randint(3, (14,)), torch.rand(14) < 0.1
    rnn.step(x.to(DEVICE), keys=keys.to(DEVICE), starts=starts.to(DEVICE))
    for event, key, start in zip(x.double(), keys.tolist(), starts):
        loop.run(key, [(event[None], None, start, True)])
    x, keys, starts = torch.randn(9, 3, 3), [2, 7, 0], torch.rand(9, 3) < 0.1
    found = rnn(x.to(DEVICE), keys=keys, starts=starts.to(DEVICE)).cpu()
    rows = [[(x[t, b, None].double(), None, starts[t, b], True) for t in range(9)] for b in range(3)]
    expected = torch.stack([torch.cat(loop.run(*row)) for row in zip(keys, rows)], 1)
    upstream = [torch.randn(found.shape)]
    sides = [[y, *gradients([y], upstream, [*of.parameters()])] for y, of in ((found, rnn), (expected, loop.cell))]
    for ours, theirs in zip(*sides):
        assert_close(ours.cpu(), theirs)
    again = anyrnn.Stateful(rnn.cell, history=3)
    again.restore(rnn.snapshot())
    assert again.state().device == rnn.state().device and torch.equal(again.state(), rnn.state())


def test_fold():
    model, chunks = nn.ModuleList([Elman(), Encode(False), Loss(5)]), stream([9, 3, 0, 7], keys=4)
    wide, model = copy.deepcopy(model).double(), model.to(DEVICE)
    result = anyrnn.fold(model[0], moved(chunks, DEVICE), encode=model[1], loss=model[2], backend="triton")
    keys, *expected = in_float64(wide, chunks, None)
    found = moved([result.output, result.state, result.loss], "cpu")
    assert result.keys.tolist() == keys
    upstream = [torch.randn(leaf.shape) for leaf in found]
    sides = [[*of, *gradients(of, upstream, [*own.parameters()])] for of, own in ((found, model), (expected, wide))]
    for ours, theirs in zip(*sides):
        assert_close(ours.cpu(), theirs)
    assert anyrnn.to_dense(result.keys, result.output, [4]).device == result.output.device


@designs
@pytest.mark.parametrize("given", [False, True])
def test_layers_on_packed_pieces(kind, options, given, monkeypatch):
    monkeypatch.setattr(layers, "prefers_packing", lambda *_: True)
    monkeypatch.setattr(layers, "scan_directions", None)
    ours, theirs = pair(kind, options)
    x, lengths = turn(ours, torch.randn(6, 40, 3)), torch.randint(7, (40,)).tolist()
    mask, starts = torch.rand(6, 40) < 0.6, torch.rand(6, 40) < 0.3
    hx = random_state(theirs, x) if given else None
    turn(ours, x)[~mask] = torch.nan
    flags = {"mask": turn(ours, mask), "starts": turn(ours, starts)}

    def on_the_device(layer, *arguments):
        return moved(layer(*moved(arguments, DEVICE), lengths=lengths, **moved(flags, DEVICE)), "cpu")

    def alone(layer, x, hx):
        return piece_by_piece(layer, x, hx if given else each(torch.zeros_like, layer(x)[1]), lengths, mask, starts)

    assert_alike(ours.to(DEVICE), theirs, on_the_device, alone, x, hx)


def test_layers_take_the_kernels_only_for_flags_on_a_narrow_loop(as_on_a_gpu, launched, monkeypatch):
    x = torch.randn(3, 2, 3, device=DEVICE)
    assert route.gpu_kernels_win(nn.LSTM(3, 64), x)
    assert not route.gpu_kernels_win(nn.LSTM(3, 65), x) and not route.gpu_kernels_win(nn.LSTM(3, 8), x.double())
    monkeypatch.setattr(DeviceGrid, "__getattr__", lambda _, name: pytest.fail(f"{name} was fetched"))
    layer, starts = anyrnn.nn.GRU(3, 4, batch_first=True).to(DEVICE), torch.eye(3, 2, dtype=bool, device=DEVICE)
    restarted = layer(x[1:2, 1:])[0]
    assert not launched
    assert_close(tensors(layer(x, starts=starts))[0][1:2, 1:], restarted)
    assert launched
