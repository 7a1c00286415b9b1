"""The meaning of each op in terms of torch. A row value is a tensor `[rows, *shape]`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._compiler.ir import Argument, Kind, Node, TorchCall
from anyrnn._compiler.ops import POINTWISE, REDUCTIONS
from anyrnn._compiler.views import Layout

Values = dict[Node, Tensor]


class Evaluator:
    """Runs a list of nodes. The choices for each node are made once, here, and not on every step."""

    def __init__(self, nodes: Sequence[Node], device: torch.device) -> None:
        self._calls = [(node, _function(node, device), node.args) for node in nodes if node.op != "const"]
        self._constants = {node: _constant(node, device) for node in nodes if node.op == "const"}

    def __call__(self, values: Values, rows: int = 0) -> Values:
        """Adds the nodes' values to `values`, which holds their arguments."""
        for node, constant in self._constants.items():
            values[node] = constant.expand(rows, *node.shape) if node.kind is Kind.ROW else constant
        for node, function, args in self._calls:
            result = function(*[values[arg] for arg in args])
            if node.op == "copy" and node.kind is not args[0].kind:
                result = result.expand(rows, *node.shape)
            values[node] = result
        return values


def _constant(node: Node, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return (
            torch.tensor(node.params, dtype=torch.float64 if node.dtype.is_floating_point else node.dtype, device="cpu")
            .to(device, node.dtype)
            .expand(node.shape)
        )


def _function(node: Node, device: torch.device) -> Callable[..., Tensor]:
    shape = (-1, *node.shape) if node.kind is Kind.ROW else node.shape
    if node.op == "cast":
        return lambda value: value.to(node.dtype)
    if node.op in POINTWISE:
        return POINTWISE[node.op].run
    if node.op in REDUCTIONS:
        reduction = getattr(torch, node.op)
        return lambda value: reduction(value, -1).to(node.dtype)
    match node.op:
        case "view":
            return _view(node.params, node.args[0])
        case "cat":
            outer = (-1, node.params) if node.kind is Kind.ROW else (node.params,)
            shapes = [(*outer, part.size // node.params) for part in node.args]
            return lambda *parts: torch.cat(list(map(torch.reshape, parts, shapes)), -1).reshape(shape)
        case "matmul":
            _, k, n = node.params
            return lambda rows, weight: torch.mm(rows.reshape(-1, k), weight.reshape(k, n)).view(shape)
        case "outer":
            _, k, n = node.params
            return lambda left, right: torch.mm(left.reshape(-1, k).t(), right.reshape(-1, n)).view(shape)
        case "total":
            return lambda rows: rows.sum(0)
    return lambda *args: _call(node.params, args).reshape(shape)


def _view(layout: Layout, source: Node) -> Callable[[Tensor], Tensor]:
    def view(value: Tensor) -> Tensor:
        value = value.contiguous()
        offset = int(value.storage_offset()) + layout.offset
        if source.kind is Kind.ROW:
            return value.as_strided((value.shape[0], *layout.shape), (size, *layout.strides), offset)
        return value.as_strided(layout.shape, layout.strides, offset)

    size = source.size
    return view


def _call(call: TorchCall, args: Sequence[Tensor]) -> Tensor:
    def fill(item: Any) -> Any:
        if isinstance(item, Argument):
            return args[item.position].reshape(item.shape)
        return [fill(part) for part in item] if isinstance(item, list) else item

    result = call.function(*map(fill, call.args), **{name: fill(item) for name, item in call.kwargs.items()})
    chosen: Tensor = result if call.result is None else result[call.result]
    return chosen
