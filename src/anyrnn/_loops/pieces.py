"""A scan's outputs as the items of lists, and the way back when the function then stacks such a list.

The gradient that passes from step to step stays inside the kernel, so the gradient at such an item is only a part of
the loop's. All results therefore go through one node of autograd's graph, which refuses to show it.
"""

import collections
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from anyrnn._core.trees import tensors_in

MAX_RUNS = 16
_GRAD = torch.autograd.grad.__code__


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "the gradient at one step's result is wanted, for a hook, retain_grad or autograd.grad, but anyrnn.fuse keeps "
        "the gradient that passes between steps inside its kernel; call anyrnn.revert on the model to look at it"
    )


class _NoHooks(collections.OrderedDict[int, Any]):
    __setitem__ = _refuse


def _split(values: Tensor) -> Sequence[Tensor]:
    """Autograd does not take these for views, so each may be changed in place, as the loop's own results may."""
    if values.dim() == 1 or not values.numel():
        return [value.clone() for value in values.unbind()]
    return torch.unsafe_split(values.flatten(0, 1), values.shape[1])


class _Results(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lasts: list[int | None], *tensors: Tensor) -> tuple[Tensor, ...]:
        """The first tensors are split. For each of those, `lasts` may name another that equals its last piece."""
        ctx.set_materialize_grads(False)
        ctx.lasts, ctx.sequences, ctx.token = lasts, tensors[: len(lasts)], object()
        ctx.shapes = [tensor.shape for tensor in tensors]
        pieces = list(itertools.chain(*map(_split, ctx.sequences)))
        ctx.addresses = list(map(Tensor.data_ptr, pieces))
        return *pieces, *map(Tensor.detach, tensors[len(lasts) :]), tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        try:
            _ = ctx.saved_tensors
        except RuntimeError as error:
            error.add_note("anyrnn.fuse gives all steps of a loop one graph, even if they are detached from each other")
            raise
        remaining = iter(given)
        pieces = [list(itertools.islice(remaining, len(values))) for values in ctx.sequences]
        grads: list[Tensor | None] = [*[None] * len(pieces), *remaining][:-1]
        for at, (own, last) in enumerate(zip(pieces, ctx.lasts)):
            if last is not None and own[-1] is not None:  # which spares a pass over all steps
                grad, earlier, own[-1] = own[-1].reshape(ctx.shapes[last]), grads[last], None
                grads[last] = grad if earlier is None else earlier + grad
            if any(grad is not None for grad in own):
                zeros = ctx.sequences[at].new_zeros(ctx.shapes[at][1:])
                grads[at] = torch.stack([zeros if grad is None else grad for grad in own])
        return None, *grads


def _require_unwatched(token: object, references: list["weakref.ref[Tensor]"], _: Any) -> None:
    alive = [result for result in map(weakref.ref.__call__, references) if result is not None]
    is_wanted = any(result.retains_grad and _token_of(result) is token for result in alive)
    if is_wanted or (alive and any(_token_of(tensor) is token for tensor in _differentiated_by())):
        _refuse()


def _token_of(tensor: Tensor) -> object:
    return getattr(tensor.grad_fn, "token", None)


def _differentiated_by() -> list[Tensor]:
    """The inputs of the calls to `autograd.grad` that are running. The engine does not say what it captures."""
    found = []
    for top in sys._current_frames().values():
        frame: types.FrameType | None = top
        while frame:
            found += tensors_in(frame.f_locals.get("inputs")) if frame.f_code is _GRAD else []
            frame = frame.f_back
    return found


def split_results(
    sequences: Sequence[Tensor], others: Sequence[Tensor], lasts: Sequence[int | None]
) -> tuple[list[Sequence[Tensor]], list[Tensor]]:
    """The pieces of each sequence, and what stands for the others. `lasts` are positions among those."""
    split = [at for at, tensor in enumerate(sequences) if tensor.requires_grad]
    kept = [at for at, tensor in enumerate(others) if tensor.requires_grad]
    pieces, results = [() if tensor.requires_grad else _split(tensor) for tensor in sequences], list(others)
    if not split and not kept:
        return pieces, results
    positions: dict[int | None, int] = {at: position for position, at in enumerate(kept, len(split))}
    tensors = [*(sequences[at] for at in split), *(others[at] for at in kept)]
    *made, anchor = _Results.apply([positions.get(lasts[at]) for at in split], *tensors)  # type: ignore[no-untyped-call]
    anchor.register_hook(functools.partial(_require_unwatched, _token_of(anchor), list(map(weakref.ref, made))))
    hooks = _NoHooks()
    for result in made:
        result._backward_hooks = hooks
    remaining = iter(made)
    for at in split:
        pieces[at] = list(itertools.islice(remaining, len(sequences[at])))
    for at in kept:
        results[at] = next(remaining)
    return pieces, results


class _Joined(torch.autograd.Function):
    """The piece gets no gradient, but backward comes by its node."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, piece: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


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
    parts: list[Tensor] = []
    start = 0
    while start < len(items):
        if len(parts) == MAX_RUNS:
            return None
        parts.append(_run_at(items, start))
        start += len(parts[-1])
    return parts if len(parts) < len(items) else None


def _run_at(items: Sequence[Tensor], start: int) -> Tensor:
    """As many as follow each other in a scan's output, forward or backward, and are as the scan has left them."""
    node: Any = items[start].grad_fn
    first = position = items[start].output_nr
    for values in node.sequences if isinstance(node, _Results._backward_cls) else ():  # type: ignore[attr-defined]
        if position >= len(values):
            position -= len(values)
            continue
        stride = -1 if start + 1 < len(items) and items[start + 1].output_nr < first else 1
        count, most = 0, len(values) - position if stride == 1 else position + 1
        for item, at in zip(items[start : start + most], itertools.count(first, stride)):
            if item.output_nr != at or item.data_ptr() != node.addresses[at] or item.grad_fn is not node:
                break
            count += 1
        if count < 2 or values.dim() == 1 or values.data_ptr() != node.addresses[first - position]:  # it was copied
            break
        whole: Tensor = _Joined.apply(values, items[start])  # type: ignore[no-untyped-call]
        low = position if stride == 1 else position + 1 - count
        part = whole if count == len(whole) else whole[low : low + count]
        return part if stride == 1 else part.flip(0)
    return items[start][None]
