"""Reads the example that the caller gives, and makes others like it."""

from typing import Any

from torch import Tensor, nn

from anyrnn import _tree
from anyrnn._arguments import Call, read_call, read_events
from anyrnn._cell.call import take_step
from anyrnn._cell.function import name_of
from anyrnn._cell.probe import MISFITS, check_fit, some_tokens
from anyrnn._cell.samples import Sampler, Slot
from anyrnn._cell.sandbox import trial
from anyrnn._errors import first_line
from anyrnn._subject import read_subject

TRACED_ROWS = 5
CHECKED_ROWS = (1, 2, 7)


def refusal(call: Call, reason: str) -> ValueError:
    return ValueError(f"cannot export {name_of(call.owner)}, because {reason}")


def read_example(cell: nn.Module, x: Any, state: Any, context: Any) -> Call:
    """A reading counts only if it works on other numbers of rows too: a vector of rows can pass for features."""

    def as_one_step() -> Any:
        events, axis = read_events(x, None), int(read_subject(cell).batch_first)
        return _tree.unflatten(events.x, [leaf.unsqueeze(axis) for leaf in events.leaves])

    misfits: list[Exception] = []
    refusals: list[Exception] = []
    for whole in (True, False):
        try:
            call = read_call(cell, x if whole else as_one_step(), state, context=context)
            check_fit(call.cell, call.form, call.operands, call.layout)
        except (ValueError, TypeError) as error:
            misfits.append(error)
            continue
        if call.operands.inputs[0].is_meta:
            raise refusal(call, "it is on the meta device, and has no weights")
        if (fixed := _find_fixed_rows(call)) is None:
            return call
        refusals.append(fixed)
    raise [*refusals, *misfits][0]


def _find_fixed_rows(call: Call) -> ValueError | None:
    for rows in (TRACED_ROWS, *CHECKED_ROWS):
        try:
            with trial(call.cell):
                take_step(call.cell, call.form, *sample_step(call, rows))
        except MISFITS as error:
            return refusal(call, f"it fails on a batch of {rows} ({first_line(error)}); let it take any batch size")
    return None


def sample_step(call: Call, rows: int, sampler: Sampler | None = None) -> tuple[list[Tensor], list[Tensor]]:
    """The caller's integers, which are valid indices, and made-up floats in case the caller's are zeros."""
    sampler, (inputs, state) = sampler or Sampler(), some_tokens(call.operands, call.layout)
    index = [row % len(state[0]) for row in range(rows)]
    made_up = [sampler.rows(Slot.of(leaf), rows) if leaf.is_floating_point() else leaf[index] for leaf in inputs]
    return [leaf.contiguous() for leaf in made_up], [leaf[index].contiguous() for leaf in state]
