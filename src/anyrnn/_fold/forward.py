"""Reads the stream once, with no graph, and spools what backward will need."""

import functools
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anyrnn._batch.flags import read_event_flags
from anyrnn._core.specs import RowSpec
from anyrnn._fold.chunks import Model, Record, advance, encoded
from anyrnn._fold.spool import Spool
from anyrnn._rerun.repeated import digest
from anyrnn._rerun.replayer import Replayer
from anyrnn._run.bound_cell import bind_cell
from anyrnn._run.execute import run
from anyrnn._state.columns import Columns, describe_rows
from anyrnn._state.fit import fitted_columns, require_storable, require_zero_start
from anyrnn._state.keys import into_rows, read_keys
from anyrnn._state.table import Table


class Forward:
    """Slots are given out in order and never freed, so the first `table.end` rows are the result."""

    def __init__(self, model: Model, backend: str, replayer: Replayer | None, spool: Spool | None) -> None:
        self._model, self._backend, self._replayer, self._spool = model, backend, replayer, spool
        self.table = Table()
        self.outputs: Columns | None = None
        self.loss: Tensor | None = None
        self._loss_dtype = torch.get_default_dtype()

    @property
    def state(self) -> Columns | None:
        return self.table.state

    def stop_spooling(self) -> None:
        self._replayer = self._spool = None

    @torch.no_grad()
    def take(self, chunk: Mapping[str, Any]) -> None:
        model, table = self._model, self.table
        keys = read_keys(chunk["keys"])
        keys, layout = into_rows(keys, read_event_flags(chunk.get("starts"), "starts", keys.size))
        found = table.find(keys)
        stored = [] if table.state is None else table.state.take(found[found >= 0])
        cell_state = self._replayer.cell_state(model) if self._replayer else None
        record = Record(
            {"x": chunk["x"]} if model.loss is None else chunk,
            layout,
            found,
            stored,
            cell_state,
        )
        if self._spool and keys.size:
            try:
                self._spool.append(record)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise TypeError(f"a chunk must go to disk for backward, but cannot be pickled: {error}") from error

        bound, inputs = bind_cell(model.cell), encoded(model, record)
        columns = fitted_columns(bound, table, inputs, keys.size)
        assert columns is not None
        require_zero_start(bound, table, inputs, found)
        outcome = advance(model, bound, record, inputs, columns, functools.partial(run, backend=self._backend))
        require_storable(outcome.last.state, columns)
        slots, changes = table.write(keys, found, columns, outcome.last.state)
        table.commit(changes)
        table.fitted, form = True, (outcome.last.structure, tuple(map(RowSpec.of, outcome.last.outputs)))
        self.outputs = self.outputs or Columns(*form)
        if not self.outputs.renest(form[0]) or self.outputs.specs != form[1]:
            earlier = describe_rows(self.outputs.structure, self.outputs.specs)
            raise ValueError(f"the cell's output must stay {earlier} in all chunks, but is now {describe_rows(*form)}")
        self.outputs.reserve(len(table.used_at))
        self.outputs.put(slots, outcome.last.outputs)
        if outcome.loss is not None:
            # A float32 sum of very many chunks would lose their last digits.
            wide, self._loss_dtype = outcome.loss.to("cpu", torch.float64), outcome.loss.dtype
            self.loss = wide if self.loss is None else self.loss + wide
        if self._spool and keys.size:
            self._spool.append((slots, outcome.sample(), digest(outcome.last.outputs)))

    def results(self) -> list[Tensor]:
        """The last outputs, the state, and the loss if there is one."""
        assert self.outputs and self.table.state
        results = [leaf[: self.table.end].clone() for leaf in self.outputs.tensors + self.table.state.tensors]
        if self._model.loss is not None:
            total = torch.zeros(()) if self.loss is None else self.loss
            results.append(total.to(results[-1].device, self._loss_dtype))
        return results
