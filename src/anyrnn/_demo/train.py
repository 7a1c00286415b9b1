"""Trains the demo's model for a while, samples from it, and times it beside plain PyTorch."""

import itertools
import math
import random
import statistics
import sys
import textwrap
import time

import torch
from torch import Tensor, nn
from tqdm import tqdm

from anyrnn._demo.lanes import IGNORED, ROWS, Chunk, chunks, hold_out
from anyrnn._demo.model import BEGIN, LanguageModel, LoopModel, State, StockModel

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
    model = LanguageModel()
    _train(model, training, chunks(held_out or training, random.Random(0)), seconds)
    print("\nA sample from the model:\n")
    print(textwrap.indent(_printable(_sample(model)), "  | ", lambda _: True))
    _compare_speed(model, chunks(training, random.Random(0))[0])


def _loss(model: LanguageModel, chunk: Chunk, state: State) -> tuple[Tensor, State]:
    """In nats, summed over the chunk. The state goes on to the next chunk, but the gradient does not."""
    logits, (h, c) = model(chunk.previous.long(), state, chunk.lengths)
    target = chunk.target.long().flatten()
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), target, ignore_index=IGNORED, reduction="sum")
    return loss, (h.detach(), c.detach())


def _training_step(model: LanguageModel, optimizer: torch.optim.Optimizer, chunk: Chunk, state: State) -> State:
    loss, state = _loss(model, chunk, state)
    optimizer.zero_grad()
    (loss / chunk.lengths.sum()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return state


@torch.no_grad()
def _bits_per_byte(model: LanguageModel, held_out: list[Chunk]) -> float:
    state, total = model.cell.initial_state(ROWS), 0.0
    for chunk in held_out:
        loss, state = _loss(model, chunk, state)
        total += float(loss)
    return total / sum(int(chunk.lengths.sum()) for chunk in held_out) / math.log(2)


def _train(model: LanguageModel, training: list[bytes], held_out: list[Chunk], seconds: float) -> None:
    def report() -> None:
        bar.write(f"step {step:>5}: held-out loss {_bits_per_byte(model, held_out):.2f} bits per byte")

    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.1)
    order = random.Random(0)
    batches = itertools.chain.from_iterable(chunks(training, order) for _ in itertools.count())
    state = _training_step(model, torch.optim.SGD(model.parameters(), 0), held_out[0], model.cell.initial_state(ROWS))
    step, reports, done = 0, 0, 0.0
    shape = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, bar_format=shape, mininterval=0.2 if sys.stderr.isatty() else seconds / REPORTS) as bar:
        start = time.perf_counter()
        while done < 1:
            if done * REPORTS >= reports:
                report()
                reports += 1
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done)
            state = _training_step(model, optimizer, next(batches), state)
            step += 1
            done = min((time.perf_counter() - start) / seconds, 1)
            bar.set_postfix_str(f"step {step}", refresh=False)
            bar.update(done - bar.n)
        report()


@torch.no_grad()
def _sample(model: LanguageModel) -> bytes:
    state, sample = model.cell.initial_state(1), [BEGIN]
    for _ in range(SAMPLE_BYTES):
        logits, state = model(torch.tensor([sample[-1:]]), state, torch.tensor([1]))
        sample.append(int(torch.multinomial((logits[0, 0] / 0.7).softmax(0), 1)))
    return bytes(sample[1:])


def _printable(sample: bytes) -> str:
    text = "".join(char if char.isprintable() or char in "\n\t" else "?" for char in sample.decode(errors="replace"))
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, errors="replace").decode(encoding)


def _compare_speed(model: LanguageModel, chunk: Chunk) -> None:
    models = {"anyrnn.scan": LanguageModel(), "the same cell in a plain PyTorch loop": LoopModel()}
    for copy in models.values():
        copy.load_state_dict(model.state_dict())
    models["torch.nn.LSTM (no LayerNorm, no resets)"] = StockModel()
    optimizers = {name: torch.optim.AdamW(copy.parameters(), 0) for name, copy in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + TIMING_ROUNDS):
        for name, copy in models.items():
            start = time.perf_counter()
            _training_step(copy, optimizers[name], chunk, copy.cell.initial_state(ROWS))
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(of[1:]) for name, of in times.items()}
    steps, threads = len(chunk.target), torch.get_num_threads()
    print(f"\nOne whole training step of {ROWS} rows x {steps} bytes, on {threads} thread(s):\n")
    for name, median in medians.items():
        ratio = "" if name == "anyrnn.scan" else f"   {median / medians['anyrnn.scan']:.1f}x anyrnn's time"
        print(f"  {name:<42}{median * 1e3:7.1f} ms{ratio}")
