"""A kernel's arguments for small calls of one size, worked out once. To bind them anew would be most of such a call."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from anyrnn._batch.layout import Grid
from anyrnn._codegen.cpu import memory
from anyrnn._codegen.cpu.arguments import Arguments, plain_address
from anyrnn._codegen.cpu.launch import Kernel
from anyrnn._codegen.cpu.plan import WorkSplit
from anyrnn._compiler.ir import Node
from anyrnn._compiler.program import Interface


class Binder:
    """For a grid in which every row takes every step, and a program that is all core.

    It takes the call's flat tensors and then, in backward, the gradients of its results. It gives the results, or in
    backward a gradient for each of the call's tensors but the initial state.
    """

    def __init__(self, kernel: Kernel, split: WorkSplit, grid: Grid, interface: Interface, has_initial: bool) -> None:
        sweep, rows = kernel.schedule.sweep, grid.rows
        self.kernel, self.split, self.tape_bytes = kernel, split, kernel.tape_bytes(split)
        self._template = kernel.arguments(split)
        self._template.update({"reverse": grid.reverse, "marks_per_step": rows, "marks_per_row": rows > 1})
        self._weights, self._weight_keys = interface.weights, [("weights", at) for at in interface.weights]
        first_input = len(interface.weights)
        first_state = first_input + len(interface.sequences)
        first_initial = first_state + len(interface.state)
        first_grad = first_initial + has_initial * len(interface.state)
        self._count = first_grad if sweep.backward else len(interface.outputs + interface.state)
        self._reads: list[tuple[int, Any, tuple[int, ...], Node, int, int]] = []
        self._writes: list[tuple[int, int, Callable[[], Tensor]]] = []

        for node, key in sweep.inputs.items():
            self._read(key[1] + (first_input if key[0] == "inputs" else first_grad), key, grid.shape, node)
        for position in sweep.outputs:
            spec = (interface.sequences if sweep.backward else interface.outputs)[position]
            self._write(position + first_input * sweep.backward, ("results", position), grid.new_sequence(*spec), 2)
        for position, (node, _) in sweep.carry.items():
            given, written = first_state + position, len(interface.outputs) + position
            if sweep.backward:
                given, written = first_grad + written, given
            elif has_initial:
                self._read(first_initial + position, ("initial", position), (rows,), node)
            self._read(given, ("first_carry", position), (rows,), node)
            self._write(written, ("last_carry", position), interface.state[position].empty(rows), 1)

    def _read(self, index: int, key: Any, leading: tuple[int, ...], node: Node) -> None:
        place, job, rows = self.kernel.places[key], self._template.job, leading[-1]
        job[place + 1], job[place + 2] = node.nbytes, node.nbytes * rows
        nbytes = node.nbytes * rows * (leading[0] if len(leading) == 2 else 1)
        self._reads.append((index, key, leading, node, place, nbytes))

    def _write(self, index: int, key: Any, like: Tensor, axes: int) -> None:
        self._template.own(key, like, axes)
        self._template.release()
        self._writes.append((index, self.kernel.places[key], memory.empty_like(like)))

    def __call__(self, tensors: Sequence[Any], marks: Any, tape: Tensor | None) -> list[Any]:
        arguments = Arguments(self.kernel.places, self._template.job)
        job = arguments.job
        for index, key, leading, node, place, nbytes in self._reads:
            tensor = tensors[index]
            if tensor is None:  # the job points at zeros
                job[place + 1] = 0
            elif address := plain_address(tensor, node.dtype, nbytes):
                job[place] = address
            else:
                arguments.given(key, tensor, leading, node)
        results: list[Any] = [None] * self._count
        for index, place, new_result in self._writes:
            results[index] = result = new_result()
            job[place] = result.data_ptr()
        if marks is not None:
            arguments.update({"marks": marks.ctypes.data})
        grads = self.kernel.launch(arguments, self.split, dict(zip(self._weight_keys, tensors)), tape)
        if grads:
            results[: len(self._weights)] = map(grads.get, self._weights)
        return results
