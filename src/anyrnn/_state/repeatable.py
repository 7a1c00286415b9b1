"""Refuses history for a cell whose steps would come out differently when they are replayed."""

import contextlib
import weakref

import torch

from anyrnn._arguments import Call
from anyrnn._capture.environment import isolated, watching_draws
from anyrnn._capture.registry import Profile
from anyrnn._cell.call import take_step
from anyrnn._cell.probe import MISFITS, ROWS, without_hooks
from anyrnn._cell.samples import Sampler, Slot
from anyrnn._cell.sandbox import DRAWS_IN_PYTHON, trial

_verdicts: "weakref.WeakKeyDictionary[Profile, str | None]" = weakref.WeakKeyDictionary()


def require_repeatable(call: Call) -> None:
    profile = call.recognised.profile
    if profile not in _verdicts:
        with isolated(False):
            _verdicts[profile] = _find_fault(call)
    if fault := _verdicts[profile]:
        raise ValueError(
            f"history cannot replay the steps of {type(call.owner).__name__}, because it {fault}; use history=0 with "
            "connected(), or move that part out of the cell"
        )


def _find_fault(call: Call) -> str | None:
    sampler, operands = Sampler(), call.operands
    slots = [Slot.of(leaf, 2) for leaf in operands.inputs], [Slot.of(leaf) for leaf in operands.state]
    results = []
    first = [[sampler.rows(slot, ROWS) for slot in of] for of in slots]
    # The first row again, among other neighbours.
    second = [[torch.cat([leaf[:1], sampler.rows(Slot.of(leaf), ROWS - 1)]) for leaf in of] for of in first]
    for arguments in (first, second):
        with contextlib.suppress(*MISFITS), trial(call.cell, Sampler().weight) as run, watching_draws() as draws:
            results.append(take_step(without_hooks(run.cell), call.form, *arguments).state)
        if draws or run.effect == DRAWS_IN_PYTHON:
            return f"draws random numbers ({draws[0] if draws else 'in Python'})"
    for alone, among_others in zip(*results) if len(results) == 2 else ():
        if not alone.is_meta and not torch.allclose(alone[0], among_others[0], 1e-4, 1e-5, equal_nan=True):
            return "mixes rows, and a replay has other rows"
    return None
