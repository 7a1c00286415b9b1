"""A cell of each family, written for a plain loop and not for the compiler.

`FAMILIES[name](steps, rows, hidden)` gives a cell with its arguments. `hidden` must be a multiple of 4 for the
cells that have heads. `returns_output` marks the form `output, state = cell(x, state)`.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize


class Cell(nn.Module):
    returns_output = False

    def zeros(self, *shape):
        return next(self.parameters()).new_zeros(shape)


class LSTMLike(Cell):
    def __init__(self, hidden):
        super().__init__()
        self.hidden = hidden

    def initial_state(self, n):
        return self.zeros(n, self.hidden), self.zeros(n, self.hidden)


class DotAttention(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.query = nn.Linear(hidden, hidden, bias=False)

    def forward(self, h, source):
        memory = source["memory"]
        scores = torch.bmm(memory, self.query(h).unsqueeze(2)).squeeze(2) / math.sqrt(memory.size(2))
        weights = F.softmax(scores.masked_fill(~source["mask"], float("-inf")), dim=1)
        return torch.bmm(weights.unsqueeze(1), memory).squeeze(1)


class AdditiveAttention(nn.Module):
    """Bahdanau et al. 2015. The keys are projected once, by the caller."""

    def __init__(self, hidden):
        super().__init__()
        self.query, self.energy = nn.Linear(hidden, hidden), nn.Linear(hidden, 1, bias=False)

    def forward(self, h, source):
        scores = self.energy(torch.tanh(source["keys"] + self.query(h).unsqueeze(1))).squeeze(2)
        weights = F.softmax(scores.masked_fill(~source["mask"], -1e9), dim=1)
        return (weights.unsqueeze(2) * source["memory"]).sum(1)


class TwoSourceDecoder(LSTMLike):
    def __init__(self, inputs, hidden, attention):
        super().__init__(hidden)
        self.first, self.second = attention(hidden), attention(hidden)
        self.lstm = nn.LSTMCell(inputs + 2 * hidden, hidden)

    def forward(self, x, state, context):
        h, _ = state
        return self.lstm(torch.cat([x, self.first(h, context[0]), self.second(h, context[1])], dim=1), state)


class DropoutLSTM(LSTMLike):
    """Dropout on the input, the candidate (Semeniuta et al. 2016) and the output."""

    returns_output = True

    def __init__(self, inputs, hidden, p=0.25):
        super().__init__(hidden)
        self.from_x, self.from_h = nn.Linear(inputs, 4 * hidden), nn.Linear(hidden, 4 * hidden)
        self.dropout = nn.Dropout(p)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = (self.from_x(self.dropout(x)) + self.from_h(h)).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * self.dropout(torch.tanh(g))
        h = torch.sigmoid(o) * torch.tanh(c)
        return self.dropout(h), (h, c)


class ZoneoutLSTM(LSTMLike):
    def __init__(self, inputs, hidden, p=0.15):
        super().__init__(hidden)
        self.lstm, self.p = nn.LSTMCell(inputs, hidden), p

    def zoneout(self, old, new):
        keep = torch.empty_like(old).bernoulli_(self.p) if self.training else self.p
        return keep * old + (1 - keep) * new

    def forward(self, x, state):
        h, c = self.lstm(x, state)
        return self.zoneout(state[0], h), self.zoneout(state[1], c)


class DropConnectLSTM(LSTMLike):
    """A new mask on the recurrent matrix at every step, unless parametrizations are cached."""

    def __init__(self, inputs, hidden, p=0.25):
        super().__init__(hidden)
        self.lstm = nn.LSTMCell(inputs, hidden)
        parametrize.register_parametrization(self.lstm, "weight_hh", nn.Dropout(p))

    def forward(self, x, state):
        return self.lstm(x, state)


class EmbeddingLSTM(LSTMLike):
    def __init__(self, vocabulary, hidden):
        super().__init__(hidden)
        self.embedding, self.lstm = nn.Embedding(vocabulary, hidden, padding_idx=0), nn.LSTMCell(hidden, hidden)

    def forward(self, token, state):
        return self.lstm(self.embedding(token), state)


class OrderedNeuronsLSTM(LSTMLike):
    """Shen et al. 2019. Each master gate covers `chunk` units."""

    def __init__(self, inputs, hidden, chunk=4):
        super().__init__(hidden)
        self.levels, self.chunk = hidden // chunk, chunk
        width = 4 * hidden + 2 * self.levels
        self.from_x, self.from_h = nn.Linear(inputs, width), nn.Linear(hidden, width)

    def forward(self, x, state):
        h, c = state
        gates = self.from_x(x) + self.from_h(h)
        master_f, master_i = gates[:, : 2 * self.levels].chunk(2, 1)
        master_f = torch.cumsum(F.softmax(master_f, dim=-1), dim=-1).unsqueeze(2)
        master_i = 1 - torch.cumsum(F.softmax(master_i, dim=-1), dim=-1).unsqueeze(2)
        i, f, g, o = gates[:, 2 * self.levels :].view(-1, 4 * self.levels, self.chunk).chunk(4, 1)
        both = master_f * master_i
        f = torch.sigmoid(f) * both + (master_f - both)
        i = torch.sigmoid(i) * both + (master_i - both)
        c = f * c.view(-1, self.levels, self.chunk) + i * torch.tanh(g)
        return (torch.sigmoid(o) * torch.tanh(c)).flatten(1), c.flatten(1)


class ScalarLSTM(Cell):
    """The sLSTM of Beck et al. 2024."""

    returns_output = True

    def __init__(self, inputs, hidden, heads=4):
        super().__init__()
        self.hidden, self.heads, size = hidden, heads, hidden // heads
        self.from_x = nn.Linear(inputs, 4 * hidden)
        self.recurrent = nn.Parameter(torch.randn(4, heads, size, size) / math.sqrt(size))
        self.norm = nn.GroupNorm(heads, hidden)

    def initial_state(self, n):
        return tuple(self.zeros(n, self.hidden) for _ in range(4))

    def forward(self, x, state):
        h, c, n, m = state
        rows = x.size(0)
        from_h = torch.einsum("bhi,ghoi->bgho", h.view(rows, self.heads, -1), self.recurrent)
        i, f, z, o = (self.from_x(x) + from_h.reshape(rows, -1)).chunk(4, dim=1)
        log_f = F.logsigmoid(f) + m
        m = torch.maximum(log_f, i)
        i, f = torch.exp(i - m), torch.exp(log_f - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        h = torch.sigmoid(o) * c / n
        return self.norm(h), (h, c, n, m)


class MatrixLSTM(Cell):
    """The mLSTM of Beck et al. 2024."""

    returns_output = True

    def __init__(self, inputs, hidden, heads=4):
        super().__init__()
        self.heads, self.size = heads, hidden // heads
        self.qkv, self.gates = nn.Linear(inputs, 3 * hidden), nn.Linear(inputs, 2 * heads)
        self.out = nn.Linear(inputs, hidden)

    def initial_state(self, n):
        shape = (n, self.heads, self.size, self.size)
        return self.zeros(*shape), self.zeros(*shape[:3]), self.zeros(*shape[:2])

    def forward(self, x, state):
        memory, n, m = state
        q, k, v = self.qkv(x).view(-1, 3, self.heads, self.size).unbind(1)
        k = k / math.sqrt(self.size)
        i, f = self.gates(x).chunk(2, dim=1)
        log_f = F.logsigmoid(f) + m
        m = torch.maximum(log_f, i)
        i, f = torch.exp(i - m), torch.exp(log_f - m)
        memory = f[..., None, None] * memory + i[..., None, None] * (v.unsqueeze(-1) @ k.unsqueeze(-2))
        n = f[..., None] * n + i[..., None] * k
        scale = torch.maximum((n * q).sum(-1).abs(), torch.exp(-m))
        h = torch.einsum("bhvk,bhk->bhv", memory, q) / scale.unsqueeze(-1)
        return torch.sigmoid(self.out(x)) * h.flatten(1), (memory, n, m)


class Heaviside(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx, grad):
        (excess,) = ctx.saved_tensors
        return grad / (10 * excess.abs() + 1) ** 2


class LeakyIntegrateAndFire(Cell):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden = hidden
        self.from_x, self.from_spikes = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden, bias=False)
        self.decay = nn.Parameter(torch.full((hidden,), 2.0))

    def initial_state(self, n):
        return tuple(self.zeros(n, self.hidden) for _ in range(3))

    def forward(self, x, state):
        spikes, current, potential = state
        current = 0.5 * current + self.from_x(x) + self.from_spikes(spikes)
        potential = torch.sigmoid(self.decay) * potential * (1 - spikes.detach()) + current
        return Heaviside.apply(potential - 1.0), current, potential


class PixelGRU(Cell):
    def __init__(self, hidden, side):
        super().__init__()
        self.hidden = hidden
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * (side // 4) ** 2, hidden),
        )
        self.gru = nn.GRUCell(hidden, hidden)

    def initial_state(self, n):
        return self.zeros(n, self.hidden)

    def forward(self, frame, h):
        return self.gru(self.encoder(frame), h)


class ConvLSTM(Cell):
    """Shi et al. 2015, without peepholes."""

    def __init__(self, channels, side):
        super().__init__()
        self.shape = (channels, side, side)
        self.conv = nn.Conv2d(3 + channels, 4 * channels, 3, padding=1)

    def initial_state(self, n):
        return self.zeros(n, *self.shape), self.zeros(n, *self.shape)

    def forward(self, frame, state):
        h, c = state
        i, f, g, o = self.conv(torch.cat([frame, h], dim=1)).chunk(4, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class GraphGRU(Cell):
    """Diffusion over a fixed graph in place of each product, after Li et al. 2018."""

    def __init__(self, hidden, nodes):
        super().__init__()
        self.shape, self.mix = (nodes, hidden), nn.ModuleList(nn.Linear(3 * hidden, hidden) for _ in range(3))
        self.register_buffer("edges", torch.randint(nodes, (2, 8 * nodes)))
        self.register_buffer("strengths", torch.rand(8 * nodes, 1) / 8)

    def initial_state(self, n):
        return self.zeros(n, *self.shape)

    def diffused(self, z):
        hops = [z]
        for _ in range(2):
            hops.append(torch.zeros_like(z).index_add(1, self.edges[1], hops[-1][:, self.edges[0]] * self.strengths))
        return torch.cat(hops, 2)

    def forward(self, x, h):
        near = self.diffused(x + h)
        reset, keep = self.mix[0](near).sigmoid(), self.mix[1](near).sigmoid()
        new = self.mix[2](self.diffused(x + reset * h)).tanh()
        return torch.lerp(new.type_as(h), h, keep.type_as(h))  # autocast leaves lerp's dtypes as they come


@dataclass
class Family:
    cell: Cell
    x: torch.Tensor
    context: tuple | None = None
    cached: bool = False  # it is meant to run inside parametrize.cached()


def _source(rows, longest, hidden, names):
    lengths = torch.randint(max(longest // 10, 1), longest + 1, (rows, 1))
    return {name: torch.randn(rows, longest, hidden) for name in names} | {"mask": torch.arange(longest) < lengths}


def _attending(attention, *names):
    def build(steps, rows, hidden):
        context = tuple(_source(rows, longest, hidden, names) for longest in (steps, max(steps // 2, 1)))
        return Family(TwoSourceDecoder(hidden, hidden, attention), torch.randn(steps, rows, hidden), context)

    return build


def _plain(cell_type, cached=False):
    return lambda steps, rows, hidden: Family(cell_type(hidden, hidden), torch.randn(steps, rows, hidden), None, cached)


def _embedding(steps, rows, hidden, vocabulary=1000):
    return Family(EmbeddingLSTM(vocabulary, hidden), torch.randint(vocabulary, (steps, rows)))


def _conv_encoder(steps, rows, hidden, side=16):
    return Family(PixelGRU(hidden, side), torch.randn(steps, rows, 3, side, side))


def _conv_lstm(steps, rows, hidden, side=16):
    return Family(ConvLSTM(max(hidden // 4, 1), side), torch.randn(steps, rows, 3, side, side))


def _graph(steps, rows, hidden, nodes=200):
    return Family(GraphGRU(max(hidden // 2, 1), nodes), torch.randn(steps, rows, nodes, max(hidden // 2, 1)))


FAMILIES = {
    "dot-attention": _attending(DotAttention, "memory"),
    "additive-attention": _attending(AdditiveAttention, "keys", "memory"),
    "dropout": _plain(DropoutLSTM),
    "zoneout": _plain(ZoneoutLSTM),
    "dropconnect": _plain(DropConnectLSTM),
    "dropconnect-cached": _plain(DropConnectLSTM, cached=True),
    "embedding": _embedding,
    "on-lstm": _plain(OrderedNeuronsLSTM),
    "slstm": _plain(ScalarLSTM),
    "mlstm": _plain(MatrixLSTM),
    "spiking": _plain(LeakyIntegrateAndFire),
    "conv-encoder": _conv_encoder,
    "conv-lstm": _conv_lstm,
    "graph": _graph,
}
