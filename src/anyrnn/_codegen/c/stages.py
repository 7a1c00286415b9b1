"""Writes the stages that take a block of steps through a step.

A product that can wait for a whole block is a stage, since that reads its weight once. Each other stage is a loop over
the block's steps, and over the tiles of a sliced state. Values pass from stage to stage in sequences.
"""

import contextlib
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from anyrnn._codegen.c.loops import comment_on, domain_of, write_pass
from anyrnn._codegen.c.lower import Lowered
from anyrnn._codegen.c.storage import Scratch, Tables
from anyrnn._codegen.c.text import Place, Text, address, words
from anyrnn._codegen.c.tiles import Tiles
from anyrnn._compiler.ir import Kind, Node, StepGraph, ancestors
from anyrnn._compiler.partition import Sweep, backward_sweep, forward_sweep
from anyrnn._compiler.passes import WHOLE, Passes
from anyrnn._compiler.pipeline import Part, Pipeline
from anyrnn._compiler.slices import Carry, Port, Sliced
from anyrnn._compiler.time import constant_over_time, following
from anyrnn._compiler.views import Strides, dense_strides
from anyrnn._core.errors import NotFusable

# A smaller product is as fast step by step, and needs no sequences.
MIN_BLOCK_DEPTH, MIN_BLOCK_WEIGHTS = 4, 1024


class Stream(NamedTuple):
    """A value for each step of a block. With a pitch of 0, it is the same for all."""

    start: Place
    pitch: int


class Stages:
    def __init__(
        self, lowered: Lowered, step: StepGraph, members: Sequence[str], tables: Tables, scratch: Scratch, block: str
    ) -> None:
        """`members` hold the state's leaves, and `block` names the most steps in a block."""
        self._lowered, self._step, self._members, self._block = lowered, step, members, block
        self._tables, self._scratch = tables, scratch
        self._forward = forward_sweep(lowered.graph, step, [])
        self.outputs = list(self._forward.outputs.values())
        self.tiled: dict[int, tuple[Tiles, Port]] = {}  # the leaves that lie tile after tile
        self.streams: dict[Node, Stream] = {}
        # A maximum is found by its value, which a compiler may round otherwise in another pass.
        self._repeats = not any(node.op in ("eq", "ne") for node in ancestors(step.results()))

    def write(self, once: Text, text: Text, may_slice: bool) -> None:
        """`streams` must have the inputs, and will have the outputs. `once` runs ahead of all blocks."""
        if may_slice and (parts := self._parts()):
            for part in parts:
                self._write_part(text, part)
            return
        nodes = ancestors([*self.outputs, *(new for _, new in self._forward.carry.values())])
        constant = {node for node in constant_over_time(nodes, self._step.context) if node.op not in ("input", "view")}
        needed = {arg.base for node in nodes if node not in constant and node.op != "view" for arg in node.args}
        needed.update(node.base for node in (*self.outputs, *(new for _, new in self._forward.carry.values())))
        if results := sorted(constant & needed, key=lambda node: node.index):
            for node in results:
                arena, start, ctype = self._scratch.take(node)
                self.streams[node] = Stream(Place(address(arena, start), ctype), 0)
            self._scratch.keep()
            once("/* From the context alone. */")
            self._write_loop(once, results, {}, self._step.inputs, over_time=False)
        self._write_stages(text, self.outputs, self._forward.carry, set(self.streams))

    def _parts(self) -> list[Part]:
        graph, step = self._lowered.graph, self._step
        with contextlib.suppress(NotFusable):
            pipeline = Pipeline(step, self._forward, backward_sweep(graph, step, []), _runs_in_tiles)
            return [] if pipeline.is_narrow else pipeline.forward.parts
        return []

    def _write_part(self, text: Text, part: Part) -> None:
        if isinstance(part.work, Sliced):
            self._write_tiles(text, part.work)
            return
        positions = part.group.positions if isinstance(part.work, Sweep) and part.group else ()
        self._write_stages(text, part.gives, {at: self._forward.carry[at] for at in positions}, set(self.streams))

    def _write_stages(self, text: Text, results: Sequence[Node], carry: Carry, given: set[Node]) -> None:
        leaving = [new for _, new in carry.values()]
        nodes = [node for node in ancestors([*results, *leaving], given) if node.kind is Kind.ROW and node not in given]
        late, feeds = following((old for old, _ in carry.values()), nodes), set(ancestors(leaving, given))
        products = [node for node in nodes if _is_large_product(node) and not (node in late and node in feeds)]
        before, after = [node for node in products if node not in late], [node for node in products if node in late]
        # Each stage computes what its roots need, unless an earlier one has.
        roots: list[tuple[Iterable[Node], Carry]] = []
        for product in before:
            roots += [(product.args[:1], {}), ([product], {})]
        in_loop = late.intersection(nodes) - following(after, nodes)
        roots.append(([*leaving, *in_loop, *(() if after else results)], carry))
        for product in after:
            roots += [(product.args[:1], {}), ([product], {})]
        roots.append((results, {}))

        stages, owner = [], dict.fromkeys(given, -1)
        for number, (wanted, own_carry) in enumerate(roots):
            own = [node for node in ancestors(wanted, owner) if node not in owner and node.kind is Kind.ROW]
            own = [node for node in own if node in results or node.op not in ("view", "const")]
            owner.update(dict.fromkeys(own, number))
            stages.append((own, own_carry))
        passed = {*results, *(node.base for node in leaving if owner.get(node.base) != 2 * len(before))}
        for node, number in owner.items():
            reads = [arg if arg in owner else arg.base for arg in node.args] if number >= 0 else []
            passed.update(arg for arg in reads if owner.get(arg) != number)
        for own, own_carry in stages:
            if len(own) == 1 and own[0] in products:
                self._write_product(text, own[0])
            elif own or own_carry:
                self._write_loop(text, [node for node in own if node in passed], own_carry, set(self.streams))

    def _stream(self, node: Node) -> Stream:
        if node not in self.streams:
            arena, start, ctype = self._scratch.take(node, for_block=True)
            self.streams[node] = Stream(Place(address(arena, (self._block, start)), ctype), node.size)
        return self.streams[node]

    def _packed(self, product: Node) -> str:
        return self._tables.add_matrix(self._lowered.value(product.args[1]).reshape(product.params[1:]))

    def _write_product(self, text: Text, node: Node) -> None:
        (m, k, n), source, result = node.params, node.args[0], self._stream(node).start.pointer
        is_view = source not in self.streams
        (start, _), pitch = self.streams[source.base if is_view else source]
        rows, weight = address(start, source.params.offset if is_view else 0), self._packed(node)
        text("", comment_on([node]))
        self._scratch.passes += 1
        if m == 1 or pitch == m * k:
            text(f"product({result}, {rows}, {pitch if m == 1 else k}, {weight}, n{f' * {m}' * (m > 1)}, {k}, {n});")
            return
        with text.loop("t", "n"):
            result, rows = address(result, ("t", m * n)), address(rows, ("t", pitch))
            text(f"product({result}, {rows}, {k}, {weight}, {m}, {k}, {n});")

    def _write_loop(
        self, text: Text, results: Sequence[Node], carry: Carry, given: Collection[Node], over_time: bool = True
    ) -> None:
        nodes = ancestors([*results, *(new for _, new in carry.values())], given)
        shared = {node for node in nodes if node.kind is Kind.SHARED and node.op not in ("view", "const")}
        nodes = ancestors([*results, *(new for _, new in carry.values())], {*given, *shared})
        streams: dict[Any, Stream] = {node: self.streams[node] for node in nodes if node in given}
        streams |= {("output", at): self._stream(node) for at, node in enumerate(results)}
        readers = [node for node in nodes if node.op != "view" and node not in given and node not in shared]
        read = {arg.base for node in readers for arg in node.args[: 1 if node.op == "matmul" else None]}
        tables = {node: Place("") for node in nodes if node in shared}  # a product's weight gets one of its own
        tables |= {node: self._tables.add(self._lowered.value(node)) for node in tables if node in read}
        wanted = {("output", at): node for at, node in enumerate(results)}
        homes = {at: self._members[at] for at in carry}
        text("")
        with text.block():
            self._write_steps(text, wanted, carry, homes, streams, tables, {}, over_time)

    def _write_tiles(self, text: Text, sliced: Sliced) -> None:
        tiles = Tiles(sliced, self._lowered.value)
        self.tiled |= {at: (tiles, port) for at, (_, _, port) in tiles.carry.items()}
        axes = [f"tile{axis}" for axis in range(len(tiles.counts))]
        text("", "/* The state tile by tile, each of which stays in the cache through the block. */")
        for node in tiles.sums:
            start = self._stream(node).start
            text(f"memset({start.pointer}, 0, (size_t)n * {node.size} * sizeof({start.ctype}));")

        def of_tile(pointer: str, size: int) -> str:
            return address(pointer, *zip(axes, [stride * size for stride in dense_strides(tiles.counts)]))

        streams: dict[Any, Stream] = {}
        for key, (whole, steps) in tiles.sequences.items():
            start, pitch = self._stream(whole)
            streams[key] = Stream(start._replace(pointer=address(start.pointer, *zip(axes, steps))), pitch)
        for node, tensor in tiles.weights.items():
            table = self._tables.add(tensor)
            streams[node] = Stream(table._replace(pointer=of_tile(table.pointer, node.size)), 0)
        carry = {at: (old, new) for at, (old, new, _) in tiles.carry.items()}
        homes = {at: of_tile(self._members[at], old.size) for at, (old, _) in carry.items()}
        with contextlib.ExitStack() as stack:
            for axis, count in reversed([*zip(axes, tiles.counts)]):
                stack.enter_context(text.loop(axis, count))
            self._write_steps(text, tiles.results, carry, homes, streams, {}, tiles.layouts)

    def _write_steps(
        self,
        text: Text,
        results: dict[Any, Node],
        carry: Carry,
        homes: dict[int, str],
        streams: dict[Any, Stream],
        tables: dict[Node, Place],
        layouts: dict[Any, Strides],
        over_time: bool = True,
    ) -> None:
        """The carry is copied from its `homes` in the state and back, since those may be unaligned."""
        scratch, given = self._scratch, [*streams, *tables, *(old for old, _ in carry.values())]
        results = {("carry", at): new for at, (_, new) in carry.items()} | results
        passes = Passes(results, [], [key for key in given if isinstance(key, Node)], domain_of, self._repeats)
        scratch.begin_stage()
        scratch.passes += len(passes.items)
        memory: dict[Any, Place] = dict(tables)
        late = []
        for at, (old, _) in carry.items():
            memory[old] = memory["carry", at] = scratch.temporary(text, f"state{at}", old)
            if not passes.may_overwrite(old, ("carry", at)):
                memory["carry", at] = scratch.temporary(text, f"next{at}", old)
                late.append(_copy(f"state{at}", f"next{at}", old.size))
        for node in passes.buffers:
            memory[node] = scratch.temporary(text, f"m{node.index}", node)
        for arg in {arg for node in passes.nodes if node.op in WHOLE for arg in node.args if arg.op == "const"}:
            memory[arg] = self._tables.add(torch.full(arg.shape, arg.params, dtype=arg.dtype))
        names = {key: f"m{key.index}" if isinstance(key, Node) else f"out{key[1]}" for key in streams}
        memory |= {key: stream.start._replace(pointer=names[key]) for key, stream in streams.items()}
        memory |= {node: memory[key] for node, key in passes.homes.items()}

        text(*(_copy(f"state{at}", homes[at], old.size) for at, (old, _) in carry.items()))
        with text.loop("t", "n") if over_time else contextlib.nullcontext():
            body = Text(text.depth)
            for item in passes.items:
                write_pass(body, item, memory, passes.in_memory(item), layouts, self._packed)
            used = words(str(body))
            for key, ((start, ctype), pitch) in streams.items():
                if names[key] in used:
                    constant = "const " if isinstance(key, Node) else ""
                    text(f"{constant}{ctype} *const {names[key]} = {address(start, ('t', pitch))};")
            text.lines += body.lines
            text(*late)
        text(*(f"memcpy({homes[at]}, state{at}, {old.size} * sizeof *state{at});" for at, (old, _) in carry.items()))


def _runs_in_tiles(node: Node) -> bool:
    return node.op != "checked" and not (node.op == "cast" and node.params)


def _copy(target: str, source: str, size: int) -> str:
    return f"memcpy({target}, {source}, {size} * sizeof *{target});"


def _is_large_product(node: Node) -> bool:
    return node.op == "matmul" and node.params[1] >= MIN_BLOCK_DEPTH and math.prod(node.params[1:]) >= MIN_BLOCK_WEIGHTS
