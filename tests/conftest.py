import collections
import gc
import itertools
import os
import zlib

# Test processes run side by side, and a thread that spins while it waits would take another's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Torch's compiler makes more checks where this is set, as it is on users' CI services.
os.environ.setdefault("CI", "true")

import gpu
import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils.data import DataLoader

from anyrnn._codegen.cpu import launch, memory, plan, runner
from anyrnn._compiler import pipeline
from anyrnn._run import lookup
from anyrnn._trace import cache as trace_cache

if not torch.cuda.is_available():  # read when triton is first imported
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.manual_seed(0)  # for what test modules make when they are imported


# Triton's interpreter is slow. Of the cases that a test shares with the other backends, it takes one in so many.
TRITON_SHARE = 4
collect_ignore_glob = [] if gpu.HAS_TRITON else ["test_gpu_*"]


def pytest_addoption(parser):
    parser.addoption("--all-on-triton", action="store_true", help="run every shared case on the GPU kernels too")


def pytest_collection_modifyitems(config, items):
    turns = collections.defaultdict(itertools.count)

    def is_left_out(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        names = [value for value in params.values() if isinstance(value, str)]
        shared = "triton" in names and not item.path.name.startswith("test_gpu")
        return shared and (not gpu.HAS_TRITON or next(turns[item.path, item.originalname]) % TRITON_SHARE)

    if not config.getoption("--all-on-triton"):
        items[:] = itertools.filterfalse(is_left_out, items)
    if not os.environ.get("LONG"):
        cases = collections.defaultdict(itertools.count)
        items[:] = [
            item for item in items if not (item.get_closest_marker("sampled") and next(cases[item.function]) % 2)
        ]


@pytest.fixture
def left_out(pytestconfig):
    """The same for the examples of a property test."""
    turns, whole = itertools.count(1), pytestconfig.getoption("--all-on-triton")
    return lambda backend: backend == "triton" and not whole and next(turns) % TRITON_SHARE


def pytest_collection_finish():
    gc.set_threshold(50_000)  # tracing makes objects by the million


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Or each collection walks through all that has been imported and traced."""
    gc.freeze()
    yield
    gc.collect()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_kernel_cache(tmp_path_factory):
    os.environ["ANYRNN_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def _strict_kernels(monkeypatch, request):
    """Scratch memory starts as NaN, and even small calls are shared evenly among threads.

    Half of the tests bind their arguments at each call, as large calls do.
    """
    if zlib.crc32(request.node.name.encode()) % 2 and "bound" not in request.fixturenames:
        monkeypatch.setattr(runner.CpuRunner, "binder", lambda *_: None)
    allocate = memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda nbytes: allocate(nbytes).fill_(255))
    monkeypatch.setattr(memory, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(runner, "WORK_PER_WORKER", 1)
    monkeypatch.setattr(plan, "MIN_WAKINGS_SAVED", 0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _stopped_workers(monkeypatch):
    """Left to the garbage collector, a DataLoader that has raised waits five seconds for each worker."""
    made, get_iterator = [], DataLoader._get_iterator
    monkeypatch.setattr(DataLoader, "_get_iterator", lambda loader: made.append(get_iterator(loader)) or made[-1])
    yield
    for iterator in made:
        getattr(iterator, "_shutdown_workers", lambda: None)()


@pytest.fixture
def thread_count():
    """Sets torch's number of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def launches(monkeypatch):
    """The rows of each forward on CPU kernels."""
    rows, original = [], launch.Kernel.launch

    def counted(kernel, arguments, split, *rest, **options):
        if not kernel.schedule.sweep.backward:
            rows.append(split.rows)
        return original(kernel, arguments, split, *rest, **options)

    monkeypatch.setattr(launch.Kernel, "launch", counted)
    return rows


@pytest.fixture
def small_slices(monkeypatch):
    """Even a state of a few thousand numbers is worth several stages."""
    monkeypatch.setattr(pipeline, "LARGE_FOR_STAGES", 0)


@pytest.fixture
def captures(monkeypatch):
    """The signature of each trace that the test makes, from an empty cache."""
    made, capture = [], lookup.capture
    monkeypatch.setattr(lookup, "capture", lambda *args: made.append(args[2]) or capture(*args))
    monkeypatch.setattr(trace_cache, "traces", trace_cache.TraceCache())
    return made


@pytest.fixture(autouse=True)
def launched():
    """The GPU kernels that a test has launched. Those of any test are watched."""
    with gpu.watched() as kernels:
        yield kernels
