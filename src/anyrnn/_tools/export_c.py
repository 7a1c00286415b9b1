"""The public `export_c`: finds the program of one stream, and writes its files."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyrnn._batch.layout import Grid
from anyrnn._batch.operands import Operands
from anyrnn._cell.function import name_of
from anyrnn._cell.step import StepResult
from anyrnn._codegen.c.files import Export, Pointer, write_files
from anyrnn._codegen.c.lower import Lowered
from anyrnn._compiler.program import in_float32, is_half_precision
from anyrnn._core import trees
from anyrnn._core.compare import all_close, rounding_of
from anyrnn._core.errors import NotFusable, OtherBranch
from anyrnn._core.specs import RowSpec
from anyrnn._nn.recurrent import Recurrent
from anyrnn._run.arguments import Call
from anyrnn._run.autograd import WholeRun
from anyrnn._run.bound_cell import Cell, bind_cell
from anyrnn._run.frozen import freeze
from anyrnn._run.reference import run_reference
from anyrnn._run.route import Route, choose
from anyrnn._state.stateful import Stateful
from anyrnn._tools.example import names_of, read_on_host, refusal, sample_step, undisturbed
from anyrnn._watch.record import Recording

TOLERANCE = 1e-4
_DECLARED = ("BLOCK", "BAD_INDEX", "BAD_VALUE", "state", "init", "run")
# C's keywords, and the headers that NAME.h would hide.
_RESERVED = """
    auto break case char const continue default do double else enum extern float for goto if inline int long register
    restrict return short signed sizeof static struct switch typedef union unsigned void volatile while _Bool _Complex
    _Imaginary math stddef stdint string
""".split()  # noqa: SIM905


def export_c(
    cell: Cell, x: Any, folder: str | os.PathLike[str], *, name: str = "cell", state: Any = None, context: Any = None
) -> None:
    """Writes the cell, in eval mode and with its weights, as two files of C99 that run one stream.

    >>> import os, tempfile, torch, anyrnn
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     anyrnn.export_c(torch.nn.LSTMCell(4, 16), torch.randn(10, 3, 4), folder, name="amp")
    ...     sorted(os.listdir(folder))
    ['amp.c', 'amp.h']

    The header says what each pointer holds, and how much memory is needed. A cell that cannot be exported raises
    `ValueError`, and nothing is written.

    Args:
        cell: As for `scan`. It is left as it is.
        x: An example, as for `export_onnx`.
        folder: Where to write. It is made if it does not exist.
        name: Of the files, and the prefix of all that they declare.
        state: An example, for a cell whose state `scan` cannot find by itself. A stream begins from the cell's
            `initial_state`, or else from zeros.
        context: An example, for a cell that takes it. It becomes an argument, with these sizes.
    """
    target = _read_target(folder, name)
    if isinstance(cell, Recurrent):
        raise TypeError("cell must take one step, but is a Recurrent; write a cell that calls its cells in turn")
    cell = cell.cell if isinstance(cell, Stateful) else cell
    with undisturbed():
        call = read_on_host(freeze(cell), x, state, context, may_be_one_row=True)
        try:
            texts = write_files(_export_of(call, name))
        except NotFusable as why:
            reason = re.sub(r"^.*? cannot be fused, because |\. Use backend=.*$", "", str(why))
            raise refusal(call, reason) from None
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".anyrnn-", dir=target) as drafts:
        files = [Path(drafts, f"{name}.{suffix}") for suffix in "hc"]
        for file, text in zip(files, texts):
            file.write_text(text, "ascii")
        for file in files:
            file.replace(target / file.name)


def _read_target(folder: Any, name: Any) -> Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"folder must be the path of a folder, but is a {type(folder).__name__}")
    if not isinstance(name, str):
        raise TypeError(f"name must be text, but is a {type(name).__name__}")
    if not (name.isascii() and name.isidentifier()) or name in _RESERVED:
        raise ValueError(f"name must be a C identifier, and no keyword or standard header, but is {name!r}")
    target = Path(folder)
    if target.is_file() or any((target / f"{name}.{suffix}").is_dir() for suffix in "hc"):
        raise ValueError(f"folder must be one in which {name}.h and {name}.c can be written, but is {str(target)!r}")
    return target


def _export_of(example: Call, name: str) -> Export:
    if not example.operands.inputs[0].is_cpu:
        raise NotFusable("it does not run on the CPU")
    call = _from_the_start(example, example.layout.rows)
    routes, stepped = _routes(call)
    if call.layout.rows > 1 and any(route.call.form.is_one_row for route in routes):
        routes, stepped = _routes(call := _from_the_start(example, 1))
    form, operands, taken = call.form, call.operands, {f"{name}_{word}" for word in _DECLARED}
    sequences = _pointers(names_of(form.x, "x"), [leaf[0, 0] for leaf in operands.sequences], taken)
    context = _pointers(names_of(form.context, "context"), [leaf[0] for leaf in operands.constants], taken)
    outputs = _pointers(names_of(stepped.structure, "y"), [leaf[0, 0] for leaf in stepped.outputs], taken)
    parts = [["_real", "_imag"] if leaf.is_complex() else [""] for leaf in operands.state]
    names = [leaf + part for leaf, own in zip(names_of(form.state, "state"), parts) for part in own]
    initial = [leaf[0] for leaf in routes[0].call.operands.state]
    if any((leaf != leaf[:1]).any() for leaf in routes[0].call.operands.state[len(names) :]):
        raise NotFusable("its attributes hold what an earlier batch has left there; reset them first")
    names += [f"attribute.{at}" for at in range(len(initial) - len(names))]
    state = [(pointer.name, value) for pointer, value in zip(_pointers(names, initial, taken), initial)]
    return Export(name, name_of(call.owner), list(map(_lowered, routes)), sequences, context, outputs, state)


def _from_the_start(example: Call, rows: int) -> Call:
    """Two steps of the example's first rows."""
    given, bound = example.operands, bind_cell(example.cell)
    if not all(example.layout.shape):
        raise NotFusable("its example has no step")
    state: list[Tensor] | None = [RowSpec.of(leaf).zeros(rows) for leaf in given.state]
    if bound.has_initial_state:
        with Recording() as starting:
            state = trees.flatten_like(example.form.state, bound.initial_state(rows))
        if starting.log.drawing:
            raise NotFusable("its initial_state draws random numbers")
    if state is None or list(map(RowSpec.of, state)) != list(map(RowSpec.of, given.state)):
        raise NotFusable("state is not nested, shaped and typed like its initial_state")
    sequences = [leaf[[0, min(1, len(leaf) - 1)], :rows] for leaf in given.sequences]
    operands = Operands.of(sequences, [leaf[:rows] for leaf in given.constants], state, [])
    form = example.form._replace(is_exported=True)
    return Call(example.owner, example.cell, None, form, operands, Grid(2, rows), needs_fixed_sizes=True)


def _routes(call: Call) -> tuple[list[Route], StepResult]:
    """For the first step if it takes another branch, and for the others. With the cell's own first step."""
    first, given = choose(call, "staged"), call.operands
    floats = sample_step(call, call.layout.rows)[0] if first.peels else [leaf[0] for leaf in given.inputs]
    begun = Operands([leaf[None] for leaf in floats], given.state, [])
    stepped = run_reference(call.cell, call.form, begun, Grid(1, call.layout.rows))
    if not first.peels and not (first.record and first.record.log.answers):
        return [first], stepped
    operands = Operands.of([leaf.flip(0) for leaf in given.sequences], given.constants, stepped.state, [])
    later = choose(dataclasses.replace(call, operands=operands, is_remainder=True), "staged")
    assert later.capture and later.executor
    if not first.peels:
        assert first.capture
        same_state = first.capture.program.interface.state == later.capture.program.interface.state
        if not same_state:
            raise NotFusable("its first step carries other values than the later ones")
        return [first] if first.capture.program is later.capture.program else [first, later], stepped
    return [_from_zeros(later, begun, stepped)], stepped


def _from_zeros(later: Route, begun: Operands, expected: StepResult) -> Route:
    """A first step that only makes the cell's attributes is a later step, from attributes of zeros."""
    assert later.executor
    inputs, state = ([part for leaf in group for part in _parts(leaf)] for group in (begun.inputs, begun.state))
    count, adapted = len(later.call.operands.sequences), later.call.operands
    if later.call.form.is_one_row:
        inputs, state = [leaf[:, None] for leaf in inputs], [leaf[None] for leaf in state]
    attributes = adapted.state[len(state) :]
    state += map(torch.zeros_like, attributes)
    operands = Operands.of(inputs[:count], [leaf[0] for leaf in inputs[count:]], state, [])
    run = WholeRun(Grid(1, len(state[0])), operands, later.executor, None)
    wanted = [part for leaf in expected.outputs + expected.state for part in _parts(leaf)]
    wanted += attributes
    try:
        found = run.forward([*later.weights, *operands.flat()], False)[0]
    except OtherBranch:
        found = []
    if not found or not all_close(found, wanted, rounding_of(wanted, TOLERANCE)):
        raise NotFusable("its first step differs from the later ones; keep what that step sets up in initial_state")
    return later._replace(call=dataclasses.replace(later.call, operands=operands))


def _parts(leaf: Tensor) -> list[Tensor]:
    return [leaf.real, leaf.imag] if leaf.is_complex() else [leaf]


def _lowered(route: Route) -> Lowered:
    assert route.capture
    program = route.capture.program
    program = in_float32(program) if is_half_precision(program) else program
    weights = map(Tensor.to, route.weights, program.argument_dtypes())
    return Lowered(program.step, dict(zip(program.weight_keys, weights)))


def _pointers(paths: Sequence[str], rows: Sequence[Tensor], taken: set[str]) -> list[Pointer]:
    """Their names are identifiers, and none is `taken` twice."""
    pointers = []
    for path, row in zip(paths, rows, strict=True):
        name = plain = re.sub(r"[^A-Za-z0-9]+", "_", path).rstrip("_")
        while name in taken:
            name = f"{plain}_{len(taken)}" if name == plain else f"{name}_0"
        taken.add(name)
        pointers.append(Pointer(name, tuple(row.shape), row.dtype))
    return pointers
