"""From a call to the capture that computes its step: watches the cell, and looks its record up."""

import dataclasses
import functools
import time
from typing import Any

import torch
from torch import nn

from anyrnn._batch.operands import KEYED_ROWS, ROWS, first_tokens
from anyrnn._cell.function import FunctionCell, name_of
from anyrnn._cell.reach import trained_by
from anyrnn._cell.stock import Direction, Stack, is_stock
from anyrnn._compiler.program import Program
from anyrnn._compiler.sizes import FIXED, Extents
from anyrnn._core.errors import NotFusable, logger
from anyrnn._core.modes import autocast_dtype, find_obstacle, find_unplain
from anyrnn._core.specs import RowSpec
from anyrnn._run.arguments import KERNELS_ONLY, Call
from anyrnn._run.executor import bind
from anyrnn._run.reference import tie
from anyrnn._torch import is_caching
from anyrnn._trace import cache
from anyrnn._trace.cache import CALLS_PER_RETRACE, MAX_RETRACES, TraceCache, notes_on
from anyrnn._trace.capture import Capture, Sizes, capture
from anyrnn._trace.trace import Signature
from anyrnn._watch.derived import with_weights_derived
from anyrnn._watch.observe import observe, stock_record
from anyrnn._watch.watch import PLAINLY, Record, Watching, refused

MAX_KINDS = 1024  # of call, for each frozen cell


class Unwatchable(NotFusable):
    """The watched step itself shows why."""

    def __init__(self, obstacle: str, record: Record) -> None:
        super().__init__(obstacle)
        self.record = record


def look_up(call: Call, backend: str, traces: TraceCache | None = None) -> tuple[Call, Record, Capture]:
    """With the call to run, which may hold a copy of the cell. Raises `NotFusable` if only the loop can run it."""
    operands, device = call.operands, call.operands.inputs[0].device
    if obstacle := find_obstacle(operands.inputs + operands.state + operands.initial, device):
        raise Unwatchable(obstacle, refused(obstacle))
    if call.guard:
        kind = backend, *_kind_of(call)
        if (known := call.guard.captures.get(kind)) is not None:
            return call, *known
    if is_stock(call.cell):
        record = stock_record(call.cell, call.layout.rows or ROWS)
    else:
        call, record = _with_record(call, backend)
    if obstacle := record.obstacle or find_unplain(record.weights):
        raise Unwatchable(obstacle, record)
    if not call.guard or not call.guard.admit(record):
        call = with_idle_weights(call, record)
        return call, record, _capture_of(call, record, backend, traces or cache.traces)
    found = _capture_of(call, record, backend, call.guard.traces)
    cache.remember(call.guard.captures, kind, (record, found), MAX_KINDS)
    return call, record, found


def _kind_of(call: Call) -> tuple[Any, ...]:
    """All that the capture of a frozen cell depends on."""
    operands = call.operands
    return (
        call.form,
        None if call.keyed else call.layout.rows,
        len(operands.constants),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        autocast_dtype(operands.inputs[0].device),
        *[(tuple(leaf.shape)[2:], leaf.dtype, leaf.device, leaf.requires_grad) for leaf in operands.inputs],
        *[(tuple(leaf.shape)[1:], leaf.dtype, leaf.requires_grad) for leaf in operands.state + operands.initial],
    )


def _with_record(call: Call, backend: str) -> tuple[Call, Record]:
    record = call.record or _watched(call, backend)
    if (record.met_hook or is_caching()) and (cell := with_weights_derived(call.cell)) is not None:
        call = dataclasses.replace(call, cell=cell, guard=None)
        record = _watched(call, backend)
    return call, record


def with_idle_weights(call: Call, record: Record | None) -> Call:
    """A learned initial state stays in the graph even when unused, or DDP would wait for its gradient."""
    if not call.skips_initial or call.guard or isinstance(call.cell, (Direction, Stack)) or not torch.is_grad_enabled():
        return call
    known = notes_on(call.owner)
    if record and known.reads_all is record.key:
        return call
    read = set(map(id, record.weights if record else ()))
    idle = [weight for weight in trained_by(call.cell.initial_state) if id(weight) not in read]
    known.reads_all = record.key if record and not idle else None
    operands = dataclasses.replace(call.operands, state=tie(call.operands.state, idle))
    return dataclasses.replace(call, operands=operands, skips_initial=False)


def _limit(call: Call) -> int | None:
    return KEYED_ROWS if call.keyed else None


def _watched(call: Call, backend: str) -> Record:
    """A cell with effects is watched only now and then, while its settings stay the same."""
    known = notes_on(call.owner)
    known.calls += 1
    avoid = known.effects if backend == "auto" and known.calls % CALLS_PER_RETRACE else None
    how = Watching(avoid=avoid) if avoid else PLAINLY
    record = observe(call.cell, call.form, call.operands, call.layout, _limit(call), how)
    known.effects = record.effects
    return record


def _budget_holder(call: Call, record: Record) -> Any:
    """One function may serve many models, each of which has its own right to be traced."""
    if not isinstance(call.owner, FunctionCell):
        return call.owner
    for weight in record.weights:
        if type(weight) is nn.Parameter or (weight.is_leaf and weight.requires_grad):
            return weight
    return call.owner


def _capture_of(call: Call, record: Record, backend: str, traces: TraceCache) -> Capture:
    known, signature = notes_on(_budget_holder(call, record)), _signature(call, record)
    if known.retraces_left < MAX_RETRACES:
        known.retraces_left += 1 / CALLS_PER_RETRACE
    may_vary = not call.needs_fixed_sizes and not call.form.is_one_row and backend != "triton"
    on_cpu = call.operands.inputs[0].is_cpu

    def suits(found: Capture) -> bool:
        if not may_vary or (backend in KERNELS_ONLY and not (on_cpu and _has_kernels(found.program, found.extents))):
            return False
        return found.range is not None and found.range.reaches(call.cell, record, found)

    if (found := traces.find(record, signature, suits)) is not None:
        return found
    if not call.may_trace:
        raise NotFusable("it has not been traced")
    if backend == "auto" and record.snapshot is not None:
        if known.retraces_left < 1:
            raise NotFusable(
                "what the step computes keeps changing between calls, or a shape that its kernel must know does, and "
                "each change needs a new kernel; hold a changing index in a tensor, and pad to a few shapes"
            )
        known.retraces_left -= 1

    sizes = Sizes.WITH_KERNELS if may_vary and on_cpu and signature.constants else Sizes.FIXED
    if may_vary and backend not in KERNELS_ONLY and traces.has_other_context(record, signature):
        sizes = Sizes.ON_ANY_BACKEND

    def make(free: tuple[int, ...]) -> Capture:
        real = record
        if record.snapshot is None or record.is_replayed:
            how = Watching(() if record.is_replayed else record.weights)
            real = observe(call.cell, call.form, call.operands, call.layout, _limit(call), how)
        if real.obstacle:
            raise NotFusable(real.obstacle)
        if record.snapshot and not real.log.does_the_same(record.log):
            raise NotFusable("another thread is changing it")
        name, began = name_of(call.owner), time.perf_counter()
        cause = f"{len(free)} of its numbers change" if free else traces.why_new(record)
        try:
            tokens = functools.partial(first_tokens, call.operands.inputs, call.operands.state, call.layout)
            made = capture(call.cell, real, signature, free, tokens, _has_kernels, sizes)
        except NotFusable as refusal:
            logger.info("trace of %s, because %s: refused, because %s", name, cause, refusal)
            raise
        logger.info("trace of %s, because %s: %.2f s", name, cause, time.perf_counter() - began)
        made.multiples = made.multiples if record.snapshot else {}
        return made

    return traces.add(record, signature, suits, make)


def _has_kernels(program: Program, extents: Extents = FIXED) -> bool:
    try:
        bind(program, "fused").at(extents)
    except NotFusable:
        return False
    return True


def _signature(call: Call, record: Record) -> Signature:
    operands, weights, grad = call.operands, record.weights, torch.is_grad_enabled()
    device = operands.inputs[0].device
    inputs_need_grad = tuple([grad and leaf.requires_grad for leaf in operands.inputs])
    weights_need_grad = tuple([grad and weight.requires_grad for weight in weights])
    differentiable = True in weights_need_grad or True in inputs_need_grad
    return Signature(
        call.form,
        tuple([RowSpec.of(leaf, 2) for leaf in operands.inputs]),
        len(operands.constants),
        tuple([RowSpec.of(leaf) for leaf in operands.state]),
        grad,
        differentiable or (grad and any(leaf.requires_grad for leaf in operands.state + operands.initial)),
        inputs_need_grad,
        weights_need_grad,
        torch.get_default_dtype(),
        record.frozen,
        autocast_dtype(device),
    )
