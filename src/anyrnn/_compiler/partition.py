"""Splits a step by what each node depends on, so that the loop over time holds only what it must.

Forward and backward have the same form, a `Sweep`: values that come and go with each step, and a carry that
passes from one step to the next. Forward carries the state, and backward its gradient.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import HALVES, Kind, Node, StepGraph, ancestors
from anyrnn._compiler.ops import POINTWISE, READ_DENSELY
from anyrnn._compiler.sizes import typical
from anyrnn._compiler.time import constant_over_time, is_wide, spread_out


@dataclass(frozen=True, eq=False)
class Sweep:
    backward: bool
    weights: list[Node]  # the ones it reads
    inputs: dict[Node, tuple[str, int]]  # read at each step, by role and position: inputs, and gradients of outputs
    outputs: dict[int, Node]  # written at each step, by position: outputs, or gradients of inputs
    carry: dict[int, tuple[Node, Node]]  # by position in the state: as it enters a step, and as it leaves
    tape: list[Node]  # what forward keeps of each step for backward
    weight_grads: dict[int, Node]
    once: list[Node]  # needs only weights
    before: list[Node]  # does not need the carry, so it can run for many steps at once
    loop: list[Node]
    after: list[Node]  # the carry does not need it; this includes the sums over rows
    finish: list[Node]  # from those sums, over all steps, to the weights' gradients
    # Only where context has been hoisted.
    constants: list[Node] = field(default_factory=list)  # read at each step, but the same for all of a row's
    row_sums: list[Node] = field(default_factory=list)  # each row adds these up over its steps

    @property
    def sums(self) -> list[Node]:
        return [node for node in self.after if node.kind is Kind.SUMMED]

    def stages(self) -> dict[str, list[Node]]:
        return {name: getattr(self, name) for name in ("once", "before", "loop", "after", "finish")}

    def row_values(self) -> list[Node]:
        nodes = [
            *self.inputs,
            *(entering for entering, _ in self.carry.values()),
            *self.before,
            *self.loop,
            *self.after,
        ]
        return [node for node in nodes if node.kind is Kind.ROW]

    def hoisting_only_products(self) -> "Sweep":
        """For kernels, where pointwise work costs the same anywhere and is best done next to its use."""
        return self.hoisting_only(("matmul", "torch"))

    def hoisting_only(self, ops: Collection[str]) -> "Sweep":
        kept = set(ancestors(node for node in self.before if node.op in ops))
        sunk = [node for node in self.before if node not in kept]
        moved = self.following_wide_values(lambda node: node.op != "torch", kept)
        loop = sorted(sunk + moved + self.loop, key=lambda node: node.index)
        before, after = [node for node in self.before if node in kept], [n for n in self.after if n not in moved]
        return replace(self, before=before, loop=loop, after=after)

    def following_wide_values(self, runs: Callable[[Node], bool], hoisted: Collection[Node]) -> list[Node]:
        """Work after the loop that is better done in it, where its wide arguments are at hand."""
        at_hand, later = {*self.before, *self.loop}.difference(hoisted), set(self.after)
        for node in self.after:
            args = [arg.base for arg in node.args]
            fuses = node.op != "view" and node.op not in READ_DENSELY and runs(node)
            if fuses and later.isdisjoint(args) and any(is_wide(arg) and arg in at_hand for arg in args):
                at_hand.add(node)
                later.remove(node)
        views = {arg for node in self.after if node not in later for arg in node.args if arg.op == "view"}
        return [node for node in self.after if node not in later or node in views]


def choose_tape(step: StepGraph) -> list[Node]:
    """The forward values that backward reads, less those it can cheaply compute from the others."""
    # With the results that an op gives only for backward, such as the positions of maxima.
    calls = {node.call for node in ancestors(step.outputs + step.next_state + step.state)}
    nodes = [node for node in ancestors(step.results()) if node.kind is Kind.ROW and node.call in calls]
    constant = constant_over_time(nodes, step.context)
    forward = set(nodes) - constant - spread_out(nodes, step.context)
    grads = [*step.weight_grads, *step.input_grads, *step.state_grads]
    needed = {node for node in ancestors(grads, forward) if node in forward}
    # A view that is no smaller than its source, such as a broadcast, is kept as that source.
    needed = {node.base if typical(node.size - node.base.size) >= 0 else node for node in needed}
    needed = {node.args[0] if node.op == "cast" and node.args[0].dtype in HALVES else node for node in needed}
    tape: list[Node] = []
    available = {*step.inputs, *constant, *(draw.node for draw in step.noise)}
    for node in ancestors(needed):
        cheap = node.op in ("view", "cat", "const") or (node.op in POINTWISE and POINTWISE[node.op].cheap)
        if node.kind is Kind.SHARED or (cheap and available.issuperset(node.args)):
            available.add(node)
        elif node in needed and node not in available:
            tape.append(node)
            available.add(node)
    return tape


def forward_sweep(graph: Graph, step: StepGraph, tape: list[Node]) -> Sweep:
    carry = {position: pair for position, pair in enumerate(zip(step.state, step.next_state))}  # noqa: C416
    return _dense_sweep(graph, False, dict(enumerate(step.outputs)), carry, tape, {})


def backward_sweep(graph: Graph, step: StepGraph, tape: list[Node]) -> Sweep:
    carry = {
        position: (entering, leaving or graph.zeros_like(entering))
        for position, (entering, leaving) in enumerate(zip(step.next_state_grads, step.state_grads))
        if entering is not None
    }
    return _dense_sweep(graph, True, _present(step.input_grads), carry, tape, _present(step.weight_grads))


def _present(grads: Sequence[Node | None]) -> dict[int, Node]:
    return {position: grad for position, grad in enumerate(grads) if grad is not None}


def _dense_sweep(
    graph: Graph,
    backward: bool,
    outputs: dict[int, Node],
    carry: dict[int, tuple[Node, Node]],
    tape: list[Node],
    weight_grads: dict[int, Node],
) -> Sweep:
    outputs = {position: graph.dense(node) for position, node in outputs.items()}
    carry = {position: (entering, graph.dense(leaving)) for position, (entering, leaving) in carry.items()}
    return partition(Sweep(backward, [], {}, outputs, carry, tape, weight_grads, [], [], [], [], []))


def partition(ends: Sweep) -> Sweep:
    """Fills in the stages between what a sweep is given and what it must give."""
    sweep = replace(ends, weights=[], inputs=dict(ends.inputs), once=[], before=[], loop=[], after=[], finish=[])
    carry, given = sweep.carry, {*sweep.inputs, *sweep.constants, *(sweep.tape if sweep.backward else ())}
    leaving = [node for _, node in carry.values()]
    # Forward runs an op once for all its results. Backward can put off those that the carry does not need.
    feeds_carry = {node if sweep.backward else node.call for node in ancestors(leaving, given)}
    needs_carry = {node for node, _ in carry.values()}
    results = [*sweep.outputs.values(), *leaving, *sweep.weight_grads.values(), *sweep.row_sums]
    for node in ancestors(results if sweep.backward else results + sweep.tape, given):
        if node in given or node in needs_carry:
            continue
        if not needs_carry.isdisjoint(node.args):
            needs_carry.add(node)
        if node.op == "input" and node.kind is Kind.ROW:
            sweep.inputs[node] = node.params
            continue
        if node.op == "input":
            stage = sweep.weights
        elif node.kind is Kind.SHARED:
            stage = sweep.once
        elif any(arg.kind is Kind.SUMMED for arg in node.args):
            stage = sweep.finish
        elif (node if sweep.backward else node.call) not in feeds_carry:
            stage = sweep.after
        else:
            stage = sweep.loop if node in needs_carry else sweep.before
        stage.append(node)
    return sweep
