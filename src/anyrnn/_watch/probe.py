"""Questions about a cell that only a trial run can answer."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from torch import Tensor, nn

from anyrnn._batch.layout import Layout
from anyrnn._batch.operands import Operands, Tokens, first_tokens, made_up_tokens
from anyrnn._cell.function import name_of
from anyrnn._cell.replica import replicate
from anyrnn._cell.step import StepFunction, StepResult, StepSpec, invoke, is_pair, take_step
from anyrnn._cell.stock import advice_for_sequence_model
from anyrnn._core import trees
from anyrnn._core.errors import dtype_name, first_line, sketch
from anyrnn._core.specs import RowSpec, Sampler, with_fitting_integers
from anyrnn._watch.record import Log, Recording
from anyrnn._watch.sandbox import MeetsHook, trial
from anyrnn._watch.snapshot import HOOKS

# What torch raises for arguments that do not fit. Anything else is the cell's own affair.
MISFITS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)

_Result = TypeVar("_Result")
Around = Callable[[Recording], contextlib.AbstractContextManager[object]]


def check_fit(cell: nn.Module, form: StepSpec, operands: Operands, layout: Layout) -> tuple[StepResult, list[Tensor]]:
    """One step, with no effect on the cell, and the weights that it read. Raises if the arguments do not fit it."""

    stepped, log = with_fitting_integers(
        lambda sampler: try_fitting_step(cell, form, *some_tokens(operands, layout, sampler))
    )
    return stepped, log.weights


def try_fitting_step(
    cell: nn.Module,
    form: StepSpec,
    inputs: Sequence[Tensor],
    state: Sequence[Tensor],
    around: Around = contextlib.nullcontext,
) -> tuple[StepResult, Log]:
    """A trial whose failure is put in terms of scan's arguments."""
    with _blaming(cell, form, inputs, state):
        stepped, log = try_step(cell, form, inputs, state, around=around)
        _require_not_unpacked(cell, form, inputs, state, stepped)
        return stepped, log


def some_tokens(operands: Operands, layout: Layout, sampler: Sampler | None = None) -> Tokens:
    """The inputs and state for each row's first step, or made-up ones if no row takes any."""
    tokens = first_tokens(operands.inputs, operands.state, layout)
    return tokens or made_up_tokens(operands.inputs, operands.state, sampler or Sampler(), layout.rows)


def try_step(
    cell: nn.Module,
    form: StepSpec,
    inputs: Sequence[Tensor],
    state: Sequence[Tensor],
    alike: bool = False,
    around: Around = contextlib.nullcontext,
    swaps: dict[int, Tensor] | None = None,
) -> tuple[StepResult, Log]:
    """`alike` and `swaps` are as for `Recording`. The step itself runs inside what `around` gives."""
    recordings: list[Recording] = []

    def recording() -> Recording:
        recordings.append(Recording(swaps=dict(swaps or {}), alike=alike))
        recordings[-1].give([*inputs, *state])
        return recordings[-1]

    def step(runnable: nn.Module) -> StepResult:
        with around(recordings[-1]):
            return take_step(runnable, form, inputs, state)

    return try_out(cell, step, recording), recordings[-1].log


def try_out(
    cell: nn.Module, use: Callable[[nn.Module], _Result], recording: Callable[[], Recording] = Recording
) -> _Result:
    """The user's hooks see a trial only if the cell cannot run without them."""
    with contextlib.suppress(MeetsHook), trial(cell, recording(), runs_hooks=False):
        return use(cell)
    copies: dict[int, object] = {}
    replica = replicate(cell, lambda tensor: tensor, copies)
    for module in copies.values():
        if isinstance(module, nn.Module):
            for name in HOOKS:
                getattr(module, name).clear()
    with contextlib.suppress(*MISFITS, AttributeError), trial(replica, recording()):
        return use(replica)
    with trial(cell, recording()):
        return use(cell)


def first_step(
    cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Sequence[Tensor], step: StepFunction | None = None
) -> StepResult:
    """A step whose failure is put in terms of scan's arguments. A loop passes its own `stepper`."""
    with _blaming(cell, form, inputs, state):
        stepped = step(inputs, state) if step else take_step(cell, form, inputs, state)
        _require_not_unpacked(cell, form, inputs, state, stepped)
        return stepped


@contextlib.contextmanager
def _blaming(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> Iterator[None]:
    try:
        yield
    except MISFITS as error:
        if type(error) not in MISFITS:  # out of memory, or an exception class of the user's own
            raise
        raise _blame(cell, form, inputs, state, error) from error


def _require_not_unpacked(
    cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Sequence[Tensor], stepped: StepResult
) -> None:
    """A tensor of two rows passes for `(h, c)`, and then the next `(h, c)` passes for `(output, state)`."""
    if form.state != trees.LEAF or len(state[0]) != 2 or stepped.state[0] in set(stepped.outputs):
        return
    three = [[leaf[[0, 1, 0]] for leaf in leaves] for leaves in (inputs, state)]
    try:
        try_step(cell, form, three[0], three[1])
    except MISFITS as error:
        if "values to unpack" in str(error):
            raise


def find_misfit(cell: nn.Module, names: Sequence[str], specs: Sequence[RowSpec]) -> Exception | None:
    """Once a step has failed: an error for the argument whose device or dtype is not the weights'."""
    weights = [weight for weight in cell.parameters() if weight.is_floating_point()]
    if not weights:
        return None
    weight = weights[0]
    for name, spec in zip(names, specs):
        if all(spec.device != other.device for other in weights):
            return ValueError(
                f"{name} is on {spec.device}, but the cell's weights are on {weight.device}; move one with .to()"
            )
    floats = [(name, spec) for name, spec in zip(names, specs) if spec.dtype.is_floating_point]
    for name, spec in floats:
        if all(spec.dtype != other.dtype for other in weights):
            return TypeError(
                f"{name} is {dtype_name(spec.dtype)}, but the cell's weights are {dtype_name(weight.dtype)}; "
                "convert one with .to()"
            )
    return None


def _blame(
    cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Sequence[Tensor], error: Exception
) -> Exception:
    names = form.input_names() + form.state_names()
    if misfit := find_misfit(cell, names, [RowSpec.of(leaf) for leaf in (*inputs, *state)]):
        return misfit
    given = sketch(trees.unflatten(form.state, state))
    with contextlib.suppress(*MISFITS, AttributeError):
        result = try_out(cell, lambda runnable: invoke(runnable, form, [leaf.clone() for leaf in inputs], None))
        states = [sketch(result)] + ([sketch(result[1])] if is_pair(result) else [])
        if given not in states:
            expected = states[-1] if len(states) > 1 and not isinstance(result[1], Tensor) else states[0]
            return ValueError(f"state must be {expected} for this cell, but is {given}; pass None to start from zeros")
    shown = ", ".join(f"{name} = {sketch(leaf)}" for name, leaf in zip(names, inputs))
    return ValueError(
        f"{name_of(cell)} failed on one step of {shown} with state = {given} ({first_line(error)}); "
        "check that x is [T, B, ...] ([N, ...] for step) and state is [B, ...], "
        f"with the sizes and dtypes that the cell expects{advice_for_sequence_model(cell)}"
    )
