"""Sequences without padding: a `PackedSequence`, or a jagged nested tensor.

Both are a list of events, `[N, ...]`, with an index. That is the `Ragged` layout, so backends read them in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from anyrnn._batch.flags import read_event_flags, read_flags, to_array
from anyrnn._batch.layout import Flags, Grid, Integers, Places, Ragged, ranges
from anyrnn._core import trees
from anyrnn._core.errors import describe

Unpadded = PackedSequence | Tensor


def is_unpadded(value: Any) -> bool:
    return value.is_nested if isinstance(value, Tensor) else isinstance(value, PackedSequence)


def members(tree: Any, depth: int = 0) -> list[Any]:
    """The leaves of a tree, in which a `PackedSequence` counts as one. What lies too deep is refused later."""
    if isinstance(tree, PackedSequence) or not isinstance(tree, (tuple, list, dict)) or depth == trees.MAX_DEPTH:
        return [] if tree is None else [tree]
    items = tree.values() if isinstance(tree, dict) else tree
    return [member for item in items for member in members(item, depth + 1)]


def map_members(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, PackedSequence) or not isinstance(tree, (tuple, list, dict)):
        return None if tree is None else function(tree)
    if isinstance(tree, dict):
        mapped = tree.copy()
        mapped.update({key: map_members(function, item) for key, item in tree.items()})
        return mapped
    items = [map_members(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def data_of(sequences: Unpadded) -> Tensor:
    """The events. A padded tensor is its own data."""
    if isinstance(sequences, PackedSequence):
        return sequences.data
    return sequences.values() if sequences.is_nested else sequences


def with_data(sequences: Unpadded, data: Tensor) -> Unpadded:
    if isinstance(sequences, PackedSequence):
        return PackedSequence(data, *sequences[1:])
    if not sequences.is_nested:
        return data
    # The same offsets object makes the same ragged size, so `x + y` works. The longest row is what torch pads to.
    jagged: Any = sequences
    offsets, lengths = jagged.offsets(), jagged.lengths()
    counts = (offsets.diff() if lengths is None else lengths).tolist()
    return torch.nested.nested_tensor_from_jagged(
        data, offsets, lengths, min_seqlen=min(counts, default=0), max_seqlen=max(counts, default=0)
    )


class Index(NamedTuple):
    lengths: Integers  # in the caller's order of rows
    events: Integers  # positions in the data: those of row 0 in their order, then those of row 1, and so on
    size: int  # of the data, which in a jagged view may have gaps

    @property
    def steps(self) -> int:
        return int(self.lengths.max(initial=0))

    def places(self) -> Places:
        """The step and the row of each of `events`."""
        return ranges(0, self.lengths), np.arange(len(self.lengths)).repeat(self.lengths)

    def matches(self, other: "Index") -> bool:
        return self.size == other.size and all(map(np.array_equal, self[:2], other[:2]))

    def ragged(self, starts: Flags | None, reverse: bool) -> Ragged:
        """`starts` is `[steps, rows]`."""
        events, flags = self.events, None
        if starts is not None:
            flags = np.zeros(self.size, dtype=np.bool_)
            grid = Grid(self.steps, len(self.lengths), self.lengths, starts=starts, reverse=reverse)
            leading = grid.boundaries(0, grid.steps)[0]
            assert leading is not None
            flags[events] = leading[self.places()]
        if reverse:
            events = events[(self.lengths.cumsum() - 1).repeat(self.lengths) - ranges(0, self.lengths)]
        return Ragged(self.lengths, events, flags)


@dataclass(slots=True)
class Packed:
    """How to bring the tensors of one call to its layout, and back to the caller's form."""

    model: Unpadded
    index: Index
    padded: bool  # the layout is a grid

    def _places(self, device: torch.device) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        events, steps, rows = (torch.from_numpy(of).to(device) for of in (self.index.events, *self.index.places()))
        return events, (steps, rows)

    def laid_out(self, data: Tensor) -> Tensor:
        if not self.padded:
            return data.unsqueeze(1)
        events, places = self._places(data.device)
        grid = data.new_zeros((self.index.steps, len(self.index.lengths), *data.shape[1:]))
        return grid.index_put_(places, data[events])

    def as_given(self, sequence: Tensor) -> Unpadded:
        if not self.padded:
            return with_data(self.model, sequence.squeeze(1))
        events, places = self._places(sequence.device)
        data = sequence.new_zeros((self.index.size, *sequence.shape[2:]))
        return with_data(self.model, data.index_put_((events,), sequence[places]))


def read_members(x: Any) -> tuple[Unpadded, Index]:
    """One member of `x`, and the index that all share."""
    first, *others = found = members(x)
    if not all(map(is_unpadded, found)) or len({isinstance(member, Tensor) for member in found}) > 1:
        raise TypeError(
            "the tensors of x must be all padded, all PackedSequences or all jagged, but are mixed; "
            "pack them alike, or pad them and pass lengths="
        )
    index = read_index(first, "x")
    if not all(index.matches(read_index(other, "x")) for other in others):
        raise ValueError("the tensors of x must be packed alike, but their lengths or orders of rows differ")
    return first, index


def read_packed_flags(flags: Any, name: str, index: Index, batch_first: bool) -> Flags | None:
    """`[steps, rows]`, from flags that are packed like `x`, or padded to at least its longest row."""
    if flags is None:
        return None
    steps, rows = index.steps, len(index.lengths)
    if not is_unpadded(flags):
        array = to_array(flags, name)
        given = max(array.shape[batch_first], steps) if array.ndim == 2 else steps
        padded = read_flags(array, name, given, rows, batch_first)
        return None if padded is None else padded[:steps]
    own = read_index(flags, name)
    if not np.array_equal(own.lengths, index.lengths):
        raise ValueError(f"{name} must have the lengths of x, but has others; pack it like x")
    listed = read_event_flags(data_of(flags), name, own.size)
    assert listed is not None
    padded = np.zeros((steps, rows), dtype=np.bool_)
    padded[own.places()] = listed[own.events]
    return padded


def read_index(sequences: Unpadded, name: str) -> Index:
    """Checked in full, because kernels follow it through memory."""
    return _read_packed(sequences, name) if isinstance(sequences, PackedSequence) else _read_jagged(sequences, name)


def _integers(tensor: Any, name: str) -> Integers:
    array = to_array(tensor, name)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be a list of integers, but is {array.dtype}{list(array.shape)}")
    return array.astype(np.int64)


def _read_packed(packed: PackedSequence, name: str) -> Index:
    sizes, data = _integers(packed.batch_sizes, f"{name}.batch_sizes"), packed.data
    if not isinstance(data, Tensor) or data.is_nested or not data.dim():
        raise TypeError(f"{name}.data must be a dense tensor [N, ...]; make {name} with pack_padded_sequence")
    if len(sizes) and (sizes.min() < 1 or sizes.max() > len(data) or (sizes[1:] > sizes[:-1]).any()):
        raise ValueError(f"{name}.batch_sizes must be positive, never rise, and add up to the {len(data)} events")
    if sizes.sum() != len(data):
        raise ValueError(f"{name}.batch_sizes add up to {sizes.sum()}, but {name}.data is {describe(data)}")
    ranks = np.arange(sizes[0] if len(sizes) else 0)
    if packed.sorted_indices is not None or packed.unsorted_indices is not None:
        rows = ranks
        order, ranks = (_integers(of, f"the indices of {name}") for of in packed[2:])
        if not np.array_equal(np.sort(order), rows) or not np.array_equal(order.argsort(), ranks):
            raise ValueError(
                f"{name}.sorted_indices must name each of the {len(rows)} rows once, and unsorted_indices undo it"
            )
    lengths = (-sizes).searchsorted(-ranks).astype(np.int64)
    return Index(lengths, (sizes.cumsum() - sizes)[ranges(0, lengths)] + ranks.repeat(lengths), len(data))


def _read_jagged(jagged: Any, name: str) -> Index:
    if jagged.layout is not torch.jagged:
        raise TypeError(f"{name} is a nested tensor of the layout {jagged.layout}; make it with layout=torch.jagged")
    if isinstance(jagged.shape[1], int):
        raise ValueError(f"{name} must be [B, T, ...] with T jagged, but is {list(jagged.shape)}; transpose it")
    offsets, size = _integers(jagged.offsets(), f"{name}.offsets()"), len(jagged.values())
    firsts = offsets[:-1]
    lengths = np.diff(offsets) if jagged.lengths() is None else _integers(jagged.lengths(), f"{name}.lengths()")
    if len(lengths) != len(firsts) or ((firsts < 0) | (lengths < 0) | (lengths > size - firsts)).any():
        raise ValueError(f"the rows of {name} must lie within its {size} values, but its offsets or lengths do not")
    events = ranges(firsts, lengths)
    if jagged.lengths() is not None and np.bincount(events).max(initial=0) > 1:
        raise ValueError(f"the rows of {name} overlap, so their results would too; pass {name}.contiguous()")
    return Index(lengths, events, size)
