"""The five workloads, each as anyrnn and as its PyTorch peers.

A contender is a function that runs forward and backward, and returns the output and the gradients of the input
and of every weight.
"""

import copy
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import anyrnn


class LayerNormLSTM(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden_size = hidden
        self.from_x, self.from_h = nn.Linear(inputs, 4 * hidden, False), nn.Linear(hidden, 4 * hidden, False)
        self.norm_x, self.norm_h = nn.LayerNorm(4 * hidden), nn.LayerNorm(4 * hidden)
        self.norm_c = nn.LayerNorm(hidden)

    def initial_state(self, n):
        return tuple(self.norm_c.bias.new_zeros(n, self.hidden_size) for _ in range(2))

    def forward(self, x, state):
        h, c = state
        i, f, g, o = (self.norm_x(self.from_x(x)) + self.norm_h(self.from_h(h))).chunk(4, dim=-1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.norm_c(c).tanh(), c


@dataclass
class Case:
    cell: nn.Module
    x: torch.Tensor
    upstream: torch.Tensor
    options: dict = field(default_factory=dict)
    peers: dict = field(default_factory=dict)  # the first is the one that the headline ratio is against

    def train(self, run, module):
        def contender():
            y = run()
            return y, *torch.autograd.grad(y, [self.x, *module.parameters()], self.upstream)

        return contender

    @property
    def ours(self):
        return self.train(lambda: anyrnn.scan(self.cell, self.x, **self.options)[0], self.cell)

    def reference(self, dtype, nudge=0):
        """A contender's results from the plain loop, with x moved by `nudge` units in its last place."""
        x = (self.x.detach().view(torch.int32) + nudge).view(torch.float32).to(dtype).requires_grad_()
        cell = copy.deepcopy(self.cell).to(dtype)
        y, _ = anyrnn.scan(cell, x, backend="reference", **self.options)
        return y, *torch.autograd.grad(y, [x, *cell.parameters()], self.upstream.to(dtype))

    @property
    def flop(self):
        """Of the matrix products in the steps that are taken: one forward, and two backward."""
        steps = self.options["lengths"].sum() if "lengths" in self.options else self.x.shape[0] * self.x.shape[1]
        return 6 * int(steps) * sum(weight.numel() for weight in self.cell.parameters() if weight.dim() == 2)


def _case(cell_type, steps, rows, hidden):
    torch.manual_seed(0)
    x = torch.randn(steps, rows, hidden, requires_grad=True)
    return Case(cell_type(hidden, hidden), x, torch.randn(steps, rows, hidden))


def _layer_like(cell, layer_type):
    layer = layer_type(cell.input_size, cell.hidden_size)
    layer.load_state_dict({f"{name}_l0": weight for name, weight in cell.state_dict().items()})
    return layer


def _masked_loop(step, case):
    keep = (~case.options["starts"]).float().unsqueeze(-1)

    def run():
        h, c = (torch.zeros_like(case.upstream[0]) for _ in range(2))
        outputs = []
        for x, kept in zip(case.x.unbind(0), keep):
            h, c = step(x, (h * kept, c * kept))
            outputs.append(h)
        return torch.stack(outputs)

    return case.train(run, case.cell)


def dense(*shape):
    case = _case(nn.LSTMCell, *shape)
    layer = _layer_like(case.cell, nn.LSTM)
    case.peers["nn.LSTM"] = case.train(lambda: layer(case.x)[0], layer)
    return case


def ragged(steps, rows, hidden):
    case = _case(nn.LSTMCell, steps, rows, hidden)
    lengths = case.options["lengths"] = torch.randint(max(steps // 10, 1), steps + 1, (rows,))
    layer = _layer_like(case.cell, nn.LSTM)

    def run():
        packed = pack_padded_sequence(case.x, lengths, enforce_sorted=False)
        return pad_packed_sequence(layer(packed)[0], total_length=steps)[0]

    case.peers["packed nn.LSTM"] = case.train(run, layer)
    return case


def episodes(steps, rows, hidden):
    case = _case(nn.LSTMCell, steps, rows, hidden)
    case.options["starts"] = torch.rand(steps, rows) < 0.02
    case.peers["masked loop"] = _masked_loop(case.cell, case)
    return case


def gru(*shape):
    case = _case(nn.GRUCell, *shape)
    layer = _layer_like(case.cell, nn.GRU)
    case.peers["nn.GRU"] = case.train(lambda: layer(case.x)[0], layer)
    return case


def custom(steps, rows, hidden):
    case = _case(LayerNormLSTM, steps, rows, hidden)
    case.options["starts"] = torch.rand(steps, rows) < 0.02
    case.peers["its loop"] = _masked_loop(case.cell, case)
    torch.compiler.reset()
    case.peers["compiled cell"] = _masked_loop(torch.compile(case.cell, dynamic=False), case)
    return case


WORKLOADS = {workload.__name__: workload for workload in (dense, ragged, episodes, gru, custom)}
