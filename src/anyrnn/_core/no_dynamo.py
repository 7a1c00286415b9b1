"""Keeps torch.compile out of anyrnn's own Python."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from anyrnn import _torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def no_dynamo(function: _Function, traced: Callable[..., Any] | None = None) -> _Function:
    """`torch.compiler.disable`, without the seconds that importing the compiler takes.

    torch.compile follows `traced` in its place. If there is none, or that breaks the graph, the function itself runs
    between two graphs.
    """
    reason = (
        f"anyrnn cannot compile {function.__qualname__}, because its work depends on Python objects, such as keys. "
        "Call it outside the compiled code, leave out fullgraph=True, or use anyrnn.scan and pass the state yourself."
    )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if traced is not None and not _torch.missing:
                return traced(*args, **kwargs)
            break_graph(reason)
        # Where torch.compile skips a frame, it still traces each one below.
        return (_disabled(function) if _torch.DYNAMO in sys.modules else function)(*args, **kwargs)

    _torch.skip_frame(call)  # or it would be compiled anew for each list of lengths or keys
    return cast(_Function, call)


def traced_as(traced: Callable[..., Any]) -> Callable[[_Function], _Function]:
    return lambda function: no_dynamo(function, traced)


def break_graph(reason: str) -> None:
    """For code that torch.compile traces. Under `fullgraph=True`, the reason is in the error."""
    sys.modules[_torch.DYNAMO].graph_break(msg=reason)


_disabled = functools.cache(torch.compiler.disable)
