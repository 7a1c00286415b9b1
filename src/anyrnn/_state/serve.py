"""The short way for calls without a gradient: a few steps of distinct keys, straight on the table's memory.

A form of call that has come twice gets a `Server`. That takes a call only if all is as it expects, and otherwise leaves
it untouched for the ordinary way, which has the same arithmetic and all the error messages.
"""

import ctypes
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from anyrnn._batch.flags import read_event_flags, read_grid
from anyrnn._batch.layout import Grid
from anyrnn._batch.operands import KEYED_ROWS, Operands
from anyrnn._cell.step import StepSpec
from anyrnn._cell.stock import stock_state_count
from anyrnn._codegen.cpu.arguments import plain_address
from anyrnn._codegen.cpu.runner import CpuRunner
from anyrnn._codegen.cpu.stepper import StepJob
from anyrnn._core import trees
from anyrnn._core.devices import CPU
from anyrnn._core.errors import NotFusable, logger
from anyrnn._core.modes import find_unplain, is_intercepted
from anyrnn._run.bound_cell import BoundCell, Cell, bind_cell
from anyrnn._run.route import Route, most_served_tokens
from anyrnn._state.fit import in_order
from anyrnn._state.keys import Keys, read_keys, row_numbers
from anyrnn._state.store import Store
from anyrnn._state.table import Table
from anyrnn._torch import global_hooks, in_autocast_but_mps
from anyrnn._trace import cache
from anyrnn._watch.observe import observe

MAX_SERVERS = 4  # for each of `forward` and `step`
FEW_KEYS = 64  # Python's sets are faster than NumPy's sort

_is_grad_enabled, _requires_grad = torch.is_grad_enabled, operator.attrgetter("requires_grad")


class Servers(list["Server"]):
    def __init__(self) -> None:
        super().__init__()
        self._offered: list[object] = []

    def offer(self, cell: Cell, bound: BoundCell, store: Store, route: Route | None, has_time: bool) -> None:
        """After a call that went the ordinary way."""
        if route is None or route.capture is None or route.record is None or route.call.cell is not bound.cell:
            return
        call, interface = route.call, route.capture.program.interface
        is_inference = not interface.differentiable and (route.record.frozen or not _is_grad_enabled())
        if not is_inference or not interface.outputs or not isinstance(call.layout, Grid) or is_intercepted():
            return
        form = id(cell), route.capture, None if call.keyed else call.layout.rows
        if form not in self._offered:
            self._offered = [*self._offered[1 - MAX_SERVERS :], form]
        elif all(server.form != form for server in self) and most_served_tokens(route.executor):
            logger.info("route of later calls of %s like this one: straight on the table", type(call.owner).__name__)
            self[:] = [Server(cell, bound, store, route, has_time, form), *self[: MAX_SERVERS - 1]]


class Server:
    """For one program. Every line of `take` is felt."""

    def __init__(self, cell: Any, bound: BoundCell, store: Store, route: Route, has_time: bool, form: Any) -> None:
        call, _, executor, capture, record, weights, *_ = route
        assert executor and capture and record and isinstance(executor.core, CpuRunner)
        self.form, self._cell, self._bound, self._store, self._capture = form, cell, bound, store, capture
        self._spec, self._grad, self._has_time = call.form, _is_grad_enabled(), has_time
        self._keyless_rows = None if call.keyed else call.layout.rows
        self._is_bare = (call.form.x, call.form.context) == (trees.LEAF, trees.NOTHING)
        self._most_tokens, self._batch_first = most_served_tokens(executor), call.layout.batch_first
        sequences = len(trees.paths(call.form.x, "x"))
        self._job = StepJob(executor.core.stepper(), capture.program.interface, sequences, has_time, self._batch_first)
        self._guard = bound.guard if record.frozen else None
        self._guard_version = self._guard and self._guard.version
        self._weight_bytes: list[bytearray] = []
        self._set_weights(list(weights))
        self._has_initial_state = bound.has_initial_state
        # Otherwise new keys and starts go the ordinary way, which compares None with zeros on their own input.
        self._knows_start = self._has_initial_state or stock_state_count(bound.cell) is not None
        self._zero_kind = (StepSpec(call.form.x, call.form.context, trees.NOTHING), *capture.signature.inputs)
        self._version: object = None  # of the table that the job points into
        self._may_write = self._has_row_numbers = False
        self._samples: tuple[Operands, Grid] | None = None

    def take(
        self, cell: Any, x: Any, keys: Any, starts: Any, context: Any, update: Any, lengths: Any, mask: Any
    ) -> Any:
        """None if the call must go the ordinary way."""
        if cell is not self._cell or (keys is None) is (self._keyless_rows is None) or _is_grad_enabled() != self._grad:
            return None
        if is_intercepted() or in_autocast_but_mps():
            return None
        if self._is_bare:
            if type(x) is not Tensor or context is not None or (self._grad and x.requires_grad):
                return None
            leaves = [x]
        else:
            leaves = []
            if not (trees.matches(self._spec.x, x, leaves) and trees.matches(self._spec.context, context, leaves)):
                return None
            if self._grad and True in map(_requires_grad, leaves):
                return None
        try:
            shape = leaves[0].shape
        except RuntimeError:  # it is nested
            return None
        job, guard = self._job, self._guard
        with self._store.lock:
            table = self._store.scope.get().table
            if shape != job.shape and not self._resize(shape):
                return None
            if guard is None:
                if not self._cell_is_as_it_was():
                    return None
            elif cell._bound is not self._bound or guard.version is not self._guard_version:  # noqa: SIM114
                return None
            elif guard.checks and not guard.holds():
                return None
            if table.version is not self._version and not self._point_at(table):
                return None
            if table.connections or table.pending or not (update is False or update is self._may_write is True):
                return None
            if update and table.history is not None:
                return None
            marks = None
            if starts is not None or lengths is not None or mask is not None:
                marks = self._marks(starts, lengths, mask)
            if keys is not None:
                keys = read_keys(keys)
                known = self._find(table, keys)
                if known is None:
                    return None
            elif table.rows == job.rows == self._keyless_rows and (self._has_row_numbers or self._find_rows(table)):
                known = True
            else:
                return None
            if (not known or (starts is not None and marks is not None)) and not self._begin(table, known):
                return None
            outputs = job.prepare(leaves, marks, update)
            if outputs is None:
                return None
            if known or not update:
                job.launch()
            else:
                self._admit_and_launch(table, keys)
            if job.can_fail and job.has_failed():
                return None
        structure = self._capture.output_structure
        return outputs[0] if structure is trees.LEAF else trees.unflatten(structure, outputs)

    def _resize(self, shape: torch.Size) -> bool:
        self._has_row_numbers, self._samples = False, None
        return self._job.resize(shape, self._most_tokens)

    def _point_at(self, table: Table) -> bool:
        state = table.state
        if table.closed or not table.fitted or state is None or state.structure != self._spec.state:
            return False
        if state.specs != self._capture.program.interface.state:
            return False
        self._job.set_table(state.tensors, table.used_at)
        self._may_write, self._has_row_numbers = table.made_in_worker or get_worker_info() is None, False
        self._version = table.version
        return True

    def _cell_is_as_it_was(self) -> bool:
        job = self._job
        bound, capture = bind_cell(self._cell), self._capture
        if any(global_hooks) or bound.has_initial_state != self._has_initial_state:
            return False
        if self._samples is None:  # the record of a step that can be fused does not depend on its values
            interface = capture.program.interface
            grid = Grid(1, job.rows if self._keyless_rows else min(job.rows, KEYED_ROWS))
            inputs = [spec.zeros(1, grid.rows) for spec in interface.sequences]
            self._samples = Operands(inputs, [spec.zeros(grid.rows) for spec in interface.state], []), grid
        record = observe(bound.cell, self._spec, *self._samples)
        try:
            if record.obstacle or cache.traces.find(record, capture.signature, lambda _: False) is not capture:
                return False
        except NotFusable:
            return False
        weights = capture.weights(record)
        if find_unplain(weights):
            return False
        # An optimizer's change may leave no trace but the values.
        for weight, earlier in zip(weights, self._weight_bytes):
            dense = weight.contiguous()
            if earlier != _memory_of(dense, len(earlier)):
                self._set_weights(weights)
                break
        return True

    def _set_weights(self, weights: list[Tensor]) -> None:
        self._weight_bytes = [bytearray(1)] * len(weights)  # in case this is interrupted
        if self._guard is None:
            weights = [weight.detach().clone(memory_format=torch.contiguous_format) for weight in weights]
        self._job.set_weights(dict(zip(self._capture.program.weight_keys, weights)))
        if self._guard is None:
            self._weight_bytes = [bytearray(_memory_of(weight, weight.nbytes) or b"") for weight in weights]

    def _marks(self, starts: Any, lengths: Any, mask: Any) -> Any:
        """None if they come to nothing."""
        job = self._job
        if self._has_time:
            grid = read_grid(job.steps, job.rows, CPU, False, self._batch_first, lengths, mask=mask, starts=starts)
            marks: Any = grid.marks_with_padding()
        else:
            marks = read_event_flags(starts, "starts", job.rows)  # START is 1
        return marks if marks.tobytes().strip(b"\0") else None

    def _find_rows(self, table: Table) -> bool:
        self._has_row_numbers = bool(self._find(table, row_numbers(self._job.rows)))
        return self._has_row_numbers

    def _find(self, table: Table, keys: Keys) -> bool | None:
        """Whether all are known. None unless there is a distinct one for each row."""
        job = self._job
        if keys.size != job.rows:
            return None
        job.sources[:] = job.targets[:] = slots = table.find(keys)
        if keys.size <= FEW_KEYS:
            listed = slots.tolist()
            least, distinct = min(listed), len(set(listed)) == keys.size
        else:
            slots.sort()
            least, distinct = slots[0], (slots[1:] != slots[:-1]).all()
        return bool(least >= 0) if distinct or (least < 0 and keys.first_seen() is None) else None

    def _begin(self, table: Table, known: bool) -> bool:
        """Some rows begin from the initial state."""
        knows_start = self._knows_start or (self._guard and self._zero_kind in self._guard.zero_states)
        if not knows_start or (not known and self._job.can_fail):
            return False
        if self._has_initial_state:
            assert table.state is not None
            rows, bound = self._job.rows, self._bound if self._guard else bind_cell(self._cell)
            initial = in_order(bound.initial_state(rows), f"initial_state({rows})", rows, table.state)
            if find_unplain(initial) or (self._grad and any(leaf.requires_grad for leaf in initial)):
                return False
            self._job.set_initial(initial)
        return True

    def _admit_and_launch(self, table: Table, keys: Keys) -> None:
        job, state = self._job, table.state
        assert state is not None
        new = np.flatnonzero(job.sources < 0) if job.rows > 1 else slice(None)
        job.targets[new], changes = table.admit(keys if isinstance(new, slice) else keys.at(new), state)
        if table.version is not self._version:
            self._point_at(table)
        table.commit([job.launch_once(), *changes])


def _memory_of(tensor: Tensor, nbytes: int) -> Any:
    """None unless it is so many bytes."""
    address = plain_address(tensor, tensor.dtype, nbytes)
    return (ctypes.c_char * nbytes).from_address(address) if address else None
