"""Trains the demo's model for a while, samples from it, and times it beside plain PyTorch."""

import itertools
import math
import statistics
import sys
import textwrap
import time
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import anyrnn
from anyrnn._demo.model import BEGIN, LanguageModel, LoopModel, StockModel
from anyrnn._demo.text import hold_out
from anyrnn._lanes.lanes import Chunk, Lanes

ROWS, STEPS = 32, 128
IGNORED = -100  # the target of padding
LEARNING_RATE = 0.01
REPORTS = 6
SAMPLE_BYTES = 400
TIMING_ROUNDS = 7


def run_demo(documents: list[bytes], seconds: float) -> None:
    torch.manual_seed(0)
    training, held_out = hold_out(documents)
    sizes = [len(document) for document in documents]
    print(f"{sum(sizes):,} bytes in {len(sizes):,} document(s), of {min(sizes):,} to {max(sizes):,} bytes each")
    if not held_out:
        print("That is too little to hold any out, so the loss below is on the training text.")
    model, lanes = LanguageModel(), _lanes(training, shuffle=True)
    _train(model, lanes, list(DataLoader(_lanes(held_out or training, shuffle=False), batch_size=None)), seconds)
    print("\nA sample from the model:\n")
    print(textwrap.indent(_printable(_sample(model)), "  | ", lambda _: True))
    _compare_speed(model, lanes[0])


def _lanes(documents: list[bytes], shuffle: bool) -> Lanes:
    """Each byte with the one before it. Documents run on from one lane into the next, so lanes are equally long."""
    targets = [np.frombuffer(document, np.uint8) for document in documents]
    pairs = [(np.concatenate([[BEGIN], target[:-1]]).astype(np.int16), target) for target in targets]
    return Lanes(pairs, ROWS, STEPS, split=True, shuffle=shuffle)


def _epochs(lanes: Lanes) -> Iterator[Chunk]:
    for epoch in itertools.count():
        lanes.set_epoch(epoch)
        yield from DataLoader(lanes, batch_size=None)


def _loss(model: LanguageModel, chunk: Chunk) -> Tensor:
    """In nats, summed over the chunk. The model carries its state on to the next."""
    previous, target = (part.long() for part in chunk.x)
    logits, target = model(previous, chunk.mask, chunk.starts), target.masked_fill(~chunk.mask, IGNORED)
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=IGNORED, reduction="sum")


def _training_step(model: LanguageModel, optimizer: torch.optim.Optimizer, chunk: Chunk) -> None:
    optimizer.zero_grad()
    (_loss(model, chunk) / chunk.mask.sum()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


@torch.no_grad()
def _bits_per_byte(model: LanguageModel, held_out: list[Chunk]) -> float:
    with model.rnn.scratch():
        total = sum(float(_loss(model, chunk)) for chunk in held_out)
    return total / sum(int(chunk.mask.sum()) for chunk in held_out) / math.log(2)


def _train(model: LanguageModel, training: Lanes, held_out: list[Chunk], seconds: float) -> None:
    def report() -> None:
        bar.write(f"step {step:>5}: held-out loss {_bits_per_byte(model, held_out):.2f} bits per byte")

    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.1)
    batches = _epochs(training)
    _training_step(model, torch.optim.SGD(model.parameters(), 0), training[0])  # compiles, before the clock starts
    step, reports, done = 0, 0, 0.0
    shape = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, bar_format=shape, mininterval=0.2 if sys.stderr.isatty() else seconds / REPORTS) as bar:
        start = time.perf_counter()
        while done < 1:
            if done * REPORTS >= reports:
                report()
                reports += 1
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done)
            _training_step(model, optimizer, next(batches))
            step += 1
            done = min((time.perf_counter() - start) / seconds, 1)
            bar.set_postfix_str(f"step {step}", refresh=False)
            bar.update(done - bar.n)
        report()


@torch.no_grad()
def _sample(model: LanguageModel) -> bytes:
    stream, sample = anyrnn.Stateful(anyrnn.freeze(model.rnn.cell)), [BEGIN]
    for _ in range(SAMPLE_BYTES):
        logits = model.predict(stream.step(model.embed(torch.tensor(sample[-1:]))))
        sample.append(int(torch.multinomial((logits[0] / 0.7).softmax(0), 1)))
    return bytes(sample[1:])


def _printable(sample: bytes) -> str:
    text = "".join(char if char.isprintable() or char in "\n\t" else "?" for char in sample.decode(errors="replace"))
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, errors="replace").decode(encoding)


def _compare_speed(model: LanguageModel, chunk: Chunk) -> None:
    steps, threads = int(chunk.mask.any(1).sum()), torch.get_num_threads()
    chunk = Chunk(
        [part[:steps] for part in chunk.x], chunk.mask[:steps], chunk.starts[:steps]
    )  # padding would cost only the peers
    models = {"anyrnn": LanguageModel(), "the same cell in a plain PyTorch loop": LoopModel()}
    models["that loop, unedited, after anyrnn.fuse"] = anyrnn.fuse(LoopModel())
    for copy in models.values():
        copy.load_state_dict(model.state_dict())
    models["torch.nn.LSTM (no LayerNorm, no resets)"] = StockModel()
    optimizers = {name: torch.optim.AdamW(copy.parameters(), 0) for name, copy in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    warnings.filterwarnings("ignore", "anyrnn.fuse")  # a text may be too short for its loop to be fused
    for _ in range(1 + TIMING_ROUNDS):
        for name, copy in models.items():
            start = time.perf_counter()
            _training_step(copy, optimizers[name], chunk)
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(of[1:]) for name, of in times.items()}
    print(f"\nOne whole training step of {ROWS} rows x {steps} bytes, on {threads} thread(s):\n")
    for name, median in medians.items():
        ratio = "" if name == "anyrnn" else f"   {median / medians['anyrnn']:.1f}x anyrnn's time"
        print(f"  {name:<42}{median * 1e3:7.1f} ms{ratio}")
