"""Decides whether backward may round subnormal results to zero.

A gradient that fades over many steps passes through the subnormal numbers, on which some processors are a hundred
times slower. Zero is off by less than 2^-126, which is harmless unless the cell can make much of so little:
by dividing, by an exponential's factor, or by a branch.
"""

from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.partition import Sweep
from anyrnn._compiler.sizes import typical

# These only pass on or select numbers, so they round nothing.
_EXACT = (
    "const",
    "view",
    "cat",
    "copy",
    "neg",
    "abs",
    "maximum",
    "minimum",
    "amax",
    "amin",
    "where",
    "take",
    "checked",
)
# In these a small change of an argument stays small.
_GENTLE = (
    *("input", "cast", "add", "sub", "mul", "sum", "dot", "cumsum", "matmul", "outer", "total", "put"),
    *("sigmoid", "tanh", "sin", "cos", "atan", "erf"),
)
# A sum with so large a constant is either 0 or far from subnormal.
_LEAST_EPSILON = 1e-12


def may_flush(sweep: Sweep) -> bool:
    if not sweep.backward:
        return False
    computed, given = {*sweep.before, *sweep.loop, *sweep.after}, {*sweep.inputs, *sweep.constants}
    rounded = {entering for entering, _ in sweep.carry.values() if entering.params[0] != "in_use"}  # a flag is 0 or 1
    # With the forward values behind the tape: backward may merely multiply by what was an exponential there.
    for node in ancestors(computed, given):
        if node in given or node.kind is Kind.SHARED:
            continue
        if not node.dtype.is_floating_point:
            if not rounded.isdisjoint(node.args):
                return False
        elif not _is_gentle(node):
            return False
        elif node in computed and (node.op not in _EXACT or not rounded.isdisjoint(node.args)):
            rounded.add(node)
    return True


def _is_gentle(node: Node) -> bool:
    if node.op == "div":
        return _is_safe_divisor(node.args[1])
    return node.op in _EXACT + _GENTLE or _is_safe_divisor(node)


def _is_safe_divisor(node: Node) -> bool:
    """A constant, or the `sqrt(variance + epsilon)` of a normalisation."""
    node = node.base
    if node.op == "mul":
        return all(map(_is_safe_divisor, node.args))
    if node.op == "sqrt" and (inner := node.args[0].base).op == "add":
        return any(_is_sizable_constant(arg.base) for arg in inner.args)
    return _is_sizable_constant(node)


def _is_sizable_constant(node: Node) -> bool:
    return node.op == "const" and bool(abs(typical(node.params)) >= _LEAST_EPSILON)
