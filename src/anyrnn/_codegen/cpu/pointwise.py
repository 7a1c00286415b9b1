"""Each pointwise op of the IR on vectors."""

import functools
import operator
from collections.abc import Callable

import torch
from llvmlite import ir

from anyrnn._codegen.backend import Support
from anyrnn._codegen.cpu import functions
from anyrnn._codegen.cpu.code import BOOL, F32, I8, I64, Type, Value
from anyrnn._compiler.ops import COMPARISONS, FUNCTIONS

Emit = Callable[..., Value]


def register_type(dtype: torch.dtype) -> Type:
    return BOOL if dtype is torch.bool else memory_type(dtype)


def memory_type(dtype: torch.dtype) -> Type:
    return F32 if dtype is torch.float32 else ir.IntType(8 * dtype.itemsize)


def _extreme(beats: Callable[[Value, Value], Value]) -> Emit:
    def emit(left: Value, right: Value) -> Value:
        best = beats(right, left).choose(right, left)  # a NaN on the left stays
        return right.ne(right).choose(right, best) if right.is_float else best

    return emit


def _quotient(left: Value, right: Value) -> Value:
    """The processor would trap on a divisor of 0, and on -1 with the least integer."""
    return right.eq(-1).choose(-left, left // (right.eq(0) | right.eq(-1)).choose(right.like(1), right))


def _intrinsic(name: str) -> Emit:
    return lambda x: x.intrinsic(name)


_BITS: dict[str, Emit] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
}
_ANY_TYPE: dict[str, Emit] = {"copy": lambda x: x, "where": Value.choose, "eq": Value.eq, "ne": Value.ne}
_NUMBERS: dict[str, Emit] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)},
    **_ANY_TYPE,
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
}
_FLOATS: dict[str, Emit] = {
    **_NUMBERS,
    **{name: getattr(functions, name, functools.partial(functions.from_c_library, name)) for name in FUNCTIONS},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc")},
    "copysign": lambda x, sign: x.intrinsic("copysign", sign),
    "div": operator.truediv,
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("rint"),
}
_SIGNED: dict[str, Emit] = {
    **_NUMBERS,
    **_BITS,
    "abs": lambda x: (x < 0).choose(-x, x),
    "quotient": _quotient,
}
_BOOLS: dict[str, Emit] = {
    **_ANY_TYPE,
    **_BITS,
    **dict.fromkeys(("add", "maximum"), operator.or_),
    **dict.fromkeys(("mul", "minimum"), operator.and_),
}
_TABLES: dict[torch.dtype, dict[str, Emit]] = {
    torch.float32: _FLOATS,
    torch.bool: _BOOLS,
    torch.uint8: {**_ANY_TYPE, **_BITS},
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), _SIGNED),
}

SUPPORT = Support(_TABLES)


def apply(op: str, dtype: torch.dtype, *args: Value) -> Value:
    """`dtype` is that of the (last) operand."""
    return _TABLES[dtype][op](*args)


def cast(value: Value, source: torch.dtype, target: torch.dtype) -> Value:
    unsigned = source in (torch.bool, torch.uint8)
    if target is torch.bool:
        return value.ne(0)
    if target is torch.float32:
        return value.convert("uitofp" if unsigned else "sitofp", F32)
    wide = value.saturate_to(I64) if value.is_float else value.convert("zext" if unsigned else "sext", I64)
    return wide.convert("trunc", register_type(target))


def from_memory(value: Value, dtype: torch.dtype) -> Value:
    return value.ne(0) if dtype is torch.bool else value


def to_memory(value: Value) -> Value:
    return value.convert("zext", I8) if value.element == BOOL else value
