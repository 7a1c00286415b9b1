"""A complex value of a row, or a sum over rows, as its two real parts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from anyrnn._compiler.ir import Kind
from anyrnn._core.errors import NotFusable
from anyrnn._trace import torch_calls
from anyrnn._trace.rules import RULES, STRUCTURAL, NoKernel, Result
from anyrnn._trace.traced import Traced, cat, pointwise


class Parts(NamedTuple):
    real: Traced
    imag: Traced

    @property
    def kind(self) -> Kind:
        return self.imag.node.kind if self.real.node.kind is Kind.SHARED else self.real.node.kind

    def joined(self) -> Traced:
        """For an op of torch's."""
        return torch_calls.like(torch.ops.aten.complex.default, self, self.real.dtype.to_complex(), self.kind)


def split(value: Any, out: Result) -> Parts:
    """In the precision of `out`. Any operand will do, also a real one or a number."""
    dtype = out.dtype.to_real()
    if not isinstance(value, (Parts, Traced)):
        return Parts(*(out.batch.full((), part, dtype) for part in (value.real, value.imag)))
    if isinstance(value, Traced) and value.dtype.is_complex:
        whole, ops = value, (torch.ops.aten.real.default, torch.ops.aten.imag.default)
        value = Parts(*(torch_calls.like(op, [whole], whole.dtype.to_real(), whole.node.kind) for op in ops))
    if isinstance(value, Traced):
        value = Parts(value, value.batch.full(value.full_shape, 0, dtype))
    return Parts(value.real.to(dtype), value.imag.to(dtype))


def _real(out: Result) -> Result:
    return out._replace(dtype=out.dtype.to_real())


def _negated(x: Traced) -> Traced:
    return x if x.node.equals(0) else pointwise("neg", x)


def _product(multiply: Callable[[Traced, Traced], Traced], out: Result, left: Any, right: Any) -> Parts:
    """A real factor costs half."""
    (a, b), (c, d) = split(left, out), split(right, out)

    def times(x: Traced, y: Traced) -> Traced | None:
        return None if x.node.equals(0) or y.node.equals(0) else multiply(x, y)

    def combined(op: str, first: Traced | None, second: Traced | None) -> Traced:
        if first is not None and second is not None:
            return pointwise(op, first, second)
        alone = first or (second and (_negated(second) if op == "sub" else second))
        return alone or _real(out).full(0)

    return Parts(combined("sub", times(a, c), times(b, d)), combined("add", times(a, d), times(b, c)))


def mul(out: Result, left: Any, right: Any) -> Parts:
    return _product(Traced.__mul__, out, left, right)


def _sum(op: str, out: Result, left: Any, right: Any, alpha: Any = 1) -> Parts:
    right = right if alpha == 1 else mul(out, right, alpha)
    return Parts(*(pointwise(op, *pair) for pair in zip(split(left, out), split(right, out))))


def conj(out: Result, x: Any) -> Parts:
    real, imag = split(x, out)
    return Parts(real, _negated(imag))


def absolute(out: Result, x: Any) -> Traced:
    """Scaled, so that no square leaves the range."""
    sizes = [pointwise("abs", part) for part in split(x, out)]
    large, small = pointwise("maximum", *sizes), pointwise("minimum", *sizes)
    ratio = pointwise("where", pointwise("eq", large, small), 1, small / large)
    return large * pointwise("sqrt", ratio * ratio + 1)


def sgn(out: Result, x: Any) -> Parts:
    size = absolute(out, x)
    return Parts(*(pointwise("where", pointwise("eq", size, 0), 0, part / size) for part in split(x, out)))


def div(out: Result, left: Any, right: Any, rounding_mode: None = None) -> Parts:
    right = split(right, out)
    size = right.real if right.imag.node.equals(0) else absolute(out, right)
    if size is not right.real:
        left = mul(out, left, Parts(right.real / size, _negated(right.imag) / size))
    return Parts(*(part.expand(out.shape) if part.node.equals(0) else part / size for part in split(left, out)))


def polar(out: Result, size: Traced, angle: Traced) -> Parts:
    return Parts(size * pointwise("cos", angle), size * pointwise("sin", angle))


def exp(out: Result, x: Any) -> Parts:
    real, imag = split(x, out)
    return polar(out, pointwise("exp", real), imag)


def power(out: Result, base: Any, exponent: Any) -> Parts:
    if isinstance(exponent, (Traced, Parts)) or exponent not in (1, 2, 3):
        raise NoKernel
    return functools.reduce(functools.partial(mul, out), [split(base, out)] * int(exponent.real))


def view_as_real(out: Result, x: Any) -> Traced:
    return cat([part.reshape((*out.shape[:-1], 1)) for part in split(x, out)], -1)


def view_as_complex(out: Result, x: Traced) -> Parts:
    return Parts(*(x.slice(-1, at, at + 1).reshape(out.shape) for at in (0, 1)))


def convert(out: Result, x: Any, *_: Any, **__: Any) -> Any:
    if not out.dtype.is_complex and not out.dtype.is_floating_point:
        raise NoKernel
    return split(x, out) if out.dtype.is_complex else split(x, out).real


def _matrix_product(name: str, out: Result, left: Any, right: Any) -> Parts:
    return _product(functools.partial(RULES[name], _real(out)), out, left, right)


def addmm(out: Result, bias: Any, left: Any, right: Any, beta: Any = 1, alpha: Any = 1) -> Parts:
    return _sum("add", out, mul(out, _matrix_product("mm", out, left, right), alpha), bias, beta)


def _linear(name: str, out: Result, *args: Any, **kwargs: Any) -> Any:
    """The same op on each part."""

    def part(value: Any, at: int) -> Any:
        if isinstance(value, (list, tuple)) and not isinstance(value, Parts):
            return [part(item, at) for item in value]
        is_float = isinstance(value, Traced) and (value.dtype.is_floating_point or value.dtype.is_complex)
        is_fill = name in _FILLS and value is args[-1] and len(args) == 3 and not isinstance(value, (Traced, Parts))
        return split(value, out)[at] if is_float or is_fill or isinstance(value, Parts) else value

    real, imag = (RULES[name](_real(out), *part(args, at), **kwargs) for at in (0, 1))
    return Parts(real, imag) if isinstance(real, Traced) else list(map(Parts, real, imag))


_FILLS = ("masked_fill", "constant_pad_nd")
_MAKES = ("ones", "ones_like", "new_ones", "full", "full_like", "new_full", "fill", "scalar_tensor", "as_strided")
_LINEAR = ("sum", "mean", "neg", "cumsum", "copy", "where", "roll", "flip", "index", "index_select", "gather")
_LINEAR += ("index_add", "index_put", "scatter_add", *_FILLS, *STRUCTURAL.difference(_MAKES))  # type: ignore[assignment]

COMPLEX_RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_linear, name) for name in _LINEAR},
    **{name: functools.partial(_matrix_product, name) for name in ("mm", "mv", "bmm", "dot")},
    **{name: functools.partial(_sum, name) for name in ("add", "sub")},
    **dict.fromkeys(("_conj", "conj_physical", "_conj_physical"), conj),
    **{rule.__name__: rule for rule in (mul, div, sgn, exp, polar, addmm, view_as_real, view_as_complex)},
    "abs": absolute,
    "pow": power,
    "_to_copy": convert,
    "rsub": lambda out, left, right, alpha=1: _sum("sub", out, right, left, alpha),
    "reciprocal": lambda out, x: div(out, 1, x),
    "angle": lambda out, x: pointwise("atan2", *reversed(split(x, out))),
    "complex": lambda out, real, imag: Parts(real, imag),
}


def lower(name: str, out: Result, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in ("view", "_unsafe_view") and out.overload == "dtype":
        raise NotFusable("reads the bits of complex numbers")
    found = COMPLEX_RULES[name](out, *args, **kwargs)
    return Parts(*(part.expand(out.shape) for part in found)) if isinstance(found, Parts) else found
