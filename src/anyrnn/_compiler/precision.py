"""A half-precision program in float32, which is all that a CPU computes in at any speed."""

import dataclasses
from typing import Any

import torch

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import HALVES, Node, ancestors
from anyrnn._compiler.program import Program
from anyrnn._core.specs import RowSpec
from anyrnn._core.trees import mapped


def is_half_precision(program: Program) -> bool:
    """As a whole. A float32 cell that rounds a value to half precision means that rounding."""
    return program.interface.autocast or any(dtype in HALVES for dtype in program.argument_dtypes())


def in_float32(program: Program) -> Program:
    """Noise is still drawn in its own dtype, so that it is the loop's."""
    graph, new = Graph(), dict[Node, Node]()
    for node in ancestors(program.step.nodes()):
        graph.source, args, dtype = node.source, [new[arg] for arg in node.args], _widened(node.dtype)
        if node.op == "cast":
            new[node] = graph.cast(args[0], dtype)
            continue
        params = node.params
        if node.op == "torch":
            params = dataclasses.replace(params, args=mapped(_widened, params.args))
            params = dataclasses.replace(params, kwargs=mapped(_widened, params.kwargs))
        new[node] = graph.rebuild(dataclasses.replace(node, params=params, dtype=dtype), args)

    def widened(specs: tuple[RowSpec, ...]) -> tuple[RowSpec, ...]:
        return tuple(spec._replace(dtype=_widened(spec.dtype)) for spec in specs)

    old = program.interface
    interface = old._replace(
        sequences=widened(old.sequences),
        context=widened(old.context),
        state=widened(old.state),
        outputs=widened(old.outputs),
    )
    return Program(graph, program.step.replaced(new), interface)


def _widened(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value
