"""One step of torch's recurrent layers, as a cell like any other. Its state is `[rows, layers, size]`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _Step(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layers = layer.num_layers
        self.sizes = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: 2 if layer.mode == "LSTM" else 1]

    def initial_state(self, n: int) -> Any:
        weight = next(self.parameters())
        leaves = tuple([weight.new_zeros(n, self.layers, size) for size in self.sizes])
        return leaves if len(leaves) > 1 else leaves[0]


class _Called(_Step):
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


class Stack(_Step):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__(layer)
        self.mode, self.dropout = layer.mode, layer.dropout if layer.training else 0.0
        # Read by attribute, as the layer reads them: they may be parametrised, or swapped in by functional_call.
        names = [f"{name}_l{depth}" for depth in range(self.layers) for name in _WEIGHTS]
        self._parameters.update({name: getattr(layer, name, None) for name in names})

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        leaves = state if self.mode == "LSTM" else (state,)
        if x.dim() != 2 or any(leaf.shape[1:] != (self.layers, size) for leaf, size in zip(leaves, self.sizes)):
            raise ValueError(
                f"a layer takes x as [rows, features] at each step, and state as [rows, {self.layers}, size]"
            )
        following = []
        for depth in range(self.layers):
            x = functional.dropout(x, self.dropout) if depth and self.dropout else x
            weights = [self._parameters[f"{name}_l{depth}"] for name in _WEIGHTS]
            following.append(advance(self.mode, x, [leaf[:, depth] for leaf in leaves], *weights))
            x = following[-1][0]
        stacked = tuple([torch.stack(parts, 1) for parts in zip(*following)])
        return x, stacked if self.mode == "LSTM" else stacked[0]


# These have their layers' names, which is what messages then call them.
class LSTM(Stack):
    pass


class GRU(Stack):
    pass


class RNN(Stack):
    pass


class Direction(nn.Module):
    """One direction at one depth of a layer. Its state is `(h, c)` or `(h,)`, each `[rows, size]`."""

    def __init__(self, mode: str, weights: Sequence[Any], bias: bool) -> None:
        """`weights` are in the order of the layer's `all_weights`."""
        super().__init__()
        self.mode = mode
        self._parameters.update(zip([name for name in _WEIGHTS if bias or "bias" not in name], weights))

    def initial_state(self, n: int) -> tuple[Tensor, ...]:
        weight: Any = self._parameters["weight_hh"]
        sizes = (weight.shape[1], weight.shape[0] // 4) if self.mode == "LSTM" else weight.shape[1:]
        return tuple([weight.new_zeros(n, size) for size in sizes])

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
