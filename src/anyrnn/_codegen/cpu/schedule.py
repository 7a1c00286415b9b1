"""Groups a sweep's nodes into passes over memory, and decides where each value lives.

Pointwise ops of one shape, and the reductions over them, share a pass and hand their values on in registers.
Whatever leaves a pass gets a buffer. A view is only a way to address its source's buffer.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anyrnn._compiler.ir import Kind, Node, Shape
from anyrnn._compiler.ops import FUNCTIONS, READ_DENSELY, REDUCTIONS
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.passes import places_in
from anyrnn._compiler.sizes import Extents, Size, Undecided, count_extents, is_multiple, typical
from anyrnn._compiler.views import Strides

CACHE_LINE = 64
MAX_FRINGE = 3
# So many vectors in a row are enough for a product to run at full rate.
MANY_VECTORS = 16
# A worker spills its partial sums into its totals after so many tokens, which is some tens of blocks.
SPILL_TOKENS = 1 << 13
# A worker takes fewer rows at once where their values would fill more than this.
MAX_SCRATCH_BYTES = 32 << 20


class Region(enum.StrEnum):
    STEP = "one entry for each row of a step"
    BLOCK = "one for each token of a block"
    TAPE = "one for each token of the call"
    ROW = "one for each row of the call, in a tensor of its own"


class Buffer(NamedTuple):
    region: Region
    offset: int  # the pitches of the region's earlier buffers; times its capacity, that is where this one begins
    pitch: int  # bytes from one entry to the next
    stagger: int  # shifts it, so that buffers do not all meet in the same cache sets


class Store(NamedTuple):
    value: Node
    buffer: Buffer
    layout: Strides
    adds: bool = False


@dataclass
class Pass:
    """One loop over `shape` for each token."""

    shape: Shape
    nodes: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def axis(self) -> int | None:
        """That of its reductions, which is the innermost loop."""
        return next((node.params for node in self.nodes if node.op in REDUCTIONS), None)

    @property
    def costly(self) -> bool:
        """Has a function such as tanh. With two, the loop would run out of registers and wait on itself."""
        return any(node.op in FUNCTIONS for node in self.nodes)


class Panels(NamedTuple):
    """A weight as the right factor of a product."""

    base: Node
    start: int  # this and the strides count elements of `base`
    down: int
    across: int
    depth: int
    width: int


class Accumulator(NamedTuple):
    """A worker's share of a sum over rows and steps: `[height, width]` within rows of `pitch` bytes."""

    offset: int
    height: int
    width: int
    pitch: int
    transposed: bool


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Schedule:
    def __init__(self, sweep: Sweep, lanes: int, placed: Sequence[Node] = ()) -> None:
        """The `placed` values go straight to tensors of rows."""
        self.sweep, self.lanes = sweep, lanes
        self.pitches = dict.fromkeys(Region, 0)  # of all of a region's buffers together
        self.slack = dict.fromkeys(Region, 0)
        self.buffers: dict[Node, Buffer] = {}
        # A row counts as so many ordinary ones, as when it is a whole batch.
        nodes = sweep.before + sweep.loop + sweep.after
        counts = [typical(node.params[0]) for node in nodes if node.op in ("matmul", "outer")]
        carry_bytes = typical(sum(node.nbytes for node, _ in sweep.carry.values()))
        self.row_weight = min(counts, default=max(carry_bytes >> 13, 1))
        self.extents = count_extents([sweep.row_values(), sweep.constants, sweep.tape, sweep.once, sweep.row_sums])
        if count_extents(
            [node.params[1:] if node.op == "matmul" else node.shape for node in nodes if _is_packed(node)]
        ):
            raise Undecided
        # Forward and backward lay out the tape alike, because it comes first and depends on nothing else.
        self.tape = {node: self._allocate(node, Region.TAPE) for node in sweep.tape}
        self._given = {*sweep.inputs, *sweep.constants, *(sweep.tape if sweep.backward else ())}
        self._rows = [*sweep.constants, *placed]
        by_row = [Buffer(Region.ROW, at, node.nbytes, 0) for at, node in enumerate(self._rows + sweep.row_sums)]
        self.buffers.update(zip(self._rows, by_row))
        self.row_sums = dict(zip(sweep.row_sums, by_row[len(self._rows) :]))
        self.buffers.update({node: buffer for node, buffer in self.tape.items() if self.base(node) is node})
        stages = {"before": sweep.before, "loop": sweep.loop, "after": sweep.after}
        entering = [node for node, _ in sweep.carry.values()]
        self._stage = {node: name for name, nodes in stages.items() for node in nodes} | dict.fromkeys(entering, "loop")
        self._outlives_step = {
            *(self.base(arg) for node in sweep.after if node.op != "view" for arg in node.args),
            *map(self.base, sweep.outputs.values()),
        }
        self.carry = {position: self._allocate(node, Region.STEP) for position, (node, _) in sweep.carry.items()}
        self.stages = {name: self._group(name, nodes) for name, nodes in stages.items()}
        self.checks = [node for node in self._stage if node.op == "checked"]
        self._store_what_leaves_passes()
        self.panels = self._lay_out_panels()
        self.accumulators = self._lay_out_accumulators()
        # A product of several vectors for each token adds to its sum once for each.
        vectors = max((typical(node.params[0]) for node in self.accumulators if node.op == "outer"), default=1)
        self.spill_tokens = max(SPILL_TOKENS // (1 if vectors >= MANY_VECTORS else vectors), 1)

    def base(self, node: Node) -> Node:
        """The node whose buffer holds this one's elements."""
        return node if node in self._given else node.base

    def stage_of(self, row_sum: Node) -> str:
        return self._stage.get(self.base(row_sum), "after")

    def layout(self, node: Node) -> Strides:
        layout: Strides = Strides.dense(node.shape) if self.base(node) is node else node.params
        return layout

    def shared_operand(self, node: Node) -> tuple[Node, Strides]:
        """A weight is read in place where its last dimension allows vector loads; else from a dense copy."""
        layout = self.layout(node)
        return (node.base, layout) if layout.strides[-1:] in ((), (0,), (1,)) else (node, Strides.dense(node.shape))

    def buffer(self, node: Node) -> Buffer:
        if node not in self.buffers:
            brief = self._stage.get(node) == "loop" and node not in self._outlives_step
            self.buffers[node] = self._allocate(node, Region.STEP if brief else Region.BLOCK)
        return self.buffers[node]

    def most_rows(self, extents: Extents) -> int:
        return max(MAX_SCRATCH_BYTES // (extents(sum(self.pitches.values())) + 1), 1)

    def region_bytes(self, region: Region, capacity: int, extents: Extents) -> int:
        """Every buffer is aligned if `capacity` is a multiple of CACHE_LINE, or the rows are heavy."""
        return capacity * extents(self.pitches[region]) + self.slack[region]

    def _allocate(self, node: Node, region: Region) -> Buffer:
        vector = 4 * self.lanes
        pitch = node.nbytes
        if node.op == "matmul":
            pitch += -node.params[2] * 4 % vector
        if isinstance(pitch, Size):
            pitch *= 1 if is_multiple(pitch, 4) else 4  # keeps later floats aligned
        elif pitch >= vector or (self.row_weight > 1 and region is not Region.TAPE):
            pitch = round_up(pitch, vector)
        if is_multiple(
            pitch, 128 if isinstance(pitch, Size) else 1024
        ):  # such a column would fall into a few cache sets
            pitch += CACHE_LINE
        buffer = Buffer(region, self.pitches[region], pitch, self.slack[region])
        self.pitches[region] += pitch
        self.slack[region] += 5 * CACHE_LINE
        return buffer

    def _group(self, stage: str, nodes: list[Node]) -> list[Pass | Node]:
        items: list[Pass | Node] = []
        ready: dict[Node, int] = {}  # the item that completes a node

        def join(
            shape: Shape, operands: tuple[Node, ...], costly: bool = False, axis: int | None = None
        ) -> tuple[Pass, int]:
            """The last pass of this shape, if the operands are complete before it or in its registers."""
            earliest = 0
            for operand in operands:
                if (position := ready.get(self.base(operand))) is not None:
                    earliest = max(earliest, position + (not _in_registers(operand, items[position])))
            for position in reversed(range(earliest, len(items))):
                if isinstance(item := items[position], Pass) and item.shape == shape:
                    if costly and item.costly:
                        break
                    if axis is None or item.axis in (None, axis):
                        return item, position
            items.append(item := Pass(shape))
            return item, len(items) - 1

        for node in nodes:
            if node.op in READ_DENSELY:
                items.append(node)
                ready[node] = len(items) - 1
            elif node.op == "cat":
                for part, layout in places_in(node):
                    item, position = join(part.shape, (part,))
                    item.stores.append(Store(part, self.buffer(node), layout))
                    ready[node] = max(ready.get(node, 0), position)
            elif node.op in REDUCTIONS:
                item, ready[node] = join(node.args[0].shape, node.args, axis=node.params)
                item.nodes.append(node)
            elif node.op != "view":
                item, ready[node] = join(node.shape, node.args, node.op in FUNCTIONS)
                item.nodes.append(node)
            elif node in self.tape:  # a slice is kept without the rest of its source
                item, _ = join(node.shape, (node,))
                item.stores.append(Store(node, self.tape[node], Strides.dense(node.shape)))
        for node, buffer in self.row_sums.items():
            if self.stage_of(node) == stage:
                join(node.shape, (node,))[0].stores.append(Store(node, buffer, Strides.dense(node.shape), True))
        return items

    def _store_what_leaves_passes(self) -> None:
        sweep = self.sweep
        items = [item for stage in self.stages.values() for item in stage]
        carried = [node for pair in sweep.carry.values() for node in pair]
        from_memory = [*sweep.inputs, *sweep.outputs.values(), *carried, *sweep.tape, *self._rows]
        for item in items:
            if isinstance(item, Pass):
                from_memory += [node for node in reads(item) if node.op != "const"]
                from_memory += [node for node in item.nodes if node.op in REDUCTIONS]
            else:
                from_memory += [item, *item.args]
        stored = {self.base(node): None for node in from_memory if node.kind is Kind.ROW}
        for node in stored:
            self.buffer(node)
        for item in items:
            if isinstance(item, Pass):
                leaving = [node for node in item.nodes if node in stored and node.op not in REDUCTIONS]
                item.stores += [Store(node, self.buffers[node], Strides.dense(node.shape)) for node in leaving]

    def weight_of(self, product: Node) -> Panels:
        weight, (_, depth, width) = product.args[1], product.params
        layout = self.layout(weight)
        strides = iter(layout.strides)
        down, across = (next(strides) if size > 1 else 0 for size in (depth, width))
        return Panels(weight.base, layout.offset, down, across, depth, width)

    def split_columns(self, width: int, other: int) -> tuple[int, int]:
        """The panels and the fringe of a product. `other` is the size along which a fringe's vectors would run."""
        panels, rest = divmod(width, self.lanes)
        if rest <= min(MAX_FRINGE, 3 * self.lanes // 8) and other >= 4 * self.lanes * rest:
            return panels, rest
        return panels + 1, 0

    def _lay_out_panels(self) -> dict[Panels, int]:
        offsets: dict[Panels, int] = {}
        self.panel_bytes = 0
        for node in self._stage:
            if node.op == "matmul" and (panels := self.weight_of(node)) not in offsets:
                offsets[panels] = self.panel_bytes
                self.panel_bytes += round_up(4 * panels.depth * round_up(panels.width, self.lanes), CACHE_LINE)
        return offsets

    def _lay_out_accumulators(self) -> dict[Node, Accumulator]:
        accumulators = {}
        self.accumulator_bytes = 0
        for node in self.sweep.sums:
            height, width = node.params[1:] if node.op == "outer" else (1, node.size)
            # The width is rounded up to whole vectors, which wastes most of a narrow product.
            transposed = node.op == "outer" and 3 * width * round_up(height, self.lanes) < 2 * height * round_up(
                width, self.lanes
            )
            height, width = (width, height) if transposed else (height, width)
            pitch = 4 * round_up(width, self.lanes)
            accumulators[node] = Accumulator(self.accumulator_bytes, height, width, pitch, transposed)
            self.accumulator_bytes += round_up(height * pitch, CACHE_LINE)
        return accumulators


def _is_packed(node: Node) -> bool:
    """It has panels or an accumulator, whose sizes are fixed."""
    return node.op == "matmul" or node.kind is Kind.SUMMED


def _in_registers(node: Node, item: Pass | Node) -> bool:
    return isinstance(item, Pass) and node.op not in REDUCTIONS and node in item.nodes


def reads(item: Pass) -> list[Node]:
    """What a pass uses but does not compute."""
    used = [arg for node in item.nodes for arg in node.args] + [store.value for store in item.stores]
    return [node for node in dict.fromkeys(used) if not _in_registers(node, item)]
