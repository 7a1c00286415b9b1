"""From a trial to the tensors of a scan, and from the scan's results back to Python's objects."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrnn._loops.body import Body, WrittenList, Wrong
from anyrnn._loops.guess import Label, Loop
from anyrnn._loops.places import UNBOUND, PlaceId, Unreadable, leaves_of, mutable_parts, rebuilt
from anyrnn._loops.survey import Trial
from anyrnn._loops.tracks import Slot
from anyrnn._loops.varying import NUMBERS, Unfusable, Varying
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

    # Unless it takes the last step, the loop does, and so sets all that is not carried.
    takes_last: bool = False
    finals: dict[Label, Label] = field(default_factory=dict)  # for a tensor in a place: the state or output that has it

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
    live = [at for at in trial.left if at[0] not in loop.dead]
    plan.takes_last = may_take_last and not changed - in_place - _of_kind(changed, "altered") and _can_set(trial, live)
    if plan.takes_last:
        _add_finals(plan, live)
    if any(type(answer) is bool for answer in trial.log.answers.values()):  # the loop's next step may go another way
        kept = [at for at in trial.left if at[0] not in loop.temporaries]
        if not _can_set(trial, kept, may_alias=True):
            raise Unfusable("it branches on its data, and keeps an object that is not made of tensors")
        _add_finals(plan, kept)
    plan.state.sort(key=lambda each: _name_of(trial, each.entering))  # however the places were found
    for label, (values, dtype) in body.numbers.items():
        plan.inputs[label] = lambda steps, values=values, dtype=dtype: torch.tensor(values[:steps], dtype=dtype)  # type: ignore[misc]
    _add_slots(plan, [label for label in trial.stand_ins if label[0] == "slot" and label in used], in_place)
    _require_no_aliases(plan, left, changed)
    return plan


def _of_kind(labels: set[Label], kind: str) -> set[Label]:
    return {label for label in labels if label[0] == kind}


def _name_of(trial: Trial, label: Label) -> str:
    places = trial.body.guess.places | trial.fresh
    return "" if label[0] == "altered" else f"{places[label[1]].name}{label[2]}"


def _can_set(trial: Trial, places: list[PlaceId], may_alias: bool = False) -> bool:
    """To what the last step would leave there."""
    for at in places:
        entered = leaves_of(trial.body.entered.get(at, UNBOUND))
        for path, leaf in leaves_of(trial.left[at]).items():
            is_value = issubclass(type(leaf), (Tensor, Varying, *NUMBERS)) or type(leaf) in ATOMS
            if type(leaf) is Unreadable or not (is_value or leaf is entered.get(path)):
                return False
    tensors = {id(leaf): leaf for leaf in (*trial.tensors.values(), *trial.stand_ins.values())}
    memories = collections.Counter(map(memory_of, [*tensors.values(), *trial.log.weights]))
    finals = [leaf for label, leaf in trial.tensors.items() if label[1] == "place" and label[2] in places]
    inputs = {id(leaf) for label, leaf in trial.stand_ins.items() if label[0] == "slot"}
    containers = [id(part) for value in trial.left.values() for part in mutable_parts(value).values()]
    are_apart = all(memories[memory_of(leaf)] == 1 and id(leaf) not in inputs for leaf in finals)
    return may_alias or (are_apart and len(set(containers)) == len(containers))


def _add_finals(plan: Plan, places: list[PlaceId]) -> None:
    trial, body = plan.trial, plan.trial.body
    known = {id(trial.tensors[each.leaving]): each.entering for each in plan.state}
    if plan.takes_last:  # a list's last item and a variable may be one tensor
        known |= {id(leaf): label for label, leaf in plan.outputs.items() if not body.slots[label[2]].track.is_tensor}
    for (_, *label), leaf in trial.tensors.items():
        is_outside = any(leaf is weight for weight in trial.log.weights) or tuple(label) in body.guess.constants
        if label[0] == "place" and label[1] in places and not is_outside:
            if id(leaf) not in known:
                known[id(leaf)] = "final", *label[1:]
                first = torch.zeros_like(leaf, memory_format=torch.contiguous_format)
                plan.state.append(Carried(known[id(leaf)], ("left", *label), first, leaf.requires_grad))
            plan.finals[tuple(label)] = known[id(leaf)]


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
                    plan.aliases[label] = "lag", at, path, lag
                    lags["slot", at, path] = max(lag, lags.get(("slot", at, path), 0))
        if label not in plan.aliases:
            is_changed = any(writer.track.source is slot.track.source for writer in writers.values())
            plan.inputs[label] = lambda steps, slot=slot, path=path, copies=is_changed: (  # type: ignore[misc]
                slot.read(steps, path).clone() if copies else slot.read(steps, path)
            )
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
        if type(leaf) in (Unreadable, WrittenList) or not (isinstance(leaf, (Tensor, *NUMBERS)) or type(leaf) in ATOMS):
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
    refusal = Unfusable("it writes in place to a tensor or a container that has a second name")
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
            distinct = {leaves_of(slot.at(at))[label[2]].data_ptr() for at in slot.positions[: plan.steps]}
            if memory_of(items[label]) in [*outside, *map(memory_of, others)] or len(distinct) < plan.steps:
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
    if _has_shared_container(trial):
        raise refusal


def _has_shared_container(trial: Trial) -> bool:
    """A step gets copies of the containers in its places, and lists get copies of their items."""
    body = trial.body
    values = [*trial.left.values(), *(slot.value for slot in body.slots.values() if slot.is_written)]
    later = [id(part) for value in values for part in mutable_parts(value).values()]
    for at, entered in body.entered.items():
        if not (parts := mutable_parts(entered)):
            continue
        given = leaves_of(body.guess.places[at].get())
        given |= {label[2]: tensor for label, tensor in trial.stand_ins.items() if label[:2] == ("place", at)}
        now = leaves_of(entered)
        pairs = zip(now.values(), given.values())
        if list(now) != list(given) or any(new is not old and type(new) is not Varying for new, old in pairs):
            own = set(map(id, mutable_parts(trial.left[at]).values()))
            if not own.isdisjoint(map(id, parts.values())) or sum(part in own for part in later) > len(own):
                return True
    return False


class Results(NamedTuple):
    steps: int
    outputs: dict[Label, Tensor]
    state: dict[Label, Tensor]  # by what enters


def _by_slot(plan: Plan, results: Results) -> Iterator[tuple[Slot, dict[Any, Tensor]]]:
    for at, slot in plan.trial.body.slots.items():
        tensors = {label[3]: values for label, values in results.outputs.items() if label[2] == at}
        if tensors or slot.is_written:
            yield slot, tensors


def _in_places(plan: Plan, results: Results, lasts: dict[Label, Tensor]) -> Iterator[tuple[Any, Any, dict[Any, Any]]]:
    """Each place, the value to change, and its new leaves. `lasts` are those of the outputs."""
    trial, guess, state = plan.trial, plan.trial.body.guess, results.state
    state = state | {("altered", at): tensor for at, tensor in trial.body.altered.items()} | lasts
    tensors = {label: state[label] for label in state if label[0] == "place"}
    tensors |= {label: state[source] for label, source in plan.finals.items()}
    for at, place in (guess.places | trial.fresh).items():
        left, new = leaves_of(trial.left[at]), {label[2]: leaf for label, leaf in tensors.items() if label[1] == at}
        for path, leaf in left.items():
            if issubclass(type(leaf), (Varying, *NUMBERS)):
                new[path] = leaf.values[results.steps - 1] if type(leaf) is Varying else leaf
        own = {id(leaf) for leaf in trial.tensors.values()}.difference(map(id, trial.log.weights))
        is_whole = all(path in new or id(leaf) not in own for path, leaf in left.items())
        if at in trial.fresh and is_whole and (new or plan.takes_last) and _can_set(trial, [at], may_alias=True):
            yield place, trial.left[at], new
        elif at not in trial.fresh and at not in guess.unreadable:
            yield place, place.get(), new


def commit(plan: Plan, results: Results) -> None:
    body, steps, lasts = plan.trial.body, results.steps, dict[Label, Tensor]()
    for written in body.lists.values():
        written.real += [None] * (steps * written.growth)
    for slot, tensors in _by_slot(plan, results):
        if slot.track.is_tensor:
            slot.write_tensor(tensors[()])
        elif slot.is_written:
            first, stride = slot.positions[0], slot.stride(steps)
            end = first + steps * stride
            slot.track.source[first : end if end >= 0 else None : stride] = items = slot.items(steps, tensors)
            lasts |= {("left", *body.label_of(slot, path)): leaf for path, leaf in leaves_of(items[-1]).items()}
        else:
            for path, values in tensors.items():
                for position, value in zip(slot.positions, values):
                    leaves_of(slot.at(position))[path].copy_(value)
    for place, value, new in _in_places(plan, results, lasts):
        place.set(rebuilt(value, new))
    for at, tensor in body.altered.items():
        if ("altered", at) in results.state:
            # BatchNorm writes to its statistics without autograd's knowing, and earlier graphs rely on that.
            (tensor if plan.trial.stand_ins["altered", at]._version else tensor.data).copy_(results.state["altered", at])


def comparisons(plan: Plan, results: Results) -> Iterator[tuple[Any, Any]]:
    """Once the loop itself has taken those steps: each result, and what the loop has left in its place."""
    steps = results.steps
    for slot, tensors in _by_slot(plan, results):
        real: Sequence[Any] = [slot.at(position) for position in slot.positions[:steps]]
        for ours, theirs in zip(slot.items(steps, tensors) if slot.is_written else (), real):
            yield from itertools.zip_longest(leaves_of(ours).values(), leaves_of(theirs).values())
    for place, _, new in _in_places(plan, results, {label: y[-1] for label, y in results.outputs.items()}):
        found = leaves_of(place.get())
        yield from ((value, found.get(path)) for path, value in new.items())
    for at, tensor in plan.trial.body.altered.items():
        if ("altered", at) in results.state:
            yield results.state["altered", at], tensor
