"""Splits a step by what each node depends on, so that the loop over time holds only what it must.

Forward and backward have the same form, a `Sweep`: values that come and go with each step, and a carry that
passes from one step to the next. Forward carries the state, and backward its gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Kind, Node, Step, ancestors
from anyrnn._compiler.ops import POINTWISE


@dataclass(frozen=True, eq=False)
class Sweep:
    backward: bool
    weights: list[Node]  # the ones it reads
    inputs: list[Node]  # read at each step: inputs of the cell, and gradients of its outputs
    outputs: dict[int, Node]  # written at each step, by position: outputs, or gradients of inputs
    carry: dict[int, tuple[Node, Node]]  # by position in the state: as it enters a step, and as it leaves
    tape: list[Node]  # what forward keeps of each step for backward
    weight_grads: dict[int, Node]
    once: list[Node]  # needs only weights
    before: list[Node]  # does not need the carry, so it can run for many steps at once
    loop: list[Node]
    after: list[Node]  # the carry does not need it; this includes the sums over rows
    finish: list[Node]  # from those sums, over all steps, to the weights' gradients

    @property
    def sums(self) -> list[Node]:
        return [node for node in self.after if node.kind is Kind.SUMMED]

    def stages(self) -> dict[str, list[Node]]:
        return {name: getattr(self, name) for name in ("once", "before", "loop", "after", "finish")}

    def hoisting_only_products(self) -> "Sweep":
        """For kernels, where pointwise work costs the same anywhere and is best done next to its use."""
        kept = set(ancestors(node for node in self.before if node.op == "matmul"))
        sunk = [node for node in self.before if node not in kept]
        loop = sorted(sunk + self.loop, key=lambda node: node.index)
        return replace(self, before=[node for node in self.before if node in kept], loop=loop)


def choose_tape(step: Step) -> list[Node]:
    """The forward values that backward reads, less those it can cheaply compute from the others."""
    forward = {node for node in ancestors(step.outputs + step.next_state) if node.kind is Kind.ROW}
    grads = [*step.weight_grads, *step.input_grads, *step.state_grads]
    needed = {node for node in ancestors(grads, forward) if node in forward}
    # A view that is no smaller than its source, such as a broadcast, is kept as that source.
    needed = {node.base if node.size >= node.base.size else node for node in needed}
    tape: list[Node] = []
    available = set(step.inputs)
    for node in ancestors(needed):
        cheap = node.op in ("view", "cat", "const") or (node.op in POINTWISE and POINTWISE[node.op].cheap)
        if node.kind is Kind.SHARED or (cheap and available.issuperset(node.args)):
            available.add(node)
        elif node in needed and node not in available:
            tape.append(node)
            available.add(node)
    return tape


def forward_sweep(graph: Graph, step: Step, tape: list[Node]) -> Sweep:
    carry = {position: pair for position, pair in enumerate(zip(step.state, step.next_state))}  # noqa: C416
    return _partition(graph, False, dict(enumerate(step.outputs)), carry, tape, {})


def backward_sweep(graph: Graph, step: Step, tape: list[Node]) -> Sweep:
    carry = {
        position: (entering, leaving or graph.zeros_like(entering))
        for position, (entering, leaving) in enumerate(zip(step.next_state_grads, step.state_grads))
        if entering is not None
    }
    return _partition(graph, True, _present(step.input_grads), carry, tape, _present(step.weight_grads))


def _present(grads: Sequence[Node | None]) -> dict[int, Node]:
    return {position: grad for position, grad in enumerate(grads) if grad is not None}


def _partition(
    graph: Graph,
    backward: bool,
    outputs: dict[int, Node],
    carry: dict[int, tuple[Node, Node]],
    tape: list[Node],
    weight_grads: dict[int, Node],
) -> Sweep:
    outputs = {position: graph.dense(node) for position, node in outputs.items()}
    carry = {position: (entering, graph.dense(leaving)) for position, (entering, leaving) in carry.items()}
    given = set(tape) if backward else set()
    leaving = [node for _, node in carry.values()]
    feeds_carry = set(ancestors(leaving, given))
    needs_carry = {node for node, _ in carry.values()}
    sweep = Sweep(backward, [], [], outputs, carry, tape, weight_grads, [], [], [], [], [])
    for node in ancestors([*outputs.values(), *leaving, *weight_grads.values()], given):
        if node in given or node in needs_carry:
            continue
        if not needs_carry.isdisjoint(node.args):
            needs_carry.add(node)
        if node.op == "input":
            stage = sweep.weights if node.kind is Kind.SHARED else sweep.inputs
        elif node.kind is Kind.SHARED:
            stage = sweep.once
        elif any(arg.kind is Kind.SUMMED for arg in node.args):
            stage = sweep.finish
        elif node not in feeds_carry:
            stage = sweep.after
        else:
            stage = sweep.loop if node in needs_carry else sweep.before
        stage.append(node)
    return sweep
