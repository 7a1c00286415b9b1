"""How ATen ops lower to the IR. An op with no rule is tried through torch's decomposition of it."""

from anyrnn._capture.rules import arithmetic, indexing, products, reductions, shapes
from anyrnn._capture.rules.random import RANDOM
from anyrnn._capture.rules.table import RULES, STRUCTURAL, NoKernel, Result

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
