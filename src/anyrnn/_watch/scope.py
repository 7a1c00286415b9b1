"""The Python code that steps of one kind of cell have been seen to run.

It never decides what a step computes. It only tells a `ObjectSnapshot` where a step could write, and whether a change
there can be the step's own or must be another thread's.
"""

import array
import collections
import contextlib
import dis
import functools
import heapq
import io
import itertools
import logging
import queue
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

from anyrnn._cell.function import kind_of
from anyrnn._torch import COMPILER_ENTRY, skip_frame

MAX_CODES, MAX_SETTLED, MAX_SCRIPTS = 2048, 4096, 128

# What these write while a step runs is their own bookkeeping.
_UNFOLLOWED = frozenset(
    {"torch", "numpy", "logging", "warnings", "importlib", "abc", "typing", "re", "enum", "inspect", "sympy"}
    | {"linecache", "traceback", "weakref", "_weakrefset", "_frozen_importlib", "_frozen_importlib_external"}
    | {"llvmlite", "triton"}
)
_OUTPUTS = {"write": io.IOBase, "put": queue.SimpleQueue, "put_nowait": queue.SimpleQueue, "set": ContextVar}
_IN_BETWEEN = ("torch", "contextlib", "logging")
RESEEDING = frozenset({"fork_rng", "manual_seed", "manual_seed_all", "set_rng_state", "set_state", "seed"})
_REFLECTIVE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "globals", "children", "modules"})
_SETS_ANY_NAME = frozenset(
    {"setattr", "delattr", "__setattr__", "vars", "__dict__", "globals"}
    | {"register_buffer", "register_parameter", "add_module", "train", "eval"}
)
_CONTAINERS = (list, set, collections.OrderedDict, collections.deque, array.array)
_READERS = {*dir(tuple), *dir(frozenset), *dir(types.MappingProxyType), "itemsize", "maxlen", "tolist", "tobytes"}
_MUTATORS = frozenset(
    {name for container in _CONTAINERS for name in dir(container)}.difference(_READERS)
    | {*heapq.__all__, "insort", "insort_left", "insort_right", "setitem", "delitem", "iadd", "shuffle", "fill", "put"}
)
# Through these, torch's own code writes to a module.
_MODULE_SETTERS = frozenset(
    id(method.__code__)
    for method in (nn.Module.__setattr__, nn.Module.__delattr__, nn.Module.register_buffer, nn.Module.add_module)
)


class Irreversible(ValueError):
    """The step would do what cannot be taken back, so it cannot be tried."""


class Scope:
    def __init__(self) -> None:
        self.codes: dict[int, types.CodeType] = {}  # by id, since to hash code is slow
        self.imports: dict[int, list[tuple[int, str]]] = {}  # by the id of the code: each one's level and name
        # These are replaced, never changed, so that other threads can read them.
        self.names: frozenset[str] = frozenset({"__call__", "__wrapped__", "forward", "parametrizations", "training"})
        self.assigned: frozenset[str] = frozenset()
        self.reflects = self.assigns_any = self.changes_containers = False
        self.updates_in_place = False  # it may, as by `+=` or through NumPy, but mostly does not
        self.tests_identity = False  # of something other than None, or asks for a `type`
        self.scripts: dict[Any, Any] = {}  # by the fingerprint of the settings and the form of the call
        self.settled: set[int] = set()  # hashes of settings and records that were found to have no effect

    def add(self, code: types.CodeType) -> None:
        named = {*code.co_names, *code.co_freevars, *(constant for constant in code.co_consts if type(constant) is str)}
        ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
        stores = [op for op in ops if op.opname.startswith(("STORE_", "DELETE_"))]
        self.imports[id(code)] = [
            (level.argval, op.argval) for level, op in zip(ops, ops[2:]) if op.opname == "IMPORT_NAME"
        ]
        self.names |= named | {code.co_name}
        self.assigned |= {op.argval for op in stores if op.opname.endswith(("_ATTR", "_GLOBAL", "_DEREF"))}
        self.reflects |= not _REFLECTIVE.isdisjoint(code.co_names)
        self.add_calls(code.co_names)
        self.changes_containers |= any(op.opname.endswith(("_SUBSCR", "_SLICE")) for op in stores)
        self.updates_in_place |= any(op.opname == "BINARY_OP" and op.argrepr.endswith("=") for op in ops)
        self.tests_identity |= asks_for_type(code) or any(
            op.opname == "IS_OP" and (operand.opname != "LOAD_CONST" or operand.argval is not None)
            for operand, op in itertools.pairwise(ops)
        )
        self.codes[id(code)] = code

    def add_calls(self, names: Collection[str]) -> None:
        """Of the functions and methods that a step may call."""
        self.assigns_any |= not _SETS_ANY_NAME.isdisjoint(names)
        self.changes_containers |= not _MUTATORS.isdisjoint(names)

    @property
    def may_write(self) -> bool:
        return bool(self.assigned) or self.assigns_any or self.changes_containers

    def expect(self, key: Any) -> None:
        """The next step under this key gets a script, unless one has failed."""
        self.scripts.setdefault(key, None)
        if len(self.scripts) > MAX_SCRIPTS:
            self.scripts.pop(next(iter(self.scripts)), None)

    def settle(self, *hashes: int) -> None:
        if len(self.settled) > MAX_SETTLED:
            self.settled.clear()
        self.settled.update(hashes)


@functools.lru_cache(maxsize=MAX_CODES)
def asks_for_type(code: types.CodeType) -> bool:
    ops = dis.get_instructions(code) if "type" in code.co_names else ()
    return any(op.opname == "LOAD_GLOBAL" and op.argval == "type" for op in ops)


def scope_of(cell: nn.Module) -> Scope:
    """To share a scope with other cells of its kind only makes snapshots larger."""
    kind = kind_of(cell)
    if len(_scope(kind).codes) > MAX_CODES:
        forget_scopes()
    return _scope(kind)


@functools.lru_cache(maxsize=256)
def _scope(kind: object) -> Scope:
    return Scope()


forget_scopes = _scope.cache_clear


@functools.lru_cache(maxsize=1024)
def is_followed(module_name: str | None) -> bool:
    name = module_name or ""
    if name.startswith("anyrnn."):
        return name.startswith(("anyrnn.cells.", "anyrnn._demo.model"))  # these are written as users write
    return name.partition(".")[0] not in _UNFOLLOWED


def is_standard(module_name: str | None, path: str) -> bool:
    """A user's own `code.py` may shadow the standard library's."""
    name = module_name or ""
    is_listed = name.partition(".")[0] in sys.stdlib_module_names and path.startswith(("<", sys.base_prefix))
    return is_listed or name.startswith("namedtuple_")


def _callers_code(frame: types.FrameType) -> types.CodeType:
    """Of the nearest frame that is not a library's way to the function."""
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _IN_BETWEEN:
        frame = frame.f_back
    return frame.f_code


def _count_compiler_frames(frame: types.FrameType) -> int:
    return sum(each.f_globals.get("__name__") == COMPILER_ENTRY for each, _ in traceback.walk_stack(frame))


def _is_output(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return function is print or isinstance(owner, _OUTPUTS.get(function.__name__, ()))


def _lasting_effect(module_name: str, function: str) -> str | None:
    """Of one of torch's functions, on objects that no snapshot holds."""
    if module_name == "torch.quasirandom" and function == "draw":
        return "it draws from a SobolEngine"
    if module_name.startswith("torch.optim") and function in ("step", "wrapper"):
        return "it steps an optimizer or a scheduler"
    if module_name == nn.Module.__module__ and function.startswith("register_") and function.endswith("_hook"):
        return "it registers a hook"
    return None


@contextlib.contextmanager
def on_each_call(
    notice: Callable[[types.FrameType], None],
    notice_reseeding: Callable[[], None],
    notice_output: Callable[[], None],
    notice_assignment: Callable[[str], None],
    vet: Callable[[Any], None] | None,
) -> Iterator[None]:
    """Shows this thread's new frames before they run. A profiler cannot be put back once replaced, but a tracer can.

    `vet` is shown each such frame, and each built-in function or library's frame that it calls.
    """

    shown: set[int] = set()
    compiler_frames = _count_compiler_frames(sys._getframe())

    def hook(frame: types.FrameType, event: str, function: Any) -> None:
        if event == "c_call" and id(frame.f_code) in shown:
            if _is_output(function):
                notice_output()
            if vet:
                vet(function)
        if event != "call":
            return
        if frame.f_code is logging.Logger._log.__code__ and id(_callers_code(frame)) in shown:
            notice_output()
        if id(frame.f_code) in _MODULE_SETTERS:
            notice_assignment(frame.f_locals["name"])
        name = frame.f_globals.get("__name__")
        if not is_followed(name):
            if frame.f_back and id(frame.f_back.f_code) in shown:
                if effect := _lasting_effect(name or "", frame.f_code.co_name):
                    raise Irreversible(effect)
                if vet:
                    vet(frame)
            if frame.f_code.co_name in RESEEDING and id(_callers_code(frame)) in shown:
                notice_reseeding()
            return
        # Torch and anyrnn use the standard library too.
        if is_standard(name, frame.f_code.co_filename) and not (frame.f_back and id(frame.f_back.f_code) in shown):
            return
        if id(frame.f_code) not in shown and _count_compiler_frames(frame) > compiler_frames:
            return  # torch.compile is at work on a helper, with packages of its own
        shown.add(id(frame.f_code))
        notice(frame)
        if vet:
            vet(frame)
        if getattr(earlier, "__code__", None) is sys._getframe().f_code:
            earlier(frame, event, None)

    skip_frame(hook, with_callees=True)  # it also runs inside a helper that the user has compiled
    earlier: Any = sys.getprofile()
    install: Any = sys.setprofile
    if earlier is not None and not isinstance(earlier, types.FunctionType):
        earlier, install = sys.gettrace(), sys.settrace
    install(hook)
    try:
        yield
    finally:
        install(earlier)
