"""Runs one step, forward and backward, on fake tensors and returns its IR.

Tracing both together means that `detach`, `no_grad` and custom `autograd.Function` rules come from torch
itself: anyrnn has no derivative rules of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, disable_functional_mode
from torch.autograd.grad_mode import _force_original_view_tracking

from anyrnn._capture.interceptor import Interceptor
from anyrnn._capture.recorder import Recorder
from anyrnn._capture.signature import Signature
from anyrnn._capture.traced import Batch, Traced
from anyrnn._cell.call import gradients, take_step
from anyrnn._cell.samples import Slot
from anyrnn._cell.sandbox import trial
from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import Argument, Kind, Node, Step, TorchCall
from anyrnn._errors import NotFusable, dtype_name, first_line
from anyrnn._tree import Structure


class Trace(NamedTuple):
    graph: Graph
    step: Step
    output_structure: Structure
    output_slots: tuple[Slot, ...]
    weights_read: tuple[int, ...]  # positions among the cell's tensors


def trace(cell: nn.Module, weights: dict[str, Tensor], signature: Signature, rows: int) -> Trace:
    counts = {"weights": len(weights), "inputs": len(signature.inputs)}
    recorder = Recorder(Batch(Graph(), rows, signature.inputs[0].device, counts), signature.on_gpu)
    tracer = _Tracer(recorder, signature)
    stand_ins: dict[int, Tensor] = {}
    try:
        with recorder, FunctionalTensorMode():
            for position, (weight, needed) in enumerate(zip(weights.values(), signature.weights_need_grad)):
                stand_ins[id(weight)] = tracer.input("weights", position, Slot.of(weight, 0), needed)
        with trial(cell, lambda tensor: stand_ins.get(id(tensor), tensor)) as run:
            # A tensor outside the replica can be swapped op by op, but `Function.apply` would lose its gradient.
            outside = {
                key: fake for key, fake in stand_ins.items() if key not in run.swapped and not fake.requires_grad
            }
            # Otherwise the gradient of a write to a view is spelled with `as_strided`.
            with recorder, FunctionalTensorMode(), _force_original_view_tracking(True):
                interceptor = Interceptor(recorder, outside, signature.on_gpu)
                result = tracer.run(run.cell, dict(zip(weights, stand_ins.values())), interceptor)
    except NotFusable as refusal:
        raise recorder.refusal or refusal from None
    except Exception as error:
        raise recorder.refuse("the code", f"cannot be traced ({first_line(error)})") from error
    if recorder.refusal or run.effect:
        raise recorder.refusal or NotFusable(run.effect)
    return result


class _Tracer:
    def __init__(self, recorder: Recorder, signature: Signature) -> None:
        self._recorder = recorder
        self._batch = recorder.batch
        self._signature = signature
        self._inputs: dict[int, tuple[Tensor, Node]] = {}  # by the id of the stand-in

    def input(self, role: str, position: int, slot: Slot, requires_grad: bool = False) -> Tensor:
        """A new tensor for every leaf: one given twice would make two inputs of the step into one."""
        shape, axis = (slot.features, None) if role == "weights" else ((1, *slot.features), 0)
        try:
            if slot.dtype.is_complex and axis is not None:
                raise NotFusable(f"takes or gives {dtype_name(slot.dtype)} numbers")
            node = self._batch.graph.input(role, position, shape, slot.dtype)
            traced = Traced(self._batch, self._with_the_rows(node, slot), shape, axis)
            with disable_functional_mode():
                fake = self._recorder.fake(torch.empty, traced.full_shape, dtype=slot.dtype, device=slot.device)
            self._recorder.bind(fake, traced)
        except NotFusable as why:
            raise NotFusable(f"it {why}") from None
        stand_in: Tensor = FunctionalTensor.to_functional(fake)
        self._inputs[id(stand_in)] = fake, node
        return stand_in.requires_grad_(requires_grad)

    def _with_the_rows(self, node: Node, slot: Slot) -> Node:
        """A tensor that is a plain attribute stays on the host when its module moves to a GPU."""
        if node.kind is Kind.ROW or slot.device == self._batch.device:
            return node
        call = TorchCall(
            torch.ops.aten._to_copy.default, (Argument(0, node.shape, None),), {"device": self._batch.device}
        )
        return self._batch.graph.torch_call(call, [node], node.shape, node.dtype)

    def _traced(self, tensor: Tensor) -> Traced:
        return self._recorder.lookup(tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor)

    def _per_row(self, tensor: Tensor, name: str) -> Node:
        traced = self._traced(tensor)
        if 0 in traced.shape:
            raise NotFusable(f"its {name} has no features")
        if traced.axis != 0 or traced.shape[0] != 1:
            raise NotFusable(f"its {name} is not computed for each row alone")
        return traced.node

    def _summed(self, tensor: Tensor, name: str) -> Node:
        node = self._traced(tensor).node
        if node.kind is not Kind.SUMMED and not node.equals(0):
            raise NotFusable(f"the gradient of {name} is not a sum over the rows")
        return node

    def _nodes(self, stand_ins: Sequence[Tensor]) -> list[Node]:
        return [self._inputs[id(stand_in)][1] for stand_in in stand_ins]

    def run(self, cell: nn.Module, named_weights: dict[str, Tensor], interceptor: Interceptor) -> Trace:
        signature = self._signature
        weights = list(named_weights.values())
        inputs = [
            self.input("inputs", position, slot, needed)
            for position, (slot, needed) in enumerate(zip(signature.inputs, signature.inputs_need_grad))
        ]
        state = [
            self.input("state", position, slot, signature.differentiable and slot.dtype.is_floating_point)
            for position, slot in enumerate(signature.state)
        ]
        with signature.casting(), interceptor:
            stepped = take_step(cell, signature.form, inputs, state)
        state_names = signature.form.state_names()
        for name, old, new in zip(state_names, state, stepped.state):
            if (old.dtype, old.device) != (new.dtype, new.device):
                raise NotFusable(f"it turns {name} from {old.dtype} on {old.device} to {new.dtype} on {new.device}")
        outputs = [self._per_row(leaf, "output") for leaf in stepped.outputs]
        next_state = [self._per_row(leaf, name) for name, leaf in zip(state_names, stepped.state)]

        upstream = [
            self.input(role, position, Slot.of(leaf)) if wanted.requires_grad else None
            for role, leaves, models in (
                ("output_grads", stepped.outputs, stepped.outputs),
                ("next_state_grads", stepped.state, state),
            )
            for position, (leaf, wanted) in enumerate(zip(leaves, models))
        ]
        sources = [*weights, *inputs, *state]
        names = [*named_weights, *signature.form.input_names(), *state_names]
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
        step = Step(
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
        return Trace(self._batch.graph, step, stepped.structure, tuple(map(Slot.of, stepped.outputs)), read)
