"""scan gives what the float64 loop over each row gives."""

import numpy as np
import pytest
import torch
from cells import Elman, LayerNormLSTM, Nested, Sliced, Spiking, sequence
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import BACKENDS, assert_close, compare, each, random_flags, scan, tensors
from torch import nn

import anyrnn

CELLS = [nn.LSTMCell, nn.GRUCell, nn.RNNCell, LayerNormLSTM, Nested, Spiking, Sliced]
backends = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize("hidden", [1, 19, 67])
@pytest.mark.parametrize("cell_type", CELLS)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.sampled
def test_cells_at_any_width(cell_type, hidden, backend):
    cell = cell_type(7, hidden)
    if cell_type is LayerNormLSTM and hidden == 1:
        # Normalising one or four numbers multiplies rounding by up to eps ** -0.5, in torch as well.
        for norm in (cell.norm_x, cell.norm_h, cell.norm_c):
            norm.eps = 1.0
    x, flags = sequence(cell, 9, 5, 7), random_flags(9, 5)
    compare(cell, x, backend=backend)
    compare(cell, x, backend=backend, reverse=True, **flags)


def restride(tensor, how):
    """The same values, laid out otherwise."""
    if how == "transposed":
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    if how == "gapped":
        wide = tensor.new_zeros([2 * size + 1 for size in tensor.shape])
        return wide[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)
    if how == "cropped":
        wide = tensor.new_zeros([size + 2 for size in tensor.shape])
        return wide[(slice(1, -1),) * tensor.dim()].copy_(tensor)
    return tensor


@backends
@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**16),
    design=st.sampled_from([(nn.LSTMCell, 19), (nn.GRUCell, 1), (Nested, 19), (Sliced, 67)]),
    steps=st.integers(1, 9),
    rows=st.integers(1, 14),
    used=st.sets(st.sampled_from(["lengths", "mask", "starts", "detach"])),
    strides=st.sampled_from(["dense", "transposed", "gapped", "cropped"]),
    reverse=st.booleans(),
    batch_first=st.booleans(),
    with_state=st.booleans(),
)
def test_any_shapes_strides_and_flags(
    backend, left_out, seed, design, steps, rows, used, strides, reverse, batch_first, with_state
):
    if left_out(backend):
        return
    torch.manual_seed(seed)
    cell = design[0](7, design[1])
    flags = {name: restride(value, strides) for name, value in random_flags(steps, rows).items() if name in used}
    x = sequence(cell, steps, rows, 7)
    state = None
    if with_state:
        state = anyrnn.scan(cell, x, backend="reference")[1]
        state = each(lambda leaf: restride(leaf.detach(), strides), state)
    taken = (torch.arange(steps)[:, None] < flags.get("lengths", steps)) & flags.get(
        "mask", torch.ones(steps, rows, dtype=bool)
    )
    tensors(x)[0][~taken] = torch.nan
    x = each(lambda leaf: restride(leaf, strides), x)
    compare(cell, x, state, backend=backend, reverse=reverse, batch_first=batch_first, floor=0.1, **flags)


@pytest.mark.parametrize(("steps", "rows"), [(700, 1), (3, 211), (40, 101), (150, 13)])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_many_blocks_tiles_and_workers(steps, rows, threads, thread_count):
    thread_count(threads)
    compare(nn.GRUCell(7, 19), torch.randn(steps, rows, 7), **random_flags(steps, rows))


@backends
@pytest.mark.parametrize(("steps", "rows", "lengths"), [(0, 3, None), (4, 0, None), (0, 0, []), (4, 3, [0, 0, 0])])
@pytest.mark.parametrize("batch_first", [False, True])
def test_calls_without_steps(backend, steps, rows, lengths, batch_first):
    cell = nn.LSTMCell(7, 19)
    leading = (rows, steps) if batch_first else (steps, rows)
    x = torch.full((*leading, 7), torch.nan, requires_grad=True)
    state = tuple(torch.randn(rows, 19, requires_grad=True) for _ in range(2))
    y, final = scan(cell, x, state, lengths=lengths, batch_first=batch_first, backend=backend)
    assert torch.equal(y, torch.zeros(*leading, 19))
    assert all(torch.equal(new, old) and new is not old for new, old in zip(final, state))
    (y.sum() + 2 * final[1].sum()).backward()
    assert torch.equal(state[1].grad, torch.full((rows, 19), 2.0))
    assert not any(leaf.grad.any() for leaf in (x, *cell.parameters()))


@backends
def test_nan_in_the_old_state_does_not_survive_a_start(backend):
    state = tuple(torch.full((3, 19), torch.nan) for _ in range(2))
    starts, mask = torch.zeros(5, 3, dtype=bool), torch.ones(5, 3, dtype=bool)
    starts[0, 0] = starts[1, 1] = starts[4, 2] = True
    mask[:2, 1] = mask[:, 2] = False
    compare(nn.LSTMCell(7, 19), torch.randn(5, 3, 7), state, starts=starts, mask=mask, backend=backend)


@backends
def test_flags_on_skipped_steps_act_in_order(backend):
    """A detach behind a start cuts the learned initial state; one before it does not."""
    cell = Nested(7, 19)
    flags = torch.zeros(3, 4, 4, dtype=bool)
    starts, detach, skipped = flags
    starts[1, 0] = detach[2, 0] = detach[1, 1] = starts[2, 1] = starts[2, 2] = detach[3, 2] = starts[3, 3] = True
    skipped[1:3, :2] = skipped[2:, 2:] = True
    for reverse in (False, True):
        compare(
            cell, sequence(cell, 4, 4, 7), starts=starts, detach=detach, mask=~skipped, reverse=reverse, backend=backend
        )


@backends
def test_context(backend):
    class Conditioned(Elman):
        def forward(self, x, h, context):
            return torch.tanh(self.mix(x, h) * context["gain"] + (context["memory"] * h[:, None]).sum(1))

    context = {"gain": torch.randn(4, 1), "memory": torch.randn(4, 3, 5)}
    compare(Conditioned(), torch.randn(6, 4, 3), context=context, backend=backend, **random_flags(6, 4))


@backends
def test_scalar_features(backend):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = nn.Parameter(torch.tensor(0.3))

        def forward(self, x, level):
            return level + self.rate * (x - level)

    compare(Average(), torch.randn(6, 4), torch.randn(4), backend=backend, **random_flags(6, 4))


@backends
def test_state_leaves_that_swap_or_stay(backend):
    class Shuffle(Elman):
        def initial_state(self, n):
            return tuple(self.from_h.bias.new_ones(n, 5) for _ in range(5))

        def forward(self, x, state):
            a, b, c, _, e = state
            return b, a, torch.tanh(self.mix(x, a) + c * e), torch.zeros_like(a), c.detach()

    state = tuple(torch.randn(4, 5) for _ in range(5))
    compare(Shuffle(), torch.randn(6, 4, 3), state, backend=backend, **random_flags(6, 4))


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        np.array,
        lambda v: np.array(v, np.uint8),
        lambda v: np.array(v, np.uint64),
        lambda v: torch.tensor(v, dtype=torch.int16),
    ],
)
def test_lengths_as_people_hold_them(convert):
    cell, x = nn.GRUCell(7, 19), torch.randn(5, 3, 7)
    assert torch.equal(
        anyrnn.scan(cell, x, lengths=convert([5, 0, 2]))[0], anyrnn.scan(cell, x, lengths=torch.tensor([5, 0, 2]))[0]
    )


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        torch.Tensor.float,
        torch.Tensor.bfloat16,
        torch.Tensor.byte,
        lambda f: f.double().requires_grad_(),
    ],
)
def test_flags_as_people_hold_them(convert):
    cell, x, flags = nn.GRUCell(7, 19), torch.randn(5, 3, 7), torch.rand(5, 3) < 0.5
    for name in ("mask", "starts"):
        assert torch.equal(anyrnn.scan(cell, x, **{name: convert(flags)})[0], anyrnn.scan(cell, x, **{name: flags})[0])


@backends
def test_chunks_equal_the_whole(backend):
    cell, x = nn.LSTMCell(7, 19), torch.randn(12, 3, 7)
    first, state = scan(cell, x[:5], backend=backend)
    second, _ = scan(cell, x[5:], state, backend=backend)
    assert_close(torch.cat([first, second]), scan(cell, x, backend=backend)[0])


@backends
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad(backend, mode):
    cell, flags = Nested(3, 4), random_flags(6, 4)
    x = sequence(cell, 6, 4, 3)
    with mode():
        found = scan(cell, x, backend=backend, **flags)
    for ours, theirs in zip(tensors(found), tensors(compare(cell, x, backend=backend, **flags)), strict=True):
        assert not ours.requires_grad
        assert_close(ours, theirs)


def test_float64_runs_staged_and_exact():
    cell, x = LayerNormLSTM(7, 19).double(), torch.randn(6, 4, 7, dtype=torch.float64)
    state = tuple(torch.randn(4, 19, dtype=torch.float64) for _ in range(2))
    assert anyrnn.explain(cell, x, state).backend == "staged"
    compare(cell, x, state, backend="auto", tolerance=1e-12, lengths=[6, 0, 3, 5])
    with pytest.raises(anyrnn.NotFusable, match="float64"):
        anyrnn.scan(cell, x, state, backend="fused")
