"""Decides how every call runs: on kernels, on the staged backend, in the reference loop, or in torch's own layer.

All thresholds are here. They lie beyond the break-even points that the benchmarks show.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from anyrnn._batch.layout import Grid, Layout
from anyrnn._batch.operands import KEYED_ROWS, Operands
from anyrnn._cell.function import name_of
from anyrnn._cell.stock import is_stock
from anyrnn._codegen.cpu import threads
from anyrnn._codegen.cpu.launch import work_per_token
from anyrnn._codegen.cpu.pipeline import PipelineRunner
from anyrnn._codegen.cpu.runner import CpuRunner
from anyrnn._codegen.triton.runner import why_no_triton
from anyrnn._compiler.ops import FUNCTIONS
from anyrnn._compiler.program import Program
from anyrnn._compiler.sizes import FIXED, Extents
from anyrnn._core.devices import CPU
from anyrnn._core.errors import NotFusable
from anyrnn._core.modes import is_trial, suspended_transforms, transforms
from anyrnn._run import adapters
from anyrnn._run.adapters import Adapted, Finish
from anyrnn._run.arguments import KERNELS_ONLY, Call
from anyrnn._run.executor import Executor, bind
from anyrnn._run.lookup import Unwatchable, look_up, with_idle_weights
from anyrnn._run.verify import find_fault
from anyrnn._torch import in_forward_mode, in_transform, missing
from anyrnn._trace.cache import CALLS_PER_RETRACE, notes_on
from anyrnn._trace.capture import Capture
from anyrnn._trace.trace import TAKES_COMPLEX
from anyrnn._watch.attributes import Attribute, shapes_of
from anyrnn._watch.decode import AsRecorded
from anyrnn._watch.derived import with_weights_derived
from anyrnn._watch.observe import AsCalled
from anyrnn._watch.probe import check_fit
from anyrnn._watch.scope import Irreversible
from anyrnn._watch.stand_ins import StandIns
from anyrnn._watch.watch import Record

OTHER_BRANCH = "a check on its data does not go the same way at every step and in every row"
ONE_STEP = "the call has one step, which is over as soon as it has been watched"
LOOP_IS_FASTER = "it has no kernels, and the staged backend would compute its largest values twice"

# A launch at every step costs about what so many ops do in the loop.
MIN_OPS_FOR_STEPWISE = 30
# To run an op in a loop costs about what so many multiply-adds do.
WORK_PER_OP = 400_000
# To make a scan of a loop costs about what so many of its steps do, and so many ops more.
OVERHEAD_STEPS, OVERHEAD_OPS = 6, 400
# Of the elements of a step that the staged backend may pass through a function twice.
MAX_RECOMPUTED = 1 << 14
# A call within both of these, on more bytes of matrices than the third, reads them in place through torch.
SHORT_STEPS, SHORT_TOKENS, WIDE_BYTES = 2, 8, 4 << 20
# Beyond so many multiply-adds, a block of steps is faster with its products hoisted than straight on a state table.
MAX_SERVED_WORK = 8_000_000
# A served block reads its context at every step, and so must not have more of it in a row, or more steps, than this.
MAX_SERVED_CONTEXT_BYTES, MAX_SERVED_CONTEXT_STEPS = 1024, 32


class Route(NamedTuple):
    call: Call  # the one to run, which may hold a copy of the cell
    reason: str | None  # why it is not generated kernels
    executor: Executor | None = None  # None for the reference loop, and so are the rest
    capture: Capture | None = None
    record: Record | None = None
    weights: Sequence[Tensor] = ()
    called: AsCalled | AsRecorded | None = None  # where there will be a backward
    is_fault: bool = False  # the reason is that kernels failed their check
    finish: Finish | None = None  # gives the results of `original`, which `call` has been adapted from
    original: Call | None = None
    peels: bool = False  # the first step runs in the loop, and the rest gets a route of its own

    @property
    def is_slow(self) -> bool:
        is_loop = self.executor is None and not self.peels
        return (is_loop or self.is_fault) and self.reason not in (ONE_STEP, LOOP_IS_FASTER) and not is_trial()


def choose(call: Call, backend: str) -> Route:
    """`backend` may also be "staged", which is not public."""
    if backend == "reference":
        return Route(call, 'backend="reference" was asked for')
    if backend == "auto" and _is_one_step(call):
        return Route(call, ONE_STEP)
    try:
        if in_transform() and kernels_take_transforms() and isinstance(call.layout, Grid) and not call.layout.halts:
            return _under_transforms(call, backend)
        return _adapted(call, backend)
    except NotFusable as refusal:
        reason = str(refusal)
    if backend == "auto":
        return Route(call, reason)
    with contextlib.suppress(Irreversible):
        check_fit(call.cell, call.form, call.operands, call.layout)
    raise NotFusable(f'{name_of(call.cell)} cannot be fused, because {reason}. Use backend="auto" to run it anyway.')


def may_peel(call: Call) -> bool:
    grid = call.layout
    return isinstance(grid, Grid) and grid.steps > 1 and not (grid.halts or call.is_remainder or in_transform())


class _Rewrite(NamedTuple):
    """Which adapters a call gets."""

    on_real_parts: bool = False
    attributes: Sequence[Attribute] = ()
    as_one_row: bool = False


def _adapted(call: Call, backend: str) -> Route:
    """The call as it is if that fuses, and otherwise as adapters rewrite it."""
    notes, operands = notes_on(call.owner), call.operands
    if notes.pause and backend == "auto":
        notes.pause -= 1
        raise NotFusable(OTHER_BRANCH)
    if notes.first_differs and may_peel(call):
        return Route(call, None, peels=True)
    if notes.rewrite and (route := _as_last_time(call, backend, *notes.rewrite)):
        return route
    notes.rewrite = None

    rewrite = _Rewrite(any(leaf.is_complex() for leaf in operands.inputs + operands.state))
    while True:
        try:
            route = _rewritten(call, backend, rewrite) if any(rewrite) else _compiled(call, backend)
            break
        except NotFusable as why:
            if not rewrite.attributes and not rewrite.as_one_row:
                refusal = why.with_traceback(None)
            following = _next_rewrite(call, backend, rewrite, why)
        if following is None:
            record = refusal.record if isinstance(refusal, Unwatchable) else None
            if record and (record.first_differs or _begins_otherwise(call, record.attributes)) and may_peel(call):
                return Route(call, None, peels=True)
            raise refusal
        rewrite = following
    if any(rewrite):
        with contextlib.suppress(TypeError):  # a dict has no weak reference
            weak = [each._replace(owner=weakref.ref(each.owner)) for each in rewrite.attributes]
            notes.rewrite = rewrite._replace(attributes=weak), route.capture
    return route


def _next_rewrite(call: Call, backend: str, tried: _Rewrite, why: NotFusable) -> _Rewrite | None:
    notes = notes_on(call.owner)
    if str(why) == LOOP_IS_FASTER:
        return None
    if tried.as_one_row:
        notes.one_row_pause = CALLS_PER_RETRACE
        return None
    if isinstance(why, Unwatchable):
        attributes = () if tried.attributes else why.record.attributes
        return tried._replace(attributes=attributes) if attributes and not _begins_otherwise(call, attributes) else None
    if TAKES_COMPLEX in str(why) and not tried.on_real_parts:
        return tried._replace(on_real_parts=True)
    if notes.one_row_pause and backend == "auto":
        notes.one_row_pause -= 1
        return None
    return tried._replace(as_one_row=True) if _suits_one_row(call, backend) else None


def _begins_otherwise(call: Call, attributes: Sequence[Attribute]) -> bool:
    """One holds nothing like what a step leaves there. After a first step on fewer rows, that may not matter."""
    unlike = [each for each in attributes if shapes_of(each.leaves() or []) != each.shapes]
    # What follows from such an attribute will have a graph only from the next step on.
    is_gaining = any(each.is_read and each.gains_graph for each in attributes) and _are_several(attributes)
    return is_gaining or any(each.is_read or not call.is_remainder for each in unlike)


def _are_several(attributes: Sequence[Attribute]) -> bool:
    return sum(len(each.shapes) for each in attributes) > 1


def _suits_one_row(call: Call, backend: str) -> bool:
    """A single row would leave a GPU idle, and the number of keys changes from call to call."""
    grid = call.layout
    is_full = isinstance(grid, Grid) and all(grid.shape) and (grid.full or grid.counts().min() == grid.steps)
    on_cpu = (backend in ("auto", "fused") or call.form.is_exported) and call.operands.inputs[0].is_cpu
    return on_cpu and is_full and not call.keyed and not grid.halts


def _as_last_time(call: Call, backend: str, rewrite: _Rewrite, capture: Capture) -> Route | None:
    """This spares watching the step as it is. If the result is the same capture, nothing that matters has changed."""
    attributes = [each._replace(owner=each.owner()) for each in rewrite.attributes]
    graphs = [[leaf.requires_grad for leaf in each.leaves() or ()] for each in attributes]
    if _are_several(attributes) and any(
        each.is_read and each.has_graph != tuple(of) for each, of in zip(attributes, graphs)
    ):
        return None
    if _begins_otherwise(call, attributes) or (rewrite.as_one_row and not _suits_one_row(call, backend)):
        return None
    with contextlib.suppress(NotFusable):
        route = _rewritten(call, backend, rewrite._replace(attributes=attributes), may_trace=False)
        return route if route.capture and route.capture.program is capture.program else None
    return None


def _rewritten(
    call: Call, backend: str, rewrite: _Rewrite, may_trace: bool = True, record: Record | None = None
) -> Route:
    adapted, attributes = Adapted(with_idle_weights(call, None)), rewrite.attributes
    if rewrite.on_real_parts:
        adapted = adapters.on_real_parts(adapted)
    if attributes:
        if not adapters.may_carry(call, attributes, rewrite.as_one_row):
            raise NotFusable("its attributes cannot be carried")
        adapted = adapters.carrying(adapted, attributes)
    if rewrite.as_one_row:
        if may_trace and call.layout.rows == 2:  # a tensor of two rows passes for a pair
            with contextlib.suppress(Irreversible):
                check_fit(call.cell, call.form, call.operands, call.layout)
        adapted = adapters.as_one_row(adapted)
    adapted.call.may_trace, adapted.call.record = may_trace, record
    route = _compiled(adapted.call, backend)
    if rewrite.as_one_row and route.reason:
        raise NotFusable(route.reason)  # on the staged backend, one row has nothing over the loop
    if _share_memory(route.weights, [each.table[each.key] for each in attributes if each.in_place]):
        raise NotFusable("a tensor that it writes to has a second name")
    return route._replace(finish=adapted.finish, original=call)


def route_for_loop(call: Call, on_real_parts: bool, as_one_row: bool, record: Record | None) -> Route:
    """For `fuse`, which has the loop itself to go back to. Raises `NotFusable` where that is as fast."""
    route = _rewritten(call, "any", _Rewrite(on_real_parts, (), as_one_row), record=record)
    assert route.executor and route.capture and route.record
    executor, rows, ops = route.executor, route.call.layout.rows, len(route.record.log.ops)
    if executor.shared_noise or (as_one_row and executor.program.device != CPU):
        raise NotFusable("its rows are not independent")
    work = route.capture.extents(work_per_token(executor.program.forward)) * rows
    used = threads.available() if isinstance(executor.core, PipelineRunner) else min(rows, threads.available())
    share_lost = 1 / 4 if route.reason else 1 / used - 1 / torch.get_num_threads()
    if executor.program.device == CPU and work * share_lost > ops * WORK_PER_OP:
        raise NotFusable(route.reason or "its steps are large, and have fewer independent rows than there are threads")
    return route


def repays_a_scan(steps: int, ops: int) -> bool:
    """For a part of a loop."""
    return (steps - OVERHEAD_STEPS) * ops * (3 if torch.is_grad_enabled() else 1) > OVERHEAD_OPS


def _share_memory(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    addresses = {leaf.untyped_storage().data_ptr() for leaf in second}
    return bool(second) and any(leaf.untyped_storage().data_ptr() in addresses for leaf in first)


def _is_one_step(call: Call) -> bool:
    layout = call.layout
    if layout.shape[0] != 1 or not isinstance(layout, Grid) or not layout.full or call.guard or is_stock(call.cell):
        return False
    # A later call like it may be served by a kernel, and must get the same bits.
    return not call.may_be_served and (not call.keyed or layout.rows <= 4 * KEYED_ROWS)


def _compiled(call: Call, backend: str) -> Route:
    call, record, capture = look_up(call, backend)
    program, weights = capture.program, capture.weights(record)
    whole_rows = call.layout.halts or (call.may_be_served and _is_few_tokens(program, call.layout))
    executor, reason, is_fault = choose_executor(program, backend, call.layout, weights, capture.extents, whole_rows)
    if backend == "auto" and call.memory is None and _recomputes_too_much(executor, call.layout, capture.extents):
        raise NotFusable(LOOP_IS_FASTER)
    if call.layout.halts and not executor.can_halt():
        raise NotFusable(reason or "only a step that is all one CPU kernel can stop when its rows end")
    if executor.shared_noise and backend == "auto":
        _require_gain_from_stepwise(executor)
    called = AsCalled(call.cell, record) if program.interface.differentiable else None
    return Route(call, reason, executor, capture, record, weights, called, is_fault)


def kernels_take_transforms() -> bool:
    """They have first derivatives, in reverse mode."""
    levels = transforms()
    return levels.count("Vmap") + min(levels.count("Grad"), 1) == len(levels) and not in_forward_mode() and not missing


def _under_transforms(call: Call, backend: str) -> Route:
    """The step is watched on plain tensors that stand for the wrapped ones."""
    call = with_idle_weights(call, None)
    if not is_stock(call.cell) and (derived := with_weights_derived(call.cell)) is not None:
        call = dataclasses.replace(call, cell=derived, guard=None)
    stand_ins, given = StandIns(), call.operands
    with suspended_transforms():
        groups = given.sequences, given.constants, given.state, given.initial
        operands = Operands.of(*[list(map(stand_ins.of, group)) for group in groups])
        plain = dataclasses.replace(call, cell=stand_ins.cell(call.cell), operands=operands)
        try:
            route = _compiled(plain, backend)
        except NotFusable:
            if plain.cell is not call.cell:
                raise
            # It may read a wrapped tensor that its code was not yet known to name.
            route = _compiled(dataclasses.replace(plain, cell=stand_ins.cell(call.cell, always=True)), backend)
    if route.record and route.record.log.answers:
        raise NotFusable("it reads a tensor's values under a torch.func transform")
    if route.executor and route.executor.noise and "Vmap" in transforms():
        raise NotFusable("it draws random numbers under vmap")
    return route._replace(call=call, weights=list(map(stand_ins.original, route.weights)))


def is_for_gpu(backend: str, device: torch.device) -> bool:
    return backend == "triton" or device != CPU


def choose_executor(
    program: Program,
    backend: str,
    layout: Layout,
    weights: Sequence[Tensor],
    extents: Extents = FIXED,
    whole_rows: bool = False,
) -> tuple[Executor, str | None, bool]:
    """With the reason why it is not kernels, and whether that is a fault of theirs."""
    if backend == "staged":
        return bind(program, "staged").at(extents), None, False
    on_gpu = is_for_gpu(backend, program.device)
    if not on_gpu and not whole_rows:
        with contextlib.suppress(NotFusable):
            return bind(program, "sliced"), None, False
    try:
        kernels = bind(program, "triton" if on_gpu else "fused").at(extents)
    except NotFusable as refusal:
        if backend in KERNELS_ONLY:
            raise
        return bind(program, "staged with kernels").at(extents), str(refusal), False
    if on_gpu and (fault := find_fault(kernels, dict(zip(program.weight_keys, weights)), layout)):
        if backend in KERNELS_ONLY:
            raise NotFusable(fault)
        return bind(program, "staged"), fault, True
    steps, rows = (1, layout.rows) if kernels.shared_noise else layout.shape
    if backend == "auto" and steps <= SHORT_STEPS and steps * rows <= SHORT_TOKENS and _is_wide(kernels):
        return bind(program, "staged").at(extents), "the call is too short to repay packing such large weights", False
    return kernels, None, False


def _is_wide(kernels: Executor) -> bool:
    """Its weights are large, and must be packed or compared at each call."""
    core = kernels.core
    return isinstance(core, CpuRunner) and core.matrix_bytes > WIDE_BYTES and not kernels.program.interface.frozen


def _recomputes_too_much(executor: Executor, layout: Layout, extents: Extents) -> bool:
    """Backward computes attention's energies again, which is cheap only in a kernel."""
    program = executor.program
    if executor.core.name != "staged" or program.device != CPU or not program.step.context:
        return False
    twice = set(program.forward.loop).intersection(program.backward().row_values()).difference(program.tape)
    return sum(extents(node.size) for node in twice if node.op in FUNCTIONS) * layout.rows > MAX_RECOMPUTED


def _require_gain_from_stepwise(executor: Executor) -> None:
    ops = sum(node.op not in ("view", "input") for node in executor.program.forward.row_values())
    if ops < MIN_OPS_FOR_STEPWISE or isinstance(executor.program.executors.get("fused"), str):
        raise NotFusable(
            f"the noise at {executor.shared_noise[0].source} is shared by all rows and new at each step, so each step "
            "needs a launch of its own; draw it once for the sequence, as a parametrization does inside "
            "parametrize.cached()"
        )


def _is_few_tokens(program: Program, layout: Layout) -> bool:
    """So few that a later call like this one may run straight on a state table, which takes whole rows."""
    if program.has_extents or not isinstance(layout, Grid):
        return False
    return layout.steps == 1 or layout.steps * layout.rows * work_per_token(program.forward) <= MAX_SERVED_WORK


def most_served_tokens(executor: Executor | None) -> int:
    """Of a block that runs straight on a state table. A single step may have more. 0 if this program cannot."""
    if executor is None or not isinstance(executor.core, CpuRunner) or not executor.is_core_alone or executor.casts:
        return 0
    return 0 if _is_wide(executor) else max(MAX_SERVED_WORK // work_per_token(executor.program.forward), 1)


def serves_context(context: Sequence[Tensor], steps: int) -> bool:
    return steps <= MAX_SERVED_CONTEXT_STEPS and sum(leaf[:1].nbytes for leaf in context) <= MAX_SERVED_CONTEXT_BYTES


# The cost rule of the layers. A scan costs a fixed time to set up and launch, and gives each thread whole rows.
# Torch's LSTM without projection, on rows of one length, is oneDNN's kernel. Ours gains a little on each token, so it
# needs many tokens, and nothing once the products are large enough to be all that counts. All else is a loop of ops in
# torch, which pays for its dispatch at each step, so ours needs only enough steps. In doubt, a call is torch's.

# Sizes are counted in the weights of one direction at one depth, which is also its multiply-adds for each token.
_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
# Beyond this, torch gains by dividing one row's product among threads, so each of ours must have several rows.
WIDE, WIDE_ROWS_PER_THREAD = 1 << 18, 4
# Beyond both of these, a step of torch's loop is one large product, which runs as fast as ours.
HUGE, HUGE_ROWS_PER_THREAD = 1 << 20, 64

ONEDNN_STEPS, ONEDNN_TOKENS, ONEDNN_WIDEST = 16, 1024, 1 << 19
TRAINING_STEPS, INFERENCE_STEPS = 4, 12
# Beside so many multiply-adds, the fixed cost no longer counts.
MUCH_WORK = 100_000_000
# From instruction counts: no card has measured it.
GPU_WIDEST = 64


def gpu_kernels_win(layer: nn.RNNBase, x: torch.Tensor) -> bool:
    """For a call with lengths or flags, which cuDNN takes only as packed rows. Any other call is cuDNN's.

    One launch for the whole loop, with the flags on the device, beats packing on the host and a launch for each step.
    But it gives each program all of a row's work, and so leaves most of a card idle on a wide layer.
    `benchmarks/gpu_speed.py` times both ways.
    """
    return layer.hidden_size <= GPU_WIDEST and x.dtype is not torch.float64 and why_no_triton(x.device) is None


def kernels_win(layer: nn.RNNBase, input: Any) -> bool:
    """`input` is a tensor or a `PackedSequence`, of any shape."""
    time_axis, packed = int(layer.batch_first), isinstance(input, PackedSequence)
    data = input.data if packed else input
    if (axes := data.dim()) == 3:
        steps = data.size(time_axis)
    elif axes == 2:
        steps = len(input.batch_sizes) if packed else data.size(0)
    else:
        return False
    if steps < TRAINING_STEPS or not data.is_cpu or not (tokens := data.numel() // layer.input_size):
        return False

    gates, output = _GATES[layer.mode], layer.proj_size or layer.hidden_size
    onednn = gates == 4 and not layer.proj_size and (not packed or int(input.batch_sizes[0]) * steps == tokens)
    training = not onednn and torch.is_grad_enabled()
    training = training and (data.requires_grad or any(weight.requires_grad for weight in layer.parameters()))
    least = ONEDNN_STEPS if onednn else TRAINING_STEPS if training else INFERENCE_STEPS
    if steps < least or (onednn and tokens < ONEDNN_TOKENS):
        return False

    upper_input = output * (1 + layer.bidirectional) if layer.num_layers > 1 else layer.input_size
    weights = [gates * layer.hidden_size * (size + output) for size in (layer.input_size, upper_input)]
    if threads.available() < torch.get_num_threads() and (onednn or max(weights) > WIDE):  # as after a fork
        return False
    rows_per_thread = tokens / steps / threads.available()
    if max(weights) > WIDE and rows_per_thread < WIDE_ROWS_PER_THREAD:
        return False
    if onednn:
        return rows_per_thread >= 1 and max(weights) <= ONEDNN_WIDEST
    if max(weights) > HUGE and rows_per_thread > HUGE_ROWS_PER_THREAD and not packed:
        return False
    # A plain RNN's loop has half the ops, and a packed call's index doubles our fixed cost.
    factor = (2 if training else 3) ** ((gates == 1) + packed)
    return bool(tokens * min(weights) >= MUCH_WORK or steps >= least * factor)
