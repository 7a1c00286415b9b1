"""Cells that attend to a context."""

import torch
import torch.nn.functional as F
from torch import nn

STEPS, ROWS = 21, 5


class Decoder(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.gru = attend, nn.GRUCell(3 + 18, 18)
        self.keys, self.query, self.norm = nn.Linear(18, 18), nn.Linear(18, 18), nn.LayerNorm(18)
        self.energy, self.heads = nn.Parameter(torch.randn(18)), nn.MultiheadAttention(18, 3, batch_first=True)
        self.filter, self.words = nn.Conv1d(18, 18, 3, padding=1), nn.Embedding(2, 3)

    def forward(self, x, h, context):
        return self.gru(torch.cat([x + self.words((x[:, 0] > 0).long()), self.attend(self, h, *context)], 1), h)


def additive(m, h, memory, mask):
    scores = torch.tanh(m.keys(m.norm(memory)) + m.query(h)[:, None]) @ m.energy
    return torch.einsum("bs,bsh->bh", scores.masked_fill(~mask, -torch.inf).softmax(1), memory)


def scaled(m, h, memory, mask):
    keys, values, query = (z.unflatten(-1, (3, 6)).transpose(1, 2) for z in (m.keys(memory), memory, h[:, None]))
    return F.scaled_dot_product_attention(query, keys, values, mask[:, None, None]).flatten(1)


def convolved(m, h, memory, mask):
    keys = m.filter(memory.transpose(1, 2))
    return (keys * (h[:, None] @ keys).sigmoid() * mask[:, None]).mean(2)


ATTENTIONS = {
    "keys projected in the cell": additive,
    "scaled dot product": scaled,
    "multi-head": lambda m, h, memory, mask: m.heads(h[:, None], memory, memory, key_padding_mask=~mask)[0][:, 0],
    "keys convolved in the cell": convolved,
    "hard": lambda m, h, memory, mask: memory[torch.arange(len(h)), h[:, :15].argmax(1)],
    "a summary": lambda m, h, memory, mask: m.keys(memory.mean(1)).tanh() * h + memory[:, 0],
    "unused": lambda m, h, memory, mask: h,
}


def source(length=15):
    return torch.randn(ROWS, length, 18), torch.arange(length) < torch.randint(1, length + 1, (ROWS, 1))
