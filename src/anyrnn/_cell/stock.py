"""torch's own cells, and one step of its layers. What they compute is known, so they need no watching."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anyrnn._core.modes import transforms
from anyrnn._torch import count_function_modes, in_forward_mode, recurrent_ops

_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_WEIGHTS = (*_CELL_WEIGHTS, "weight_hr")


class _LayerStep(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layers = layer.num_layers
        self.sizes = state_sizes(layer)

    def initial_state(self, n: int) -> Any:
        weight = next(self.parameters())
        leaves = tuple([weight.new_zeros(n, self.layers, size) for size in self.sizes])
        return leaves if len(leaves) > 1 else leaves[0]


class _Called(_LayerStep):
    """Calls the layer itself, for its hooks or its own `forward`."""

    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__(layer)
        self.layer = layer

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        def turn(state: Any) -> Any:
            return state.transpose(0, 1).contiguous() if isinstance(state, Tensor) else tuple(map(turn, state))

        time = int(self.layer.batch_first)
        y, state = self.layer(x.unsqueeze(time), turn(state))
        return y.squeeze(time), turn(state)


class Stack(_LayerStep):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__(layer)
        self.mode, self.dropout = layer.mode, layer.dropout if layer.training else 0.0
        # Read by attribute, as the layer reads them: they may be parametrised, or swapped in by functional_call.
        names = [f"{name}_l{depth}" for depth in range(self.layers) for name in _WEIGHTS]
        self._parameters.update({name: getattr(layer, name, None) for name in names})

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        weights = [[self._parameters[f"{name}_l{depth}"] for name in _WEIGHTS] for depth in range(self.layers)]
        return _advance_stack(self.mode, self.dropout, self.sizes, weights, x, state)


def _advance_stack(
    mode: str, dropout: float, sizes: Sequence[int], weights: list[list[Any]], x: Tensor, state: Any
) -> tuple[Tensor, Any]:
    leaves = state if mode == "LSTM" else (state,)
    if x.dim() != 2 or any(leaf.shape[1:] != (len(weights), size) for leaf, size in zip(leaves, sizes)):
        raise ValueError(f"a layer takes x as [rows, features] at each step, and state as [rows, {len(weights)}, size]")
    following = []
    for depth, own in enumerate(weights):
        x = functional.dropout(x, dropout) if depth and dropout else x
        following.append(advance(mode, x, [leaf[:, depth] for leaf in leaves], *own))
        x = following[-1][0]
    stacked = tuple([torch.stack(parts, 1) for parts in zip(*following)])
    return x, stacked if mode == "LSTM" else stacked[0]


def state_sizes(layer: nn.RNNBase) -> tuple[int, ...]:
    output = layer.proj_size or layer.hidden_size
    return (output, layer.hidden_size) if layer.mode == "LSTM" else (output,)


def weights_of(layer: nn.RNNBase, depth: int, reverse: bool = False) -> list[Any]:
    """As `advance` takes them. They may be parametrised, or swapped in by functional_call."""
    return [getattr(layer, f"{name}_l{depth}{'_reverse' * reverse}", None) for name in _WEIGHTS]


def layer_step(layer: nn.RNNBase) -> tuple[Callable[..., Any], Callable[[int], Any]]:
    """`step_of` and its `initial_state` as plain functions, which torch.compile can trace."""
    if layer.bidirectional or type(layer).forward not in STOCK_FORWARDS or has_hooks(layer):
        raise ValueError("anyrnn compiles a layer as a cell only if it has one direction, no hooks and torch's forward")
    weights, sizes = [weights_of(layer, depth) for depth in range(layer.num_layers)], state_sizes(layer)

    def initial_state(n: int) -> Any:
        leaves = tuple([weights[0][0].new_zeros(n, len(weights), size) for size in sizes])
        return leaves if len(leaves) > 1 else leaves[0]

    dropout = layer.dropout if layer.training else 0.0
    return functools.partial(_advance_stack, layer.mode, dropout, sizes, weights), initial_state


# These have their layers' names, which is what messages then call them.
class LSTM(Stack):
    pass


class GRU(Stack):
    pass


class RNN(Stack):
    pass


class Direction(nn.Module):
    """One direction at one depth of a layer. Its state is `(h, c)` or `(h,)`, each `[rows, size]`."""

    mode: str
    dtype: torch.dtype | None

    def __init__(self, mode: str, weights: Sequence[Any], bias: bool, dtype: torch.dtype | None = None) -> None:
        """`weights` are in the order of the layer's `all_weights`. `dtype` is the initial state's."""
        super().__init__()
        vars(self).update(mode=mode, dtype=dtype)
        self._parameters.update(zip([name for name in _WEIGHTS if bias or "bias" not in name], weights))

    def initial_state(self, n: int) -> tuple[Tensor, ...]:
        weight: Any = self._parameters["weight_hh"]
        sizes = (weight.shape[1], weight.shape[0] // 4) if self.mode == "LSTM" else weight.shape[1:]
        return tuple([weight.new_zeros(n, size, dtype=self.dtype) for size in sizes])

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return advance(self.mode, x, state, *[self._parameters.get(name) for name in _WEIGHTS])


def advance(mode: str, x: Tensor, state: Sequence[Tensor], *weights: Any) -> tuple[Tensor, ...]:
    w_ih, w_hh, b_ih, b_hh, w_hr = weights
    from_x, from_h = functional.linear(x, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh)
    if mode == "LSTM":
        i, f, g, o = (from_x + from_h).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h if w_hr is None else functional.linear(h, w_hr), c
    if mode == "GRU":
        (r_x, z_x, n_x), (r_h, z_h, n_h) = from_x.chunk(3, 1), from_h.chunk(3, 1)
        new = (n_x + (r_x + r_h).sigmoid() * n_h).tanh()
        return ((state[0] - new) * (z_x + z_h).sigmoid() + new,)
    return ((from_x + from_h).relu() if mode == "RNN_RELU" else (from_x + from_h).tanh(),)


_STACKS = {"LSTM": LSTM, "GRU": GRU, "RNN_TANH": RNN, "RNN_RELU": RNN}
# Those that compute what torch's layers do. `anyrnn.nn` adds its own.
STOCK_FORWARDS: set[Any] = {nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward}


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def step_of(layer: nn.RNNBase) -> nn.Module:
    """Holds the layer's tensors as they are now, so it is made anew for each call."""
    if layer.bidirectional:
        raise ValueError(
            f"cell must run in one direction, but is a bidirectional {type(layer).__name__}; "
            "use a layer for each direction, the second with scan(reverse=True)"
        )
    stock = getattr(layer.forward, "__func__", None) in STOCK_FORWARDS
    return _STACKS[layer.mode](layer) if stock and not has_hooks(layer) else _Called(layer)


def advice_for_sequence_model(cell: nn.Module) -> str:
    """Empty unless it holds one of torch's layers, and so may be a model of whole sequences, given as a step."""
    layers = [module for module in cell.modules() if isinstance(module, nn.RNNBase)]
    if len(layers) != 1 or layers[0].bidirectional or isinstance(cell, _LayerStep):
        return ""
    time, turned = int(layers[0].batch_first), "h.transpose(0, 1).contiguous()"
    turned = f"tuple({turned} for h in state)" if layers[0].mode == "LSTM" else turned.replace("h", "state", 1)
    return f""".
If it takes whole sequences, and no output depends on another step but through the state, pass Step(model) instead:

class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, state=None):  # one step, with the rows first in x and in the state
        state = None if state is None else {turned}
        y, state = self.model(x.unsqueeze({time}), state)
        return y.squeeze({time}), {turned}
"""


_OPS = {nn.LSTMCell: ("lstm_cell",), nn.GRUCell: ("gru_cell",), nn.RNNCell: ("rnn_tanh_cell", "rnn_relu_cell")}
_CELLS = tuple(_OPS)
_FILE = torch.nn.modules.rnn.__file__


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
        and tuple(cell._parameters) == _CELL_WEIGHTS
        and not has_hooks(cell)
        and vars(recurrent_ops).keys().isdisjoint(_OPS[kind])  # it has such an attribute only if that has been patched
        and not count_function_modes()
    )


def stock_state_count(cell: nn.Module) -> int | None:
    """How many tensors of `hidden_size` the state has, if None means zeros to this cell as it does to torch's.

    A library that manages the weights may have wrapped its `forward`, or hooked it.
    """
    if not isinstance(cell, _CELLS) or not _is_torchs(type(cell).forward):
        return None
    if "forward" in vars(cell) and not _is_torchs(inspect.unwrap(cell.forward)):
        return None
    return 2 if isinstance(cell, nn.LSTMCell) else 1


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


def mappable() -> contextlib.AbstractContextManager[object]:
    """For running a cell itself."""
    return MappableCells() if "Vmap" in transforms() or in_forward_mode() else contextlib.nullcontext()
