"""A stream in one ordinary graph, for tensors that cannot go to disk: torch.func's, dual ones and meta ones."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anyrnn._batch.flags import read_event_flags
from anyrnn._core import trees
from anyrnn._core.specs import RowSpec
from anyrnn._fold.chunks import Model, Record, advance, encoded
from anyrnn._run.bound_cell import bind_cell
from anyrnn._run.execute import run
from anyrnn._state.columns import Columns, take
from anyrnn._state.fit import fitted_columns, in_order, require_storable, require_zero_start
from anyrnn._state.keys import into_rows, read_keys
from anyrnn._state.table import Table


class Whole:
    """Like `Forward`, except that the table and the columns hold no rows: those are in the graph."""

    def __init__(self, model: Model, backend: str) -> None:
        self._model, self._backend = model, backend
        self.table = Table()
        self.outputs: Columns | None = None
        self.state: Columns | None = None
        self._rows: list[Tensor] = []  # of the outputs, and then of the state
        self._losses: list[Tensor] = []

    def take(self, chunk: Mapping[str, Any]) -> None:
        model, table = self._model, self.table
        keys = read_keys(chunk["keys"])
        keys, layout = into_rows(keys, read_event_flags(chunk.get("starts"), "starts", keys.size))
        found = table.find(keys)
        stored = take(self._rows[len(self.outputs.specs) :], found[found >= 0]) if self.outputs else []
        record = Record(chunk, layout, found, stored, None)
        bound, inputs = bind_cell(model.cell), encoded(model, record)
        self.state = self.state or fitted_columns(bound, table, inputs, keys.size)
        assert self.state is not None
        require_zero_start(bound, table, inputs, found)
        last, loss = advance(model, bound, record, inputs, self.state, functools.partial(run, backend=self._backend))
        require_storable(last.state, self.state)
        self.outputs = self.outputs or Columns(last.structure, list(map(RowSpec.of, last.outputs)))
        outputs = in_order(trees.unflatten(last.structure, last.outputs), "the cell's output", keys.size, self.outputs)
        slots, changes = table.write(keys, found, Columns(trees.NOTHING, []), [])
        table.commit(changes)
        kinds, index = self.outputs.specs + self.state.specs, torch.from_numpy(slots)
        self._rows = [
            torch.cat([rows, kind.zeros(table.end - len(rows))]).index_copy(
                0, index.to(kind.device), new.to(kind.dtype)
            )
            for kind, rows, new in zip(kinds, self._rows or [kind.zeros(0) for kind in kinds], outputs + last.state)
        ]
        self._losses += [] if loss is None else [loss]

    def results(self) -> list[Tensor]:
        """The last outputs, the state, and the loss if there is one."""
        if self._model.loss is None:
            return self._rows
        losses = self._losses or [torch.zeros((), device=self._rows[-1].device)]
        return [*self._rows, torch.stack(losses).sum()]
