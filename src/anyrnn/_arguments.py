"""Checks the arguments of a scan and flattens them, before anything runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from anyrnn import _tree
from anyrnn._capture.seal import Seal
from anyrnn._cell.call import Form, Operands, sketch
from anyrnn._cell.watch import Record
from anyrnn._errors import describe
from anyrnn._flags import read_grid
from anyrnn._layout import Grid, Layout
from anyrnn._memory.budget import read_memory
from anyrnn._packed import Packed, data_of, is_unpadded, map_members, members, read_members, read_packed_flags
from anyrnn._subject import Cell, Subject, read_subject

BACKENDS = ("auto", "fused", "reference", "triton")
KERNELS_ONLY = ("fused", "triton")


@dataclass(slots=True)
class Call:
    owner: nn.Module
    cell: nn.Module
    seal: Seal | None
    form: Form
    operands: Operands
    layout: Layout
    memory: int | None = None
    memory_shares: int = 1  # so many runs divide that budget
    packed: Packed | None = None  # where `x` came without padding
    keyed: bool = False  # its rows are whichever keys came, so that neither their number nor their order means anything
    record: Record | None = None  # of its step, if that has been watched already
    skips_initial: bool = False  # the cell has an `initial_state`, which this call has not needed

    @staticmethod
    def of(subject: Subject, form: Form, operands: Operands, layout: Layout, *memory: Any) -> "Call":
        return Call(subject.owner, subject.cell, subject.seal, form, operands, layout, *memory)


class Inputs(NamedTuple):
    """All that a call brings, apart from the cell and its state."""

    leaves: list[Tensor]  # as in `Operands.inputs`
    x: _tree.Structure
    context: _tree.Structure
    layout: Layout
    constants: list[Tensor]


class Events(NamedTuple):
    leaves: list[Tensor]  # of `x` and then `context`, all `[N, ...]`
    x: _tree.Structure
    context: _tree.Structure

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
    return read_call_of(read_subject(cell), x, state, memory, **options)


def read_call_of(subject: Subject, x: Any, state: Any, memory: Any = None, **options: Any) -> Call:
    if any(map(is_unpadded, members(x))):
        inputs, packed = _read_unpadded(subject, x, **options)
    else:
        inputs, packed = read_sequences(subject, x, **options), None
    rows, device = inputs.layout.rows, inputs.leaves[0].device
    restarts = inputs.layout.has_starts
    initial: list[Tensor] = []
    record, skips_initial = None, False
    if state is not None:
        leaves, structure = read_rows(state, "state", rows, device)
        if restarts and subject.has_initial_state:
            initial = _match_initial(subject.initial_state(rows), state, leaves, structure)
        else:
            skips_initial = subject.has_initial_state
    elif subject.has_initial_state:
        leaves, structure = read_rows(subject.initial_state(rows), f"initial_state({rows})", rows, device)
        initial = leaves if restarts else []
    else:
        found = subject.zero_state(inputs.x, inputs.context, inputs.leaves, inputs.layout)
        leaves, structure, record = found.zeros(rows), found.structure, found.record
    if not leaves:
        raise ValueError("state, or the cell's initial_state, must hold at least one tensor, but holds none")
    form = Form(inputs.x, inputs.context, structure)
    operands = Operands(inputs.leaves, leaves, initial, inputs.constants)
    call = Call.of(subject, form, operands, inputs.layout, read_memory(memory))
    call.packed, call.record, call.skips_initial = packed, record, skips_initial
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
    subject: Subject,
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
    batch_first = read_switch(batch_first, "batch_first") or subject.batch_first
    leaves, x_structure = _read_x(x, ("B", "T") if batch_first else ("T", "B"))
    leaves = [leaf.transpose(0, 1) for leaf in leaves] if batch_first else leaves
    steps, rows = leaves[0].shape[:2]
    reverse = read_switch(reverse, "reverse")
    grid = read_grid(
        steps, rows, leaves[0].device, reverse, batch_first, lengths, mask=mask, starts=starts, detach=detach
    )
    return _with_context(leaves, x_structure, context, grid)


def _read_unpadded(
    subject: Subject,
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
        read_packed_flags(flags, name, index, batch_first or subject.batch_first)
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


def _with_context(leaves: list[Tensor], x: _tree.Structure, context: Any, layout: Layout) -> Inputs:
    if context is None:
        return Inputs(leaves, x, _tree.NOTHING, layout, [])
    constants, structure = read_rows(context, "context", layout.rows, leaves[0].device)
    repeated = [leaf.expand(layout.shape[0], *leaf.shape) for leaf in constants]
    return Inputs(leaves + repeated, x, structure, layout, constants)


def read_events(x: Any, context: Any) -> Events:
    leaves, x_structure = _read_x(x, ("N",))
    constants, context_structure = read_rows(context, "context", leaves[0].shape[0], leaves[0].device)
    return Events(leaves + constants, x_structure, context_structure)


def _read_x(x: Any, axes: tuple[str, ...]) -> tuple[list[Tensor], _tree.Structure]:
    if not isinstance(x, Tensor) and any(isinstance(member, PackedSequence) for member in members(x)):
        raise TypeError(
            "x must be padded, but is a PackedSequence, which only scan and the layers take; "
            "use pad_packed_sequence and pass lengths="
        )
    leaves, structure = _tree.flatten(x, "x")
    if not leaves:
        raise ValueError(f"x must hold at least one tensor, but is {x!r}")
    first, leading = leaves[0], len(axes)
    for position, leaf in enumerate(leaves):
        _require_dense(leaf, structure, "x", position)
        if leaf.dim() < leading:
            raise ValueError(
                f"{_tree.paths(structure, 'x')[position]} must be [{', '.join(axes)}, ...], but is {describe(leaf)}; "
                "add the missing axis with unsqueeze"
            )
        if position and (leaf.shape[:leading] != first.shape[:leading] or leaf.device != first.device):
            names, sizes = _tree.paths(structure, "x"), ", ".join(axes)
            raise ValueError(
                f"all tensors of x must be [{sizes}, ...] with the same {sizes} and device, but {names[0]} is "
                f"{describe(first)} and {names[position]} is {describe(leaf)}"
            )
    return leaves, structure


def read_rows(
    tree: Any, name: str, rows: int, device: torch.device, counted: str = "rows of x"
) -> tuple[list[Tensor], _tree.Structure]:
    leaves, structure = _tree.flatten(tree, name)
    for position, leaf in enumerate(leaves):
        _require_dense(leaf, structure, name, position)
        if leaf.dim() == 0 or leaf.shape[0] != rows:
            raise ValueError(
                f"{_tree.paths(structure, name)[position]} must be row first, [{rows}, ...] for the {rows} {counted}, "
                f"but is {describe(leaf)}; check batch_first, and give it one entry for each row"
            )
        if leaf.device != device:
            path = _tree.paths(structure, name)[position]
            raise ValueError(f"{path} is on {leaf.device}, but x is on {device}; move one with .to()")
    return leaves, structure


def _require_dense(leaf: Tensor, structure: _tree.Structure, name: str, position: int) -> None:
    if leaf.is_nested or leaf.layout is not torch.strided:
        kind = "nested; pad it and pass lengths=" if leaf.is_nested else f"{leaf.layout}; use .to_dense()"
        raise TypeError(f"{_tree.paths(structure, name)[position]} must be a dense tensor, but is {kind}")


def _match_initial(initial: Any, state: Any, leaves: list[Tensor], structure: _tree.Structure) -> list[Tensor]:
    matched = _tree.flatten_like(structure, initial)
    if matched is None or not all(map(_stands_for, matched, leaves)):
        raise ValueError(
            f"state must be nested, shaped, typed and placed like the cell's initial_state, {sketch(initial)}, "
            f"but is {sketch(state)}"
        )
    return matched


def _stands_for(new: Tensor, old: Tensor) -> bool:
    placed = (new.shape, new.device) == (old.shape, old.device)
    return placed and (new.dtype is old.dtype or torch.is_autocast_enabled(old.device.type))
