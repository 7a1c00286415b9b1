"""The text of one kernel as it is being written, and the memory that it names."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from anyrnn._compiler.ir import Node

BARRIER = "tl.debug_barrier()"


class Buffer(NamedTuple):
    """A contiguous `[rows or tokens, node.size]`, or one shared value."""

    role: str
    node: Node
    at: str | None = None  # the kernel's variable that picks a row of it
    position: int | None = None  # in the state, where two leaves may be one node

    @property
    def name(self) -> str:
        return f"{self.role}{self.node.index if self.position is None else self.position}"

    @property
    def adds_up(self) -> bool:
        return self.role in ("sum", "initial_sum")

    @property
    def dtype(self) -> torch.dtype:
        """A sum takes a term at every step, and in float32 would lose the later ones of a long row."""
        return torch.float64 if self.adds_up else self.node.dtype


class Tiling(NamedTuple):
    rows: int  # for each program
    elements: int  # of a tile, over all its rows
    warps: int
    precision: str = "ieee"  # of float32 products


@dataclass
class Source:
    tiling: Tiling
    buffers: dict[str, Buffer] = field(default_factory=dict)
    checks: list[Node] = field(default_factory=list)
    lines: "Lines" = field(default_factory=lambda: Lines(1))
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def let(self, lines: "Lines", stem: str, expression: str) -> str:
        if expression.isidentifier():
            return expression
        lines.add(f"{(name := self.name(stem))} = {expression}")
        return name

    def use(self, buffer: Buffer) -> str:
        self.buffers[buffer.name] = buffer
        return buffer.name


class Lines:
    """Code at one depth. A `gap` can be filled in after what follows it."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._items: list[str | Lines] = []

    def add(self, *lines: str) -> None:
        self._items += ["    " * self._depth + line for line in lines]

    def detached(self) -> "Lines":
        return Lines(self._depth)

    def attach(self, lines: "Lines") -> None:
        self._items.append(lines)

    def gap(self) -> "Lines":
        self.attach(gap := self.detached())
        return gap

    @contextlib.contextmanager
    def under(self, header: str | None) -> Iterator[None]:
        """Without a header, nothing is indented."""
        self.add(*[f"{header}:"] * bool(header))
        self._depth += bool(header)
        yield
        self._depth -= bool(header)

    def __iter__(self) -> Iterator[str]:
        for item in self._items:
            yield from [item] if isinstance(item, str) else item
