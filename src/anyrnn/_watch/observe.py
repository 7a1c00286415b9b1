"""The record of a call's step, and the cell as it was when that was taken."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from anyrnn._batch.layout import Layout
from anyrnn._batch.operands import ROWS, Operands, first_tokens, made_up_tokens
from anyrnn._cell.replica import swap_for, swapped
from anyrnn._cell.step import StepSpec
from anyrnn._cell.stock import is_stock
from anyrnn._core.specs import Sampler
from anyrnn._core.trees import tensors_in
from anyrnn._watch.holders import Holder
from anyrnn._watch.record import Log
from anyrnn._watch.snapshot import ATOMS, holder_of
from anyrnn._watch.watch import PLAINLY, Record, Watching, watch, watch_again


def observe(
    cell: nn.Module,
    form: StepSpec,
    operands: Operands,
    layout: Layout,
    limit: int | None = None,
    how: Watching = PLAINLY,
) -> Record:
    """On the call's own tokens, or on made-up ones if it has none that the cell takes."""
    rows = min(layout.rows, limit or layout.rows) or ROWS
    if not how.weights and is_stock(cell):
        return stock_record(cell, rows)
    if how is PLAINLY and (again := watch_again(cell, form, operands.inputs, operands.state, rows)):
        return again
    tokens = first_tokens(operands.inputs, operands.state, layout, limit)
    first = None if tokens is None else watch(cell, form, *tokens, how)
    if first is not None and (first.error is None or not operands.inputs[0].is_cpu):
        return first
    for integer in (0, 1):
        record = watch(cell, form, *made_up_tokens(operands.inputs, operands.state, Sampler(integer), rows), how)
        if record.error is None:
            return record
    return first or record


class AsCalled:
    """What it takes to run a call's cell again later, whatever has been done to it since.

    It keeps no tensors, which could hold the graphs of earlier calls.
    """

    def __init__(self, cell: nn.Module, record: Record) -> None:
        self._cell, self._key, self._numbers, self._rows = cell, record.key, record.log.numbers, record.rows
        snapshot = record.snapshot
        self._atoms, self._layers = (snapshot.atoms, snapshot.layers) if snapshot else ([], [])

    def _settings(self) -> list[Holder]:
        atoms = [(layer, *pair) for layer, values in self._layers for pair in values.items() if type(pair[1]) in ATOMS]
        return list(filter(None, [holder_of(*atom) for atom in (*self._atoms, *atoms)]))

    @contextlib.contextmanager
    def cell(
        self, form: StepSpec, operands: Operands, layout: Layout, positions: Sequence[int], weights: Sequence[Tensor]
    ) -> Iterator[nn.Module]:
        """It reads `weights` in place of those at these positions of its record."""
        with contextlib.ExitStack() as stack:
            for holder in self._settings():
                present = holder.present()
                keys = [key for key, item in holder.contents.items() if present.get(key, self) is not item]
                stack.callback(holder.put_back, present, keys)
                holder.put_back(holder.contents, keys)
            record = observe(self._cell, form, operands, layout, self._rows)
            if record.obstacle or record.key != self._key or record.log.numbers != self._numbers:
                raise RuntimeError(
                    "what the cell computes has changed since scan was called, so it cannot be run again for a higher "
                    "derivative; change it after backward"
                )
            if any(leaf.requires_grad for leaf in tensors_in(record.log.answers)):
                raise RuntimeError(
                    "the cell selects from a trained tensor by a mask, which has no higher derivative on anyrnn's "
                    'kernels; select outside the step, or pass backend="reference"'
                )
            yield swapped(self._cell, swap_for(zip([record.weights[at] for at in positions], weights)))


def stock_record(cell: nn.Module, rows: int) -> Record:
    """Stands for the record that watching would give."""
    attributes = vars(cell)
    parts: list[Any] = [type(cell), attributes.get("mode"), attributes.get("nonlinearity")]
    positions: dict[int, int] = {}  # by id, since two names may have one tensor
    weights: list[Tensor] = []
    for name, weight in attributes["_parameters"].items():
        if weight is not None:
            position = positions.setdefault(id(weight), len(weights))
            if position == len(weights):
                weights.append(weight)
            parts += name, position, weight.shape, weight.dtype, weight.device
    return Record(tuple(parts), Log([], [], [], weights, [], {}, []), rows)
