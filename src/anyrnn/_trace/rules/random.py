"""Rules for ops that draw. Each becomes noise, an input of the step, that is drawn as torch's own kernel would."""

import math
from typing import Any

import torch

from anyrnn._compiler.ir import Check, Draw, Number
from anyrnn._compiler.views import dense_strides
from anyrnn._core.errors import NotFusable
from anyrnn._trace.numbers import COMPLEMENT
from anyrnn._trace.rules.reductions import first_position
from anyrnn._trace.rules.table import Result, Rule
from anyrnn._trace.traced import Batch, Traced, checked, pointwise


def _noise(like: Result, method: str, *args: Any, dtype: torch.dtype | None = None) -> Traced:
    batch = like.batch
    order = sorted(range(len(like.shape)), key=lambda dim: -like.strides[dim])
    shape, axis = batch.split([like.shape[dim] for dim in order])
    node = batch.graph.input(
        "noise", len(batch.noise), shape, dtype or like.dtype, axis is None and not batch.is_one_row
    )
    args = tuple(_as_argument(batch, method, arg) for arg in args)
    batch.noise.append(Draw(node, method, args, node.dtype, math.prod(shape[: axis or 0])))
    return Traced(batch, node, shape, axis).permute([order.index(dim) for dim in range(len(order))])


def _as_argument(batch: Batch, method: str, value: Any) -> Any:
    if (derived := batch.markers.find(value)) is None:
        return value
    return Number(derived.position, method == "bernoulli_" and derived.formula == COMPLEMENT)


def _fills(method: str) -> Rule:
    return lambda out, _, *args, **__: _noise(out, method, *args)


def _makes(method: str) -> Rule:
    return lambda out, *_, **__: _noise(out, method)


def _require(ok: Traced, value: Traced, message: str) -> Traced:
    return checked(ok, value, Check(RuntimeError, message, 0))


def bernoulli(out: Result, x: Traced, p: Any = None) -> Traced:
    if p is not None and not isinstance(p, Traced):
        return _noise(out, "bernoulli_", p)
    p = x if p is None else p
    if out.batch.device.type != "cpu":
        if p.node.op != "const" or not 0 <= p.node.params <= 1:
            raise NotFusable("draws by a tensor of probabilities; on a GPU, write torch.rand_like(p) < p")
        return _noise(out, "bernoulli", p.node.params, p.dtype)
    ok = pointwise("bitwise_and", pointwise("ge", p, 0), pointwise("le", p, 1))
    p = _require(ok, p, "a probability is not between 0 and 1")
    return pointwise("lt", _noise(out, "uniform_", dtype=p.dtype), p).to(out.dtype)


def native_dropout(out: Result, x: Traced, p: float, _: bool | None) -> list[Traced]:
    mask = _noise(out, "dropout", p, x.dtype, dtype=torch.bool)
    scaled = x.to(torch.promote_types(x.dtype, torch.float32)) * mask * (0 if p == 1 else 1 / (1 - p))
    return [scaled.to(x.dtype), mask]


def normal(out: Result, mean: Any, std: Any = 1, *_: Any, **__: Any) -> Traced:
    if not isinstance(std, Traced):
        return pointwise("add", _noise(out, "normal_", 0, std), mean)
    spread = _noise(out, "normal_") * _require(pointwise("ge", std, 0), std, "a standard deviation is negative")
    return pointwise("add", spread, mean)


def randint(out: Result, *args: Any, **_: Any) -> Traced:
    return _noise(out, "random_", *[bound for bound in args if isinstance(bound, int)])


def multinomial(out: Result, p: Traced, count: int, *_: Any) -> Any:
    if count != 1:
        raise NotFusable("draws more than one sample")
    valid = pointwise("bitwise_and", pointwise("ge", p, 0), pointwise("lt", p, math.inf))
    valid = pointwise("bitwise_and", valid, pointwise("gt", p.reduce("sum", [-1]), 0))
    p = _require(valid, p, "probabilities are negative, not finite or all 0")
    race = p / _noise(
        out._replace(shape=p.full_shape, dtype=p.dtype, strides=dense_strides(p.full_shape)), "exponential_"
    )
    return first_position("amax")(out, race, -1)


RANDOM: dict[str, Rule] = {
    **{name: _fills(f"{name}_") for name in ("uniform", "exponential", "cauchy", "log_normal", "geometric")},
    **dict.fromkeys(("rand", "rand_like"), _makes("uniform_")),
    **dict.fromkeys(("randn", "randn_like"), _makes("normal_")),
    **dict.fromkeys(("randint", "randint_like"), randint),
    **{rule.__name__: rule for rule in (bernoulli, native_dropout, normal, multinomial)},
    "normal_functional": _fills("normal_"),
}
