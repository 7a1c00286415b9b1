"""Runs one step, forward and backward, on fake tensors and returns its IR.

Tracing both together means that `detach`, `no_grad` and custom `autograd.Function` rules come from torch
itself: anyrnn has no derivative rules of its own.
"""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._cell.replica import replicate
from anyrnn._cell.step import StepSpec, gradients, graph_of, invoke, read_result, revealing
from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Argument, Kind, Node, StepGraph, TorchCall
from anyrnn._core import trees
from anyrnn._core.errors import NotFusable, first_line
from anyrnn._core.specs import RowSpec
from anyrnn._core.trees import Structure
from anyrnn._torch import (
    TO_COPY,
    FakeTensorMode,
    FunctionalTensor,
    FunctionalTensorMode,
    disable_functional_mode,
    tracking_views,
)
from anyrnn._trace.complex import Parts
from anyrnn._trace.interceptor import Interceptor
from anyrnn._trace.numbers import Derived, Markers
from anyrnn._trace.recorder import Recorder
from anyrnn._trace.traced import Batch, Traced
from anyrnn._watch.record import Log, bridged
from anyrnn._watch.sandbox import Sandbox, recorded
from anyrnn._watch.watch import Record

TAKES_COMPLEX = "takes or gives complex numbers"


class Signature(NamedTuple):
    """What a trace depends on, apart from the cell itself. The numbers of rows and steps are not part of it."""

    form: StepSpec
    inputs: tuple[RowSpec, ...]
    constants: int  # so many of the inputs, the last, are the same at every step
    state: tuple[RowSpec, ...]
    grad_enabled: bool
    differentiable: bool  # grad is enabled, and some tensor requires it
    inputs_need_grad: tuple[bool, ...]
    weights_need_grad: tuple[bool, ...]
    default_dtype: torch.dtype
    frozen: bool  # every call brings the same weights, with the same values
    autocast: torch.dtype | None

    def casting(self) -> torch.autocast:
        """Autocast as it was at the call. Its cache of weights would outlive a trace."""
        return torch.autocast(self.inputs[0].device.type, self.autocast, self.autocast is not None, cache_enabled=False)


class Trace(NamedTuple):
    graph: Graph
    step: StepGraph
    output_structure: Structure
    output_specs: tuple[RowSpec, ...]
    tensors_read: tuple[int, ...]  # positions among the record's weights
    derived: tuple[Derived, ...]
    rows: int
    log: Log
    requirements: list[tuple[Node, str]]  # not yet checked in the step
    has_respelled: bool
    numbers: dict[int, Any]  # what the cell passed for the record's, by their positions


def trace(
    cell: nn.Module, record: Record, signature: Signature, rows: int, free: Sequence[int], seed: int, respells: bool
) -> Trace:
    weights = record.weights
    markers = Markers(record.log.numbers, free, len(weights), seed)
    form, device = signature.form, signature.inputs[0].device
    recorder = Recorder(Batch(Graph(), rows, device, markers, form.is_one_row, form.is_exported))
    tracer = _Tracer(recorder, signature)
    try:
        with recorder, FunctionalTensorMode():
            stand_ins = [
                tracer.input("weights", position, RowSpec.of(weight, 0), needed)
                for position, (weight, needed) in enumerate(zip(weights, signature.weights_need_grad))
            ]
        # The interceptor swaps op by op what a replica cannot hold, such as a global.
        swaps = dict(zip(map(id, weights), stand_ins))
        replica = replicate(cell, lambda tensor: swaps.get(id(tensor), tensor))
        interceptor = Interceptor(recorder, record.log, stand_ins, tracer.admit, markers.values, respells)
        opaque = record.snapshot is not None and record.snapshot.opaque
        # Without view tracking, the gradient of a write to a view is spelled with `as_strided`.
        with (
            _quietly(),
            Sandbox(replica),
            recorder,
            FunctionalTensorMode(),
            bridged(opaque),
            tracking_views(True),
        ):
            result = tracer.run(replica, list(zip(record.weight_names(cell), stand_ins)), interceptor)
    except NotFusable as refusal:
        raise recorder.refusal or refusal from None
    except Exception as error:
        raise recorder.refuse("the code", f"cannot be traced ({first_line(error)})") from error
    if recorder.refusal:
        raise recorder.refusal
    return result


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch logs a traceback for each op that fails on fake tensors."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()

    def from_other_threads(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(from_other_threads)
    try:
        yield
    finally:
        log.removeFilter(from_other_threads)


class _Tracer:
    def __init__(self, recorder: Recorder, signature: Signature) -> None:
        self._recorder = recorder
        self._batch = recorder.batch
        self._signature = signature
        self._inputs: dict[int, tuple[Tensor, Node]] = {}  # by the id of the stand-in

    def input(self, role: str, position: int, spec: RowSpec, requires_grad: bool = False) -> Tensor:
        """A new tensor for every leaf: one given twice would make two inputs of the step into one."""
        shape, axis = (spec.features, None) if role == "weights" else ((1, *spec.features), 0)
        try:
            if spec.dtype.is_complex and axis is not None:
                raise NotFusable(TAKES_COMPLEX)
            axis = None if self._batch.is_one_row else axis
            node = self._batch.graph.input(role, position, shape, spec.dtype)
            traced = Traced(self._batch, self._with_the_rows(node, spec), shape, axis)
            with disable_functional_mode():
                fake = self._recorder.fake(torch.empty, traced.full_shape, dtype=spec.dtype, device=spec.device)
            self._recorder.bind(fake, traced)
        except NotFusable as why:
            raise NotFusable(f"it {why}") from None
        stand_in: Tensor = FunctionalTensor.to_functional(fake)
        self._inputs[id(stand_in)] = fake, node
        return stand_in.requires_grad_(requires_grad)

    def _with_the_rows(self, node: Node, spec: RowSpec) -> Node:
        """A tensor that is a plain attribute stays on the host when its module moves to a GPU."""
        if node.kind is Kind.ROW or spec.device == self._batch.device:
            return node
        call = TorchCall(TO_COPY, (Argument(0, node.shape, None),), {"device": self._batch.device})
        return self._batch.graph.torch_call(call, [node], node.shape, node.dtype)

    def _traced(self, tensor: Tensor) -> Traced:
        return self._recorder.lookup(tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor)

    def _per_row(self, tensor: Tensor, name: str) -> Node:
        if tensor.is_complex():
            raise NotFusable(f"it {TAKES_COMPLEX}")
        traced = self._traced(tensor)
        if 0 in traced.shape:
            raise NotFusable(f"its {name} has no features")
        if self._batch.is_one_row:
            return self._batch.graph.for_each_row(traced.node)
        if traced.axis != 0 or traced.shape[0] != 1:
            raise NotFusable(f"its {name} is not computed for each row alone")
        return traced.node

    def _summed(self, tensor: Tensor, name: str) -> Node:
        parts = self._recorder.parts_of(tensor)
        if self._batch.is_one_row:
            parts = [replace(part, node=self._batch.summed(part.node)) for part in parts]
        node = (parts[0] if len(parts) == 1 else Parts(*parts).joined()).node
        if node.kind is not Kind.SUMMED and not node.equals(0):
            raise NotFusable(f"the gradient of {name} is not a sum over the rows")
        return node

    def _nodes(self, stand_ins: Sequence[Tensor]) -> list[Node]:
        return [self._inputs[id(stand_in)][1] for stand_in in stand_ins]

    def admit(self, tensor: Tensor) -> None:
        """Of a tensor that the step has neither been given nor made by a call to torch."""
        if isinstance(tensor, FunctionalTensor) and (tensor.requires_grad or self._recorder.is_per_row(tensor)):
            raise NotFusable("it computes in code that cannot be watched, such as TorchScript that it finds by name")

    def run(self, cell: nn.Module, named_weights: list[tuple[str, Tensor]], interceptor: Interceptor) -> Trace:
        signature, form = self._signature, self._signature.form
        weights = [weight for _, weight in named_weights]
        inputs = [
            self.input("inputs", position, spec, needed)
            for position, (spec, needed) in enumerate(zip(signature.inputs, signature.inputs_need_grad))
        ]
        state = [
            self.input("state", position, spec, signature.differentiable and spec.dtype.is_floating_point)
            for position, spec in enumerate(signature.state)
        ]
        self._batch.alike.update(self._nodes([inputs[at] for at in form.shared]))
        # The cell may work on these in place.
        given = [[leaf.clone() for leaf in leaves] for leaves in (inputs, state)]
        interceptor.give(given[0] + given[1])
        with signature.casting(), recorded(interceptor):
            result = invoke(cell, form, given[0], trees.unflatten(form.state, given[1]))
        leaves, structure = trees.flatten(result, "the cell's result")
        leaves = interceptor.as_read(leaves)
        stepped = revealing(read_result(trees.unflatten(structure, leaves), form, inputs, state), form, state)
        interceptor.follow_backwards(interceptor.close(leaves, structure))
        _require_all_sources(leaves, [*weights, *inputs, *state])
        state_names = signature.form.state_names()
        for name, old, new in zip(state_names, state, stepped.state):
            if (old.dtype, old.device) != (new.dtype, new.device):
                raise NotFusable(f"it turns {name} from {old.dtype} on {old.device} to {new.dtype} on {new.device}")
        outputs = [self._per_row(leaf, "output") for leaf in stepped.outputs]
        next_state = [self._per_row(leaf, name) for name, leaf in zip(state_names, stepped.state)]

        upstream = [
            self.input(role, position, RowSpec.of(leaf)) if wanted.requires_grad else None
            for role, leaves, models in (
                ("output_grads", stepped.outputs, stepped.outputs),
                ("next_state_grads", stepped.state, state),
            )
            for position, (leaf, wanted) in enumerate(zip(leaves, models))
        ]
        sources = [*weights, *inputs, *state]
        names = [*(name for name, _ in named_weights), *signature.form.input_names(), *state_names]
        grads = [
            None
            if grad is None
            else self._summed(grad, name)
            if position < len(weights)
            else self._per_row(grad, f"gradient of {name}")
            for position, (name, grad) in enumerate(
                zip(names, gradients(stepped.outputs + stepped.state, upstream, sources))
            )
        ]
        read = tuple(i for i, weight in enumerate(weights) if id(self._inputs[id(weight)][0]) in self._recorder.touched)
        for name, source in zip(names, sources):
            if source.from_functional() is not self._inputs[id(source)][0]:  # type: ignore[attr-defined]
                raise NotFusable(f"it writes to {name} in place")
        upstream_nodes = [None if grad is None else self._inputs[id(grad)][1] for grad in upstream]
        step = StepGraph(
            weights=self._nodes(weights),
            inputs=self._nodes(inputs),
            state=self._nodes(state),
            output_grads=upstream_nodes[: len(outputs)],
            next_state_grads=upstream_nodes[len(outputs) :],
            outputs=outputs,
            next_state=next_state,
            weight_grads=grads[: len(weights)],
            input_grads=grads[len(weights) : len(weights) + len(inputs)],
            state_grads=grads[len(weights) + len(inputs) :],
            context=self._nodes(inputs[len(inputs) - signature.constants :]),
            noise=self._batch.noise,
        )
        specs, batch = tuple(map(RowSpec.of, stepped.outputs)), self._batch
        derived, log = tuple(sorted(batch.markers.used)), interceptor.log
        notes = batch.requirements, interceptor.has_respelled, interceptor.numbers
        rows = 1 if batch.is_one_row else batch.rows
        return Trace(batch.graph, step, stepped.structure, specs, read, derived, rows, log, *notes)


def _require_all_sources(results: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    known = set(map(id, sources))
    if any(id(node.variable) not in known for node in graph_of(results) if hasattr(node, "variable")):
        raise NotFusable(
            "it passes a custom Function a tensor that requires grad and that no module or closure of its own holds"
        )
