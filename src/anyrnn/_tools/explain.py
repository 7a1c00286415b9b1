"""`explain`: how a call would run, and why."""

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any

from anyrnn._cell.function import name_of
from anyrnn._codegen.cpu.pipeline import PipelineRunner
from anyrnn._codegen.cpu.runner import CpuRunner
from anyrnn._codegen.triton.runner import TritonRunner
from anyrnn._compiler.hoist import Hoisted
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.slices import Sliced
from anyrnn._run.adapters import first_and_rest
from anyrnn._run.arguments import read_call
from anyrnn._run.bound_cell import Cell
from anyrnn._run.reference import run_reference
from anyrnn._run.route import choose
from anyrnn._watch.probe import check_fit
from anyrnn._watch.record import Recording
from anyrnn._watch.sandbox import Sandbox, recorded
from anyrnn._watch.scope import Irreversible

_TITLES = {
    "once": "once, from the weights alone",
    "per_row": "once for each row, from its context",
    "ahead": "by torch, before the kernel",
    "before": "before the loop, many steps at once",
    "loop": "in the loop",
    "after": "after the loop, many steps at once",
    "behind": "by torch, after the kernel",
    "summed": "once for each row, from the sums over its steps",
    "finish": "once, from the sums over all steps",
}


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it for the whole report."""

    cell: str
    backend: str  # "fused", "triton", "staged" or "reference"
    reason: str | None  # why it is not kernels
    stages: dict[str, list[str]] = field(default_factory=dict)
    bytes_per_step: int | None = None  # kept for backward, for each step that a row takes
    code: str = ""  # the kernels, as LLVM IR or Triton source

    def __repr__(self) -> str:
        lines = [f"{self.cell}: backend {self.backend}" + (f", because {self.reason}" if self.reason else "")]
        if self.bytes_per_step is not None:
            lines.append(f"kept for backward: {self.bytes_per_step} bytes per step of each row")
        for title, stage in self.stages.items():
            lines += ["", f"{title}:", *(f"  {line}" for line in stage)]
        if self.code:
            language = "Triton" if self.backend == "triton" else "LLVM IR"
            lines += ["", f"generated code: {self.code.count(chr(10))} lines of {language}, in .code"]
        return "\n".join(lines)


def explain(cell: Cell, x: Any, state: Any = None, **options: Any) -> Explanation:
    """Says how `scan(cell, x, state, **options)` would run, without running it.

    >>> import torch, anyrnn
    >>> report = anyrnn.explain(torch.nn.GRUCell(4, 16), torch.randn(10, 3, 4))
    >>> report.backend, report.reason
    ('fused', None)
    """
    call = read_call(cell, x, state, **options)
    route = choose(call, backend := options.get("backend", "auto"))
    if route.peels:
        first, rest = first_and_rest(call)
        with Sandbox(call.cell) as sandbox:
            with recorded(Recording(), sandbox.snapshot), sandbox.snapshot.learning():
                state = run_reference(first.cell, first.form, first.operands, first.layout).state
            route = choose(rest(state), backend)
    call, reason, executor, capture, record, *_ = route
    name = name_of(call.cell)
    if executor is None or capture is None or record is None:
        with contextlib.suppress(Irreversible):
            check_fit(call.cell, call.form, call.operands, call.layout)
        return Explanation(name, "reference", reason)
    program, core = executor.program, executor.core
    sweeps = [program.forward, program.backward()] if program.interface.differentiable else [program.forward]
    hoisted = [executor.hoisted.parts(sweep) if executor.hoisted else None for sweep in sweeps]
    cores, kept, code = list(map(executor.core_of, sweeps)), sum(node.nbytes for node in program.tape), ""
    if isinstance(core, CpuRunner):
        kernels = [core.kernel(sweep) for sweep in cores]
        code, cores = "\n".join(str(kernel.module) for kernel in kernels), [kernel.schedule.sweep for kernel in kernels]
        kept = kernels[0].tape_bytes_per_token + sum(node.nbytes for node in program.tape if node not in cores[0].tape)
    if isinstance(core, PipelineRunner):
        code, kept = "\n".join(map(core.code, sweeps)), core.kept_bytes * program.interface.differentiable
    if isinstance(core, TritonRunner):
        plans = list(map(core.plan, cores))
        code = "\n\n".join(kernel.text for plan in plans for kernel in plan.kernels)
        cores = [plan.sweep for plan in plans]
    if program.interface.differentiable:
        kept += sum(draw.node.nbytes for draw in program.step.noise if draw.node.kind is Kind.ROW)
    form, kept = call.form, capture.extents(kept)
    weights = record.weight_names(call.cell)
    weights += ["a number that changes"] * (max(program.interface.weights, default=0) + 1 - len(weights))
    names = {"weights": weights, "inputs": form.input_names(), "state": form.state_names()}
    names["noise"] = ["noise"] * len(program.step.noise)
    parts = [_stages(*sweep, names) for sweep in zip(sweeps, cores, hoisted)]
    if isinstance(core, PipelineRunner):
        parts = [_in_slices(core, sweep, part) for sweep, part in zip(sweeps, parts)]
    stages = {title: lines for part in parts for title, lines in part.items() if lines}
    return Explanation(name, core.name, reason, stages, kept, code)


def _stages(sweep: Sweep, core: Sweep, hoisted: Hoisted | None, names: dict[str, list[str]]) -> dict[str, list[str]]:
    def line(node: Node) -> str:
        role, position = node.params if node.op == "input" else ("", 0)
        note = names[role][position] if role in names else "" if role else os.path.basename(node.source)
        kept = "kept" if node in sweep.tape and not sweep.backward else ""
        notes = ", ".join(filter(None, [note, kept]))
        return f"{node!r:<72}  # {notes}" if notes else repr(node)

    direction = "backward" if sweep.backward else "forward"
    given = [*sweep.weights, *sweep.inputs, *(entering for entering, _ in sweep.carry.values())]
    stages = {f"{direction}, given": list(map(line, given))}
    parts = core.stages()
    if hoisted:
        parts["once"] = [
            node for node in sorted({*core.once, *hoisted.shared}, key=lambda n: n.index) if node.op != "input"
        ]
        parts.update(
            {name: getattr(hoisted, name).nodes for name in ("per_row", "ahead", "behind", "summed", "finish")}
        )
    stages.update({f"{direction}, {title}": list(map(line, parts.get(name, ()))) for name, title in _TITLES.items()})
    leaving = {position: node for position, (_, node) in sweep.carry.items()}
    results = {"state": leaving, "inputs": sweep.outputs, "weights": sweep.weight_grads}
    if hoisted:
        results.update(inputs=sweep.outputs | hoisted.context_grads, weights=hoisted.weight_grads)
    stages[f"{direction}, results"] = [
        f"v{node.index}: {_result_name(sweep, role, position, names)}"
        for role, nodes in results.items()
        for position, node in nodes.items()
    ]
    return stages


def _in_slices(core: PipelineRunner, sweep: Sweep, whole: dict[str, list[str]]) -> dict[str, list[str]]:
    """The nodes of a sliced stage are its own, and have the shapes of one slice."""
    direction, (given, *_, results) = "backward" if sweep.backward else "forward", whole.items()
    stages = dict([given])
    for number, part in enumerate(core.stages(sweep).parts, 1):
        if isinstance(work := part.work, Sliced):
            how = f"in slices, along axes of {list(work.sizes)}" if work.sizes else "with rows in the lanes of a vector"
            nodes = ancestors(work.results())
        elif isinstance(work, Sweep):
            how, nodes = "in a loop over whole rows", work.before + work.loop + work.after
        else:
            how, nodes = "by torch, many steps at once", work.nodes
        stages[f"{direction}, stage {number}, {how}"] = list(map(repr, nodes))
    return stages | dict([results])


def _result_name(sweep: Sweep, role: str, position: int, names: dict[str, list[str]]) -> str:
    if role == "state" and position >= len(names[role]):
        return f"whether {names[role][position - len(names[role])]} has a gradient"
    if sweep.backward:
        return f"gradient of {names[role][position]}"
    return f"next {names[role][position]}" if role == "state" else f"output {position}"
