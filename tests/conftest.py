import os

# Test processes run side by side, and a thread that spins while it waits would take another's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import gpu
import pytest
import torch
from hypothesis import HealthCheck, settings

from anyrnn._backends.cpu import memory, plan, runner

if not torch.cuda.is_available():  # read when triton is first imported
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_kernel_cache(tmp_path_factory):
    os.environ["ANYRNN_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def _strict_kernels(monkeypatch):
    """Scratch memory starts as NaN, and even small calls are shared evenly among threads."""
    allocate = memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda nbytes: allocate(nbytes).fill_(255))
    monkeypatch.setattr(memory, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(runner, "WORK_PER_WORKER", 1)
    monkeypatch.setattr(plan, "MIN_WAKINGS_SAVED", 0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def launched(request):
    """The GPU kernels that a test has launched. Those of any test are watched."""
    with gpu.watched() as kernels:
        yield kernels
