"""The public `nn.Recurrent`."""

import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from anyrnn._cell.function import FunctionCell
from anyrnn._core.no_dynamo import traced_as
from anyrnn._nn.stack import run_stack
from anyrnn._run.arguments import read_switch
from anyrnn._run.bound_cell import FrozenBase, bind_cell, read_cell
from anyrnn._scan import scan_bound, trace_scan
from anyrnn.cells import DropConnect, Zoneout


class Recurrent(nn.Module):
    """Any cells, stacked, and optionally in both directions. It is called like `scan`.

    >>> import torch, anyrnn
    >>> from torch.nn import GRUCell, LSTMCell
    >>> rnn = anyrnn.nn.Recurrent([LSTMCell(4, 8), GRUCell(16, 8)], reverse_cells=[LSTMCell(4, 8), GRUCell(16, 8)])
    >>> y, state = rnn(torch.randn(10, 3, 4), lengths=[10, 2, 7])
    >>> y.shape, len(state)
    (torch.Size([10, 3, 16]), 4)

    The state is a tuple with an entry for each cell, in the order of torch's `h_n`: depth by depth, and each reverse
    cell after its partner. An entry of None stands for that cell's initial state.

    Args:
        cells: A cell, or one for each depth. Each takes the output of the depth below.
        reverse_cells: As many again, which run from each row's last step. The two outputs of a depth are joined
            along their last axis.
        dropout: The rate between depths, in training.
        batch_first: `x`, `y` and the flags are `[B, T, ...]`.
    """

    __module__ = "anyrnn.nn"
    dropout: float
    batch_first: bool

    def __init__(
        self,
        cells: nn.Module | Iterable[nn.Module],
        *,
        reverse_cells: nn.Module | Iterable[nn.Module] | None = None,
        dropout: float = 0.0,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        self.cells = _read_cells(cells, "cells")
        self.reverse_cells = None if reverse_cells is None else _read_cells(reverse_cells, "reverse_cells")
        if self.reverse_cells is not None and len(self.reverse_cells) != len(self.cells):
            raise ValueError(
                f"reverse_cells must hold one cell for each of the {len(self.cells)} cells, "
                f"but holds {len(self.reverse_cells)}"
            )
        if isinstance(dropout, bool) or not isinstance(dropout, numbers.Real) or dropout < 0 or not dropout <= 1:
            raise ValueError(f"dropout must be a number from 0 to 1, but is {dropout!r}")
        self.dropout = float(dropout)
        layers = [layer for layer in map(_inner, self._in_order()) if isinstance(layer, nn.RNNBase)]
        self.batch_first = read_switch(batch_first, "batch_first") or any(layer.batch_first for layer in layers)

    def _in_order(self) -> list[nn.Module]:
        if self.reverse_cells is None:
            return list(self.cells)
        return [cell for pair in zip(self.cells, self.reverse_cells, strict=True) for cell in pair]

    def forward(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        starts: Any = None,
        detach: Any = None,
        context: Any = None,
        reverse: bool = False,
        memory: int | str | None = None,
        backend: str = "auto",
    ) -> tuple[Any, tuple[Any, ...]]:
        """`context` goes to the cells that take it, `reverse` turns all of them, and they share `memory` equally."""
        flags = {"lengths": lengths, "mask": mask, "starts": starts, "detach": detach}
        return _forward(self, x, state, context, reverse, memory=memory, backend=backend, **flags)

    def _run(self, scan: Callable[..., Any], x: Any, state: Any, context: Any, reverse: bool, **options: Any) -> Any:
        cells = self._in_order()
        states = [None] * len(cells) if state is None else state
        if not isinstance(states, (tuple, list)) or len(states) != len(cells):
            given = f"has {len(states)}" if isinstance(states, (tuple, list)) else f"is a {type(states).__name__}"
            raise ValueError(f"state must be a tuple with one entry for each of the {len(cells)} cells, but {given}")
        contexts = [context if context is not None and _takes_context(cell) else None for cell in cells]
        if context is not None and all(given is None for given in contexts):
            raise TypeError("context is given, but no cell takes it; give one a forward(x, state, context)")
        reverse = read_switch(reverse, "reverse")
        options.update(batch_first=self.batch_first, shares=len(cells))

        def scan_at(position: int, x: Any, second: bool) -> Any:
            own = {"context": contexts[position], "reverse": reverse != second}
            return scan(cells[position], x, states[position], **own, **options)

        directions = len(cells) // len(self.cells)
        y, finals = run_stack(scan_at, x, len(self.cells), directions, self.dropout if self.training else 0.0)
        return y, tuple(finals)

    def extra_repr(self) -> str:
        return f"dropout={self.dropout}, batch_first={self.batch_first}"


def _trace(layer: Recurrent, *args: Any, **options: Any) -> Any:
    return layer._run(trace_scan, *args, **options)


@traced_as(_trace)
def _forward(layer: Recurrent, *args: Any, **options: Any) -> tuple[Any, tuple[Any, ...]]:
    def scan(cell: nn.Module, x: Any, state: Any, **options: Any) -> Any:
        return scan_bound(bind_cell(cell), x, state, **options)

    results: tuple[Any, tuple[Any, ...]] = layer._run(scan, *args, **options)
    return results


def _read_cells(cells: Any, name: str) -> nn.ModuleList:
    # A Sequential takes no state, so it can only be meant as a list, unless it has a forward of its own.
    listed = getattr(type(cells), "forward", None) in (None, nn.ModuleList.forward, nn.Sequential.forward)
    found = list(cells) if listed and isinstance(cells, Iterable) and not hasattr(cells, "ndim") else [cells]
    if not found:
        raise ValueError(f"{name} must hold at least one cell, but is empty")
    for cell in found:
        if isinstance(read_cell(cell), FunctionCell):
            raise TypeError(f"each cell must be an nn.Module, so that its weights are the layer's, but one is {cell!r}")
    return nn.ModuleList(found)


def _inner(cell: nn.Module) -> nn.Module:
    cell = read_cell(cell)
    return _inner(cell._inner) if isinstance(cell, FrozenBase) else cell


def _takes_context(cell: nn.Module) -> bool:
    while isinstance(cell := _inner(cell), (Zoneout, DropConnect)):
        cell = cell.cell
    try:
        inspect.signature(cell.forward).bind_partial(context=None)
    except TypeError:
        return False
    except ValueError:  # it has no signature, so the call itself must tell
        pass
    return True
