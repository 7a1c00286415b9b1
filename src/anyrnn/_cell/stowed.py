"""Small tensors that are kept for long, held as bytes.

A tensor comes with a few tiny blocks of the heap. glibc puts those in the slivers that alignment leaves beside large
temporaries, whose gaps then fit no later one: a few kB kept at each checkpoint could pin as many MB.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Stowed(NamedTuple):
    data: bytes
    dtype: torch.dtype
    shape: tuple[int, ...]

    def tensor(self) -> Tensor:
        return from_bytes(self.data).view(self.dtype).view(self.shape).clone()


def stow(tensor: Tensor) -> Stowed | Tensor:
    """A copy without a graph. It stays a tensor if bytes would lose anything of it."""
    plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    if not plain or special or not tensor.is_contiguous() or not tensor.numel():
        return tensor.detach().clone()
    elements = tensor.detach().as_strided((tensor.numel(),), (1,))
    return Stowed(to_bytes(elements.view(torch.uint8)), tensor.dtype, tuple(tensor.shape))


def to_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
