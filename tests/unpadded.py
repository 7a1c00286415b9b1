"""Packed and jagged input, and its comparison with the float64 loop."""

import copy

import torch
from cells import Elman, sequence
from oracle import assert_close, cell_initial, each, gradients, row_by_row, scan, tensors, widen
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence, pad_sequence

LENGTHS = [3, 9, 1, 9, 6]


def packed(x, lengths):
    return pack_padded_sequence(x, lengths, enforce_sorted=False)


def jagged(x, lengths):
    values = torch.cat([x[:length, row] for row, length in enumerate(lengths)])
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, *lengths]).cumsum(0))


def padded(y):
    if isinstance(y, dict):
        return {key: padded(item) for key, item in y.items()}
    if isinstance(y, PackedSequence):
        return pad_packed_sequence(y)[0]
    counts = y.offsets().diff() if y.lengths() is None else y.lengths()
    return pad_sequence([y.values()[first : first + count] for first, count in zip(y.offsets(), counts)])


class WithContext(Elman):
    def forward(self, x, h, context):
        return torch.tanh(self.mix(x, h) + context)


def compare(cell, form, lengths, backend, context=None, memory=None, **options):
    rows = len(lengths)
    state = each(lambda leaf: torch.randn_like(leaf) if leaf.is_floating_point() else leaf, cell.initial_state(rows))
    arguments = sequence(cell, max(lengths), rows, 3), state, context
    given, wide = (
        each(lambda leaf, to=to: to(leaf).detach().requires_grad_(leaf.is_floating_point()), arguments)
        for to in (torch.clone, widen)
    )
    x = each(lambda leaf: form(leaf, lengths), given[0])
    y, final = scan(cell, x, given[1], context=given[2], memory=memory, backend=backend, **options)
    wide_cell = copy.deepcopy(cell).double()
    initial = cell_initial(wide_cell, final)
    expected = tensors(row_by_row(wide_cell, *wide[:2], initial, context=wide[2], lengths=lengths, **options))
    found = tensors((padded(y), final))
    upstream = [torch.randn(leaf.shape) for leaf in found]
    found += gradients(found, upstream, [*tensors(given), *cell.parameters()])
    expected += gradients(expected, upstream, [*tensors(wide), *wide_cell.parameters()])
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_close(ours, theirs, f"tensor {position}")
