"""The package's shape, the examples in its docs, and its benchmarks."""

import ast
import doctest
import graphlib
import operator
import re
from pathlib import Path

import pytest
import speed
from torch import nn

import anyrnn

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "anyrnn"
# A part imports only from those before it.
LAYERS = """
    _registration _torch _core _batch _compiler _codegen _cell _watch _trace _rerun _run _graph _scan _generate _state
    _fold _lanes cells _nn _loops _tools data nn _demo __main__ __init__
""".split()  # noqa: SIM905
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    needs = {}
    for module, path in MODULES.items():
        parts, names = module.split("."), list(imports(path))
        for name in names:
            package, part = [*name.split("."), ""][:2]
            assert package != "anyrnn" or part not in LAYERS[LAYERS.index(parts[1]) + 1 :], f"{module} imports {name}"
            assert package != "llvmlite" or parts[1:3] == ["_codegen", "cpu"], f"{module} imports {name}"
            assert package != "triton" or parts[1:3] == ["_codegen", "triton"], f"{module} imports {name}"
        needs[module] = MODULES.keys() & {*names, *(name.rpartition(".")[0] for name in names)}
    graphlib.TopologicalSorter(needs).prepare()  # raises on a cycle, also within a part


def test_torchs_private_names_are_in_one_module():
    for module, path in MODULES.items():
        names = [ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        private = [name for name in [*names, *imports(path)] if re.match(r"torch(\.\w+)*\._[a-zA-Z]", name)]
        assert not private or module == "anyrnn._torch", f"{module} uses {private}"


def test_tests_share_code_through_helpers():
    for path in Path(__file__).parent.glob("*.py"):
        assert not [name for name in imports(path) if name.startswith("test_")], path.name


def test_only_the_contracts_names_are_public():
    def public(owner, inherited=object):
        return " ".join(name for name in dir(owner) if not name.startswith("_") and not hasattr(inherited, name))

    assert (
        public(anyrnn) == "NotFusable Stateful cells check convert data explain export_c export_onnx fold freeze fuse "
        "generate nn report revert scan to_dense"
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
    [
        "scan",
        "generate",
        "check",
        "explain",
        "freeze",
        "fold",
        "to_dense",
        "Stateful",
        "data.Lanes",
        "convert",
        "fuse",
        "report",
        "revert",
        "export_c",
        "export_onnx",
    ]
    + [f"nn.{name}" for name in anyrnn.nn.__all__],
)
def test_docstring_examples(name):
    example = doctest.DocTestParser().get_doctest(operator.attrgetter(name)(anyrnn).__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0 == failed


def test_the_speed_benchmark_agrees_with_its_peers(capsys):
    speed.main(["--shapes", "12,3,19", "--seconds", "0", "--skip", "JAX", "compiled cell"])
    assert capsys.readouterr().out.count("geometric mean") == 5
