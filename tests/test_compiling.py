"""Under torch.compile, a scan is one op of one graph."""

import copy
import functools
import gc
import types

import pytest
import torch
from cells import Elman, LayerNormLSTM
from models import MODELS, assert_same_as_eager, call_for
from oracle import assert_close, python
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import anyrnn
from anyrnn._graph import op


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(model, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(model, backend=counter, **{"fullgraph": True} | options), counter


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_one_graph_for_all_sizes(name):
    model = MODELS[name]()
    fast, counter = compiled(model, dynamic=True)
    for steps, rows in [(7, 4), (11, 6), (2, 9)]:
        assert_same_as_eager(fast, model, *call_for(model, steps, rows))
    assert counter.frame_count == 1
    ops = [str(node.target) for node in counter.graphs[0].graph.nodes]
    assert any(op.startswith("anyrnn.") for op in ops) and not any("wrap" in op or "tanh" in op for op in ops)


@pytest.mark.parametrize("name", ["learned state", "two layers"])
@pytest.mark.sampled
def test_with_inductor(name):
    model = MODELS[name]()
    fast, counter = compiled(model, "inductor")
    for steps, rows in [(7, 4), (11, 6), (2, 9)]:
        assert_same_as_eager(fast, model, *call_for(model, steps, rows))
    assert counter.frame_count == 2  # Dynamo first takes the sizes for constants


def test_the_onnx_loop_is_hidden_from_other_compilers():
    pytest.importorskip("onnxscript")
    ops = [torch.ops.anyrnn.scan.default, torch.ops.anyrnn.noisy_scan.default]
    assert not torch._decomp.get_decompositions(ops)  # which Inductor raises for, where CI is set


def test_a_closure_over_what_the_graph_has_computed():
    def run(x, raw):
        weight, h = raw.tanh(), x.new_zeros(x.shape[1], 3)
        return anyrnn.scan(lambda x, h: torch.tanh(x + h.view(len(h), 1, 3).matmul(weight).view(len(x), -1)), x, h)[0]

    fast, raw = compiled(run)[0], torch.randn(3, 3, requires_grad=True)
    for rows in (1, 4, 5):
        x = torch.randn(6, rows, 3)
        found, expected = fast(x, raw), run(x, raw)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.square().sum(), raw)[0] for y in (found, expected)))


def test_it_follows_settings_and_a_float_costs_one_more_graph():
    settings = types.SimpleNamespace(temperature=1.5, squash=True)
    cell, x = Elman(shape=lambda z: (z.sin() if settings.squash else z) / settings.temperature), torch.randn(5, 4, 3)
    fast = compiled(lambda x: anyrnn.scan(cell, x)[0])[0]
    for settings.temperature in (1.5, 2.5, 3.5, 4.5, 5.5):
        with torch.compiler.set_stance("fail_on_recompile" if settings.temperature > 3 else "default"):
            found = fast(x)
        assert_close(found, anyrnn.scan(cell, x, backend="reference")[0])
    settings.squash = False
    assert_close(fast(x), anyrnn.scan(cell, x, backend="reference")[0])


def test_widths_that_begin_as_symbols():
    config, gru = types.SimpleNamespace(width=5), nn.GRUCell(3, 5)

    def step(x, h):
        h = x.new_zeros(len(x), config.width) if h is None else h
        return gru(x, h).repeat(1, 2).view(-1, 2, config.width).mean(1) / x.shape[1]

    for cell in (gru, step):
        torch.compiler.reset()
        fast = compiled(lambda x, cell=cell: anyrnn.scan(cell, x)[0], dynamic=True)[0]
        for x in (torch.randn(6, 4, 3), torch.randn(7, 9, 3)):
            assert_close(fast(x), anyrnn.scan(cell, x, backend="reference")[0])


@pytest.mark.parametrize("is_special", [lambda rows: rows > 16, lambda rows: rows == 8])
@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_a_branch_on_the_number_of_rows(is_special):
    cell = Elman(shape=lambda z: z * (2 if is_special(len(z)) else 1))
    fast = compiled(lambda x: anyrnn.scan(cell, x)[0], fullgraph=False)[0]
    for rows in (3, 5, 8, 17, 6):
        x = torch.randn(4, rows, 3)
        assert_close(fast(x), anyrnn.scan(cell, x, backend="reference")[0])


def test_a_cell_that_holds_the_number_of_rows_runs_between_graphs():
    def run(x):
        keep = x[0].sin()
        return anyrnn.scan(lambda x, h: torch.tanh(x + h * keep).view(len(keep), -1), x, x[0])[0]

    x = torch.randn(6, 4, 3)
    assert_close(compiled(run, fullgraph=False)[0](x), run(x))
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"anyrnn cannot compile.*other numbers of rows"):
        compiled(run)[0](x)


def test_around_transforms_and_checkpoints():
    cell, x = Elman(), torch.randn(2, 5, 4, 3)
    mapped = torch.func.vmap(torch.func.grad(lambda x: anyrnn.scan(cell, x)[0].sin().sum()))
    assert_close(compiled(mapped, fullgraph=False)[0](x), mapped(x))

    def run(x):
        return anyrnn.scan(lambda x, h: nn.functional.dropout(x) + 0 * h, x, torch.zeros(4, 3))[0].square() / 2

    x = x[0].requires_grad_()
    y = compiled(lambda x: checkpoint(run, x, use_reentrant=False))[0](x)
    assert_close(torch.autograd.grad(y.sum(), x)[0] * x / 2, y)


def test_torchs_layer_as_a_cell_and_a_cell_that_turns_autocast_off():
    layer, inner, x = nn.GRU(3, 5), Elman(), torch.randn(5, 4, 3)

    def island(x, h):
        with torch.autocast("cpu", enabled=False):
            return inner(x, h)

    def run(x):
        return anyrnn.scan(layer, x)[0].sum() + anyrnn.scan(island, x, inner.initial_state(4))[0]

    assert_close(compiled(run)[0](x), run(x))


def test_an_attribute_that_the_graph_sets_first():
    class Gated(Elman):
        def forward(self, x, h):
            return super().forward(x, h) * self.gate

    def run(x):
        cell.gate = x.mean().sigmoid()
        return anyrnn.scan(cell, x)[0]

    cell = Gated()
    fast = compiled(run)[0]
    for x in torch.randn(2, 5, 4, 3):
        assert_close(fast(x), run(x))


def test_two_equal_calls_draw_other_noise():
    cell, x = Elman(shape=nn.Dropout(0.5)), torch.randn(5, 4, 3)

    def run(x):
        return torch.stack([anyrnn.scan(cell, x)[0] for _ in range(2)])

    found = []
    for model in (compiled(run, "inductor")[0], run):
        torch.manual_seed(3)
        found.append(y := model(x))
        found.append(torch.autograd.grad(y.sum(), cell.from_h.weight)[0])
    assert not torch.equal(*found[0])
    list(map(assert_close, found[:2], found[2:]))


def test_the_tape_lives_as_long_as_the_graph_and_can_be_done_without():
    model = MODELS["dropout"]()
    fast, (x, flags) = compiled(model)[0], call_for(model, 6, 4)
    gc.collect()
    before = len(op._tapes)
    y = fast(x, **flags)
    assert len(op._tapes) == before + 1
    del y
    assert len(op._tapes) == before
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        assert_same_as_eager(fast, model, x, flags)


def test_autocast_and_no_grad():
    model = MODELS["from None"]()
    fast, (x, flags) = compiled(model)[0], call_for(model, 6, 4)
    for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with context:
            for ours, theirs in zip(fast(x, **flags), model(x, **flags)):
                assert ours.dtype is theirs.dtype and torch.equal(ours, theirs)


UNCOMPILABLE = {
    "mixes the rows": lambda: functools.partial(anyrnn.scan, Elman(shape=lambda z: z - z.mean(0))),
    "number of rows": lambda: functools.partial(anyrnn.scan, Elman(shape=lambda z: z * 2 if len(z) == 4 else z)),
    "None as zeros": lambda: functools.partial(
        anyrnn.scan, lambda x, h: x.abs() if h is None else h.maximum(x.abs() - 1) + 0 * h
    ),
    "reference": lambda: functools.partial(anyrnn.scan, Elman(), backend="reference"),
    "such as keys": lambda: anyrnn.Stateful(Elman()),
}


@pytest.mark.filterwarnings("ignore:anyrnn runs")
@pytest.mark.parametrize("cause", UNCOMPILABLE)
def test_what_cannot_be_compiled_is_named_or_runs_between_graphs(cause):
    run, x = UNCOMPILABLE[cause](), torch.randn(5, 4, 3)
    twin = copy.deepcopy(run)
    with pytest.raises(Exception, match=f"anyrnn cannot compile.*{cause}.*fullgraph=True"):
        compiled(lambda x: run(x)[0])[0](x)
    if cause != "None as zeros":
        assert_close(compiled(lambda x: run(x.cos())[0], fullgraph=False)[0](x), twin(x.cos())[0])


def test_wrong_lengths_raise():
    cell = LayerNormLSTM(3, 5)
    fast = compiled(lambda x, lengths: anyrnn.scan(cell, x, lengths=lengths)[0])[0]
    with pytest.raises(ValueError, match=r"lengths\[1\] is 9"):
        fast(torch.randn(5, 2, 3), torch.tensor([1, 9]))


def test_layers_when_the_compiler_is_imported_later_and_torchs_own_as_before():
    python("""
        import sys, anyrnn, torch
        ours, theirs, x = anyrnn.nn.GRU(3, 5), torch.nn.GRU(3, 5), torch.randn(4, 2, 3)
        assert "torch._dynamo" not in sys.modules
        assert torch.allclose(torch.compile(ours, fullgraph=True, backend="eager")(x)[0], ours(x)[0], atol=1e-6)
        import pytest
        with pytest.raises(Exception, match="Dynamo does not support RNN"):
            torch.compile(lambda x: theirs(x)[0], fullgraph=True, backend="eager")(x)
    """)
