"""A trace's mode above autograd: it follows the real step's record, and sees what never reaches the dispatcher."""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyrnn._cell.stock import advance
from anyrnn._compiler.graph import MIXES_ROWS
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._core.modes import autocast_dtype
from anyrnn._core.trees import Structure, mapped, tensors_in
from anyrnn._torch import decompositions, is_all_true
from anyrnn._trace.recorder import Recorder, is_users
from anyrnn._trace.respelled import RESPELLED, Inversion, Spelling
from anyrnn._watch.record import BRANCHING, QUERIES, Log, Recording


class Interceptor(Recording):
    _follows = True
    _UNSEEN = types.MappingProxyType(
        {
            Tensor.data.__set__: "assigning to .data",  # type: ignore[attr-defined]
            Tensor.register_hook: "register_hook",
            Tensor.retain_grad: "retain_grad",
            Tensor.numpy: ".numpy()",
            Tensor.__array__: "converting a tensor to NumPy",
            Tensor.__repr__: "printing a tensor",
            Tensor.__format__: "printing a tensor",
        }
    )

    _CHECKS_APART = types.MappingProxyType(
        {
            torch.linalg.solve: torch.linalg.solve_ex,
            torch.linalg.cholesky: torch.linalg.cholesky_ex,
            **dict.fromkeys((torch.linalg.inv, torch.inverse, Tensor.inverse), torch.linalg.inv_ex),
        }
    )

    _ATTENDS = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)
    _ASKS_AUTOGRAD = (Tensor.requires_grad.__get__, Tensor.grad_fn.__get__)  # type: ignore[attr-defined, union-attr]

    def __init__(
        self,
        recorder: Recorder,
        real: Log,
        stand_ins: Sequence[Tensor],
        admit: Callable[[Tensor], None],
        markers: dict[int, float],
        respells: bool,
    ) -> None:
        """`stand_ins` are for the real weights. `admit` raises unless a tensor that the step made unseen may be one."""
        super().__init__(swaps=dict(zip(map(id, real.weights), stand_ins)), answers=real.answers)
        self._respells, self.has_respelled = respells, False
        # By the id of what `all` or `any` has given over all rows: each row's own result.
        self._quantified: dict[int, tuple[Tensor, Node]] = {}
        self._respelled = _ANYWHERE if recorder.batch.device.type == "cpu" else _ANYWHERE | _ON_GPU
        self._recorder, self._real, self._admit = recorder, real, admit
        self._markers = markers
        self._offset = 0  # from a number's position here to that in the real record
        self.numbers: dict[int, Any] = {}  # by the latter
        self._unmet = dict(zip(map(id, stand_ins), stand_ins))
        for stand_in in stand_ins:
            self.code_of(stand_in)

    def _swapped(self, value: Any) -> Any:
        """A weight that each step makes anew, as from a NumPy array, is known by its turn."""
        value = super()._swapped(value)
        if isinstance(value, Tensor) and id(value) not in self._codes and self._unmet and not self._in_backward:
            self._admit(value)
            self._kept.append(value)
            value = self._swaps.setdefault(id(value), next(iter(self._unmet.values())))
        self._unmet.pop(id(value), None)
        return value

    def as_read(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [self._swapped(leaf) for leaf in results]

    def close(self, results: Sequence[Tensor], structure: Structure) -> list[Any]:
        return [node for node in super().close(results, structure) if node._forward_cls is not Inversion]

    def given_again(self, answer: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, given = self._recorder, tensors_in((args, kwargs))
        recorder.locate()
        nodes = [self._node_of(leaf) for leaf in given]
        if any(node.kind is not Kind.SHARED for node in nodes) or self._draws_for(nodes):
            graph = recorder.batch.graph
            if func not in BRANCHING or type(answer) is not bool or self._in_backward:
                raise recorder.refuse(func.__name__, "makes the step depend on the data")
            flag = graph.cast(nodes[0], torch.bool)
            recorder.batch.require(flag if answer else graph.pointwise("bitwise_not", flag))
        return super().given_again(answer, func, args, kwargs)

    def _node_of(self, tensor: Tensor) -> Node:
        if id(tensor) in self._quantified:
            return self._quantified[id(tensor)][1]
        return self._recorder.parts_of(tensor)[0].node

    def _draws_for(self, nodes: Sequence[Node]) -> bool:
        return any(node.op == "input" and node.params[0] == "noise" for node in ancestors(nodes))

    def _over_rows(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Where all rows agree, `all` and `any` over them are what they are for each. That serves only a branch."""
        recorder, graph = self._recorder, self._recorder.batch.graph
        is_known = [id(leaf) in self._quantified for leaf in tensors_in((args, kwargs))] if self._quantified else []
        if func in _QUANTIFIERS and len(args) == 1 and not kwargs and recorder.parts_of(args[0])[0].axis is not None:
            recorder.locate()
            node = graph.reduce_all(_QUANTIFIERS[func], graph.cast(self._node_of(args[0]), torch.bool))
        elif func in _LOGICAL and is_known and all(is_known) and len(is_known) == len(args):
            node = graph.pointwise(_LOGICAL[func], *map(self._node_of, args))
        elif any(is_known):
            recorder.locate()
            raise recorder.refuse("all or any", MIXES_ROWS)
        else:
            return None
        result = torch.zeros((), dtype=torch.bool, device=args[0].device)
        self._quantified[id(result)] = result, node
        return result

    def _respelled_in_loop(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Ahead of the loop, torch runs its own op on many steps at once."""
        batch, given = self._recorder.batch, tensors_in((args, kwargs))
        of_rows = [node for node in map(self._node_of, given) if node.kind is Kind.ROW]
        roles = {node.params[0] for node in ancestors(of_rows) if node.op == "input"}
        if not of_rows or "out" in kwargs or any(leaf.dtype is torch.float64 or leaf.is_complex() for leaf in given):
            return NotImplemented
        # An export has a better form of its own for a convolution.
        is_wanted = func not in (torch.conv1d, torch.conv2d) if batch.is_exported else "state" in roles
        if not is_wanted and not batch.is_one_row:
            return NotImplemented

        def row_size(tensor: Tensor) -> int:
            node = self._node_of(tensor)
            return node.size if node.kind is Kind.ROW else 0

        how = Spelling(row_size, lambda flags: batch.require(self._node_of(flags)), batch.is_one_row)
        self.has_respelled = True
        return RESPELLED[func](how, *args, **kwargs)

    def follow_backwards(self, nodes: Sequence[Any]) -> None:
        """The engine runs a custom backward without the modes that were entered here."""
        self._in_backward = True
        self.log.backwards.append((len(self.log.ops), len(self.log.numbers)))
        for node, (_, first_number) in zip(nodes, self._real.backwards):
            node.register_prehook(functools.partial(self._enter_backward, first_number))
            node.register_hook(lambda *_: self.__exit__(None, None, None))  # type: ignore[no-untyped-call]

    def _enter_backward(self, first_number: int, _: Any) -> None:
        self._offset = first_number - len(self.log.numbers)
        self.__enter__()  # type: ignore[no-untyped-call]

    def _saved_as(self, tensor: Tensor) -> int:
        return 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        frame = sys._getframe(1)
        if func in self._UNSEEN:
            self._recorder.locate()
            raise self._recorder.refuse(self._UNSEEN[func], "must run at every step")
        # The trace takes every float state to require grad. Inside a custom Function, where grad is off, that is safe.
        asks = func in self._ASKS_AUTOGRAD and is_users(frame)
        if asks and torch.is_grad_enabled() and self._recorder.is_per_row(args[0]):
            self._recorder.locate()
            raise self._recorder.refuse("asking whether a tensor requires grad", "may differ from step to step")
        if func in QUERIES:
            return func(*mapped(super()._swapped, args), **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], frame: types.FrameType) -> Any:
        count = len(self.log.numbers)
        result = super().note(func, args, kwargs, frame)
        self.numbers.update(enumerate(self.log.numbers[count:], count + self._offset))
        return result

    def _with_markers(self, first: int, arguments: Any) -> Any:
        counter = Recording()

        def marked(value: Any) -> Any:
            at = first + len(counter.log.numbers)
            counter.encode([] if isinstance(value, Tensor) else [value], [])
            return self._markers.get(at, value) if first + len(counter.log.numbers) == at + 1 else value

        return mapped(marked, arguments)

    def run(self, call: tuple[Any, ...], numbers: list[Any], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if numbers and self._markers:
            args, kwargs = self._with_markers(len(self.log.numbers) - len(numbers) + self._offset, (args, kwargs))
        if (result := self._over_rows(func, args, kwargs)) is not None:
            return result
        respells = self._respells and func in RESPELLED
        if respells and (result := self._respelled_in_loop(func, args, kwargs)) is not NotImplemented:
            return result
        if func in self._ATTENDS:  # its fused kernels are opaque
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs or {})
        if func in self._CHECKS_APART:  # a check of its own has no result, and would be lost
            return self._CHECKS_APART[func](*args, **kwargs or {}, check_errors=True)[0]
        if func is torch.lstm and func not in self._respelled:  # so is oneDNN's
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
                return func(*args, **kwargs or {})
        return self._respelled.get(func, func)(*args, **kwargs or {})


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = functional.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    product: Tensor = (halfway * input1.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """On fake tensors, torch leaves out the check of the range."""
    if num_classes < 0:
        return functional.one_hot(input)
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input.unsqueeze(-1), 1)


def _gated_cell(mode: str, x: Tensor, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = hx if mode == "LSTM" else [hx]
    if not x.is_cpu and (dtype := autocast_dtype(x.device)):
        state = [leaf.to(dtype) for leaf in state]
    following = advance(mode, x, state, w_ih, w_hh, b_ih, b_hh, None)
    return following if mode == "LSTM" else following[0]


def _layer(name: str, *args: Any) -> Any:
    op, packed = getattr(torch.ops.aten, name), isinstance(args[3], (list, tuple))
    y, *final = decompositions[op.data if packed else op.input](*args)
    given = args[1 + packed] if name == "lstm" else [args[1 + packed]]
    return y, *[leaf.reshape(like.shape) for leaf, like in zip(final, given)]  # an LSTM's may have an axis too many


# There, these are single opaque ops.
_ON_GPU = {
    torch.lstm_cell: functools.partial(_gated_cell, "LSTM"),
    torch.gru_cell: functools.partial(_gated_cell, "GRU"),
    **{getattr(torch, name): functools.partial(_layer, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
_ANYWHERE: dict[Any, Any] = {functional.one_hot: _one_hot, functional.bilinear: _bilinear, is_all_true: torch.all}
_QUANTIFIERS = {torch.all: "amin", Tensor.all: "amin", is_all_true: "amin", torch.any: "amax", Tensor.any: "amax"}
_LOGICAL = {
    **dict.fromkeys((Tensor.__invert__, Tensor.logical_not, torch.logical_not), "bitwise_not"),
    Tensor.__and__: "bitwise_and",
    Tensor.__or__: "bitwise_or",
}
