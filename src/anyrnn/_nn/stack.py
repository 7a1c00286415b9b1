"""Scans one depth after another, joining the two directions and dropping out in between."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anyrnn._batch.packed import data_of, is_unpadded, map_members, members, with_data
from anyrnn._cell.stock import Direction
from anyrnn._core.errors import describe
from anyrnn._run.bound_cell import BoundCell
from anyrnn._scan import scan_bound

# Takes a position, counted as in torch's `h_n`, the input, and whether it is the second direction.
ScanAt = Callable[[int, Any, bool], tuple[Any, Any]]


def run_stack(scan_at: ScanAt, x: Any, depths: int, directions: int, dropout: float) -> tuple[Any, list[Any]]:
    """The output of the last depth, and the final state at each position."""
    finals = []
    for depth in range(depths):
        if depth and dropout:
            x = map_members(lambda member: _dropped(member, dropout), x)
        ys = []
        for direction in range(directions):
            y, final = scan_at(depth * directions + direction, x, direction == 1)
            ys.append(y)
            finals.append(final)
        x = ys[0] if directions == 1 else _joined(*ys)
    return x, finals


def _dropped(member: Any, rate: float) -> Any:
    data = data_of(member)
    return with_data(member, functional.dropout(data, rate)) if data.is_floating_point() else member


def _joined(forth: Any, back: Any) -> Any:
    if map_members(lambda _: 0, forth) != map_members(lambda _: 0, back):
        raise ValueError("a cell and its reverse cell must nest their outputs alike, so that they can be joined")
    partners = iter(members(_ordered_like(forth, back)))

    def join(member: Any) -> Any:
        left, right = data_of(member), data_of(next(partners))
        padded = isinstance(member, Tensor) and not member.is_nested
        if left.dim() <= 1 + padded or left.shape[:-1] != right.shape[:-1]:
            raise ValueError(
                "the outputs of a cell and its reverse cell are joined along their last axis of features, and must "
                f"agree in the others, but over all steps they are {describe(left)} and {describe(right)}"
            )
        return with_data(member, torch.cat([left, right], -1))

    return map_members(join, forth)


def _ordered_like(model: Any, tree: Any) -> Any:
    if isinstance(model, dict):
        return [_ordered_like(item, tree[key]) for key, item in model.items()]
    if isinstance(model, (tuple, list)) and not is_unpadded(model):
        return list(map(_ordered_like, model, tree))
    return tree


def scan_directions(
    layer: nn.RNNBase, weights: list[Any], x: Any, hx: tuple[Tensor, ...] | None, backend: str, **flags: Any
) -> tuple[Any, tuple[Tensor, ...]]:
    """`x` and the flags are time first. The states are tuples of tensors `[depths * directions, B, size]`."""
    directions = 2 if layer.bidirectional else 1
    count = len(weights) // (layer.num_layers * directions)
    states = None if hx is None else list(zip(*[leaf.unbind() for leaf in hx]))

    dtype = data_of(x).dtype if data_of(x).is_cpu else None  # under autocast, it need not be the weights'

    def scan_at(position: int, x: Any, second: bool) -> tuple[Any, Any]:
        cell = Direction(layer.mode, weights[position * count : (position + 1) * count], layer.bias, dtype)
        return scan_bound(BoundCell(layer, cell), x, states and states[position], backend, reverse=second, **flags)

    y, finals = run_stack(scan_at, x, layer.num_layers, directions, layer.dropout if layer.training else 0.0)
    return y, tuple([torch.stack(leaves) for leaves in zip(*finals)])
