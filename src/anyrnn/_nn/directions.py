"""Runs one of torch's layers as a scan for each depth and direction."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._arguments import Call, read_call_of
from anyrnn._capture.registry import acquaintance, recognise
from anyrnn._cell.layers import Direction
from anyrnn._dispatch import callers_level, choose, run
from anyrnn._nn.stack import run_stack
from anyrnn._scan import as_given
from anyrnn._subject import Subject

# A cell is made anew for each call, so what is learned about it is filed under a stand-in for its position.
_stand_ins: "weakref.WeakKeyDictionary[nn.Module, dict[int, nn.Module]]" = weakref.WeakKeyDictionary()


def scan_directions(
    layer: nn.RNNBase, weights: list[Any], x: Any, hx: tuple[Tensor, ...] | None, backend: str, **flags: Any
) -> tuple[Any, tuple[Tensor, ...]]:
    """`x` and the flags are time first. The states are tuples of tensors `[depths * directions, B, size]`."""
    directions = 2 if layer.bidirectional else 1
    count = len(weights) // (layer.num_layers * directions)
    stand_ins = _stand_ins.setdefault(layer, {})
    states = None if hx is None else list(zip(*[leaf.unbind() for leaf in hx]))

    def scan_at(position: int, x: Any, second: bool) -> tuple[Any, Any]:
        cell = Direction(layer.mode, weights[position * count : (position + 1) * count], layer.bias)
        if position not in stand_ins:
            stand_ins[position] = nn.Module()
        subject = Subject(layer, cell, recognise(cell, True, stand_ins[position]), False)
        call = read_call_of(subject, x, states and states[position], reverse=second, **flags)
        if backend == "auto":
            _warn_once_if_slow(call)
        return as_given(call, run(call, backend))

    y, finals = run_stack(scan_at, x, layer.num_layers, directions, layer.dropout if layer.training else 0.0)
    return y, tuple([torch.stack(leaves) for leaves in zip(*finals)])


def _warn_once_if_slow(call: Call) -> None:
    """In place of scan's warning, which points to an argument that layers do not have."""
    known = acquaintance(call.owner)
    if not known.warned and (route := choose(call, "auto")).runner is None:
        known.warned = True
        name = type(call.owner).__name__
        message = f"anyrnn runs this call of {name} in a plain loop, which is right but slow, because {route.reason}."
        warnings.warn(message, stacklevel=callers_level())
