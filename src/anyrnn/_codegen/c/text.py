"""Lines of C, and its literals."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

INTEGERS = {
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}


class Place(NamedTuple):
    """Where a value lies. In floats, a bool is 0 or 1."""

    pointer: str
    ctype: str = "float"


class Text:
    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self.depth = depth

    def __call__(self, *lines: str) -> None:
        self.lines += ["    " * self.depth + line if line else "" for line in lines]

    def __str__(self) -> str:
        return "\n".join(self.lines)

    @contextlib.contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self("}")

    def loop(self, index: str, stop: int | str) -> contextlib.AbstractContextManager[None]:
        return self.block(f"for (int {index} = 0; {index} < {stop}; {index}++)")


def ctype_of(dtype: torch.dtype) -> str:
    return INTEGERS.get(dtype, "float")


def literal(value: float, ctype: str = "float") -> str:
    if ctype != "float":
        return "INT64_MIN" if value == -(1 << 63) else str(int(value))
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if math.isfinite(single):
        return f"{single!s}f"
    return "NAN" if math.isnan(single) else "INFINITY" if single > 0 else "-INFINITY"


def offset(*terms: tuple[str, int] | int) -> str:
    """A sum of numbers, and of indices with their strides."""
    pairs = [term for term in terms if isinstance(term, tuple)]
    parts = [index if stride == 1 else f"{index} * {stride}" for index, stride in pairs if stride]
    number = sum(term for term in terms if isinstance(term, int))
    return " + ".join([*parts, *[str(number)] * (number != 0)]) or "0"


def address(pointer: str, *terms: tuple[str, int] | int) -> str:
    return f"{pointer} + {offset(*terms)}".removesuffix(" + 0")


def for_comment(text: str) -> str:
    """No character is left that could end a comment, continue its line, or make a trigraph."""
    return re.sub(r"[^A-Za-z0-9_.:,\[\] -]", "_", text)


def words(text: str) -> set[str]:
    """Outside comments."""
    return set(re.findall(r"\w+", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)))
