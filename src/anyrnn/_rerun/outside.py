"""What a module reads and writes that no copy of it can own: globals, a config, a dict of counters.

A second run sets these very objects back to an earlier step, and forward again afterwards.
"""

import contextlib
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._core.compare import is_close
from anyrnn._watch.holders import Holder, Kind
from anyrnn._watch.snapshot import ObjectSnapshot


class _Prefix(NamedTuple):
    """Of a list that has only grown, so that its states share one copy."""

    items: list[Any]
    length: int


class OutsideState:
    def __init__(self, snapshot: ObjectSnapshot, owned: Container[int]) -> None:
        """`owned` are the ids of the modules and tensors that the copy has its own of."""
        self._snapshot, self._owned = snapshot, owned
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}  # with their values at the call
        self._cell_states: list[dict[int, Any]] = [{}]  # by id: what differs from the call
        self._grown: dict[int, list[Any]] = {}
        self.changed: dict[int, Any] = {}  # by id: the objects that have differed at some step
        self.take_in()

    def take_in(self) -> None:
        """Whatever the snapshot has come to hold."""
        for tensor in self._snapshot.tensors:
            if id(tensor) not in self._owned and id(tensor) not in self._tensors and tensor.is_leaf:
                self._tensors[id(tensor)] = tensor, tensor.detach().clone()

    def holders(self) -> list[Holder]:
        return [
            holder
            for holder in self._snapshot.holders.values()
            if not (isinstance(holder.owner, nn.Module) and id(holder.owner) in self._owned)
        ]

    def cell_state(self) -> tuple[int, dict[int, Any]]:
        """A number for `as_at`, and the state of Python's generators, which is large enough to go to disk."""
        cell_state, draws = {}, {}
        for holder in self.holders():
            if holder.kind is Kind.GENERATOR:
                draws[id(holder.value)] = holder.present()
            elif self._snapshot.changed_keys(holder):
                cell_state[id(holder.value)] = self._kept(holder)
                self.changed[id(holder.value)] = holder.value
        for number, (tensor, copy) in self._tensors.items():
            if not tensor.requires_grad and not same(tensor, copy):
                cell_state[number] = tensor.detach().clone()
        if cell_state:
            self._cell_states.append(cell_state)
        return len(self._cell_states) - 1 if cell_state else 0, draws

    def _kept(self, holder: Holder) -> Any:
        contents = holder.present()
        if holder.kind is not Kind.SEQUENCE:
            return _with_copies(contents, holder.contents)
        items = self._grown.get(id(holder.value), [])
        if not all(map(operator.is_, items, contents)):
            items = []
        items += contents[len(items) :]
        self._grown[id(holder.value)] = items
        return _Prefix(items, len(contents))

    @contextlib.contextmanager
    def as_at(self, number: int, draws: dict[int, Any], prepare: Callable[[Holder, Any], Any]) -> Iterator[None]:
        """On exit they are as they are now. `prepare` may put other tensors into what a changed holder gets."""
        cell_state, snapshot = self._cell_states[number] | draws, self._snapshot
        with contextlib.ExitStack() as stack:
            for holder in self.holders():
                then = cell_state.get(id(holder.value), holder.contents)
                if id(holder.value) in self.changed:
                    then = (
                        then.items[: then.length] if isinstance(then, _Prefix) else _with_copies(then, holder.contents)
                    )
                    then = prepare(holder, then)
                present = holder.present()
                keys = [key for key in holder.changed(then) if snapshot.may_read(holder, key)]
                stack.callback(self._put_forward, holder, present, keys)
                if keys:
                    holder.put_back(then, keys)
            for key, (tensor, copy) in self._tensors.items():
                then = cell_state.get(key, copy)
                if key in cell_state or not same(tensor, then):
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = then.clone()
            yield

    def _put_forward(self, holder: Holder, present: Any, set_back: list[Any]) -> None:
        if keys := [*set_back, *self._snapshot.changed_keys(holder, present)]:
            holder.put_back(present, list(dict.fromkeys(keys)))


def _with_copies(contents: Any, first: Any) -> Any:
    """A tensor that a run has put into a dict may be changed in place by its later steps."""
    if type(contents) is not dict:
        return contents
    new = {key: item for key, item in contents.items() if isinstance(item, Tensor) and item is not first.get(key)}
    return contents | {key: item.detach().clone() for key, item in new.items()}


@contextlib.contextmanager
def without_gradient_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    """They will run once on the whole gradient, and must not also run on each part."""
    hooks = [(tensor._backward_hooks, dict(tensor._backward_hooks)) for tensor in tensors if tensor._backward_hooks]
    try:
        for live, _ in hooks:
            live.clear()
        yield
    finally:
        for live, kept in hooks:
            live.update(kept)


def same(left: Tensor, right: Tensor) -> bool:
    if left is right or left.is_meta or left.layout is not torch.strided:
        return True
    alike = (left.shape, left.dtype, left.device) == (right.shape, right.dtype, right.device)
    return alike and is_close(left, right)
