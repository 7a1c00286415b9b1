"""Forward reads the stream once, with no graph, and spools it. Backward runs the chunks again, last to first."""

import functools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.flags import read_event_flags
from anyrnn._batch.layout import Integers
from anyrnn._cell.step import gradients
from anyrnn._codegen.backend import Sums
from anyrnn._core.modes import is_transformed
from anyrnn._core.specs import RowSpec
from anyrnn._fold.chunks import Model, Outcome, Record, advance, encoded
from anyrnn._fold.spool import Spool
from anyrnn._rerun.repeated import digest, require_repeated
from anyrnn._rerun.replayer import Replayer
from anyrnn._run.autograd import dense
from anyrnn._run.bound_cell import bind_cell
from anyrnn._run.execute import run, run_quietly
from anyrnn._state.columns import Columns, describe_rows, put, take
from anyrnn._state.fit import fitted_columns, require_storable, require_zero_start
from anyrnn._state.keys import into_rows, read_keys
from anyrnn._state.table import Table
from anyrnn._torch import keeps_graph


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


class Replay:
    def __init__(self, replayer: Replayer, spool: Spool, like: Columns, outputs: int, backend: str) -> None:
        """`like` is nested and typed as the state is, and `outputs` counts the tensors of an output."""
        self.replayer, self.spool, self._outputs, self._backend = replayer, spool, outputs, backend
        self._like = Columns(like.structure, like.specs)

    def _again(self, model: Any, record: Record) -> Outcome:
        bound = bind_cell(model.cell)
        return advance(
            model, bound, record, encoded(model, record), self._like, lambda call: run_quietly(call, self._backend)
        )

    def gradients(self, upstream: list[Tensor | None], keys: int) -> list[Tensor | None]:
        """Of the replayer's sources."""
        output_grads, state_grads, loss_grad = self._split(upstream)
        # By slot. They are written to, and None stays None for as long as nothing flows there.
        carried = [grad if grad is None else grad.clone(memory_format=torch.contiguous_format) for grad in state_grads]
        met, sums = np.zeros(keys, dtype=np.bool_), Sums()
        for (slots, sample, total), record in _pairs(self.spool.backwards()):
            stored = [leaf.requires_grad_(leaf.is_floating_point() or leaf.is_complex()) for leaf in record.stored]
            earlier, met[slots] = np.flatnonzero(met[slots]), True
            given = [_last_only(grad, slots, earlier) for grad in output_grads]
            given += [None if grad is None else take([grad], slots)[0] for grad in carried]
            with self.replayer.at(record.cell_state, grad=True) as model:
                outcome = self._again(model, record)
                require_repeated(
                    outcome.sample(), sample, (digest(outcome.last.outputs), total), "the cell, encode or loss"
                )
                results = outcome.last.outputs + outcome.last.state + ([] if outcome.loss is None else [outcome.loss])
                weight_grads, stored_grads = self.replayer.gradients(results, [*given, loss_grad], stored)
            for position, grad in enumerate(weight_grads):
                sums.add(position, grad)
            known = record.found[record.found >= 0]
            for position, (grad, spec) in enumerate(zip(stored_grads, self._like.specs)):
                if (table := carried[position]) is None and grad is not None:
                    table = carried[position] = spec.zeros(keys)
                if table is not None:
                    put(table, known, spec.zeros(len(known)) if grad is None else grad)
        return list(map(sums.get, range(len(self.replayer.sources))))

    def finish(self) -> None:
        record = next(self.spool.forwards())
        self.replayer.finish(record.cell_state, lambda model: self._again(model, record))

    def _split(self, upstream: list[Any]) -> tuple[list[Any], list[Any], Any]:
        end = self._outputs + len(self._like.specs)
        return upstream[: self._outputs], upstream[self._outputs : end], [*upstream[end:], None][0]

    def with_graph(self, weights: list[Tensor], like: list[Tensor]) -> list[Tensor]:
        """The results once more, with an ordinary graph of the whole stream."""
        outputs, state, loss = self._split([torch.zeros_like(leaf) for leaf in like])
        for record, (slots, *_) in _pairs(self.spool.forwards()):
            with self.replayer.at(record.cell_state, grad=True, weights=weights) as model:
                outcome = self._again(model, record._replace(stored=take(state, record.found[record.found >= 0])))
            index = torch.from_numpy(slots)
            outputs, state = (
                [table.index_copy(0, index.to(table.device), leaf.to(table.dtype)) for table, leaf in zip(*pair)]
                for pair in ((outputs, outcome.last.outputs), (state, outcome.last.state))
            )
            loss = None if loss is None else loss + outcome.loss
        return outputs + state + ([] if loss is None else [loss])


def _pairs(records: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(records, records)


def _last_only(grad: Tensor | None, slots: Integers, followed: Integers) -> Tensor | None:
    """For these slots, less the rows whose keys have later events."""
    if grad is None or len(followed) == len(slots):
        return None
    return take([grad], slots)[0].index_fill(0, torch.from_numpy(followed).to(grad.device), 0)


class Folded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, results: list[Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.replay, ctx.results = replay, [(leaf.shape, leaf.dtype, leaf.device) for leaf in results]
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        replay: Replay | None = ctx.replay
        if replay is None:
            raise RuntimeError(
                "backward has already gone through this fold, and removed its spool; add up the losses and call "
                "backward once, or pass retain_graph=True the first time"
            )
        grads = dense(upstream)
        try:
            if (create_graph := torch.is_grad_enabled()) or is_transformed(grad for grad in grads if grad is not None):
                with torch.enable_grad():
                    weights = [weight.view_as(weight) for weight in replay.replayer.sources]
                    like = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.results]
                    return None, None, *gradients(replay.with_graph(weights, like), grads, weights, create_graph)
            return None, None, *replay.gradients(grads, ctx.results[0][0][0])
        finally:
            if not keeps_graph():
                ctx.replay = None
                replay.spool.close()
