"""A cell that reads other tensors in place of some of its own, wherever those live."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyrnn._cell.function import FunctionCell, kind_of, name_of
from anyrnn._cell.record import mapped
from anyrnn._cell.replica import replicate
from anyrnn._cell.stock import is_stock


class Swapping(TorchFunctionMode):
    def __init__(self, swaps: dict[int, Tensor]) -> None:
        super().__init__()
        self._swaps = swaps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(lambda value: self._swaps.get(id(value), value), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Swapped(FunctionCell):
    def __init__(self, cell: nn.Module, swaps: dict[int, Tensor]) -> None:
        super().__init__(cell)
        self.label, self.kind, self._swaps = name_of(cell), kind_of(cell), swaps

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with Swapping(self._swaps):
            return self.function(*args, **kwargs)


def swapped(cell: nn.Module, pairs: list[tuple[Tensor, Tensor]]) -> nn.Module:
    """The caller keeps the old tensors alive.

    What a replica can hold is replaced there, since `Function.apply` is no call that a mode sees.
    """
    swaps = {id(old): new for old, new in pairs}
    replica = replicate(cell, lambda tensor: swaps.get(id(tensor), tensor))
    return replica if is_stock(cell) else _Swapped(replica, swaps)
