"""How the tensors of a trial share memory."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._watch.record import memory_of

_RESHAPES = ("UnsqueezeBackward", "SqueezeBackward", "ViewBackward", "AliasBackward", "ReshapeAliasBackward")


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two have an element in common."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[memory_of(tensor)].append(tensor)
    return any(len(group) > 1 and _overlap_in_one_storage(group) for group in groups.values())


def _overlap_in_one_storage(tensors: list[Tensor]) -> bool:
    if len({tensor.element_size() for tensor in tensors}) > 1:
        return True
    marks = torch.zeros(tensors[0].untyped_storage().nbytes() // tensors[0].element_size(), dtype=torch.bool)
    for tensor in tensors:
        own = marks.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if own.any():
            return True
        own.fill_(True)
    return False


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    axes = list(itertools.compress(zip(tensor.shape, tensor.stride()), [size != 1 for size in tensor.shape]))
    return memory_of(tensor), tensor.storage_offset(), tensor.dtype, tensor.is_conj(), axes


def _gradient_goes_to(tensor: Tensor) -> tuple[Any, int]:
    edge: tuple[Any, int] = tensor.grad_fn, tensor.output_nr
    while type(edge[0]).__name__.startswith(_RESHAPES):
        edge = edge[0].next_functions[0]
    return edge


def is_same_but_for_ones(tensor: Tensor, other: Tensor) -> bool:
    """It is the other with axes of size 1 added or dropped, and perhaps detached."""
    if _layout(tensor) != _layout(other):
        return False
    return not tensor.requires_grad or (bool(other.grad_fn) and _gradient_goes_to(tensor) == _gradient_goes_to(other))
