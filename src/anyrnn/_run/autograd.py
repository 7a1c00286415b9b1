"""A whole scan is one node of autograd's graph. A `Run` does its work, and also serves the op and torch.func."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrnn._batch.layout import Grid, Layout
from anyrnn._batch.operands import Operands
from anyrnn._cell.step import gradients
from anyrnn._codegen.backend import Gradients, Tape, Upstream, Weights, with_flags
from anyrnn._codegen.cpu import memory, threads
from anyrnn._core.generators import drawing_again, random_state
from anyrnn._core.modes import find_obstacle, is_transformed
from anyrnn._run.executor import Executor, new_input_grads
from anyrnn._run.verify import has_faulty_backward, staged_like
from anyrnn._torch import in_autocast, top_saved_tensor_hooks

Grads = list[Tensor | None]


class CallTensors(NamedTuple):
    layout: Layout
    weights: Sequence[Tensor]
    operands: Operands


# Runs the call in the reference loop, and gives its results with an ordinary graph.
Loop = Callable[[CallTensors], list[Tensor]]


class Run(abc.ABC):
    """One call, forward and backward. Its tensors are flat, in the order of a program's `Interface`."""

    def __init__(self, layout: Layout, weights: int, operands: Operands, executor: Executor | None) -> None:
        """Only the numbers of the tensors count. Without an executor, it is the cell itself that runs."""
        self.layout, self.executor = layout, executor
        self.weights_end, self._context_end = weights, weights + len(operands.inputs)
        self.sequences_end = self._context_end - len(operands.constants)
        self._state_end = self._context_end + len(operands.state)

    def split(self, tensors: Sequence[Tensor]) -> CallTensors:
        weights, sequences, context, state = self.weights_end, self.sequences_end, self._context_end, self._state_end
        groups = tensors[weights:sequences], tensors[sequences:context], tensors[context:state], tensors[state:]
        return CallTensors(self.layout, tensors[:weights], Operands.of(*groups))

    def forward(self, tensors: Sequence[Tensor], keeps_tape: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the final state, and the tensors of the tape."""
        executor = self.executor
        if executor is None or not (executor.casts or in_autocast()):
            return self._forward(tensors, keeps_tape)
        with torch.autocast(executor.program.device.type, enabled=False):  # its casts are in the program
            cast = list(map(Tensor.to, tensors, executor.program.argument_dtypes()))
            results, tape = self._forward(cast, keeps_tape)
        interface = executor.source.interface
        return [leaf.to(spec.dtype) for leaf, spec in zip(results, interface.outputs + interface.state)], tape

    def backward(self, tensors: Sequence[Tensor], tape: list[Tensor], upstream: Grads, needed: Sequence[bool]) -> Grads:
        """Outside autograd. A gradient has its tensor's shape, but may have a wider dtype."""
        executor = self.executor
        if executor and executor.casts:
            interface = executor.program.interface
            tensors = list(map(Tensor.to, tensors, executor.program.argument_dtypes()))
            specs = interface.outputs + interface.state
            upstream = [grad if grad is None else grad.to(spec.dtype) for grad, spec in zip(upstream, specs)]
        uncast = torch.autocast(tensors[-1].device.type, enabled=False) if in_autocast() else contextlib.nullcontext()
        with uncast:
            grads = self._backward(tensors, tape, upstream, needed)
        for position, grad in enumerate(grads):
            if grad is None or not needed[position]:
                grads[position] = None
            elif grad.shape != tensors[position].shape:
                grads[position] = grad.reshape(tensors[position].shape)
        return grads

    def backward_in_loop(self, tensors: Sequence[Tensor], upstream: Grads) -> Grads:
        """A kernel is opaque to autograd: derivatives of its gradients would silently be zero."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view for each, or a tensor that is given twice, or that another is computed from, would count twice.
            sources = [leaf.view_as(leaf) for leaf in tensors]
            return gradients(self._again(sources), upstream, sources, create_graph)

    def needs_graph(self, upstream: list[Tensor]) -> bool:
        """These gradients stand for more than their values."""
        return find_obstacle(upstream, upstream[0].device) is not None if self.executor else is_transformed(upstream)

    def differentiable(self, results: Sequence[Tensor]) -> list[bool]:
        if self.executor:
            return self.executor.program.has_gradient
        return [leaf.is_floating_point() or leaf.is_complex() for leaf in results]

    @abc.abstractmethod
    def _forward(self, tensors: Sequence[Tensor], keeps_tape: bool) -> tuple[list[Tensor], list[Tensor]]: ...

    @abc.abstractmethod
    def _backward(
        self, tensors: Sequence[Tensor], tape: list[Tensor], upstream: Grads, needed: Sequence[bool]
    ) -> Grads:
        """For each tensor."""

    @abc.abstractmethod
    def _again(self, sources: list[Tensor]) -> list[Tensor]:
        """The results, with an ordinary graph. It may put other tensors into `sources`, where it reads those."""


class WholeRun(Run):
    """Keeps the whole tape."""

    executor: Executor

    def __init__(self, layout: Layout, operands: Operands, executor: Executor, loop: Loop | None) -> None:
        super().__init__(layout, len(executor.program.weight_keys), operands, executor)
        self._loop = loop
        self._plan: Any = None
        self._draws: Tensor | None = None  # the random state that a cell with noise began from

    def over(self, layout: Layout) -> "WholeRun":
        """A run of its own, of the same program. `copy.copy` would take several times as long."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), layout=layout)
        return twin

    def taped_again(self, tensors: Sequence[Tensor]) -> tuple["WholeRun", list[Tensor]]:
        twin = self.over(self.layout)
        with drawing_again(self.executor.program.device, self._draws):
            return twin, twin.forward(tensors, True)[1]

    def _forward(self, tensors: Sequence[Tensor], keeps_tape: bool) -> tuple[list[Tensor], list[Tensor]]:
        executor, layout, program = self.executor, self.layout, self.executor.program
        if binder := executor.binder(program.forward, layout, len(tensors) > self._state_end):
            room = memory.allocate(binder.tape_bytes) if keeps_tape else None
            self._plan = binder.split
            return binder(tensors, layout.marks(), room), [] if room is None else [room]
        given = self.split(tensors)
        outputs = [memory.new_sequence(layout, spec) for spec in program.interface.outputs]
        weights = dict(zip(program.weight_keys, given.weights))
        if not keeps_tape:
            return outputs + executor.forward(layout, weights, given.operands, outputs, None), []
        self._draws, tape = random_state(program.device) if executor.noise else None, Tape()
        final = executor.forward(layout, weights, given.operands, outputs, tape)
        self._plan = tape.plan
        return outputs + final, tape.tensors

    def _backward(
        self, tensors: Sequence[Tensor], tape: list[Tensor], upstream: Grads, needed: Sequence[bool]
    ) -> Grads:
        executor, layout, program = self.executor, self.layout, self.executor.program
        sweep, read = program.backward([grad is not None for grad in upstream]), program.step.state_grads
        binder = executor.binder(sweep, layout, len(tensors) > self._state_end, self._plan)
        if binder and None not in read and True not in needed[self._state_end :]:
            return _unshared(binder([*tensors, *upstream], None, tape[0]), self.weights_end)
        _, given_weights, operands = self.split(tensors)
        if operands.initial:  # a backend sums its gradient only if it requires one
            wanted = needed[-len(operands.initial) :]
            operands.initial = [leaf.detach().requires_grad_(need) for leaf, need in zip(operands.initial, wanted)]
        weights: Weights = dict(zip(program.weight_keys, given_weights))
        taped = Tape(tape, self._plan)
        if has_faulty_backward(executor, weights, layout, sweep):
            executor, taped = staged_like(executor), Tape()
            with drawing_again(program.device, self._draws):
                executor.forward(layout, weights, operands, [], taped)
        count, input_grads = len(program.interface.outputs), new_input_grads(program, sweep, layout)
        given = Upstream(upstream[:count], with_flags(upstream[count:], sweep))
        found = executor.backward(sweep, layout, taped, weights, operands, given, input_grads)
        # A leaf that the step never reads has a gradient only in rows that take no step.
        if None in read and layout.shape[0] and ((isinstance(layout, Grid) and layout.full) or layout.counts().all()):
            found.state = {at: grad for at, grad in found.state.items() if at < len(read) and read[at]}
        return _in_order(found, input_grads, program.interface.weights, operands)

    def _again(self, sources: list[Tensor]) -> list[Tensor]:
        assert self._loop is not None
        with drawing_again(self.executor.program.device, self._draws):
            return self._loop(self.split(sources))


def _in_order(found: Gradients, input_grads: dict[int, Tensor], weights: Sequence[int], operands: Operands) -> Grads:
    sequences = len(operands.inputs) - len(operands.constants)
    grads = [*map(found.weights.get, weights), *map(found.constants.get, range(sequences, len(operands.inputs)))]
    grads += map(found.state.get, range(len(operands.state)))
    grads += map(found.initial.get, range(len(operands.initial)))
    _unshared(grads, len(grads))
    grads[len(weights) : len(weights)] = map(input_grads.get, range(sequences))
    return grads


def _unshared(grads: Grads, count: int) -> Grads:
    """Autograd may adopt a tensor as a `.grad`, so no two of the first so many may have the same memory."""
    storages = set()
    for position in range(count):
        if (grad := grads[position]) is not None:
            storage = grad.untyped_storage().data_ptr()
            if storage in storages or not grad.is_contiguous():
                grads[position] = grad.clone()
            storages.add(storage)
    return grads


def dense(upstream: Sequence[Tensor | None]) -> Grads:
    return [grad if grad is None or not grad.is_sparse else grad.to_dense() for grad in upstream]


def save(ctx: Any, run: Run, tensors: Sequence[Tensor], tape: list[Tensor], results: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*[tensor.clone() if tensor.is_inference() else tensor for tensor in tensors], *tape)
    ctx.set_materialize_grads(False)
    if not all(differentiable := run.differentiable(results)):
        ctx.mark_non_differentiable(*[result for result, has in zip(results, differentiable) if not has])


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, tape = run.forward(tensors, True)
        ctx.run, ctx.origin = run, None
        # Torch's checkpoint gives backward the tape of another call, which may have laid it out otherwise.
        if tape and top_saved_tensor_hooks(True):
            ctx.origin = [id(run.executor), threads.available()]
            tape = [*tape, torch.tensor(ctx.origin, device=memory.CPU)]
        save(ctx, run, tensors, tape, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        run: Run = ctx.run
        saved, needed, grads = ctx.saved_tensors, ctx.needs_input_grad[1:], dense(upstream)
        tensors, given = saved[: len(needed)], [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (len(needed) + 1)
        if torch.is_grad_enabled() or run.needs_graph(given):
            return None, *run.backward_in_loop(tensors, grads)
        tape = list(saved[len(needed) :])
        if ctx.origin and tape.pop().tolist() != ctx.origin:
            assert isinstance(run, WholeRun)
            run, tape = run.taped_again(tensors)
        return None, *run.backward(tensors, tape, grads, needed)


# `Function.apply` first looks through its arguments for torch.func, whose calls never come this way.
apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, _Scan).apply
