"""Keeps torch.compile out of anyrnn, whose calls then run between two of its graphs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """`torch.compiler.disable`, without the seconds that importing the compiler takes."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        # Where torch.compile skips a frame, as it does a recurrent layer's, it still traces each one below.
        return (_disabled(function) if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(_Function, call)


_disabled = functools.cache(torch.compiler.disable)

# Left to itself, torch.compile would compile `call` anew for each list of lengths or keys.
_frames: Any = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(
    eager(lambda: None).__code__, _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
)
