"""anyrnn's layers beside torch's, with the same weights."""

import itertools

import pytest
import torch
from oracle import assert_close, each, gradients, tensors
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from unpadded import padded

import anyrnn
from anyrnn._run import route

DESIGNS = [
    ("LSTM", {"num_layers": 3, "bidirectional": True}),
    ("LSTM", {"bidirectional": True, "proj_size": 4, "bias": False, "batch_first": True}),
    ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("RNN", {"num_layers": 2, "nonlinearity": "relu"}),
    ("RNN", {"bias": False}),
]
designs = pytest.mark.parametrize(("kind", "options"), DESIGNS)
LENGTHS = [3, 9, 1, 9, 6]


@pytest.fixture(autouse=True)
def sweeps(monkeypatch, launches):
    """Even small calls go to the kernels. The list grows by one for each forward scan on them."""
    monkeypatch.setattr(route, "kernels_win", lambda *_: True)
    return launches


def pair(kind, options=None):
    ours, theirs = (getattr(home, kind)(3, 7, **options or {}) for home in (anyrnn.nn, nn))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def flat(result):
    y, state = result
    return tensors((padded(y) if isinstance(y, PackedSequence) or y.is_nested else y, state))


def assert_alike(ours, theirs, run_ours, run_theirs, *arguments):
    """Results and all gradients, under the same seed. `theirs` becomes float64."""
    sides, upstream = [], None
    for layer, run, dtype in ((ours, run_ours, torch.float32), (theirs.double(), run_theirs, torch.float64)):
        given = each(lambda leaf, dtype=dtype: leaf.detach().to(dtype).requires_grad_(), arguments)
        torch.manual_seed(1)
        results = flat(run(layer, *given))
        upstream = upstream or [torch.randn(leaf.shape) for leaf in results]
        sides.append(results + gradients(results, upstream, [*tensors(given), *layer.parameters()]))
    for position, (found, expected) in enumerate(zip(*sides, strict=True)):
        assert_close(found if found is None else found.cpu(), expected, f"tensor {position}")


def call(layer, *arguments):
    return layer(*arguments)


def turn(layer, sequence):
    return sequence.transpose(0, 1) if layer.batch_first else sequence


def random_state(layer, x):
    return each(torch.randn_like, type(layer).forward(layer, x)[1])


def piece_by_piece(layer, x, hx, lengths, mask, starts):
    """Torch's layer on the steps that a row takes between two starts. Only the outer pieces see `hx` and the end."""
    x, ys, finals = turn(layer, x), [], []
    directions = 1 + layer.bidirectional
    forth = (torch.arange(layer.num_layers * directions) % directions == 0)[:, None]
    for row, length in enumerate(lengths):
        own = each(lambda leaf, row=row: leaf[:, row], hx)
        y = x.new_zeros(len(x), directions * (layer.proj_size or layer.hidden_size))
        cuts, ends = [0, *(t for t in range(1, length) if starts[t, row]), length], []
        for first, end in itertools.pairwise(cuts):
            kept = torch.where(forth, first == 0 and not (length and starts[0, row]), end == length)
            state = each(lambda leaf, kept=kept: leaf * kept, own)
            if steps := [t for t in range(first, end) if mask[t, row]]:
                y[steps], state = layer(x[steps, row], state)
            ends.append(state)
        ys.append(y)
        finals.append(each(lambda last, first: torch.where(forth, last, first), ends[-1], ends[0]))
    return turn(layer, torch.stack(ys, 1)), each(lambda *leaves: torch.stack(leaves, 1), *finals)


X = torch.zeros(9, 5, 3)
