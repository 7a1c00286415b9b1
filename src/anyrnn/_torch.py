"""Private names of torch that the watching of a step needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Runs one of torch's Python functions so that a function mode sees the ops inside it. Older versions lack it.
redispatch: Any = getattr(torch.overrides, "redispatch_function", None)
in_transform = torch._C._are_functorch_transforms_active


class LightDispatchMode(TorchDispatchMode):
    """Touches nothing outside its thread, and does not import the compiler."""

    def __init__(self) -> None:
        pass

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Hides a trial from a checkpoint around the call."""
    autograd = torch._C._autograd
    hooks = []
    while pair := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


def is_plain_context() -> bool:
    """There is no function mode, no autocast, and no hook on saved tensors."""
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return not (hooked or torch._C._len_torch_function_stack() or torch._C._is_any_autocast_enabled())


def function_modes() -> list[Any]:
    return [torch._C._get_function_stack_at(at) for at in range(torch._C._len_torch_function_stack())]


@contextlib.contextmanager
def below_others(mode: Any) -> Iterator[None]:
    """Enters a function mode so that it sees what the caller's own modes make of each call."""
    others = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for each in (mode, *reversed(others)):
        torch._C._push_on_torch_function_stack(each)
    try:
        yield
    finally:
        for _ in (mode, *others):
            torch._C._pop_torch_function_stack()
        for each in reversed(others):
            torch._C._push_on_torch_function_stack(each)
