"""A Stateful in a DataLoader worker stores only where the worker is meant to keep the state to itself."""

import pytest
import torch
from oracle import assert_close
from torch import nn
from torch.utils.data import DataLoader, Dataset

import anyrnn

X = torch.linspace(-1, 1, 6).view(2, 3)


def refuses(call):
    try:
        call()
    except RuntimeError as error:
        return "worker's copy" in str(error)
    return False


class Served(Dataset):
    def __init__(self, path):
        self.rnn, self.path = anyrnn.Stateful(anyrnn.freeze(nn.GRUCell(3, 5))), path
        for _ in range(5):
            self.rnn.step(X)
        assert self.rnn._calls.step_servers
        self.rnn.save(path)

    def __len__(self):
        return 1

    def writes(self, rnn):
        state, snapshot = self.rnn.state([0, 1]), self.snapshot
        return [
            lambda: rnn.step(X),
            lambda: rnn(X[None]),
            lambda: rnn.set_state([0, 1], state),
            lambda: rnn.detach(),
            lambda: rnn.forget([0]),
            lambda: rnn.forget_idle(0),
            lambda: rnn.load(self.path),
            lambda: rnn.restore(snapshot),
            lambda: rnn.clear(),
        ]

    def __getitem__(self, _):
        rnn, self.snapshot = self.rnn, self.rnn.snapshot()
        refused = list(map(refuses, self.writes(rnn)))
        own = anyrnn.Stateful(rnn.cell)
        for write in self.writes(own):
            write()
        with rnn.scratch():
            for write in self.writes(rnn):
                write()
            from_scratch = [rnn.step(X) for _ in range(5)][-1]
        refused += map(refuses, self.writes(rnn))
        return refused, rnn.state(), rnn.step(X, update=False), from_scratch, [own.step(X) for _ in range(5)][-1]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_workers_copy_refuses_to_store(context, tmp_path):
    data = Served(tmp_path / "state")
    loader = DataLoader(data, None, num_workers=1, multiprocessing_context=context, persistent_workers=True)
    for refused, state, peeked, from_scratch, own in [*loader, *loader]:
        assert refused == [True] * 18
        assert torch.equal(state, data.rnn.state())
        assert_close(peeked, data.rnn.step(X, update=False))
        assert_close(from_scratch, state)
        assert_close(own, state)
    assert not any(map(refuses, [lambda: data.rnn.step(X), data.rnn.clear]))


def test_the_parents_scratch_table_is_a_copy_too():
    rnn = anyrnn.Stateful(anyrnn.freeze(nn.GRUCell(3, 5)))
    with rnn.scratch():
        for _ in range(5):
            rnn.step(X)
        loader = DataLoader([X], None, num_workers=1, collate_fn=rnn.step, multiprocessing_context="fork")
        with pytest.raises(RuntimeError, match="worker's copy"):
            list(loader)
