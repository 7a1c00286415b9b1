"""Each op of the IR as a Triton expression. In registers, half-precision numbers are held as float32."""

import math
import struct

import torch

from anyrnn._codegen.backend import Support
from anyrnn._compiler.ir import HALVES, Node
from anyrnn._compiler.ops import FUNCTIONS, REDUCTIONS, RUNNING

INDEX = torch.int32  # within a row

_COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITS = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_ANY_TYPE = {"copy": "{0}", "where": "tl.where({0}, {1}, {2})", "eq": "{0} == {1}", "ne": "{0} != {1}"}
_NUMBERS = {
    **_ANY_TYPE,
    **{name: f"{{0}} {sign} {{1}}" for name, sign in {"add": "+", "sub": "-", "mul": "*", **_COMPARE}.items()},
}
_OF_TWO = ("pow", "fmod", "hypot", "copysign", "atan2")
_FLOATS = {
    **_NUMBERS,
    **{name: f"math.{name}({{0}}, {{1}})" if name in _OF_TWO else f"math.{name}({{0}})" for name in FUNCTIONS},
    **{name: f"math.{name}({{0}})" for name in ("floor", "ceil", "trunc")},
    **{name: f"tl.{name}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)" for name in ("maximum", "minimum")},
    "round": "math.rint({0})",
    "abs": "tl.abs({0})",
    "neg": "{0} * -1.0",  # Triton's own subtracts from zero, which loses the sign of a zero
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "sigmoid": "1.0 / (1.0 + math.exp(-{0}))",
}
_UNSIGNED = {**_ANY_TYPE, **_BITS, "bitwise_not": "~{0}"}
_SIGNED = {
    **_NUMBERS,
    **_UNSIGNED,
    **{name: f"tl.{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "quotient": "{0} // {1}",
}
_BOOLS = {
    **_ANY_TYPE,
    **_BITS,
    **dict.fromkeys(("add", "maximum"), _BITS["bitwise_or"]),
    **dict.fromkeys(("mul", "minimum"), _BITS["bitwise_and"]),
    "bitwise_not": "{0} == 0",
}
_TABLES: dict[torch.dtype, dict[str, str]] = {
    **dict.fromkeys((torch.float32, *HALVES), _FLOATS),
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), _SIGNED),
    torch.uint8: _UNSIGNED,
    torch.bool: _BOOLS,
}
# Their result is one of their arguments, so it needs no rounding.
_EXACT = ("copy", "where", "maximum", "minimum", "neg", "abs", *_COMPARE)

SUPPORT = Support(_TABLES)


def stored_as(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype is torch.bool else dtype


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype is torch.bool else str(dtype).replace("torch", "tl")


def register_type(dtype: torch.dtype) -> str:
    return _type(torch.float32 if dtype in HALVES else dtype)


def from_memory(value: str, dtype: torch.dtype) -> str:
    return f"{value} != 0" if dtype is torch.bool else f"{value}.to(tl.float32)" if dtype in HALVES else value


def to_memory(value: str, dtype: torch.dtype) -> str:
    if dtype in HALVES:
        return f"narrow({value}, {_type(dtype)})"
    return f"({value}).to(tl.uint8)" if dtype is torch.bool else value


def rounded(value: str, dtype: torch.dtype) -> str:
    """As torch rounds each result. Otherwise a value that backward computes again might differ from a stored one."""
    return from_memory(to_memory(value, dtype), dtype) if dtype in HALVES else value


def pointwise(node: Node, *args: str) -> str:
    dtype = node.args[-1].dtype
    if node.op == "cast":
        return _cast(args[0], dtype, node.dtype)
    value = _TABLES[dtype][node.op].format(*args)
    return value if node.op in _EXACT else rounded(value, dtype)


def _cast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if target is torch.bool:
        return f"{value} != 0"
    if target.is_floating_point:
        return rounded(value if source.is_floating_point else f"{value}.to(tl.float32)", target)
    return f"{value}.to(tl.int64).to({_type(target)})"


def full(shape: tuple[int, ...], value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"tl.full({shape}, {int(value)}, {_type(dtype)})"
    value = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
    if math.isfinite(value) and repr(value) != "-0.0":
        return f"tl.full({shape}, {value!r}, tl.float32)"
    (bits,) = struct.unpack("i", struct.pack("f", value))
    return f"tl.full({shape}, {bits}, tl.int32).to(tl.float32, bitcast=True)"


def combiner(node: Node) -> str:
    """The pointwise op that joins two terms of a reduction."""
    return {**REDUCTIONS, **RUNNING, "put": "add"}[node.op]


def combined(node: Node, left: str, right: str) -> str:
    return _TABLES[node.dtype][combiner(node)].format(left, right)


def neutral(node: Node, shape: tuple[int, ...]) -> str:
    """Terms that leave a reduction unchanged."""
    op, dtype = combiner(node), node.dtype
    if op in ("add", "mul") or dtype is torch.bool:
        return full(shape, op in ("mul", "minimum"), dtype)
    least, most = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return full(shape, most if op == "minimum" else least, dtype)


def reduced(op: str, dtype: torch.dtype, tile: str, axis: int) -> str:
    """A tile combined by the pointwise `op` along an axis, which is kept."""
    function = {"add": "sum", "maximum": "max", "minimum": "min"}[op]

    def along(function: str, value: str) -> str:
        return f"tl.{function}({value}, {axis}, keep_dims=True)"

    if dtype is torch.bool:
        return f"{along(function, f'{tile}.to(tl.int32)')} != 0"
    if not dtype.is_floating_point:
        return f"{along(function, tile)}.to({_type(dtype)})"
    if op == "add":
        return along("sum", tile)
    # Triton's extremes pass over NaN, and torch's do not.
    numbers, nans = f"tl.where({tile} != {tile}, 0.0, {tile})", f"tl.where({tile} != {tile}, {tile}, 0.0)"
    return f"{along(function, numbers)} + {along('sum', nans)}"
