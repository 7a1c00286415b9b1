"""Divides the rows among workers. The same call always gets the same division, so results repeat exactly."""

import functools
import itertools
from collections.abc import Hashable

import numpy as np

from anyrnn._layout import Grid, Integers


class Plan:
    """Rows by falling count of steps, cut into runs with about as many tokens each.

    Rows of like length share a worker, so its tiles stay full to the end.
    """

    def __init__(self, lengths: Integers, counts: Integers, workers: int) -> None:
        rows = self.rows = len(counts)
        order = np.argsort(-counts, kind="stable")
        counts = counts[order]
        ends = np.cumsum(counts)
        self.tokens = int(ends[-1]) if rows else 0
        shares = [self.tokens * worker // workers for worker in range(1, workers)]
        # A row goes to the worker whose share its middle falls in.
        cuts = np.searchsorted(ends - counts // 2, shares, side="right").tolist()
        row_bounds = [0, *sorted({cut for cut in cuts if 0 < cut < rows}), rows]
        token_bounds = [int(ends[bound - 1]) if bound else 0 for bound in row_bounds]
        self.workers = len(row_bounds) - 1
        parts = {
            "lengths": lengths,
            "order": order,
            "counts": counts,
            "row_bounds": row_bounds,
            "token_bounds": token_bounds,
        }
        self._table = np.concatenate(list(parts.values()), dtype=np.int64)
        starts = itertools.accumulate(
            (8 * len(part) for part in parts.values()), initial=self._table.ctypes.data
        )
        self.arguments: dict[Hashable, int] = {
            **dict(zip(parts, starts)),
            "rows": rows,
            "workers": self.workers,
        }


def make_plan(grid: Grid, most_workers: int, tokens_per_worker: int) -> Plan:
    """`tokens_per_worker` is the least that is worth waking a thread for."""
    counts = None if grid.full else grid.counts()
    tokens = grid.steps * grid.rows if counts is None else int(counts.sum())
    workers = max(min(most_workers, grid.rows, tokens // tokens_per_worker), 1)
    if counts is None:
        return _full_plan(grid.steps, grid.rows, workers)
    return Plan(np.full(grid.rows, grid.steps) if grid.lengths is None else grid.lengths, counts, workers)


@functools.lru_cache(maxsize=8)
def _full_plan(steps: int, rows: int, workers: int) -> Plan:
    lengths = np.full(rows, steps, dtype=np.int64)
    return Plan(lengths, lengths, workers)
