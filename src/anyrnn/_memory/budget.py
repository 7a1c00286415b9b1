"""Reads `memory=`."""

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_EXPECTED = 'memory must be a number of bytes, or text such as "200MB" or "1.5GiB"'


def read_memory(memory: Any) -> int | None:
    if memory is None:
        return None
    if isinstance(memory, str):
        if (match := _SIZE.fullmatch(memory)) is None:
            raise ValueError(f"{_EXPECTED}, but is {memory!r}")
        number, prefix, binary = match.groups()
        size: float = float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower())
    elif isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(f"{_EXPECTED}, but is {memory!r}")
    else:
        size = math.inf if isinstance(memory, int) and memory.bit_length() > 1000 else float(memory)
    if not 0 <= size < math.inf:
        raise ValueError(f"{_EXPECTED}, but is {memory!r}; pass None for no bound")
    return round(size)
