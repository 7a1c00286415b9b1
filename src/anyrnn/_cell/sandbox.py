"""Trial runs of a cell that leave nothing behind, and that report what the cell tried to change."""

import contextlib
import pickle
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn._cell.derived import uncached
from anyrnn._cell.generator import devices_of, random_state, set_random_state
from anyrnn._cell.replica import replicate
from anyrnn._cell.stowed import from_bytes, to_bytes
from anyrnn._cell.watch import Watch

DRAWS_IN_PYTHON = "it draws random numbers in Python; draw them with torch"

_MISSING = object()


@dataclass
class Trial:
    cell: nn.Module  # the replica
    swapped: set[int]  # ids of the tensors that it holds copies of; a global is not among them
    effect: str | None = None  # once the trial has ended: a side effect that the cell had


@contextlib.contextmanager
def trial(cell: nn.Module, swap: Callable[[Tensor], Tensor]) -> Iterator[Trial]:
    """A replica of the cell. On exit, random generators and whatever it wrote outside itself are put back."""
    swapped: dict[int, Tensor] = {}

    def swap_and_note(tensor: Tensor) -> Tensor:
        return swapped.setdefault(id(tensor), swap(tensor))

    run = Trial(replicate(cell, swap_and_note), set(swapped))
    copies = set(map(id, swapped.values()))
    watch = Watch(run.cell)
    contents = [contents_of(value, keys) for _, value, keys in watch.mutables]
    draws = [get_draws(generator) for generator in watch.generators]
    outside = [
        (name, tensor, tensor._version, tensor.detach().clone())
        for name, tensor in watch.tensors.items()
        if id(tensor) not in copies and not tensor.requires_grad and not tensor.is_inference()
    ]
    moments = {device: random_state(device) for device in devices_of(watch.tensors.values())}
    try:
        with uncached():
            yield run
    finally:
        for device, moment in moments.items():
            set_random_state(device, moment)
        for (name, value, keys), before in zip(watch.mutables, contents):
            if changed := put_back(value, keys, before):
                part = changed[0] if isinstance(value, (dict, type)) else ""
                run.effect = f"it writes to {'.'.join(filter(None, [name, str(part)]))} as it runs"
        for name, tensor, version, values in outside:
            if tensor._version != version:
                tensor.copy_(values)
                run.effect = f"it writes to the tensor {name} as it runs"
        for generator, before_run in zip(watch.generators, draws):
            if pickle.dumps(get_draws(generator)) != pickle.dumps(before_run):
                set_draws(generator, before_run)
                run.effect = run.effect if isinstance(generator, torch.Generator) else DRAWS_IN_PYTHON


def put_back(value: Any, keys: tuple[str, ...] | None, before: dict[Any, Any]) -> list[Any]:
    """Gives the keys that had changed."""
    after = contents_of(value, keys)
    if changed := [key for key in {**before, **after} if not _same(before, after, key)]:
        _restore(value, before, changed)
    return changed


def contents_of(value: Any, keys: tuple[str, ...] | None) -> dict[Any, Any]:
    if isinstance(value, types.CellType):
        return {0: value.cell_contents}
    if isinstance(value, np.ndarray):
        return {0: value.copy()}
    if isinstance(value, type):
        return {key: item for key, item in vars(value).items() if not key.startswith("__")}
    if isinstance(value, dict):
        return dict(value) if keys is None else {key: value[key] for key in keys if key in value}
    return dict(enumerate(value))


def _same(before: dict[Any, Any], after: dict[Any, Any], key: Any) -> bool:
    old, new = before.get(key, _MISSING), after.get(key, _MISSING)
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return old is new or old.tobytes() == new.tobytes()
    return old is new


def _restore(value: Any, before: dict[Any, Any], changed: list[Any]) -> None:
    if isinstance(value, types.CellType):
        value.cell_contents = before[0]
    elif isinstance(value, np.ndarray):
        value[...] = before[0]
    elif isinstance(value, type):
        for key in changed:
            setattr(value, key, before[key]) if key in before else delattr(value, key)
    elif isinstance(value, dict):
        for key in changed:
            value.update({key: before[key]}) if key in before else value.pop(key)
    else:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(before.values())


def get_draws(generator: Any) -> Any:
    """A device stands for its default generator."""
    if isinstance(generator, torch.device):
        return to_bytes(random_state(generator))
    if isinstance(generator, torch.Generator):
        return to_bytes(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def set_draws(generator: Any, draws: Any) -> None:
    if isinstance(generator, torch.device):
        set_random_state(generator, from_bytes(draws))
    elif isinstance(generator, torch.Generator):
        generator.set_state(from_bytes(draws))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = draws
    elif hasattr(generator, "set_state"):
        generator.set_state(draws)
    else:
        generator.setstate(draws)
