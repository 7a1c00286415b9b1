"""Tensors that a model stores as it runs, where forward has run without a graph.

Those that would have had one get a graph that raises. So a program that only looks at them works, and one that trains
on them is told.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrnn._cell.holders import Holder, Kind
from anyrnn._cell.record import mapped, tensors_in


class Place(NamedTuple):
    holder: int  # the id of a container, or the number of a module
    key: str | None  # None for all its items


def lost_gradient(name: str) -> RuntimeError:
    return RuntimeError(
        f"anyrnn runs forward without a graph under memory= and in fold, so the tensor that the model stores in {name} "
        "has no gradient. To train on it, return it as an output, or from fold's loss; otherwise detach it."
    )


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, name: str) -> Tensor:
        ctx.label = name
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None, None]:
        if grad is not None:
            raise lost_gradient(ctx.label)
        return None, None, None


def with_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Changes those of its tensors that could have a graph, and have none."""

    def changed(leaf: Any) -> Any:
        is_float = isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
        return change(leaf) if is_float and not leaf.requires_grad else leaf

    return mapped(changed, value) if tensors_in(value) else value


def refusing(value: Any, name: str) -> Any:
    anchor = torch.zeros((), requires_grad=True)
    with torch.enable_grad():
        return with_floats(lambda leaf: _NoGradient.apply(leaf, anchor, name), value)  # type: ignore[no-untyped-call]


def places_of(holder: Holder, contents: Any) -> Iterable[tuple[Place, Any, Any]]:
    """Each item with its place and its key."""
    if holder.kind in (Kind.ARRAY, Kind.GENERATOR):
        return []
    pairs = enumerate(contents) if holder.kind is Kind.SEQUENCE else contents.items()
    return [(Place(id(holder.value), key if isinstance(key, str) else None), key, item) for key, item in pairs]
