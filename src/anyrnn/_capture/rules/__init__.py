"""How ATen ops lower to the IR. An op with no rule is tried through torch's decomposition of it."""

from anyrnn._capture.rules import arithmetic, reductions, shapes
from anyrnn._capture.rules.table import RULES, STRUCTURAL, Result

__all__ = ["RULES", "STRUCTURAL", "Result", "arithmetic", "reductions", "shapes"]
