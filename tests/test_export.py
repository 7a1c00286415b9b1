"""export_onnx in ONNX Runtime, and torch's exporters on a converted model."""

import copy
import io
import os
import random
import sys

import onnx
import onnxruntime
import pytest
import torch
from cells import Elman, Nested, sequence
from exported_steps import CELLS, Reader, assert_equals_scan, plain
from exported_steps import path as path
from oracle import assert_close, python, tensors, widen
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import anyrnn
from anyrnn._tools.onnx import export

X = torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0))


def interface(path):
    session = onnxruntime.InferenceSession(path)
    return {value.name: value.shape for value in session.get_inputs() + session.get_outputs()}


@pytest.mark.parametrize("name", CELLS)
def test_stepped_it_equals_scan(name, path):
    anyrnn.export_onnx(cell := CELLS[name](), X[:1, :1], path)
    assert_equals_scan(path, cell, plain)


def test_nested_values_and_a_learned_initial_state(path):
    cell = Nested(3, 5)
    anyrnn.export_onnx(cell, sequence(cell, 2, 4, 3), str(path))
    state = {"memory.h": ["batch", 5], "memory.slow": ["batch", 2, 5], "count": ["batch"]}
    assert list(interface(path).items()) == [
        ("x.signal", ["batch", 3]),
        ("x.hold", ["batch"]),
        *((f"state.{name}", shape) for name, shape in state.items()),
        ("y.read", ["batch", 2]),
        ("y.positive", ["batch", 5]),
        *((f"next_state.{name}", shape) for name, shape in state.items()),
    ]
    assert_equals_scan(path, cell, lambda rows: (sequence(cell, 9, rows, 3), None))


def test_tokens_and_context(path):
    def make(rows):
        context = {"memory": torch.randn(rows, 6, 3), "mask": torch.arange(6) <= torch.randint(6, (rows, 1))}
        return (torch.randint(11, (9, rows)), torch.randn(9, rows)), context

    cell, (x, context) = Reader(), make(3)
    anyrnn.export_onnx(cell, x, path, context=context)
    assert list(interface(path)) == ["x.0", "x.1", "context.memory", "context.mask", "state", "y", "next_state"]
    assert_equals_scan(path, cell, make)


def test_one_step_as_the_example_and_the_callers_modes(path, capfd, recwarn):
    cell = Elman(3, 3, nn.Dropout(0.5))  # three rows of a vector would pass for its features
    before, weights = torch.get_rng_state(), copy.deepcopy(cell.state_dict())
    with torch.inference_mode(), torch.autocast("cpu"):
        anyrnn.export_onnx(cell, X[0], path)
    assert cell.shape.training and torch.equal(torch.get_rng_state(), before)
    assert all(torch.equal(weight, weights[name]) and weight.requires_grad for name, weight in cell.named_parameters())
    assert capfd.readouterr() == ("", "") and not [w for w in recwarn if w.category is not DeprecationWarning]
    assert os.listdir(path.parent) == [path.name]
    assert_equals_scan(path, cell, plain)


def test_noise_stays_noise_and_a_random_start_is_left_out(path):
    cell = Elman(shape=lambda z: z + torch.randn_like(z))
    cell.initial_state = lambda n: torch.randn(5).expand(n, 5)
    anyrnn.export_onnx(cell, X, path, state=torch.zeros(3, 5))
    session = onnxruntime.InferenceSession(path)
    y, _ = session.run(None, {"x": torch.zeros(99, 3).numpy(), "state": torch.zeros(99, 5).numpy()})
    assert y.std(0).min() > 0.1 and not session.get_modelmeta().custom_metadata_map


def writing(write):
    cell = Elman()
    cell.steps, cell.total, cell.shape = 0, nn.Buffer(torch.zeros(())), lambda z: [write(cell), z][1]
    return cell


def starting_with_integers():
    cell = Elman()
    cell.initial_state, cell.mix = lambda n: torch.zeros(n, 3, dtype=torch.int64), torch.add
    return cell


def named_alike():
    cell = Elman()
    cell.forward = lambda x, h: ({0: h, "0": h}, h)
    return cell


REFUSED = {
    "view": (lambda: Elman(shape=lambda z: z.view(3, 5)), "fails on a batch of 5"),
    "squeeze": (lambda: Elman(shape=lambda z: z.squeeze().softmax(1)), "fails on a batch of 1"),
    "one row": (lambda: Elman(shape=lambda z: z if z.shape[0] > 1 else -z), "on a batch of 1, its y is not"),
    "many rows": (lambda: Elman(shape=lambda z: z if len(z) < 100 else -z), "depends on the batch size"),
    "one size": (lambda: Elman(shape=lambda z: -z if z.shape[0] == 64 else z), "depends on the batch size"),
    "row by row": (lambda: Elman(shape=lambda z: torch.stack(list(z))), "depends on the batch size"),
    "branch": (lambda: Elman(shape=lambda z: z if z.sum() > 0 else -z), "torch.export cannot trace"),
    "attribute": (lambda: writing(lambda cell: setattr(cell, "steps", cell.steps + 1)), "writes to cell.steps"),
    "buffer": (lambda: writing(lambda cell: cell.total.add_(1)), "writes to total"),
    "python noise": (lambda: Elman(shape=lambda z: z * random.random()), "random numbers in Python"),
    "op": (lambda: Elman(shape=torch.special.bessel_j0), "cannot translate.*bessel_j0"),
    "dtype": (starting_with_integers, "turns state from torch.int64 into torch.float32"),
    "names": (named_alike, "named y.0"),
    "script": (lambda: torch.jit.script(nn.GRUCell(3, 5)), "TorchScript"),
    "width": (lambda: nn.GRUCell(4, 5), "check the shape of x"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_a_cell_that_no_model_can_equal_is_refused(name, path):
    make, message = REFUSED[name]
    path.write_bytes(b"the last good model")
    with pytest.raises(ValueError, match=message):
        anyrnn.export_onnx(make(), X, path)
    assert os.listdir(path.parent) == [path.name] and path.read_bytes() == b"the last good model"


def test_a_wrong_translation_is_refused(path, monkeypatch):
    def spoiled(*arguments):
        translated = translate(*arguments)
        next(node for node in translated.model.graph if node.op_type == "Tanh").op_type = "Softsign"
        return translated

    translate = export.translate
    monkeypatch.setattr(export, "translate", spoiled)
    with pytest.raises(ValueError, match="wrong in ONNX Runtime"):
        anyrnn.export_onnx(Elman(), X, path)
    assert not os.listdir(path.parent)


def test_bad_arguments(path):
    for error, message, arguments in [
        (TypeError, "cell must be", (nn.GRUCell, X, path)),
        (TypeError, "x must be", (Elman(), X.numpy(), path)),
        (TypeError, "path must be", (Elman(), X, io.BytesIO())),
        (ValueError, "path must name a file", (Elman(), X, path.parent)),
        (ValueError, "path must name a file", (Elman(), X, path / "step.onnx")),
        (ValueError, "meta device", (Elman().to("meta"), X.to("meta"), path)),
        (ValueError, "one direction", (nn.GRU(3, 5, bidirectional=True), X, path)),
    ]:
        with pytest.raises(error, match=message):
            anyrnn.export_onnx(*arguments)


@pytest.mark.parametrize("package", ["onnx", "onnxscript", "onnxruntime"])
def test_a_missing_package_is_named(package, path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"import of {package} halted.*\[onnx\]"):
        anyrnn.export_onnx(Elman(), X, path)


def test_onnx_is_imported_only_for_an_export():
    source = f"""
        import sys
        sys.path.insert(0, {os.path.dirname(os.path.dirname(anyrnn.__file__))!r})
        from anyrnn import *
        print([name for name in sys.modules if name.startswith("onnx")])
    """
    assert python(source) == "[]\n"


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(3, 5, 2, bidirectional=True)

    def forward(self, x):
        return self.layer(2 * x)


class Packing(Padded):
    def forward(self, x, lengths):
        y, state = self.layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(y)[0], state


def through_onnx(model, *arguments, dynamo=False):
    if dynamo:
        file = io.BytesIO(torch.onnx.export(model, arguments, verbose=False).model_proto.SerializeToString())
    else:
        torch.onnx.export(model, arguments, file := io.BytesIO(), dynamo=False)
    assert {"LSTM", "GRU"} & {node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node}
    session = onnxruntime.InferenceSession(file.getvalue())
    given = {value.name: leaf.numpy() for value, leaf in zip(session.get_inputs(), arguments, strict=True)}
    return list(map(torch.from_numpy, session.run(None, given)))


EXPORTERS = {
    "onnx": through_onnx,
    "onnx by dynamo": lambda *given: through_onnx(*given, dynamo=True),
    "strict export": lambda model, *given: torch.export.export(model, given, strict=True).module()(*given),
    "trace": lambda model, *given: torch.jit.trace(model, given)(*given),
    "script": lambda model, *given: torch.jit.script(model)(*given),
}
MODELS = [
    *((Padded, name) for name in ("onnx", "onnx by dynamo", "strict export")),
    *((Packing, name) for name in ("onnx", "trace", "script")),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("make", "exporter"), MODELS)
def test_a_converted_model_exports_as_before(make, exporter, monkeypatch):
    monkeypatch.setattr("anyrnn._run.route.kernels_win", lambda *_: True)
    model, arguments = make().eval(), [X, torch.tensor([2, 4, 1])][: 1 + (make is Packing)]
    expected = copy.deepcopy(model).double()(*map(widen, arguments))
    for ours, theirs in zip(
        tensors(EXPORTERS[exporter](anyrnn.convert(model), *arguments)), tensors(expected), strict=True
    ):
        assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore")
def test_a_converted_layer_exports_as_the_model_itself():
    layer = nn.GRU(3, 5)
    expected = layer(X)
    for ours, theirs in zip(through_onnx(anyrnn.convert(layer), X), expected, strict=True):
        assert_close(ours, theirs)
    with pytest.raises(TypeError, match="by keyword"):
        layer(X, None, [4, 4, 4])
