"""Runs a loop's body once, for all the steps of a span, on stand-ins for the tensors that enter a step.

Each such tensor has a *label*, and whoever runs the body provides the tensor for it. The same run thus serves to find
out what the body does, and as the cell of a scan.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyrnn._core.trees import mapped, tensors_in
from anyrnn._loops.collected import Growing, WrittenList
from anyrnn._loops.guess import Guess, Label, Loop
from anyrnn._loops.items import Column, Items, Unbound, every
from anyrnn._loops.places import Path, Place, PlaceId, Unreadable, leaves_of, parts_of, rebuilt
from anyrnn._loops.tracks import Access, Slot, Track, as_columns, plain, read_access, varies
from anyrnn._loops.varying import Span, Unfusable, Varying, Wrong, lifted, trials, varying
from anyrnn._torch import without_torch_function
from anyrnn._trace.recorder import is_users
from anyrnn._watch.record import QUERIES, memory_of

MAX_OPS = 2000
# A narrow slice of a buffer that the loop writes to is taken position by position, so that it can read earlier steps.
MAX_WINDOW = 32

Provide = Callable[[Label, Callable[[], Tensor]], Tensor]  # the function gives the first step's own tensor

_ASKS_AUTOGRAD = (Tensor.requires_grad.__get__, Tensor.grad_fn.__get__)  # type: ignore[attr-defined, union-attr]
_DIFFERENTIATES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_LITERALS = (torch.tensor, torch.as_tensor, torch.scalar_tensor, Tensor.new_tensor)
_FILLS = (torch.full, torch.full_like, Tensor.new_full)
_NEW = (Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full, Tensor.new_tensor)
_CATS = (torch.cat, torch.concat, torch.concatenate)
_PICKS = (Tensor.select, torch.select, Tensor.narrow, torch.narrow)
_CASTS = (Tensor.to, Tensor.type_as)
_PLAIN = (Tensor, nn.Parameter, int, float)
running = threading.local()


class Body(TorchFunctionMode):
    needs_eager = True

    def __init__(self, guess: Guess, span: Span, provide: Provide, is_outside: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.guess, self.span, self._provide, self._is_outside = guess, span, provide, is_outside
        span.has_plain_bools = guess.tests_identity
        self.slots: dict[int, Slot] = {}
        self.numbers: dict[Label, tuple[list[Any], torch.dtype]] = {}  # that have met a tensor
        self.entered: dict[PlaceId, Any] = {}  # what each place has been given
        self.given: dict[PlaceId, dict[Path, Any]] = {}  # the parts that those had
        self.lists = {at: WrittenList(self, *pair) for at, pair in guess.lists.items()}
        self.swaps: dict[int, Tensor] = {}  # what ops get in place of a tensor, by its id
        self.shapes: dict[int, Callable[[torch.Size], torch.Size]] = {}  # and what its shape is said to be
        self._earlier: list[tuple[Place, Any]] = []
        self.altered: dict[int, Tensor] = {}  # those of the guess that it has met
        self.asked: dict[int, Tensor] = {}  # by id, those whose shapes it has read
        self.windows: list[Tensor] = []  # copies that stand for views
        self.ops, self._writes = 0, 0
        self._unary: dict[int, tuple[Any, ...]] = {}  # by the id of its result, an op on one tensor
        self._arguments: Any = ()  # of the op that is running

    def run(self, loop: Loop) -> None:
        """The caller must `restore` the places, and set back whatever else the step has changed."""
        guess = self.guess
        self._earlier = [(place, place.get()) for place in [*guess.places.values(), *(p for p, _ in guess.list_places)]]
        for at, place in guess.places.items():
            self.entered[at] = Unreadable(place.name) if at in guess.unreadable else self._entering(at, place.get())
            self.given[at] = parts_of(self.entered[at])
            place.set(self.entered[at])
        for place, key in guess.list_places:
            place.set(self.lists[key])
        items = [loop.items and self._item(every(loop.items, first, loop.period)) for first in range(loop.period)]
        earlier = getattr(running, "body", None)
        running.body, trials.is_stopped = self, False
        try:
            with self:
                if any(map(loop.function, items)):
                    raise Unfusable("it ends at once")
            if trials.is_stopped:
                raise Unfusable("a size or an index changes from step to step, or it catches all exceptions")
        finally:
            running.body, self._arguments, self._unary = earlier, (), {}

    def restore(self) -> None:
        for place, value in self._earlier:
            place.set(value)
        for written in self.lists.values():
            del written.body  # or the two would keep each other, and their tensors, until the next collection

    def _entering(self, at: PlaceId, value: Any) -> Any:
        if at in self.guess.growing:
            growth, parts = self.guess.growing[at]
            return Growing(self.lists[id(parts)], growth, value)
        new: dict[Path, Any] = {}
        for path, leaf in leaves_of(value).items():
            if (label := ("place", at, path)) in self.guess.counters:
                new[path] = varying(self.guess.counters[label], self.span)
            elif isinstance(leaf, Tensor) and label not in self.guess.constants:
                new[path] = self._provide(label, lambda leaf=leaf: leaf)  # type: ignore[misc]
        return rebuilt(value, new, copies=True)

    def _item(self, items: Items) -> Any:
        if not isinstance(items, Column):
            return tuple(map(self._item, items))
        positions = list(items.positions[: self.span.steps + 1])
        if isinstance(items.source, np.ndarray):
            return lifted(items.source.__getitem__, Varying(positions, self.span))
        if type(items.source) is Unbound:
            return self.read(Track(items.source.tensor, items.source.axis), positions)
        if id(items.source) in self.lists:
            raise Unfusable("it changes the list that it goes through")
        return Varying(positions, self.span) if items.source is None else self.read(Track(items.source), positions)

    def slot(self, track: Track, positions: list[int], width: int | None = None) -> Slot:
        slot = Slot(track, positions[: self.span.steps + 1], width)
        for known in self.slots.values():
            if (known.track.key, known.width) == (track.key, width):
                steps = self.span.steps
                if known.positions[:steps] == positions[:steps]:
                    return known
        self.slots[len(self.slots)] = slot
        return slot

    def label_of(self, slot: Slot, path: Path) -> Label:
        return "slot", next(at for at, known in self.slots.items() if known is slot), path

    def read(self, track: Track, positions: list[int], width: int | None = None) -> Any:
        slot = self.slot(track, positions, width)
        if slot.value is not None or slot.is_written:
            return slot.value
        if track.is_tensor:
            slot.value = self._provide(self.label_of(slot, ()), lambda: slot.at(positions[0]))
            return slot.value
        first = track.source[positions[0]]
        is_written = any(track.source is written.source for written in self.lists.values())
        leaves = leaves_of(first) if is_written else as_columns(slot, self.span)
        for path, leaf in leaves.items():
            if isinstance(leaf, Tensor):
                leaves[path] = self._provide(self.label_of(slot, path), lambda leaf=leaf: leaf)  # type: ignore[misc]
            elif is_written:
                raise Unfusable("it reads back from a list what is not a tensor")
        slot.value = rebuilt(first, leaves, copies=True)
        slot.given = parts_of(slot.value)
        return slot.value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in QUERIES:
            return self._query(func, args, kwargs or {}, is_users(sys._getframe(1)))
        self.ops, self._arguments = self.ops + 1, (args, kwargs)
        if self.ops > MAX_OPS or func in _DIFFERENTIATES:
            raise Unfusable("it calls backward" if func in _DIFFERENTIATES else f"a step has over {MAX_OPS} ops")
        if self.ops in self.guess.views:
            return self.guess.views[self.ops]
        if func in _CATS and (grown := next((part for part in args[0] if type(part) is Growing), None)) is not None:
            with self:
                return grown.concatenated(*args, *(kwargs or {}).values())
        if func in _PICKS and any(map(varies, (*args, *(kwargs or {}).values()))):
            args = *args, *(kwargs[name] for name in ("dim", "index", "start", "length") if name in (kwargs or ()))
            kwargs = None
            trials.is_stopped = False  # torch has asked whether it is an index
            part = args[2] if len(args) == 3 else slice(args[2], args[2] + args[3])
            func, args = Tensor.__getitem__, (args[0], (*[slice(None)] * (args[1] % self._rank(args[0])), part))
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:
            index = args[1] if type(args[1]) is tuple else (args[1],)
            if any(map(varies, index)):
                return self._index(args[0], index, *args[2:])
            args = args[0], mapped(plain, args[1]), *args[2:]
        if func in _NEW or (func in _CASTS and len(args) == 2 and isinstance(args[1], Tensor)):
            # Only its kind counts. As a weight, its shape would too, which may be that of the whole sequence.
            with without_torch_function():
                device, dtype = args[func in _CASTS].device, args[func in _CASTS].dtype
            if func in _CASTS:
                return self._operand(args[0]).to(device, dtype, **kwargs or {})
            args = torch.empty((), dtype=dtype, device=device), *args[1:]
        if func in _LITERALS or func in _FILLS:
            made = self._from_numbers(func, args, kwargs or {})
            if made is not None:
                return made
        for value in args:  # most ops take plain tensors and numbers alone
            if type(value) not in _PLAIN or id(value) in self.swaps or id(value) in self.guess.altered:
                args = mapped(self._operand, args)
                break
        result = func(*args, **mapped(self._operand, kwargs)) if kwargs else func(*args)
        if type(result) is Tensor and args and type(args[0]) in _PLAIN[:2]:
            self._unary[id(result)] = self.ops, func, args, kwargs or {}, result
        return self.span.branch(result) if type(result) in (bool, int, float) else result

    def _take_outside(self, tensor: Tensor) -> Tensor | None:
        """Makes it ahead of the step, if it is a view of a tensor from outside."""
        if self._is_outside(tensor):
            return tensor
        if id(tensor) not in self._unary:
            return None
        op, func, (base, *others), kwargs, _ = self._unary[id(tensor)]
        if memory_of(base) != memory_of(tensor) or base is tensor or tensors_in((others, kwargs)):
            return None
        if (base := self._take_outside(base)) is not None:
            with without_torch_function(), torch.set_grad_enabled(tensor.requires_grad):
                self.guess.views[op] = func(base, *others, **kwargs)
        return self.guess.views.get(op)

    def _rank(self, tensor: Tensor) -> int:
        with without_torch_function():
            return tensor.dim()

    def _query(self, func: Any, args: Any, kwargs: dict[str, Any], by_user: bool) -> Any:
        if func in _ASKS_AUTOGRAD and by_user and torch.is_grad_enabled() and not self._is_outside(args[0]):
            raise Unfusable("it asks whether a tensor requires grad")
        if args and isinstance(args[0], Tensor):
            at, self.asked[id(args[0])] = id(args[0]), args[0]
            if at in self.shapes and func in (Tensor.shape.__get__, Tensor.size):  # type: ignore[attr-defined]
                shape, axes = self.shapes[at](args[0].shape), [*args[1:], *kwargs.values()]
                return shape[axes[0]] if axes else shape
            args = self.swaps.get(at, args[0]), *args[1:]
        return func(*map(plain, args), **kwargs)

    def _operand(self, value: Any) -> Any:
        if type(value) is Varying:
            return value.values[0] if value.is_constant else self._as_tensor(value)
        if not isinstance(value, Tensor):
            return value
        if (at := id(value)) in self.guess.altered and at not in self.altered:
            self.altered[at], self.swaps[at] = value, self._provide(("altered", at), lambda: value)
        return self.swaps.get(at, value)

    def _as_tensor(self, number: Varying) -> Tensor:
        """With no axes, which torch treats as it does a Python number."""
        kinds = set(map(type, number.values))
        dtype = torch.bool if kinds <= {bool, np.bool_} else torch.int64
        if any(issubclass(kind, (float, np.floating)) for kind in kinds):
            with without_torch_function():
                dtypes = {torch.get_default_dtype(), *(tensor.dtype for tensor in tensors_in(self._arguments))}
            dtypes.add((self._arguments[1] or {}).get("dtype", torch.float32))
            dtype = torch.float32 if dtypes.isdisjoint((torch.float64, torch.complex128)) else torch.float64
        label = "number", len(self.numbers)
        self.numbers[label] = number.values, dtype
        return self._provide(label, lambda: torch.tensor(number.values[0], dtype=dtype))

    def _from_numbers(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Torch would take the value of a tensor there."""
        data = args[-1] if args else None
        numbers = list(data) if func in _LITERALS and isinstance(data, (list, tuple)) else [data]
        if not any(map(varies, numbers)):
            return None
        first = mapped(lambda leaf: leaf.values[0] if type(leaf) is Varying else leaf, data)
        zeros = mapped(lambda leaf: type(leaf)(0), first)
        like = func(*mapped(self._operand, args[:-1]), zeros, **kwargs)
        parts = [torch.as_tensor(self._operand(number)).to(like.device, like.dtype) for number in numbers]
        result: Tensor = like + (torch.stack(parts) if isinstance(data, (list, tuple)) else parts[0])
        return result

    def _index(self, source: Tensor, index: Sequence[Any], *written: Any) -> Any:
        for at, entered in () if self._is_outside(source) else self.entered.items():
            if paths := [("place", at, path) for path, leaf in leaves_of(entered).items() if leaf is source]:
                self.guess.constants.update(paths)  # such as a buffer that the first step has made
                raise Wrong
        if not self._is_outside(source):
            if self._take_outside(source) is not None:
                raise Wrong
            raise Unfusable("it indexes by the step a tensor that changes, or that is made in the loop")
        with without_torch_function():
            access = read_access(source, index, self.span, id(source) not in self.guess.whole)
        if id(source) in self.guess.altered - self.guess.whole:
            others = [slot.track for slot in self.slots.values() if slot.track.source is source]
            if any(other.key != access.track.key and not other.is_apart_from(access.track) for other in others):
                self.guess.whole.add(id(source))
                raise Wrong
        access = access._replace(rest=mapped(self._operand, access.rest))
        track, positions, width, rest = access
        by_position = width == 1 or (width is not None and width <= MAX_WINDOW and id(source) in self.guess.altered)
        if written:
            return self._write(access, self._operand(written[0]), by_position)
        if width is None or not by_position:
            value = self.read(track, positions, width)
        elif width == 1:
            value = self.read(track, positions).unsqueeze(track.axis)
        else:
            parts = [self.read(track, [at + offset for at in positions]) for offset in range(width)]
            value = torch.stack(parts, track.axis)
            self.windows.append(value)
        return value[rest] if rest else value

    def _write(self, access: Access, value: Any, by_position: bool) -> None:
        track, positions, width, rest = access
        if id(track.source) not in self.guess.altered:
            self.guess.altered.add(id(track.source))
            raise Wrong
        offsets = range(width or 1) if by_position else range(1)
        slots = [self.slot(track, [at + k for at in positions], None if by_position else width) for k in offsets]
        self._writes += 1
        if self._writes not in self.guess.overwrites:
            with without_torch_function():
                shape = Slot(track, positions, width).at(positions[0]).shape
                self.guess.overwrites[self._writes] = isinstance(value, Tensor) and not rest and value.shape == shape
        if self.guess.overwrites[self._writes] and all(slot.value is None for slot in slots):
            whole = value.to(track.source.device, track.source.dtype).clone()
            for slot, part in zip(slots, whole.unbind(track.axis) if by_position else [whole]):
                slot.value = part.clone() if by_position else part
        elif len(slots) > 1:
            raise Unfusable("it writes to a part of a slice that spans several positions")
        else:
            whole = self.read(track, slots[0].positions, slots[0].width)
            (whole.unsqueeze(track.axis) if by_position else whole)[rest or ...] = value
        for slot in slots:
            slot.is_written = True
