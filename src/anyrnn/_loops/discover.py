"""Finds the functions with loops that a call is about to run, and puts rewritten code into them while it runs.

A function's code can only be replaced before it is called. So as each frame begins, this looks at what that frame
names. What it misses is found for the next call. The rewritten code does what the original does, unless the thread that
runs it is inside a fused target.
"""

import contextlib
import functools
import gc
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from anyrnn._loops.driver import Site, active
from anyrnn._loops.rewrite import NoRewrite, has_loops, is_rewritten, rewrite
from anyrnn._torch import skip_frame
from anyrnn._watch.scope import is_followed, is_standard

MAX_DEPTH, MAX_ITEMS = 4, 64

_lock = threading.RLock()
_rewritten: dict[int, types.CodeType | str | None] = {}  # by the id of the original; why not, or None if no need
_installed: dict[types.FunctionType, list[Any]] = {}  # the original, and how many calls need the new code


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


def is_users(module: str | None, code: types.CodeType) -> bool:
    return is_followed(module) and not is_standard(module, code.co_filename)


def _new_code(code: types.CodeType) -> types.CodeType | str | None:
    if id(code) not in _rewritten:
        try:
            new = rewrite(code, Site) if has_loops(code) and not is_rewritten(code) else code
            _rewritten[id(code)] = None if new is code else new
        except NoRewrite as why:
            _rewritten[id(code)] = str(why)
        weakref.finalize(code, _rewritten.pop, id(code), None).atexit = False
    return _rewritten[id(code)]


class Patches:
    """The functions of one call."""

    def __init__(self, functions: "weakref.WeakSet[types.FunctionType]") -> None:
        self._known, self._own = functions, dict[types.FunctionType, None]()

    def __enter__(self) -> "Patches":
        with _lock:
            for function in list(self._known):
                self.add(function)
        return self

    def add(self, function: types.FunctionType) -> None:
        with _lock:
            if function in self._own:
                return
            if function not in _installed:
                if not isinstance(new := _new_code(function.__code__), types.CodeType):
                    return
                _installed[function], function.__code__ = [function.__code__, 0], new
            _installed[function][1] += 1
            self._own[function] = None
            self._known.add(function)

    def __exit__(self, *_: object) -> None:
        with _lock:
            for function in self._own:
                _installed[function][1] -= 1
                if not _installed[function][1]:
                    function.__code__ = _installed.pop(function)[0]


class Search:
    def __init__(self, patches: Patches, report: Callable[[types.CodeType, str], None]) -> None:
        """`report` is told of a function with loops that has run on tensors, and cannot be rewritten."""
        self._patches, self._report = patches, report
        self._codes: dict[int, types.CodeType] = {}
        self._missed: list[types.CodeType] = []
        self._modules: set[int] = set()
        self._names = {"forward", "__call__", "__wrapped__"}

    def look_into(self, values: Iterable[Any], names: Iterable[str] = ()) -> None:
        self._names.update(names)
        met: dict[int, Any] = {}
        for _ in range(MAX_DEPTH):
            fresh = {id(value): value for value in values if id(value) not in met}
            met |= fresh
            values = [inner for value in fresh.values() for inner in self._leads(value)]
        for value in [*met.values(), *values]:
            if type(value) is types.FunctionType and is_users(value.__globals__.get("__name__"), value.__code__):
                self._patches.add(value)

    def _named(self, namespace: Any) -> list[Any]:
        return [namespace[name] for name in self._names.intersection(namespace)]

    def _leads(self, value: Any) -> list[Any]:
        """What a call of it, or of its attributes, may run. No code of the user's is run to find that out."""
        kind = type(value)
        if issubclass(kind, (Tensor, str, int, float)):
            return []
        if kind is types.FunctionType:
            inner = []
            for cell in value.__closure__ or ():  # as in a decorator
                with contextlib.suppress(ValueError):
                    inner.append(cell.cell_contents)
            return [each for each in inner if type(each) is types.FunctionType] + self._named(vars(value))
        if kind in (types.MethodType, staticmethod, classmethod):
            return [value.__func__]
        if kind is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        if kind in (list, tuple, dict):
            return list(value.values() if kind is dict else value) if len(value) <= MAX_ITEMS else []
        if issubclass(kind, types.ModuleType):
            namespace = object.__getattribute__(value, "__dict__")
            return self._named(namespace) if is_followed(namespace.get("__name__")) else []
        bases = (value if issubclass(kind, type) else kind).__mro__
        found = [member for base in bases if is_followed(base.__module__) for member in self._named(vars(base))]
        with contextlib.suppress(AttributeError):
            found += [] if issubclass(kind, type) else self._named(object.__getattribute__(value, "__dict__"))
        if issubclass(kind, nn.Module) and "_modules" in vars(value):
            found += self._named(value._modules)
            if id(value) not in self._modules:
                modules = list(nn.Module.modules(value))
                self._modules.update(map(id, modules))
                found += [vars(base).get("forward") for each in set(map(type, modules)) for base in each.__mro__]
        return found

    def _notice(self, frame: types.FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        self._codes[id(code)] = code
        if code.co_name == "<module>" or not is_users(namespace.get("__name__"), code):
            return
        given = list(frame.f_locals.values())
        if not code.co_name.startswith("<") or code.co_name == "<lambda>":
            new = _new_code(code)
            if isinstance(new, types.CodeType):
                self._missed.append(code)
            elif new and any(issubclass(type(value), Tensor) for value in given):
                self._report(code, new)
        self.look_into([*given, *(namespace[name] for name in code.co_names if name in namespace)], code.co_names)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A profiler cannot be put back once replaced, but a tracer can."""
        earlier: Any = sys.getprofile()
        known = self._codes

        def hook(frame: types.FrameType, event: str, _: Any) -> None:
            if event == "call" and id(frame.f_code) not in known and active.histories is not None:
                self._notice(frame)

        skip_frame(hook, with_callees=True)
        install: Any = sys.setprofile
        if earlier is not None and not isinstance(earlier, types.FunctionType):
            earlier, install = sys.gettrace(), sys.settrace
        install(hook)
        try:
            yield
        finally:
            install(earlier)
        for referrer in gc.get_referrers(*self._missed) if self._missed else ():
            if type(referrer) is types.FunctionType:
                self._patches.add(referrer)
