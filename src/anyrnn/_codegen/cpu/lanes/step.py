"""Emits one step of a tile. Every element is a vector, so no sum but `across` ever leaves its lane.

Nodes of one shape share a pass, which is a loop over that shape. A cheap value is computed again in each pass that
needs it, since a store costs more.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyrnn._codegen.cpu import pointwise
from anyrnn._codegen.cpu.code import F32, Code, Value, Variable, vector
from anyrnn._codegen.cpu.passes import neutral, reduce
from anyrnn._codegen.cpu.schedule import places_in
from anyrnn._compiler.ir import Kind, Node, Shape, ancestors
from anyrnn._compiler.ops import POINTWISE, REDUCTIONS
from anyrnn._compiler.views import Strides

# A value of more ops than this is stored, if several passes need it.
MAX_REPEATED_OPS = 2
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


class Store(NamedTuple):
    value: Node
    target: Any  # a node for its own buffer, or else one of the caller's keys
    layout: Strides


@dataclass(eq=False)
class _Pass:
    shape: Shape
    kind: Kind
    axis: int | None = None  # of its reductions
    nodes: list[Node] = field(default_factory=list)  # reductions, totals, and those for `across`
    stores: list[Store] = field(default_factory=list)
    own: set[Node] = field(default_factory=set)  # stored values that it computes


class Step:
    """The passes that give the `results`, by key, and add to the `totals`. The `given` values are in memory."""

    def __init__(
        self, results: dict[Any, Node], totals: Sequence[Node], given: Collection[Node], vectors: Vectors
    ) -> None:
        self._given, self._vectors = set(given), vectors
        nodes = [node for node in ancestors([*results.values(), *totals], given) if node not in given]
        self._stored = self._choose_stored(nodes, results.values())
        self._depths = {node: 1 for node in given if node.op == "input" and node.params[0] in ("carry", "state")}
        for node in nodes:
            if depths := [self._depths[arg] for arg in node.args if arg in self._depths]:
                self._depths[node] = max(depths) + (node.op != "view")
        self.passes: list[_Pass] = []
        self._ready: dict[Node, int] = {}
        self._reads: list[tuple[Node, int, bool]] = []  # from memory: by which pass, and whether at its own index
        self._written: dict[Any, int] = {}
        self.homes = {node: key for key, node in results.items() if node in self._stored and node.op in POINTWISE}
        for node in nodes:
            if node in self._stored:
                self._add(node)
        for key, node in results.items():
            if self.homes.get(node) != key:
                self._store(node, key, Strides.dense(node.shape))
        loaded = {node for node, _, _ in self._reads}
        for item in self.passes:
            item.stores = [s for s in item.stores if s.target in loaded or not isinstance(s.target, Node)]
        self.buffers = [node for node in self._ready if node not in self.homes and node.op != "total"]
        self.buffers = [node for node in self.buffers if node in loaded or node.op not in POINTWISE]

    def _choose_stored(self, nodes: list[Node], results: Collection[Node]) -> set[Node]:
        uses = Counter(arg for node in nodes for arg in set(node.args))
        stored = {node.base for node in nodes if node.op == "view"} | set(results)
        stored |= {node for node in nodes if node.op not in POINTWISE}
        stored |= {arg for node in nodes for arg in node.args if arg.kind is Kind.SHARED and _kind_of(node) is Kind.ROW}
        cost: dict[Node, int] = {}
        for node in nodes:
            if node not in stored:
                ops = (1 if POINTWISE[node.op].cheap else MAX_REPEATED_OPS + 1) + sum(cost.get(a, 0) for a in node.args)
                if ops > MAX_REPEATED_OPS and uses[node] > 1:
                    stored.add(node)
                else:
                    cost[node] = ops
        return {node for node in stored.intersection(nodes) if node.op not in ("view", "const")}

    def _sources(self, nodes: Sequence[Node]) -> dict[Node, bool]:
        """The stored and given values behind these, and whether each is read only at their own index."""
        found: dict[Node, bool] = {}
        for node in ancestors(nodes, self._stored | self._given):
            if node.op == "view" and node not in self._given:
                found[node.base] = False
            elif node in self._stored or node in self._given:
                found.setdefault(node, True)
        return found

    def _join(self, shape: Shape, kind: Kind, operands: Sequence[Node], axis: int | None = None) -> int:
        sources, earliest = self._sources(operands), 0

        def is_at_hand(node: Node, at: int) -> bool:
            return sources[node] and node.op in POINTWISE and node.kind is kind and self._ready.get(node) == at

        for node in sources.keys() & self._ready.keys():
            earliest = max(earliest, self._ready[node] + (not is_at_hand(node, self._ready[node])))
        fitting = [
            at
            for at, item in enumerate(self.passes)
            if at >= earliest
            and (item.shape, item.kind) == (shape, kind)
            and (None in (axis, item.axis) or axis == item.axis)
        ]
        if not fitting:
            self.passes.append(_Pass(shape, kind))
        at = fitting[-1] if fitting else len(self.passes) - 1
        self.passes[at].axis = self.passes[at].axis if axis is None else axis
        self._reads += [(node, at, own) for node, own in sources.items() if not is_at_hand(node, at)]
        return at

    def _store(self, value: Node, target: Any, layout: Strides, kind: Kind | None = None) -> int:
        operands = value.args if value is target or self.homes.get(value) == target else [value]
        at = self._written[target] = self._join(value.shape, kind or value.kind, operands)
        self.passes[at].stores.append(Store(value, target, layout))
        return at

    def _add(self, node: Node) -> None:
        if node.op == "cat":
            at = max([self._store(part, node, layout, node.kind) for part, layout in places_in(node)])
        elif node.op in POINTWISE:
            at = self._store(node, self.homes.get(node, node), Strides.dense(node.shape))
            self.passes[at].own.add(node)
        else:
            at = self._join(node.args[0].shape, _kind_of(node), node.args, node.params)
            self.passes[at].nodes.append(node)
        self._ready[node] = at

    def may_overwrite(self, entering: Node, key: Any) -> bool:
        """Whether this result may go straight to where that value is."""
        written = self._written[key]
        return all(at < written or (at == written and own) for node, at, own in self._reads if node is entering)

    def emit(self, code: Code, memory: dict[Any, Value], valid: Value | None, terms: Value) -> None:
        """`memory` has the given values, the buffers, the totals and the keys. `terms` is room for `across`."""
        memory = memory | {node: memory[key] for node, key in self.homes.items()}
        for item in self.passes:
            _Loops(code, item, memory, {*self._ready, *self._given}, self._depths, self._vectors, valid, terms).emit()

    def terms_bytes(self) -> int:
        sizes = [[node.size for node in item.nodes if node.op == "across"] for item in self.passes]
        register = self._vectors.register
        return max((4 * register * sum(size + register for size in own) for own in sizes), default=0)


def _kind_of(node: Node) -> Kind:
    """Of the pass that computes it."""
    return Kind.ROW if node.op == "across" else node.kind


def _flat(layout: Strides, index: Index) -> Any:
    return sum((at * stride for at, stride in zip(index, layout.strides) if stride), layout.offset)


class _Loops:
    def __init__(
        self,
        code: Code,
        item: _Pass,
        memory: dict[Any, Value],
        stored: Collection[Node],
        depths: dict[Node, int],
        vectors: Vectors,
        valid: Value | None,
        terms: Value,
    ) -> None:
        self._code, self._item, self._memory, self._vectors, self._valid = code, item, memory, vectors, valid
        self._in_memory, self._depths = set(stored) - item.own, depths
        self._size, self._has_lanes = math.prod(item.shape), item.kind is Kind.ROW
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
