"""Every cell of the torchrecurrent package, as it is published."""

import pytest
import torch
import torchrecurrent
import zoo
from gpu_precision import assert_as_the_loop
from oracle import compare, random_flags
from torchrecurrent.base import DecoupledDoubleStateCellBase, DecoupledSingleStateCellBase


def test_no_cell_is_left_out():
    assert len(zoo.NAMES) == 41


@pytest.mark.parametrize("name", zoo.NAMES)
@pytest.mark.parametrize(("backend", "steps"), [("fused", 9), ("triton", 4)])
@pytest.mark.sampled
def test_a_cell_fuses(name, backend, steps):
    inputs, hidden = 19 if name == "IntersectionRNN" else 7, 19  # that one has a highway from its input
    cell = getattr(torchrecurrent, f"{name}Cell")(inputs, hidden)
    cell.returns_output = isinstance(cell, (DecoupledSingleStateCellBase, DecoupledDoubleStateCellBase))  # for oracle
    with torch.no_grad():
        for weight in cell.parameters():  # many start as 0 or 1, which would hide mistakes
            weight.add_(torch.randn_like(weight), alpha=0.05)
    compare(cell, torch.randn(steps, 5, inputs), backend=backend, **random_flags(steps, 5))


@pytest.mark.gpu
@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_cell_fuses_under_autocast(name):
    assert_as_the_loop(getattr(torchrecurrent, f"{name}Cell")(19, 19), torch.randn(3, 5, 19))


def test_the_benchmark_agrees_with_the_layers(capsys):
    zoo.main(["--only", "tauGRU", "--shape", "12,3,19", "--seconds", "0"])
    assert "fused" in capsys.readouterr().out
