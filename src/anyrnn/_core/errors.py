"""What anyrnn says: its exception, its warnings, its log, and the wording that messages share."""

import dataclasses
import logging
import os
import sys
import types
import warnings
from typing import Any

import torch
from torch import Tensor


class NotFusable(RuntimeError):
    """Raised by `backend="fused"` when a call cannot run as generated kernels. The message says why."""

    __module__ = "anyrnn"


class OtherBranch(RuntimeError):
    """A kernel has met data for which its step was not traced. The reference loop knows what that leads to."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: torch.Tensor) -> str:
    """For example `float32[128, 8, 32]`."""
    place = "" if tensor.device.type == "cpu" else f" on {tensor.device}"
    if tensor.is_nested and tensor.layout is torch.strided:  # it has no shape
        return f"nested {dtype_name(tensor.dtype)}{place}"
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}{place}"


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def sketch(tree: Any) -> str:
    """A nested value with each tensor shown as its dtype and shape."""
    if isinstance(tree, Tensor):
        return describe(tree)
    if isinstance(tree, (tuple, list)):
        return f"({', '.join(map(sketch, tree))})"
    if isinstance(tree, dict):
        return f"{{{', '.join(f'{key!r}: {sketch(item)}' for key, item in tree.items())}}}"
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = [f"{field.name}={sketch(getattr(tree, field.name, None))}" for field in dataclasses.fields(tree)]
        return f"{type(tree).__name__}({', '.join(fields)})"
    return "None" if tree is None else type(tree).__name__


logger = logging.getLogger("anyrnn")
if os.environ.get("ANYRNN_LOG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("anyrnn: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.DEBUG)

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep


def _caller() -> tuple[types.FrameType, int]:
    """The nearest frame that is neither anyrnn's nor torch's, and how far up it is."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith((PACKAGE, TORCH)):
        level, frame = level + 1, frame.f_back
    return frame, level


def callers_line() -> str:
    frame, _ = _caller()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=_caller()[1])
