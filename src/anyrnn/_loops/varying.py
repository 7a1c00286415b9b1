"""Python numbers that differ from step to step, such as the loop's index.

A trial runs the loop's body once, for many steps together. Each such number then holds its values at all of them, and
Python's own arithmetic is done on each. Where Python needs a single answer, as for an `if`, it gets that of the first
step, and the *span* of the trial ends before the first step that would give another.
"""

import itertools
import operator
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

NUMBERS = (int, float, np.integer, np.floating, np.bool_)
# Fewer steps are not worth a scan.
MIN_SPAN = 11
MAX_PERIOD = 11


trials = threading.local()  # `is_stopped`: this thread's has been, even if the body has caught that


class Stop(BaseException):
    """Ends a trial. It is no `Exception`, which the body might well catch."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        trials.is_stopped = True


class Unfusable(Stop):
    """The loop goes on as written."""

    def __init__(self, reason: str, retry_after: int | None = None) -> None:
        """After so many more steps, it may be otherwise."""
        super().__init__(reason)
        self.reason, self.retry_after = reason, retry_after


class Periodic(Unfusable):
    """So many steps together may do the same each time."""

    def __init__(self, reason: str, retry_after: int | None, period: int) -> None:
        super().__init__(reason, retry_after)
        self.period = period


class Wrong(Stop):
    """The guess was, and has been mended."""


class NewWay(Stop):
    """A trial is about to run code that may not have been vetted."""


class Span:
    """How many steps do what the trial has done so far."""

    def __init__(self, steps: int, known: list[Any] | None = None) -> None:
        """`known` is the way that its branches are expected to go."""
        self.steps, self.branches, self._known = steps, list[Any](), known
        self.has_plain_bools = False  # `is` and `type` would see the stand-in

    def branch(self, answer: Any) -> Any:
        """Notes a value by which Python may choose its way."""
        if self._known is not None and self._known[len(self.branches) : len(self.branches) + 1] != [answer]:
            raise NewWay
        self.branches.append(answer)
        return answer

    def cut(self, steps: int, reason: str) -> None:
        if steps < self.steps:
            if steps < MIN_SPAN:
                raise Unfusable(reason, steps)
            self.steps = steps

    def cut_where_unequal(self, first: Iterable[Any], second: Iterable[Any], reason: str) -> None:
        self.cut(count_equal(first, second, self.steps), reason)


def count_equal(first: Iterable[Any], second: Iterable[Any], most: int) -> int:
    """From the beginning. If one ends early, that counts as no difference."""
    return next(itertools.compress(range(most), map(operator.ne, first, second)), most)


class Varying:
    __slots__ = ("made_by", "span", "values")

    def __init__(self, values: list[Any], span: Span, made_by: tuple[Any, ...] = ()) -> None:
        self.values, self.span, self.made_by = values, span, made_by

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(t, int)`."""
        return type(self.values[0])

    @property
    def is_constant(self) -> bool:
        values, steps = self.values, self.span.steps
        return values[0] == values[1 % len(values)] and count_equal(values, itertools.repeat(values[0]), steps) == steps

    def constant(self, reason: str = "Python needs a number that changes from step to step") -> Any:
        self.span.cut_where_unequal(self.values, itertools.repeat(self.values[0]), reason)
        return self.values[0]

    def __bool__(self) -> bool:
        reason = "a branch on the step's number goes another way every few steps"
        answers = Varying(list(map(bool, self.values)), self.span)
        try:
            return bool(self.span.branch(answers.constant(reason)))
        except Unfusable as why:
            values, steps = answers.values, self.span.steps
            for period in range(2, min(MAX_PERIOD, steps // (MIN_SPAN + 1)) + 1):
                if count_equal(values, values[period:], steps) == steps:
                    raise Periodic(reason, why.retry_after, period) from None
            raise

    def __index__(self) -> int:
        return operator.index(self.constant("a size or an index changes from step to step"))

    def __int__(self) -> int:
        return int(self.constant())

    def __float__(self) -> float:
        return float(self.constant())

    def __hash__(self) -> int:
        return hash(self.constant())

    def __repr__(self) -> str:
        return repr(self.constant())

    def __format__(self, spec: str) -> str:
        return format(self.constant(), spec)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return lifted(ufunc, *operands) if method == "__call__" and not options else NotImplemented

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """With this, torch takes it for an argument. The trial's mode replaces it."""
        raise Unfusable("a custom backward reads the step's number")


def varying(values: list[Any], span: Span, made_by: tuple[Any, ...] = ()) -> Any:
    number = Varying(values, span, made_by)
    return bool(number) if span.has_plain_bools and type(values[0]) is bool else number


def values_of(number: Any) -> Iterable[Any]:
    return number.values if type(number) is Varying else itertools.repeat(number)


def lifted(function: Callable[..., Any], *operands: Any) -> Any:
    """A function of numbers. `NotImplemented` if an operand is none."""
    span = next((operand.span for operand in operands if type(operand) is Varying), None)
    if span is None:
        return function(*operands)
    if not all(isinstance(operand, NUMBERS) for operand in operands):
        return NotImplemented
    values: list[Any] = []
    try:
        values.extend(map(function, *map(values_of, operands)))
    except (ArithmeticError, ValueError, IndexError):
        span.cut(len(values), "its arithmetic on the step's number fails")
    if not isinstance(values[0], NUMBERS):
        raise Unfusable(f"it makes a {type(values[0]).__name__} from the step's number")
    return varying(values, span, (function, *operands))


def _define(name: str, function: Callable[..., Any], reflects: bool) -> None:
    setattr(Varying, f"__{name}__", lambda *operands: lifted(function, *operands))
    if reflects:
        setattr(Varying, f"__r{name}__", lambda right, left: lifted(function, left, right))


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    _define(_name, getattr(operator, f"__{_name}__"), True)
for _name in "eq ne lt le gt ge neg pos abs invert".split():  # noqa: SIM905
    _define(_name, getattr(operator, _name), False)
_define("round", round, False)
