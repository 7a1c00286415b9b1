"""The meaning of each op in terms of torch. A row value is a tensor `[rows, *shape]`.

A list of nodes becomes one Python function, a line for each, so that a step costs less than the cell's own code.
"""

import functools
import math
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._compiler import compound
from anyrnn._compiler.ir import Argument, Kind, Node, Number, Rows, Shape, Wanted
from anyrnn._compiler.ops import POINTWISE, REDUCTIONS, RUNNING
from anyrnn._compiler.sizes import FIXED, Extents, Size, count_extents, is_multiple, typical
from anyrnn._compiler.views import Strides

Values = dict[Node, Tensor]
Run = Callable[[Values, int, Shape], None]  # given the number of rows, and the extents

# An op of torch that sums over rows, as for an embedding's gradient, may add them one by one. It gets so many at once.
PIECE_ROWS = 512


class Evaluator:
    def __init__(
        self,
        nodes: Sequence[Node],
        device: torch.device,
        needed: Collection[Node] | None = None,
        portable: bool = False,
    ) -> None:
        """If only some nodes are `needed` afterwards, the others are freed early, or skipped.

        A `portable` one is for an exporter to trace: it uses no strides, holds no tensors, and checks no values.
        """
        self._run = (_PortableWriter if portable else _Writer)(nodes, device, needed).function()

    def __call__(self, values: Values, rows: int = 0, extents: Extents = FIXED) -> Values:
        """Adds the nodes' values to `values`, which holds their arguments."""
        self._run(values, rows, extents.values)
        return values


class _Writer:
    def __init__(
        self, nodes: Sequence[Node], device: torch.device, needed: Collection[Node] | None, in_pieces: bool = True
    ) -> None:
        own, self._device, self._in_pieces = set(nodes), device, in_pieces
        self._needed = own if needed is None else own.intersection(needed)
        self._shortcuts = {node: found for node in nodes if needed is not None and (found := _shortcut(node, own))}
        used = set(self._needed)
        for node in reversed(nodes):
            used.update(self._args(node) if node in used else ())
        self._nodes = [node for node in nodes if node in used]
        self._given = sorted(used - own, key=lambda node: node.index)
        self._namespace: dict[str, Any] = {"torch": torch}
        self._lines: list[str] = []
        self._contiguous: set[Node] = set()
        # An op with several results runs once for all of them.
        self._siblings: dict[Any, list[Node]] = {}
        for node in self._nodes:
            if node.op == "torch":
                self._siblings.setdefault(node.call, []).append(node)

    def _args(self, node: Node) -> tuple[Node, ...]:
        return self._shortcuts[node][1] if node in self._shortcuts else node.args

    def _name(self, value: Any) -> str:
        name = f"c{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def function(self) -> Run:
        lines = self._lines
        lines += [f"n{at} = extents[{at}]" for at in range(count_extents(self._given + self._nodes))]
        lines += [f"{_variable(node)} = values[{self._name(node)}]" for node in self._given]
        last_use = {arg: node for node in self._nodes for arg in self._args(node)}
        for node in self._nodes:
            if node.op == "torch":
                self._call(node)
            else:
                expression = self._expression(node)
                lines.append(f"{_variable(node)} = {expression}")
            if node in self._needed:
                lines.append(f"values[{self._name(node)}] = {_variable(node)}")
            lines += [f"del {_variable(arg)}" for arg in dict.fromkeys(self._args(node)) if last_use[arg] is node]
        source = "\n    ".join(["def run(values, rows, extents):", *lines, "return"])
        exec(compile(source, "<anyrnn stage>", "exec"), self._namespace)
        run: Run = self._namespace["run"]
        return run

    def _expression(self, node: Node) -> str:
        args = list(map(_variable, self._args(node)))
        listed, shape = ", ".join(args), _sizes(node, node.shape)
        if node in self._shortcuts:
            return f"{self._name(self._shortcuts[node][0])}({listed})"
        match node.op:
            case "const" if isinstance(node.params, Size):
                return f"{self._full(node, '()')}.expand({shape})"
            case "const" if node.kind is Kind.ROW or count_extents(node):
                return f"{self._name(_constant(node, self._device))}.expand({shape})"
            case "const":
                return self._name(_constant(node, self._device).expand(node.shape))
            case "copy" if node.kind is not node.args[0].kind:
                return f"{listed}.contiguous().expand({shape})"
            case "cast":
                return f"{listed}.to({node.dtype})"
            case "view":
                return self._view(node)
            case "cat":
                return _cat(node)
            case "matmul":
                (m, k, n), (left, right) = node.params, node.args
                product = f"torch.mm({_matrix(left, k)}, {_reshaped(right, (k, n))})"
                return product if m == 1 and n > 1 else f"{product}.view({shape})"
            case "outer":
                (_, k, n), (left, right) = node.params, node.args
                return f"{self._name(compound.summed_outer)}({_matrix(left, k)}, {_matrix(right, n)}).view({shape})"
            case "total":
                return f"{listed}.sum(0)"
            case "dot":
                return f"{self._name(compound.dot(node))}({listed})"
            case "checked":
                return f"{self._name(compound.checked)}({self._name(node)}, {listed})"
            case "take" | "put":
                sizes = *node.params, node.args[1].size, *node.shape
                return f"{self._name(compound.indexed)}({self._name(node)}, {sizes}, {listed})"
        if node.op in REDUCTIONS or node.op in RUNNING:
            along = f"{listed}.{node.op}({node.params - len(node.args[0].shape)})"
            return along if node.dtype.is_floating_point else f"{along}.to({node.dtype})"
        return f"{self._name(POINTWISE[node.op].run)}({listed})"

    def _full(self, node: Node, shape: str) -> str:
        value = node.params if isinstance(node.params, Size) else self._name(node.params)
        return f"torch.full({shape}, {value}, dtype={node.dtype}, device={self._name(self._device)})"

    def _view(self, node: Node) -> str:
        (source,), (shape, strides, offset) = node.args, node.params
        name = _variable(source)
        if source not in self._contiguous:
            self._contiguous.add(source)
            self._lines += [f"{name} = {name}.contiguous()", f"{name}_offset = {name}.storage_offset()"]
        strides = (source.size, *strides) if source.kind is Kind.ROW else strides
        return f"{name}.as_strided({_sizes(node, shape)}, {strides}, {name}_offset + {offset})"

    def _call(self, node: Node) -> None:
        call, siblings = node.params, self._siblings[node.call]
        if node is not siblings[0]:
            return
        row_size = sum(typical(arg.size) for arg in node.args if arg.kind is Kind.ROW)
        summed_size = sum(typical(sibling.size) for sibling in siblings if sibling.kind is Kind.SUMMED)
        if self._in_pieces and row_size and summed_size:
            length = max(PIECE_ROWS, compound.FACTORS_PER_RESULT * summed_size // row_size)
            run = _in_pieces(_Writer(siblings, self._device, None, in_pieces=False).function(), siblings, length)
            results, args = (", ".join(map(_variable, nodes)) for nodes in (siblings, node.args))
            self._lines.append(f"[{results}] = {self._name(run)}(rows, extents, {args})")
            return

        def spell(item: Any) -> str:
            if isinstance(item, Argument):
                return _argument(node.args[item.position], item)
            if isinstance(item, Number):
                return f"float({_variable(node.args[item.position])})"
            if isinstance(item, Wanted):
                return repr([any(own.params.result == at for own in siblings) for at in range(item.results)])
            if isinstance(item, Rows):
                return f"{item.factor} * rows"
            if isinstance(item, Size):
                return repr(item)
            is_list = isinstance(item, list) or count_extents(item)
            return f"[{', '.join(map(spell, item))}]" if is_list else self._name(item)

        arguments = [*map(spell, call.args), *(f"{name}={spell(item)}" for name, item in call.kwargs.items())]
        self._lines.append(f"results = {self._name(_quickest(call.function))}({', '.join(arguments)})")
        for sibling in siblings:
            result = "results" if sibling.params.result is None else f"results[{sibling.params.result}]"
            if sibling.kind is Kind.ROW and sibling.params.outer != 1:
                result += f".reshape({sibling.params.outer}, rows, -1).transpose(0, 1)"
            if any(value.dtype.is_complex for value in (sibling, *sibling.args)):
                result += ".resolve_conj().resolve_neg()"
            name, sizes = _variable(sibling), _sizes(sibling, sibling.shape)
            self._lines += [f"{name} = {result}", f"if {name}.shape != {sizes}: {name} = {name}.reshape({sizes})"]
        self._lines.append("del results")


class _PortableWriter(_Writer):
    def _expression(self, node: Node) -> str:
        if node.op == "const":
            return self._full(node, _sizes(node, node.shape))
        if node.op == "view":
            flat = _reshaped(node.args[0], (node.args[0].size,))
            return f"{self._name(functools.partial(_gathered, node.params))}({flat})"
        return _variable(node.args[1]) if node.op == "checked" else super()._expression(node)


def _gathered(view: Strides, flat: Tensor) -> Tensor:
    """A view of the last axis."""
    leading, kept = flat.shape[:-1], [size if stride else 1 for size, stride in zip(view.shape, view.strides)]
    if view._replace(shape=tuple(kept)).squeezed().is_dense:
        part = flat.narrow(-1, view.offset, math.prod(kept))
    else:
        index = torch.full((), view.offset, device=flat.device)
        for size, stride in zip(kept, view.strides):
            index = index[..., None] + torch.arange(size, device=flat.device) * stride
        part = flat.index_select(-1, index.flatten())
    return part.reshape((*leading, *kept)).expand((*leading, *view.shape))


def _in_pieces(run: Run, results: list[Node], length: int) -> Callable[..., list[Tensor]]:
    """Makes one call to torch, with these results, on `length` rows at a time."""

    def call(rows: int, extents: Shape, *args: Tensor) -> list[Tensor]:
        pieces = []
        for first in range(0, max(rows, 1), length):
            given = zip(results[0].args, args)
            values = {node: arg[first : first + length] if node.kind is Kind.ROW else arg for node, arg in given}
            run(values, min(length, rows - first), extents)
            pieces.append([values[node] for node in results])
        if len(pieces) == 1:
            return pieces[0]
        return [
            torch.cat(parts) if node.kind is Kind.ROW else torch.stack(parts).sum(0)
            for node, parts in zip(results, zip(*pieces))
        ]

    return call


def _quickest(function: Any) -> Any:
    """torch's own binding reads arguments several times as fast as the op's. With one overload they are the same."""
    if getattr(function, "namespace", None) != "aten" or set(function.overloadpacket.overloads()) - {"default", "out"}:
        return function
    binding = getattr(torch, function.overloadpacket.__name__, None)
    return binding if isinstance(binding, types.BuiltinFunctionType) else function


def _variable(node: Node) -> str:
    return f"v{node.index}"


def _sizes(node: Node, shape: Sequence[int]) -> str:
    return f"({''.join(f'{size}, ' for size in ['rows'] * (node.kind is Kind.ROW) + [*map(str, shape)])})"


def _reshaped(node: Node, shape: Sequence[int]) -> str:
    return _variable(node) if tuple(shape) == node.shape else f"{_variable(node)}.reshape({_sizes(node, shape)})"


def _matrix(rows: Node, width: int) -> str:
    return _variable(rows) if rows.shape == (width,) else f"{_variable(rows)}.reshape(-1, {width})"


def _argument(node: Node, place: Argument) -> str:
    if place.axis is None:
        return _reshaped(node, place.shape)
    if place.axis == 0 and place.shape[0] == 1:
        return _reshaped(node, place.shape[1:])
    return f"{_reshaped(node, place.shape)}.movedim(0, {place.axis}).flatten({place.axis}, {place.axis + 1})"


def _cat(node: Node) -> str:
    """Along an axis of the result if the parts allow it, which spares reshaping them."""
    for axis in range(len(node.shape)):
        inner = math.prod(node.shape[axis + 1 :]) * node.params
        if math.prod(node.shape[:axis]) == node.params and all(is_multiple(part.size, inner) for part in node.args):
            shapes = [(*node.shape[:axis], part.size // inner, *node.shape[axis + 1 :]) for part in node.args]
            return f"torch.cat([{', '.join(map(_reshaped, node.args, shapes))}], {axis - len(node.shape)})"
    parts = [_reshaped(part, (node.params, part.size // node.params)) for part in node.args]
    return f"torch.cat([{', '.join(parts)}], -1).reshape({_sizes(node, node.shape)})"


def _shortcut(node: Node, own: set[Node]) -> tuple[Callable[..., Tensor], tuple[Node, ...]] | None:
    """The derivatives of the two usual gates are three ops in the IR, and one in torch."""

    def complemented(value: Node) -> Node | None:
        return value.args[1] if value.op == "sub" and value in own and value.args[0].equals(1) else None

    if node.op != "mul" or (slope := node.args[1]) not in own or not node.dtype.is_floating_point:
        return None
    if slope.op == "mul" and complemented(slope.args[1]) is slope.args[0]:
        return torch.ops.aten.sigmoid_backward.default, (node.args[0], slope.args[0])
    if (square := complemented(slope)) in own and square and square.op == "mul" and square.args[0] is square.args[1]:
        return torch.ops.aten.tanh_backward.default, (node.args[0], square.args[0])
    return None


def _constant(node: Node, device: torch.device) -> Tensor:
    wide = torch.float64 if node.dtype.is_floating_point else node.dtype
    with torch.inference_mode(False):
        return torch.tensor(node.params, dtype=wide, device="cpu").to(device, node.dtype)
