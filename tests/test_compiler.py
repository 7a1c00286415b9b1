"""The parts that work without a cell: view arithmetic and plans. And what the partition decides."""

import itertools
import math

import numpy as np
import torch
from cells import Elman, LayerNormLSTM, Sliced
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import plan
from anyrnn._compiler.views import Strides


def positions(layout):
    indices = itertools.product(*map(range, layout.shape))
    return [layout.offset + sum(i * stride for i, stride in zip(index, layout.strides)) for index in indices]


dimensions = st.lists(st.tuples(st.integers(2, 4), st.integers(0, 8)), max_size=3)
layouts = st.builds(
    lambda dims, offset: Strides(tuple(d[0] for d in dims), tuple(d[1] for d in dims), offset),
    dimensions,
    st.integers(0, 5),
)


@settings(max_examples=1500)
@given(layouts, layouts)
def test_a_view_of_a_view(outer, inner):
    assert positions(inner.merged()) == positions(inner)
    if outer.end <= math.prod(inner.shape) and (composed := outer.through(inner)):
        assert positions(composed) == [positions(inner)[position] for position in positions(outer)]


@settings(max_examples=300)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=20).filter(any), st.integers(1, 5))
def test_a_plan_gives_each_step_to_one_worker_in_order(counts, workers):
    whole = plan._whole_rows(np.array(counts), sum(counts), workers)
    shared = plan._hand_over(whole, workers)
    for pieces in filter(None, [whole, shared]):
        done = dict.fromkeys(range(len(counts)), 0)
        assert set(pieces.rows.tolist()) == done.keys()
        for row, count, before, after in zip(*pieces[:4]):
            assert (before, after) == (done[row], counts[row] - before - count)
            done[row] += count
        assert list(done.values()) == counts
        for start, stop in itertools.pairwise(pieces.run_bounds):
            assert (np.diff(pieces.counts[start:stop]) <= 0).all()
    if shared:
        for phase in np.split(shared.rows, [shared.run_bounds[workers]]):
            assert len(set(phase)) == len(phase)


def test_nine_rows_are_shared_evenly_by_two_workers():
    lengths = np.full(9, 128)
    assert plan.WorkSplit(lengths, lengths, 2, 1).phases == 2
    assert np.diff(plan._token_bounds(plan._hand_over(plan._whole_rows(lengths, 9 * 128, 2), 2))).tolist() == [288] * 4


def ops(cell, stage):
    stages = anyrnn.explain(cell, torch.randn(3, 2, 7, requires_grad=True)).stages
    return [line.split(" = ")[1].split("(")[0] for title, lines in stages.items() if stage in title for line in lines]


def test_only_the_recurrent_products_are_in_the_loops():
    cell = LayerNormLSTM(7, 19)
    stages = ["forward, before", "forward, in the loop", "backward, in the loop", "backward, after"]
    assert [ops(cell, stage).count("matmul") for stage in stages] == [1, 1, 1, 1]
    assert ops(cell, "backward, after").count("outer") == 2


def test_a_read_out_runs_after_the_loop():
    class Reading(Elman):
        def forward(self, x, h):
            h = super().forward(x, h)
            return h @ self.from_x.weight, h

    assert "matmul" in ops(Reading(7), "forward, after")
    assert "matmul" in ops(Reading(7), "backward, before")


def test_the_gradients_of_slices_are_joined_and_not_padded():
    assert "const" not in ops(Sliced(7, 19), "backward, in the loop")


def test_cheap_values_are_not_kept():
    x = torch.randn(3, 2, 7)
    # An LSTM needs h, c, four gates and tanh(c); a GRU h, three gates and a third of one product.
    assert anyrnn.explain(nn.LSTMCell(7, 16), x).bytes_per_step == 7 * 16 * 4 + 8
    assert anyrnn.explain(nn.GRUCell(7, 16), x).bytes_per_step == 5 * 16 * 4 + 8
