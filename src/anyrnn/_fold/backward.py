"""Runs the spooled chunks again, last to first, each with a graph of its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Integers
from anyrnn._cell.step import gradients
from anyrnn._codegen.backend import Sums
from anyrnn._core.modes import is_transformed
from anyrnn._fold.chunks import Outcome, Record, advance, encoded
from anyrnn._fold.spool import Spool
from anyrnn._rerun.repeated import digest, require_repeated
from anyrnn._rerun.replayer import Replayer
from anyrnn._run.autograd import dense
from anyrnn._run.bound_cell import bind_cell
from anyrnn._run.execute import follow
from anyrnn._run.route import choose
from anyrnn._state.columns import Columns, put, take
from anyrnn._torch import keeps_graph


class Replay:
    def __init__(self, replayer: Replayer, spool: Spool, like: Columns, outputs: int, backend: str) -> None:
        """`like` is nested and typed as the state is, and `outputs` counts the tensors of an output."""
        self.replayer, self.spool, self._outputs, self._backend = replayer, spool, outputs, backend
        self._like = Columns(like.structure, like.specs)

    def _again(self, model: Any, record: Record) -> Outcome:
        bound = bind_cell(model.cell)
        return advance(
            model, bound, record, encoded(model, record), self._like, lambda call: follow(choose(call, self._backend))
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
