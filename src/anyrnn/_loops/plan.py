"""From a trial to the tensors of a scan."""

import collections
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrnn._loops.body import Body
from anyrnn._loops.collected import Growing, WrittenList
from anyrnn._loops.guess import Label, Loop
from anyrnn._loops.places import UNBOUND, PlaceId, Unreadable, has_changed, leaves_of, mutable_parts
from anyrnn._loops.sharing import is_same_but_for_ones, overlap
from anyrnn._loops.survey import Trial
from anyrnn._loops.tracks import Slot
from anyrnn._loops.varying import NUMBERS, Unfusable, Varying, Wrong
from anyrnn._watch.holders import Kind
from anyrnn._watch.record import memory_of
from anyrnn._watch.snapshot import ATOMS

MAX_LAG = 64


class Carried(NamedTuple):
    entering: Label
    leaving: Label  # among what a step leaves, or else among what enters it
    first: Tensor
    has_grad: bool


@dataclass
class Plan:
    trial: Trial
    inputs: dict[Label, Callable[[int], Tensor]] = field(default_factory=dict)  # given the number of steps
    state: list[Carried] = field(default_factory=list)
    outputs: dict[Label, Tensor] = field(default_factory=dict)  # as the trial has left them
    aliases: dict[Label, Label] = field(default_factory=dict)  # a slot that reads an earlier step's, to that state
    lags: dict[int, tuple[Slot, int]] = field(default_factory=dict)  # by such a slot: its writer, and how far ahead
    listed: list[Label] = field(default_factory=list)  # the outputs that become items of lists
    views: dict[int, Tensor] = field(default_factory=dict)  # by the id of a result, a tensor that it is a view of
    # Unless it takes the last step, the loop does, and so sets all that is not carried.
    takes_last: bool = False
    needs_first: bool = False  # a step changes what enters it, which must therefore be the loop's own

    @property
    def steps(self) -> int:
        return self.trial.body.span.steps - (not self.takes_last)

    @property
    def form(self) -> tuple[Any, ...]:
        """With the trial's record, it decides all that the scan's cell does."""
        order = {label: at for at, label in enumerate([*self.trial.stand_ins, *self.trial.tensors])}
        labels = [*self.inputs, *self.outputs, *itertools.chain(*self.aliases.items())]
        labels += [label for each in self.state for label in each[:2]]
        kinds = [(leaf.shape, leaf.dtype, leaf.requires_grad) for leaf in self.trial.stand_ins.values()]
        numbered = [order.get(label, label if label[0] == "lag" else None) for label in labels]
        kinds += [each.has_grad or each.first.requires_grad for each in self.state]  # type: ignore[misc]
        return len(self.inputs), len(self.outputs), *numbered, *kinds


def make_plan(loop: Loop, trial: Trial, may_take_last: bool) -> Plan:
    """Raises `Wrong` if it has mended the trial's guess."""
    plan, body = Plan(trial), trial.body
    if trial.log.obstacle:
        raise Unfusable(trial.log.obstacle)
    if trial.log.first_reading is not None:
        raise Unfusable(f"{getattr(trial.log.ops[trial.log.first_reading][0], '__name__', 'it')} brings data to Python")
    left = trial.tensors
    changed = {label for label, tensor in trial.stand_ins.items() if tensor._version}
    if any(not window.is_inference() and window._version for window in body.windows):
        raise Unfusable("it writes in place to a slice that spans several positions")
    in_place = {label for label in changed if label[0] == "slot" and not body.slots[label[1]].is_written}
    stored = {id(leaf) for label, leaf in left.items() if label[1] != "slot" or body.slots[label[2]].is_written}
    used = trial.read | {label for label, tensor in trial.stand_ins.items() if id(tensor) in stored}
    for label, tensor in trial.stand_ins.items():
        if label[0] in ("place", "altered") and label in used and label not in body.guess.constants:
            new = left["left", *label]
            if (new.shape, new.dtype, new.device) != (tensor.shape, tensor.dtype, tensor.device):
                raise Unfusable("a tensor that it carries changes its shape or dtype", 1)
            plan.state.append(Carried(label, ("left", *label), trial.originals[label], new.requires_grad))
    plan.outputs = {("left", *label): left["left", *label] for label in [*_written(body, left), *sorted(in_place)]}
    plan.listed = [
        label for label in plan.outputs if label[1:] not in in_place and not body.slots[label[2]].track.is_tensor
    ]
    live = [at for at in trial.left if at[0] not in loop.dead]
    if may_take_last and not changed - in_place - _of_kind(changed, "altered") and _can_end_with(trial, live):
        plan.takes_last = True
        _add_finals(plan, live)
    if any(type(answer) is bool for answer in trial.log.answers.values()):  # the loop's next step may go another way
        kept = [at for at in trial.left if at[0] not in loop.temporaries]
        if not can_set(trial, kept):
            raise Unfusable("it branches on its data, and keeps an object that is not made of tensors")
        _add_finals(plan, kept)
    plan.state.sort(key=lambda each: _name_of(trial, each.entering))  # however the places were found
    for label, (values, dtype) in body.numbers.items():
        plan.inputs[label] = lambda steps, values=values, dtype=dtype: torch.tensor(values[:steps], dtype=dtype)  # type: ignore[misc]
    _add_slots(plan, [label for label in trial.stand_ins if label[0] == "slot" and label in used], in_place)
    _require_no_aliases(plan, left, changed)
    _require_unchanged_copies(plan)
    _add_views(plan)
    plan.needs_first |= bool(_of_kind(changed, "place"))
    if any(vars(leaf) for leaf in left.values() if not _is_outside(trial, leaf)):
        raise Unfusable("it sets an attribute of a tensor")
    has_own_graphs = (
        any(left[label].requires_grad for label in plan.listed)
        and not any(c.has_grad for c in plan.state)
        and not body.guess.growing
    )
    if has_own_graphs and not loop.is_joined:
        raise Unfusable("no gradient passes between its steps, and each may get a backward of its own")
    return plan


def _of_kind(labels: set[Label], kind: str) -> set[Label]:
    return {label for label in labels if label[0] == kind}


def _name_of(trial: Trial, label: Label) -> str:
    places = trial.body.guess.places | trial.fresh
    return "" if label[0] == "altered" else f"{places[label[1]].name}{label[2]}"


def _is_outside(trial: Trial, tensor: Tensor) -> bool:
    return any(tensor is weight for weight in trial.log.weights)


def can_set(trial: Trial, places: list[PlaceId]) -> bool:
    """To what the last step would leave there."""
    for at in places:
        entered = leaves_of(trial.body.entered.get(at, UNBOUND))
        for path, leaf in leaves_of(trial.left[at]).items():
            is_value = issubclass(type(leaf), (Tensor, Varying, *NUMBERS)) or type(leaf) in ATOMS
            is_value |= at in trial.body.guess.growing
            if type(leaf) is Unreadable or not (is_value or leaf is entered.get(path)):
                return False
    return True


def _can_end_with(trial: Trial, places: list[PlaceId]) -> bool:
    """Only the loop's own step leaves views of each other, and variables whose gradient can be looked at."""
    tensors = {id(leaf): leaf for leaf in (*trial.tensors.values(), *trial.stand_ins.values())}
    memories = collections.Counter(map(memory_of, [*tensors.values(), *trial.log.weights]))
    finals = [leaf for label, leaf in trial.tensors.items() if label[1] == "place" and label[2] in places]
    kinds = {at: place.holder.kind for at, place in (trial.body.guess.places | trial.fresh).items()}
    variables = [leaf for at in places if kinds[at] is Kind.CELL for leaf in leaves_of(trial.left[at]).values()]
    has_grad = any(type(leaf) is Tensor and leaf.requires_grad for leaf in variables)
    return not has_grad and can_set(trial, places) and all(memories[memory_of(leaf)] == 1 for leaf in finals)


def _add_finals(plan: Plan, places: list[PlaceId]) -> None:
    trial, body = plan.trial, plan.trial.body
    known = {id(trial.tensors[label]) for label in (*plan.listed, *(each.leaving for each in plan.state))}
    known |= {id(part) for slot in body.slots.values() for part in slot.parts().values()}
    for (_, *label), leaf in trial.tensors.items():
        is_outside = _is_outside(trial, leaf) or tuple(label) in body.guess.constants
        if label[0] == "place" and label[1] in places and not is_outside and id(leaf) not in known:
            known.add(id(leaf))
            first = torch.zeros_like(leaf, memory_format=torch.contiguous_format)
            plan.state.append(Carried(("final", *label[1:]), ("left", *label), first, leaf.requires_grad))


def _add_views(plan: Plan) -> None:
    """Each output of a scan has memory of its own, but an item of a list must share what it would in the loop."""
    trial, body, left = plan.trial, plan.trial.body, plan.trial.tensors
    in_slots = [part for slot in body.slots.values() for part in slot.parts().values() if type(part) is Tensor]
    entering = {id(trial.stand_ins[each.entering]): each for each in plan.state if each.entering[0] == "place"}
    roots = [*in_slots, *(trial.stand_ins[each.entering] for each in entering.values()), *trial.log.weights]
    groups = collections.defaultdict(list)
    for root in (*roots, *body.windows):
        groups[memory_of(root)].append(root)
    refusal = Unfusable("it keeps a view of a tensor that has another name")
    for leaf in sorted((left[label] for label in plan.listed), key=lambda leaf: not leaf.requires_grad):
        group = groups[memory_of(leaf)]
        if any(root is window for root in group for window in body.windows):
            raise refusal
        if any(leaf is root for root in group):
            continue
        if (same := next((root for root in group if is_same_but_for_ones(leaf, root)), None)) is not None:
            plan.views[id(leaf)] = same
            continue
        for root in group:
            if id(root) in entering:  # it is safe if the step before has given it no other name
                plan.needs_first, before = True, memory_of(left[entering[id(root)].leaving])
                if before in [*map(memory_of, roots), *(memory_of(left[label]) for label in plan.listed)]:
                    raise refusal
            elif overlap([leaf, root]):
                raise refusal
        group.append(leaf)
    for leaf in (left[each.leaving] for each in plan.state if each.leaving[1] == "place"):
        group = groups[memory_of(leaf)]
        if not any(leaf is root for root in group):
            plan.views |= {id(leaf): root for root in group if is_same_but_for_ones(leaf, root)}


def _written(body: Body, left: dict[Label, Tensor]) -> list[Label]:
    return [label[1:] for label in left if label[1] == "slot" and body.slots[label[2]].is_written]


def _add_slots(plan: Plan, read: list[Label], in_place: set[Label]) -> None:
    body, steps = plan.trial.body, plan.trial.body.span.steps
    writers = {at: slot for at, slot in body.slots.items() if slot.is_written or any(at == own[1] for own in in_place)}
    for slot in writers.values():
        _require_plain_writes(slot, list(body.slots.values()), list(writers.values()), steps)
    lags: dict[Label, int] = {}
    for label in read:
        slot, path = body.slots[label[1]], label[2]
        for at, writer in writers.items():
            if writer.track.key == slot.track.key and writer is not slot:
                lag, rest = divmod(writer.positions[0] - slot.positions[0], writer.stride(steps))
                if not rest and 0 < lag < steps:
                    plan.aliases[label], plan.lags[label[1]] = ("lag", at, path, lag), (writer, lag)
                    lags["slot", at, path] = max(lag, lags.get(("slot", at, path), 0))
        if label not in plan.aliases:
            # What backward needs may be written to before then: by the scan, or by code that the plain graph allows.
            is_changed = any(writer.track.source is slot.track.source for writer in writers.values())
            copies = slot.track.is_tensor and (is_changed or torch.is_grad_enabled())
            plan.inputs[label] = functools.partial(slot.read, path=path, copies=copies)
    for label, (_, at, path, _) in plan.aliases.items():
        written = plan.outputs.get(("left", "slot", at, path))
        if written is not None and written.requires_grad and not plan.trial.stand_ins[label].requires_grad:
            body.guess.needs_grad.add(label)
            raise Wrong
    for (_, at, path), most in lags.items():
        writer, value = writers[at], plan.outputs.get(("left", "slot", at, path))
        if most > MAX_LAG or value is None:
            raise Unfusable("it reads back from its output too far, or what it has not written")
        for lag in range(1, most + 1):
            first = leaves_of(writer.at(writer.positions[0] - lag * writer.stride(steps))).get(path)
            if not isinstance(first, Tensor) or (first.shape, first.dtype) != (value.shape, value.dtype):
                raise Unfusable("what it reads back from its output changes its shape or dtype", 1)
            leaving = ("left", "slot", at, path) if lag == 1 else ("lag", at, path, lag - 1)
            plan.state.append(Carried(("lag", at, path, lag), leaving, first, value.requires_grad))


def _require_plain_writes(slot: Slot, slots: list[Slot], writers: list[Slot], steps: int) -> None:
    """No position is written twice, and all that reads there moves in step with the writes."""
    stride, track = slot.stride(steps), slot.track
    if abs(stride) < (slot.width or 1):
        raise Unfusable("it does not write to a new position at each step")
    for leaf in leaves_of(slot.value).values():
        if type(leaf) in (Unreadable, WrittenList, Growing) or not (
            isinstance(leaf, (Tensor, *NUMBERS)) or type(leaf) in ATOMS
        ):
            raise Unfusable(f"it stores a {type(leaf).__name__} at each step")
    for other in slots:
        if other is slot or other.track.source is not track.source or other.track.is_apart_from(track):
            continue
        is_alike = other.track.key == track.key and other.width is slot.width is None
        is_met = not (other.positions[0] - slot.positions[0]) % stride
        is_clear = is_alike and set(other.positions[:steps]).isdisjoint(slot.positions[:steps])
        if not is_clear and (not is_alike or other.stride(steps) != stride or (other in writers and is_met)):
            raise Unfusable("its reads and writes of one buffer overlap in a way that cannot be followed")


def _require_no_aliases(plan: Plan, left: dict[Label, Tensor], changed: set[Label]) -> None:
    """What is changed in place must have no second name, since each name gets a tensor of its own."""
    trial, body = plan.trial, plan.trial.body
    refusal = Unfusable("it writes in place to a tensor that has a second name")
    entering = {each.entering: each.first for each in plan.state}
    sources = {at: slot.track.source for at, slot in body.slots.items() if slot.track.is_tensor}
    items = {label: trial.originals[label] for label in plan.inputs if label[0] == "slot" and label[1] not in sources}
    outside = [*map(memory_of, trial.log.weights)]
    for at in {label[2] for label in plan.outputs}:
        if at in sources:
            others = [*items.values(), *(source for source in sources.values() if source is not sources[at])]
            others += [first for label, first in entering.items() if label[0] == "altered" or label in changed]
            if memory_of(sources[at]) in [*outside, *map(memory_of, others)]:
                raise Unfusable("it reads a buffer that it writes to, other than by the step's number")
    for label in changed:
        if label in items:
            slot = body.slots[label[1]]
            others = [*sources.values(), *entering.values(), *(items[own] for own in items if own != label)]
            written = [leaves_of(slot.at(at))[label[2]] for at in slot.positions[: plan.steps]]
            if memory_of(items[label]) in [*outside, *map(memory_of, others)] or overlap(written):
                raise refusal
        elif label in entering:
            others = [*sources.values(), *items.values(), *(entering[own] for own in entering if own != label)]
            kept = [each.leaving for each in plan.state if each.entering != label and each.leaving in left]
            later = [left[own] for own in (*kept, *plan.outputs)]
            later += [tensor for own, tensor in trial.stand_ins.items() if own != label]
            if memory_of(entering[label]) in [*outside, *map(memory_of, others)]:
                raise refusal
            if memory_of(left["left", *label]) in [*outside, *map(memory_of, later)]:
                raise refusal


def _require_unchanged_copies(plan: Plan) -> None:
    """A step gets copies of the containers in its places, and of the items of lists."""
    trial, body = plan.trial, plan.trial.body
    if any(slot.given and has_changed(slot.given[()], slot.given) for slot in body.slots.values()):
        raise Unfusable("it changes the items of a list that it reads")
    values = [*trial.left.values(), *(slot.value for slot in body.slots.values() if slot.is_written)]
    later = [id(part) for value in values for part in mutable_parts(value).values()]
    for at, entered in body.entered.items():
        if has_changed(entered, body.given[at]):
            plan.needs_first, own = True, set(map(id, mutable_parts(trial.left[at]).values()))
            is_kept = not set(later).isdisjoint(map(id, mutable_parts(entered).values()))
            if is_kept or sum(part in own for part in later) > len(own):
                raise Unfusable("it changes a container that has a second name")
