"""Raw memory for kernels. A fresh page costs more than the arithmetic that a small cell does on it."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anyrnn._batch.layout import Grid, Layout
from anyrnn._codegen.cpu.schedule import CACHE_LINE
from anyrnn._core.devices import CPU as CPU
from anyrnn._core.specs import RowSpec
from anyrnn._torch import empty_on_cpu

# One piece of scratch memory, up to this size, is kept for the next call.
MAX_KEPT_BYTES = 32 << 20
# And so are the last large tapes and results that were freed, up to this size in all.
MAX_SPARE_BYTES = 64 << 20
LARGE_BYTES = 1 << 20
META = torch.device("meta")


class _Piece(NamedTuple):
    memory: Tensor
    address: int
    size: int


_kept: list[_Piece] = []
_spare: dict[int, NDArray[np.uint8]] = {}  # by id, oldest first


def allocate(nbytes: int) -> Tensor:
    """Aligned bytes. For large sizes NumPy asks the system for huge pages, and torch does not."""
    if nbytes < LARGE_BYTES:
        return empty_on_cpu((int(nbytes),), (1,), torch.uint8)
    memory = _take_spare(nbytes + CACHE_LINE)
    if memory is None:
        memory = np.empty(nbytes + nbytes // 16, dtype=np.uint8)  # with room for a next call that is a little longer
    start = -memory.ctypes.data % CACHE_LINE
    part = memory[start : start + nbytes]
    if len(memory) <= MAX_SPARE_BYTES:
        weakref.finalize(part, _keep_spare, memory).atexit = False
    return torch.from_numpy(part)


def empty_like(like: Tensor) -> Callable[[], Tensor]:
    """A quick way to make many. `like` may be on the meta device."""
    return functools.partial(empty_on_cpu, tuple(like.shape), like.stride(), like.dtype)


def new_sequence(layout: Layout, spec: RowSpec) -> Tensor:
    """As the layout's own method."""
    nbytes = math.prod((*layout.shape, *spec.features)) * spec.dtype.itemsize
    if not LARGE_BYTES <= nbytes <= MAX_SPARE_BYTES // 2 or spec.device != CPU:
        return layout.new_sequence(*spec)
    like, storage = layout.new_sequence(spec.features, spec.dtype, META), allocate(nbytes).untyped_storage()
    tensor = torch.empty(0, dtype=spec.dtype, device=CPU).set_(storage, 0, like.shape, like.stride())
    return tensor if isinstance(layout, Grid) and layout.full else tensor.zero_()


def _keep_spare(memory: NDArray[np.uint8]) -> None:
    """This may run in any thread, and in the middle of any other call."""
    _spare[id(memory)], total = memory, 0
    for key, piece in reversed(_spare.copy().items()):
        if (total := total + len(piece)) > MAX_SPARE_BYTES:
            _spare.pop(key, None)


def _take_spare(nbytes: int) -> NDArray[np.uint8] | None:
    fitting = [key for key, piece in _spare.copy().items() if nbytes <= len(piece) <= nbytes + nbytes // 4]
    return _spare.pop(fitting[-1], None) if fitting else None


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
