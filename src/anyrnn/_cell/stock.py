"""torch's own cells, and the steps of its layers. What they compute is known, so they need no watching."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._cell.layers import Direction, Stack, has_hooks
from anyrnn._cell.record import Log
from anyrnn._cell.watch import Record

_OPS = {nn.LSTMCell: ("lstm_cell",), nn.GRUCell: ("gru_cell",), nn.RNNCell: ("rnn_tanh_cell", "rnn_relu_cell")}
_CELLS = tuple(_OPS)
_FILE = torch.nn.modules.rnn.__file__
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_VF: Any = torch._VF


def _is_torchs(forward: Any) -> bool:
    return bool(getattr(getattr(forward, "__code__", None), "co_filename", None) == _FILE)


def is_stock(cell: nn.Module) -> bool:
    kind = type(cell)
    if kind not in _OPS:
        return kind is Direction or (isinstance(cell, Stack) and not cell.dropout)
    attributes = vars(cell)
    return (
        _is_torchs(kind.forward)
        and "forward" not in attributes
        and tuple(cell._parameters) == _WEIGHTS
        and not has_hooks(cell)
        and vars(_VF).keys().isdisjoint(_OPS[kind])  # it has such an attribute only if that has been patched
        and not torch._C._len_torch_function_stack()
    )


def stock_record(cell: nn.Module, rows: int) -> Record:
    """Stands for the record that watching would give."""
    attributes = vars(cell)
    parts: list[Any] = [type(cell), attributes.get("mode"), attributes.get("nonlinearity")]
    positions: dict[int, int] = {}  # by id, since two names may have one tensor
    weights: list[Tensor] = []
    for name, weight in attributes["_parameters"].items():
        if weight is not None:
            position = positions.setdefault(id(weight), len(weights))
            if position == len(weights):
                weights.append(weight)
            parts += name, position, weight.shape, weight.dtype, weight.device
    return Record(tuple(parts), Log([], [], [], weights, [], {}, []), rows)


def stock_state_count(cell: nn.Module) -> int | None:
    """How many tensors of `hidden_size` the state has, if None means zeros to this cell as it does to torch's.

    A library that manages the weights may have wrapped its `forward`, or hooked it.
    """
    if not isinstance(cell, _CELLS) or not _is_torchs(type(cell).forward):
        return None
    if "forward" in vars(cell) and not _is_torchs(inspect.unwrap(cell.forward)):
        return None
    return 2 if isinstance(cell, nn.LSTMCell) else 1
