"""`check`: a call's values and gradients against the reference loop in float64."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anyrnn._batch.operands import Operands
from anyrnn._cell.replica import swap_for, swapped
from anyrnn._cell.step import gradients
from anyrnn._core import devices, trees
from anyrnn._core.compare import difference
from anyrnn._core.generators import devices_of, drawing_again, random_state
from anyrnn._core.modes import isolated
from anyrnn._run.arguments import Call, read_call
from anyrnn._run.bound_cell import Cell
from anyrnn._run.execute import run_quietly
from anyrnn._torch import uncached
from anyrnn._watch.probe import check_fit
from anyrnn._watch.sandbox import Sandbox
from anyrnn._watch.snapshot import ObjectSnapshot
from anyrnn._watch.watch import names_of

TOLERANCE = 1e-4
# Some recurrences amplify rounding. Up to this, an error passes if the plain loop's own is of the same order.
ROUNDING_LIMIT = 1e-2

_DRAWS_IN_PLACE = (Tensor.uniform_, Tensor.normal_, Tensor.exponential_, Tensor.bernoulli_)
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d, torch.dropout)

Results = dict[str, Tensor | None]


def check(cell: Cell, x: Any, state: Any = None, **options: Any) -> dict[str, float]:
    """Runs `scan(cell, x, state, **options)` and compares values and every gradient with the float64 loop.

    >>> import torch, anyrnn
    >>> errors = anyrnn.check(torch.nn.GRUCell(4, 16), torch.randn(10, 3, 4), lengths=[10, 2, 7])
    >>> max(errors.values()) < 1e-5
    True

    Returns each tensor's largest error, relative to its largest element, or raises `AssertionError` naming
    the worst tensor. The cell, its `.grad`s and the random state are left as they were.
    """
    with isolated(True):
        call = read_call(cell, x, state, **options)
        found = _results(call, options.get("backend", "auto"), wide=False)
        exact = _results(call, "reference", wide=True)
        errors = _errors(found, exact)
        tolerance = max(TOLERANCE, *(10 * _epsilon(value) for value in found.values()))
        suspects = [name for name, error in errors.items() if error > tolerance]
        # In a chaotic cell one run's rounding is a matter of luck, so it is sampled with x a last place apart.
        runs = [_errors(_results(call, "reference", False, nudge), exact) for nudge in (-1, 0, 1) if suspects]
        plain = {name: max(run[name] for run in runs) for name in suspects}
    failures = [name for name in suspects if errors[name] > min(10 * plain[name], ROUNDING_LIMIT)]
    if failures:
        worst = max(failures, key=errors.__getitem__)
        cause = (
            "the cell itself depends on precision" if 10 * plain[worst] >= errors[worst] else "the fault is anyrnn's"
        )
        raise AssertionError(
            f"{worst} differs from the float64 loop by {errors[worst]:.1e} relative, the worst of "
            f"{len(failures)} tensors that fail. The plain loop differs by {plain[worst]:.1e}, so {cause}."
        )
    return errors


def _results(call: Call, backend: str, wide: bool, nudge: int = 0) -> Results:
    def fresh(tensor: Tensor, requires_grad: bool) -> Tensor:
        copy = (_widen(tensor) if wide else tensor).detach().clone()
        return copy.requires_grad_(requires_grad and copy.is_floating_point())

    given = call.operands
    moved = [leaf * (1 + nudge * _epsilon(leaf)) if leaf.is_floating_point() else leaf for leaf in given.sequences]
    groups = moved, given.constants, given.state, given.initial
    sequences, constants, state, initial = ([fresh(leaf, True) for leaf in leaves] for leaves in groups)
    operands = Operands.of(sequences, constants, state, initial)
    form = call.form
    sources = dict(zip(form.input_names() + form.state_names(), sequences + constants + state))
    sources.update(zip(trees.paths(form.state, "initial_state"), operands.initial))
    read = check_fit(call.cell, form, given, call.layout)[1]
    snapshot = ObjectSnapshot(call.cell)
    found = (*call.cell.parameters(), *call.cell.buffers(), *read, *snapshot.tensors)
    weights = list({id(weight): weight for weight in found}.values())
    copies = [fresh(weight, weight.requires_grad) for weight in weights]
    names = names_of(weights, call.cell, snapshot)
    sources.update({name: copy for name, copy in zip(names, copies) if copy.requires_grad and name not in sources})
    cell = swapped(call.cell, swap_for(zip(weights, copies)))
    with _undone(cell):
        copy = dataclasses.replace(call, cell=cell, operands=operands, guard=None, record=None, skips_initial=False)
        with _InFloat64(given.inputs[0].device) if wide else contextlib.nullcontext():
            stepped = run_quietly(copy, backend)
        values = stepped.outputs + stepped.state
        generator = torch.Generator().manual_seed(0)
        # bfloat16 numbers are exact in every precision that the runs may have.
        upstream = [
            torch.randn(value.shape, generator=generator, device="cpu").bfloat16().to(value) for value in values
        ]
        grads = gradients(values, upstream, list(sources.values()))
    names = trees.paths(stepped.structure, "y") + [f"final {name}" for name in form.state_names()]
    return dict(zip(names + [f"the gradient of {name}" for name in sources], [*values, *grads]))


@contextlib.contextmanager
def _undone(cell: nn.Module) -> Iterator[None]:
    """Every run draws the same numbers."""
    with contextlib.ExitStack() as stack:
        sandbox = stack.enter_context(Sandbox(cell))
        for device in devices_of(sandbox.snapshot.tensors):
            stack.enter_context(drawing_again(device, random_state(device)))
        with uncached(), sandbox.snapshot.learning():
            yield


def _errors(found: Results, exact: Results) -> dict[str, float]:
    differences = {
        name: difference(found[name], expected)
        for name, expected in exact.items()
        if expected is not None or found[name] is not None
    }
    # A gradient that should be zero comes out as the rounding of the others.
    floor = 1e-2 * max((scale for name, (_, scale) in differences.items() if "gradient" in name), default=0.0)
    return {
        name: error / max(scale, floor if "gradient" in name else 0, 1e-30)
        for name, (error, scale) in differences.items()
    }


def _epsilon(value: Tensor | None) -> float:
    return torch.finfo(value.dtype).eps if value is not None and value.is_floating_point() else 0.0


def _widen(value: Any) -> Any:
    """On the host, if its device has no float64."""
    if not isinstance(value, Tensor):
        return value
    value = value if devices.has_float64(value.device) else value.cpu()
    return value.double() if value.is_floating_point() else value


class _InFloat64(TorchFunctionMode):
    """Widens the float32 tensors that a cell makes, or takes from a closure, as it runs."""

    def __init__(self, device: torch.device) -> None:
        """Random numbers are drawn there."""
        super().__init__()
        self._device, self._has_moved = device, not devices.has_float64(device)

    def _narrow(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.float().to(self._device) if self._has_moved else value.float()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.rand_like, torch.randn_like):  # in float64 they would draw other numbers
            kwargs = {"dtype": torch.float32, **({"device": self._device} if self._has_moved else {}), **kwargs}
        if func in _DRAWS_IN_PLACE and args[0].is_floating_point():
            return args[0].copy_(func(*map(self._narrow, args), **kwargs))
        if func in _DROPOUTS and (self._has_moved or not args[0].is_cpu):
            factors = _widen(func(self._narrow(torch.ones_like(args[0])), *args[1:], **kwargs))
            return args[0].mul_(factors) if kwargs.get("inplace") else _widen(args[0]) * factors
        if func in (torch.bernoulli, Tensor.bernoulli, torch.normal, torch.multinomial, Tensor.multinomial):
            return _widen(func(*map(self._narrow, args), **kwargs))
        return _widen(func(*map(_widen, args), **kwargs))
