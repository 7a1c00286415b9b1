"""data.Lanes."""

import copy
import multiprocessing
import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, python, tensors
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler, RandomSampler, Subset

import anyrnn
from anyrnn.data import Lanes


def numbered(lengths):
    """Step t of sequence i is 1000 i + t + 1."""
    return [1000 * i + torch.arange(1, length + 1) for i, length in enumerate(lengths)]


def joined(chunks):
    return [torch.cat(parts) for parts in zip(*[tensors(chunk) for chunk in chunks])]


def assert_every_step_once_in_order(chunks, lengths, split=False):
    x, mask, starts = joined(chunks)
    assert sorted(x[mask].tolist()) == torch.cat(numbered(lengths)).tolist()
    assert not x[~mask].any()
    assert (mask[1:] <= mask[:-1]).all()
    first = x % 1000 == 1
    assert torch.equal(starts[1:], first[1:])
    assert torch.equal(starts[0], mask[0])
    assert split or torch.equal(first[0], mask[0])
    assert (x[1:] == x[:-1] + 1)[mask[1:] & ~starts[1:]].all()
    assert not split or mask.sum(0).max() - mask.sum(0).min() <= 1


@settings(max_examples=150)
@given(
    lengths=st.lists(st.integers(0, 30), max_size=12).filter(any),
    rows=st.integers(1, 7),
    steps=st.integers(1, 11),
    split=st.booleans(),
    shuffle=st.booleans(),
)
def test_every_step_comes_once(lengths, rows, steps, split, shuffle):
    lanes = Lanes(numbered(lengths), rows, steps, split=split, shuffle=shuffle)
    count = len(lanes)
    for epoch in range(3):
        lanes.set_epoch(epoch)
        chunks = list(lanes)
        assert len(chunks) == len(lanes) == count
        assert all(chunk.x.shape == (steps, rows) and chunk.mask.any() for chunk in chunks)
        assert_every_step_once_in_order(chunks, lengths, split)


LENGTHS = [(7 * i) % 23 for i in range(1500)]


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_workers_keep_the_order_and_see_the_epoch(context):
    lanes = Lanes(numbered(LENGTHS), 8, 200, shuffle=True, seed=3)
    options = {"num_workers": 2, "multiprocessing_context": context, "persistent_workers": True} if context else {}
    loader, epochs = DataLoader(lanes, batch_size=None, **options), []
    for epoch in range(2):
        lanes.set_epoch(epoch)
        epochs.append(list(loader))
        assert_every_step_once_in_order(epochs[-1], LENGTHS)
        assert all(map(torch.equal, joined(epochs[-1]), joined(lanes)))
    assert not torch.equal(epochs[0][0].x, epochs[1][0].x)


def test_resuming_is_an_index():
    lanes = Lanes(numbered(LENGTHS[:50]), 4, 10, shuffle=True)
    lanes.set_epoch(5)
    for twin in (copy.deepcopy(lanes), pickle.loads(pickle.dumps(lanes))):
        rest = DataLoader(Subset(twin, range(3, len(twin))), batch_size=None)
        assert all(map(torch.equal, joined(rest), joined(list(lanes)[3:])))
    assert not torch.equal(Lanes(numbered(LENGTHS[:50]), 4, 10, shuffle=True, seed=5)[0].x, lanes[0].x)


class Wrapper(Dataset):
    def __init__(self, lanes, per_item=1):
        self.lanes, self.per_item = lanes, per_item

    def __len__(self):
        return len(self.lanes) // self.per_item

    def __getitem__(self, index):
        return [self.lanes[index * self.per_item + at] for at in reversed(range(self.per_item))]


def eleven_chunks():
    return Lanes(numbered([33, 20, 9]), 2, 3)


def test_a_sampler_that_shuffles_is_refused_before_any_chunk():
    lanes = eleven_chunks()
    for dataset in (lanes, Wrapper(lanes)):
        with pytest.raises(ValueError, match="pass shuffle=True to Lanes itself"):
            DataLoader(dataset, batch_size=None, shuffle=True, num_workers=2)
        with pytest.raises(ValueError, match="RandomSampler"):
            RandomSampler(dataset, replacement=True)
        for ranks, shuffle in ((1, True), (2, False)):
            with pytest.raises(ValueError, match="use_distributed_sampler=False"):
                DistributedSampler(dataset, ranks, 0, shuffle)


@pytest.mark.parametrize("workers", [0, 2])
def test_any_other_order_is_refused_when_it_shows(workers):
    lanes = eleven_chunks()
    rest = Subset(lanes, range(1, 11))
    for dataset, options in (
        (rest, {"shuffle": True}),
        (rest, {"sampler": DistributedSampler(rest, 2, 0, shuffle=False)}),
        (lanes, {"sampler": range(10, -1, -1)}),
        (Subset(lanes, [0, 1, 2, 3, 6, 7]), {}),
    ):
        with pytest.raises(ValueError, match=r"asked for chunk \d+ after chunk"):
            list(DataLoader(dataset, batch_size=None, num_workers=workers, **options))


@pytest.mark.parametrize("workers", [0, 2])
def test_orders_that_carry_state_rightly_are_taken(workers):
    lanes = eleven_chunks()
    firsts = [int(lanes[at].x[0, 0]) for at in range(11)]
    for dataset, sampler, expected in (
        (lanes, range(4, 9), firsts[4:9]),
        (lanes, DistributedSampler(lanes, 1, 0, shuffle=False), firsts),
        (ConcatDataset([lanes, lanes]), None, firsts * 2),
    ):
        loader = DataLoader(dataset, None, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)
        next(iter(loader))  # as a sanity check does
        for _ in range(2):
            assert [int(chunk.x[0, 0]) for chunk in loader if lanes[7]] == expected
    assert len(list(DataLoader(Wrapper(lanes, 2), None, num_workers=workers))) == 5
    assert all(torch.equal(a.x, b.x) for a, b in zip(DataLoader(lanes, None), DataLoader(lanes, None)))


class Pair(NamedTuple):
    signal: object
    label: object


def test_targets_travel_along_and_each_sequence_runs_as_if_alone():
    cell, signals = nn.GRUCell(3, 5), [torch.randn(length, 3) for length in (9, 2, 14, 5, 1)]
    with torch.no_grad():
        alone = [anyrnn.scan(cell, signal[:, None])[0][:, 0] for signal in signals]
    sequences = [{"pair": Pair(x.numpy().astype(">f4"), y), "text": bytes(len(x))} for x, y in zip(signals, alone)]
    rnn = anyrnn.Stateful(cell)
    for chunk in 2 * list(DataLoader(Lanes(sequences, 2, 4), batch_size=None)):
        assert_close(rnn(chunk.x["pair"].signal, mask=chunk.mask, starts=chunk.starts), chunk.x["pair"].label)
        assert chunk.x["text"].dtype is torch.uint8


def test_with_lengths_sequences_are_read_lazily_and_by_slice():
    reads = []

    class OnDisk:
        def __getitem__(self, steps):
            reads.append((steps.start, steps.stop))
            return {"t": np.arange(steps.start, steps.stop)}

    lanes = Lanes([OnDisk()], 2, 3, lengths=[10**12], split=True)
    assert (len(lanes), reads) == (10**12 // 6 + 1, [])
    assert lanes[1].x["t"][0].tolist() == [3, 5 * 10**11 + 3]
    assert reads == [(3, 6), (5 * 10**11 + 3, 5 * 10**11 + 6)]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_memory_map_larger_than_ram(tmp_path, context):
    steps = 1 << 35  # 256 GB, none of it on the disk
    data = np.memmap(tmp_path / "sparse", np.int32, "w+", offset=64, shape=(steps, 2))
    data[steps // 2 + 4] = 7, 9
    data.flush()
    lanes = Lanes([(data[:, 0], np.asarray(data)[:, 1])], 2, 3, split=True)
    loader = DataLoader(Subset(lanes, [0, 1]), batch_size=None, num_workers=2, multiprocessing_context=context)
    assert [[part[1, 1].item() for part in chunk.x] for chunk in loader] == [[0, 0], [7, 9]]
    (tmp_path / "sparse").unlink()


def test_ranks_get_their_own_lanes(tmp_path):
    python(f"""
        import os, torch
        from torch import distributed
        from test_lanes import Lanes, numbered
        lanes = Lanes(numbered([40, 3, 7, 5, 9]), 2, 4, shuffle=True)
        child = os.fork()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", "file://{tmp_path}/meet", rank=int(not child), world_size=2)
        torch.save(list(map(tuple, lanes)), f"{tmp_path}/{{distributed.get_rank()}}")
        distributed.barrier()
        assert os.waitpid(child, 0)[1] == 0 if child else os._exit(0)
    """)
    ranks = zip(torch.load(tmp_path / "0"), torch.load(tmp_path / "1"), strict=True)
    assert_every_step_once_in_order([[torch.cat(parts, 1) for parts in zip(*pair)] for pair in ranks], [40, 3, 7, 5, 9])


@pytest.mark.parametrize("options", [{}, {"batch_size": 2, "num_workers": 1}])
def test_leaving_out_batch_size_none(options):
    with pytest.raises(TypeError, match=r"write DataLoader\(lanes, batch_size=None\)"):
        next(iter(DataLoader(Lanes(numbered([5, 5]), 2, 2), **options)))


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        (torch.arange(9), {}, "put a single sequence in a list"),
        ({"x": torch.ones(3)}, {}, "sequences must be a list"),
        ([(torch.ones(3), torch.ones(4))], {}, r"parts of sequences\[0\] must be equally long"),
        ([[torch.ones(3), torch.ones(3)]], {}, "list of arrays"),
        (["text"], {}, r"sequences\[0\] must hold numbers"),
        ([torch.ones(3), torch.ones(3).long()], {}, r"same parts, features and dtypes.*sequences\[1\]"),
        ([torch.ones(3)], {"lengths": [4]}, "should have 4 steps"),
        ([torch.ones(3)], {"lengths": [3, 3]}, r"lengths must have shape \[1\]"),
        ([torch.ones(3)], {"lengths": [-1]}, "lengths must be 0 or more"),
        ([torch.ones(3)], {"batch_size": 0}, "batch_size must be 1 or more"),
        ([torch.ones(3)], {"chunk_length": 2.0}, "chunk_length must be an integer"),
    ],
)
def test_bad_arguments(sequences, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(Lanes(sequences, **{"batch_size": 2, "chunk_length": 2} | options))


def test_another_process_has_its_own_epoch():
    lanes = Lanes(pd.Series(numbered(LENGTHS[:50]), index=range(100, 150)), 4, 10, shuffle=True)
    before = lanes[0].x
    process = multiprocessing.get_context("fork").Process(target=lanes.set_epoch, args=(1,))
    process.start()
    process.join()
    assert process.exitcode == 0
    assert torch.equal(lanes[0].x, before)
