"""Checks the arguments of a scan and flattens them, before anything runs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from anyrnn import _tree
from anyrnn._capture.environment import uncompiled
from anyrnn._capture.registry import Recognised, recognise
from anyrnn._cell.call import Form, Operands, sketch
from anyrnn._cell.samples import Slot
from anyrnn._errors import describe
from anyrnn._layout import Grid, read_flags, read_lengths

BACKENDS = ("auto", "fused", "reference")


@dataclass(slots=True)
class Call:
    cell: nn.Module
    recognised: Recognised
    form: Form
    operands: Operands
    grid: Grid


def read_call(
    cell: nn.Module,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Any = None,
    starts: Any = None,
    detach: Any = None,
    context: Any = None,
    reverse: bool = False,
    batch_first: bool = False,
    backend: str = "auto",
) -> Call:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, but is {backend!r}")
    for name, switch in (("reverse", reverse), ("batch_first", batch_first)):
        if switch is not False and switch is not True and not _is_switch(switch):
            raise TypeError(f"{name} must be True or False, but is {switch!r}")
    cell = _read_cell(cell)
    inputs, x_structure = _read_x(x, batch_first)
    steps, rows = inputs[0].shape[:2]
    grid = Grid(
        steps,
        rows,
        read_lengths(lengths, steps, rows),
        read_flags(mask, "mask", steps, rows, batch_first),
        read_flags(starts, "starts", steps, rows, batch_first),
        read_flags(detach, "detach", steps, rows, batch_first),
        bool(reverse),
        bool(batch_first),
    )
    device = inputs[0].device
    constants, context_structure = _read_rows(context, "context", rows, device)
    inputs += [leaf.expand(steps, *leaf.shape) for leaf in constants]

    recognised = recognise(cell, insist=backend == "fused")
    initial_state = getattr(cell, "initial_state", None) if _has_initial_state(cell) else None
    initial: list[Tensor] = []
    if state is not None:
        leaves, structure = _read_rows(state, "state", rows, device)
        if initial_state is not None and (starts is not None or torch.is_grad_enabled()):
            initial = _match_initial(initial_state(rows), state, leaves, structure, used=starts is not None)
    elif initial_state is not None:
        leaves, structure = _read_rows(initial_state(rows), f"initial_state({rows})", rows, device)
        initial = leaves if starts is not None else []
    else:
        slots = tuple([Slot.of(leaf, 2) for leaf in inputs])
        stateless = Form(x_structure, context_structure, _tree.NOTHING)
        structure, state_slots = recognised.profile.zero_state(cell, stateless, slots, recognised.weights)
        leaves = [slot.zeros(rows) for slot in state_slots]
    if not leaves:
        raise ValueError("state, or the cell's initial_state, must hold at least one tensor, but holds none")
    return Call(
        cell, recognised, Form(x_structure, context_structure, structure), Operands(inputs, leaves, initial), grid
    )


def _is_switch(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 0 and not isinstance(value, str) and value in (0, 1)


def _read_cell(cell: Any) -> nn.Module:
    if not isinstance(cell, nn.Module):
        given = f"the class {cell.__name__}" if isinstance(cell, type) else f"a {type(cell).__name__}"
        raise TypeError(
            f"cell must be an nn.Module that takes one step, but is {given}; "
            "put the step in a module's forward(x, state) and pass an instance"
        )
    if isinstance(cell, nn.RNNBase):
        raise TypeError(
            f"cell must take one step, but is a {type(cell).__name__} layer, which takes a whole sequence; "
            "pass nn.LSTMCell, nn.GRUCell or nn.RNNCell"
        )
    return uncompiled(cell)


def _has_initial_state(cell: nn.Module) -> bool:
    """Only a method counts: a parameter of that name is not something to call."""
    return callable(getattr(type(cell), "initial_state", None) or vars(cell).get("initial_state")) or (
        "initial_state" in cell._modules
    )


def _read_x(x: Any, batch_first: bool) -> tuple[list[Tensor], _tree.Structure]:
    if isinstance(x, PackedSequence):
        raise TypeError("x must be padded, but is a PackedSequence; use pad_packed_sequence and pass lengths=")
    leaves, structure = _tree.flatten(x, "x")
    if not leaves:
        raise ValueError(f"x must hold at least one tensor, but is {x!r}")
    axes = "[B, T, ...]" if batch_first else "[T, B, ...]"
    first = leaves[0]
    for position, leaf in enumerate(leaves):
        _require_dense(leaf, structure, "x", position)
        if leaf.dim() < 2:
            name = _tree.paths(structure, "x")[position]
            raise ValueError(f"{name} must be {axes}, but is {describe(leaf)}; add the missing axis with unsqueeze")
        if position and (leaf.shape[:2] != first.shape[:2] or leaf.device != first.device):
            names = _tree.paths(structure, "x")
            raise ValueError(
                f"all tensors of x must be {axes} with the same T, B and device, but {names[0]} is "
                f"{describe(first)} and {names[position]} is {describe(leaf)}"
            )
    return [leaf.transpose(0, 1) for leaf in leaves] if batch_first else leaves, structure


def _read_rows(tree: Any, name: str, rows: int, device: torch.device) -> tuple[list[Tensor], _tree.Structure]:
    leaves, structure = _tree.flatten(tree, name)
    for position, leaf in enumerate(leaves):
        _require_dense(leaf, structure, name, position)
        if leaf.dim() == 0 or leaf.shape[0] != rows:
            raise ValueError(
                f"{_tree.paths(structure, name)[position]} must be row first, [{rows}, ...] for the {rows} rows of x, "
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


def _match_initial(
    initial: Any, state: Any, leaves: list[Tensor], structure: _tree.Structure, used: bool
) -> list[Tensor]:
    matched = _tree.flatten_like(structure, initial)
    if matched is not None and all(
        (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device) for new, old in zip(matched, leaves)
    ):
        # A learned initial state stays in the graph even when unused, or DDP would wait for its gradient.
        return matched if used or any(leaf.requires_grad for leaf in matched) else []
    if used and (matched is None or not torch.is_autocast_enabled(leaves[0].device.type)):
        raise ValueError(
            f"state must be nested, shaped, typed and placed like the cell's initial_state, {sketch(initial)}, "
            f"but is {sketch(state)}"
        )
    return matched if used and matched else []
