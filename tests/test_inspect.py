import inspect

import pytest
import torch
from cells import Elman, LayerNormLSTM, Nested, sequence
from oracle import random_flags
from torch import nn

import anyrnn
from anyrnn._codegen.cpu.launch import Kernel

X = torch.linspace(-2, 2, 168).view(6, 4, 7).sin()


def test_explain_shows_the_stages_with_the_users_lines():
    report = anyrnn.explain(Elman(7, 16), X)
    assert (report.backend, report.reason) == ("fused", None)
    assert report.bytes_per_step == 2 * 16 * 4 + 8  # the state, the tanh, and a record
    assert "define void" in report.code
    line = inspect.getsourcelines(Elman.mix)[1] + 1
    (hoisted,) = report.stages["forward, before the loop, many steps at once"]
    assert "matmul" in hoisted
    assert hoisted.endswith(f"cells.py:{line}")
    assert "gradient of from_h.weight" in str(report)


def test_explain_without_grad_keeps_nothing():
    with torch.no_grad():
        report = anyrnn.explain(Elman(7, 16), X)
    assert report.bytes_per_step == 0
    assert not any("backward" in title for title in report.stages)


def test_explain_gives_the_reason_and_does_not_run_the_cell():
    cell = Elman(7, 5, nn.BatchNorm1d(5))
    assert anyrnn.explain(cell, X).backend == "fused"
    report = anyrnn.explain(cell, X, lengths=[1] + [len(X)] * (X.shape[1] - 1))
    assert report.backend == "reference"
    assert report.reason in str(report)
    assert cell.shape.num_batches_tracked == 0


def test_a_short_call_reads_large_weights_in_place():
    cell = nn.RNNCell(7, 1100)
    assert [anyrnn.explain(cell, x).backend for x in (X[:1], X)] == ["staged", "fused"]
    assert anyrnn.check(cell, X[:1])["y"] < 1e-5


@pytest.mark.parametrize(
    "make",
    [
        lambda: LayerNormLSTM(7, 19),
        lambda: Nested(7, 19),
        lambda: Elman(7, 5, nn.Sequential(nn.Dropout(), nn.BatchNorm1d(5))),
        lambda: Elman(7, 5, lambda z: z + torch.randn_like(z) @ torch.ones(5, 5)),
    ],
)
def test_check_passes_and_changes_nothing(make):
    cell = make()
    x, flags = sequence(cell, 6, 9, 7), random_flags(6, 9) | {"lengths": None}
    before = [torch.get_rng_state(), *(tensor.clone() for tensor in cell.state_dict().values())]
    with torch.no_grad():
        errors = anyrnn.check(cell, x, **flags)
    assert 0 < max(errors.values()) < 1e-4
    assert {f"the gradient of {name}" for name, _ in cell.named_parameters() if name != "h0"} <= errors.keys()
    assert all(map(torch.equal, before, [torch.get_rng_state(), *cell.state_dict().values()]))
    assert all(weight.grad is None for weight in cell.parameters())


def test_check_names_the_worst_tensor(monkeypatch):
    launch, faults = Kernel.launch, {0: 1.001, 1: 1.01}

    def faulty(*args, **options):
        return {at: grad * faults.get(at, 1) for at, grad in launch(*args, **options).items()}

    monkeypatch.setattr(Kernel, "launch", faulty)
    with pytest.raises(AssertionError, match=r"gradient of weight_hh differs.*worst of 2 .*fault is anyrnn's"):
        anyrnn.check(nn.GRUCell(7, 19), X)


def test_check_tells_when_the_cell_is_at_fault():
    with pytest.raises(AssertionError, match="depends on precision"):
        anyrnn.check(Elman(7, 5, lambda z: z + 1e7 - 1e7), X)
