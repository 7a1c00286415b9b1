"""A structural copy of a cell that holds other tensors, so that trial runs never touch the user's object."""

import contextlib
import copy
import functools
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyrnn._cell.function import FunctionCell, kind_of, name_of
from anyrnn._cell.stock import is_stock
from anyrnn._core.trees import mapped

MAX_ITEMS = 1024


def replicate(cell: nn.Module, swap: Callable[[Tensor], Tensor], copies: dict[int, Any] | None = None) -> nn.Module:
    """Copies modules with their containers and closures, calling `swap` once for each tensor. The rest is shared.

    `copies` may say, by id, what is to stand for some objects, and then gets all the others.
    """
    given, copies = copies, dict(copies or {})

    def visit(value: Any) -> Any:
        if id(value) not in copies:
            copies[id(value)] = build(value)
        return copies[id(value)]

    def build(value: Any) -> Any:
        if type(value) is OrderedDict and not value and not vars(value):  # a module has a dozen, for its hooks
            return OrderedDict()
        if isinstance(value, weakref.ProxyTypes):  # it would pass for what it refers to
            return value
        if isinstance(value, Tensor):
            return swap(value)
        # Mutable values are registered before they are filled, because they may lead back to themselves.
        if isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
            module = copies[id(value)] = object.__new__(type(value))
            vars(module).update({name: visit(item) for name, item in vars(value).items()})
            vars(module).pop("_compiled_call_impl", None)  # would call the original
            if isinstance(module, nn.RNNBase):  # or it would take its weights for changed, and write to itself
                module._flat_weight_refs = [
                    weight if weight is None else weakref.ref(weight) for weight in module._flat_weights
                ]
            return module
        if isinstance(value, (dict, list, deque, tuple)) and _is_large_and_plain(value):
            return value
        if isinstance(value, (dict, list, deque)):
            container = copies[id(value)] = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if (new := visit(item)) is not item:
                    container[key] = new
            return container
        if type(value) is set:
            return set(value)
        if type(value) is tuple:
            return tuple(map(visit, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(visit, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, visit(value.__self__))
        if isinstance(value, types.FunctionType) and (value.__closure__ or value.__defaults__):
            cells = tuple(types.CellType() for _ in value.__closure__ or ())
            function = types.FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
            copies[id(value)] = function
            function.__defaults__, function.__kwdefaults__ = visit(value.__defaults__), visit(value.__kwdefaults__)
            vars(function).update(vars(value))
            for new_cell, old_cell in zip(cells, value.__closure__ or ()):
                with contextlib.suppress(ValueError):  # it is empty
                    new_cell.cell_contents = visit(old_cell.cell_contents)
            return function
        if type(value) is functools.partial:
            return functools.partial(visit(value.func), *visit(value.args), **visit(value.keywords))
        return value

    replica: nn.Module = visit(cell)
    if given is not None:
        given.update(copies)
    copies.clear()  # the closures form a cycle, which would keep the tensors until the next collection
    return replica


def _is_large_and_plain(container: Any) -> bool:
    """Such as a vocabulary, or a dataset."""
    if len(container) <= MAX_ITEMS:
        return False
    kinds = set(map(type, container.values() if isinstance(container, dict) else container))
    return not any(issubclass(kind, (nn.Module, nn.Parameter)) for kind in kinds)


Swap = Callable[[Tensor], Tensor]


def swap_for(pairs: Iterable[tuple[Tensor, Tensor]]) -> Swap:
    """The caller keeps the old tensors alive."""
    swaps = {id(old): new for old, new in pairs}
    return lambda tensor: swaps.get(id(tensor), tensor)


class Swapping(TorchFunctionMode):
    def __init__(self, swap: Swap) -> None:
        super().__init__()
        self._swap = swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(
            lambda value: self._swap(value) if isinstance(value, Tensor) else value, (args, kwargs or {})
        )
        return func(*args, **kwargs)


class _Swapped(FunctionCell):
    def __init__(self, cell: nn.Module, swap: Swap) -> None:
        super().__init__(cell)
        self.label, self.kind, self._mode = name_of(cell), kind_of(cell), Swapping(swap)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._mode:
            return self.function(*args, **kwargs)


def swapped(cell: nn.Module, swap: Swap) -> nn.Module:
    """A cell that reads other tensors in place of some of its own, wherever those live.

    What a replica can hold is replaced there, since `Function.apply` is no call that a mode sees.
    """
    replica = replicate(cell, swap)
    return replica if is_stock(cell) else _Swapped(replica, swap)
