"""Each key's latest steps, from which a later call replays the gradient.

A log holds, for each step, copies of its inputs and of the state that it began from. A key's steps lie
together. A call writes its keys' steps anew at the log's end, which costs no more than replaying them, and
when the log is full the live steps move to a new one.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Flags, Integers, Restarts, ranges
from anyrnn._core import trees
from anyrnn._core.modes import outside_transforms
from anyrnn._core.specs import RowSpec
from anyrnn._state.columns import Columns, describe_rows, grown, is_convertible
from anyrnn._state.index import Change

# Of one key, under `history=None`.
MAX_STEPS = 100_000
MIN_LOG_STEPS = 256
NO_SLOTS = np.zeros(0, dtype=np.int64)


class Log(NamedTuple):
    inputs: Columns  # nested as `(x, context)`
    state: Columns
    offsets: Integers  # by slot
    capacity: int


class Kept(NamedTuple):
    """What a call will leave of each row's history."""

    old: Integers
    new: Integers
    from_initial: Flags


class History:
    def __init__(self) -> None:
        self.log: Log | None = None
        self.counts = np.zeros(0, dtype=np.int64)  # by slot
        # The key's oldest step, or its present state if it has none, began from the initial state.
        self.from_initial = np.zeros(0, dtype=np.bool_)
        self._end = 0
        # The slots that may have history, while that is a shorter list than all.
        self._recorded: list[Integers] | None = []
        self._recorded_count = 0

    @staticmethod
    def holding(inputs: Columns, state: Columns, counts: Integers, from_initial: Flags) -> "History":
        history = History()
        history.counts, history.from_initial, history._end = counts, from_initial, int(counts.sum())
        history.log = Log(inputs, state, counts.cumsum() - counts, history._end)
        history._recorded = None
        return history

    def reserve(self, capacity: int) -> None:
        if self.log is not None:
            self.log = self.log._replace(offsets=grown(self.log.offsets, capacity, 0))
        self.counts, self.from_initial = grown(self.counts, capacity, 0), grown(self.from_initial, capacity, False)

    def cut(self, slots: Integers | None) -> None:
        if slots is None:
            slots = (
                np.arange(len(self.counts)) if self._recorded is None else np.concatenate([NO_SLOTS, *self._recorded])
            )
            self._recorded, self._recorded_count = [], 0
        self.counts[slots], self.from_initial[slots] = 0, False

    def steps(self, slots: Integers) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs and states of all these keys' steps, key by key."""
        assert self.log is not None
        places = ranges(self.log.offsets[slots], self.counts[slots])
        return self.log.inputs.take(places), self.log.state.take(places)

    def replay(self, slots: Integers) -> tuple[list[Tensor], list[Tensor]]:
        """As `steps`, with only the state of each key's first."""
        assert self.log is not None
        offsets = self.log.offsets[slots]
        return self.log.inputs.take(ranges(offsets, self.counts[slots])), self.log.state.take(offsets)

    def admit(self, structure: trees.Structure, inputs: Sequence[Tensor]) -> None:
        """Raises if steps with these inputs cannot follow those in the log."""
        slots = tuple([RowSpec.of(leaf, 2) for leaf in inputs])
        if self.log is None or (self.log.inputs.renest(structure) and self.log.inputs.specs == slots):
            return
        if self.log.inputs.structure == structure and all(map(is_convertible, self.log.inputs.specs, slots)):
            self.log = self.log._replace(inputs=self.log.inputs.cast(slots, self.log.capacity))
            return
        if self.counts.any():
            earlier = describe_rows(self.log.inputs.structure, self.log.inputs.specs)
            raise ValueError(
                f"with history, (x, context) must stay {earlier} for each step, but is now "
                f"{describe_rows(structure, slots)}; pad or convert it, or call detach() first"
            )
        self.log = None

    @contextlib.contextmanager
    def admitting(self, structure: trees.Structure, inputs: Sequence[Tensor]) -> Iterator[None]:
        """For a replay alone. To admit may round the log, which a call that stores nothing must leave as it was."""
        log = self.log
        try:
            self.admit(structure, inputs)
            yield
        finally:
            self.log = log

    def plan(self, slots: Integers, restarts: Restarts, depth: int | None) -> Kept:
        """`slots` has -1 for a new key."""
        since_start, goes_on = restarts.steps_since, (slots >= 0) & ~restarts.starts
        total, from_initial = since_start.copy(), ~goes_on
        total[goes_on] += self.counts[slots[goes_on]]
        from_initial[goes_on] = self.from_initial[slots[goes_on]]
        if depth is None and total.max(initial=0) > MAX_STEPS:
            raise ValueError(
                f"history=None keeps at most {MAX_STEPS:,} steps of a key, and row {total.argmax()} of this call would "
                f"have {total.max():,}, all replayed at every call; pass starts=, call detach(), or set history=k"
            )
        kept = total if depth is None else np.minimum(total, min(depth, 1 << 62))
        new = np.minimum(since_start, kept)
        return Kept(kept - new, new, from_initial & (kept == total))

    def record(
        self,
        slots: Integers,
        kept: Kept,
        structure: trees.Structure,
        inputs: Sequence[Tensor],
        like: Columns,
        states: Sequence[Tensor],
    ) -> Change:
        """`inputs` and `states` are the new steps to keep, key by key. `like` is the table's state."""
        counts = kept.old + kept.new
        if self.log is None:
            columns = Columns(structure, list(map(RowSpec.of, inputs))), Columns(like.structure, like.specs)
            self.log, self._end = Log(*columns, np.zeros_like(self.counts), 0), 0
        if self._end + (added := int(counts.sum())) > self.log.capacity:
            self._move_to_new_log(added)
        log, end = self.log, self._end + added
        offsets = end - counts[::-1].cumsum()[::-1]
        if kept.old.any():
            old = ranges(log.offsets[slots] + self.counts[slots] - kept.old, kept.old)
            target = ranges(offsets, kept.old)
            for columns_kept in (log.inputs, log.state):
                columns_kept.put(target, columns_kept.take(old))
        target = ranges(offsets + kept.old, kept.new)
        log.inputs.put(target, inputs)
        log.state.put(target, states)

        self._recorded_count += len(slots) + 16
        if self._recorded is None or self._recorded_count > len(self.counts):
            self._recorded = None
        else:
            self._recorded.append(slots)

        def change() -> None:
            self._end = end
            log.offsets[slots], self.counts[slots], self.from_initial[slots] = offsets, counts, kept.from_initial

        return change

    @outside_transforms()
    def _move_to_new_log(self, added: int) -> None:
        assert self.log is not None
        live = np.flatnonzero(self.counts)
        counts, offsets = self.counts[live], np.zeros_like(self.counts)
        offsets[live], end = counts.cumsum() - counts, int(counts.sum())
        # The move looks at every slot, so it must be rare in proportion.
        capacity = max(end + end // 2 + 2 * added, len(self.counts) // 16, MIN_LOG_STEPS)
        moved = []
        for old in (self.log.inputs, self.log.state):
            moved.append(columns := Columns(old.structure, old.specs))
            columns.reserve(capacity)
            for source, target in zip(old.tensors, columns.tensors):
                places = torch.from_numpy(ranges(self.log.offsets[live], counts)).to(source.device)
                torch.index_select(source, 0, places, out=target[:end])
        self.log, self._end = Log(moved[0], moved[1], offsets, capacity), end

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        if (log := self.log) is not None:
            inputs, state = (columns.converted(convert, log.capacity) for columns in (log.inputs, log.state))
            self.log = log._replace(inputs=inputs, state=state)
