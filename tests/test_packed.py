"""PackedSequence and jagged nested tensors in scan, against the float64 loop on the padded rows."""

import pytest
import torch
from cells import Elman, Nested
from oracle import BACKENDS, assert_close, gradients, scan
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_sequence
from unpadded import LENGTHS, WithContext, compare, jagged, packed

import anyrnn
from anyrnn._codegen.cpu.launch import Kernel
from anyrnn._codegen.cpu.runner import CpuRunner
from anyrnn._run.checkpoint import bounded


def presorted(x, lengths):
    return pack_padded_sequence(x, lengths)


def with_gaps(x, lengths):
    return torch.nested.narrow(x.transpose(0, 1).contiguous(), 1, 0, torch.tensor(lengths), layout=torch.jagged)


FORMS = [(packed, LENGTHS), (presorted, [9, 9, 6, 3, 1]), (jagged, [0, 9, 1, 0, 6]), (with_gaps, [3, 9, 0, 9, 6])]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("form", "lengths"), FORMS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("flags", ["", "starts", "mask starts detach"])
def test_against_the_float64_loop(backend, form, lengths, reverse, flags):
    options = {name: torch.rand(9, 5) < (0.7 if name == "mask" else 0.3) for name in flags.split()}
    compare(Nested(3, 5), form, lengths, backend, reverse=reverse, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("form", "lengths"), FORMS[::2])
def test_context(backend, form, lengths):
    compare(WithContext(), form, lengths, backend, context=torch.randn(5, 5), reverse=True)


@pytest.mark.parametrize(("backend", "memory"), [("fused", 14_000), ("staged", 400_000), ("reference", 900_000)])
@pytest.mark.parametrize(("form", "shortest"), [(packed, 1), (jagged, 0), (with_gaps, 0)])
@pytest.mark.parametrize("reverse", [False, True])
def test_memory(backend, memory, form, shortest, reverse, monkeypatch):
    plans, choose = [], bounded.choose_schedule
    monkeypatch.setattr(bounded, "choose_schedule", lambda *args: plans.append(args) or choose(*args))
    starts = torch.rand(60, 4) < 0.05
    compare(Nested(3, 5), form, [17, shortest, 60, 41], backend, memory=memory, reverse=reverse, starts=starts)
    assert plans


@pytest.mark.parametrize(("form", "lengths"), FORMS[:3])
def test_x_is_read_in_place_and_y_has_its_form(form, lengths, monkeypatch):
    seen, forward = [], CpuRunner.forward
    monkeypatch.setattr(CpuRunner, "forward", lambda *args: seen.append(args[3].inputs[0]) or forward(*args))
    x = form(torch.randn(9, 5, 3), lengths)
    y, _ = anyrnn.scan(Elman(), x, reverse=True, starts=torch.rand(9, 5) < 0.3)
    assert seen[0].data_ptr() == (x.values() if form is jagged else x.data).data_ptr()
    assert type(y) is type(x)
    assert y.shape[:2] == x.shape[:2] if form is jagged else all(a is b for a, b in zip(x[1:], y[1:]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_jagged_results_work_with_torchs_own_ops(backend):
    cell, rows = Elman(3, 3), [torch.randn(length, 3, requires_grad=True) for length in LENGTHS]
    x = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    y = torch.nested.to_padded_tensor(scan(cell, x, backend=backend)[0] + x, 0.0)
    exact = pad_sequence([anyrnn.scan(cell, row[:, None], backend="reference")[0][:, 0] + row for row in rows], True)
    upstream = [torch.randn_like(y)]
    for ours, theirs in zip([y, *gradients([y], upstream, rows)], [exact, *gradients([exact], upstream, rows)]):
        assert_close(ours, theirs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_without_any_step(backend):
    x = torch.nested.nested_tensor_from_jagged(torch.zeros(0, 3), torch.tensor([0, 0, 0]))
    y, final = scan(Elman(), x, state := torch.randn(2, 5), backend=backend)
    assert y.values().shape == (0, 5) and torch.equal(final, state)


@pytest.mark.parametrize(("form", "lengths"), FORMS)
def test_flags_may_be_packed_batch_first_or_longer(form, lengths):
    cell, x, starts = Elman(), form(torch.randn(9, 5, 3), lengths), torch.rand(12, 5) < 0.4
    expected = anyrnn.scan(cell, x, starts=starts[:9])[1]
    for options in ({"starts": starts}, {"starts": starts.T, "batch_first": True}, {"starts": form(starts, lengths)}):
        assert torch.equal(anyrnn.scan(cell, x, **options)[1], expected)
    assert not torch.equal(anyrnn.scan(cell, x)[1], expected)


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_second_derivatives():
    cell, x = Elman(), torch.randn(9, 5, 3, requires_grad=True)

    def penalty(*args, **options):
        (grad,) = torch.autograd.grad(anyrnn.scan(cell, *args, reverse=True, **options)[1].sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), cell.from_h.weight)[0]

    assert_close(penalty(packed(x, LENGTHS)), penalty(x, lengths=LENGTHS, backend="reference"))


@pytest.mark.parametrize(("form", "lengths"), FORMS)
def test_explain_and_check(form, lengths):
    cell, x = Elman(), form(torch.randn(9, 5, 3), lengths)
    assert anyrnn.explain(cell, x).backend == "fused"
    assert 0 < anyrnn.check(cell, x, reverse=True)["the gradient of x"] < 1e-5


X = torch.zeros(9, 5, 3)
GOOD, DATA = packed(X, LENGTHS), torch.zeros(4, 3)


def from_offsets(*indices):
    return torch.nested.nested_tensor_from_jagged(DATA, *map(torch.tensor, indices))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: GOOD, {"lengths": LENGTHS}, ValueError, "lengths must be None"),
        (lambda: GOOD, {"state": torch.zeros(4, 5)}, ValueError, "state must be row first"),
        (lambda: GOOD, {"mask": torch.ones(8, 5)}, ValueError, r"mask must have shape \[T, B\] = \[9, 5\]"),
        (lambda: GOOD, {"starts": packed(X[..., 0], [9] * 5)}, ValueError, "starts must have the lengths of x"),
        (lambda: (GOOD, X), {}, TypeError, "are mixed"),
        (lambda: (GOOD, jagged(X, LENGTHS)), {}, TypeError, "are mixed"),
        (lambda: (GOOD, packed(X, LENGTHS[::-1])), {}, ValueError, "must be packed alike"),
        (lambda: PackedSequence(DATA, torch.tensor([3, 2])), {}, ValueError, "batch_sizes add up to 5"),
        (lambda: PackedSequence(DATA, torch.tensor([1, 3])), {}, ValueError, "never rise"),
        (lambda: PackedSequence(DATA, torch.tensor([5, -1])), {}, ValueError, "must be positive"),
        (lambda: PackedSequence(DATA, torch.tensor([2.0, 2.0])), {}, TypeError, "batch_sizes must be a list of int"),
        (lambda: GOOD._replace(sorted_indices=torch.zeros(5).long()), {}, ValueError, "name each of the 5 rows once"),
        (lambda: GOOD._replace(unsorted_indices=torch.arange(5)), {}, ValueError, "unsorted_indices undo it"),
        (lambda: from_offsets([0, 2, 7]), {}, ValueError, "within its 4 values"),
        (lambda: from_offsets([0, 3, 1]), {}, ValueError, "within its 4 values"),
        (lambda: from_offsets([0, 1, 4], [3, 3]), {}, ValueError, "rows of x overlap"),
        (lambda: jagged(X, LENGTHS).transpose(1, 2), {}, ValueError, "with T jagged"),
        (lambda: torch.nested.nested_tensor([DATA, DATA[:2]]), {}, TypeError, "layout=torch.jagged"),
    ],
)
def test_bad_argument(make, options, error, message, monkeypatch):
    monkeypatch.setattr(Kernel, "launch", lambda *_: pytest.fail("a kernel ran"))
    with pytest.raises(error, match=message):
        anyrnn.scan(Elman(), make(), **options)


def test_stateful_asks_for_padding():
    with pytest.raises(TypeError, match="x must be padded"):
        anyrnn.Stateful(nn.GRUCell(3, 5))(GOOD)
