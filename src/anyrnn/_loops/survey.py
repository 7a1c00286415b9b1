"""Finds out what a loop's step does, by trials of its body that leave no trace.

What a real step has just changed is the first guess. A trial then puts stand-ins wherever the guess says, and mends it
if anything else changes, or a counter takes other values.
"""

import collections
import contextlib
import itertools
import operator
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._core.errors import first_line
from anyrnn._core.trees import tensors_in
from anyrnn._loops.body import Body, Guess, Label, Wrong
from anyrnn._loops.items import Items
from anyrnn._loops.places import UNBOUND, Place, Unreadable, leaves_of, mutable_parts
from anyrnn._loops.varying import MIN_SPAN, NUMBERS, Span, Unfusable, Varying, count_equal, values_of
from anyrnn._torch import without_torch_dispatch, without_torch_function
from anyrnn._watch.holders import Holder, Kind
from anyrnn._watch.record import Log, Recording, bridged
from anyrnn._watch.sandbox import DRAWS_IN_PYTHON, Changes, MeetsHook, Sandbox, hook_kind, recorded
from anyrnn._watch.snapshot import ATOMS, Irreversible, ObjectSnapshot

MAX_TRIALS, MAX_COUNTER_GUESSES = 12, 3

# A trial stops before it calls what it could not take back.
_PURE_MODULES = {"builtins", "math", "cmath", "_operator", "_functools", "itertools", "collections", "_abc"}
_PURE_MODULES |= {"torch", "numpy", "re", "_bisect", "_heapq", "_random", "random"}
_IMPURE_NAMES = {"open", "input", "exec", "eval", "breakpoint", "send", "tofile", "dump"}
_IMPURE_MODULES = ("torch.optim", "torch.distributed.", "torch.random", "torch.serialization", "torch.utils.data")
_IMPURE_MODULES += ("torch.profiler", "torch.utils.tensorboard", "torch._C._distributed", "warnings", "numpy.lib")  # type: ignore[assignment]


@dataclass
class Loop:
    """One run of a loop."""

    function: Callable[[Any], Any]  # its body, which takes the item and says whether the loop ends
    root: nn.Module  # from which snapshots reach the body
    temporaries: set[int]  # the ids of the cells of locals that each step sets before it reads them
    items: Items | None = None  # what is left of them


@dataclass
class Trial:
    body: Body
    log: Log
    snapshot: ObjectSnapshot
    originals: dict[Label, Tensor]
    stand_ins: dict[Label, Tensor]
    left: dict[Hashable, Any]  # in each place
    changes: Changes
    moved: set[int]  # the ids of all tensors that it has stored anywhere
    read: set[Label]  # by an op
    first_steps: int  # of its span, as it began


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
            for place in _add_change(guess, self._loop, snapshot, holder, keys, is_trial=False):
                old = leaves_of(holder.contents if place.key == "" else holder.contents.get(place.key))
                old = {path[place.key == "" :]: leaf for path, leaf in old.items()}
                for path, new in leaves_of(place.get()).items():
                    earlier = old.get(path[place.key == "" :])
                    if type(new) in (int, float) and type(earlier) in (int, float) and new != earlier:
                        guess.counters["place", place.id, path] = _counting(new, new - earlier, steps)
        return guess


def _versions(tensors: list[Tensor]) -> dict[int, int]:
    return {id(tensor): 0 if tensor.is_inference() else tensor._version for tensor in tensors}


def _counting(first: Any, stride: Any, steps: int) -> list[Any]:
    return list(itertools.accumulate(itertools.repeat(stride, steps), initial=first))


def _add_change(
    guess: Guess, loop: Loop, snapshot: ObjectSnapshot, holder: Holder, keys: list[Any], is_trial: bool
) -> list[Place]:
    """Gives the new places."""
    value = holder.value
    if id(value) in loop.temporaries:
        return []
    if holder.kind is Kind.GENERATOR:
        raise Unfusable(DRAWS_IN_PYTHON)
    if holder.kind is Kind.ARRAY or isinstance(value, set):
        if is_trial:
            raise Unfusable(f"it writes to {snapshot.name_of(value)}")
        return []
    if holder.kind is Kind.SEQUENCE and type(value) is list:
        growth = len(value) - len(holder.contents)
        if growth > 0 or (not is_trial and not growth and len(value) >= MIN_SPAN and _changes_one(holder)):
            if id(value) in guess.lists:
                raise Unfusable(f"it writes to the list {snapshot.name_of(value)} in a way that cannot be followed")
            guess.lists[id(value)] = value, growth
            return []
    places = [Place(holder, key, snapshot.name_of(holder.owner, key)) for key in keys]
    guess.places.update({place.id: place for place in places})
    return places


def _changes_one(holder: Holder) -> bool:
    return sum(map(operator.is_not, holder.value, holder.contents)) == 1


def _vet(callee: Any) -> None:
    if isinstance(callee, types.FrameType):
        module, name = callee.f_globals.get("__name__", ""), callee.f_code.co_name
        is_pure = not module.startswith(_IMPURE_MODULES)
    else:
        owner, name = callee.__self__, callee.__name__
        is_function = owner is None or isinstance(owner, types.ModuleType) or callee.__module__
        module = (callee.__module__ or "torch") if is_function else type(owner).__module__
        is_pure = module.partition(".")[0] in _PURE_MODULES or isinstance(owner, (Tensor, list, dict, tuple, type))
        is_pure = is_pure and name not in _IMPURE_NAMES and not module.startswith(_IMPURE_MODULES)
    if not is_pure:
        raise Unfusable(f"it calls {module}.{name}, which must run at every step")


def survey(loop: Loop, guess: Guess, steps: int) -> Trial:
    guesses = collections.Counter[Label]()
    for _ in range(MAX_TRIALS):
        with contextlib.suppress(Wrong):
            trial = _try(loop, guess, steps)
            if not _mend(trial, guesses):
                return trial
    raise Unfusable("what its steps change does not settle")


def _prepare(guess: Guess, snapshot: ObjectSnapshot) -> None:
    """A place inside the value of another is reached through that one's copy."""
    reached = {at: place for at, place in guess.places.items() if at[0] in snapshot.holders}  # type: ignore[index]
    inside: set[int] = set()
    for at, place in reached.items():
        if place.get() is UNBOUND:
            raise Unfusable(f"it deletes {place.name}")
        for part in () if at in guess.unreadable else mutable_parts(place.get()).values():
            inside |= {id(part), id(getattr(part, "__dict__", part))}
    guess.lists = {at: pair for at, pair in guess.lists.items() if at not in inside and at in snapshot.holders}
    guess.list_places = []
    for holder in snapshot.holders.values() if guess.lists else ():
        if type(holder.contents) is dict and holder.kind is not Kind.GENERATOR:
            held = [(key, id(value)) for key, value in holder.contents.items() if id(value) in guess.lists]
            guess.list_places += [(Place(holder, key, ""), at) for key, at in held]
        elif type(holder.value) is list and id(holder.value) not in guess.lists:
            held = [(key, id(value)) for key, value in enumerate(holder.contents) if id(value) in guess.lists]
            guess.list_places += [(Place(holder, key, ""), at) for key, at in held]
    taken = {at for place, _ in guess.list_places for at in (place.id, (place.id[0], ""))}
    guess.places = {at: place for at, place in reached.items() if at[0] not in inside and at not in taken}  # type: ignore[index]


def _try(loop: Loop, guess: Guess, steps: int) -> Trial:
    originals, stand_ins, recording = dict[Label, Tensor](), dict[Label, Tensor](), Recording()
    codes: dict[int, Label] = {}

    def provide(label: Label, first: Callable[[], Tensor]) -> Tensor:
        with without_torch_function(), without_torch_dispatch():
            originals[label] = tensor = first()
            needs_grad = (tensor.requires_grad or label in guess.needs_grad) and has_grad
            with torch.inference_mode(False), torch.enable_grad():  # for a version, which shows a write
                stand_ins[label] = tensor.detach().clone().requires_grad_(needs_grad).clone()
        codes[len(recording.made)] = label
        recording.give([stand_ins[label]])
        return stand_ins[label]

    has_grad, sandbox = torch.is_grad_enabled(), Sandbox(loop.root, runs_hooks=False)
    snapshot, body = sandbox.snapshot, Body(guess, Span(steps), provide, lambda tensor: not recording.has_made(tensor))
    body.is_double = any(tensor.dtype is torch.float64 for tensor in snapshot.tensors)
    known, was_opaque = len(snapshot.scope.codes), snapshot.opaque

    def vet(callee: Any) -> None:
        if snapshot.opaque and not was_opaque:
            raise Wrong
        _vet(callee)

    try:
        with sandbox, snapshot.learning(False, vet):
            _prepare(guess, snapshot)
            early = set(snapshot.holders)
            try:
                with recorded(recording), bridged(True) if was_opaque else contextlib.nullcontext():
                    body.run(loop.function, loop.items)
                left = {at: place.get() for at, place in guess.places.items()}
                if any(place.get() is not body.lists[at] for place, at in guess.list_places):
                    raise Unfusable("it replaces a list that it writes to")
            finally:
                body.restore()
            if len(snapshot.scope.codes) > known or snapshot.opaque != was_opaque:
                raise Wrong
            if recording.log.written:
                raise _writes_to(guess, recording.log.written)
            changes = snapshot.changes()
            values = [Place(holder, key, "").get() for holder, keys in changes for key in keys if holder.kind in _KEYED]
            moved = {id(leaf) for value in [*values, *left.values()] for leaf in leaves_of(value).values()}
            _require_expected(loop, body, snapshot, changes, early)
    except MeetsHook as met:
        module = met.args[0]
        raise Unfusable(f"{snapshot.name_of(module)} has a {hook_kind(module)}, which must run at every step") from None
    except Irreversible as why:
        raise Unfusable(str(why)) from None
    except Exception as error:
        if len(snapshot.scope.codes) > known:
            raise Wrong from None
        raise Unfusable(f"a step fails on stand-ins ({first_line(error)})") from None
    log = recording.log
    read = {codes[code] for op in log.ops for code in op[4:-2] if type(code) is int and code in codes}
    read |= {label for label, tensor in stand_ins.items() if id(tensor) in body.asked}
    recording.release()
    return Trial(body, log, snapshot, originals, stand_ins, left, changes, moved, read, steps)


_KEYED = (Kind.ATTRIBUTES, Kind.ITEMS, Kind.NAMES, Kind.CLASS, Kind.SLOTS, Kind.CELL)


def _writes_to(guess: Guess, written: list[Tensor]) -> BaseException:
    new = set(map(id, written)) - guess.altered
    guess.altered |= new
    return Wrong() if new else Unfusable("it writes to a tensor in a way that cannot be followed")


def _require_expected(loop: Loop, body: Body, snapshot: ObjectSnapshot, changes: Changes, early: set[int]) -> None:
    """Of the changes outside the places. `early` are the holders that the snapshot had before the step."""

    def is_same(holder: Holder, key: Any) -> bool:
        """After `h += x`, `h` names the stand-in."""
        if holder.kind is Kind.SEQUENCE:
            expected = [(old, body.swaps.get(id(old), old)) for old in holder.contents]
            pairs = zip(holder.value, expected)
            return len(holder.value) == len(expected) and all(new is a or new is b for new, (a, b) in pairs)
        return holder.kind in _KEYED and Place(holder, key, "").get() is body.swaps.get(id(holder.contents.get(key)), 0j)

    others = [(holder, keys) for holder, keys in changes if id(holder.value) not in loop.temporaries]
    others = [(holder, [key for key in keys if not is_same(holder, key)]) for holder, keys in others]
    others = [(holder, keys) for holder, keys in others if keys]
    if late := [holder for holder, _ in others if id(holder.value) not in early]:  # the step may have made these
        snapshot.undo()
        made = set(map(id, snapshot.no_longer_reached(late)))
        others = [(holder, keys) for holder, keys in others if id(holder) not in made]
    for holder, keys in others:
        _add_change(body.guess, loop, snapshot, holder, keys, is_trial=True)
    if others:
        raise Wrong


def _mend(trial: Trial, guesses: "collections.Counter[Label]") -> bool:
    """Whether the guess has been wrong about what the places are left with."""
    body, guess, is_wrong = trial.body, trial.body.guess, False
    for at, written in body.lists.items():
        if written.appended != written.growth:
            guess.lists[at], is_wrong = (written.real, written.appended), True
    for at, place in list(guess.places.items()):
        entered, left = body.entered[at], trial.left[at]
        if left is entered and (at in guess.unreadable or mutable_parts(left)):
            del guess.places[at]  # if anything changes, it is inside
            is_wrong = True
        elif at in guess.unreadable:
            if left is None or left is UNBOUND:
                raise Unfusable(f"{place.name} is not the same kind of value at each step", 1)
        else:
            is_wrong |= _mend_place(trial, place, guesses)
    for at, tensor in body.altered.items():
        label = "altered", at
        if trial.stand_ins[label].requires_grad and not tensor.requires_grad and label not in guess.needs_grad:
            guess.needs_grad.add(label)
            is_wrong = True
    return is_wrong


def _mend_place(trial: Trial, place: Place, guesses: "collections.Counter[Label]") -> bool:
    guess, is_wrong = trial.body.guess, False
    entered, left = leaves_of(trial.body.entered[place.id]), leaves_of(trial.left[place.id])
    unsteady = Unfusable(f"{place.name} is not the same kind of value at each step", 1)
    if list(entered) != list(left):
        raise unsteady
    for (path, old), new in zip(entered.items(), left.values()):
        label = "place", place.id, path
        if type(new) is Unreadable:
            raise Unfusable(f"it carries an object in {place.name} that is not made of tensors")
        if isinstance(old, NUMBERS) and isinstance(new, NUMBERS):
            is_wrong |= _mend_counter(trial.body, label, old, new, guesses, place.name)
        elif isinstance(old, Tensor) and isinstance(new, Tensor):
            if label in guess.constants:
                if new is not old and new is not trial.body.swaps.get(id(old)):
                    raise unsteady
            elif new is old:
                guess.constants.add(label)
                is_wrong |= label in trial.read or sum(leaf is old for leaf in _all_left(trial)) > 1
            elif new.requires_grad and not old.requires_grad:
                guess.needs_grad.add(label)
                is_wrong = True
        elif new is not old and not (type(new) in ATOMS and type(old) is type(new) and old == new):
            if any(leaf is None or isinstance(leaf, (Tensor, *NUMBERS)) for leaf in (old, new)):
                raise unsteady
            guess.unreadable.add(place.id)
            return True
    return is_wrong


def _all_left(trial: Trial) -> list[Any]:
    values = [*trial.left.values(), *(slot.value for slot in trial.body.slots.values() if slot.is_written)]
    return [leaf for value in values for leaf in leaves_of(value).values()]


def _mend_counter(
    body: Body, label: Label, old: Any, new: Any, guesses: "collections.Counter[Label]", name: str
) -> bool:
    """Each step must leave the number that the next was given."""
    span, first = body.span, next(iter(values_of(old)))
    right = count_equal(itertools.islice(values_of(old), 1, None), values_of(new), span.steps)
    if right >= span.steps - 1:
        return False
    guesses[label] += 1
    if guesses[label] > MAX_COUNTER_GUESSES:
        span.cut(right + 1, f"the number in {name} changes in a way that cannot be foreseen")
        return False
    if type(new) is not Varying:
        is_stepping = type(old) is not Varying and not isinstance(new, bool)
        values = _counting(first, new - first, span.steps) if is_stepping else [first] + [new] * span.steps
    elif len(new.made_by) == 3 and any(operand is old for operand in new.made_by[1:]):
        function, left, other = new.made_by
        step = function if left is old else lambda total, term: function(term, total)
        terms = itertools.islice(values_of(other if left is old else left), span.steps)
        try:
            values = list(itertools.accumulate(terms, step, initial=first))
        except ArithmeticError:
            raise Unfusable(f"the number in {name} overflows") from None
    else:
        values = [first, *new.values]
    body.guess.counters[label] = values
    return True
