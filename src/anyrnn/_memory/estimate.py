"""What the reference loop's tape takes, from a trial of one step."""

import contextlib
import math

import torch
from torch import Tensor, nn

from anyrnn._capture.allocations import watching_frees
from anyrnn._capture.environment import isolated
from anyrnn._cell.call import Form, graph_of
from anyrnn._cell.probe import first_step, try_out
from anyrnn._cell.watch import Watch

# A node of autograd's graph, with the tensors' headers that it keeps.
NODE_BYTES = 1200
# The loop's own nodes in a step, for each tensor of the inputs, the state and the outputs.
LOOP_NODES = 4
# Tensors that are kept lie between others that were freed, and the allocator cannot use all those gaps.
WASTE = 2
# glibc gives a larger block back to the system when it is freed, so that it leaves no gap.
LARGEST_GAP = 32 << 20


def tape_costs(cell: nn.Module, form: Form, inputs: list[Tensor], state: list[Tensor]) -> tuple[int, int]:
    """For each token and for each step.

    Freed temporaries count too: the graph's small nodes settle in their gaps, so that the next step's do not fit there.
    """
    rows = len(state[0])

    def measure(replica: nn.Module) -> tuple[int, int]:
        saved: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> Tensor:
            with contextlib.suppress(RuntimeError):  # it has no memory of its own
                saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        held = Watch(replica).tensors.values()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), watching_frees() as freed:
            stepped = first_step(replica, form, inputs, state)
        for tensor in (*held, *replica.parameters()):
            with contextlib.suppress(RuntimeError):
                saved.pop(tensor.untyped_storage().data_ptr(), None)
        sizes = [(tensor.untyped_storage().nbytes(), rows in tensor.shape[:2]) for tensor in saved.values()]
        kept_by_row, kept_by_step = _split(sizes, rows)
        # Each input has a gradient for each step and then their stack; each output is kept, padded and stacked.
        kept_by_row += sum(leaf.nbytes for leaf in 2 * inputs + 3 * stepped.outputs)
        gaps_by_row, gaps_by_step = _split([(size, True) for size in freed if size <= LARGEST_GAP], rows)
        results = stepped.outputs + stepped.state
        nodes = len(graph_of(results)) + LOOP_NODES * len(inputs + results)
        by_row, by_step = _with_gaps(kept_by_row, gaps_by_row), _with_gaps(kept_by_step, gaps_by_step)
        return math.ceil(by_row / rows), by_step + nodes * NODE_BYTES

    with isolated(True):
        return try_out(cell, measure)


def _split(sizes: list[tuple[int, bool]], rows: int) -> tuple[int, int]:
    """The bytes that grow with the rows, and the rest. Each size comes with whether its shape allows the first."""
    by_row = sum(size for size, may_grow in sizes if may_grow and size % rows == 0)
    return by_row, sum(size for size, _ in sizes) - by_row


def _with_gaps(kept: int, freed: int) -> int:
    return max(WASTE * kept, kept + freed)
