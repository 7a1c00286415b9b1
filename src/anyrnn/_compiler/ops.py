"""The tables of primitive ops. A backend implements these and nothing else."""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Linear(enum.Enum):
    """In which arguments an op is linear. That lets a sum over steps pass through it."""

    NO = enum.auto()
    JOINTLY = enum.auto()  # in all together, like a sum
    EACH = enum.auto()  # in any one, like a product
    FIRST = enum.auto()  # in the first alone, like a quotient
    BRANCHES = enum.auto()  # in all but the first, together


class Pointwise(NamedTuple):
    run: Callable[..., Tensor]
    cheap: bool = False  # backward computes it again rather than keep it
    linear: Linear = Linear.NO
    compares: bool = False


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CHEAP = ("abs", "maximum", "minimum", "floor", "ceil", "round", "trunc")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")
FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "erfc", "pow", "fmod", "hypot", "copysign"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
)

POINTWISE: dict[str, Pointwise] = {
    "copy": Pointwise(Tensor.contiguous, True, Linear.JOINTLY),
    "cast": Pointwise(Tensor.to, True, Linear.JOINTLY),
    "add": Pointwise(torch.add, True, Linear.JOINTLY),
    "sub": Pointwise(torch.sub, True, Linear.JOINTLY),
    "neg": Pointwise(torch.neg, True, Linear.JOINTLY),
    "mul": Pointwise(torch.mul, True, Linear.EACH),
    "div": Pointwise(torch.div, False, Linear.FIRST),
    "quotient": Pointwise(functools.partial(torch.div, rounding_mode="trunc")),  # of integers
    "where": Pointwise(torch.where, True, Linear.BRANCHES),
    **{name: Pointwise(getattr(torch, name), cheap=True, compares=True) for name in COMPARISONS},
    **{name: Pointwise(getattr(torch, name), cheap=True) for name in _CHEAP + _BITWISE},
    **{name: Pointwise(getattr(torch, name)) for name in FUNCTIONS},
}

# Each reduction, and the pointwise op that combines two of its elements.
REDUCTIONS = {"sum": "add", "amax": "maximum", "amin": "minimum", "dot": "add"}
RUNNING = {"cumsum": "add", "cumprod": "mul"}
# These take whole rows from memory, and so are not fused with their neighbours.
READ_DENSELY = ("matmul", "outer", "total", "take", "put", *RUNNING)

OPS = frozenset({"input", "const", "view", "cat", "checked", "steps", "torch", *POINTWISE, *REDUCTIONS, *READ_DENSELY})

_LINEAR = {
    **dict.fromkeys(("view", "cat", "sum", "cumsum"), Linear.JOINTLY),
    **dict.fromkeys(("take", "put", "matmul"), Linear.FIRST),
    "dot": Linear.EACH,
    "torch": Linear.EACH,  # capture passes a sum only to such torch ops
}


def linearity(op: str) -> Linear:
    return POINTWISE[op].linear if op in POINTWISE else _LINEAR.get(op, Linear.NO)
