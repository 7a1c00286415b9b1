"""For the staged backend: the pointwise work between two of torch's ops in a step, as one kernel."""

import array
import itertools
from collections.abc import Callable, Collection, Sequence

import torch

from anyrnn._codegen.cpu import jit, memory, threads
from anyrnn._codegen.cpu.arguments import Arguments, address_of
from anyrnn._codegen.cpu.frame import Frame, scratch_layout
from anyrnn._codegen.cpu.kernel import emit_tasks
from anyrnn._codegen.cpu.pointwise import SUPPORT
from anyrnn._codegen.cpu.schedule import Region, Schedule
from anyrnn._codegen.cpu.stages import emit_stage
from anyrnn._codegen.cpu.target import host
from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.ops import READ_DENSELY
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.sizes import Extents

# Fewer ops than this do not repay a launch, and fewer elements do not repay another thread.
MIN_OPS = 3
WORK_PER_WORKER = 1 << 15

Part = Callable[[Values, int, Extents], object]


def with_stretches(nodes: Sequence[Node], needed: Collection[Node]) -> Part:
    """Does what an `Evaluator` would, for fixed sizes."""
    computed = [node for node in nodes if node.op not in ("view", "const")]
    fusable = {node for node in computed if node.op not in (*READ_DENSELY, "checked") and SUPPORT.has_kernel(node)}
    # Even turns are a kernel's, and odd ones torch's.
    turns: dict[Node, int] = {}
    for node in computed:
        turn = max((turns.get(arg.base, 0) for arg in node.args), default=0)
        turns[node] = turn + (turn % 2 != (node not in fusable))
    groups = [list(group) for _, group in itertools.groupby(sorted(computed, key=turns.__getitem__), turns.get)]
    own, parts = set(nodes), list[Part]()

    def completing(roots: Collection[Node], group: Collection[Node]) -> tuple[list[Node], list[Node]]:
        """What it reads and what it runs, views included."""
        given = {arg for node in nodes for arg in node.args if arg not in own}.union(computed).difference(group)
        found = ancestors(roots, given)
        return [node for node in found if node in given], [node for node in found if node not in given]

    for position, group in enumerate(groups):
        later = {arg.base for other in groups[position + 1 :] for node in other for arg in node.args}
        gives = [node for node in group if node in later or any(node is wanted.base for wanted in needed)]
        reads, run = completing(gives, group)
        fused = group[0] in fusable and len(group) >= MIN_OPS
        parts.append(_Stretch(reads, run, gives) if fused else Evaluator(run, memory.CPU, gives))
    if last := [node for node in needed if node in own and node not in turns]:
        parts.append(Evaluator(completing(last, ())[1], memory.CPU, last))

    def step(values: Values, rows: int, extents: Extents) -> None:
        for part in parts:
            part(values, rows, extents)

    return step


class _Stretch:
    def __init__(self, reads: list[Node], nodes: list[Node], gives: list[Node]) -> None:
        rows = [node for node in reads if node.kind is Kind.ROW]
        sweep = Sweep(False, [], {}, {}, {}, [], {}, [], [], nodes, [], [], constants=rows)
        schedule = Schedule(sweep, host().lanes, placed=gives)
        module, job = emit_tasks(schedule, {"stretch": _emit})
        self._code = jit.load(module, host())
        self._task = threads.Task(self._code.addresses["stretch"])
        layout = scratch_layout(schedule, 1, 1, unit=1)
        self._scratch_bytes, self._work = layout["scratch_bytes"], sum(node.size for node in nodes if node.op != "view")
        base = Arguments(job.places, array.array("q", bytes(8 * (job.size + 1))))
        base.update(layout)
        self._job, self._launch = base.job, [job.places[key] for key in ("rows", "workers", "scratch")]
        by_row = [(node, job.places.get((Region.ROW, at), -1)) for at, node in enumerate(rows + gives)]
        self._reads = by_row[: len(rows)] + [(key, at) for key, at in job.places.items() if isinstance(key, Node)]
        self._gives = by_row[len(rows) :]

    def __call__(self, values: Values, rows: int, _: Extents) -> None:
        """This runs at every step, so it does without `Arguments`."""
        job, alive = self._job[:], list[torch.Tensor]()
        for node, place in self._reads:
            job[place] = address_of(values[node], node, rows if node.kind is Kind.ROW else 1, alive)
        for node, place in self._gives:
            values[node] = tensor = torch.empty((rows, *node.shape), dtype=node.dtype, device=memory.CPU)
            job[place] = tensor.data_ptr()
        workers = min(wanted, rows, threads.available()) if (wanted := rows * self._work // WORK_PER_WORKER) > 1 else 1
        rows_at, workers_at, scratch_at = self._launch
        with memory.Scratch(workers * self._scratch_bytes) as job[scratch_at]:
            job[rows_at], job[workers_at] = rows, workers
            self._task(workers, job.buffer_info()[0])


def _emit(frame: Frame) -> None:
    first, end = frame.share(frame.job.number("rows"))
    with frame.code.loop(end, first) as row:
        frame.scratch("block_rows")[0] = row
        emit_stage(frame, "loop", 0, frame.code.value(1))
