"""Two changes to Dynamo, which hold only for what anyrnn runs. Where either cannot be made, the graph breaks there."""

from typing import Any

from torch import nn

from anyrnn import _torch
from anyrnn._core.errors import PACKAGE


def register() -> None:
    builder, config = _torch.optional(_torch.VARIABLE_BUILDER), _torch.optional(_torch.DYNAMO_CONFIG)
    wrap_module, wrap_float = getattr(builder, "wrap_module", None), getattr(builder, "wrap_symfloat", None)
    if wrap_module is None or wrap_float is None or not hasattr(config, "allow_rnn"):
        return

    def wrap_layer(self: Any, value: Any) -> Any:
        """Dynamo breaks the graph at the sight of any `nn.LSTM`, `GRU` or `RNN`, and has one switch for all of them."""
        if isinstance(value, nn.RNNBase):
            paths = [type(value).forward.__code__.co_filename, *_torch.paths_being_traced(self)[:1]]
            if any(path.startswith(PACKAGE) for path in paths):
                with config.patch(allow_rnn=True):
                    return wrap_module(self, value)
        return wrap_module(self, value)

    def wrap_float_in_root(self: Any, value: float) -> Any:
        """A float that one subgraph is the first to read would be lost to the next.

        It is a constant until it has changed, also under `dynamic=True`, since most can be nothing else.
        """
        if not any(path.startswith(PACKAGE) for path in _torch.paths_being_traced(self)):
            return wrap_float(self, value)
        output = self.tx.output
        tracers, output.tracers = output.tracers, output.tracers[:1]
        try:
            with config.patch(assume_static_by_default=True):
                return wrap_float(self, value)
        finally:
            output.tracers = tracers

    builder.wrap_module, builder.wrap_symfloat = wrap_layer, wrap_float_in_root
