"""Reads the user's sequences, and pickles them for a spawned worker."""

import io
import mmap
import os
from collections.abc import Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def _parts(sequence: Any) -> Iterator[Any]:
    if isinstance(sequence, (tuple, Mapping)):
        for part in sequence.values() if isinstance(sequence, Mapping) else sequence:
            yield from _parts(part)
    else:
        yield sequence


def length_of(sequence: Any, name: str) -> int:
    try:
        lengths = {len(part) for part in _parts(sequence)}
    except TypeError as error:
        raise TypeError(
            f"{name} must be a tensor or array [T, ...], or a tuple or dict of them, but has no length ({error}); "
            "put a single sequence in a list"
        ) from error
    if len(lengths) != 1:
        raise ValueError(f"the parts of {name} must be equally long, but have the lengths {sorted(lengths)}")
    return lengths.pop()


def read_steps(sequence: Any, steps: slice | None, name: str) -> Any:
    """Tensors, nested like the sequence. A slice of a lazy sequence may be nested in its turn."""
    if isinstance(sequence, Mapping):
        return {key: read_steps(part, steps, name) for key, part in sequence.items()}
    if isinstance(sequence, tuple):
        parts = [read_steps(part, steps, name) for part in sequence]
        return sequence._make(parts) if hasattr(sequence, "_make") else tuple(parts)
    if isinstance(sequence, list) and sequence and isinstance(sequence[0], (Tensor, np.ndarray)) and sequence[0].ndim:
        raise TypeError(
            f"{name} is a list of arrays, which could be its steps or its parts; stack steps, or put parts in a tuple"
        )
    try:
        if steps is not None:
            return read_steps(sequence[steps], None, name)
        if isinstance(sequence, Tensor):
            return sequence
        array = np.asarray(memoryview(sequence) if isinstance(sequence, bytes) else sequence)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (TypeError, IndexError, ValueError, NotImplementedError) as error:
        if name in str(error):
            raise
        raise TypeError(f"{name} must hold numbers, with time first, but reading its steps failed: {error}") from error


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
