"""Moves sums over a row's steps inward, so that what follows from the context alone runs backward only once.

The gradient of the context is such a sum, and so is part of the gradient of a weight that only the context meets.
A sum passes through an op that is linear in what changes from step to step.
"""

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Node, Step, ancestors
from anyrnn._compiler.kinds import is_linear
from anyrnn._compiler.ops import Linear, linearity
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.time import constant_over_time, varying


def sum_over_steps(graph: Graph, step: Step, sweep: Sweep) -> tuple[dict[int, Node], dict[int, Node]]:
    """The gradients of the context and of the weights, by position, in terms of `steps` nodes."""
    nodes = ancestors([*sweep.outputs.values(), *sweep.weight_grads.values()])
    summer = _Summer(graph, constant_over_time(nodes, step.context), varying(nodes, step.context), set(sweep.tape))
    positions = [node.params[1] for node in step.context if sweep.backward]
    context_grads = {position: summer.sum(grad) for position, grad in sweep.outputs.items() if position in positions}
    new: dict[Node, Node] = {}
    for judge in (summer.meets_context, summer.is_summed_already):
        new.update({node: summer.inward(node) for node in sweep.sums if summer.passes(node) and judge(node)})
    for node in sweep.finish:
        if not new.keys().isdisjoint(node.args):
            new[node] = graph.rebuild(node, [new.get(arg, arg) for arg in node.args])
    return context_grads, {position: new.get(grad, grad) for position, grad in sweep.weight_grads.items()}


class _Summer:
    def __init__(self, graph: Graph, constant: set[Node], changing: set[Node], tape: set[Node]) -> None:
        self._graph, self._constant, self._varies, self._tape = graph, constant, changing.__contains__, tape
        self._sums: dict[Node, Node] = {}

    def passes(self, node: Node) -> bool:
        if node in self._tape or (node.op == "cast" and node.args[0].dtype is not node.dtype):
            return False
        linear = {"outer": Linear.EACH, "total": Linear.JOINTLY}.get(node.op, linearity(node.op))
        if node.op == "torch":
            linear = Linear.FIRST if node.params.linear else Linear.NO
        chosen = list(map(self._varies, node.args))
        return any(chosen) and is_linear(linear, node.args, chosen)

    def _reached(self, node: Node) -> list[Node]:
        """All that a sum of this node passes through or stops at."""
        found, pending = {node: None}, [node]
        while pending:
            if (passed := pending.pop()) not in self._sums and self.passes(passed):
                pending += [arg for arg in passed.args if self._varies(arg) and arg not in found]
                found.update(dict.fromkeys(pending))
        return list(found)

    def meets_context(self, node: Node) -> bool:
        """It is a product with the context, before any product with a weight."""
        if not self._constant.isdisjoint(node.args):
            return True
        inner = [arg for arg in node.args if self._varies(arg) and arg.op != "matmul" and self.passes(arg)]
        return len(inner) == 1 and self.meets_context(inner[0])

    def is_summed_already(self, node: Node) -> bool:
        return all(other in self._sums or self.passes(other) for other in self._reached(node))

    def inward(self, node: Node) -> Node:
        return self._graph.rebuild(node, [self.sum(arg) if self._varies(arg) else arg for arg in node.args])

    def sum(self, node: Node) -> Node:
        if node not in self._sums:
            self._sums[node] = self.inward(node) if self.passes(node) else self._stop_at(node)
        return self._sums[node]

    def _stop_at(self, node: Node) -> Node:
        graph = self._graph
        graph.source = node.source
        narrow = all(arg.is_broadcast and self._varies(arg) and arg not in self._tape for arg in node.args)
        if node.op not in ("mul", "dot") or node in self._tape or not narrow:
            return graph.steps(node)
        # An outer product at each step comes to one matrix product for the row.
        product = graph.steps(*node.args)
        return product if node.op == "mul" else graph.reduce("sum", node.params, product)
