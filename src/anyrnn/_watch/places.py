"""Whether the loop must keep each row in its place, at steps that only some rows take.

Ordinarily the cell gets the rows that take a step and no others, which costs least, and keeps padding out of whatever
it computes over rows. But a cell may know rows by their position: through a mask of its own, or hooks that pair what
they see at different steps.
"""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from anyrnn._cell.function import name_of
from anyrnn._cell.step import StepSpec, gradients
from anyrnn._core.compare import all_close, rounding_of
from anyrnn._core.modes import has_values
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._torch import global_hooks, in_transform, without_saved_tensor_hooks
from anyrnn._watch.probe import MISFITS, try_step
from anyrnn._watch.record import Log
from anyrnn._watch.snapshot import ObjectSnapshot

_SLICING = (Tensor.__getitem__, Tensor.__setitem__, Tensor.narrow, torch.narrow)


def must_keep_places(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> bool:
    """`inputs` and `state` are those of a step of all rows."""
    rows, sampler = len(inputs[0]), Sampler()
    # A state of zeros would hide whatever it is multiplied by.
    state = [sampler.rows(RowSpec.of(leaf), rows) if leaf.is_floating_point() else leaf for leaf in state]

    # So would a weight of zeros.
    named = [weight for weight in ObjectSnapshot(cell).tensors + list(cell.parameters()) if weight.requires_grad]
    swaps = {id(weight): sampler.weight(weight.detach()) for weight in named if has_values(weight)}
    differentiates = torch.is_grad_enabled() and not in_transform()

    def step(chosen: list[int], with_gradients: bool = False) -> tuple[list[Tensor], Log]:
        arguments = [leaf.detach()[chosen] for leaf in (*inputs, *state)]
        sources = [leaf.requires_grad_() for leaf in arguments if with_gradients and leaf.is_floating_point()]
        with without_saved_tensor_hooks():
            given = arguments[: len(inputs)], arguments[len(inputs) :]
            stepped, log = try_step(cell, form, *given, alike=True, swaps=swaps)
            results = stepped.outputs + stepped.state
            upstream = [sampler.rows(RowSpec.of(leaf), 1).expand_as(leaf) for leaf in results] if sources else []
            with contextlib.suppress(RuntimeError):  # its backward may be one that only the real call can run
                results += [grad for grad in gradients(results, upstream, sources) if grad is not None]
        return results, log

    has_hooks = _has_hooks(cell)
    try:
        results, log = step([0] * rows, differentiates and not has_hooks)
    except Exception:  # the loop will say why, if it fails there too
        return has_hooks
    tolerance = rounding_of(results, 1e-4)
    try:
        holds_rows = _differ(log, step([0] * (rows + 1))[1])
    except (*MISFITS, KeyError):
        holds_rows = True
    first_row = [leaf[:1].expand_as(leaf) for leaf in results]
    if not holds_rows and not has_hooks and all_close(results, first_row, tolerance, 0.1):
        return False
    try:
        among_others = step(list(range(rows)))[0]
    except MISFITS:  # made-up state need not suit it
        return True
    mixes = not all_close(
        [leaf[0] for leaf in results[: len(among_others)]], [leaf[0] for leaf in among_others], tolerance, 0.1
    )
    if mixes and holds_rows:
        raise ValueError(
            f"{name_of(cell)} both mixes rows and knows them by their position, so it can be given neither the rows "
            "that take a step alone nor all of them; pass what it keeps for each row as context= or in the state"
        )
    return not mixes


def _has_hooks(cell: nn.Module) -> bool:
    return bool(ObjectSnapshot(cell).hooked) or any(global_hooks)


def _differ(first: Log, second: Log) -> bool:
    """In their ops, or in how much they slice from a weight. The second has one row more."""
    if first.first_reading is not None and first.ops[: first.first_reading] == second.ops[: first.first_reading]:
        return False
    if first.ops != second.ops:
        return True
    for ours, theirs, user in zip(first.numbers, second.numbers, first.users):
        op = first.ops[user]
        if ours != theirs and op[0] in _SLICING and op[4] < 0:
            return True
    return False
