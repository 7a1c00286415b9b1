"""Moves sums over a row's steps inward, so that what follows from the context alone runs backward only once.

The gradient of the context is such a sum, and so is part of the gradient of a weight that only the context meets.
A sum passes through an op that is linear in what changes from step to step.
"""

from anyrnn._compiler.graph import Graph, is_linear
from anyrnn._compiler.ir import Node, StepGraph, ancestors
from anyrnn._compiler.ops import Linear, linearity
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.time import constant_over_time, varying
from anyrnn._compiler.views import Strides

Flags = tuple[Node, ...]


def sum_over_steps(graph: Graph, step: StepGraph, sweep: Sweep) -> tuple[dict[int, Node], dict[int, Node]]:
    """The gradients of the context and of the weights, by position, in terms of `steps` nodes."""
    nodes = ancestors([*sweep.outputs.values(), *sweep.weight_grads.values()])
    summer = _Summer(graph, constant_over_time(nodes, step.context), varying(nodes, step.context), set(sweep.tape))
    positions = [node.params[1] for node in step.context if sweep.backward]
    context_grads = {position: summer.sum(grad) for position, grad in sweep.outputs.items() if position in positions}
    new: dict[Node, Node] = {}
    for judge in (summer.meets_context, summer.is_summed_already):
        new.update({node: summer.inward(node) for node in sweep.sums if summer.behind(node) and judge(node)})
    for node in sweep.finish:
        if not new.keys().isdisjoint(node.args):
            new[node] = graph.rebuild(node, [new.get(arg, arg) for arg in node.args])
    return context_grads, {position: new.get(grad, grad) for position, grad in sweep.weight_grads.items()}


class _Summer:
    def __init__(self, graph: Graph, constant: set[Node], changing: set[Node], tape: set[Node]) -> None:
        self._graph, self._constant, self._varies, self._tape = graph, constant, changing.__contains__, tape
        self._sums: dict[tuple[Node, Flags], Node] = {}
        self._summed: set[Node] = set()

    def _selects_steps(self, node: Node) -> bool:
        """It is a value at some of a row's steps, and zero at the others."""
        if node.op != "where" or node in self._tape or not node.args[2].equals(0):
            return False
        flag = node.args[0]
        return flag.op == "view" and not any(flag.params.strides) and self._varies(flag) and self._varies(node.args[1])

    def behind(self, node: Node) -> list[Node]:
        """The arguments that a sum of this node passes on to; none if it must stop here."""
        if self._selects_steps(node):
            return [node.args[1]]
        if node in self._tape or node.op == "cast":
            return []
        linear = {"outer": Linear.EACH, "total": Linear.JOINTLY}.get(node.op, linearity(node.op))
        if node.op == "torch":
            linear = Linear.FIRST if node.params.linear else Linear.NO
        chosen = list(map(self._varies, node.args))
        return list(filter(self._varies, node.args)) if is_linear(linear, node.args, chosen) else []

    def meets_context(self, node: Node) -> bool:
        """It is a product with the context, before any product with a weight."""
        if not self._constant.isdisjoint(node.args):
            return True
        inner = [arg for arg in self.behind(node) if arg.op != "matmul" and self.behind(arg)]
        return len(inner) == 1 and self.meets_context(inner[0])

    def is_summed_already(self, node: Node) -> bool:
        seen, pending = set(self._summed), [node]
        while pending:
            if not (inner := self.behind(pending.pop())):
                return False
            pending += set(inner) - seen
            seen.update(inner)
        return True

    def inward(self, node: Node, flags: Flags = ()) -> Node:
        if self._selects_steps(node):
            return self.sum(node.args[1], (*flags, self._graph.view(node.args[0], Strides((), ()))))
        return self._graph.rebuild(node, [self.sum(arg, flags) if self._varies(arg) else arg for arg in node.args])

    def sum(self, node: Node, flags: Flags = ()) -> Node:
        """Over the steps at which all the flags hold."""
        if (key := (node, tuple(dict.fromkeys(flags)))) not in self._sums:
            self._sums[key] = self.inward(*key) if self.behind(node) else self._stop_at(*key)
            self._summed.add(node)
        return self._sums[key]

    def _stop_at(self, node: Node, flags: Flags) -> Node:
        graph = self._graph
        graph.source = node.source

        def selected(value: Node) -> Node:
            for flag in flags:
                value = graph.selected(flag, value)
            return value

        narrow = all(arg.is_broadcast and self._varies(arg) and arg not in self._tape for arg in node.args)
        if node.op not in ("mul", "dot") or node in self._tape or not narrow:
            return graph.steps(selected(node))
        # An outer product at each step comes to one matrix product for the row.
        product = graph.steps(*(graph.view(selected(arg.base), arg.params) for arg in node.args))
        return product if node.op == "mul" else graph.reduce("sum", node.params, product)
