"""Cells as people write them. `returns_output` tells the oracle of the form `output, state = cell(x, state)`."""

from typing import NamedTuple

import torch
from torch import nn
from workloads import LayerNormLSTM

__all__ = ["LayerNormLSTM"]


class Elman(nn.Module):
    """`tanh(shape(W x + U h))`, for trying one expression."""

    def __init__(self, inputs=3, hidden=5, shape=None):
        super().__init__()
        self.from_x, self.from_h = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
        self.hidden, self.shape = hidden, shape

    def initial_state(self, n):
        return self.from_h.weight.new_zeros(n, self.hidden)

    def mix(self, x, h):
        return self.from_x(x) + self.from_h(h)

    def forward(self, x, h):
        mixed = self.mix(x, h)
        return torch.tanh(mixed if self.shape is None else self.shape(mixed))


class Memory(NamedTuple):
    h: torch.Tensor
    slow: torch.Tensor


class Nested(nn.Module):
    """A dict of inputs, a nested state with a counter and a learned start, and a dict of outputs."""

    returns_output = True

    def __init__(self, inputs, hidden):
        super().__init__()
        self.mix, self.read = nn.Linear(inputs + hidden, 2 * hidden), nn.Linear(hidden, 2)
        self.h0, self.rate = nn.Parameter(torch.randn(hidden)), nn.Parameter(torch.randn(2, hidden))

    def initial_state(self, n):
        memory = Memory(self.h0.expand(n, -1), self.rate.new_ones(n, *self.rate.shape))
        return {"memory": memory, "count": self.h0.new_zeros(n, dtype=torch.long), "unused": None}

    def forward(self, x, state):
        h, slow = state["memory"]
        gate, new = self.mix(torch.cat([x["signal"], h], -1)).chunk(2, -1)
        h = torch.where(x["hold"][:, None], h, torch.lerp(h, new.tanh(), gate.sigmoid()))
        slow = slow + self.rate.sigmoid() * (h[:, None] - slow)
        count = state["count"] + 1
        output = {"read": self.read(slow.mean(1)) / count[:, None], "positive": h > 0}
        return output, {"memory": Memory(h, slow), "count": count, "unused": None}


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential):
        if potential.requires_grad:
            ctx.save_for_backward(potential)
        return (potential > 0).to(potential.dtype)

    @staticmethod
    def backward(ctx, grad):
        (potential,) = ctx.saved_tensors
        return grad / (1 + 3 * potential.abs()) ** 2


class Spiking(nn.Module):
    returns_output = True

    def __init__(self, inputs, hidden):
        super().__init__()
        self.from_x, self.from_spikes = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
        self.leak = nn.Parameter(torch.tensor(0.8))

    def initial_state(self, n):
        return tuple(self.leak.new_zeros(n, self.from_x.out_features) for _ in range(2))

    def forward(self, x, state):
        spikes, potential = state
        potential = self.leak * potential * (1 - spikes.detach()) + self.from_x(x) + self.from_spikes(spikes)
        spikes = Spike.apply(potential - 0.3)
        return spikes, (spikes, potential)


class Sliced(nn.Module):
    """Indexes its gates, keeps a delay line, and accepts a state of None."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs + hidden, 3 * hidden) / (inputs + hidden) ** 0.5)
        self.hidden = hidden

    def forward(self, x, state=None):
        size = self.hidden
        h, line = state or (x.new_zeros(len(x), size), x.new_zeros(len(x), 2 * size))
        gates = torch.cat([x, h], 1) @ self.weight
        keep = gates[:, :size].sigmoid()
        h = keep * line[:, :size] + (1 - keep) * torch.tanh(gates[:, size : 2 * size] * gates[:, -size:].cos())
        return h, torch.cat([line[:, size:], h], 1)


def sequence(cell, steps, rows, inputs):
    x = torch.randn(steps, rows, inputs)
    return {"signal": x, "hold": torch.rand(steps, rows) < 0.2} if isinstance(cell, Nested) else x
