"""The backward step for a loss that uses only some of the results.

Autograd never enters a branch whose result is unused. Feeding such a branch zeros is not the same: its
weights would get a gradient where they should get None, and an infinite derivative in it would turn to NaN.
"""

import dataclasses
from collections.abc import Sequence

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Node, Step, ancestors
from anyrnn._compiler.ops import Linear, linearity


def prune(graph: Graph, step: Step, outputs_used: Sequence[bool], state_used: Sequence[bool]) -> Step:
    carried = list(state_used)
    while True:
        output_grads = [grad if used else None for grad, used in zip(step.output_grads, outputs_used)]
        next_state_grads = [grad if used else None for grad, used in zip(step.next_state_grads, carried)]
        absent = {*step.output_grads, *step.next_state_grads} - {*output_grads, *next_state_grads}
        rebuilt = _without(graph, step, absent)
        # A leaf of the state also has a gradient when a later step gives it one.
        reached = [used or rebuilt[grad] is not None for used, grad in zip(carried, step.state_grads)]
        if reached == carried:
            return dataclasses.replace(
                step,
                output_grads=output_grads,
                next_state_grads=next_state_grads,
                weight_grads=[rebuilt[grad] for grad in step.weight_grads],
                input_grads=[rebuilt[grad] for grad in step.input_grads],
                state_grads=[rebuilt[grad] for grad in step.state_grads],
            )
        carried = reached


def _without(graph: Graph, step: Step, absent: set[Node | None]) -> dict[Node | None, Node | None]:
    rebuilt: dict[Node | None, Node | None] = {None: None}
    for node in ancestors(step.results()):
        args = [rebuilt[arg] for arg in node.args]
        if node in absent or _vanishes(node, args):
            rebuilt[node] = None
        elif args == list(node.args):
            rebuilt[node] = node
        else:
            rebuilt[node] = graph.rebuild(node, [new or graph.zeros_like(old) for new, old in zip(args, node.args)])
    return rebuilt


def _vanishes(node: Node, args: list[Node | None]) -> bool:
    if None not in args:
        return False
    zero = [arg is None or arg.equals(0) for arg in args]
    match linearity(node.op):
        case Linear.JOINTLY:
            return all(zero)
        case Linear.EACH:
            return True
        case Linear.FIRST:
            return args[0] is None
        case Linear.BRANCHES:
            return all(zero[1:])
    return False
