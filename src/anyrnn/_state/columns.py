"""Nested rows of tensors that can grow, and that are never part of a graph."""

import contextlib
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anyrnn._batch.layout import Integers
from anyrnn._core import trees
from anyrnn._core.errors import sketch
from anyrnn._core.modes import outside_transforms, value_of
from anyrnn._core.specs import RowSpec
from anyrnn._torch import in_transform

HUGE_PAGE = 2 << 20


def grown(array: NDArray[Any], size: int, fill: Any) -> NDArray[Any]:
    if len(array) >= size:
        return array
    larger = np.full((size, *array.shape[1:]), fill, dtype=array.dtype)
    larger[: len(array)] = array
    return larger


def room_for(rows: int) -> int:
    return rows + max(rows // 4, min(rows, 1 << 12))


class _Column:
    """A large one is mapped memory, which Linux lengthens without a copy, and which costs nothing until used."""

    def __init__(self, spec: RowSpec) -> None:
        self.spec = spec
        self._tensor: Tensor | None = spec.zeros(0)
        self._row_bytes = math.prod(spec.features) * spec.dtype.itemsize
        self._pages: mmap.mmap | None = None

    @property
    def tensor(self) -> Tensor:
        if self._tensor is None:
            assert self._pages is not None
            with outside_transforms():
                self._tensor = self._view(self._pages)
        return self._tensor

    def reserve(self, rows: int) -> None:
        held, nbytes = len(self.tensor), -(-rows * self._row_bytes // HUGE_PAGE) * HUGE_PAGE
        if rows <= held:
            return
        if self._pages is not None:
            self._tensor = None
            with contextlib.suppress(BufferError):  # a view of it is still alive
                self._pages.resize(nbytes)
            if rows <= len(self.tensor):
                return
        pages = None
        if sys.platform == "linux" and self.spec.device.type == "cpu" and nbytes > HUGE_PAGE:
            pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError, AttributeError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        larger = self.spec.zeros(rows) if pages is None else self._view(pages)
        larger[:held] = self.tensor
        self._tensor, self._pages = larger, pages

    def _view(self, pages: mmap.mmap) -> Tensor:
        rows = len(pages) // self._row_bytes
        memory = torch.from_numpy(np.frombuffer(pages, np.uint8, rows * self._row_bytes))
        return memory.view(self.spec.dtype).view(rows, *self.spec.features)


class Columns:
    def __init__(self, structure: trees.Structure, slots: Sequence[RowSpec]) -> None:
        self.structure, self.specs = structure, tuple(slots)
        with outside_transforms():
            self._columns = [_Column(slot) for slot in slots]

    @staticmethod
    def holding(structure: trees.Structure, leaves: Sequence[Tensor]) -> "Columns":
        columns = Columns(structure, list(map(RowSpec.of, leaves)))
        columns.reserve(len(leaves[0]))
        with outside_transforms():
            for tensor, leaf in zip(columns.tensors, leaves):
                tensor[: len(leaf)] = storable(leaf).detach()
        return columns

    @property
    def tensors(self) -> list[Tensor]:
        """Until the next `reserve`."""
        return [column.tensor for column in self._columns]

    def reserve(self, rows: int) -> None:
        if any(len(column.tensor) < rows for column in self._columns):
            with outside_transforms():
                for column in self._columns:
                    column.reserve(rows)

    def take(self, rows: Integers) -> list[Tensor]:
        return take(self.tensors, rows)

    def put(self, rows: Integers, leaves: Sequence[Tensor]) -> None:
        for tensor, leaf in zip(self.tensors, leaves):
            put(tensor, rows, leaf)

    def renest(self, structure: trees.Structure) -> bool:
        """Takes on another tuple type or order of dict keys. False if the nesting is really different."""
        if structure != self.structure:
            if (order := trees.leaf_order(self.structure, structure)) is None:
                return False
            self._columns, self.structure = [self._columns[position] for position in order], structure
            self.specs = tuple(column.spec for column in self._columns)
        return True

    def cast(self, slots: Sequence[RowSpec], rows: int) -> "Columns":
        if tuple(slots) == self.specs:
            return self
        leaves = [tensor[:rows].to(spec.device, spec.dtype) for tensor, spec in zip(self.tensors, slots)]
        return Columns.holding(self.structure, leaves)

    def converted(self, convert: Callable[[Tensor], Tensor], rows: int) -> "Columns":
        """Of the first so many rows."""
        if all(RowSpec.of(convert(spec.zeros(0))) == spec for spec in self.specs):
            return self
        return Columns.holding(self.structure, [convert(tensor[:rows]) for tensor in self.tensors])


def is_convertible(old: RowSpec, new: RowSpec) -> bool:
    floats = old.dtype.is_floating_point and new.dtype.is_floating_point
    complexes = old.dtype.is_complex and new.dtype.is_complex
    return old.features == new.features and (old.dtype is new.dtype or floats or complexes)


def take(leaves: Sequence[Tensor], rows: Integers) -> list[Tensor]:
    index = torch.from_numpy(rows)
    return [leaf.index_select(0, index.to(leaf.device)) for leaf in leaves]


def storable(leaf: Tensor) -> Tensor:
    if (value := value_of(leaf)) is None:
        raise RuntimeError(
            "Stateful keeps one state for each key, and cannot store one that torch.func.vmap maps over, or that "
            "functionalize wraps; use step(update=False), or call scan with the state as an argument"
        )
    return value


def put(table: Tensor, rows: Integers, part: Tensor) -> None:
    """Outside autograd. NumPy moves whole rows, where torch would move each element."""
    with outside_transforms() if in_transform() else contextlib.nullcontext():
        _put(table, rows, storable(part).detach().to(table.dtype))


def _put(table: Tensor, rows: Integers, part: Tensor) -> None:
    if table.dtype is torch.float32 and table.is_cpu and type(part) is Tensor and part.is_cpu:
        table.numpy()[rows] = part.numpy(force=True)
    else:
        table.index_copy_(0, torch.from_numpy(rows).to(table.device), part)


def replaced(leaves: Sequence[Tensor], rows: Integers, parts: Sequence[Tensor]) -> list[Tensor]:
    """`rows` rise. Gradients reach both."""
    if len(rows) == len(leaves[0]):
        return [part.to(leaf.dtype) for leaf, part in zip(leaves, parts)]
    index = torch.from_numpy(rows)
    return [leaf.index_copy(0, index.to(leaf.device), part.to(leaf.dtype)) for leaf, part in zip(leaves, parts)]


def describe_rows(structure: trees.Structure, slots: Sequence[RowSpec]) -> str:
    """Such as `(float32[N, 8], float32[N, 8])`."""
    return sketch(trees.unflatten(structure, [spec.zeros(0) for spec in slots])).replace("[0", "[N")
