"""Each limit of docs/limits.md that no other test holds: just inside it, and just past it."""

import pytest
import torch
from cells import Elman
from oracle import compare, python
from torch import nn

import anyrnn
from anyrnn._state import file as state_file

X = torch.randn(3, 2, 3)


def with_literal(size):
    return Elman(shape=lambda z: z * torch.tensor([0.5] * size)[-1])


@pytest.mark.parametrize(
    ("make", "inside", "past", "reason"),
    [
        (with_literal, 4096, 4097, "large constant.*register it as a buffer"),
    ],
)
def test_a_cell_past_a_limit_runs_in_the_loop(make, inside, past, reason):
    compare(make(inside), X)
    with pytest.raises(anyrnn.NotFusable, match=reason):
        anyrnn.scan(make(past), X, backend="fused")
    with pytest.warns(UserWarning, match=reason):
        compare(make(past), X, backend="auto")


class Wide(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width))

    def initial_state(self, n):
        return self.gain.new_zeros(n, len(self.gain))

    def forward(self, x, h):
        return (h * self.gain + x[:, :1]).tanh()


class Coupled(Wide):
    def forward(self, x, h):
        return super().forward(x, h - h.mean(1, keepdim=True) / 2)


@pytest.mark.parametrize("cell_type", [Wide, Coupled])
def test_a_state_of_megabytes_fuses(cell_type):
    compare(cell_type(2_100_001), X)


def test_state_with_too_many_tensors_for_a_header_is_not_saved(tmp_path, monkeypatch):
    rnn, path = anyrnn.Stateful(nn.Identity()), tmp_path / "state"
    rnn.set_state([1], [torch.ones(1, 1)] * 5)
    monkeypatch.setattr(state_file, "MAX_HEADER_BYTES", 2000)
    rnn.save(path)
    rnn.clear()
    rnn.set_state([1], [torch.ones(1, 1)] * 10)
    with pytest.raises(ValueError, match="too many tensors for a file's header"):
        rnn.save(path)
    rnn.clear()
    rnn.load(path)
    assert len(rnn.state()) == 5


def test_what_nests_too_deep_to_be_loaded_is_never_stored():
    rnn, deepest = anyrnn.Stateful(nn.Identity()), torch.ones(1, 1)
    for _ in range(32):
        deepest = [deepest]
    with pytest.raises(ValueError, match="state may nest at most 32 deep"):
        rnn.set_state([1], [[deepest]])
    rnn.set_state([1], deepest)
    rnn.restore(rnn.snapshot())


@pytest.mark.parametrize(("batch_size", "chunk_length"), [(2**20 + 1, 1), (2**10, 2**20 + 1)])
def test_lanes_refuses_chunks_that_would_fill_memory(batch_size, chunk_length):
    with pytest.raises(ValueError, match="batch_size may be at most 1,048,576"):
        anyrnn.data.Lanes([torch.ones(3)], batch_size, chunk_length)


@pytest.mark.parametrize("layer", ["nn.Embedding(250_000, 64)", "nn.Linear(64, 250_000)"])
def test_the_first_call_takes_little_more_memory_than_the_loop(layer):
    printed = python(f"""
        import measure, oracle, torch, anyrnn
        from torch import nn

        def run(loop, layer):
            gru = nn.GRUCell(64, 64)
            if isinstance(layer, nn.Embedding):
                cell, x = lambda x, h: gru(layer(x), h), torch.randint(9, (5, 4))
            else:
                cell, x = lambda x, h: gru(x, h) + layer(h)[:, :64], torch.randn(5, 4, 64)
            loop(cell, x, torch.zeros(4, 64))[0].sum().backward()
            layer.zero_grad()

        run(anyrnn.scan, nn.Embedding(9, 64))
        layer = {layer}
        print(*(measure.peak_during(lambda: run(loop, layer)) for loop in (oracle.by_hand, anyrnn.scan)))
    """)
    by_hand, ours = map(int, printed.split())
    assert ours < 2 * by_hand + 100e6
