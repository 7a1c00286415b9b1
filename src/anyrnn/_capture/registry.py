"""Remembers what has been learned about cells, for as long as their guards hold.

Cells that pass the same guard share a `Profile`, so a copy of a model compiles nothing. Nothing here is
written to disk: a trace is only valid for the code in this process.
"""

import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._capture.capture import Capture, capture
from anyrnn._capture.environment import find_obstacle, isolated
from anyrnn._capture.signature import Signature
from anyrnn._capture.transforms import mappable
from anyrnn._cell.call import Form
from anyrnn._cell.probe import ZeroState, find_zero_state
from anyrnn._cell.samples import Slot
from anyrnn._cell.watch import Watch
from anyrnn._errors import NotFusable

MAX_CLASSES = 128
MAX_PROFILES = 32  # for each class
MAX_SIGNATURES = 32  # for each profile

# A cell whose attributes change at every call would spend its time being traced. It may be traced anew this
# many times in a burst, and after that once in so many calls.
MAX_RETRACES = 16
CALLS_PER_RETRACE = 64


class Profile:
    def __init__(self, cell: nn.Module) -> None:
        watch = Watch(cell)
        self.guard = watch.guard()
        self.obstacle = watch.obstacle
        self.weight_names = list(watch.tensors)
        self._zero_states: dict[Any, ZeroState] = {}
        self._captures: dict[Signature, Capture | str] = {}

    def zero_state(self, cell: nn.Module, form: Form, inputs: tuple[Slot, ...], weights: list[Tensor]) -> ZeroState:
        key = (form, inputs, torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled())
        found = self._zero_states.get(key)
        if found is None:
            with _lock, isolated(False), mappable():
                found = find_zero_state(cell, form, inputs)
                if find_obstacle(weights, inputs[0].device) is None:
                    _remember(self._zero_states, key, found, MAX_SIGNATURES)
        return found

    def knows(self, signature: Signature) -> bool:
        return signature in self._captures

    def capture(self, cell: nn.Module, weights: list[Tensor], signature: Signature, rows: int) -> Capture:
        found = self.obstacle or self._captures.get(signature)
        if found is None:
            with _lock:
                try:
                    named = dict(zip(self.weight_names, weights))
                    found = self._captures.get(signature) or capture(cell, named, self.guard, signature, rows)
                except NotFusable as refusal:
                    found = str(refusal)
                _remember(self._captures, signature, found, MAX_SIGNATURES)
        if isinstance(found, str):
            raise NotFusable(found)
        return found


@dataclass(slots=True)
class Acquaintance:
    """What is kept for one cell object, while it lives."""

    profile: Profile | None = None
    retraces_left: float = MAX_RETRACES
    warned: bool = False


@dataclass(slots=True)
class Recognised:
    profile: Profile
    weights: list[Tensor]
    unsettled: str | None = None  # the profile is out of date, because this keeps changing
    sealed: bool = False  # neither the cell nor the values of its weights can change


_lock = threading.RLock()
_profiles: dict[type, list[Profile]] = {}
_acquaintances: dict[int, Acquaintance] = {}


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


def acquaintance(cell: nn.Module) -> Acquaintance:
    known = _acquaintances.get(id(cell))
    if known is None:
        known = _acquaintances.setdefault(id(cell), Acquaintance())
        weakref.finalize(cell, _acquaintances.pop, id(cell), None).atexit = False
    return known


def seal(cell: nn.Module) -> Recognised:
    """The profile is shared with no other cell, so what is made from it may hold this one's weights."""
    profile = Profile(cell)
    weights = profile.guard(cell)
    if isinstance(weights, str):
        return Recognised(profile, [], weights or "an attribute")
    return Recognised(profile, weights, sealed=True)


def recognise(cell: nn.Module, insist: bool, owner: nn.Module | None = None) -> Recognised:
    """With `insist`, the profile is up to date however often the cell changes. `owner` stands for a passing cell."""
    known = acquaintance(cell if owner is None else owner)
    known.retraces_left = min(known.retraces_left + 1 / CALLS_PER_RETRACE, MAX_RETRACES)
    last = known.profile
    changed = last.guard(cell) if last else ""
    if last and not isinstance(changed, str):
        return Recognised(last, changed)
    with _lock:
        profiles = _profiles.pop(type(cell), [])
        _remember(_profiles, type(cell), profiles, MAX_CLASSES)
        for profile in profiles:
            if not isinstance(weights := profile.guard(cell), str):
                known.profile = profile
                return Recognised(profile, weights)
        if last and known.retraces_left < 1 and not insist:
            return Recognised(last, [], str(changed) or "an attribute")
        known.retraces_left = max(known.retraces_left - 1, 0)
        profile = known.profile = Profile(cell)
        profiles[:] = [profile, *profiles[: MAX_PROFILES - 1]]
        if isinstance(weights := profile.guard(cell), str):  # another thread is changing it right now
            return Recognised(profile, [], weights or "an attribute")
        return Recognised(profile, weights)


def _remember(table: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
