"""Finds out what a loop's step does, by trials of its body that leave no trace.

What a real step has just changed is the first guess. A trial then puts stand-ins wherever the guess says, and mends it
if anything else changes, or a counter takes other values.
"""

import collections
import contextlib
import itertools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyrnn._core.errors import first_line
from anyrnn._core.trees import LEAF
from anyrnn._loops.body import Body
from anyrnn._loops.collected import Growing
from anyrnn._loops.guess import Guess, Habit, Label, Loop, counting
from anyrnn._loops.places import UNBOUND, Place, PlaceId, Unreadable, leaves_of, mutable_parts
from anyrnn._loops.rewrite import is_rewritten
from anyrnn._loops.varying import NUMBERS, NewWay, Span, Unfusable, Varying, Wrong, count_equal, values_of
from anyrnn._torch import without_torch_dispatch, without_torch_function
from anyrnn._trace.cache import remember
from anyrnn._watch.holders import Holder, Kind
from anyrnn._watch.record import Log, Recording, bridged
from anyrnn._watch.sandbox import Changes, MeetsHook, Sandbox, hook_kind, recorded
from anyrnn._watch.scope import Irreversible, asks_for_type, is_followed
from anyrnn._watch.snapshot import ATOMS, ObjectSnapshot

MAX_TRIALS, MAX_COUNTER_GUESSES, MAX_VETTED = 12, 3, 1024

# A trial stops before it calls what it could not take back.
_PURE_MODULES = {"builtins", "math", "cmath", "_operator", "_functools", "itertools", "collections", "_abc"}
_PURE_MODULES |= {"torch", "numpy", "re", "_bisect", "_heapq", "_random", "random"}
_IMPURE_NAMES = {"open", "input", "exec", "eval", "breakpoint", "send", "tofile", "dump"}
_IMPURE_MODULES = ("torch.optim", "torch.distributed.", "torch.random", "torch.serialization", "torch.utils.data")
_IMPURE_MODULES += ("torch.profiler", "torch.utils.tensorboard", "torch._C._distributed", "warnings", "numpy.lib")  # type: ignore[assignment]


@dataclass
class Trial:
    body: Body
    log: Log
    snapshot: ObjectSnapshot
    originals: dict[Label, Tensor]
    stand_ins: dict[Label, Tensor]
    left: dict[PlaceId, Any]  # in each place, fresh ones too
    fresh: dict[PlaceId, Place]  # that it has set, and cannot have read
    changes: Changes
    tensors: dict[Label, Tensor]  # as from `tensors_left`
    read: set[Label]  # by an op
    first_steps: int  # of its span, as it began
    outside: set[int]  # the ids of the holders from before the step


class Vetted:
    """The ways through a body that trials have followed call by call, which is slow."""

    def __init__(self) -> None:
        self.branches: dict[int, list[Any]] = {}  # by the fingerprint of the settings


def _vet(callee: Any) -> None:
    if isinstance(callee, types.FrameType):
        module, name = callee.f_globals.get("__name__", ""), callee.f_code.co_name
        is_pure = is_followed(module) or not module.startswith(_IMPURE_MODULES)
        may_ask = is_followed(module) and asks_for_type(callee.f_code) and not is_rewritten(callee.f_code)
        if may_ask and any(type(value) is Varying for value in callee.f_locals.values()):
            raise Unfusable(f"{name} may ask for the type of the step's number")
    else:
        owner, name = callee.__self__, callee.__name__
        is_function = owner is None or isinstance(owner, types.ModuleType) or callee.__module__
        module = (callee.__module__ or "torch") if is_function else type(owner).__module__
        is_pure = module.partition(".")[0] in _PURE_MODULES or isinstance(owner, (Tensor, list, dict, tuple, type))
        is_pure = is_pure and name not in _IMPURE_NAMES and not module.startswith(_IMPURE_MODULES)
    if not is_pure:
        raise Unfusable(f"it calls {module}.{name}, which must run at every step")


def survey(loop: Loop, guess: Guess | Habit, steps: int, vetted: Vetted) -> Trial:
    guesses, is_known = collections.Counter[Label](), True
    for _ in range(MAX_TRIALS):
        sandbox = Sandbox(loop.root, runs_hooks=False)
        guess = guess.guess(sandbox.snapshot, steps) if isinstance(guess, Habit) else guess
        settings = hash(tuple(sandbox.snapshot.settings))
        known = vetted.branches.get(settings) if is_known else None
        try:
            trial = _try(loop, sandbox, guess, Span(steps, known), known is None)
        except NewWay:
            is_known = False
        except Wrong:
            continue
        else:
            remember(vetted.branches, settings, trial.body.span.branches, MAX_VETTED)
            if not _mend(trial, guesses):
                return trial
    raise Unfusable("what its steps change does not settle")


def tensors_left(body: Body, left: dict[PlaceId, Any]) -> dict[Label, Tensor]:
    """By "left" and the label of where they lie."""
    values: dict[Label, Any] = {("place", at): value for at, value in left.items()}
    values |= {("slot", at): slot.value for at, slot in body.slots.items()}
    found = {
        ("left", *where, path): body.swaps.get(id(leaf), leaf)
        for where, value in values.items()
        for path, leaf in leaves_of(value).items()
        if issubclass(type(leaf), Tensor)
    }
    return found | {("left", "altered", at): body.swaps[at] for at in body.altered}


def _prepare(guess: Guess, snapshot: ObjectSnapshot) -> None:
    """A place inside the value of another is reached through that one's copy."""
    reached = {at: place for at, place in guess.places.items() if at[0] in snapshot.holders}
    inside: set[int] = set()
    for at, place in reached.items():
        if place.get() is UNBOUND:
            raise Unfusable(f"it deletes {place.name}")
        for part in () if at in guess.unreadable else mutable_parts(place.get()).values():
            inside |= {id(part), id(getattr(part, "__dict__", part))}
    known = (snapshot.holders.keys() - inside) | {id(parts) for _, parts in guess.growing.values()}
    guess.lists = {at: pair for at, pair in guess.lists.items() if at in known}
    guess.list_places = []
    for holder in snapshot.holders.values() if guess.lists else ():
        if type(holder.contents) is dict and holder.kind is not Kind.GENERATOR:
            held = [(key, id(value)) for key, value in holder.contents.items() if id(value) in guess.lists]
            guess.list_places += [(Place(holder, key, ""), at) for key, at in held]
        elif type(holder.value) is list and id(holder.value) not in guess.lists:
            held = [(key, id(value)) for key, value in enumerate(holder.contents) if id(value) in guess.lists]
            guess.list_places += [(Place(holder, key, ""), at) for key, at in held]
    taken = {at for place, _ in guess.list_places for at in (place.id, (place.id[0], ""))}
    guess.places = {at: place for at, place in reached.items() if at[0] not in inside and at not in taken}


def _try(loop: Loop, sandbox: Sandbox, guess: Guess, span: Span, learns: bool) -> Trial:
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

    has_grad, snapshot, steps = torch.is_grad_enabled(), sandbox.snapshot, span.steps
    guess.tests_identity = snapshot.scope.tests_identity
    body = Body(guess, span, provide, lambda tensor: not recording.has_made(tensor))
    known, was_opaque = len(snapshot.scope.codes), snapshot.opaque

    def vet(callee: Any) -> None:
        if snapshot.opaque and not was_opaque:
            raise Wrong
        _vet(callee)

    try:
        with sandbox, snapshot.learning(False, vet) if learns else contextlib.nullcontext():
            _prepare(guess, snapshot)
            early = set(snapshot.holders)
            try:
                with recorded(recording), bridged(True) if was_opaque else contextlib.nullcontext():
                    body.run(loop)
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
            fresh = _fresh_among(loop, body, snapshot, changes, early)
            left |= {at: place.get() for at, place in fresh.items()}
            tensors = tensors_left(body, left)
            recording.add_backwards(recording.close([*tensors.values()], LEAF))
    except MeetsHook as met:
        module = met.args[0]
        raise Unfusable(f"{snapshot.name_of(module)} has a {hook_kind(module)}, which must run at every step") from None
    except Irreversible as why:
        raise Unfusable(str(why)) from None
    except Exception as error:
        if not learns:
            raise NewWay from None
        if len(snapshot.scope.codes) > known:
            raise Wrong from None
        raise Unfusable(f"a step fails on stand-ins ({first_line(error)})") from None
    log = recording.log
    read = {
        codes[code] for op in log.ops if callable(op[0]) for code in op[4:-2] if type(code) is int and code in codes
    }
    read |= {label for label, tensor in stand_ins.items() if id(tensor) in body.asked}
    recording.release()
    return Trial(body, log, snapshot, originals, stand_ins, left, fresh, changes, tensors, read, steps, early)


_KEYED = (Kind.ATTRIBUTES, Kind.ITEMS, Kind.NAMES, Kind.CLASS, Kind.SLOTS, Kind.CELL)


def _writes_to(guess: Guess, written: list[Tensor]) -> BaseException:
    new = set(map(id, written)) - guess.altered
    guess.altered |= new
    return Wrong() if new else Unfusable("it writes to a tensor in a way that cannot be followed")


def _fresh_among(
    loop: Loop, body: Body, snapshot: ObjectSnapshot, changes: Changes, early: set[int]
) -> dict[PlaceId, Place]:
    """Any other change outside the places mends the guess. `early` are the holders from before the step."""

    def is_same(holder: Holder, key: Any) -> bool:
        """After `h += x`, `h` names the stand-in."""
        if holder.kind is Kind.SEQUENCE:
            expected = [(old, body.swaps.get(id(old), old)) for old in holder.contents]
            pairs = zip(holder.value, expected)
            return len(holder.value) == len(expected) and all(new is a or new is b for new, (a, b) in pairs)
        return holder.kind in _KEYED and Place(holder, key, "").get() is body.swaps.get(
            id(holder.contents.get(key)), 0j
        )

    cells = [Place(holder, keys[0], keys[0]) for holder, keys in changes if holder.kind is Kind.CELL]
    fresh = {place.id: place for place in cells if place.id[0] in loop.temporaries or not place.holder.contents}
    fresh = {at: place for at, place in fresh.items() if at[0] in early}
    others = [(holder, keys) for holder, keys in changes if (id(holder.value), keys[0]) not in fresh]
    others = [(holder, [key for key in keys if not is_same(holder, key)]) for holder, keys in others]
    others = [(holder, keys) for holder, keys in others if keys]
    if late := [holder for holder, _ in others if id(holder.value) not in early]:  # the step may have made these
        now = [(holder, holder.present(), keys) for holder, keys in snapshot.undo()]
        made = set(map(id, snapshot.no_longer_reached(late)))
        for holder, contents, keys in now:
            holder.put_back(contents, keys)
        others = [(holder, keys) for holder, keys in others if id(holder) not in made]
    for holder, keys in others:
        body.guess.add_change(snapshot, holder, keys, is_trial=True)
    if others:
        raise Wrong
    return fresh


def _mend(trial: Trial, guesses: "collections.Counter[Label]") -> bool:
    """Whether the guess has been wrong about what the places are left with."""
    body, guess, is_wrong = trial.body, trial.body.guess, False
    for key, written in body.lists.items():
        if written.appended != written.growth:
            guess.lists[key], is_wrong = (written.real, written.appended), True
    for at, place in list(guess.places.items()):
        entered, left = body.entered[at], trial.left[at]
        if at in guess.growing:
            if type(left) is not Growing or left.parts is not entered.parts or not left.is_latest:
                raise Unfusable(f"{place.name} is not the same kind of value at each step", 1)
        elif guess.grows(at, entered, left):
            return True
        elif left is entered and (at in guess.unreadable or mutable_parts(left)):
            del guess.places[at]  # if anything changes, it is inside
            is_wrong = True
        elif at in guess.unreadable:
            if left is None or left is UNBOUND:
                raise Unfusable(f"{place.name} is not the same kind of value at each step", 1)
        else:
            is_wrong |= _mend_place(trial, place, guesses)
    for key, tensor in body.altered.items():
        label = "altered", key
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
        if type(new) is Growing:
            raise unsteady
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
                is_wrong |= label in trial.read or sum(leaf is old for leaf in trial.tensors.values()) > 1
            elif new.requires_grad and not old.requires_grad:
                guess.needs_grad.add(label)
                is_wrong = True
        elif new is not old and not (type(new) in ATOMS and type(old) is type(new) and old == new):
            if any(leaf is None or isinstance(leaf, (Tensor, *NUMBERS)) for leaf in (old, new)):
                raise unsteady
            guess.unreadable.add(place.id)
            return True
    return is_wrong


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
        values = counting(first, new - first, span.steps) if is_stepping else [first] + [new] * span.steps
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
