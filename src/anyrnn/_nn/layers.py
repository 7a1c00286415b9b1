"""The public `nn.LSTM`, `GRU` and `RNN`: torch's classes with another `forward`.

A call that torch's layer would take goes to that layer's own `forward`, unless the kernels can serve it and are
faster. Bad arguments take the same way, and so get torch's errors. Only a packed call is checked here first.
"""

import abc
import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import get_worker_info

from anyrnn._batch.flags import read_grid
from anyrnn._batch.packed import data_of, is_unpadded, with_data
from anyrnn._cell.stock import STOCK_FORWARDS, advance, has_hooks, state_sizes, weights_of
from anyrnn._compiler.ir import HALVES
from anyrnn._core.devices import CPU
from anyrnn._core.errors import NotFusable, callers_line
from anyrnn._core.modes import PLAIN, autocast_dtype, find_obstacle, transforms
from anyrnn._core.no_dynamo import break_graph, no_dynamo
from anyrnn._graph.export import is_recording
from anyrnn._nn.batch import Batch, read_batch, read_state
from anyrnn._nn.packing import can_pack, prefers_packing, run_packed, run_pieces
from anyrnn._nn.stack import run_stack, scan_directions
from anyrnn._run import execute, route
from anyrnn._scan import scan
from anyrnn._torch import around_scripting, in_forward_mode, in_transform, is_exporting, is_tracing


def original_of(kind: type) -> Any:
    return vars(kind).get("_original", kind)


class LikeOriginal(abc.ABCMeta):
    """A class that equals the one it stands for, so that tools which look a layer up by its class find it."""

    def __eq__(cls, other: object) -> bool:
        return isinstance(other, type) and original_of(cls) is original_of(other)

    def __hash__(cls) -> int:
        return type.__hash__(original_of(cls))

    # Those of `ABCMeta` remember classes by equality. It is a base only so that layers mix with abstract classes.
    __instancecheck__, __subclasscheck__ = type.__instancecheck__, type.__subclasscheck__


class _Layer(nn.RNNBase, metaclass=LikeOriginal):
    def forward(
        self, input: Any, hx: Any = None, *nones: None, lengths: Any = None, mask: Any = None, starts: Any = None
    ) -> tuple[Any, Any]:
        """As in torch. `lengths`, `mask` and `starts` mean what they do in `scan`, where a start means zeros."""
        # The TorchScript ONNX exporter passes the defaults of all arguments by position.
        if nones and any(value is not None for value in nones):
            raise TypeError("forward takes only input and hx by position; pass lengths=, mask= and starts= by keyword")
        result: tuple[Any, Any] = (_outside_dynamo if is_dynamo_compiling() else _forward)(
            self, input, hx, lengths, mask, starts
        )
        return result


STOCK_FORWARDS.add(_Layer.forward)


_TORCHS = "reference", "torch's own layer is as fast on this call, or is the only one that takes it"
_uses: "weakref.WeakKeyDictionary[nn.Module, list[Any]]" = weakref.WeakKeyDictionary()


def uses_of(layer: nn.Module) -> list[Any] | None:
    """Where it was first called, the backend and reason of its last call, and the number of calls."""
    return _uses.get(layer) if isinstance(layer, _Layer) else None


def _forward(layer: _Layer, input: Any, hx: Any, lengths: Any, mask: Any, starts: Any) -> Any:
    result, execute.last.way = None, _TORCHS
    plain = lengths is None and mask is None and starts is None
    if is_recording() and _is_for_op(layer, input, lengths, mask, starts):
        result = _as_ops(layer, input, hx, lengths, mask, starts)
    elif plain and (isinstance(input, PackedSequence) or (type(input) in PLAIN and not input.is_nested)):
        if isinstance(input, PackedSequence):
            _check_packed(layer, input, hx)
        # In this order a short call pays least, and no tracer sees a branch on the sizes.
        untraced = not (is_compiling() or is_tracing())
        if untraced and (in_transform() or in_forward_mode()) and _defeats_torchs_op(layer, input):
            result = _beyond_torch(layer, input, hx, None, None, None)
        elif untraced and route.kernels_win(layer, input):
            result = _on_kernels(layer, input, hx)
    elif isinstance(input, fx.Proxy):
        result = _as_one_node(layer, input, hx, lengths=lengths, mask=mask, starts=starts)
    elif not plain or (isinstance(input, Tensor) and input.is_nested):
        result = _beyond_torch(layer, input, hx, lengths, mask, starts)
    use = _uses.get(layer) or _uses.setdefault(layer, [callers_line(), *_TORCHS, 0])
    use[1:] = *execute.last.way, use[3] + 1
    return super(_Layer, layer).forward(input, hx) if result is None else result


def _trace(layer: _Layer, input: Any, hx: Any, lengths: Any, mask: Any, starts: Any) -> Any:
    """What torch.compile traces."""
    from anyrnn._graph.dynamo import prefer_break

    if is_exporting() and not _is_for_op(layer, input, lengths, mask, starts):
        return super(_Layer, layer).forward(input, hx)
    if is_unpadded(input):
        break_graph("anyrnn cannot compile a layer on packed or jagged input; pad it and pass lengths=")
    if not input.is_cpu:
        prefer_break()  # to choose between cuDNN and the kernels for each call
    return _as_ops(layer, input, hx, lengths, mask, starts)


_outside_dynamo = no_dynamo(_forward, _trace)


def _is_for_op(layer: _Layer, input: Any, lengths: Any, mask: Any, starts: Any) -> bool:
    """Under an exporter or a tracer, torch's own op is kept wherever it serves, since that loads without anyrnn."""
    if not isinstance(input, Tensor) or input.is_nested or input.dim() not in (2, 3):
        return False
    if mask is not None or starts is not None or (lengths is not None and not torch.jit.is_tracing()):  # type: ignore[attr-defined, no-untyped-call]
        return True
    steps = input.shape[1 if layer.batch_first and input.dim() == 3 else 0]
    return is_exporting() and not _is_constant(steps)


def _as_ops(layer: _Layer, input: Any, hx: Any, lengths: Any, mask: Any, starts: Any) -> Any:
    """One `scan` for each depth and direction, in Python that any tracer can follow."""
    batch, directions = read_batch(layer, input, hx), 2 if layer.bidirectional else 1
    lengths, mask, starts = (
        of if of is None or isinstance(of, Tensor) else torch.as_tensor(of) for of in (lengths, mask, starts)
    )
    if batch.unbatched:
        lengths = None if lengths is None else lengths.reshape(1)
        mask, starts = (None if flags is None else flags[:, None] for flags in (mask, starts))
    elif layer.batch_first:
        mask, starts = (None if flags is None else flags.transpose(0, 1) for flags in (mask, starts))

    def scan_at(position: int, x: Tensor, second: bool) -> tuple[Any, Any]:
        weights = weights_of(layer, position // directions, second)
        if batch.state is None:
            state = tuple([batch.x.new_zeros(x.shape[1], size) for size in state_sizes(layer)])
        else:
            state = tuple([leaf[position] for leaf in batch.state])
        step = functools.partial(_advance, layer.mode, weights)
        return scan(step, x, state, lengths=lengths, mask=mask, starts=starts, reverse=second)

    y, finals = run_stack(scan_at, batch.x, layer.num_layers, directions, layer.dropout if layer.training else 0.0)
    return batch.as_given(y, tuple([torch.stack(leaves) for leaves in zip(*finals)]))


def _is_constant(size: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which imports SymPy

    return has_static_value(size)


def _advance(mode: str, weights: list[Any], x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return advance(mode, x, state, *weights)


class LSTM(_Layer, nn.LSTM):
    """`torch.nn.LSTM`, which also takes jagged input, and `lengths=`, `mask=` and `starts=`.

    >>> import torch, anyrnn
    >>> lstm = anyrnn.nn.LSTM(4, 8, bidirectional=True)
    >>> y, (h, c) = lstm(torch.randn(10, 3, 4), lengths=[10, 2, 7])
    >>> y.shape, h.shape
    (torch.Size([10, 3, 16]), torch.Size([2, 3, 8]))
    """

    __module__, _original = "anyrnn.nn", nn.LSTM


class GRU(_Layer, nn.GRU):
    """`torch.nn.GRU`, which also takes jagged input, and `lengths=`, `mask=` and `starts=`.

    >>> import torch, anyrnn
    >>> y, h = anyrnn.nn.GRU(4, 16)(torch.randn(10, 3, 4), starts=torch.rand(10, 3) < 0.1)
    >>> y.shape, h.shape
    (torch.Size([10, 3, 16]), torch.Size([1, 3, 16]))
    """

    __module__, _original = "anyrnn.nn", nn.GRU


class RNN(_Layer, nn.RNN):
    """`torch.nn.RNN`, which also takes jagged input, and `lengths=`, `mask=` and `starts=`.

    >>> import torch, anyrnn
    >>> y, h = anyrnn.nn.RNN(4, 16, batch_first=True)(torch.randn(3, 10, 4), lengths=[10, 2, 7])
    >>> bool((h[0, 1] == y[1, 1]).all())
    True
    """

    __module__, _original = "anyrnn.nn", nn.RNN


REPLACEMENTS: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}


@around_scripting
@contextlib.contextmanager
def _as_torchs(model: nn.Module) -> Iterator[None]:
    """torch.jit.script can compile only torch's own classes."""
    layers = [(module, type(module)) for module in model.modules() if isinstance(module, _Layer)]
    try:
        for layer, kind in layers:
            layer.__class__ = original_of(kind)
        yield
    finally:
        for layer, kind in layers:
            layer.__class__ = kind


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
    return "Vmap" in transforms() or on_gpu or (layer.mode == "LSTM" and in_forward_mode())


def _suits_kernels(tensors: list[Any]) -> bool:
    plain = all(
        isinstance(tensor, Tensor) and tensor.dtype in (torch.float32, *HALVES) and tensor.is_cpu for tensor in tensors
    )
    return plain and find_obstacle(tensors, tensors[0].device) is None


@no_dynamo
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
        y, state = scan_directions(layer, weights, batch.x, batch.state, "fused")
    except NotFusable:
        return None
    # Under autocast, oneDNN's LSTM gives all its results in half precision.
    if layer.mode == "LSTM" and not layer.proj_size and data is input and (dtype := autocast_dtype(CPU)):
        y, state = y.to(dtype), tuple([leaf.to(dtype) for leaf in state])
    return batch.as_given(y, state)


def _as_one_node(layer: nn.RNNBase, input: Any, hx: Any, **flags: Any) -> Any:
    """torch.fx traces into all layers but torch's own, and cannot follow a recurrent one."""
    if has_hooks(layer):
        raise TypeError("torch.fx would run this layer's hooks twice; trace the model first, and then convert it")
    given = {name: value for name, value in flags.items() if value is not None}
    return input.tracer.create_proxy("call_module", input.tracer.path_of_module(layer), (input, hx), given)


@no_dynamo
def _beyond_torch(layer: _Layer, input: Any, hx: Any, lengths: Any, mask: Any, starts: Any) -> tuple[Any, Any]:
    packs = prefers_packing(layer, input, mask is None and starts is None)
    weights, batch = [] if packs else _weights(layer), read_batch(layer, input, hx)
    flags, result = batch.time_first(lengths=lengths, mask=mask, starts=starts), None
    device = data_of(input).device
    if not packs and device != CPU and can_pack(input) and not is_tracing():
        try:
            result = scan_directions(layer, weights, batch.x, batch.state, "fused", **flags)
        except NotFusable:  # as where Triton finds no C compiler
            packs = True
    result = _packed(layer, batch, **flags) if packs else result
    y, state = result or scan_directions(layer, weights or _weights(layer), batch.x, batch.state, "auto", **flags)
    # Under autocast, cuDNN gives all its results in half precision.
    if device.type == "cuda" and (dtype := autocast_dtype(device)) and state[0].dtype is not torch.float64:
        y, state = with_data(y, data_of(y).to(dtype)), tuple([leaf.to(dtype) for leaf in state])
    return batch.as_given(y, state)


def _packed(layer: _Layer, batch: Batch, **flags: Any) -> tuple[Any, tuple[Tensor, ...]] | None:
    """Through torch's own op. None if no row takes a step."""
    forward, x = super(_Layer, layer).forward, batch.x
    if flags["mask"] is None and flags["starts"] is None:
        return run_packed(layer, forward, x, batch.state, flags["lengths"])
    grid = read_grid(x.shape[0], x.shape[1], x.device, False, False, **flags)
    return run_pieces(layer, forward, x, batch.state, grid) if grid.counts().any() else None
