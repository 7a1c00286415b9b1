"""Frozen cells, and the short ways that their steps take."""

import copy
import os
import pickle
import sys
import types

import pytest
import torch
from cells import Elman, LayerNormLSTM, Nested, Sliced, sequence
from oracle import assert_close, each, random_flags, tensors
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import stepper
from anyrnn._watch.scope import forget_scopes

GAIN = torch.ones(5)


def warmed(cell, x, **options):
    """A frozen and a plain Stateful, after enough steps for the first to take its short way."""
    pair = anyrnn.Stateful(anyrnn.freeze(cell)), anyrnn.Stateful(copy.deepcopy(cell).requires_grad_(False))
    for _ in range(4):
        step_both(pair, x, **options)
    return pair


def step_both(pair, x, **options):
    for ours, theirs in zip(*[tensors(rnn.step(x, **options)) for rnn in pair], strict=True):
        assert ours.dtype is theirs.dtype
        assert_close(ours, theirs)
    list(map(assert_close, *[tensors(rnn.state()) for rnn in pair]))


@pytest.fixture(autouse=True)
def _few_rows_on_one_thread(monkeypatch):
    monkeypatch.setattr(stepper.Stepper, "workers", lambda _, rows: 1 if rows < 50 else 2)


@pytest.mark.parametrize("rows", [1, 3, 41, 150])
@pytest.mark.parametrize("cell_type", [LayerNormLSTM, Nested, Sliced, nn.GRU])
def test_steps_are_the_cells_own(cell_type, rows):
    cell = cell_type(7, 33)
    xs = sequence(cell, 6, rows, 7)
    rnn, expected = anyrnn.Stateful(anyrnn.freeze(cell)), anyrnn.scan(cell, xs, backend="reference")
    found = [rnn.step(each(lambda leaf, t=t: leaf[t], xs)) for t in range(6)]
    assert rnn._calls.step_servers
    list(map(assert_close, tensors((each(lambda *steps: torch.stack(steps), *found), rnn.state())), tensors(expected)))


@pytest.mark.parametrize("keys", [None, [3, 8]])
def test_the_shortcut_notices_every_change(keys):
    pair = warmed(nn.LSTMCell(3, 300), x := torch.randn(2, 3), keys=keys)
    state = (torch.randn(3000, 300),) * 2
    changes = [
        lambda rnn: rnn.set_state(range(3000), state),
        lambda rnn: rnn.forget([0, 3]),
        lambda rnn: rnn.step(x, keys=[8, 8]),
        lambda rnn: rnn.step(x, keys=[1, -5]),
        lambda rnn: rnn.step(x, keys=[8, 3], starts=[1, 0]),
        lambda rnn: rnn.step(x, keys=keys, update=False),
        lambda rnn: rnn.restore(rnn.snapshot()),
        lambda rnn: rnn.double().float(),
        lambda rnn: rnn.cell.half().float(),
        lambda rnn: rnn.clear(),
    ]
    for change in changes:
        list(map(change, pair))
        for _ in range(4):
            step_both(pair, x, keys=keys)
    with pair[0].scratch(), pair[1].scratch():
        step_both(pair, x, keys=keys)
    for strided in (torch.randn(3, 2).t(), torch.randn(3).expand(2, 3), torch._neg_view(x), nn.Parameter(x)):
        step_both(pair, strided, keys=keys)
    pair[1].cell = nn.LSTMCell(3, 300)
    pair[0].cell = anyrnn.freeze(pair[1].cell)
    step_both(pair, x, keys=keys)


def test_the_shortcut_refuses_what_the_long_way_does():
    rnn, _ = warmed(nn.GRUCell(3, 5), torch.randn(2, 3))
    before, shrunk = rnn.state(), torch.randn(2, 3)
    shrunk.untyped_storage().resize_(4)
    for x in (
        torch.randn(2, 4),
        torch.randn(3, 3),
        torch.randn(2, 3).double(),
        torch.eye(2, 3).to_sparse(),
        shrunk,
        [1],
    ):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=r"\bx\b|freed or shrunk|out of bounds"):
            rnn.step(x)
    assert torch.equal(rnn.state(), before)


def test_it_is_a_copy_in_eval_mode_with_nothing_to_train():
    cell, x = Elman(shape=nn.Dropout(0.5)), torch.randn(4, 2, 3)
    frozen = anyrnn.freeze(cell).train()
    assert cell.training
    assert cell.from_x.weight.requires_grad
    expected, _ = anyrnn.scan(cell.eval(), x)
    cell.from_h.weight.data.zero_()
    for twin in (frozen, anyrnn.freeze(frozen), copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        y, _ = anyrnn.scan(twin, x, backend="fused")
        assert torch.equal(y, expected)
        assert not y.requires_grad
        assert not list(twin.parameters())
        assert_close(twin(x[0], twin.initial_state(2)), y[0])
        assert twin.hidden == 5


def test_equal_cells_do_not_share_laid_out_weights():
    x, flags = torch.randn(5, 3, 7), random_flags(5, 3)
    for cell in (LayerNormLSTM(7, 19), LayerNormLSTM(7, 19)):
        frozen = anyrnn.freeze(cell)
        for _ in range(2):
            assert torch.equal(anyrnn.scan(frozen, x, **flags)[0], anyrnn.scan(cell, x, **flags)[0])


def test_an_input_that_requires_grad_gets_it():
    pair = warmed(nn.GRUCell(3, 5), x := torch.randn(2, 3))
    x.requires_grad_()
    assert_close(*[torch.autograd.grad(rnn.step(x).sum(), x)[0] for rnn in pair])


def test_a_global_tensor_is_still_read_at_every_call():
    pair = warmed(Elman(shape=lambda h: h * GAIN.exp()), x := torch.randn(2, 3))
    GAIN.add_(1)
    step_both(pair, x)


@pytest.mark.filterwarnings("ignore:anyrnn runs")
@pytest.mark.parametrize("cell", [Elman(shape=lambda h: h.logcumsumexp(1)), Elman().double()])
def test_a_cell_without_kernels(cell):
    pair = warmed(cell, torch.randn(2, 3, dtype=cell.from_x.weight.dtype))
    assert not pair[0]._calls.step_servers


def test_a_train_method_that_returns_nothing():
    class Terse(Elman):
        def train(self, mode=True):
            super().train(mode)

    assert anyrnn.Stateful(anyrnn.freeze(Terse())).step(torch.ones(2, 3)).shape == (2, 5)


def model_of(cell):
    return nn.Sequential(anyrnn.Stateful(anyrnn.freeze(cell)), nn.Linear(5, 1))


@pytest.mark.parametrize("cell_type", [Elman, nn.GRUCell, nn.GRU])
def test_its_weights_are_saved_and_loaded(cell_type, tmp_path):
    cell, x = cell_type(3, 5), torch.randn(2, 3)
    saved, loaded = model_of(cell), model_of(cell_type(3, 5))
    assert list(saved[0].cell.state_dict()) == list(cell.state_dict())
    for _ in range(4):
        loaded[0].step(x)
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    loaded.load_state_dict(torch.load(tmp_path / "model.pt"))
    saved[0].set_state(None, loaded[0].state())
    assert torch.equal(loaded[0].step(x), saved[0].step(x))
    assert torch.equal(loaded(x.expand(3, 2, 3)), saved(x.expand(3, 2, 3)))


def test_a_load_that_fails_changes_nothing():
    frozen, x = anyrnn.freeze(nn.GRUCell(3, 5)), torch.randn(4, 2, 3)
    before = anyrnn.scan(frozen, x)[0]
    for weights, message in ((nn.GRUCell(4, 5).state_dict(), "size mismatch"), ({}, "Missing key.*weight_ih")):
        with pytest.raises(RuntimeError, match=message):
            frozen.load_state_dict(weights)
    assert torch.equal(anyrnn.scan(frozen, x)[0], before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.copy_(weight + 1),
        lambda weight: weight.detach().zero_(),
        lambda weight: weight.data.chunk(3)[1].T.fill_(1),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: setattr(weight, "data", weight + 1),
        lambda weight: setattr(weight, "real", weight + 1),
        lambda weight: weight.data.set_(weight + 1),
        lambda weight: weight.apply_(abs),
        lambda weight: torch.add(weight, 1, out=weight),
        lambda weight: torch._foreach_mul_([weight.data], 2),
        lambda weight: nn.init.normal_(weight),
        lambda weight: weight.cpu().numpy().fill(0),
    ],
)
def test_a_write_to_its_state_dict_raises(write, mode):
    cell = nn.GRUCell(3, 5)
    frozen = anyrnn.freeze(cell)
    with mode(), pytest.raises((RuntimeError, ValueError), match=r"freeze it again|read-only"):
        write(frozen.state_dict()["weight_hh"])
    assert torch.equal(frozen.state_dict()["weight_hh"], cell.weight_hh)


def test_copies_of_its_state_dict_are_ordinary_tensors(tmp_path):
    cell = nn.GRUCell(3, 5)
    cell.register_buffer("edges", torch.eye(3).to_sparse())
    weights = anyrnn.freeze(cell).state_dict()
    assert f"{weights['bias_hh'][0]:.3f}" == f"{cell.bias_hh[0]:.3f}"
    torch.save(weights, tmp_path / "weights.pt")
    clones = {name: weight.clone() for name, weight in weights.items()}
    for copies in (torch.load(tmp_path / "weights.pt"), copy.deepcopy(weights), clones):
        for name, expected in cell.state_dict().items():
            assert type(copies[name]) is torch.Tensor
            assert torch.equal(copies[name].mul_(2).to_dense(), 2 * expected.to_dense())


@pytest.mark.parametrize("swaps", [False, True])
def test_a_model_that_is_assigned_its_state_dict_trains(swaps):
    plain, assigned = (nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)) for _ in range(2))
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        assigned.load_state_dict(anyrnn.freeze(plain).state_dict(), assign=True)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert {type(weight) for weight in assigned.parameters()} == {nn.Parameter}
    x, upstream = torch.randn(7, 3), torch.randn(7, 5)
    for model in (plain, assigned):
        model(x).backward(upstream)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.testing.assert_close(assigned.state_dict(), plain.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_through_a_copy(tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    cell, frozen = nn.GRUCell(3, 5), anyrnn.freeze(nn.GRUCell(3, 5))
    checkpoint.save(anyrnn.freeze(cell).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(checkpoint.CheckpointException, match="load_state_dict"):
        checkpoint.load(frozen.state_dict(), checkpoint_id=tmp_path)
    weights = copy.deepcopy(frozen.state_dict())
    checkpoint.load(weights, checkpoint_id=tmp_path)
    frozen.load_state_dict(weights)
    x = torch.randn(2, 3)
    assert torch.equal(frozen(x), cell(x))


def test_a_state_dict_from_when_frozen_cells_were_left_out():
    model = model_of(nn.GRUCell(3, 5))
    old = nn.Sequential(nn.ModuleDict({"cell": nn.Module()}), nn.Linear(5, 1)).state_dict()
    model.load_state_dict(old)
    assert torch.equal(model[1].weight, old["1.weight"])


@pytest.mark.parametrize(
    "change",
    [
        lambda frozen: setattr(frozen, "hidden", 6),
        lambda frozen: setattr(frozen, "shape", torch.sin),
        lambda frozen: delattr(frozen, "hidden"),
        lambda frozen: frozen.register_forward_hook(print),
        lambda frozen: frozen.state_dict()["from_h.bias"].zero_(),
    ],
)
def test_a_change_that_would_not_reach_it_raises(change):
    with pytest.raises((AttributeError, RuntimeError), match=r"freeze it again"):
        change(anyrnn.freeze(Elman()))


LEAK = 1.0


@pytest.mark.parametrize("where", ["global", "class", "environment", "file", "torch", "import"])
def test_what_it_reads_outside_itself_is_followed(where, monkeypatch, tmp_path):
    forget_scopes()
    (path := tmp_path / "leak").write_text("1")
    monkeypatch.setenv("TEST_LEAK", "1")
    monkeypatch.setattr(Elman, "leak", 1.0, raising=False)
    monkeypatch.setitem(sys.modules, "leaks", types.ModuleType("leaks"))
    sys.modules["leaks"].rate = 1.0

    def importing(z):
        import leaks

        return z * leaks.rate

    shape, change = {
        "import": (importing, lambda: setattr(sys.modules["leaks"], "rate", 0.5)),
        "global": (lambda z: z * LEAK, lambda: monkeypatch.setitem(globals(), "LEAK", 0.5)),
        "class": (lambda z: z * Elman.leak, lambda: monkeypatch.setattr(Elman, "leak", 0.5)),
        "environment": (lambda z: z * float(os.environ["TEST_LEAK"]), lambda: monkeypatch.setenv("TEST_LEAK", "2")),
        "file": (lambda z: z * float(path.read_text()), lambda: path.write_text("2")),
        "torch": (lambda z: torch.sin(z), lambda: monkeypatch.setattr(torch, "sin", torch.cos)),
    }[where]
    pair, x = warmed(Elman(shape=shape), torch.randn(2, 3)), torch.randn(3, 2, 3)
    assert pair[0]._calls.step_servers or where == "file"
    anyrnn.scan(pair[0].cell, x)
    change()
    step_both(pair, x[0])
    assert_close(*(anyrnn.scan(rnn.cell, x)[0] for rnn in pair))
