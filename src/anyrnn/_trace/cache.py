"""Finds the capture for a record, or makes it. Cells that record the same share one, so a copy compiles nothing.

Records with one key may still differ in their numbers. A `Variant` says which it takes: each is a constant, follows
from the sizes of the call, or is free. A float becomes free once it has been seen to change.

Nothing here is written to disk: a key is only valid for the code in this process.
"""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from anyrnn._cell.function import FunctionCell
from anyrnn._compiler.sizes import FIXED, Extents
from anyrnn._core.errors import NotFusable
from anyrnn._trace.capture import Capture, Multiple
from anyrnn._trace.numbers import Derived
from anyrnn._trace.trace import Signature
from anyrnn._watch.record import ARITHMETIC, Log
from anyrnn._watch.scope import scope_of
from anyrnn._watch.watch import Record

MAX_STEPS = 512  # that differ in their ops, or in the form of their call
MAX_VARIANTS = 32  # for each

# A cell that records something new at every call would spend its time being traced. It may be traced anew this
# many times in a burst, and after that once in so many calls.
MAX_RETRACES = 16
CALLS_PER_RETRACE = 64

Make = Callable[[tuple[int, ...]], Capture]  # given the positions of the free numbers
Suits = Callable[[Capture], bool]  # is asked of a capture with run-time sizes


@dataclass(slots=True)
class Variant:
    signature: Signature
    numbers: list[Any]
    multiples: dict[int, Multiple]  # by position
    free: tuple[int, ...]
    found: Capture | str  # or why there is none
    unfreeable: bool = False  # to free more numbers has been tried

    def at(self, signature: Signature) -> Capture | str | None:
        """None if it is for a context of another shape."""
        if not signature.constants or signature == self.signature:
            return self.found
        return None if isinstance(self.found, str) else self.found.at(signature)

    def differences(self, record: Record, found: Capture | str) -> list[int]:
        """The positions of the numbers that it does not take, other than the free ones."""
        numbers, multiples = record.log.numbers, self.multiples
        if not multiples and numbers == self.numbers:
            return []
        refused = isinstance(found, str)
        extents: Extents = FIXED if isinstance(found, str) else found.extents
        return [
            at
            for at, (old, new) in enumerate(zip(self.numbers, numbers, strict=True))
            if at not in self.free
            and new != (multiples[at].value(record.rows, extents) if at in multiples else old)
            and not (refused and new == old)
        ]

    def takes(self, record: Record, found: Capture | str) -> bool:
        if self.differences(record, found):
            return False
        if isinstance(found, str) or not self.free:
            return True
        if any(_is_special(record.log, at) for at in self.free):
            return False
        return all(math.isfinite(Derived.value(derived, record.log.numbers)) for derived in found.derived)


def _key(record: Record, signature: Signature) -> tuple[Hashable, Hashable]:
    """Without the sizes that may be a context's length."""
    if not signature.constants:
        return record.key, signature
    sequences = len(signature.inputs) - signature.constants
    others = [(len(spec.features), spec.dtype) for spec in signature.inputs[sequences:] + signature.state]
    return record.key, (signature._replace(inputs=signature.inputs[:sequences], state=()), *others)


def _op_of(log: Log, at: int) -> tuple[str, Any]:
    """The name of the op that takes this number, and the dtype of its result."""
    op = log.ops[log.users[at]]
    return getattr(op[0], "__name__", ""), op[-2]


def _is_special(log: Log, at: int) -> bool:
    """Torch has other formulas for these, or draws nothing."""
    if (number := log.numbers[at]) not in (0, 1):
        return False
    name = _op_of(log, at)[0]
    if name in ("dropout", "dropout_", "feature_dropout"):
        return bool(number)
    return log.users[at] in log.drawing or any(
        part in name for part in ("pow", "norm", "dropout", "attention", "addmm")
    )


def _may_be_free(log: Log, at: int, old: Any) -> bool:
    name, dtype = _op_of(log, at)
    is_value = float in (type(old), type(log.numbers[at])) or (name in ARITHMETIC and dtype.is_floating_point)
    return is_value and not _is_special(log, at)


class TraceCache:
    def __init__(self) -> None:
        self._variants: dict[tuple[Hashable, Hashable], list[Variant]] = {}
        self.routes: dict[Hashable, Any] = {}  # of whole calls, for the shortcut

    def clear(self) -> None:
        self._variants.clear()
        self.routes.clear()

    def find(self, record: Record, signature: Signature, suits: Suits) -> Capture | None:
        """Raises `NotFusable` if that is what is known."""
        for variant in self._variants.get(_key(record, signature), ()):
            if (found := variant.at(signature)) is not None and variant.takes(record, found):
                if isinstance(found, str):
                    raise NotFusable(found)
                if found.range is None or suits(found):
                    return found
        return None

    def has_other_context(self, record: Record, signature: Signature) -> bool:
        """And no program for any length has come of that."""
        variants = self._variants.get(_key(record, signature), ())
        return any(each.signature != signature for each in variants) and not any(_generality(v)[0] for v in variants)

    def why_new(self, record: Record) -> str:
        if any(key == record.key and variants for (key, _), variants in list(self._variants.items())):
            return "its numbers, or the shapes, dtypes or gradients of the call, are new"
        return "no step with these ops has been seen"

    def add(self, record: Record, signature: Signature, suits: Suits, make: Make) -> Capture:
        with lock():
            if (known := self.find(record, signature, suits)) is not None:
                return known
            variants = self._variants.pop(key := _key(record, signature), [])
            remember(self._variants, key, variants, MAX_STEPS)
            variant = _with_more_free(variants, record, signature, make) or _variant(record, signature, (), make)
            variants[:] = sorted([variant, *variants[: MAX_VARIANTS - 1]], key=_generality)
        if isinstance(variant.found, str):
            raise NotFusable(variant.found)
        return variant.found


def _generality(variant: Variant) -> tuple[bool, int]:
    """Constants come first, since kernels know more about them."""
    return not isinstance(variant.found, str) and variant.found.range is not None, len(variant.free)


def _with_more_free(variants: Sequence[Variant], record: Record, signature: Signature, make: Make) -> Variant | None:
    """Like a variant that differs only in numbers that may be free."""
    log = record.log
    if record.snapshot and record.snapshot.opaque:  # TorchScript's backward would keep the number it was traced with
        return None
    for old in reversed(variants):
        found = old.at(signature)
        if old.unfreeable or not isinstance(found, Capture) or not (changed := old.differences(record, found)):
            continue
        if all(_may_be_free(log, at, old.numbers[at]) for at in changed):
            free = sorted({*changed, *(at for at in old.free if not _is_special(log, at))})
            new = _variant(record, signature, tuple(free), make)
            if not isinstance(new.found, str) and new.takes(record, new.found):
                return new
            for each in variants:
                each.unfreeable = True
            return None
    return None


def _variant(record: Record, signature: Signature, free: tuple[int, ...], make: Make) -> Variant:
    numbers, rows = record.log.numbers, record.rows
    try:
        capture = make(free)
    except NotFusable as refusal:
        # It is taken to hold for other floats and sizes too. If it does not, only speed is lost.
        sizes = [at for at, number in enumerate(numbers) if type(number) is int and not number % rows]
        floats = tuple(at for at, number in enumerate(numbers) if type(number) is float and number not in (0, 1))
        return Variant(
            signature, numbers, {at: Multiple(numbers[at] // rows, True) for at in sizes}, floats, str(refusal)
        )
    return Variant(signature, numbers, capture.multiples, capture.free, capture)


@dataclass(slots=True)
class CellNotes:
    """What is kept for one cell object, while it lives."""

    retraces_left: float = MAX_RETRACES
    warned: bool = False
    effects: tuple[int, str] | None = None  # as `Watching.avoid` takes them
    calls: int = 0
    first_differs: bool = False  # a branch on its data has gone another way after the first step
    rewrite: Any = None  # the adapters of its last call, and the capture that they led to
    pause: int = 0  # so many calls take the loop, since one has had to
    one_row_pause: int = 0  # so many are not tried as one row
    reads_all: Hashable = None  # a record that reads every weight that `initial_state` names
    repeatable: int | None = None  # the fingerprint of the settings under which history could replay it


traces = TraceCache()
_lock = threading.RLock()
_notes: dict[Any, CellNotes] = {}


def lock() -> contextlib.AbstractContextManager[Any]:
    return _lock


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


def notes_on(cell: object) -> CellNotes:
    """A function is known by its code, since a lambda or a bound method is a new object at each call."""
    owner = scope_of(cell) if isinstance(cell, FunctionCell) else cell
    known = _notes.get(id(owner))
    if known is None:
        known = _notes.setdefault(id(owner), CellNotes())
        weakref.finalize(owner, _notes.pop, id(owner), None).atexit = False
    return known


def remember(table: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    table[key] = value
    if len(table) > limit:
        table.pop(next(iter(table)), None)
