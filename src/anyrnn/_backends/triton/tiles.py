"""Where a tile lies in a row's values, and the text that loads and stores it."""

from typing import NamedTuple

from anyrnn._backends.triton import ops
from anyrnn._backends.triton.source import Buffer, Source
from anyrnn._compiler.views import Layout, dense_strides


class Place(NamedTuple):
    """Elements in a value's flat order. The first axis of a tile is that of the program's rows."""

    index: str
    within: str | None  # the mask of those that exist, if not all do
    rank: int = 2

    def per_row(self, variable: str) -> str:
        """For a variable that is `[rows, 1]`."""
        return variable + "[:, :, None]" * (self.rank == 3)

    @property
    def mask(self) -> str:
        return both(self.per_row("live"), self.within) or ""

    def moved(self, index: str) -> "Place":
        return self._replace(index=index)


def both(*masks: str | None) -> str | None:
    return " & ".join(filter(None, masks)) or None


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def through(layout: Layout, index: str) -> str | None:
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
        return f"{source.use(buffer)} + {place.index}", place.within
    return f"{source.use(buffer)} + {place.per_row(buffer.at)} * {buffer.node.size} + {place.index}", place.mask


def load(source: Source, buffer: Buffer, place: Place) -> str:
    """As it lies in memory, and zero where it is masked."""
    address, mask = _access(source, buffer, place)
    return f"tl.load({address}, {mask}, 0)" if mask else f"tl.load({address})"


def store(source: Source, buffer: Buffer, place: Place, value: str) -> str:
    address, mask = _access(source, buffer, place)
    value = f"{load(source, buffer, place)} + {value}" if buffer.adds_up else ops.to_memory(value, buffer.dtype)
    return f"tl.store({address}, {value}, {mask})"
