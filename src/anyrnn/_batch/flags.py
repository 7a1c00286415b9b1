"""Reads `lengths` and the flags: checked, and copied. Those on the GPU that `x` is on stay there."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from anyrnn._batch.layout import DeviceGrid, Flags, Grid, Held, Integers
from anyrnn._core.devices import CPU, promised


def read_grid(
    steps: int, rows: int, device: torch.device, reverse: bool, batch_first: bool, lengths: Any, **flags: Any
) -> Grid:
    """`flags` are the mask, starts and detach."""
    held = _held(steps, rows, device, batch_first, lengths, flags) if may_hold(device) else {}
    grid = (DeviceGrid if held else Grid)(steps, rows, reverse=reverse, batch_first=batch_first)
    grid.lengths = None if "lengths" in held else read_lengths(lengths, steps, rows)
    for name, given in flags.items():
        if given is not None and name not in held:
            setattr(grid, name, read_flags(given, name, steps, rows, batch_first))
    if isinstance(grid, DeviceGrid):
        grid.hold(held)
    return grid


def may_hold(device: torch.device) -> bool:
    return device != CPU and device.type != "meta"


def lies_on(device: torch.device, value: Any, shape: tuple[int, ...]) -> bool:
    """It can stay on that device. What is wrong in shape or type is left for the host's checks."""
    plain = may_hold(device) and type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return plain and value.device == device and value.shape == shape and not value.is_complex()


def _held(
    steps: int, rows: int, device: torch.device, batch_first: bool, lengths: Any, flags: dict[str, Any]
) -> dict[str, Held]:
    def hold_flags(name: str, given: torch.Tensor) -> Held:
        bools = given if given.dtype is torch.bool else given != 0
        is_valid = (lambda: True) if bools is given else promised((bools == given).all())
        return Held(
            bools.T if batch_first else bools, lambda: read_flags(given, name, steps, rows, batch_first), is_valid
        )

    shape = (rows, steps) if batch_first else (steps, rows)
    held = {name: hold_flags(name, of.detach().clone()) for name, of in flags.items() if lies_on(device, of, shape)}
    if lies_on(device, lengths, (rows,)) and not lengths.is_floating_point() and lengths.dtype is not torch.bool:
        given = lengths.to(torch.int64, copy=True)
        clamped = given.clamp(0, steps)
        held["lengths"] = Held(clamped, lambda: read_lengths(given, steps, rows), promised((clamped == given).all()))
    return held


def read_lengths(lengths: Any, steps: int, rows: int) -> Integers | None:
    if lengths is None:
        return None
    array = to_array(lengths, "lengths")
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
    array = to_array(flags, name)
    axes, expected = ("[B, T]", (rows, steps)) if batch_first else ("[T, B]", (steps, rows))
    if array.shape != expected:
        advice = "transpose it" if array.shape == expected[::-1] else "give one flag for each step of each row"
        raise ValueError(
            f"{name} must have shape {axes} = {list(expected)} like x, but has shape {list(array.shape)}; {advice}"
        )
    return _as_bools(array, name, batch_first)


def read_event_flags(flags: Any, name: str, events: int) -> Flags | None:
    if flags is None:
        return None
    array = to_array(flags, name)
    if array.shape != (events,):
        raise ValueError(
            f"{name} must have shape [{events}], one flag for each event of x, but has shape {list(array.shape)}"
        )
    return _as_bools(array, name, False)


def _as_bools(array: NDArray[Any], name: str, transposed: bool) -> Flags:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold bools, or numbers that are all 0 or 1, but holds {array.dtype}")
    if array.dtype.kind != "b":
        wrong = (array != 0) & (array != 1)
        if wrong.any():
            where = [int(index) for index in np.argwhere(wrong)[0]]
            raise ValueError(
                f"{name} must hold bools, or numbers that are all 0 or 1, but {name}{where} is "
                f"{array[tuple(where)]}; pass a comparison such as {name} > 0"
            )
    return np.ascontiguousarray((array.T if transposed else array) != 0)


def to_array(value: Any, name: str) -> NDArray[Any]:
    if isinstance(value, torch.Tensor) and type(value) is not torch.Tensor and torch.compiler.is_exporting():
        raise TypeError(f"{name} must have values, which a tensor under torch.export has not; export without it")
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
