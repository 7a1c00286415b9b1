"""Segments in the reference loop. Forward runs the cell itself, and backward a replayer that is set back in time."""

import array
import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from anyrnn._batch.layout import Grid, Layout
from anyrnn._batch.operands import ROWS, Operands
from anyrnn._batch.segments import Costs, Segment
from anyrnn._cell.function import name_of
from anyrnn._cell.step import StepResult, StepSpec, graph_of
from anyrnn._core.modes import isolated
from anyrnn._core.trees import LEAF
from anyrnn._rerun.repeated import digest, require_repeated
from anyrnn._rerun.replayer import Replayer
from anyrnn._run.autograd import CallTensors
from anyrnn._run.checkpoint.engine import TENSOR_BYTES, Backward, Checkpoint
from anyrnn._run.executor import Executor
from anyrnn._run.reference import run_reference
from anyrnn._torch import watching_frees, without_torch_function
from anyrnn._watch.probe import MISFITS, some_tokens, try_fitting_step
from anyrnn._watch.record import Recording


class LoopEngine:
    free_tokens = 0
    executor: Executor | None = None

    def __init__(self, cell: nn.Module, form: StepSpec, operands: Operands, layout: Layout) -> None:
        self._cell, self._form = cell, form
        self._replayer = Replayer(cell, copy_weights=False)
        inputs, state = ([_apart(leaf, True) for leaf in leaves] for leaves in some_tokens(operands, layout))
        with self._replayer.learning():
            token_bytes, step_bytes, read = tape_costs(cell, form, inputs, state, layout)
        self._replayer.choose_sources(read)
        self.weights, self.structure = self._replayer.sources, LEAF
        state_bytes = sum(leaf.nbytes + TENSOR_BYTES for leaf in operands.state)
        self.costs = Costs(token_bytes, step_bytes, state_bytes + self._replayer.cell_state_bytes())
        self._digests = array.array("d")  # of each leaf's outputs
        self._final: list[Tensor] = []
        self._first: tuple[Segment, Checkpoint] | None = None

    def begin(self, state: list[Tensor]) -> Checkpoint:
        return Checkpoint(state, self._replayer.cell_state(self._cell))

    def _run(self, cell: nn.Module, segment: Segment, operands: Operands, room: Sequence[Tensor] = ()) -> StepResult:
        return run_reference(cell, self._form, operands, segment.alone(), room)

    def advance(
        self, given: CallTensors, segment: Segment, start: Checkpoint, outputs: list[Tensor] | None
    ) -> Checkpoint:
        operands = Operands(segment.take(given.operands.inputs), start.state, given.operands.initial)
        if outputs is None:
            with self._replayer.at(start.cell_state) as cell:
                return Checkpoint(self._run(cell, segment, operands).state, self._replayer.cell_state(cell))
        learns = self._first is None and self._replayer.has_hooks  # which the trials have left out
        self._first = self._first or (segment, start)
        room = segment.take(outputs) if isinstance(segment.layout, Grid) else []
        with self._replayer.learning() if learns else contextlib.nullcontext():
            pieces, self.structure, state = self._run(self._cell, segment, operands, room)
        if not outputs:
            outputs += [given.layout.new_sequence(leaf.shape[2:], leaf.dtype, leaf.device) for leaf in pieces]
        if not room:
            for sequence, piece in zip(outputs, pieces):
                segment.put(sequence, piece)
        self._final = state
        self._digests.append(digest(pieces))
        return self.begin(state)

    def finish(
        self, given: CallTensors, segment: Segment, start: Checkpoint, outputs: list[Tensor], leaf_bytes: int
    ) -> Checkpoint:
        final = self.advance(given, segment, start, outputs)
        first, self._first = self._first, None
        assert first is not None
        self._replayer.finish(first[1].cell_state, lambda cell: self._rerun(cell, given, *first))
        return final

    def _rerun(
        self, cell: nn.Module, given: CallTensors, segment: Segment, start: Checkpoint
    ) -> tuple[Operands, StepResult]:
        inputs = given.operands.inputs
        operands = Operands(
            [_apart(leaf, whole.requires_grad) for leaf, whole in zip(segment.take(inputs), inputs)],
            [_apart(leaf, True) for leaf in start.state],
            [_apart(leaf, leaf.requires_grad) for leaf in given.operands.initial],
        )
        return operands, self._run(cell, segment, operands)

    def reverse(self, given: CallTensors, segment: Segment, start: Checkpoint, back: Backward) -> None:
        inputs, (end_state, leaf) = given.operands.inputs, back.carried or (self._final, len(self._digests) - 1)
        upstream = [None if grad is None else segment.take([grad])[0] for grad in back.outputs] + back.state
        with self._replayer.at(start.cell_state, grad=True) as cell:
            operands, stepped = self._rerun(cell, given, segment, start)
            digests = digest(stepped.outputs), self._digests[leaf]
            require_repeated(stepped.state, end_state, digests, name_of(self._cell))
            own = operands.inputs + operands.state + operands.initial
            weight_grads, grads = self._replayer.gradients(stepped.outputs + stepped.state, upstream, own)
        for position, grad in enumerate(weight_grads):
            back.weights.add(position, grad)
        for position, grad in enumerate(grads[: len(inputs)]):
            if grad is not None and position >= len(given.operands.sequences):
                back.constants.add(position, grad.sum(0))
            elif grad is not None:
                if position not in back.inputs:
                    back.inputs[position] = given.layout.new_sequence(grad.shape[2:], grad.dtype, grad.device).zero_()
                segment.put(back.inputs[position], grad)
        back.state = grads[len(inputs) :][: len(start.state)]
        back.carried = [part.clone() for part in start.state], leaf - 1
        for position, grad in enumerate(grads[len(inputs) + len(start.state) :]):
            back.initial.add(position, grad)

    def again(self, given: CallTensors, start: Checkpoint) -> list[Tensor]:
        with self._replayer.at(start.cell_state, grad=True, weights=cast(list[Tensor], given.weights)) as cell:
            stepped = run_reference(cell, self._form, given.operands, given.layout)
        return stepped.outputs + stepped.state


def _apart(leaf: Tensor, needs_grad: bool) -> Tensor:
    return leaf.detach().requires_grad_(needs_grad and (leaf.is_floating_point() or leaf.is_complex()))


# A node of autograd's graph, with the tensors' headers that it keeps.
NODE_BYTES = 1200
# The loop's own nodes in a step, for each tensor of the inputs, the state and the outputs.
LOOP_NODES = 4
# Tensors that are kept lie between others that were freed, and the allocator cannot use all those gaps.
WASTE = 1.5
# glibc gives a larger block back to the system when it is freed, so that it leaves no gap.
LARGEST_GAP = 32 << 20


class _StepMemory(NamedTuple):
    saved: Counter[int]  # how many blocks of each size
    freed: Counter[int]
    loop_bytes: int  # that the loop itself keeps
    nodes: int
    weights: list[Tensor]


def tape_costs(
    cell: nn.Module, form: StepSpec, inputs: list[Tensor], state: list[Tensor], layout: Layout
) -> tuple[int, int, list[Tensor]]:
    """For each token and for each step, with the weights that the step read.

    Freed temporaries count too: the graph's small nodes settle in their gaps, so that the next step's do not fit there.
    A block is taken to grow with the rows only if a step on fewer rows lacks it.
    """
    rows, padded = len(state[0]), isinstance(layout, Grid)
    whole = thin = _measure(cell, form, inputs, state)
    if rows > ROWS and not (isinstance(layout, Grid) and layout.full):
        with contextlib.suppress(*MISFITS):
            thin = _measure(cell, form, *([leaf[:ROWS] for leaf in leaves] for leaves in (inputs, state)))
    kept_by_row, kept_by_step = _split(whole.saved, thin.saved)
    gaps_by_row, gaps_by_step = _split(whole.freed, thin.freed)
    if padded:
        kept_by_step += whole.loop_bytes * layout.rows // rows
    else:
        kept_by_row += whole.loop_bytes
    by_row, by_step = _with_gaps(kept_by_row, gaps_by_row), _with_gaps(kept_by_step, gaps_by_step)
    return math.ceil(by_row / rows), by_step + whole.nodes * NODE_BYTES, whole.weights


def _measure(cell: nn.Module, form: StepSpec, inputs: list[Tensor], state: list[Tensor]) -> _StepMemory:
    saved: dict[int, Tensor] = {}
    freed: list[int] = []

    def note(tensor: Tensor) -> Tensor:
        with without_torch_function():
            with contextlib.suppress(RuntimeError):  # it has no memory of its own
                saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

    @contextlib.contextmanager
    def measuring(recording: Recording) -> Iterator[None]:
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), watching_frees() as sizes:
            yield
            recording.release()
        freed[:] = sizes

    with isolated(True):
        stepped, log = try_fitting_step(cell, form, inputs, state, measuring)
    for tensor in log.weights:
        with contextlib.suppress(RuntimeError):
            saved.pop(tensor.untyped_storage().data_ptr(), None)
    results = stepped.outputs + stepped.state
    return _StepMemory(
        Counter(tensor.untyped_storage().nbytes() for tensor in saved.values()),
        Counter(size for size in freed if size <= LARGEST_GAP),
        # Each input has a gradient for each step and then their stack; each output is kept, padded and stacked.
        sum(leaf.nbytes for leaf in 2 * inputs + 3 * stepped.outputs),
        len(graph_of(results, {weight.grad_fn for weight in log.weights})) + LOOP_NODES * len(inputs + results),
        log.weights,
    )


def _split(whole: Counter[int], thin: Counter[int]) -> tuple[int, int]:
    """The bytes that grow with the rows, and the rest."""
    return sum((whole - thin).elements()), sum((whole & thin).elements())


def _with_gaps(kept: int, freed: int) -> int:
    return max(int(WASTE * kept), kept + freed)
