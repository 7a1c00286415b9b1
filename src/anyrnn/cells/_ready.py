"""Gated cells from the literature. Each returns its next state, whose first tensor is the output."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid
from torch.types import Device

from anyrnn.cells._base import Cell, new_weight

_Pair = tuple[Tensor, Tensor]
_Four = tuple[Tensor, Tensor, Tensor, Tensor]


class LayerNormLSTMCell(Cell):
    """An LSTM that normalises both products and `c`. The state is `(h, c)`.

    Ba, Kiros and Hinton 2016, "Layer Normalization".
    """

    _state_names = ("h", "c")

    def __init__(
        self, input_size: int, hidden_size: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(input_size, hidden_size, 4, device, dtype)
        self.weight_hh = new_weight(4 * hidden_size, hidden_size, device=device, dtype=dtype)
        self.norm_ih = nn.LayerNorm(4 * hidden_size, device=device, dtype=dtype)
        self.norm_hh = nn.LayerNorm(4 * hidden_size, device=device, dtype=dtype)
        self.norm_c = nn.LayerNorm(hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.ones_(self.norm_ih.bias.view(4, -1)[1])  # the forget gate

    def forward(self, x: Tensor, state: _Pair | None = None) -> _Pair:
        h, c = self._read(x, state)
        gates = self.norm_ih(linear(x, self.weight_ih)) + self.norm_hh(linear(h, self.weight_hh))
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.norm_c(c).tanh(), c


class LayerNormGRUCell(Cell):
    """A GRU that normalises the products of its gates and of its candidate apart. The state is `h`.

    Ba, Kiros and Hinton 2016, "Layer Normalization". As there, `z` weighs the candidate; torch's weighs `h`.
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(input_size, hidden_size, 3, device, dtype)
        self.weight_hh = new_weight(3 * hidden_size, hidden_size, device=device, dtype=dtype)
        self.norm_ih = nn.LayerNorm(2 * hidden_size, device=device, dtype=dtype)
        self.norm_hh = nn.LayerNorm(2 * hidden_size, device=device, dtype=dtype)
        self.norm_in = nn.LayerNorm(hidden_size, device=device, dtype=dtype)
        self.norm_hn = nn.LayerNorm(hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor:
        h: Tensor = self._read(x, state)
        gates_x, new_x = linear(x, self.weight_ih).split(2 * self.hidden_size, 1)
        gates_h, new_h = linear(h, self.weight_hh).split(2 * self.hidden_size, 1)
        r, z = torch.sigmoid(self.norm_ih(gates_x) + self.norm_hh(gates_h)).chunk(2, 1)
        return (1 - z) * h + z * torch.tanh(self.norm_in(new_x) + r * self.norm_hn(new_h))


class PeepholeLSTMCell(Cell):
    """An LSTM whose gates each see their own unit of `c`, the output gate after the update. The state is `(h, c)`.

    Gers, Schraudolph and Schmidhuber 2002, "Learning Precise Timing with LSTM Recurrent Networks", in the form of
    Graves 2013, "Generating Sequences With Recurrent Neural Networks".
    """

    _state_names = ("h", "c")

    def __init__(
        self, input_size: int, hidden_size: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(input_size, hidden_size, 4, device, dtype)
        self.weight_hh = new_weight(4 * hidden_size, hidden_size, device=device, dtype=dtype)
        self.weight_ch = new_weight(3, hidden_size, device=device, dtype=dtype)
        self.bias = new_weight(4 * hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.ones_(self.bias.view(4, -1)[1])  # the forget gate

    def forward(self, x: Tensor, state: _Pair | None = None) -> _Pair:
        h, c = self._read(x, state)
        i, f, g, o = (linear(x, self.weight_ih, self.bias) + linear(h, self.weight_hh)).chunk(4, 1)
        peep_i, peep_f, peep_o = self.weight_ch.unbind(0)
        c = torch.sigmoid(f + peep_f * c) * c + torch.sigmoid(i + peep_i * c) * g.tanh()
        return torch.sigmoid(o + peep_o * c) * c.tanh(), c


class IndRNNCell(Cell):
    """ReLU units that each feed back only into themselves. The state is `h`.

    Li et al. 2018, "Independently Recurrent Neural Network (IndRNN): Building A Longer and Deeper RNN".
    For long sequences, clamp `weight_hh` after each update, as the paper does.
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(input_size, hidden_size, 1, device, dtype)
        self.weight_hh = new_weight(hidden_size, device=device, dtype=dtype)
        self.bias = new_weight(hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.uniform_(self.weight_hh, 0, 1)  # memories of every length, none of which grows
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor:
        h: Tensor = self._read(x, state)
        return torch.relu(linear(x, self.weight_ih, self.bias) + self.weight_hh * h)


class LiGRUCell(Cell):
    """A GRU with no reset gate, a ReLU candidate and normalised input products. The state is `h`.

    Ravanelli et al. 2018, "Light Gated Recurrent Units for Speech Recognition". The paper's BatchNorm would mix
    rows, so this cell has LayerNorm in its place.
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(input_size, hidden_size, 2, device, dtype)
        self.weight_hh = new_weight(2 * hidden_size, hidden_size, device=device, dtype=dtype)
        self.norm_iz = nn.LayerNorm(hidden_size, device=device, dtype=dtype)
        self.norm_in = nn.LayerNorm(hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor:
        h: Tensor = self._read(x, state)
        z_x, new_x = linear(x, self.weight_ih).chunk(2, 1)
        z_h, new_h = linear(h, self.weight_hh).chunk(2, 1)
        z = torch.sigmoid(self.norm_iz(z_x) + z_h)
        return z * h + (1 - z) * torch.relu(self.norm_in(new_x) + new_h)


class MinGRUCell(Cell):
    """A GRU whose gate and candidate see only the input. The state is `h`.

    Feng et al. 2024, "Were RNNs All We Needed?", in the plain form, whose candidate may be negative.
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(input_size, hidden_size, 2, device, dtype)
        self.bias = new_weight(2 * hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor:
        h: Tensor = self._read(x, state)
        z, new = linear(x, self.weight_ih, self.bias).chunk(2, 1)
        z = z.sigmoid()
        return z * new + (1 - z) * h


class SLSTMCell(Cell):
    """An LSTM with an exponential input gate, whose `num_heads` heads each recur alone. The state is `(h, c, n, m)`.

    The sLSTM of Beck et al. 2024, "xLSTM: Extended Long Short-Term Memory", with the sigmoid of its two forget
    gates. `c` and its normaliser `n` are kept divided by `exp(m)`, so that they stay in range.
    """

    _state_names = ("h", "c", "n", "m")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_heads: int = 1,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, 4, device, dtype)
        self.num_heads = self._read_heads(num_heads)
        size = self.hidden_size // self.num_heads
        self.weight_hh = new_weight(num_heads, 4, size, size, device=device, dtype=dtype)
        self.bias = new_weight(4 * hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        with torch.no_grad():  # forget gates from 0.95 to 0.998 in each head
            self.bias.view(4, self.num_heads, -1)[1] = torch.linspace(3, 6, self.hidden_size // self.num_heads)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_heads={self.num_heads}"

    def forward(self, x: Tensor, state: _Four | None = None) -> _Four:
        h, c, n, m = self._read(x, state)
        from_h = torch.einsum("bhi,hgoi->bgho", h.unflatten(1, (self.num_heads, -1)), self.weight_hh)
        log_i, f, z, o = (linear(x, self.weight_ih, self.bias) + from_h.flatten(1)).chunk(4, 1)
        # An empty memory has no say in the scale. So n is 1 after the first step, and never less.
        log_f = torch.where(n == 0, -math.inf, logsigmoid(f) + m)
        m = torch.maximum(log_f, log_i)
        i, f = torch.exp(log_i - m), torch.exp(log_f - m)
        c, n = f * c + i * z.tanh(), f * n + i
        return o.sigmoid() * c / n, c, n, m
