"""Cuts a sweep into *segments*: products for torch's library, and then one kernel.

Before and after the loop, a segment runs on all tokens at once. The loop is one kernel, in which a program takes a
block of rows through all their steps. If its matrices are too large to be read by each program at each step, it is
cut into segments too, which are launched step by step.
"""

from dataclasses import dataclass, field

from anyrnn._codegen.triton.frames import Kernel, Loop, Work, over_tokens
from anyrnn._codegen.triton.passes import is_free
from anyrnn._codegen.triton.source import Buffer, Tiling
from anyrnn._codegen.triton.tiles import power_of_two
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.ops import REDUCTIONS, RUNNING
from anyrnn._compiler.partition import Sweep

# Of all matrices in a loop that is one kernel: those of an LSTM of width 256, and a little more. Without tensor cores
# its products are so slow that the width is 64.
MAX_LOOP_WEIGHTS, MAX_FLOAT32_LOOP_WEIGHTS = 5 << 16, 5 << 12
# A program with products takes the rows of one tensor-core tile, or without tensor cores half as many, unless a
# step's largest value would then have more elements than this.
ROWS_FOR_PRODUCTS, MAX_BLOCK_ELEMENTS = 16, 1 << 15
WARPS, ELEMENTS_PER_WARP = 8, 128


@dataclass
class Segment:
    in_loop: bool
    products: list[Node] = field(default_factory=list)
    writes: dict[Buffer, None] = field(default_factory=dict)
    given: dict[Node, Buffer] = field(default_factory=dict)
    kernel: Kernel | None = None

    @property
    def work(self) -> Work:
        return Work(self.given, list(self.writes))


def is_stepwise(sweep: Sweep, precision: str) -> bool:
    products = [node for node in sweep.loop if node.op == "matmul"]
    most = (
        MAX_LOOP_WEIGHTS if _has_tensor_cores(products, precision) else min(MAX_LOOP_WEIGHTS, MAX_FLOAT32_LOOP_WEIGHTS)
    )
    return sum(node.args[1].size for node in products) > most


def _has_tensor_cores(products: list[Node], precision: str) -> bool:
    return precision != "ieee" or all(node.dtype.itemsize < 4 for node in products)


def of_tokens(node: Node) -> Buffer:
    return Buffer("tokens", node, "token")


def of_rows(node: Node) -> Buffer:
    return Buffer("rows", node, "row")


class LaunchPlan:
    def __init__(self, sweep: Sweep, precision: str) -> None:
        self.sweep = sweep = sweep.hoisting_only(("matmul", *REDUCTIONS, *RUNNING))
        self.stepwise, self.precision = is_stepwise(sweep, precision), precision
        self.carry = {at: Buffer("carry", node, "source", at) for at, (node, _) in sweep.carry.items()}
        self._given = {node: of_tokens(node) for node in [*sweep.inputs, *(sweep.tape if sweep.backward else ())]}
        self._given.update({node: Buffer("constant", node, "row") for node in sweep.constants})
        self._segments: list[Segment] = []
        self._owners: dict[Node, int] = {}
        self.before = self._cut(sweep.before, False)
        self.loop = self._cut([buffer.node for buffer in self.carry.values()] + sweep.loop, True)
        self.after = self._cut([node for node in sweep.after if node.kind is Kind.ROW], False)
        self._want_results()
        for position in reversed(range(len(self._segments))):
            self._want_arguments(position)
        self._write_kernels("backward" if sweep.backward else "forward", precision)

    @property
    def kernels(self) -> list[Kernel]:
        return [segment.kernel for segment in self._segments if segment.kernel]

    def _cut(self, nodes: list[Node], in_loop: bool) -> list[Segment]:
        first = len(self._segments)
        self._segments.append(Segment(in_loop))
        for node in nodes:
            library = node.op == "matmul" and (self.stepwise or not in_loop)
            self._owners[node] = at = max([first, *(self._owners.get(arg, 0) for arg in node.args)]) + library
            if at == len(self._segments):
                self._segments.append(Segment(in_loop))
            self._segments[at].products += [node] * library
        return self._segments[first:]

    def _owner(self, node: Node) -> Segment:
        return self._segments[self._owners.get(node, 0)]

    def _want(self, buffer: Buffer) -> Buffer:
        """Has it written, unless it is given, or is what a product gives."""
        node, owner = buffer.node, self._owner(buffer.node)
        product = (of_rows if owner.in_loop else of_tokens)(node) if node in owner.products else None
        if buffer not in (self._given.get(node), product):
            owner.writes[buffer] = None
        return buffer

    def _want_results(self) -> None:
        sweep = self.sweep
        for position, (_, leaving) in sweep.carry.items():
            owner = self._owner(leaving) if self._owner(leaving).in_loop else self.loop[-1]
            owner.writes[Buffer("carry", leaving, "target", position)] = None
        self.row_sums = [
            self._want(Buffer("sum", node, "row") if self._owner(node).in_loop else of_tokens(node))
            for node in sweep.row_sums
        ]
        self.summed = [arg for node in sweep.sums for arg in node.args]
        self.summed += [buffer.node for buffer in self.row_sums if not buffer.adds_up]
        for node in [*sweep.outputs.values(), *self.summed, *(() if sweep.backward else sweep.tape)]:
            self._want(of_tokens(node))

    def _want_arguments(self, position: int) -> None:
        segment = self._segments[position]
        carry = {buffer.node: buffer for buffer in self.carry.values()} if segment.in_loop else {}
        earlier = {node for node, at in self._owners.items() if at < position and node.op != "view"}
        known = {*self._given, *carry, *segment.products, *(node for node in earlier if not is_free(node))}
        for node in ancestors([buffer.node for buffer in segment.writes], known):
            if node in known:
                kind = of_rows if segment.in_loop and self._owner(node).in_loop else of_tokens
                segment.given[node] = self._given.get(node) or carry.get(node) or self._want(kind(node))
        for product in segment.products:
            self._want((of_rows if segment.in_loop else of_tokens)(product.args[0]))

    def _write_kernels(self, name: str, precision: str) -> None:
        for stage, segments in (("before", self.before), ("after", self.after)):
            for segment in segments:
                if segment.writes:
                    segment.kernel = over_tokens(f"{name}_{stage}", _tiling([segment], precision), segment.work)
        head, *rest = self.loop
        if not any(segment.writes for segment in self.loop):
            return
        loop = Loop(f"{name}_loop", _tiling(self.loop, precision), self.sweep.backward, list(self.carry.values()))
        if not rest:
            head.kernel = loop.whole(head.work)
            return
        for segment in rest[:-1]:
            segment.kernel = loop.between_products(segment.work) if segment.writes else None
        rest[-1].kernel = loop.between_steps(rest[-1].work, head.work)


def _tiling(segments: list[Segment], precision: str) -> Tiling:
    nodes = [
        node
        for segment in segments
        for node in ancestors([buffer.node for buffer in segment.writes], segment.given)
        if node.kind is Kind.ROW
    ]
    largest, elements = power_of_two(max(node.size for node in nodes)), WARPS * ELEMENTS_PER_WARP
    products = [node for node in nodes if node.op == "matmul" and not any(node in own.given for own in segments)]
    if not products:
        return Tiling(min(max(elements // largest, 1), 64), elements, WARPS)
    tensor_cores = _has_tensor_cores(products, precision)
    rows = min(ROWS_FOR_PRODUCTS // (1 if tensor_cores else 2), max(MAX_BLOCK_ELEMENTS // largest, 1))
    return Tiling(rows, elements, WARPS, precision)
