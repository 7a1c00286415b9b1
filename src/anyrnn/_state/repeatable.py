"""Refuses history for a cell whose steps would come out differently when they are replayed."""

import torch
from torch import Tensor

from anyrnn._arguments import Call
from anyrnn._capture.environment import isolated
from anyrnn._capture.registry import acquaintance
from anyrnn._cell.call import take_step
from anyrnn._cell.function import name_of
from anyrnn._cell.holders import Kind
from anyrnn._cell.probe import MISFITS, some_tokens
from anyrnn._cell.record import Recording
from anyrnn._cell.samples import Sampler, Slot
from anyrnn._cell.sandbox import trial
from anyrnn._cell.snapshot import HOOKS, Snapshot


def require_repeatable(call: Call) -> None:
    """For a call that has just run."""
    known, snapshot = acquaintance(call.owner), Snapshot(call.cell)
    hooks = [key for module in snapshot.hooked for name in HOOKS for key in getattr(module, name)]
    rates = [
        item
        for holder in snapshot.holders.values()
        if holder.kind is Kind.ATTRIBUTES
        for item in holder.contents.values()
    ]
    fingerprint = hash((snapshot.fingerprint(), *hooks, *[rate == 0 for rate in rates if type(rate) is float]))
    if known.repeatable == fingerprint or not call.layout.counts().any():
        return
    with isolated(False):
        fault = _find_fault(call)
    if fault:
        raise ValueError(
            f"history cannot replay the steps of {name_of(call.owner)}, because it {fault}; use history=0 with "
            "connected(), or move that part out of the cell"
        )
    known.repeatable = fingerprint


def _find_fault(call: Call) -> str | None:
    inputs, state = some_tokens(call.operands, call.layout)
    if state[0].is_meta:
        return None
    sampler = Sampler()
    swaps = {id(weight): sampler.weight(weight.detach()) for weight in call.cell.parameters()}
    with trial(call.cell, Recording(swaps=swaps)) as run:

        def step(inputs: list[Tensor], state: list[Tensor]) -> list[Tensor]:
            return take_step(call.cell, call.form, inputs, state).state

        first, present = step(inputs, state), run.sandbox.snapshot.present()
        second = step(inputs, state)
        counts = [
            run.sandbox.snapshot.name_of(holder.owner, key)
            for holder, keys in run.sandbox.snapshot.changes(present)
            for key in keys
            if key != "" and type(holder.present().get(key)) is int
        ]
        try:
            # The first row again, among other neighbours.
            others = step([leaf[[0, 0, -1]] for leaf in inputs], [_among_strangers(leaf, sampler) for leaf in state])
        except MISFITS:  # made-up state need not suit it
            others = first
    if run.log.drawing or any(holder.kind is Kind.GENERATOR for holder, _ in run.sandbox.changes):
        return f"draws random numbers ({next(iter(run.log.drawing.values()), 'in Python')})"
    if counts:
        return f"changes itself as it runs: it counts in {counts[0]}"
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
