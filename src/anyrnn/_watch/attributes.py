"""Attributes in which a step stores tensors. If that is all that it changes, they can be carried like its state."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from anyrnn._core import trees
from anyrnn._watch.holders import Holder, Kind
from anyrnn._watch.record import Log
from anyrnn._watch.snapshot import ObjectSnapshot


class Attribute(NamedTuple):
    owner: Any  # an object or a dict
    key: Any
    in_place: bool  # the step writes into its tensor, and does not replace it
    structure: trees.Structure
    shapes: tuple[Any, ...]  # with the dtypes and devices, of what a step leaves there
    has_graph: tuple[bool, ...]
    is_read: bool  # before it is set
    gains_graph: bool = False  # what it held had none
    identities: tuple[int, ...] = ()  # equal for leaves that are one tensor

    @property
    def table(self) -> dict[Any, Any]:
        return _table_of(self.owner, self.key)

    def leaves(self) -> list[Tensor] | None:
        """None unless it is nested as a step leaves it."""
        return trees.flatten_like(self.structure, self.table.get(self.key))


def shapes_of(leaves: list[Tensor]) -> tuple[Any, ...]:
    return tuple([(tuple(leaf.shape), leaf.dtype, leaf.device) for leaf in leaves])


def _table_of(owner: Any, key: Any) -> dict[Any, Any]:
    if isinstance(owner, nn.Module) and key in owner._buffers:
        return owner._buffers
    return owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})


def attributes_among(
    snapshot: ObjectSnapshot, changes: list[tuple[Holder, list[Any]]], log: Log
) -> list[Attribute] | None:
    """Right after a step. None if it has changed anything else."""
    found, read = [], set(map(id, log.weights))
    stored = [holder.value.get(key) for holder, keys in changes if type(holder.value) is dict for key in keys]
    read |= set(map(id, trees.tensors_in(stored)))  # to hand it on is to read it
    for holder, keys in changes:
        for key in keys:
            if holder.kind not in (Kind.ATTRIBUTES, Kind.ITEMS) or _table_of(holder.owner, key) is not holder.value:
                return None
            value = holder.value.get(key)
            parts = value if type(value) is tuple else [value]
            if not parts or any(type(part) is not Tensor for part in parts):
                return None
            leaves, structure = trees.flatten(value, "")
            has_graph = tuple([leaf.requires_grad for leaf in leaves])
            earlier = trees.tensors_in(holder.contents.get(key))
            is_read = not read.isdisjoint(map(id, earlier))
            gains = any(new.requires_grad and not old.requires_grad for old, new in zip(earlier, leaves))
            notes = has_graph, is_read, gains, tuple(map(id, leaves))
            found.append(Attribute(holder.owner, key, False, structure, shapes_of(leaves), *notes))
    for tensor in {id(tensor): tensor for tensor in log.written}.values():
        owner, key = snapshot.origin_of(tensor)
        if type(tensor) is not Tensor or tensor.requires_grad or _table_of(owner, key).get(key) is not tensor:
            return None
        found.append(Attribute(owner, key, True, trees.LEAF, shapes_of([tensor]), (False,), True))
    return found
