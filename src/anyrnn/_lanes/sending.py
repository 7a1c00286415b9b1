"""Pickles sequences for a spawned worker.

Left to itself, pickle reads a memory map whole, and torch spends an open file on every small tensor.
"""

import io
import mmap
import os
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

MAX_COPIED_BYTES = 1 << 20


def for_worker(sequences: Any) -> bytes:
    buffer = io.BytesIO()
    _Sender(buffer).dump(sequences)
    return buffer.getvalue()


class _Sender(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided:
            if value.nbytes <= MAX_COPIED_BYTES and value.numel():
                data = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
                return _tensor, (data.numpy(), value.dtype, value.shape)
        elif isinstance(value, np.ndarray) and value.size and (whole := _mapped_file(value)) is not None:
            place = os.fspath(whole.filename), whole.dtype, "r", whole.offset, whole.shape
            if value is whole:
                return np.memmap, (*place, "C" if value.flags.c_contiguous else "F")
            return _view, (whole, value.shape, value.dtype, value.ctypes.data - whole.ctypes.data, value.strides)
        return NotImplemented


def _mapped_file(array: Any) -> Any:
    """The `np.memmap` that the array lies in, if opening its file again gives the same."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    mapped = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c"
    return array if mapped and array.filename and os.path.exists(array.filename) else None


def _view(whole: NDArray[Any], shape: Any, dtype: Any, offset: int, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, whole.reshape(-1, order="A"), offset, strides)


def _tensor(data: NDArray[np.uint8], dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)
