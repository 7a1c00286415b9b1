"""Runs a captured cell as generated kernels."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from anyrnn._backends.cpu import threads
from anyrnn._backends.cpu.launch import Arguments, Kernel, allocate, work_per_token
from anyrnn._backends.cpu.plan import Plan, make_plan
from anyrnn._backends.cpu.pointwise import has_kernel
from anyrnn._backends.cpu.schedule import Region
from anyrnn._backends.cpu.target import host
from anyrnn._backends.runner import Gradients, Tape
from anyrnn._capture.capture import Capture
from anyrnn._compiler.ir import Kind, ancestors
from anyrnn._compiler.partition import Sweep
from anyrnn._errors import NotFusable, dtype_name
from anyrnn._layout import Grid

# Less forward work than this, in multiply-adds, is done before another thread has woken.
WORK_PER_WORKER = 400_000
# Of all the values that a step computes for one row.
MAX_ROW_BYTES = 4 << 20


class CpuRunner:
    name = "fused"

    def __init__(self, capture: Capture) -> None:
        self._program, self._signature, self._output_slots = (
            capture.program,
            capture.signature,
            capture.output_slots,
        )
        _require_kernels(capture)
        self._target = host()
        self._kernels: dict[Sweep, Kernel] = {}
        self._tokens_per_worker = -(-WORK_PER_WORKER // work_per_token(self._program.forward))
        with torch.inference_mode(False):
            self._zeros = torch.zeros(
                max(node.nbytes for node in self._program.step.state), dtype=torch.uint8, device="cpu"
            )
        self.kernel(self._program.forward)

    def kernel(self, sweep: Sweep) -> Kernel:
        if sweep not in self._kernels:
            self._kernels.setdefault(sweep, Kernel(sweep, self._target, self._signature.differentiable))
        return self._kernels[sweep]

    def drawback(self, grid: Grid) -> str | None:
        """Why torch's own products would be faster for this call."""
        return None

    def forward(
        self,
        grid: Grid,
        weights: dict[int, Tensor],
        inputs: list[Tensor],
        state: list[Tensor],
        initial: list[Tensor],
    ) -> tuple[list[Tensor], list[Tensor], Tape]:
        sweep = self._program.forward
        kernel = self.kernel(sweep)
        plan = make_plan(grid, threads.available(), self._tokens_per_worker)
        outputs = [grid.new_sequence(*slot) for slot in self._output_slots]
        final = [slot.empty(grid.rows) for slot in self._signature.state]
        arguments = self._arguments(
            sweep,
            grid,
            {"inputs": inputs},
            dict(enumerate(outputs)),
            state,
            dict(enumerate(final)),
            dict(enumerate(initial)),
        )
        marks = grid.marks()
        arguments.values.update(marks=0 if marks is None else marks.ctypes.data, reverse=int(grid.reverse))
        tape = []
        if self._signature.differentiable:
            tape = [allocate(kernel.tape_layout(plan, grid.rows)[2])]
            _add_tape(arguments, kernel, plan, grid, tape[0])
        kernel.launch(arguments, plan, weights)
        return outputs, final, Tape(tape, plan)

    def backward(
        self,
        sweep: Sweep,
        grid: Grid,
        tape: Tape,
        weights: dict[int, Tensor],
        inputs: list[Tensor],
        output_grads: list[Tensor | None],
        final_grads: list[Tensor | None],
    ) -> Gradients:
        kernel = self.kernel(sweep)
        input_grads = {
            position: grid.new_sequence(*self._signature.inputs[position]) for position in sweep.outputs
        }
        state_grads, initial_grads = (
            {position: self._signature.state[position].empty(grid.rows) for position in sweep.carry}
            for _ in range(2)
        )
        sequences = {"inputs": inputs, "output_grads": output_grads}
        arguments = self._arguments(
            sweep, grid, sequences, input_grads, final_grads, state_grads, initial_grads
        )
        _add_tape(arguments, kernel, tape.plan, grid, tape.tensors[0])
        return Gradients(
            kernel.launch(arguments, tape.plan, weights), input_grads, state_grads, initial_grads
        )

    def _arguments(
        self,
        sweep: Sweep,
        grid: Grid,
        sequences: Mapping[str, Sequence[Tensor | None]],
        results: dict[int, Tensor],
        first_carry: Sequence[Tensor | None],
        last_carry: dict[int, Tensor],
        initial: dict[int, Tensor],
    ) -> Arguments:
        arguments = Arguments()
        for node in sweep.inputs:
            role, position = node.params
            sequence = sequences[role][position]
            assert sequence is not None
            arguments.rows(role, position, sequence, (grid.steps, grid.rows), node)
        for position, node in sweep.outputs.items():
            arguments.rows("results", position, results[position], (grid.steps, grid.rows), node)
        for position, (node, _) in sweep.carry.items():
            tensors = first_carry[position], last_carry[position], initial.get(position)
            for role, tensor in zip(("first_carry", "last_carry", "initial"), tensors):
                if tensor is None:
                    arguments.same_rows(role, position, self._zeros.data_ptr())
                else:
                    arguments.rows(role, position, tensor, (grid.rows,), node)
        return arguments


def _add_tape(arguments: Arguments, kernel: Kernel, plan: Plan, grid: Grid, tape: Tensor) -> None:
    capacity, records, size = kernel.tape_layout(plan, grid.rows)
    arguments.whole("tape", tape, size, torch.uint8)
    values = arguments.values
    values["capacity", Region.TAPE] = capacity
    values["records"] = values["tape"] + records
    values["end_records"] = values["records"] + 8 * plan.tokens


def _require_kernels(capture: Capture) -> None:
    signature = capture.signature
    if (device := signature.inputs[0].device).type != "cpu":
        raise NotFusable(f"its tensors are on {device}, and there are kernels only for the CPU")
    step = capture.program.step
    nodes = [
        node
        for node in ancestors(step.results() + step.state)
        if node.kind is Kind.ROW or node.op in ("outer", "total")
    ]
    for node in nodes:
        if any(value.dtype is torch.float64 for value in (node, *node.args)):
            raise NotFusable("it computes in float64, and kernels compute in float32")
        if not has_kernel(node):
            raise NotFusable(
                f"{node.op} at {node.source} has no kernel for {dtype_name(node.args[-1].dtype)}"
            )
    if sum(node.nbytes for node in nodes if node.kind is Kind.ROW and node.op != "view") > MAX_ROW_BYTES:
        raise NotFusable(f"a step computes more than {MAX_ROW_BYTES >> 20} MB for each row")
