"""The public `convert`."""

from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from anyrnn._nn.layers import REPLACEMENTS

_Model = TypeVar("_Model", bound=nn.Module)


def convert(model: _Model) -> _Model:
    """Turns each `torch.nn.LSTM`, `GRU` and `RNN` in the model into anyrnn's, in place, and returns the model.

    >>> import torch, anyrnn
    >>> model = torch.nn.ModuleDict({"encoder": torch.nn.GRU(4, 16, bidirectional=True)})
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> type(anyrnn.convert(model)["encoder"])
    <class 'anyrnn.nn.GRU'>

    Only a layer's class changes, so its parameters, hooks, parametrizations and every reference to it stay valid.
    A subclass of your own is left as it is: derive it from anyrnn's layer instead.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}")
    for module in model.modules():
        if replacement := REPLACEMENTS.get(parametrize.type_before_parametrizations(module)):
            if parametrize.is_parametrized(module):
                # Its weights are properties of a class that torch made for it, and that its copies share.
                replacement = type(type(module).__name__, (replacement,), dict(vars(type(module))))
            module.__class__ = replacement
    return model
