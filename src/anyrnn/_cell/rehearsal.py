"""Makes a trial on made-up numbers safe on a GPU.

There, an index out of range or a negative probability is no exception, but an assertion that leaves the device
unusable until the process ends. So the ops that assert are first run on the host, where they raise.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyrnn._cell.generator import devices_of

# The beginnings of their names.
_ASSERTING = (
    *("__getitem__", "__setitem__", "index", "gather", "scatter", "take", "put", "embedding", "one_hot", "max_unpool"),
    *("multinomial", "bernoulli", "normal", "poisson", "binary_cross_entropy", "cross_entropy", "nll_loss"),
)


def rehearsed() -> contextlib.AbstractContextManager[Any]:
    return _Rehearsal() if len(devices_of(())) > 1 else contextlib.nullcontext()


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(is_on_gpu, value))
    return type(value) in (Tensor, nn.Parameter) and not (value.is_cpu or value.is_meta)


def _on_host(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_host, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


class _Rehearsal(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        risky = args[1:2] if name.startswith("__") else [*args, *kwargs.values()]  # a plain slice is checked anyway
        if name.startswith(_ASSERTING) and is_on_gpu(risky):
            options = {key: _on_host(value) for key, value in kwargs.items() if key != "generator"}
            with torch.random.fork_rng([]), contextlib.suppress(NotImplementedError):
                func(*_on_host(args), **options)
        return func(*args, **kwargs)
