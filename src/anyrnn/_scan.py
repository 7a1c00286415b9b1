"""The public `scan`."""

from typing import Any

from anyrnn._cell.step import StepResult
from anyrnn._core import trees
from anyrnn._core.no_dynamo import traced_as
from anyrnn._graph.export import is_recording, record_scan
from anyrnn._run.arguments import Call, read_backend, read_call_of
from anyrnn._run.bound_cell import BoundCell, Cell, bind_cell
from anyrnn._run.execute import run, run_route
from anyrnn._run.shortcut import plain_route


def trace_scan(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """What torch.compile traces in place of `scan`."""
    from anyrnn._graph import dynamo

    return dynamo.trace_scan(*args, **kwargs)


@traced_as(trace_scan)
def scan(
    cell: Cell,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    mask: Any = None,
    starts: Any = None,
    detach: Any = None,
    context: Any = None,
    reverse: bool = False,
    batch_first: bool = False,
    memory: int | str | None = None,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Runs a cell over time, and returns its output at every step and each row's last state.

    >>> import torch, anyrnn
    >>> cell = torch.nn.LSTMCell(4, 16)
    >>> y, (h, c) = anyrnn.scan(cell, torch.randn(10, 3, 4), lengths=[10, 2, 7])
    >>> y.shape, bool((h[1] == y[1, 1]).all())
    (torch.Size([10, 3, 16]), True)

    For each row `b` alone, it means::

        s = state[b]
        for t in range(lengths[b]):
            if detach[t, b]: s = s.detach()
            if starts[t, b]: s = initial_state
            if mask[t, b]:   y[t, b], s = cell(x[t, b], s)
        state[b] = s

    Steps not taken give zeros in `y`, and their `x` has no effect even when it is NaN.

    Args:
        cell: A module or any other callable that takes one step, as `state = cell(x, state)` or
            `output, state = cell(x, state)`. Every tensor that it reads gets its gradient, wherever that lives.
            Or a one-directional `nn.LSTM`, `GRU` or `RNN`, whose state is then `[B, layers, size]`.
        x: `[T, B, ...]`: a tensor, or a tuple, named tuple or dict of them. In place of a tensor, a
            `PackedSequence` or a jagged nested tensor; `y` then has the same form.
        state: `[B, ...]`, nested as the cell takes it. By default `cell.initial_state(B)`, or else zeros.
        lengths: `[B]` integers, as a list, array or tensor.
        mask: `[T, B]` flags: the step is taken. Flags are bools, or numbers that are all 0 or 1.
        starts: `[T, B]` flags: a new sequence begins with this step.
        detach: `[T, B]` flags: no gradient passes from this step to the one before.
        context: `[B, ...]` tensors that are constant over time, passed on as `cell(x, state, context=...)`.
        reverse: Runs each row from its own last step. The flags of step `t` still mark the boundary
            between `t - 1` and `t`, so they act after step `t`.
        batch_first: `x`, `y` and the flags are `[B, T, ...]`.
        memory: Bounds what is kept for backward, beyond `x`, `y` and their gradients: bytes, or text such as
            "200MB". Backward then runs steps again. Results and gradients are the same.
        backend: "auto" takes the fastest way that is right, and warns once if that is the plain loop.
            "fused" runs generated kernels or raises `NotFusable`. "reference" is the plain loop.
            "triton" insists on the GPU kernels, which take CPU tensors too under Triton's interpreter.
    """
    is_plain = lengths is mask is starts is detach is context is memory is None and backend == "auto"
    if is_plain and (route := plain_route(cell, x, state, reverse, batch_first)):
        return as_given(route.call, run_route(route, backend))
    options = {"lengths": lengths, "mask": mask, "starts": starts, "detach": detach, "context": context}
    return scan_bound(bind_cell(cell), x, state, backend, memory, reverse=reverse, batch_first=batch_first, **options)


def scan_bound(
    bound: BoundCell, x: Any, state: Any, backend: str, memory: Any = None, shares: int = 1, **options: Any
) -> tuple[Any, Any]:
    """The call may use one of so many equal `shares` of its memory."""
    if is_recording():
        recorded = record_scan(bound, x, state, options | {"backend": backend, "memory": memory, "shares": shares})
        if recorded is not None:
            return recorded
    read_backend(backend)
    call = read_call_of(bound, x, state, memory, **options)
    call.memory_shares = shares
    return as_given(call, run(call, backend))


def as_given(call: Call, stepped: StepResult) -> tuple[Any, Any]:
    """The results, nested and laid out like the arguments."""
    outputs: list[Any] = stepped.outputs
    if call.packed:
        outputs = list(map(call.packed.as_given, outputs))
    elif call.layout.batch_first:
        outputs = [leaf.transpose(0, 1) for leaf in outputs]
    return trees.unflatten(stepped.structure, outputs), trees.unflatten(call.form.state, stepped.state)
