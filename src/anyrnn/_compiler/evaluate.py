"""The meaning of each op in terms of torch. A row value is a tensor `[rows, *shape]`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._compiler.ir import Argument, Kind, Node, Rows, TorchCall
from anyrnn._compiler.ops import POINTWISE, REDUCTIONS, RUNNING
from anyrnn._compiler.views import Layout

Values = dict[Node, Tensor]


class Evaluator:
    """Runs a list of nodes. The choices for each node are made once, here, and not on every step."""

    def __init__(self, nodes: Sequence[Node], device: torch.device) -> None:
        self._calls = [(node, _function(node), node.args) for node in nodes if node.op not in ("const", "torch")]
        # An op with several results runs once for all of them.
        siblings: dict[Any, list[Node]] = {}
        for node in nodes:
            if node.op == "torch":
                siblings.setdefault((repr(dataclasses.replace(node.params, result=None)), node.args), []).append(node)
        self._siblings = {group[0]: group for group in siblings.values()}
        self._calls += [(node, _call, node.args) for node in self._siblings]
        self._calls.sort(key=lambda call: call[0].index)
        self._constants = {node: _constant(node, device) for node in nodes if node.op == "const"}

    def __call__(self, values: Values, rows: int = 0) -> Values:
        """Adds the nodes' values to `values`, which holds their arguments."""
        for node, constant in self._constants.items():
            values[node] = constant.expand(rows, *node.shape) if node.kind is Kind.ROW else constant
        for node, function, args in self._calls:
            if function is _call:
                results = _call(node.params, [values[arg] for arg in args], rows)
                values.update({sibling: _result_of(sibling, results, rows) for sibling in self._siblings[node]})
                continue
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


def _function(node: Node) -> Callable[..., Tensor]:
    shape = (-1, *node.shape) if node.kind is Kind.ROW else node.shape
    if node.op == "cast":
        return lambda value: value.to(node.dtype)
    if node.op in POINTWISE:
        return POINTWISE[node.op].run
    if node.op == "dot":
        return _dot(node)
    if node.op in REDUCTIONS or node.op in RUNNING:
        along, axis = getattr(torch, node.op), node.params - len(node.args[0].shape)
        return lambda value: along(value, axis).to(node.dtype)
    match node.op:
        case "take" | "put":
            return lambda source, index: _indexed(node, source, index).reshape(shape)
        case "checked":
            return lambda ok, value: _checked(node, ok, value)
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
    assert node.op == "total", node
    return lambda rows: rows.sum(0)


def _checked(node: Node, ok: Tensor, value: Tensor) -> Tensor:
    if not ok.all():
        raise failure(node)
    return value


def failure(checked: Node) -> Exception:
    error: Exception = checked.params.error(f"{checked.params.message} at {checked.source}")
    return error


def _indexed(node: Node, source: Tensor, index: Tensor) -> Tensor:
    entries, width = node.params
    source_rows, index_rows = (arg.kind is Kind.ROW for arg in node.args)
    rows = len(source) if source_rows else 1
    index = index.reshape(len(index) if index_rows else 1, -1)
    if source_rows:
        index = index + torch.arange(0, rows * entries, entries, device=index.device)[:, None]
    if node.op == "take":
        return source.reshape(-1, width).index_select(0, index.flatten())
    return source.new_zeros(rows * entries, width).index_add_(0, index.flatten(), source.reshape(-1, width))


def _dot(node: Node) -> Callable[[Tensor, Tensor], Tensor]:
    axes = list(range(len(node.args[0].shape)))
    if not any(arg.is_broadcast for arg in node.args):
        return lambda left, right: (left * right).sum(node.params - len(axes)).to(node.dtype)
    rows = [[len(axes)] if value.kind is Kind.ROW else [] for value in (*node.args, node)]
    return contraction(node.args, rows[:2], rows[2] + [axis for axis in axes if axis != node.params])


def contraction(
    factors: Sequence[Node], leading: Sequence[list[int]], kept: list[int]
) -> Callable[[Tensor, Tensor], Tensor]:
    """`einsum` of two factors, without the repeats of a broadcast. Their own axes are numbered from 0."""
    picks, subscripts, repeated = [], [], set[int]()
    for factor, lead in zip(factors, leading):
        strides = factor.params.strides if factor.op == "view" else [1] * len(factor.shape)
        repeated = {axis for axis, stride in enumerate(strides) if stride == 0} - repeated
        picks.append((..., *(0 if axis in repeated else slice(None) for axis in range(len(strides)))))
        subscripts.append(lead + [axis for axis in range(len(strides)) if axis not in repeated])
    terms = ["".join(chr(ord("a") + axis) for axis in axes) for axes in (*subscripts, kept)]
    equation = "{},{}->{}".format(*terms)
    return lambda left, right: torch.einsum(equation, left[picks[0]], right[picks[1]])


def _view(layout: Layout, source: Node) -> Callable[[Tensor], Tensor]:
    def view(value: Tensor) -> Tensor:
        value = value.contiguous()
        offset = int(value.storage_offset()) + layout.offset
        if source.kind is Kind.ROW:
            return value.as_strided((value.shape[0], *layout.shape), (size, *layout.strides), offset)
        return value.as_strided(layout.shape, layout.strides, offset)

    size = source.size
    return view


def _call(call: TorchCall, args: Sequence[Tensor], rows: int) -> Any:
    def fill(item: Any) -> Any:
        if isinstance(item, Argument) and item.axis is not None:
            return (
                args[item.position].reshape(rows, *item.shape).movedim(0, item.axis).flatten(item.axis, item.axis + 1)
            )
        if isinstance(item, Argument):
            return args[item.position].reshape(item.shape)
        if isinstance(item, Rows):
            return item.factor * rows
        return [fill(part) for part in item] if isinstance(item, list) else item

    return call.function(*map(fill, call.args), **{name: fill(item) for name, item in call.kwargs.items()})


def _result_of(node: Node, results: Any, rows: int) -> Tensor:
    result: Tensor = results if node.params.result is None else results[node.params.result]
    if node.kind is not Kind.ROW:
        return result.reshape(node.shape)
    if node.params.outer > 1:
        result = result.reshape(node.params.outer, rows, -1).transpose(0, 1)
    return result.resolve_conj().resolve_neg().reshape(rows, *node.shape)
