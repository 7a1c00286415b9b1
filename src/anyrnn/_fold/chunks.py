"""One chunk of a fold: how it is read, and what is computed on it, alike in forward and in backward."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn._batch.layout import Grid, Integers, Layout
from anyrnn._batch.operands import Operands
from anyrnn._cell.function import FunctionCell
from anyrnn._cell.step import StepResult, StepSpec
from anyrnn._core.errors import describe
from anyrnn._core.trees import MAX_DEPTH, unflatten
from anyrnn._rerun.replayer import CellState
from anyrnn._run.arguments import Call, Inputs, read_events
from anyrnn._run.bound_cell import BoundCell
from anyrnn._state.columns import Columns, replaced
from anyrnn._state.fit import in_order


class Model(nn.Module):
    """The three parts as one, so that a copy keeps the weights that they share."""

    def __init__(self, cell: nn.Module, encode: Any, loss: Any) -> None:
        super().__init__()
        self.cell, self.encode, self.loss = cell, _as_module(encode), _as_module(loss)


def _as_module(part: Any) -> Any:
    return part if part is None or isinstance(part, nn.Module) else FunctionCell(part)


class Record(NamedTuple):
    """What is spooled for a chunk, before anything can change it in place."""

    chunk: Mapping[str, Any]  # only its `x`, if there is no loss
    layout: Layout
    found: Integers  # the slot of each row's key, or -1 for a new one
    stored: list[Tensor]  # the state of the rows that were found
    cell_state: CellState | None


class Outcome(NamedTuple):
    last: StepResult  # each row's last output, and its state
    loss: Tensor | None

    def sample(self) -> list[Tensor]:
        """A few rows that a second run must repeat."""
        rows = [leaf[:: max(len(leaf) // 8, 1)] for leaf in self.last.outputs + self.last.state]
        return rows + ([] if self.loss is None else [self.loss])


def require_chunk(chunk: Any, number: int) -> None:
    if not isinstance(chunk, Mapping) or "x" not in chunk or "keys" not in chunk:
        given = f"has only {list(chunk)}" if isinstance(chunk, Mapping) else f"is a {type(chunk).__name__}"
        raise TypeError(f'events must yield dicts with "x" and "keys", but chunk {number} {given}')
    for name, value in chunk.items():
        if torch.is_grad_enabled() and _requires_grad(value):
            raise ValueError(
                f"chunks must not require grad, but {name!r} of chunk {number} does, and its graph would have to stay "
                "in memory; yield the raw events, and pass the module that computes from them as encode="
            )


def _requires_grad(value: Any, depth: int = 0) -> bool:
    if isinstance(value, (Mapping, tuple, list)) and depth < MAX_DEPTH:
        items = value.values() if isinstance(value, Mapping) else value
        nested = any(issubclass(kind, (Tensor, Mapping, tuple, list)) for kind in set(map(type, items)))
        return nested and any(_requires_grad(item, depth + 1) for item in items)
    return isinstance(value, Tensor) and value.requires_grad


def encoded(model: Model, record: Record) -> Inputs:
    x = record.chunk["x"]
    events = read_events(x if model.encode is None else model.encode(x), None)
    if events.size != (count := record.layout.shape[0] * record.layout.shape[1]):
        name = "x" if model.encode is None else "encode(x)"
        raise ValueError(
            f"a chunk's keys must have one entry for each of the {events.size} events of {name}, but has {count}; "
            "if a DataLoader has batched whole chunks, give it batch_size=None"
        )
    return events.laid_out(record.layout)


def advance(
    model: Model, bound: BoundCell, record: Record, inputs: Inputs, like: Columns, run: Callable[[Call], StepResult]
) -> Outcome:
    layout, rows = record.layout, len(record.found)
    known, initial = np.flatnonzero(record.found >= 0), []
    if bound.has_initial_state and (len(known) < rows or layout.starts is not None):
        initial = in_order(bound.initial_state(rows), f"initial_state({rows})", rows, like)
    state = record.stored
    if len(known) < rows or not rows:
        state = [leaf.to(spec.dtype) for leaf, spec in zip(initial, like.specs)] or [
            spec.zeros(rows) for spec in like.specs
        ]
        state = replaced(state, known, record.stored) if len(known) else state
    operands = Operands(inputs.leaves, state, initial if layout.starts is not None else [])
    call = Call.of(bound, StepSpec(inputs.x, inputs.context, like.structure), operands, layout)
    call.keyed = True
    y, structure, final = run(call)
    y = last = [leaf.flatten(0, 1) for leaf in y]
    if not isinstance(layout, Grid):
        events = torch.from_numpy(layout.events[layout.offsets + layout.lengths - 1])
        last = [leaf.index_select(0, events.to(leaf.device)) for leaf in y]
    elif model.loss is not None:
        last = [leaf.clone() for leaf in y]  # the loss may work in place
    loss = None if model.loss is None or not rows else _as_loss(model.loss(unflatten(structure, y), record.chunk))
    return Outcome(StepResult(last, structure, final), loss)


def _as_loss(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        given = describe(value) if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise TypeError(f"loss must return a tensor of floats, but returned {given}")
    return value.sum()
