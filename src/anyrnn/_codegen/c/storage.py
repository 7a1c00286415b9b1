"""Where the values of a C file lie: in constant tables, in the state's scratch memory, or on the stack."""

import hashlib
import textwrap
from collections import Counter

import torch
from torch import Tensor

from anyrnn._codegen.c.text import INTEGERS, Place, Text, address, ctype_of, literal
from anyrnn._compiler.ir import Node

# In elements. A strip is as `product` in runtime.h takes it.
ALIGNMENT, STRIP = 16, 64
# Compilers keep such small arrays in registers.
MAX_LOCAL_SIZE, MAX_LOCAL_BYTES = 256, 2048
BYTES = {"float": 4} | {name: dtype.itemsize for dtype, name in INTEGERS.items()}


class Tables:
    """Equal ones are stored once."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.definitions: list[str] = []
        self._places: dict[tuple[str, bytes], Place] = {}

    def add(self, tensor: Tensor, ctype: str | None = None) -> Place:
        flat = tensor.flatten() if tensor.dtype in INTEGERS else tensor.flatten().float()
        if ctype is None:
            fitting = [dtype for dtype in INTEGERS if flat.dtype in INTEGERS and (flat.to(dtype) == flat).all()]
            ctype = ctype_of(fitting[0] if fitting else torch.float32)
        key = ctype, hashlib.sha256(flat.numpy().tobytes() + str(flat.dtype).encode()).digest()
        if key not in self._places:
            place = self._places[key] = Place(f"table{len(self._places)}", ctype)
            numbers = [literal(number, ctype) for number in flat.tolist()]
            rows = "\n".join(", ".join(numbers[at : at + 7]) + "," for at in range(0, len(numbers), 7))
            head = f"static const {ctype} {place.pointer}[{len(numbers)}] ALIGNED"
            self.definitions.append(f"{head} = {{\n{textwrap.indent(rows, '    ')}\n}};")
            self.nbytes += len(numbers) * BYTES[ctype]
        return self._places[key]

    def add_matrix(self, weight: Tensor) -> str:
        return self.add(torch.cat([strip.flatten() for strip in weight.split(STRIP, 1)])).pointer


class Scratch:
    """Its *arenas* are arrays in the state: floats and integers, for one step or for each step of a block."""

    def __init__(self) -> None:
        self.sizes, self.used = Counter[str](), Counter[str]()
        self.stack_bytes = self._local_bytes = self.passes = 0
        self._lasting = Counter[str]()

    def begin_function(self) -> None:
        self.used.clear()
        self._lasting.clear()

    def begin_stage(self) -> None:
        """The last one's temporaries are free."""
        for arena in ("step_floats", "step_integers"):
            self.used[arena] = self._lasting[arena]
        self._local_bytes = 0

    def keep(self) -> None:
        """What has been taken so far stays through the call."""
        self._lasting = self.used.copy()

    def take(self, node: Node, for_block: bool = False) -> tuple[str, int, str]:
        """The arena, the offset in it, and its type."""
        is_integer = node.dtype in INTEGERS
        arena = f"{'block' if for_block else 'step'}_{'integers' if is_integer else 'floats'}"
        unit = 1 if is_integer or node.size < ALIGNMENT else ALIGNMENT
        start = -(-self.used[arena] // unit) * unit
        self.used[arena] = start + node.size
        self.sizes[arena] = max(self.sizes[arena], self.used[arena])
        return arena, start, "int64_t" if is_integer else "float"

    def temporary(self, text: Text, name: str, node: Node) -> Place:
        """Declares it."""
        ctype = "int64_t" if node.dtype in INTEGERS else "float"
        nbytes, is_aligned = node.size * BYTES[ctype], node.size >= ALIGNMENT
        nbytes += -nbytes % (4 * ALIGNMENT) * is_aligned
        if node.size <= MAX_LOCAL_SIZE and self._local_bytes + nbytes <= MAX_LOCAL_BYTES:
            self._local_bytes += nbytes
            self.stack_bytes = max(self.stack_bytes, self._local_bytes)
            text(f"{ctype} {name}[{node.size}]{' ALIGNED' * is_aligned} = {{0}};")
        else:
            arena, start, _ = self.take(node)
            text(f"{ctype} *const {name} = {address(arena, start)};")
        return Place(name, ctype)
