"""A step with its sweeps: what backends are given."""

import functools
import threading
from collections.abc import Callable, Sequence

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.hoist import Hoisted, Hoister
from anyrnn._compiler.ir import Node, Step
from anyrnn._compiler.partition import Sweep, backward_sweep, choose_tape, forward_sweep
from anyrnn._compiler.prune import prune


class Program:
    def __init__(self, graph: Graph, step: Step) -> None:
        self.step = step
        self.tape = choose_tape(step)
        self.forward = forward_sweep(graph, step, self.tape)
        self._graph = graph
        self._backward: dict[tuple[bool, ...], Sweep] = {}
        self._sweeps: dict[tuple[object, ...], Sweep] = {}
        self._lock = threading.Lock()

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
