"""The public `convert`, and its reverse."""

import functools
import types
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from anyrnn._core.errors import warn
from anyrnn._nn.layers import REPLACEMENTS, LikeOriginal, original_of

_Model = TypeVar("_Model", bound=nn.Module)
_MARK = "_is_converted"  # unlike a layer that was built as one of ours


def convert(model: _Model) -> _Model:
    """Turns each `torch.nn.LSTM`, `GRU` and `RNN` in the model into anyrnn's, in place, and returns the model.

    >>> import torch, anyrnn
    >>> model = torch.nn.ModuleDict({"encoder": torch.nn.GRU(4, 16, bidirectional=True)})
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> type(anyrnn.convert(model)["encoder"])
    <class 'anyrnn.nn.GRU'>

    Only a layer's class changes, so its parameters, hooks, parametrizations and every reference to it stay valid.
    A subclass keeps its own methods, and its `super().forward` becomes anyrnn's.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}")
    if not convert_layers(model):
        warn(f"anyrnn.convert has found no LSTM, GRU or RNN in {type(model).__name__}; for loops, use anyrnn.fuse")
    return model


def convert_layers(model: nn.Module) -> int:
    """Gives the number of anyrnn's layers that it then has."""
    layers = [module for module in model.modules() if isinstance(module, tuple(REPLACEMENTS))]
    for layer in layers:
        if not isinstance(type(layer), LikeOriginal):
            _change_class(layer, _converted(parametrize.type_before_parametrizations(layer)))
            vars(layer)[_MARK] = True
    return len(layers)


def revert_layers(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop(_MARK, False):
            _change_class(module, original_of(parametrize.type_before_parametrizations(module)))


def _change_class(layer: nn.Module, kind: Any) -> None:
    forward = type(layer).forward
    if parametrize.is_parametrized(layer):
        # Its weights are properties of a class that torch made for it, and that its copies share.
        kind = type(kind)(type(layer).__name__, (kind,), _without_caches(vars(type(layer))))
    layer.__class__ = kind
    for name, value in vars(layer).items():
        if type(value) is types.MethodType and value.__func__ is forward:  # as accelerate keeps it under its hook
            vars(layer)[name] = types.MethodType(kind.forward, layer)


def _without_caches(members: Any) -> dict[str, Any]:
    return {name: value for name, value in members.items() if name not in ("_abc_impl", "__abstractmethods__")}


@functools.cache
def _converted(kind: type) -> Any:
    """For a subclass, one in which anyrnn's layer comes between that and torch's."""
    ours = next(ours for stock, ours in REPLACEMENTS.items() if issubclass(kind, stock))
    if kind is original_of(ours):
        return ours
    meta: Any = LikeOriginal if issubclass(LikeOriginal, type(kind)) else type("Meta", (LikeOriginal, type(kind)), {})
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__reduce_ex__": _reduce}
    return meta(kind.__name__, (kind, ours), members | {"_original": kind})


def _reduce(layer: nn.Module, _: int) -> tuple[Any, ...]:
    """Pickle cannot find such a class by its name."""
    return new_layer, (original_of(type(layer)),), layer.__getstate__()


def new_layer(original: type) -> Any:
    return object.__new__(_converted(original))
