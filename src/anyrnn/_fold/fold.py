"""The public `fold`."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyrnn._batch.flags import read_event_flags
from anyrnn._cell.stock import is_stock
from anyrnn._core import trees
from anyrnn._core.errors import describe
from anyrnn._core.no_dynamo import no_dynamo
from anyrnn._core.specs import RowSpec
from anyrnn._fold.chunks import Model, Record, advance, encoded, require_chunk
from anyrnn._fold.passes import Folded, Forward, Replay
from anyrnn._fold.spool import Spool
from anyrnn._rerun.replayer import Replayer
from anyrnn._run.arguments import read_backend
from anyrnn._run.bound_cell import Cell, bind_cell, read_cell
from anyrnn._run.execute import require_outside_worker, run
from anyrnn._state.columns import Columns, take
from anyrnn._state.fit import fitted_columns, in_order, require_storable, require_zero_start
from anyrnn._state.index import as_given
from anyrnn._state.keys import into_rows, read_keys
from anyrnn._state.table import Table
from anyrnn._torch import in_forward_mode, in_transform
from anyrnn._watch.snapshot import ObjectSnapshot


class Result(NamedTuple):
    keys: Tensor | list[str]  # in the order that they first occur
    output: Any  # of each key's last event
    state: Any
    loss: Tensor | None


@no_dynamo
def fold(
    cell: Cell,
    events: Iterable[Mapping[str, Any]],
    *,
    encode: Callable[[Any], Any] | None = None,
    loss: Callable[[Any, Any], Tensor] | None = None,
    spool: str | os.PathLike[str] | None = None,
    backend: str = "auto",
) -> Result:
    """Runs a cell over a stream of keyed events, with the exact gradient of the whole stream in bounded RAM.

    >>> import torch, anyrnn
    >>> cell = torch.nn.GRUCell(4, 16)
    >>> events = ({"x": torch.randn(50, 4), "keys": torch.randint(8, (50, 3))} for _ in range(10))
    >>> result = anyrnn.fold(cell, events)
    >>> volume = anyrnn.to_dense(result.keys, result.output, (8, 8, 8))
    >>> volume.square().sum().backward()
    >>> volume.shape, cell.weight_hh.grad.shape
    (torch.Size([8, 8, 8, 16]), torch.Size([48, 16]))

    The gradient is that of the modules as they were at the call.

    Args:
        cell: As for `scan`.
        events: Any iterable, such as a DataLoader, of dicts with `x` `[N, ...]` and `keys`, optional `starts`,
            and anything else. Arrival order is time order. It is read once.
        encode: A module or function that is applied to each chunk's `x`.
        loss: A module or function that is called as `loss(y, chunk)`, and summed into `result.loss`.
        spool: The folder for what backward needs, which is removed with the graph. By default the temporary one.
        backend: As for `scan`.

    Returns:
        `keys`, and for each of them its last `output` and its `state`; and `loss`, or None.
    """
    return _fold(cell, events, encode, loss, spool, backend)


def _fold(cell: Cell, events: Any, encode: Any, loss: Any, folder: Any, backend: str) -> Result:
    _check_arguments(events, encode, loss, folder)
    model, backend = Model(read_cell(cell), encode, loss), read_backend(backend)
    whole = in_transform() or in_forward_mode() or any(weight.is_meta for weight in model.parameters())
    replayer = (
        Replayer(model, copy_weights=True) if torch.is_grad_enabled() and not whole and _may_learn(model) else None
    )
    spool = Spool(folder) if replayer else None
    try:
        forward = Whole(model, backend) if whole else Forward(model, backend, replayer, spool)
        for number, chunk in enumerate(events):
            require_chunk(chunk, number)
            if replayer and isinstance(forward, Forward) and not forward.table.size:
                replayer = _take_first(forward, replayer, model, chunk)
            else:
                forward.take(chunk)
            del chunk  # or two would be held while the next is made
        outputs, state = forward.outputs, forward.state
        if outputs is None or state is None:
            raise ValueError(
                "events must yield at least one chunk, but yielded none; an iterator can be read only once"
            )
        results, count = forward.results(), len(outputs.specs)
        if spool and not replayer:
            spool.close()
        if replayer and spool:
            if (weight := replayer.changed_weight()) is not None:
                raise RuntimeError(
                    f"a weight, {describe(weight)}, changed while fold was reading the events, so the result has no "
                    "gradient; step the optimizer after backward, and use no layer that writes to its weights"
                )
            replay = Replay(replayer, spool, state, count, backend)
            if forward.table.size:
                replay.finish()
            results = list(Folded.apply(replay, results, *replayer.sources))  # type: ignore[no-untyped-call]
    except BaseException:
        if spool:
            spool.close()
        raise
    return Result(
        as_given(forward.table.keys(forward.table.slots())),
        trees.unflatten(outputs.structure, results[:count]),
        trees.unflatten(state.structure, results[count:]),
        None if loss is None else results[-1],
    )


def _may_learn(model: Model) -> bool:
    """Only of torch's own cells is it known, before they run, that they read nothing but their parameters."""
    is_known = model.encode is None and model.loss is None and is_stock(bind_cell(model.cell).cell)
    return not is_known or any(weight.requires_grad for weight in model.parameters())


def _take_first(forward: Forward, replayer: Replayer, model: Model, chunk: Mapping[str, Any]) -> Replayer | None:
    """It shows what the model reads. None if nothing of that needs a gradient."""
    with replayer.learning():
        forward.take(chunk)
    replayer.choose_sources()
    if forward.table.size and not replayer.sources:
        forward.stop_spooling()
        return None
    if replayer.sources:
        require_outside_worker()
    if reason := ObjectSnapshot(model).irreversible:
        raise ValueError(f"fold cannot run the model again in backward, because {reason}")
    return replayer


def _check_arguments(events: Any, encode: Any, loss: Any, folder: Any) -> None:
    single = isinstance(events, (Mapping, Tensor, str)) or getattr(events, "ndim", None) == 0
    if single or not (isinstance(events, Iterable) or hasattr(events, "__getitem__")):
        raise TypeError(
            f"events must be an iterable of chunks, but is a {type(events).__name__}; put a single chunk in a list"
        )
    for name, part in (("encode", encode), ("loss", loss)):
        if part is not None and (not callable(part) or isinstance(part, type)):
            raise TypeError(f"{name} must be a module or a function, but is {part!r}")
    if folder is not None and not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"spool must be the path of a folder, but is {folder!r}")


class Whole:
    """Like `Forward`, except that the table and the columns hold no rows: those are in the graph."""

    def __init__(self, model: Model, backend: str) -> None:
        self._model, self._backend = model, backend
        self.table = Table()
        self.outputs: Columns | None = None
        self.state: Columns | None = None
        self._rows: list[Tensor] = []  # of the outputs, and then of the state
        self._losses: list[Tensor] = []

    def take(self, chunk: Mapping[str, Any]) -> None:
        model, table = self._model, self.table
        keys = read_keys(chunk["keys"])
        keys, layout = into_rows(keys, read_event_flags(chunk.get("starts"), "starts", keys.size))
        found = table.find(keys)
        stored = take(self._rows[len(self.outputs.specs) :], found[found >= 0]) if self.outputs else []
        record = Record(chunk, layout, found, stored, None)
        bound, inputs = bind_cell(model.cell), encoded(model, record)
        self.state = self.state or fitted_columns(bound, table, inputs, keys.size)
        assert self.state is not None
        require_zero_start(bound, table, inputs, found)
        last, loss = advance(model, bound, record, inputs, self.state, functools.partial(run, backend=self._backend))
        require_storable(last.state, self.state)
        self.outputs = self.outputs or Columns(last.structure, list(map(RowSpec.of, last.outputs)))
        outputs = in_order(trees.unflatten(last.structure, last.outputs), "the cell's output", keys.size, self.outputs)
        slots, changes = table.write(keys, found, Columns(trees.NOTHING, []), [])
        table.commit(changes)
        kinds, index = self.outputs.specs + self.state.specs, torch.from_numpy(slots)
        self._rows = [
            torch.cat([rows, kind.zeros(table.end - len(rows))]).index_copy(
                0, index.to(kind.device), new.to(kind.dtype)
            )
            for kind, rows, new in zip(kinds, self._rows or [kind.zeros(0) for kind in kinds], outputs + last.state)
        ]
        self._losses += [] if loss is None else [loss]

    def results(self) -> list[Tensor]:
        """The last outputs, the state, and the loss if there is one."""
        if self._model.loss is None:
            return self._rows
        losses = self._losses or [torch.zeros((), device=self._rows[-1].device)]
        return [*self._rows, torch.stack(losses).sum()]
