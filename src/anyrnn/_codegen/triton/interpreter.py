"""What Triton's interpreter lacks: the device's math library, bfloat16, and with new NumPy a loop to a bound."""

import contextlib
import dataclasses
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from anyrnn._compiler.ops import FUNCTIONS

# It patches `triton.language` while it runs.
_lock = threading.RLock()


def is_on() -> bool:
    """Triton decides that when it is first imported, by TRITON_INTERPRET."""
    return not isinstance(tl.sum, triton.JITFunction)


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Without checks for overflow, which take a third of the time and are only reported when debugging."""
    from triton.runtime.interpreter import interpreter_builder as builder

    with _lock, np.errstate(all="ignore"):
        options, builder.options = builder.options, dataclasses.replace(builder.options, sanitize_overflow=False)
        try:
            yield
        finally:
            builder.options = options


def _tile(values: Tensor, dtype: Any) -> Any:
    from triton.runtime.interpreter import TensorHandle

    data = (values.view(torch.uint16) if values.dtype is torch.bfloat16 else values).numpy()
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _values(tile: Any) -> Tensor:
    values = torch.from_numpy(np.array(tile.handle.data))
    return values.view(torch.bfloat16) if tile.dtype == tl.bfloat16 else values


def _by_torch(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *tiles: _tile(function(*map(_values, tiles)), tl.float32)


def _narrow(tile: Any, dtype: Any) -> Any:
    return _tile(_values(tile).to(torch.bfloat16 if dtype == tl.bfloat16 else torch.float16), dtype)


def _dot(left: Any, right: Any, total: Any, input_precision: str) -> Any:
    if left.dtype == tl.bfloat16:
        left, right = (_tile(_values(side).float(), tl.float32) for side in (left, right))
    return tl.dot(left, right, total, input_precision=input_precision)


def _turns(count: Any, **_: Any) -> range:
    return range(count.handle.data.item())


_MATH = {name: _by_torch(getattr(torch, name)) for name in (*FUNCTIONS, "floor", "ceil", "trunc")}
_MATH["rint"] = _by_torch(torch.round)
NAMES = {"math": types.SimpleNamespace(**_MATH), "narrow": _narrow, "dot": _dot, "turns": _turns}
