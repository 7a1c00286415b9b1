"""Stateful truncated backpropagation under Lightning: an LSTM reads a long text in chunks, and never starts afresh.

The data is data/tinyshakespeare/input.txt from github.com/karpathy/char-rnn, but any text will do. Run again with
--resume, a stopped run goes on from its last checkpoint with the same losses. For that a checkpoint holds two things
that Lightning would leave out: the LSTM's state, and the number of the next chunk.
"""

import argparse
import contextlib
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset

import anyrnn

LANES, CHUNK, EMBEDDING, HIDDEN, RATE = 32, 64, 32, 256, 5e-3


class Model(lightning.LightningModule):
    def __init__(self, symbols):
        super().__init__()
        self.embed, self.read = nn.Embedding(symbols, EMBEDDING), nn.Linear(HIDDEN, symbols)
        self.rnn = anyrnn.Stateful(nn.LSTMCell(EMBEDDING, HIDDEN))
        self.validating = contextlib.ExitStack()

    def forward(self, chunk):
        """The loss of each character, in nats."""
        characters, following = chunk.x
        y = self.rnn(self.embed(characters), mask=chunk.mask, starts=chunk.starts)
        return functional.cross_entropy(self.read(y[chunk.mask]), following[chunk.mask], reduction="none")

    def training_step(self, chunk):
        loss = self(chunk).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_validation_epoch_start(self):
        self.validating.enter_context(self.rnn.scratch())

    def validation_step(self, chunk):
        losses = self(chunk)
        self.log("validation", losses.mean(), batch_size=len(losses), prog_bar=True)

    def on_validation_epoch_end(self):
        # Not in on_validation_end: ModelCheckpoint may save before that, and snapshot() raises inside scratch().
        self.validating.close()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["rnn"] = self.rnn.snapshot()

    def on_load_checkpoint(self, checkpoint):
        self.rnn.restore(checkpoint["rnn"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), RATE, fused=True)


class Resumable:
    """Lightning would start a plain DataLoader again at chunk 0. It saves and restores one that has a `state_dict`."""

    def __init__(self, lanes):
        self.lanes, self.following = lanes, 0

    def __len__(self):
        return len(self.lanes)

    def __iter__(self):
        for chunk in DataLoader(Subset(self.lanes, range(self.following, len(self))), batch_size=None):
            self.following = (self.following + 1) % len(self)
            yield chunk

    def state_dict(self):
        return {"following": self.following}

    def load_state_dict(self, state):
        self.following = state["following"]


def read_text(path):
    """Gives the number of symbols, and lanes of the first nine tenths and of the last."""
    symbols, text = np.unique(np.fromfile(path, np.uint8), return_inverse=True)
    if len(text) < 100 * LANES:
        raise SystemExit(f"{path} must have at least {100 * LANES} bytes, but has {len(text)}")
    parts = np.split(text, [len(text) * 9 // 10])
    return len(symbols), *(anyrnn.data.Lanes([(part[:-1], part[1:])], LANES, CHUNK, split=True) for part in parts)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the text")
    parser.add_argument("folder", type=Path, help="for last.ckpt, and each run's losses in version_*/metrics.csv")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=50, help="steps")
    parser.add_argument("--stop-after", type=int, default=-1, help="steps, to try --resume")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    symbols, training, validation = read_text(args.path)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=args.epochs,
        max_steps=args.stop_after,
        val_check_interval=0.5,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        logger=CSVLogger(args.folder, name=""),
        callbacks=ModelCheckpoint(
            args.folder, "last", every_n_train_steps=args.save_every, enable_version_counter=False
        ),
    )
    checkpoint = args.folder / "last.ckpt" if args.resume else None
    trainer.fit(Model(symbols), Resumable(training), DataLoader(validation, batch_size=None), ckpt_path=checkpoint)
    if (loss := trainer.callback_metrics.get("validation")) is not None:
        print(f"Last validation loss: {loss:.4f} nats a character")


if __name__ == "__main__":
    main()
