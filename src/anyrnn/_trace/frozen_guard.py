"""What spares a frozen cell its watched step: its records are kept for as long as what they read stays the same.

Nothing else holds its modules and tensors. What remains is what its code names outside them, such as globals, which is
little, and compared at each call. A step that reads a tensor or a file from outside is watched as any other is.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from anyrnn._cell.stock import is_stock
from anyrnn._trace.cache import TraceCache
from anyrnn._trace.capture import Capture
from anyrnn._watch.holders import Holder, Kind
from anyrnn._watch.snapshot import ObjectSnapshot
from anyrnn._watch.watch import Record
from anyrnn._watch.zeros import ZeroState

# What these give, no comparison of objects can vouch for.
_OUTSIDE_PYTHON = frozenset({"open", "read_text", "read_bytes", "loadtxt", "exists", "is_file", "now", "today"})


class FrozenGuard:
    def __init__(self, cell: nn.Module, own: list[Tensor], own_objects: set[int]) -> None:
        """`own_objects` are the ids of what the copy alone holds."""
        self._cell, self._own, self._own_objects = cell, {id(tensor): tensor for tensor in own}, own_objects
        self._reset()

    def _reset(self) -> None:
        self.traces = TraceCache()  # of its own, since its kernels hold its weights
        self.captures: dict[Any, tuple[Record, Capture]] = {}  # by the kind of call
        self.zero_states: dict[Any, ZeroState] = {}
        self._checks: dict[int, tuple[Callable[[Any], Any], Any, Any]] = {}
        self.checks: tuple[tuple[Callable[[Any], Any], Any, Any], ...] = ()
        self.version = object()

    def holds(self) -> bool:
        try:
            for read, holder, expected in self.checks:
                if read(holder) != expected:
                    return False
        except (LookupError, RuntimeError, ValueError):  # a name is gone, or an array has taken its place
            return False
        return True

    def refresh(self) -> None:
        if self.checks and not self.holds():
            self._reset()

    def covers(self, record: Record) -> bool:
        """From now on, what the step read is checked."""
        if record.obstacle or not all(id(weight) in self._own for weight in record.weights):
            return False
        if is_stock(self._cell):
            return True
        snapshot = ObjectSnapshot(self._cell, whole=True)
        if not _OUTSIDE_PYTHON.isdisjoint(snapshot.names_met) or snapshot.has_unknown:
            return False
        for number, holder in snapshot.holders.items():
            if holder.kind is Kind.GENERATOR or id(holder.owner) in self._own_objects:
                continue
            self._checks[number] = _check_of(holder)
        self.checks = tuple(self._checks.values())
        return True

    def admit(self, record: Record) -> bool:
        record.frozen, record.result = self.covers(record), None
        return record.frozen


def _check_of(holder: Holder) -> tuple[Callable[[Any], Any], Any, Any]:
    """A function, its argument, and what it must give. The usual cases run no Python."""
    if holder.kind in (Kind.ATTRIBUTES, Kind.ITEMS):
        return dict.items, holder.value, holder.contents.items()
    if holder.kind in (Kind.NAMES, Kind.CLASS) and holder.contents and len(holder.contents) == len(set(holder.keys)):
        read = operator.itemgetter(*holder.contents)
        namespace = vars(holder.value) if holder.kind is Kind.CLASS else holder.value
        return read, namespace, read(holder.contents)
    return holder.changed, holder.contents, []
