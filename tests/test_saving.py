"""Snapshots and state files."""

import copy
import itertools
import json
import os
import pickle
import random
import signal
import stat
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from cells import Memory, Nested, sequence
from oracle import assert_close, each, python, tensors
from torch import nn

import anyrnn
from anyrnn._state import file as state_file

FIXTURES = Path(__file__).parent / "fixtures"


def same(left, right):
    return all(torch.equal(a, b) for a, b in zip(tensors(left), tensors(right), strict=True))


def contents(rnn):
    return rnn.snapshot()["tensors"]


@pytest.fixture
def saved(tmp_path):
    rnn = anyrnn.Stateful(nn.GRUCell(2, 3), history=2)
    rnn.step(torch.randn(3, 2), keys=["a", "b", "a"])
    rnn.save(path := tmp_path / "state.safetensors")
    rnn.step(torch.randn(1, 2), keys=["c"])
    return rnn, path


@pytest.mark.parametrize(
    "keys", [None, [5, -3, 2**63 - 1], [2**64 - 1, 0, 7], [(1, 2), (2, 1), (0, -1)], ["", "a\0é\n", "\udc80😀"]]
)
def test_training_goes_on_exactly_after_a_restart(keys, tmp_path):
    cell = Nested(3, 5)
    rnn, resumed, x = anyrnn.Stateful(cell, history=5), anyrnn.Stateful(cell, history=5), sequence(cell, 4, 3, 3)
    rnn(x, keys=keys, lengths=[4, 1, 2])
    rnn(x, keys=keys, lengths=[4, 1, 0])
    rnn.forget(rnn.keys()[1:2])
    rnn.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    assert same(contents(resumed), contents(rnn))
    assert isinstance(resumed.state()["memory"], Memory)
    grads = [torch.autograd.grad(of(x, keys=keys)["read"].sum(), cell.parameters()) for of in (rnn, resumed)]
    assert same(*grads)
    assert os.listdir(tmp_path) == ["state"]


def test_an_empty_table(saved):
    rnn, path = saved
    anyrnn.Stateful(rnn.cell).save(path)
    rnn.load(path)
    assert len(rnn.keys()) == 0
    rnn.step(torch.randn(1, 2))


@pytest.mark.parametrize("history", [0, 1])
def test_loading_with_less_history(history):
    cell, x = nn.GRUCell(2, 3), torch.randn(5, 2, 2)
    deep, loaded, shallow = (anyrnn.Stateful(cell, history=steps) for steps in (None, history, history))
    deep(x), shallow(x)
    loaded.restore(deep.snapshot())
    assert same(*[torch.autograd.grad(of(x).sum(), cell.parameters()) for of in (loaded, shallow)])


@pytest.mark.parametrize("change", [anyrnn.freeze, nn.Module.double, lambda cell: torch.compile(cell, backend="eager")])
def test_the_same_cell_in_another_guise(saved, change):
    rnn, path = saved
    other = anyrnn.Stateful(change(copy.deepcopy(rnn.cell)), history=2)
    other.load(path)
    x = torch.randn(2, 2)
    assert_close(other.step(x.to(other.state().dtype), keys=["b", "a"]), rnn.step(x, keys=["b", "a"]))


@pytest.mark.parametrize("cell", [nn.RNNCell(2, 3), nn.GRUCell(2, 4), nn.GRUCell(5, 3), nn.LSTMCell(2, 3)])
def test_another_cells_file_is_refused(saved, cell):
    with pytest.raises(ValueError, match=r"state\.safetensors.*another cell, GRUCell"):
        anyrnn.Stateful(cell).load(saved[1])


def test_every_truncation_is_refused(saved):
    rnn, path = saved
    whole, before = path.read_bytes(), contents(rnn)
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"state\.safetensors, because it is truncated"):
            rnn.load(path)
    assert same(contents(rnn), before)


def test_a_changed_bit_anywhere_is_refused(saved):
    rnn, path = saved
    whole, before, order = path.read_bytes(), contents(rnn), random.Random(0)
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << order.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"state\.safetensors, because .*(corrupt|truncated|newer|not state)"):
            rnn.load(path)
    assert same(contents(rnn), before)


def test_a_newer_format_is_refused(saved):
    rnn, path = saved
    safetensors.torch.save_file({"anything": torch.ones(1)}, path, {"format": "anyrnn.Stateful", "version": "2"})
    with pytest.raises(ValueError, match=r"format version 2 is newer.*upgrade anyrnn"):
        rnn.load(path)
    with pytest.raises(ValueError, match="format version 2 is newer"):
        rnn.restore(rnn.snapshot() | {"version": 2})


def test_other_files_are_refused_and_never_unpickled(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "sprung",)

    rnn, path = saved
    for write in (
        lambda: path.write_bytes(pickle.dumps(Trap())),
        lambda: torch.save(Trap(), path),
        lambda: safetensors.torch.save_file(rnn.state_dict(), path),
        lambda: path.write_bytes((state_file.MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{"),
    ):
        write()
        with pytest.raises(ValueError, match=r"not a safetensors file|not state that anyrnn saved|over the limit"):
            rnn.load(path)
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(FileNotFoundError):
        rnn.load(tmp_path / "missing")


def test_a_damaged_snapshot_is_refused(saved):
    rnn, _ = saved
    good = rnn.snapshot()
    damaged = [{**good, name: wrong} for name in good for wrong in (3.5, "x", [], {"items": 1}) if name != "unsigned"]
    for name, tensor in good["tensors"].items():
        wrongs = [None, tensor[1:], torch.tensor(1)] + ([-tensor - 1] if tensor.dtype is torch.int64 else [])
        damaged += [{**good, "tensors": {**good["tensors"], name: wrong}} for wrong in wrongs]
    damaged.append({**good, "tensors": {**good["tensors"], "keys": torch.full_like(good["tensors"]["keys"], 97)}})
    for snapshot in damaged:
        with pytest.raises(ValueError, match="cannot load the snapshot"):
            rnn.restore(snapshot)
    assert same(contents(rnn), good["tensors"])


def test_version_1_opens_whole():
    """The files were written once, by the release that brought their format, and are never made again."""
    expected = json.loads((FIXTURES / "state-v1.json").read_text())
    cell = nn.LSTMCell(2, 3)
    cell.load_state_dict({name: torch.tensor(value) for name, value in expected["weights"].items()})
    loaded, restored = anyrnn.Stateful(cell, history=3), anyrnn.Stateful(cell, history=3)
    loaded.load(FIXTURES / "state-v1.safetensors")
    restored.restore(torch.load(FIXTURES / "snapshot-v1.pt", weights_only=True))
    unpickled = torch.load(FIXTURES / "module-v1.pt", weights_only=False)
    for rnn in (loaded, restored, unpickled):
        assert rnn.keys() == expected["keys"]
        assert each(torch.Tensor.tolist, list(rnn.state())) == expected["state"]
        (grad,) = torch.autograd.grad(rnn.step(torch.ones(3, 2), keys=expected["keys"]).sum(), rnn.cell.weight_ih)
        assert_close(grad, torch.tensor(expected["gradient"]))


def test_a_link_and_permissions_stay(saved, tmp_path):
    rnn, path = saved
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    rnn.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    rnn.load(path)
    assert rnn.keys() == ["a", "b", "c"]


def test_a_full_disk_and_a_kill_leave_the_previous_file_whole(tmp_path):
    killed = python(f"""
        import os, random, resource, signal, time, torch, anyrnn
        torch.set_num_threads(1)
        path, rnn = {str(tmp_path / "state")!r}, anyrnn.Stateful(torch.nn.GRUCell(1, 256))

        def save(number):
            rnn.set_state(range(4000), torch.full((4000, 256), float(number)))
            rnn.save(path)

        def stored():
            rnn.load(path)
            (number,) = rnn.state().unique()
            return int(number)

        save(1)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            save(2)
        except OSError as error:
            assert "could not save the state to " + path in str(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert stored() == 1 and os.listdir(os.path.dirname(path)) == ["state"]

        random.seed(0)
        for _ in range(25):
            number = stored()
            if not (child := os.fork()):
                for later in range(number + 1, number + 1000):
                    save(later)
                os._exit(1)
            time.sleep(random.uniform(0.01, 0.08))
            os.kill(child, signal.SIGKILL)
            print(os.WTERMSIG(os.waitpid(child, 0)[1]))
            assert stored() >= number
        save(0)
    """)
    assert killed.split() == [str(int(signal.SIGKILL))] * 25
    assert os.listdir(tmp_path) == ["state"]


class Summing(nn.Module):
    """Says nothing of its state until it has run."""

    def __init__(self, copies):
        super().__init__()
        self.copies, self.gain = copies, nn.Parameter(torch.ones(2))

    def forward(self, x, total=None):
        step = (x * self.gain).double()[:, None].expand(-1, self.copies, -1)
        return step.clone() if total is None else total + step


def test_a_cell_without_initial_state_keeps_its_precision_and_refuses_another_shape():
    rnn, fresh, other = (anyrnn.Stateful(Summing(copies)) for copies in (3, 3, 4))
    for of in (rnn, other):
        of.step(torch.randn(5, 2))
    with pytest.raises(ValueError, match="another cell"):
        rnn.restore(other.snapshot())
    fresh.restore(rnn.snapshot())
    assert torch.equal(fresh.step(torch.ones(5, 2)), rnn.step(torch.ones(5, 2)))


@pytest.mark.parametrize("atomically", [True, False])
def test_a_file_that_changes_at_any_moment_of_a_load(saved, atomically):
    """Another process saves to it, or begins to copy over it. Mapped memory would then end this one."""
    rnn, path = saved
    old = path.read_bytes()
    rnn.set_state([str(key) for key in range(3000)], torch.randn(3000, 3))
    rnn.save(path)
    large, outcomes = path.read_bytes(), set()

    def change(frame, event, _):
        if frame.f_code.co_filename == state_file.__file__ and next(moments) == moment:
            (target := path.with_name("draft") if atomically else path).write_bytes(old if atomically else b"")
            target.replace(path)

    for moment in itertools.count():
        path.write_bytes(large)
        moments = itertools.count()
        sys.setprofile(change)
        try:
            rnn.load(path)
            outcomes.add(len(rnn.keys()))
        except ValueError as error:
            outcomes.add("truncated" in str(error))
        finally:
            sys.setprofile(None)
        if next(moments) <= moment:
            break
    assert outcomes == {2 if atomically else True, 3003}


def test_a_pipe_is_neither_read_nor_replaced(saved, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe, because it is not a regular file"):
        saved[0].load(pipe)
    with pytest.raises(OSError, match="pipe: it is not a regular file"):
        saved[0].save(pipe)
    assert pipe.is_fifo()


@pytest.mark.parametrize("name", "bool uint8 int8 int16 int32 float16 bfloat16 float64 complex64".split())  # noqa: SIM905
def test_state_of_every_type_comes_back(name, tmp_path):
    rnn, fresh = (anyrnn.Stateful(Summing(1)) for _ in range(2))
    rnn.set_state([1, 2], state := (torch.rand(2, 3).mul(9).to(getattr(torch, name)), torch.zeros(2, 0)))
    rnn.save(tmp_path / "state")
    fresh.load(tmp_path / "state")
    assert same(fresh.state(), state)
    assert fresh.state()[0].dtype is state[0].dtype
