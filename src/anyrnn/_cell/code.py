"""What a piece of Python code may read, found from its bytecode, and whose code it is."""

import dis
import functools
import sys
import types
from typing import NamedTuple

_FOUNDATIONS = {"torch", "numpy", "builtins", *sys.stdlib_module_names}


class Reads(NamedTuple):
    names: frozenset[str]  # every attribute, global and identifier-like string it mentions
    global_names: tuple[str, ...]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def reads(code: types.CodeType) -> Reads:
    names = set(code.co_names)
    global_names: list[str] = []
    imports: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            global_names.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            imports.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
        elif isinstance(constant, types.CodeType):
            inner = reads(constant)
            names |= inner.names
            global_names += inner.global_names
            imports += inner.imports
    return Reads(frozenset(names), tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(imports)))


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def is_library(module_name: str | None, own_packages: set[str]) -> bool:
    """Library code is trusted not to change between calls. A package that defines part of the cell is not."""
    if (module_name or "").startswith("anyrnn._nn."):  # or the guard of a cell with a layer would cover all of anyrnn
        return True
    package = package_of(module_name)
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    if package in _FOUNDATIONS:
        # A user's own `code.py` or `test.py` may shadow the standard library's.
        return package not in sys.stdlib_module_names or not path or path.startswith(sys.base_prefix)
    return package not in own_packages and ("site-packages" in path or "dist-packages" in path)
