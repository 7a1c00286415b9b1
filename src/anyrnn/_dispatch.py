"""Chooses how a checked call runs, and runs it."""

import contextlib
import dataclasses
import os
import sys
import types
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from anyrnn._arguments import KERNELS_ONLY, Call
from anyrnn._autograd import run_compiled
from anyrnn._backends import build
from anyrnn._backends.runner import Runner
from anyrnn._backends.verified import VerifiedRunner
from anyrnn._capture.capture import Capture
from anyrnn._capture.environment import is_transformed
from anyrnn._capture.registry import acquaintance
from anyrnn._capture.transforms import mappable
from anyrnn._cell.call import Operands, Stepped
from anyrnn._cell.function import name_of
from anyrnn._cell.observe import AsCalled
from anyrnn._cell.places import must_keep_places
from anyrnn._cell.probe import check_fit
from anyrnn._cell.sandbox import is_trial
from anyrnn._cell.snapshot import Irreversible
from anyrnn._cell.stock import is_stock
from anyrnn._cell.tokens import KEYED_ROWS, first_tokens
from anyrnn._cell.watch import Record
from anyrnn._errors import NotFusable
from anyrnn._layout import DeviceGrid, Grid, Ragged
from anyrnn._lookup import look_up, with_idle_weights
from anyrnn._memory.bounded import run_bounded
from anyrnn._memory.compiled import CompiledEngine
from anyrnn._memory.engine import Engine
from anyrnn._memory.looped import LoopEngine
from anyrnn._reference import run_reference

ONE_STEP = "the call has one step, which is over as soon as it has been watched"

_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)


class Route(NamedTuple):
    capture: Capture | None
    runner: Runner | None  # None for the reference loop
    reason: str | None  # why it is not generated kernels
    call: Call  # the one to run, which may hold a copy of the cell
    is_fault: bool = False  # the reason is that kernels failed their check
    record: Record | None = None


def run_quietly(call: Call, backend: str) -> Stepped:
    """`backend` may also be "staged", which is not public."""
    return follow(choose(call, backend))


def run(call: Call, backend: str) -> Stepped:
    return run_route(choose(call, backend), backend)


def run_route(route: Route, backend: str) -> Stepped:
    stepped = follow(route)
    if get_worker_info() is not None and any(leaf.requires_grad for leaf in stepped.outputs + stepped.state):
        require_outside_worker()
    # Only now, because a call with wrong arguments is not fusable either, and deserves its error alone.
    if route.reason and backend == "auto" and is_slow(route):
        _warn_once(route)
    return stepped


def is_slow(route: Route) -> bool:
    return (route.runner is None or route.is_fault) and route.reason is not ONE_STEP and not is_trial()


def _warn_once(route: Route) -> None:
    if (known := acquaintance(route.call.owner)).warned:
        return
    known.warned, name = True, name_of(route.call.owner)
    way = "with torch's ops" if route.runner else "in the reference loop"
    advice = "" if route.runner else ' Pass backend="reference" to choose that without this warning.'
    message = f"anyrnn runs {name} {way}, which is right but slow, because {route.reason}.{advice}"
    warnings.warn(message, stacklevel=callers_level())


def follow(route: Route) -> Stepped:
    if route.capture and route.capture.signature.autocast:  # its casts are in the trace
        with torch.autocast(route.capture.signature.inputs[0].device.type, enabled=False):
            stepped = _execute(route)
    else:
        stepped = _execute(route)
    if isinstance(route.call.layout, DeviceGrid):  # last, so that the device has work while the host waits
        route.call.layout.require_valid()
    return stepped


def _execute(route: Route) -> Stepped:
    call = route.call
    if not route.capture or not route.runner or not route.record:
        with mappable():
            return _run_loop(with_idle_weights(call, None))
    capture, weights = route.capture, route.capture.weights(route.record)
    called = AsCalled(call.cell, route.record) if capture.signature.differentiable else None
    if called and call.memory is not None and call.layout.counts().any():
        engine = CompiledEngine(called, capture, route.runner, weights, call.operands)
        if (stepped := _within_budget(engine, call)) is not None:
            return stepped
    return run_compiled(called, capture, route.runner, weights, call.operands, call.layout)


def _run_loop(call: Call) -> Stepped:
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
            if wanted and (stepped := _within_budget(engine, call)) is not None:
                return stepped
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


def _run_padded(call: Call, layout: Ragged) -> Stepped:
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


def _within_budget(engine: Engine, call: Call) -> Stepped | None:
    """None if the ordinary way will do."""
    assert call.memory is not None
    return run_bounded(engine, call.operands, call.layout, call.memory, call.memory_shares)


def choose(call: Call, backend: str) -> Route:
    if backend == "reference":
        return Route(None, None, 'backend="reference" was asked for', call)
    if backend == "auto" and _is_one_step(call):
        return Route(None, None, ONE_STEP, call)
    try:
        own, record, capture = look_up(call, backend)
        own = _with_state_cast(own, capture) if capture.signature.autocast else own
        runner, reason, is_fault = _runner(capture, record, own, backend)
        return Route(capture, runner, reason, own, is_fault, record)
    except NotFusable as refusal:
        reason = str(refusal)
    if backend == "auto":
        return Route(None, None, reason, call)
    with contextlib.suppress(Irreversible):
        check_fit(call.cell, call.form, call.operands, call.layout)
    raise NotFusable(f'{name_of(call.cell)} cannot be fused, because {reason}. Use backend="auto" to run it anyway.')


def _is_one_step(call: Call) -> bool:
    layout = call.layout
    if layout.shape[0] != 1 or not isinstance(layout, Grid) or not layout.full or call.seal or is_stock(call.cell):
        return False
    return not call.keyed or layout.rows <= 4 * KEYED_ROWS


def _runner(capture: Capture, record: Record, call: Call, backend: str) -> tuple[Runner, str | None, bool]:
    """With the reason why it is not kernels, and whether that is a fault of theirs."""
    if backend == "staged":
        return build.staged(capture, False), None, False
    if backend == "auto" and capture.program.step.noise and (why := build.loses_to_loop(capture)):
        raise NotFusable(why)
    kernels = build.kernels(capture)
    if isinstance(kernels, str):
        if backend in KERNELS_ONLY:
            raise NotFusable(kernels)
        return build.staged(capture, True), kernels, False
    if isinstance(kernels, VerifiedRunner) and (fault := kernels.fault(capture.by_position(record))):
        if backend != "auto":
            raise NotFusable(fault)
        return build.staged(capture, False), fault, True
    reason = None if backend in KERNELS_ONLY else kernels.drawback(call.layout)
    return build.staged(capture, False) if reason else kernels, reason, False


def _with_state_cast(call: Call, capture: Capture) -> Call:
    state, initial = (
        [leaf.to(slot.dtype) for leaf, slot in zip(leaves, capture.signature.state)]
        for leaves in (call.operands.state, call.operands.initial)
    )
    return dataclasses.replace(call, operands=dataclasses.replace(call.operands, state=state, initial=initial))


def callers_level() -> int:
    level = 1
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        level, frame = level + 1, frame.f_back
    return level
