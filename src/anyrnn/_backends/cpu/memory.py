"""Raw memory for kernels. A fresh page costs more than the arithmetic that a small cell does on it."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anyrnn._backends.cpu.schedule import CACHE_LINE

CPU = torch.device("cpu")

# One piece of scratch memory, up to this size, is kept for the next call.
MAX_KEPT_BYTES = 32 << 20
# And so is the last large tape that was freed, up to this size.
MAX_SPARE_BYTES = 64 << 20

_kept: list[Tensor] = []
_spare: list[NDArray[np.uint8]] = []


def allocate(nbytes: int) -> Tensor:
    """Aligned bytes. For large sizes NumPy asks the system for huge pages, and torch does not."""
    if nbytes < 4 << 20:
        return torch.empty(nbytes, dtype=torch.uint8, device=CPU)
    memory = _take_spare(nbytes + CACHE_LINE)
    if memory is None:
        memory = np.empty(nbytes + nbytes // 16, dtype=np.uint8)  # with room for a next call that is a little longer
    start = -memory.ctypes.data % CACHE_LINE
    part = memory[start : start + nbytes]
    if len(memory) <= MAX_SPARE_BYTES:
        weakref.finalize(part, _spare.__setitem__, slice(None), [memory]).atexit = False
    return torch.from_numpy(part)


def _take_spare(nbytes: int) -> NDArray[np.uint8] | None:
    try:
        memory = _spare.pop()
    except IndexError:
        return None
    return memory if nbytes <= len(memory) <= 2 * nbytes else None


class Scratch:
    """A context that gives the address of memory that no other call is using."""

    __slots__ = ("_memory",)

    def __init__(self, nbytes: int) -> None:
        try:
            memory = _kept.pop()
        except IndexError:
            memory = allocate(nbytes)
        self._memory = memory if memory.nbytes >= nbytes else allocate(nbytes)

    def __enter__(self) -> int:
        return self._memory.data_ptr()

    def __exit__(self, *_: object) -> None:
        if self._memory.nbytes <= MAX_KEPT_BYTES:
            _kept[:] = [self._memory]
