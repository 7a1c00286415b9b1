"""Runs one loop: it hands out the loop's own items, and in between takes as many steps as it can in a scan.

Where need be, the loop itself takes the step before a scan, which settles a first step that differs, and the step after
it, which leaves all variables as they should be. Whatever goes wrong, it takes the rest too.
"""

import contextlib
import itertools
import sys
import threading
import types
from collections.abc import Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn._cell.function import FunctionCell
from anyrnn._compiler.ir import HALVES
from anyrnn._core.compare import is_close
from anyrnn._core.errors import NotFusable, OtherBranch, first_line, logger
from anyrnn._core.generators import get_draws, set_draws
from anyrnn._core.modes import autocast_state, in_backward, is_intercepted
from anyrnn._core.trees import tensors_in
from anyrnn._loops.guess import Before, Habit, Loop
from anyrnn._loops.helpers import Helpers
from anyrnn._loops.items import ENDLESS, Column, Items, Unbound, count_of, items_of, iterating, lazily, skip
from anyrnn._loops.pieces import joining
from anyrnn._loops.places import leaves_of
from anyrnn._loops.plan import Plan, make_plan
from anyrnn._loops.results import Results, Writes
from anyrnn._loops.rewrite import YIELDED, LoopCode, is_consumed_at_once
from anyrnn._loops.rows import Known, Rows, Scan, Scans, form_of, guesses
from anyrnn._loops.survey import Vetted, survey
from anyrnn._loops.varying import MIN_SPAN, NUMBERS, Periodic, Unfusable, Wrong
from anyrnn._run.route import repays_a_scan
from anyrnn._torch import global_hooks, in_autocast, top_saved_tensor_hooks
from anyrnn._trace.cache import CALLS_PER_RETRACE, MAX_RETRACES, remember
from anyrnn._watch.scope import scope_of
from anyrnn._watch.watch import key_of

MIN_STEPS = MIN_SPAN + 1
# The loop itself takes so many steps of a new program, for comparison.
COMPARED_STEPS = 3
TOLERANCE, HALF_TOLERANCE = 2e-4, 5e-2
# A loop that may end at any step is scanned in pieces, which double from the first size.
FIRST_PIECE, LONGEST_PIECE = 32, 1 << 16
MAX_RETRIES, MAX_PAUSE, MAX_KNOWN = 3, 1024, 64
FEW_STEPS = f"it has fewer than {MIN_STEPS} steps"


@dataclass
class History:
    """Of one loop, within one target."""

    source: str
    backend: str = "reference"
    reason: str | None = None
    calls: int = 0
    is_shown: bool = False  # it may be a loop over time
    refusals: int = 0  # in a row
    pause: int = 0  # so many calls are not tried
    last_steps: int = 0  # that the last call took
    compiles_left: float = MAX_RETRACES
    first_differs: bool = False
    period: int = 1  # as in `Loop`
    habit: Habit | None = None
    vetted: Vetted = field(default_factory=Vetted)
    known: dict[Hashable, Known] = field(default_factory=dict)  # by all that a trial has done
    rows: dict[Hashable, Rows | None] = field(default_factory=dict)  # by the form of a plan
    trusted: dict[Hashable, None] = field(default_factory=dict)

    def refuse(self, reason: str) -> None:
        self.backend, self.reason = "reference", reason
        logger.debug("route of the loop at %s: as written, because %s", self.source, reason)


class _Active(threading.local):
    histories: "dict[Hashable, History] | None" = None  # of the target that is running
    scans: int = 0  # that this thread has made of loops
    held: Any = ()


active = _Active()


@contextlib.contextmanager
def _inactive() -> Iterator[None]:
    earlier, active.histories = active.histories, None
    try:
        yield
    finally:
        active.histories = earlier


class Site(Helpers):
    """What rewritten code calls at one of its loops."""

    def __init__(self, code: LoopCode) -> None:
        self.code, self._owner = code, None
        self._yielded: dict[int, _Run] = {}  # by the id of the frame

    def enter(self, body: Any, iterable: Any) -> Any:
        if active.histories is None:
            return iterable
        iterable = iterable if is_intercepted() else lazily(iterable)
        if not isinstance(iterable, _ITERABLES) or (isinstance(iterable, (range, list, tuple)) and len(iterable) < 2):
            return iterable
        iterator = iter(cast(Iterable[Any], iterable))
        items = items_of(iterator)
        if items is None or not _may_be_steps(items):
            return iterator
        return self._begin(body, iterator, count_of(items))

    def repeat(self, body: Any) -> Any:
        endless = itertools.repeat(None)
        return endless if active.histories is None else self._begin(body, endless, None)

    def _begin(self, body: Any, iterator: Iterator[Any], steps: int | None) -> Iterator[Any]:
        assert active.histories is not None
        history = active.histories.get(self) or active.histories.setdefault(self, History(self.code.source))
        history.calls += 1
        if history.calls == 1:
            history.is_shown = _holds_tensors(body)
        if steps is not None and steps < MIN_STEPS:
            history.reason = history.reason if history.last_steps or history.refusals else FEW_STEPS
        elif history.pause:
            history.pause -= 1
        elif is_intercepted() or in_backward() or top_saved_tensor_hooks(True):
            history.refuse("it runs under a checkpoint, a transform or a tracer")
        elif any(global_hooks):
            history.refuse("a global module hook must run at every step")
        elif self.code.is_generator and not is_consumed_at_once(sys._getframe(2)):
            history.refuse("its caller runs between its steps; pass the generator to list")
        else:
            return itertools.chain(_Run(self, history, body, iterator, steps is not None).steps(), iterator)
        return iterator

    joining = staticmethod(joining)

    @staticmethod
    def iterating(function: Any) -> Any:
        return function if active.histories is None or is_intercepted() else iterating(function)

    def emit(self, value: Any) -> Any:
        """What a step yields, behind all that a scan has left to yield."""
        run = self._yielded.get(id(sys._getframe(1))) if self._yielded else None
        return (value,) if run is None else run.emit(value)

    def hold(self, value: Any) -> bool:
        """As `emit`, for a comprehension, which calls `release` next."""
        run = self._yielded.get(id(sys._getframe(1))) if self._yielded else None
        active.held = (value,) if run is None else run.emit(value)
        return True

    @staticmethod
    def release() -> Any:
        held, active.held = active.held, ()
        return held

    def owner(self, body: Any) -> nn.Module:
        """What warnings are about. It holds no variable."""
        if self._owner is None:
            self._owner = FunctionCell(body)  # type: ignore[assignment]
            vars(self._owner).update(function=None, label=f"the loop at {self.code.source}")
        assert self._owner is not None
        return self._owner


_ITERABLES: tuple[type, ...] = (range, list, tuple, np.ndarray, Unbound, zip, enumerate, reversed, itertools.count)
_ITERABLES += (type(iter(range(0))), type(reversed([])), type(iter(())), type(iter([])))


def _may_be_steps(items: Items) -> bool:
    """Unlike a list of layers, or of names."""
    if not isinstance(items, Column):
        return all(map(_may_be_steps, items))
    if items.source is None or type(items.source) is Unbound or not items.positions:
        return True
    leaves = leaves_of(items.source[items.positions[0]]).values()
    return any(isinstance(leaf, (Tensor, *NUMBERS)) and type(leaf) is not nn.Parameter for leaf in leaves)


def _holds_tensors(function: types.FunctionType, depth: int = 2) -> bool:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            if isinstance(value := cell.cell_contents, nn.Module) or tensors_in(value):
                return True
            if depth and type(value) is types.FunctionType and _holds_tensors(value, depth - 1):
                return True
    return False


class _Run:
    def __init__(self, site: Site, history: History, body: Any, iterator: Iterator[Any], is_counted: bool) -> None:
        self._site, self._history, self._iterator, self._is_counted = site, history, iterator, is_counted
        self._body, self._taken, self._scanned = body, 0, 0
        self._yielded: list[Any] = []
        self._emitted = 0
        self._period = history.period
        ends_early = site.code.may_break or (is_counted and self._items_left() > ENDLESS // 2)
        self._piece = max(history.last_steps + 2, FIRST_PIECE) if ends_early else sys.maxsize

    def emit(self, value: Any) -> list[Any]:
        self._yielded.append(value)
        new, self._emitted = self._yielded[self._emitted :], len(self._yielded)
        return new

    def _loop(self) -> Loop:
        body, code = self._body, self._site.code
        cells = dict(zip(body.__code__.co_freevars, body.__closure__ or ()))
        function: Any = types.FunctionType(body.__code__, body.__globals__, body.__name__, None, body.__closure__)
        if code.emits:
            closure = [types.CellType(self._yielded) if name == YIELDED else cell for name, cell in cells.items()]
            function = types.FunctionType(body.__code__, body.__globals__, body.__name__, None, tuple(closure))
        root = FunctionCell(function)
        if id(body.__code__) not in scope_of(root).codes:
            scope_of(root).add(body.__code__)
        temporaries, dead = ({id(cells[name]) for name in cells.keys() & of} for of in (code.temporaries, code.dead))
        return Loop(function, root, temporaries, dead, code.is_joined)

    def _left(self) -> int:
        return self._items_left() // self._period

    def _items_left(self) -> int:
        return count_of(items_of(self._iterator) or Column(None, range(0))) if self._is_counted else sys.maxsize

    def _take(self, steps: int) -> Iterator[Any]:
        for position, item in enumerate(itertools.islice(self._iterator, steps * self._period)):
            self._taken += not position % self._period
            yield item

    def steps(self) -> Iterator[Any]:
        """The items of the steps that the loop is to take. When this ends, it takes all the rest."""
        history, frame = self._history, id(sys._getframe(1))
        self._site._yielded[frame] = self
        try:
            yield from self._steps(self._loop())
            if len(self._yielded) > self._emitted:
                yield from self._take(1)
        finally:
            del self._site._yielded[frame]
            history.last_steps = self._taken + self._scanned if self._scanned else 0
            history.refusals = 0 if self._scanned else history.refusals + 1
            history.pause = min(1 << history.refusals, MAX_PAUSE) - 4 if history.refusals > 2 else 0

    def _steps(self, loop: Loop) -> Iterator[Any]:
        history, retries, least = self._history, 0, MIN_STEPS
        if self._left() < MIN_STEPS:
            self._period = 1
        history.reason = history.reason if history.backend != "reference" else FEW_STEPS
        if history.habit and not history.first_differs:
            try:
                plan = self._plan(loop, history.habit, steps := min(self._left(), self._piece))
                yield from self._scan(loop, plan, steps)
            except Unfusable:
                history.first_differs = True
        while self._left() >= least:
            habit = None if self._scanned or retries else history.habit
            before, scans = None if habit else Before(loop), active.scans
            yield from self._take(1)
            try:
                if active.scans > scans:
                    raise Unfusable("a loop inside it has been fused")
                if before and not history.is_shown and not before.has_tensors():
                    return
                history.is_shown, steps = True, min(self._left(), self._piece)
                plan = self._plan(loop, before.guess(steps) if before else habit, steps)
                if (yield from self._scan(loop, plan, steps)):
                    least = MIN_STEPS
                    if plan.steps + 1 >= self._piece:
                        self._piece = min(2 * self._piece, LONGEST_PIECE)
                else:
                    least = MIN_STEPS - COMPARED_STEPS - 1
            except Unfusable as why:
                reason, wait = why.reason, why.retry_after
                if isinstance(why, Periodic) and self._period == 1:
                    yield from self._take(-self._taken % why.period)  # so later runs, from step 0, need no new program
                    self._period = history.period = why.period
                    wait = 0
                elif wait is None:
                    history.period = 1
                if not self._scanned:
                    history.refuse(reason)
                    history.habit, wait = None, 1 if habit and wait is None else wait
                if wait is None or (retries := retries + 1) > MAX_RETRIES:
                    return
            else:
                continue
            yield from self._take(max(wait - 1, 0))

    def _plan(self, loop: Loop, guess: Any, steps: int) -> Plan:
        items = items_of(self._iterator) if self._is_counted else None
        with _inactive():
            loop.items, loop.period = items, self._period
            while True:
                trial = survey(loop, guess, steps, self._history.vetted)
                guess, reaches_end = trial.body.guess, trial.body.span.steps * self._period == self._items_left()
                with contextlib.suppress(Wrong):  # which happens at most once for each slot
                    return make_plan(loop, trial, reaches_end and not self._site.code.emits)

    def _scan(self, loop: Loop, plan: Plan, most: int) -> Generator[Any, None, bool]:
        """False if it has only compared a new program with the loop."""
        history, steps = self._history, plan.steps
        if plan.needs_first and not self._taken:
            raise Unfusable("a step changes what enters it")
        is_cut_short = self._scanned or 2 * steps < min(most, self._left())
        if is_cut_short and not repays_a_scan(steps, len(plan.trial.log.ops)):
            raise Unfusable("what it does changes too often for a scan to repay", None if self._scanned else steps + 1)
        scan = self._route(loop, plan, steps)
        if (key := _trust_key(scan)) not in history.trusted:
            if history.compiles_left < 1:
                history.compiles_left += 1 / CALLS_PER_RETRACE
                raise Unfusable("what it computes keeps changing between calls, and each change needs a new kernel")
            history.compiles_left -= 1
            yield from self._compare(loop, scan)
            remember(history.trusted, key, None, MAX_KNOWN)
            self._succeed(scan)
            return False
        while (results := _results(scan)) is None:
            self._piece = steps = steps // 2
            if steps < MIN_SPAN:
                self._piece = FIRST_PIECE
                raise Unfusable("a branch on its data does not go the same way at every step", 2 * steps + 1)
            scan = self._route(loop, plan, steps)
        if not self._scanned:
            history.habit = Habit(plan.trial.body.guess, plan.trial.snapshot)
        Writes(plan, results).commit()
        skip(self._iterator, steps * self._period)
        self._scanned += steps
        self._succeed(scan)
        return True

    def _succeed(self, scan: Scan) -> None:
        assert scan.route.executor is not None
        self._history.backend, self._history.reason = scan.route.executor.core.name, scan.route.reason
        active.scans += 1

    def _route(self, loop: Loop, plan: Plan, steps: int) -> Scan:
        history, log = self._history, plan.trial.log
        done = key_of(log), tuple(log.numbers), plan.form, autocast_state(), torch.get_default_dtype()
        with _inactive():
            scans = Scans(loop, self._site.owner(self._body), plan, steps)
            if known := history.known.get(done):
                with contextlib.suppress(NotFusable):
                    return scans.on(known.rows, known.record(plan))
            found = None
            if (form := form_of(plan)) in history.rows:
                with contextlib.suppress(NotFusable):
                    found = scans.on(history.rows[form])
            found = found or _search(scans, plan)
        remember(history.rows, form, found.rows, MAX_KNOWN)
        with contextlib.suppress(KeyError):
            remember(history.known, done, Known(found), MAX_KNOWN)
        return found

    def _compare(self, loop: Loop, scan: Scan) -> Iterator[Any]:
        plan, device = scan.plan, scan.route.call.operands.state[0].device
        draws, short = get_draws(device), self._route(loop, plan, min(COMPARED_STEPS, plan.steps))
        results, expected = _results(short), get_draws(device)
        set_draws(device, draws)
        if results is None:
            raise Unfusable("a branch on its data does not go the same way at every step", COMPARED_STEPS)
        comparisons = Writes(plan, results).comparisons()
        yield from self._take(results.steps)
        if get_draws(device) != expected or not all(itertools.starmap(_agree, comparisons)):
            raise Unfusable("a scan of it does not give what the loop gives", 1)


def _search(scans: Scans, plan: Plan) -> Scan:
    """Kernels on rows are best, and then kernels on the batch as one row."""
    staged, refusal = None, None
    for rows in itertools.chain(guesses(plan), [None]):
        if staged and rows:
            continue
        try:
            scan = scans.on(rows)
        except NotFusable as why:
            refusal = str(why)
            continue
        if scan.route.reason is None:
            return scan
        staged = scan
    if staged is None:
        raise Unfusable(refusal or "")
    return staged


def _trust_key(scan: Scan) -> Hashable:
    route, plan = scan.route, scan.plan
    assert route.capture and route.executor
    # Which number an element draws depends on its place in memory.
    originals = plan.trial.originals.values() if route.executor.noise else ()
    orders = [tuple(sorted(range(tensor.dim()), key=tensor.stride)) for tensor in originals]
    lags = [label[-1] for label in plan.aliases.values()]
    return route.capture.program, scan.rows, *lags, *orders


def _results(scan: Scan) -> Results | None:
    """None if a check has failed."""
    assert scan.route.executor is not None
    device = scan.route.executor.program.device
    draws = get_draws(device) if scan.route.executor.noise else None
    try:
        with _inactive():
            results = scan.run()
    except (OtherBranch, IndexError, RuntimeError, ValueError) as error:
        if draws is not None:
            set_draws(device, draws)
        if isinstance(error, OtherBranch):
            return None
        raise Unfusable(f"a step fails ({first_line(error)})") from None  # the loop will say where
    # Steps that nothing uses, such as padding, are left out of the loop's backward. A kernel multiplies them by zero.
    ends = [results.outputs[label][-1] for label in scan.plan.listed]
    if any(end.requires_grad for end in ends) and any(end.isnan().any() for end in (*ends, *results.state.values())):
        if draws is not None:
            set_draws(device, draws)
        raise Unfusable("its results have a NaN, which must not reach the gradients of earlier steps")
    return results


def _agree(ours: Any, theirs: Any) -> bool:
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return ours is theirs or (type(ours) is type(theirs) and bool(ours == theirs))
    if (ours.shape, ours.dtype, ours.device) != (theirs.shape, theirs.dtype, theirs.device):
        return False
    with torch.no_grad():
        return is_close(ours, theirs, HALF_TOLERANCE if ours.dtype in HALVES or in_autocast() else TOLERANCE, 1e-3)
