"""The ops that take more than a line of torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyrnn._compiler.ir import Kind, Node, Shape

# A matrix library may add a product's terms one by one in float32, so a long product is cut into pieces of so many.
PIECE_TERMS = 256
# A wide one has longer pieces, so that their results take at most one part in so many of the factors' memory.
FACTORS_PER_RESULT = 16


def failure(node: Node) -> Exception:
    error: Exception = node.params.error(f"{node.params.message} at {node.source}")
    return error


def checked(node: Node, ok: Tensor, value: Tensor) -> Tensor:
    if not ok.all():
        raise failure(node)
    return value


def indexed(node: Node, sizes: Shape, source: Tensor, index: Tensor) -> Tensor:
    """`sizes` are its parameters, the size of its index, and its shape."""
    entries, width, count, *shape = sizes
    source_rows, index_rows = (arg.kind is Kind.ROW for arg in node.args)
    rows = source.shape[0] if source_rows else 1
    index = index.reshape(index.shape[0] if index_rows else 1, count)
    if source_rows:
        index = index + torch.arange(0, rows * entries, entries, device=index.device)[:, None]
    if node.op == "take":
        result = source.reshape(-1, width).index_select(0, index.flatten())
    else:
        result = source.new_zeros(rows * entries, width).index_add_(0, index.flatten(), source.reshape(-1, width))
    return result.reshape((index.shape[0], *shape) if node.kind is Kind.ROW else shape)


def dot(node: Node) -> Callable[[Tensor, Tensor], Tensor]:
    axes = list(range(len(node.args[0].shape)))
    if not any(arg.is_broadcast for arg in node.args) or not node.dtype.is_floating_point:
        return lambda left, right: (left * right).sum(node.params - len(axes)).to(node.dtype)
    rows = [[len(axes)] if value.kind is Kind.ROW else [] for value in (*node.args, node)]
    return contraction(node.args, rows[:2], rows[2] + [axis for axis in axes if axis != node.params])


def summed_outer(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, with an error that does not grow with the number of rows."""
    if len(left) <= PIECE_TERMS:
        return torch.mm(left.t(), right)
    (_, k), (_, n) = left.shape, right.shape
    return in_pieces(lambda left, right: torch.bmm(left.mT, right), left, right, k * n / max(k + n, 1))


def in_pieces(product: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor, growth: float) -> Tensor:
    """A product that sums over the factors' first axis. Torch's `sum`, which joins the pieces, adds pairwise.

    `product` takes `[pieces, terms, ...]` and gives `[pieces, ...]`. `growth` is the size of its result over that of
    one term's factors.
    """
    length = max(PIECE_TERMS, int(FACTORS_PER_RESULT * growth))
    if len(left) <= length:
        return product(left[None], right[None])[0]
    whole = len(left) // length * length
    total = product(left[:whole].unflatten(0, (-1, length)), right[:whole].unflatten(0, (-1, length))).sum(0)
    return total if whole == len(left) else total.add_(product(left[None, whole:], right[None, whole:])[0])


def contraction(
    factors: Sequence[Node], leading: Sequence[list[int]], kept: list[int]
) -> Callable[[Tensor, Tensor], Tensor]:
    """`einsum` of two factors, without the repeats of a broadcast. Their own axes are numbered from 0."""
    picks, subscripts, repeated = [], [], set[int]()
    for factor, lead in zip(factors, leading):
        strides = factor.params.strides if factor.op == "view" else [1] * len(factor.shape)
        repeated = {axis for axis, stride in enumerate(strides) if stride == 0} - repeated
        picks.append((..., *(0 if axis in repeated else slice(None) for axis in range(len(strides)))))
        subscripts.append(lead + [axis for axis in range(len(strides)) if axis not in repeated])
    terms = ["".join(chr(ord("a") + axis) for axis in axes) for axes in (*subscripts, kept)]
    equation = "{},{}->{}".format(*terms)
    return lambda left, right: torch.einsum(equation, left[picks[0]], right[picks[1]])
