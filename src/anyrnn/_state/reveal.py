"""The states that chosen steps of a call began from, which history keeps."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from anyrnn._arguments import Call
from anyrnn._backends.segments import Costs, Timeline
from anyrnn._cell.call import Operands, Stepped
from anyrnn._cell.samples import Slot
from anyrnn._dispatch import run_quietly
from anyrnn._layout import Grid, Places

PIECE_BYTES = 4 << 20


def without_revealed(stepped: Stepped) -> tuple[Stepped, list[Tensor]]:
    """Splits the result of a form that reveals its state."""
    count = len(stepped.outputs) - len(stepped.state)
    return Stepped(stepped.outputs[:count], stepped.structure.children[0], stepped.state), stepped.outputs[count:]


def at_places(sequences: list[Tensor], places: Places) -> list[Tensor]:
    index = tuple(map(torch.from_numpy, places))
    return [leaf.detach()[index] for leaf in sequences]


@torch.no_grad()
def states_at(call: Call, backend: str, places: Places) -> list[Tensor]:
    """Runs the call once more, a piece at a time."""
    (times, columns), operands = places, call.operands
    found, state = [Slot.of(leaf).empty(len(times)) for leaf in operands.state], operands.state
    if not len(times):
        return found
    row_bytes = sum(leaf[0].nbytes for leaf in state) + sum(leaf[0, 0].nbytes for leaf in operands.inputs)
    timeline = Timeline(call.layout, Costs(2 * row_bytes, 0, 0))
    stride, form = max(PIECE_BYTES // timeline.step_bytes, 1), call.form._replace(reveals_state=True)
    for start in range(0, timeline.steps, stride):
        segment = timeline.segment(start, start + stride)
        piece = Operands(segment.take(operands.inputs), state, operands.initial)
        stepped = run_quietly(dataclasses.replace(call, form=form, operands=piece, layout=segment.alone()), backend)
        state, began_from = stepped.state, without_revealed(stepped)[1]
        if isinstance(segment.layout, Grid):
            wanted = np.flatnonzero((times >= segment.times.start) & (times < segment.times.stop))
            local = times[wanted] - segment.times.start
        else:
            _, wanted, local = np.intersect1d(times, segment.layout.events, assume_unique=True, return_indices=True)
        for target, rows in zip(found, at_places(began_from, (local, columns[wanted]))):
            target[torch.from_numpy(wanted)] = rows.to(target.dtype)
    return found
