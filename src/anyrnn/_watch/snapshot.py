"""Shallow copies of the Python objects that a step could write to, so that its writes can be seen and taken back.

The walk begins at the cell, and follows only the names that its `Scope` has. So its cost is that of what the step
uses, and a vocabulary or a parent model that it never reads counts for nothing. While the scope is `learning`, each
new function extends the snapshot just before it runs.
"""

import array
import collections
import contextlib
import functools
import gc
import io
import itertools
import operator
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn._cell.function import FunctionCell
from anyrnn._torch import without_torch_dispatch, without_torch_function
from anyrnn._watch.holders import GENERATORS, Holder, Kind, contents_of
from anyrnn._watch.scope import RESEEDING, Irreversible, Scope, is_followed, on_each_call, scope_of

# A walk stops at so many objects, and the plain items of a larger container are no settings.
MAX_OBJECTS, MAX_ITEMS = 20_000, 1024
MAX_ARRAY_BYTES = 1 << 20

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
ATOMS = frozenset({types.NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, range})
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_IMMUTABLE = ATOMS | {tuple, frozenset, Tensor, nn.Parameter}
_DRAWING = ("rand", "bernoulli", "dropout", "normal", "uniform", "multinomial", "poisson", "exponential")
_hooks_of = operator.itemgetter(*HOOKS)


class _Globals(NamedTuple):
    namespace: dict[str, Any]


class ObjectSnapshot:
    def __init__(self, cell: nn.Module, whole: bool = False, light: bool = False) -> None:
        """With `whole`, it also holds every submodule and hook, and the names that the step reads from torch.

        With `light`, it holds nothing if the code in its scope writes nothing, and only finds the settings.
        """
        self.scope: Scope = scope_of(cell)
        self.holders: dict[int, Holder] = {}
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.hooked: list[nn.Module] = []
        self.generators: list[torch.Generator] = []
        self.caches: list[Any] = []  # of `functools.lru_cache`
        self.irreversible: str | None = None  # what the step may do that could not be taken back
        self.names_met: set[str] = set()  # in the code that it reaches
        self.has_unknown = False  # it reaches an object whose state is not in attributes
        self.opaque = False  # it may call code whose ops no function mode sees
        self.on_growth: Callable[[], None] | None = None
        self._whole, self._searching, self._light = whole, False, light and not self.scope.may_write
        self._roots: list[Any] = [cell]
        # By id: an object, what holds it, and under which key. The second has those of earlier walks.
        self._origins: dict[int, tuple[Any, Any, Any]] = {}
        self._replaced: dict[int, tuple[Any, Any, Any]] = {}
        self._walk()

    def _walk(self) -> None:
        self.settings: list[Any] = []  # what may switch parts of the step on or off
        self.atoms: list[tuple[Any, Any, Any]] = []  # the plain values that it names, with their holders and keys
        self.tensors, self.modules, self.hooked = [], [], []
        self.layers: list[tuple[nn.Module, dict[str, Any]]] = []  # torch's own, with their attributes
        self._replaced.update(self._origins)
        self._origins = {}
        self._pending: list[Any] = []
        self._follow(None, enumerate(self._roots))
        for value in itertools.islice(self._pending, MAX_OBJECTS):
            self._visit(value)

    def _follow(self, parent: Any, pairs: Any) -> None:
        origins = self._origins
        for key, item in pairs:
            if type(item) in ATOMS:
                self.settings.append(item)
                self.atoms.append((parent, key, item))
            elif id(item) not in origins:
                origins[id(item)] = item, parent, key
                self._pending.append(item)

    def _hold(self, kind: Kind, value: Any, owner: Any, keys: Any = None) -> None:
        if self._light and kind is not Kind.GENERATOR:
            return
        if (holder := self.holders.get(id(value))) is None:
            self.holders[id(value)] = Holder(kind, value, owner, keys, contents_of(kind, value, keys))
        elif keys and holder.keys is not None and (added := set(keys).difference(holder.keys)):
            contents = holder.contents | contents_of(kind, value, added)
            self.holders[id(value)] = holder._replace(keys=(*holder.keys, *added), contents=contents)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._visit_tensor(value)
        elif issubclass(kind, nn.Module):
            self._visit_module(value)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind is types.ModuleType:
            self._visit_python_module(value)
        elif kind is types.MethodType:
            self._follow(value, (("", value.__func__), ("", value.__self__)))
        elif kind is functools.partial:
            self._follow(value, (("", value.func), *enumerate(value.args), *value.keywords.items()))
        elif kind in (staticmethod, classmethod, property):
            self._follow(value, [("", value.fget if kind is property else value.__func__)])
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is weakref.ref:
            self._follow(value, [("", value())])
        else:
            self._visit_object(value)

    def _visit_python_module(self, module: types.ModuleType) -> None:
        name, namespace = module.__name__, vars(module)
        self.scope.updates_in_place |= name == "numpy"
        if is_followed(name) or name in ("numpy", "numpy.random"):
            self._visit_names(Kind.NAMES, namespace, module, self.scope.names)
        elif self._whole and name.startswith("torch") and (keys := self.scope.names & namespace.keys()):
            self._hold(Kind.NAMES, namespace, module, tuple(keys))
            self._follow(module, [(key, namespace[key]) for key in keys if key in ("nn", "functional", "special")])

    def _visit_names(self, kind: Kind, namespace: Any, owner: Any, names: Any) -> None:
        """Of a namespace that is too large to copy whole."""
        keys = [name for name in names if name in namespace or name in self.scope.assigned]
        if keys:
            self._hold(kind, owner if kind is Kind.CLASS else namespace, owner, keys)
            self._follow(
                _Globals(namespace) if owner is None else owner,
                [(key, namespace[key]) for key in keys if key in namespace],
            )

    def _visit_module(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self.opaque = True
            return
        attributes, names = vars(module), self.scope.names
        children = attributes["_modules"]
        self.modules.append(module)
        if any(_hooks_of(attributes)):
            self.hooked.append(module)
            hooks = [hook for table in _hooks_of(attributes) for hook in table.values()] if self._whole else []
            self._follow(module, [("", hook) for hook in hooks])
        if "_compiled_call_impl" in attributes or "_orig_mod" in children:
            self.opaque = True
        own = is_followed(type(module).__module__)
        if not self._light:
            self._hold(Kind.ATTRIBUTES, attributes, module)
            for registry in (attributes["_parameters"], attributes["_buffers"], children):
                if registry or self._searching:
                    self._hold(Kind.ATTRIBUTES, registry, module)
            self._follow_tensors(module, attributes)
        if children:
            listed = not own or self._whole or self.scope.reflects or isinstance(module, _CONTAINERS)
            self._follow(
                module, children.items() if listed else [pair for pair in children.items() if pair[0] in names]
            )
        if isinstance(module, FunctionCell):
            self._follow(module, [("", module.function)])
        elif own or self._whole or "forward" in attributes:
            self._follow_attributes(module, attributes)
            self._follow(module, [("", type(module))])
        else:
            self.settings.append(attributes["training"])
            self.layers.append((module, attributes.copy()))
            if not type(module).__module__.startswith("torch.nn."):  # an observer may keep a list
                lists = [(key, value) for key, value in attributes.items() if type(value) is list]
                self.scope.updates_in_place |= bool(lists)
                self._follow(module, lists)

    def _follow_tensors(self, module: nn.Module, attributes: dict[str, Any]) -> None:
        for name, tensor in (*attributes["_parameters"].items(), *attributes["_buffers"].items()):
            if tensor is not None and id(tensor) not in self._origins:
                self._origins[id(tensor)] = tensor, module, name
                self._visit_tensor(tensor)

    def _visit_tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        if self.scope.assigned and (tensor.__dict__ or self._searching):
            self._hold(Kind.ATTRIBUTES, tensor.__dict__, tensor)

    def _follow_attributes(self, owner: Any, attributes: dict[str, Any]) -> None:
        if self._searching and self.scope.reflects:
            keys = [key for key in list(attributes) if key not in MODULE_INTERNALS]
        else:
            keys = list(filter(self.scope.names.__contains__, list(attributes)))
        self._follow(owner, zip(keys, map(attributes.get, keys)))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self.settings.append((id(code),))
        if "_torchdynamo_orig_callable" in function.__dict__:
            self.opaque = True
        if function.__dict__:
            self._hold(Kind.ATTRIBUTES, function.__dict__, function)
            self._follow_attributes(function, function.__dict__)
        if id(code) not in self.scope.codes:
            return
        self._visit_code(code, function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._hold(Kind.CELL, cell, None, (name,))
            self._follow(cell, contents_of(Kind.CELL, cell, (name,)).items())
        if function.__defaults__ or function.__kwdefaults__:
            self._follow(function, [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()])

    def _visit_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self.names_met.update(code.co_names)
        self._visit_names(
            Kind.NAMES, namespace, None, self.scope.names if "globals" in code.co_names else code.co_names
        )
        for level, name in self.scope.imports.get(id(code), ()):
            package = (namespace.get("__package__") or "").rsplit(".", level - 1)[0] if level else ""
            self._follow(None, [(name, sys.modules.get(f"{package}.{name}".strip(".")))])
        for inner in code.co_consts:
            if type(inner) is types.CodeType and id(inner) in self.scope.codes:
                self._visit_code(inner, namespace)

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if base is nn.Module or base is object:
                continue
            if is_followed(base.__module__) and base.__module__ != "builtins":
                members = vars(base)
                names = [*filter(self.scope.names.__contains__, members), *self.scope.assigned]
                self._visit_names(Kind.CLASS, members, base, names)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, (dict, list, tuple, set, collections.deque)):
            self._visit_container(value)
        elif kind is np.ndarray:
            if value.nbytes <= MAX_ARRAY_BYTES and value.flags.writeable:
                self._hold(Kind.ARRAY, value, value)
            else:
                self.has_unknown = True
        elif issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom):
            self._hold(Kind.GENERATOR, value, value)
            return
        elif kind is np.ufunc:
            self.scope.updates_in_place = True
        elif kind is torch.Generator:
            self.generators.append(value)
        elif kind is functools._lru_cache_wrapper:
            self.caches.append(value)
            names = getattr(getattr(value.__wrapped__, "__code__", None), "co_names", ())
            if any(name.startswith(_DRAWING) for name in names):
                self.irreversible = f"it keeps random numbers in the cache of {self.name_of(value)}"
        elif kind in (array.array, bytearray):
            self._hold(Kind.ARRAY, value, value)
        elif kind is torch.jit.ScriptFunction:
            self.opaque = True
        elif kind is types.MethodWrapperType:
            self.scope.add_calls([value.__name__])
            self._follow(value, [("", value.__self__)])
        elif kind is types.BuiltinFunctionType:
            owner = value.__self__
            self.scope.add_calls([value.__name__])  # the step may know it by another name
            self.settings.append(value.__qualname__)
            self.has_unknown |= value.__module__ in ("time", "posix", "nt", "io", "_io")
            self.opaque |= type(owner).__name__.startswith(("PyCapsule", "pybind11")) and is_followed(value.__module__)
            self._follow(value, [] if isinstance(owner, types.ModuleType) else [("", owner)])
        elif hasattr(kind, "__next__") and not issubclass(kind, (io.IOBase, *weakref.ProxyTypes)):
            key = self._origins[id(value)][2]
            is_named = not (self._searching and isinstance(key, str)) or key in self.scope.names
            if is_named and hasattr(kind, "__iter__"):
                self.irreversible = f"it advances the iterator {self.name_of(value)}"
        elif self._whole and is_followed(kind.__module__):
            self.has_unknown |= _hides_state(value)
        if kind.__module__ == "builtins" or not (
            is_followed(kind.__module__) or isinstance(value, torch.optim.Optimizer)
        ):
            return
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            attributes = value.__dict__ if isinstance(value, (threading.local, *weakref.ProxyTypes)) else None
        if type(attributes) is dict:
            self._hold(Kind.ATTRIBUTES, attributes, value)
            self._follow_attributes(value, attributes)
        if hasattr(kind, "__slots__"):
            slots = [name for name in self.scope.names if type(getattr(kind, name, 0)) is types.MemberDescriptorType]
            self._hold(Kind.SLOTS, value, value, slots)
            self._follow(value, contents_of(Kind.SLOTS, value, slots).items())
        self._follow(value, [("", kind)])

    def _visit_container(self, container: Any) -> None:
        small, is_dict = len(container) <= MAX_ITEMS, isinstance(container, dict)
        self.scope.updates_in_place |= hasattr(container, "default_factory")  # to read a key may add it
        may_change = self.scope.changes_containers or self.scope.updates_in_place
        if not isinstance(container, tuple) and (small or self._whole or may_change):
            self._hold(Kind.ITEMS if is_dict else Kind.SEQUENCE, container, container)
        if small:
            self._follow(container, list(dict.items(container)) if is_dict else enumerate(list(container)))
        elif self.scope.may_write and not _IMMUTABLE.issuperset(
            map(type, dict.values(container) if is_dict else container)
        ):
            pairs = list(dict.items(container) if is_dict else enumerate(container))
            if len(pairs) > MAX_OBJECTS // 2:
                self.irreversible = f"it may write to any of the {len(pairs)} objects in {self.name_of(container)}"
            else:
                self._follow(container, [pair for pair in pairs if type(pair[1]) not in _IMMUTABLE])

    @property
    def reseeds(self) -> bool:
        """The step may set the state of a generator."""
        return not RESEEDING.isdisjoint(self.names_met)

    def fingerprint(self) -> int:
        """Without the floats, which may change at every call."""
        return hash(tuple([setting for setting in self.settings if type(setting) is not float]))

    @contextlib.contextmanager
    def learning(self, may_print: bool = True, vet: Callable[[Any], None] | None = None) -> Iterator[None]:
        """Slower, but sees code that has not run before, and objects that only names built at run time reach."""
        met: set[int] = set()

        def grow() -> None:
            # The step's own modes are in force here.
            with without_torch_function(), without_torch_dispatch():
                self._walk()
                if self.on_growth:
                    self.on_growth()

        def notice(frame: types.FrameType) -> None:
            code = frame.f_code
            if id(code) in met or code.co_name == "<module>":
                return
            met.add(id(code))
            if id(code) not in self.scope.codes:
                self.scope.add(code)
            elif (id(code),) in self.settings:
                return
            # The function itself may lie where no walk finds it.
            self._roots.append(types.FunctionType(code, frame.f_globals, closure=_empty_cells(code)))
            grow()

        def notice_reseeding() -> None:
            self.names_met.add("manual_seed")
            grow()

        def notice_output() -> None:
            if not may_print:
                raise Irreversible("it prints, logs or writes to a file, a queue or a context variable as it runs")

        def notice_assignment(name: str) -> None:
            self.scope.assigned |= {name}

        self._searching = True
        self._walk()
        collects = gc.isenabled()
        gc.disable()  # or a collection's callbacks and finalizers would pass for the step's own code
        try:
            with on_each_call(notice, notice_reseeding, notice_output, notice_assignment, vet):
                yield
        finally:
            if collects:
                gc.enable()
            self._searching = False

    def no_longer_reached(self, holders: list[Holder]) -> list[Holder]:
        self._walk()
        holds = [(holder, holder.value if holder.owner is None else holder.owner) for holder in holders]
        is_named = (Kind.NAMES, Kind.CLASS, Kind.CELL)
        return [holder for holder, owner in holds if holder.kind not in is_named and id(owner) not in self._origins]

    def origin_of(self, value: Any) -> tuple[Any, Any]:
        """What holds it, and under which key."""
        return self._origins.get(id(value), (None, None, None))[1:]

    def name_of(self, value: Any, key: Any = "") -> str:
        """How a user would write the object, or this part of it."""
        name, origins = "", self._origins | self._replaced
        while True:
            if key != "":
                is_item = isinstance(value, (dict, list, tuple, set, collections.deque)) and type(value) is not _Globals
                name = (f"[{key!r}]" if is_item else f".{key}") + name
            if id(value) not in origins:
                break
            _, value, key = origins.pop(id(value))
            if value is None and isinstance(key, int):  # a root
                break
        return name.removeprefix(".")

    def changes(self, since: dict[int, Any] | None = None) -> list[tuple[Holder, list[Any]]]:
        """The holders that the step has changed, with their keys. `since` is from `present`."""
        pairs = [
            (holder, self.changed_keys(holder, since.get(at) if since else None)) for at, holder in self.holders.items()
        ]
        return [(holder, keys) for holder, keys in pairs if keys]

    def changed_keys(self, holder: Holder, since: Any = None) -> list[Any]:
        keys = holder.changed(holder.contents if since is None else since)
        return keys and [key for key in keys if self._may_write(holder, key)]

    def may_read(self, holder: Holder, key: Any) -> bool:
        return holder.kind is not Kind.ATTRIBUTES or key in self.scope.names or self.scope.reflects

    def _may_write(self, holder: Holder, key: Any) -> bool:
        """Whatever else has changed, another thread has."""
        scope = self.scope
        if holder.kind is Kind.GENERATOR or threading.active_count() == 1:
            return True
        if holder.kind in (Kind.ITEMS, Kind.SEQUENCE, Kind.ARRAY):
            is_assigned = self._origins.get(id(holder.value), "   ")[2] in scope.assigned
            return scope.changes_containers or scope.updates_in_place or is_assigned
        return key in scope.assigned or scope.assigns_any

    def present(self) -> dict[int, Any]:
        return {number: holder.present() for number, holder in self.holders.items()}

    def undo(self) -> list[tuple[Holder, list[Any]]]:
        changes = self.changes()
        for holder, keys in changes:
            holder.put_back(holder.contents, keys)
        return changes


def holder_of(parent: Any, key: Any, atom: Any) -> Holder | None:
    """For one of a snapshot's `atoms`. None if it cannot be set, as in a tuple."""
    if isinstance(parent, _Globals):
        return Holder(Kind.NAMES, parent.namespace, None, (key,), {key: atom})
    if isinstance(parent, dict):
        return Holder(Kind.NAMES, parent, None, (key,), {key: atom})
    if isinstance(parent, (type, types.CellType)):
        return Holder(Kind.CLASS if isinstance(parent, type) else Kind.CELL, parent, None, (key,), {key: atom})
    if key in getattr(parent, "__dict__", ()):
        return Holder(Kind.NAMES, vars(parent), None, (key,), {key: atom})
    is_slot = isinstance(key, str) and type(getattr(type(parent), key, None)) is types.MemberDescriptorType
    return Holder(Kind.SLOTS, parent, None, (key,), {key: atom}) if is_slot else None


def switches_of(settings: list[Any]) -> int:
    """A fingerprint that a counter leaves alone."""
    return hash(tuple([setting for setting in settings if type(setting) not in (int, float)]))


def _hides_state(value: Any) -> bool:
    """As a file, a `ContextVar` or a `ctypes` number does."""
    if callable(value) or hasattr(value, "__get__"):
        return False
    return (
        isinstance(value, io.IOBase)
        or hasattr(value, "_b_base_")
        or not (hasattr(value, "__dict__") or hasattr(value, "__slots__"))
    )


def _empty_cells(code: types.CodeType) -> tuple[types.CellType, ...]:
    return tuple(types.CellType() for _ in code.co_freevars)
