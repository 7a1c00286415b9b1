"""The only place where a tensor becomes a pointer, and so the last check before a kernel."""

import array
from collections.abc import Hashable, Mapping
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Integers, Layout, Ragged
from anyrnn._codegen.cpu.memory import CPU
from anyrnn._compiler.ir import Node
from anyrnn._core.errors import describe, dtype_name


class Arguments:
    """The job of one launch. It keeps alive every tensor that it points into."""

    __slots__ = ("_alive", "_places", "job")

    def __init__(self, places: dict[Hashable, int], constants: "array.array[int]") -> None:
        self._places, self.job = places, constants[:]
        self._alive: list[Any] = []

    @property
    def address(self) -> int:
        return self.job.buffer_info()[0]

    def release(self) -> list[Any]:
        """Hands over what it has kept alive so far."""
        alive, self._alive = self._alive, []
        return alive

    def update(self, numbers: Mapping[Hashable, int]) -> None:
        """A key that the kernel never asked for has no place, and goes to the spare one at the end."""
        job, place_of = self.job, self._places.get
        for key, number in numbers.items():
            job[place_of(key, -1)] = number

    def integers(self, key: Hashable, numbers: Integers) -> None:
        numbers = np.ascontiguousarray(numbers, dtype=np.int64)
        self._alive.append(numbers)
        self.job[self._places[key]] = numbers.ctypes.data

    def layout(self, layout: Layout) -> bool:
        """What `walk.advance` reads, but the lengths. Gives whether there are marks."""
        self.update({"reverse": layout.reverse})
        if (marks := layout.marks()) is not None:
            self._alive.append(marks)
            columns = layout.shape[1]
            self.update({"marks": marks.ctypes.data, "marks_per_step": columns, "marks_per_row": columns > 1})
        if isinstance(layout, Ragged):
            self.integers("events", layout.events)
            self.integers("offsets", layout.offsets)
        return marks is not None

    def whole(self, key: Hashable, tensor: Tensor, size: int, dtype: torch.dtype) -> int:
        """A tensor of `size` elements, to be read in its flat order."""
        if address := plain_address(tensor, dtype, size * dtype.itemsize):
            self._alive.append(tensor)
        else:
            address = self._pointer(
                _readable(tensor, dtype, tensor.numel() == size).contiguous(), size * dtype.itemsize
            )
        self.job[self._places.get(key, -1)] = address
        return address

    def given(self, key: Hashable, tensor: Tensor, leading: tuple[int, ...], node: Node) -> None:
        """A tensor `[T, B, ...]` or `[B, ...]` that holds values of `node`, with any strides."""
        shape, axes = tensor.shape, len(leading)
        if shape[:axes] == leading and (address := plain_address(tensor, node.dtype, prod(leading) * node.nbytes)):
            self._alive.append(tensor)
            job, place, rows = self.job, self._places[key], leading[-1]
            job[place], job[place + 1], job[place + 2] = address, node.nbytes * (rows > 1), node.nbytes * rows
            return
        tensor = _readable(tensor, node.dtype, shape[:axes] == leading and shape[axes:].numel() == node.size)
        if tensor.is_contiguous():
            extent = tensor.nbytes
        else:
            strides = tensor.stride()[:axes]
            if tensor.stride()[axes:] != (1,) and not tensor[(slice(1),) * axes].is_contiguous():
                # What is only repeated over rows or steps, like the gradient of a sum, is copied once.
                once = tuple(slice(None) if stride else slice(1) for stride in strides)
                tensor = tensor[once].contiguous().expand(shape)
            last_row = sum((count - 1) * stride for count, stride in zip(leading, tensor.stride()))
            extent = last_row * node.dtype.itemsize + node.nbytes
        self._place_rows(key, self._pointer(tensor, extent), tensor, axes)

    def own(self, key: Hashable, tensor: Tensor, axes: int) -> None:
        """As `given`, for a tensor that the backend has just made for the purpose."""
        self._alive.append(tensor)
        self._place_rows(key, tensor.data_ptr(), tensor, axes)

    def new_rows(self, key: Hashable, rows: int, features: tuple[int, ...], node: Node) -> Tensor:
        """For the kernel to fill. The caller keeps it alive."""
        tensor, place = torch.empty(size=(rows, *features), dtype=node.dtype, device=CPU), self._places[key]
        self.job[place], self.job[place + 1] = tensor.data_ptr(), node.nbytes
        return tensor

    def table(self, position: int, tensor: Tensor, node: Node) -> None:
        """A state table's rows. The caller keeps them alive."""
        _readable(tensor, node.dtype, tensor.is_contiguous() and tensor.shape[1:].numel() == node.size)
        self._place_rows(("table", position), tensor.data_ptr(), tensor, 1)

    def _place_rows(self, key: Hashable, address: int, tensor: Tensor, axes: int) -> None:
        job, place, strides, itemsize = self.job, self._places[key], tensor.stride(), tensor.itemsize
        # All rows of a ragged layout share one column.
        row_stride = strides[axes - 1] * itemsize if tensor.shape[axes - 1] > 1 else 0
        job[place], job[place + 1], job[place + 2] = address, row_stride, strides[0] * itemsize

    def _pointer(self, tensor: Tensor, extent: int) -> int:
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        if tensor.numel() and (not address or address + extent > storage.data_ptr() + storage.nbytes()):
            raise RuntimeError(f"scan was given a tensor, {describe(tensor)}, whose memory has been freed or shrunk")
        self._alive.append(tensor)
        return address


def plain_address(tensor: Tensor, dtype: torch.dtype, nbytes: int) -> int:
    """0 unless the tensor is so many bytes of contiguous memory, which hold its values as they are."""
    if tensor.dtype is dtype and tensor.nbytes == nbytes and tensor.is_cpu and tensor.is_contiguous():
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        if address and address + nbytes <= storage.data_ptr() + storage.nbytes() and not tensor.is_neg():
            return address
    return 0


def address_of(tensor: Tensor, node: Node, rows: int, alive: list[Tensor]) -> int:
    """A quick `whole`, for a tensor that torch's own ops have just made or viewed."""
    alive.append(tensor := tensor.contiguous())
    address = tensor.data_ptr()
    if (
        not address
        or tensor.dtype is not node.dtype
        or tensor.numel() != rows * node.size
        or tensor.is_neg()
        or not tensor.is_cpu
    ):
        alive.append(tensor := _readable(tensor, node.dtype, tensor.numel() == rows * node.size).clone())
        return tensor.data_ptr()
    return address


def _readable(tensor: Tensor, dtype: torch.dtype, fits: bool) -> Tensor:
    if not fits or tensor.dtype is not dtype or not tensor.is_cpu:
        raise RuntimeError(
            f"scan's kernel expected {dtype_name(dtype)} on the CPU, in the sizes of the call, but got "
            f"{describe(tensor)}; was a tensor converted or resized between forward and backward?"
        )
    # Some tensors only stand for their values: lazily negated ones, and autograd's zeros without memory.
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor
