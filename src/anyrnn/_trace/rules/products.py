"""Rules for matrix products."""

import math

from anyrnn._compiler.graph import MIXES_ROWS
from anyrnn._compiler.ir import Kind
from anyrnn._core.errors import NotFusable
from anyrnn._trace.rules.table import Result, rule
from anyrnn._trace.traced import Traced, cat

# An axis of this length fills the vectors of any processor.
_LONG = 32
_MAX_HEADS = 16


@rule("mm")
def mm(out: Result, left: Traced, right: Traced) -> Traced:
    return left.mm(right)


@rule("addmm")
def addmm(out: Result, bias: Traced, left: Traced, right: Traced, beta: float = 1, alpha: float = 1) -> Traced:
    product = left.mm(right) * alpha
    return product + bias * beta if beta else product


@rule("mv")
def mv(out: Result, matrix: Traced, vector: Traced) -> Traced:
    return matrix.mm(vector.reshape((*vector.full_shape, 1))).reshape(out.shape)


@rule("dot")
def dot(out: Result, left: Traced, right: Traced) -> Traced:
    return (left * right).reduce("sum", [0]).reshape(())


@rule("bmm")
def bmm(out: Result, left: Traced, right: Traced) -> Traced:
    """Within each row, or one product with weights for each head. `einsum` comes here too."""
    of_rows = [side.node.kind is Kind.ROW for side in (left, right)]
    if 0 in (left.axis, right.axis) or (out.batch.is_one_row and (all(of_rows) or out.shape[0] > _MAX_HEADS)):
        return _within_rows(left, right)
    if left.axis is None and right.axis is None and Kind.SUMMED in (left.node.kind, right.node.kind):
        raise NotFusable(MIXES_ROWS)
    has_vectors = 1 in (left.full_shape[2], *out.shape[1:])
    if out.shape[0] > 1 and has_vectors and any(of_rows) and Kind.SUMMED not in (left.node.kind, right.node.kind):
        # A vector of weights for each head is no matrix, and so the heads stay one value.
        factors = left.reshape((*left.full_shape, 1)), right.reshape((out.shape[0], 1, *right.full_shape[1:]))
        return (factors[0] * factors[1]).reduce("sum", [2]).reshape(out.shape)
    heads = []
    for head in range(out.shape[0]):
        own = [side.slice(0, head, head + 1).reshape(side.full_shape[1:]) for side in (left, right)]
        heads.append(own[0].mm(own[1]).reshape((1, *out.shape[1:])))
    return cat(heads, 0)


def _within_rows(left: Traced, right: Traced) -> Traced:
    """As a sum of products over `[batch, m, k, n]`, in the order that reads the larger factor as it lies in memory."""
    (batch, m, k), n = left.full_shape, right.full_shape[2]
    if k == 1:
        return left * right
    factors = [side.reshape(shape) for side, shape in ((left, (batch, m, k, 1)), (right, (batch, 1, k, n)))]

    def strided_work(order: tuple[int, ...]) -> tuple[float, int]:
        size = (batch, m, k, n)[order[-1]]
        turned = [factor.permute(order) for factor in factors]
        strided = [side.node for side in turned if side.shape[-1] > 1 and side.node.op == "view"]
        return math.inf if size == 1 else sum(node.size for node in strided if node.params.strides[-1] > 1), -min(
            size, _LONG
        )

    order = min([(0, 1, 2, 3), (0, 1, 3, 2), (0, 3, 2, 1)], key=strided_work)
    product = (factors[0].permute(order) * factors[1].permute(order)).reduce("sum", [order.index(2)])
    return product.permute([order.index(axis) for axis in range(4)]).reshape((batch, m, n))
