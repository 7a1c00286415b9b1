"""Checks the arguments of a scan and flattens them, before anything runs."""

import math
import numbers
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from anyrnn._batch.flags import read_grid
from anyrnn._batch.layout import Grid, Layout
from anyrnn._batch.operands import Operands
from anyrnn._batch.packed import Packed, data_of, is_unpadded, map_members, members, read_members, read_packed_flags
from anyrnn._cell.step import StepSpec
from anyrnn._core import trees
from anyrnn._core.errors import describe, sketch
from anyrnn._run.bound_cell import BoundCell, Cell, bind_cell
from anyrnn._trace.frozen_guard import FrozenGuard
from anyrnn._watch.watch import Record

BACKENDS = ("auto", "fused", "reference", "triton")
KERNELS_ONLY = ("fused", "triton")


@dataclass(slots=True)
class Call:
    owner: nn.Module
    cell: nn.Module
    guard: FrozenGuard | None
    form: StepSpec
    operands: Operands
    layout: Layout
    memory: int | None = None
    memory_shares: int = 1  # so many runs divide that budget
    packed: Packed | None = None  # where `x` came without padding
    keyed: bool = False  # its rows are whichever keys came, so that neither their number nor their order means anything
    may_be_served: bool = False  # it is a call of a `Stateful` without grad
    record: Record | None = None  # of its step, if that has been watched already
    skips_initial: bool = False  # the cell has an `initial_state`, which this call has not needed
    may_trace: bool = True
    needs_fixed_sizes: bool = False  # its program is to be saved
    is_remainder: bool = False  # its first step has been taken already

    @staticmethod
    def of(bound: BoundCell, form: StepSpec, operands: Operands, layout: Layout, *memory: Any) -> "Call":
        return Call(bound.owner, bound.cell, bound.guard, form, operands, layout, *memory)


class Inputs(NamedTuple):
    """All that a call brings, apart from the cell and its state."""

    leaves: list[Tensor]  # as in `Operands.inputs`
    x: trees.Structure
    context: trees.Structure
    layout: Layout
    constants: list[Tensor]


class Events(NamedTuple):
    leaves: list[Tensor]  # of `x` and then `context`, all `[N, ...]`
    x: trees.Structure
    context: trees.Structure

    @property
    def size(self) -> int:
        return self.leaves[0].shape[0]

    def laid_out(self, layout: Layout) -> Inputs:
        """As one step of a grid, or as the column of a ragged layout."""
        axis = 0 if isinstance(layout, Grid) else 1
        return Inputs([leaf.unsqueeze(axis) for leaf in self.leaves], self.x, self.context, layout, [])


def read_call(
    cell: Cell, x: Any, state: Any = None, *, memory: Any = None, backend: str = "auto", **options: Any
) -> Call:
    read_backend(backend)
    return read_call_of(bind_cell(cell), x, state, memory, **options)


def read_call_of(bound: BoundCell, x: Any, state: Any, memory: Any = None, **options: Any) -> Call:
    if x.is_nested if type(x) is Tensor else any(map(is_unpadded, members(x))):
        inputs, packed = _read_unpadded(bound, x, **options)
    else:
        inputs, packed = read_sequences(bound, x, **options), None
    call = call_on(bound, inputs, state, memory)
    call.packed = packed
    return call


def call_on(bound: BoundCell, inputs: Inputs, state: Any, memory: Any = None) -> Call:
    rows, device = inputs.layout.rows, inputs.leaves[0].device
    restarts = inputs.layout.has_starts
    initial: list[Tensor] = []
    record, skips_initial = None, False
    if state is not None:
        leaves, structure = read_rows(state, "state", rows, device)
        if restarts and bound.has_initial_state:
            initial = _match_initial(bound.initial_state(rows), state, leaves, structure)
        else:
            skips_initial = bound.has_initial_state
    elif bound.has_initial_state:
        leaves, structure = read_rows(bound.initial_state(rows), f"initial_state({rows})", rows, device)
        initial = leaves if restarts else []
    else:
        found = bound.zero_state(inputs.x, inputs.context, inputs.leaves, inputs.layout)
        leaves, structure, record = found.zeros(rows), found.structure, found.record
    if not leaves:
        raise ValueError("state, or the cell's initial_state, must hold at least one tensor, but holds none")
    form = StepSpec(inputs.x, inputs.context, structure)
    operands = Operands(inputs.leaves, leaves, initial, inputs.constants)
    call = Call.of(bound, form, operands, inputs.layout, read_memory(memory))
    call.record, call.skips_initial = record, skips_initial
    return call


def read_backend(backend: Any) -> str:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, but is {backend!r}")
    return backend


def read_switch(value: Any, name: str) -> bool:
    if value is False or value is True:
        return value
    if getattr(value, "ndim", 0) or isinstance(value, str) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def read_sequences(
    bound: BoundCell,
    x: Any,
    *,
    lengths: Any = None,
    mask: Any = None,
    starts: Any = None,
    detach: Any = None,
    context: Any = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> Inputs:
    batch_first = read_switch(batch_first, "batch_first") or bound.batch_first
    leaves, x_structure = _read_x(x, ("B", "T") if batch_first else ("T", "B"))
    leaves = [leaf.transpose(0, 1) for leaf in leaves] if batch_first else leaves
    steps, rows = leaves[0].shape[:2]
    reverse = read_switch(reverse, "reverse")
    grid = read_grid(
        steps, rows, leaves[0].device, reverse, batch_first, lengths, mask=mask, starts=starts, detach=detach
    )
    return _with_context(leaves, x_structure, context, grid)


def _read_unpadded(
    bound: BoundCell,
    x: Any,
    *,
    lengths: Any = None,
    mask: Any = None,
    starts: Any = None,
    detach: Any = None,
    context: Any = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Inputs, Packed]:
    if lengths is not None:
        raise ValueError("lengths must be None, because x is packed or jagged and has its own; leave it out")
    model, index = read_members(x)
    leaves, x_structure = _read_x(map_members(data_of, x), ("N",))
    reverse, batch_first = read_switch(reverse, "reverse"), read_switch(batch_first, "batch_first")
    mask, starts, detach = (
        read_packed_flags(flags, name, index, batch_first or bound.batch_first)
        for name, flags in (("mask", mask), ("starts", starts), ("detach", detach))
    )
    # In a ragged layout every event is a step that is taken, and a context would be repeated for each.
    in_place = mask is None and detach is None and context is None and 0 < len(index.events) == index.size
    layout: Layout = (
        index.ragged(starts, reverse)
        if in_place
        else Grid(index.steps, len(index.lengths), index.lengths, mask, starts, detach, reverse)
    )
    packed = Packed(model, index, padded=not in_place)
    return _with_context(list(map(packed.laid_out, leaves)), x_structure, context, layout), packed


def _with_context(leaves: list[Tensor], x: trees.Structure, context: Any, layout: Layout) -> Inputs:
    if context is None:
        return Inputs(leaves, x, trees.NOTHING, layout, [])
    constants, structure = read_rows(context, "context", layout.rows, leaves[0].device)
    repeated = [leaf.expand(layout.shape[0], *leaf.shape) for leaf in constants]
    return Inputs(leaves + repeated, x, structure, layout, constants)


def read_first_step(x: Any, context: Any) -> Inputs:
    leaves, structure = _read_x(x, ("B",))
    return _with_context([leaf.unsqueeze(0) for leaf in leaves], structure, context, Grid(1, len(leaves[0])))


def read_events(x: Any, context: Any) -> Events:
    leaves, x_structure = _read_x(x, ("N",))
    constants, context_structure = read_rows(context, "context", leaves[0].shape[0], leaves[0].device)
    return Events(leaves + constants, x_structure, context_structure)


def _read_x(x: Any, axes: tuple[str, ...]) -> tuple[list[Tensor], trees.Structure]:
    if not isinstance(x, Tensor) and any(isinstance(member, PackedSequence) for member in members(x)):
        raise TypeError(
            "x must be padded, but is a PackedSequence, which only scan and the layers take; "
            "use pad_packed_sequence and pass lengths="
        )
    leaves, structure = trees.flatten(x, "x")
    if not leaves:
        raise ValueError(f"x must hold at least one tensor, but is {x!r}")
    first, leading = leaves[0], len(axes)
    for position, leaf in enumerate(leaves):
        _require_dense(leaf, structure, "x", position)
        if leaf.dim() < leading:
            raise ValueError(
                f"{trees.paths(structure, 'x')[position]} must be [{', '.join(axes)}, ...], but is {describe(leaf)}; "
                "add the missing axis with unsqueeze"
            )
        if position and (leaf.shape[:leading] != first.shape[:leading] or leaf.device != first.device):
            names, sizes = trees.paths(structure, "x"), ", ".join(axes)
            raise ValueError(
                f"all tensors of x must be [{sizes}, ...] with the same {sizes} and device, but {names[0]} is "
                f"{describe(first)} and {names[position]} is {describe(leaf)}"
            )
    return leaves, structure


def read_rows(
    tree: Any, name: str, rows: int, device: torch.device, counted: str = "rows of x"
) -> tuple[list[Tensor], trees.Structure]:
    leaves, structure = trees.flatten(tree, name)
    for position, leaf in enumerate(leaves):
        _require_dense(leaf, structure, name, position)
        if leaf.dim() == 0 or leaf.shape[0] != rows:
            raise ValueError(
                f"{trees.paths(structure, name)[position]} must be row first, [{rows}, ...] for the {rows} {counted}, "
                f"but is {describe(leaf)}; check batch_first, and give it one entry for each row"
            )
        if leaf.device != device:
            path = trees.paths(structure, name)[position]
            raise ValueError(f"{path} is on {leaf.device}, but x is on {device}; move one with .to()")
    return leaves, structure


def _require_dense(leaf: Tensor, structure: trees.Structure, name: str, position: int) -> None:
    if leaf.is_nested or leaf.layout is not torch.strided:
        kind = "nested; pad it and pass lengths=" if leaf.is_nested else f"{leaf.layout}; use .to_dense()"
        raise TypeError(f"{trees.paths(structure, name)[position]} must be a dense tensor, but is {kind}")


def _match_initial(initial: Any, state: Any, leaves: list[Tensor], structure: trees.Structure) -> list[Tensor]:
    matched = trees.flatten_like(structure, initial)
    if matched is None or not all(map(_stands_for, matched, leaves)):
        raise ValueError(
            f"state must be nested, shaped, typed and placed like the cell's initial_state, {sketch(initial)}, "
            f"but is {sketch(state)}"
        )
    return matched


def _stands_for(new: Tensor, old: Tensor) -> bool:
    placed = (new.shape, new.device) == (old.shape, old.device)
    return placed and (new.dtype is old.dtype or torch.is_autocast_enabled(old.device.type))


_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_EXPECTED = 'memory must be a number of bytes, or text such as "200MB" or "1.5GiB"'


def read_memory(memory: Any) -> int | None:
    if memory is None:
        return None
    if isinstance(memory, str):
        if (match := _SIZE.fullmatch(memory)) is None:
            raise ValueError(f"{_EXPECTED}, but is {memory!r}")
        number, prefix, binary = match.groups()
        size: float = float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower())
    elif isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(f"{_EXPECTED}, but is {memory!r}")
    else:
        size = math.inf if isinstance(memory, int) and memory.bit_length() > 1000 else float(memory)
    if not 0 <= size < math.inf:
        raise ValueError(f"{_EXPECTED}, but is {memory!r}; pass None for no bound")
    return round(size)
