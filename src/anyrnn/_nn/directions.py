"""Runs one of torch's layers as a scan for each depth and direction."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._arguments import read_call_of
from anyrnn._capture.registry import acquaintance
from anyrnn._cell.layers import Direction
from anyrnn._dispatch import Route, callers_level, choose, is_slow, run_route
from anyrnn._nn.stack import run_stack
from anyrnn._scan import as_given
from anyrnn._subject import Subject


def scan_directions(
    layer: nn.RNNBase, weights: list[Any], x: Any, hx: tuple[Tensor, ...] | None, backend: str, **flags: Any
) -> tuple[Any, tuple[Tensor, ...]]:
    """`x` and the flags are time first. The states are tuples of tensors `[depths * directions, B, size]`."""
    directions = 2 if layer.bidirectional else 1
    count = len(weights) // (layer.num_layers * directions)
    states = None if hx is None else list(zip(*[leaf.unbind() for leaf in hx]))

    def scan_at(position: int, x: Any, second: bool) -> tuple[Any, Any]:
        cell = Direction(layer.mode, weights[position * count : (position + 1) * count], layer.bias)
        subject = Subject(layer, cell)
        call = read_call_of(subject, x, states and states[position], reverse=second, **flags)
        route = choose(call, backend)
        if backend == "auto":
            _warn_once_if_slow(route)
        return as_given(call, run_route(route, backend))

    y, finals = run_stack(scan_at, x, layer.num_layers, directions, layer.dropout if layer.training else 0.0)
    return y, tuple([torch.stack(leaves) for leaves in zip(*finals)])


def _warn_once_if_slow(route: Route) -> None:
    """In place of scan's warning, which points to an argument that layers do not have."""
    known = acquaintance(route.call.owner)
    if not known.warned and route.runner is None and is_slow(route):
        known.warned = True
        name = type(route.call.owner).__name__
        message = f"anyrnn runs this call of {name} in a plain loop, which is right but slow, because {route.reason}."
        warnings.warn(message, stacklevel=callers_level())
