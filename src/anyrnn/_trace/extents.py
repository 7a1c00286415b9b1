"""Makes the length of a context a run-time size.

Real steps on made-up rows show which axes can change, and which must change together. The two traces of a step then
have other lengths there, as they have other numbers of rows, and each integer in which their IR differs is fitted as a
polynomial. That says nothing of other lengths, where a slice may be cut short, so the result is compared with the cell
at the shortest and the longest that it is to serve.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Check, Node, StepGraph, ancestors
from anyrnn._compiler.sizes import Monomial, Size, Undecided, polynomial
from anyrnn._trace.trace import Signature

# For each trace. Odd and even, so that half a length is no polynomial.
MARKERS = (251, 263, 283, 307, 337, 359), (2 * 71, 2 * 89, 2 * 53, 2 * 101, 2 * 61, 2 * 109)
MAX_TRIALS = 200

Axis = tuple[int, int]  # a position among the inputs and the state, and one of its feature axes
Groups = Sequence[Sequence[Axis]]  # for each extent


def with_extents(signature: Signature, groups: Groups, extents: Sequence[int]) -> Signature:
    specs = signature.inputs + signature.state
    features = [list(spec.features) for spec in specs]
    for group, extent in zip(groups, extents):
        for leaf, axis in group:
            features[leaf][axis] = extent
    changed = tuple(spec._replace(features=tuple(sizes)) for spec, sizes in zip(specs, features))
    return signature._replace(inputs=changed[: len(signature.inputs)], state=changed[len(signature.inputs) :])


def extents_in(signature: Signature, groups: Groups) -> tuple[int, ...]:
    specs = signature.inputs + signature.state
    return tuple([specs[leaf].features[axis] for (leaf, axis), *_ in groups])


def variables(count: int) -> list[int]:
    return [polynomial({(at,): 1}) for at in range(count)]


def find_groups(signature: Signature, runs: Callable[[Signature], bool], widths_too: bool) -> Groups:
    """The smallest sets of axes that the cell lets change, each with one of the context's.

    What looks like a width is left alone unless `widths_too`, because a kernel gains by knowing it.
    """
    specs, end = signature.inputs + signature.state, len(signature.inputs)
    by_size: dict[int, list[Axis]] = {}
    for leaf in range(end - signature.constants, len(specs)):
        for axis, size in enumerate(specs[leaf].features):
            if size > 1 and (leaf < end or size in by_size):
                by_size.setdefault(size, []).append((leaf, axis))
    taken = {size for spec in specs for size in spec.features}
    groups: list[tuple[Axis, ...]] = []
    for size, axes in by_size.items():
        other = next(size for size in itertools.count(size + 1) if size not in taken)
        subsets = (group for count in range(len(axes)) for group in itertools.combinations(axes, count + 1))
        untried = (group for group in subsets if group[0][0] < end and not any({*group} & {*g} for g in groups))
        for group in itertools.islice(untried, MAX_TRIALS):
            if runs(with_extents(signature, [group], [other])):
                groups.append(group)

    def is_width(group: Sequence[Axis]) -> bool:
        if all(len(specs[leaf].features) == 1 for leaf, _ in group):
            return group[-1][0] >= end
        varying = {leaf for other in groups if other is not group for leaf, _ in other}
        return any(leaf in varying and axis == len(specs[leaf].features) - 1 for leaf, axis in group)

    return [group for group in groups if widths_too or not is_width(group)][: len(MARKERS[0])]


class Fitter:
    """Joins what the two traces have given. Raises `Undecided` where it cannot."""

    def __init__(self, count: int) -> None:
        linear = [(at,) for at in range(count)]
        self._monomials = [*linear, *itertools.combinations_with_replacement(range(count), 2)]
        self._pairs = [*(((), monomial) for monomial in self._monomials), *itertools.combinations(self._monomials, 2)]

    def size(self, first: int, second: int) -> int:
        if first == second:
            return first
        for monomial in self._monomials:
            a, c = _values(monomial)
            if first % a == 0 and first // a * c == second:
                return polynomial({monomial: first // a})
        for left, right in self._pairs:
            (a, c), (b, d) = _values(left), _values(right)
            factors = [divmod(term, a * d - b * c) for term in (first * d - second * b, second * a - first * c)]
            if not any(rest for _, rest in factors):
                return polynomial({left: factors[0][0], right: factors[1][0]})
        raise Undecided

    def value(self, first: Any, second: Any) -> Any:
        kind = type(first)
        if kind is not type(second):
            raise Undecided
        if kind is int:
            return self.size(first, second)
        if kind is Check:
            words = zip(first.message.split(), second.message.split())
            return first._replace(message=" ".join(a if a == b else "the length" for a, b in words))
        if dataclasses.is_dataclass(first):
            return kind(**self.value(vars(first), vars(second)))
        if kind is dict and first.keys() == second.keys():
            return {name: self.value(item, second[name]) for name, item in first.items()}
        if isinstance(first, (tuple, list)) and len(first) == len(second):
            return getattr(kind, "_make", kind)(map(self.value, first, second))
        if repr(first) != repr(second):
            raise Undecided
        return first

    def step(self, graph: Graph, first: StepGraph, second: StepGraph) -> StepGraph:
        ours, theirs = ancestors(first.nodes()), ancestors(second.nodes())
        twins, new = dict(zip(ours, theirs)), dict[Node, Node]()
        if len(ours) != len(theirs) or [node and twins[node] for node in first.nodes()] != second.nodes():
            raise Undecided
        for node, twin in twins.items():
            if (node.op, node.dtype, node.kind, *map(twins.get, node.args)) != (
                twin.op,
                twin.dtype,
                twin.kind,
                *twin.args,
            ):
                raise Undecided
            graph.source, shape = node.source, self.value(node.shape, twin.shape)
            if node.op == "const" and repr(node.params) != repr(twin.params):
                new[node] = self._constant(graph, node, twin, shape)
            else:
                params = self.value(node.params, twin.params)
                new[node] = graph.add(node.op, [new[arg] for arg in node.args], params, shape, node.dtype, node.kind)
        noise = [
            self.value(draw._replace(node=None), other._replace(node=None))._replace(node=new[draw.node])  # type: ignore[arg-type]
            for draw, other in zip(first.noise, second.noise, strict=True)
        ]
        return dataclasses.replace(first.replaced(new), noise=noise)

    def _constant(self, graph: Graph, node: Node, twin: Node, shape: Sequence[int]) -> Node:
        """A size, or as in the derivative of a variance, 1 or 2 over a size."""
        values = [node.params, twin.params]
        if all(float(value).is_integer() for value in values):
            return graph.const(self.size(*map(int, values)), shape, node.dtype, node.kind)
        for top in (1, 2) if all(value and math.isfinite(value) for value in values) else ():
            if all(math.isclose(top / value, round(top / value), rel_tol=1e-12) for value in values):
                sides = top, self.size(*(round(top / value) for value in values))
                parts = [graph.const(side, shape, node.dtype, node.kind) for side in sides]
                return graph.add("div", parts, None, shape, node.dtype)
        raise Undecided


def _values(monomial: Monomial) -> list[int]:
    return [math.prod(markers[at] for at in monomial) for markers in MARKERS]


def margins_of(step: StepGraph) -> list[int]:
    """Where none of these is negative, no axis is empty and no view leaves its source."""
    nodes = ancestors(step.nodes())
    margins = [size - 1 for node in nodes for size in node.shape]
    for view in [node for node in nodes if node.op == "view"]:
        margins += [view.base.size - view.params.end, view.params.offset, *view.params.strides]
    return list({margin for margin in margins if isinstance(margin, Size)})
