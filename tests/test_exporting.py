"""Whole models under torch.export, torch.onnx.export and torch.jit.trace, and programs as text."""

import base64
import io
import zlib
from pathlib import Path

import onnxruntime
import pytest
import torch
from cells import Elman, LayerNormLSTM
from models import MODELS, Model, assert_same_as_eager, call_for
from oracle import assert_close, python
from torch import nn
from torch.export import Dim

import anyrnn
from anyrnn._compiler import serialize

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")

STORED = Path(__file__).parent / "fixtures" / "program-v1.txt"


def example(model):
    x, flags = call_for(model, 7, 4)
    steps, rows = Dim("T", min=2), Dim("B", min=2)
    axes = {0: rows, 1: steps} if model.batch_first else {0: steps, 1: rows}
    shapes = {"x": axes} | {name: {0: rows} if name == "lengths" else axes for name in flags}
    return {"args": (x.detach(),), "kwargs": flags, "dynamic_shapes": shapes}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_an_exported_program_takes_other_sizes_and_trains(name):
    model, file = MODELS[name](), io.BytesIO()
    torch.export.save(torch.export.export(model, **example(model)), file)
    loaded = torch.export.load(file).module()
    weights = [loaded.get_parameter(name) for name, _ in model.named_parameters()]
    for steps, rows in [(11, 6), (2, 3)]:
        assert_same_as_eager(loaded, model, *call_for(model, steps, rows), weights)


@pytest.mark.parametrize("name", ["from None", "two layers"])
def test_strict_export(name):
    model = MODELS[name]()
    assert_same_as_eager(
        torch.export.export(model, **example(model), strict=True).module(), model, *call_for(model, 9, 5)
    )


@pytest.mark.parametrize("imports", ["anyrnn, torch", "torch, anyrnn"])
@pytest.mark.sampled
def test_it_loads_in_a_process_that_has_only_imported_anyrnn(imports, tmp_path):
    model = MODELS["every flag"]()
    torch.export.save(torch.export.export(model, **example(model)), tmp_path / "model.pt2")
    x, flags = call_for(model, 12, 3)
    torch.save((x, flags, model(x, **flags)), tmp_path / "call.pt")
    python(f"""
        import {imports}
        x, flags, expected = torch.load({str(tmp_path / "call.pt")!r})
        found = torch.export.load({str(tmp_path / "model.pt2")!r}).module()(x, **flags)
        assert all(map(torch.equal, found, expected))
    """)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("memory", "staged", "a pair")])
@pytest.mark.sampled
def test_onnx_has_a_loop(name):
    model = MODELS[name]().eval()
    if name == "learned state":
        program = torch.onnx.export(torch.export.export(model, **example(model)), verbose=False)
    else:
        program = torch.onnx.export(model, **example(model), verbose=False)
    assert {"Scan", "GRU"} & {node.op_type for node in program.model.graph}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for steps, rows in [(11, 6), (2, 1)]:
        x, flags = call_for(model, steps, rows)
        given = {"x": x} | flags
        found = session.run(None, {value.name: given[value.name].numpy(force=True) for value in session.get_inputs()})
        for ours, theirs in zip(found, model(x, **flags), strict=True):
            assert_close(torch.from_numpy(ours), theirs)


@pytest.mark.parametrize("name", ["torch's cell", "learned state", "from None", "context", "two layers", "Recurrent"])
def test_jit_trace_passes_its_check_and_takes_other_flags(name):
    model, file = MODELS[name](), io.BytesIO()
    x, flags = call_for(model, 7, 4)
    torch.jit.save(torch.jit.trace(model, (x.detach(), *flags.values())), file)
    file.seek(0)
    loaded = torch.jit.load(file)
    assert_same_as_eager(loaded, model, *call_for(model, 11, 6), list(loaded.parameters()))
    with pytest.raises(RuntimeError, match=r"lengths must have shape|shapes cannot be multiplied"):
        loaded(x if flags else x[..., :2], *[of[:1] if name == "lengths" else of for name, of in flags.items()])


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_what_cannot_be_a_loop_is_named_or_unrolled():
    model = Model(Elman(shape=lambda z: z - z.mean(0)), ("lengths",))
    with pytest.raises(anyrnn.NotFusable, match=r"anyrnn cannot export.*mixes the rows.*unrolled"):
        torch.export.export(model, **example(model))
    x = torch.randn(5, 4, 3)
    assert_close(torch.export.export(model, (x,)).module()(x)[0], model(x)[0])
    with pytest.raises(RuntimeError, match="anyrnn cannot export or trace a Stateful"):
        torch.jit.trace(anyrnn.Stateful(Elman()), x)
    noisy = MODELS["dropout"]()
    with pytest.raises(Exception, match="anyrnn cannot export this cell to ONNX, because it draws noise"):
        torch.onnx.export(noisy, **example(noisy), verbose=False)


def test_a_step_that_asks_for_the_grad_mode_is_exported_in_the_callers():
    model, x = Model(Elman(shape=lambda z: z if torch.is_grad_enabled() else -z), ()), torch.randn(5, 4, 3)
    with torch.no_grad():
        assert_close(torch.export.export(model, (x,)).module()(x)[0], model(x)[0])


def stored_call(text):
    torch.manual_seed(0)
    cell, x = LayerNormLSTM(3, 5), torch.randn(6, 2, 3)
    weights = [cell.from_x.weight, *cell.norm_x.parameters(), cell.from_h.weight, *cell.norm_h.parameters()]
    tensors = [*weights, *cell.norm_c.parameters(), x, *cell.initial_state(2)]
    y = torch.ops.anyrnn.scan(text, tensors, None, None, None, None, False, False, None, "auto", False, 0, None)[0]
    return cell, x, y


def test_a_program_of_the_first_format_runs():
    cell, x, y = stored_call(STORED.read_text().strip())
    expected = anyrnn.scan(cell, x, backend="reference")[0]
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(of.square().sum(), cell.from_h.weight)[0] for of in (y, expected)))


@pytest.mark.parametrize(
    ("old", "new"), [('"tanh"', '"tanh); import os; (0"'), ('["tuple", 20]', '["tuple", "20); exit(3"]'), ("[[", "")]
)
def test_the_text_of_a_program_never_becomes_code(old, new):
    data = zlib.decompress(base64.b64decode(STORED.read_text().removeprefix(serialize.PREFIX))).decode()
    assert old in data
    with pytest.raises(ValueError, match="anyrnn cannot load this program"):
        stored_call(serialize.PREFIX + base64.b64encode(zlib.compress(data.replace(old, new).encode())).decode())
    with pytest.raises(ValueError, match="upgrade anyrnn"):
        stored_call("anyrnn-9:")


def test_a_layer_keeps_torchs_op_where_that_serves():
    graph = torch.export.export(Model(anyrnn.convert(nn.GRU(3, 5)), ()), (torch.randn(5, 4, 3),)).graph
    assert "aten.gru" in str(graph) and "anyrnn" not in str(graph)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_with_a_computed_weight_and_with_two_draws():
    class Twice(nn.Linear):
        def forward(self, x):
            weight = self.weight * 2

            def step(x, h):
                return nn.functional.dropout(torch.tanh(x + h @ weight), 0.5, self.training)

            return torch.stack([anyrnn.scan(step, x, x[0])[0] for _ in range(2)])

    model, x = Twice(3, 3), torch.randn(6, 4, 3)
    assert_close(torch.jit.trace(model.eval(), x)(x), model(x))
    traced = torch.jit.trace(model.train(), x, check_trace=False)
    assert not any(torch.equal(*traced(x)) for _ in range(3))
