"""Which frames of the stack are the user's, during a trace."""

import os
import sys
import types

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules") + os.sep
_CAPTURE = os.path.dirname(__file__) + os.sep
_CELL = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_cell") + os.sep
_MODES = ("record.py", "swapped.py")  # which stand between the cell and its ops


def is_users(frame: types.FrameType) -> bool:
    return not frame.f_code.co_filename.startswith((_TORCH, _CAPTURE, _CELL))


def users_line() -> str | None:
    """The innermost frame of the cell that is not torch's or, for one of torch's own cells, its `forward`."""
    frame: types.FrameType | None = sys._getframe()
    layer = None
    while frame is not None:
        path = frame.f_code.co_filename
        if (path.startswith(_CELL) and not path.endswith(_MODES)) or path == _CAPTURE + "trace.py":
            break
        if is_users(frame):
            return f"{path}:{frame.f_lineno}"
        if path.startswith(_LAYERS) and frame.f_code.co_name == "forward":
            layer = layer or f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return layer
