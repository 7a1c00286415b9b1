"""Trial runs of a cell that leave nothing behind, and that report what the cell tried to change."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._core.generators import devices_of, drawing_again, random_state
from anyrnn._core.modes import function_modes, function_modes_replaced, is_trial
from anyrnn._torch import (
    count_function_modes,
    in_autocast,
    missing,
    pop_function_mode,
    push_function_mode,
    top_saved_tensor_hooks,
    uncached,
    without_saved_tensor_hooks,
)
from anyrnn._watch.guard import checked_on_host
from anyrnn._watch.holders import Holder, Kind
from anyrnn._watch.record import Recording
from anyrnn._watch.scope import Irreversible
from anyrnn._watch.snapshot import HOOKS, ObjectSnapshot

DRAWS_IN_PYTHON = "it draws random numbers in Python; draw them with torch"

Changes = list[tuple[Holder, list[Any]]]


class MeetsHook(Exception):
    """Raised before the hook has run. Its argument is the module."""


class Sandbox:
    """On exit, takes back what was written to the objects of its snapshot, unless it has been told to `keep` that."""

    def __init__(self, cell: nn.Module, runs_hooks: bool = True) -> None:
        self.snapshot = ObjectSnapshot(cell)
        self.changes: Changes = []  # after exit
        self.keep = False
        self._runs_hooks = runs_hooks
        self._exits: list[Callable[[], Any]] = []
        self._stopped: set[int] = set()
        self._saved_generators = False

    def __enter__(self) -> "Sandbox":
        self._prepare()
        self.snapshot.on_growth = self._prepare
        return self

    def __exit__(self, *_: object) -> None:
        self.snapshot.on_growth = None  # or the two would keep each other, and the cell, until the next collection
        for leave in self._exits:
            leave()
        if not self.keep:
            self.changes = self.snapshot.undo()

    def _prepare(self) -> None:
        snapshot = self.snapshot
        if snapshot.irreversible:
            raise Irreversible(snapshot.irreversible)
        for module in () if self._runs_hooks else snapshot.hooked:
            if id(module) not in self._stopped:
                self._stopped.add(id(module))
                self._exits.append(module.register_forward_pre_hook(_Stop(), prepend=True).remove)
        if snapshot.reseeds and not self._saved_generators:
            self._saved_generators = True
            stack = contextlib.ExitStack()
            for device in devices_of(snapshot.tensors):
                stack.enter_context(drawing_again(device, random_state(device)))
            for generator in snapshot.generators:
                stack.callback(generator.set_state, generator.get_state())
            self._exits.append(stack.close)

    def effect(self, changes: Changes, written: list[Tensor]) -> str | None:
        if written:
            return f"it writes to {self.snapshot.name_of(written[0]) or 'a tensor'} as it runs"
        for holder, keys in changes:
            if holder.kind is Kind.GENERATOR:
                return DRAWS_IN_PYTHON
            return f"it writes to {self.snapshot.name_of(holder.owner, keys[0])} as it runs"
        return None


class _Stop:
    """A module may have hooks and never be called, as a parent model is not."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __call__(self, module: nn.Module, _: Any) -> None:
        if threading.get_ident() == self._thread and is_trial() and hook_kind(module):
            raise MeetsHook(module)


def hook_kind(module: nn.Module) -> str | None:
    for name in HOOKS:
        if any(not isinstance(hook, _Stop) for hook in list(getattr(module, name).values())):
            return name[1:-1].replace("_", " ")
    return None


class recorded:
    """Runs a step under a recording. What autocast caches, and a checkpoint around the call counts, is not its own."""

    def __init__(self, recording: Recording, snapshot: ObjectSnapshot | None = None) -> None:
        self._recording, self._snapshot = recording, snapshot
        self._stack: contextlib.ExitStack | None = None

    def __enter__(self) -> None:
        # As it nearly always is. Each generator below would be felt.
        if not (missing or top_saved_tensor_hooks(True) or count_function_modes() or in_autocast()):
            push_function_mode(self._recording)
            return
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.enter_context(without_saved_tensor_hooks())
            # Below the caller's own modes, it sees what those make of each call.
            modes = [self._recording, *function_modes()]
            stack.enter_context(_restoring(self._snapshot) if missing else function_modes_replaced(modes))
            self._stack = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        if self._stack is None:
            pop_function_mode()
        else:
            self._stack.close()


@contextlib.contextmanager
def _restoring(snapshot: ObjectSnapshot | None) -> Iterator[None]:
    """Where this version of torch allows no recording, buffers and generators are set back afterwards."""
    tensors = [tensor for tensor in (snapshot.tensors if snapshot else ()) if not tensor.requires_grad]
    with contextlib.ExitStack() as stack:
        for device in devices_of(tensors):
            stack.enter_context(drawing_again(device, random_state(device)))
        for tensor in tensors:
            stack.callback(tensor.data.copy_, tensor.clone())
        yield


class Trial:
    def __init__(self, sandbox: Sandbox, recording: Recording) -> None:
        self.sandbox, self.recording, self.log = sandbox, recording, recording.log

    @property
    def effect(self) -> str | None:
        """Once the trial has ended."""
        return self.sandbox.effect(self.sandbox.changes, self.log.written)


@contextlib.contextmanager
def trial(cell: nn.Module, recording: Recording | None = None, runs_hooks: bool = True) -> Iterator[Trial]:
    """For running the cell any number of times."""
    recording = recording or Recording()
    sandbox = Sandbox(cell, runs_hooks)
    with sandbox, uncached(), recorded(recording, sandbox.snapshot), checked_on_host(), sandbox.snapshot.learning():
        yield Trial(sandbox, recording)
