"""What the reference loop's tape takes, from trials of one step."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._batch.layout import Grid, Layout
from anyrnn._batch.operands import ROWS
from anyrnn._cell.step import StepSpec, graph_of
from anyrnn._core.modes import isolated
from anyrnn._torch import watching_frees, without_torch_function
from anyrnn._watch.probe import MISFITS, try_fitting_step
from anyrnn._watch.record import Recording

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
