"""One step of torch's recurrent layers, as a cell like any other. Its state is `[rows, layers, size]`."""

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


class _Stack(_Step):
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
        weights: dict[str, Any] = self._parameters
        following = []
        for depth in range(self.layers):
            w_ih, w_hh, b_ih, b_hh, w_hr = (weights[f"{name}_l{depth}"] for name in _WEIGHTS)
            x = functional.dropout(x, self.dropout) if depth and self.dropout else x
            own = [leaf[:, depth] for leaf in leaves]
            x, *rest = self.gates(functional.linear(x, w_ih, b_ih), functional.linear(own[0], w_hh, b_hh), own[-1])
            x = x if w_hr is None else functional.linear(x, w_hr)
            following.append((x, *rest))
        stacked = tuple([torch.stack(parts, 1) for parts in zip(*following)])
        return x, stacked if self.mode == "LSTM" else stacked[0]

    def gates(self, from_x: Tensor, from_h: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError


# These have their layers' names, which is what messages then call them.
class LSTM(_Stack):
    def gates(self, from_x: Tensor, from_h: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
        i, f, g, o = (from_x + from_h).chunk(4, 1)
        c = f.sigmoid() * kept + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


class GRU(_Stack):
    def gates(self, from_x: Tensor, from_h: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
        (r_x, z_x, n_x), (r_h, z_h, n_h) = from_x.chunk(3, 1), from_h.chunk(3, 1)
        new = (n_x + (r_x + r_h).sigmoid() * n_h).tanh()
        return ((kept - new) * (z_x + z_h).sigmoid() + new,)


class RNN(_Stack):
    def gates(self, from_x: Tensor, from_h: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
        return ((from_x + from_h).relu() if self.mode == "RNN_RELU" else (from_x + from_h).tanh(),)


_BY_FORWARD: dict[Any, type[_Stack]] = {nn.LSTM.forward: LSTM, nn.GRU.forward: GRU, nn.RNN.forward: RNN}


def step_of(layer: nn.RNNBase) -> nn.Module:
    """Holds the layer's tensors as they are now, so it is made anew for each call."""
    if layer.bidirectional:
        raise ValueError(
            f"cell must run in one direction, but is a bidirectional {type(layer).__name__}; "
            "use a layer for each direction, the second with scan(reverse=True)"
        )
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    stack = _BY_FORWARD.get(getattr(layer.forward, "__func__", None))
    return _Called(layer) if hooked or stack is None else stack(layer)
