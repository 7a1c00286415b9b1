"""Guards: everything in Python that a cell's step may depend on, as one fast generated check.

The walk starts at each module's `forward` and follows, to a fixed point, the attribute names, globals and
closures that the reachable code mentions. It writes one line of Python for each value it meets. The lines
compare structure and values, never the identity of the cell or its tensors, so one guard serves every equal
cell and keeps none alive. A check costs about 2 microseconds for each module.
"""

import enum
import functools
import os
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn._cell import opaque
from anyrnn._cell.code import is_library, package_of, reads

Guard = Callable[[nn.Module], list[Tensor] | str]

MAX_CHECKS = 5000
MAX_ARRAY_BYTES = 1 << 20

_ATOMS = (int, float, complex, str, bytes, range, slice, frozenset, np.generic, torch.device)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_CALLED_BY_TORCH = {"forward", "backward", "setup_context", "training"}
_CALLED_BY_SYNTAX = {"__call__", "__getitem__", "__getattr__", "__iter__", "__contains__", "__len__", "__float__"}
_CALLED_ON_CREATION = {"__init__", "__new__", "__setstate__", "__init_subclass__"}
_READS_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}


class _TooMuch(Exception):
    pass


class Watch:
    """What one walk over a cell found."""

    def __init__(self, cell: nn.Module) -> None:
        self._names = set(_CALLED_BY_TORCH)
        self._any_attribute = False
        self._own_packages = {package_of(type(module).__module__) for module in cell.modules()}
        while True:
            known = (len(self._names), self._any_attribute)
            self._walk(cell)
            if known == (len(self._names), self._any_attribute):
                break

    def _walk(self, cell: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}  # by a name that the user would recognise
        self.mutables: list[tuple[str, Any, tuple[str, ...] | None]] = []  # name, object, keys that matter
        self.generators: list[Any] = []
        self.obstacle: str | None = None  # why no trace of this cell can be trusted
        self._lines: list[str] = []
        self._name = ""
        self._tensor_variables: list[str] = []
        self._constants: dict[str, Any] = {"Tensor": Tensor}
        self._seen: dict[int, tuple[str, Any]] = {}
        self._globals_seen: set[tuple[int, str]] = set()
        try:
            self._visit("cell", cell, "")
        except (_TooMuch, RecursionError):
            self.obstacle = f"its code can reach more than {MAX_CHECKS} Python values, too many to guard"
            self._lines.append(f"if id(cell) != {id(cell)}: return ''")  # a partial guard vouches for no other cell

    def guard(self) -> Guard:
        """A function that gives a cell's tensors, in the order of `self.tensors`, or the name of what differs."""
        body = [*self._lines, f"return [{', '.join(self._tensor_variables)}]"]
        source = "\n        ".join(["def guard(cell):\n    try:", *body])
        source += "\n    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError): return ''"
        namespace = dict(self._constants)
        exec(compile(source, "<anyrnn guard>", "exec"), namespace)
        guard: Guard = namespace["guard"]
        return guard

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _assign(self, expression: str) -> str:
        variable = f"v{len(self._lines)}"
        self._lines.append(f"{variable} = {expression}")
        return variable

    def _require(self, condition: str) -> None:
        if len(self._lines) > MAX_CHECKS:
            raise _TooMuch
        self._lines.append(f"if not ({condition}): return {self._name!r}")

    def _visit(self, expression: str, value: Any, name: str) -> None:
        self._name = name
        if value is None or isinstance(value, (bool, torch.dtype)):
            self._require(f"{expression} is {self._constant(value)}")
            return
        if id(value) in self._seen:
            self._require(f"{expression} is {self._seen[id(value)][0]}")
            return
        variable = self._assign(expression)
        if isinstance(value, _ATOMS):
            old = self._constant(value)
            self._require(f"{variable} is {old} or type({variable}) is type({old}) and {variable} == {old}")
            if isinstance(value, float) and value == 0:  # -0.0 is equal, but not the same
                self._require(f"str({variable}) == {str(value)!r}")
            return
        if not isinstance(value, types.MethodType):  # those are made anew on each access
            self._seen[id(value)] = variable, value
        if isinstance(value, Tensor):
            self._visit_tensor(variable, value, name)
        elif isinstance(value, types.FunctionType):
            self._visit_function(variable, value)
        elif isinstance(value, type):
            self._visit_class(variable, value)
        elif isinstance(value, types.ModuleType):
            self._require(f"{variable} is {self._constant(value)}")
            if value in (random, np.random) or (value is np and "random" in self._names):
                self.generators.append(random if value is random else np.random)
            elif value is os and self._names & {"environ", "getenv"}:
                self._visit(f"{variable}.environ", os.environ, "os.environ")
            elif not is_library(value.__name__, self._own_packages):
                names = sorted(self._names & vars(value).keys())
                self._visit_globals(f"{variable}.__dict__", vars(value), names)
        elif isinstance(value, opaque.TRUSTED):
            self._require(f"type({variable}) is {self._constant(type(value))}")
            if isinstance(value, torch.Generator):
                self.generators.append(value)
            elif not isinstance(value, opaque.INERT):
                self._require(f"{variable} == {self._constant(value)}")
        elif isinstance(value, enum.Enum):
            self._require(f"{variable} is {self._constant(value)}")
            self._visit(f"type({variable})", type(value), name)
            self._visit_attributes(variable, value, name)
        else:
            self._visit(f"type({variable})", type(value), name)
            self._visit_contents(variable, value, name)
            self._visit_attributes(variable, value, name)

    def _visit_tensor(self, variable: str, tensor: Tensor, name: str) -> None:
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        self._tensor_variables.append(variable)
        if nn.parameter.is_lazy(tensor) or tensor.is_nested:
            self.obstacle = f"its tensor {name} has no fixed shape yet"
            self._require(f"type({variable}) is {self._constant(type(tensor))}")
            return
        for attribute in self._names & vars(tensor).keys():
            self.obstacle = f"it may read {name}.{attribute}, an attribute of a tensor, which a trace does not carry"
        self._require(f"len({variable}.__dict__) == {len(vars(tensor))}")
        shape, dtype, device = map(self._constant, (tensor.shape, tensor.dtype, tensor.device))
        self._require(
            f"isinstance({variable}, Tensor) and {variable}.shape == {shape} "
            f"and {variable}.dtype is {dtype} and {variable}.device == {device}"
        )

    def _visit_function(self, variable: str, function: types.FunctionType) -> None:
        self._require(f"{variable}.__code__ is {self._constant(function.__code__)}")
        mentioned = reads(function.__code__)
        self._names |= mentioned.names
        for index, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or ())):
            if cell != types.CellType():  # it is not empty
                self.mutables.append((name, cell, None))
                self._visit(f"{variable}.__closure__[{index}].cell_contents", cell.cell_contents, name)
        if is_library(function.__globals__.get("__name__"), self._own_packages):
            return
        self._any_attribute |= bool(mentioned.names & _READS_ANY_ATTRIBUTE)
        for defaults in ("__defaults__", "__kwdefaults__"):
            self._visit(f"{variable}.{defaults}", getattr(function, defaults), f"{function.__name__}.{defaults}")
        self._visit_attributes(variable, function, function.__name__)
        self._visit_globals(f"{variable}.__globals__", function.__globals__, list(mentioned.global_names))
        for imported in mentioned.imports:
            if imported in sys.modules:
                self._visit(self._constant(sys.modules[imported]), sys.modules[imported], imported)

    def _visit_globals(self, expression: str, namespace: dict[str, Any], names: list[str]) -> None:
        self.mutables.append(("", namespace, tuple(names)))
        for name in names:
            if name in namespace:
                self._visit(f"{expression}[{name!r}]", namespace[name], name)

    def _visit_class(self, variable: str, cls: type) -> None:
        self._require(f"{variable} is {self._constant(cls)}")
        is_module = issubclass(cls, nn.Module)
        for base in cls.__mro__:
            library = is_library(base.__module__, self._own_packages)
            # Methods of torch's layers count, for the attributes they read, such as a dropout's `p`.
            if base is nn.Module or (library and not issubclass(base, nn.Module)):
                continue
            members = vars(base)
            namespace = self._constant(members)
            if not library:
                self._require(f"len({namespace}) == {len(members)}")
                self.mutables.append((base.__name__, base, None))
            for name, member in list(members.items()):
                if name.startswith("__") and name.endswith("__"):
                    skipped = is_module and (library or name in _CALLED_ON_CREATION)
                    wanted = isinstance(member, types.FunctionType) and not skipped
                else:
                    wanted = name in self._names or (self._any_attribute and not library)
                if wanted:
                    self._visit(f"{namespace}[{name!r}]", member, f"{base.__name__}.{name}")

    def _visit_contents(self, variable: str, value: Any, name: str) -> None:
        if isinstance(value, nn.Module):
            self._visit_module(variable, value, name)
        elif isinstance(value, (list, tuple, deque)):
            self._require(f"len({variable}) == {len(value)}")
            if not isinstance(value, tuple):
                self.mutables.append((name, value, None))
            for index, item in enumerate(value):
                self._visit(f"{variable}[{index}]", item, f"{name}[{index}]")
        elif isinstance(value, (dict, types.MappingProxyType)):
            self._visit_items(variable, value, name, lambda key: f"{name}[{key!r}]")
        elif isinstance(value, set):
            self.mutables.append((name, value, None))
            self._require(f"{variable} == {self._constant(frozenset(value))}")
        elif (memory := opaque.memory_of(value)) is not None:
            if memory.nbytes > MAX_ARRAY_BYTES:
                self.obstacle = f"it reads the large array {name}; register that as a buffer"
                return
            if isinstance(value, np.ndarray):
                self.mutables.append((name, value, None))
            view = self._assign(f"memoryview({variable})")
            summary = self._constant((memory.shape, memory.format, memory.tobytes()))
            self._require(f"({view}.shape, {view}.format, {view}.tobytes()) == {summary}")
        elif isinstance(value, random.SystemRandom):
            self.obstacle = f"it draws random numbers in Python, from {name}"
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif (parts := opaque.parts(value)) is not None:
            for reader, part in parts.items():
                self._visit(reader.format(variable), part, name)
        elif opaque.keeps_state_in_attributes(type(value)):
            self._learn_names(type(value))
        elif callable(value):  # a function written in C
            self._require(f"{variable} is {self._constant(value)}")
        else:
            self.obstacle = f"it reads {name}, of the type {type(value).__name__}, which no guard can look into"

    def _learn_names(self, cls: type) -> None:
        """A library's methods are trusted not to change, but the attributes that they read may."""
        for base in cls.__mro__:
            for name, member in vars(base).items():
                function = getattr(member, "fget", member)
                wanted = name in self._names or name in _CALLED_BY_SYNTAX
                if wanted and isinstance(function, types.FunctionType):
                    self._names |= reads(function.__code__).names

    def _visit_items(self, variable: str, items: Mapping[Any, Any], name: str, label: Callable[[Any], str]) -> None:
        if isinstance(items, dict):
            self.mutables.append((name, items, None))
        self._require(f"tuple({variable}) == {self._constant(tuple(items))}" if items else f"not {variable}")
        for key, item in items.items():
            self._visit(f"{variable}[{self._constant(key)}]", item, label(key))

    def _visit_module(self, variable: str, module: nn.Module, name: str) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self.obstacle = f"{name or 'it'} is a TorchScript module; pass the Python module"
            self._require(f"id({variable}) == {id(module)}")
            return
        for hooks in _HOOKS:
            present = bool(getattr(module, hooks))
            self._require(f"{'' if present else 'not '}{variable}.{hooks}")
            if present:
                self.obstacle = f"{name or 'it'} has a {hooks[1:-1].replace('_', ' ')}, which must run at every step"
        for registry in _REGISTRIES:
            entries = self._assign(f"{variable}.{registry}")
            self._visit_items(entries, getattr(module, registry), name, lambda key: _join(name, key))

    def _visit_attributes(self, variable: str, value: Any, name: str) -> None:
        for slot in sorted(self._names):
            is_slot = isinstance(getattr(type(value), slot, None), types.MemberDescriptorType)
            if is_slot and not slot.startswith("__") and not callable(value) and hasattr(value, slot):
                self._visit(f"{variable}.{slot}", getattr(value, slot), _join(name, slot))
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict) or isinstance(value, (types.MethodType, *_GENERATORS)):
            return
        namespace = self._assign(f"{variable}.__dict__")
        self._require(f"len({namespace}) == {len(attributes)}")
        self.mutables.append((name, attributes, None))
        internals = _module_internals() if isinstance(value, nn.Module) else ()
        for key, item in list(attributes.items()):
            if key not in internals and (self._any_attribute or key in self._names or key == "__wrapped__"):
                self._visit(f"{namespace}[{key!r}]", item, _join(name, key))


@functools.cache
def _module_internals() -> frozenset[str]:
    return frozenset(vars(nn.Module()).keys() - {"training"} | {"_compiled_call_impl"})


def _join(name: str, attribute: Any) -> str:
    return f"{name}.{attribute}" if name else str(attribute)
