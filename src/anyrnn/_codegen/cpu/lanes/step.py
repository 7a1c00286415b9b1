"""Emits one step of a tile. Every element is a vector, so no sum but `across` ever leaves its lane."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from anyrnn._codegen.cpu import pointwise
from anyrnn._codegen.cpu.code import F32, Code, Value, Variable, vector
from anyrnn._codegen.cpu.passes import neutral, reduce
from anyrnn._compiler.ir import Kind, Node, Shape
from anyrnn._compiler.ops import REDUCTIONS
from anyrnn._compiler.passes import Pass, Passes
from anyrnn._compiler.views import Strides

# So many sums at once hide the latency of an addition.
PARALLEL_SUMS = 8

Index = Sequence[Value | int]


class Vectors(NamedTuple):
    lanes: int  # of a tile, which may be several registers
    register: int
    unrolled: int  # a value of up to so many elements has no loop, and so stays in registers
    contracts: bool  # a product and a sum may round once
    waits: bool  # for each op's latency, since a step has too few to fill the processor

    def bytes_of(self, node: Node) -> int:
        """With room for a last, partly used vector."""
        size = node.size * self.lanes if node.kind is Kind.ROW else -(-node.size // self.register) * self.register
        return -(-size * node.dtype.itemsize // 32) * 32 if node.size > 1 or node.kind is Kind.ROW else 32


class Step(Passes):
    def __init__(
        self, results: dict[Any, Node], totals: Sequence[Node], given: Collection[Node], vectors: Vectors
    ) -> None:
        super().__init__(results, totals, given, lambda node: node.kind)
        self._vectors = vectors
        self._depths = {node: 1 for node in given if node.op == "input" and node.params[0] in ("carry", "state")}
        for node in self.nodes:
            if depths := [self._depths[arg] for arg in node.args if arg in self._depths]:
                self._depths[node] = max(depths) + (node.op != "view")

    def emit(self, code: Code, memory: dict[Any, Value], valid: Value | None, terms: Value) -> None:
        """`memory` has the given values, the buffers, the totals and the keys. `terms` is room for `across`."""
        memory = memory | {node: memory[key] for node, key in self.homes.items()}
        for item in self.items:
            _Loops(code, item, memory, self.in_memory(item), self._depths, self._vectors, valid, terms).emit()

    def terms_bytes(self) -> int:
        sizes = [[node.size for node in item.nodes if node.op == "across"] for item in self.items]
        register = self._vectors.register
        return max((4 * register * sum(size + register for size in own) for own in sizes), default=0)


def _flat(layout: Strides, index: Index) -> Any:
    return sum((at * stride for at, stride in zip(index, layout.strides) if stride), layout.offset)


class _Loops:
    def __init__(
        self,
        code: Code,
        item: Pass,
        memory: dict[Any, Value],
        in_memory: Collection[Node],
        depths: dict[Node, int],
        vectors: Vectors,
        valid: Value | None,
        terms: Value,
    ) -> None:
        self._code, self._item, self._memory, self._vectors, self._valid = code, item, memory, vectors, valid
        self._in_memory, self._depths = in_memory, depths
        self._size, self._has_lanes = math.prod(item.shape), item.domain is Kind.ROW
        # Without lanes of its own, a pass takes vectors along its last dimension.
        self._width = 1 if self._has_lanes or not item.shape else math.gcd(item.shape[-1], vectors.register)
        self._lanes = vectors.lanes if self._has_lanes else self._width
        self._register = min(vectors.register, vectors.lanes)
        self._reductions = [node for node in item.nodes if node.op in REDUCTIONS]
        across = [node for node in item.nodes if node.op == "across"]
        starts = itertools.accumulate((4 * vectors.register * (n.size + vectors.register) for n in across), initial=0)
        self._terms = {node: terms + start for node, start in zip(across, starts)}

    def _indices(self, size: int, step: int = 1) -> Iterator[Value | int]:
        if size <= step or self._size <= self._vectors.unrolled:
            yield from range(0, size, step)
        else:
            with self._code.loop(size, step=step) as index:
                yield index

    def _all_indices(self, shape: Shape, steps: Sequence[int]) -> Iterator[list[Value | int]]:
        if not shape:
            yield []
            return
        for first in self._indices(shape[0], steps[0]):
            for rest in self._all_indices(shape[1:], steps[1:]):
                yield [first, *rest]

    def emit(self) -> None:
        shape, axis = self._item.shape, self._item.axis
        steps = [1] * (len(shape) - 1) + [self._width]
        if axis is None:
            for index in self._all_indices(shape, steps):
                self._compute(index, {})
        else:
            for index in self._all_indices((*shape[:axis], 1, *shape[axis + 1 :]), steps):
                self._reduce(index, axis, steps[axis])
        for node, terms in self._terms.items():
            if node.size > 1:
                _sum_each(terms, self._memory[node], node.size, self._register)

    def _reduce(self, index: list[Value | int], axis: int, step: int) -> None:
        code, shape = self._code, self._item.shape
        chains = len(self._reductions) * max(self._lanes // self._vectors.register, 1)
        ways = math.gcd(shape[axis] // step, 1 << max(PARALLEL_SUMS // chains, 1).bit_length() - 1, 4)
        ways = 1 if self._size <= max(self._vectors.unrolled, 16) else ways
        partials = [
            {node: code.variable(self._constant(neutral(node), node)) for node in self._reductions} for _ in range(ways)
        ]
        for first in self._indices(shape[axis], step * ways):
            for way, partial in enumerate(partials):
                self._compute([*index[:axis], first + way * step, *index[axis + 1 :]], partial)
        layout = Strides.dense((*shape[:axis], 1, *shape[axis + 1 :]))
        for node in self._reductions:
            combine = functools.partial(pointwise.apply, REDUCTIONS[node.op], node.dtype)
            total = functools.reduce(combine, [partial[node].value for partial in partials])
            self._store(self._memory[node], node, layout, index, total.across_lanes(combine) if step > 1 else total)

    def _constant(self, value: float, like: Node) -> Value:
        return self._code.value(value, vector(pointwise.register_type(like.dtype), self._lanes))

    def _load(self, node: Node, layout: Strides, index: Index) -> Value:
        element, size = pointwise.memory_type(node.dtype), node.dtype.itemsize
        address = self._memory[node] + _flat(layout, index) * (size * (self._lanes if node.kind is Kind.ROW else 1))
        stride = 1 if node.kind is Kind.ROW else layout.strides[-1] if self._width > 1 else 0
        if stride == 0:
            loaded = address.load(element).splat(self._lanes)
        elif stride == 1:
            loaded = address.load(vector(element, self._lanes))
        else:
            loaded = self._code.vector([(address + lane * stride * size).load(element) for lane in range(self._lanes)])
        return pointwise.from_memory(loaded, node.dtype)

    def _store(self, start: Value, like: Node, layout: Strides, index: Index, value: Value) -> None:
        size, value = like.dtype.itemsize, pointwise.to_memory(value)
        address = start + _flat(layout, index) * (size * (self._lanes if self._has_lanes else 1))
        if self._has_lanes or value.lanes == 1 or layout.strides[-1] == 1:
            address.store(value)
        else:
            for lane in range(value.lanes):
                (address + lane * layout.strides[-1] * size).store(value.lane(lane))

    def _terms_of(self, node: Node) -> list[tuple[bool, Node]]:
        """In the order that they are added, each with whether it is subtracted."""
        first, last = node.args
        is_sum = first.op in ("add", "sub") and first not in self._in_memory and first not in self._item.own
        return [*(self._terms_of(first) if is_sum else [(False, first)]), (node.op == "sub", last)]

    def _sum(self, terms: list[tuple[bool, Node]], value: Callable[[Node], Value]) -> Value:
        """The product that is ready last is added last. That adds no more error than its own rounding did."""
        places = [at for at, (_, node) in enumerate(terms) if node.op == "mul" and node not in self._in_memory]
        if self._vectors.waits:
            latest = max(self._depths.get(node, 0) for _, node in terms)
            places = [at for at in places if self._depths.get(terms[at][1], 0) == latest]
        if places and len(terms) > 1:
            is_negative, product = terms[at := places[-1]]
            left, right = map(value, product.args)
            return (-left if is_negative else left).fma(right, self._sum(terms[:at] + terms[at + 1 :], value))
        is_negative, last = terms[-1]
        term = -value(last) if is_negative else value(last)
        return self._sum(terms[:-1], value) + term if len(terms) > 1 else term

    def _compute(self, index: Index, partial: dict[Node, Variable]) -> None:
        """All loads come before the stores, which may write over them."""
        dense = Strides.dense(self._item.shape)

        @functools.cache
        def value(node: Node) -> Value:
            if node in self._in_memory:
                return self._load(node, dense, index)
            if node.op == "view":
                return self._load(node.base, node.params, index)
            if node.op == "const":
                return self._constant(node.params, node)
            if node.op == "cast":
                return pointwise.cast(value(node.args[0]), node.args[0].dtype, node.dtype)
            if self._vectors.contracts and node.op in ("add", "sub") and node.dtype.is_floating_point:
                return self._sum(self._terms_of(node), value)
            return pointwise.apply(node.op, node.args[-1].dtype, *map(value, node.args))

        stores = [(self._memory[to], node, layout, value(node)) for node, to, layout in self._item.stores]
        for node in self._item.nodes:
            args = list(map(value, node.args))
            if node.op in REDUCTIONS:
                partial[node].value = reduce(node, partial[node].value, args)
                continue
            terms = args[0] if self._valid is None or not self._has_lanes else self._valid.choose(args[0], 0)
            if node.op == "total":
                stores.append((self._memory[node], node, dense, self._load(node, dense, index) + terms))
            elif node.size == 1:
                self._memory[node].store(terms.across_lanes(Value.__add__))
            else:
                while terms.lanes > self._register:
                    half = terms.lanes // 2
                    terms = terms.shuffle(range(half)) + terms.shuffle(range(half, 2 * half))
                (self._terms[node] + _flat(dense, index) * (4 * self._register)).store(terms)
        for start, node, layout, found in stores:
            self._store(start, node, layout, index, found)


def _sum_each(terms: Value, result: Value, count: int, register: int) -> None:
    """Adds up the lanes of each of so many vectors. Pairs of vectors share each addition."""
    with terms.code.apart([terms, result]) as code, code.loop(count, step=register) as first:
        terms, result = code.parameters
        parts = [(terms + (first + at) * (4 * register)).load(vector(F32, register)) for at in range(register)]
        while len(parts) > 1:
            halves = [range(start, 2 * register, 2) for start in (0, 1)]
            parts = [a.shuffle(halves[0], b) + a.shuffle(halves[1], b) for a, b in zip(parts[::2], parts[1::2])]
        (result + first * 4).store(parts[0])
