"""A torch mode that lowers each op to the IR as the cell runs on fake tensors."""

import contextlib
import os
import sys
import types
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from anyrnn._compiler.ir import HALVES, Kind, ancestors
from anyrnn._compiler.ops import POINTWISE
from anyrnn._core.errors import PACKAGE, TORCH, NotFusable, dtype_name
from anyrnn._core.trees import mapped
from anyrnn._torch import (
    CPU_KEY,
    FakeTensorMode,
    FunctionalTensor,
    current_autograd_node,
    decompositions,
    sequence_number,
    tree_leaves,
    tree_map_only,
    without_dispatch_modes,
)
from anyrnn._trace import torch_calls
from anyrnn._trace.complex import COMPLEX_RULES, Parts
from anyrnn._trace.complex import lower as lower_complex
from anyrnn._trace.rules import RANDOM, RULES, STRUCTURAL, NoKernel, Result
from anyrnn._trace.traced import Batch, Traced
from anyrnn._watch.guard import draws

MAX_LITERAL = 4096

_ROW_DTYPES = (torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_QUERIES = ("device", "layout", "size", "stride", "dim", "numel", "sym_size", "sym_stride", "sym_numel")
# Autograd also adds up the gradients of different rules, and a custom one need not have given a sum over rows.
_ADDS = ("add", "sub")
# Rules that hold for complex numbers. Other ops on those are left to torch.
_FOR_COMPLEX = (STRUCTURAL | {"sum"}) - {"_conj", "conj_physical", "full", "full_like", "new_full", "fill"}
# Rules that take half precision as it is: products, and ops that only pick.
_AS_THEY_ARE = ("mm", "addmm", "mv", "bmm", "embedding", "index", "index_select", "gather")
# torch's own kernels for these are far faster than their decompositions.
_SPATIAL = ("conv", "pool", "upsample", "im2col", "col2im", "_pad", "grid_sampler", "embedding", "unfold")


class Recorder(FakeTensorMode):  # type: ignore[misc]
    """As the fake mode it sits below autograd and functionalization: it sees backward, and no op in place."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch
        self.touched: set[int] = set()  # ids of the fake tensors that some op has read
        self.refusal: NotFusable | None = None  # kept in case the cell catches the exception
        self._traced: dict[int, tuple[Tensor, Traced | Parts]] = {}
        self._lines: dict[int, str] = {}  # by the sequence number of an autograd node
        self._outer: str | None = None  # the op being decomposed
        self._inside = False  # of a decomposition, which is left to torch as a whole or not at all
        self._in_backward = self._has_torch_on_rows = False
        # Each of torch's own backward rules is linear as a whole, whatever ops it is made of.
        self._in_torchs_backward = False
        self._faking = False  # the ops that torch runs to find a result's shape are not the cell's

    @property
    def avoid_device_init(self) -> bool:
        """Torch would pretend to have a GPU from now on, after which a forked process can run no backward."""
        return False

    def fake(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        self._faking = True
        try:
            with self:
                return func(*args, **kwargs)
        finally:
            self._faking = False

    def bind(self, fake: Tensor, traced: Traced | Parts) -> None:
        for part in traced if isinstance(traced, Parts) else [traced]:
            if part.node.kind is Kind.ROW and part.dtype not in _ROW_DTYPES + HALVES and not part.dtype.is_complex:
                raise NotFusable(f"computes in {dtype_name(fake.dtype)}")
            dtype = fake.dtype if part is traced else fake.dtype.to_real()
            assert (part.full_shape, part.dtype) == (fake.shape, dtype), (traced, fake)
        self._traced[id(fake)] = fake, traced

    def _found(self, fake: Tensor) -> Traced | Parts:
        if id(fake) not in self._traced:
            raise NotFusable("reads a tensor that it did not read on the real rows")
        self.touched.add(id(fake))
        return self._traced[id(fake)][1]

    def lookup(self, fake: Tensor) -> Traced:
        found = self._found(fake)
        return found.joined() if isinstance(found, Parts) else found

    def parts_of(self, tensor: Tensor) -> Sequence[Traced]:
        """One, or two if it is complex. The tensor is as the cell has it."""
        found = self._found(tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor)
        return found if isinstance(found, Parts) else [found]

    def is_per_row(self, tensor: Tensor) -> bool:
        if self.batch.is_one_row:
            return any(part.node.kind is Kind.ROW for part in self.parts_of(tensor))
        return any(size and size % self.batch.rows == 0 for size in tensor.shape)

    def refuse(self, what: str, why: object) -> NotFusable:
        self.refusal = self.refusal or NotFusable(f"{what} at {self.batch.graph.source} {why}")
        return self.refusal

    def locate(self) -> bool:
        """Notes the user's line for what comes next, and says whether that is part of backward."""
        node = current_autograd_node()
        line = users_line()
        if node is not None and node._sequence_nr() in self._lines:
            self.batch.graph.source = line or self._lines[node._sequence_nr()]
            return True
        self.batch.graph.source = line or self.batch.graph.source
        self._lines.setdefault(sequence_number() - 1, self.batch.graph.source)
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace == "prims" and name not in POINTWISE:  # their arguments differ from ATen's
            name = f"prims.{name}"
        if self._faking or name in _QUERIES:
            return super().__torch_dispatch__(func, types, args, kwargs or {})
        if self._outer is not None:
            return self._lower(func, name, args, kwargs or {})
        self._in_backward = self.locate()
        custom = isinstance(current_autograd_node(), torch.autograd.function.BackwardCFunction)
        self._in_torchs_backward = self._in_backward and not custom
        self._outer = name
        try:
            return self._lower(func, name, args, kwargs or {})
        except NotFusable as why:
            shown = (
                "reading a tensor's value (.item(), or a tensor in an `if`)" if name == "_local_scalar_dense" else name
            )
            raise self.refuse(f"{shown}{' in backward' if self._in_backward else ''}", why) from None
        finally:
            self._outer = None

    def _lower(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in ("lift_fresh", "lift_fresh_copy"):
            return self._literal(func, args[0])
        if name == "detach" and id(args[0]) not in self._traced:  # `Variable(weight)`, which makes another weight
            with without_dispatch_modes():
                return args[0].detach()
        _require_pure_and_static(func, name, args)
        # Rules are written for the overloads that reach a device, and not for the shorthands of those.
        if _is_shorthand(func):
            return self._decompose(func, args, kwargs)
        operands = [self._found(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        kinds = [operand.kind if isinstance(operand, Parts) else operand.node.kind for operand in operands]
        result = self.fake(func, *args, **kwargs)
        fakes = _tensors_of(result)
        out = Result(self.batch, tuple(fakes[0].shape), fakes[0].dtype, func._overloadname, _strides(fakes[0]))
        if func.namespace == "aten" and name in COMPLEX_RULES and _is_for_parts(operands, out):
            with contextlib.suppress(NoKernel):
                parts = mapped(lambda leaf: self._found(leaf) if isinstance(leaf, Tensor) else leaf, (args, kwargs))
                return self._bound(result, lower_complex(name, out, *parts))
        traced: tuple[Any, Any] = tree_map_only(Tensor, self.lookup, (args, kwargs))
        if kinds and name == "_to_copy" and fakes[0].device not in (args[0].device, self.batch.device):
            raise NotFusable("moves a tensor to another device")
        if "device" in kwargs:  # every value of the IR lies with the rows, even if the cell makes it on the host
            traced[1]["device"] = self.batch.device
        if draws(func, args, kwargs):
            if fakes[0].device != self.batch.device:
                raise NotFusable(f"draws on {fakes[0].device}; pass device= to draw where the rows are")
            return self._bound(result, self._draw(name, out, *traced))

        is_complex = any(leaf.is_complex() for leaf in tree_leaves((args, fakes)) if isinstance(leaf, Tensor))
        known = func.namespace in ("aten", "prims") and not (is_complex and name not in _FOR_COMPLEX)
        if torch_calls.is_on_weights(name, kinds) and not (known and name in STRUCTURAL):
            return self._bound(result, torch_calls.on_weights(self.batch, func, *traced, result))
        try:
            if known and name in RULES:
                return self._bound(result, _by_rule(name, out, traced, fakes))
            if not known or any(part in name for part in _SPATIAL):
                raise NoKernel
            if self._in_encoder(name, traced):
                with contextlib.suppress(NotFusable):
                    return self._on_rows(func, traced, result)
            return self._decompose(func, args, kwargs)
        except NotFusable as why:
            if Kind.SUMMED in kinds and Kind.ROW not in kinds and self._in_torchs_backward and name not in _ADDS:
                return self._bound(result, torch_calls.on_weights(self.batch, func, *traced, result, Kind.SUMMED))
            # A rule knows its op. A decomposition may only look as if it mixed the rows.
            final = known and name in RULES and not isinstance(why, NoKernel)
            if final or Kind.ROW not in kinds or self._inside:
                raise
            return self._on_rows(func, traced, result)

    def _on_rows(self, func: Any, traced: tuple[Any, Any], result: Any) -> Any:
        self._has_torch_on_rows = not self.batch.is_exported
        return self._bound(result, torch_calls.on_rows(self.batch, func, *traced, result, self._in_backward))

    def _bound(self, result: Any, lowered: Any) -> Any:
        is_one = isinstance(lowered, (Traced, Parts))
        for fake, value in zip(_tensors_of(result), [lowered] if is_one else lowered, strict=True):
            self.bind(fake, value)
        return result

    def _in_encoder(self, name: str, traced: Any) -> bool:
        """It follows an op that torch will run ahead of the loop, where one op is faster than its decomposition."""
        if not self._has_torch_on_rows or self._inside or self._in_backward is not torch_calls.is_derivative(name):
            return False
        operands = [leaf.node for leaf in tree_leaves(traced) if isinstance(leaf, Traced)][self._in_backward :]
        found = [node for node in ancestors(operands) if node.kind is Kind.ROW]
        state_free = all(node.params[0] in ("inputs", "noise") for node in found if node.op == "input")
        return state_free and any(node.op == "torch" for node in found)

    def _draw(self, name: str, out: Result, args: Any, kwargs: dict[str, Any]) -> Any:
        if name not in RANDOM or self._in_backward:
            raise NotFusable("draws random numbers in a way that only the loop can")
        if kwargs.pop("generator", None) is not None:
            raise NotFusable("draws random numbers from a generator of its own")
        return RANDOM[name](out, *args, **kwargs)

    def _decompose(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        shorthand, inside = _is_shorthand(func), self._inside
        self._inside = inside or not shorthand
        try:
            with self:
                decomposition = func.decompose if shorthand else decompositions.get(func)
                result = NotImplemented if decomposition is None else decomposition(*args, **kwargs)
        finally:
            self._inside = inside
        if result is NotImplemented:
            raise NoKernel
        return result

    def _literal(self, func: Any, real: Tensor) -> Any:
        """`torch.tensor(...)` inside the cell."""
        if id(real) in self._traced:
            return real
        if real.numel() > MAX_LITERAL:
            raise NotFusable("makes a large constant at every step; register it as a buffer")
        with without_dispatch_modes():
            values = real.tolist()
        fake = self.fake(func, real)
        if real.dim() == 0 and not real.is_complex():
            self.bind(fake, self.batch.full((), cast(float, values), real.dtype))
            return fake
        options = {"dtype": real.dtype, "device": self.batch.device}
        self.bind(fake, torch_calls.on_weights(self.batch, torch.tensor, (values,), options, fake)[0])
        return fake


def _is_for_parts(operands: Sequence[Traced | Parts], out: Result) -> bool:
    """Complex values that come from an op of torch's, such as an FFT, stay with torch."""
    if any(isinstance(operand, Parts) for operand in operands):
        return True
    if out.batch.is_exported and any(
        each.dtype.is_complex and each.node.kind is Kind.ROW for each in operands if isinstance(each, Traced)
    ):
        return True
    of_rows = [each for each in operands if isinstance(each, Traced) and each.node.kind is not Kind.SHARED]
    is_new = bool(of_rows) or out.batch.split(out.shape)[1] is not None
    return out.dtype.is_complex and is_new and not any(operand.dtype.is_complex for operand in of_rows)


def _by_rule(name: str, out: Result, traced: tuple[Any, Any], fakes: list[Tensor]) -> Any:
    """Torch does half-precision arithmetic in float32 and rounds the result. A factor of 0.999 would round to 1."""
    if out.dtype not in HALVES or name in STRUCTURAL or name in _AS_THEY_ARE:
        return RULES[name](out, *traced[0], **traced[1])
    args, kwargs = tree_map_only(Traced, lambda leaf: leaf.to(torch.float32) if leaf.dtype in HALVES else leaf, traced)
    wide = RULES[name](out._replace(dtype=torch.float32), *args, **kwargs)
    return [result.to(fake.dtype) for result, fake in zip([wide] if isinstance(wide, Traced) else wide, fakes)]


def _require_pure_and_static(func: Any, name: str, args: Sequence[Any]) -> None:
    if torch.Tag.data_dependent_output in func.tags:
        raise NotFusable("makes the step depend on the data")
    masks = name == "index" and any(index is not None and index.dtype is torch.bool for index in args[1])
    if masks or (torch.Tag.dynamic_output_shape in func.tags and name not in RULES and not _is_shorthand(func)):
        raise NotFusable("gives a result whose size depends on the data")
    # A value here has only its flat order, which is that of its memory only if it is contiguous.
    in_order = name == "as_strided" and args[0].is_contiguous() and not args[0].storage_offset()
    if func._schema.is_mutable or ("as_strided" in name and not in_order):
        raise NotFusable("has no kernel")


def _tensors_of(result: Any) -> list[Tensor]:
    fakes = [fake for fake in (result if isinstance(result, (tuple, list)) else [result]) if fake is not None]
    if not fakes or not all(isinstance(fake, Tensor) for fake in fakes):
        raise NotFusable("has no kernel")
    return fakes


def _strides(fake: Tensor) -> tuple[int, ...]:
    return fake.stride() if fake.layout is torch.strided else ()


def _is_shorthand(func: Any) -> bool:
    if (
        func.overloadpacket.__name__ == "_fused_rms_norm"
    ):  # it reaches a GPU, and its stand-in elsewhere writes in place
        return False
    return bool(func._can_decompose() and not func.has_kernel_for_dispatch_key(CPU_KEY))


_LAYERS = os.path.join(TORCH, "nn", "modules") + os.sep
_NOT_THE_USERS = (
    TORCH,
    *(os.path.join(PACKAGE, part, "") for part in ("_trace", "_watch", "_cell", "_core", "_graph", "_loops")),
)
# The frames that call the cell. Others of anyrnn's, such as modes, stand between the cell and its ops.
_CALLERS = tuple(
    os.path.join(PACKAGE, *path.split("/")) for path in ("_cell/step.py", "_cell/stock.py", "_trace/trace.py")
)


def is_users(frame: types.FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_NOT_THE_USERS)


def users_line() -> str | None:
    """The innermost frame of the cell that is not torch's or, for one of torch's own cells, its `forward`."""
    frame: types.FrameType | None = sys._getframe()
    layer = None
    while frame is not None:
        path = frame.f_code.co_filename
        if path in _CALLERS:
            break
        if is_users(frame):
            return f"{path}:{frame.f_lineno}"
        if path.startswith(_LAYERS) and frame.f_code.co_name == "forward":
            layer = layer or f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return layer
