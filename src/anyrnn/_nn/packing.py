"""Lengths and flags through torch's own op on a packed sequence, which is cuDNN on a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from anyrnn._batch.flags import read_lengths
from anyrnn._batch.layout import Grid, Integers, Ragged
from anyrnn._batch.packed import is_unpadded
from anyrnn._core.devices import uploaded
from anyrnn._run import route
from anyrnn._torch import in_forward_mode, in_transform


def can_pack(x: Any) -> bool:
    is_padded = isinstance(x, Tensor) and not is_unpadded(x) and not x.is_meta and x.numel() > 0
    return is_padded and not in_transform() and not in_forward_mode()


def prefers_packing(layer: nn.RNNBase, x: Any, only_lengths: bool) -> bool:
    """Also under a tracer, which would take the lengths of a scan for constants."""
    if not can_pack(x):
        return False
    traced: bool = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if only_lengths and traced:
        return True
    return not x.is_cpu and not traced and not route.gpu_kernels_win(layer, x)


def run_packed(
    layer: nn.RNNBase, forward: Callable[..., Any], x: Tensor, state: tuple[Tensor, ...] | None, lengths: Any
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Torch packs no empty row, so such a row takes a step on zeros, which is then discarded."""
    checked = read_lengths(lengths, x.shape[0], x.shape[1])
    counts = lengths.to("cpu", torch.int64) if isinstance(lengths, Tensor) else torch.from_numpy(checked)
    empty = (counts == 0).to(x.device)[:, None]
    packed = pack_padded_sequence(x.masked_fill(empty, 0), counts.clamp(min=1), enforce_sorted=False)
    hx = state and tuple([leaf.masked_fill(empty, 0) for leaf in state])
    paired = layer.mode == "LSTM"
    y, final = forward(packed, hx if paired or hx is None else hx[0])
    y = pad_packed_sequence(y, total_length=x.shape[0])[0].masked_fill(empty, 0)
    leaves = final if paired else (final,)
    given = state or map(torch.zeros_like, leaves)
    return y, tuple([torch.where(empty, old, new) for old, new in zip(given, leaves)])


def run_pieces(
    layer: nn.RNNBase, forward: Callable[..., Any], x: Tensor, state: tuple[Tensor, ...] | None, grid: Grid
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`x` is time first, and some row takes a step."""

    def there(array: Any) -> Tensor:
        return uploaded(np.ascontiguousarray(array), x.device)

    # A row's pieces are numbered by its starts so far. Some of them may have no step.
    so_far = np.zeros(grid.shape, np.int64) if grid.starts is None else (grid.starts & grid.inside()).cumsum(0)
    rows, times = np.nonzero(grid.taken().T)
    names, lengths = np.unique(rows * (grid.steps + 1) + so_far[times, rows], return_counts=True)
    order, sizes, tokens = Ragged(lengths, np.arange(len(rows))).packed()
    owners, numbers = np.divmod(names[order], grid.steps + 1)
    places = there(times[tokens]), there(rows[tokens])

    # For each direction and row, the piece that it begins with and the one that it ends with.
    firsts, lasts = np.stack([np.zeros_like(so_far[0]), so_far[-1]]), np.stack([so_far[-1], so_far[0]])
    directions = np.arange(layer.num_layers * (1 + layer.bidirectional)) % (1 + layer.bidirectional)
    hx = state and tuple(
        [_where(there((numbers == firsts[:, owners])[directions]), leaf[:, there(owners)]) for leaf in state]
    )
    paired = layer.mode == "LSTM"
    pieces = PackedSequence(x[places], torch.tensor(sizes, device="cpu"))
    packed, final = forward(pieces, hx if paired or hx is None else hx[0])
    y = packed.data.new_zeros(*grid.shape, packed.data.shape[1]).index_put(places, packed.data)

    ends = np.stack([_position(numbers == last[owners], owners, grid.rows) for last in lasts])[directions]
    index = there(np.arange(len(ends))[:, None]), there(ends.clip(min=0))
    leaves = [_where(there(ends >= 0), leaf[index]) for leaf in (final if paired else (final,))]
    untouched = there((ends < 0) & (firsts == lasts)[directions])
    return y, tuple([_where(untouched, old, new) for old, new in zip(state, leaves)] if state else leaves)


def _position(chosen: Any, owners: Integers, rows: int) -> Integers:
    """Of each row's chosen piece, or -1."""
    found = np.full(rows, -1)
    found[owners[chosen]] = np.flatnonzero(chosen)
    return found


def _where(flags: Tensor, chosen: Tensor, other: Tensor | int = 0) -> Tensor:
    return torch.where(flags[..., None], chosen, other)
