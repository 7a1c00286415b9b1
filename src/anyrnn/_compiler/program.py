"""A traced step as a value: all that is needed to run it, with nothing of the cell that it came from."""

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.hoist import Hoisted, Hoister
from anyrnn._compiler.ir import HALVES, Node, StepGraph, ancestors
from anyrnn._compiler.partition import Sweep, backward_sweep, choose_tape, forward_sweep
from anyrnn._compiler.prune import prune
from anyrnn._compiler.sizes import Extents, count_extents
from anyrnn._core.specs import RowSpec
from anyrnn._core.trees import mapped


class Interface(NamedTuple):
    """A call passes its tensors flat: weights, sequences, context, state, and the initial state if it has one.

    It gets back the outputs and the final state.
    """

    weights: tuple[int, ...]  # the positions of those that the step reads
    sequences: tuple[RowSpec, ...]
    context: tuple[RowSpec, ...]
    state: tuple[RowSpec, ...]
    outputs: tuple[RowSpec, ...]
    differentiable: bool
    autocast: bool  # it was traced under autocast, whose casts are among its ops
    frozen: bool  # every call brings the same weights, with the same values

    def with_specs(self, change: Callable[[tuple[RowSpec, ...]], tuple[RowSpec, ...]]) -> "Interface":
        groups = self.sequences, self.context, self.state, self.outputs
        sequences, context, state, outputs = map(change, groups)
        return self._replace(sequences=sequences, context=context, state=state, outputs=outputs)


class Program:
    def __init__(self, graph: Graph, step: StepGraph, interface: Interface) -> None:
        self.step, self.interface = step, interface
        self.has_extents = count_extents(interface.context) > 0
        self.device = interface.sequences[0].device
        self.weight_keys = [("weights", position) for position in interface.weights]
        self.has_gradient = [grad is not None for grad in step.output_grads + step.next_state_grads]  # by result
        self.tape = choose_tape(step)
        self.forward = forward_sweep(graph, step, self.tape)
        self.executors: dict[str, Any] = {}  # what it has been bound to, by backend
        self._graph = graph
        self._backward: dict[tuple[bool, ...], Sweep] = {}
        self._sweeps: dict[tuple[object, ...], Sweep] = {}
        self._lock = threading.Lock()

    def at(self, extents: Extents) -> "Program":
        """With plain sizes in its interface. All else is shared."""
        sized = copy.copy(self)
        sized.interface = self.interface.with_specs(extents.specs)
        return sized

    def argument_dtypes(self) -> list[torch.dtype]:
        """A weight beyond the step's own is a Python number."""
        interface, own = self.interface, self.step.weights
        weights = [own[at].dtype if at < len(own) else torch.float64 for at in interface.weights]
        return weights + [spec.dtype for spec in interface.sequences + interface.context + 2 * interface.state]

    def hoister(self, runs: Callable[[Node], bool]) -> Callable[[Sweep], Hoisted]:
        """For a backend that has the ops for which `runs` holds."""
        hoister = Hoister(self._graph, self.step, self.forward, self.backward(), runs)

        @functools.cache
        def hoist(sweep: Sweep) -> Hoisted:
            with self._lock:
                return hoister.hoist(sweep)

        return hoist

    def backward(self, used: Sequence[bool] | None = None) -> Sweep:
        """For a loss that uses these of the outputs and the final state; by default, all."""
        count = len(self.step.outputs)
        key = (True,) * (count + len(self.step.state)) if used is None else tuple(used)
        if key not in self._backward:
            with self._lock:
                step = prune(self._graph, self.step, key[:count], key[count:])
                # Most choices come to the same, as when only the last state goes unused.
                alike = (*step.output_grads, *step.next_state_grads)
                if alike not in self._sweeps:
                    self._sweeps[alike] = backward_sweep(self._graph, step, self.tape)
                self._backward[key] = self._sweeps[alike]
        return self._backward[key]


def is_half_precision(program: Program) -> bool:
    """As a whole. A float32 cell that rounds a value to half precision means that rounding."""
    return program.interface.autocast or any(dtype in HALVES for dtype in program.argument_dtypes())


def in_float32(program: Program) -> Program:
    """Noise is still drawn in its own dtype, so that it is the loop's."""
    graph, new = Graph(), dict[Node, Node]()
    for node in ancestors(program.step.nodes()):
        graph.source, args, dtype = node.source, [new[arg] for arg in node.args], _widened(node.dtype)
        if node.op == "cast":
            new[node] = graph.cast(args[0], dtype)
            continue
        params = node.params
        if node.op == "torch":
            params = dataclasses.replace(params, args=mapped(_widened, params.args))
            params = dataclasses.replace(params, kwargs=mapped(_widened, params.kwargs))
        new[node] = graph.rebuild(dataclasses.replace(node, params=params, dtype=dtype), args)

    def widened(specs: tuple[RowSpec, ...]) -> tuple[RowSpec, ...]:
        return tuple(spec._replace(dtype=_widened(spec.dtype)) for spec in specs)

    return Program(graph, program.step.replaced(new), program.interface.with_specs(widened))


def _widened(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value
