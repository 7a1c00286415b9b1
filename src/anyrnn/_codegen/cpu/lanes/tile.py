"""The sizes of a tile, where its values lie, and the loops that take it through a run of steps with no flags."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from llvmlite import ir

from anyrnn._codegen.cpu import pointwise
from anyrnn._codegen.cpu.code import I32, Code, Value, vector
from anyrnn._codegen.cpu.lanes.moves import READ, WRITE, move_row
from anyrnn._codegen.cpu.lanes.step import Step, Vectors
from anyrnn._codegen.cpu.schedule import CACHE_LINE, round_up
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.ops import POINTWISE
from anyrnn._compiler.slices import Port, Sliced

# A tile's state takes up to half of the first-level cache, and its chunk a part of the second.
TILE_BYTES, CHUNK_BYTES = 16 << 10, 256 << 10
MIN_CHUNK, MAX_CHUNK = 16, 64
MAX_REGISTERS = 4
ROW_LANES, ROW_CHUNK = 8, 128
UNROLLED, ROW_UNROLLED = 2, 1024
_JUMPS = ("floor", "ceil", "round", "trunc", "fmod", "copysign")

# Of a band of one row, the sequences that its steps take in place: the address for step 0, and the stride.
Streams = dict[Any, tuple[Value, Value]]


def may_contract(forward: Sliced, backward: Sliced | None) -> bool:
    """Not where a last bit may decide a spike, or where backward finds a maximum by its value."""
    if any(not node.dtype.is_floating_point or node.op in _JUMPS for node in ancestors(forward.results())):
        return False
    return backward is None or not any(node.op in ("eq", "ne") for node in ancestors(backward.results()))


def choose_sizes(forward: Sliced, register: int, contracts: bool) -> tuple[Vectors, int]:
    """With the steps in a chunk. Backward has the same."""
    if not forward.sizes:
        return Vectors(ROW_LANES, register, ROW_UNROLLED, contracts, True), ROW_CHUNK
    size, nbytes = forward.sizes[0], sum(entering.nbytes for entering, _, _ in forward.carry.values())
    widths = [
        register * count for count in (1, 2, MAX_REGISTERS) if count == 1 or register * count * nbytes <= TILE_BYTES
    ]
    widths = [width for width in widths if width <= size] or [1 << size.bit_length() - 1]
    lanes = min(widths, key=lambda width: round_up(size, width) * (1 + 0.25 * register / width))
    chunk = min(max(CHUNK_BYTES // (lanes * nbytes), MIN_CHUNK), MAX_CHUNK)
    return Vectors(lanes, register, UNROLLED, contracts, False), chunk


class Tile:
    def __init__(self, sliced: Sliced, vectors: Vectors, chunk: int) -> None:
        self.sliced, self.vectors, self.chunk = sliced, vectors, chunk
        self.is_masked = not sliced.sizes or sliced.sizes[0] % vectors.lanes > 0
        self.carry, self.carry_bytes = self._slots(sliced.carry)
        self.state, self.state_bytes = self._slots(sliced.state)
        self.totals = list(dict.fromkeys(node for node, _ in sliced.totals))
        self.total_sizes = [port.base.size for _, port in sliced.totals]
        results = {("output", at): node for at, (node, _) in enumerate(sliced.outputs)}
        results |= {("carry", at): leaving for at, (_, leaving, _) in sliced.carry.items()}
        given = {*sliced.reads, *(entering for entering, _, _ in sliced.carry.values())}

        state = {node for pair in sliced.state.values() for node in pair[:2] if node.op != "const"} - given
        again = ancestors(leaving for _, leaving, _ in sliced.state.values())
        costly = {
            node for node in again if node.args and node.op not in ("view", "cat") and not _is_cheap(node)
        } - state
        needed = set(ancestors([*results.values(), *self.totals], state | costly))
        self.kept = [node for node in again if node in costly and node in needed]
        self.again = None
        if self.kept or not state.isdisjoint(needed):
            forward = {("state", at): leaving for at, (_, leaving, _) in sliced.state.items()}
            entering = [node for node, _, _ in sliced.state.values()]
            self.again = Step(
                forward | {("kept", node): node for node in self.kept}, [], [*sliced.reads, *entering], vectors
            )
            needed.update(again)
        self.step = Step(results, self.totals, given | state | set(self.kept), vectors)
        self.reads = {node: port for node, port in sliced.reads.items() if node in needed}
        # Those that come and go at each step, by their keys in memory.
        self.ports: dict[Any, tuple[Node, Port]] = {
            node: (node, port) for node, port in self.reads.items() if port.base.kind is Kind.ROW
        }
        self.ports |= {("output", at): pair for at, pair in enumerate(sliced.outputs)}

        self.places: dict[Any, int] = {}  # in a worker's scratch memory
        self.pitches: dict[Any, int] = {}  # from step to step
        self.scratch_bytes = 0
        for node, port in self.reads.items():
            self._allocate(node, vectors.bytes_of(node), 1 if port.base.kind is Kind.SHARED else chunk)
        for key, node in [*results.items()][: len(sliced.outputs)] + [(("kept", node), node) for node in self.kept]:
            self._allocate(key, vectors.bytes_of(node), chunk)
        steps = [self.step, *filter(None, [self.again])]
        for node in dict.fromkeys([*self.totals, *itertools.chain(*(step.buffers for step in steps))]):
            self._allocate(("buffer", node), vectors.bytes_of(node))
        self._allocate("spare", max(self.carry_bytes, self.state_bytes))
        self._allocate("terms", max(step.terms_bytes() for step in steps))
        self._allocate("edges", 8 * (chunk + 3))
        # Each run begins in a slot of its own, since a start may come between it and the last.
        self._allocate("states", self.state_bytes, 2 * chunk + 2 if self.again else 0)

    def _slots(self, carry: dict[int, tuple[Node, Node, Any]]) -> tuple[dict[int, int], int]:
        *starts, end = itertools.accumulate((self.vectors.bytes_of(node) for node, _, _ in carry.values()), initial=0)
        return dict(zip(carry, starts)), end + CACHE_LINE * (end % 1024 == 0 and end > 0)

    def _allocate(self, key: Any, nbytes: int, count: int = 1) -> None:
        self.places[key], self.pitches[key] = self.scratch_bytes, nbytes * (count > 1)
        self.scratch_bytes += round_up(nbytes * count, CACHE_LINE) + CACHE_LINE

    @property
    def tiles(self) -> tuple[int, int]:
        """Along all other axes, and along that of the lanes."""
        sizes = self.sliced.sizes
        return math.prod(sizes[1:]), -(-sizes[0] // self.vectors.lanes) if sizes else 1

    def run(
        self,
        scratch: Value,
        slot: Value,
        states: Value,
        first: Value,
        end: Value,
        valid: tuple[Value, Value],
        backward: bool,
        streams: Streams,
    ) -> None:
        """The carry is in `slot`. `states` has the forward's, as step 0 would have found it, and all that follow."""
        with scratch.code.apart(
            [scratch, slot, states, first, end, *valid, *itertools.chain(*streams.values())]
        ) as code:
            scratch, slot, states, first, end, low, high, *rest = code.parameters
            streams = dict(zip(streams, zip(rest[::2], rest[1::2])))
            numbers = code.lane_numbers(self.vectors.lanes)
            low, high = (bound.convert("trunc", I32).splat(numbers.lanes) for bound in (low, high))
            mask = (numbers >= low) & (numbers < high) if self.is_masked else None
            memory = self._buffers(scratch, [*self.step.buffers, *self.totals])
            totals = [
                (memory[node], scratch + self.places["buffer", node], node)
                for node in self.totals
                if self._is_small(node)
            ]
            for own, kept, node in totals:
                self._copy(own, kept, node)
            carried = _Carried(self, self.step, "carry", scratch, slot)
            with code.loop(end - first) as passed:
                step = end - 1 - passed if backward else first + passed
                memory |= self._at_step(scratch, step)
                outside = {key: start + step * stride for key, (start, stride) in streams.items()}
                for key, address in outside.items():
                    node, port = self.ports[key]
                    memory[key] = self._on_stack(code, node)
                    if key is node:
                        move_row(READ, node, port, memory[key], address, self.vectors.lanes)
                for at, (entering, leaving, _) in self.sliced.state.items():
                    memory[entering] = states + (step * self.state_bytes + self.state[at])
                    if leaving not in self.reads and leaving.op not in ("const", "input"):
                        memory[leaving] = memory[entering] + self.state_bytes
                carried.step(memory, slot, slot, mask)
                for key in (key for key in outside if key not in self.reads):
                    move_row(WRITE, *self.ports[key], memory[key], outside[key], self.vectors.lanes)
            carried.store(slot)
            for own, kept, node in totals:
                self._copy(kept, own, node)

    def run_again(self, scratch: Value, states: Value, first: Value, end: Value) -> None:
        assert self.again is not None
        with scratch.code.apart([scratch, states, first, end]) as code:
            scratch, states, first, end = code.parameters
            memory = self._buffers(scratch, self.again.buffers)
            carried = _Carried(self, self.again, "state", scratch, states + first * self.state_bytes)
            with code.loop(end, first) as step:
                slot = states + step * self.state_bytes
                carried.step(memory | self._at_step(scratch, step), slot, slot + self.state_bytes, None)
                carried.store(slot + self.state_bytes)

    def _is_small(self, node: Node) -> bool:
        return node.size <= self.vectors.unrolled and (node.op != "across" or node.size == 1)

    def _on_stack(self, code: Code, node: Node) -> Value:
        """LLVM then keeps it in registers."""
        lanes = self.vectors.lanes if node.kind is Kind.ROW else 1
        return code.reserve(ir.ArrayType(vector(pointwise.memory_type(node.dtype), lanes), node.size))

    def _buffers(self, scratch: Value, nodes: Iterable[Node]) -> dict[Any, Value]:
        return {
            node: self._on_stack(scratch.code, node) if self._is_small(node) else scratch + self.places["buffer", node]
            for node in nodes
        }

    def _at_step(self, scratch: Value, step: Value) -> dict[Any, Value]:
        keys = [*self.reads, *(key for key in self.places if type(key) is tuple and key[0] in ("output", "kept"))]
        found = {key: scratch + (step * self.pitches[key] + self.places[key]) for key in keys}
        return found | {node: found["kept", node] for node in self.kept}

    def _copy(self, target: Value, source: Value, node: Node) -> None:
        lanes = self.vectors.lanes if node.kind is Kind.ROW else 1
        if not self._is_small(node):
            target.code.copy(target, source, node.nbytes * lanes)
            return
        for offset in range(0, node.nbytes * lanes, node.dtype.itemsize * lanes):
            (target + offset).store((source + offset).load(vector(pointwise.memory_type(node.dtype), lanes)))


class _Carried:
    """A carry during a run. Its small leaves are in registers."""

    def __init__(self, tile: Tile, step: Step, role: str, scratch: Value, slot: Value) -> None:
        self._tile, self._step, self._role, self._scratch = tile, step, role, scratch
        self._offsets = getattr(tile, role)
        self._leaves = {at: entering for at, (entering, _, _) in getattr(tile.sliced, role).items()}
        small = {at: node for at, node in self._leaves.items() if tile._is_small(node)}
        self._small = {at: [tile._on_stack(slot.code, node) for _ in range(2)] for at, node in small.items()}
        for at, node in small.items():
            tile._copy(self._small[at][0], slot + self._offsets[at], node)

    def step(self, memory: dict[Any, Value], source: Value, target: Value, mask: Value | None) -> None:
        tile, late = self._tile, []
        for at, node in self._leaves.items():
            key, offset = (self._role, at), self._offsets[at]
            if at in self._small:
                memory[node], memory[key] = self._small[at]
            elif source is target and not self._step.may_overwrite(node, key):
                memory[node], memory[key] = source + offset, self._scratch + (tile.places["spare"] + offset)
            else:
                memory[node], memory[key] = source + offset, target + offset
                continue
            late.append((memory[node], memory[key], node))
        self._step.emit(source.code, memory, mask, self._scratch + tile.places["terms"])
        for copy in late:
            tile._copy(*copy)

    def store(self, slot: Value) -> None:
        for at, (held, _) in self._small.items():
            self._tile._copy(slot + self._offsets[at], held, self._leaves[at])


def _is_cheap(node: Node) -> bool:
    return node.op in POINTWISE and POINTWISE[node.op].cheap
