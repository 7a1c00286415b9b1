"""The state of a cell that has no `initial_state`: zeros, provided that it makes the same of `None`.

That may depend on the data, and on whatever else the cell reads, so it is tested at every call, on the call's own
first step.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._batch.operands import ROWS
from anyrnn._cell.function import name_of
from anyrnn._cell.step import StepSpec, gradients, invoke, is_pair
from anyrnn._cell.stock import advice_for_sequence_model, stock_state_count
from anyrnn._core import trees
from anyrnn._core.compare import all_close, rounding_of
from anyrnn._core.errors import first_line, sketch
from anyrnn._core.modes import has_values
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._core.trees import LEAF, Structure
from anyrnn._torch import in_transform, without_saved_tensor_hooks
from anyrnn._watch.probe import MISFITS, find_misfit, try_out
from anyrnn._watch.record import Log, Recording
from anyrnn._watch.scope import Irreversible
from anyrnn._watch.watch import Record, watch, watch_again

MAX_KNOWN = 1024

_FAILURES = (*MISFITS, AttributeError, KeyError)
_MAKE_ZEROS = (torch.zeros, torch.zeros_like, Tensor.new_zeros)
_in_second: dict[tuple[Hashable, Structure], bool] = {}  # whether the state is the second of a pair
_same_ops: dict[tuple[Any, ...], bool] = {}
_same_on_samples: dict[tuple[Any, ...], bool] = {}


class ZeroState(NamedTuple):
    structure: Structure
    specs: tuple[RowSpec, ...]
    record: Record | None = None  # of the step from zeros
    proven: bool = False  # the cell does the same to None and to zeros, whatever the data
    is_second: bool = False  # the cell returns a pair of its output and this

    def zeros(self, rows: int) -> list[Tensor]:
        made: list[Tensor] = []
        for position, spec in enumerate(self.specs):  # nothing writes to them, so equal ones can be one
            made.append(made[-1] if position and spec == self.specs[position - 1] else spec.zeros(rows))
        return made


class NotZeros(ValueError):
    """The cell takes None, but means something else by it."""


def stock_zero_state(cell: nn.Module, x: Tensor, leading: int) -> ZeroState | None:
    """None unless it is one of torch's cells, and `x` has features as those take them."""
    if (count := stock_state_count(cell)) is None or tuple(x.shape)[leading:] != (vars(cell)["input_size"],):
        return None
    return _stock_state(count, vars(cell)["hidden_size"], x.dtype, x.device)


@functools.lru_cache(maxsize=64)
def _stock_state(count: int, size: int, dtype: torch.dtype, device: torch.device) -> ZeroState:
    return ZeroState(
        LEAF if count == 1 else trees.pair(LEAF, LEAF), (RowSpec((size,), dtype, device),) * count, None, True
    )


def zero_state_again(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], rows: int) -> ZeroState | None:
    """Without any arithmetic, if the cell does what is known to be the same to None and to zeros.

    `inputs` are whole sequences.
    """
    from_none = watch_again(cell, form, inputs, None, rows)
    if from_none is None or (in_second := _in_second.get(_form_of(from_none, from_none.result))) is None:
        return None
    leaves, structure = trees.flatten(from_none.result[1] if in_second else from_none.result, "state")
    from_zeros = watch_again(cell, form._replace(state=structure), inputs, leaves, rows, from_none.snapshot)
    if from_zeros is None or not _is_proven(from_none, from_zeros):
        return None
    return ZeroState(structure, tuple(map(RowSpec.of, leaves)), from_zeros, True)


def _form_of(from_none: Record, result: Any) -> tuple[Hashable, Structure]:
    return from_none.key, trees.flatten(result, "the cell's result")[1]


def _pair(from_none: Record, from_zeros: Record) -> tuple[Any, ...]:
    return from_none.key, from_zeros.key, *from_none.log.numbers, None, *from_zeros.log.numbers


def _is_proven(from_none: Record, from_zeros: Record) -> bool:
    same_ops = _same_ops.get(_pair(from_none, from_zeros), False)
    return same_ops and all(map(operator.is_, from_none.weights, from_zeros.weights))


def find_zero_state(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], restarts: bool = False) -> ZeroState:
    """`inputs` are those of one step. With `restarts`, other steps begin from zeros too."""
    if form.x == LEAF and (stock := stock_zero_state(cell, inputs[0], 1)):
        return stock
    from_none = watch(cell, form, inputs, None)
    try:
        result = _result(cell, form, inputs, None, from_none)
    except Irreversible as why:
        raise ValueError(
            f"state is None, and {name_of(cell)} cannot be tried, because {why}; {_advice(cell)}"
        ) from None
    except _FAILURES as error:
        raise _failure(cell, form, inputs, error) from error
    known = _form_of(from_none, result)
    if (in_second := _in_second.get(known)) is None or from_none.result is None:
        in_second = _is_in_second(cell, form, inputs, result)
        _remember(_in_second, known, in_second)
    leaves, structure = trees.flatten(result[1] if in_second else result, "state")
    found = ZeroState(structure, tuple(map(RowSpec.of, leaves)), is_second=in_second)
    form, zeros = form._replace(state=structure), found.zeros(len(inputs[0]))
    from_zeros = watch(cell, form, inputs, zeros)
    if not _is_proven(from_none, from_zeros):
        records, comparison = (from_none, from_zeros), _pair(from_none, from_zeros)
        if comparison not in _same_ops:
            _remember(_same_ops, comparison, _have_same_ops(from_none, from_zeros, len(inputs), len(zeros)))
        same = _alike(result, _result(cell, form, inputs, zeros, from_zeros))
        if same and not _is_proven(*records):
            in_general = _holds_on_samples(cell, form, inputs, zeros, records)
            if not in_general or not all(leaf.is_floating_point() for leaf in inputs):
                same = (in_general or not restarts) and _acts_alike(cell, form, inputs, zeros, records, Tensor.detach)
        if not same or list(from_none.log.drawing.values()) != list(from_zeros.log.drawing.values()):
            raise NotZeros(
                f"state is None, and {name_of(cell)} does not treat a state of None as zeros; {_advice(cell)}"
            )
    return found._replace(record=from_zeros, proven=_is_proven(from_none, from_zeros))


def _result(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Any, record: Record | None = None) -> Any:
    """Watching stops at a hook, and at an error."""
    if record is not None and record.result is not None:
        return record.result
    return _tried(cell, form, inputs, state, {})


def _tried(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Any, swaps: dict[int, Tensor]) -> Any:
    def step(runnable: nn.Module) -> Any:
        given = state and trees.unflatten(form.state, [leaf.clone() for leaf in state])
        return invoke(runnable, form, [leaf.clone() for leaf in inputs], given)

    return try_out(cell, step, lambda: Recording(swaps=dict(swaps)))


def _advice(cell: nn.Module) -> str:
    method = "a method initial_state(n) that returns the state of n rows"
    return f"give {name_of(cell)} {method}, or pass state= (or set_state){advice_for_sequence_model(cell)}"


def _failure(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], error: Exception) -> Exception:
    x = trees.unflatten(form.x, inputs)
    return find_misfit(cell, form.input_names(), list(map(RowSpec.of, inputs))) or ValueError(
        f"state is None and {name_of(cell)}(x, None) failed for x = {sketch(x)}, {len(inputs[0])} rows of one step "
        f"({first_line(error)}); check the shape of x, which is [T, B, ...], or [N, ...] for step(), "
        f"and if the cell needs a state, {_advice(cell)}"
    )


def _is_in_second(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], result: Any) -> bool:
    readings = _readings(cell, form, inputs, result)
    if len(readings) > 1 and len(inputs[0]) < ROWS:
        more = [leaf[[0] * ROWS] for leaf in inputs]
        with contextlib.suppress(*_FAILURES):
            readings = _readings(cell, form, more, _result(cell, form, more, None))
    if len(readings) != 1:
        problem = "could be a state or (output, state)" if readings else "is no state that it takes back"
        raise ValueError(
            f"state is None, and {name_of(cell)}(x, None) returns {sketch(result)}, which {problem}; {_advice(cell)}"
        )
    return readings[0]


def _readings(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], result: Any) -> list[bool]:
    readings = []
    for in_second in (False, True) if is_pair(result) else (False,):
        with contextlib.suppress(*_FAILURES):
            leaves, structure = trees.flatten(result[1] if in_second else result, "state")
            if leaves and all(leaf.shape[:1] == inputs[0].shape[:1] for leaf in leaves):
                again = _result(cell, form._replace(state=structure), inputs, list(map(torch.zeros_like, leaves)))
                readings += [in_second] if sketch(again) == sketch(result) else []
    return readings


def _holds_on_samples(
    cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], zeros: list[Tensor], records: Sequence[Record]
) -> bool:
    """On made-up floats, and on weights without zeros, which would hide what they are added to or multiply."""
    key = (*_pair(*records), *[id(weight) for record in records for weight in record.weights])
    if key not in _same_on_samples or any(record.obstacle for record in records):
        sampler = Sampler()
        samples = [
            sampler.rows(RowSpec.of(leaf), len(leaf), True) if leaf.is_floating_point() else leaf for leaf in inputs
        ]
        samples = [
            sample.requires_grad_(sample.is_floating_point()) if not in_transform() else sample for sample in samples
        ]
        try:
            same = _acts_alike(cell, form, samples, zeros, records, Sampler().weight)
        except _FAILURES:  # made-up numbers need not suit it
            same = False
        _remember(_same_on_samples, key, same)
    return _same_on_samples.get(key, False)


def _acts_alike(
    cell: nn.Module,
    form: StepSpec,
    inputs: Sequence[Tensor],
    zeros: list[Tensor],
    records: Sequence[Record],
    stand_in: Callable[[Tensor], Tensor],
) -> bool:
    """In values and in gradients: a learned state that is still all zeros differs only in those."""
    weights = [weight for record in records for weight in record.weights] or cell.parameters()
    learned = {id(weight): weight for weight in weights if weight.requires_grad and has_values(weight)}
    if in_transform() or not torch.is_grad_enabled() or not all(map(has_values, inputs)):
        swaps = {number: stand_in(weight.detach()) for number, weight in learned.items()}
        return _alike(*(_tried(cell, form, inputs, state, swaps) for state in (None, zeros)))
    swaps = {number: stand_in(weight.detach()).requires_grad_() for number, weight in learned.items()}
    inputs = [leaf.detach().clone().requires_grad_(leaf.requires_grad) for leaf in inputs]
    sources, found = [*inputs, *swaps.values()], []
    for state in (None, zeros):
        with without_saved_tensor_hooks():
            results, sampler = trees.flatten(_tried(cell, form, inputs, state, swaps), "the result")[0], Sampler()
            upstream = [sampler.rows(RowSpec.of(leaf), len(leaf), True) for leaf in results]
            grads = gradients(results, upstream, sources)
        found.append(
            results + [torch.zeros_like(source) if grad is None else grad for grad, source in zip(grads, sources)]
        )
    return _alike(found[0], found[1], 1e-4)


def _alike(left: Any, right: Any, tolerance: float = 1e-5) -> bool:
    ours, theirs = (trees.flatten(side, "the cell's result")[0] for side in (left, right))
    return all_close(ours, theirs, rounding_of(ours, tolerance), floor=0.1)


def _have_same_ops(from_none: Record, from_zeros: Record, inputs: int, leaves: int) -> bool:
    if any(each.obstacle or each.log.answers or each.log.first_reading is not None for each in (from_none, from_zeros)):
        return False
    return _without_zeros(from_none.log, inputs, 0) == _without_zeros(from_zeros.log, inputs, leaves)


def _without_zeros(log: Log, inputs: int, leaves: int) -> list[Any]:
    """The forward ops with their numbers, other than those that make zeros. All zeros have the same name."""
    names: list[Any] = [*range(inputs), *["zeros"] * leaves]
    *ops, (structure, *results) = log.ops[: log.forward_sizes[0]]
    spelled: list[Any] = []

    def named(parts: Sequence[Any]) -> list[Any]:
        return [names[part] if type(part) is int and part >= 0 else part for part in parts]

    for position, (function, _, _, grad, *arguments, dtype, count) in enumerate(ops):
        if function in _MAKE_ZEROS:
            names.append("zeros")
            continue
        numbers = [number for number, user in zip(log.numbers, log.users) if user == position]
        spelled.append((function, grad, named(arguments), numbers, dtype))
        names += [(len(spelled), result) for result in range(count)]
    return [*spelled, structure, named(results)]


def _remember(table: dict[Any, bool], key: Any, value: bool) -> None:
    if len(table) >= MAX_KNOWN:
        table.clear()
    table[key] = value
