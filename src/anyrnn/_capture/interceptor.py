"""A torch mode above autograd, for what a cell does that never reaches the dispatcher."""

import functools
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from anyrnn._capture.environment import autocast_dtype
from anyrnn._capture.frames import is_users
from anyrnn._capture.recorder import Recorder
from anyrnn._cell.layers import advance


class Interceptor(TorchFunctionMode):
    _UNSEEN = types.MappingProxyType(
        {
            Tensor.data.__set__: "assigning to .data",  # type: ignore[attr-defined]
            Tensor.register_hook: "register_hook",
            Tensor.retain_grad: "retain_grad",
            torch._is_all_true: "checking a distribution's arguments, which validate_args=False turns off,",
            Tensor.numpy: ".numpy()",
            Tensor.__array__: "converting a tensor to NumPy",
            Tensor.__repr__: "printing a tensor",
            Tensor.__format__: "printing a tensor",
        }
    )

    _CHECKS_APART = types.MappingProxyType(
        {
            torch.linalg.solve: torch.linalg.solve_ex,
            torch.linalg.cholesky: torch.linalg.cholesky_ex,
            **dict.fromkeys((torch.linalg.inv, torch.inverse, Tensor.inverse), torch.linalg.inv_ex),
        }
    )

    _ATTENDS = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)
    _ASKS_AUTOGRAD = (Tensor.requires_grad.__get__, Tensor.grad_fn.__get__)  # type: ignore[attr-defined, union-attr]

    def __init__(self, recorder: Recorder, stand_ins: dict[int, Tensor], on_gpu: bool) -> None:
        super().__init__()
        self._respelled = _RESPELLED | _ON_GPU if on_gpu else _RESPELLED
        self._recorder = recorder
        self._stand_ins = stand_ins  # by the id of a constant in a closure or a global

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in self._UNSEEN:
            self._recorder.locate()
            raise self._recorder.refuse(self._UNSEEN[func], "must run at every step")
        # The trace takes every float state to require grad. Inside a custom Function, where grad is off, that is safe.
        asks = func in self._ASKS_AUTOGRAD and is_users(sys._getframe(1))
        if asks and torch.is_grad_enabled() and self._recorder.is_per_row(args[0]):
            self._recorder.locate()
            raise self._recorder.refuse("asking whether a tensor requires grad", "may differ from step to step")
        if self._stand_ins:
            args, kwargs = tree_map_only(Tensor, lambda leaf: self._stand_ins.get(id(leaf), leaf), (args, kwargs))
        if func in self._ATTENDS:  # its fused kernels are opaque
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs or {})
        if func in self._CHECKS_APART:  # a check of its own has no result, and would be lost
            return self._CHECKS_APART[func](*args, **kwargs or {}, check_errors=True)[0]
        if func is torch.lstm and func not in self._respelled:  # so is oneDNN's
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
                return func(*args, **kwargs or {})
        return self._respelled.get(func, func)(*args, **kwargs or {})


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = functional.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    product: Tensor = (halfway * input1.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """On fake tensors, torch leaves out the check of the range."""
    if num_classes < 0:
        return functional.one_hot(input)
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input.unsqueeze(-1), 1)


def _gated_cell(mode: str, x: Tensor, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = hx if mode == "LSTM" else [hx]
    if not x.is_cpu and (dtype := autocast_dtype(x.device)):
        state = [leaf.to(dtype) for leaf in state]
    following = advance(mode, x, state, w_ih, w_hh, b_ih, b_hh, None)
    return following if mode == "LSTM" else following[0]


def _layer(name: str, *args: Any) -> Any:
    op, packed = getattr(torch.ops.aten, name), isinstance(args[3], (list, tuple))
    y, *final = decomposition_table[op.data if packed else op.input](*args)
    given = args[1 + packed] if name == "lstm" else [args[1 + packed]]
    return y, *[leaf.reshape(like.shape) for leaf, like in zip(final, given)]  # an LSTM's may have an axis too many


# There, these are single opaque ops.
_ON_GPU = {
    torch.lstm_cell: functools.partial(_gated_cell, "LSTM"),
    torch.gru_cell: functools.partial(_gated_cell, "GRU"),
    **{getattr(torch, name): functools.partial(_layer, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
_RESPELLED: dict[Any, Any] = {functional.one_hot: _one_hot, functional.bilinear: _bilinear}
