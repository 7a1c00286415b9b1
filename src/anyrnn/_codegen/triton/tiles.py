"""Where a tile lies in a row's values, and the text that loads and stores it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from anyrnn._codegen.triton import ops
from anyrnn._codegen.triton.source import Buffer, Lines, Source
from anyrnn._compiler.views import Strides, dense_strides


class Place(NamedTuple):
    """Elements in a value's flat order. The first axis of a tile is that of the program's rows."""

    element: str
    within: str | None  # the mask of those that exist, if not all do
    rank: int = 2
    is_computed: bool = False  # from values, and so not known at the start of a pass
    start: str = "0"  # of a tile in a loop

    def per_row(self, variable: str) -> str:
        """For a variable that is `[rows, 1]`."""
        return variable + "[:, :, None]" * (self.rank == 3)

    @property
    def mask(self) -> str:
        return both(self.per_row("live"), self.within) or ""


def both(*masks: str | None) -> str | None:
    return " & ".join(filter(None, masks)) or None


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@contextlib.contextmanager
def tiles(source: Source, lines: Lines, size: int, width: int, axes: str) -> Iterator[Place]:
    """A loop over so many elements, which lie along the axis that `axes` marks by a colon."""
    start = source.name("start") if size > width else "0"
    with lines.under(f"for {start} in range(0, {size}, {width})" if size > width else None):
        index = source.let(lines, "i", f"{start} + " * (size > width) + f"tl.arange(0, {width})[{axes}]")
        within = source.let(lines, "inside", f"{index} < {size}") if size % width else None
        yield Place(index, within, axes.count(",") + 1, start=start)


def through(layout: Strides, index: str) -> str | None:
    """The index into the source of a view; None if all its elements are one."""
    shape, strides, offset = layout.merged()
    terms = []
    for axis, (size, step, stride) in enumerate(zip(shape, dense_strides(shape), strides)):
        if stride:
            terms.append(index + f" // {step}" * (step > 1) + f" % {size}" * (axis > 0) + f" * {stride}" * (stride > 1))
    return " + ".join(terms + [str(offset)] * bool(offset)) if terms else None


def _access(source: Source, buffer: Buffer, place: Place) -> tuple[str, str | None]:
    """Offsets are 64-bit, because the variables that pick rows are."""
    if buffer.at is None:
        return f"{source.use(buffer)} + {place.element}", place.within
    return f"{source.use(buffer)} + {place.per_row(buffer.at)} * {buffer.node.size} + {place.element}", place.mask


def load(source: Source, buffer: Buffer, place: Place) -> str:
    """As it lies in memory, and zero where it is masked."""
    address, mask = _access(source, buffer, place)
    return f"tl.load({address}, {mask}, 0)" if mask else f"tl.load({address})"


def store(source: Source, buffer: Buffer, place: Place, value: str) -> str:
    address, mask = _access(source, buffer, place)
    value = f"{load(source, buffer, place)} + {value}" if buffer.adds_up else ops.to_memory(value, buffer.dtype)
    return f"tl.store({address}, {value}, {mask})"
