"""Runs a captured cell as generated GPU kernels."""

import functools
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._batch.layout import Layout
from anyrnn._batch.operands import Operands
from anyrnn._codegen.backend import Gradients, Tape, Upstream, Weights
from anyrnn._codegen.triton.launch import Launch
from anyrnn._codegen.triton.ops import SUPPORT
from anyrnn._codegen.triton.plan import LaunchPlan, of_tokens
from anyrnn._codegen.triton.source import Buffer
from anyrnn._codegen.triton.walk import Walk, dense
from anyrnn._compiler.compound import summed_outer
from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.ir import Node
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.program import Interface
from anyrnn._core.errors import NotFusable, first_line
from anyrnn._core.modes import matmul_precision

# Of one value. Indices within a row are 32-bit.
MAX_ELEMENTS = 1 << 30
# For each token: its place among the events, and its flags.
WALK_BYTES = 16


@functools.cache
def why_no_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        advice = {"linux": " (pip install triton)", "win32": " (pip install triton-windows)"}.get(sys.platform, "")
        return f"GPU kernels need Triton, which is not installed{advice}"
    try:
        from anyrnn._codegen.triton import jit
    except Exception as error:
        return f"Triton cannot be imported ({first_line(error)})"
    return jit.why_not(device)


class TritonRunner:
    name = "triton"
    free_tokens = 0

    def __init__(self, forward: Sweep, backward: Sweep, interface: Interface) -> None:
        self._forward, self._backward, self._device = forward, backward, interface.state[0].device
        if why := why_no_triton(self._device):
            raise NotFusable(why)
        for sweep in (forward, backward):
            SUPPORT.require(sweep)
            if any(node.size > MAX_ELEMENTS for node in sweep.row_values()):
                raise NotFusable(f"a step holds a value of more than {MAX_ELEMENTS} elements for each row")
        self._plans: dict[tuple[Sweep, str], LaunchPlan] = {}
        self._evaluators: dict[Sweep, tuple[Evaluator, Evaluator]] = {}

    def plan(self, sweep: Sweep) -> LaunchPlan:
        if (key := (sweep, matmul_precision())) not in self._plans:
            self._evaluators[sweep] = Evaluator(sweep.once, self._device), Evaluator(sweep.finish, self._device)
            self._plans.setdefault(key, LaunchPlan(*key))
        return self._plans[key]

    def tape_costs(self) -> tuple[int, int]:
        """Every value that is held for all tokens, and a copy of each that may have to be cleaned or laid flat."""
        total = WALK_BYTES
        for plan in (self.plan(self._forward), self.plan(self._backward)):
            buffers = {buffer for kernel in plan.kernels for buffer in kernel.buffers if buffer.at == "token"}
            buffers.update(of_tokens(node) for segment in plan.before + plan.after for node in segment.products)
            copied = [*plan.sweep.inputs, *plan.sweep.outputs.values(), *plan.summed]
            total += sum(node.nbytes for node in [*(buffer.node for buffer in buffers), *copied])
        return total, 0

    def _begin(
        self,
        sweep: Sweep,
        walk: Walk,
        weights: Weights,
        operands: Operands,
        roles: Mapping[str, Sequence[Any]],
        learns: bool = False,
    ) -> tuple[Launch, Values]:
        plan = self.plan(sweep)
        shared = self._evaluators[sweep][0]({node: weights[node.params].reshape(node.shape) for node in sweep.weights})
        launch = Launch(plan, walk, shared, learns)
        for node, (role, position) in sweep.inputs.items():
            launch.give(of_tokens(node), walk.flat(roles[role][position]))
        for node, leaf in zip(sweep.constants, operands.constants):
            launch.give(Buffer("constant", node, "row"), dense(walk.sorted(leaf)))
        return launch, shared

    def forward(
        self, layout: Layout, weights: Weights, operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        sweep, walk = self._forward, Walk(layout, self._device)
        launch, _ = self._begin(sweep, walk, weights, operands, operands.by_role())
        for position, leaf in enumerate(operands.state):
            launch.give_carry(position, leaf, operands.initial[position] if operands.initial else None)
        launch.write_to(dict(enumerate(outputs)))
        launch.run()
        if tape is not None:
            tape.tensors, tape.plan = [launch.tensor(of_tokens(node)) for node in sweep.tape], walk
        return [launch.last_carry(position).view(leaf.shape) for position, leaf in enumerate(operands.state)]

    def backward(
        self,
        sweep: Sweep,
        layout: Layout,
        tape: Tape,
        weights: Weights,
        operands: Operands,
        upstream: Upstream,
        input_grads: dict[int, Tensor],
    ) -> Gradients:
        walk: Walk = tape.plan
        learned = [at for at, leaf in enumerate(operands.initial) if leaf.requires_grad and at in sweep.carry]
        roles = operands.by_role(upstream.outputs)
        launch, shared = self._begin(sweep, walk, weights, operands, roles, bool(learned))
        for node, tensor in zip(sweep.tape, tape.tensors, strict=True):
            launch.give(of_tokens(node), dense(tensor))
        for position in sweep.carry:
            launch.give_carry(position, upstream.state[position], None)
        launch.write_to(input_grads)
        launch.run()

        plan = self.plan(sweep)
        finished = self._evaluators[sweep][1](shared | {node: _summed(node, launch) for node in sweep.sums})
        initial_sums = {at: plan.carry[at]._replace(role="initial_sum", at="row") for at in learned}
        return Gradients(
            {position: finished[node] for position, node in sweep.weight_grads.items()},
            {position: launch.last_carry(position) for position in sweep.carry},
            {position: _for_each_row(buffer, launch, walk) for position, buffer in initial_sums.items()},
            {position: _for_each_row(buffer, launch, walk) for position, buffer in enumerate(plan.row_sums)},
        )


def _summed(node: Node, launch: Launch) -> Tensor:
    factors = list(map(launch.cleaned, node.args))
    if node.op == "total":
        return factors[0].sum(0).view(node.shape)
    left, right = (factor.view(-1, width) for factor, width in zip(factors, node.params[1:]))
    return summed_outer(left, right).view(node.shape)


def _for_each_row(buffer: Buffer, launch: Launch, walk: Walk) -> Tensor:
    """Its sum over the row's steps."""
    node = buffer.node
    if buffer.adds_up:
        return walk.restored(launch.tensor(buffer)).to(node.dtype).view(walk.rows, *node.shape)
    return walk.unflat(launch.cleaned(node), node.shape).sum(0)
