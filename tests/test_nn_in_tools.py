"""The layers under torch's compilers and modes, and wherever kernels cannot serve."""

import functools
import io

import pytest
import torch
from layer_pairs import DESIGNS, LENGTHS, X, assert_alike, call, designs, pair, piece_by_piece, random_state, turn
from layer_pairs import sweeps as sweeps
from oracle import assert_close
from torch import nn
from torch.utils.data import DataLoader

import anyrnn

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(2 * x)[0].sin()


def with_tangent(model, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x))).tangent


def scripted(model, x):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:The tensor attr")
@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: model.double()(x.double()),
        lambda model, x: torch.tensor(model.to("meta")(x.to("meta")).shape),
        lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
        with_tangent,
        lambda model, x: torch.jit.trace(model, x[:4], check_trace=False)(x),
        scripted,
        lambda model, x: torch.export.export(model, (x,)).module()(x),
    ],
)
def test_torchs_op_where_kernels_cannot_serve(run, sweeps):
    x = torch.randn(9, 5, 3)
    assert torch.equal(*(run(Model(layer), x) for layer in pair("GRU")))
    assert not sweeps


def node_of(layer, x):
    return type(layer(x)[0].grad_fn).__name__


def test_torchs_op_in_a_worker():
    ours, theirs = pair("GRU")
    loader = DataLoader([X], None, num_workers=1, collate_fn=functools.partial(node_of, ours))
    assert list(loader) == [node_of(theirs, X)]


@pytest.mark.parametrize("keywords", [{}, {"lengths": LENGTHS}])
@pytest.mark.parametrize("transform", ["compile", "fx"])
def test_kernels_run_in_a_compiled_model(transform, keywords, sweeps):
    class Unpacking(Model):
        def forward(self, x):
            y, _ = self.layer(2 * x, **keywords)
            return y.sin()

    graphs, model, x = [], Unpacking(pair("GRU")[0]), torch.randn(9, 5, 3)
    torch.compiler.reset()
    if transform == "fx":
        transformed = torch.fx.symbolic_trace(model)
    else:
        transformed = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(transformed(x), model(x))
    assert len(sweeps) == 2 and len(graphs) <= 2


@designs
def test_lengths_through_torchs_op(kind, options, sweeps, monkeypatch):
    ours, theirs = pair(kind, options)
    x, lengths = turn(ours, torch.randn(9, 5, 3)), [3, 8, 0, 8, 6]
    hx = random_state(theirs, x)
    turn(ours, x)[:, 2] = torch.nan
    monkeypatch.setattr(anyrnn._nn.layers, "prefers_packing", lambda *_: True)
    assert_alike(
        ours,
        theirs,
        lambda layer, *given: layer(*given, lengths=lengths),
        lambda layer, *given: piece_by_piece(layer, *given, lengths, torch.ones(9, 5), torch.zeros(9, 5)),
        x,
        hx,
    )
    assert not sweeps


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_takes_other_lengths():
    layer, x = pair("GRU")[0].requires_grad_(False), torch.randn(9, 5, 3)
    traced = torch.jit.trace(lambda x, n: layer(x, lengths=n), (x, torch.tensor(LENGTHS)), check_trace=False)
    others = torch.tensor([9, 0, 4, 2, 2])
    list(map(assert_close, traced(x, others), layer.double()(x.double(), lengths=others)))


def test_it_fuses_as_a_cell(sweeps):
    (ours, theirs), x = pair("RNN", {"num_layers": 2, "batch_first": True}), torch.randn(5, 9, 3)

    def run(layer, x):
        y, state = anyrnn.scan(layer, x, backend="fused")
        return y, state.transpose(0, 1)

    assert_alike(ours, theirs, run, call, x)
    assert len(sweeps) == 1


def test_a_subclass_with_its_own_forward_is_a_cell_like_torchs():
    reasons = []
    for home in (anyrnn.nn, nn):

        class Doubling(home.GRU):
            def forward(self, x, h=None):
                return super().forward(2 * x, h)

        layer, x = Doubling(3, 7), torch.randn(9, 5, 3)
        reasons.append(anyrnn.explain(layer, x).reason)
        assert_close(anyrnn.scan(layer, x, backend="reference")[0], layer(x)[0])
    assert reasons[0] == reasons[1]


def test_fx_refuses_a_layer_with_hooks():
    model = Model(pair("GRU")[0])
    model.layer.register_forward_hook(lambda *_: None)
    with pytest.raises(TypeError, match="hooks twice"):
        torch.fx.symbolic_trace(model)


def test_flags_in_forward_mode_warn_once():
    layer, x, starts = pair(*DESIGNS[0])[0], torch.randn(9, 5, 3), torch.rand(9, 5) < 0.3
    with pytest.warns(UserWarning, match="LSTM in the reference loop.*torch.func") as caught:
        y, _ = torch.func.jvp(lambda x: layer(x, starts=starts)[0], (x,), (x,))
    caught = [warning for warning in caught if "anyrnn" in str(warning.message)]
    assert len(caught) == 1 and caught[0].filename == __file__ and "backend=" not in str(caught[0].message)
    assert_close(y, layer(x, starts=starts)[0])
