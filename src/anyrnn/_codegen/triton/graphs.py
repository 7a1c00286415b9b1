"""Repeats a step's launches as a CUDA graph, so that the host does not pay for each."""

import functools
import threading
from collections.abc import Callable

import torch

# A graph holds so many steps, and is made only if it will be replayed so often.
STEPS_PER_GRAPH, MIN_REPLAYS = 4, 4

# Threads share one side stream, and captures share the state of torch's random generator.
_lock = threading.Lock()


def can_capture(device: torch.device) -> bool:
    """Inside the caller's own capture, plain launches become part of that graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def repeat(step: Callable[[], None], times: int, device: torch.device) -> None:
    """`step` must allocate nothing, and keep its count of steps on the device.

    The graph is made anew for each call. That costs a few steps' launches, and leaves no address to go stale.
    """
    replays = (times - 1) // STEPS_PER_GRAPH
    if replays < MIN_REPLAYS or not can_capture(device):
        for _ in range(times):
            step()
        return
    with _lock, torch.cuda.device(device):
        current, side = torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                # At least one, so that kernels are loaded and the library has its workspace for this stream.
                for _ in range(times - replays * STEPS_PER_GRAPH):
                    step()
                _replay(step, replays)
        finally:
            current.wait_stream(side)


def _replay(step: Callable[[], None], replays: int) -> None:
    """On the stream of the capture. The library's workspace belongs to that, and may be freed along with the graph."""
    graph = torch.cuda.CUDAGraph()
    # A stricter mode would fail if the garbage collector freed something of CUDA's meanwhile.
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        for _ in range(STEPS_PER_GRAPH):
            step()
    finally:
        graph.capture_end()
    for _ in range(replays):
        graph.replay()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device)
