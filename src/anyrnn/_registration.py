"""What `import anyrnn` tells torch, so that a saved program loads. It waits until torch is imported by someone else.

Nothing of anyrnn's is imported here: this may run in the middle of the import of any of its modules.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

SCHEMA = (
    "str program, Tensor[] tensors, Tensor? lengths, Tensor? mask, Tensor? starts, Tensor? detach, bool reverse, "
    "bool batch_first, int? memory, str backend, bool keeps_tape, int serial, Tensor? beside"
)


class _AfterImport:
    """A finder on `sys.meta_path` that leaves the finding to the others."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[], object]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in self.actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self.actions.pop(name, int)())
        return spec


def _lazily(module: str, name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(importlib.import_module(f"anyrnn._graph.{module}"), name)(*args, **kwargs)


def _define_ops() -> None:
    """See `_graph/op.py`."""
    import torch

    def define(name: str, schema: str, *tags: Any) -> None:
        op, prefix = f"anyrnn::{name}", "backward" if name == "scan_backward" else "forward"
        torch.library.define(op, f"({schema}) -> Tensor[]", tags=(torch.Tag.cudagraph_unsafe, *tags))
        torch.library.impl(op, "default", _lazily("op", prefix))
        torch.library.register_fake(op, _lazily("op", f"fake_{prefix}"))
        set_up = _lazily("op", "set_up") if prefix == "forward" else None
        torch.library.register_autograd(op, _lazily("op", f"differentiate_{prefix}"), setup_context=set_up)

    if not hasattr(torch.ops.anyrnn, "scan"):
        define("scan", SCHEMA)
        define("noisy_scan", SCHEMA, torch.Tag.nondeterministic_seeded)
        define("scan_backward", f"Tensor ticket, Tensor?[] upstream, bool[] wanted, {SCHEMA}")


def register() -> None:
    finder = _AfterImport()
    actions = {
        "torch": _define_ops,
        "torch._dynamo": _lazily("patches", "register"),
        "onnxscript": _lazily("onnx", "register"),
    }
    for name, action in actions.items():
        if name in sys.modules:
            action()
        else:
            finder.actions[name] = action
    sys.meta_path.insert(0, finder)
