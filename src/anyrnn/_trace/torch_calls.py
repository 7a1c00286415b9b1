"""Ops that are left to torch as they are. For one on rows, `crosscheck` then tests that it keeps them apart."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyrnn._compiler.graph import MIXES_ROWS
from anyrnn._compiler.ir import Argument, Kind, Node, Number, Rows, TorchCall, Wanted
from anyrnn._core.errors import NotFusable
from anyrnn._torch import tree_map, tree_map_only
from anyrnn._trace.rules import NoKernel
from anyrnn._trace.traced import Batch, Traced

# Linear in whichever one argument is a sum over rows; they turn up in the gradients of derived weights.
_LINEAR_IN_ONE = ("mm", "mv", "bmm", "dot", "tril", "triu", "diagonal", "diag_embed", "flip")


def is_derivative(name: str) -> bool:
    """Each of torch's is linear in its first argument."""
    return name.endswith(("_backward", "_backward_data"))


def is_on_weights(name: str, kinds: Sequence[Kind]) -> bool:
    """A sum over rows may pass only through an op that is linear in it."""
    if Kind.ROW in kinds:
        return False
    return Kind.SUMMED not in kinds or name in _LINEAR_IN_ONE or (is_derivative(name) and Kind.SUMMED not in kinds[1:])


def _with_arguments(batch: Batch, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any], list[Node]]:
    nodes = []

    def place(operand: Any) -> Any:
        if isinstance(operand, float):
            if (derived := batch.markers.find(operand)) is None:
                return operand
            nodes.append(batch.number(derived))
            return Number(len(nodes) - 1)
        if operand.lead != 1:
            raise NoKernel
        nodes.append(operand.node)
        return Argument(len(nodes) - 1, operand.shape, operand.axis)

    args, kwargs = tree_map_only((Traced, float), place, (args, kwargs))
    return args, kwargs, nodes


def _present(result: Any) -> list[tuple[int | None, Tensor]]:
    """A gradient that was not asked for is None."""
    if isinstance(result, Tensor):
        return [(None, result)]
    return [(position, fake) for position, fake in enumerate(result) if fake is not None]


def on_weights(
    batch: Batch, func: Any, args: Any, kwargs: dict[str, Any], result: Any, kind: Kind | None = None
) -> list[Traced]:
    args, kwargs, nodes = _with_arguments(batch, args, kwargs)
    lowered = []
    for position, fake in _present(result):
        node = batch.graph.torch_call(TorchCall(func, args, kwargs, position), nodes, fake.shape, fake.dtype, kind)
        lowered.append(Traced(batch, node, tuple(fake.shape), None))
    return lowered


def on_rows(batch: Batch, func: Any, args: Any, kwargs: dict[str, Any], result: Any, backward: bool) -> list[Traced]:
    """In backward, a result without rows is taken for a sum over them."""
    if batch.is_one_row:
        raise NoKernel
    names = [argument.name for argument in func._schema.arguments]
    _require_rows_untouched(args[0] if args else None, dict(zip(names, args), **kwargs))
    args, kwargs = tree_map(lambda item: _relative_to_rows(item, batch.rows), (args, kwargs))
    args, kwargs, nodes = _with_arguments(batch, args, kwargs)
    # With this, the weights' gradients can wait until after the loop.
    args = tuple(Wanted(len(item)) if name == "output_mask" else item for name, item in zip(names, args))
    linear = func.namespace == "aten" and is_derivative(func.overloadpacket.__name__)
    lowered = []
    for position, fake in _present(result):
        shape, axis = batch.split(fake.shape)
        if 0 in shape:
            lowered.append(batch.full(fake.shape, 0, fake.dtype))
            continue
        if fake.layout is not torch.strided:
            raise NotFusable("gives a sparse tensor")
        if (axis is None and not backward) or any(node.kind is Kind.SUMMED for node in nodes):
            raise NotFusable(MIXES_ROWS)
        call = TorchCall(func, args, kwargs, position, math.prod(shape[: axis or 0]), linear)
        node = batch.graph.torch_call(call, nodes, shape, fake.dtype, Kind.SUMMED if axis is None else Kind.ROW)
        lowered.append(Traced(batch, node, shape, axis))
    return lowered


def like(func: Any, operands: Sequence[Traced], dtype: torch.dtype, kind: Kind) -> Traced:
    """An op that works element by element, on operands of one shape."""
    first = operands[0]
    if first.batch.is_one_row and kind is Kind.ROW:
        raise NoKernel
    args, _, nodes = _with_arguments(first.batch, tuple(operands), {})
    call = TorchCall(func, args, {}, None, math.prod(first.shape[: first.axis or 0]))
    return replace(first, node=first.graph.torch_call(call, nodes, first.shape, dtype, kind))


def _relative_to_rows(item: Any, rows: int) -> Any:
    return Rows(item // rows) if type(item) is int and item > 0 and item % rows == 0 else item


def _require_rows_untouched(first: Any, named: dict[str, Any]) -> None:
    for name in ("dim", "dims", "dimension"):
        if isinstance(first, Traced) and (dims := named.get(name)) is not None:
            for dim in [dims] if isinstance(dims, int) else dims:
                first.feature_axis(dim)
