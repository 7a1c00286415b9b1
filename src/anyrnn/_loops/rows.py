"""Makes a plan the cell of a scan.

Nothing says which axis of a loop's tensors holds independent rows, so guesses are tried, and the tracer proves or
refuses each. If none holds, the whole batch is one row.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._batch.layout import Grid
from anyrnn._batch.operands import Operands
from anyrnn._cell.function import FunctionCell
from anyrnn._cell.step import StepSpec
from anyrnn._core.errors import NotFusable
from anyrnn._core.trees import flat, tensors_in
from anyrnn._loops.body import Body
from anyrnn._loops.guess import Label, Loop
from anyrnn._loops.places import Place
from anyrnn._loops.plan import Plan
from anyrnn._loops.results import Results
from anyrnn._loops.survey import tensors_left
from anyrnn._loops.varying import Span, Unfusable, Wrong
from anyrnn._run.arguments import Call
from anyrnn._run.execute import run_compiled
from anyrnn._run.route import Route, route_for_loop
from anyrnn._torch import without_torch_function
from anyrnn._watch.decode import AsRecorded
from anyrnn._watch.record import Log
from anyrnn._watch.snapshot import holder_of
from anyrnn._watch.watch import Record

MAX_GUESSES = 48


class Rows(NamedTuple):
    """Where they lie. It holds for any number of them."""

    axes: tuple[int | None, ...]  # of the inputs, the state and the outputs; None for an input that all rows share
    context: tuple[tuple[int, int], ...]  # positions among the tensors that the step reads, with their axes
    counts: tuple[str, ...]  # the names of the variables that hold their number


def _samples(plan: Plan) -> list[Tensor]:
    stand_ins = plan.trial.stand_ins
    return [*map(stand_ins.__getitem__, plan.inputs), *(each.first for each in plan.state), *plan.outputs.values()]


def _counts(plan: Plan, count: int) -> dict[str, Place]:
    snapshot, found = plan.trial.snapshot, {}
    for parent, key, atom in snapshot.atoms:
        is_count = (type(atom) is int and atom == count) or (type(atom) is torch.Size and count in atom)
        if is_count and (holder := holder_of(parent, key, atom)):
            name = snapshot.name_of(parent, key)
            found[name] = Place(holder, key, name)
    return found


def form_of(plan: Plan) -> tuple[Any, ...]:
    """Plans of one form are likely to have their rows alike."""
    ranks = [tensor.dim() for tensor in (*_samples(plan), *plan.trial.log.weights)]
    return len(plan.trial.log.ops), len(plan.inputs), len(plan.state), *ranks


def guesses(plan: Plan) -> Iterator[Rows]:
    samples, weights = _samples(plan), plan.trial.log.weights
    own = samples[len(plan.inputs) :]
    sizes = [size for size in dict.fromkeys(own[0].shape) if size and all(size in tensor.shape for tensor in own)]
    # An axis of size 1 is more often a step's than a row's, and the last is more often a width.
    sizes.sort(key=lambda size: (size == 1 and own[0].dim() > 2, -sum(size in tensor.shape for tensor in samples)))
    found: dict[Rows, None] = {}
    for size, pick in itertools.product(sizes, (0, 1, -1)):

        def axis_of(tensor: Tensor, size: int = size, pick: int = pick) -> int | None:
            axes = [axis for axis, each in enumerate(tensor.shape) if each == size]
            return axes[min(pick, len(axes) - 1)] if axes else None

        others = [(at, axis_of(weight)) for at, weight in enumerate(weights) if type(weight) is not nn.Parameter]
        context = [(at, axis) for at, axis in others if axis is not None]
        for subset, counts in itertools.product(_subsets(context), _subsets(list(_counts(plan, size)))):
            found[Rows(tuple(map(axis_of, samples)), subset, counts)] = None
    return itertools.islice(found, MAX_GUESSES)


def _subsets(members: Sequence[Any]) -> list[tuple[Any, ...]]:
    """All, none, and a few that lie between."""
    between = [*itertools.combinations(members, max(len(members) - 1, 0)), *itertools.combinations(members, 1)]
    return list(dict.fromkeys([tuple(members), (), *between[:4]]))


class _Step:
    """The body as a function of flat tensors, rows first. A replica of the cell shares it."""

    def __init__(self, loop: Loop, plan: Plan, rows: Rows | None, count: int) -> None:
        self._loop, self._plan, self._rows, self._count = loop, plan, rows, count
        places = _counts(plan, count) if rows and rows.counts else {}
        self._counts = [places[name] for name in rows.counts if name in places] if rows else []

    def __call__(self, x: Sequence[Tensor], state: Sequence[Tensor], context: Sequence[Tensor]) -> Any:
        plan, rows, trial = self._plan, self._rows, self._plan.trial
        given = [*x[: len(plan.inputs)], *state[: len(plan.state)]]
        given = list(map(_from_rows, given, rows.axes)) if rows else [leaf.squeeze(0) for leaf in given]
        entered = dict(zip([*plan.inputs, *(each.entering for each in plan.state)], given))

        for each in plan.state:  # the tracer takes all state to need a gradient, which some ops refuse
            if not each.has_grad and not each.first.requires_grad:
                entered[each.entering] = entered[each.entering].detach()

        def provide(label: Label, _: Any) -> Tensor:
            return entered.get(plan.aliases.get(label, label), trial.stand_ins[label])

        body = Body(trial.body.guess, Span(trial.first_steps), provide, lambda _: True)
        for (at, axis), leaf in zip(rows.context if rows else (), context):
            body.swaps[id(trial.log.weights[at])] = _from_rows(leaf, axis)
        earlier = [(place, place.get()) for place in self._counts]
        try:
            if rows and (count := len(x[0])) != self._count:
                with without_torch_function():
                    self._resize(body, count)
            body.run(self._loop)
            left = entered | tensors_left(
                body, {at: place.get() for at, place in (body.guess.places | trial.fresh).items()}
            )
        finally:
            for holder, keys in trial.changes:
                holder.put_back(holder.contents, keys)
            body.restore()
            for place, value in earlier:
                place.set(value)
        results = [*(left[each.leaving] for each in plan.state), *map(left.__getitem__, plan.outputs)]
        if rows:
            results = [_to_rows(leaf, axis, 0) for leaf, axis in zip(results, rows.axes[len(plan.inputs) :])]
        else:
            results = [leaf.unsqueeze(0) for leaf in results]
        return tuple(results[len(plan.state) :]), tuple(results[: len(plan.state)] or state)

    def _resize(self, body: Body, count: int) -> None:
        """The tracer has other numbers of rows than the loop's own."""

        def resized(shape: Sequence[int], kept: int = -1) -> torch.Size:
            sizes = [count if size == self._count and axis != kept else size for axis, size in enumerate(shape)]
            return torch.Size(sizes)

        for place in self._counts:
            value = place.get()
            place.set(count if type(value) is int else resized(value))
        surveyed = self._plan.trial.body
        times = {
            id(slot.track.source): slot.track.source_axis for slot in surveyed.slots.values() if slot.track.is_tensor
        }
        for at, tensor in surveyed.asked.items():
            if type(tensor) is not nn.Parameter and at not in body.swaps:
                body.shapes[at] = functools.partial(resized, kept=times.get(at, -1))


def _from_rows(leaf: Tensor, axis: int | None) -> Tensor:
    return leaf[0] if axis is None else leaf.movedim(0, axis).contiguous() if axis else leaf


def _to_rows(leaf: Tensor, axis: Any, leading: int) -> Tensor:
    return leaf.movedim(axis + leading, leading) if axis else leaf


class _Cell(FunctionCell):
    def __init__(self, loop: Loop, step: _Step) -> None:
        super().__init__(loop.function)
        self.function, self.step = staticmethod(loop.function), step  # a snapshot follows it, and no replica copies it

    def forward(self, x: Sequence[Tensor], state: Sequence[Tensor], context: Sequence[Tensor] = ()) -> Any:
        return self.step(x, state, context)


class Scan(NamedTuple):
    plan: Plan
    rows: Rows | None
    route: Route

    def run(self) -> Results:
        plan, route = self.plan, self.route
        assert route.record is not None
        if route.called:
            # The plain loop's graph may not keep these, so they may be written to before backward.
            weights = [weight if isinstance(weight, nn.Parameter) else weight.clone() for weight in route.weights]
            # The graph must not hold the loop's variables, which will hold the graph.
            route = route._replace(weights=weights, called=AsRecorded(route.record.log))
        stepped = run_compiled(route)
        state, outputs = stepped.state[: len(plan.state)], stepped.outputs
        if self.rows:
            axes: Any = self.rows.axes[len(plan.inputs) :]
            state = [_from_rows(leaf, axis) for leaf, axis in zip(state, axes)]
            outputs = [leaf.movedim(1, axis + 1) if axis else leaf for leaf, axis in zip(outputs, axes[len(state) :])]
        else:
            state, outputs = [leaf.squeeze(0) for leaf in state], [leaf.squeeze(1) for leaf in outputs]
        outputs = [leaf if like.requires_grad else leaf.detach() for leaf, like in zip(outputs, plan.outputs.values())]
        state = [leaf if each.has_grad else leaf.detach() for leaf, each in zip(state, plan.state)]
        labels = [each.entering for each in plan.state]
        return Results(route.call.layout.shape[0], dict(zip(plan.outputs, outputs)), dict(zip(labels, state)))


class Known:
    """What has come of a trial, for later ones that do the same. It holds no tensor of the loop's."""

    def __init__(self, scan: Scan) -> None:
        """Raises `KeyError` if the cell has read a weight that the trial has not."""
        record, trial = scan.route.record, scan.plan.trial
        assert record is not None
        positions = {id(weight): at for at, weight in enumerate(trial.log.weights)}
        positions |= {id(ours): positions[id(theirs)] for ours, theirs in zip(*map(_answered, (record.log, trial.log)))}
        self.rows, self._positions = scan.rows, [positions[id(weight)] for weight in record.weights]
        answers = {turn: answer if type(answer) is bool else None for turn, answer in record.log.answers.items()}
        log = dataclasses.replace(record.log, weights=[], answers=answers)
        self._record = Record(record.key, log, record.rows, is_replayed=True)

    def record(self, plan: Plan) -> Record:
        log = dataclasses.replace(self._record.log, weights=[plan.trial.log.weights[at] for at in self._positions])
        return dataclasses.replace(self._record, log=log, snapshot=plan.trial.snapshot)


def _answered(log: Log) -> list[Tensor]:
    return tensors_in(log.answers)


class Scans:
    """So many steps of a plan, for any guess at its rows."""

    def __init__(self, loop: Loop, owner: nn.Module, plan: Plan, steps: int) -> None:
        self._loop, self._owner, self._plan, self._steps = loop, owner, plan, steps
        if not plan.state and not plan.outputs:
            raise Unfusable("no tensor passes from step to step, or is kept")
        self._device = _samples(plan)[-1].device
        self._inputs = [read(steps) for read in plan.inputs.values()]
        self._inputs = [leaf.to(self._device) if leaf.dim() == 1 else leaf for leaf in self._inputs]
        # What the scan keeps for backward must not be written to afterwards.
        self._state = [each.first.clone() for each in plan.state]

    def on(self, rows: Rows | None, record: Record | None = None) -> Scan:
        """Raises `NotFusable`. With the `record` that watching would give, the cell is not run."""
        plan, steps, inputs, state, count = self._plan, self._steps, self._inputs, self._state, 1
        context, shared = list[Tensor](), tuple[int, ...]()
        if rows:
            samples, weights = _samples(plan), plan.trial.log.weights
            pairs = [*zip(samples, rows.axes), *((weights[at], axis) for at, axis in rows.context)]
            count, *others = {tensor.shape[axis] for tensor, axis in pairs if axis is not None}
            if others or not count:
                raise NotFusable("its rows lie elsewhere")
            shared = tuple(at for at, axis in enumerate(rows.axes) if axis is None)
            inputs = [
                leaf[:, None].expand(steps, count, *leaf.shape[1:]) if axis is None else _to_rows(leaf, axis, 1)
                for leaf, axis in zip(inputs, rows.axes)
            ]
            state = [_to_rows(leaf, axis, 0) for leaf, axis in zip(state, rows.axes[len(inputs) :])]
            context = [_to_rows(weights[at], axis, 0).clone() for at, axis in rows.context]
        else:
            inputs, state = [leaf.unsqueeze(1) for leaf in inputs], [leaf.unsqueeze(0) for leaf in state]
        if not inputs or not state:  # a scan needs both
            nothing = torch.zeros(count, dtype=torch.bool, device=self._device)
            inputs, state = inputs or [nothing.expand(steps, count)], state or [nothing]
        form = StepSpec(flat(inputs), flat(context), flat(state), shared=shared)
        cell = _Cell(self._loop, _Step(self._loop, plan, rows, count))
        call = Call(self._owner, cell, None, form, Operands.of(inputs, context, state, []), Grid(steps, count))
        is_complex = any(leaf.is_complex() for leaf in (*_samples(plan), *context))
        try:
            return Scan(plan, rows, route_for_loop(call, is_complex, rows is None, record))
        except (Unfusable, Wrong):
            raise NotFusable("it does not do the same on other rows") from None
