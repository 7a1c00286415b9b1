"""Any callable as a module."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


class FunctionCell(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        inner = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        self.label = getattr(inner, "__qualname__", type(inner).__qualname__)
        code = getattr(inner, "__code__", None)
        self.kind: tuple[Any, ...] = (
            (code.co_filename, code.co_firstlineno, self.label) if code else (type(inner).__module__, self.label)
        )
        # A module's own step, however it is passed, begins from that module's initial state.
        module = (
            getattr(inner, "__self__", None) if getattr(inner, "__name__", "") in ("forward", "__call__") else inner
        )
        for holder in (module, function):
            if callable(start := getattr(holder, "initial_state", None)):
                vars(self)["initial_state"] = start

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def kind_of(cell: nn.Module) -> tuple[Any, ...]:
    """By name, which keeps no class alive."""
    return cell.kind if isinstance(cell, FunctionCell) else (type(cell).__module__, type(cell).__qualname__)


def name_of(cell: nn.Module) -> str:
    """What messages call it."""
    return cell.label.rpartition("<locals>.")[2] if isinstance(cell, FunctionCell) else type(cell).__name__
