"""The public `generate`: a scan whose state holds the next input, a count of steps, and whether the row has ended."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyrnn._batch.layout import Grid
from anyrnn._batch.operands import Operands
from anyrnn._cell.step import StepResult
from anyrnn._core import trees
from anyrnn._core.errors import NotFusable, sketch
from anyrnn._core.no_dynamo import no_dynamo
from anyrnn._graph.export import is_recording
from anyrnn._run.adapters import Adapted, Adapter
from anyrnn._run.arguments import Call, call_on, read_backend, read_first_step, read_switch
from anyrnn._run.bound_cell import Cell, bind_cell
from anyrnn._run.execute import run
from anyrnn._watch.probe import MISFITS, check_fit
from anyrnn._watch.scope import Irreversible

Until = Callable[[Any], Tensor]


class WrongResult(ValueError):
    """Of a step or of `until`. It is no plain `ValueError`, which would be blamed on the arguments."""


@no_dynamo
def generate(
    cell: Cell,
    x: Any,
    state: Any = None,
    *,
    steps: int,
    until: Until | None = None,
    context: Any = None,
    batch_first: bool = False,
    backend: str = "auto",
) -> tuple[Any, Any, Tensor]:
    """Runs a cell on its own output, and returns the outputs, each row's last state, and each row's length.

    >>> import torch, anyrnn
    >>> def double(x, total):
    ...     return 2 * x, total + x
    >>> x = torch.tensor([1.0, 5.0])
    >>> y, total, lengths = anyrnn.generate(double, x, torch.zeros(2), steps=5, until=lambda x: x > 9)
    >>> y.T.tolist(), lengths.tolist()
    ([[2.0, 4.0, 8.0, 16.0, 0.0], [10.0, 0.0, 0.0, 0.0, 0.0]], [4, 1])

    For each row alone, it means::

        for t in range(steps):
            x, s = cell(x, s)
            y[t] = x
            if until is not None and until(x): break

    Args:
        cell: As for `scan`. Its output must be nested and shaped like `x`.
        x: `[B, ...]`: the first input.
        state: As for `scan`.
        steps: The most that a row takes, and the length of `y`, which is zero past a row's own.
        until: Takes a batch of outputs, and gives a bool for each row. It is compiled with the step.
        context: As for `scan`.
        batch_first: `y` is `[B, steps, ...]`.
        backend: As for `scan`.
    """
    if is_recording():
        raise NotFusable(
            "anyrnn.generate cannot be exported or traced, because the data decide how many steps it takes; "
            "export the step with anyrnn.export_onnx, and loop over it there"
        )
    if until is not None and not callable(until):
        raise TypeError(f"until must be a function of the output, such as lambda y: y == END, but is {until!r}")
    steps, batch_first, bound = _read_steps(steps), read_switch(batch_first, "batch_first"), bind_cell(cell)
    read_backend(backend)
    first = call_on(bound, read_first_step(x, context), state)
    call = _feeding_back(first, steps, until, batch_first or bound.batch_first)
    try:
        outputs, structure, (*carried, lengths, _) = run(call, backend)
    except (*MISFITS, NotFusable):
        with contextlib.suppress(Irreversible):  # its errors are in terms of the user's own arguments
            check_fit(first.cell, first.form, first.operands, first.layout)
        raise
    outputs = [leaf.transpose(0, 1) for leaf in outputs] if call.layout.batch_first else outputs
    final = trees.unflatten(first.form.state, carried[len(first.operands.sequences) :])
    return trees.unflatten(structure, outputs), final, lengths


def _read_steps(steps: Any) -> int:
    try:
        count = operator.index(steps)
    except TypeError:
        count = None
    if count is None or isinstance(steps, bool):
        raise TypeError(f"steps must be an integer, the most that a row may take, but is {steps!r}")
    if count < 0:
        raise ValueError(f"steps must not be negative, but is {count}")
    return count


def _feeding_back(first: Call, steps: int, until: Until | None, batch_first: bool) -> Call:
    given, rows = first.operands, first.layout.rows
    lengths = torch.zeros(rows, dtype=torch.int64, device=given.inputs[0].device)
    ended = torch.zeros_like(lengths, dtype=torch.bool)
    state = [*(leaf[0] for leaf in given.sequences), *given.state, lengths, ended]
    # A scan needs a sequence, though the step reads none.
    operands = Operands.of([ended.expand(steps, rows)], given.constants, state, [])
    grid = Grid(steps, rows, batch_first=batch_first, halts=until is not None and steps * rows > 0)
    call = Adapted(first).then(_FeedingBack(first, until), operands, lambda stepped: stepped).call
    return dataclasses.replace(call, layout=grid)


class _FeedingBack(Adapter):
    def __init__(self, first: Call, until: Until | None) -> None:
        super().__init__(first)
        self.until, self.count = until, len(first.operands.sequences)

    def step(self, inputs: list[Tensor], state: list[Tensor]) -> StepResult:
        x, (*own, length, ended) = state[: self.count], state[self.count :]
        outputs, structure, following = super().step(x + inputs[1:], own)
        y = trees.unflatten(structure, outputs)
        fed = trees.flatten_like(self.form.x, y)
        if fed is None or any(_kind(new) != _kind(old) for new, old in zip(fed, x)):
            raise WrongResult(
                "the cell's output is its next input, and so must be like x = "
                f"{sketch(trees.unflatten(self.form.x, x))}, but is {sketch(y)}; let the cell choose a token or "
                "project its output, and return (output, state)"
            )
        if self.until is not None:
            ended = self.until(y)
            is_flags = isinstance(ended, Tensor) and ended.dtype is torch.bool
            if not is_flags or ended.shape[:1] != length.shape or ended.numel() != len(length):
                raise WrongResult(
                    f"until must give a bool for each of the {len(length)} rows, but gave {sketch(ended)}; "
                    "compare, and reduce the other axes with any or all"
                )
        return StepResult(outputs, structure, [*fed, *following, length + 1, ended.reshape(length.shape)])


def _kind(leaf: Tensor) -> tuple[Any, ...]:
    return leaf.shape, leaf.is_floating_point(), leaf.is_complex()
