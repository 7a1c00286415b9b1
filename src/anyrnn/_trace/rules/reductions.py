"""Rules for sums, means, extremes, variances and running sums."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from anyrnn._compiler.ops import RUNNING
from anyrnn._trace.rules.table import RULES, Result, Rule, rule
from anyrnn._trace.traced import Traced, pointwise, positions

Dims = Sequence[int] | int | None


def _dims(x: Traced, dims: Dims) -> Sequence[int]:
    return [dims] if isinstance(dims, int) else dims or range(len(x.shape))


def _count(x: Traced, dims: Sequence[int]) -> int:
    return math.prod(x.shape[x.feature_axis(dim)] for dim in dims)


@rule("sum", "prims.sum")
def sum_(out: Result, x: Traced, dims: Dims = None, *_: Any, **__: Any) -> Traced:
    return x.to(out.dtype).reduce("sum", _dims(x, dims)).reshape(out.shape)


@rule("mean")
def mean(out: Result, x: Traced, dims: Dims = None, *_: Any, **__: Any) -> Traced:
    return sum_(out, x, dims) / _count(x, _dims(x, dims))


@rule("var_mean")
def var_mean(out: Result, x: Traced, dims: Dims = None, *, correction: float | None = None, **_: Any) -> list[Traced]:
    dims = _dims(x, dims)
    count = _count(x, dims)
    centre = x.reduce("sum", dims) / count
    deviation = x - centre
    variance = (deviation * deviation).reduce("sum", dims) / max(count - (1 if correction is None else correction), 0)
    return [variance.reshape(out.shape), centre.reshape(out.shape)]


@rule("var", "prims.var")
def var(out: Result, x: Traced, dims: Dims = None, correction: float | None = None, **_: Any) -> Traced:
    return var_mean(out, x, dims, correction=correction)[0]


def _extreme(op: str) -> Rule:
    return lambda out, x, dims=None, *_: x.reduce(op, _dims(x, dims)).reshape(out.shape)


def first_position(op: str) -> Rule:
    def lower(out: Result, x: Traced, dim: int | None = None, *_: Any) -> Traced:
        extreme = x.reduce(op, _dims(x, dim))
        assert dim is not None
        found = pointwise("bitwise_or", pointwise("eq", x, extreme), pointwise("ne", x, x))
        return pointwise("where", found, positions(x, dim), x.shape[dim]).reduce("amin", [dim]).reshape(out.shape)

    return lower


def _extreme_and_position(op: str) -> Rule:
    def lower(out: Result, *args: Any) -> Any:
        if out.overload == "other":
            return pointwise({"amax": "maximum", "amin": "minimum"}[op], *args, dtype=out.dtype)
        extreme = _extreme(op)(out, *args)
        return [extreme, first_position(op)(out, *args)] if out.overload == "dim" else extreme

    return lower


def _quantifier(op: str) -> Rule:
    return lambda out, x, *args: _extreme(op)(out, x.to(torch.bool), *args).to(out.dtype)


for _name, _logical in (("max", "any"), ("min", "all")):
    RULES[f"a{_name}"] = _extreme(f"a{_name}")
    RULES[f"arg{_name}"] = first_position(f"a{_name}")
    RULES[_name] = _extreme_and_position(f"a{_name}")
    RULES[_logical] = _quantifier(f"a{_name}")


def _running(op: str) -> Rule:
    def lower(out: Result, x: Traced, dim: int, **_: Any) -> Traced:
        x, dim = x.to(out.dtype), x.feature_axis(dim)
        return x if x.shape[dim] == 1 else replace(x, node=x.graph.running(op, x.node_axis(dim), x.node))

    return lower


RULES.update({op: _running(op) for op in RUNNING})
