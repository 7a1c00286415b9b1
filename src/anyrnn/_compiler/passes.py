"""Groups the nodes of a step into passes, each a loop over one shape, for a step that takes one row or tile at a time.

A cheap value is computed again in each pass that needs it, since a store costs more.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyrnn._compiler.ir import Node, Shape, ancestors
from anyrnn._compiler.ops import POINTWISE, RUNNING
from anyrnn._compiler.sizes import typical
from anyrnn._compiler.views import Strides, dense_strides

# A value of more ops than this is stored, if several passes need it.
MAX_REPEATED_OPS = 2
# Each of these is a pass of its own.
WHOLE = ("matmul", "take", "put", *RUNNING)
_ELEMENTWISE = (*POINTWISE, "checked")


class Store(NamedTuple):
    value: Node
    target: Any  # a node for its own buffer, or else one of the caller's keys
    layout: Strides


@dataclass(eq=False)
class Pass:
    shape: Shape
    domain: Hashable
    axis: int | None = None  # of its reductions
    nodes: list[Node] = field(default_factory=list)  # all that do not work element by element
    stores: list[Store] = field(default_factory=list)
    own: set[Node] = field(default_factory=set)  # stored values that it computes


class Passes:
    """The passes that give the `results`, by key, and add to the `totals`. The `given` values are in memory."""

    def __init__(
        self,
        results: dict[Any, Node],
        totals: Sequence[Node],
        given: Collection[Node],
        domain: Callable[[Node], Hashable],
        repeats: bool = True,
    ) -> None:
        """Only nodes of one `domain` share a pass. Without `repeats`, no value is computed twice."""
        self._given, self._domain = set(given), domain
        self.nodes = nodes = [node for node in ancestors([*results.values(), *totals], given) if node not in given]
        self._stored = self._choose_stored(nodes, results.values(), MAX_REPEATED_OPS * repeats)
        self.items: list[Pass] = []
        self._ready: dict[Node, int] = {}
        self._reads: list[tuple[Node, int, bool]] = []  # from memory: by which pass, and whether at its own index
        self._written: dict[Any, int] = {}
        self.homes = {node: key for key, node in results.items() if node in self._stored and node.op in _ELEMENTWISE}
        for node in nodes:
            if node in self._stored:
                self._add(node)
        for key, node in results.items():
            if self.homes.get(node) != key:
                self._store(node, key, Strides.dense(node.shape))
        loaded = {node for node, _, _ in self._reads}
        for item in self.items:
            item.stores = [s for s in item.stores if s.target in loaded or not isinstance(s.target, Node)]
        self.buffers = [node for node in self._ready if node not in self.homes and node.op != "total"]
        self.buffers = [node for node in self.buffers if node in loaded or node.op not in _ELEMENTWISE]

    def _choose_stored(self, nodes: list[Node], results: Collection[Node], most_ops: int) -> set[Node]:
        uses = Counter(arg for node in nodes for arg in set(node.args))
        stored = {node.base for node in nodes if node.op == "view"} | set(results)
        stored |= {node for node in nodes if node.op not in _ELEMENTWISE}
        for node in nodes:
            stored.update(
                arg for arg in node.args if node.op in WHOLE or self._domain(arg) != self._domain_of_pass(node)
            )
        cost: dict[Node, int] = {}
        for node in nodes:
            if node not in stored:
                is_cheap = node.op in POINTWISE and POINTWISE[node.op].cheap
                ops = (1 if is_cheap else most_ops + 1) + sum(cost.get(arg, 0) for arg in node.args)
                if ops > most_ops and uses[node] > 1:
                    stored.add(node)
                else:
                    cost[node] = ops
        return {node for node in stored.intersection(nodes) if node.op not in ("view", "const")}

    def _domain_of_pass(self, node: Node) -> Hashable:
        return node if node.op in WHOLE else self._domain(node.args[0] if node.op == "across" else node)

    def _sources(self, nodes: Sequence[Node]) -> dict[Node, bool]:
        """The stored and given values behind these, and whether each is read only at their own index."""
        found: dict[Node, bool] = {}
        for node in ancestors(nodes, self._stored | self._given):
            if node.op == "view" and node not in self._given:
                found[node.base] = False
            elif node in self._stored or node in self._given:
                found.setdefault(node, True)
        return found

    def _join(self, shape: Shape, domain: Hashable, operands: Sequence[Node], axis: int | None = None) -> int:
        sources, earliest = self._sources(operands), 0

        def is_at_hand(node: Node, at: int) -> bool:
            return (
                sources[node]
                and node.op in _ELEMENTWISE
                and self._ready.get(node) == at
                and self._domain(node) == domain
            )

        for node in sources.keys() & self._ready.keys():
            earliest = max(earliest, self._ready[node] + (not is_at_hand(node, self._ready[node])))
        fitting = [
            at
            for at, item in enumerate(self.items)
            if at >= earliest
            and (item.shape, item.domain) == (shape, domain)
            and (None in (axis, item.axis) or axis == item.axis)
        ]
        if not fitting:
            self.items.append(Pass(shape, domain))
        at = fitting[-1] if fitting else len(self.items) - 1
        self.items[at].axis = self.items[at].axis if axis is None else axis
        self._reads += [
            (node, at, own and not isinstance(domain, Node))
            for node, own in sources.items()
            if not is_at_hand(node, at)
        ]
        return at

    def _store(self, value: Node, target: Any, layout: Strides, like: Node | None = None) -> int:
        operands = value.args if value is target or self.homes.get(value) == target else [value]
        at = self._written[target] = self._join(value.shape, self._domain(like or value), operands)
        self.items[at].stores.append(Store(value, target, layout))
        return at

    def _add(self, node: Node) -> None:
        if node.op == "cat":
            at = max([self._store(part, node, layout, node) for part, layout in places_in(node)])
        elif node.op in _ELEMENTWISE:
            at = self._store(node, self.homes.get(node, node), Strides.dense(node.shape))
            self.items[at].own.add(node)
        else:
            at = self._join(node.args[0].shape, self._domain_of_pass(node), node.args, node.params)
            self.items[at].nodes.append(node)
        self._ready[node] = at

    def in_memory(self, item: Pass) -> set[Node]:
        """What this pass loads, where it needs it."""
        return {*self._ready, *self._given} - item.own

    def may_overwrite(self, entering: Node, key: Any) -> bool:
        """Whether this result may go straight to where that value is."""
        written = self._written[key]
        return all(at < written or (at == written and own) for node, at, own in self._reads if node is entering)


def places_in(joined: Node) -> Iterator[tuple[Node, Strides]]:
    total, offset = joined.size // joined.params, 0
    for part in joined.args:
        width = part.size // joined.params
        strides = [step // width * total if typical(step - width) >= 0 else step for step in dense_strides(part.shape)]
        yield part, Strides(part.shape, tuple(strides), offset)
        offset += width
