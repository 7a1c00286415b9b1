"""The tokens of a layout in blocks, in no particular order, for work that does not depend on the state."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._layout import Grid, Integers, Layout
from anyrnn._transfer import uploaded


class Tokens(NamedTuple):
    times: Tensor | slice  # a slice of whole steps
    columns: Tensor

    @staticmethod
    def at(times: Integers, columns: Integers, device: torch.device) -> "Tokens":
        return Tokens(*(uploaded(np.ascontiguousarray(index), device) for index in (times, columns)))

    @property
    def size(self) -> int:
        return self.columns.shape[0]

    def read(self, sequence: Tensor) -> Tensor:
        if isinstance(self.times, slice):
            return sequence[self.times].flatten(0, 1)
        return sequence[self.times, self.columns]

    def write(self, sequence: Tensor, values: Tensor) -> None:
        if isinstance(self.times, slice):
            target = sequence[self.times]
            target.copy_(values.reshape(target.shape))
        else:
            sequence[self.times, self.columns] = values.reshape(self.size, *sequence.shape[2:])


def blocks_of(layout: Layout, most: int, device: torch.device) -> list[Tokens]:
    if isinstance(layout, Grid) and layout.full and 0 < layout.rows <= most:
        stride, rows = most // layout.rows, torch.arange(layout.rows, device=device)
        firsts = range(0, layout.steps, stride)
        return [Tokens(slice(t, t + stride), rows.repeat(min(stride, layout.steps - t))) for t in firsts]
    if isinstance(layout, Grid):
        times, columns = np.nonzero(layout.taken())
    else:
        times, columns = np.sort(layout.events), np.zeros_like(layout.events)
    return [Tokens.at(times[at : at + most], columns[at : at + most], device) for at in range(0, len(times), most)]
