"""Where a loop keeps what passes from step to step: locals, attributes and items, and what is nested in them."""

import collections
import copy
import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from anyrnn._loops.varying import Unfusable, Varying
from anyrnn._watch.holders import Holder, Kind

MAX_DEPTH, MAX_ITEMS = 8, 256
UNBOUND = object()

Path = tuple[tuple[type, Any], ...]  # each container's class, and the key in it
PlaceId = tuple[int, Any]


class Place(NamedTuple):
    holder: Holder
    key: Any  # "" for all the items of a list
    name: str

    @property
    def id(self) -> PlaceId:
        return id(self.holder.value), self.key

    def get(self) -> Any:
        holder, key = self.holder, self.key
        if holder.kind is Kind.SEQUENCE:
            return tuple(holder.value) if key == "" else holder.value[key]
        return (holder.value if holder.kind is Kind.ATTRIBUTES else holder.present()).get(key, UNBOUND)

    def set(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if holder.kind is not Kind.SEQUENCE:
            holder.put_back({} if value is UNBOUND else {key: value}, [key])
        elif key == "":
            holder.put_back(value, [key])
        else:
            holder.value[key] = value


class Opaque:
    """A stand-in whose attributes are not part of the value that it stands for."""


class Unreadable(Opaque):
    """Stands for an object that each step replaces, and that cannot be carried. A step must not use it."""

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "name", name)

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unfusable(f"it carries an object in {object.__getattribute__(self, 'name')} that is not made of tensors")

    __getattribute__ = __setattr__ = __bool__ = __eq__ = __hash__ = __repr__ = __call__ = _refuse


def children_of(value: Any) -> dict[Any, Any] | None:
    kind = type(value)
    if issubclass(kind, (Tensor, nn.Module, Varying, Opaque, type)):
        return None
    if issubclass(kind, (tuple, list, collections.deque)):
        return dict(enumerate(value)) if len(value) <= MAX_ITEMS else None
    if issubclass(kind, dict):
        return dict(value) if len(value) <= MAX_ITEMS else None
    attributes = getattr(value, "__dict__", None)
    if dataclasses.is_dataclass(kind):
        return dict(attributes or {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)})
    holds_tensors = attributes and not callable(value) and any(issubclass(type(v), Tensor) for v in attributes.values())
    return dict(attributes) if attributes and holds_tensors else None


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any, bool]]:
    """Each part, and whether it is a leaf."""
    children = children_of(value) if len(path) < MAX_DEPTH else None
    yield path, value, children is None
    for key, child in (children or {}).items():
        yield from walk(child, (*path, (type(value), key)))


def parts_of(value: Any) -> dict[Path, Any]:
    return {path: part for path, part, _ in walk(value)}


def has_changed(value: Any, parts: dict[Path, Any]) -> bool:
    """Since it had these parts."""
    now = parts_of(value)
    return list(now) != list(parts) or any(map(operator.is_not, now.values(), parts.values()))


def leaves_of(value: Any) -> dict[Path, Any]:
    return {path: part for path, part, is_leaf in walk(value) if is_leaf}


def mutable_parts(value: Any) -> dict[Path, Any]:
    return {path: part for path, part, is_leaf in walk(value) if not is_leaf and not isinstance(part, tuple)}


def rebuilt(value: Any, leaves: Mapping[Path, Any], path: Path = (), copies: bool = False) -> Any:
    """With these in place of some of its leaves. Unless it `copies`, a part that has none of them stays itself."""
    children = children_of(value) if len(path) < MAX_DEPTH else None
    if children is None:
        return leaves.get(path, value)
    kind = type(value)
    new = {key: rebuilt(child, leaves, (*path, (kind, key)), copies) for key, child in children.items()}
    if (not copies or isinstance(value, tuple)) and all(new[key] is child for key, child in children.items()):
        return value
    return with_children(value, new)


def with_children(value: Any, new: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        kind: Any = type(value)
        return kind._make(new.values()) if hasattr(kind, "_make") else kind(new.values())
    result = copy.copy(value)
    for key, child in new.items():
        if isinstance(value, (list, dict, collections.deque)):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
