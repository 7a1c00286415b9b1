"""Which steps each row takes: `lengths` and the flags, checked and copied to the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]

# The bits of `Grid.marks`.
START, DETACH, SKIP = 1, 2, 4


@dataclass(slots=True)
class Grid:
    """A padded batch. The flags are `[steps, rows]` whatever `batch_first` is, and never the caller's memory."""

    steps: int
    rows: int
    lengths: Integers | None = None
    mask: Flags | None = None
    starts: Flags | None = None
    detach: Flags | None = None
    reverse: bool = False
    batch_first: bool = False

    @property
    def full(self) -> bool:
        return self.lengths is None and self.mask is None

    def inside(self) -> Flags:
        """`[steps, rows]`: the step lies within its row's length."""
        if self.lengths is None:
            return np.ones((self.steps, self.rows), dtype=np.bool_)
        return np.arange(self.steps)[:, None] < self.lengths

    def taken(self) -> Flags:
        """`[steps, rows]`: the row takes the step."""
        if self.mask is None:
            return self.inside()
        return self.mask if self.lengths is None else self.mask & self.inside()

    def counts(self) -> Integers:
        """`[rows]`: how many steps each row takes."""
        if self.mask is not None:
            return np.asarray(self.taken().sum(0, dtype=np.int64))
        return np.full(self.rows, self.steps, dtype=np.int64) if self.lengths is None else self.lengths

    def marks(self) -> NDArray[np.uint8] | None:
        """`[steps, rows]`: all flags in one byte, with START and DETACH acting before their step.

        That holds in either direction, so a backend need not know how `reverse` moves the boundaries.
        """
        if self.mask is None and self.starts is None and self.detach is None:
            return None
        marks = np.zeros((self.steps, self.rows), dtype=np.uint8)
        for flags, bit in ((self.starts, START), (self.detach, DETACH)):
            if flags is not None and self.reverse:
                marks[:-1] |= (flags & self.inside())[1:] * np.uint8(bit)
            elif flags is not None:
                marks |= flags * np.uint8(bit)
        if self.mask is not None:
            marks |= ~self.mask * np.uint8(SKIP)
        return marks

    def new_sequence(self, features: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A `[steps, rows, ...]` result that is contiguous in the caller's order and zero where no step writes."""
        shape = (self.steps, self.rows, *features)
        if self.batch_first:
            order = (1, 0, *range(2, len(shape)))
            tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        else:
            tensor = torch.empty(shape, dtype=dtype, device=device)
        return tensor if self.full else tensor.zero_()


def read_lengths(lengths: Any, steps: int, rows: int) -> Integers | None:
    if lengths is None:
        return None
    array = _to_array(lengths, "lengths")
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(
            f"lengths must hold integers, but holds {array.dtype}; convert it with .long(), "
            "or pass flags for each step as mask="
        )
    if array.shape != (rows,):
        raise ValueError(
            f"lengths must have shape [{rows}], one for each row of x, but has shape {list(array.shape)}; "
            "if rows and steps are swapped, check batch_first"
        )
    if rows and (array.min() < 0 or array.max() > steps):
        row = int(np.flatnonzero((array < 0) | (array > steps))[0])
        raise ValueError(
            f"lengths must lie between 0 and the {steps} steps of x, but lengths[{row}] is {array[row]}; "
            "pad x to the longest row, or clamp lengths"
        )
    return array.astype(np.int64)


def read_flags(flags: Any, name: str, steps: int, rows: int, batch_first: bool) -> Flags | None:
    if flags is None:
        return None
    array = _to_array(flags, name)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold bools, or numbers that are all 0 or 1, but holds {array.dtype}")
    axes, expected = ("[B, T]", (rows, steps)) if batch_first else ("[T, B]", (steps, rows))
    if array.shape != expected:
        advice = "transpose it" if array.shape == expected[::-1] else "give one flag for each step of each row"
        raise ValueError(
            f"{name} must have shape {axes} = {list(expected)} like x, but has shape {list(array.shape)}; {advice}"
        )
    if array.dtype.kind != "b":
        wrong = (array != 0) & (array != 1)
        if wrong.any():
            where = [int(index) for index in np.argwhere(wrong)[0]]
            raise ValueError(
                f"{name} must hold bools, or numbers that are all 0 or 1, but {name}{where} is "
                f"{array[tuple(where)]}; pass a comparison such as {name} > 0"
            )
    return np.ascontiguousarray((array.T if batch_first else array) != 0)


def _to_array(value: Any, name: str) -> NDArray[Any]:
    try:
        if not isinstance(value, torch.Tensor):
            return np.asarray(value)
        try:
            return value.numpy(force=True)
        except (RuntimeError, TypeError):
            # bfloat16 has no NumPy type, and a tensor made inside torch.func has no memory of its own.
            return np.asarray(value.tolist()).reshape(value.shape)
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a list, an array or a dense tensor whose values can be read, but reading it "
            f"failed: {error}"
        ) from error
