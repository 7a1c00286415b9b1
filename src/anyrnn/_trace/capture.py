"""A cell, its record and a signature become a program, or a reason why not."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._batch.operands import ROWS, Tokens
from anyrnn._cell.step import take_step
from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Check, Node, StepGraph, ancestors
from anyrnn._compiler.program import Interface, Program
from anyrnn._compiler.sizes import FIXED, Extents
from anyrnn._compiler.views import Strides
from anyrnn._core.devices import CPU
from anyrnn._core.errors import NotFusable, OtherBranch, first_line
from anyrnn._core.modes import isolated
from anyrnn._core.specs import RowSpec, with_fitting_integers
from anyrnn._core.trees import Structure
from anyrnn._trace.crosscheck import Examples, Unfit, crosscheck
from anyrnn._trace.extents import MARKERS, Fitter, Groups, extents_in, find_groups, margins_of, variables, with_extents
from anyrnn._trace.numbers import Derived
from anyrnn._trace.respelled import RESPELLED
from anyrnn._trace.trace import Signature, Trace, trace
from anyrnn._watch.record import Log, Recording
from anyrnn._watch.sandbox import trial
from anyrnn._watch.watch import Record

# Numbers of rows to trace on: odd and even, and unlikely to divide any width.
_ROW_COUNTS = (2003, 2 * 997, 2011, 2 * 991, 2017, 2 * 983)
# For so many values of its extents, a program keeps what follows from them.
MAX_EXTENTS = 512
_NO_SIZE = (1 << 61) - 1
_OTHER_BRANCH = (
    "anyrnn's kernel has met data that its step was not traced for, such as a singular matrix or a NaN to sort; "
    "outside a compiled or exported graph, the call would take the plain loop. That is"
)
_CASTS = frozenset(
    getattr(Tensor, name)
    for name in "to cpu cuda bool byte char short int long half bfloat16 float double".split()  # noqa: SIM905
)


class Sizes(enum.Enum):
    """When the length of the context is to be a run-time size."""

    FIXED = enum.auto()
    WITH_KERNELS = enum.auto()
    ON_ANY_BACKEND = enum.auto()


class Multiple(NamedTuple):
    """One of a record's numbers that follows from the sizes of the call."""

    factor: int
    of_rows: bool

    def value(self, rows: int, extents: Extents) -> int:
        return extents(self.factor) * (rows if self.of_rows else 1)


@dataclass(eq=False)
class Capture:
    program: Program
    signature: Signature
    output_structure: Structure
    tensors_read: tuple[int, ...]  # positions among a record's weights
    derived: tuple[Derived, ...]  # further weights, from its numbers
    multiples: dict[int, Multiple]  # by position among its numbers
    free: tuple[int, ...]  # the positions of the numbers that are arguments
    has_respelled: bool = False
    range: "ExtentRange | None" = None  # if it has run-time sizes
    extents: Extents = FIXED  # those of the signature

    def weights(self, record: Record) -> list[Tensor]:
        """In the order that the program takes them."""
        log = record.log
        return [log.weights[at] for at in self.tensors_read] + [derived.tensor(log.numbers) for derived in self.derived]

    def at(self, signature: Signature) -> "Capture | None":
        """None unless this signature differs from its own in the extents alone."""
        if signature == self.signature or self.range is None:
            return self if signature == self.signature else None
        known, groups = self.range.captures, self.range.groups
        if (found := known.get(signature)) is None:
            extents = Extents(extents_in(signature, groups))
            if with_extents(self.signature, groups, extents.values) != signature:
                return None
            if min(map(extents, self.range.margins), default=0) < 0 or 0 in extents.values:
                return None
            if len(known) >= MAX_EXTENTS:
                known.clear()
            found = known[signature] = dataclasses.replace(self, signature=signature, extents=extents)
        return found


@dataclass(eq=False)
class ExtentRange:
    """The extents between which a program is known to compute what its cell does."""

    groups: Groups
    traced: Trace  # with run-time sizes
    margins: list[int]
    least: Sequence[int]
    most: Sequence[int]
    beyond: set[tuple[int, ...]] = field(default_factory=set)  # where it does not
    captures: dict[Signature, Capture] = field(default_factory=dict)

    def reaches(self, cell: nn.Module, record: Record, sized: Capture) -> bool:
        """It grows if it can."""
        extents = sized.extents.values
        if all(low <= extent <= high for low, extent, high in zip(self.least, extents, self.most)):
            return True
        if extents in self.beyond:
            return False
        try:
            with _apart(sized.signature):
                with_fitting_integers(
                    lambda ints: crosscheck(cell, record, self.traced, Examples(sized.signature, ints), sized.extents)
                )
        except NotFusable:
            self.beyond.add(extents)
            return False
        self.least, self.most = list(map(min, self.least, extents)), list(map(max, self.most, extents))
        return True


@contextlib.contextmanager
def _apart(signature: Signature) -> Iterator[None]:
    with isolated(signature.grad_enabled), torch.autocast(signature.inputs[0].device.type, enabled=False):
        yield


def capture(
    cell: nn.Module,
    record: Record,
    signature: Signature,
    free: Sequence[int],
    tokens: Callable[[], Tokens | None],
    has_kernels: Callable[[Program], bool],
    sizes: Sizes,
) -> Capture:
    """`free` are the positions of the numbers that are to be arguments. `tokens` gives the call's first step.

    Torch's own convolutions and the like are written out in other ops only if the step then `has_kernels`.
    """
    respells = signature.inputs[0].device == CPU and any(op[0] in RESPELLED for op in record.log.ops)
    ways = (True, False) if respells and not (signature.form.is_one_row or signature.form.is_exported) else (respells,)
    groups = () if sizes is Sizes.FIXED else _groups(cell, record, signature, sizes is Sizes.ON_ANY_BACKEND)
    for respelling in ways if groups else ():
        with contextlib.suppress(NotFusable):
            made = _capture(cell, record, signature, free, None, respelling, groups)
            if has_kernels(made.program) or (sizes is Sizes.ON_ANY_BACKEND and not made.has_respelled):
                return made
    for respelling in ways:
        is_last = respelling is ways[-1]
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


def _groups(cell: nn.Module, record: Record, signature: Signature, widths_too: bool) -> Groups:
    def runs(changed: Signature) -> bool:
        try:
            with_fitting_integers(lambda ints: _try_step(cell, record, Examples(changed, ints)))
        except Unfit:
            return False
        return True

    with _apart(signature):
        return find_groups(signature, runs, widths_too)


def _capture(
    cell: nn.Module,
    record: Record,
    given: Signature,
    free: Sequence[int],
    real: Tokens | None,
    respells: bool,
    groups: Groups = (),
) -> Capture:
    sizes = [size for spec in given.inputs + given.state for size in spec.features]
    sizes += [size for weight in record.weights for size in weight.shape]
    counts = [*(count for count in _ROW_COUNTS if all(size % count for size in sizes if size)), *_ROW_COUNTS][:2]
    counts = [_NO_SIZE] * (2 if free else 1) if given.form.is_one_row else counts
    signature, fitter, extents = given, Fitter(len(groups)), Extents(extents_in(given, groups))
    with _apart(signature):
        examples, following = with_fitting_integers(
            lambda ints: _try_step(cell, record, Examples(signature, ints, real))
        )
        for _ in signature.state if signature.autocast else ():  # a precision may pass from one leaf to the next
            signature = signature._replace(state=tuple(map(_settled, signature.state, following)))
            examples, following = _try_step(cell, record, examples._replace(signature=signature))
        traces = [
            trace(cell, record, with_extents(signature, groups, MARKERS[seed]), count, free, seed, respells)
            for seed, count in enumerate(counts)
        ]
        first, second = traces[0], traces[-1]
        step, other = _with_checks(first), _with_checks(second)
        traced = first
        if groups:
            if floats := _floats_that_differ(first, second, free):  # such as the root of a length
                return _capture(cell, record, given, sorted([*free, *floats]), real, respells, groups)
            graph, specs = Graph(), fitter.value(first.output_specs, second.output_specs)
            step = fitter.step(graph, step, other)
            traced = first._replace(graph=graph, step=fitter.step(graph, first.step, second.step), output_specs=specs)
            traced = traced._replace(log=Log())
        elif (node := _first_difference(step, other)) is not None:
            raise NotFusable(f"what it computes at {node.source} depends on the number of rows")
        crosscheck(cell, record, traced, examples, extents)
    multiples = _multiples(record, first, second, free, fitter, extents)
    general = with_extents(signature, groups, variables(len(groups)))
    sequences = len(signature.inputs) - signature.constants
    interface = Interface(
        weights=(*first.tensors_read, *(derived.position for derived in first.derived)),
        sequences=signature.inputs[:sequences],
        context=general.inputs[sequences:],
        state=general.state,
        outputs=traced.output_specs,
        differentiable=signature.differentiable,
        autocast=signature.autocast is not None,
        frozen=signature.frozen and not first.derived,
    )
    parts = first.output_structure, first.tensors_read, first.derived, multiples, tuple(free), first.has_respelled
    made = Capture(Program(traced.graph, step, interface), given, *parts, extents=extents)
    if groups:
        most = list(map(max, extents.values, MARKERS[0]))
        made.range = ExtentRange(groups, traced, margins_of(step), extents.values, most)
        for short in (1, 2, 4, 8):
            sized = made.at(with_extents(given, groups, [short] * len(groups)))
            if sized and made.range.reaches(cell, record, sized):
                break
    return made


def _floats_that_differ(first: Trace, second: Trace, free: Sequence[int]) -> list[int]:
    floats = [at for at, number in first.numbers.items() if type(number) is float and at not in free]
    return [at for at in floats if first.numbers[at] != second.numbers.get(at)]


def _with_checks(traced: Trace) -> StepGraph:
    """A check must lie on the way to a result. An output is best, since that keeps it out of the loop."""
    graph, step = traced.graph, traced.step
    name = "outputs" if step.outputs else "next_state"
    results = list(getattr(step, name))
    at = min(range(len(results)), key=lambda position: results[position].size)
    for flag, graph.source in dict.fromkeys(traced.requirements):
        flags = graph.view(flag, Strides(results[at].shape, (0,) * len(results[at].shape)))
        results[at] = graph.checked(flags, results[at], Check(OtherBranch, _OTHER_BRANCH, 0))
    return dataclasses.replace(step, **{name: results})


def _multiples(
    record: Record, first: Trace, second: Trace, free: Sequence[int], fitter: Fitter, extents: Extents
) -> dict[int, Multiple]:
    """Raises unless both traces did what the real step did, apart from numbers that follow from their sizes."""
    real = record.log
    if real.first_reading is not None:  # the key ends there
        raise NotFusable(f"{getattr(real.ops[real.first_reading][0], '__name__', 'it')} brings its data to Python")
    differs = NotFusable(f"it does not do on many rows what it does on this call's {record.rows}")
    spell = _opaque_ops if record.snapshot and record.snapshot.opaque else _forward_ops
    if any(spell(traced.log) != spell(real) for traced in (first, second)):
        raise differs
    multiples = {}
    for at, number in enumerate(real.numbers):
        seen = [traced.numbers.get(at, number) for traced in (first, second)]
        if at in free or seen == [number, number]:
            continue
        if any(type(each) is not int for each in (number, *seen)):
            raise differs
        of_rows = seen[0] % first.rows == seen[1] % second.rows == 0
        factors = [seen[0] // first.rows, seen[1] // second.rows] if of_rows else seen
        if factors[0] != factors[1] and not extents.values:
            raise differs
        multiples[at] = Multiple(fitter.size(*factors), of_rows)
        if multiples[at].value(record.rows, extents) != number:
            raise differs
    return multiples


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
