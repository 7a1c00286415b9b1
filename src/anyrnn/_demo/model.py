"""The demo's model. Its cell is ordinary PyTorch: anyrnn knows nothing about it in advance."""

import torch
from torch import Tensor, nn

import anyrnn

State = tuple[Tensor, Tensor]

BEGIN = 256  # the input at a document's first step
EMBEDDING, HIDDEN = 32, 128


class LayerNormLSTM(nn.Module):
    """Ba, Kiros and Hinton, "Layer Normalization", 2016."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.from_x = nn.Sequential(nn.Linear(inputs, 4 * hidden, bias=False), nn.LayerNorm(4 * hidden))
        self.from_h = nn.Sequential(nn.Linear(hidden, 4 * hidden, bias=False), nn.LayerNorm(4 * hidden))
        self.norm_c = nn.LayerNorm(hidden)

    def initial_state(self, n: int) -> State:
        return torch.zeros(n, self.hidden), torch.zeros(n, self.hidden)

    def forward(self, x: Tensor, state: State) -> State:
        h, c = state
        i, f, g, o = (self.from_x(x) + self.from_h(h)).chunk(4, dim=-1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.norm_c(c).tanh(), c


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(BEGIN + 1, EMBEDDING)
        self.rnn = anyrnn.Stateful(LayerNormLSTM(EMBEDDING, HIDDEN), backend="fused")
        self.predict = nn.Linear(HIDDEN, 256)

    def recur(self, x: Tensor, mask: Tensor, starts: Tensor) -> Tensor:
        y: Tensor = self.rnn(x, mask=mask, starts=starts)
        return y

    def forward(self, previous: Tensor, mask: Tensor, starts: Tensor) -> Tensor:
        logits: Tensor = self.predict(self.recur(self.embed(previous), mask, starts))
        return logits


class LoopModel(LanguageModel):
    """The same model as it is written without anyrnn."""

    def recur(self, x: Tensor, mask: Tensor, starts: Tensor) -> Tensor:
        h = c = x.new_zeros(x.shape[1], HIDDEN)
        cell, outputs = self.rnn.cell, []
        for x_t, kept in zip(x.unbind(0), (~starts).float().unsqueeze(-1)):
            h, c = cell(x_t, (h * kept, c * kept))
            outputs.append(h)
        return torch.stack(outputs)


class StockModel(LanguageModel):
    """With torch's own LSTM of the same width, which has no LayerNorm and cannot start a document afresh."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.LSTM(EMBEDDING, HIDDEN)

    def recur(self, x: Tensor, mask: Tensor, starts: Tensor) -> Tensor:
        y: Tensor = self.layer(x)[0]
        return y
