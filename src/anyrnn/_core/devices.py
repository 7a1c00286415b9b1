"""Copies between the host and a GPU that do not wait for the work that is queued there."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# To compare with it is ten times as fast as to read a device's type.
CPU = torch.device("cpu")


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def uploaded(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def promised(flag: Tensor) -> Callable[[], bool]:
    """Reading it later waits for the flag alone, and not for what has been queued since."""
    if not flag.is_cuda:
        return lambda: bool(flag)
    with torch.cuda.device(flag.device):
        if torch.cuda.is_current_stream_capturing():  # nothing runs yet, and a replay has no way to report
            return lambda: True
        copy, arrival = flag.to("cpu", non_blocking=True), torch.cuda.Event()
        arrival.record()

    def read() -> bool:
        arrival.synchronize()
        return bool(copy)

    return read
