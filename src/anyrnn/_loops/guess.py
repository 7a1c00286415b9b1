"""A guess at how a step changes Python's objects, from a real step or from the loop's last run."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._core.trees import tensors_in
from anyrnn._loops.items import Items
from anyrnn._loops.places import UNBOUND, Place, PlaceId, leaves_of
from anyrnn._loops.varying import MIN_SPAN, Unfusable
from anyrnn._watch.holders import Holder, Kind
from anyrnn._watch.sandbox import DRAWS_IN_PYTHON
from anyrnn._watch.snapshot import ObjectSnapshot

Label = tuple[Any, ...]


@dataclass
class Loop:
    """One run of a loop."""

    function: Callable[[Any], Any]  # its body, which takes the item and says whether the loop ends
    root: nn.Module  # from which snapshots reach the body
    # These hold the ids of the cells of locals.
    temporaries: set[int]  # each step sets them before it reads them
    dead: set[int]  # nothing reads them after the loop
    is_joined: bool  # its function calls `stack`, `cat` or `sum`
    period: int = 1  # so many of its steps count as one
    items: Items | None = None  # what is left of them


class Growth(NamedTuple):
    axis: int | None  # None for a list or a tuple
    at_front: bool


@dataclass
class Guess:
    """Trials refine it until one does just what it says."""

    places: dict[PlaceId, Place] = field(default_factory=dict)
    counters: dict[Label, list[Any]] = field(default_factory=dict)  # a number in a place, as it enters each step
    constants: set[Label] = field(default_factory=set)  # tensors in places that no step replaces
    unreadable: set[PlaceId] = field(default_factory=set)
    tests_identity: bool = False  # as in `Scope`
    altered: set[int] = field(default_factory=set)  # the ids of tensors that are written to in place
    whole: set[int] = field(default_factory=set)  # of those, the buffers that are indexed in several ways
    # By id, the lists that it writes to, with how much each grows in a step. And where they are held.
    lists: dict[int, tuple[list[Any], int]] = field(default_factory=dict)
    list_places: list[tuple[Place, int]] = field(default_factory=list)
    fronts: set[int] = field(default_factory=set)  # the lists that grow at their front
    growing: dict[PlaceId, tuple[Growth, list[Any]]] = field(
        default_factory=dict
    )  # each with the list of its new parts
    # By the number of an op: the view that it takes of a tensor from outside, which is then indexed by the step.
    views: dict[int, Tensor] = field(default_factory=dict)
    needs_grad: set[Label] = field(default_factory=set)
    overwrites: dict[int, bool] = field(default_factory=dict)  # by the number of a write: it needs no broadcast

    def grows(self, at: PlaceId, old: Any, new: Any) -> bool:
        """Notes it if a step has replaced the value in a place with a longer one."""
        if type(old) is not type(new) or at[1] == "" or at in self.growing:
            return False
        real = self.places[at].get()
        if type(new) in (list, tuple) and len(new) > len(old) > 0:
            at_front = old[0] is not new[0]
            growth, newest = Growth(None, at_front), real[0 if at_front else -1]
        elif type(new) is Tensor and new.dim() == old.dim() and old.numel() and _is_longer(new, old):
            axis = next(axis for axis, size in enumerate(old.shape) if size != new.shape[axis])
            width = min(new.shape[axis] - old.shape[axis], old.shape[axis])
            at_front = not torch.equal(new.narrow(axis, 0, old.shape[axis]), old)
            growth, newest = Growth(axis, at_front), real.narrow(axis, -width, width)
        else:
            return False
        self.growing[at] = growth, (parts := [newest])
        self.lists[id(parts)] = parts, 1
        return True

    def add_change(self, snapshot: ObjectSnapshot, holder: Holder, keys: list[Any], is_trial: bool) -> list[Place]:
        """Gives the new places."""
        value = holder.value
        if holder.kind is Kind.GENERATOR:
            raise Unfusable(DRAWS_IN_PYTHON)
        if holder.kind is Kind.ARRAY or isinstance(value, set):
            if is_trial:
                raise Unfusable(f"it writes to {snapshot.name_of(value)}")
            return []
        if holder.kind is Kind.SEQUENCE and type(value) is list:
            growth = len(value) - len(holder.contents)
            is_filled = len(value) >= MIN_SPAN and sum(map(operator.is_not, value, holder.contents)) == 1
            if growth > 0 or (is_filled and not growth and not is_trial):
                if id(value) in self.lists:
                    raise Unfusable(f"it writes to the list {snapshot.name_of(value)} in a way that cannot be followed")
                self.lists[id(value)] = value, growth
                return []
        places = [Place(holder, key, snapshot.name_of(holder.owner, key)) for key in keys]
        self.places.update({place.id: place for place in places})
        return places


def _is_longer(new: Tensor, old: Tensor) -> bool:
    differences = [size - earlier for size, earlier in zip(new.shape, old.shape) if size != earlier]
    return len(differences) == 1 and differences[0] > 0 and new.dtype == old.dtype


def counting(first: Any, stride: Any, steps: int) -> list[Any]:
    return list(itertools.accumulate(itertools.repeat(stride, steps), initial=first))


def _versions(tensors: list[Tensor]) -> dict[int, int]:
    return {id(tensor): 0 if tensor.is_inference() else tensor._version for tensor in tensors}


class Before:
    """A snapshot ahead of a real step."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._snapshot = loop, ObjectSnapshot(loop.root)
        self._versions = _versions(self._snapshot.tensors)

    def has_tensors(self) -> bool:
        snapshot = self._snapshot
        return bool(snapshot.tensors) or any(tensors_in(holder.present()) for holder, _ in snapshot.changes())

    def guess(self, steps: int) -> Guess:
        snapshot, guess = self._snapshot, Guess()
        guess.altered = {at for at, version in _versions(snapshot.tensors).items() if version != self._versions[at]}
        for holder, keys in snapshot.changes():
            is_temporary = id(holder.value) in self._loop.temporaries
            for place in () if is_temporary else guess.add_change(snapshot, holder, keys, is_trial=False):
                old = leaves_of(tuple(holder.contents) if place.key == "" else holder.contents.get(place.key))
                for path, new in leaves_of(place.get()).items():
                    if type(new) in (int, float) and type(old.get(path)) in (int, float) and new != old[path]:
                        guess.counters["place", place.id, path] = counting(new, new - old[path], steps)
        return guess


def _route(snapshot: ObjectSnapshot, value: Any) -> tuple[Any, ...]:
    """How it is reached, in terms that hold for the loop's next run too."""
    parent, key = snapshot.origin_of(value)
    return type(parent), key, snapshot.origin_of(parent)[1]


def _route_of_place(snapshot: ObjectSnapshot, holder: Holder, key: Any) -> tuple[Any, ...]:
    return key, holder.kind, None if holder.owner is None else _route(snapshot, holder.owner)


class Habit:
    """A guess that has proved right. It holds none of the loop's objects."""

    def __init__(self, guess: Guess, snapshot: ObjectSnapshot) -> None:
        routes = {at: _route_of_place(snapshot, place.holder, place.key) for at, place in guess.places.items()}
        self._places = {routes[at]: (place.name, at in guess.unreadable) for at, place in guess.places.items()}
        self._keys = {place.key for place in guess.places.values()}
        self._strides = {
            (routes[at], path): values[1] - values[0]
            for (_, at, path), values in guess.counters.items()
            if at in routes and type(values[0]) in (int, float)
        }
        self._constants, self._needs_grad = (
            {(routes[label[1]], label[2]) for label in labels if label[0] == "place" and label[1] in routes}
            for labels in (guess.constants, guess.needs_grad)
        )
        self._lists = {
            _route(snapshot, real): growth for at, (real, growth) in guess.lists.items() if at in snapshot.holders
        }
        altered = [tensor for tensor in snapshot.tensors if id(tensor) in guess.altered]
        self._altered = {_route(snapshot, tensor): id(tensor) in guess.whole for tensor in altered}

    def guess(self, snapshot: ObjectSnapshot, steps: int) -> Guess:
        guess = Guess()
        for holder in snapshot.holders.values():
            is_sequence = holder.kind is Kind.SEQUENCE
            if type(holder.value) is list and (route := _route(snapshot, holder.value)) in self._lists:
                guess.lists[id(holder.value)] = holder.value, self._lists[route]
            elif is_sequence or type(holder.contents) is dict:
                for key in self._keys.intersection([""] if is_sequence else holder.contents):
                    if (route := _route_of_place(snapshot, holder, key)) in self._places:
                        self._add(guess, Place(holder, key, self._places[route][0]), route, steps)
        for tensor in snapshot.tensors if self._altered else ():
            if (route := _route(snapshot, tensor)) in self._altered:
                guess.altered.add(id(tensor))
                guess.whole.update([id(tensor)] * self._altered[route])
        return guess

    def _add(self, guess: Guess, place: Place, route: tuple[Any, ...], steps: int) -> None:
        if (value := place.get()) is UNBOUND:
            return
        guess.places[place.id] = place
        guess.unreadable.update([place.id] * (self._places[route][1] and value is not None))
        for path, leaf in leaves_of(value).items():
            label = "place", place.id, path
            guess.constants.update([label] * ((route, path) in self._constants))
            guess.needs_grad.update([label] * ((route, path) in self._needs_grad))
            if (route, path) in self._strides and type(leaf) in (int, float):
                guess.counters[label] = counting(leaf, self._strides[route, path], steps)
