"""A context's length is a run-time size: one trace and one kernel serve all."""

import math

import pytest
import torch
import torch.nn.functional as F
from decoders import ATTENTIONS, ROWS, Decoder, additive, source
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, compare, random_flags
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import schedule
from anyrnn._compiler.sizes import Extents, Undecided, polynomial

X, H = torch.randn(6, ROWS, 3), torch.randn(ROWS, 18)


def read(scores, memory):
    return (scores.softmax(1)[:, :, None] * memory).sum(1)


def scores_of(h, memory):
    return (memory @ h[:, :, None])[:, :, 0] / 4


def by_position(m, h, memory, mask):
    places = torch.arange(memory.shape[1])
    near = -((places - h[:, :1].sigmoid() * memory.size(1)) ** 2) / memory.shape[1] ** 1.5
    return read(near.masked_fill(places >= mask.sum(1, keepdim=True), -1e9), memory)


def heads_by_view(m, h, memory, mask):
    rows, length, _ = memory.shape
    keys = m.keys(memory.view(rows * length, 18)).view(rows, length, 3, 6).permute(0, 2, 3, 1)
    weights = (h.view(rows, 3, 1, 6) @ keys / math.sqrt(length)).softmax(-1)
    return (weights @ memory.view(rows, length, 3, 6).transpose(1, 2)).flatten(1)


def with_a_sentinel(m, h, memory, mask):
    longer = torch.cat([memory, h[:, None]], 1)
    return read(scores_of(h, longer), longer)


ANY_LENGTH = {name: attend for name, attend in ATTENTIONS.items() if name != "hard"} | {
    "by position": by_position,
    "heads by view": heads_by_view,
    "a sentinel": with_a_sentinel,
    "the best": lambda m, h, memory, mask: memory[torch.arange(len(h)), scores_of(h, memory).argmax(1)] * h,
    "monotonic": lambda m, h, memory, mask: read(scores_of(h, memory).sigmoid().cumsum(1) / -9, memory),
    "both ends": lambda m, h, memory, mask: memory[:, -1] * h + memory[:, 0],
    "a product in the loop": lambda m, h, memory, mask: m.keys(memory * h[:, None]).tanh().amax(1),
}


@pytest.mark.parametrize("name", ANY_LENGTH)
@pytest.mark.sampled
def test_one_trace_serves_all_lengths(name, captures):
    cell = Decoder(ANY_LENGTH[name])
    for length in (15, 18, 70, 3):
        compare(cell, X, H, context=source(length), floor=0.1, **random_flags(6, ROWS))
    assert len(captures) == 1
    compare(cell, X, H, context=source(1), floor=0.1)


def test_a_first_length_that_equals_the_width_and_one_beyond_the_traces(captures):
    cell = Decoder(additive)
    for length in (18, 17, 700):
        compare(cell, X, H, context=source(length), floor=0.1)
    assert len(captures) == 1


CUT = {
    "the first ten": lambda memory: memory[:, :10],
    "the last ten": lambda memory: memory[:, -10:],
    "at most 300": lambda memory: memory[:, :300],
    "every other": lambda memory: memory[:, ::2],
    "the second half": lambda memory: memory[:, memory.shape[1] // 2 :],
    "rolled": lambda memory: memory.roll(5, 1).cumsum(1) / 9,
    "by a Python branch": lambda memory: memory * (2 if memory.shape[1] > 12 else 1),
    "spread": lambda memory: memory / (memory.var(1, keepdim=True) + 1),
}


@pytest.mark.parametrize("name", CUT)
def test_what_holds_only_for_some_lengths(name):
    cell = Decoder(lambda m, h, memory, mask: read(scores_of(h, CUT[name](memory)), CUT[name](memory)))
    for length in (15, 14, 4, 310):
        compare(cell, X[:3], H, context=source(length), floor=0.1, tolerance=3e-5)


class Covering(nn.Module):
    """Its state and its output are as long as the source, and it has a second source."""

    returns_output = True

    def __init__(self, dropout=0.0):
        super().__init__()
        self.near, self.gru, self.dropout = nn.Conv1d(1, 7, 5, padding=2), nn.GRUCell(3 + 7, 7), dropout

    def forward(self, x, state, context):
        (h, covered), (memory, other) = state, context
        energies = (self.near(covered[:, None]).transpose(1, 2) + memory + h[:, None]).tanh().sum(2)
        weights = F.dropout(energies.softmax(1), self.dropout)
        both = torch.cat([memory * weights[:, :, None], other], 1)
        return weights, (self.gru(torch.cat([x, both.mean(1)], 1), h), covered + weights)


def covering(first, second):
    state = torch.randn(ROWS, 7), torch.rand(ROWS, first)
    return state, (torch.randn(ROWS, first, 7), torch.randn(ROWS, second, 7))


@pytest.mark.parametrize("backend", ["fused", "staged"])
def test_a_state_as_long_as_the_source_and_two_sources(backend, captures):
    cell, x = Covering(), torch.randn(140, ROWS, 3)
    for lengths, options in (((9, 9), {}), ((21, 4), {"reverse": True}), ((5, 33), {"memory": "600kB"})):
        state, context = covering(*lengths)
        compare(cell, x, state, context=context, backend=backend, tolerance=1e-4, **random_flags(140, ROWS), **options)
    assert len(captures) == 1


def test_noise_as_long_as_the_source(captures):
    cell = Covering(dropout=0.3)
    for lengths in ((9, 5), (20, 6)):
        (state, context), results = covering(*lengths), []
        for backend in ("fused", "reference"):
            torch.manual_seed(1)
            y, (h, _) = anyrnn.scan(cell, X, state, context=context, backend=backend)
            results.append([y, *torch.autograd.grad(h.square().sum(), cell.parameters())])
        for ours, theirs in zip(*results):
            assert_close(ours, theirs)
    assert len(captures) == 1


def test_without_kernels_the_second_length_is_the_last_to_be_traced(captures):
    cell = Decoder(additive).double()
    for length in (15, 7, 30, 2):
        memory, mask = source(length)
        compare(cell, X.double(), H.double(), context=(memory.double(), mask), backend="auto", tolerance=1e-12)
    assert len(captures) == 2


def test_a_long_context_takes_fewer_rows_at_once(monkeypatch, captures):
    monkeypatch.setattr(schedule, "MAX_SCRATCH_BYTES", 20_000)
    cell = Decoder(ANY_LENGTH["a sentinel"])
    for length in (9, 200):
        compare(cell, X, H, context=source(length), floor=0.1)


def test_frozen_and_under_autocast(captures):
    cell = Decoder(by_position)
    frozen = anyrnn.freeze(cell)
    for length in (15, 6, 15):
        context = source(length)
        expected = anyrnn.scan(cell, X, H, context=context, backend="reference")[0]
        assert_close(anyrnn.scan(frozen, X, H, context=context, backend="fused")[0], expected)
        with torch.autocast("cpu"):
            assert_close(anyrnn.scan(cell, X, H, context=context, backend="fused")[0], expected, tolerance=2e-2)
    assert len(captures) == 2


def test_a_frozen_cell_follows_a_float_that_is_made_from_the_length():
    cell = Decoder(heads_by_view)
    frozen = anyrnn.freeze(cell)
    for context in map(source, (50, 7)):
        expected = anyrnn.scan(cell, X, H, context=context, backend="reference")[0]
        assert_close(anyrnn.scan(frozen, X, H, context=context, backend="fused")[0], expected)


def test_an_index_is_checked_against_the_length_of_the_call():
    def step(x, h, context):
        return h + context.gather(1, x[:, None, None].expand(-1, 1, 2))[:, 0]

    x = torch.tensor([[0, 1], [6, 2]])
    anyrnn.scan(step, x, torch.zeros(2, 2), context=torch.randn(2, 9, 2), backend="fused")
    with pytest.raises(IndexError, match="out of range"):
        anyrnn.scan(step, x, torch.zeros(2, 2), context=torch.randn(2, 6, 2), backend="fused")


SIZES = st.dictionaries(st.sampled_from([(), (0,), (1,), (0, 1), (0, 0)]), st.integers(-6, 12), max_size=3)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(SIZES.map(polynomial), SIZES.map(polynomial), st.tuples(st.integers(2, 20), st.integers(2, 20)))
def test_what_is_decided_of_sizes_holds_for_all_extents(left, right, values):
    at = Extents(values)
    assert at(left * right - left) == at(left) * at(right) - at(left)
    try:
        assert (left < right) == (at(left) < at(right))
        if right > 0:
            assert at.shape(divmod(left, right)) == divmod(at(left), at(right))
    except Undecided:
        pass
