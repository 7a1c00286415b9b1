"""Which nodes a backend has kernels for."""

from collections.abc import Container, Mapping

import torch

from anyrnn._compiler.ir import Node
from anyrnn._compiler.ops import REDUCTIONS, RUNNING
from anyrnn._compiler.partition import Sweep
from anyrnn._errors import NotFusable, dtype_name


class Support:
    def __init__(self, pointwise: Mapping[torch.dtype, Container[str]]) -> None:
        """Given its pointwise ops for each dtype. All else follows from those."""
        self._pointwise = pointwise

    def has_kernel(self, node: Node) -> bool:
        """For a node of the IR that is computed for each row."""
        if any(value.dtype not in self._pointwise for value in (node, *node.args)):
            return False
        if node.op in ("matmul", "outer", "total"):
            return node.dtype.is_floating_point
        if node.op in ("input", "const", "view", "cat", "cast", "take", "checked"):
            return True
        op = {**REDUCTIONS, **RUNNING, "put": "add", "dot": "mul"}.get(node.op, node.op)
        return op != "torch" and op in self._pointwise[node.args[0 if node.op == "put" else -1].dtype]

    def require(self, sweep: Sweep) -> None:
        given = [*sweep.inputs, *sweep.constants]
        for node in (*sweep.loop, *sweep.row_values(), *sweep.sums, *sweep.constants):
            values = [node] if node in given else [node, *node.args]
            if any(value.dtype is torch.float64 for value in values):
                raise NotFusable("it computes in float64, and kernels compute in float32")
            if node.op == "torch" and node not in given:
                raise NotFusable(f"{node.params.name} at {node.source} has no kernel, and the next state depends on it")
            if not (node.dtype in self._pointwise if node in given else self.has_kernel(node)):
                raise NotFusable(f"{node.op} at {node.source} has no kernel for {dtype_name(values[-1].dtype)}")
