"""Stateful as a module: its methods, its errors, and its life among threads, copies and devices."""

import asyncio
import copy
import enum
import gc
import pickle
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cells import Elman, Memory, Nested, sequence
from oracle import assert_close, tensors
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyrnn
from anyrnn._state import columns


def same(left, right):
    return all(torch.equal(a, b) for a, b in zip(tensors(left), tensors(right), strict=True))


def contents(rnn):
    return rnn.snapshot()["tensors"]


@pytest.fixture
def rnn():
    rnn = anyrnn.Stateful(nn.LSTMCell(3, 5), history=2)
    rnn(torch.randn(4, 2, 3))
    return rnn


X, CHUNK = torch.ones(2, 3), torch.ones(4, 2, 3)
BAD_CALLS = [
    (lambda rnn: rnn(torch.ones(4, 3, 3)), ValueError, "x must have 2 rows, like the earlier calls without keys"),
    (lambda rnn: rnn.step(torch.ones(3, 3)), ValueError, "x must have 2 events"),
    (lambda rnn: rnn(CHUNK, keys=[7, 7]), ValueError, r"keys\[0\] and keys\[1\] are both 7"),
    (lambda rnn: rnn(CHUNK, keys=[7]), ValueError, "one entry for each of the 2 rows"),
    (lambda rnn: rnn(CHUNK, keys=[8, 9], lengths=[5, 1]), ValueError, "lengths must lie"),
    (lambda rnn: rnn.step(X, starts=[1]), ValueError, r"starts must have shape \[2\]"),
    (lambda rnn: rnn.step(X, starts=[1, 2]), ValueError, r"starts\[1\] is 2"),
    (lambda rnn: rnn.step(X, update="no"), TypeError, "update must be True or False"),
    (lambda rnn: rnn.step(torch.tensor(1.0)), ValueError, r"x must be \[N, ...\]"),
    (lambda rnn: rnn.step(torch.ones(2, 4), keys=[8, 9]), ValueError, r"must stay \(float32\[N, 3\], None\)"),
    (lambda rnn: rnn.step(X.to("meta")), ValueError, "x is on meta"),
    (lambda rnn: rnn.step(X, keys=["a", "b"]), TypeError, "must be integers, the kind that was used first"),
    (lambda rnn: rnn.set_state([8], torch.ones(1, 5)), ValueError, r"state must be \(float32\[N, 5\], float32"),
    (lambda rnn: rnn.set_state([8, 8], (torch.ones(2, 5),) * 2), ValueError, "distinct"),
    (lambda rnn: rnn.set_state([8], (torch.ones(2, 5),) * 2), ValueError, "for the 1 keys"),
    (lambda rnn: rnn.forget(None), ValueError, "keys must be"),
    (lambda rnn: rnn.forget_idle(-1), ValueError, "seconds must be 0 or more"),
    (lambda rnn: rnn.forget_idle("1h"), TypeError, "seconds must be a number"),
    (lambda rnn: rnn.restore({"cell.weight": X}), ValueError, "not state that anyrnn saved"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_a_bad_call_names_its_cause_and_changes_nothing(rnn, call, error, message):
    before = contents(rnn)
    with pytest.raises(error, match=message):
        call(rnn)
    assert same(contents(rnn), before)


@pytest.mark.parametrize("options", [{"history": -1}, {"history": 1.5}, {"history": True}, {"backend": "fast"}])
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        anyrnn.Stateful(nn.GRUCell(3, 5), **options)


def test_a_cell_that_raises_changes_nothing_not_even_the_kind_of_keys():
    class Fussy(Elman):
        def forward(self, x, h):
            if (x > 5).any():
                raise KeyError("too large")
            return super().forward(x, h)

    rnn = anyrnn.Stateful(Fussy(), history=3, backend="reference")
    late = torch.tensor([[1.0] * 3, [9.0] * 3])
    with pytest.raises(KeyError):
        rnn.step(late, keys=["a", "a"])
    rnn.step(X, keys=[1, 2])
    before = contents(rnn)
    with pytest.raises(KeyError):
        rnn.step(late.repeat(2, 1), keys=[1, 1, 3, 3])
    assert same(contents(rnn), before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("reads", [False, True])
def test_a_signal_while_storing_finds_and_leaves_the_table_whole(rnn, monkeypatch, error, reads):
    twin, put, interrupts, seen = copy.deepcopy(rnn), columns.Columns.put, [error()], []
    table = rnn._table

    def interrupted(self, rows, leaves):
        if self is table.state and interrupts:
            put(self, rows, leaves[:1])
            interrupt = interrupts.pop()
            seen.append(reads and rnn.state())
            raise interrupt
        put(self, rows, leaves)

    monkeypatch.setattr(columns.Columns, "put", interrupted)
    with pytest.raises(error):
        rnn.step(X, keys=[1, 9])
    twin.step(X, keys=[1, 9])
    assert not reads or same(seen[0], twin.state())
    assert same([rnn.keys(), rnn.state()], [twin.keys(), twin.state()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_call_during_backward_is_refused(reentrant):
    rnn = anyrnn.Stateful(nn.GRUCell(3, 5))
    y = checkpoint(rnn, CHUNK.clone().requires_grad_(), use_reentrant=reentrant)
    before = contents(rnn)
    with pytest.raises(RuntimeError, match=r"during backward.*scan\(memory=\)"):
        y.sum().backward()
    assert same(contents(rnn), before)


def test_stored_state_aliases_nothing():
    rnn, x, keys = anyrnn.Stateful(nn.GRUCell(3, 5), history=None), X.clone(), torch.tensor([4, 2])
    given = torch.ones(1, 5)
    rnn.set_state([6], given)
    y = rnn.step(x, keys=keys)
    before = copy.deepcopy(contents(rnn))
    for tensor in (x, keys, y.detach(), given, rnn.state(), rnn.keys(), *contents(rnn).values()):
        tensor.zero_()
    assert same(contents(rnn), before)
    assert list(rnn.state_dict()) == [f"cell.{name}" for name in rnn.cell.state_dict()]
    assert not list(rnn.buffers())


def test_unknown_keys_have_the_initial_state_and_are_not_stored():
    cell = Nested(3, 5)
    rnn = anyrnn.Stateful(cell)
    assert same(rnn.state(["a", "b"]), cell.initial_state(2))
    assert not any(leaf.requires_grad for leaf in tensors(rnn.state(["a"])))
    rnn.step({"signal": X, "hold": torch.zeros(2).bool()}, keys=["a", "b"], update=False)
    assert len(rnn.keys()) == 0
    assert same(anyrnn.Stateful(nn.LSTMCell(3, 5)).state([1]), (torch.zeros(1, 5),) * 2)


def test_state_of_a_cell_that_cannot_say_it():
    class Needy(nn.Module):
        def forward(self, x, h):
            return h + x

    rnn = anyrnn.Stateful(Needy())
    with pytest.raises(ValueError, match="no known shape before the first call"):
        rnn.state([1])
    with pytest.raises(ValueError, match="initial_state"):
        rnn.step(X)
    rnn.set_state(None, 2 * X)
    assert rnn.step(X, starts=[False, True])[:, 0].tolist() == [3, 1]


def test_set_state_in_another_order_of_dict_keys():
    class Two(nn.Module):
        def forward(self, x, state=None):
            state = state or {"sum": torch.zeros_like(x), "last": torch.zeros_like(x)}
            return state["last"], {"sum": state["sum"] + x, "last": x}

    rnn, last = anyrnn.Stateful(Two()), (7 * X).requires_grad_()
    with rnn.connected():
        rnn.set_state(None, {"last": last, "sum": X})
        assert torch.equal(torch.autograd.grad(y := rnn.step(X), last, X)[0], X)
    assert (y[0, 0], rnn.state()["sum"][0, 0]) == (7, 2)


def test_a_state_that_changes_dtype_is_not_rounded():
    class Summing(nn.Module):
        def initial_state(self, n):
            return torch.zeros(n, 3, dtype=torch.long)

        def forward(self, x, total):
            return total + x

    with pytest.raises(TypeError, match=r"turns state from torch\.int64 into torch\.float32"):
        anyrnn.Stateful(Summing(), backend="reference").step(X)


def test_rows_keep_their_order_when_slots_are_reused():
    rnn, x = anyrnn.Stateful(nn.GRUCell(3, 5)), torch.randn(4, 3)
    rnn.step(x)
    rnn.forget([0, 2])
    rnn.step(x[:1], keys=[2])
    y = rnn.step(x)
    assert rnn.keys().tolist() == [0, 1, 2, 3]
    assert torch.equal(rnn.state(), y)
    rnn.clear()
    assert rnn.step(x[:3]).shape == (3, 5)


@pytest.mark.parametrize("frozen", [False, True])
def test_forget_idle(frozen, monkeypatch):
    cell, now = nn.GRUCell(3, 5), time.time()
    rnn = anyrnn.Stateful(anyrnn.freeze(cell) if frozen else cell)
    for later, keys in [(0, "ab"), (0, "cd"), (10, "bc"), (10, "bc"), (20, "bd")]:
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        rnn.step(X, keys=list(keys))
    rnn.step(X, keys=["a", "c"], update=False)
    rnn.forget_idle(15)
    assert rnn.keys() == ["b", "c", "d"]
    rnn.forget_idle(5)
    assert rnn.keys() == ["b", "d"]
    rnn.forget_idle(0)
    assert rnn.keys() == []


@pytest.mark.parametrize("kind", [lambda n: n * 7919, lambda n: (n % 5, n // 5), str])
@torch.no_grad()
def test_many_keys_come_and_go_in_the_same_memory(kind):
    rnn, model, order = anyrnn.Stateful(nn.GRUCell(1, 300)), {}, random.Random(0)
    for _ in range(40):
        numbers = order.sample(range(4000), 500)
        rnn.set_state(list(map(kind, numbers)), torch.tensor(numbers).float()[:, None].expand(-1, 300))
        model.update(dict.fromkeys(numbers))
        gone = order.sample(range(4000), 300)
        rnn.forget(list(map(kind, gone + gone)))
        model = {number: None for number in model if number not in set(gone)}
    expected = [number if number in model else 0 for number in range(4000)]
    assert rnn.state(list(map(kind, range(4000))))[:, -1].tolist() == expected
    assert len(rnn.keys()) == len(model)
    assert rnn._table.end <= 4000


def test_a_large_table_grows_while_a_view_of_it_is_alive():
    rnn, state = anyrnn.Stateful(nn.GRUCell(1, 1024)), torch.randn(6000, 1024)
    rnn.set_state(range(600), state[:600])
    view = rnn._table.state.tensors[0][:600]
    rnn.set_state(range(600, 3000), state[600:3000])
    rnn.set_state(range(3000, 6000), state[3000:])
    assert torch.equal(rnn.state(), state)
    assert torch.equal(view, state[:600])


def test_connected_lets_go_of_its_graph():
    rnn, x = anyrnn.Stateful(nn.GRUCell(3, 5)), X.clone().requires_grad_()
    with rnn.connected():
        rnn.step(x)
        with rnn.connected():
            rnn.step(X)
        assert torch.autograd.grad(rnn.state().sum(), x)[0].any()
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
    assert not rnn.state().requires_grad


def test_scratch(rnn):
    before = contents(rnn)

    def validate():
        with rnn.scratch():
            assert len(rnn.keys()) == 0
            rnn.step(torch.ones(1, 3), keys=["other kind"])
            with rnn.scratch():
                rnn(torch.ones(2, 7, 3))
            assert rnn.keys() == ["other kind"]
            raise KeyError

    with pytest.raises(KeyError):
        validate()
    assert same(contents(rnn), before)


def test_scratch_never_takes_the_real_tables_place(rnn, tmp_path):
    before, path = contents(rnn), tmp_path / "state"
    rnn.save(path)
    saved = path.read_bytes()
    with rnn.scratch(), ThreadPoolExecutor(1) as pool:
        rnn.step(X, keys=["a", "b"])
        for call in (rnn.snapshot, lambda: rnn.save(path)):
            with pytest.raises(RuntimeError, match=r"inside scratch\(\).*after the block"):
                call()
        copies = [copy.copy(rnn), copy.deepcopy(rnn), pickle.loads(pickle.dumps(rnn))]
        assert all(same(contents(twin), before) for twin in copies)
        assert same(pool.submit(contents, rnn).result(), before)
        rnn.load(path)  # validation may go on from the real state
        assert same(rnn.state(), copies[0].state())
    assert path.read_bytes() == saved and list(tmp_path.iterdir()) == [path]
    assert same(contents(rnn), before)


def test_another_threads_calls_are_not_lost_in_scratch_nor_hidden_by_connected():
    rnn, twin = (anyrnn.Stateful(cell) for cell in [nn.GRUCell(3, 5)] * 2)
    with ThreadPoolExecutor(1) as pool:
        with rnn.scratch():
            pool.submit(rnn.step, X).result()
        with rnn.connected():
            rnn.step(X)
            pool.submit(rnn.step, X).result()
            y = rnn.step(X)
    assert torch.equal(y, twin(CHUNK)[-1])


@pytest.mark.parametrize("frozen", [False, True])
def test_threads_lose_no_event(frozen):
    class Counting(nn.Module):
        def initial_state(self, n):
            return torch.zeros(n, 3)

        def forward(self, x, total):
            return total + x

    rnn, barrier = anyrnn.Stateful(anyrnn.freeze(Counting()) if frozen else Counting()), threading.Barrier(4)

    def work(thread):
        barrier.wait()
        for n in range(150):
            rnn.step(X, keys=[-1, 1000 * thread + n // 5])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sorted(rnn.state()[:, 0].tolist()) == [5] * 120 + [600]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda rnn: pickle.loads(pickle.dumps(rnn))])
def test_copies_carry_state_and_history(duplicate):
    rnn = anyrnn.Stateful(Nested(3, 5), history=4)
    x = sequence(rnn.cell, 3, 2, 3)
    with rnn.connected():
        rnn(x, keys=["a", "b"])
        twin = duplicate(rnn)
    assert isinstance(twin.state()["memory"], Memory)
    grads = [torch.autograd.grad(of(x, keys=["b", "a"])["read"].sum(), of.parameters()) for of in (rnn, twin)]
    assert same(*grads)
    assert same(rnn.state(), twin.state())


def test_to_converts_state_and_history(rnn):
    twin = copy.deepcopy(rnn)
    with twin.scratch():
        nn.Sequential(twin).double()
    assert twin.state()[0].dtype is torch.float64
    grads = [torch.autograd.grad(of.step(x).sum(), of.parameters()) for of, x in ((rnn, X), (twin, X.double()))]
    list(map(assert_close, *grads))
    assert twin.to("meta").state()[1].is_meta


def test_inference_mode_then_training():
    rnn = anyrnn.Stateful(nn.GRUCell(3, 5), history=2)
    with torch.inference_mode():
        rnn.step(X)
    rnn.step(X)
    rnn.step(X).sum().backward()
    assert rnn.cell.weight_hh.grad.any()


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_autocast_keeps_the_table_in_full_precision():
    rnn = anyrnn.Stateful(nn.RNNCell(3, 5), history=2)
    with torch.autocast("cpu"):
        rnn.step(X)
        rnn.step(X).sum().backward()
    assert rnn.state().dtype is rnn.step(X).dtype is torch.float32


def test_under_torch_compile(rnn):
    twin = copy.deepcopy(rnn)
    model = torch.compile(lambda x: rnn(x.sin())[-1] + rnn.step(x[0]), backend="eager")
    for _ in range(2):
        assert torch.equal(model(CHUNK), twin(CHUNK.sin())[-1] + twin.step(CHUNK[0]))


def test_a_learned_initial_state_is_always_in_the_graph():
    rnn = anyrnn.Stateful(Nested(3, 5))
    for _ in range(2):
        (grad,) = torch.autograd.grad(rnn(sequence(rnn.cell, 3, 2, 3))["read"].sum(), rnn.cell.h0)
    assert not grad.any()


def test_empty_calls(rnn):
    before = rnn.state()
    assert rnn.step(torch.ones(0, 3), keys=[]).shape == (0, 5)
    assert rnn(torch.ones(0, 2, 3)).shape == (0, 2, 5)
    rnn.forget([])
    assert rnn.state([])[0].shape == (0, 5)
    assert same(rnn.state(), before)


def test_a_task_that_outlives_scratch_uses_the_real_table():
    rnn = anyrnn.Stateful(nn.GRUCell(3, 5))

    async def later():
        rnn.step(X, keys=[4, 2])

    async def main():
        with rnn.scratch():
            task = asyncio.create_task(later())
        await task

    asyncio.run(main())
    assert rnn.keys().tolist() == [4, 2]


def test_detach_inside_connected_frees_the_graph():
    rnn, x = anyrnn.Stateful(nn.GRUCell(3, 5)), X.clone().requires_grad_()
    alive = weakref.ref(x)
    with rnn.connected():
        rnn.step(x)
        del x
        rnn.detach([0])
        assert alive() is not None
        rnn.detach([1])
        assert alive() is None


@pytest.mark.parametrize("calls", [1, 30])
def test_detach_cuts_every_key(calls):
    rnn = anyrnn.Stateful(nn.GRUCell(3, 5), history=3)
    rnn.set_state(range(100), torch.zeros(100, 5))
    for _ in range(2):
        for key in range(calls):
            rnn.step(X, keys=[key, 99])
        assert contents(rnn)["history.counts"].any()
        rnn.detach()
        assert not contents(rnn)["history.counts"].any()


def test_deepcopy_keeps_the_users_classes():
    class Part(enum.Enum):
        SLOW = 1

    class Needy(nn.Module):
        def forward(self, x, state):
            return {Part.SLOW: state[Part.SLOW]._replace(h=x)}

    rnn = anyrnn.Stateful(Needy(), backend="reference")
    rnn.set_state(None, {Part.SLOW: Memory(X, X)})
    assert type(copy.deepcopy(rnn).state()[Part.SLOW]) is Memory


@pytest.mark.filterwarnings("ignore:anyrnn runs", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda cell: cell, anyrnn.freeze])
def test_a_torchscript_cell(wrap):
    cell = nn.GRUCell(3, 5)
    assert_close(anyrnn.Stateful(wrap(torch.jit.script(cell)))(CHUNK), anyrnn.scan(cell, CHUNK)[0])
