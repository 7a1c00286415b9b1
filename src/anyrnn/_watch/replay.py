"""Watches a step without its arithmetic, for as long as it does what it did before.

The data of a step that is replayed never reach Python, so they cannot decide what it does. The cell's own code runs
as ever, but each call to torch is compared with the next of an earlier record, and answered with a blank tensor of the
shape that it had then. At the first difference the step is stopped, and watched for real.
"""

import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrnn._core.modes import PLAIN, autocast_state, has_values
from anyrnn._core.trees import Structure, mapped, tensors_in
from anyrnn._torch import in_autocast
from anyrnn._watch.record import ITSELF, Log, Recording

MAX_SOURCES = 4 << 20  # bytes

_CONTIGUOUS = Tensor.contiguous
_is_grad_enabled = torch.is_grad_enabled


class Differs(BaseException):
    """It is no `Exception`, which the cell might catch."""


class Call(NamedTuple):
    op: list[Any] | None  # None where a backward is given its gradients
    numbers: list[Any]
    result: Any
    codes: range  # of the tensors in the result
    autocast: tuple[Any, ...] = ()
    weights: Sequence[Tensor] = ()  # of an answer


_ENDED = Call(None, [], None, range(0))


class Script:
    """A record's calls and their answers. It holds none of the step's tensors, and next to no memory."""

    def __init__(self, recording: Recording, given: int) -> None:
        """The first so many tensors were the step's arguments."""
        with torch.inference_mode(False):
            self.blanks = list(map(blank, recording.made))
        self.given, self.codes = self.blanks[:given], {id(leaf): code for code, leaf in enumerate(self.blanks)}
        self.calls = []
        for op, numbers, result, first, autocast, answered in recording.calls or ():
            count = 1 if result is ITSELF else len(tensors_in(result)) * (op is None or op[0] is not _CONTIGUOUS)
            codes = range(first, first + count)
            result = _answer(result, iter(self.blanks[first : codes.stop]))
            self.calls.append(Call(op, numbers, result, codes, autocast, answered))
        log = recording.log
        self.ends = [log.ops[position - 1] for position, _ in log.backwards] + log.ops[-1:]
        self.kinds = kinds_of(log.weights)
        self.log = Log(log.ops, log.numbers, log.users, [], log.backwards, log.drawing, answers=log.answers)
        # The answers hold while these keep their values.
        self.sources = {at: log.weights[at].detach().clone() for at in recording.answers_follow_from()}
        self.idle_functions, self.has_worked = recording.idle_functions, False

    def references(self) -> int:
        return sum(map(sys.getrefcount, self.blanks))


def may_be_scripted(recording: Recording) -> bool:
    log = recording.log
    sources = [log.weights[at] for at in recording.answers_follow_from()]
    if (
        any(leaf.requires_grad for leaf in tensors_in(log.answers))
        or sum(leaf.nbytes for leaf in sources) > MAX_SOURCES
    ):
        return False
    return recording.calls is not None and all(type(leaf) in PLAIN and has_values(leaf) for leaf in recording.made)


def _answer(result: Any, blanks: Iterator[Tensor]) -> Any:
    return mapped(lambda leaf: next(blanks, None) if isinstance(leaf, Tensor) else leaf, result)


def kinds_of(weights: Sequence[Tensor]) -> list[Any]:
    return [(weight.shape, weight.dtype, weight.device, weight.requires_grad) for weight in weights]


def blank(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    empty = torch.empty_strided(value.shape, (0,) * value.dim(), dtype=value.dtype, device=value.device)
    return empty.requires_grad_(value.requires_grad)


class Replay(Recording):
    """Its log gets the weights, and the last op of the forward and of each backward."""

    def __init__(self, script: Script) -> None:
        super().__init__()
        self._calls, self._grad = iter(script.calls), _is_grad_enabled()
        self._codes, self.made = script.codes.copy(), script.blanks.copy()
        self.idle_functions = script.idle_functions

    def give(self, tensors: Sequence[Tensor], maker: int = -1) -> None:
        """Takes the gradients of a backward for the blanks that stand for them."""
        for tensor, code in zip(tensors, next(self._calls, _ENDED).codes, strict=True):
            self._codes[id(tensor)], self.made[code] = code, tensor

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], frame: types.FrameType) -> Any:
        expected, numbers, result, codes, autocast, answered = next(self._calls, _ENDED)
        grad = _is_grad_enabled()
        # Most ops take nothing but tensors that the step has made.
        op = [func, grad, *map(self._codes.get, map(id, args))]
        if op != expected or None in op or kwargs:
            self.log.numbers, op = [], [func, grad]
            self.encode(args, op)
            if kwargs:
                op += kwargs
                self.encode(kwargs.values(), op)
            if op != expected or self.log.numbers != numbers:
                raise Differs
        if (autocast or in_autocast()) and autocast != autocast_state():
            raise Differs
        for weight in answered:
            self.code_of(weight)
        if result is ITSELF:
            self._has_functions |= self._grad and not grad
            self._codes[id(args[0])], self.made[codes[0]] = codes[0], args[0]
            return args[0]
        if func is _CONTIGUOUS:
            return args[0]
        if self._grad and not grad:  # a custom Function may give it a graph
            self._has_functions, result = True, mapped(_fresh, result)
            for tensor, code in zip(tensors_in(result), codes):
                self._codes[id(tensor)], self.made[code] = code, tensor
        return result.copy() if type(result) is list else result

    def close(self, results: Sequence[Tensor], structure: Structure) -> list[Any]:
        self.log.ops.append((structure, *map(self.code_of, results)))
        nodes = self.functions() if self._has_functions else ()
        return [node for at, node in enumerate(nodes) if at not in self.idle_functions]

    def require_ended(self, script: Script) -> None:
        log = self.log
        if next(self._calls, None) or log.obstacle or log.ops != script.ends or kinds_of(log.weights) != script.kinds:
            raise Differs
        for at, values in script.sources.items():
            if not torch.equal(log.weights[at], values):
                raise Differs


def _fresh(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
