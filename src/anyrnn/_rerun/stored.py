"""Tensors that a model stores as it runs, where forward has run without a graph.

Those that would have had one get a graph that raises. So a program that only looks at them works, and one that trains
on them is told.
"""

import copy
import inspect
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._core.trees import mapped
from anyrnn._watch.holders import Holder, Kind

MAX_DEPTH = 4  # of objects within objects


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


def _is_new_object(value: Any, known: Container[int]) -> bool:
    """Such as a distribution or a dataclass. `known` has the ids of the `__dict__`s that were there before the run."""
    if isinstance(value, (Tensor, nn.Module)) or callable(value) or inspect.ismodule(value):
        return False
    return hasattr(value, "__dict__") and id(vars(value)) not in known


def stored_tensors(value: Any, known: Container[int], depth: int = MAX_DEPTH) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (tuple, list, dict)):
        items = value.values() if isinstance(value, dict) else value
    else:
        items = _fields(value, known).values()
    return [leaf for item in items for leaf in stored_tensors(item, known, depth - 1)] if depth else []


def _fields(value: Any, known: Container[int]) -> dict[str, Any]:
    if _is_new_object(value, known):
        return dict(vars(value))
    slots = getattr(type(value), "__slots__", ()) if id(value) not in known else ()
    return {name: getattr(value, name) for name in slots if hasattr(value, name) and not name.startswith("__")}


def with_floats(change: Callable[[Tensor], Tensor], value: Any, known: Container[int], depth: int = MAX_DEPTH) -> Any:
    """Changes those of its tensors that could have a graph, and have none. Objects on the way are copied."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            is_float = leaf.is_floating_point() or leaf.is_complex()
            return change(leaf) if is_float and not leaf.requires_grad else leaf
        if not stored_tensors(leaf, known, depth):
            return leaf
        twin = copy.copy(leaf)
        for name, item in _fields(leaf, known).items():
            object.__setattr__(twin, name, with_floats(change, item, known, depth - 1))
        return twin

    return mapped(changed, value) if stored_tensors(value, known, depth) else value


def refusing(value: Any, name: str, known: Container[int]) -> Any:
    anchor = torch.zeros((), requires_grad=True)
    with torch.enable_grad():
        return with_floats(lambda leaf: _NoGradient.apply(leaf, anchor, name), value, known)  # type: ignore[no-untyped-call]


def places_of(holder: Holder, contents: Any) -> Iterable[tuple[Place, Any, Any]]:
    """Each item with its place and its key."""
    if holder.kind in (Kind.ARRAY, Kind.GENERATOR):
        return []
    pairs = enumerate(contents) if holder.kind is Kind.SEQUENCE else contents.items()
    return [(Place(id(holder.value), key if isinstance(key, str) else None), key, item) for key, item in pairs]
