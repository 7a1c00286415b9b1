"""Refuses history for a cell whose steps would come out differently when they are replayed."""

import weakref

import torch
from torch import Tensor

from anyrnn._arguments import Call
from anyrnn._capture.environment import isolated, watching_draws
from anyrnn._capture.registry import Profile
from anyrnn._cell.call import take_step
from anyrnn._cell.probe import MISFITS, first_tokens
from anyrnn._cell.rehearsal import rehearsed
from anyrnn._cell.samples import Sampler, Slot
from anyrnn._cell.sandbox import DRAWS_IN_PYTHON, trial

# With the hooks that the cell had, which its guard does not tell apart.
_cleared: "weakref.WeakKeyDictionary[Profile, list[int]]" = weakref.WeakKeyDictionary()


def require_repeatable(call: Call) -> None:
    """For a call that has just run."""
    profile, modules = call.recognised.profile, call.cell.modules()
    hooks = (
        [key for part in modules for key in (*part._forward_pre_hooks, *part._forward_hooks)]
        if profile.obstacle
        else []
    )
    if (_cleared.get(profile) == hooks and not call.recognised.unsettled) or not call.layout.counts().any():
        return
    with isolated(False):
        fault = _find_fault(call)
    if fault:
        raise ValueError(
            f"history cannot replay the steps of {type(call.owner).__name__}, because it {fault}; use history=0 with "
            "connected(), or move that part out of the cell"
        )
    if not call.recognised.unsettled:
        _cleared[profile] = hooks


def _find_fault(call: Call) -> str | None:
    inputs, state = first_tokens(call.operands, call.layout)
    if state[0].is_meta:
        return None
    sampler = Sampler()
    with trial(call.cell, sampler.weight) as run, rehearsed(), watching_draws() as draws:

        def step(inputs: list[Tensor], state: list[Tensor]) -> list[Tensor]:
            return take_step(run.cell, call.form, inputs, state).state

        first, second = step(inputs, state), step(inputs, state)
        try:
            # The first row again, among other neighbours.
            others = step([leaf[[0, 0, -1]] for leaf in inputs], [_among_strangers(leaf, sampler) for leaf in state])
        except MISFITS:  # made-up state need not suit it
            others = first
    if draws or run.effect == DRAWS_IN_PYTHON:
        return f"draws random numbers ({draws[0] if draws else 'in Python'})"
    if not all(torch.allclose(once, twice, 0, 0, equal_nan=True) for once, twice in zip(first, second)):
        return "changes itself as it runs"
    if not all(_alike(ours[0], theirs[0]) for ours, theirs in zip(first, others)):
        return "mixes rows, and a replay has other rows"
    return None


def _among_strangers(leaf: Tensor, sampler: Sampler) -> Tensor:
    return torch.cat([leaf[:1], sampler.rows(Slot.of(leaf), 2)]) if leaf.is_floating_point() else leaf[[0, 0, -1]]


def _alike(left: Tensor, right: Tensor) -> bool:
    rough = left.element_size() < 4 or torch.is_autocast_enabled(left.device.type)
    tolerance = 0 if not (left.is_floating_point() or left.is_complex()) else 3e-2 if rough else 1e-4
    return torch.allclose(left, right, tolerance, tolerance, equal_nan=True)
