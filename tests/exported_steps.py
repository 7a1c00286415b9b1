"""Cells for export_onnx, and the comparison of a model with scan."""

import copy
import json

import onnx
import onnxruntime
import pytest
import torch
from cells import Elman, Sliced
from oracle import assert_close, each, tensors, widen
from torch import nn
from torch.nn.utils import parametrizations

import anyrnn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.onnx"


def stepped(path, x, context=None):
    """As someone would who has only the file: every step's outputs, and the final state."""
    session, steps, rows = onnxruntime.InferenceSession(path), *tensors(x)[0].shape[:2]
    initial = json.loads(session.get_modelmeta().custom_metadata_map["initial_state"])
    kinds = {value.name: value.type for value in session.get_inputs()}
    dtypes = {"tensor(float)": torch.float32, "tensor(int64)": torch.int64}
    state = [torch.tensor([row] * rows, dtype=dtypes[kinds[name]]).numpy() for name, row in initial.items()]
    outputs = []
    for t in range(steps):
        given = [leaf[t].numpy() for leaf in tensors(x)] + [leaf.numpy() for leaf in tensors(context)] + state
        results = session.run(None, dict(zip(kinds, given, strict=True)))
        outputs.append(map(torch.from_numpy, results[: -len(state)]))
        state = results[-len(state) :]
    return [*map(torch.stack, zip(*outputs)), *map(torch.from_numpy, state)]


def assert_equals_scan(path, cell, make):
    """`make(rows)` gives `x` and `context`."""
    onnx.checker.check_model(path, full_check=True)
    wide = copy.deepcopy(cell).double().eval()
    turn = (lambda leaf: leaf.transpose(0, 1)) if getattr(cell, "batch_first", False) else (lambda leaf: leaf)
    for rows in (1, 4, 37):
        x, context = make(rows)
        y, state = anyrnn.scan(wide, each(turn, each(widen, x)), context=each(widen, context), backend="reference")
        for ours, theirs in zip(stepped(path, x, context), tensors((each(turn, y), state)), strict=True):
            assert_close(ours, theirs)


def plain(rows):
    return torch.randn(9, rows, 3), None


class Reader(nn.Module):
    """Tokens in a tuple, attention, `len(x)`, an input that it ignores, and weights named like the model's ends."""

    def __init__(self):
        super().__init__()
        self.x, self.state, self.y = nn.Embedding(11, 3), nn.GRUCell(6, 3), nn.Parameter(torch.randn(3))

    def forward(self, x, h, context):
        h = torch.zeros(len(x[0]), 3, dtype=self.y.dtype) if h is None else h
        scores = (context["memory"] @ h.view(len(h), 3, 1)).masked_fill(~context["mask"][:, :, None], -torch.inf)
        return self.state(torch.cat([self.x(x[0]) * self.y, (scores.softmax(1) * context["memory"]).sum(1)], 1), h)


class Delay(Elman):
    """Its results are its arguments."""

    def initial_state(self, n):
        return self.from_x.bias[:3].expand(n, 3), self.from_h.bias[:3].expand(n, 3)

    def forward(self, x, state):
        return state[0], (state[1], x)


def hooked():
    layer = nn.GRU(3, 5, 2)
    layer.register_forward_hook(lambda _, __, result: (2 * result[0], result[1]))
    return layer


CELLS = {
    "layer": lambda: nn.LSTM(3, 7, 2, dropout=0.5, proj_size=5, batch_first=True),
    "hooked layer": lambda: anyrnn.convert(hooked()),
    "frozen": lambda: anyrnn.freeze(anyrnn.cells.Zoneout(anyrnn.cells.SLSTMCell(3, 6, num_heads=2), 0.3)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.RNNCell(3, 5), "weight_hh"),
    "len": lambda: Sliced(3, 5),
    "delay": Delay,
}
