"""export_onnx of a cell that is on a GPU."""

import pytest
import torch
from cells import Elman
from exported_steps import CELLS, Reader, assert_equals_scan, plain
from gpu import DEVICE, moved
from torch import nn

import anyrnn

pytestmark = pytest.mark.gpu


class Scaled(nn.LSTMCell):
    def __init__(self):
        super().__init__(3, 5)
        self.gain = torch.rand(3)

    def forward(self, x, state):
        return super().forward(x * self.gain, state)

    def _apply(self, function):
        self.gain = function(self.gain)
        return super()._apply(function)


@pytest.mark.parametrize("make", [lambda: nn.GRUCell(3, 5), Scaled, CELLS["hooked layer"], CELLS["frozen"]])
def test_export(make, tmp_path):
    cell = make().to(DEVICE)
    anyrnn.export_onnx(cell, torch.randn(4, 3, 3, device=DEVICE), tmp_path / "step.onnx")
    assert not any(weight.is_cpu for weight in cell.parameters())
    assert_equals_scan(tmp_path / "step.onnx", cell.cpu(), plain)


def test_export_with_context(tmp_path):
    class Placed(Reader):
        def initial_state(self, n):
            return self.y.new_zeros(n, 3)

    def make(rows):
        context = {"memory": torch.randn(rows, 6, 3), "mask": torch.ones(rows, 6, dtype=bool)}
        return (torch.randint(11, (4, rows)), torch.randn(4, rows)), context

    cell, (x, context) = Placed().to(DEVICE), moved(make(3), DEVICE)
    anyrnn.export_onnx(cell, x, tmp_path / "step.onnx", context=context)
    assert_equals_scan(tmp_path / "step.onnx", cell.cpu(), make)


def test_export_of_a_cell_that_names_its_device(tmp_path):
    cell, place = Elman(), [DEVICE]
    cell.shape = lambda z: z * torch.arange(5, device=place[0])  # it cannot run on a copy on the host
    anyrnn.export_onnx(cell.to(DEVICE), torch.randn(4, 3, 3, device=DEVICE), tmp_path / "step.onnx")
    place[0] = "cpu"
    assert_equals_scan(tmp_path / "step.onnx", cell.cpu(), lambda rows: (torch.randn(2, rows, 3), None))
