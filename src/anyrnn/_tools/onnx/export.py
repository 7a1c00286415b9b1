"""The public `export_onnx`."""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._cell.replica import replicate
from anyrnn._core import trees
from anyrnn._core.modes import isolated
from anyrnn._run.arguments import Call
from anyrnn._run.frozen import freeze
from anyrnn._tools.onnx.model import check_in_runtime, quietly, trace, translate
from anyrnn._tools.onnx.step import OnnxStep, read_example, same_draws
from anyrnn._torch import uncached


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
        step = OnnxStep.of(_read_on_host(freeze(cell), x, state, context))
        with quietly(), tempfile.TemporaryDirectory(prefix=".anyrnn-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            translate(step, trace(step)).save(draft)
            check_in_runtime(step, runtime, draft)
            # Very large weights are in a second file, which must be there first.
            for file in sorted(Path(folder).iterdir(), key=draft.__eq__):
                file.replace(target.with_name(file.name))


def _read_on_host(cell: nn.Module, *example: Any) -> Call:
    """On a GPU, torch's cells are ops that ONNX lacks, and TF32 would spoil the comparison."""
    call = read_example(cell, *example)
    if not call.operands.inputs[0].is_cpu:
        with contextlib.suppress(ValueError, TypeError):  # the cell names its device, or reads a global that is there
            leaves, structure = trees.flatten(example, "the example")
            return read_example(freeze(replicate(cell, _on_host)), *trees.unflatten(structure, map(_on_host, leaves)))
    return call


def _on_host(tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor.cpu(), requires_grad=False) if isinstance(tensor, nn.Parameter) else tensor.cpu()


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
    with isolated(False), precise[0], precise[1], uncached(), same_draws():
        yield
