"""`lengths=` through torch's own op on a packed sequence, where that is the faster way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from anyrnn._capture.environment import in_forward_mode, in_transform
from anyrnn._flags import read_lengths
from anyrnn._nn.costs import gpu_kernels_win
from anyrnn._packed import is_unpadded


def prefers_packing(layer: nn.RNNBase, x: Any, only_lengths: bool) -> bool:
    """Also under a tracer, which would take the lengths of a scan for constants."""
    if not isinstance(x, Tensor) or is_unpadded(x) or x.is_meta or not x.numel() or in_transform() or in_forward_mode():
        return False
    traced: bool = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if only_lengths and (traced or (x.is_cpu and (x.itemsize < 4 or torch.is_autocast_enabled("cpu")))):
        return True
    return not x.is_cpu and not traced and not gpu_kernels_win(layer, x)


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
