"""Rewrites a step for one stream, with no op left to torch and with all work on the weights done."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import HALVES, Argument, Kind, Node, Shape, StepGraph, ancestors
from anyrnn._compiler.views import Strides, dense_strides
from anyrnn._core.devices import CPU
from anyrnn._core.errors import NotFusable, dtype_name

# A product with fewer columns is faster as so many sums along its depth.
FEW_COLUMNS, MIN_DEPTH = 8, 16
# Of an op that is found to be a matrix: its entries that are not zero, all entries, and those tried at once.
MAX_TERMS, MAX_ENTRIES, TRIED_ENTRIES = 1 << 25, 1 << 33, 1 << 23
# A column of it is this much larger than a bias, whose rounding then does not show.
PROBE = 2.0**20


class Lowered:
    """`values` has the tensor of each of its weights."""

    def __init__(self, step: StepGraph, weights: dict[tuple[str, int], Tensor]) -> None:
        self.graph, self.values = Graph(), Values()
        nodes = ancestors([*step.inputs, *step.state, *step.outputs, *step.next_state])
        for node in nodes:
            if node.op == "input" and node.params[0] == "noise":
                method = step.noise[node.params[1]].method.rstrip("_")
                raise NotFusable(f"it draws random numbers in eval mode ({method} at {node.source})")
        shared = [node for node in nodes if node.kind is Kind.SHARED]
        given = {node: weights[node.params].reshape(node.shape) for node in shared if node.op == "input"}
        self._shared = Evaluator([node for node in shared if node.op != "input"], CPU)(given)
        self._parts: dict[Node, list[Node]] = {}  # a complex value has two
        for node in nodes:
            if node.kind is Kind.ROW:
                self._parts[node] = [self._rounded(part, node) for part in self._lower(node)]
        self.inputs, self.state, self.outputs, self.next_state = (
            [self._of(node)[0] for node in group] for group in (step.inputs, step.state, step.outputs, step.next_state)
        )

    def constant(self, tensor: Tensor) -> Node:
        """What it only repeats is stored once."""
        tensor = tensor.to(_in_c(tensor.dtype))
        repeats = [stride == 0 for stride in tensor.stride()]
        stored = tensor[tuple(slice(1) if repeated else slice(None) for repeated in repeats)].contiguous()
        node = self.graph.input("weights", len(self.values), stored.shape, stored.dtype)
        self.values[node] = stored.view(node.shape)
        strides = [0 if repeated else stride for repeated, stride in zip(repeats, dense_strides(stored.shape))]
        return self.graph.view(node, Strides(tuple(tensor.shape), tuple(strides)))

    def value(self, node: Node) -> Tensor:
        """Of a shared node of the new graph."""
        if node not in self.values:
            nodes = [each for each in ancestors([node], self.values) if each not in self.values]
            return Evaluator(nodes, CPU)(dict(self.values))[node]
        return self.values[node]

    def _of(self, node: Node) -> list[Node]:
        if node not in self._parts:
            is_const = node.op == "const"
            made = (
                self.graph.const(node.params, node.shape, _in_c(node.dtype))
                if is_const
                else self.constant(self._shared[node])
            )
            self._parts[node] = [made]
        return self._parts[node]

    def _rounded(self, part: Node, like: Node) -> Node:
        """A float32 cell means its roundings to half precision. C holds their results as floats."""
        if like.dtype not in HALVES or like.op in ("view", "cat", "copy"):
            return part
        return self.graph.add("cast", [part], dtype_name(like.dtype), part.shape, part.dtype)

    def _lower(self, node: Node) -> list[Node]:
        self.graph.source = node.source
        name = node.params.name.strip("_") if node.op == "torch" else node.op
        for value in (node, *(arg for arg in node.args if node.op != "torch" or arg.kind is Kind.ROW)):
            is_spectrum = value.dtype is torch.complex64 and node.op in ("torch", "view", "copy")
            if (value.dtype is torch.float64 or value.dtype.is_complex) and not is_spectrum:
                where = f"{name} at {node.source}" if node.op != "input" else "an argument"
                raise NotFusable(f"{where} computes in {dtype_name(value.dtype)}, and C in float32; use .float()")
        if node.op == "torch":
            is_plain = name == "convolution" and not node.params.args[6]
            if is_plain and all(arg.kind is Kind.SHARED for arg in node.args[1:]):
                return [self._convolution(node)]
            if (parts := self._linear(node)) is None:
                raise NotFusable(f"{name} at {node.source} has no form in C")
            return parts
        if node.op == "matmul":
            (m, k, n), (rows, weight) = node.params, node.args
            return [self._product(self._of(rows)[0], self._shared[weight].reshape(k, n), m)]
        if node.dtype.is_complex:
            return [self.graph.rebuild(replace(node, dtype=part.dtype), [part]) for part in self._of(node.args[0])]
        args = [self._of(arg)[0] for arg in node.args]
        if node.op == "cast":
            return [self.graph.cast(args[0], _in_c(node.dtype))]
        return [self.graph.rebuild(replace(node, dtype=_in_c(node.dtype)), args)]

    def _product(self, rows: Node, weight: Tensor, m: int) -> Node:
        graph, (k, n) = self.graph, weight.shape
        if k == 1:
            left = graph.view(rows, Strides((m, n), (1, 0)))
            return graph.pointwise("mul", left, self.constant(weight.contiguous().expand(m, n)))
        if n < FEW_COLUMNS and k >= MIN_DEPTH:
            left, right = graph.view(rows, Strides((m, n, k), (k, 0, 1))), weight.t().contiguous().expand(m, n, k)
            return graph.reduce("dot", len(left.shape) - 1, left, self.constant(right))
        return graph.matmul(rows, self.constant(weight.contiguous()), m, k, n)

    def _convolution(self, node: Node) -> Node:
        """As a product of the windows. Channels go last, where vectors run along them."""
        graph, given = self.graph, node.params.args
        weight, bias = (
            self._shared[node.args[arg.position]].reshape(arg.shape) if isinstance(arg, Argument) else None
            for arg in given[1:3]
        )
        assert weight is not None
        (images, channels, *sides), taps, groups = given[0].shape, weight.shape[2:], given[8]
        stride, padding, dilation = (list(each) * (len(sides) // len(each)) for each in given[3:6])
        area = math.prod(sides)
        x = graph.view(self._of(node.args[0])[0], Strides((images, area, channels), (area * channels, 1, area)))
        shape = [images, *sides, channels]
        for axis, width in enumerate(padding, 1):
            x, shape = self._padded(x, shape, axis, width)
        image_stride, *side_strides, _ = dense_strides(shape)
        places = [(n - d * (k - 1) - 1) // s + 1 for n, d, k, s in zip(shape[1:], dilation, taps, stride)]
        moves = [[step * unit for step, unit in zip(steps, side_strides)] for steps in (stride, dilation)]
        depth, count = weight[0].numel(), images * math.prod(places)
        layout = (
            (images, *places, *taps, channels // groups, groups),
            (image_stride, *moves[0], *moves[1], 1, channels // groups),
        )
        windows, filters = graph.view(x, Strides(*layout)), weight.movedim(1, -1).reshape(len(weight), depth).t()
        if groups == 1:
            y = self._product(windows, filters, count)
        else:
            sizes = count, depth, groups, len(weight) // groups
            left = graph.view(windows, Strides(sizes, (depth * groups, groups, 1, 0)))
            right = self.constant(filters.contiguous().view(sizes[1:]).expand(sizes))
            y = graph.reduce("dot", int(count > 1), left, right) if depth > 1 else graph.pointwise("mul", left, right)
        y = graph.reshape(y, (count, len(weight)))
        if bias is not None:
            y = graph.pointwise("add", y, self.constant(bias.expand(count, -1)))
        turned = Strides(
            (images, len(weight), *places), (y.size // images, 1, *dense_strides([*places, len(weight)])[:-1])
        )
        return graph.reshape(graph.view(y, turned), node.shape)

    def _padded(self, x: Node, shape: list[int], axis: int, width: int) -> tuple[Node, list[int]]:
        if not width:
            return x, shape
        outer, wider = math.prod(shape[:axis]), [*shape[:axis], shape[axis] + 2 * width, *shape[axis + 1 :]]
        zeros = self.graph.const(0, (outer, width * math.prod(shape[axis + 1 :])), x.dtype)
        return self.graph.cat([zeros, self.graph.reshape(x, shape), zeros], outer, wider), wider

    def _linear(self, node: Node) -> list[Node] | None:
        """Any op that is a matrix and a bias, such as a padding, an FFT or a resampling. Torch's own op shows which."""
        graph, args = self.graph, [arg for arg in dict.fromkeys(node.args) if arg.kind is Kind.ROW]
        parts = [part for arg in args for part in self._of(arg)]
        size, count = sum(part.size for part in parts), node.size * (1 + node.dtype.is_complex)
        if (
            any(not arg.dtype.is_complex and arg.dtype is not torch.float32 for arg in args)
            or size * count > MAX_ENTRIES
        ):
            return None
        if not (node.dtype.is_floating_point or node.dtype.is_complex) or not (found := self._probed(node, args, size)):
            return None
        matrix, bias = found
        x = graph.cat([graph.reshape(part, (part.size,)) for part in parts], 1, (size,))
        (columns, rows), factors = matrix.indices(), matrix.values()
        terms = torch.bincount(columns, minlength=count)
        if 2 * len(factors) > size * count:
            y = self._product(x, matrix.to_dense().t(), 1)
        else:
            firsts = terms.cumsum(0) - terms
            ranks = torch.arange(len(columns)) - firsts[columns]
            # A column with fewer terms reads a zero for the others, so that no infinity reaches it.
            x = graph.cat([x, graph.const(0, (), x.dtype)], 1, (size + 1,))
            index = torch.full((max(int(terms.max()), 1), count), size)
            index[ranks, columns] = rows
            y = graph.take(x, self.constant(index), 1, index.shape)
            scales = torch.zeros(index.shape).index_put_((ranks, columns), factors)
            if len(index) > 1:
                y = graph.reduce("dot", 0, y, self.constant(scales))
            elif (scales != 1).any():
                y = graph.pointwise("mul", y, self.constant(scales))
        y = graph.pointwise("add", y, self.constant(bias)) if bias.any() else y
        return [graph.view(y, Strides.dense(node.shape, start)) for start in range(0, count, node.size)]

    def _probed(self, node: Node, args: Sequence[Node], size: int) -> tuple[Tensor, Tensor] | None:
        """The sparse matrix `[results, arguments]`, and the bias. Real parts come before imaginary ones."""
        evaluate = Evaluator([node], CPU)

        def run(x: Tensor) -> Tensor:
            values = {arg: self._shared[arg] for arg in node.args if arg.kind is Kind.SHARED}
            for arg, own in zip(args, x.split([arg.size * (1 + arg.dtype.is_complex) for arg in args], 1)):
                whole = torch.complex(*own.chunk(2, 1)) if arg.dtype.is_complex else own.contiguous()
                values[arg] = whole.view(len(x), *arg.shape)
            y = evaluate(values, len(x))[node].reshape(len(x), -1)
            return torch.cat([y.real, y.imag], 1) if y.is_complex() else y

        try:
            bias = run(torch.zeros(1, size))[0]
            pieces, terms = [], 0
            for positions in torch.arange(size).split(max(TRIED_ENTRIES // max(size, len(bias)), 1)):
                basis = torch.zeros(len(positions), size).scatter_(1, positions[:, None], PROBE)
                pieces.append(((run(basis) - bias) / PROBE).to_sparse())
                if (terms := terms + len(pieces[-1].values())) > MAX_TERMS:
                    return None
            matrix, generator = torch.cat(pieces).t().coalesce(), torch.Generator().manual_seed(0)
            x = torch.randn(4, size, generator=generator) * torch.tensor([[1e-3], [1], [-1e3], [1e7]])
            errors = (run(x) - bias - (matrix @ x.t()).t()).abs()
        except RuntimeError:  # as for a singular matrix
            return None
        bounds = 1e-5 * ((matrix.abs() @ x.abs().t()).t() + bias.abs()).amax(1, keepdim=True)
        return (matrix, bias) if bool((errors <= bounds).all()) and bias.isfinite().all() else None

    def interleaved(self, real: Node, imag: Node) -> Node:
        return self.graph.cat([real, imag], real.size, (*real.shape, 2))


def _in_c(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def spaced(shape: Shape, part: int) -> Strides:
    """The real or imaginary parts of complex numbers that lie as pairs."""
    return Strides(shape, tuple(2 * stride for stride in dense_strides(shape)), part)
