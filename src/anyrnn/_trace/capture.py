"""A cell, its record and a signature become a program, or a reason why not."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._batch.operands import ROWS, Tokens
from anyrnn._cell.step import take_step
from anyrnn._compiler.ir import Check, Node, StepGraph, ancestors
from anyrnn._compiler.program import Interface, Program
from anyrnn._compiler.views import Strides
from anyrnn._core.devices import CPU
from anyrnn._core.errors import NotFusable, OtherBranch, first_line
from anyrnn._core.modes import isolated
from anyrnn._core.specs import RowSpec, with_fitting_integers
from anyrnn._core.trees import Structure
from anyrnn._trace.crosscheck import Examples, Unfit, crosscheck
from anyrnn._trace.numbers import Derived
from anyrnn._trace.respelled import RESPELLED
from anyrnn._trace.trace import Signature, Trace, trace
from anyrnn._watch.record import Log, Recording
from anyrnn._watch.sandbox import trial
from anyrnn._watch.watch import Record

# Numbers of rows to trace on: odd and even, and unlikely to divide any width.
_ROW_COUNTS = (2003, 2 * 997, 2011, 2 * 991, 2017, 2 * 983)
_NO_SIZE = (1 << 61) - 1
_OTHER_BRANCH = (
    "anyrnn's kernel has met data that its step was not traced for, such as a singular matrix or a NaN to sort; "
    "outside a compiled or exported graph, the call would take the plain loop. That is"
)
_CASTS = frozenset(
    getattr(Tensor, name)
    for name in "to cpu cuda bool byte char short int long half bfloat16 float double".split()  # noqa: SIM905
)


@dataclass(eq=False)
class Capture:
    program: Program
    signature: Signature
    output_structure: Structure
    tensors_read: tuple[int, ...]  # positions among a record's weights
    derived: tuple[Derived, ...]  # further weights, from its numbers
    by_rows: dict[int, int]  # the positions of its numbers that are multiples of the rows, with their factors
    has_respelled: bool = False

    def weights(self, record: Record) -> list[Tensor]:
        """In the order that the program takes them."""
        log = record.log
        return [log.weights[at] for at in self.tensors_read] + [derived.tensor(log.numbers) for derived in self.derived]


def capture(
    cell: nn.Module,
    record: Record,
    signature: Signature,
    free: Sequence[int],
    tokens: Callable[[], Tokens | None],
    has_kernels: Callable[[Program], bool],
) -> Capture:
    """`free` are the positions of the numbers that are to be arguments. `tokens` gives the call's first step.

    Torch's own convolutions and the like are written out in other ops only if the step then `has_kernels`.
    """
    respells = signature.inputs[0].device == CPU and any(op[0] in RESPELLED for op in record.log.ops)
    for respelling in (True, False) if respells and not signature.form.is_one_row else (respells,):
        is_last = not respelling or signature.form.is_one_row
        try:
            try:
                made = _capture(cell, record, signature, free, None, respelling)
            except Unfit:
                if (real := tokens()) is None:
                    raise
                made = _capture(cell, record, signature, free, real, respelling)
        except NotFusable:
            if is_last:
                raise
        else:
            if is_last or not made.has_respelled or has_kernels(made.program):
                break
    return made


def _capture(
    cell: nn.Module, record: Record, signature: Signature, free: Sequence[int], real: Tokens | None, respells: bool
) -> Capture:
    sizes = [size for spec in signature.inputs + signature.state for size in spec.features]
    sizes += [size for weight in record.weights for size in weight.shape]
    counts = [*(count for count in _ROW_COUNTS if all(size % count for size in sizes if size)), *_ROW_COUNTS][:2]
    counts = [_NO_SIZE] * (2 if free else 1) if signature.form.is_one_row else counts
    with isolated(signature.grad_enabled), torch.autocast(signature.inputs[0].device.type, enabled=False):
        examples, following = with_fitting_integers(
            lambda ints: _try_step(cell, record, Examples(signature, ints, real))
        )
        for _ in signature.state if signature.autocast else ():  # a precision may pass from one leaf to the next
            signature = signature._replace(state=tuple(map(_settled, signature.state, following)))
            examples, following = _try_step(cell, record, examples._replace(signature=signature))
        traces = [trace(cell, record, signature, count, free, seed, respells) for seed, count in enumerate(counts)]
        first, second = traces[0], traces[-1]
        step = _with_checks(first)
        if (node := _first_difference(step, _with_checks(second))) is not None:
            raise NotFusable(f"what it computes at {node.source} depends on the number of rows")
        crosscheck(cell, record, first, examples)
    by_rows = _sizes_among(record, first, second, free)
    sequences = len(signature.inputs) - signature.constants
    interface = Interface(
        weights=(*first.tensors_read, *(derived.position for derived in first.derived)),
        sequences=signature.inputs[:sequences],
        context=signature.inputs[sequences:],
        state=signature.state,
        outputs=first.output_specs,
        differentiable=signature.differentiable,
        autocast=signature.autocast is not None,
        frozen=signature.frozen,
    )
    weights = first.tensors_read, first.derived
    program = Program(first.graph, step, interface)
    return Capture(program, signature, first.output_structure, *weights, by_rows, first.has_respelled)


def _with_checks(traced: Trace) -> StepGraph:
    """A check must lie on the way to a result. An output is best, since that keeps it out of the loop."""
    graph, step = traced.graph, traced.step
    name = "outputs" if step.outputs else "next_state"
    results = list(getattr(step, name))
    at = min(range(len(results)), key=lambda position: results[position].size)
    for flag, graph.source in dict.fromkeys(traced.requirements):  # noqa: B020
        flags = graph.view(flag, Strides(results[at].shape, (0,) * len(results[at].shape)))
        results[at] = graph.checked(flags, results[at], Check(OtherBranch, _OTHER_BRANCH, 0))
    return dataclasses.replace(step, **{name: results})


def _sizes_among(record: Record, first: Trace, second: Trace, free: Sequence[int]) -> dict[int, int]:
    """Raises unless both traces did what the real step did, apart from multiples of their rows."""
    real = record.log
    if real.first_reading is not None:  # the key ends there
        raise NotFusable(f"{getattr(real.ops[real.first_reading][0], '__name__', 'it')} brings its data to Python")
    differs = NotFusable(f"it does not do on many rows what it does on this call's {record.rows}")
    spell = _opaque_ops if record.snapshot and record.snapshot.opaque else _forward_ops
    if any(spell(traced.log) != spell(real) for traced in (first, second)):
        raise differs
    by_rows = {}
    for at, number in enumerate(real.numbers):
        seen = [traced.numbers.get(at, number) for traced in (first, second)]
        if at in free or seen == [number, number]:
            continue
        factor = number // record.rows
        if [number, *seen] != [factor * rows for rows in (record.rows, first.rows, second.rows)]:
            raise differs
        by_rows[at] = factor
    return by_rows


def _forward_ops(log: Log) -> list[Any]:
    """Without their dtypes, which autocast may have settled since. A trace's tensors spell every cast as `to`."""
    *ops, results = log.ops[: log.forward_sizes[0]]
    return [*(("to", op[4]) if op[0] in _CASTS else (op[0], *op[3:-2]) for op in ops), results]


def _opaque_ops(log: Log) -> list[Any]:
    """Once TorchScript has optimised a function, it detaches the arguments and differentiates it by itself."""
    return [op[0] for op in _forward_ops(log) if op[0] is not torch.ops.aten.detach.default]


def _settled(spec: RowSpec, following: Tensor) -> RowSpec:
    """Under autocast, the state has from the first step the precision that the cell gives it."""
    floats = spec.dtype.is_floating_point and following.is_floating_point()
    return spec._replace(dtype=following.dtype) if floats else spec


def _try_step(cell: nn.Module, record: Record, examples: Examples) -> tuple[Examples, list[Tensor]]:
    signature = examples.signature
    samples = examples.step(1 if signature.form.is_one_row else ROWS)
    try:
        with signature.casting(), trial(cell, Recording(answers=record.log.answers)):
            stepped = take_step(cell, signature.form, *samples)
    except Exception as error:
        raise Unfit(f"it fails on {ROWS} made-up rows ({first_line(error)})") from error
    return examples, stepped.state


def _first_difference(first: StepGraph, second: StepGraph) -> Node | None:
    def spell(step: StepGraph) -> tuple[list[Node], list[object]]:
        nodes = ancestors(step.results())
        order = {node: position for position, node in enumerate(nodes)}
        lines = [(n.op, [order[arg] for arg in n.args], repr(n.params), n.shape, n.dtype, n.kind) for n in nodes]
        noise = [(draw.node.params, draw.node.shape, *draw[1:]) for draw in step.noise]
        return nodes, [*lines, [[node and order[node] for node in step.results()], noise]]

    (nodes, ours), (_, theirs) = spell(first), spell(second)
    return next((node for node, a, b in zip([*nodes, nodes[-1]], ours, theirs) if a != b), None)
