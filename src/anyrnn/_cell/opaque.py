"""How a guard can look into objects whose state is not in their attributes."""

import _thread
import contextvars
import functools
import logging
import pathlib
import re
import types
import weakref
from typing import Any

import numpy as np
import torch

# Nothing in these changes what a step computes, short of an op that is refused anyway.
INERT = (logging.Logger, _thread.LockType, type(_thread.RLock()), torch.Generator)
# Nor in these, which are immutable, as long as they are equal.
TRUSTED = (
    *INERT,
    *(types.EllipsisType, types.NotImplementedType, types.CodeType, types.UnionType, types.GenericAlias),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, re.Pattern, pathlib.PurePath),
    *(torch.layout, torch.memory_format, torch.finfo, torch.iinfo, np.dtype),
    # Registered ops, which a trace sees for what they are.
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef),
)


def parts(value: Any) -> dict[str, Any] | None:
    """What a wrapper holds, by the Python that reads it from `{}`; None if the value is no known wrapper."""
    if isinstance(value, weakref.ref):
        return {"{}()": value()}
    if isinstance(value, contextvars.ContextVar):
        return {"{}.get(None)": value.get(None), "id({})": id(value)}
    if isinstance(value, types.BuiltinMethodType):
        if value.__self__ is None or isinstance(value.__self__, types.ModuleType):
            return None
        names: tuple[str, ...] = ("__name__", "__self__")
    elif isinstance(value, types.MethodType):
        names = "__func__", "__self__"
    elif isinstance(value, (staticmethod, classmethod)):
        names = ("__func__",)
    elif isinstance(value, property):
        names = ("fget",)
    elif isinstance(value, functools.cached_property):
        names = ("func",)
    elif isinstance(value, (functools.partial, functools.partialmethod)):
        names = "func", "args", "keywords"
    else:
        return None
    return {f"{{}}.{name}": getattr(value, name) for name in names}


def memory_of(value: Any) -> memoryview | None:
    """The bytes of a NumPy array, an `array.array`, a shared `ctypes` value and the like."""
    try:
        return memoryview(value)
    except (TypeError, ValueError):
        return None


def keeps_state_in_attributes(cls: type) -> bool:
    """False if some base is written in C and has fields of its own, as an iterator has."""
    plain = (object, types.SimpleNamespace, _thread._local)
    return all(base in plain or _is_python(base) or base.__basicsize__ <= object.__basicsize__ for base in cls.__mro__)


def _is_python(cls: type) -> bool:
    heap_type, immutable_type = 1 << 9, 1 << 8
    is_pybind = type(cls).__name__.startswith("pybind11")
    return cls.__flags__ & (heap_type | immutable_type) == heap_type and not is_pybind
