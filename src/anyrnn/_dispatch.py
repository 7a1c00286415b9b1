"""Chooses how a checked call runs, and runs it."""

import dataclasses
import os
import sys
import types
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from anyrnn._arguments import KERNELS_ONLY, Call
from anyrnn._autograd import run_compiled
from anyrnn._backends import build
from anyrnn._backends.runner import Runner
from anyrnn._backends.verified import VerifiedRunner
from anyrnn._capture.capture import Capture
from anyrnn._capture.environment import autocast_dtype, find_obstacle, is_transformed
from anyrnn._capture.registry import acquaintance, recognise
from anyrnn._capture.signature import Signature
from anyrnn._capture.transforms import mappable
from anyrnn._cell.call import Stepped
from anyrnn._cell.derived import is_caching, with_weights_derived
from anyrnn._cell.probe import check_fit
from anyrnn._cell.samples import Slot
from anyrnn._errors import NotFusable
from anyrnn._layout import DeviceGrid
from anyrnn._memory.bounded import run_bounded
from anyrnn._memory.compiled import CompiledEngine
from anyrnn._memory.engine import Engine
from anyrnn._memory.looped import LoopEngine
from anyrnn._reference import run_reference
from anyrnn._transfer import CPU

_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)


class Route(NamedTuple):
    capture: Capture | None
    runner: Runner | None  # None for the reference loop
    reason: str | None  # why it is not generated kernels
    call: Call  # the one to run, which may hold a copy of the cell
    is_fault: bool = False  # the reason is that kernels failed their check


def run_quietly(call: Call, backend: str) -> Stepped:
    """`backend` may also be "staged", which is not public."""
    return _follow(choose(call, backend))


def run(call: Call, backend: str) -> Stepped:
    if get_worker_info() is not None and _makes_graph(call):
        require_outside_worker()
    route = choose(call, backend)
    stepped = _follow(route)
    # Only now, because a call with wrong arguments is not fusable either, and deserves its error alone.
    if (route.runner is None or route.is_fault) and backend == "auto":
        _warn_once(route)
    return stepped


def _warn_once(route: Route) -> None:
    if (known := acquaintance(route.call.owner)).warned:
        return
    known.warned, name = True, type(route.call.owner).__name__
    way = "with torch's ops" if route.runner else "in the reference loop"
    advice = "" if route.runner else ' Pass backend="reference" to choose that without this warning.'
    message = f"anyrnn runs {name} {way}, which is right but slow, because {route.reason}.{advice}"
    warnings.warn(message, stacklevel=callers_level())


def _follow(route: Route) -> Stepped:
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
    if call.memory is not None and (stepped := _within_budget(route, call, call.memory)) is not None:
        return stepped
    if route.capture and route.runner:
        return run_compiled(call.cell, route.capture, route.runner, call.recognised.weights, call.operands, call.layout)
    with mappable():
        return run_reference(call.cell, call.form, call.operands, call.layout)


def _makes_graph(call: Call) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors(call))


def _tensors(call: Call) -> list[Tensor]:
    operands = call.operands
    return [*call.recognised.weights, *call.cell.parameters(), *operands.inputs, *operands.state, *operands.initial]


def require_outside_worker() -> None:
    if get_worker_info() is not None:
        raise RuntimeError(
            "anyrnn was called with grad inside a DataLoader worker, but a graph cannot leave its process, so no "
            "gradient would reach the model. To train, let the workers yield events and pass the DataLoader to "
            "anyrnn.fold. For inference, use torch.no_grad() or anyrnn.freeze(cell)."
        )


def _within_budget(route: Route, call: Call, budget: int) -> Stepped | None:
    """None if the ordinary way will do, or is the only one."""
    operands, layout = call.operands, call.layout
    if not _makes_graph(call) or not layout.counts().any() or is_transformed(_tensors(call)):
        return None
    engine: Engine
    if route.capture and route.runner:
        engine = CompiledEngine(call.cell, route.capture, route.runner, call.recognised.weights, operands)
    else:
        engine = LoopEngine(call.cell, call.form, operands, layout)
    return run_bounded(engine, operands, layout, budget, call.memory_shares)


def choose(call: Call, backend: str) -> Route:
    if backend == "reference":
        return Route(None, None, 'backend="reference" was asked for', call)
    try:
        own = _with_weights_derived(call, backend)
        capture = _capture(own, backend)
        own = _with_state_cast(own, capture) if capture.signature.autocast else own
        if backend == "staged":
            return Route(capture, build.staged(capture, False), None, own)
        if backend == "auto" and capture.program.step.noise and (why := build.loses_to_loop(capture)):
            raise NotFusable(why)
        kernels = build.kernels(capture)
        if isinstance(kernels, VerifiedRunner) and (fault := kernels.fault(_weights_read(own, capture))):
            if backend != "auto":
                raise NotFusable(fault)
            return Route(capture, build.staged(capture, False), fault, own, True)
        if not isinstance(kernels, str):
            reason = None if backend in KERNELS_ONLY else kernels.drawback(call.layout)
            return Route(capture, build.staged(capture, False) if reason else kernels, reason, own)
        if backend in KERNELS_ONLY:
            raise NotFusable(kernels)
        return Route(capture, build.staged(capture, True), kernels, own)
    except NotFusable as refusal:
        reason = str(refusal)
    if backend == "auto":
        return Route(None, None, reason, call)
    check_fit(call.cell, call.form, call.operands, call.layout)
    raise NotFusable(
        f'{type(call.cell).__name__} cannot be fused, because {reason}. Use backend="auto" to run it anyway.'
    )


def _weights_read(call: Call, capture: Capture) -> dict[int, Tensor]:
    return {position: call.recognised.weights[position] for position in capture.weights_read}


def _with_state_cast(call: Call, capture: Capture) -> Call:
    state, initial = (
        [leaf.to(slot.dtype) for leaf, slot in zip(leaves, capture.signature.state)]
        for leaves in (call.operands.state, call.operands.initial)
    )
    return dataclasses.replace(call, operands=dataclasses.replace(call.operands, state=state, initial=initial))


def _with_weights_derived(call: Call, backend: str) -> Call:
    if (call.recognised.profile.obstacle or is_caching()) and (cell := with_weights_derived(call.cell)) is not None:
        return dataclasses.replace(call, cell=cell, recognised=recognise(cell, backend in KERNELS_ONLY, call.owner))
    return call


def is_for_gpu(backend: str, device: torch.device) -> bool:
    return backend == "triton" or device != CPU


def _capture(call: Call, backend: str) -> Capture:
    operands, weights = call.operands, call.recognised.weights
    if call.recognised.unsettled:
        raise NotFusable(
            f"{call.recognised.unsettled} keeps changing between calls, and each change needs a new trace; "
            "hold a number that changes in a buffer"
        )
    device = operands.inputs[0].device
    tensors = weights + operands.inputs + operands.state + operands.initial
    on_gpu = is_for_gpu(backend, device)
    if obstacle := call.recognised.profile.obstacle or find_obstacle(tensors, device, on_gpu):
        raise NotFusable(obstacle)
    grad = torch.is_grad_enabled()
    signature = Signature(
        call.form,
        tuple([Slot.of(leaf, 2) for leaf in operands.inputs]),
        len(operands.constants),
        tuple([Slot.of(leaf) for leaf in operands.state]),
        grad,
        grad and any(tensor.requires_grad for tensor in tensors),
        tuple([grad and leaf.requires_grad for leaf in operands.inputs]),
        tuple([grad and weight.requires_grad for weight in weights]),
        torch.get_default_dtype(),
        call.recognised.sealed,
        on_gpu,
        autocast_dtype(device) if on_gpu else None,
    )
    if backend == "auto" and operands.constants and not call.recognised.profile.knows(signature):
        known = acquaintance(call.owner)
        if known.retraces_left < 1:
            raise NotFusable(
                "the shape of context keeps changing between calls, and each shape needs a new kernel; "
                "pad it to one length, or to a few"
            )
        known.retraces_left -= 1
    return call.recognised.profile.capture(call.cell, weights, signature, call.layout.rows)


def callers_level() -> int:
    level = 1
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        level, frame = level + 1, frame.f_back
    return level
