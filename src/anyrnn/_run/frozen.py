"""The public `freeze`."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor, nn
from torch.jit import ScriptModule

from anyrnn._cell.function import FunctionCell, name_of
from anyrnn._cell.replica import replicate
from anyrnn._core.modes import isolated
from anyrnn._run.bound_cell import Cell, FrozenBase, bind_cell, read_cell
from anyrnn._run.read_only import read_only_copy
from anyrnn._trace.frozen_guard import FrozenGuard

_REFUSAL = "a frozen cell cannot {}, because its weights are laid out once; change the original and freeze it again"


def freeze(cell: Cell) -> nn.Module:
    """Returns a copy of the cell for inference: its weights are laid out once, and calls do not watch it again.

    >>> import torch, anyrnn
    >>> rnn = anyrnn.Stateful(anyrnn.freeze(torch.nn.LSTMCell(4, 16)))
    >>> y = rnn.step(torch.randn(1, 4))
    >>> y.shape, y.requires_grad
    (torch.Size([1, 16]), False)

    The copy is in eval mode for good, and shows no parameters. Its weights are in `state_dict()` under the cell's own
    names. After more training, load the cell's `state_dict()` into it, or freeze the cell again.
    """
    module = read_cell(cell)
    return Frozen(module._inner if isinstance(module, Frozen) else module)


freeze.__module__ = "anyrnn"  # the name that pickles use


class Frozen(FrozenBase):
    _version = 2  # of its part of a `state_dict`, which in version 1 is empty

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        if any(map(nn.parameter.is_lazy, cell.parameters())):
            raise ValueError(f"{name_of(cell)} has lazy parameters; run it once before you freeze it")
        vars(self)["training"] = False
        sizes = {name: value for name, value in vars(cell).items() if isinstance(value, (int, float, str))}
        vars(self).update(sizes | vars(self))
        self._adopt(cell)

    def _adopt(self, cell: nn.Module) -> None:
        with isolated(False):
            inner, own = _private_copy(cell)
            bound = bind_cell(inner)
        bound.guard = FrozenGuard(bound.cell, [item for item in own if isinstance(item, Tensor)], set(map(id, own)))
        # Not a submodule: an optimizer would change weights that are laid out already.
        vars(self).update(_inner=inner, _bound=bound, _own=own)
        if inspect.ismethod(initial_state := getattr(inner, "initial_state", None)):
            vars(self)["initial_state"] = initial_state

    @contextlib.contextmanager
    def _changing(self) -> Iterator[nn.Module]:
        """On a copy, so that calls that are under way, and graphs that have been made, keep the weights they had."""
        with isolated(False):
            draft = _private_copy(self._inner)[0]
        yield draft
        self._adopt(draft)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """Tools may put marks of their own on any module, and restore its mode."""
        if "_inner" not in vars(self) or name.startswith("__"):
            super().__setattr__(name, value)
        elif name == "training":
            return
        elif name in vars(nn.Module()) or (name.startswith("_") and not hasattr(self._inner, name)):
            super().__setattr__(name, value)
        else:
            raise AttributeError(_REFUSAL.format(f"have its attribute {name} set"))

    def __delattr__(self, name: str) -> None:
        if hasattr(self._inner, name):
            raise AttributeError(_REFUSAL.format(f"have its attribute {name} deleted"))
        super().__delattr__(name)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError(_REFUSAL.format("take hooks, weights or submodules"))

    register_forward_hook = register_forward_pre_hook = register_full_backward_hook = _refuse
    register_full_backward_pre_hook = register_backward_hook = _refuse
    register_buffer = register_parameter = add_module = _refuse

    def extra_repr(self) -> str:
        return repr(self._inner)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._changing() as draft:
            draft._apply(fn)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, value in self._inner.state_dict().items():
            destination[prefix + name] = read_only_copy(value) if isinstance(value, Tensor) else value

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
        if not own and local_metadata.get("version") == 1:
            return
        try:
            with self._changing() as draft, isolated(False):
                assign = local_metadata.get("assign_to_params_buffers", False)
                missing, unexpected = draft.load_state_dict(own, strict=False, assign=assign)
        except RuntimeError as error:
            error_msgs.append(f"in the frozen cell {prefix.removesuffix('.')}: {error}")
            return
        missing_keys += [prefix + name for name in missing]
        unexpected_keys += [prefix + name for name in unexpected]

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze, (self._inner.function if isinstance(self._inner, FunctionCell) else self._inner,)


def _private_copy(cell: nn.Module) -> tuple[nn.Module, list[Any]]:
    """With the objects that it alone holds.

    `replicate` reaches into closures and takes tensors that have a graph; `deepcopy` reaches all other objects.
    """
    copied: dict[int, Any] = {}

    def detached(tensor: Tensor) -> Tensor:
        clone = tensor.detach().clone()
        clone = nn.Parameter(clone, requires_grad=False) if isinstance(tensor, nn.Parameter) else clone
        copied[id(clone)] = clone
        return clone

    replica = copy.deepcopy(cell) if isinstance(cell, ScriptModule) else replicate(cell, detached)
    replica.eval()
    own, memo = list(copied.values()), dict(copied)
    with contextlib.suppress(TypeError, RuntimeError):  # it holds something like a lock, which stays shared
        replica = copy.deepcopy(replica, memo)
        own = [item for number, item in memo.items() if number != id(memo)]
    for weight in replica.parameters():
        weight.requires_grad_(False)
    return replica, [*own, *replica.modules()]
