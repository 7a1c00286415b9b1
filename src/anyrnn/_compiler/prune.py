"""The backward step for a loss that uses only some of the results.

Autograd never enters a branch whose result is unused. Feeding such a branch zeros is not the same: an infinite
derivative or a NaN in it would spread, a custom backward need not turn zeros into zeros, and its weights would
get a gradient where they should get None.

An output is unused for the whole call, so its branch is dropped. A leaf of the next state is unused only at some
steps: a row's last, and those before a start or a detach. Where that matters the leaf gets a *flag*, which is
carried beside its gradient, and so is zeroed along with it, and the branch's results are selected by the flag.
"""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Kind, Node, StepGraph, ancestors
from anyrnn._compiler.time import constant_over_time

Sources = frozenset[Node]  # the upstream gradients that a value depends on

_MOVES = ("view", "cat", "copy", "cast", "neg", "add", "sub", "sum", "cumsum", "matmul", "take", "put")


def prune(graph: Graph, step: StepGraph, outputs_used: Sequence[bool], state_used: Sequence[bool]) -> StepGraph:
    """In the result, the flag of leaf `i` is carried at position `len(step.state) + i`."""
    upstream = {grad for grad in step.output_grads + step.next_state_grads if grad is not None}
    sources: dict[Node, Sources] = {}
    for node in ancestors(step.results()):
        sources[node] = frozenset({node} & upstream).union(*(sources[arg] for arg in node.args))

    output_grads = [grad if used else None for grad, used in zip(step.output_grads, outputs_used)]
    present = {*output_grads, *(grad for grad, used in zip(step.next_state_grads, state_used) if used)}
    for _ in step.state:  # a leaf also has a gradient when a later step gives it one
        pairs = zip(step.next_state_grads, step.state_grads)
        present |= {entering for entering, leaving in pairs if leaving and sources[leaving] & present}
    next_state_grads = [grad if grad in present else None for grad in step.next_state_grads]

    constant = constant_over_time(list(sources), step.context)
    rewriter = _Rewriter(graph, sources, {grad for grad in output_grads if grad}, next_state_grads, constant)
    weight_grads, input_grads, state_grads = (
        [rewriter.result(grad) for grad in grads] for grads in (step.weight_grads, step.input_grads, step.state_grads)
    )
    flags, passed_on = rewriter.carried_flags(step.state_grads)
    return dataclasses.replace(
        step,
        output_grads=output_grads,
        next_state_grads=next_state_grads + flags,
        weight_grads=weight_grads,
        input_grads=input_grads,
        state_grads=state_grads + passed_on,
    )


class _Rewriter:
    def __init__(
        self,
        graph: Graph,
        sources: dict[Node, Sources],
        always: set[Node],
        carried: list[Node | None],
        constant: set[Node],
    ) -> None:
        self._graph, self._always, self._carried = graph, always, carried
        self._constant = constant
        self._flags: dict[int, Node] = {}
        present = {*always, *carried}
        self._sources = {node: found & present for node, found in sources.items()}
        self._new: dict[Node, Node | None] = {}
        self._zero_when_unused: set[Node] = set()
        for node, found in sources.items():
            self._new[node] = None if found and not self._sources[node] else self._rewrite(node)

    def _rewrite(self, node: Node) -> Node:
        own = self._sources[node]
        if not own:
            return node
        if node.op == "input":
            self._zero_when_unused.add(node)
            return node
        self._graph.source = node.source
        sums_rows = node.kind is Kind.SUMMED and any(arg.kind is Kind.ROW for arg in node.args)
        args = []
        for arg in node.args:
            # Both factors, because zero times NaN is NaN. But the context must stay what it is for all steps.
            if sums_rows and arg not in self._constant:
                args.append(self._selected(arg, self._sources[arg] or own))
            elif self._sources[arg] and self._sources[arg] != own:  # here a branch joins others
                args.append(self._selected(arg, self._sources[arg]))
            else:
                args.append(self._new[arg] or self._graph.zeros_like(arg))
        operands = node.args[:1] if node.op in ("matmul", "take", "put") else node.args
        if node.op in _MOVES and all(map(self._is_zero_when_unused, operands)):
            self._zero_when_unused.add(node)
        return node if args == list(node.args) else self._graph.rebuild(node, args)

    def _is_zero_when_unused(self, node: Node) -> bool:
        return node in self._zero_when_unused or self._new[node] is None or node.equals(0)

    def _selected(self, node: Node, sources: Sources) -> Node:
        """The node's value where one of the sources is in use, and zero elsewhere."""
        graph, new = self._graph, self._new[node]
        if new is None:
            return graph.zeros_like(node)
        if not sources or sources & self._always or node.kind is not Kind.ROW or self._is_zero_when_unused(node):
            return new
        return graph.selected(graph.cast(self._in_use(sources), torch.bool), new)

    def _in_use(self, sources: Sources) -> Node:
        if not sources or sources & self._always:
            return self._graph.const(bool(sources), (), torch.float32, Kind.ROW)
        flags = [self._flag(position) for position, grad in enumerate(self._carried) if grad in sources]
        return functools.reduce(lambda left, right: self._graph.pointwise("maximum", left, right), flags)

    def _flag(self, position: int) -> Node:
        return self._flags.setdefault(position, self._graph.input("in_use", position, (), torch.float32))

    def result(self, grad: Node | None) -> Node | None:
        return None if grad is None or self._new[grad] is None else self._selected(grad, self._sources[grad])

    def carried_flags(self, state_grads: list[Node | None]) -> tuple[list[Node | None], list[Node | None]]:
        """The flags that are needed, as they enter a step and as they leave it."""
        leaving: dict[int, Node] = {}
        while missing := sorted(self._flags.keys() - leaving.keys()):
            for position in missing:
                grad = state_grads[position]
                leaving[position] = self._in_use(frozenset() if grad is None else self._sources[grad])
        positions = range(len(state_grads))
        return [self._flags.get(position) for position in positions], [leaving.get(position) for position in positions]
