"""One node type for the whole step, forward and backward.

A node's `shape` is that of one row and has no dimension of size 1. Its elements have a flat, row-major
order, which is all that views, joins and products refer to. Any size may be a run-time `Size`.

| op                  | args       | params         | meaning                                           |
|---------------------|------------|----------------|---------------------------------------------------|
| input               |            | role, position | see `StepGraph`                                   |
| const               |            | value          | the same number everywhere                        |
| a name in POINTWISE | same shape |                | element by element                                |
| view                | source     | `Layout`       | slice, transpose, broadcast or reshape            |
| cat                 | parts      | outer          | each part as `[outer, -1]`, joined side by side   |
| a name in REDUCTIONS| source     | axis           | over that dimension; `dot` sums a product of two  |
| cumsum, cumprod     | source     | axis           | along that dimension                              |
| take                | from, index| entries, width | rows of `from` as `[entries, width]`              |
| put                 | rows, index| entries, width | the reverse: rows added into zeros                |
| checked             | ok, value  | `Check`        | the value, or an error unless `ok`                |
| matmul              | row, shared| m, k, n        | `[m, k] @ [k, n]`                                 |
| outer               | row, row   | m, k, n        | `[m, k].T @ [m, n]`, summed over rows             |
| total               | row        |                | summed over rows                                  |
| steps               | row [, row]|                | it, or their product, summed over a row's steps   |
| torch               | any        | `TorchCall`    | an op left to torch                               |

The index of `take` and `put` is always in range: it is computed from positions and `checked` values.
"""

import enum
import functools
import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from anyrnn._core.errors import dtype_name

Shape = tuple[int, ...]

HALVES = (torch.float16, torch.bfloat16)
# The methods of a `Draw`.
DRAWS = {"dropout", "bernoulli", "bernoulli_", "uniform_", "normal_", "random_", "exponential_"}
DRAWS |= {"cauchy_", "geometric_", "log_normal_"}


class Kind(enum.Enum):
    """How a value relates to the batch. That every node has one is the proof that rows are independent."""

    SHARED = "shared"  # the same for all rows and steps: weights, and what follows from them alone
    ROW = "row"  # one for each row
    SUMMED = "summed"  # a sum over rows, which may as well run over steps too: a weight's gradient


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    args: tuple["Node", ...]
    params: Any
    shape: Shape
    dtype: torch.dtype
    kind: Kind
    index: int  # grows from arguments to results
    source: str  # the user's file and line

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def base(self) -> "Node":
        """The node whose memory this one reads."""
        return self.args[0] if self.op == "view" else self

    @property
    def is_broadcast(self) -> bool:
        return self.op == "view" and 0 in self.params.strides

    @functools.cached_property
    def call(self) -> object:
        """The same for all results of one of torch's ops."""
        return (repr(replace(self.params, result=None, outer=1)), self.args) if self.op == "torch" else self

    def equals(self, value: float) -> bool:
        return self.op == "const" and bool(self.params == value)

    def __repr__(self) -> str:
        parts = [f"v{arg.index}" for arg in self.args] + ([] if self.params is None else [str(self.params)])
        type_name = f"{self.kind.value} {dtype_name(self.dtype)}{list(self.shape)}"
        return f"v{self.index}: {type_name} = {self.op}({', '.join(parts)})"


class Argument(NamedTuple):
    """In a `TorchCall`, the place of one of the node's arguments."""

    position: int
    shape: Shape
    axis: int | None = None  # of the rows, which multiply the size there


class Number(NamedTuple):
    """In a `TorchCall`, one of the node's arguments as a Python float. In a `Draw`, one of the weights."""

    position: int
    is_keep_rate: bool = False  # of dropout, which draws nothing if it keeps all


class Rows(NamedTuple):
    """In a `TorchCall`, a size that is a multiple of the number of rows."""

    factor: int


class Wanted(NamedTuple):
    """In a `TorchCall`, flags that say which of so many results to compute."""

    results: int


class Check(NamedTuple):
    error: type[Exception]
    message: str
    harmless: int  # what a kernel goes on with until it can raise


@dataclass(frozen=True, repr=False)
class TorchCall:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int | None = None  # which one, if there are several
    outer: int = 1  # the product of the result's sizes before its rows
    linear: bool = False  # in the node's first argument, as a derivative is

    @property
    def name(self) -> str:
        return str(self.function.__name__).partition(".")[0]

    def __repr__(self) -> str:
        return f"{self.function}{self.args}{self.kwargs or ''}{'' if self.result is None else [self.result]}"


class Draw(NamedTuple):
    """Noise for one step: `getattr(empty, method)(*args)`, for each row or, if `node` is shared, for all."""

    node: Node
    method: str
    args: tuple[Any, ...]
    dtype: torch.dtype  # that it is drawn in, which decides the numbers
    outer: int = 1  # the product of the sizes that come before the rows in the memory that torch would fill

    def fill(self, target: torch.Tensor) -> torch.Tensor:
        if self.outer == 1:
            self._draw(target)
        else:
            turned = target.view(len(target), self.outer, -1).transpose(0, 1)
            turned.copy_(self._draw(target.new_empty(turned.shape)))
        return target

    def given(self, weights: Mapping[tuple[str, int], torch.Tensor]) -> "Draw":
        """With its numbers filled in."""
        args = [float(weights["weights", arg.position]) if isinstance(arg, Number) else arg for arg in self.args]
        keeps_all = self.method == "dropout" and args[0] == 0
        keeps_all |= any(isinstance(arg, Number) and arg.is_keep_rate and 1 in args for arg in self.args)
        return self._replace(method="fill_", args=(1,)) if keeps_all else self._replace(args=tuple(args))

    def _draw(self, target: torch.Tensor) -> torch.Tensor:
        """On a GPU, two ops have kernels of their own, which draw other numbers than `bernoulli_(p)` does."""
        match self.method, self.args:
            case "dropout", (p, dtype):
                return target.copy_(torch.native_dropout(torch.empty_like(target, dtype=dtype), p, True)[1])
            case "bernoulli", (p, dtype):
                return target.bernoulli_(torch.full_like(target, p, dtype=dtype))
        drawn: torch.Tensor = getattr(target, self.method)(*self.args)
        return drawn


@dataclass(frozen=True)
class StepGraph:
    """A traced step. A gradient is None where there is none; without autograd all of them are."""

    # Inputs, with these field names as their roles.
    weights: list[Node]
    inputs: list[Node]
    state: list[Node]
    output_grads: list[Node | None]
    next_state_grads: list[Node | None]
    # Results.
    outputs: list[Node]
    next_state: list[Node]
    weight_grads: list[Node | None]
    input_grads: list[Node | None]
    state_grads: list[Node | None]
    # The inputs that stay the same over a row's steps. They come last.
    context: list[Node]
    # In the order that it is drawn. Its nodes are inputs with the role "noise".
    noise: list[Draw]

    def results(self) -> list[Node | None]:
        return [*self.outputs, *self.next_state, *self.weight_grads, *self.input_grads, *self.state_grads]

    def nodes(self) -> list[Node | None]:
        """All that it names."""
        given = [*self.weights, *self.inputs, *self.state, *self.output_grads, *self.next_state_grads]
        return [*given, *(draw.node for draw in self.noise), *self.results()]

    def replaced(self, new: Mapping[Node, Node]) -> "StepGraph":
        lists = {name: [node and new[node] for node in nodes] for name, nodes in vars(self).items() if name != "noise"}
        return StepGraph(**lists, noise=[draw._replace(node=new[draw.node]) for draw in self.noise])


def ancestors(roots: Iterable[Node | None], given: Container[Node] = ()) -> list[Node]:
    """The roots and all that they need, arguments first. The search does not look behind `given` nodes."""
    found = {root for root in roots if root is not None}
    pending = list(found)
    while pending:
        node = pending.pop()
        if node not in given:
            fresh = set(node.args) - found
            found |= fresh
            pending += fresh
    return sorted(found, key=lambda node: node.index)
