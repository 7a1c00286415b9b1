"""Changes to Dynamo, which hold only for what anyrnn runs. Where one cannot be made, Dynamo does as it would."""

import sys
from types import SimpleNamespace
from typing import Any

from torch import nn

from anyrnn import _torch
from anyrnn._core.errors import PACKAGE
from anyrnn._core.modes import needs_eager

ROWS_DO_NOT_FIT = (
    "anyrnn cannot compile this cell into one op, because it fails on other numbers of rows than the call's. Take "
    "sizes from the step's own x and pass what each row has as context=, or leave out fullgraph=True."
)


def register() -> None:
    _take_layers_and_floats()
    _break_where_rows_do_not_fit()
    _run_watched_steps_eagerly()


def _run_watched_steps_eagerly() -> None:
    """`torch.compiler.set_stance` would do that to all threads."""
    if (stance := _torch.optional(_torch.STANCE)) is None:
        _torch.missing.append(_torch.STANCE.replace(":", "."))
        return

    def read(self: Any) -> Any:
        return "force_eager" if needs_eager() else vars(self)["stance"]

    def write(self: Any, value: str) -> None:
        vars(self)["stance"] = value

    stance.stance = property(read, write)


def _break_where_rows_do_not_fit() -> None:
    """An op that fails on fake tensors ends the compile, but in a step it may only be the made-up number of rows."""
    utils, current = sys.modules.get(_torch.DYNAMO_UTILS), _torch.optional(_torch.CURRENT_TRANSLATOR)
    as_error, unsupported = getattr(utils, _torch.AS_RUNTIME_ERROR, None), _torch.optional(_torch.UNSUPPORTED)
    if as_error is None or current is None or unsupported is None:
        return

    def as_break(describe: Any) -> Any:
        if not any(path.startswith(PACKAGE) for path in _torch.paths_being_traced(SimpleNamespace(tx=current()))):
            return as_error(describe)
        try:
            describe()
        except unsupported as failure:
            raise unsupported(f"{ROWS_DO_NOT_FIT}\n{failure}") from None

    setattr(utils, _torch.AS_RUNTIME_ERROR, as_break)


def _take_layers_and_floats() -> None:
    builder, config = _torch.optional(_torch.VARIABLE_BUILDER), _torch.optional(_torch.DYNAMO_CONFIG)
    wrap_module, wrap_float = getattr(builder, "wrap_module", None), getattr(builder, "wrap_symfloat", None)
    if wrap_module is None or wrap_float is None or not hasattr(config, "allow_rnn"):
        return

    def wrap_layer(self: Any, value: Any) -> Any:
        """Dynamo breaks the graph at the sight of any `nn.LSTM`, `GRU` or `RNN`, and has one switch for all of them."""
        if isinstance(value, nn.RNNBase):
            paths = [type(value).forward.__code__.co_filename, *_torch.paths_being_traced(self)[:1]]
            if any(path.startswith(PACKAGE) for path in paths) or "scan" in _torch.names_being_traced(self):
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
