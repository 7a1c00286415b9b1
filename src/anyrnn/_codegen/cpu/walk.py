"""Emits the walk of one worker over its rows and steps, which is the same for every cell.

In each phase a worker has a run of rows, sorted by falling count of steps. It takes them in *tiles*, a tile
in *blocks*, and a block step by step. The k-th step of a tile is the k-th step that each row really takes,
whenever that is, so its rows are the tile's first few.

Forward reads the flags and leaves a *record* for each token: its time, and what the flags since the row's
last step come to. A row has one more record for the flags behind its last step. Backward reads only those.
In a ragged layout, a token's time is its position in the list of events.

Where the runs would leave threads idle, as a few long rows do, each can be a *relay*. Three workers walk it, a block
in each launch, and each runs one stage, a block behind the stage before it. Only the loop is left in sequence.

Where rows *halt*, a block is one step. A row that ends then changes places with the last that goes on, in the plan.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from anyrnn._batch.layout import DETACH, SKIP, START
from anyrnn._codegen.cpu.code import I8, I64, Value
from anyrnn._codegen.cpu.frame import PROGRESS, Frame, Job

FLAG_BITS = 2
# Each worker's stage, and the launch that it begins in. Those of the loops are numbered after all others.
RELAY = {"before": 0, "after": 2, "loop": 1}


class Token(NamedTuple):
    number: Value  # within the block
    place: Value  # within the step, and so within the tile
    row: Value  # within the batch
    record: Value

    @property
    def time(self) -> Value:
        return self.record >> FLAG_BITS


class Walk:
    def __init__(self, frame: Frame, recorded: bool) -> None:
        """`recorded`: the records are kept for backward, or come from forward."""
        self._frame, self._code, self._job = frame, frame.code, frame.job
        self._backward = frame.schedule.sweep.backward
        self._recorded = recorded
        relays, worker = self._job.number("relays"), frame.worker
        self._relay, is_loop = relays.ne(0), worker >= 2 * relays
        self._own_relay = is_loop.choose(worker - 2 * relays, worker >> 1)
        self._stage = is_loop.choose(2, worker & 1)
        carried = [node for node, _ in frame.schedule.sweep.carry.values()]
        self.may_halt = not self._backward and carried[-1].dtype is torch.bool and not carried[-1].shape

    def runs(self, stage: str) -> Value:
        """Whether this worker does."""
        return ~self._relay | self._stage.eq(list(RELAY).index(stage))

    def _blocks_in_launch(self) -> Value:
        """Also finds the block's host: those of a relay lie in its workers' memories in turn."""
        frame, number = self._frame, self._job.number("launch")
        for stage, delay in enumerate(RELAY.values()):
            number = self._stage.eq(stage).choose(number - delay, number)
        turn = number - number // len(RELAY) * len(RELAY)
        host = turn.eq(2).choose(2 * self._job.number("relays") + self._own_relay, 2 * self._own_relay + turn)
        frame.block_host.value = self._relay.choose(host, frame.worker)
        return self._relay.choose((number + 1).at_most(1), self._job.number("blocks_per_launch"))

    @contextmanager
    def blocks(self) -> Iterator[None]:
        """Loops over the blocks that this launch has time for. The methods below are for the current one."""
        code, job = self._code, self._job
        run = self._relay.choose(self._own_relay, job.number("phase") * job.number("workers") + self._frame.worker)
        progress = self._frame.scratch("progress") + job.number("phase") * (8 * len(PROGRESS))
        first_row, end_row = (job.pointer("run_bounds")[run + side] for side in (0, 1))
        tiles = (end_row - first_row + job.number("tile_rows") - 1) // job.number("tile_rows")
        tile_rows = (end_row - first_row + tiles - 1) // tiles.at_least(1)
        with code.loop(self._blocks_in_launch()), code.when(progress[0] < tiles):
            tiles_done, self._steps_done, tokens_done = (progress[field] for field in range(len(PROGRESS)))
            self._tokens_done = tokens_done
            self._tile = first_row + (tiles - 1 - tiles_done if self._backward else tiles_done) * tile_rows
            self._tile_rows = (end_row - self._tile).at_most(tile_rows)
            self._counts = job.pointer("counts") + self._tile * 8
            self._rows = job.pointer("rows") + self._tile * 8
            self._fill_block()
            bounds = job.pointer("token_bounds")
            start = bounds[run + 1] - tokens_done - self.tokens if self._backward else bounds[run] + tokens_done
            if self._recorded and not self._backward:
                # When no backward will follow, each worker writes all its blocks over one another.
                own = self._frame.block_host.value * job.number("block_tokens")
                start = job.number("no_tape").ne(0).choose(own, start)
            self._frame.block_start.value = start
            self._records = (
                job.pointer("records") + start * 8 if self._recorded else self._frame.scratch("block_records")
            )
            self.opens_tile = self._steps_done.eq(0)
            self.closes_tile = (self._steps_done + self._steps).eq(self._counts[0])
            if not self._backward:
                self._write_records()
            yield
            progress[0] = self.closes_tile.choose(tiles_done + 1, tiles_done)
            progress[1] = self.closes_tile.choose(0, self._steps_done + self._steps)
            progress[2] = tokens_done + self.tokens
        with code.when(progress[0] < tiles):
            job.pointer("report")[0] = 1

    def _fill_block(self) -> None:
        code, longest = self._code, self._counts[0]
        steps, tokens = code.variable(0), code.variable(0)
        with code.repeat() as only_while:
            done = self._steps_done + steps.value
            only_while(done < longest)
            if self.may_halt:
                only_while(self._job.number("halts").eq(0) | steps.value.eq(0))
            size = code.variable(0)
            with code.repeat() as count_while:
                count_while(size.value < self._tile_rows)
                count_while(self._counts[size.value] > (longest - 1 - done if self._backward else done))
                size.value += 1
            only_while(tokens.value + size.value <= self._job.number("block_tokens"))
            self._frame.scratch("step_sizes")[steps.value] = size.value
            steps.value += 1
            tokens.value += size.value
        self._steps, self.tokens = steps.value, tokens.value

    @contextmanager
    def steps(self) -> Iterator[tuple[Value, Value]]:
        """In the order that they run, gives each step's first token and its size. Tokens lie in forward order."""
        passed = self._code.variable(0)
        with self._code.loop(self._steps) as step:
            size = self._frame.scratch("step_sizes")[step]
            yield self.tokens - passed.value - size if self._backward else passed.value, size
            passed.value += size

    @contextmanager
    def tokens_of(self, first: Value, size: Value) -> Iterator[Token]:
        with self._code.loop(size) as place:
            yield Token(first + place, place, self._rows[place], self._records[first + place])

    @contextmanager
    def rows(self) -> Iterator[tuple[Value, Value]]:
        """Gives each row's place in the tile and in the batch."""
        with self._code.loop(self._tile_rows) as place:
            yield place, self._rows[place]

    def halt(self, has_ended: Callable[[Value], Value], exchange: Callable[[Value, Value, Value], None]) -> None:
        """`has_ended` takes a place. `exchange` takes a row, its place and another, and exchanges their carries."""
        code, rows, size = self._code, self._rows, self.tokens
        going = code.variable(size)
        with code.when(self._job.number("halts").ne(0)), code.loop(size) as passed:
            place = size - 1 - passed
            with code.when(has_ended(place)):
                going.value = last = going.value - 1
                row = rows[place]
                exchange(row, place, last)
                rows[place], rows[last], self._counts[last] = rows[last], row, self._steps_done + 1
        self.closes_tile = (self._steps_done + self._steps).eq(self._counts[0])

    def passes_tokens(self, period: int) -> Value:
        """The block takes the worker's count of tokens to or past a multiple of `period`."""
        return (self._tokens_done // period).ne((self._tokens_done + self.tokens) // period)

    @contextmanager
    def rows_passing_steps(self, period: int) -> Iterator[Value]:
        """The rows of the block's last step, if it takes the tile's count of steps to or past a multiple."""
        code = self._code
        passes = (self._steps_done // period).ne((self._steps_done + self._steps) // period)
        with code.when(passes), code.loop(self._frame.scratch("step_sizes")[self._steps - 1]) as place:
            yield self._rows[place]

    def resumes(self, place: Value) -> Value:
        """The row has begun in the other phase."""
        return self._job.pointer("steps_after" if self._backward else "steps_before")[self._tile + place].ne(0)

    def end_record(self, place: Value) -> Value:
        """Forward may ask once for each row, when the tile closes."""
        if self._backward:
            return self._job.pointer("end_records")[self._tile + place]
        record = self._code.variable(0)
        with self._code.when(self._job.pointer("steps_after")[self._tile + place].eq(0)):
            record.value = self._advance(place)
        if self._recorded:
            self._job.pointer("end_records")[self._tile + place] = record.value
        return record.value

    def _write_records(self) -> None:
        with self._code.when(self.opens_tile), self.rows() as (place, _):
            self._frame.scratch("cursors")[place] = 0
            with self._code.loop(self._job.pointer("steps_before")[self._tile + place]):
                self._advance(place)
        with self.steps() as (first, size), self._code.loop(size) as place:
            self._records[first + place] = self._advance(place)

    def _advance(self, place: Value) -> Value:
        return advance(self._job, self._rows[place], self._frame.scratch("cursors") + place * 8)


def advance(job: Job, row: Value, cursor: Value) -> Value:
    """Moves the row's cursor, at this address, past the next step that it takes or to its end. Gives the record."""
    code, length = row.code, job.pointer("lengths")[row]
    time, flags = code.variable(0), code.variable(0)
    with code.repeat() as only_while:
        passed = cursor.load()
        only_while(passed < length)
        cursor.store(passed + 1)
        time.value = job.number("reverse").ne(0).choose(length - 1 - passed, passed)
        with code.when(job.number("events").ne(0)):
            time.value = job.pointer("events")[job.pointer("offsets")[row] + time.value]
        only_while(job.number("marks").ne(0))
        position = time.value * job.number("marks_per_step") + row * job.number("marks_per_row")
        mark = (job.pointer("marks") + position).load(I8).convert("zext", I64)
        # A start brings a new state, which earlier detaches have no hold on; a later one cuts it too.
        flags.value = (mark & START).ne(0).choose(START, flags.value | mark & DETACH)
        only_while((mark & SKIP).ne(0))
    return time.value << FLAG_BITS | flags.value
