"""One step as a function of plain tensors: the caller's example, others like it, and its comparison with a model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from anyrnn._cell.step import StepSpec, take_step
from anyrnn._core import trees
from anyrnn._core.compare import is_close, rounding_of
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._run.arguments import Call
from anyrnn._run.bound_cell import bind_cell
from anyrnn._tools.example import CHECKED_ROWS, TRACED_ROWS, names_of, refusal, same_draws, sample_step
from anyrnn._watch.derived import with_weights_derived
from anyrnn._watch.record import Recording
from anyrnn._watch.sandbox import trial

CHECKED_STEPS = 3  # a state of zeros would hide whatever it is multiplied by
TOLERANCE = 3e-4
DRAWS = 3  # rounding can tip one sample over a threshold; a real difference shows in every draw

_Model = Callable[..., Sequence[Tensor]]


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
        self.state_names = names_of(form.state, "state")
        self.input_names = names_of(form.x, "x") + names_of(form.context, "context") + self.state_names
        self.output_names = names_of(outputs, "y") + names_of(form.state, "next_state")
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
