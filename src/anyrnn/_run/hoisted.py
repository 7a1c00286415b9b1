"""The stages that have been hoisted out of a sweep, which torch runs around its core."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Layout
from anyrnn._batch.operands import Operands
from anyrnn._batch.tokens import Tokens, blocks_of
from anyrnn._codegen.backend import Gradients, Sums, Weights, new_row_sums
from anyrnn._compiler.compound import contraction, in_pieces
from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.hoist import Hoisted
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.program import Program
from anyrnn._compiler.sizes import FIXED, Extents
from anyrnn._core.devices import uploaded
from anyrnn._core.specs import RowSpec

# Of the widest value in a block of tokens. Larger blocks would take fresh pages for each result.
BLOCK_ELEMENTS = 1 << 19
# Of the index of a token.
INDEX_BYTES = 32


class _Evaluators:
    def __init__(self, parts: Hoisted, device: torch.device) -> None:
        self.shared = Evaluator([node for node in parts.shared if node.op != "input"], device)
        self.per_row, self.ahead, self.behind, self.summed, self.finish = (
            Evaluator(stage.nodes, device, stage.gives)
            for stage in (parts.per_row, parts.ahead, parts.behind, parts.summed, parts.finish)
        )


def _token_values(sweeps: Sequence[Hoisted]) -> list[Node]:
    stages = [stage for parts in sweeps for stage in (parts.ahead, parts.behind)]
    return [node for stage in stages for node in stage.reads + stage.nodes if node.kind is Kind.ROW]


class HoistedStages:
    _extents = FIXED

    def __init__(self, program: Program, runs: Callable[[Node], bool]) -> None:
        """`runs` says whether the backend has an op."""
        self.parts, self._device = program.hoister(runs), program.device
        self._both = [self.parts(program.forward), self.parts(program.backward())]
        self._evaluators: dict[Sweep, _Evaluators] = {}

    def at(self, extents: Extents) -> "HoistedStages":
        sized = copy.copy(self)
        sized._extents = extents
        return sized

    def blocks(self, layout: Layout, sweep: Sweep | None = None) -> list[Tokens]:
        """By default, those that suit forward and the usual backward."""
        sweeps = self._both if sweep is None else [self.parts(sweep)]
        if not any(parts.ahead.gives or parts.behind.gives for parts in sweeps):
            return []
        widest = max((self._extents(node.size) for node in _token_values(sweeps)), default=1)
        return blocks_of(layout, max(BLOCK_ELEMENTS // widest, 1), self._device)

    def token_bytes(self) -> int:
        passed = [node for parts in self._both for node in (*parts.ahead.gives, *parts.outputs.values())]
        return INDEX_BYTES + sum(self._extents(node.nbytes) for node in _token_values(self._both) + passed)

    def begin(
        self,
        sweep: Sweep,
        layout: Layout,
        weights: Weights,
        operands: Operands,
        blocks: list[Tokens],
        tape: Sequence[Tensor] = (),
    ) -> "_Run":
        parts, taped = self.parts(sweep), iter(tape)
        if sweep not in self._evaluators:
            self._evaluators[sweep] = _Evaluators(parts, self._device)
        kept = [(block, dict(zip(parts.tape, taped))) for block in blocks]
        return _Run(parts, self._evaluators[sweep], layout, weights, operands, kept, self._extents)


class _Run:
    """One sweep of one call. A row that takes no step is left out, because its context may hold anything."""

    def __init__(
        self,
        parts: Hoisted,
        evaluators: _Evaluators,
        layout: Layout,
        weights: Weights,
        operands: Operands,
        blocks: list[tuple[Tokens, Values]],
        extents: Extents,
    ) -> None:
        """Each block comes with its values that are kept from one stage to a later one."""
        self.parts, self._evaluate, self._layout, self._operands = parts, evaluators, layout, operands
        device = operands.state[0].device
        self._device, self._blocks, self._extents = device, blocks, extents
        given = {node: weights[node.params].reshape(node.shape) for node in parts.shared if node.op == "input"}
        self._shared = evaluators.shared(given, 0, extents)
        active = np.flatnonzero(layout.counts())
        self._rows, self._active = len(active), None if len(active) == layout.rows else uploaded(active, device)
        self._per_row = dict(self._shared)
        if self._rows:
            for node in parts.per_row.reads:
                self._per_row[node] = self._of_active(operands.inputs[node.params[1]][0], node)
            evaluators.per_row(self._per_row, self._rows, extents)
        self._constants = {node: self._for_all(self._per_row, node) for node in parts.per_row.gives}
        self._sequences: Values = {}
        self.sums: Values = {}  # over all tokens, or over each row's

    def _spec(self, node: Node) -> RowSpec:
        return RowSpec(self._extents.shape(node.shape), node.dtype, self._device)

    def _of_active(self, rows: Tensor, node: Node) -> Tensor:
        return (rows if self._active is None else rows[self._active]).reshape(
            self._rows, *self._extents.shape(node.shape)
        )

    def _for_all(self, values: Values, node: Node) -> Tensor:
        if self._rows and self._active is None:
            return values[node]
        zeros = self._spec(node).zeros(self._layout.rows)
        return zeros.index_copy_(0, self._active, values[node]) if self._rows and self._active is not None else zeros

    def _read(self, nodes: list[Node], block: Tokens, kept: Values) -> Values:
        values = dict(self._shared)
        for node in nodes:
            if node in kept:
                values[node] = kept[node]
            elif node in self._constants:
                values[node] = self._constants[node][block.columns.flatten()]
            else:
                values[node] = block.read(self._sequences[node]).reshape(block.size, *self._extents.shape(node.shape))
        return values

    def ahead(self, output_grads: Sequence[Tensor | None]) -> Operands:
        """Gives the operands of the core."""
        parts, operands = self.parts, self._operands
        roles = operands.by_role(output_grads)
        self._sequences.update({node: roles[role][position] for node, (role, position) in parts.inputs.items()})
        made = {
            node: self._layout.new_sequence(*self._spec(node))
            for node in parts.ahead.gives
            if node in parts.core.inputs
        }
        for block, own in self._blocks if parts.ahead.gives else ():
            values = self._evaluate.ahead(self._read(parts.ahead.reads, block, own), block.size, self._extents)
            for node, sequence in made.items():
                block.write(sequence, values[node])
            own.update({node: values[node] for node in parts.ahead.gives if node in parts.behind.reads})
        for node in parts.core.inputs.keys() & self._constants.keys():
            made[node] = self._constants[node].expand(*self._layout.shape, *self._extents.shape(node.shape))
        hoisted = {at: made[node] for node, (role, at) in parts.core.inputs.items() if role == "hoisted"}
        constants = [self._constants[node] for node in parts.core.constants]
        computed = operands.computed | {"hoisted": hoisted}
        return Operands(operands.inputs, operands.state, operands.initial, constants, computed)

    def with_own_outputs(self, given: dict[int, Tensor]) -> dict[int, Tensor]:
        missing = [(position, node) for position, node in self.parts.outputs.items() if position not in given]
        return given | {position: self._layout.new_sequence(*self._spec(node)) for position, node in missing}

    def behind(self, results: dict[int, Tensor], keeps_tape: bool) -> list[Tensor]:
        """Gives its part of the tape, block by block."""
        parts, taped = self.parts, list[Tensor]()
        if not parts.behind.gives:
            return taped
        self._sequences.update({node: results[position] for position, node in parts.core.outputs.items()})
        terms = [node.args[0] for node in parts.summed.reads if node.op == "steps" and len(node.args) == 1]
        sums = Sums()
        row_sums = {node: new_row_sums(self._spec(node), self._layout) for node in parts.behind.gives if node in terms}
        for block, own in self._blocks:
            values = self._evaluate.behind(self._read(parts.behind.reads, block, own), block.size, self._extents)
            own.clear()
            for position, node in parts.outputs.items():
                if position not in parts.core.outputs:
                    block.write(results[position], values[node])
            for node in parts.behind.gives:
                if node.kind is Kind.SUMMED:
                    sums.add(node, values[node])
            for node, total in row_sums.items():
                total.index_add_(0, block.columns.flatten(), values[node].to(total.dtype))
            taped += [values[node] for node in parts.tape if keeps_tape]
        self.sums.update({node: total.to(node.dtype) for node, total in [*sums.items(), *row_sums.items()]})
        return taped

    def finish(self, results: dict[int, Tensor], core: Gradients) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """The gradients of the weights and of the context."""
        parts, values = self.parts, self._per_row
        self.sums.update({node: core.weights[position] for position, node in parts.core.weight_grads.items()})
        self.sums.update(zip(parts.core.row_sums, core.constants.values()))
        if self._rows:
            sequences = {node: results[position] for position, node in parts.outputs.items()}
            for node in parts.summed.reads:
                if node.op == "steps":
                    total = self.sums[node.args[0]] if len(node.args) == 1 else self._product(node, sequences)
                    values[node] = self._of_active(total, node)
            self._evaluate.summed(values, self._rows, self._extents)
        for node in parts.finish.reads:
            if node not in values:
                values[node] = self.sums[node] if node in self.sums else self._spec(node).zeros()
        self._evaluate.finish(values, 0, self._extents)
        context_grads = {position: self._for_all(values, node) for position, node in parts.context_grads.items()}
        return {position: values[node] for position, node in parts.weight_grads.items()}, context_grads

    def _product(self, node: Node, sequences: Values) -> Tensor:
        """Of two broadcasts, summed over steps. The sequences hold zeros where no step was taken."""
        factors, extents = [], self._extents
        for factor in node.args:
            sequence = sequences[factor.base].flatten(2) if sequences[factor.base].dim() > 2 else sequences[factor.base]
            sequence = sequence.contiguous()
            view = factor.params
            shape, strides, offset = extents.shape(view.shape), extents.shape(view.strides), extents(view.offset)
            factors.append(
                sequence.as_strided((*sequence.shape[:2], *shape), (*sequence.stride()[:2], *strides), offset)
            )
        axes = len(node.shape)
        piece, time, row = range(axes, axes + 3)
        product = contraction(node.args, [[piece, time, row]] * 2, [piece, row, *range(axes)])
        growth = extents(node.size) / sum(extents(factor.base.size) for factor in node.args)
        return in_pieces(product, factors[0], factors[1], growth)
