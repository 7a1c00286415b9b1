"""Write one step of a recurrence in plain PyTorch; run it over time as a fused kernel."""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"
__all__ = ["NotFusable", "check", "explain", "scan"]

if _typing.TYPE_CHECKING:
    from anyrnn._errors import NotFusable
    from anyrnn._inspect.check import check
    from anyrnn._inspect.explain import explain
    from anyrnn._scan import scan
else:
    # Names load on first use, so that `python -m anyrnn --help` does not wait for torch.
    _HOMES = {"NotFusable": "_errors", "check": "_inspect.check", "explain": "_inspect.explain", "scan": "_scan"}

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'anyrnn' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"anyrnn.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
