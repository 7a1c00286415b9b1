"""Runs a program whose state is cut into slices: its stages one after another, each over all steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._batch.layout import Layout
from anyrnn._batch.operands import Operands
from anyrnn._batch.tokens import blocks_of
from anyrnn._codegen.backend import Gradients, Sums, Tape, Upstream, Weights
from anyrnn._codegen.cpu import memory, threads
from anyrnn._codegen.cpu.lanes.launch import Ends, LaneKernel
from anyrnn._codegen.cpu.lanes.tile import choose_sizes, may_contract
from anyrnn._codegen.cpu.pointwise import SUPPORT
from anyrnn._codegen.cpu.runner import CpuRunner
from anyrnn._codegen.cpu.target import host
from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.hoist import Stage
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.pipeline import Part, Pipeline, Stages, is_sequence
from anyrnn._compiler.program import Program
from anyrnn._compiler.slices import Sliced
from anyrnn._compiler.underflow import may_flush
from anyrnn._core.errors import NotFusable
from anyrnn._core.specs import RowSpec

# Of the widest value in a block of tokens that torch works on.
BLOCK_ELEMENTS = 1 << 19


class _Shared:
    """What the stages of a sweep need from the weights alone."""

    def __init__(self, stages: Stages, sweep: Sweep) -> None:
        used = [*stages.reads(), *stages.finish.gives, *(arg for node in stages.finish.nodes for arg in node.args)]
        nodes = ancestors(node for node in used if node.kind is Kind.SHARED)
        self._weights = [node for node in nodes if node.op == "input"]
        self._evaluate = Evaluator([node for node in nodes if node.op != "input"], memory.CPU)
        self.finish = Evaluator(stages.finish.nodes, memory.CPU)
        self.sequences = [node for node in (*stages.reads(), *sweep.outputs.values()) if is_sequence(node)]
        self.last_read = {node: part for part in stages.parts for node in part.reads}

    def __call__(self, weights: Weights, roles: dict[str, Any]) -> Values:
        values = self._evaluate({node: weights[node.params].reshape(node.shape) for node in self._weights})
        return values | {node: roles[node.params[0]][node.params[1]] for node in self.sequences}


class PipelineRunner:
    name = "fused"
    free_tokens = 0

    def __init__(self, program: Program) -> None:
        """Raises `NotFusable` if its state has no slices, or if they would not repay."""
        if program.has_extents or any(draw.node.kind is Kind.SHARED for draw in program.step.noise):
            raise NotFusable("the length of its context changes, or all rows share its noise")
        self._interface, self._target, self._forward = program.interface, host(), program.forward
        self.pipeline = pipeline = Pipeline(program.step, program.forward, program.backward(), SUPPORT.has_kernel)
        self._stages: dict[Sweep, tuple[Stages, _Shared]] = {}
        self._compiled: dict[Part, Any] = {}
        self._first = {part.group.positions[0]: part for part in pipeline.forward.parts if part.group}
        parts = [*self.stages(program.forward).parts, *self.stages(program.backward()).parts]
        self._backward = self.stages(program.backward())
        for part in pipeline.forward.parts:
            self.compiled(part, program.forward)
        passed = [
            node for part in parts for node in (part.work.nodes if isinstance(part.work, Stage) else []) + part.gives
        ]
        self._token_bytes = sum(node.nbytes for node in passed if node.kind is Kind.ROW and node.op != "view")

    def stages(self, sweep: Sweep) -> Stages:
        if sweep not in self._stages:
            stages = self.pipeline.backward(sweep) if sweep.backward else self.pipeline.forward
            for part in stages.parts:
                if isinstance(part.work, Sweep):
                    SUPPORT.require(part.work)
                if any(node.dtype is torch.float64 and node.kind is Kind.ROW for node in part.reads + part.gives):
                    raise NotFusable("it computes in float64")
            self._stages.setdefault(sweep, (stages, _Shared(stages, sweep)))
        return self._stages[sweep][0]

    def can_run(self, sweep: Sweep) -> bool:
        try:
            self.stages(sweep)
        except NotFusable:
            return False
        return True

    def compiled(self, part: Part, sweep: Sweep) -> Any:
        if part not in self._compiled:
            work, first = part.work, self._first.get(part.group.positions[0], part) if part.group else part
            if isinstance(work, Sliced):
                if first is part:
                    sizes = choose_sizes(work, self._target.lanes, may_contract(work, self._backward_of(part)))
                else:
                    sizes = self._compiled[first].tile.vectors, self._compiled[first].tile.chunk
                made: Any = LaneKernel(work, *sizes, self._target, sweep.backward, may_flush(sweep))
            elif isinstance(work, Stage):
                made = Evaluator(work.nodes, memory.CPU, work.gives)
            elif sweep.backward:
                made = self._compiled[first]
            else:
                state = tuple(self._interface.state[at] for at in _positions(part))
                made = CpuRunner(work, work, self._interface._replace(state=state))
            self._compiled.setdefault(part, made)
        return self._compiled[part]

    def _lane_kernels(self) -> list[LaneKernel]:
        return [self._compiled[part] for part in self.pipeline.forward.parts if isinstance(part.work, Sliced)]

    def _backward_of(self, forward: Part) -> Sliced | None:
        for part in self._backward.parts:
            if isinstance(part.work, Sliced) and _positions(part)[0] == _positions(forward)[0]:
                return part.work
        return None

    def code(self, sweep: Sweep) -> str:
        kernels = []
        for part in self.stages(sweep).parts:
            compiled = self.compiled(part, sweep)
            if isinstance(part.work, (Sweep, Sliced)):
                kernels.append(compiled.kernel(part.work) if isinstance(part.work, Sweep) else compiled)
        return "\n".join(str(kernel.module) for kernel in kernels)

    @property
    def kept_bytes(self) -> int:
        """For each token."""
        checkpoints = sum(-(-kernel.band_bytes // (kernel.tile.chunk * kernel.band)) for kernel in self._lane_kernels())
        return checkpoints + sum(node.nbytes for node in self.pipeline.saved)

    def tape_costs(self) -> tuple[int, int]:
        """A band may have a single row. Each worker may have a copy of what the slices add up."""
        sliced = [
            part.work for part in self.pipeline.forward.parts + self._backward.parts if isinstance(part.work, Sliced)
        ]
        partial = sum(port.base.nbytes for work in sliced for _, port in work.outputs if port.partial)
        copies = partial * workers if (workers := threads.available()) > 1 else 0
        kept = sum(kernel.band_bytes // kernel.tile.chunk + 1 for kernel in self._lane_kernels())
        return kept + copies + self._token_bytes + 16 * len(self.pipeline.groups), 0

    @property
    def row_bytes(self) -> int:
        """A checkpoint for what is left of a chunk, and the tiles that are being worked on."""
        return 2 * sum(kernel.band_bytes for kernel in self._lane_kernels())

    def forward(
        self, layout: Layout, weights: Weights, operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        sweep, saved = self._forward, self.pipeline.saved if tape else []
        wanted = dict(enumerate(outputs))
        call = _Call(self, sweep, layout, weights, operands, operands.by_role(), wanted, saved)
        final: dict[int, Tensor] = {}
        kept: list[Tensor] = []
        plans: dict[int, tuple[int, Any]] = {}
        for part, compiled, results in call.parts():
            positions, own = _positions(part), tape and Tape()
            if isinstance(compiled, CpuRunner):
                given = call.operands_of(part)
                sequences = [results[node] for node in part.gives] if results else []
                final.update(zip(positions, compiled.forward(layout, weights, given, sequences, own)))
            else:
                final |= {at: self._interface.state[at].empty(layout.rows) for at in positions}
                if own:
                    own.tensors = [memory.allocate(compiled.tape_bytes(layout))]
                ends = Ends(dict(enumerate(operands.state)), final, dict(enumerate(operands.initial)), {})
                compiled.launch(layout, call.values, ends, results, own.tensors[0] if own else None)
            if own:
                plans[positions[0]] = len(kept), own.plan
                kept += own.tensors
        if tape:
            tape.tensors, tape.plan = kept + [call.values[node] for node in saved], plans
        return [final[at] for at in sorted(final)]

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
        interface, sequences = self._interface, len(self._interface.sequences)
        context = {
            at: layout.new_sequence(*interface.context[at - sequences]) for at in sweep.outputs if at >= sequences
        }
        call = _Call(
            self, sweep, layout, weights, operands, operands.by_role(upstream.outputs), input_grads | context, ()
        )
        call.values.update(zip(self.pipeline.saved, tape.tensors[len(tape.plan) :]))
        found = Gradients({}, {}, {})
        for part, compiled, results in call.parts():
            positions = _positions(part)
            own_tape = Tape()  # the flags have none
            if positions[0] in tape.plan:
                at, plan = tape.plan[positions[0]]
                own_tape = Tape([tape.tensors[at]], plan)
            if isinstance(part.work, Sweep):
                given = Upstream([], [upstream.state[position] for position in positions])
                written = {position: results[node] for position, node in part.work.outputs.items()}
                own = compiled.backward(part.work, layout, own_tape, weights, call.operands_of(part), given, written)
                call.values.update({node: own.weights[position] for position, node in part.work.weight_grads.items()})
                found.state |= {positions[position]: grad for position, grad in own.state.items()}
                found.initial |= {positions[position]: grad for position, grad in own.initial.items()}
                continue
            carried = {position: sweep.carry[position][0] for position in positions if position in sweep.carry}
            found.state |= {position: _spec(node).empty(layout.rows) for position, node in carried.items()}
            initial = dict(enumerate(operands.initial))
            wanted = [position for position in carried if position in initial and initial[position].requires_grad]
            totals = {
                position: interface.state[position]._replace(dtype=torch.float64).zeros(layout.rows)
                for position in wanted
            }
            ends = Ends(dict(enumerate(upstream.state)), found.state, initial, totals)
            call.values.update(compiled.launch(layout, call.values, ends, results, next(iter(own_tape.tensors), None)))
            found.initial |= {position: total.float() for position, total in totals.items()}
        self._stages[sweep][1].finish(call.values)
        found.weights = {position: call.values[node] for position, node in sweep.weight_grads.items()}
        found.constants = {position: sequence.sum(0) for position, sequence in context.items()}
        return found


def _positions(part: Part) -> tuple[int, ...]:
    assert part.group is not None
    return part.group.positions


def _spec(node: Node) -> RowSpec:
    return RowSpec(node.shape, node.dtype, memory.CPU)


class _Call:
    """The sequences of one sweep. Each is freed once the last stage has read it."""

    def __init__(
        self,
        runner: PipelineRunner,
        sweep: Sweep,
        layout: Layout,
        weights: Weights,
        operands: Operands,
        roles: dict[str, Any],
        outputs: dict[int, Tensor],
        saved: Sequence[Node],
    ) -> None:
        self._runner, self._sweep, self._layout, self._operands = runner, sweep, layout, operands
        self._stages, self._shared = runner.stages(sweep), runner._stages[sweep][1]
        self.values = self._shared(weights, roles)
        self._outputs = [(sweep.outputs[at], sequence) for at, sequence in outputs.items()]
        self._lasting = {*saved, *(node for node, _ in self._outputs)}
        # The caller may write to its own results.
        self._direct = {node: sequence for node, sequence in self._outputs if node not in saved}

    def parts(self) -> Any:
        """Runs torch's stages, and gives each of the others with the sequences that it is to fill."""
        for part in self._stages.parts:
            rows = [node for node in part.gives if node.kind is Kind.ROW]
            if not any(node in self._lasting or node in self._shared.last_read for node in rows):
                rows = []
            results = {
                node: self._direct[node] if node in self._direct else memory.new_sequence(self._layout, _spec(node))
                for node in rows
            }
            compiled = self._runner.compiled(part, self._sweep)
            if isinstance(part.work, Stage):
                self._by_torch(part, compiled, results)
            else:
                yield part, compiled, results
            self.values.update(results)
            for node in part.reads:
                if self._shared.last_read[node] is part and node.kind is Kind.ROW and node not in self._lasting:
                    del self.values[node]
        for node, sequence in self._outputs:
            if self.values[node] is not sequence:
                for block in blocks_of(self._layout, BLOCK_ELEMENTS, memory.CPU):
                    block.write(sequence, block.read(self.values[node]))

    def _by_torch(self, part: Part, evaluate: Evaluator, results: Values) -> None:
        assert isinstance(part.work, Stage)
        widest = max(node.size for node in part.reads + part.work.nodes if node.kind is Kind.ROW)
        sums, summed = Sums(), [node for node in part.gives if node.kind is Kind.SUMMED]
        for block in blocks_of(self._layout, max(BLOCK_ELEMENTS // widest, 1), memory.CPU) if results or summed else ():
            values = {node: self.values[node] for node in part.reads}
            for node in part.reads:
                if node.kind is Kind.ROW:
                    values[node] = block.read(values[node]).reshape(block.size, *node.shape)
            evaluate(values, block.size)
            for node, sequence in results.items():
                block.write(sequence, values[node])
            for node in summed:
                sums.add(node, values[node])
        self.values.update({node: sums[node] if node in sums else _spec(node).zeros() for node in summed})

    def operands_of(self, part: Part) -> Operands:
        """For the ordinary kernel."""
        whole, positions = self._operands, _positions(part)
        state, initial = ([leaves[at] for at in positions] if leaves else [] for leaves in (whole.state, whole.initial))
        return Operands([], state, initial, computed={"hoisted": [self.values[node] for node in part.reads]})
