"""What torch's CPU allocator does, inside ops too, which no mode can see."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def watching_frees() -> Iterator[list[int]]:
    """On exit, holds the size of each block that this thread made and freed. Empty while the user profiles.

    It uses the profiler that is local to a thread, since Kineto is one for the process, and slow to start.
    """
    autograd: Any = torch.autograd
    sizes: list[int] = []
    if autograd._profiler_enabled() or autograd.profiler._is_profiler_enabled:
        yield sizes
        return
    shapes, memory, stacks, flops, modules = False, True, False, False, False
    extras = torch._C._profiler._ExperimentalConfig()
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(autograd.ProfilerState.CPU, shapes, memory, stacks, flops, modules, extras)
    )
    try:
        yield sizes
    finally:
        events = [event for thread in autograd._disable_profiler_legacy() for event in thread]
    changes = [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]
    sizes += [-change for change in changes if change < 0]
