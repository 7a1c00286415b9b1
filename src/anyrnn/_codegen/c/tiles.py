"""The step of a sliced state as an ordinary one, whose values have the lanes of a tile as their last axis."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.slices import Label, Port, Sliced
from anyrnn._compiler.views import Strides, dense_strides

MIN_LANES, MAX_LANES, VECTOR = 8, 64, 16


class Tiles:
    """`counts` are along the axis of the lanes and then the others."""

    def __init__(self, sliced: Sliced, value: Callable[[Node], Tensor]) -> None:
        size = sliced.sizes[0]
        widths = [width for width in range(MIN_LANES, MAX_LANES + 1) if size % width == 0] or [size]
        self.lanes = max(widths, key=lambda width: (width / -(-width // VECTOR), width))
        self.counts, self._graph = (size // self.lanes, *sliced.sizes[1:]), Graph()
        self.sequences: dict[
            Any, tuple[Node, Label]
        ] = {}  # by an input or a result's key: the whole, and its tiles' strides
        self.weights: dict[Node, Tensor] = {}  # `[tiles, ...]`
        self.results: dict[Any, Node] = {}
        self.layouts: dict[Any, Strides] = {}
        self.sums = [port.base for _, port in sliced.outputs if port.partial]  # which each tile adds to
        self._new: dict[Node, Node] = {}
        for node in ancestors([*sliced.results(), *(entering for entering, _, _ in sliced.carry.values())]):
            port = sliced.reads.get(node)
            self._new[node] = self._widened(node) if port is None else self._read(node, port, value)
        self.carry = {at: (self._new[old], self._new[new], port) for at, (old, new, port) in sliced.carry.items()}
        for at, (node, port) in enumerate(sliced.outputs):
            self._give(("output", at), node, port)

    def arranged(self, whole: Tensor, port: Port, has_lanes: bool = True) -> Tensor:
        """Tile after tile."""
        shape, strides, start = self._layout(port, has_lanes)
        flat = whole.flatten().clone()
        return flat.as_strided((*self.counts, *shape), (*self._steps(port), *strides), start).flatten(
            0, len(self.counts) - 1
        )

    def _steps(self, port: Port) -> Label:
        return port.strides[0] * self.lanes, *port.strides[1:]

    def _layout(self, port: Port, has_lanes: bool) -> Strides:
        shape, strides, start = port.inner
        return Strides((*shape, self.lanes), (*strides, port.strides[0]), start) if has_lanes else port.inner

    def _shape(self, node: Node) -> tuple[int, ...]:
        return (*node.shape, self.lanes) if node.kind is Kind.ROW else node.shape

    def _sequence(self, port: Port, has_lanes: bool) -> Node:
        # One more element, so that no view is taken for the whole.
        whole = self._graph.input("sequence", len(self.sequences), (port.base.size + 1,), port.base.dtype)
        self.sequences[whole] = port.base, self._steps(port)
        return self._graph.view(whole, self._layout(port, has_lanes))

    def _read(self, node: Node, port: Port, value: Callable[[Node], Tensor]) -> Node:
        has_lanes = node.kind is Kind.ROW
        if port.base.kind is Kind.ROW:
            return self._graph.reshape(self._sequence(port, has_lanes), self._shape(node))
        weight = self._graph.input("weight", len(self.weights), self._shape(node), node.dtype)
        self.weights[weight] = self.arranged(value(port.base), port, has_lanes)
        return weight

    def _spread(self, node: Node) -> Node:
        if node.kind is Kind.ROW:
            return self._new[node]
        return self._graph.view(self._new[node], Strides((*node.shape, self.lanes), (*dense_strides(node.shape), 0)))

    def _widened(self, node: Node) -> Node:
        graph, shape = self._graph, self._shape(node)
        args = [self._spread(arg) if node.kind is Kind.ROW else self._new[arg] for arg in node.args]
        if node.op == "view" and node.kind is Kind.ROW:
            _, strides, start = node.params
            return graph.view(
                args[0], Strides(shape, (*(step * self.lanes for step in strides), 1), start * self.lanes)
            )
        if node.op == "view":
            return graph.view(args[0], node.params)
        if node.op == "across":
            return graph.reduce("sum", len(node.shape), *args)
        return graph.add(node.op, args, node.params, shape, node.dtype, Kind.ROW)

    def _give(self, key: Any, node: Node, port: Port) -> None:
        graph, layout = self._graph, self._layout(port, node.kind is Kind.ROW)
        value = graph.reshape(self._new[node], layout.shape)
        if port.partial:
            value = graph.pointwise("add", self._sequence(port, node.kind is Kind.ROW), value)
        # A copy of its own, since no pass can read it back from that layout.
        self.results[key] = graph.add("copy", [value], key, value.shape, value.dtype, Kind.ROW)
        self.layouts[key], self.sequences[key] = layout.squeezed(), (port.base, self._steps(port))
