"""Trains a published package's recurrent layer twice from one seed: as it is, and after `anyrnn.fuse`.

The layer is torchrecurrent's, whose `forward` is a Python loop. The data and the measure are those of `chorales.py`:
jsb-chorales-quarter.json from github.com/czhuang/JSB-Chorales-dataset.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import torchrecurrent
from chorales import KEYS, piano_roll
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange

import anyrnn

HIDDEN, BATCH = 96, 8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.read = torchrecurrent.MGU(KEYS, HIDDEN), nn.Linear(HIDDEN, KEYS)
        nn.init.constant_(self.read.bias, -3.0)

    def forward(self, chorales):
        frames, lengths = pad_sequence(chorales), torch.tensor([len(chorale) - 1 for chorale in chorales])
        inside = torch.arange(len(frames) - 1)[:, None] < lengths
        logits = self.read(self.layer(frames[:-1])[0][inside])
        return nn.functional.binary_cross_entropy_with_logits(logits, frames[1:][inside], reduction="sum") / len(logits)


def train(name, prepare, data, epochs):
    torch.manual_seed(0)
    model = prepare(Model())
    optimizer, start = torch.optim.Adam(model.parameters(), 3e-3), time.perf_counter()
    for _ in trange(epochs, desc=name):
        for batch in torch.randperm(len(data["train"])).split(BATCH):
            optimizer.zero_grad()
            model([data["train"][index] for index in batch]).backward()
            optimizer.step()
    with torch.no_grad():
        print(f"{name:<8} test NLL {model(data['test']):.4f}, {time.perf_counter() - start:.1f} seconds")
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="jsb-chorales-quarter.json")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args(argv)
    data = {split: list(map(piano_roll, chorales)) for split, chorales in json.loads(args.path.read_text()).items()}
    train("plain", lambda model: model, data, args.epochs)
    print(anyrnn.report(train("fused", anyrnn.fuse, data, args.epochs)))


if __name__ == "__main__":
    main()
