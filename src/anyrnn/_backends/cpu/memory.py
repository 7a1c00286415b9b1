"""Raw memory for kernels. A fresh page costs more than the arithmetic that a small cell does on it."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from anyrnn._backends.cpu.schedule import CACHE_LINE

CPU = torch.device("cpu")

# One piece of scratch memory, up to this size, is kept for the next call.
MAX_KEPT_BYTES = 32 << 20

_kept: list[Tensor] = []


def allocate(nbytes: int) -> Tensor:
    """Aligned bytes. For large sizes NumPy asks the system for huge pages, and torch does not."""
    if nbytes < 4 << 20:
        return torch.empty(nbytes, dtype=torch.uint8, device=CPU)
    memory = np.empty(nbytes + CACHE_LINE, dtype=np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return torch.from_numpy(memory[start : start + nbytes])


@contextlib.contextmanager
def scratch(nbytes: int) -> Iterator[int]:
    """The address of memory that no other call is using."""
    try:
        memory = _kept.pop()
    except IndexError:
        memory = allocate(nbytes)
    if memory.numel() < nbytes:
        memory = allocate(nbytes)
    yield memory.data_ptr()
    if memory.numel() <= MAX_KEPT_BYTES:
        _kept[:] = [memory]
