"""Predicts the next frame of Bach's chorales with a two-layer LSTM, on batches of unequal length.

The data is jsb-chorales-quarter.json from github.com/czhuang/JSB-Chorales-dataset, the split of Boulanger-Lewandowski
et al. (2012). The measure is the negative log-likelihood of a predicted frame, summed over the 88 keys; Bai et al.
(2018) give 8.45 for an LSTM of this size.
"""

import argparse
import copy
import json
import math
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from tqdm import trange

import anyrnn

KEYS, LOWEST_NOTE, HIDDEN, BATCH = 88, 21, 200, 4
DROPOUT, RATE, DECAY = 0.3, 1e-2, 0.1


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.lstm, self.read = layer(KEYS, HIDDEN, 2, dropout=DROPOUT), nn.Linear(HIDDEN, KEYS)
        nn.init.constant_(self.read.bias, -3.0)  # four voices on 88 keys

    def recur(self, frames, lengths):
        if isinstance(self.lstm, anyrnn.nn.LSTM):
            return self.lstm(frames, lengths=lengths)[0]
        return pad_packed_sequence(self.lstm(pack_padded_sequence(frames, lengths, enforce_sorted=False))[0])[0]

    def forward(self, chorales):
        """The mean negative log-likelihood of their frames, each predicted from those before it."""
        frames, lengths = pad_sequence(chorales), torch.tensor([len(chorale) - 1 for chorale in chorales])
        inside = torch.arange(len(frames) - 1)[:, None] < lengths
        y = self.recur(frames[:-1], lengths)
        logits = self.read(functional.dropout(y[inside], DROPOUT, self.training))
        return functional.binary_cross_entropy_with_logits(logits, frames[1:][inside], reduction="sum") / len(logits)


def piano_roll(chorale):
    roll = torch.zeros(len(chorale), KEYS)
    for frame, notes in zip(roll, chorale):
        frame[[int(note) - LOWEST_NOTE for note in notes]] = 1
    return roll


def train(name, layer, data, epochs, seed):
    torch.manual_seed(seed)
    model, shuffler = Model(layer), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    start, least, best = time.perf_counter(), math.inf, None
    for _ in trange(epochs, desc=name):
        model.train()
        for batch in torch.randperm(len(data["train"]), generator=shuffler).split(BATCH):
            optimizer.zero_grad()
            model([data["train"][index] for index in batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        schedule.step()
        with torch.no_grad():
            if (loss := model.eval()(data["valid"]).item()) < least:
                least, best = loss, copy.deepcopy(model.state_dict())
    seconds = time.perf_counter() - start
    model.load_state_dict(best)
    with torch.no_grad():
        print(f"{name:<16} validation NLL {least:.3f}, test NLL {model(data['test']):.3f}, {seconds:.1f} seconds")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="jsb-chorales-quarter.json")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compare", action="store_true", help="also trains torch's LSTM, on packed sequences")
    args = parser.parse_args(argv)
    data = {split: list(map(piano_roll, chorales)) for split, chorales in json.loads(args.path.read_text()).items()}
    train("anyrnn.nn.LSTM", anyrnn.nn.LSTM, data, args.epochs, args.seed)
    if args.compare:
        train("packed nn.LSTM", nn.LSTM, data, args.epochs, args.seed)


if __name__ == "__main__":
    main()
