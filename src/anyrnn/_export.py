"""The public `export_onnx`.

torch's exporters do the translation. They assume that a batch has two rows or more, and that the cell is a function of
its arguments, so the model is run beside the cell before it is put in place.
"""

import contextlib
import importlib
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from anyrnn import _tree
from anyrnn._arguments import Call, read_call, read_events
from anyrnn._capture.environment import isolated, watching_draws
from anyrnn._cell.call import Form, take_step
from anyrnn._cell.derived import uncached, with_weights_derived
from anyrnn._cell.probe import MISFITS, check_fit, first_tokens
from anyrnn._cell.replica import replicate
from anyrnn._cell.samples import Sampler, Slot
from anyrnn._cell.sandbox import trial
from anyrnn._errors import first_line
from anyrnn._frozen import freeze
from anyrnn._subject import read_subject

TRACED_ROWS = 5
CHECKED_ROWS = (1, 2, 7)
CHECKED_STEPS = 3  # a state of zeros would hide whatever it is multiplied by
TOLERANCE = 3e-4
DRAWS = 3  # rounding can tip one sample over a threshold; a real difference shows in every draw

_CHATTY_LOGS = ("torch.onnx._internal.exporter._registration", "torch._guards", "onnxscript.optimizer")
_Model = Callable[..., Sequence[Tensor]]


def export_onnx(
    cell: nn.Module, x: Any, path: str | os.PathLike[str], *, state: Any = None, context: Any = None
) -> None:
    """Writes one step of the cell, in eval mode, as an ONNX model that takes any number of rows.

    >>> import tempfile, torch, anyrnn, onnxruntime
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     anyrnn.export_onnx(torch.nn.LSTMCell(4, 16), torch.randn(10, 3, 4), f"{folder}/step.onnx")
    ...     session = onnxruntime.InferenceSession(f"{folder}/step.onnx")
    >>> [value.name for value in session.get_inputs() + session.get_outputs()]
    ['x', 'state.0', 'state.1', 'y', 'next_state.0', 'next_state.1']

    The metadata `initial_state` holds one row of each `state` input, as JSON. The model is compared with the cell in
    ONNX Runtime first. If they differ, or the cell cannot be exported, this raises `ValueError` and writes nothing.

    Args:
        cell: As for `scan`. It is left as it is.
        x: An example, `[T, B, ...]` as for `scan`. What the cell cannot take that way is read as one step, `[B, ...]`.
        path: The file to write.
        state: An example, for a cell whose state `scan` cannot find by itself.
        context: An example, for a cell that takes it. It becomes an input of the model.
    """
    target = _read_path(path)
    runtime = _import_runtime()
    with _undisturbed():
        step = _Step.of(_read_example(freeze(cell), x, state, context))
        with _quietly(), tempfile.TemporaryDirectory(prefix=".anyrnn-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            _translate(step, _trace(step)).save(draft)
            _check_in_runtime(step, runtime, draft)
            # Very large weights are in a second file, which must be there first.
            for file in sorted(Path(folder).iterdir(), key=draft.__eq__):
                file.replace(target.with_name(file.name))


def _read_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be the path of a file, but is a {type(path).__name__}")
    target = Path(os.path.realpath(path))
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, but is {os.fspath(path)!r}")
    return target


def _import_runtime() -> Any:
    try:
        return [importlib.import_module(name) for name in ("onnx", "onnxscript", "onnxruntime")][-1]
    except ImportError as error:
        raise ImportError(
            f"export_onnx needs onnx, onnxscript and onnxruntime ({error}); install those, or anyrnn's extra [onnx]"
        ) from error


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """The caller's modes stay out of the model, and the caller's random numbers stay as they are."""
    precise = torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False)
    with isolated(False), precise[0], precise[1], uncached(), _same_draws():
        yield


@contextlib.contextmanager
def _same_draws() -> Iterator[None]:
    with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        yield


def _refusal(call: Call, reason: str) -> ValueError:
    return ValueError(f"cannot export {type(call.owner).__name__}, because {reason}")


def _read_example(cell: nn.Module, x: Any, state: Any, context: Any) -> Call:
    """A reading counts only if it works on other numbers of rows too: a vector of rows can pass for features."""

    def as_one_step() -> Any:
        events, axis = read_events(x, None), int(read_subject(cell).batch_first)
        return _tree.unflatten(events.x, [leaf.unsqueeze(axis) for leaf in events.leaves])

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
            raise _refusal(call, "it is on the meta device, and has no weights")
        if (refusal := _find_fixed_rows(call)) is None:
            return call
        refusals.append(refusal)
    raise [*refusals, *misfits][0]


def _find_fixed_rows(call: Call) -> ValueError | None:
    for rows in (TRACED_ROWS, *CHECKED_ROWS):
        try:
            with trial(call.cell, torch.clone) as run:
                take_step(run.cell, call.form, *_example(call, rows))
        except MISFITS as error:
            return _refusal(call, f"it fails on a batch of {rows} ({first_line(error)}); let it take any batch size")
    return None


def _example(call: Call, rows: int, sampler: Sampler | None = None) -> tuple[list[Tensor], list[Tensor]]:
    """The caller's integers, which are valid indices, and made-up floats in case the caller's are zeros."""
    sampler, (inputs, state) = sampler or Sampler(), first_tokens(call.operands, call.layout)
    index = [row % len(state[0]) for row in range(rows)]
    made_up = [sampler.rows(Slot.of(leaf), rows) if leaf.is_floating_point() else leaf[index] for leaf in inputs]
    return [leaf.contiguous() for leaf in made_up], [leaf[index].contiguous() for leaf in state]


def _names(structure: _tree.Structure, name: str) -> list[str]:
    """Such as `x`, `state.0` and `y.logits`."""
    if structure.kind is Tensor:
        return [name]
    steps = getattr(structure.kind, "_fields", None) or structure.keys or range(len(structure.children))
    return [path for step, child in zip(steps, structure.children) for path in _names(child, f"{name}.{step}")]


class _Flat(nn.Module):
    """Takes the tensors of `x`, `context` and the state, and gives those of the output and the next state."""

    def __init__(self, cell: nn.Module, form: Form) -> None:
        super().__init__()
        self.cell, self.form, self.count, self.training = cell, form, len(form.input_names()), False

    def forward(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        stepped = take_step(self.cell, self.form, leaves[: self.count], leaves[self.count :])
        return (*stepped.outputs, *stepped.state)


class _Step:
    """A cell that is known to be a function of its arguments, with the names that the model will have."""

    def __init__(self, call: Call, flat: _Flat, outputs: _tree.Structure, draws: bool) -> None:
        self.call, self.flat, self.draws = call, flat, draws
        form = call.form
        self.state_names = _names(form.state, "state")
        self.input_names = _names(form.x, "x") + _names(form.context, "context") + self.state_names
        self.output_names = _names(outputs, "y") + _names(form.state, "next_state")
        names = self.input_names + self.output_names
        if twice := [name for name in names if names.count(name) > 1]:
            raise _refusal(call, f"two of its tensors would be named {twice[0]}; give them other keys")

    @staticmethod
    def of(call: Call) -> "_Step":
        if any(isinstance(module, torch.jit.ScriptModule) for module in call.cell.modules()):
            raise _refusal(call, "torch.export takes no TorchScript; export the module that it was scripted from")
        # Derived weights are stored as they come out. ONNX has no op for some, such as an orthogonal one.
        with parametrize.cached(), watching_draws() as draws:
            derived = with_weights_derived(call.cell)
        cell, (inputs, state) = call.cell if derived is None or draws else derived, _example(call, TRACED_ROWS)
        copies: list[tuple[Tensor, int]] = []

        def copy(tensor: Tensor) -> Tensor:
            copies.append((clone := tensor.clone(), clone._version))
            return clone

        with trial(cell, copy) as run, watching_draws() as draws:
            stepped = take_step(run.cell, call.form, inputs, state)
        if run.effect or any(tensor._version != version for tensor, version in copies):
            effect = run.effect or "it writes to its weights or buffers as it runs"
            raise _refusal(call, f"a model can carry nothing from step to step but its state, and {effect}")
        for name, old, new in zip(call.form.state_names(), state, stepped.state):
            if new.dtype is not old.dtype:
                raise _refusal(call, f"it turns {name} from {old.dtype} into {new.dtype}; begin with that dtype")
        return _Step(call, _Flat(cell, call.form), stepped.structure, bool(draws))

    def find_difference(self, model: _Model, values: bool = True) -> str | None:
        sampler = Sampler()
        for rows in CHECKED_ROWS:
            if all(name := self._wrong_output(model, values, rows, sampler) for _ in range(DRAWS)):
                return f"on a batch of {rows}, its {name} is not the cell's"
        return None

    def _wrong_output(self, model: _Model, values: bool, rows: int, sampler: Sampler) -> str | None:
        inputs, state = _example(self.call, rows, sampler)
        for _ in range(CHECKED_STEPS):
            with _same_draws():
                found = model(*inputs, *state)
            expected = self.flat(*inputs, *state)
            for name, ours, theirs in zip(self.output_names, found, expected, strict=True):
                if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or (values and not _close(ours, theirs)):
                    return name
            state = list(expected[-len(state) :])
        return None

    def initial_state(self) -> dict[str, Any] | None:
        """One row of each tensor. None if rows do not all begin alike, or not as this state is nested."""
        leaves: list[Tensor] | None = [Slot.of(leaf).zeros(1) for leaf in self.call.operands.state]
        if (subject := read_subject(self.call.cell)).has_initial_state:
            with watching_draws() as draws:
                leaves = _tree.flatten_like(self.call.form.state, subject.initial_state(TRACED_ROWS))
            leaves = None if draws else leaves
        if leaves is None or not all(_close(leaf, leaf[:1].expand_as(leaf), 0) for leaf in leaves):
            return None
        return {name: leaf[0].tolist() for name, leaf in zip(self.state_names, leaves)}


def _close(found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    found, expected = found.cpu(), expected.cpu()
    if not tolerance or not expected.is_floating_point() or not expected.numel():
        return bool(((found == expected) | (found.isnan() & expected.isnan())).all())
    tolerance = max(tolerance, 16 * torch.finfo(expected.dtype).eps)
    scale = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1)
    return torch.allclose(found.double(), expected.double(), 0, tolerance * scale, equal_nan=True)


def _trace(step: _Step) -> torch.export.ExportedProgram:
    """Not left to `torch.onnx.export`, which would settle for a fixed batch size."""
    example = tuple([leaf for leaves in _example(step.call, TRACED_ROWS) for leaf in leaves])
    shapes, failures = (({0: torch.export.Dim("batch")},) * len(example),), []
    # The first way takes more of Python. Only the second keeps `len(x)` symbolic.
    for strict in (False, True):
        try:
            program = torch.export.export(_for_one_trace(step.flat), example, dynamic_shapes=shapes, strict=strict)
        except Exception as error:
            failures.append(error)
            continue
        if difference := step.find_difference(program.module()):
            raise _refusal(step.call, f"its trace holds for some batch sizes only: {difference}; treat all alike")
        return program
    if "Constraints violated (batch)" in str(failures[0]):
        reason = "it depends on the batch size, so a model would fit only some; treat all alike, and use x.shape[0]"
    else:
        reason = f"torch.export cannot trace it ({first_line(failures[0])})"
    raise _refusal(step.call, reason) from failures[0]


def _for_one_trace(flat: _Flat) -> nn.Module:
    """A failed trace may leave fake tensors behind. Derived weights must pass for parameters."""
    replica = replicate(flat, lambda tensor: tensor)
    for module in replica.modules():
        for name, weight in module._parameters.items():
            if type(weight) is Tensor:
                module._parameters[name] = nn.Parameter(weight, requires_grad=False)
    return replica


def _translate(step: _Step, program: torch.export.ExportedProgram) -> Any:
    try:
        translated: Any = torch.onnx.export(program, verbose=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise _refusal(step.call, f"torch cannot translate it to ONNX ({first_line(cause)})") from error
    _name_values(translated.model.graph, step.input_names + step.output_names)
    if (initial := step.initial_state()) is not None:
        translated.model.metadata_props["initial_state"] = json.dumps(initial)
    return translated


def _name_values(graph: Any, names: list[str]) -> None:
    """The exporter's own `input_names` and `output_names` can collide with the names of weights."""
    ends, batch = [*graph.inputs, *graph.outputs], graph.inputs[0].shape[0]
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    for value in inner + ends:
        if value.name in names:
            value.name = f"inner.{value.name}"
        if value.shape is not None:
            value.shape = type(value.shape)(["batch" if size == batch else size for size in value.shape])
    for value, name in zip(ends, names, strict=True):
        value.name = name


def _check_in_runtime(step: _Step, runtime: Any, file: Path) -> None:
    def model(*leaves: Tensor) -> list[Tensor]:
        given = {name: leaf.numpy(force=True) for name, leaf in zip(step.input_names, leaves)}
        return list(map(torch.from_numpy, session.run(step.output_names, given)))

    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = runtime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
        difference = step.find_difference(model, values=not step.draws)
    except Exception as error:
        reason = f"ONNX Runtime cannot run the model ({first_line(error)}); it has the most ops for float32"
        raise _refusal(step.call, reason) from error
    if difference:
        raise _refusal(step.call, f"the model is wrong in ONNX Runtime: {difference}")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Of what the exporters say about their own workings, which the user can do nothing about."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec|The tensor attributes? .*_flat_weights")
        for log in map(logging.getLogger, _CHATTY_LOGS):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        yield
