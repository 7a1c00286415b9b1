"""From a scan's results back to Python's objects. What is one object in the trial is one at each step."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from anyrnn._loops.guess import Label
from anyrnn._loops.pieces import split_results
from anyrnn._loops.places import UNBOUND, Path, Place, children_of, leaves_of, parts_of, rebuilt, with_children
from anyrnn._loops.plan import Plan, can_set
from anyrnn._loops.tracks import Slot
from anyrnn._loops.varying import Varying

# An object that is only handed on is followed back for so many steps. Then a copy of its values serves.
MAX_HANDOVERS = 16


class Results(NamedTuple):
    steps: int
    outputs: dict[Label, Tensor]
    state: dict[Label, Tensor]  # by what enters


class Writes:
    """All that the loop would have done to its objects in those steps."""

    def __init__(self, plan: Plan, results: Results) -> None:
        self._plan, self._body, self._steps = plan, plan.trial.body, results.steps
        self._made: dict[tuple[int, int], Any] = {}
        self._stale: list[Any] = []  # left in places for the loop's next step to replace
        self._take(results)
        body, trial = self._body, plan.trial
        # These are by the id of a part in the trial.
        self._same = {id(leaf): leaf for leaf in trial.log.weights}
        self._same |= {id(body.swaps[at]): tensor for at, tensor in body.altered.items()}
        self._in_slots = {
            id(part): (at, path) for at, slot in body.slots.items() for path, part in slot.parts().items()
        }
        self._in_places = {id(part): (at, path) for at, parts in body.given.items() for path, part in parts.items()}

    def _take(self, results: Results) -> None:
        plan, left = self._plan, self._plan.trial.tensors
        listed = {id(left[label]): results.outputs[label] for label in plan.listed}
        others = {label: values for label, values in results.outputs.items() if label not in plan.listed}
        others |= results.state
        leaving = {id(left[each.leaving]): each.entering for each in plan.state if each.leaving in left}
        lasts = {
            id(plan.views.get(id(left[each.leaving]), left[each.leaving])): list(others).index(each.entering)
            for each in plan.state
            if each.leaving in left and each.has_grad
        }
        pieces, tensors = split_results([*listed.values()], [*others.values()], [*map(lasts.get, listed)])
        self._pieces, self._tensors = dict(zip(listed, pieces)), dict(zip(others, tensors))
        self._finals = {at: self._tensors[label] for at, label in leaving.items()}

    def _at(self, part: Any, step: int, handovers: int = 0) -> Any:
        """What the loop would have for this part of the trial. `UNBOUND` if the scan has not kept it."""
        if type(part) is Varying:
            return part.values[step]
        if not issubclass(type(part), Tensor) and children_of(part) is None:
            return part
        if (key := (id(part), step)) not in self._made:
            found = self._given(part, step, handovers)
            self._made[key] = self._new(part, step, handovers) if found is UNBOUND else found
        return self._made[key]

    def _given(self, part: Any, step: int, handovers: int) -> Any:
        """Where the step has not made it."""
        plan, body = self._plan, self._body
        if (root := plan.views.get(id(part))) is not None:
            if (found := self._at(root, step, handovers)) is UNBOUND:
                return found
            return (found if part.requires_grad else found.detach()).view(part.shape)
        is_outside = not plan.trial.outside.isdisjoint((id(part), id(getattr(part, "__dict__", part))))
        if id(part) in self._same or is_outside:
            return self._same.get(id(part), part)
        if id(part) in self._in_slots:
            at, path = self._in_slots[id(part)]
            writer, lag = plan.lags.get(at, (None, 0))
            if writer is None or writer.track.is_tensor or not writer.is_written or step < lag:
                return _part(body.slots[at].at(body.slots[at].positions[step]), path)
            return self._earlier(writer.value, path, step - lag, handovers)
        if id(part) in self._in_places:
            place, path = self._in_places[id(part)]
            if not step or _part(plan.trial.left[place], path) is part:
                return _part(body.guess.places[place].get(), path)
            return self._earlier(plan.trial.left[place], path, step - 1, handovers)
        return UNBOUND

    def _earlier(self, value: Any, path: Path, step: int, handovers: int) -> Any:
        part = _part(value, path)
        return UNBOUND if part is UNBOUND or handovers == MAX_HANDOVERS else self._at(part, step, handovers + 1)

    def _new(self, part: Any, step: int, handovers: int) -> Any:
        if issubclass(type(part), Tensor):
            if id(part) in self._pieces:
                return self._pieces[id(part)][step]
            return self._finals.get(id(part), UNBOUND) if step == self._steps - 1 else UNBOUND
        new = {key: self._at(child, step, handovers) for key, child in (children_of(part) or {}).items()}
        return UNBOUND if any(child is UNBOUND for child in new.values()) else with_children(part, new)

    def _lists(self) -> dict[Slot, Sequence[Any]]:
        found: dict[Slot, Sequence[Any]] = {}
        for slot in self._body.slots.values():
            if slot.is_written and not slot.track.is_tensor:
                known = self._plan.views, self._same, self._in_slots, self._in_places
                pieces = None if any(id(slot.value) in table for table in known) else self._pieces.get(id(slot.value))
                found[slot] = pieces or [self._at(slot.value, step) for step in range(self._steps)]
        return found

    def _places(self, lists: dict[Slot, Sequence[Any]]) -> list[tuple[Place, Any]]:
        """It takes the new parts of what grows out of `lists`."""
        trial, guess, found = self._plan.trial, self._body.guess, []
        for at, place in (guess.places | trial.fresh).items():
            if at in guess.unreadable or (at in trial.fresh and not can_set(trial, [at])):
                continue
            if at in guess.growing:
                own = [lists.pop(slot) for slot in list(lists) if slot.track.source is guess.growing[at][1]]
                found.append((place, trial.left[at].joined(list(itertools.chain(*zip(*own))))))
            elif (value := self._at(trial.left[at], self._steps - 1)) is not UNBOUND:
                found.append((place, value))
            elif at not in trial.fresh:  # no step reads the rest
                leaves = {path: self._at(leaf, self._steps - 1) for path, leaf in leaves_of(trial.left[at]).items()}
                kept = {path: leaf for path, leaf in leaves.items() if leaf is not UNBOUND}
                self._stale += [leaf for path, leaf in leaves_of(place.get()).items() if path not in kept]
                found.append((place, rebuilt(place.get(), kept)))
        return found

    def _in_tensors(self) -> Iterator[tuple[Slot, Path, Tensor]]:
        """The values of buffers, and of the items of a list that are changed in place."""
        for label in self._plan.outputs.keys() - self._plan.listed:
            yield self._body.slots[label[2]], label[3], self._tensors[label]

    def _altered(self) -> Iterator[tuple[Label, Tensor, Tensor]]:
        for at, tensor in self._body.altered.items():
            if (label := ("altered", at)) in self._tensors:
                yield label, tensor, self._tensors[label]

    def commit(self) -> None:
        for slot, path, values in self._in_tensors():
            if slot.track.is_tensor:
                slot.write_tensor(values)
            else:
                for position, value in zip(slot.positions, values):
                    _part(slot.at(position), path).copy_(value)
        for label, tensor, value in self._altered():
            # BatchNorm writes to its statistics without autograd's knowing, and earlier graphs rely on that.
            (tensor if self._plan.trial.stand_ins[label]._version else tensor.data).copy_(value)
        places = self._places(lists := self._lists())
        for written in self._body.lists.values():
            written.source[len(written.real) :] = [None] * (self._steps * written.growth)
        for slot, items in lists.items():
            first, stride = slot.positions[0], slot.stride(self._steps)
            end = first + self._steps * stride
            slot.track.source[first : end if end >= 0 else None : stride] = items
        for place, value in places:
            place.set(value)

    def comparisons(self) -> Iterator[tuple[Any, Any]]:
        """To be gone through once the loop itself has taken the steps: each result, and what the loop has left."""
        places = self._places(lists := self._lists())

        def pairs() -> Iterator[tuple[Any, Any]]:
            for slot, path, values in self._in_tensors():
                yield from ((value, _part(slot.at(at), path)) for value, at in zip(values, slot.positions))
            yield from ((value, tensor) for _, tensor, value in self._altered())
            for slot, items in lists.items():
                for ours, at in zip(items, slot.positions):
                    yield from itertools.zip_longest(leaves_of(ours).values(), leaves_of(slot.at(at)).values())
            for place, value in places:
                found = leaves_of(place.get())
                yield from ((leaf, found.get(path)) for path, leaf in leaves_of(value).items() if id(leaf) not in stale)

        stale = set(map(id, self._stale))
        return pairs()


def _part(value: Any, path: Path) -> Any:
    return parts_of(value).get(path, UNBOUND) if path else value
