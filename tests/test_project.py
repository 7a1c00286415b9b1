"""The package's shape, the examples in its docs, and its benchmarks."""

import ast
import doctest
import operator
from pathlib import Path

import pytest
import speed
from torch import nn

import anyrnn

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "anyrnn"
# A part imports only from those before it.
LAYERS = """
    _torch _errors _tree _transfer _layout _flags _cell _reference _compiler _capture _backends _autograd _memory
    _subject _frozen _packed _arguments _lookup _dispatch _scan _inspect _export _state _fold _lanes cells _nn data nn
    _demo __main__ __init__
""".split()  # noqa: SIM905


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        relative = path.relative_to(PACKAGE)
        layer = LAYERS.index(relative.parts[0].removesuffix(".py"))
        for name in imports(path):
            package, part = [*name.split("."), ""][:2]
            assert package != "anyrnn" or part not in LAYERS[layer + 1 :], f"{relative} imports {name}"
            assert package != "llvmlite" or relative.parts[:2] == ("_backends", "cpu"), f"{relative} imports {name}"
            assert package != "triton" or relative.parts[:2] == ("_backends", "triton"), f"{relative} imports {name}"
            assert package != "torch" or "._" not in name or relative.parts[0] in ("_capture", "_torch.py"), (
                f"{relative} imports {name}"
            )


def test_only_the_contracts_names_are_public():
    def public(owner, inherited=object):
        return " ".join(name for name in dir(owner) if not name.startswith("_") and not hasattr(inherited, name))

    assert (
        public(anyrnn)
        == "NotFusable Stateful cells check convert data explain export_onnx fold freeze nn scan to_dense"
    )
    assert public(anyrnn.nn) == "GRU LSTM RNN Recurrent"
    assert public(anyrnn.nn.Recurrent(nn.GRUCell(1, 1)), nn.Module()) == "batch_first cells dropout reverse_cells"
    assert public(anyrnn.data) == "Lanes"
    assert public(anyrnn.data.Lanes) == "set_epoch"
    assert public(anyrnn.Stateful(nn.GRUCell(1, 1)), nn.Module()) == (
        "cell clear connected detach forget forget_idle keys load restore save scratch set_state snapshot state step"
    )


@pytest.mark.parametrize(
    "name",
    ["scan", "check", "explain", "freeze", "fold", "to_dense", "Stateful", "data.Lanes", "convert", "export_onnx"]
    + [f"nn.{name}" for name in anyrnn.nn.__all__],
)
def test_docstring_examples(name):
    example = doctest.DocTestParser().get_doctest(operator.attrgetter(name)(anyrnn).__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0 == failed


def test_the_speed_benchmark_agrees_with_its_peers(capsys):
    speed.main(["--shapes", "12,3,19", "--seconds", "0", "--skip", "JAX", "compiled cell"])
    assert capsys.readouterr().out.count("geometric mean") == 5
