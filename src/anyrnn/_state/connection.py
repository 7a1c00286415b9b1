"""Inside `connected()`: the rows of the table that also exist in a graph."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Flags, Integers
from anyrnn._state.columns import replaced, take

_ROW_BITS = 32


class Connection:
    """A differentiable table would cost its whole size at each write, so each call's result is kept as it is."""

    def __init__(self) -> None:
        self.open = True
        self._results: dict[int, list[Tensor]] = {}  # by number, for as long as a link leads there
        self._uses: dict[int, int] = {}
        self._numbers = itertools.count()
        self._links: dict[int, int] = {}  # by slot: the number of a result, and a row of it in the low bits

    def link(self, slots: Integers, rows: Integers, state: list[Tensor]) -> None:
        """The slots have no links yet."""
        if len(slots):
            number = next(self._numbers)
            self._results[number], self._uses[number] = state, len(slots)
            self._links.update(zip(slots.tolist(), (rows + (number << _ROW_BITS)).tolist()))

    def unlink(self, slots: Integers | None = None) -> None:
        if slots is None:
            self._links, self._results, self._uses = {}, {}, {}
        elif self._links:
            links = map(self._links.pop, slots.tolist(), itertools.repeat(-1))
            for number, count in collections.Counter(link >> _ROW_BITS for link in links if link >= 0).items():
                self._uses[number] -= count
                if not self._uses[number]:
                    del self._results[number], self._uses[number]

    def close(self) -> None:
        self.open = False
        self.unlink()

    def reorder(self, order: list[int]) -> None:
        self._results = {number: [leaves[position] for position in order] for number, leaves in self._results.items()}

    def attach(self, state: Sequence[Tensor], slots: Integers, wanted: Flags) -> tuple[list[Tensor], Flags]:
        """The state with the wanted rows taken from the graph, and which rows were found there."""
        links = np.fromiter(map(self._links.get, slots.tolist(), itertools.repeat(-1)), np.int64, len(slots))
        found = wanted & (links >= 0)
        rows = np.flatnonzero(found)
        if not len(rows):
            return list(state), found
        order = links[rows].argsort(kind="stable")
        links = links[rows[order]]
        groups = np.split(links, np.flatnonzero(np.diff(links >> _ROW_BITS)) + 1)
        parts = [_rows_of(self._results[group[0] >> _ROW_BITS], group & (1 << _ROW_BITS) - 1) for group in groups]
        joined = (
            [torch.cat([part.to(leaf.dtype) for part in of]) for leaf, of in zip(state, zip(*parts))]
            if len(parts) > 1
            else parts[0]
        )
        return replaced(state, rows, _rows_of(joined, order.argsort())), found


def _rows_of(leaves: list[Tensor], rows: Integers) -> list[Tensor]:
    return leaves if len(rows) == len(leaves[0]) and (rows == np.arange(len(rows))).all() else take(leaves, rows)
