"""The arguments of a scan under a tracer, where sizes may be symbols and flags have no values.

torch.compile traces `Request`, so that is kept to plain Python. The op checks what is left when it runs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._batch.layout import Grid
from anyrnn._batch.operands import ROWS, Operands
from anyrnn._batch.packed import is_unpadded, members
from anyrnn._cell.step import StepSpec
from anyrnn._compiler.program import Program
from anyrnn._compiler.serialize import to_text
from anyrnn._core import trees
from anyrnn._core.errors import NotFusable
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._core.trees import Structure
from anyrnn._graph.op import OpCall
from anyrnn._run.arguments import Call, read_backend, read_memory, read_switch
from anyrnn._run.bound_cell import BoundCell
from anyrnn._run.lookup import look_up
from anyrnn._run.route import choose_executor
from anyrnn._trace.cache import TraceCache
from anyrnn._trace.capture import Capture
from anyrnn._watch.watch import Record

STEPS = 2  # of the made-up call that a step is traced on

_serials = itertools.count(1)


class Request:
    def __init__(self, x: Any, options: dict[str, Any], is_batch_first: bool) -> None:
        """`options` are scan's. `is_batch_first` holds for a layer that was built so."""
        self.backend, self.memory = read_backend(options.get("backend", "auto")), options.get("memory")
        self.shares = options.get("shares", 1)  # so many calls divide that memory
        self.reverse = read_switch(options.get("reverse", False), "reverse")
        self.batch_first = read_switch(options.get("batch_first", False), "batch_first") or is_batch_first
        self.given_flags = [options.get(name) for name in ("lengths", "mask", "starts", "detach")]
        self.has_starts = options.get("starts") is not None
        self.obstacle = None
        if self.backend == "reference":
            self.obstacle = 'backend="reference" was asked for'
        elif any(is_unpadded(member) for member in members(x)):
            self.obstacle = "x is packed or jagged, and not padded with lengths="
        else:
            self.sequences, self.x = trees.flatten(x, "x")
            self.constants, self.context = trees.flatten(options.get("context"), "context")
            if not self.sequences or any(leaf.dim() < 2 for leaf in self.sequences):
                raise ValueError("x must hold tensors [T, B, ...], but does not; add a missing axis with unsqueeze")
            self.rows = self.sequences[0].shape[0 if self.batch_first else 1]

    def flags(self) -> list[Tensor | None]:
        return [of if of is None or isinstance(of, Tensor) else torch.as_tensor(of) for of in self.given_flags]

    def read_state(self, state: Any, initial: Any) -> tuple[list[Tensor], list[Tensor], Structure]:
        """Either may be None, but not both."""
        leaves, structure = trees.flatten(initial if state is None else state, "state")
        starts_from = trees.flatten_like(structure, initial) if initial is not None and self.has_starts else []
        if starts_from is None or not leaves:
            raise ValueError("state must hold tensors, nested like the cell's initial_state, but does not")
        return leaves, starts_from, structure

    def settings(self) -> tuple[Any, ...]:
        return self.reverse, self.batch_first, self.memory, self.shares, self.backend


def made_up_call(
    bound: BoundCell,
    form: StepSpec,
    groups: Sequence[Sequence[tuple[RowSpec, bool]]],
    rows: int | torch.SymInt,
) -> Call:
    """`groups` has the spec of each sequence, context and state, and whether it needs a gradient."""
    count, sampler = rows if isinstance(rows, int) and rows else ROWS, Sampler()

    def made_up(spec: RowSpec, needs_grad: bool, *leading: int) -> Tensor:
        leaf = sampler.rows(spec, count).expand(*leading, count, *spec.features)
        return leaf.clone().requires_grad_(needs_grad and leaf.is_floating_point())

    sequences = [made_up(*pair, STEPS) for pair in groups[0]]
    context, state = ([made_up(*pair) for pair in group] for group in groups[1:])
    return Call(bound.owner, bound.cell, None, form, Operands.of(sequences, context, state, []), Grid(STEPS, count))


def capture_of(call: Call) -> tuple[Record, Capture]:
    """Its weights may be made up, and will change, so nothing may follow from their values."""
    call.needs_fixed_sizes = True
    _, record, capture = look_up(call, "fused", TraceCache())
    if record.log.answers:
        raise NotFusable("it reads a tensor's values, with .item(), an `if` or a mask")
    return record, capture


def spec_of(leaf: Tensor, leading: int) -> RowSpec:
    """A width that is a symbol becomes a constant, and the tracer guards it."""
    return RowSpec(tuple(int(size) for size in leaf.shape[leading:]), leaf.dtype, leaf.device)


def op_call(
    program: Program,
    samples: Sequence[Tensor],
    tensors: Sequence[Any],
    flags: Sequence[Any],
    settings: Sequence[Any],
    keeps_tape: bool,
    serial: int | None = None,
) -> OpCall:
    """Raises `NotFusable` now if the backend cannot run it. `samples` stand for the weights."""
    reverse, batch_first, memory, shares, backend = settings
    choose_executor(program, backend, Grid(STEPS, ROWS), samples)
    drawing = (serial or next(_serials), tensors[-1]) if program.step.noise else (0, None)
    lengths, mask, starts, detach = flags
    budget = read_memory(memory)
    options = reverse, batch_first, budget and budget // shares, backend
    return OpCall(to_text(program), list(tensors), lengths, mask, starts, detach, *options, keeps_tape, *drawing)
