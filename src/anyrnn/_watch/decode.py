"""A record as a cell: it makes the same calls to torch again, and holds nothing of the code that made them."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._cell.function import FunctionCell
from anyrnn._core import trees
from anyrnn._watch.record import Log

_SPELLED = {"True": True, "False": False, "nan": torch.nan, "inf": torch.inf, "-inf": -torch.inf, "-0.0": -0.0}


class AsRecorded:
    """What it takes to run a call's step again, as `AsCalled` is."""

    def __init__(self, log: Log) -> None:
        self._ops, self._numbers, self._users = log.ops, log.numbers, log.users
        self._is_whole = not log.backwards and all(type(answer) is bool for answer in log.answers.values())

    @contextlib.contextmanager
    def cell(
        self, _: Any, __: Any, ___: Any, positions: Sequence[int], weights: Sequence[Tensor]
    ) -> Iterator[nn.Module]:
        if not self._is_whole:
            raise RuntimeError(
                "a fused loop that calls a custom autograd.Function, or reads the values of a weight, has no higher "
                "derivative; call anyrnn.revert on the model first"
            )
        given = {~position: weight for position, weight in zip(positions, weights)}
        yield FunctionCell(lambda x, state, context=(): self._step(given | dict(enumerate([*x, *context, *state]))))

    def _step(self, tensors: dict[int, Tensor]) -> Any:
        *ops, (structure, *results) = self._ops
        codes = itertools.count(max(tensors) + 1)
        for position, (function, _, _, grad, *tokens, _, count) in enumerate(ops):
            made: Sequence[Tensor] = []
            # The program has no use for a weight that it has not been given.
            is_branch = function in (Tensor.item, Tensor.is_nonzero, torch.is_nonzero)
            if not is_branch and all(token in tensors for token in tokens if type(token) is int):
                numbers = iter([number for number, user in zip(self._numbers, self._users) if user == position])
                args, kwargs = _arguments([token for token in tokens if token != "sized"], tensors, numbers)
                with torch.set_grad_enabled(grad):  # a record leaves out `contiguous`, which `view` may need
                    made = trees.tensors_in((Tensor.reshape if function is Tensor.view else function)(*args, **kwargs))
            tensors.update(zip(list(itertools.islice(codes, count)), made))
        return trees.unflatten(structure, map(tensors.__getitem__, results))


def _arguments(tokens: list[Any], tensors: dict[int, Tensor], numbers: Iterator[Any]) -> tuple[list[Any], Any]:
    remaining = iter(tokens)

    def decoded(token: Any) -> Any:
        if type(token) is int:
            return tensors[token]
        if type(token) is tuple:
            return token[0]
        if token in ("[", "("):
            items = [decoded(inner) for inner in iter(remaining.__next__, ")")]
            return items if token == "[" else tuple(items)
        if token == ":":
            return slice(*[decoded(next(remaining)) for _ in range(3)])
        return next(numbers) if token == "#" else _SPELLED.get(token)

    values, names = [], []
    for token in remaining:
        if type(token) is str and token.isidentifier() and token not in _SPELLED:
            names.append(token)
        else:
            values.append(decoded(token))
    positional = len(values) - len(names)
    return values[:positional], dict(zip(names, values[positional:]))
