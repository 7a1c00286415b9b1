"""The public `nn.LSTM`, `GRU` and `RNN`: torch's classes with another `forward`.

A call that torch's layer would take goes to that layer's own `forward`, unless the kernels can serve it and are
faster. Bad arguments take the same way, and so get torch's errors. Only a packed call is checked here first.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import get_worker_info

from anyrnn._capture.eager import eager
from anyrnn._capture.environment import find_obstacle, in_forward_mode, in_transform
from anyrnn._capture.transforms import in_vmap
from anyrnn._cell.layers import STOCK_FORWARDS, has_hooks
from anyrnn._errors import NotFusable
from anyrnn._flags import read_grid
from anyrnn._nn import costs
from anyrnn._nn.batch import read_batch, read_state
from anyrnn._nn.directions import scan_directions
from anyrnn._nn.packing import prefers_packing, run_packed
from anyrnn._nn.pieces import run_pieces

_DENSE = (Tensor, nn.Parameter)


class _Layer(nn.RNNBase):
    def forward(
        self, input: Any, hx: Any = None, *nones: None, lengths: Any = None, mask: Any = None, starts: Any = None
    ) -> tuple[Any, Any]:
        """As in torch. `lengths`, `mask` and `starts` mean what they do in `scan`, where a start means zeros."""
        # The TorchScript ONNX exporter passes the defaults of all arguments by position.
        if nones and any(value is not None for value in nones):
            raise TypeError("forward takes only input and hx by position; pass lengths=, mask= and starts= by keyword")
        result: tuple[Any, Any] | None = None
        plain = lengths is None and mask is None and starts is None
        if plain and (isinstance(input, PackedSequence) or (type(input) in _DENSE and not input.is_nested)):
            if isinstance(input, PackedSequence):
                _check_packed(self, input, hx)
            # In this order a short call pays least, and no tracer sees a branch on the sizes.
            untraced = not (is_compiling() or is_tracing())
            if untraced and (in_transform() or in_forward_mode()) and _defeats_torchs_op(self, input):
                result = _beyond_torch(self, input, hx, None, None, None)
            elif untraced and costs.kernels_win(self, input):
                result = _on_kernels(self, input, hx)
        elif isinstance(input, fx.Proxy):
            result = _as_one_node(self, input, hx, lengths=lengths, mask=mask, starts=starts)
        elif not plain or (isinstance(input, Tensor) and input.is_nested):
            result = _beyond_torch(self, input, hx, lengths, mask, starts)
        return super().forward(input, hx) if result is None else result

    def __prepare_scriptable__(self) -> nn.Module:
        """torch.jit.script compiles torch's layer in its place, with the same attributes."""
        stock = next((stock for stock, ours in REPLACEMENTS.items() if type(self) is ours), None)
        if stock is None:
            return self
        twin: nn.Module = object.__new__(stock)
        twin.__dict__ = self.__dict__
        return twin


STOCK_FORWARDS.add(_Layer.forward)


class LSTM(_Layer, nn.LSTM):
    """`torch.nn.LSTM`, which also takes jagged input, and `lengths=`, `mask=` and `starts=`.

    >>> import torch, anyrnn
    >>> lstm = anyrnn.nn.LSTM(4, 8, bidirectional=True)
    >>> y, (h, c) = lstm(torch.randn(10, 3, 4), lengths=[10, 2, 7])
    >>> y.shape, h.shape
    (torch.Size([10, 3, 16]), torch.Size([2, 3, 8]))
    """

    __module__ = "anyrnn.nn"


class GRU(_Layer, nn.GRU):
    """`torch.nn.GRU`, which also takes jagged input, and `lengths=`, `mask=` and `starts=`.

    >>> import torch, anyrnn
    >>> y, h = anyrnn.nn.GRU(4, 16)(torch.randn(10, 3, 4), starts=torch.rand(10, 3) < 0.1)
    >>> y.shape, h.shape
    (torch.Size([10, 3, 16]), torch.Size([1, 3, 16]))
    """

    __module__ = "anyrnn.nn"


class RNN(_Layer, nn.RNN):
    """`torch.nn.RNN`, which also takes jagged input, and `lengths=`, `mask=` and `starts=`.

    >>> import torch, anyrnn
    >>> y, h = anyrnn.nn.RNN(4, 16, batch_first=True)(torch.randn(3, 10, 4), lengths=[10, 2, 7])
    >>> bool((h[0, 1] == y[1, 1]).all())
    True
    """

    __module__ = "anyrnn.nn"


REPLACEMENTS: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}


def _check_packed(layer: nn.RNNBase, input: PackedSequence, hx: Any) -> None:
    """Torch's LSTM reads outside an input or a state that is too small, and all its layers ignore spare rows."""
    # Only for its error: the dtype that it compares with may be that of weights which have since been swapped.
    if not is_tracing() and input.data.shape[1:] != (layer.input_size,):
        layer.check_input(input.data, input.batch_sizes)
    if hx is not None:
        read_state(layer, hx, input.data, input.batch_sizes)


def _weights(layer: nn.RNNBase) -> list[Any]:
    """Read as torch's `forward` reads them: they may be parametrised, dropped out, or swapped by functional_call."""
    if in_transform():  # for cuDNN, torch would ask for their addresses, which wrapped tensors lack
        return [getattr(layer, name) for name in layer._flat_weights_names]
    layer._update_flat_weights()
    return list(layer._flat_weights)


def _defeats_torchs_op(layer: nn.RNNBase, input: Any) -> bool:
    """None has a rule for vmap, oneDNN's LSTM has no forward derivative, and cuDNN takes no transform at all."""
    on_gpu = not (input.data if isinstance(input, PackedSequence) else input).is_cpu
    return in_vmap() or on_gpu or (layer.mode == "LSTM" and in_forward_mode())


def _suits_kernels(tensors: list[Any]) -> bool:
    plain = all(isinstance(tensor, Tensor) and tensor.dtype is torch.float32 and tensor.is_cpu for tensor in tensors)
    return plain and find_obstacle(tensors, tensors[0].device) is None


@eager
def _on_kernels(layer: nn.RNNBase, input: Any, hx: Any) -> tuple[Any, Any] | None:
    """None if the call is one for torch."""
    data = input.data if isinstance(input, PackedSequence) else input
    if not _suits_kernels([data]) or get_worker_info() is not None:
        return None
    weights = _weights(layer)
    try:
        batch = read_batch(layer, input, hx)
    except (ValueError, TypeError, RuntimeError):  # torch has its own words for it, or lets it pass
        return None
    if not _suits_kernels([*weights, *(batch.state or ())]):
        return None
    try:
        return batch.as_given(*scan_directions(layer, weights, batch.x, batch.state, "fused"))
    except NotFusable:
        return None


def _as_one_node(layer: nn.RNNBase, input: Any, hx: Any, **flags: Any) -> Any:
    """torch.fx traces into all layers but torch's own, and cannot follow a recurrent one."""
    if has_hooks(layer):
        raise TypeError("torch.fx would run this layer's hooks twice; trace the model first, and then convert it")
    given = {name: value for name, value in flags.items() if value is not None}
    return input.tracer.create_proxy("call_module", input.tracer.path_of_module(layer), (input, hx), given)


@eager
def _beyond_torch(layer: _Layer, input: Any, hx: Any, lengths: Any, mask: Any, starts: Any) -> tuple[Any, Any]:
    only_lengths, forward = mask is None and starts is None, super(_Layer, layer).forward
    packs = prefers_packing(layer, input, only_lengths)
    weights, batch = [] if packs else _weights(layer), read_batch(layer, input, hx)
    flags = batch.time_first(lengths=lengths, mask=mask, starts=starts)
    if packs and only_lengths:
        return batch.as_given(*run_packed(layer, forward, batch.x, batch.state, flags["lengths"]))
    if packs:
        grid = read_grid(batch.x.shape[0], batch.x.shape[1], batch.x.device, False, False, **flags)
        if grid.counts().any():
            return batch.as_given(*run_pieces(layer, forward, batch.x, batch.state, grid))
    return batch.as_given(*scan_directions(layer, weights or _weights(layer), batch.x, batch.state, "auto", **flags))
