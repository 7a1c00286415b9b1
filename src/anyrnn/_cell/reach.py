"""The weights that a method names, for when it must not be called: it may be another library's."""

import types
from typing import Any

from torch import Tensor, nn


def trained_by(function: Any) -> list[Tensor]:
    """Through its object's attributes, methods and submodules, and its closure and globals."""
    found: dict[int, Tensor] = {}
    seen: set[int] = set()

    def visit(value: Any, names: tuple[str, ...]) -> None:
        if isinstance(value, Tensor):
            found[id(value)] = value
        elif isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            if id(value.__func__) not in seen and not (value.__func__.__module__ or "").startswith("torch."):
                visit(value.__func__, ())
                visit_attributes(value.__self__, _names(value.__func__.__code__))
        elif id(value) in seen:
            return
        elif isinstance(value, types.FunctionType):
            seen.add(id(value))
            names = _names(value.__code__)
            held = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            for item in held + [value.__globals__.get(name) for name in names]:
                if isinstance(item, (Tensor, nn.Module)):
                    visit(item, names)
        elif isinstance(value, nn.Module):
            seen.add(id(value))
            if not visit_attributes(value, names):  # it is called, or indexed
                found.update({id(weight): weight for weight in value.parameters()})

    def visit_attributes(owner: Any, names: tuple[str, ...]) -> bool:
        parts = [getattr(owner, name, None) for name in names if not name.startswith("__")]
        parts = [part for part in parts if isinstance(part, (Tensor, nn.Module, types.MethodType))]
        for part in parts:
            visit(part, names)
        return any(isinstance(part, (Tensor, nn.Module)) for part in parts)

    visit(function, ())
    tensors = [tensor for tensor in found.values() if tensor.requires_grad and tensor.is_leaf]
    found.clear()  # the closures form a cycle, which would keep them until the next collection
    return tensors


def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return (*code.co_names, *inner)
