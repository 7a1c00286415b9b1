"""Runs the stages of a sweep with torch ops: on any device, in float64, and for cells too wide for a kernel.

The stages outside the loop run on whole blocks of packed tokens at once.
"""

import copy
import dataclasses
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from anyrnn._batch.layout import Layout
from anyrnn._batch.operands import Operands
from anyrnn._batch.tokens import OPEN, Block, Boundary, Packing, pack
from anyrnn._codegen.backend import Gradients, Sums, Tape, Upstream, Weights, new_row_sums
from anyrnn._codegen.cpu import jit
from anyrnn._codegen.cpu.stretch import with_stretches
from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.program import Interface
from anyrnn._compiler.sizes import FIXED, Extents, count_extents, typical
from anyrnn._compiler.time import following, is_wide
from anyrnn._core.specs import RowSpec

# Bounds the memory of a block's temporaries.
BLOCK_ELEMENTS = 1 << 22
# With kernels, little is left to do on blocks, and small ones need no fresh pages.
KERNEL_BLOCK_ELEMENTS = 1 << 18
# On the CPU, if one of torch's ops in the loop gives so many elements, hoisting costs more than it saves.
HEAVY_ELEMENTS = 1 << 15
# For each token while it is being packed, and for each tensor beside its elements.
PACKING_BYTES, TENSOR_BYTES = 128, 256


class _Stages:
    def __init__(self, sweep: Sweep, device: torch.device, stepwise: bool, kernels: bool) -> None:
        """`stepwise`: all runs in the loop, so that an op runs once for all its results."""
        sweep = sweep.hoisting_only_products() if kernels else sweep
        results = [*sweep.outputs.values(), *sweep.row_sums, *sweep.sums]
        self.sweep = sweep = _in_loop(sweep, sweep.before + sweep.after if stepwise else _reading_constants(sweep))
        leaving = [node for _, node in sweep.carry.values()]
        inner = {*sweep.loop, *(entering for entering, _ in sweep.carry.values())}
        # With kernels, backward reads most of the tape in its loop, so that part is kept step by step.
        self.tape_in_steps = [node for node in sweep.tape if kernels and node in inner]
        self.tape_in_blocks = [node for node in sweep.tape if node not in self.tape_in_steps]
        results += [] if sweep.backward else self.tape_in_blocks
        read_in_loop = dict.fromkeys([arg for node in sweep.loop for arg in node.args] + leaving)
        read_later = dict.fromkeys([arg for node in sweep.after for arg in node.args] + results)
        self._into_loop = [node for node in read_in_loop if node.kind is Kind.ROW and node not in inner]
        self._out_of_loop = [node for node in read_later if node in inner]
        self._read_outside = {*read_later, *(arg for node in sweep.before for arg in node.args)}
        self._gathered = [node for node in sweep.constants if node in self._read_outside]
        self.once, self.before, self.after, self.finish = (
            Evaluator(nodes, device) for nodes in (sweep.once, sweep.before, sweep.after, sweep.finish)
        )
        needed = leaving + self._out_of_loop + self.tape_in_steps
        kernels = kernels and jit.may_execute()
        self.loop = with_stretches(sweep.loop, needed) if kernels else Evaluator(sweep.loop, device, needed)

    def shared(self, weights: Weights, constants: list[Tensor], order: Tensor, extents: Extents) -> Values:
        """With the constants, in the order of the rows in a step."""
        given = {node: weights[node.params].reshape(node.shape) for node in self.sweep.weights}
        by_row = {node: _rows(leaf[order], node, extents) for node, leaf in zip(self.sweep.constants, constants)}
        return self.once(given, 0, extents) | by_row

    def steps(
        self, shared: Values, block: Block, values: Values, taped: dict[Node, list[Tensor]], extents: Extents
    ) -> Iterator[tuple[Values, int, Boundary]]:
        """Runs a block's stages on `values`, yielding at each step for the caller to run the loop stage."""
        values.update({node: shared[node][block.places] for node in self._gathered})
        for node, parts in taped.items():
            if node in self._read_outside or not parts[1:]:
                values[node] = torch.cat(parts) if parts[1:] else parts[0]
        self.before(values, block.tokens.size, extents)
        if len(block.sizes) == 1 and not self.sweep.constants:
            yield values, block.sizes[0], block.boundaries[0]
            self.after(values, block.sizes[0], extents)
            return
        pieces = taped | {
            node: [shared[node][:size] for size in block.sizes]
            if node in shared
            else [*values[node].split(block.sizes)]
            for node in self._into_loop
            if node not in taped
        }
        kept: dict[Node, list[Tensor]] = {node: [] for node in self._out_of_loop}
        order = slice(None, None, -1 if self.sweep.backward else 1)
        for k in range(len(block.sizes))[order]:
            step = {**shared, **{node: parts[k] for node, parts in pieces.items()}}
            yield step, block.sizes[k], block.boundaries[k]
            for node, parts in kept.items():
                parts.append(parts.pop() + step[node] if parts and node.kind is Kind.SUMMED else step[node])
        values.update({node: torch.cat(parts[order]) if parts[1:] else parts[0] for node, parts in kept.items()})
        self.after(values, block.tokens.size, extents)


def _reading_constants(sweep: Sweep) -> set[Node]:
    """A step reads them in place, where a block would need a copy for each token."""
    broadcasts = [node for node in sweep.before if node.op == "view" and is_wide(node)] if sweep.constants else []
    return following(sweep.constants + broadcasts, sweep.before).intersection(sweep.before)


def _in_loop(sweep: Sweep, moved: Collection[Node]) -> Sweep:
    before, after = ([node for node in stage if node not in moved] for stage in (sweep.before, sweep.after))
    loop = sorted([*moved, *sweep.loop], key=lambda node: node.index)
    return dataclasses.replace(sweep, before=before, loop=loop, after=after)


class _Carry:
    """Rows that wait are set aside, so that a step costs only what its own rows do."""

    def __init__(self, rows: Tensor) -> None:
        self.active = rows
        self._waiting: list[Tensor] = []  # the last of these follows the active rows

    def first(self, size: int) -> Tensor:
        """Makes so many rows the active ones."""
        if size != self.active.shape[0]:
            parts = [self.active]
            while sum(map(len, parts)) < size:
                parts.append(self._waiting.pop())
            if (spare := sum(map(len, parts)) - size) > 0:
                self._waiting.append(parts[-1][-spare:])
                parts[-1] = parts[-1][:-spare]
            self.active = torch.cat(parts)
        return self.active


class StagedRunner:
    name = "staged"
    free_tokens = 0
    extents = FIXED

    def __init__(self, forward: Sweep, backward: Sweep, interface: Interface, kernels: bool = False) -> None:
        """With `kernels`, generated code does the pointwise work between torch's ops in the loop."""
        device = interface.state[0].device
        self._forward, self._device = forward, device
        has_torch_ops = any(node.op == "torch" for node in forward.loop + backward.loop)
        self._kernels = kernels and device.type == "cpu" and has_torch_ops and not count_extents(interface)
        self._stages: dict[tuple[Sweep, bool], _Stages] = {}
        self._nodes = {*forward.row_values(), *backward.row_values()}
        self._sizes = {node.size for node in forward.row_values()}
        self._heaviest = max((typical(node.size) for node in forward.loop if node.op == "torch"), default=0)

    def at(self, extents: Extents) -> "StagedRunner":
        sized = copy.copy(self)
        sized.extents = extents
        return sized

    def tape_costs(self) -> tuple[int, int]:
        """A block holds all its values at once, and those of its loop both step by step and joined."""
        values = sum(self.extents(node.nbytes) for node in self._nodes if node.op != "view")
        return values + PACKING_BYTES, len(self._nodes) * TENSOR_BYTES

    def _spec(self, node: Node) -> RowSpec:
        return RowSpec(self.extents.shape(node.shape), node.dtype, self._device)

    def _is_stepwise(self, layout: Layout) -> bool:
        return self._device.type == "cpu" and self._heaviest * layout.rows >= HEAVY_ELEMENTS

    def _stages_of(self, sweep: Sweep, layout: Layout) -> _Stages:
        if (key := (sweep, self._is_stepwise(layout))) not in self._stages:
            self._stages[key] = _Stages(sweep, self._device, key[1], self._kernels)
        return self._stages[key]

    def forward(
        self, layout: Layout, weights: Weights, operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        sweep, extents = self._forward, self.extents
        stages = self._stages_of(sweep, layout)
        elements = KERNEL_BLOCK_ELEMENTS if self._kernels else BLOCK_ELEMENTS
        packing = pack(layout, max(elements // max(map(extents, self._sizes)), 1), self._device)
        shared = stages.shared(weights, operands.constants, packing.order, extents)
        nodes = [entering for entering, _ in sweep.carry.values()]
        carry = [_Carry(_rows(packing.sorted(leaf), node, extents)) for leaf, node in zip(operands.state, nodes)]
        fresh = [_rows(packing.sorted(leaf), node, extents) for leaf, node in zip(operands.initial, nodes)]
        fresh = fresh or [torch.zeros_like(own.active) if layout.has_starts else own.active for own in carry]
        if tape is not None:
            tape.tensors, tape.plan = [], packing
        for block in packing.blocks:
            values = {**shared, **_gather(sweep, operands.by_role(), block, extents)}
            for step, size, boundary in stages.steps(shared, block, values, {}, extents):
                for position, (entering, _) in sweep.carry.items():
                    old = carry[position].first(size)
                    step[entering] = (
                        old if boundary.start is None else _where(boundary.start, fresh[position][:size], old)
                    )
                stages.loop(step, size, extents)
                for position, (_, leaving) in sweep.carry.items():
                    carry[position].active = step[leaving]
                if tape is not None:
                    tape.tensors += [step[node] for node in stages.tape_in_steps]
            _scatter(sweep, values, dict(enumerate(outputs)), block)
            if tape is not None:
                tape.tensors += [values[node] for node in stages.tape_in_blocks]
        return [
            packing.restored(_where(packing.end.start, new, old.first(layout.rows))).reshape(leaf.shape)
            for new, old, leaf in zip(fresh, carry, operands.state)
        ]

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
        stages, extents = self._stages_of(sweep, layout), self.extents
        packing: Packing = tape.plan
        shared = stages.shared(weights, operands.constants, packing.order, extents)
        sums = Sums()
        row_sums = [new_row_sums(self._spec(node), layout) for node in sweep.row_sums]
        carry: dict[int, _Carry] = {}
        initial_grads: dict[int, Tensor] = {}

        def cross(position: int, grad: Tensor, boundary: Boundary) -> Tensor:
            """The part of a gradient that goes on to the step before."""
            if boundary is OPEN:
                return grad
            grad = _where(boundary.detach, 0, grad)
            if boundary.start is not None and operands.initial:
                initial_grads[position][: len(grad)] += _where(~boundary.start, 0, grad)
            return _where(boundary.start, 0, grad)

        for position, (entering, _) in sweep.carry.items():
            spec, grad = self._spec(entering), upstream.state[position]
            if operands.initial:
                initial_grads[position] = new_row_sums(spec, layout)
            grad = spec.zeros(layout.rows) if grad is None else _rows(packing.sorted(grad), entering, extents)
            carry[position] = _Carry(cross(position, grad, packing.end))
        forward, tensors = self._stages_of(self._forward, layout), list(tape.tensors)
        for block in reversed(packing.blocks):
            values = {**shared, **_gather(sweep, operands.by_role(upstream.outputs), block, extents)}
            values.update({node: tensors.pop() for node in reversed(forward.tape_in_blocks)})
            width = len(forward.tape_in_steps)
            own = [tensors.pop() for _ in range(width * len(block.sizes))][::-1]
            taped = {node: own[position::width] for position, node in enumerate(forward.tape_in_steps)}
            for step, size, boundary in stages.steps(shared, block, values, taped, extents):
                for position, (entering, _) in sweep.carry.items():
                    step[entering] = carry[position].first(size)
                stages.loop(step, size, extents)
                for position, (_, leaving) in sweep.carry.items():
                    carry[position].active = cross(position, step[leaving], boundary)
            _scatter(sweep, values, input_grads, block)
            for node in sweep.sums:
                sums.add(node, values[node])
            for node, total in zip(sweep.row_sums, row_sums):
                total.index_add_(0, block.tokens.columns, values[node].to(total.dtype))
        for node in sweep.sums:
            shared[node] = sums[node].to(node.dtype) if sums else self._spec(node).zeros()
        finished = stages.finish(shared, 0, extents)
        state_grads = {position: packing.restored(grad.first(layout.rows)) for position, grad in carry.items()}
        initial_grads = {at: packing.restored(grad).to(state_grads[at].dtype) for at, grad in initial_grads.items()}
        row_sums = [total.to(node.dtype) for node, total in zip(sweep.row_sums, row_sums)]
        weight_grads = {position: finished[node] for position, node in sweep.weight_grads.items()}
        return Gradients(weight_grads, state_grads, initial_grads, dict(enumerate(row_sums)))


def _rows(tensor: Tensor, node: Node, extents: Extents) -> Tensor:
    shape = extents.shape(node.shape)
    return tensor if tensor.shape[1:] == shape else tensor.reshape(tensor.shape[0], *shape)


def _gather(
    sweep: Sweep, roles: dict[str, list[Tensor] | list[Tensor | None]], block: Block, extents: Extents
) -> Values:
    values = {}
    for node, (role, position) in sweep.inputs.items():
        sequence = roles[role][position]
        assert sequence is not None
        values[node] = _rows(block.tokens.read(sequence), node, extents)
    return values


def _scatter(sweep: Sweep, values: Values, sequences: dict[int, Tensor], block: Block) -> None:
    for position, node in sweep.outputs.items():
        if (sequence := sequences.get(position)) is not None:
            block.tokens.write(sequence, values[node])


def _where(rows: Tensor | None, chosen: Tensor | int, other: Tensor) -> Tensor:
    return other if rows is None else torch.where(rows.view(-1, *[1] * (other.dim() - 1)), chosen, other)
