"""Bad arguments are named before any kernel runs."""

import numpy as np
import pytest
import torch
from cells import Elman, LayerNormLSTM
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import anyrnn
from anyrnn._codegen.cpu.launch import Kernel

H = torch.zeros(2, 5)
BAD = [
    ({"cell": "gru"}, TypeError, "cell must be a module or a function"),
    ({"cell": nn.LSTMCell}, TypeError, "the class LSTMCell"),
    ({"cell": nn.LSTM(3, 5, bidirectional=True)}, ValueError, "cell must run in one direction"),
    ({"x": np.zeros((4, 2, 3))}, TypeError, "x must be a tensor.*ndarray"),
    ({"x": None}, ValueError, "x must hold at least one tensor"),
    ({"x": torch.zeros(4)}, ValueError, r"x must be \[T, B, ...\]"),
    ({"x": torch.zeros(4, 2, 9)}, ValueError, r"x = float32\[\d, 9\]"),
    ({"x": torch.zeros(4, 2, 9), "state": (H, H)}, ValueError, r"x = float32\[\d, 9\]"),
    ({"x": torch.zeros(4, 2, 3, dtype=torch.float64)}, TypeError, "x is float64.*weights are float32"),
    ({"x": torch.zeros(4, 2, 3, dtype=torch.float64), "state": (H, H)}, TypeError, "x is float64"),
    ({"x": torch.zeros(4, 2, 3, dtype=torch.int64)}, (TypeError, ValueError), "x.*int64"),
    ({"x": torch.zeros(4, 2, 3, device="meta")}, ValueError, "x is on meta"),
    ({"x": torch.zeros(4, 2, 3).to_sparse()}, TypeError, "x must be a dense tensor"),
    ({"x": (torch.zeros(4, 2, 3), torch.zeros(5, 2, 3))}, ValueError, r"x\[1\] is float32\[5, 2, 3\]"),
    ({"x": pack_padded_sequence(torch.zeros(4, 2, 9), [4, 1])}, ValueError, r"x = float32\[\d, 9\]"),
    ({"state": (H, torch.zeros(3, 5))}, ValueError, r"state\[1\] must be row first"),
    ({"state": (H[None], H[None])}, ValueError, r"state\[0\] must be row first"),
    ({"state": (H, torch.zeros(2, 6))}, ValueError, "state"),
    ({"state": (H, torch.zeros(2, 1))}, ValueError, "state"),
    ({"state": H}, ValueError, "state"),
    ({"state": (H, H, H)}, ValueError, "state"),
    ({"state": (H.double(), H)}, TypeError, r"state\[0\] is float64"),
    ({"state": (H, H.to("meta"))}, ValueError, r"state\[1\] is on meta"),
    ({"state": (H, 0.0)}, TypeError, "state must be a tensor.*float"),
    ({"state": ()}, ValueError, "state.*at least one tensor"),
    ({"lengths": [4]}, ValueError, r"lengths must have shape \[2\]"),
    ({"lengths": 4}, ValueError, r"lengths must have shape \[2\]"),
    ({"lengths": [4, 5]}, ValueError, r"lengths\[1\] is 5"),
    ({"lengths": [-1, 2]}, ValueError, r"lengths\[0\] is -1"),
    ({"lengths": np.array([1, 2**63], np.uint64)}, ValueError, "lengths must lie between"),
    ({"lengths": [1, 2**70]}, TypeError, "lengths must hold integers"),
    ({"lengths": torch.tensor([4.0, 2.0])}, TypeError, "lengths must hold integers"),
    ({"lengths": [True, False]}, TypeError, "lengths must hold integers"),
    ({"lengths": [[1], [2, 3]]}, TypeError, "lengths must be a list"),
    ({"lengths": torch.ones(2, dtype=torch.int64, device="meta")}, TypeError, "lengths must be a list"),
    ({"mask": torch.ones(2, 4)}, ValueError, r"mask must have shape \[T, B\].*transpose"),
    ({"starts": torch.ones(4, 2, 1)}, ValueError, "starts must have shape"),
    ({"starts": torch.full((4, 2), 0.5)}, ValueError, r"starts\[0, 0\] is 0.5"),
    ({"detach": torch.full((4, 2), torch.nan)}, ValueError, r"detach\[0, 0\] is nan"),
    ({"mask": torch.full((4, 2), 2)}, ValueError, "mask must hold bools"),
    ({"mask": [["a"] * 2] * 4}, TypeError, "mask must hold bools"),
    ({"context": torch.zeros(3, 1)}, ValueError, "context must be row first"),
    ({"context": torch.zeros(2, 1)}, (TypeError, ValueError), "context"),
    ({"reverse": "no"}, TypeError, "reverse must be True or False"),
    ({"batch_first": torch.ones(4, 2)}, TypeError, "batch_first must be True or False"),
    ({"backend": "fast"}, ValueError, "backend must be one of"),
]


@pytest.mark.parametrize("cell_type", [nn.LSTMCell, LayerNormLSTM])
@pytest.mark.parametrize("backend", ["auto", "fused", "reference"])
@pytest.mark.parametrize(("change", "error", "message"), BAD)
def test_bad_argument(cell_type, backend, change, error, message, monkeypatch):
    monkeypatch.setattr(Kernel, "launch", lambda *_: pytest.fail("a kernel ran"))
    with pytest.raises(error, match=message):
        anyrnn.scan(**{"cell": cell_type(3, 5), "x": torch.zeros(4, 2, 3), "backend": backend} | change)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda z: z[:, :2], r"must return its next state.*returned float32\[\d, 2\]"),
        (lambda z: (z, z, z), "must return its next state"),
        (lambda z: None, "must return its next state"),
        (lambda z: (z.sum(), z), "output must be row first"),
    ],
)
def test_a_result_that_is_no_state(step, message):
    class Cell(Elman):
        def forward(self, x, h):
            return step(self.mix(x, h))

    with pytest.raises(ValueError, match=message):
        anyrnn.scan(Cell(), torch.zeros(4, 2, 3))


@pytest.mark.parametrize(
    ("state", "spoil", "message"),
    [
        (H, lambda h: h[:, :1], "must return its next state"),
        (H, lambda h: (h, h[:, :1]), "must return its next state"),
        (H, lambda h: (h[:1], h), "output must be row first"),
        ((H, H), lambda both: both[:1], "must return its next state"),
        ((H, H), lambda both: (both[0], both[1].numpy()), "must return its next state"),
        ((H, H), lambda both: (both[0].sum(), both), "output must be row first"),
    ],
)
def test_a_result_that_goes_wrong_after_the_first_step(state, spoil, message):
    class Cell(nn.Module):
        def forward(self, x, state):
            return spoil(state) if x.any() else state

    with pytest.raises(ValueError, match=message):
        anyrnn.scan(Cell(), torch.arange(4.0).view(4, 1, 1).expand(4, 2, 3), state, backend="reference")


def test_an_initial_state_that_does_not_fit():
    cell = Elman()
    cell.initial_state = lambda n: torch.zeros(1, 5)
    with pytest.raises(ValueError, match=r"initial_state\(2\) must be row first"):
        anyrnn.scan(cell, torch.zeros(4, 2, 3))
    with pytest.raises(ValueError, match="like the cell's initial_state"):
        anyrnn.scan(cell, torch.zeros(4, 2, 3), H, starts=torch.ones(4, 2))


def test_the_cells_own_exception_passes_through():
    class Mine(ValueError):
        pass

    def fail(z):
        raise Mine

    with pytest.raises(Mine):
        anyrnn.scan(Elman(shape=fail), torch.zeros(4, 2, 3))


def test_freed_memory_is_not_read():
    cell, x = nn.GRUCell(3, 5), torch.randn(4, 2, 3)
    y, _ = anyrnn.scan(cell, x)
    cell.weight_hh.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        anyrnn.scan(cell, x)


def test_a_weight_swapped_before_backward_is_not_read():
    cell = nn.GRUCell(3, 5)
    y, _ = anyrnn.scan(cell, torch.randn(4, 2, 3))
    cell.half()
    with pytest.raises(RuntimeError, match="between forward and backward"):
        y.sum().backward()
