"""torch's recurrent cells as plain ops.

Its own lack a rule for vmap, or add a mapped tensor to another in place. On a GPU they have no forward derivative.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from anyrnn._cell.layers import Direction

_MODES = {
    torch.lstm_cell: "LSTM",
    torch.gru_cell: "GRU",
    torch.rnn_tanh_cell: "RNN_TANH",
    torch.rnn_relu_cell: "RNN_RELU",
}


class MappableCells(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (mode := _MODES.get(func)) is None or kwargs:
            return func(*args, **kwargs or {})
        x, state, *weights = args
        following = Direction(mode, weights, True).forward(x, tuple(state) if mode == "LSTM" else (state,))
        return following if mode == "LSTM" else following[0]
