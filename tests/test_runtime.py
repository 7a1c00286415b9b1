"""Threads, processes, memory and the kernel cache."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cells import LayerNormLSTM, Nested, sequence
from oracle import compare, python, random_flags
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import cache, fringe, jit, launch, memory, runner, threads
from anyrnn._codegen.cpu.code import F32, Code, new_module
from anyrnn._codegen.cpu.target import host
from anyrnn._trace import cache as trace_cache


@pytest.fixture
def fresh(monkeypatch):
    """Nothing has been traced yet."""
    monkeypatch.setattr(trace_cache, "traces", trace_cache.TraceCache())


def training_step(cell, x, **options):
    y, _ = anyrnn.scan(cell, x, backend="fused", **options)
    return [y, *torch.autograd.grad(y.square().sum(), list(cell.parameters()))]


def test_results_repeat_exactly():
    cell, x, flags = LayerNormLSTM(7, 67), torch.randn(50, 37, 7), random_flags(50, 37)
    first = training_step(cell, x, **flags)
    for _ in range(5):
        assert all(map(torch.equal, training_step(cell, x, **flags), first))


def test_a_row_does_not_depend_on_its_neighbours():
    cell, x = LayerNormLSTM(7, 67), torch.randn(9, 13, 7)
    assert torch.equal(anyrnn.scan(cell, x)[0][:, 5], anyrnn.scan(cell, x[:, 5:6])[0][:, 0])


@pytest.mark.parametrize("lanes", [4, 16])
def test_other_vector_widths(lanes, monkeypatch, fresh):
    monkeypatch.setattr(runner, "host", lambda: host()._replace(lanes=lanes, registers=32))
    for cell in (LayerNormLSTM(7, 19), Nested(7, 67)):
        compare(cell, sequence(cell, 9, 11, 7), **random_flags(9, 11))


def test_a_scan_in_many_launches(monkeypatch, fresh):
    monkeypatch.setattr(launch, "WORK_PER_LAUNCH", 1)
    compare(nn.GRUCell(7, 19), torch.randn(30, 110, 7), **random_flags(30, 110))


def test_ctrl_c_stops_a_long_scan(monkeypatch, fresh, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(launch, "WORK_PER_LAUNCH", 1)
    cell, launches, call = nn.GRUCell(7, 19), [], threads.Task.__call__

    def interrupted(*args):
        launches.append(call(*args))
        if len(launches) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(threads.Task, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        anyrnn.scan(cell, torch.randn(5000, 4, 7))
    assert len(launches) == 3
    compare(cell, torch.randn(5, 4, 7))


def test_threads_compile_and_run_at_once(fresh, monkeypatch):
    monkeypatch.setattr(memory, "MAX_KEPT_BYTES", 1 << 20)
    monkeypatch.setattr(memory, "_kept", [])
    cells, x = [nn.GRUCell(3, 20 + index % 2) for index in range(4)], torch.randn(30, 9, 3)
    barrier = threading.Barrier(len(cells))

    def work(cell):
        barrier.wait()
        return [training_step(cell, x) for _ in range(5)][-1]

    with ThreadPoolExecutor(len(cells)) as pool:
        for cell, found in zip(cells, list(pool.map(work, cells))):
            assert all(map(torch.equal, found, training_step(cell, x)))


def test_a_graph_keeps_its_kernels(fresh):
    cell, x = nn.GRUCell(3, 23), torch.randn(5, 2, 3)
    expected = training_step(cell, x)[1:]
    loss = anyrnn.scan(cell, x)[0].square().sum()
    trace_cache.traces.clear()
    gc.collect()
    assert all(map(torch.equal, torch.autograd.grad(loss, list(cell.parameters())), expected))


def test_a_thread_limit_loses_no_rows():
    program = """
        import torch, oracle
        torch.manual_seed(0)
        torch.set_num_threads(2)
        oracle.compare(torch.nn.LSTMCell(64, 64), torch.randn(20, 8, 64))
        print("same")
    """
    assert python(program, os.environ | {"OMP_THREAD_LIMIT": "1"}) == "same\n"


def test_a_forked_process_does_not_hang():
    program = """
        import os, signal, torch, anyrnn
        torch.set_num_threads(2)
        cell, x = torch.nn.LSTMCell(64, 64), torch.randn(20, 8, 64)
        expected = anyrnn.scan(cell, x)[0]
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if torch.equal(anyrnn.scan(cell, x)[0], expected) else 1)
        print(os.wait()[1])
    """
    assert python(program) == "0\n"


def test_a_missing_symbol_is_refused():
    module = new_module()
    code = Code(module, "uses_it", [])
    code.call("no_such_functionf", F32)
    code.finish()
    with pytest.raises(anyrnn.NotFusable, match="no_such_functionf"):
        jit.load(module, host())


def test_padding_and_no_grad_take_no_memory(monkeypatch):
    sizes, allocate = [], memory.allocate
    monkeypatch.setattr(memory, "MAX_SPARE_BYTES", 0)  # or the results would come that way too
    monkeypatch.setattr(memory, "allocate", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))

    def allocated(steps, length):
        sizes.clear()
        anyrnn.scan(cell, torch.zeros(steps, 4, 7), lengths=[length] * 4)
        return sum(sizes)

    cell = nn.LSTMCell(7, 16)
    assert allocated(4096, 64) == allocated(64, 64) < allocated(4096, 4096)
    with torch.no_grad():
        assert allocated(4096, 4096) == allocated(1024, 1024)


def test_the_tape_is_freed_by_backward():
    y, _ = anyrnn.scan(nn.LSTMCell(7, 16), torch.zeros(4, 2, 7))
    y.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Runs a new cell as a new process would, and says how many modules had to be compiled."""
    monkeypatch.setenv("ANYRNN_CACHE_DIR", str(tmp_path / "cache"))
    compiled, compile_object = [], jit.compile_object
    monkeypatch.setattr(jit, "compile_object", lambda *args: compiled.append(1) or compile_object(*args))
    jit._library(host())

    def run(cell):
        monkeypatch.setattr(trace_cache, "traces", trace_cache.TraceCache())
        monkeypatch.setattr(jit, "_loaded", {})
        compiled.clear()
        compare(cell, torch.randn(3, 2, 3))
        return len(compiled)

    return run


def test_object_code_is_cached_by_its_text(compiles):
    assert [compiles(nn.RNNCell(3, 4, nonlinearity=name)) for name in ("tanh", "tanh", "relu")] == [2, 0, 2]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:99] + bytes(9) + data[108:] + b"x"]
)
def test_a_damaged_cache_is_mended(compiles, tmp_path, damage):
    compiles(nn.RNNCell(3, 4))
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [compiles(nn.RNNCell(3, 4)) for _ in range(2)] == [2, 0]


def test_a_cache_that_cannot_be_written(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert [compiles(nn.RNNCell(3, 4)) for _ in range(2)] == [2, 2]


def test_the_cache_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYRNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_FILES", 8)
    for number in range(30):
        cache.write(str(number), b"code")
    assert 0 < len(list(tmp_path.iterdir())) <= 8


def test_another_process_finds_the_cache(tmp_path):
    program = """
        import torch, cells, oracle
        torch.manual_seed(0)
        cell = cells.Nested(3, 4)
        oracle.compare(cell, cells.sequence(cell, 3, 2, 3))
    """
    listings = []
    for seed in "12":
        python(program, os.environ | {"ANYRNN_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed})
        listings.append({path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()})
    assert listings[0] == listings[1] != {}


@pytest.mark.parametrize(("lanes", "hidden"), [(4, 17), (8, 33), (8, 66), (8, 99), (16, 65), (16, 195)])
def test_widths_just_over_whole_vectors(lanes, hidden, monkeypatch, fresh):
    monkeypatch.setattr(runner, "host", lambda: host()._replace(lanes=lanes))
    cell, x = nn.GRUCell(hidden + 8 * (lanes == 8), hidden), torch.randn(5, 7, hidden + 8 * (lanes == 8))
    code = anyrnn.explain(cell, x).code
    assert all(f"{routine}_{hidden % lanes}" in code for routine in (fringe.PRODUCT, fringe.ADD_OUTER))
    compare(cell, x, **random_flags(5, 7))


def test_a_tapes_memory_is_reused_only_once_nothing_holds_it():
    first = memory.allocate(5 << 20)
    address, view = first.data_ptr(), first[64:]
    del first
    second = memory.allocate(5 << 20)
    assert second.data_ptr() != address
    del view
    assert memory.allocate(5 << 20).data_ptr() == address
