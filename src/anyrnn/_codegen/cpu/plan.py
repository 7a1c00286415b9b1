"""Divides the rows among workers. The same call always gets the same division, so results repeat exactly.

Rows are sorted by falling count of steps and cut into runs with about as many tokens each; rows of like length
then share a worker, whose tiles stay full to the end. Where whole rows divide badly, such as nine among two,
the call has two phases, and a row at a cut changes worker between them. A *piece* is a row's steps in a phase.
"""

import functools
import itertools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from anyrnn._batch.layout import Grid, Integers, Layout
from anyrnn._codegen.cpu import threads

MAX_PHASES = 2
# A second phase must take this share off the busiest worker, and this many times the cost of waking one.
MIN_GAIN, MIN_WAKINGS_SAVED = 0.03, 16
MAX_ROWS_TO_HAND_OVER = 32  # for each worker
EXPECTED_STEPS = 32  # of a row that decides when it ends


class Pieces(NamedTuple):
    """The runs of all workers, phase by phase. Within a run, counts do not rise."""

    rows: Integers
    counts: Integers
    steps_before: Integers
    steps_after: Integers
    run_bounds: list[int]


class WorkSplit:
    def __init__(self, lengths: Integers, counts: Integers, workers: int, tokens_per_worker: int | None) -> None:
        """Without `tokens_per_worker`, no row changes worker."""
        self.rows, self.tokens = len(counts), int(counts.sum())
        self.longest = int(counts.max(initial=0))
        pieces = _whole_rows(counts, self.tokens, workers)
        self.workers, self.phases = len(pieces.run_bounds) - 1, 1
        token_bounds = _token_bounds(pieces)
        gain = max(stop - start for start, stop in itertools.pairwise(token_bounds)) - self.tokens / workers
        worthwhile = tokens_per_worker and gain > max(
            MIN_GAIN * self.tokens / workers, MIN_WAKINGS_SAVED * tokens_per_worker
        )
        if worthwhile and self.rows <= MAX_ROWS_TO_HAND_OVER * workers and (shared := _hand_over(pieces, workers)):
            pieces, token_bounds, self.workers, self.phases = (shared, _token_bounds(shared), workers, MAX_PHASES)
        self.pieces = len(pieces.rows)
        parts = {**pieces._asdict(), "token_bounds": token_bounds, "lengths": lengths}
        self._table = np.concatenate(list(parts.values()), dtype=np.int64)
        starts = itertools.accumulate((8 * len(part) for part in parts.values()), initial=self._table.ctypes.data)
        self.arguments: dict[Hashable, int] = {"workers": self.workers}
        self.arguments.update(zip(parts, starts))


def _token_bounds(pieces: Pieces) -> list[int]:
    ends = pieces.counts.cumsum()
    return [int(ends[bound - 1]) if bound else 0 for bound in pieces.run_bounds]


def _whole_rows(counts: Integers, tokens: int, workers: int) -> Pieces:
    rows = (-counts).argsort(kind="stable")
    counts = counts[rows]
    shares = [tokens * worker // workers for worker in range(1, workers)]
    # A row goes to the worker whose share its middle falls in.
    cuts = (counts.cumsum() - counts // 2).searchsorted(shares, side="right").tolist()
    none = np.zeros_like(rows)
    return Pieces(rows, counts, none, none, [0, *sorted({cut for cut in cuts if 0 < cut < len(rows)}), len(rows)])


def _hand_over(whole: Pieces, workers: int) -> Pieces | None:
    """Equal shares in both phases. A row across a cut begins with the later worker and ends with the earlier."""
    share = -(-int(whole.counts.sum()) // workers)
    runs: list[list[tuple[int, int, int, int]]] = [[] for _ in range(MAX_PHASES * workers)]
    uncut: list[list[tuple[int, int]]] = [[] for _ in range(workers)]
    start = 0
    for row, count in zip(whole.rows.tolist(), whole.counts.tolist()):
        worker = min(start // share, workers - 1)
        start += count
        early = start - (worker + 1) * share
        if early <= 0:
            uncut[worker].append((row, count))
        elif max(early, count - early) > share // 2:
            return None
        else:
            runs[worker + 1].append((row, early, 0, count - early))
            runs[workers + worker].append((row, count - early, early, 0))
    for worker, rows in enumerate(uncut):
        room = share // 2 - sum(piece[1] for piece in runs[worker])
        tokens = max(sum(count for _, count in rows), 1)
        for row, count in rows:
            early = min(count * room // tokens, count)
            if early:
                runs[worker].append((row, early, 0, count - early))
            if early < count or not count:
                runs[workers + worker].append((row, count - early, early, 0))
    table = np.array([piece for run in runs for piece in sorted(run, key=lambda piece: -piece[1])], dtype=np.int64)
    return Pieces._make([*table.T, [0, *itertools.accumulate(map(len, runs))]])


def make_plan(layout: Layout, most_workers: int, tokens_per_worker: int) -> WorkSplit:
    """`tokens_per_worker` is the least that is worth waking a thread for."""
    steps, rows = layout.shape[0], layout.rows
    counts = None if isinstance(layout, Grid) and layout.full else layout.counts()
    tokens = steps * rows if counts is None else int(counts.sum())
    wanted = min(most_workers, rows, tokens // tokens_per_worker)
    workers = min(wanted, threads.available()) if wanted > 1 else 1
    if counts is None:
        return _full_plan(steps, rows, workers, tokens_per_worker)
    return WorkSplit(
        np.full(rows, steps) if layout.lengths is None else layout.lengths, counts, workers, tokens_per_worker
    )


def halting_plan(grid: Grid, most_workers: int, tokens_per_worker: int) -> WorkSplit:
    """The kernel writes to it, so it serves one call. No row changes worker, since none is known to go on."""
    counts = grid.counts()
    wanted = min(most_workers, grid.rows, int(counts.clip(max=EXPECTED_STEPS).sum()) // tokens_per_worker)
    return WorkSplit(counts, counts, max(min(wanted, threads.available()), 1), None)


@functools.lru_cache(maxsize=8)
def _full_plan(steps: int, rows: int, workers: int, tokens_per_worker: int) -> WorkSplit:
    lengths = np.full(rows, steps, dtype=np.int64)
    return WorkSplit(lengths, lengths, workers, tokens_per_worker)
