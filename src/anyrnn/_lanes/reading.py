"""Reads sequences: whatever can be sliced, alone or in tuples and dicts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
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
