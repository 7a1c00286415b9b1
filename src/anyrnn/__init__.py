"""Write one step of a recurrence in plain PyTorch; run it over time as a fused kernel."""

import importlib as _importlib
import typing as _typing

from anyrnn import _registration

__version__ = "0.2.0"
__all__ = [
    "NotFusable",
    "Stateful",
    "cells",
    "check",
    "convert",
    "data",
    "explain",
    "export_c",
    "export_onnx",
    "fold",
    "freeze",
    "fuse",
    "generate",
    "nn",
    "report",
    "revert",
    "scan",
    "to_dense",
]

if _typing.TYPE_CHECKING:
    from anyrnn import cells, data, nn
    from anyrnn._core.errors import NotFusable
    from anyrnn._fold.dense import to_dense
    from anyrnn._fold.fold import fold
    from anyrnn._generate import generate
    from anyrnn._loops.fuse import fuse, report, revert
    from anyrnn._nn.convert import convert
    from anyrnn._run.frozen import freeze
    from anyrnn._scan import scan
    from anyrnn._state.stateful import Stateful
    from anyrnn._tools.check import check
    from anyrnn._tools.explain import explain
    from anyrnn._tools.export_c import export_c
    from anyrnn._tools.onnx.export import export_onnx
else:
    # Names load on first use, so that `python -m anyrnn --help` does not wait for torch.
    _HOMES = {
        "NotFusable": "_core.errors",
        "check": "_tools.check",
        "convert": "_nn.convert",
        "fuse": "_loops.fuse",
        "report": "_loops.fuse",
        "revert": "_loops.fuse",
        "explain": "_tools.explain",
        "export_c": "_tools.export_c",
        "export_onnx": "_tools.onnx.export",
        "scan": "_scan",
        "generate": "_generate",
        "Stateful": "_state.stateful",
        "freeze": "_run.frozen",
        "fold": "_fold.fold",
        "to_dense": "_fold.dense",
    }

    def __getattr__(name):
        if name in ("cells", "data", "nn"):
            return _importlib.import_module(f"anyrnn.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'anyrnn' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"anyrnn.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})


_registration.register()
