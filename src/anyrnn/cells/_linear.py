"""Cells whose update is linear in a large state. Each returns its next state, whose first tensor is the output.

That output is `hidden_size` wide. The projection that follows it in each paper's block is left to the caller.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid, normalize, silu, softplus
from torch.types import Device

from anyrnn.cells._base import Cell, new_weight, read_size

_Three = tuple[Tensor, Tensor, Tensor]
_Four = tuple[Tensor, Tensor, Tensor, Tensor]

CONV_SIZE = 4


def _convolved(x: Tensor, window: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """A causal convolution of each channel. `window` has the earlier inputs, oldest first, and so has the next."""
    window = torch.cat([window, x.unsqueeze(1)], 1)
    return (window * weight).sum(1), window[:, 1:]


@torch.no_grad()
def _draw_time_steps(bias: Tensor) -> None:
    """Their softplus is log-uniform from 0.001 to 0.1."""
    bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()


class MambaCell(Cell):
    """A selective state-space model with `state_size` numbers for each channel. The state is `(h, s, window)`.

    Gu and Dao 2023, "Mamba: Linear-Time Sequence Modeling with Selective State Spaces".
    """

    _state_names = ("h", "s", "window")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        state_size: int = 16,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, 2, device, dtype)
        self.state_size, self.rank = read_size("state_size", state_size), math.ceil(input_size / 16)
        self.weight_conv = new_weight(CONV_SIZE, hidden_size, device=device, dtype=dtype)
        self.bias_conv = new_weight(hidden_size, device=device, dtype=dtype)
        self.weight_select = new_weight(self.rank + 2 * state_size, hidden_size, device=device, dtype=dtype)
        self.weight_dt = new_weight(hidden_size, self.rank, device=device, dtype=dtype)
        self.bias_dt = new_weight(hidden_size, device=device, dtype=dtype)
        self.log_rate = new_weight(hidden_size, state_size, device=device, dtype=dtype)
        self.skip = new_weight(hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.uniform_(self.weight_conv, -0.5, 0.5)
        nn.init.ones_(self.skip)
        _draw_time_steps(self.bias_dt)
        with torch.no_grad():
            self.log_rate.copy_(torch.arange(1, self.state_size + 1).log())

    def _state_shapes(self) -> list[tuple[int, ...]]:
        return [(self.hidden_size,), (self.hidden_size, self.state_size), (CONV_SIZE - 1, self.hidden_size)]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, state_size={self.state_size}"

    def forward(self, x: Tensor, state: _Three | None = None) -> _Three:
        _, s, window = self._read(x, state)
        u, gate = linear(x, self.weight_ih).chunk(2, 1)
        u, window = _convolved(u, window, self.weight_conv)
        u = silu(u + self.bias_conv)
        dt, b, c = linear(u, self.weight_select).split([self.rank, self.state_size, self.state_size], 1)
        dt = softplus(linear(dt, self.weight_dt, self.bias_dt))
        s = torch.exp(dt[:, :, None] * -self.log_rate.exp()) * s + (dt * u)[:, :, None] * b[:, None]
        return ((s * c[:, None]).sum(2) + self.skip * u) * silu(gate), s, window


class Mamba2Cell(Cell):
    """Mamba with one decay for each of `num_heads` heads, and a wider state. The state is `(h, s, window)`.

    Dao and Gu 2024, "Transformers are SSMs", with one group: all heads share B and C.
    """

    _state_names = ("h", "s", "window")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_heads: int = 1,
        state_size: int = 128,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, 2, device, dtype)
        self.num_heads, self.state_size = self._read_heads(num_heads), read_size("state_size", state_size)
        self.weight_select = new_weight(2 * state_size + num_heads, input_size, device=device, dtype=dtype)
        self.weight_conv = new_weight(CONV_SIZE, hidden_size + 2 * state_size, device=device, dtype=dtype)
        self.bias_conv = new_weight(hidden_size + 2 * state_size, device=device, dtype=dtype)
        self.bias_dt = new_weight(num_heads, device=device, dtype=dtype)
        self.log_rate = new_weight(num_heads, device=device, dtype=dtype)
        self.skip = new_weight(num_heads, device=device, dtype=dtype)
        self.norm = nn.RMSNorm(hidden_size, eps=1e-5, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.uniform_(self.weight_conv, -0.5, 0.5)
        nn.init.ones_(self.skip)
        _draw_time_steps(self.bias_dt)
        with torch.no_grad():
            self.log_rate.uniform_(1, 16).log_()

    def _state_shapes(self) -> list[tuple[int, ...]]:
        matrices = self.num_heads, self.hidden_size // self.num_heads, self.state_size
        return [(self.hidden_size,), matrices, (CONV_SIZE - 1, self.hidden_size + 2 * self.state_size)]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_heads={self.num_heads}, state_size={self.state_size}"

    def forward(self, x: Tensor, state: _Three | None = None) -> _Three:
        _, s, window = self._read(x, state)
        u, gate = linear(x, self.weight_ih).chunk(2, 1)
        b_and_c, dt = linear(x, self.weight_select).split([2 * self.state_size, self.num_heads], 1)
        mixed, window = _convolved(torch.cat([u, b_and_c], 1), window, self.weight_conv)
        u, b, c = silu(mixed + self.bias_conv).split([self.hidden_size, self.state_size, self.state_size], 1)
        u, dt = u.unflatten(1, (self.num_heads, -1)), softplus(dt + self.bias_dt)
        decay = torch.exp(dt * -self.log_rate.exp())
        s = decay[:, :, None, None] * s + (dt[:, :, None] * u)[..., None] * b[:, None, None]
        y = (s * c[:, None, None]).sum(3) + self.skip[:, None] * u
        return self.norm(y.flatten(1) * silu(gate)), s, window


class GatedDeltaCell(Cell):
    """A memory from keys to values for each head, which decays and is corrected. The state is `(h, s, window)`.

    Yang, Kautz and Hatamizadeh 2025, "Gated Delta Networks: Improving Mamba2 with Delta Rule".
    """

    _state_names = ("h", "s", "window")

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
        self.weight_rates = new_weight(2 * num_heads, input_size, device=device, dtype=dtype)
        self.weight_conv = new_weight(CONV_SIZE, 3 * hidden_size, device=device, dtype=dtype)
        self.bias_dt = new_weight(num_heads, device=device, dtype=dtype)
        self.log_rate = new_weight(num_heads, device=device, dtype=dtype)
        self.norm = nn.RMSNorm(hidden_size // num_heads, eps=1e-5, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.uniform_(self.weight_conv, -0.5, 0.5)
        _draw_time_steps(self.bias_dt)
        with torch.no_grad():
            self.log_rate.uniform_(1, 16).log_()

    def _state_shapes(self) -> list[tuple[int, ...]]:
        size = self.hidden_size // self.num_heads
        return [(self.hidden_size,), (self.num_heads, size, size), (CONV_SIZE - 1, 3 * self.hidden_size)]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_heads={self.num_heads}"

    def forward(self, x: Tensor, state: _Three | None = None) -> _Three:
        _, s, window = self._read(x, state)
        mixed, gate = linear(x, self.weight_ih).split(3 * self.hidden_size, 1)
        mixed, window = _convolved(mixed, window, self.weight_conv)
        q, k, v = silu(mixed).unflatten(1, (3, self.num_heads, -1)).unbind(1)
        q, k = normalize(q, dim=2, eps=1e-6), normalize(k, dim=2, eps=1e-6)
        dt, beta = linear(x, self.weight_rates).chunk(2, 1)
        s = s * torch.exp(softplus(dt + self.bias_dt) * -self.log_rate.exp())[:, :, None, None]
        correction = beta.sigmoid()[:, :, None] * (v - (s * k[..., None]).sum(2))
        s = s + k[..., None] * correction[:, :, None]
        return self.norm((s * q[..., None]).sum(2)).flatten(1) * silu(gate), s, window


class MLSTMCell(Cell):
    """An LSTM with a matrix memory for each head and an exponential input gate. The state is `(h, c, n, m)`.

    The mLSTM of Beck et al. 2024, "xLSTM: Extended Long Short-Term Memory", with the sigmoid of its two forget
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
        self.bias = new_weight(4 * hidden_size, device=device, dtype=dtype)
        self.weight_gates = new_weight(2 * num_heads, input_size, device=device, dtype=dtype)
        self.bias_gates = new_weight(2 * num_heads, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        with torch.no_grad():  # forget gates from 0.95 to 0.998
            self.bias_gates[self.num_heads :] = torch.linspace(3, 6, self.num_heads)

    def _state_shapes(self) -> list[tuple[int, ...]]:
        heads, size = self.num_heads, self.hidden_size // self.num_heads
        return [(self.hidden_size,), (heads, size, size), (heads, size), (heads,)]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_heads={self.num_heads}"

    def forward(self, x: Tensor, state: _Four | None = None) -> _Four:
        _, c, n, m = self._read(x, state)
        q, k, v, o = linear(x, self.weight_ih, self.bias).unflatten(1, (4, self.num_heads, -1)).unbind(1)
        log_i, f = linear(x, self.weight_gates, self.bias_gates).chunk(2, 1)
        log_f = logsigmoid(f) + m
        m = torch.maximum(log_f, log_i)
        i, f = torch.exp(log_i - m)[:, :, None], torch.exp(log_f - m)[:, :, None]
        k = i * k / math.sqrt(k.shape[2])
        c, n = f[..., None] * c + k[..., None] * v[:, :, None], f * n + k
        scale = torch.maximum((n * q).sum(2).abs(), torch.exp(-m))
        return (o.sigmoid() * (c * q[..., None]).sum(2) / scale[:, :, None]).flatten(1), c, n, m


class LRUCell(Cell):
    """A diagonal complex recurrence of `hidden_size` modes. The state is `(h, real, imag)`.

    Orvieto et al. 2023, "Resurrecting Recurrent Neural Networks for Long Sequences". The eigenvalues start
    uniform on the ring from 0.9 to 0.999.
    """

    _state_names = ("h", "real", "imag")

    def __init__(
        self, input_size: int, hidden_size: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(input_size, hidden_size, 3, device, dtype)
        self.weight_out = new_weight(hidden_size, 2 * hidden_size, device=device, dtype=dtype)
        self.log_rate = new_weight(hidden_size, device=device, dtype=dtype)
        self.log_phase = new_weight(hidden_size, device=device, dtype=dtype)
        self.log_gain = new_weight(hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        with torch.no_grad():
            square = torch.empty_like(self.log_rate, dtype=torch.float32).uniform_(0.9**2, 0.999**2)
            self.log_rate.copy_(torch.log(-0.5 * square.log()))
            self.log_gain.copy_(0.5 * torch.log1p(-square))
            self.log_phase.uniform_(1e-3, 2 * math.pi).log_()

    def forward(self, x: Tensor, state: _Three | None = None) -> _Three:
        _, real, imag = self._read(x, state)
        in_real, in_imag, skip = linear(x, self.weight_ih).chunk(3, 1)
        radius, phase, gain = torch.exp(-self.log_rate.exp()), self.log_phase.exp(), self.log_gain.exp()
        cos, sin = radius * phase.cos(), radius * phase.sin()
        real, imag = cos * real - sin * imag + gain * in_real, sin * real + cos * imag + gain * in_imag
        return linear(torch.cat([real, -imag], 1), self.weight_out) + skip, real, imag
