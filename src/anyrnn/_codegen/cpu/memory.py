"""Raw memory for kernels. A fresh page costs more than the arithmetic that a small cell does on it."""

import weakref
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anyrnn._codegen.cpu.schedule import CACHE_LINE
from anyrnn._core.devices import CPU as CPU

# One piece of scratch memory, up to this size, is kept for the next call.
MAX_KEPT_BYTES = 32 << 20
# And so is the last large tape that was freed, up to this size.
MAX_SPARE_BYTES = 64 << 20


class _Piece(NamedTuple):
    memory: Tensor
    address: int
    size: int


_kept: list[_Piece] = []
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

    __slots__ = ("_piece",)

    def __init__(self, nbytes: int) -> None:
        try:
            piece = _kept.pop()
        except IndexError:
            piece = None
        if piece is None or piece.size < nbytes:
            piece = _Piece(memory := allocate(nbytes), memory.data_ptr(), nbytes)
        self._piece = piece

    def __enter__(self) -> int:
        return self._piece.address

    def __exit__(self, *_: object) -> None:
        if self._piece.size <= MAX_KEPT_BYTES:
            _kept[:] = [self._piece]
