"""Runs a call along its route."""

import dataclasses
import functools
import logging
import threading

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from anyrnn._batch.layout import DeviceGrid, Grid, Ragged
from anyrnn._batch.operands import Operands, first_tokens
from anyrnn._cell.function import name_of
from anyrnn._cell.step import StepResult
from anyrnn._cell.stock import Direction, is_stock, mappable
from anyrnn._core.errors import OtherBranch, logger, warn
from anyrnn._core.generators import get_draws, set_draws
from anyrnn._core.modes import is_transformed
from anyrnn._run import autograd
from anyrnn._run.adapters import first_and_rest, joined_in_time
from anyrnn._run.arguments import Call
from anyrnn._run.autograd import CallTensors, Loop, WholeRun
from anyrnn._run.checkpoint.bounded import run_bounded
from anyrnn._run.checkpoint.compiled import CompiledEngine
from anyrnn._run.checkpoint.looped import LoopEngine
from anyrnn._run.halting import HaltingRun
from anyrnn._run.lookup import with_idle_weights
from anyrnn._run.reference import run_reference
from anyrnn._run.route import OTHER_BRANCH, Route, choose, may_peel
from anyrnn._run.transforms import run_transformed
from anyrnn._torch import in_transform
from anyrnn._trace.cache import notes_on
from anyrnn._trace.capture import Capture
from anyrnn._watch.decode import AsRecorded
from anyrnn._watch.observe import AsCalled
from anyrnn._watch.places import must_keep_places

# After a kernel's check has failed, so many calls take the loop.
PAUSE_CALLS = 16

last = threading.local()  # `way`: the backend of this thread's last call, and the reason


def run(call: Call, backend: str) -> StepResult:
    return run_route(choose(call, backend), backend)


def run_route(route: Route, backend: str) -> StepResult:
    stepped, route = _follow(route, backend)
    last.way = route.executor.core.name if route.executor else "reference", route.reason
    if get_worker_info() and any(leaf.requires_grad for leaf in stepped.outputs + stepped.state):
        require_outside_worker()
    # Only now, because a call with wrong arguments is not fusable either, and deserves its error alone.
    if route.reason and backend == "auto" and route.is_slow:
        call = route.call
        way = "with torch's ops" if route.executor else "in the reference loop"
        has_choice = not route.executor and not isinstance(call.cell, Direction)
        advice = ' Pass backend="reference" to choose that without this warning.' if has_choice else ""
        reason = f"{name_of(call.owner)} {way}, which is right but slow, because {route.reason}.{advice}"
        _warn_once(call.owner, f"anyrnn runs {reason}")
    return stepped


def run_quietly(call: Call, backend: str) -> StepResult:
    return _follow(choose(call, backend), backend)[0]


def run_compiled(route: Route) -> StepResult:
    """Raises `OtherBranch` if a check fails."""
    stepped = _run_compiled(route)
    return route.finish(stepped) if route.finish else stepped


def _warn_once(cell: nn.Module, message: str) -> None:
    notes = notes_on(cell)
    if not notes.warned:
        notes.warned = True
        warn(message)


def _follow(route: Route, backend: str) -> tuple[StepResult, Route]:
    """With the route that most steps have taken."""
    call = route.call
    if logger.isEnabledFor(logging.DEBUG):
        way = route.executor.core.name if route.executor else "the first step apart" if route.peels else "reference"
        reason = f", because {route.reason}" if route.reason else ""
        logger.debug("route of %s, %d steps of %d rows: %s%s", name_of(call.owner), *call.layout.shape, way, reason)
    if route.peels:
        first, rest = first_and_rest(with_idle_weights(call, None))
        begun = _run_loop(first)
        stepped, route = _follow(choose(rest(begun.state), backend), backend)
        stepped = joined_in_time(call.layout, begun, stepped)
    elif route.executor:
        device = route.executor.program.device
        draws = get_draws(device) if route.executor.noise else None
        try:
            stepped = run_compiled(route)
        except OtherBranch:
            if draws is not None:
                set_draws(device, draws)
        else:
            return _validated(stepped, call), route
        return _after_other_branch(route, backend)
    else:
        with mappable():
            stepped = _run_loop(with_idle_weights(call, None))
    return _validated(stepped, call), route


def _validated(stepped: StepResult, call: Call) -> StepResult:
    if isinstance(call.layout, DeviceGrid):  # last, so that the device has work while the host waits
        call.layout.require_valid()
    return stepped


def _after_other_branch(route: Route, backend: str) -> tuple[StepResult, Route]:
    """Often it is only the first step that goes another way."""
    call = route.original or route.call
    notes = notes_on(call.owner)
    if route.record and route.record.log.answers and may_peel(call):
        found = _follow(Route(call, None, peels=True), backend)
        notes.first_differs = found[1].executor is not None
        return found
    found = _follow(Route(call, OTHER_BRANCH), backend)
    notes.pause = PAUSE_CALLS
    return found


def _run_compiled(route: Route) -> StepResult:
    call, _, executor, capture, _, weights, called, *_ = route
    assert executor is not None and capture is not None
    operands, layout = call.operands, call.layout
    loop: Loop | None = None
    if called:
        loop = functools.partial(_run_again, called, capture, call.owner)
    results = None
    if in_transform():
        results = run_transformed(WholeRun(layout, operands, executor, loop), [*weights, *operands.flat()])
    elif loop and call.memory is not None and layout.counts().any():
        engine = CompiledEngine(executor, list(weights), operands, loop)
        results = run_bounded(engine, operands, layout, call.memory, call.memory_shares)
    if results is None:
        whole = (HaltingRun if layout.halts else WholeRun)(layout, operands, executor, loop)
        tensors = [*weights, *operands.flat()]
        results = list(autograd.apply(whole, *tensors)) if loop else whole.forward(tensors, False)[0]
    count = len(results) - len(operands.state)
    return StepResult(results[:count], capture.output_structure, results[count:])


def _run_again(called: AsCalled | AsRecorded, capture: Capture, owner: nn.Module, given: CallTensors) -> list[Tensor]:
    layout, weights, operands = given
    form, name = capture.signature.form, name_of(owner)
    with (
        capture.signature.casting(),
        called.cell(form, operands, layout, capture.tensors_read, weights) as cell,
        mappable(),
    ):
        stepped = run_reference(cell, form, operands, layout)
    reason = "kernels have no second derivative, and take only plain gradients"
    logger.debug("route of the backward of %s: reference, because %s", name, reason)
    _warn_once(
        owner, f"anyrnn runs the backward of {name} in the reference loop, which is right but slow, because {reason}."
    )
    return stepped.outputs + stepped.state


def _run_loop(call: Call) -> StepResult:
    layout = call.layout
    if not call.form.keeps_places and _must_keep_places(call):
        call = dataclasses.replace(call, form=call.form._replace(keeps_places=True))
        if isinstance(layout, Ragged):
            return _run_padded(call, layout)
    operands = call.operands
    if call.memory is not None and torch.is_grad_enabled() and layout.counts().any():
        tensors = [*call.cell.parameters(), *operands.inputs, *operands.state, *operands.initial]
        if not is_transformed(tensors):
            engine = LoopEngine(call.cell, call.form, operands, layout)
            wanted = engine.weights or any(tensor.requires_grad for tensor in tensors)
            if wanted and (results := run_bounded(engine, operands, layout, call.memory, call.memory_shares)):
                count = len(results) - len(operands.state)
                return StepResult(results[:count], engine.structure, results[count:])
    return run_reference(call.cell, call.form, operands, layout)


def _must_keep_places(call: Call) -> bool:
    layout = call.layout
    if call.keyed or layout.rows < 2 or (isinstance(layout, Grid) and layout.full) or is_stock(call.cell):
        return False
    counts = layout.taken().sum(1) if isinstance(layout, Grid) else layout.lengths
    if np.isin(counts, (0, layout.rows) if isinstance(layout, Grid) else counts[0]).all():
        return False
    tokens = first_tokens(call.operands.inputs, call.operands.state, layout)
    return tokens is not None and must_keep_places(call.cell, call.form, *tokens)


def _run_padded(call: Call, layout: Ragged) -> StepResult:
    """The loop sorts the rows of a ragged layout."""
    taken = np.arange(layout.lengths.max())[:, None] < layout.lengths
    times, rows = np.nonzero(taken)
    events = np.zeros(taken.shape, np.int64)
    events[taken] = layout.events[layout.offsets[rows] + times]
    starts = None if layout.starts is None else layout.starts[events] & taken
    grid = Grid(len(taken), layout.rows, layout.lengths, starts=starts)
    inputs = [leaf[torch.from_numpy(events), 0] for leaf in call.operands.inputs]
    operands = Operands(inputs, call.operands.state, call.operands.initial)
    stepped = _run_loop(dataclasses.replace(call, operands=operands, layout=grid))
    order = events[taken].argsort()
    places = torch.from_numpy(times[order]), torch.from_numpy(rows[order])
    return stepped._replace(outputs=[leaf[places].unsqueeze(1) for leaf in stepped.outputs])


def require_outside_worker() -> None:
    if get_worker_info() is not None:
        raise RuntimeError(
            "anyrnn was called with grad inside a DataLoader worker, but a graph cannot leave its process, so no "
            "gradient would reach the model. To train, let the workers yield events and pass the DataLoader to "
            "anyrnn.fold. For inference, use torch.no_grad() or anyrnn.freeze(cell)."
        )
