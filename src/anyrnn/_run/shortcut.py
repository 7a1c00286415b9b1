"""The route of a call like an earlier one, of one of torch's own cells.

Such a cell is not watched, so to read and route the arguments would be a third of a small call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._batch.layout import Layout
from anyrnn._batch.operands import Operands
from anyrnn._cell.step import StepSpec
from anyrnn._cell.stock import is_stock
from anyrnn._core.devices import CPU
from anyrnn._core.modes import find_obstacle, suspended_transforms, transforms
from anyrnn._run.arguments import Call, read_call_of
from anyrnn._run.bound_cell import BoundCell
from anyrnn._run.executor import Executor
from anyrnn._run.route import Route, choose
from anyrnn._torch import batch_dim_of, in_autocast, in_forward_mode, in_transform, unwrapped
from anyrnn._trace import cache
from anyrnn._trace.capture import Capture
from anyrnn._watch.observe import AsCalled, stock_record

MAX_ROUTES, MAX_STATE_BYTES = 64, 64 << 10


class _Known(NamedTuple):
    form: StepSpec
    layout: Layout
    zeros: list[Tensor]  # if no state is given; only kernels read them
    executor: Executor
    capture: Capture


def plain_route(cell: Any, x: Any, state: Any, reverse: Any, batch_first: Any) -> Route | None:
    """For a call with no other options. None if it is not of this kind."""
    if type(x) is not Tensor or not isinstance(cell, nn.RNNCellBase) or in_autocast():
        return None
    bound = BoundCell(cell, cell)
    if type(reverse) is not bool or type(batch_first) is not bool or not is_stock(cell) or bound.has_initial_state:
        return None
    leaves = [] if state is None else [*state] if type(state) is tuple else [state]
    record = stock_record(cell, 0)
    kind: list[Any] = [record.key, type(state), reverse, batch_first, torch.is_grad_enabled()]
    given = [x, *leaves]
    if not in_transform():
        obstacle = find_obstacle(record.weights + given, CPU)
    elif transforms() == ["Vmap"] and not in_forward_mode() and all(type(leaf) is Tensor for leaf in given):
        kind.append(dims := tuple(map(batch_dim_of, given)))
        given = [leaf if dim < 0 else unwrapped(leaf) for leaf, dim in zip(given, dims)]
        with suspended_transforms(1):
            obstacle = find_obstacle(record.weights + given, CPU)
    else:
        return None
    if obstacle or any(leaf.is_nested for leaf in given):
        return None
    kind += [weight.requires_grad for weight in record.weights]
    kind += [(leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad) for leaf in given]
    known: _Known | None = cache.traces.routes.get(key := tuple(kind))
    if known is None:
        call = read_call_of(bound, x, state, reverse=reverse, batch_first=batch_first)
        route = choose(call, "auto")
        is_small = x.is_cpu and call.operands.state[0].nbytes <= MAX_STATE_BYTES
        if route.executor and route.capture and not route.reason and is_small:
            known = _Known(call.form, call.layout, [] if leaves else call.operands.state, route.executor, route.capture)
            cache.remember(cache.traces.routes, key, known, MAX_ROUTES)
        return route
    form, layout, zeros, executor, capture = known
    record.rows = layout.rows
    operands = Operands([x.transpose(0, 1) if batch_first else x], leaves or zeros, [])
    call = Call(cell, cell, None, form, operands, layout)
    called = AsCalled(cell, record) if executor.program.interface.differentiable else None
    return Route(call, None, executor, capture, record, capture.weights(record), called)
