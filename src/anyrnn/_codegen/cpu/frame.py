"""How generated code finds its arguments and its memory."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from anyrnn._codegen.cpu.code import POINTER, Code, Value
from anyrnn._codegen.cpu.schedule import CACHE_LINE, Buffer, Region, Schedule, round_up
from anyrnn._compiler.ir import Node
from anyrnn._compiler.sizes import FIXED, Extents

# A worker's scratch memory begins with these, which let a launch go on where the last one stopped.
PROGRESS = ("tiles_done", "steps_done", "tokens_done")


@dataclass
class JobLayout:
    """A launch's arguments are an array of int64, with a place for each key that the code asks for."""

    places: dict[Hashable, int] = field(default_factory=dict)
    size: int = 0

    def place(self, key: Hashable, count: int) -> int:
        if key not in self.places:
            self.places[key] = self.size
            self.size += count
        return self.places[key]


class Job:
    def __init__(self, layout: JobLayout, address: Value) -> None:
        self._layout, self._address = layout, address

    def number(self, key: Hashable) -> Value:
        return self._address[self._layout.place(key, 1)]

    def pointer(self, key: Hashable) -> Value:
        return (self._address + 8 * self._layout.place(key, 1)).load(POINTER)

    def row(self, key: Hashable, row: Value, time: Value | int = 0) -> Value:
        """The address of a row in one of the caller's tensors, which takes three places: its start and strides."""
        place = self._layout.place(key, 3)
        return self.pointer(key) + (row * self._address[place + 1] + time * self._address[place + 2])

    def has(self, key: Hashable) -> Value:
        """Such a tensor."""
        return self._address[self._layout.place(key, 3)].ne(0)

    def row_stride(self, key: Hashable) -> Value:
        return self._address[self._layout.place(key, 3) + 1]

    def time_stride(self, key: Hashable) -> Value:
        return self._address[self._layout.place(key, 3) + 2]


def scratch_layout(
    schedule: Schedule, tile_rows: int, block_tokens: int, unit: int = CACHE_LINE, extents: Extents = FIXED
) -> dict[Hashable, int]:
    """Where each part of a worker's scratch memory begins, with the capacities and the size of it all."""
    unit = 2 if schedule.row_weight > 1 or schedule.most_rows(extents) < unit else unit
    rows, tokens = round_up(tile_rows, unit), round_up(block_tokens, unit)
    outers = [(node.params[0], total.pitch) for node, total in schedule.accumulators.items() if node.op == "outer"]
    sizes = {
        "progress": CACHE_LINE,
        "accumulators": schedule.accumulator_bytes,
        "cursors": 8 * rows,
        "step_sizes": 8 * tokens,
        "block_records": 8 * tokens,
        "block_rows": 8 * tokens,
        "block_panels": max((max(tokens, extents(vectors)) * pitch for vectors, pitch in outers), default=0),
        Region.STEP: schedule.region_bytes(Region.STEP, rows, extents),
        Region.BLOCK: schedule.region_bytes(Region.BLOCK, tokens, extents),
    }
    layout: dict[Hashable, int] = {"tile_rows": tile_rows, "block_tokens": block_tokens}
    layout.update({("capacity", Region.STEP): rows, ("capacity", Region.BLOCK): tokens})
    end = 0
    for part, size in sizes.items():
        layout[part] = end
        end += round_up(size, CACHE_LINE)
    # Only a call that is long enough to spill its sums adds room for their totals.
    layout["scratch_bytes"] = layout["totals"] = end
    return layout


class Frame:
    """One worker's view of a launch."""

    def __init__(self, code: Code, job: Job, schedule: Schedule, worker: Value) -> None:
        self.code, self.job, self.schedule, self.worker = code, job, schedule, worker
        self.block_host = code.variable(worker)  # whose scratch memory holds the block's values
        self.block_start = code.variable(0)  # the number of the block's first token, within the call

    def share(self, count: Value | int) -> tuple[Value, Value]:
        """This worker's part of `range(count)`."""
        workers = self.job.number("workers")
        return self.worker * count // workers, (self.worker + 1) * count // workers

    def scratch(self, part: Hashable) -> Value:
        owner = self.block_host.value if part is Region.BLOCK else self.worker
        return self.job.pointer("scratch") + (owner * self.job.number("scratch_bytes") + self.job.number(part))

    def entry(self, buffer: Buffer, token: Value | int, row: Value | int = 0) -> Value:
        """The address for a token of the block, which is `row` of its step."""
        if buffer.region is Region.ROW:  # the caller must find the token's row
            return self.job.pointer((Region.ROW, buffer.offset))
        if buffer.region is Region.TAPE:
            start, index = self.job.pointer("tape"), self.block_start.value + token
        else:
            start = self.scratch(buffer.region)
            index = self.code.value(row if buffer.region is Region.STEP else token)
        capacity = self.job.number(("capacity", buffer.region))
        return start + (capacity * buffer.offset + buffer.stagger + index * buffer.pitch)

    def address(self, node: Node, token: Value | int) -> tuple[Value, int]:
        """Where a row value begins for the first token of a step or block, and the pitch to the next."""
        buffer = self.schedule.buffers[self.schedule.base(node)]
        return self.entry(buffer, token) + self.schedule.layout(node).offset * node.dtype.itemsize, buffer.pitch
