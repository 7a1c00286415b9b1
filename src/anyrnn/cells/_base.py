"""What the ready cells share: their sizes, their initial state, and the check of their arguments."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device


def read_size(name: str, size: Any) -> int:
    if not isinstance(size, Integral) or isinstance(size, bool):
        raise TypeError(f"{name} must be an integer, but is {size!r}")
    if int(size) < 1:
        raise ValueError(f"{name} must be at least 1, but is {size}")
    return int(size)


def new_weight(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


class Cell(nn.Module):
    _state_names: tuple[str, ...] = ("h",)

    def __init__(
        self, input_size: int, hidden_size: int, gates: int, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size = read_size("input_size", input_size), read_size("hidden_size", hidden_size)
        self.weight_ih = new_weight(gates * self.hidden_size, self.input_size, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for weight in self.parameters(recurse=False):
            nn.init.uniform_(weight, -bound, bound)
        for norm in self.children():
            if isinstance(norm, (nn.LayerNorm, nn.RMSNorm)):
                norm.reset_parameters()

    def _state_shapes(self) -> list[tuple[int, ...]]:
        """Of one row."""
        return [(self.hidden_size,)] * len(self._state_names)

    def initial_state(self, n: int) -> Any:
        weight = next(self.parameters())
        zeros = tuple(weight.new_zeros(n, *shape) for shape in self._state_shapes())
        return zeros if len(zeros) > 1 else zeros[0]

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"

    def _read(self, x: Tensor, state: Any) -> Any:
        """The state to step from. Shapes are checked because a wrong one would often broadcast."""
        if x.dim() != 2 or x.shape[1] != self.input_size:
            raise ValueError(f"x must be [rows, {self.input_size}] at each step, but is {list(x.shape)}")
        if state is None:
            return self.initial_state(x.shape[0])
        names, shapes = self._state_names, [(x.shape[0], *shape) for shape in self._state_shapes()]
        leaves = state if len(names) > 1 and isinstance(state, (tuple, list)) else [state]
        found = [tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__ for leaf in leaves]
        if found != shapes:
            shape = shapes[0] if shapes.count(shapes[0]) == len(shapes) else shapes
            raise ValueError(f"state must be {', '.join(names)} of shape {shape}, but holds {found}")
        return state

    def _read_heads(self, num_heads: Any) -> int:
        if self.hidden_size % read_size("num_heads", num_heads):
            raise ValueError(
                f"hidden_size must be a multiple of num_heads, but they are {self.hidden_size} and {num_heads}"
            )
        return int(num_heads)
