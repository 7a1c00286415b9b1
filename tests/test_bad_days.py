"""Crowds of threads and processes, a hostile cache, interruptions, and long runs. Set LONG=1 for the full sizes."""

import contextlib
import inspect
import itertools
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import soak
import torch
from cells import Elman, LayerNormLSTM
from llvmlite.binding import ffi
from oracle import assert_close, compare, python, random_flags, scan
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import cache, jit, launch, memory, threads
from anyrnn._codegen.cpu.code import Code, new_module
from anyrnn._codegen.cpu.target import host
from anyrnn._trace import cache as trace_cache

LONG = bool(os.environ.get("LONG"))
long = pytest.mark.skipif(not LONG, reason="make test-long runs it")


def test_eight_threads_make_a_processs_first_calls(tmp_path):
    program = """
        import faulthandler, sys, threading, torch, anyrnn, cells, oracle
        from concurrent.futures import ThreadPoolExecutor
        faulthandler.enable()
        sys.setswitchinterval(1e-4)
        barrier = threading.Barrier(8)

        def work(number):
            width, x = 17 + number % 4, torch.randn(9, 11, 3)
            staged = number % 4 == 3
            # The threads draw in any order, so every draw must pass. A saturated tanh would not, in any float32 loop.
            cell = cells.Elman(3, width, (lambda z: (z * z.sin() + 1).logcumsumexp(1) / 4) if staged else None)
            barrier.wait()
            for _ in range(3):
                options = {"backend": "auto" if staged else "fused", "floor": 0.1}
                y, _ = oracle.compare(cell, x, **options)
                oracle.compare(cell, x, starts=torch.rand(9, 11) < 0.2, **options)
            if number < 2:
                rnn = anyrnn.Stateful(anyrnn.freeze(cell))
                oracle.assert_close(torch.stack([rnn.step(step, keys=range(11)) for step in x]), y)
            return torch.is_grad_enabled()

        with ThreadPoolExecutor(8) as pool:
            print(sum(pool.map(work, range(8))))
    """
    assert python(program, os.environ | {"ANYRNN_CACHE_DIR": str(tmp_path)}) == "8\n"


def test_two_processes_fill_the_cache_together_and_a_fork_meets_a_compile(tmp_path):
    program = """
        import multiprocessing, os, signal, threading, time, torch, anyrnn, oracle
        from llvmlite.binding import ffi
        from anyrnn._codegen.cpu import cache
        from anyrnn._codegen.cpu import jit
        torch.set_num_threads(1)
        anyrnn.scan(torch.nn.RNNCell(1, 1), torch.randn(1, 1, 1))
        context = multiprocessing.get_context("fork")
        barrier, compile_object, compiling = context.Barrier(2), jit.compile_object, threading.Event()

        def in_step(*arguments):
            code = compile_object(*arguments)
            barrier.wait()
            return code

        def fill():
            signal.alarm(100)
            jit.compile_object = in_step
            oracle.compare(torch.nn.RNNCell(3, 5), torch.randn(4, 2, 3))
            # Each reads what the other is writing and evicting.
            os.environ["ANYRNN_CACHE_DIR"] += "/small"
            cache.MAX_FILES = 8
            for number in range(300):
                cache.write(str(number % 13), bytes([number % 13]) * 50_000)
                assert cache.read(str(number % 7)) in (None, bytes([number % 7]) * 50_000)

        def as_if_compiling():
            with jit._lock, ffi.lib._lock:
                compiling.set()
                time.sleep(0.2)

        threading.Thread(target=as_if_compiling).start()
        compiling.wait()
        children = [context.Process(target=fill) for _ in range(2)]
        for act in (context.Process.start, context.Process.join):
            list(map(act, children))
        jit.compile_object = None
        oracle.compare(torch.nn.RNNCell(3, 5), torch.randn(4, 2, 3))
        print([child.exitcode for child in children])
    """
    assert python(program, os.environ | {"ANYRNN_CACHE_DIR": str(tmp_path)}) == "[0, 0]\n"
    assert not list(tmp_path.rglob("*partial*"))


@contextlib.contextmanager
def read_only(folder):
    """Permissions do not bind root, so it acts as another user."""
    user = os.geteuid()
    folder.chmod(0o555)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o755)


@contextlib.contextmanager
def full(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("trouble", [read_only, full])
def test_a_cache_that_takes_no_more(trouble, monkeypatch):
    write, tried = cache.write, []

    def troubled(key, code):
        with trouble(Path(folder)):
            tried.append(write(key, code))

    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("ANYRNN_CACHE_DIR", folder)
        cache.write("earlier", b"code")
        monkeypatch.setattr(cache, "write", troubled)
        monkeypatch.setattr(trace_cache, "traces", trace_cache.TraceCache())
        monkeypatch.setattr(jit, "_loaded", {})
        compare(nn.RNNCell(3, 4), torch.randn(3, 2, 3))
        assert tried
        assert (os.listdir(folder), cache.read("earlier")) == (["earlier.kernel"], b"code")


def test_the_cache_gives_no_other_keys_code_and_clears_up_after_a_kill(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYRNN_CACHE_DIR", str(tmp_path))
    cache.write("one", b"code")
    (tmp_path / "one.kernel").rename(tmp_path / "other.kernel")
    assert cache.read("other") is None
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        cache.write("killed", b"code")
    (left,) = tmp_path.glob("*partial*")
    os.utime(left, (0, 0))
    (tmp_path / "download.partial").write_text("not ours")
    monkeypatch.setattr(cache, "MAX_FILES", 4)
    for key in "abc":
        cache.write(key, b"code")
    assert [path.name for path in tmp_path.glob("*partial*")] == ["download.partial"]


@pytest.mark.parametrize(("forward", "backward"), [(1, 1), (7, 1), (1, 7), (7, 3)])
def test_any_number_of_threads_even_if_it_changes_before_backward(forward, backward, thread_count):
    cell, x, flags = nn.GRUCell(7, 19), torch.randn(9, 11, 7), random_flags(9, 11)
    thread_count(forward)
    compare(cell, x, **flags)
    results = [anyrnn.scan(cell, x, backend=backend, **flags)[0] for backend in ("fused", "reference")]
    thread_count(backward)
    upstream = torch.randn(9, 11, 19)
    for pair in zip(*[torch.autograd.grad(y, cell.parameters(), upstream) for y in results]):
        assert_close(*pair)


def test_a_torch_that_lends_no_threads(monkeypatch):
    monkeypatch.setattr(threads, "_parallel_for", lambda: None)
    compare(nn.GRUCell(7, 19), torch.randn(9, 11, 7), **random_flags(9, 11))


@contextlib.contextmanager
def interrupted(at):
    """Ctrl-C arrives as the package enters its `at`-th function. Gives the counter of those."""
    entered, package = itertools.count(), os.path.dirname(anyrnn.__file__)

    def watch(frame, event, _):
        code = frame.f_code
        # No Python code survives an interruption of its own cleaning up.
        cleans_up = code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__exit__", "__del__")
        if code.co_filename.startswith(package) and not cleans_up and next(entered) == at:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        yield entered
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("first_call", [True, False])
def test_ctrl_c_at_any_moment_leaves_all_in_order(first_call, monkeypatch):
    monkeypatch.setattr(launch, "WORK_PER_LAUNCH", 1)
    monkeypatch.setattr(memory, "MAX_KEPT_BYTES", 1 << 20)
    monkeypatch.setattr(memory, "_kept", [])
    monkeypatch.setattr(trace_cache, "traces", trace_cache.TraceCache())
    cell, x, choose = Elman(3, 5), torch.randn(300, 2, 3), random.Random(0)

    def train(at):
        if first_call:
            trace_cache.traces.clear()
        with interrupted(at) as entered:
            torch.autograd.grad(anyrnn.scan(cell, x, backend="fused")[0].sum(), cell.parameters())
        return next(entered)

    total = min(train(-1), train(-1))
    count = 200 if LONG else 5 if first_call else 25
    # Most functions are entered while code is written, so the trace before it gets as many interruptions.
    for at in [choose.randrange(total // choose.choice([1, 20]) if first_call else total) for _ in range(count)]:
        with pytest.raises(KeyboardInterrupt):
            train(at)
        assert torch.is_grad_enabled()
        compare(cell, x[:4])


@long
@pytest.mark.parametrize("backend", ["fused", "staged"])
@pytest.mark.parametrize("sweep", ["forward", "backward"])
def test_a_real_signal_stops_a_scan_of_many_seconds(backend, sweep, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    cell, x, sent = LayerNormLSTM(8, 1024), torch.randn(3000, 8, 8), []
    scan(cell, x[:9], backend=backend)[0].sum().backward()
    loss = scan(cell, x, backend=backend)[0].sum() if sweep == "backward" else None
    threading.Timer(0.5, lambda: (sent.append(time.monotonic()), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        scan(cell, x, backend=backend) if loss is None else loss.backward()
    print(f"{backend} {sweep} stopped {time.monotonic() - sent[0]:.2f} s after the signal")
    compare(cell, x[:3, :2], backend=backend, tolerance=1e-4)


def test_calls_of_changing_sizes_keep_memory_level():
    program = f"import soak; print(*soak.soak(soak.calls, {100_000 if LONG else 500}))"
    readings = [float(reading) for reading in python(program, timeout=3600).split()]
    print("MB:", readings)
    assert max(readings[5:]) - readings[4] < 2


def test_dead_cells_are_forgotten_with_their_machine_code(monkeypatch):
    for name, value in {
        "traces": trace_cache.TraceCache(),
        "_notes": {},
        "MAX_STEPS": 2,
        "MAX_VARIANTS": 1,
    }.items():
        monkeypatch.setattr(trace_cache, name, value)
    turns, counts = soak.cells(random.Random(0)), []
    for _ in range(2):
        list(itertools.islice(turns, 4))
        soak.resident_megabytes()
        counts.append((len(jit._loaded), len(trace_cache._notes)))
    assert counts[1][0] <= counts[0][0]
    assert counts[1][1] == 0


@long
def test_a_thousand_short_lived_cells_keep_memory_level():
    readings = [
        float(reading) for reading in python("import soak; print(*soak.soak(soak.cells, 1000))", timeout=7200).split()
    ]
    print("MB:", readings)
    assert max(readings[5:]) < 1.02 * readings[4]


def test_a_compile_frees_its_passes(monkeypatch):
    freed, free = [], ffi.lib.LLVMPY_DisposeNewModulePassManger
    monkeypatch.setitem(ffi.lib._fntab, "LLVMPY_DisposeNewModulePassManger", lambda it: freed.append(free(it)))
    Code(module := new_module(), "nothing", []).finish()
    jit.compile_object(str(module), host())
    assert len(freed) == 1
