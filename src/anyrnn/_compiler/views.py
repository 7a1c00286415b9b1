"""The arithmetic of strided views."""

from collections.abc import Sequence
from typing import NamedTuple

from anyrnn._compiler.ir import Shape


def squeeze(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def dense_strides(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


class Strides(NamedTuple):
    """Element `i` of a view is element `offset + sum(i * strides)` in its source's flat order."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(shape: Sequence[int], offset: int = 0) -> "Strides":
        return Strides(tuple(shape), dense_strides(shape), offset)

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)

    @property
    def end(self) -> int:
        return self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides)) + 1

    def squeezed(self) -> "Strides":
        strides = tuple(stride for size, stride in zip(self.shape, self.strides) if size != 1)
        return Strides(squeeze(self.shape), strides, self.offset)

    def merged(self) -> "Strides":
        """The same elements in the fewest dimensions."""
        shape: list[int] = []
        strides: list[int] = []
        for size, stride in zip(self.shape, self.strides):
            if strides and strides[-1] == size * stride:
                shape[-1], strides[-1] = shape[-1] * size, stride
            else:
                shape.append(size)
                strides.append(stride)
        return Strides(tuple(shape), tuple(strides), self.offset)

    def through(self, inner: "Strides") -> "Strides | None":
        """This view of the view `inner`, as one view of the latter's source; None if strides cannot say it."""
        inner = inner.merged()
        steps = dense_strides(inner.shape)

        def digits(flat: int) -> list[int]:
            return [flat // step % size for step, size in zip(steps, inner.shape)]

        def position(flat: int) -> int:
            return sum(digit * stride for digit, stride in zip(digits(flat), inner.strides))

        reach = digits(self.offset)
        for size, stride in zip(self.shape, self.strides):
            reach = [far + (size - 1) * digit for far, digit in zip(reach, digits(stride))]
        if any(far >= size for far, size in zip(reach, inner.shape)):  # an index would carry into the next
            return None
        return Strides(self.shape, tuple(map(position, self.strides)), inner.offset + position(self.offset))

    def __repr__(self) -> str:
        return f"strides={list(self.strides)}, offset={self.offset}"
