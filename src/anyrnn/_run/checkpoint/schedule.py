"""When to keep a state and when to run again. Pure arithmetic: it knows no tensors.

Time is cut into *leaves*, each short enough for its tape to fit. Backward takes the leaves last to first, and
needs the state that each began from. If all those fit, forward keeps them, and every step runs twice. If not,
they are recomputed from fewer by binomial checkpointing (Griewank and Walther's revolve, 2000; Gruslys et al.,
2016): with `c` states kept and each leaf passed over at most `r` times, `C(c + r, c)` leaves can be reversed.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

# With fewer states than this allows, time would grow almost with the square of the length.
MAX_PASSES = 16
# A tape of this size repays its launches, and a longer one would only use more of the budget.
GOOD_LEAF_BYTES = 48 << 20


class CheckpointSchedule(NamedTuple):
    leaf: int  # steps
    states: int  # that may be kept at once, with the first, which is the caller's and costs nothing


class Advance(NamedTuple):
    """From the newest kept state, at leaf `start`, run without a tape, and keep the state at `end`."""

    start: int
    end: int


class Reverse(NamedTuple):
    """From the newest kept state, run this leaf with a tape and then backward, and drop the state."""

    leaf: int


def _reach(states: int, passes: int) -> int:
    return math.comb(states + passes, states) if passes >= 0 else 0


def _passes(leaves: int, states: int) -> int:
    passes = 0
    while _reach(states, passes) < leaves:
        passes += 1
    return passes


def least_budget(steps: int, step_bytes: int, state_bytes: int) -> int:
    def needed(spare: int) -> int:
        return spare * state_bytes + -(-steps // _reach(spare, MAX_PASSES)) * step_bytes

    return min(map(needed, range(_passes(steps, MAX_PASSES) + 1)))


def choose_schedule(steps: int, step_bytes: int, state_bytes: int, budget: int) -> CheckpointSchedule | None:
    """The fewest passes that fit. None if the budget is under `least_budget`."""
    good = max(GOOD_LEAF_BYTES // step_bytes, 1)
    for passes in range(1, MAX_PASSES + 1):
        best, spare = None, 0
        while (longest := (budget - spare * state_bytes) // step_bytes) >= 1:
            leaf = -(-steps // _reach(spare, passes))
            if leaf <= longest:
                best = CheckpointSchedule(leaf, spare + 1)
                if leaf <= good:
                    break
            elif best or leaf == 1:
                break
            spare += 1
        if best and passes > 1:  # more states save recomputation, and longer leaves only launches
            return best._replace(states=(budget - best.leaf * step_bytes) // state_bytes + 1)
        if best:
            return best
    return None


def moves(leaves: int, states: int) -> Iterator[Advance | Reverse]:
    """The least recomputation there is. The moves before the first `Reverse` are forward's own."""
    kept = [0]
    for last in reversed(range(leaves)):
        while (start := kept[-1]) < last:
            kept.append(start + _stride(last + 1 - start, states - len(kept)))
            yield Advance(start, kept[-1])
        yield Reverse(kept.pop())


def _stride(leaves: int, spare: int) -> int:
    if spare >= leaves - 1:
        return 1
    passes = _passes(leaves, spare)
    return max(_reach(spare, passes - 2), leaves - _reach(spare - 1, passes), 1)
