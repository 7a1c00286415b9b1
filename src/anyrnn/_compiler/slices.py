"""Cuts a step along axes that its state never mixes, such as heads and channels, and gives the step of one slice.

The first such axis lies in the lanes of a vector. So in the step of a slice, a `ROW` node has a value for each lane and
a `SHARED` one has one for all lanes. Without any axis, the lanes are rows. That step has two more ops:

| op      | args       | params | meaning                                |
|---------|------------|--------|----------------------------------------|
| across  | row        |        | summed over the lanes                  |
| total   | any        |        | summed over steps, each lane by itself |

A sum over a sliced axis is *partial*: each slice has a term of it. Linear ops may follow, and the terms are added up as
they leave the kernel. The carry must not depend on one, and that is the proof that slices are independent.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anyrnn._compiler.graph import Graph, is_linear
from anyrnn._compiler.ir import Kind, Node, Shape
from anyrnn._compiler.ops import POINTWISE, REDUCTIONS, linearity
from anyrnn._compiler.views import Strides, dense_strides

Label = tuple[int, ...]  # for each sliced axis, its stride in a node's flat order, or 0 if the node lacks it
Carry = dict[int, tuple[Node, Node]]

_FAR = 1 << 60


class Port(NamedTuple):
    """Where the elements of a slice lie in the whole value of `base`."""

    base: Node
    inner: Strides
    strides: Label
    partial: frozenset[int] = frozenset()  # the axes that it is a sum over


@dataclass
class Sliced:
    sizes: Shape  # of the axes
    reads: dict[Node, Port] = field(default_factory=dict)  # at each step, or once if its base is shared
    carry: dict[int, tuple[Node, Node, Port]] = field(default_factory=dict)
    state: dict[int, tuple[Node, Node, Port]] = field(default_factory=dict)  # in backward, the forward's carry
    outputs: list[tuple[Node, Port]] = field(default_factory=list)
    totals: list[tuple[Node, Port]] = field(default_factory=list)

    def results(self) -> list[Node]:
        return [*(leaving for _, leaving, _ in self.carry.values()), *(node for node, _ in self.outputs + self.totals)]


class _Digit(NamedTuple):
    size: int
    stride: int
    axis: int | None


def _digits(layout: Strides, label: Label, sizes: Shape) -> list[_Digit] | None:
    """The layout's dimensions, split so that each axis is one. None if an axis spans several."""
    found = []
    for size, stride, dense in zip(layout.shape, layout.strides, dense_strides(layout.shape)):
        inside = [axis for axis, own in enumerate(label) if dense <= own < dense * size]
        for axis in sorted(inside, key=label.__getitem__, reverse=True):
            unit, rest = divmod(label[axis], dense)
            if rest or size % (unit * sizes[axis]):
                return None
            found += [_Digit(size // (unit * sizes[axis]), stride * unit * sizes[axis], None)]
            found += [_Digit(sizes[axis], stride * unit, axis)]
            size = unit
        found.append(_Digit(size, stride, None))
    found = [digit for digit in found if digit.size > 1]
    return found if sum(digit.axis is not None for digit in found) == sum(map(bool, label)) else None


def _rest(digits: Iterable[_Digit], offset: int = 0) -> Strides:
    rest = [digit for digit in digits if digit.axis is None]
    return Strides(tuple(digit.size for digit in rest), tuple(digit.stride for digit in rest), offset)


def _strides(digits: Iterable[_Digit], axes: int) -> Label:
    found = {digit.axis: digit.stride for digit in digits}
    return tuple(found.get(axis, 0) for axis in range(axes))


class Slicer:
    """Nodes that follow from the carry are *accepted*, which gives them a label. Others get one from each use."""

    def __init__(self, sizes: Shape, entering: dict[Node, Label], runs: Callable[[Node], bool]) -> None:
        self.sizes, self.labels, self._runs = sizes, dict(entering), runs
        self.partial: dict[Node, frozenset[int]] = dict.fromkeys(entering, frozenset())
        self._by_shape = {node.shape: label for node, label in entering.items()}
        self.reduced: dict[Node, Label] = {}  # of each reduction and total, the label of its arguments

    def shape_of(self, shape: Shape, label: Label) -> Shape:
        """Within a slice. It keeps dimensions of size 1."""
        pairs = zip(shape, dense_strides(shape))
        inside = [[n for n, own in zip(self.sizes, label) if dense <= own < dense * size] for size, dense in pairs]
        return tuple(size // math.prod(own) for size, own in zip(shape, inside))

    def digits(self, layout: Strides, label: Label) -> list[_Digit] | None:
        return _digits(layout, label, self.sizes)

    def view_of(self, view: Node, label: Label) -> tuple[Label, Strides] | None:
        """The label of its source, and the same view of a slice of that."""
        if (digits := self.digits(view.params, label)) is None:
            return None
        own = _strides(digits, len(label))
        if len(set(own) - {0}) < sum(map(bool, own)) or not (
            whole := self.digits(Strides.dense([view.base.size]), own)
        ):
            return (own, _rest(digits)) if view.base.size == 1 else None
        kept = iter(dense_strides(_rest(whole).shape))
        strides = [next(kept) if digit.axis is None else _FAR for digit in whole]
        inner = Strides(tuple(digit.size for digit in whole), tuple(strides))
        layout = _rest(digits, view.params.offset).through(inner)
        return None if layout is None or layout.end >= _FAR else (own, layout)

    def parts_of(self, cat: Node, label: Label) -> list[Label] | None:
        width, found = cat.size // cat.params, []
        for part in cat.args:
            own = part.size // cat.params
            is_inside = [0 < stride < width for stride in label]
            if any(own % (s * n) if inside else s % width for s, n, inside in zip(label, self.sizes, is_inside)):
                return None
            found.append(tuple(s if inside else s // width * own for s, inside in zip(label, is_inside)))
        return found

    def arguments(self, node: Node, label: Label) -> list[Label] | None:
        """The labels that they must have. A reduction must not be over a sliced axis."""
        if node.op in REDUCTIONS:
            dense, size = dense_strides(node.args[0].shape)[node.params], node.args[0].shape[node.params]
            own = tuple(stride * size if stride >= dense else stride for stride in label)
            return None if self.digits(Strides.dense(node.args[0].shape), own) is None else [own] * len(node.args)
        if node.op == "view":
            found = self.view_of(node, label)
            return found and [found[0]]
        labels = self.parts_of(node, label) if node.op == "cat" else [label] * len(node.args)
        fits = labels and all(self.digits(Strides.dense(a.shape), own) is not None for a, own in zip(node.args, labels))
        return labels if fits and (node.op in POINTWISE or node.op == "cat") else None

    def accept_like_state(self, node: Node) -> bool:
        """A reduction or total with no carry, of a value that has the shape of a leaf."""
        if (label := self._by_shape.get(node.args[0].shape)) is None:
            return False
        self.reduced[node] = label
        return self.accept(node)

    def accept(self, node: Node) -> bool:
        own = [arg for arg in node.args if arg in self.labels]
        if not self._runs(node) or not (found := self._inferred(node, own)):
            return False
        label, summed = found
        partial = self.partial[own[0]] if own else frozenset()
        if any(self.partial[arg] != partial for arg in own) or self.digits(Strides.dense(node.shape), label) is None:
            return False
        is_straight = node.op == "total" or is_linear(linearity(node.op), node.args, [a in own for a in node.args])
        if partial and (not is_straight or node.is_broadcast or not node.dtype.is_floating_point):
            return False
        if summed and (node.op not in ("sum", "dot") or not node.dtype.is_floating_point):
            return False
        self.labels[node], self.partial[node] = label, partial | summed
        return True

    def _inferred(self, node: Node, own: Sequence[Node]) -> tuple[Label, frozenset[int]] | None:
        """With the axes that it sums over."""
        if not self.sizes:
            known = node.op in (*POINTWISE, *REDUCTIONS, "view", "cat", "total", "matmul", "outer", "input", "const")
            return ((), frozenset()) if known else None
        first = own[0] if own else node.args[0]
        label = self.labels[first] if own else self.reduced[node]
        if node.op in REDUCTIONS or node.op == "total":
            if any(self.labels[arg] != label for arg in own):
                return None
            self.reduced[node] = label
            if node.op == "total":
                return label, frozenset()
            dense, size = dense_strides(first.shape)[node.params], first.shape[node.params]
            summed = frozenset(axis for axis, stride in enumerate(label) if dense <= stride < dense * size)
            return tuple(0 if at in summed else s if s < dense else s // size for at, s in enumerate(label)), summed
        if node.op == "view":
            label = tuple(map(_in_view, [node.params] * len(label), label, self.sizes))
        elif node.op == "cat":
            width, part = node.size // node.params, first.size // node.params
            label = tuple(stride if stride < part else stride // part * width for stride in label)
        wanted = self.arguments(node, label)
        fits = wanted and all(self.labels.get(arg, each) == each for arg, each in zip(node.args, wanted))
        return (label, frozenset()) if fits else None


def is_sum_of_outer_products(node: Node) -> bool:
    """As an update of low rank is. It is wider than its factors."""
    return node.op == "dot" and all(arg.is_broadcast and arg.base.size < node.size for arg in node.args)


def _in_view(layout: Strides, stride: int, count: int) -> int:
    for size, own, dense in zip(layout.shape, layout.strides, dense_strides(layout.shape)):
        if stride and own and not stride % own and not size % (stride // own * count):
            return dense * (stride // own)
    return 0


class Lowering:
    """Builds the step of a slice."""

    def __init__(self, slicer: Slicer, may_compute: Callable[[Node], bool]) -> None:
        """What has not been accepted is computed for each slice if it `may` be, and else read."""
        self._slicer, self._may_compute, self._graph = slicer, may_compute, Graph()
        self._values: dict[tuple[Node, Label], Node] = {}
        self._terms: dict[Node, Node] = {}  # of a sum over the lanes, those of each lane
        self._inputs: dict[Port, Node] = {}
        self.sliced = Sliced(slicer.sizes)

    def enter(self, carry: Carry, role: str) -> None:
        for position, (entering, _) in carry.items():
            label = self._slicer.labels[entering]
            shape = self._slicer.shape_of(entering.shape, label)
            self._values[entering, label] = self._graph.input(role, position, shape, entering.dtype)

    def carried(self, carry: Carry) -> dict[int, tuple[Node, Node, Port]]:
        found = {}
        for position, (entering, leaving) in carry.items():
            label = self._slicer.labels[entering]
            new = self._graph.for_each_row(self.value(leaving, label))
            found[position] = self._values[entering, label], new, self._port(entering, label)
        return found

    def give(self, node: Node) -> None:
        label = self._slicer.labels[node]
        port = self._port(node, label)._replace(partial=self._slicer.partial[node])
        if node.kind is Kind.SUMMED:
            self.sliced.totals.append((self._total(node, label), port))
        else:
            value = self.value(node, label)
            has_lanes = not label or label[0]
            self.sliced.outputs.append((self._graph.for_each_row(value) if has_lanes else value, port))

    def _port(self, node: Node, label: Label, layout: Strides | None = None) -> Port:
        layout = layout or Strides.dense(node.shape)
        digits = self._slicer.digits(layout, label)
        assert digits is not None
        return Port(node, _rest(digits, layout.offset), _strides(digits, len(label)))

    def value(self, node: Node, label: Label) -> Node:
        if (node, label) not in self._values:
            shape = self._slicer.shape_of(node.shape, label)
            if node.op == "const":
                found = self._graph.const(node.params, shape, node.dtype)
            elif node in self._slicer.labels and node.op != "input":
                terms = self._lane_terms(node)
                found = self._computed(node, label) if terms is None else self._across(terms)
            else:
                found = (
                    self._computed(node, label) if self._is_worth_computing(node, label) else self._read(node, label)
                )
            self._values[node, label] = self._graph.reshape(found, shape)
        return self._values[node, label]

    def _is_worth_computing(self, node: Node, label: Label) -> bool:
        """Not if most of what it is taken from would go unused."""
        base, slicer = node.base, self._slicer
        if not self._may_compute(base) or not (base.op in (*POINTWISE, "cat") or is_sum_of_outer_products(base)):
            return False
        if node.op != "view":
            return slicer.arguments(node, label) is not None
        if (found := slicer.view_of(node, label)) is None or slicer.digits(Strides.dense(base.shape), found[0]) is None:
            return False
        used = math.prod(size for size, stride in zip(*found[1][:2]) if stride)
        return used >= math.prod(slicer.shape_of(base.shape, found[0]))

    def _read(self, node: Node, label: Label) -> Node:
        port = self._port(node.base, label, node.params if node.op == "view" else None)
        shape, strides, offset = port.inner
        distinct = [size if stride else 1 for size, stride in zip(shape, strides)]
        port = port._replace(inner=Strides(tuple(distinct), strides, offset).squeezed().merged())
        if port not in self._inputs:
            is_shared = not port.strides[0] if label else node.kind is Kind.SHARED
            new = self._graph.input("read", len(self._inputs), distinct, node.dtype, is_shared)
            self._inputs[port], self.sliced.reads[new] = new, port
        spread = tuple(dense if stride else 0 for dense, stride in zip(dense_strides(distinct), strides))
        return self._graph.view(self._inputs[port], Strides(shape, spread))

    def _computed(self, node: Node, label: Label) -> Node:
        graph, slicer = self._graph, self._slicer
        if node.op in REDUCTIONS:
            return self._reduced(node, None if node in slicer.labels else (slicer.arguments(node, label) or [()])[0])
        if node.op in ("matmul", "outer"):
            return self._product(node)
        if node.op == "view":
            found = slicer.view_of(node, label)
            assert found is not None
            return graph.view(self.value(node.base, found[0]), found[1])
        args = list(map(self.value, node.args, slicer.arguments(node, label) or ()))
        if node.op == "cat":
            width = node.size // node.params
            outer = node.params // math.prod(n for n, stride in zip(slicer.sizes, label) if stride >= width)
            return graph.cat(args, outer, slicer.shape_of(node.shape, label))
        if node.op in ("copy", "cast"):
            return graph.cast(args[0], node.dtype)
        return graph.pointwise(node.op, *args)

    def _reduced(self, node: Node, label: Label | None = None, args: Sequence[Node] = ()) -> Node:
        """Over what a slice has of that dimension."""
        graph, slicer = self._graph, self._slicer
        label = slicer.reduced.get(node, ()) if label is None else label
        args, shape = args or [self.value(arg, label) for arg in node.args], slicer.shape_of(node.args[0].shape, label)
        if shape[node.params] > 1:
            axis = sum(size > 1 for size in shape[: node.params])
            is_product = node.op == "dot" or (node.op == "sum" and args[0].op == "mul")
            if slicer.sizes and is_product and node.dtype.is_floating_point:
                return self._dot(axis, *(args if node.op == "dot" else args[0].args))
            return graph.reduce(node.op, axis, *args)
        return graph.pointwise("mul", *args) if node.op == "dot" else args[0]

    def _dot(self, axis: int, left: Node, right: Node) -> Node:
        """A factor that is the same for all terms, such as a head's decay, multiplies their sum."""
        graph = self._graph
        for product, other in ((left, right), (right, left)):
            for factor, rest in (product.args, product.args[::-1]) if product.op == "mul" else ():
                if factor.op == "view" and not factor.params.strides[axis]:
                    shape, strides, offset = factor.params
                    layout = Strides(shape[:axis] + shape[axis + 1 :], strides[:axis] + strides[axis + 1 :], offset)
                    return graph.pointwise(
                        "mul", graph.reduce("dot", axis, rest, other), graph.view(factor.base, layout)
                    )
        return graph.reduce("dot", axis, left, right)

    def _product(self, node: Node) -> Node:
        """As a sum of products. Only where the lanes are rows."""
        graph, (m, k, n) = self._graph, node.params
        left, right = (self.value(arg, ()) for arg in node.args)
        if node.op == "matmul":
            shape, strides, axis = (m, k, n), ((k, 1, 0), (0, n, 1)), int(m > 1)
        else:
            shape, strides, axis = (m, k, n), ((k, 1, 0), (n, 0, 1)), 0
        factors = [graph.view(side, Strides(shape, own)) for side, own in zip((left, right), strides)]
        has_sum = (k if node.op == "matmul" else m) > 1
        return graph.reduce("dot", axis, *factors) if has_sum else graph.pointwise("mul", *factors)

    def _lane_terms(self, node: Node) -> Node | None:
        """To add up the lanes is slow, so it is put off while only more sums follow."""
        partial = self._slicer.partial
        if node in self._terms or 0 not in partial.get(node, ()):
            return self._terms.get(node)
        if not any(0 in partial.get(arg, ()) for arg in node.args):
            self._terms[node] = self._graph.for_each_row(self._reduced(node))
        elif node.op in ("sum", "add", "sub"):
            terms = [term for term in map(self._lane_terms, node.args) if term is not None]
            if len(terms) == len(node.args):
                is_sum = node.op == "sum"
                self._terms[node] = (
                    self._reduced(node, None, terms) if is_sum else self._graph.pointwise(node.op, *terms)
                )
        return self._terms.get(node)

    def _across(self, terms: Node) -> Node:
        return self._graph.add("across", [terms], None, terms.shape, terms.dtype, Kind.SHARED)

    def _total(self, node: Node, label: Label) -> Node:
        graph = self._graph
        if node.op == "outer":
            terms = self._product(node)
        else:
            terms = self._lane_terms(node.args[0]) or self.value(node.args[0], label)
        terms = graph.for_each_row(terms) if not label or label[0] else terms
        return graph.add("total", [terms], None, terms.shape, terms.dtype, terms.kind)
