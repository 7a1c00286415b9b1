"""A cell that knows rows by their position sees each in its place."""

import pytest
import torch
from cells import Elman
from oracle import assert_as_by_hand, assert_close, by_hand
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import anyrnn

pytestmark = pytest.mark.filterwarnings("ignore:anyrnn runs")

STEPS, LENGTHS = 21, torch.tensor([9, 21, 3, 21, 14])
INSIDE = torch.arange(STEPS)[:, None] < LENGTHS
MASK = torch.linspace(0.2, 1.8, 8 * 5).view(8, 5)
WAYS = {
    "whole": lambda z: z * MASK[:5],
    "prefix": lambda z: z * MASK[: len(z)],
    "if it fits": lambda z: z * MASK[:5] if len(z) == 5 else z,
    "row numbers": lambda z: z + torch.arange(len(z))[:, None] / 5,
    "first row detached": lambda z: torch.cat([z[:1].detach(), z[1:]]),
}


@pytest.mark.parametrize("memory", [None, 150_000])
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("way", WAYS)
def test_under_lengths_and_a_mask(way, backend, memory):
    cell, x, h = Elman(shape=WAYS[way]), torch.randn(STEPS, 5, 3), torch.randn(5, 5)
    mask = torch.rand(STEPS, 5) < 0.7
    assert_as_by_hand(cell, x, h, taken=INSIDE, lengths=LENGTHS, backend=backend, memory=memory)
    assert_as_by_hand(cell, x, h, taken=mask, mask=mask, backend=backend, memory=memory)


@pytest.mark.parametrize("reverse", [False, True])
def test_packed_input(reverse):
    cell, x = Elman(shape=WAYS["prefix"]), torch.randn(STEPS, 5, 3)
    y, h = anyrnn.scan(cell, pack_padded_sequence(x, LENGTHS, enforce_sorted=False), reverse=reverse)
    turned = (lambda leaf: leaf.flip(0)) if reverse else (lambda leaf: leaf)
    expected = by_hand(cell, turned(x), torch.zeros(5, 5), turned(INSIDE))
    assert_close(pad_packed_sequence(y)[0], turned(expected[0]))
    assert_close(h, expected[1])


def test_a_table_for_the_rows_that_is_still_zeros():
    table = torch.zeros(8, 5, requires_grad=True)
    cell, x = Elman(shape=lambda z: z + table[torch.arange(len(z))]), torch.randn(STEPS, 5, 3)
    assert_as_by_hand(cell, x, torch.randn(5, 5), [table], INSIDE, lengths=LENGTHS)


def test_padding_still_has_no_effect():
    cell, x = Elman(shape=WAYS["whole"]), torch.randn(STEPS, 5, 3)
    results = []
    for padded in (x, x.masked_fill(~INSIDE[..., None], torch.nan)):
        y, _ = anyrnn.scan(cell, padded, lengths=LENGTHS)
        results.append([y, *torch.autograd.grad(y.sum(), cell.parameters())])
    assert all(map(torch.equal, *results))


def test_hooks_that_add_up_each_rows_own_gradient():
    cell, x, inputs, per_row = Elman(), torch.randn(STEPS, 5, 3, requires_grad=True), [], torch.zeros(5, 5, 3)
    alone = [by_hand(cell, x[:length, [row]], torch.zeros(1, 5))[1] for row, length in enumerate(LENGTHS)]
    expected = torch.stack([torch.autograd.grad(h.sum(), cell.from_x.weight)[0] for h in alone])

    def add_up(module, _, grads):
        per_row.add_(grads[0][:, :, None] * inputs.pop()[:, None])

    cell.from_x.register_forward_hook(lambda module, args, _: inputs.append(args[0].detach()))
    cell.from_x.register_full_backward_hook(add_up)
    anyrnn.scan(cell, x, lengths=LENGTHS)[1].sum().backward()
    assert_close(per_row, expected)


def test_a_cell_that_mixes_rows_never_sees_those_that_wait():
    cell, x, sizes = Elman(shape=lambda z: z - z.mean(0)), torch.randn(STEPS, 5, 3), []
    cell.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    anyrnn.scan(cell, x, lengths=LENGTHS)
    assert sizes == INSIDE.sum(1).tolist()
    with pytest.raises(ValueError, match="both mixes rows and knows them by their position"):
        anyrnn.scan(Elman(shape=lambda z: (z - z.mean(0)) * MASK[:5]), x, lengths=LENGTHS)
