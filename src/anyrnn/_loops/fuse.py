"""The public `fuse`, `report` and `revert`."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling

from anyrnn._core.errors import warn
from anyrnn._core.modes import is_intercepted
from anyrnn._loops.discover import Patches, Search, is_users
from anyrnn._loops.driver import History, active
from anyrnn._loops.rewrite import has_loops
from anyrnn._nn.convert import convert_layers, revert_layers
from anyrnn._nn.layers import uses_of
from anyrnn._torch import around_scripting

MAX_KINDS = 64
# A shallow copy would otherwise call the methods of the original.
_COPYING = ("__reduce_ex__", "_replicate_for_data_parallel")

_Target = TypeVar("_Target", bound=Callable[..., Any])


class _Session:
    """What is known of one target. A copy or a pickle begins anew."""

    def __init__(self, name: str, has_layers: bool = False) -> None:
        self.name, self.has_layers, self.is_reverted = name, has_layers, False
        self.histories: dict[Hashable, History] = {}
        self._functions: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()
        self._kinds: dict[Hashable, int] = {}  # how often each kind of call has come
        self._is_first = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _Session, (self.name, self.has_layers)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], is_training: bool = False) -> Any:
        if active.histories is self.histories or self.is_reverted or is_intercepted():
            return function(*args, **kwargs)
        kind = id(getattr(function, "__func__", function)), is_training, torch.is_grad_enabled(), *kwargs
        kind += tuple([value if type(value) is bool else type(value) for value in (*args, *kwargs.values())])
        count = self._kinds[kind] = self._kinds.get(kind, 0) + 1
        if len(self._kinds) > MAX_KINDS:
            self._kinds.clear()
        scans = active.scans
        # Other code may run on other data, so the search is repeated, ever more rarely.
        with self.running(function if count in (1, 2) or (not count & (count - 1) and count > 32) else None):
            result = function(*args, **kwargs)
        if type(result) is types.GeneratorType:
            return self._resumed(result, scans)
        self._warn_once(scans)
        return result

    def _resumed(self, generator: Generator[Any, Any, Any], scans: int) -> Generator[Any, Any, Any]:
        resume, value, searched = generator.send, None, generator
        while True:
            try:
                with self.running(searched if self._is_first else None):
                    given = resume(value)
            except StopIteration as stop:
                self._warn_once(scans)
                return stop.value
            try:
                resume, value, searched = generator.send, (yield given), None  # type: ignore[assignment]
            except BaseException as error:
                resume, value = generator.throw, error

    @contextlib.contextmanager
    def running(self, searched: Any) -> Iterator[None]:
        earlier, active.histories = active.histories, self.histories
        try:
            with Patches(self._functions) as patches:
                if searched is None:
                    yield
                    return
                search = Search(patches, self._note_refusal)
                search.look_into([searched, getattr(searched, "__self__", None)])
                with search.watching():
                    yield
        finally:
            active.histories = earlier

    def _note_refusal(self, code: types.CodeType, reason: str) -> None:
        history = History(f"{code.co_filename}:{code.co_firstlineno}", reason=reason, is_shown=True)
        self.histories.setdefault(history.source, history).calls += 1

    def _warn_once(self, scans: int) -> None:
        is_first, self._is_first = self._is_first, False
        if is_first and active.scans == scans and not self.has_layers:
            found = Report(_entries(self))
            warn(f"anyrnn.fuse has fused nothing in the first call of {self.name}, which runs as written:\n{found}")


def _call_method(name: str, session: _Session, module: nn.Module, earlier: Any, /, *args: Any, **kwargs: Any) -> Any:
    method = earlier or getattr(type(module), name).__get__(module)
    if name in _COPYING:
        return _for_copy(method(*args, **kwargs), module)
    return method(*args, **kwargs) if is_compiling() else session.call(method, args, kwargs, module.training)


def _set_method(module: nn.Module, name: str, session: _Session, earlier: Any = None) -> None:
    """`earlier` is what the instance has had under that name."""
    method = functools.partial(_call_method, name, session, module, earlier)
    wrapped = earlier or getattr(type(module), name).__get__(module)
    vars(method).update(__wrapped__=wrapped, __name__=name, __self__=module)
    vars(module)[name] = method


def _for_copy(copied: Any, module: nn.Module) -> Any:
    """Gives its own methods to a replica, or to the instance that a reduction will make."""
    sessions = {name: method.args[1] for name, method in _own_methods(module).items() if method.args[3] is None}
    if isinstance(copied, nn.Module):
        return _made_fused(lambda: copied, (), sessions)
    make, arguments, state, *rest = copied
    if type(state) is not dict:
        return copied
    return _made_fused, (make, arguments, sessions), {key: state[key] for key in state if key not in sessions}, *rest


def _made_fused(make: Callable[..., nn.Module], arguments: Any, sessions: dict[str, _Session]) -> nn.Module:
    """Pickles name this function, `_call_method` and `_Session`."""
    module = make(*arguments)
    for name, session in sessions.items():
        _set_method(module, name, session)
    return module


def _own_methods(module: nn.Module) -> dict[str, "functools.partial[Any]"]:
    partials = {name: value for name, value in list(vars(module).items()) if type(value) is functools.partial}
    return {name: value for name, value in partials.items() if value.func is _call_method}


def _fused_methods(model: nn.Module) -> Iterator[tuple[nn.Module, str, "functools.partial[Any]"]]:
    for module in model.modules():
        yield from ((module, name, method) for name, method in _own_methods(module).items())


def _unfuse(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    methods = list(_fused_methods(model))
    for module, name, method in methods:
        del vars(module)[name]
        if method.args[3] is not None:
            vars(module)[name] = method.args[3]
    return methods


@around_scripting
@contextlib.contextmanager
def _unfused(model: nn.Module) -> Iterator[None]:
    methods = _unfuse(model)
    try:
        yield
    finally:
        for module, name, method in methods:
            vars(module)[name] = method


def _entrances(module: nn.Module, is_root: bool) -> set[str]:
    """The methods through which a user may come to a loop: `forward`, and those of a class that has one itself."""
    names: dict[str, Any] = {}
    for base in type(module).__mro__:
        names = {name: value for name, value in vars(base).items() if not name.startswith("__")} | names
        if "forward" in vars(base):
            break
    own = {name: value for name, value in names.items() if type(value) is types.FunctionType}
    own = {name: value for name, value in own.items() if is_users(value.__module__, inspect.unwrap(value).__code__)}
    if not is_root and not any(has_loops(inspect.unwrap(value).__code__) for value in own.values()):
        return set()
    public = {name for name in own if name[0] != "_" and (name == "forward" or not hasattr(nn.Module, name))}
    return public | {"forward"} if is_root and module._modules else public


def fuse(target: _Target) -> _Target:
    """Runs the loops over time in a model or a function as fused scans, with no change to their code.

    >>> import torch, anyrnn
    >>> model = anyrnn.fuse(torch.nn.ModuleDict({"encoder": torch.nn.GRU(4, 16)}))
    >>> y, h = model["encoder"](torch.randn(50, 3, 4))
    >>> [(entry.backend, entry.calls) for entry in anyrnn.report(model)]
    [('fused', 1)]

    That includes the loops in whatever it calls. Results, gradients, variables and the random generator are left as
    the plain code leaves them, within rounding. A loop that cannot be fused runs as written, and `report` says why.

    Args:
        target: A module, which is changed in place and also `convert`ed. Or any other callable, for which a new one
            is returned.
    """
    if inspect.isclass(target) or not callable(target):
        given = f"the class {target.__name__}" if inspect.isclass(target) else f"a {type(target).__name__}"
        raise TypeError(f"fuse takes a module, or a function or other callable, but got {given}")
    if isinstance(target, nn.Module):
        _fuse_module(target)
        return target
    session = _Session(getattr(target, "__qualname__", type(target).__name__))

    @functools.wraps(target)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs) if is_compiling() else session.call(target, args, kwargs)

    vars(fused)["_anyrnn_session"] = session
    return fused  # type: ignore[return-value]


def _fuse_module(model: nn.Module) -> None:
    session = _Session(type(model).__name__, convert_layers(model) > 0)
    for module in model.modules():
        names = set() if isinstance(module, torch.jit.ScriptModule) else _entrances(module, module is model)
        for name in sorted(names.union(_COPYING).difference(_own_methods(module))) if names else ():
            _set_method(module, name, session, vars(module).get(name))


def revert(target: _Target) -> _Target:
    """Undoes `fuse` and `convert`. Returns the module, or the function that was fused.

    >>> import torch, anyrnn
    >>> anyrnn.revert(anyrnn.fuse(torch.nn.GRU(4, 16))).__class__ is torch.nn.GRU
    True
    """
    if not isinstance(target, nn.Module):
        _session_of(target).is_reverted = True
        original = target.__wrapped__  # type: ignore[attr-defined]
        return original.__get__(target.__self__) if inspect.ismethod(target) else original  # type: ignore[no-any-return]
    _unfuse(target)
    revert_layers(target)
    return target


def _session_of(function: Any) -> _Session:
    session = getattr(function, "_anyrnn_session", None)
    if not isinstance(session, _Session):
        raise TypeError(f"expected a module, or a function that anyrnn.fuse has returned, but got {function!r}")
    return session


@dataclass(frozen=True)
class Entry:
    source: str  # the file and line
    backend: str  # as from `explain`; "reference" for a loop that runs as written, and for torch's own layer
    reason: str | None  # why it is not kernels
    calls: int

    def __str__(self) -> str:
        calls = f"{self.calls} call{'s' * (self.calls != 1)}"
        return f"{self.source}: {self.backend}, {calls}" + (f", because {self.reason}" if self.reason else "")


class Report(list[Entry]):
    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no recurrent layer and no loop over enough steps has been met"


def _entries(session: _Session) -> list[Entry]:
    shown = [history for history in list(session.histories.values()) if history.is_shown]
    return [Entry(history.source, history.backend, history.reason, history.calls) for history in shown]


def report(target: Any) -> Report:
    """Each loop and layer that has been met so far, with `source`, `backend`, `reason` and `calls`. Print it.

    >>> import torch, anyrnn
    >>> anyrnn.report(anyrnn.fuse(torch.nn.GRU(4, 16)))
    no recurrent layer and no loop over enough steps has been met
    """
    if not isinstance(target, nn.Module):
        return Report(_entries(_session_of(target)))
    sessions = {method.args[1]: None for _, _, method in _fused_methods(target)}
    layers = [Entry(*use) for module in target.modules() if (use := uses_of(module))]
    return Report([*(entry for session in sessions for entry in _entries(session)), *layers])
