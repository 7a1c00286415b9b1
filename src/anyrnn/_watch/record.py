"""Writes down what a step really does: its calls to torch, their Python arguments, and which tensor is which.

Whatever Python read to decide on them, from wherever, shows in the record. Tensors that the step reads without having
been given or made them are its *weights*. Numbers are listed apart from the ops, so that two records can differ in
their numbers alone.

Some calls cannot be traced, because their results depend on values. A record keeps their *answers*, for the trace to
be given. Where only weights decide, the answer holds for the whole call, and a tensor in it is a weight itself. Where
the data decide a *branch*, the kernel checks that every step goes the same way.

The step leaves tensors and generators as they were. A kind of call runs under a `WriteGuard` until it has been seen to
neither write nor draw, after which it costs a few microseconds.
"""

import contextlib
import enum
import functools
import math
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from anyrnn._cell.step import graph_of
from anyrnn._core.modes import autocast_state
from anyrnn._core.trees import Structure, mapped, tensors_in
from anyrnn._torch import (
    LightDispatchMode,
    OpOverload,
    autocast_in_graph,
    has_storage,
    pop_function_mode,
    push_function_mode,
    redispatch,
    sequence_number,
    set_grad_enabled,
    without_torch_function,
)
from anyrnn._watch.guard import Draws, WriteGuard, WriteRefused

MAX_HARMLESS = 1 << 14
MAX_ARRAY_BYTES = 1 << 16

# What they tell shows in the ops that follow.
QUERIES = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "requires_grad")]
    + [getattr(Tensor, name).__get__ for name in ("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "grad_fn")]
    + [getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__", "stride", "is_contiguous", "__hash__")]
    + [Tensor.is_floating_point, Tensor.is_complex, torch.is_floating_point, torch.is_complex, torch.numel]
    + [torch.device, torch.result_type, torch.promote_types, set_grad_enabled]
)
# These change a tensor without an op.
_ALTERING = frozenset(
    [getattr(Tensor, name).__set__ for name in ("data", "grad", "requires_grad")]
    + [getattr(Tensor, name) for name in ("requires_grad_", "detach_", "register_hook", "retain_grad")]
)
# A number among their arguments is a value, even if it is an integer, and never a size or an axis.
ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "rsub", "true_divide", "__rsub__", "__rdiv__", "add_", "sub_", "mul_", "div_"}
    | {"clamp", "clamp_min", "clamp_max", "lerp", "dropout", "leaky_relu"}
)
_SIZELESS = ARITHMETIC | {"layer_norm", "rms_norm", "group_norm", "batch_norm"}
_EQUALITY = frozenset([Tensor.__eq__, Tensor.__ne__])
_BACKWARDS = frozenset([Tensor.backward, torch.autograd.backward])
_PLAIN = (str, bytes, complex, range, types.EllipsisType, enum.Enum, np.dtype, type)
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme)  # type: ignore[assignment]

BRANCHING = frozenset([Tensor.__bool__, Tensor.item, Tensor.is_nonzero, torch.is_nonzero])

ITSELF = object()  # for a result that is the first argument, as from an op in place

Turn = tuple[Any, int]  # a function, and how often the step has called it before

_harmless: set[Any] = set()
_is_grad_enabled = torch.is_grad_enabled


class Key:
    """A long tuple that is hashed once."""

    __slots__ = ("_hash", "parts")

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Key and self.parts == other.parts


@dataclass(slots=True)
class Log:
    """Each op is its function, its place in the code, the grad mode, its arguments, and the dtype of its result."""

    ops: list[tuple[Any, ...]] = field(default_factory=list)
    numbers: list[Any] = field(default_factory=list)
    users: list[int] = field(default_factory=list)  # for each number, the position of its op
    weights: list[Tensor] = field(default_factory=list)
    # Where each part begins in `ops` and `numbers`, after the forward: the backward of each custom Function.
    backwards: list[tuple[int, int]] = field(default_factory=list)
    drawing: dict[int, str] = field(default_factory=dict)  # by the position of an op that drew: its name in ATen
    written: list[Tensor] = field(default_factory=list)  # what the step tried to change outside itself
    first_reading: int | None = None  # the op that first brought the data's values to Python, other than as a branch
    answers: dict[Turn, Any] = field(default_factory=dict)
    obstacle: str | None = None

    def does_the_same(self, other: "Log") -> bool:
        """Wherever in the code. A replay does not compare that."""
        ours, theirs = ([(op[0], *op[3:]) if callable(op[0]) else op for op in log.ops] for log in (self, other))
        return ours == theirs and self.numbers == other.numbers

    @property
    def forward_sizes(self) -> tuple[int, int]:
        return self.backwards[0] if self.backwards else (len(self.ops), len(self.numbers))


class Recording(TorchFunctionMode):
    is_trial = needs_eager = True
    _follows = False  # an earlier record

    def __init__(
        self,
        draws: Draws | None = None,
        swaps: dict[int, Tensor] | None = None,
        alike: bool = False,
        answers: dict[Turn, Any] | None = None,
    ) -> None:
        """`swaps` has what to read in place of a tensor, by its id. `alike` is as for `WriteGuard`.

        `answers` are those of an earlier record, to be given again.
        """
        super().__init__()
        self.log, self.draws = Log(), draws
        self._answers, self._reads_values = answers, False
        self._makers: list[int] = []  # for each tensor that an op has made, the position of that
        self._constant: dict[int, bool] = {}
        self.made: list[Tensor] = []  # kept, or their ids would be used again
        self.calls: list[tuple[Any, ...]] | None = None  # for a `Script`, if they are wanted
        self.idle_functions: list[int] = []  # for that too: those that no gradient reaches
        self._kept: list[Tensor] = []
        self._swaps, self._alike = swaps or {}, alike
        self._codes: dict[int, int] = {}  # by id: a position in `made`, or the complement of one among the weights
        self._has_functions = self._in_backward = False
        self._first_node: int = sequence_number()

    def give(self, tensors: Sequence[Tensor], maker: int = -1) -> None:
        """Declares the step's arguments, or the results of an op."""
        for tensor in tensors:
            self._codes[id(tensor)] = len(self.made)
            self.made.append(tensor)
            self._makers.append(maker)

    def has_made(self, tensor: Tensor) -> bool:
        return self._codes.get(id(tensor), -1) >= 0

    def release(self) -> None:
        """Lets go of the step's tensors, once it has ended."""
        self.made, self._kept, self._codes, self.calls = [], [], {}, None

    @property
    def writes_graph(self) -> bool:
        """Into a tensor outside the step."""
        return any(self._swaps.get(id(weight), weight).requires_grad for weight in self.log.written)

    def code_of(self, tensor: Tensor) -> int:
        code = self._codes.get(id(tensor))
        if code is None and self._in_backward:
            code = self._saved_as(tensor)
        if code is None:
            code = self._codes[id(tensor)] = ~len(self.log.weights)
            self.log.weights.append(tensor)
        return code

    def _saved_as(self, tensor: Tensor) -> int | None:
        """Autograd hands a saved output back as another object."""
        with without_torch_function():
            same = [at for at, made in enumerate(self.made) if made.dtype is tensor.dtype and made.is_set_to(tensor)]
        return same[-1] if same else None

    def encode(self, values: Any, into: list[Any]) -> None:
        codes, numbers = self._codes, self.log.numbers
        for value in values:
            code = codes.get(id(value))
            if code is not None:
                into.append(code)
                continue
            kind = type(value)
            if kind is int or (kind is float and math.isfinite(value) and (value or math.copysign(1, value) > 0)):
                numbers.append(value)
                into.append("#")
            elif value is None:
                into.append(None)
            elif isinstance(value, Tensor):
                into.append(self.code_of(value))
            elif isinstance(value, (tuple, list)):
                into.append("[" if kind is list else "(")
                self.encode(value, into)
                into.append(")")
            elif kind is slice:
                into.append(":")
                self.encode((value.start, value.stop, value.step), into)
            elif kind is bool or kind is float:  # True would equal 1, and NaN not itself
                into.append(repr(value))
            elif isinstance(value, np.generic):
                self.encode([value.item()], into)
            elif isinstance(value, _PLAIN):
                into.append((value,))
            elif isinstance(value, (int, float)):
                self.encode([int(value) if isinstance(value, int) else float(value)], into)
            elif kind is np.ndarray and value.nbytes <= MAX_ARRAY_BYTES:
                into.append((value.shape, value.dtype, value.tobytes()))
            elif kind is not torch.Generator:  # which the trace refuses
                taker = getattr(into[0], "__name__", "torch") if into else "torch"
                self.log.obstacle = f"it passes {taker} a {kind.__name__}, which cannot be compared between calls"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in QUERIES or (func in _EQUALITY and args[-1] is None):
            return func(*(mapped(self._swapped, args) if self._swaps else args), **kwargs or {})
        if type(func) is FunctionType and func in autocast_in_graph:  # it calls any mode that there is
            with without_torch_function():
                return func(*args)
        if type(func) is FunctionType and redispatch and _is_composed(func):
            push_function_mode(self)
            try:
                return redispatch(func, types, args, kwargs or {})
            finally:
                pop_function_mode()
        return self.note(func, args, kwargs or {}, sys._getframe(1))

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], frame: types.FrameType) -> Any:
        if self._swaps or self._follows:
            args, kwargs = mapped(self._swapped, (args, kwargs))
        log, grad = self.log, _is_grad_enabled()
        self._has_functions |= not grad or type(func) is OpOverload
        count = len(log.numbers)
        # A trace's tensors spell the one as the other.
        op: list[Any] = [
            Tensor.item if func is Tensor.__bool__ else func,
            frame.f_code.co_filename,
            frame.f_lineno,
            grad,
        ]
        self.encode(args, op)
        if kwargs:
            op += kwargs
            self.encode(kwargs.values(), op)
        call, numbers = tuple(op), log.numbers[count:]
        if self._answers and (turn := self._turn_of(op[0])) in self._answers:
            return self._answered(func, call, count, self.given_again(self._answers[turn], func, args, kwargs))
        self._reads_values = False
        result = self.run(call, numbers, func, args, kwargs)
        if self._answers is None and (self._reads_values or not isinstance(result, Tensor)):
            is_value = self._reads_values or (result is not None and not tensors_in(result))
            if is_value and all(map(self.is_constant, _codes_in(call))):
                return self._answered(func, call, count, result)
            if func in BRANCHING and type(result) is bool:
                self.calls = None  # a replay has no data to go by
                return self._answered(func, call, count, result)
        if self.calls is not None:
            noted = ITSELF if args and result is args[0] and func is not Tensor.contiguous else result
            self.calls.append(([func, *op[3:]], numbers, noted, len(self.made), autocast_state(), ()))
        if func is Tensor.contiguous:  # whether it gives its argument back depends on the sizes
            self._codes[id(result)] = op[4]
            self._kept.append(result)
            return result
        leaves = [result] if isinstance(result, Tensor) else tensors_in(result)
        self.give(leaves, len(log.ops))
        if not leaves and result is not None and log.first_reading is None:
            log.first_reading = len(log.ops)
        if numbers:
            # A float may decide a size, as a scale factor does.
            if leaves and float in map(type, numbers) and getattr(func, "__name__", "") not in _SIZELESS:
                log.numbers += leaves[0].shape
                call = (*call, "sized")
            log.users += [len(log.ops)] * (len(log.numbers) - count)
        log.ops.append((*call, leaves[0].dtype if leaves else None, len(leaves)))
        return result

    def _turn_of(self, func: Any) -> Turn:
        return func, sum(op[0] == func for op in self.log.ops)

    def given_again(self, answer: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return mapped(self._swapped, answer)

    def _answered(self, func: Any, call: tuple[Any, ...], first_number: int, answer: Any) -> Any:
        """The step gets copies, which it may write to."""
        log = self.log
        log.answers[self._turn_of(call[0])] = answer
        for weight in tensors_in(answer):
            self.code_of(weight)
        result = mapped(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, answer)
        if self.calls is not None:
            spelled = [func, *call[3:]], log.numbers[first_number:]
            self.calls.append((*spelled, result, len(self.made), autocast_state(), tensors_in(answer)))
        self.give(tensors_in(result), len(log.ops))
        del log.numbers[first_number:]  # all that follows from them is in the answer
        log.ops.append((*call, repr(answer) if type(answer) is bool else None, 0))
        return result

    def answers_follow_from(self) -> list[int]:
        """The positions of all weights that work on constants has read."""
        ops = [_codes_in(op[:-2]) for op in self.log.ops if callable(op[0])] if self.log.answers else []
        return sorted({~code for codes in ops if all(map(self.is_constant, codes)) for code in codes if code < 0})

    def is_constant(self, code: int) -> bool:
        """It follows from the weights alone. A write through a view goes unseen here, but not in the trace."""
        log = self.log
        for at in range(len(self._constant), code + 1):
            maker = self._makers[at]
            is_made = maker >= 0 and maker not in log.drawing
            self._constant[at] = is_made and all(
                each < 0 or self._constant[each] for each in _codes_in(log.ops[maker][:-2])
            )
        return code < 0 or self._constant[code]

    def _swapped(self, value: Any) -> Any:
        return self._swaps.get(id(value), value)

    def run(self, call: tuple[Any, ...], numbers: list[Any], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A probability of 0 or 1 draws nothing, which says nothing of others.
        kind = (call, *[number in (0, 1) for number in numbers]) if numbers else call
        if kind in _harmless:
            return func(*args, **kwargs)
        if func in _BACKWARDS:
            self.log.obstacle = "it calls backward itself"
            return None
        self.draws = self.draws or Draws()
        guard = WriteGuard(self._is_outside, self.draws, self._alike)
        while True:
            try:
                if func in _ALTERING and self._codes[id(args[0])] < 0:
                    raise WriteRefused(args[0])
                with guard:
                    result = func(*args, **kwargs)
                break
            except WriteRefused as refusal:
                args, kwargs = self._with_copies_of(refusal.args[0], args, kwargs)
        # An op such as `gru_cell` writes only to tensors of its own.
        writes = bool(guard.written) and not {*map(memory_of, guard.written)}.isdisjoint(
            map(memory_of, tensors_in((args, kwargs)))
        )
        if guard.drawn:
            self.log.drawing[len(self.log.ops)] = guard.drawn
        elif guard.reads_values:
            self._reads_values = not writes
        elif not writes and func not in _ALTERING:
            if len(_harmless) > MAX_HARMLESS:
                _harmless.clear()
            _harmless.add(kind)
        return result

    def _is_outside(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in map(memory_of, self.log.weights)

    def _with_copies_of(self, target: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        memory, copies = memory_of(target), list[Tensor]()
        self.log.written += [weight for weight in self.log.weights if memory_of(weight) == memory]

        def copied(value: Any) -> Any:
            if not isinstance(value, Tensor) or memory_of(value) != memory:
                return value
            copies.append(self._swaps.setdefault(id(value), value.clone()))
            return copies[-1]

        replaced = mapped(copied, (args, kwargs))
        if not copies:
            raise RuntimeError("an op writes to a tensor that is not among its arguments")
        self._kept += tensors_in((args, kwargs))
        self.give(copies)
        return replaced

    def close(self, results: Sequence[Tensor], structure: Structure) -> list[Any]:
        """Ends the forward, and gives its custom Functions in the order that they ran."""
        self.log.ops.append((structure, *map(self.code_of, results)))
        if not self._has_functions or not _is_grad_enabled():
            return []
        used = _functions_among(graph_of(results, _Earlier(self._first_node)))
        if self.calls is not None:
            self.idle_functions = [at for at, node in enumerate(self.functions()) if node not in used]
        return used

    def functions(self) -> list[Any]:
        """The custom Functions that the step has called."""
        return _functions_among({leaf.grad_fn for leaf in self.made})

    def add_backwards(self, nodes: Sequence[Any]) -> None:
        """Runs each custom backward by itself, which is cheaper than the engine, and calls no hook of a weight."""
        log, self._in_backward = self.log, True
        for node in nodes:
            log.backwards.append((len(log.ops), len(log.numbers)))
            if type(node).__name__ == "BackwardHookFunctionBackward":
                log.obstacle = "it calls a module with a backward hook, which must run at every step"
                return
            grads = [torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device) for meta in node._input_metadata]
            if self.calls is not None:
                self.calls.append((None, [], grads, len(self.made), (), ()))
            self.give(grads)
            with torch.no_grad(), self:
                given = node.apply(*grads)
            given = given if isinstance(given, tuple) else (given,)
            codes = [self.code_of(grad) if isinstance(grad, Tensor) else None for grad in given]
            log.ops.append((*codes, node.needs_input_grad, *self._sources_of(node)))

    def _sources_of(self, node: Any) -> list[int | None]:
        """`Function.apply` is no call to torch, so only the graph shows what it was given."""
        codes: list[int | None] = []
        for earlier, output in node.next_functions:
            if earlier is None or hasattr(earlier, "variable"):
                codes.append(earlier and self.code_of(earlier.variable))
                continue
            known = [leaf for leaf in (*self.made, *self.log.weights) if leaf.grad_fn is earlier]
            codes.append(next((self._codes[id(leaf)] for leaf in known if leaf.output_nr == output), None))
            if not known and earlier in _Earlier(self._first_node):
                self.log.obstacle = "it passes a custom Function a tensor from outside that no op reads"
        return codes


def _functions_among(nodes: set[Any]) -> list[Any]:
    return sorted((node for node in nodes if isinstance(node, BackwardCFunction)), key=lambda n: n._sequence_nr())


def _codes_in(call: tuple[Any, ...]) -> list[int]:
    return [part for part in call[4:] if type(part) is int]


class _Earlier:
    """The nodes of the graph that were made before a step."""

    def __init__(self, first: int) -> None:
        self._own = range(first, sequence_number())

    def __contains__(self, node: Any) -> bool:
        return node._sequence_nr() not in self._own


class Bridge(LightDispatchMode):
    """Shows a `Recording` the ops of TorchScript and C++ code, or else hides from it what lower modes do for them."""

    def __init__(self, shown: bool) -> None:
        self._shown = self.needs_eager = shown

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with contextlib.nullcontext() if self._shown else without_torch_function():
            return func(*args, **kwargs or {})


@contextlib.contextmanager
def bridged(shown: bool) -> Iterator[None]:
    with Bridge(shown), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        yield


@functools.lru_cache(maxsize=512)
def _is_composed(func: FunctionType) -> bool:
    """Methods of `Tensor` call their namesakes, and autograd's engine must run without the mode."""
    return not (func.__module__ or "torch._tensor").startswith(("torch._tensor", "torch.autograd", "torch._C"))


def memory_of(tensor: Tensor) -> int:
    with without_torch_function():
        tensor = torch.func.debug_unwrap(tensor)
        return int(tensor.untyped_storage()._cdata) if has_storage(tensor) else id(tensor)
