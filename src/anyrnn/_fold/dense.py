"""The public `to_dense`."""

import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrnn._core import trees
from anyrnn._core.errors import describe
from anyrnn._core.no_dynamo import no_dynamo
from anyrnn._state.keys import read_keys

MAX_BYTES = 16 << 30


@no_dynamo
def to_dense(keys: Any, values: Any, shape: Any) -> Any:
    """Puts each key's row of `values` at its coordinates in a volume `[*shape, ...]` of zeros. Gradients pass.

    >>> import torch, anyrnn
    >>> anyrnn.to_dense([(0, 1), (1, 2)], torch.tensor([5.0, 7.0]), (2, 3)).tolist()
    [[0.0, 5.0, 0.0], [0.0, 0.0, 7.0]]

    For several volumes in a batch, make the sample the first coordinate.

    Args:
        keys: Distinct integer coordinates `[N, D]`, or integers `[N]`, all inside `shape`.
        values: `[N, ...]`: a tensor, or a tuple, named tuple or dict of them.
        shape: `D` sizes.
    """
    sizes, given = _read_shape(shape), read_keys(keys)
    leaves, structure = trees.flatten(values, "values")
    for name, leaf in zip(trees.paths(structure, "values"), leaves):
        if leaf.is_nested or leaf.layout is not torch.strided:
            raise TypeError(f"{name} must be a dense tensor, but is nested or sparse")
        if leaf.shape[:1] != (given.size,):
            raise ValueError(f"{name} must have one row for each of the {given.size} keys, but is {describe(leaf)}")
    places = math.prod(max(size, 1) for size in sizes)
    nbytes = places * max(sum(max(leaf.shape[1:].numel(), 1) * leaf.itemsize for leaf in leaves), 1)
    if nbytes > MAX_BYTES:
        raise ValueError(
            f"shape {sizes} would take {-(-nbytes >> 30):,} GiB, over to_dense's limit of {MAX_BYTES >> 30} GiB; "
            "use coarser coordinates, or work on the keys and their rows as they are"
        )
    if isinstance(given.values, list):
        raise TypeError("keys must be integer coordinates, but are strings")
    coordinates = given.values if given.size else given.values.reshape(0, len(sizes))
    if coordinates.shape[1] != len(sizes):
        raise ValueError(
            f"keys must have one coordinate for each size of shape {sizes}, but have {coordinates.shape[1]}"
        )
    if len(outside := np.flatnonzero(((coordinates < 0) | (coordinates >= sizes)).any(1))):
        raise ValueError(
            f"keys must lie inside shape {sizes}, but keys[{outside[0]}] is {given.show(outside[0])}; "
            "shift or clamp the coordinates, or enlarge shape"
        )
    given.require_distinct("a place holds one row")
    index = torch.from_numpy(coordinates @ [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])

    def scatter(leaf: Tensor) -> Tensor:
        volume = leaf.new_zeros(math.prod(sizes), *leaf.shape[1:])
        return volume.index_put_((index.to(leaf.device),), leaf).view(*sizes, *leaf.shape[1:])

    return trees.unflatten(structure, map(scatter, leaves))


def _read_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))
    except (TypeError, ValueError) as error:
        raise TypeError(f"shape must be a sequence of integers, but is {shape!r}") from error
    if not sizes or min(sizes) < 0:
        raise ValueError(f"shape must hold one or more sizes that are 0 or more, but is {shape!r}")
    return sizes
