"""Runs generated code on torch's own threads, through torch's stable C interface.

Calling OpenMP directly would ignore torch's settings: it loses rows under OMP_THREAD_LIMIT and hangs in a
forked worker.
"""

import ctypes
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from anyrnn._torch import extension_path

_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

# The threads of OpenMP do not survive a fork, and waiting for them never ends.
_FIRST_PROCESS = os.getpid()
# Seconds that threads may lose against one thread before they are given up. It is less than a time slice.
PATIENCE = 2e-3


@functools.cache
def _parallel_for() -> Any:
    for path in (extension_path, os.path.join(os.path.dirname(torch.__file__), "lib", "torch_cpu.dll")):
        if os.path.exists(path) and hasattr(library := ctypes.CDLL(path), "torch_parallel_for"):
            function = library.torch_parallel_for
            function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
            function.restype = ctypes.c_int32
            return function
    return None


def available() -> int:
    return torch.get_num_threads() if _parallel_for() and os.getpid() == _FIRST_PROCESS else 1


class Task:
    """A generated function `(first worker, end, job)`. It runs without the GIL."""

    def __init__(self, address: int) -> None:
        self._address = address
        self._call = _Task(address)

    def alone(self, job: int) -> Callable[[], None]:
        """The call for one worker, with its arguments converted once."""
        return functools.partial(self._call, ctypes.c_int64(0), ctypes.c_int64(1), ctypes.c_void_p(job))

    def __call__(self, workers: int, job: int, in_turn: bool = False) -> None:
        """With `in_turn`, the calling thread does all workers' parts."""
        if workers == 1 or in_turn or available() == 1:
            self._call(0, workers, job)
        elif _parallel_for()(0, workers, 1, self._address, job):
            raise RuntimeError("torch could not start its threads")


class AdaptiveLaunch:
    """Short launches of equal work, on threads for only as long as that pays. Results do not depend on it.

    Where other processes have the cores, each launch on threads waits out a time slice, far longer than its work.
    """

    def __init__(self, task: Task, trials: int) -> None:
        """The first launches run on one thread, and the last of those `trials` sets the pace."""
        self._task, self._trials, self._pace, self._lead = task, trials, 0.0, PATIENCE

    def __call__(self, workers: int, job: int) -> None:
        start = time.perf_counter()
        self._task(workers, job, self._trials > 0 or self._lead < 0)
        took = time.perf_counter() - start
        if self._trials:
            self._trials, self._pace = self._trials - 1, took
        elif self._lead >= 0:
            self._lead += self._pace - took
