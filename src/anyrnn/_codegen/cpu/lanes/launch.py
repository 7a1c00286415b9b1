"""A compiled slice step: how its tiles are divided among workers, and how it is launched."""

import array
import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Grid, Integers, Layout
from anyrnn._codegen.cpu import jit, memory, threads
from anyrnn._codegen.cpu.arguments import Arguments
from anyrnn._codegen.cpu.lanes.step import Vectors
from anyrnn._codegen.cpu.lanes.tile import Tile
from anyrnn._codegen.cpu.lanes.walk import RECORD, RUN, emit_kernel
from anyrnn._codegen.cpu.target import Target
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.slices import Sliced

# These count ops on one vector register.
WORK_PER_WORKER, WORK_PER_LAUNCH = 100_000, 1 << 29
# Each further part of a row must take this share off the busiest worker.
MIN_GAIN = 0.1


class Plan:
    """The same call always gets the same one, so results repeat exactly."""

    def __init__(self, counts: Integers, band: int, chunk: int, tiles: tuple[int, int], workers: int) -> None:
        rows = (-counts).argsort(kind="stable")
        firsts = np.arange(0, len(rows), band)
        longest = counts[rows[firsts]]
        chunks = -(-longest // chunk)
        self.bands, self.checkpoints, self.longest = len(firsts), int(chunks.sum()), int(longest.max(initial=0))
        group_parts, self.lane_copies = _parts(longest + 1, tiles, workers)
        self.copies = group_parts * self.lane_copies

        copy = np.tile(np.arange(self.copies), self.bands)
        bands, (group, lane) = np.arange(self.bands).repeat(self.copies), np.divmod(copy, self.lane_copies)
        groups, lanes = (
            [(at + end) * size // parts for end in (0, 1)]
            for at, size, parts in zip((group, lane), tiles, (group_parts, self.lane_copies))
        )
        sizes = np.minimum(len(rows) - firsts, band)
        items = [firsts[bands], sizes[bands], bands, (chunks.cumsum() - chunks)[bands], *groups, *lanes, lane, copy]
        costs = (longest[bands] + 1) * (groups[1] - groups[0]) * (lanes[1] - lanes[0])
        bounds = _bounds(costs, workers)
        self.workers = len(bounds) - 1
        parts = {"rows": rows, "counts": counts, "first_records": (counts + 1).cumsum() - counts - 1}
        parts |= {"bounds": np.array(bounds), "items": np.stack(items, 1).ravel()}
        self._table = np.concatenate(list(parts.values()), dtype=np.int64)
        starts = itertools.accumulate((8 * len(part) for part in parts.values()), initial=self._table.ctypes.data)
        self.arguments: dict[Hashable, int] = dict(zip(parts, starts))
        self.arguments["row_count"], self.records = len(rows), int(counts.sum()) + len(rows)


def _bounds(costs: Integers, workers: int) -> list[int]:
    """An item goes to the worker whose share its middle falls in."""
    shares = costs.sum() * np.arange(1, workers) / workers
    cuts = (costs.cumsum() - costs / 2).searchsorted(shares, side="right").tolist()
    return [0, *sorted({cut for cut in cuts if 0 < cut < len(costs)}), len(costs)]


def _parts(costs: Integers, tiles: tuple[int, int], workers: int) -> tuple[int, int]:
    """That each band is cut into, along the other axes and along that of the lanes."""
    best, least = (1, 1), np.inf
    choices = itertools.product(range(1, min(tiles[0], workers) + 1), range(1, min(tiles[1], workers) + 1))
    for groups, lanes in sorted(choices, key=lambda pair: (pair[0] * pair[1], pair[1])):
        if groups * lanes > workers or least * (1 - MIN_GAIN) * workers < costs.sum() * tiles[0] * tiles[1]:
            break
        each = costs.repeat(groups * lanes) * -(-tiles[0] // groups) * -(-tiles[1] // lanes)
        busiest = np.add.reduceat(each, _bounds(each, workers)[:-1]).max() if len(each) else 0
        if busiest < least * (1 - MIN_GAIN):
            best, least = (groups, lanes), busiest
    return best


@functools.lru_cache(maxsize=16)
def _full_plan(steps: int, rows: int, band: int, chunk: int, tiles: tuple[int, int], workers: int) -> Plan:
    return Plan(np.full(rows, steps), band, chunk, tiles, workers)


class Ends(NamedTuple):
    """The tensors `[rows, ...]` of the carry, by position. One that is missing is zeros, or is not wanted."""

    first: Mapping[int, Tensor | None]
    last: Mapping[int, Tensor]
    initial: Mapping[int, Tensor]
    initial_grads: Mapping[int, Tensor]  # in float64


class LaneKernel:
    def __init__(
        self, sliced: Sliced, vectors: Vectors, chunk: int, target: Target, backward: bool, flushes: bool
    ) -> None:
        self.tile, self._backward = Tile(sliced, vectors, chunk), backward
        self.module, job = emit_kernel(self.tile, backward, flushes)
        self._code, self._places = jit.load(self.module, target), job.places
        self._record, self._run = (threads.Task(self._code.addresses[name]) for name in (RECORD, RUN))
        self._constants = array.array("q", bytes(8 * (job.size + 1)))
        self.band, tiles = 1 if sliced.sizes else vectors.lanes, self.tile.tiles[0] * self.tile.tiles[1]
        self.band_bytes = tiles * self.tile.carry_bytes
        ops = sum(node.size for node in ancestors(sliced.results()) if node.kind is Kind.ROW and node.op != "view")
        self._work = max(tiles * ops * -(-vectors.lanes // vectors.register), 32)  # for a step of a band

    def plan(self, layout: Layout) -> Plan:
        counts = None if isinstance(layout, Grid) and layout.full else layout.counts()
        tokens = layout.shape[0] * layout.rows if counts is None else int(counts.sum())
        wanted = tokens // self.band * self._work // WORK_PER_WORKER
        sizes = self.band, self.tile.chunk, self.tile.tiles, min(wanted, threads.available()) if wanted > 1 else 1
        return _full_plan(*layout.shape, *sizes) if counts is None else Plan(counts, *sizes)

    def tape_bytes(self, layout: Layout) -> int:
        return self.plan(layout).checkpoints * self.band_bytes

    def launch(
        self,
        layout: Layout,
        values: Mapping[Node, Tensor],
        ends: Ends,
        results: Mapping[Node, Tensor],
        tape: Tensor | None,
    ) -> dict[Node, Tensor]:
        """Fills in those of the `results` that it gives, and gives the totals."""
        tile, plan, arguments = self.tile, self.plan(layout), Arguments(self._places, self._constants)
        arguments.update(plan.arguments)
        has_records = self._add_layout(arguments, layout, plan)
        for at, port in enumerate(tile.reads.values()):
            if port.base.kind is Kind.SHARED:
                arguments.whole(("read", at), values[port.base], port.base.size, port.base.dtype)
            else:
                arguments.given(("read", at), values[port.base], layout.shape, port.base)
        self._add_ends(arguments, layout.rows, ends)
        copies = self._add_outputs(arguments, plan, results)
        totals = np.zeros((plan.workers, sum(tile.total_sizes)))
        starts = itertools.accumulate((8 * size for size in tile.total_sizes[:-1]), initial=totals.ctypes.data)
        arguments.update({("total", at): start for at, start in enumerate(starts)})
        if tape is not None and (tile.again or not self._backward):
            nbytes = tile.tiles[0] * tile.tiles[1] * (tile.state_bytes if self._backward else tile.carry_bytes)
            arguments.whole("tape", tape, plan.checkpoints * nbytes, torch.uint8)

        chunks = plan.longest // tile.chunk + 1
        stride = max(WORK_PER_LAUNCH * plan.workers // (self._work * tile.chunk * max(plan.bands, 1)), 1)
        scratch_bytes = plan.workers * tile.scratch_bytes
        with memory.Scratch(scratch_bytes + plan.bands * self.band_bytes) as start:
            arguments.update({"scratch": start, "carry": start + scratch_bytes})
            if has_records:
                self._record(1, arguments.address)
            for first in range(0, chunks, stride)[:: -1 if self._backward else 1]:
                arguments.update({"first_chunk": first, "end_chunk": first + stride})
                self._run(plan.workers, arguments.address)
        for result, parts in copies:
            torch.sum(parts, 0, out=result)
        sums = torch.from_numpy(totals.sum(0)).float().split_with_sizes(tile.total_sizes) if totals.size else ()
        return {port.base: total.view(port.base.shape) for (_, port), total in zip(tile.sliced.totals, sums)}

    def _add_layout(self, arguments: Arguments, layout: Layout, plan: Plan) -> bool:
        is_grid = isinstance(layout, Grid)
        if not arguments.layout(layout) and is_grid:
            arguments.update({"is_full": layout.lengths is None})
            return False
        arguments.integers(
            "lengths", np.full(layout.rows, layout.shape[0]) if layout.lengths is None else layout.lengths
        )
        arguments.integers("records", np.empty(plan.records, np.int64))
        return True

    def _add_ends(self, arguments: Arguments, rows: int, ends: Ends) -> None:
        sliced = self.tile.sliced
        for at, (_, _, port) in sliced.carry.items():
            if (first := ends.first.get(at)) is not None:
                arguments.given(("first_carry", at), first, (rows,), port.base)
            arguments.own(("last_carry", at), ends.last[at], 1)
            if at in ends.initial_grads:
                arguments.own(("initial_grads", at), ends.initial_grads[at], 1)
        for at, (_, _, port) in (sliced.state if self._backward else sliced.carry).items():
            if at in ends.initial and ("initial", at) in self._places:
                arguments.given(("initial", at), ends.initial[at], (rows,), port.base)

    def _add_outputs(
        self, arguments: Arguments, plan: Plan, results: Mapping[Node, Tensor]
    ) -> Sequence[tuple[Tensor, Tensor]]:
        """Gives those that several workers add to, each with their copies."""
        copies = []
        for at, (_, port) in enumerate(self.tile.sliced.outputs):
            if (result := results.get(port.base)) is None:
                continue
            count = plan.lane_copies if port.partial == {0} else plan.copies if port.partial else 1
            if count > 1:
                copies.append((result, parts := result.new_zeros(count, *result.shape)))
                arguments.update({("copy", at): result.nbytes})
            arguments.own(("output", at), parts[0] if count > 1 else result.zero_() if port.partial else result, 2)
        return copies
