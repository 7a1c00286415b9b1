"""Takes out of a sweep what is left to torch, and leaves its *core* for a backend.

Two things go: what is the same at all of a row's steps, and work outside the loop that the backend cannot do.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from anyrnn._compiler.context import sum_over_steps
from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Kind, Node, StepGraph, ancestors
from anyrnn._compiler.ops import READ_DENSELY
from anyrnn._compiler.partition import Sweep, partition
from anyrnn._compiler.time import constant_over_time, following


class Stage(NamedTuple):
    reads: list[Node]
    nodes: list[Node]
    gives: list[Node]

    @staticmethod
    def between(given: Collection[Node], results: Iterable[Node]) -> "Stage":
        gives = list(dict.fromkeys(results))
        found = [node for node in ancestors(gives, given) if node.kind is not Kind.SHARED]
        return Stage([node for node in found if node in given], [node for node in found if node not in given], gives)


@dataclass(frozen=True, eq=False)
class Hoisted:
    """The parts of a sweep, in the order that they run."""

    shared: list[Node]  # from the weights, which are among them
    per_row: Stage  # from the context
    ahead: Stage  # for all tokens
    core: Sweep  # its weights' gradients are its own sums
    behind: Stage  # for all tokens
    summed: Stage  # for each row, from `steps` nodes
    finish: Stage
    inputs: dict[Node, tuple[str, int]]  # the call's own sequences
    outputs: dict[int, Node]  # all that is written at each step, by the core or behind it; the call's own come first
    context_grads: dict[int, Node]
    weight_grads: dict[int, Node]
    tape: list[Node]  # kept outside the core


class Hoister:
    def __init__(
        self, graph: Graph, step: StepGraph, forward: Sweep, backward: Sweep, runs: Callable[[Node], bool]
    ) -> None:
        """`runs` says whether the backend has an op. `backward` is for a loss that uses all results."""
        self._graph, self._step, self._runs = graph, step, runs
        self._constant = constant_over_time(ancestors(step.results()), step.context)
        # What backward reads ahead of its core cannot wait in the core's tape.
        early = set(ancestors(self._ahead(backward), forward.tape))
        outside = {*self._ahead(forward), *self._behind(forward)}
        self._outer_tape = [node for node in forward.tape if node in early or node.base in outside]

    def _lacks_kernel(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node not in self._constant and not self._runs(node)]

    def _ahead(self, sweep: Sweep) -> list[Node]:
        """With the products, which tend to narrow what the core must read."""
        if not (roots := self._lacks_kernel(sweep.before)):
            return []
        needed = set(ancestors(roots + [node for node in sweep.before if node.op == "matmul"]))
        return [node for node in sweep.before if node in needed and node.op not in ("view", "const")]

    def _behind(self, sweep: Sweep) -> list[Node]:
        if not self._lacks_kernel(sweep.after):
            return []
        inside = set(sweep.following_wide_values(self._runs, self._ahead(sweep)))
        return [node for node in sweep.after if node not in inside and node.op not in ("view", "const")]

    def hoist(self, whole: Sweep) -> Hoisted:
        context_grads, weight_grads = sum_over_steps(self._graph, self._step, whole)
        outputs = {position: node for position, node in whole.outputs.items() if position not in context_grads}
        finish = Stage.between(_first_sums(weight_grads.values()), weight_grads.values())
        nodes = ancestors([*finish.reads, *context_grads.values()])
        steps = [node for node in nodes if node.op == "steps"]
        late = following(steps, nodes)
        terms = [node.args[0] for node in steps if len(node.args) == 1]
        sums = [node for node in finish.reads if node not in late]
        self._add(outputs, whole, [factor.base for node in steps if len(node.args) == 2 for factor in node.args])

        nodes = ancestors([*outputs.values(), *(node for _, node in whole.carry.values()), *nodes])
        constants = [node for node in constant_over_time(nodes, self._step.context) - late if node.op != "view"]
        ends = {"outputs": outputs, "weight_grads": dict(enumerate(sums)), "row_sums": terms, "constants": constants}
        timed = partition(dataclasses.replace(whole, inputs={}, **ends))  # type: ignore[arg-type]
        ahead, core, behind, outputs = self._split(timed)

        summed = Stage.between(
            {*steps, *constants}, [*context_grads.values(), *(node for node in finish.reads if node in late)]
        )
        read = [*ahead.reads, *core.constants, *core.inputs, *behind.reads, *summed.reads]
        per_row = Stage.between(self._step.context, [node for node in read if node in constants])
        used = [arg for stage in (per_row, ahead, behind, summed, finish) for node in stage.nodes for arg in node.args]
        shared = ancestors(node for node in used + finish.gives if node.kind is Kind.SHARED)
        parts = shared, per_row, ahead, core, behind, summed, finish
        return Hoisted(*parts, timed.inputs, outputs, context_grads, weight_grads, self._outer_tape)

    def _add(self, outputs: dict[int, Node], sweep: Sweep, more: Iterable[Node]) -> None:
        """Even one that is there already: the caller may write to its own results, and these may be kept."""
        first = len(self._step.inputs if sweep.backward else self._step.outputs)
        first = max(first, max(outputs, default=0) + 1)
        outputs.update(enumerate(dict.fromkeys(more), first))

    def _split(self, timed: Sweep) -> tuple[Stage, Sweep, Stage, dict[int, Node]]:
        early, later = self._ahead(timed), set(self._behind(timed))
        taped = timed.tape if timed.backward else []
        stored = {*timed.inputs, *timed.constants, *(node for node in taped if node in self._outer_tape)}
        outside = stored | set(early)
        carried = [node for pair in timed.carry.values() for node in pair]
        inside = {node for node in timed.before + timed.loop + timed.after if node.op not in ("view", "const")}
        inside = inside - later - outside | {*taped, *(node for node, _ in timed.carry.values())} - outside

        def is_later(node: Node) -> bool:
            return node not in taped and node.base in later

        results = [*timed.outputs.values(), *timed.weight_grads.values(), *timed.row_sums]
        kept = [] if timed.backward else self._outer_tape
        behind = Stage.between(inside | outside, [*filter(is_later, results), *kept])
        outputs = dict(timed.outputs)
        self._add(outputs, timed, [node for node in behind.reads if node in inside])

        core = dataclasses.replace(
            timed,
            inputs=dict.fromkeys(outside, ("", 0)),
            outputs={position: node for position, node in outputs.items() if not is_later(node)},
            tape=[node for node in timed.tape if node not in self._outer_tape],
            weight_grads={position: node for position, node in timed.weight_grads.items() if not is_later(node)},
            row_sums=[node for node in timed.row_sums if not is_later(node)],
        )
        core = self._with_inputs(partition(core), timed, carried)
        wanted = [node for node in (*core.inputs, *behind.reads) if node not in timed.inputs]
        ahead = Stage.between(stored, [node for node in wanted if node in outside and node not in timed.constants])
        return ahead, core, behind, outputs

    def _with_inputs(self, core: Sweep, timed: Sweep, carried: list[Node]) -> Sweep:
        """Only those that it reads. A constant is read in place, unless whole rows of it are needed."""
        nodes = core.before + core.loop + core.after
        whole_rows = [*core.outputs.values(), *carried]
        whole_rows += [arg for node in nodes if node.op in READ_DENSELY for arg in node.args]
        copied = {*whole_rows, *(node.base for node in whole_rows)}
        read = {*copied, *core.row_sums, *(arg for node in nodes for arg in node.args)}
        used = sorted(read.intersection(core.inputs), key=lambda node: node.index)
        constants = [node for node in used if node in timed.constants and node not in copied]
        inputs = {
            node: timed.inputs.get(node, ("hoisted", position))
            for position, node in enumerate(used)
            if node not in constants
        }
        return dataclasses.replace(core, inputs=inputs, constants=constants)


def _first_sums(grads: Iterable[Node]) -> set[Node]:
    """The sums over rows that are taken of rows themselves."""
    summed = [node for node in ancestors(grads) if node.kind is Kind.SUMMED]
    return {node for node in summed if all(arg.kind is not Kind.SUMMED for arg in node.args)}
