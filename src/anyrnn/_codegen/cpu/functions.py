"""Vector versions of the common functions, in float32.

Each is within a few units in the last place, tails included; reaches its limits exactly, so that a saturated
gate holds a state for ever; and gives NaN for NaN. The polynomials are minimax fits on the stated ranges.
"""

import math
from collections.abc import Sequence

from anyrnn._codegen.cpu.code import F32, F64, I32, I64, Value

# ln 2 in two parts. The first has so few bits that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, and leaves that integer plus the exponent's bias in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127

# (expm1(r) - r) / r^2 for |r| <= ln(2) / 2
_EXPM1 = (0.49999997, 0.166665435, 0.0416672006, 0.00836658012, 0.00138825073)
# (atanh(s) / s - 1) / s^2, in s^2, for |s| <= 0.1716
_ATANH = (0.33333388, 0.199887633, 0.149360791)
# erf(x) / x, in x^2, for |x| <= 1
_ERF = (1.12837911, -0.37612626, 0.112836003, -0.0268544443, 0.00518953521, -0.000802084105, 7.8891193e-05)
# log(erfc(x)) for 1 <= x <= 4
_LOG_ERFC = (
    4.50884108e-05,
    -1.12893796,
    -0.63442117,
    -0.107197985,
    0.0244837385,
    -0.00395369204,
    0.000394479866,
    -1.8048866e-05,
)
# (sin(r) / r - 1) / r^2, in r^2, for |r| <= pi / 2
_SIN = (-0.166666672, 0.00833333097, -0.000198408918, 2.75265188e-06, -2.39073596e-08)
# (atan(x) / x - 1) / x^2, in x^2, for |x| <= 1
_ATAN = (-0.333331674, 0.199941367, -0.142142057, 0.106789291, -0.07580553, 0.0435532406, -0.016580997, 0.00297454325)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _split_exp(x: Value) -> tuple[Value, Value]:
    """Gives n + 127 and e, where exp(x) = 2^n (1 + e). Only the lowest nine bits of the first mean anything."""
    rounded = x.fma(math.log2(math.e), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return rounded.convert("bitcast", I32), _polynomial(r, _EXPM1).fma(r * r, r)


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).convert("bitcast", F32)


def exp(x: Value) -> Value:
    biased, e = _split_exp(x.at_least(-104.5).at_most(89.0))
    # In two factors, because 2^n alone may overflow or be subnormal.
    n = biased - (0x4B400000 + 127)
    half = n >> 1
    first = _power_of_two(half + 127)
    return e.fma(first, first) * _power_of_two(n - half + 127)


def _expm1_of_moderate(x: Value) -> Value:
    biased, e = _split_exp(x)
    scale = _power_of_two(biased)
    return e.fma(scale, scale - 1)


def expm1(x: Value) -> Value:
    return (x > 20).choose(exp(x), _expm1_of_moderate(x.at_least(-20).at_most(20)))


def sigmoid(x: Value) -> Value:
    # At the upper bound 2^n is infinite, e is positive, and the quotient is exactly 0.
    biased, e = _split_exp((-x).at_least(-20).at_most(89.0))
    return 1 / (e + 1).fma(_power_of_two(biased), 1)


def tanh(x: Value) -> Value:
    size = x.intrinsic("fabs").at_most(10)
    grown = _expm1_of_moderate(size + size)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = subnormal.choose(x * 2.0**23, x).convert("bitcast", I32)
    # x = 2^n m, with m between sqrt(1/2) and sqrt(2).
    exponent = (bits - 0x3F3504F3) >> 23
    m = (bits - (exponent << 23)).convert("bitcast", F32)
    n = subnormal.choose(exponent - 23, exponent).convert("sitofp", F32)
    s = (m - 1) / (m + 1)
    twice, square = s + s, s * s
    result = n.fma(_LN2_HIGH, (twice * square).fma(_polynomial(square, _ATANH), n.fma(_LN2_LOW, twice)))
    edge = x.eq(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, edge)


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + ((rounded > 0) & (rounded < math.inf)).choose(lost, 0)


def erf(x: Value) -> Value:
    size = x.intrinsic("fabs").at_most(4)
    near = size * _polynomial(size * size, _ERF)
    far = -_expm1_of_moderate(_polynomial(size.at_least(1), _LOG_ERFC))
    return (size < 1).choose(near, far).intrinsic("copysign", x)


def atan(x: Value) -> Value:
    size = x.intrinsic("fabs")
    small = (size > 1).choose(1 / size, size)
    angle = (small * small * small).fma(_polynomial(small * small, _ATAN), small)
    return (size > 1).choose(math.pi / 2 - angle, angle).intrinsic("copysign", x)


def _wave(x: Value, name: str, phase: float) -> Value:
    """sin(x + phase * pi). The half turns are taken off in float64, and by the C library for huge angles."""
    wide = x.convert("fpext", F64)
    rounder = 1.5 * 2**52
    rounded = wide.fma(1 / math.pi, phase) + rounder
    turns = rounded - rounder - phase
    r = turns.fma(-1.2246467991473532e-16, turns.fma(-math.pi, wide)).convert("fptrunc", F32)
    value = (r * r * r).fma(_polynomial(r * r, _SIN), r).at_least(-1).at_most(1)
    odd = (rounded.convert("bitcast", I64) & 1).ne(0)
    result = x.code.variable(odd.choose(-value, value))
    with x.code.when((x.intrinsic("fabs") > 2.0**20).any()):
        result.value = (x.intrinsic("fabs") > 2.0**20).choose(from_c_library(name, x), result.value)
    return result.value


def sin(x: Value) -> Value:
    return _wave(x, "sin", 0.0)


def cos(x: Value) -> Value:
    return _wave(x, "cos", 0.5)


def from_c_library(name: str, *args: Value) -> Value:
    """Lane by lane: exact in every corner, and several times slower than the functions above."""
    code = args[0].code
    result = code.variable(args[0])
    with code.loop(args[0].lanes) as lane:
        result.value = result.value.with_lane(lane, code.call(f"{name}f", F32, *(arg.lane(lane) for arg in args)))
    return result.value
