"""The public `export_onnx`: takes a step through torch's exporters and ONNX Runtime."""

import contextlib
import importlib
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._cell.replica import replicate
from anyrnn._core.errors import first_line
from anyrnn._run.frozen import freeze
from anyrnn._tools.example import TRACED_ROWS, read_on_host, refusal, sample_step, undisturbed
from anyrnn._tools.onnx.step import Flat, OnnxStep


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
    with undisturbed():
        step = OnnxStep.of(read_on_host(freeze(cell), x, state, context))
        with quietly(), tempfile.TemporaryDirectory(prefix=".anyrnn-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            translate(step, trace(step)).save(draft)
            check_in_runtime(step, runtime, draft)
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


_CHATTY_LOGS = ("torch.onnx._internal.exporter._registration", "torch._guards", "onnxscript.optimizer")


def trace(step: OnnxStep) -> torch.export.ExportedProgram:
    """Not left to `torch.onnx.export`, which would settle for a fixed batch size."""
    example = tuple([leaf for leaves in sample_step(step.call, TRACED_ROWS) for leaf in leaves])
    shapes, failures = (({0: torch.export.Dim("batch")},) * len(example),), []
    # The first way takes more of Python. Only the second keeps `len(x)` symbolic.
    for strict in (False, True):
        try:
            program = torch.export.export(_for_one_trace(step.flat), example, dynamic_shapes=shapes, strict=strict)
        except Exception as error:
            failures.append(error)
            continue
        if difference := step.find_difference(program.module()):
            raise refusal(step.call, f"its trace holds for some batch sizes only: {difference}; treat all alike")
        return program
    if "Constraints violated (batch)" in str(failures[0]):
        reason = "it depends on the batch size, so a model would fit only some; treat all alike, and use x.shape[0]"
    else:
        reason = f"torch.export cannot trace it ({first_line(failures[0])})"
    raise refusal(step.call, reason) from failures[0]


def _for_one_trace(flat: Flat) -> nn.Module:
    """A failed trace may leave fake tensors behind. Derived weights must pass for parameters."""
    replica = replicate(flat, lambda tensor: tensor)
    for module in replica.modules():
        for name, weight in module._parameters.items():
            if type(weight) is Tensor:
                module._parameters[name] = nn.Parameter(weight, requires_grad=False)
    return replica


def translate(step: OnnxStep, program: torch.export.ExportedProgram) -> Any:
    try:
        translated: Any = torch.onnx.export(program, verbose=False)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise refusal(step.call, f"torch cannot translate it to ONNX ({first_line(cause)})") from error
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


def check_in_runtime(step: OnnxStep, runtime: Any, file: Path) -> None:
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
        raise refusal(step.call, reason) from error
    if difference:
        raise refusal(step.call, f"the model is wrong in ONNX Runtime: {difference}")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Of what the exporters say about their own workings, which the user can do nothing about."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec|The tensor attributes? .*_flat_weights")
        for log in map(logging.getLogger, _CHATTY_LOGS):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        yield
