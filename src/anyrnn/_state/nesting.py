"""How tensors nest, as plain data that needs none of the user's classes."""

from collections import namedtuple
from typing import Any

from anyrnn._tree import LEAF, MAX_DEPTH, NOTHING, Structure


def to_plain(structure: Structure) -> Any:
    if structure in (LEAF, NOTHING):
        return "tensor" if structure == LEAF else None
    items = [to_plain(child) for child in structure.children]
    if issubclass(structure.kind, dict):
        for key in structure.keys:
            if not isinstance(key, (str, int)):
                raise TypeError(
                    f"a dict of tensors can be saved if its keys are strings or integers, but one is {key!r}"
                )
        return {
            "items": items,
            "keys": [str.__str__(key) if isinstance(key, str) else int(key) for key in structure.keys],
        }
    if hasattr(structure.kind, "_fields"):
        return {"items": items, "fields": list(structure.kind._fields)}
    return {"items": items}


def from_plain(plain: Any, depth: int = 0) -> Structure:
    """Raises ValueError, TypeError or KeyError if it is malformed."""
    if isinstance(plain, Structure):
        return plain
    if plain is None or plain == "tensor":
        return NOTHING if plain is None else LEAF
    if depth > MAX_DEPTH:
        raise ValueError(f"its tensors nest more than {MAX_DEPTH} deep")
    children = tuple([from_plain(item, depth + 1) for item in plain["items"]])
    names = plain.get("keys", plain.get("fields", range(len(children))))
    if not len(children) == len(names) == len(set(names)):
        raise ValueError("its tensors and their names do not match")
    if not all(isinstance(name, (str, int)) for name in names):
        raise ValueError("the names of its tensors are not strings or integers")
    if "keys" in plain:
        return Structure(dict, tuple(names), children)
    return Structure(namedtuple("State", names, rename=True) if "fields" in plain else tuple, (), children)
