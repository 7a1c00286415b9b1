"""A scan's output as the items of a list, and the way back when the function then stacks that list."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_WHOLE = "anyrnn"  # in the metadata of autograd's node


def pieces_of(values: Tensor) -> Sequence[Tensor]:
    """Autograd does not take these for views, so each may be changed in place, as the loop's own results may."""
    if values.dim() == 1 or not values.numel():
        return [value.clone() for value in values.unbind()]
    pieces = torch.unsafe_split(values.flatten(0, 1), values.shape[1])
    if pieces[0].grad_fn is not None:
        pieces[0].grad_fn.metadata[_WHOLE] = values  # type: ignore[index]
        references = list(map(weakref.ref, pieces))
        values.register_hook(lambda _: _require_unhooked(references))  # type: ignore[no-untyped-call]
    return pieces


def _require_unhooked(references: list["weakref.ref[Tensor]"]) -> None:
    if any(piece is not None and (piece.retains_grad or piece._backward_hooks) for piece in (ref() for ref in references)):
        raise RuntimeError(
            "a step's result from a fused loop has a hook or retains its gradient, but the gradient through later steps "
            "stays inside anyrnn's kernel; call anyrnn.revert on the model to look at it"
        )


def joining(function: Any) -> Any:
    if function is not torch.stack and function is not torch.cat and function is not torch.concat:
        return function

    def join(*args: Any, **kwargs: Any) -> Any:
        """Backward would otherwise take the gradient apart, and put it together again."""
        axis = [*args[1:], *kwargs.values(), 0][0]
        is_plain = len(args) + len(kwargs) <= 2 and kwargs.keys() <= {"dim"} and type(axis) is int
        parts = _runs(args[0]) if args and is_plain and type(args[0]) in (list, tuple) else None
        is_stack = function is torch.stack
        if parts is None or not -(rank := parts[0].dim() - (not is_stack)) <= axis < rank:
            return function(*args, **kwargs)
        axis %= rank
        parts = [part.movedim(0, axis) for part in parts]
        return torch.cat(parts if is_stack else [part.flatten(axis, axis + 1) for part in parts], axis)

    return join


def _runs(items: Sequence[Any]) -> list[Tensor] | None:
    """The items with a leading axis, and each scan's in one tensor. None unless there is one, and all are alike."""
    if not items or set(map(type, items)) != {Tensor} or len({item.shape for item in items}) > 1:
        return None
    parts, start = [], 0
    while start < len(items):
        node = items[start].grad_fn
        whole = node.metadata.get(_WHOLE) if type(node).__name__.startswith("UnsafeSplit") else None  # type: ignore[union-attr]
        run = [] if whole is None else [(item.grad_fn, item.output_nr) for item in items[start : start + len(whole)]]
        is_whole = whole is not None and run == [(node, at) for at in range(len(whole))]
        parts.append(whole if is_whole else items[start][None])
        start += len(parts[-1])
        if len(parts) > 16:
            return None
    return parts if len(parts) < len(items) else None
