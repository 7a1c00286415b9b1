"""Rules for pointwise ops."""

from typing import Any

import torch

from anyrnn._compiler.ir import Check
from anyrnn._compiler.ops import COMPARISONS, FUNCTIONS
from anyrnn._trace.rules.table import RULES, NoKernel, Result, Rule, rule
from anyrnn._trace.traced import Traced, checked, pointwise


def _same_name(op: str) -> Rule:
    return lambda out, *args: pointwise(op, *args, dtype=out.dtype)


def _comparison(op: str) -> Rule:
    def example(operand: Any) -> Any:
        if not isinstance(operand, Traced):
            return operand
        return torch.empty((1,) * len(operand.shape), dtype=operand.dtype, device="meta")

    return lambda out, left, right: pointwise(op, left, right, dtype=torch.result_type(example(left), example(right)))


def _logical(op: str) -> Rule:
    return lambda out, *args: pointwise(op, *args, dtype=torch.bool).to(out.dtype)


def _rounding(op: str) -> Rule:
    def lower(out: Result, x: Traced, decimals: int = 0) -> Traced:
        if decimals:
            raise NoKernel
        return pointwise(op, x) if out.dtype.is_floating_point else x

    return lower


RULES.update({op: _same_name(op) for op in (*FUNCTIONS, "mul", "neg", "abs", "maximum", "minimum", "where")})
RULES.update({op: _comparison(op) for op in COMPARISONS})
RULES.update({op: _rounding(op) for op in ("floor", "ceil", "round", "trunc")})
for _name in ("and", "or", "xor", "not"):
    RULES[f"bitwise_{_name}"] = _same_name(f"bitwise_{_name}")
    RULES[f"logical_{_name}"] = _logical(f"bitwise_{_name}")


def _scaled(x: Any, factor: float, dtype: torch.dtype) -> Any:
    if factor == 1:
        return x
    return x.to(dtype) * factor if isinstance(x, Traced) else x * factor


@rule("add")
def add(out: Result, left: Any, right: Any, alpha: float = 1) -> Traced:
    return pointwise("add", left, _scaled(right, alpha, out.dtype), dtype=out.dtype)


@rule("sub")
def sub(out: Result, left: Any, right: Any, alpha: float = 1) -> Traced:
    return pointwise("sub", left, _scaled(right, alpha, out.dtype), dtype=out.dtype)


@rule("rsub")
def rsub(out: Result, left: Any, right: Any, alpha: float = 1) -> Traced:
    return sub(out, right, left, alpha)


@rule("div")
def div(out: Result, left: Any, right: Any, rounding_mode: str | None = None) -> Traced:
    if rounding_mode == "floor":
        return floor_divide(out, left, right)
    if not out.dtype.is_floating_point:
        if isinstance(right, Traced) or right == 0:
            right = right.to(out.dtype) if isinstance(right, Traced) else out.full(0)
            right = checked(pointwise("ne", right, 0), right, Check(RuntimeError, "an integer is divided by zero", 1))
        return pointwise("quotient", left, right, dtype=out.dtype)
    quotient = pointwise("div", left, right, dtype=out.dtype)
    return pointwise("trunc", quotient) if rounding_mode else quotient


@rule("floor_divide")
def floor_divide(out: Result, left: Any, right: Any) -> Traced:
    if not out.dtype.is_floating_point:
        return div(out, left, right) - pointwise("ne", remainder(out, left, right), fmod(out, left, right))
    # Through the remainder, as in Python: the plain quotient may round up to a whole number.
    multiple = pointwise("sub", left, remainder(out, left, right), dtype=out.dtype)
    floored = pointwise("round", div(out, multiple, right))
    by_zero = pointwise("eq", out.full(0), right, dtype=out.dtype)
    return pointwise("where", by_zero, div(out, left, right), floored)


@rule("fmod")
def fmod(out: Result, left: Any, right: Any) -> Traced:
    if out.dtype.is_floating_point:
        return pointwise("fmod", left, right, dtype=out.dtype)
    return pointwise("sub", left, div(out, left, right) * right, dtype=out.dtype)


@rule("remainder")
def remainder(out: Result, left: Any, right: Any) -> Traced:
    rest = fmod(out, left, right)
    zero = out.full(0)
    signs = [pointwise("lt", value, zero, dtype=out.dtype) for value in (rest, right)]
    wraps = pointwise("bitwise_and", pointwise("ne", rest, 0), pointwise("ne", *signs))
    return pointwise("where", wraps, rest + right, rest)


@rule("reciprocal")
def reciprocal(out: Result, x: Traced) -> Traced:
    return pointwise("div", 1, x, dtype=out.dtype)


@rule("rsqrt")
def rsqrt(out: Result, x: Traced) -> Traced:
    return reciprocal(out, pointwise("sqrt", x, dtype=out.dtype))


@rule("pow")
def pow_(out: Result, base: Any, exponent: Any) -> Traced:
    if not isinstance(exponent, Traced):
        base = base.to(out.dtype)
        if exponent == 0:
            return out.full(1)
        if abs(exponent) in (0.5, 1, 2, 3, 4):
            power: Traced = pointwise("sqrt", base) if abs(exponent) == 0.5 else base
            for _ in range(int(abs(exponent)) - 1):
                power = power * base
            return power if exponent > 0 else reciprocal(out, power)
    return pointwise("pow", base, exponent, dtype=out.dtype)


@rule("exp2")
def exp2(out: Result, x: Traced) -> Traced:
    return pointwise("pow", 2, x, dtype=out.dtype)


@rule("log2")
def log2(out: Result, x: Traced) -> Traced:
    return pointwise("log", x, dtype=out.dtype) / 0.6931471805599453


@rule("log10")
def log10(out: Result, x: Traced) -> Traced:
    return pointwise("log", x, dtype=out.dtype) / 2.302585092994046


@rule("sign", "sgn")
def sign(out: Result, x: Traced) -> Traced:
    return pointwise("gt", x, 0).to(out.dtype) - pointwise("lt", x, 0)


@rule("signbit")
def signbit(out: Result, x: Traced) -> Traced:
    negative = pointwise("lt", x, 0)
    if not x.dtype.is_floating_point:
        return negative
    return pointwise("bitwise_or", negative, pointwise("lt", pointwise("div", 1, x), 0))  # for -0.0


def _ignoring_nan(op: str) -> Rule:
    def lower(out: Result, left: Traced, right: Traced) -> Traced:
        pair = left.to(out.dtype), right.to(out.dtype)
        return pointwise(op, *(pointwise("where", pointwise("ne", a, a), b, a) for a, b in (pair, pair[::-1])))

    return lower


RULES.update(fmax=_ignoring_nan("maximum"), fmin=_ignoring_nan("minimum"))


@rule("isnan")
def isnan(out: Result, x: Traced) -> Traced:
    return pointwise("ne", x, x)


@rule("relu")
def relu(out: Result, x: Traced) -> Traced:
    return pointwise("maximum", x, 0)


@rule("clamp", "clamp_min")
def clamp(out: Result, x: Traced, min: Any = None, max: Any = None) -> Traced:
    for op, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            x = pointwise(op, x, bound, dtype=out.dtype)
    return x


@rule("clamp_max")
def clamp_max(out: Result, x: Traced, max: Any) -> Traced:
    return clamp(out, x, None, max)


@rule("masked_fill")
def masked_fill(out: Result, x: Traced, mask: Traced, value: Any) -> Traced:
    return pointwise("where", mask, value, x, dtype=out.dtype)


@rule("hardshrink_backward", "softshrink_backward")
def shrink_backward(out: Result, grad: Traced, x: Traced, width: float) -> Traced:
    return pointwise("where", pointwise("le", pointwise("abs", x), width), 0, grad)


@rule("mish_backward")
def mish_backward(out: Result, grad: Traced, x: Traced) -> Traced:
    gate = pointwise("tanh", pointwise("log1p", pointwise("exp", x)))
    return grad * (gate + x * pointwise("sigmoid", x) * pointwise("sub", 1, gate * gate))


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    out: Result, x: Traced, weight: Traced | None, bias: Traced | None, mean: Traced, var: Traced, _: float, eps: float
) -> list[Traced]:
    channels = (x.shape[x.feature_axis(1)],) + (1,) * (len(x.shape) - 2)
    scale = rsqrt(out, var + eps)
    result = (x - mean.reshape(channels)) * (scale if weight is None else scale * weight).reshape(channels)
    saved = [out.batch.full([0], 0, out.dtype)] * 2 if out.batch.device.type == "cpu" else [mean, scale]
    return [result if bias is None else result + bias.reshape(channels), *saved]
