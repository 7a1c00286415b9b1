"""A scan under torch.export and torch.jit.trace, which run the model's own Python and record the ops that it calls."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor

from anyrnn._cell.function import name_of
from anyrnn._cell.replica import swap_for, swapped
from anyrnn._cell.step import StepSpec
from anyrnn._cell.stock import is_stock
from anyrnn._core import trees
from anyrnn._core.errors import NotFusable
from anyrnn._core.modes import has_values, isolated, outside_tracers
from anyrnn._graph.op import op_for
from anyrnn._graph.request import Request, capture_of, made_up_call, op_call, spec_of
from anyrnn._run.arguments import Call
from anyrnn._run.bound_cell import BoundCell
from anyrnn._torch import count_dispatch_modes, count_traced, is_fake_mode_active, is_tracing, missing
from anyrnn._watch.derived import with_weights_derived
from anyrnn._watch.observe import observe
from anyrnn._watch.stand_ins import StandIns
from anyrnn._watch.zeros import find_zero_state


def is_recording() -> bool:
    return is_tracing() or (count_dispatch_modes() > 0 and is_fake_mode_active())


def record_scan(bound: BoundCell, x: Any, state: Any, options: dict[str, Any]) -> tuple[Any, Any] | None:
    """None if the tracer is to follow the reference loop, which it unrolls."""
    request = Request(x, options, bound.batch_first)
    try:
        if request.obstacle or missing:
            raise NotFusable(request.obstacle or f"this version of torch has no {missing[0]}")
        if is_tracing() and torch.onnx.is_in_onnx_export():
            raise NotFusable("the TorchScript exporter has no loop for it, as that of dynamo=True has")
        return _record(bound, request, state)
    except NotFusable as refusal:
        sizes = [size for leaf in getattr(request, "sequences", ()) for size in leaf.shape[:2]]
        changes = any(isinstance(of, (Tensor, torch.SymInt)) for of in request.given_flags)
        if changes or any(isinstance(size, torch.SymInt) for size in sizes):
            raise NotFusable(
                f"anyrnn cannot export or trace {name_of(bound.owner)} as a loop, because {refusal}. Change that, or "
                "export it for fixed sizes, with lengths and flags as lists, and it is unrolled."
            ) from None
    return None


def _record(bound: BoundCell, request: Request, state: Any) -> tuple[Any, Any]:
    cell = bound.cell if is_stock(bound.cell) else with_weights_derived(bound.cell) or bound.cell
    wants_initial = bound.has_initial_state and (state is None or request.has_starts)
    initial = bound.initial_state(request.rows) if wants_initial else None
    stand_ins, grad = StandIns(), torch.is_grad_enabled()
    with outside_tracers():
        sequences, constants = request.sequences, request.constants
        # Whatever is traced may be run with other inputs later, and be differentiated then.
        groups = [[(spec_of(leaf, 2), True) for leaf in sequences], [(spec_of(leaf, 1), True) for leaf in constants]]
        rows = sequences[0].shape[0 if request.batch_first else 1]
        plain = BoundCell(bound.owner, stand_ins.cell(cell, always=not has_values(sequences[0])))
        form = StepSpec(request.x, request.context, trees.NOTHING)
        if state is None and initial is None:
            inputs = made_up_call(plain, form, [*groups, []], rows).operands.inputs
            with isolated(grad):
                zeros = find_zero_state(plain.cell, form, [leaf[0] for leaf in inputs], restarts=True)
    if state is None and initial is None:
        made = [sequences[0].new_zeros((request.rows, *spec.features), dtype=spec.dtype) for spec in zeros.specs]
        state = trees.unflatten(zeros.structure, made)
    leaves, starts_from, structure = request.read_state(state, initial)
    # The check of torch.jit.trace wants two traces to be the same.
    flags, serial = request.flags(), 1 + count_traced("anyrnn::noisy_scan") if is_tracing() else None
    with outside_tracers():
        with isolated(True):
            groups.append([(spec_of(leaf, 1), True) for leaf in leaves])
            call = made_up_call(plain, form._replace(state=structure), groups, rows)
        with isolated(grad or _ops_of(call, True) == _ops_of(call, False)):
            record, capture = capture_of(call)
            # That check runs without grad, where a weight that the model has computed would seem to need none.
            computed = [leaf for leaf in record.weights if serial and _may_be_computed(leaf)]
            if computed and capture.program.interface.differentiable:
                copies = [leaf.detach().requires_grad_() for leaf in computed]
                with contextlib.suppress(NotFusable):
                    learning = swapped(call.cell, swap_for(zip(computed, copies)))
                    record, capture = capture_of(dataclasses.replace(call, cell=learning))
                    stand_ins.remember(copies, computed)
            samples = capture.weights(record)
        tensors = [*map(stand_ins.original, samples), *sequences, *constants, *leaves, *starts_from]
        arguments = op_call(capture.program, samples, tensors, flags, request.settings(), False, serial)
    *results, _ = op_for(capture.program)(*arguments)
    y, final = results[: -len(leaves)], results[-len(leaves) :]
    return trees.unflatten(capture.output_structure, y), trees.unflatten(structure, final)


def _may_be_computed(weight: Tensor) -> bool:
    return type(weight) is Tensor and weight.is_floating_point() and not weight.requires_grad


def _ops_of(call: Call, grad: bool) -> Any:
    """A step that does the same with and without grad is traced with it."""
    with isolated(grad):
        log = observe(call.cell, call.form, call.operands, call.layout).log
    ops, numbers = log.forward_sizes
    return [op[0] for op in log.ops[:ops]], log.numbers[:numbers]
