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

from anyrnn._arguments import Call
from anyrnn._autograd import run_compiled
from anyrnn._backends import build
from anyrnn._backends.runner import Runner
from anyrnn._capture.capture import Capture
from anyrnn._capture.environment import find_obstacle, is_transformed
from anyrnn._capture.registry import acquaintance, recognise
from anyrnn._capture.signature import Signature
from anyrnn._cell.call import Stepped
from anyrnn._cell.derived import is_caching, with_weights_derived
from anyrnn._cell.probe import check_fit
from anyrnn._cell.samples import Slot
from anyrnn._errors import NotFusable
from anyrnn._memory.bounded import run_bounded
from anyrnn._memory.compiled import CompiledEngine
from anyrnn._memory.engine import Engine
from anyrnn._memory.looped import LoopEngine
from anyrnn._reference import run_reference

_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)


class Route(NamedTuple):
    capture: Capture | None
    runner: Runner | None  # None for the reference loop
    reason: str | None  # why it is not generated kernels
    call: Call  # the one to run, which may hold a copy of the cell


def run_quietly(call: Call, backend: str) -> Stepped:
    """`backend` may also be "staged", which is not public."""
    return _follow(choose(call, backend))


def run(call: Call, backend: str) -> Stepped:
    if get_worker_info() is not None and _makes_graph(call):
        require_outside_worker()
    route = choose(call, backend)
    stepped = _follow(route)
    # Only now, because a call with wrong arguments is not fusable either, and deserves its error alone.
    if route.runner is None and backend == "auto" and not (known := acquaintance(call.owner)).warned:
        known.warned = True
        message = (
            f"anyrnn runs {type(call.owner).__name__} in the reference loop, which is right but slow, because "
            f'{route.reason}. Pass backend="reference" to choose that without this warning.'
        )
        warnings.warn(message, stacklevel=callers_level())
    return stepped


def _follow(route: Route) -> Stepped:
    call = route.call
    if call.memory is not None and (stepped := _within_budget(route, call, call.memory)) is not None:
        return stepped
    if route.capture and route.runner:
        return run_compiled(call.cell, route.capture, route.runner, call.recognised.weights, call.operands, call.layout)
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
        if backend == "staged":
            return Route(capture, build.staged(capture), None, own)
        kernels = build.kernels(capture)
        if not isinstance(kernels, str):
            reason = None if backend == "fused" else kernels.drawback(call.layout)
            return Route(capture, build.staged(capture) if reason else kernels, reason, own)
        if backend == "fused":
            raise NotFusable(kernels)
        return Route(capture, build.staged(capture), kernels, own)
    except NotFusable as refusal:
        reason = str(refusal)
    if backend == "auto":
        return Route(None, None, reason, call)
    check_fit(call.cell, call.form, call.operands, call.layout)
    raise NotFusable(
        f'{type(call.cell).__name__} cannot be fused, because {reason}. Use backend="auto" to run it anyway.'
    )


def _with_weights_derived(call: Call, backend: str) -> Call:
    if (call.recognised.profile.obstacle or is_caching()) and (cell := with_weights_derived(call.cell)) is not None:
        return dataclasses.replace(call, cell=cell, recognised=recognise(cell, backend == "fused", call.owner))
    return call


def _capture(call: Call, backend: str) -> Capture:
    operands, weights = call.operands, call.recognised.weights
    if call.recognised.unsettled:
        raise NotFusable(
            f"{call.recognised.unsettled} keeps changing between calls, and each change needs a new trace; "
            "hold a number that changes in a buffer"
        )
    device = operands.inputs[0].device
    tensors = weights + operands.inputs + operands.state + operands.initial
    if obstacle := call.recognised.profile.obstacle or find_obstacle(tensors, device):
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
