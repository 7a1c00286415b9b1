"""A torch mode above autograd, for what a cell does that never reaches the dispatcher."""

import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from anyrnn._capture.frames import is_users
from anyrnn._capture.recorder import Recorder


class Interceptor(TorchFunctionMode):
    _UNSEEN = types.MappingProxyType(
        {
            Tensor.data.__set__: "assigning to .data",  # type: ignore[attr-defined]
            Tensor.register_hook: "register_hook",
            Tensor.retain_grad: "retain_grad",
            torch.nn.functional.one_hot: "the range check of one_hot",
            Tensor.numpy: ".numpy()",
            Tensor.__array__: "converting a tensor to NumPy",
            Tensor.__repr__: "printing a tensor",
            Tensor.__format__: "printing a tensor",
        }
    )

    _ASKS_AUTOGRAD = (Tensor.requires_grad.__get__, Tensor.grad_fn.__get__)  # type: ignore[attr-defined, union-attr]

    def __init__(self, recorder: Recorder, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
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
        return func(*args, **kwargs or {})
