"""One rank of test_distributed.py, under torchrun. It saves what it finds, and the test compares that with one process.

Every rank makes all the data from the same seeds, and takes its share.
"""

import contextlib
import datetime
import os
import re
import sys
import types
import warnings
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset

import anyrnn

INPUTS, HIDDEN, HISTORY, RANKS, LANES, CHUNK = 3, 5, 4, 3, 6, 7
BUDGET = "12KB"  # too little for the longest batch
OPTIONS = {
    "plain": {},
    "views": {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5},
    "unused": {"find_unused_parameters": True},
    "static": {"static_graph": True},
}
WAYS = [("fused", options) for options in OPTIONS] + [("reference", "plain")]
# Rounds of events, or chunks of lanes, that run on so many ranks. The state goes from each stage to the next.
STAGES = {3: range(3), 2: range(3, 6), 1: range(6, 8)}

manual = types.SimpleNamespace()
page = (Path(__file__).parent.parent / "docs" / "distributed.md").read_text()
exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), vars(manual))


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.start = nn.LSTMCell(INPUTS, HIDDEN), nn.Parameter(torch.randn(2, HIDDEN))

    def initial_state(self, n):
        return self.start[0].tanh().expand(n, -1), self.start[1].expand(n, -1)

    def forward(self, x, state):
        return self.lstm(x, state)


class Scanning(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.encode, self.cell, self.options = nn.Linear(INPUTS, INPUTS), Cell(), options

    def forward(self, x, state, flags):
        return anyrnn.scan(self.cell, self.encode(x), state, **flags, **self.options)[0]


class Remembering(nn.Module):
    def __init__(self, backend):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = anyrnn.Stateful(Cell(), history=HISTORY, backend=backend)
        self.register_buffer("broadcast", torch.zeros(1))

    def forward(self, x, chunk=False, **arguments):
        return self.rnn(x, **arguments) if chunk else self.rnn.step(x, **arguments)


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.read = nn.Linear(HIDDEN, HIDDEN)

    def forward(self, y, chunk):
        return self.read(y) * chunk["upstream"]


class Folding(nn.Module):
    def __init__(self, backend):
        super().__init__()
        torch.manual_seed(0)
        self.encode, self.cell, self.loss, self.backend = nn.Linear(INPUTS, INPUTS), Cell(), Loss(), backend

    def forward(self, chunks):
        return anyrnn.fold(self.cell, chunks, encode=self.encode, loss=self.loss, backend=self.backend)


def batch(number, rank):
    """Ranks differ in steps and rows. Some have none, and some have no use for the initial state."""
    torch.manual_seed(10 * number + rank)
    steps, rows = [(131, 3), (9, 5), (0, 2), (4, 0), (6, 1)][(number + rank) % 5]
    flags = {"lengths": torch.randint(steps // 2, steps + 1, (rows,)) * (number != 3 or rank != 1)}
    state = tuple(torch.randn(2, rows, HIDDEN))
    if number % 3 == rank:
        flags["starts"], state = torch.rand(steps, rows) < 0.2, None
    return torch.randn(steps, rows, INPUTS), state, flags, torch.randn(steps, rows, HIDDEN)


def events(number):
    """Round 1 has one key, so the other ranks have no events. After round 0 no key is new until round 4."""
    torch.manual_seed(number)
    users = torch.randint(1 if number == 1 else 9 if number < 4 else 13, (23,)).tolist()
    users = [*range(9), *users[9:]] if number == 0 else users
    starts = torch.rand(23) < (0.15 if number % 2 == 0 else 0)
    return torch.randn(23, INPUTS), [f"client {user}" for user in users], starts, torch.randn(23, HIDDEN)


def sequences(inputs=INPUTS, outputs=HIDDEN, scale=1):
    """Fewer than would keep all lanes busy, so a rank's last chunks are all padding."""
    torch.manual_seed(0)
    return [(torch.randn(n * scale, inputs), torch.randn(n * scale, outputs)) for n in (53, 9, 30, 2, 17, 25, 11, 6, 8)]


def stream(number, rank):
    """Unequal numbers of chunks. One rank has only an empty one."""
    torch.manual_seed(10 * number + rank)
    return [
        {
            "x": torch.randn(size, INPUTS),
            "keys": torch.randint(4, (size,)) * RANKS + rank,
            "starts": torch.rand(size) < 0.1,
            "upstream": torch.randn(size, HIDDEN),
        }
        for size in [(7, 1, 0, 12, 5), (9, 3), (0,)][(number + rank) % 3]
    ]


def volume_upstream(number):
    torch.manual_seed(number)
    return torch.randn(4 * RANKS, HIDDEN)


def summed_gradients(model, loss):
    (loss * distributed.get_world_size()).backward()
    grads = {name: weight.grad.clone() for name, weight in model.named_parameters()}
    model.zero_grad()
    return grads


def run_scan(rank, options, **scan_options):
    model = Scanning(**scan_options)
    parallel = DistributedDataParallel(model, **OPTIONS[options])
    for number in range(5):
        *arguments, upstream = batch(number, rank)
        yield summed_gradients(model, (parallel(*arguments) * upstream).sum())


def run_fold(rank, backend, options):
    model = Folding(backend)
    parallel = DistributedDataParallel(model, **OPTIONS[options])
    for number in range(3):
        result = parallel(iter(stream(number, rank)))
        volume = anyrnn.to_dense(result.keys, result.output, 4 * RANKS)
        yield summed_gradients(model, result.loss + (volume * volume_upstream(number)).sum())


def step_loss(parallel, number, rank, ranks):
    x, keys, starts, upstream = events(number)
    mine, keys = manual.own_events(torch.arange(len(x)), keys, rank, ranks)
    return (parallel(x[mine], keys=keys, starts=starts[mine]) * upstream[mine]).sum()


def run_events(model, rank, ranks, options):
    parallel = DistributedDataParallel(model, **OPTIONS[options])
    for number in STAGES[ranks]:
        yield summed_gradients(model, step_loss(parallel, number, rank, ranks))


def run_together(rank, connected):
    """Three rounds for one reduction: in one graph, or accumulated."""
    model = Remembering("fused")
    parallel = DistributedDataParallel(model)
    if connected:
        with model.rnn.connected():
            return summed_gradients(model, sum(step_loss(parallel, number, rank, RANKS) for number in range(3)))
    with parallel.no_sync():
        for number in range(2):
            (step_loss(parallel, number, rank, RANKS) * RANKS).backward()
    return summed_gradients(model, step_loss(parallel, 2, rank, RANKS))


def run_lanes(model, rank, ranks):
    parallel = DistributedDataParallel(model)
    lanes = anyrnn.data.Lanes(sequences(), LANES // ranks, CHUNK, shuffle=True)
    lanes.set_epoch(1)
    assert len(lanes) == 8
    for chunk in DataLoader(Subset(lanes, STAGES[ranks]), batch_size=None, num_workers=int(ranks == 2)):
        y = parallel(chunk.x[0], chunk=True, keys=range(rank, LANES, ranks), mask=chunk.mask, starts=chunk.starts)
        yield summed_gradients(model, (y * chunk.x[1]).sum())


def refusal_of_a_sampler():
    try:
        DistributedSampler(anyrnn.data.Lanes(sequences(), 2, CHUNK), shuffle=False)
    except ValueError as error:
        return str(error)


def refusals_of_wrapped_parts():
    model, x = Folding("auto"), torch.randn(4, 2, INPUTS)
    cell, encode, loss = map(DistributedDataParallel, (model.cell, model.encode, model.loss))
    for call in (
        lambda: anyrnn.scan(cell, x),
        lambda: anyrnn.scan(nn.DataParallel(model.cell), x),
        lambda: anyrnn.Stateful(cell),
        lambda: anyrnn.fold(cell, stream(0, 0)),
        lambda: anyrnn.fold(model.cell, stream(0, 0), encode=encode),
        lambda: anyrnn.fold(model.cell, stream(0, 0), loss=loss),
    ):
        try:
            call()
        except TypeError as error:
            yield str(error)


def run_manual(rank):
    torch.manual_seed(rank)  # DDP gives all the weights of rank 0
    manual.train(model := manual.Model(), sequences(8, 1, scale=4), LANES)
    return model.state_dict()


@contextlib.contextmanager
def resumed(model, prefix, rank, ranks, owner=manual.owner):
    """From the shards of the stage before, which had one rank more."""
    if ranks < RANKS:
        manual.resume(model.rnn, [f"{prefix} {old} of {ranks + 1}" for old in range(ranks + 1)], rank, ranks, owner)
    yield model
    model.rnn.save(f"{prefix} {rank} of {ranks}")


def run_stage(folder, rank, ranks):
    found = {"sampler": refusal_of_a_sampler()}
    for backend, options in WAYS:
        with resumed(Remembering(backend), folder / f"{backend} {options}", rank, ranks) as model:
            found["events", backend, options] = list(run_events(model, rank, ranks, options))
            found["keys"] = model.rnn.keys()
    with resumed(Remembering("fused"), folder / "lanes", rank, ranks, lambda key, ranks: key % ranks) as model:
        found["lanes"] = list(run_lanes(model, rank, ranks))
    if ranks == RANKS:
        for backend, options in WAYS:
            found["scan", backend, options] = list(run_scan(rank, options, backend=backend))
            found["fold", backend, options] = list(run_fold(rank, backend, options))
        found["scan", "bounded", "plain"] = list(run_scan(rank, "plain", backend="fused", memory=BUDGET))
        found["connected"], found["accumulated"] = run_together(rank, True), run_together(rank, False)
        found["manual"] = run_manual(rank)
        found["wrapped"] = list(refusals_of_wrapped_parts())
    return found


def main(folder):
    warnings.filterwarnings("error", "anyrnn")
    rank, timeout = int(os.environ["RANK"]), datetime.timedelta(seconds=180)
    for ranks in STAGES:
        if rank < ranks:
            distributed.init_process_group("gloo", f"file://{folder}/meeting-{ranks}", timeout, ranks, rank)
            torch.save(run_stage(folder, rank, ranks), folder / f"found {rank} of {ranks}")
            distributed.barrier()
            distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
