"""Streams of events for fold, and their result in float64."""

import torch
from keyed_oracle import KeyedLoop
from oracle import each, tensors
from torch import nn


def stream(sizes, keys=12, seed=0):
    torch.manual_seed(seed)
    return [
        {
            "x": torch.randn(size, 4),
            "keys": torch.randint(keys, (size,)) if size != 3 else torch.arange(3),
            "starts": torch.rand(size) < 0.1,
            "target": torch.randn(size),
            "names": [f"event {n}" for n in range(size)],
        }
        for size in sizes
    ]


class Encode(nn.Module):
    def __init__(self, nested):
        super().__init__()
        self.linear, self.nested = nn.Linear(4, 3), nested

    def forward(self, x):
        signal = self.linear(x.to(self.linear.weight.dtype)).tanh()
        return {"signal": signal, "hold": x[:, 0] > 1} if self.nested else signal


class Loss(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.read = nn.Linear(width, 1)

    def forward(self, y, chunk):
        assert len(chunk["names"]) == len(chunk["target"])
        return (self.read(tensors(y)[0])[:, 0] - chunk["target"]).square().sum()


def in_float64(model, chunks, zeros):
    """Each event alone, in one ordinary graph."""
    cell, encode, loss = model
    loop, last, total = KeyedLoop(cell, 0, zeros), {}, 0
    loop.cell, loop.connected = cell, True
    for chunk in filter(lambda chunk: len(chunk["x"]), chunks):
        x, ys = encode(chunk["x"]), []
        for n, key in enumerate(chunk["keys"].tolist()):
            ys += loop.run(key, [(each(lambda leaf, n=n: leaf[n : n + 1], x), None, chunk["starts"][n], True)])
            last[key] = ys[-1]
        total = total + loss(each(lambda *rows: torch.cat(rows), *ys), chunk)
    joined = [each(lambda *rows: torch.cat(rows), *rows) for rows in (last.values(), map(loop.recall, last))]
    return list(last), *joined, total
