"""Tensors in tuples, lists, dicts, dataclasses and torch's pytree nodes, as a flat list and a hashable structure.

torch's own pytree is private, several times slower, and strict about tuple types and dict order,
which a state and the cell's next state need not share.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrnn._torch import pytree_nodes


class Structure(NamedTuple):
    kind: Any  # a type
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()


@dataclasses.dataclass(frozen=True)
class _Context:
    """The one key of a pytree node. It need not have a hash."""

    value: Any = dataclasses.field(hash=False)


MAX_DEPTH = 32

LEAF = Structure(Tensor)
NOTHING = Structure(NoneType)


def pair(first: Structure, second: Structure) -> Structure:
    return Structure(tuple, (), (first, second))


def flatten(tree: Any, name: str) -> tuple[list[Tensor], Structure]:
    """`name` is what an error calls the tree."""
    leaves: list[Tensor] = []
    return leaves, _flatten(tree, leaves, name, 0)


def _flatten(tree: Any, leaves: list[Tensor], name: str, depth: int) -> Structure:
    if isinstance(tree, Tensor):
        leaves.append(tree)
        return LEAF
    if tree is None:
        return NOTHING
    if depth == MAX_DEPTH:
        raise ValueError(f"{name} may nest at most {MAX_DEPTH} deep, but is deeper or holds itself; flatten it")
    if isinstance(tree, (tuple, list)):
        return Structure(type(tree), (), tuple([_flatten(item, leaves, name, depth + 1) for item in tree]))
    if isinstance(tree, dict):
        kind = dict if isinstance(tree, defaultdict) else type(tree)
        children = [_flatten(item, leaves, name, depth + 1) for item in tree.values()]
        return Structure(kind, tuple(tree), tuple(children))
    if opened := _opened(tree):
        return Structure(type(tree), opened[0], tuple([_flatten(item, leaves, name, depth + 1) for item in opened[1]]))
    raise TypeError(
        f"{name} must be a tensor, or a tuple, dict, dataclass or pytree of tensors, but holds a value of type "
        f"{type(tree).__name__}; convert it with torch.as_tensor"
    )


def _opened(tree: Any) -> tuple[tuple[Any, ...], list[Any]] | None:
    """The keys and the items of an object that is no tuple, list or dict."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = tuple([field.name for field in dataclasses.fields(tree)])
        for name, value in getattr(tree, "__dict__", {}).items():
            if name not in names and tensors_in(value):
                raise TypeError(f"{type(tree).__name__}.{name} would be lost, since it is no field; declare it as one")
        return names, [getattr(tree, name) for name in names]
    if type(tree) in pytree_nodes:
        items, context = pytree_nodes[type(tree)].flatten_fn(tree)
        return (_Context(context),), list(items)
    return None


def field_names(structure: Structure) -> tuple[str, ...] | None:
    is_container = isinstance(structure.kind, type) and issubclass(structure.kind, (tuple, list, dict))
    is_dataclass = not is_container and dataclasses.is_dataclass(structure.kind)
    return structure.keys if is_dataclass else getattr(structure.kind, "_fields", None)


def flatten_like(structure: Structure, tree: Any) -> list[Tensor] | None:
    """The leaves of `tree` in the order of `structure`, or None if it is nested differently."""
    kind, keys, children = structure
    if kind is Tensor:
        return [tree] if isinstance(tree, Tensor) else None
    if kind is NoneType:
        return [] if tree is None else None
    if issubclass(kind, dict):
        if not isinstance(tree, dict) or tree.keys() != set(keys):
            return None
        tree = [tree[key] for key in keys]
    elif not isinstance(tree, (tuple, list)):
        # A state that has been loaded from a file has tuples in place of its classes.
        opened = None if isinstance(tree, dict) else _opened(tree)
        if opened is None or (keys and (type(tree), opened[0]) != (kind, keys)):
            return None
        tree = opened[1]
    if len(tree) != len(children):
        return None
    leaves = []
    for child, item in zip(children, tree):
        if child is LEAF and type(item) is Tensor:  # spares the reference loop a call for each leaf of each step
            leaves.append(item)
        elif (found := flatten_like(child, item)) is None:
            return None
        else:
            leaves += found
    return leaves


def matches(structure: Structure, tree: Any, leaves: list[Tensor]) -> bool:
    """It has exactly this structure, and plain tensors, which are added to `leaves`."""
    kind, keys, children = structure
    if type(tree) is not kind:
        return False
    if kind is Tensor:
        leaves.append(tree)
    elif tree is not None:
        items: Any
        if isinstance(tree, dict):
            names, items = tuple(tree), tree.values()
        else:
            names, items = ((), tree) if isinstance(tree, (tuple, list)) else _opened(tree)  # type: ignore[misc]
        if len(items) != len(children) or names != keys:
            return False
        for child, item in zip(children, items):
            if child is LEAF and type(item) is Tensor:
                leaves.append(item)
            elif not matches(child, item, leaves):
                return False
    return True


def leaf_order(old: Structure, new: Structure) -> list[int] | None:
    """For each leaf of `new`, its position in `old`. None if they differ in more than types and the order of keys."""
    marks = [Tensor() for _ in paths(old, "")]
    positions = {id(mark): position for position, mark in enumerate(marks)}
    reordered = flatten_like(new, unflatten(old, marks))
    return None if reordered is None else [positions[id(mark)] for mark in reordered]


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """Takes from an iterator only the leaves that it needs."""
    kind, remaining = structure.kind, iter(leaves)
    if kind is Tensor:
        return next(remaining)
    if kind is NoneType:
        return None
    items = [next(remaining) if child is LEAF else unflatten(child, remaining) for child in structure.children]
    if kind is tuple:
        return tuple(items)
    if issubclass(kind, dict):
        return kind(dict(zip(structure.keys, items)))
    if issubclass(kind, (tuple, list)):
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if not dataclasses.is_dataclass(kind):
        return pytree_nodes[kind].unflatten_fn(items, structure.keys[0].value)
    made = object.__new__(structure.kind)  # its `__post_init__` has run on these values already
    for name, item in zip(structure.keys, items):
        object.__setattr__(made, name, item)
    return made


def paths(structure: Structure, name: str) -> list[str]:
    """How a user would write each leaf: `state[0]`, `x['obs']`, `state.h`."""
    if structure.kind is Tensor:
        return [name]
    if (fields := field_names(structure)) is not None:
        steps = [f".{field}" for field in fields]
    else:
        steps = [f"[{key!r}]" for key in keys_of(structure)]
    return [path for step, child in zip(steps, structure.children) for path in paths(child, name + step)]


def keys_of(structure: Structure) -> Iterable[Any]:
    return structure.keys if issubclass(structure.kind, dict) else range(len(structure.children))


def flat(leaves: Sequence[Tensor]) -> Structure:
    """That of a tuple of them, or of None if there are none."""
    return Structure(tuple, (), (LEAF,) * len(leaves)) if leaves else NOTHING


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, list, dict)):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the leaves of a call's arguments, in the order that a record has them."""
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        items = [mapped(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)
