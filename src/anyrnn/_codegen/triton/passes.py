"""Orders the nodes of a kernel into *passes*: loops over the elements of a row, each fusing nodes of one size.

Within a pass a value stays in registers. Slices of a product and of pointwise work on it, such as an LSTM's gates,
are computed in the pass that uses them, so that the whole is never stored.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.ops import POINTWISE, REDUCTIONS, RUNNING


class Split(NamedTuple):
    """A row's elements as `[outer, length, inner]`, to be combined along the middle."""

    outer: int
    length: int
    inner: int

    @property
    def results(self) -> int:
        return self.outer * self.inner


class Part(NamedTuple):
    """The copying of one argument into a `cat`."""

    joined: Node
    position: int


@dataclass(eq=False)
class Pass:
    size: int
    split: Split | None = None
    vectors: int = 1  # a product of several vectors of a row takes them one by one
    multiplies: bool = False
    tasks: list[Node | Part] = field(default_factory=list)

    @property
    def is_flat(self) -> bool:
        return self.vectors == 1 and (self.split is None or self.split.results == 1)

    def takes(self, other: "Pass") -> bool:
        """Joins its needs to these, if they go together."""
        pair = self, other
        if self.size != other.size or (self.split and other.split and self.split != other.split):
            return False
        if len({own.vectors for own in pair if own.multiplies}) > 1:
            return False
        split, vectors = self.split or other.split, max(self.vectors, other.vectors)
        multiplies = self.multiplies or other.multiplies
        if split and multiplies and (split.results > 1 or vectors > 1):
            return False
        self.split, self.vectors, self.multiplies = split, vectors, multiplies
        return True


def is_free(node: Node) -> bool:
    """It is the same for all rows, and so can be had anywhere."""
    return node.kind is Kind.SHARED or node.op == "const" or (node.op == "copy" and node.args[0].kind is Kind.SHARED)


def is_reshape(node: Node) -> bool:
    return node.op == "view" and node.size == node.base.size and node.params.is_dense


def split_of(node: Node) -> Split | None:
    if node.op == "put":
        return Split(1, node.args[1].size, node.size)
    if node.op not in REDUCTIONS and node.op not in RUNNING:
        return None
    shape, axis = node.args[0].shape, node.params
    return Split(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


class Schedule:
    def __init__(self, results: Collection[Node], given: Collection[Node]) -> None:
        self._given = given
        nodes = [node for node in ancestors(results, given) if node not in given and not is_free(node)]
        self.inlined = _only_sliced(nodes, results)
        self.passes: list[Pass] = []
        self.last_pass: dict[Node, int] = {}  # of the nodes that have a place in one
        for node in nodes:
            if node.op == "cat":
                parts = [self._add(Part(node, position), part) for position, part in enumerate(node.args)]
                self.last_pass[node] = max(parts)
            elif node not in self.inlined and (node.op != "view" or node.base in self.inlined):
                self.last_pass[node] = self._add(node, None)
        for node in results:
            if node not in self.last_pass:
                self._add(node, node)

    def _add(self, task: Node | Part, copied: Node | None) -> int:
        if copied is not None:
            wanted, reads = Pass(copied.size), list(self._reads(copied, True))
        else:
            assert isinstance(task, Node)
            split = split_of(task)
            wanted = Pass(math.prod(split) if split else task.size, split)
            wanted.multiplies = task.op == "matmul" or self._multiplies(task.base)
            wanted.vectors = task.params[0] if task.op == "matmul" else 1
            in_step = task.op not in ("matmul", "take", "put", "view")
            reads = [read for arg in task.args for read in self._reads(arg, in_step)]
        earliest = max((self.last_pass[node] + (not in_step) for node, in_step in reads), default=0)
        # The latest that will do is nearest to the task's users.
        for position in reversed(range(earliest, len(self.passes))):
            if self.passes[position].takes(wanted):
                break
        else:
            position = len(self.passes)
            self.passes.append(wanted)
        self.passes[position].tasks.append(task)
        return position

    def _reads(self, node: Node, in_step: bool) -> Iterator[tuple[Node, bool]]:
        """The computed values behind a node, and whether each is read at the very element that a pass has reached."""
        if node in self.last_pass:
            yield node, in_step and node.op != "cat" and split_of(node) is None
        elif node not in self._given and not is_free(node):
            for arg in node.args:
                yield from self._reads(arg, in_step and is_reshape(node))

    def _multiplies(self, node: Node) -> bool:
        return node in self.inlined and (node.op == "matmul" or any(map(self._multiplies, node.args)))


def _only_sliced(nodes: list[Node], results: Collection[Node]) -> set[Node]:
    """Values that are only ever read in slices, directly or through one another."""
    users = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            users[arg].append(node)
    found: set[Node] = set()

    def slices(user: Node) -> bool:
        if user.op == "view":
            return user.size < user.base.size and not user.is_broadcast
        return user in found and user.op != "matmul"

    for node in reversed(nodes):
        anywhere = node.op in POINTWISE or (node.op == "matmul" and node.params[0] == 1)
        if anywhere and node not in results and all(map(slices, users[node])):
            found.add(node)
    return found
