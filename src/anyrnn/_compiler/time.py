"""Which values change from step to step. Each function takes nodes with all their ancestors, arguments first."""

from collections.abc import Collection, Iterable, Sequence

from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.ops import POINTWISE
from anyrnn._compiler.sizes import typical

# A matrix with so many elements for each row is worth some trouble to keep out of memory.
WIDE = 256


def is_wide(node: Node) -> bool:
    return node.kind is Kind.ROW and len(node.shape) > 1 and typical(node.size) >= WIDE


def following(roots: Iterable[Node], nodes: Sequence[Node]) -> set[Node]:
    """The roots, and all that depends on them."""
    found = set(roots)
    for node in nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def varying(nodes: Sequence[Node], context: Collection[Node]) -> set[Node]:
    inputs = [node for node in nodes if node.op == "input" and node.kind is Kind.ROW and node not in context]
    return following(inputs, nodes)


def constant_over_time(nodes: Sequence[Node], context: Collection[Node]) -> set[Node]:
    """A row's values that follow from its context and the weights alone."""
    return {node for node in following(context, nodes) - varying(nodes, context) if node.kind is Kind.ROW}


def spread_out(nodes: Sequence[Node], context: Collection[Node]) -> set[Node]:
    """Wide values that follow, element by element, from much narrower ones and from the context."""
    changing, found = varying(nodes, context), set[Node]()
    for node in filter(is_wide, nodes):
        repeats = node.op == "view" and typical(node.size - 4 * node.base.size) >= 0
        follows = (node.op in POINTWISE or node.op == "view") and found.issuperset(changing.intersection(node.args))
        if node in changing and (repeats or follows):
            found.add(node)
    return found
