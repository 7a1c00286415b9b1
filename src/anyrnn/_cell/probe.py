"""Questions about a cell that only a trial run can answer."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn import _tree
from anyrnn._cell.call import Form, Operands, Step, Stepped, invoke, is_pair, sketch, take_step
from anyrnn._cell.rehearsal import rehearsed
from anyrnn._cell.samples import Sampler, Slot, with_fitting_integers
from anyrnn._cell.sandbox import trial
from anyrnn._errors import dtype_name, first_line
from anyrnn._layout import Layout
from anyrnn._tree import Structure

# With two rows, `h, c = state` would also unpack a single tensor.
ROWS = 3

# What torch raises for arguments that do not fit. Anything else is the cell's own affair.
MISFITS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)

_Result = TypeVar("_Result")


class ZeroState(NamedTuple):
    structure: Structure
    slots: tuple[Slot, ...]


def check_fit(cell: nn.Module, form: Form, operands: Operands, layout: Layout) -> Stepped:
    """One step, with no effect on the cell. Raises if the arguments do not fit it."""

    def attempt(sampler: Sampler) -> Stepped:
        inputs, state = first_tokens(operands, layout, sampler)
        return try_out(cell, lambda replica: first_step(replica, form, inputs, state))

    return with_fitting_integers(attempt)


def first_tokens(
    operands: Operands, layout: Layout, sampler: Sampler | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs and state for each row's first step, or made-up ones if no row takes any."""
    if rows := np.flatnonzero(layout.counts()).tolist():
        times, columns = (of[rows] for of in layout.first_steps())
        inputs, state = [leaf[times, columns] for leaf in operands.inputs], [leaf[rows] for leaf in operands.state]
    else:
        sampler = sampler or Sampler()
        inputs = [sampler.rows(Slot.of(leaf, 2), ROWS) for leaf in operands.inputs]
        state = [sampler.rows(Slot.of(leaf), ROWS) for leaf in operands.state]
    return inputs, state


def try_out(cell: nn.Module, use: Callable[[nn.Module], _Result]) -> _Result:
    """The user's hooks see a trial only if the cell cannot run without them."""
    if any(module._forward_hooks or module._forward_pre_hooks for module in cell.modules()):
        with contextlib.suppress(*MISFITS), trial(cell, Sampler().weight) as run, rehearsed():
            for module in run.cell.modules():
                module._forward_hooks.clear()
                module._forward_pre_hooks.clear()
            return use(run.cell)
    with trial(cell, Sampler().weight) as run, rehearsed():
        return use(run.cell)


def first_step(
    cell: nn.Module, form: Form, inputs: Sequence[Tensor], state: Sequence[Tensor], step: Step | None = None
) -> Stepped:
    """A step whose failure is put in terms of scan's arguments. A loop passes its own `stepper`."""
    try:
        stepped = step(inputs, state) if step else take_step(cell, form, inputs, state)
        if form.state == _tree.LEAF and len(state[0]) == 2 and stepped.state[0] not in set(stepped.outputs):
            _require_not_unpacked(cell, form, inputs, state)
        return stepped
    except MISFITS as error:
        if type(error) not in MISFITS:  # out of memory, or an exception class of the user's own
            raise
        raise _blame(cell, form, inputs, state, error) from error


def _require_not_unpacked(cell: nn.Module, form: Form, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> None:
    """A tensor of two rows passes for `(h, c)`, and then the next `(h, c)` passes for `(output, state)`."""
    three = [[leaf[[0, 1, 0]] for leaf in leaves] for leaves in (inputs, state)]
    try:
        try_out(cell, lambda replica: take_step(replica, form, *three))
    except MISFITS as error:
        if "values to unpack" in str(error):
            raise


def find_zero_state(cell: nn.Module, form: Form, inputs: Sequence[Slot]) -> ZeroState:
    """The state of a cell that has no `initial_state`, read from what `cell(x, None)` returns."""
    return with_fitting_integers(lambda sampler: _find_zero_state(cell, form, inputs, sampler))


def _find_zero_state(cell: nn.Module, form: Form, inputs: Sequence[Slot], sampler: Sampler) -> ZeroState:
    samples = [sampler.rows(slot, ROWS) for slot in inputs]
    name = type(cell).__name__
    advice = f"give {name} a method initial_state(n) that returns the state of n rows, or pass state= (or set_state)"

    def attempt(state: Any) -> Any:
        return try_out(cell, lambda replica: invoke(replica, form, [leaf.clone() for leaf in samples], state))

    try:
        result = attempt(None)
    except (*MISFITS, AttributeError) as error:
        if misfit := _find_misfit(cell, form.input_names(), inputs):
            raise misfit from error
        x = _tree.unflatten(form.x, samples)
        raise ValueError(
            f"state is None and {name}(x, None) failed for x = {sketch(x)}, {ROWS} rows of one step "
            f"({first_line(error)}); check the shape of x, which is [T, B, ...], or [N, ...] for step(), "
            f"and if the cell needs a state, {advice}"
        ) from error

    readings = []
    for candidate in [result, result[1]] if is_pair(result) else [result]:
        try:
            leaves, structure = _tree.flatten(candidate, "state")
            if leaves and all(leaf.shape[:1] == (ROWS,) for leaf in leaves):
                again = attempt(_tree.unflatten(structure, map(torch.zeros_like, leaves)))
                if sketch(again) == sketch(result):
                    readings.append((ZeroState(structure, tuple(map(Slot.of, leaves))), again))
        except (*MISFITS, AttributeError, KeyError):
            continue
    if len(readings) != 1:
        problem = "could be a state or (output, state)" if readings else "is no state that it takes back"
        raise ValueError(f"state is None, and {name}(x, None) returns {sketch(result)}, which {problem}; {advice}")
    zero_state, from_zeros = readings[0]
    if not all(map(_alike, _tree.flatten(result, "state")[0], _tree.flatten(from_zeros, "state")[0])):
        raise ValueError(f"state is None, and {name} does not treat a state of None as zeros; {advice}")
    return zero_state


def _alike(left: Tensor, right: Tensor) -> bool:
    """Under vmap, which has no `allclose`, in all that it maps over."""
    left, right = (side.to(torch.promote_types(side.dtype, torch.float32)) for side in (left, right))
    near = (left - right).abs() <= 1e-6 + 1e-5 * torch.minimum(left.abs(), right.abs())
    alike = near | (left == right) | (left.isnan() & right.isnan())
    return left.is_meta or bool(torch.func.debug_unwrap(alike).all())


def _find_misfit(cell: nn.Module, names: Sequence[str], slots: Sequence[Slot]) -> Exception | None:
    """Once a step has failed: an error for the argument whose device or dtype is not the weights'."""
    weights = [weight for weight in cell.parameters() if weight.is_floating_point()]
    if not weights:
        return None
    weight = weights[0]
    for name, slot in zip(names, slots):
        if all(slot.device != other.device for other in weights):
            return ValueError(
                f"{name} is on {slot.device}, but the cell's weights are on {weight.device}; move one with .to()"
            )
    floats = [(name, slot) for name, slot in zip(names, slots) if slot.dtype.is_floating_point]
    for name, slot in floats:
        if all(slot.dtype != other.dtype for other in weights):
            return TypeError(
                f"{name} is {dtype_name(slot.dtype)}, but the cell's weights are {dtype_name(weight.dtype)}; "
                "convert one with .to()"
            )
    return None


def _blame(
    cell: nn.Module, form: Form, inputs: Sequence[Tensor], state: Sequence[Tensor], error: Exception
) -> Exception:
    input_slots = [Slot.of(leaf) for leaf in inputs]
    names = form.input_names() + form.state_names()
    if misfit := _find_misfit(cell, names, input_slots + [Slot.of(leaf) for leaf in state]):
        return misfit
    given = sketch(_tree.unflatten(form.state, state))
    try:
        zero_state = find_zero_state(cell, form, input_slots)
        zeros = [slot.zeros(len(inputs[0])) for slot in zero_state.slots]
        expected = sketch(_tree.unflatten(zero_state.structure, zeros))
    except MISFITS:
        expected = given
    if expected != given:
        return ValueError(f"state must be {expected} for this cell, but is {given}; pass None to start from zeros")
    shown = ", ".join(f"{name} = {sketch(leaf)}" for name, leaf in zip(names, inputs))
    return ValueError(
        f"{type(cell).__name__} failed on one step of {shown} with state = {given} ({first_line(error)}); "
        "check that x is [T, B, ...] ([N, ...] for step) and state is [B, ...], "
        "with the sizes and dtypes that the cell expects"
    )
