"""One step as a function of plain tensors: the caller's example, others like it, and its comparison with a model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from anyrnn._cell.function import name_of
from anyrnn._cell.step import StepSpec, take_step
from anyrnn._core import trees
from anyrnn._core.compare import is_close, rounding_of
from anyrnn._core.errors import first_line
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._run.arguments import Call, read_call, read_events
from anyrnn._run.bound_cell import bind_cell
from anyrnn._watch.derived import with_weights_derived
from anyrnn._watch.probe import MISFITS, check_fit, some_tokens
from anyrnn._watch.record import Recording
from anyrnn._watch.sandbox import trial

TRACED_ROWS = 5
CHECKED_ROWS = (1, 2, 7)


def refusal(call: Call, reason: str) -> ValueError:
    return ValueError(f"cannot export {name_of(call.owner)}, because {reason}")


def read_example(cell: nn.Module, x: Any, state: Any, context: Any) -> Call:
    """A reading counts only if it works on other numbers of rows too: a vector of rows can pass for features."""

    def as_one_step() -> Any:
        events, axis = read_events(x, None), int(bind_cell(cell).batch_first)
        return trees.unflatten(events.x, [leaf.unsqueeze(axis) for leaf in events.leaves])

    misfits: list[Exception] = []
    refusals: list[Exception] = []
    for whole in (True, False):
        try:
            call = read_call(cell, x if whole else as_one_step(), state, context=context)
            check_fit(call.cell, call.form, call.operands, call.layout)
        except (ValueError, TypeError) as error:
            misfits.append(error)
            continue
        if call.operands.inputs[0].is_meta:
            raise refusal(call, "it is on the meta device, and has no weights")
        if (fixed := _find_fixed_rows(call)) is None:
            return call
        refusals.append(fixed)
    raise [*refusals, *misfits][0]


def _find_fixed_rows(call: Call) -> ValueError | None:
    for rows in (TRACED_ROWS, *CHECKED_ROWS):
        try:
            with trial(call.cell):
                take_step(call.cell, call.form, *sample_step(call, rows))
        except MISFITS as error:
            return refusal(call, f"it fails on a batch of {rows} ({first_line(error)}); let it take any batch size")
    return None


def sample_step(call: Call, rows: int, sampler: Sampler | None = None) -> tuple[list[Tensor], list[Tensor]]:
    """The caller's integers, which are valid indices, and made-up floats in case the caller's are zeros."""
    sampler, (inputs, state) = sampler or Sampler(), some_tokens(call.operands, call.layout)
    index = [row % len(state[0]) for row in range(rows)]
    made_up = [sampler.rows(RowSpec.of(leaf), rows) if leaf.is_floating_point() else leaf[index] for leaf in inputs]
    return [leaf.contiguous() for leaf in made_up], [leaf[index].contiguous() for leaf in state]


CHECKED_STEPS = 3  # a state of zeros would hide whatever it is multiplied by
TOLERANCE = 3e-4
DRAWS = 3  # rounding can tip one sample over a threshold; a real difference shows in every draw

_Model = Callable[..., Sequence[Tensor]]


@contextlib.contextmanager
def same_draws() -> Iterator[None]:
    with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        yield


def _names(structure: trees.Structure, name: str) -> list[str]:
    """Such as `x`, `state.0` and `y.logits`."""
    if structure.kind is Tensor:
        return [name]
    steps = trees.field_names(structure) or trees.keys_of(structure)
    return [path for step, child in zip(steps, structure.children) for path in _names(child, f"{name}.{step}")]


class Flat(nn.Module):
    """Takes the tensors of `x`, `context` and the state, and gives those of the output and the next state."""

    def __init__(self, cell: nn.Module, form: StepSpec) -> None:
        super().__init__()
        self.cell, self.form, self.count, self.training = cell, form, len(form.input_names()), False

    def forward(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        stepped = take_step(self.cell, self.form, leaves[: self.count], leaves[self.count :])
        return (*stepped.outputs, *stepped.state)


class OnnxStep:
    """A cell that is known to be a function of its arguments, with the names that the model will have."""

    def __init__(self, call: Call, flat: Flat, outputs: trees.Structure, draws: bool) -> None:
        self.call, self.flat, self.draws = call, flat, draws
        form = call.form
        self.state_names = _names(form.state, "state")
        self.input_names = _names(form.x, "x") + _names(form.context, "context") + self.state_names
        self.output_names = _names(outputs, "y") + _names(form.state, "next_state")
        names = self.input_names + self.output_names
        if twice := [name for name in names if names.count(name) > 1]:
            raise refusal(call, f"two of its tensors would be named {twice[0]}; give them other keys")

    @staticmethod
    def of(call: Call) -> "OnnxStep":
        if any(isinstance(module, torch.jit.ScriptModule) for module in call.cell.modules()):
            raise refusal(call, "torch.export takes no TorchScript; export the module that it was scripted from")
        # Derived weights are stored as they come out. ONNX has no op for some, such as an orthogonal one.
        with parametrize.cached(), Recording() as deriving:
            derived = with_weights_derived(call.cell)
        cell = call.cell if derived is None or deriving.log.drawing else derived
        inputs, state = sample_step(call, TRACED_ROWS)
        with trial(cell) as run:
            stepped = take_step(cell, call.form, inputs, state)
        if effect := run.effect:
            raise refusal(call, f"a model can carry nothing from step to step but its state, and {effect}")
        for name, old, new in zip(call.form.state_names(), state, stepped.state):
            if new.dtype is not old.dtype:
                raise refusal(call, f"it turns {name} from {old.dtype} into {new.dtype}; begin with that dtype")
        return OnnxStep(call, Flat(cell, call.form), stepped.structure, bool(run.log.drawing))

    def find_difference(self, model: _Model, values: bool = True) -> str | None:
        sampler = Sampler()
        for rows in CHECKED_ROWS:
            if all(name := self._wrong_output(model, values, rows, sampler) for _ in range(DRAWS)):
                return f"on a batch of {rows}, its {name} is not the cell's"
        return None

    def _wrong_output(self, model: _Model, values: bool, rows: int, sampler: Sampler) -> str | None:
        inputs, state = sample_step(self.call, rows, sampler)
        for _ in range(CHECKED_STEPS):
            with same_draws():
                found = model(*inputs, *state)
            expected = self.flat(*inputs, *state)
            for name, ours, theirs in zip(self.output_names, found, expected, strict=True):
                tolerance = max(TOLERANCE, 4 * rounding_of([theirs], 0))
                if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or (
                    values and not is_close(ours, theirs, tolerance)
                ):
                    return name
            state = list(expected[-len(state) :])
        return None

    def initial_state(self) -> dict[str, Any] | None:
        """One row of each tensor. None if rows do not all begin alike, or not as this state is nested."""
        leaves: list[Tensor] | None = [RowSpec.of(leaf).zeros(1) for leaf in self.call.operands.state]
        if (bound := bind_cell(self.call.cell)).has_initial_state:
            with Recording() as starting:
                leaves = trees.flatten_like(self.call.form.state, bound.initial_state(TRACED_ROWS))
            leaves = None if starting.log.drawing else leaves
        if leaves is None or not all(is_close(leaf, leaf[:1].expand_as(leaf)) for leaf in leaves):
            return None
        return {name: leaf[0].tolist() for name, leaf in zip(self.state_names, leaves)}
