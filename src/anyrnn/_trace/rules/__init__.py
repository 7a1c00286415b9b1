"""How ATen ops lower to the IR. An op with no rule is tried through torch's decomposition of it."""

from anyrnn._trace.rules import arithmetic, indexing, products, reductions, shapes
from anyrnn._trace.rules.random import RANDOM
from anyrnn._trace.rules.table import RULES, STRUCTURAL, NoKernel, Result

__all__ = [
    "RANDOM",
    "RULES",
    "STRUCTURAL",
    "NoKernel",
    "Result",
    "arithmetic",
    "indexing",
    "products",
    "reductions",
    "shapes",
]
