"""The kind of an op's result, which is where a cell that mixes its rows is found out."""

from collections.abc import Sequence

from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.ops import Linear, linearity
from anyrnn._errors import NotFusable

MIXES_ROWS = "mixes the rows of the batch"


def result_kind(op: str, args: Sequence[Node]) -> Kind:
    kinds = {arg.kind for arg in args}
    if Kind.SUMMED not in kinds:
        if op in ("outer", "total"):
            return Kind.SUMMED
        return Kind.ROW if Kind.ROW in kinds else Kind.SHARED
    if Kind.ROW in kinds:
        raise NotFusable(MIXES_ROWS)
    # Backends add up all steps before they apply such an op, which is right only if it is linear.
    if not is_linear(linearity(op), args, [arg.kind is Kind.SUMMED for arg in args]):
        raise NotFusable(f"{MIXES_ROWS}: it is not linear in a sum over them")
    return Kind.SUMMED


def is_linear(linear: Linear, args: Sequence[Node], chosen: Sequence[bool]) -> bool:
    """In the chosen arguments together, while the others stay as they are."""
    summed = [position for position, flag in enumerate(chosen) if flag]
    homogeneous = [flag or arg.equals(0) for arg, flag in zip(args, chosen)]
    match linear:
        case Linear.JOINTLY:
            return all(homogeneous)
        case Linear.EACH:
            return len(summed) == 1
        case Linear.FIRST:
            return summed == [0]
        case Linear.BRANCHES:
            return 0 not in summed and all(homogeneous[1:])
    return False
