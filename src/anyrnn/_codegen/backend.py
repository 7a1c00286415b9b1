"""What a backend offers. All tensors here are outside autograd."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from anyrnn._batch.layout import Layout
from anyrnn._batch.operands import Operands
from anyrnn._compiler.ir import Node
from anyrnn._compiler.ops import REDUCTIONS, RUNNING
from anyrnn._compiler.partition import Sweep
from anyrnn._core.devices import has_float64
from anyrnn._core.errors import NotFusable, dtype_name
from anyrnn._core.specs import RowSpec

# Added one by one in float32, n equal terms are off by up to n * 1.5e-8. So no sum takes many more than these.
SPILL_TERMS, SPILL_STEPS = 64, 128


@dataclass(slots=True)
class Tape:
    """What forward leaves for backward. The tensors pass through autograd's saving, and so through its hooks."""

    tensors: list[Tensor] = field(default_factory=list)
    plan: Any = None
    room: Tensor | None = None  # the memory that the tensors lie in
    room_bytes: int = 0  # the most that later uses will need


Weights = dict[tuple[str, int], Tensor]  # by role and position: the weights, and noise that all rows share


class FixedWeights(Weights):
    """They do not change while this object lives, so a backend may keep what it has made of them."""

    def __init__(self, pairs: Iterable[tuple[tuple[str, int], Tensor]]) -> None:
        super().__init__(pairs)
        self.prepared: dict[Any, Any] = {}


@dataclass(slots=True)
class Gradients:
    """By position; a position that is missing has no gradient."""

    weights: dict[int, Tensor]
    state: dict[int, Tensor]
    initial: dict[int, Tensor]
    constants: dict[int, Tensor] = field(default_factory=dict)  # by position among the inputs, or the row sums


class Sums(Mapping[Any, Tensor]):
    """Gradients that add up over blocks or segments, in at least float32.

    Terms go to a partial sum, which is spilled into a total every so often, and keeps what that addition rounds off
    (Kahan's method). So the error does not grow with their number, and a short sum needs no second tensor.
    """

    def __init__(self) -> None:
        self._partials: dict[Any, Tensor] = {}
        self._totals: dict[Any, Tensor] = {}
        self._terms: Counter[Any] = Counter()

    def add(self, key: Any, grad: Tensor | None) -> None:
        if grad is None:
            return
        partial = self._partials.get(key)
        if partial is None:
            self._partials[key] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
        elif partial.is_sparse:  # as from an embedding
            self._partials[key] = (partial + grad).coalesce() if grad.is_sparse else grad + partial
        else:
            partial += grad
        self._terms[key] += 1
        if self._terms[key] % SPILL_TERMS == 0:
            self._spill(key)

    def add_all(self, grads: dict[int, Tensor]) -> None:
        for key, grad in grads.items():
            self.add(key, grad)

    def _spill(self, key: Any) -> None:
        partial, old = self._partials[key], self._totals.get(key)
        if old is None or old.is_sparse or partial.is_sparse:
            total = self[key]
            self._totals[key], self._partials[key] = total, torch.zeros_like(total)
            return
        self._totals[key] = total = old + partial
        partial += old.sub_(total)
        partial.nan_to_num_(0, 0, 0)  # an infinite total has no rounding error

    def __getitem__(self, key: Any) -> Tensor:
        partial, total = self._partials[key], self._totals.get(key)
        if total is None:
            return partial
        return (partial + total).coalesce() if partial.is_sparse else partial + total

    def __iter__(self) -> Iterator[Any]:
        return iter(self._partials)

    def __len__(self) -> int:
        return len(self._partials)


def new_row_sums(spec: RowSpec, layout: Layout) -> Tensor:
    """Zeros, for each row to add a term to at each of its steps. Long rows add in float64, where the device has it."""
    is_long = layout.shape[0] > SPILL_STEPS and layout.counts().max(initial=0) > SPILL_STEPS
    least = torch.float64 if is_long and has_float64(spec.device) else torch.float32
    return spec._replace(dtype=torch.promote_types(spec.dtype, least)).zeros(layout.rows)


class Upstream(NamedTuple):
    """The gradients of a scan's results; None for a result that the loss does not use."""

    outputs: list[Tensor | None]
    state: list[Tensor | None]


def with_flags(state_grads: list[Tensor | None], sweep: Sweep) -> list[Tensor | None]:
    """Adds the flags that say whether each leaf of the state has a gradient, where the sweep carries them."""
    return state_grads + [
        None if grad is None or position not in sweep.carry else grad.new_ones(len(grad), dtype=torch.float32)
        for position, grad in enumerate(state_grads, len(state_grads))
    ]


class Runner(Protocol):
    """A backend's, made from the forward sweep, the usual backward one, and the program's interface."""

    name: str
    free_tokens: int  # a forward that keeps nothing takes next to no memory for this many

    def tape_costs(self) -> tuple[int, int]:
        """The bytes that forward and backward need for each token, and for each step."""

    def forward(
        self, layout: Layout, weights: Weights, operands: Operands, outputs: list[Tensor], tape: Tape | None
    ) -> list[Tensor]:
        """Gives the final state. `outputs` are from `new_sequence`, or an empty list if they are not wanted.

        `tape` is filled in for backward. What it holds from an earlier use may be written over.
        """

    def backward(
        self,
        sweep: Sweep,
        layout: Layout,
        tape: Tape,
        weights: Weights,
        operands: Operands,
        upstream: Upstream,
        input_grads: dict[int, Tensor],
    ) -> Gradients:
        """`input_grads` has a new sequence for each of the sweep's outputs, other than those of the context."""


class Support:
    def __init__(self, pointwise: Mapping[torch.dtype, Container[str]]) -> None:
        """Given its pointwise ops for each dtype. All else follows from those."""
        self._pointwise = pointwise

    def has_kernel(self, node: Node) -> bool:
        """For a node of the IR that is computed for each row."""
        if any(value.dtype not in self._pointwise for value in (node, *node.args)):
            return False
        if node.op in ("matmul", "outer", "total"):
            return node.dtype.is_floating_point
        if node.op in ("input", "const", "view", "cat", "cast", "take", "checked"):
            return True
        op = {**REDUCTIONS, **RUNNING, "put": "add", "dot": "mul"}.get(node.op, node.op)
        return op != "torch" and op in self._pointwise[node.args[0 if node.op == "put" else -1].dtype]

    def require(self, sweep: Sweep) -> None:
        given = [*sweep.inputs, *sweep.constants]
        for node in (*sweep.loop, *sweep.row_values(), *sweep.sums, *sweep.constants):
            values = [node] if node in given else [node, *node.args]
            if any(value.dtype is torch.float64 for value in values):
                raise NotFusable("it computes in float64, and kernels compute in float32")
            if node.op == "torch" and node not in given:
                raise NotFusable(f"{node.params.name} at {node.source} has no kernel, and the next state depends on it")
            if not (node.dtype in self._pointwise if node in given else self.has_kernel(node)):
                raise NotFusable(f"{node.op} at {node.source} has no kernel for {dtype_name(values[-1].dtype)}")
