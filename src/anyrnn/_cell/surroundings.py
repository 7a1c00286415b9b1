"""What a module reads that no copy of it can own: globals, and objects such as a config."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._cell.sandbox import contents_of, put_back
from anyrnn._cell.watch import Watch


class Surroundings:
    def __init__(self, original: Watch, copy: Watch) -> None:
        theirs = {id(value) for _, value, _ in original.mutables}
        self._holders = [(value, keys) for _, value, keys in copy.mutables if id(value) in theirs]
        self._contents = self._present()
        shared = set(map(id, copy.tensors.values()))
        self._tensors = [
            (tensor, tensor.detach().clone()) for tensor in original.tensors.values() if id(tensor) in shared
        ]

    def _present(self) -> list[dict[Any, Any]]:
        return [contents_of(value, keys) for value, keys in self._holders]

    def _put_back(self, contents: list[dict[Any, Any]]) -> None:
        for (value, keys), earlier in zip(self._holders, contents):
            put_back(value, keys, earlier)

    @contextlib.contextmanager
    def as_they_were(self) -> Iterator[None]:
        """On exit they are as they are now, whatever has been done to them in between."""
        present = self._present()
        swapped = [
            (tensor, copy) for tensor, copy in self._tensors if not tensor.requires_grad or not same(tensor, copy)
        ]
        values = [tensor.data for tensor, _ in swapped]
        try:
            self._put_back(self._contents)
            for tensor, copy in swapped:
                tensor.data = copy.clone()
            yield
        finally:
            for (tensor, _), value in zip(swapped, values):
                tensor.data = value
            self._put_back(present)


@contextlib.contextmanager
def without_gradient_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    """They will run once on the whole gradient, and must not also run on each part."""
    hooks = [(tensor._backward_hooks, dict(tensor._backward_hooks)) for tensor in tensors if tensor._backward_hooks]
    try:
        for live, _ in hooks:
            live.clear()
        yield
    finally:
        for live, kept in hooks:
            live.update(kept)


def same(left: Tensor, right: Tensor) -> bool:
    if left is right or left.is_meta or left.layout is not torch.strided:
        return True
    alike = (left.shape, left.dtype, left.device) == (right.shape, right.dtype, right.device)
    return alike and (torch.equal(left, right) or torch.allclose(left, right, 0, 0, equal_nan=True))
