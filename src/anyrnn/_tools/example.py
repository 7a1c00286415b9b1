"""The example that an export is given, and others like it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._cell.function import name_of
from anyrnn._cell.replica import replicate
from anyrnn._cell.step import take_step
from anyrnn._cell.stock import advice_for_sequence_model
from anyrnn._core import trees
from anyrnn._core.errors import first_line
from anyrnn._core.modes import isolated
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._run.arguments import Call, read_call, read_events
from anyrnn._run.bound_cell import bind_cell
from anyrnn._run.frozen import freeze
from anyrnn._torch import uncached
from anyrnn._watch.probe import MISFITS, check_fit, some_tokens
from anyrnn._watch.sandbox import trial

TRACED_ROWS = 5
CHECKED_ROWS = (1, 2, 7)


def refusal(call: Call, reason: str) -> ValueError:
    return ValueError(f"cannot export {name_of(call.owner)}, because {reason}")


def read_example(cell: nn.Module, x: Any, state: Any, context: Any, may_be_one_row: bool = False) -> Call:
    """A reading counts only if it works on other numbers of rows too: a vector of rows can pass for features."""

    def as_one_step() -> Any:
        events, axis = read_events(x, None), int(bind_cell(cell).batch_first)
        return trees.unflatten(events.x, [leaf.unsqueeze(axis) for leaf in events.leaves])

    misfits: list[Exception] = []
    refusals: list[Exception] = []
    of_one_row: list[Call] = []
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
        if may_be_one_row and call.layout.rows == 1:
            of_one_row.append(call)
    if of_one_row:
        return of_one_row[0]
    raise [*refusals, *misfits][0]


def _find_fixed_rows(call: Call) -> ValueError | None:
    for rows in (TRACED_ROWS, *CHECKED_ROWS):
        try:
            with trial(call.cell):
                take_step(call.cell, call.form, *sample_step(call, rows))
        except MISFITS as error:
            advice = f"let it take any batch size{advice_for_sequence_model(call.cell)}"
            return refusal(call, f"it fails on a batch of {rows} ({first_line(error)}); {advice}")
    return None


def sample_step(call: Call, rows: int, sampler: Sampler | None = None) -> tuple[list[Tensor], list[Tensor]]:
    """The caller's integers, which are valid indices, and made-up floats in case the caller's are zeros."""
    sampler, (inputs, state) = sampler or Sampler(), some_tokens(call.operands, call.layout)
    index = [row % len(state[0]) for row in range(rows)]
    made_up = [sampler.rows(RowSpec.of(leaf), rows) if leaf.is_floating_point() else leaf[index] for leaf in inputs]
    return [leaf.contiguous() for leaf in made_up], [leaf[index].contiguous() for leaf in state]


def read_on_host(cell: nn.Module, *example: Any, may_be_one_row: bool = False) -> Call:
    """On a GPU, torch's cells are ops that ONNX lacks, and TF32 would spoil the comparison."""
    read = functools.partial(read_example, may_be_one_row=may_be_one_row)
    call = read(cell, *example)
    if not call.operands.inputs[0].is_cpu:
        with contextlib.suppress(ValueError, TypeError):  # the cell names its device, or reads a global that is there
            leaves, structure = trees.flatten(example, "the example")
            return read(freeze(replicate(cell, _on_host)), *trees.unflatten(structure, map(_on_host, leaves)))
    return call


def _on_host(tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor.cpu(), requires_grad=False) if isinstance(tensor, nn.Parameter) else tensor.cpu()


@contextlib.contextmanager
def same_draws() -> Iterator[None]:
    with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        yield


def names_of(structure: trees.Structure, name: str) -> list[str]:
    """Such as `x`, `state.0` and `y.logits`."""
    if structure.kind is Tensor:
        return [name]
    steps = trees.field_names(structure) or trees.keys_of(structure)
    return [path for step, child in zip(steps, structure.children) for path in names_of(child, f"{name}.{step}")]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """The caller's modes stay out of the model, and the caller's random numbers stay as they are."""
    precise = torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False)
    with isolated(False), precise[0], precise[1], uncached(), same_draws():
        yield
