"""What other systems and devices bring."""

import os
import sys
import threading
import typing

import pytest
import torch
from oracle import assert_close, compare, python
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import threads
from anyrnn._core import devices, modes
from anyrnn._run import route


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux to refuse")
def test_where_memory_may_not_be_made_executable():
    printed = python("""
        import copy, ctypes, sys, torch, anyrnn
        from oracle import assert_close, compare
        if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
            sys.exit(print("too old"))
        layer, x = torch.nn.GRU(8, 16), torch.randn(50, 4, 8)
        converted, cell = anyrnn.convert(copy.deepcopy(layer)), torch.nn.GRUCell(8, 16)
        assert_close(converted(x)[0], layer(x)[0])
        assert_close(converted(x, lengths=[50] * 4)[0], layer(x)[0])
        compare(cell, x, backend="auto")
        rnn = anyrnn.Stateful(anyrnn.freeze(cell))
        y = torch.cat([rnn.step(x[t : t + 2, 0], keys=[7, 7]) for t in range(0, 50, 2)])
        assert_close(y, anyrnn.scan(cell, x)[0][:, 0])
        rnn.step(x[0], keys=[1, 2, 1, 3])
        rnn.forget([7, 2])
        print(sorted(rnn.keys().tolist()), anyrnn.explain(cell, x).reason)
    """)
    if printed == "too old\n":
        pytest.skip("it needs Linux 6.3")
    assert printed == "[1, 3] this process may not make memory executable\n"


class State(typing.NamedTuple):
    h: torch.Tensor


class Named(nn.Module):
    def initial_state(self, n):
        return State(torch.zeros(n, 4))

    def forward(self, x, state):
        return State((x + state.h).tanh())


def test_a_named_tuple_fuses():
    compare(Named(), torch.randn(3, 2, 4))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_state_is_saved(dtype, tmp_path):
    def made():
        rnn = anyrnn.Stateful(lambda x, h: 0.9j * h.conj() + x, backend="reference")
        rnn.set_state([1, 2], torch.randn(2, 3, dtype=dtype))
        return rnn

    first, second = made(), made()
    first.step(torch.ones(2, 3), keys=[1, 2])
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert second.state().dtype is dtype and torch.equal(second.state(), first.state())


def test_complex_state_loads_in_the_cells_precision():
    class Turning(nn.Identity):
        def initial_state(self, n):
            return torch.zeros(n, 3, dtype=self.dtype)

        def forward(self, x, h):
            return 0.9j * h + x

    single, double = anyrnn.Stateful(Turning()), anyrnn.Stateful(Turning())
    single.cell.dtype, double.cell.dtype = torch.complex64, torch.complex128
    single.step(torch.randn(2, 3, dtype=torch.complex64))
    double.restore(single.snapshot())
    assert torch.equal(double.state(), single.state().to(torch.complex128))


def test_autocast_on_mps_is_seen():
    torch.set_autocast_enabled("mps", True)
    try:
        assert modes.autocast_dtype(torch.device("mps")) is torch.float16
    finally:
        torch.set_autocast_enabled("mps", False)


def test_check_draws_the_same_on_a_device_without_float64(monkeypatch):
    monkeypatch.setattr(devices, "has_float64", lambda device: False)
    cell = nn.GRUCell(3, 9)
    errors = anyrnn.check(lambda x, h: cell(nn.functional.dropout(x) + torch.randn_like(x), h), torch.randn(5, 2, 3))
    assert max(errors.values()) < 1e-5


def test_after_a_fork_wide_layers_are_torchs(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    layers, x = [nn.LSTM(64, 64), nn.GRU(64, 512), nn.GRU(64, 16)], torch.empty(64, 64, 64)
    assert [route.kernels_win(layer, x) for layer in layers] == [True, True, True]
    monkeypatch.setattr(threads, "_FIRST_PROCESS", os.getpid() + 1)
    assert [route.kernels_win(layer, x) for layer in layers] == [False, False, True]


def test_a_save_outlasts_a_reader_and_removes_a_killed_draft(tmp_path):
    rnn, path = anyrnn.Stateful(nn.GRUCell(3, 4)), tmp_path / "state"
    rnn.save(path)
    (left := tmp_path / ".state.anyrnn-draft-killed").mkdir()
    (left / "in use").touch()
    y, reader = rnn.step(torch.ones(1, 3), keys=[1 << 40]), path.open("rb")
    (closing := threading.Timer(0.3, reader.close)).start()
    rnn.save(path)
    closing.join()
    rnn.clear()
    rnn.load(path)
    assert_close(rnn.state([1 << 40]), y)
    assert os.listdir(tmp_path) == ["state"]


def test_only_a_killed_spool_is_removed(tmp_path):
    (tmp_path / "anyrnn-spool-killed").touch()
    cell, events = nn.GRUCell(3, 4), [{"keys": [1, 2], "x": torch.ones(2, 3)}]
    results = [anyrnn.fold(cell, events, spool=tmp_path) for _ in range(2)]
    assert len(os.listdir(tmp_path)) == 2 and "anyrnn-spool-killed" not in os.listdir(tmp_path)
    assert_close(*(torch.autograd.grad(result.output.sum(), cell.weight_ih)[0] for result in results))
