"""A torch mode that lowers each op to the IR as the cell runs on fake tensors."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from anyrnn._capture.frames import users_line
from anyrnn._capture.rules import RULES, STRUCTURAL, Result
from anyrnn._capture.traced import Batch, Traced
from anyrnn._compiler.ir import Argument, Kind, TorchCall
from anyrnn._compiler.ops import POINTWISE
from anyrnn._errors import NotFusable, dtype_name

MAX_LITERAL = 4096

_ROW_DTYPES = (torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_QUERIES = ("device", "layout", "size", "stride", "dim", "numel", "sym_size", "sym_stride", "sym_numel")
# Linear in whichever one argument is a sum over rows; they turn up in the gradients of derived weights.
_LINEAR_IN_ONE = ("mm", "mv", "bmm", "dot", "tril", "triu", "diagonal", "diag_embed", "flip")


class Recorder(FakeTensorMode):
    """As the fake mode it sits below autograd and functionalization: it sees backward, and no op in place."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch
        self.touched: set[int] = set()  # ids of the fake tensors that some op has read
        self.refusal: NotFusable | None = None  # kept in case the cell catches the exception
        self._traced: dict[int, tuple[Tensor, Traced]] = {}
        self._lines: dict[int, str] = {}  # by the sequence number of an autograd node
        self._outer: str | None = None  # the op being decomposed
        self._faking = False  # the ops that torch runs to find a result's shape are not the cell's

    def fake(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        self._faking = True
        try:
            with self:
                return func(*args, **kwargs)
        finally:
            self._faking = False

    def bind(self, fake: Tensor, traced: Traced) -> None:
        if traced.axis is not None and fake.dtype not in _ROW_DTYPES:
            raise NotFusable(f"computes in {dtype_name(fake.dtype)}")
        assert (traced.full_shape, traced.dtype) == (fake.shape, fake.dtype), (traced, fake)
        self._traced[id(fake)] = fake, traced

    def lookup(self, fake: Tensor) -> Traced:
        if id(fake) not in self._traced:
            raise NotFusable("uses a tensor from outside the cell; register it as a parameter or buffer")
        self.touched.add(id(fake))
        return self._traced[id(fake)][1]

    def is_per_row(self, tensor: Tensor) -> bool:
        return any(size and size % self.batch.rows == 0 for size in tensor.shape)

    def refuse(self, what: str, why: object) -> NotFusable:
        self.refusal = self.refusal or NotFusable(f"{what} at {self.batch.graph.source} {why}")
        return self.refusal

    def locate(self) -> bool:
        """Notes the user's line for what comes next, and says whether that is part of backward."""
        node = torch._C._current_autograd_node()
        line = users_line()
        if node is not None and node._sequence_nr() in self._lines:
            self.batch.graph.source = line or self._lines[node._sequence_nr()]
            return True
        self.batch.graph.source = line or self.batch.graph.source
        self._lines.setdefault(torch.autograd._get_sequence_nr() - 1, self.batch.graph.source)  # type: ignore[attr-defined]
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace == "prims" and name not in POINTWISE:  # their arguments differ from ATen's
            name = f"prims.{name}"
        if self._faking or name in _QUERIES:
            return super().__torch_dispatch__(func, types, args, kwargs or {})
        if self._outer is not None:
            return self._lower(func, name, args, kwargs or {})
        in_backward = self.locate()
        self._outer = name
        try:
            return self._lower(func, name, args, kwargs or {})
        except NotFusable as why:
            shown = (
                "reading a tensor's value (.item(), or a tensor in an `if`)" if name == "_local_scalar_dense" else name
            )
            raise self.refuse(f"{shown}{' in backward' if in_backward else ''}", why) from None
        finally:
            self._outer = None

    def _lower(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in ("lift_fresh", "lift_fresh_copy"):
            return self._literal(func, args[0])
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotFusable("draws random numbers")
        if torch.Tag.data_dependent_output in func.tags:
            raise NotFusable("makes the step depend on the data")
        if torch.Tag.dynamic_output_shape in func.tags:
            raise NotFusable("has no kernel")
        if func.namespace not in ("aten", "prims") or func._schema.is_mutable or "as_strided" in name:
            raise NotFusable("has no kernel")
        traced_args, traced_kwargs = tree_map_only(Tensor, self.lookup, (args, kwargs))
        operands = [leaf for leaf in tree_leaves((traced_args, traced_kwargs)) if isinstance(leaf, Traced)]
        kinds = [operand.node.kind for operand in operands]
        on_weights = Kind.ROW not in kinds and _may_go_to_torch(name, kinds)
        # Rules are written for the overloads that reach a device, and not for the shorthands of those.
        if _is_shorthand(func) or (not on_weights and name not in RULES):
            return self._decompose(func, args, kwargs)

        result = self.fake(func, *args, **kwargs)
        fakes = [result] if isinstance(result, Tensor) else result
        if not isinstance(fakes, (tuple, list)) or not all(isinstance(fake, Tensor | None) for fake in fakes):
            raise NotFusable("has no kernel")
        if operands and name == "_to_copy" and fakes[0].device != args[0].device:
            raise NotFusable("moves a tensor to another device")
        if on_weights and name not in STRUCTURAL:
            lowered = self._leave_to_torch(func, traced_args, traced_kwargs, result)
        else:
            out = Result(self.batch, tuple(fakes[0].shape), fakes[0].dtype, func._overloadname)
            lowered = RULES[name](out, *traced_args, **traced_kwargs)
        present = [fake for fake in fakes if fake is not None]
        for fake, traced in zip(present, [lowered] if isinstance(lowered, Traced) else lowered, strict=True):
            self.bind(fake, traced)
        return result

    def _decompose(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:
            decomposition = func.decompose if _is_shorthand(func) else decomposition_table.get(func)
            result = NotImplemented if decomposition is None else decomposition(*args, **kwargs)
        if result is NotImplemented:
            raise NotFusable("has no kernel")
        return result

    def _leave_to_torch(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Traced]:
        nodes = []

        def place(operand: Traced) -> Argument:
            nodes.append(operand.node)
            return Argument(len(nodes) - 1, operand.shape)

        args, kwargs = tree_map_only(Traced, place, (args, kwargs))
        lowered = []
        for position, fake in [(None, result)] if isinstance(result, Tensor) else enumerate(result):
            if fake is None:  # a gradient that was not asked for
                continue
            node = self.batch.graph.torch_call(TorchCall(func, args, kwargs, position), nodes, fake.shape, fake.dtype)
            lowered.append(Traced(self.batch, node, tuple(fake.shape), None))
        return lowered

    def _literal(self, func: Any, real: Tensor) -> Any:
        """`torch.tensor(...)` inside the cell."""
        if id(real) in self._traced:
            return real
        if real.numel() > MAX_LITERAL:
            raise NotFusable("makes a large constant at every step; register it as a buffer")
        with _disable_current_modes():
            values = real.tolist()
        fake = self.fake(func, real)
        if real.dim() == 0 and not real.is_complex():
            self.bind(fake, self.batch.full((), cast(float, values), real.dtype))
            return fake
        options = {"dtype": real.dtype, "device": real.device}
        self.bind(fake, self._leave_to_torch(torch.tensor, (values,), options, fake)[0])
        return fake


def _is_shorthand(func: Any) -> bool:
    return bool(func._can_decompose() and not func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU))


def _may_go_to_torch(name: str, kinds: list[Kind]) -> bool:
    """A sum over rows may pass only through an op that is linear in it, as each of torch's derivatives is."""
    if Kind.SUMMED not in kinds or name in _LINEAR_IN_ONE:
        return True
    return name.endswith(("_backward", "_backward_data")) and Kind.SUMMED not in kinds[1:]
