"""The three kinds of kernel: over all tokens at once, through the whole time loop, and for a part of one step.

The carry has three slots for each row. A step reads the one that `source` names and writes another, so a row that
skips a step, or starts anew, only changes `source`. The third slot holds the initial state, or in backward zeros.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from anyrnn._batch.layout import DETACH, SKIP, START
from anyrnn._codegen.triton.body import Body
from anyrnn._codegen.triton.ops import stored_as
from anyrnn._codegen.triton.source import BARRIER, Buffer, Source, Tiling
from anyrnn._compiler.ir import Node

# What every kernel is told of the layout; `walk.Walk` gives them their meaning.
INDICES = {
    **dict.fromkeys(("lengths", "firsts", "events", "cursors", "sources"), torch.int64),
    **dict.fromkeys(("marks", "failed"), torch.uint8),
}
NUMBERS = ("count", "rows", "stride", "row_stride", "indexed", "marked", "learns", "low", "high")


class Work(NamedTuple):
    given: Mapping[Node, Buffer]
    writes: Sequence[Buffer]


@dataclass(frozen=True, eq=False)
class Kernel:
    text: str
    tiling: Tiling
    buffers: list[Buffer]  # its arguments, before `INDICES` and `NUMBERS`
    checks: list[Node]  # by their position in `failed`

    @property
    def pointers(self) -> dict[str, torch.dtype]:
        return {buffer.name: stored_as(buffer.dtype) for buffer in self.buffers} | INDICES


def _finish(source: Source, name: str) -> Kernel:
    arguments = ", ".join([*source.buffers, *INDICES, *(f"{number}: tl.int64" for number in NUMBERS)])
    text = "\n".join([f"def {name}({arguments}):", *source.lines, ""])
    return Kernel(text, source.tiling, list(source.buffers.values()), source.checks)


def _begin(tiling: Tiling, variable: str) -> Source:
    source = Source(tiling)
    source.lines.add(
        f"{variable} = tl.program_id(0).to(tl.int64) * {tiling.rows} + tl.arange(0, {tiling.rows})[:, None]",
        f"present = {variable} < count",
    )
    return source


def over_tokens(name: str, tiling: Tiling, work: Work) -> Kernel:
    source = _begin(tiling, "token")
    source.lines.add(
        f"live = present & (tl.load(marks + token, present & (marked != 0), 0) & {SKIP} == 0)",
        "row = token // row_stride % rows",
    )
    Body(source, *work, "token").write()
    return _finish(source, name)


class Loop:
    """Writes the kernels of a sweep's loop."""

    def __init__(self, name: str, tiling: Tiling, backward: bool, carry: Sequence[Buffer]) -> None:
        """`carry` is as it enters a step."""
        self._name, self._tiling, self._backward, self._carry = name, tiling, backward, carry
        self._onward = "-" if backward else "+"

    def whole(self, work: Work) -> Kernel:
        source = self._begin()
        lines = source.lines
        lines.add(
            "source = row", "steps = tl.max(length)", "step = steps - 1" if self._backward else "step = steps * 0"
        )
        self._locate(source, "step", "next_")
        # Pipelining would move loads ahead of the barrier.
        with lines.under("for turn in turns(steps, num_stages=1, disable_licm=True)"):
            lines.add("token = next_token", "mark = next_mark")
            self._locate(source, f"(step {self._onward} 1)", "next_")  # early, to hide the wait for it
            self._run(source, work)
            self._leave(source)
        lines.add("tl.store(sources + row, source, present)")
        return _finish(source, self._name)

    def between_products(self, work: Work) -> Kernel:
        self._run(source := self._resume(), work)
        return _finish(source, self._name)

    def between_steps(self, tail: Work, head: Work) -> Kernel:
        """What follows the last product of a step, and what precedes the first of the next."""
        self._run(source := self._resume(), tail)
        self._leave(source)
        self._locate(source, "step")
        self._run(source, head)
        source.lines.add("tl.store(sources + row, source, present)", "tl.store(cursors + row, step, present)")
        return _finish(source, self._name)

    def _begin(self) -> Source:
        source = _begin(self._tiling, "row")
        source.lines.add(
            "length = tl.minimum(tl.load(lengths + row, present, 0), high)", "first = tl.load(firsts + row, present, 0)"
        )
        return source

    def _resume(self) -> Source:
        source = self._begin()
        source.lines.add("source = tl.load(sources + row, present, 0)", "step = tl.load(cursors + row, present, 0)")
        self._locate(source, "step")
        return source

    def _locate(self, source: Source, step: str, prefix: str = "") -> None:
        source.lines.add(
            f"inside = ({step} >= low) & ({step} < length)",
            f"place = first + {step} * stride",
            f"{prefix}token = tl.where(indexed != 0, tl.load(events + place, inside & (indexed != 0), 0), place)",
            f"{prefix}mark = tl.where(inside, tl.load(marks + {prefix}token, inside & (marked != 0), 0), {SKIP})",
        )

    def _run(self, source: Source, work: Work) -> None:
        if not self._backward:
            source.lines.add(f"source = tl.where(mark & {START} != 0, 2 * rows + row, source)")
        source.lines.add(f"live = mark & {SKIP} == 0", "target = tl.where(source == row, rows + row, row)")
        Body(source, *work, "row").write()

    def _leave(self, source: Source) -> None:
        lines = source.lines
        lines.add("source = tl.where(live, target, source)", f"step = step {self._onward} 1", BARRIER)
        if not self._backward or not self._carry:
            return
        with lines.under("if learns != 0"):
            lines.add(f"live = mark & {START} != 0")
            sums = [buffer._replace(role="initial_sum", at="row") for buffer in self._carry]
            Body(source, {buffer.node: buffer for buffer in self._carry}, sums, "row").write()
            lines.add(BARRIER)
        lines.add(f"source = tl.where(mark & {START | DETACH} != 0, 2 * rows + row, source)")
