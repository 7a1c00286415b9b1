"""The public `freeze`."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn
from torch.jit import ScriptModule

from anyrnn._capture.environment import isolated
from anyrnn._cell.replica import replicate
from anyrnn._cell.watch import Watch
from anyrnn._subject import Sealed, read_cell, read_subject


def freeze(cell: nn.Module) -> nn.Module:
    """Returns a copy of the cell for inference: its weights are laid out once, and calls do not check it again.

    >>> import torch, anyrnn
    >>> rnn = anyrnn.Stateful(anyrnn.freeze(torch.nn.LSTMCell(4, 16)))
    >>> y = rnn.step(torch.randn(1, 4))
    >>> y.shape, y.requires_grad
    (torch.Size([1, 16]), False)

    The copy is in eval mode for good, and shows no parameters. After more training, freeze the cell again.
    """
    cell = read_cell(cell)
    return Frozen(cell.inner if isinstance(cell, Frozen) else cell)


freeze.__module__ = "anyrnn"  # the name that pickles use


class Frozen(Sealed):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        if any(map(nn.parameter.is_lazy, cell.parameters())):
            raise ValueError(f"{type(cell).__name__} has lazy parameters; run it once before you freeze it")
        with isolated(False):
            # Not a submodule: an optimizer or load_state_dict would change weights that are laid out already.
            vars(self)["inner"] = _private_copy(cell)
            ours, theirs = (Watch(read_subject(of).cell).tensors.values() for of in (self.inner, cell))
        # A tensor that cannot be copied, such as a global, may change, and is then read at every call.
        self._owns_weights = set(map(id, ours)).isdisjoint(map(id, theirs))
        self.training = False
        sizes = {name: value for name, value in vars(cell).items() if isinstance(value, (int, float, str))}
        vars(self).update(sizes | vars(self))
        if inspect.ismethod(initial_state := getattr(self.inner, "initial_state", None)):
            self.initial_state = initial_state
        self._seal()

    def _seal(self) -> None:
        with isolated(False):
            self.sealed = read_subject(self.inner, sealed=True) if self._owns_weights else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return self

    def extra_repr(self) -> str:
        return repr(self.inner)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.inner._apply(fn)
        self._seal()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze, (self.inner,)


def _private_copy(cell: nn.Module) -> nn.Module:
    """`replicate` reaches into closures and takes tensors that have a graph; `deepcopy` reaches all other objects."""
    copied: dict[int, Any] = {}

    def detached(tensor: Tensor) -> Tensor:
        clone = tensor.detach().clone()
        clone = nn.Parameter(clone, requires_grad=False) if isinstance(tensor, nn.Parameter) else clone
        copied[id(clone)] = clone
        return clone

    replica = copy.deepcopy(cell) if isinstance(cell, ScriptModule) else replicate(cell, detached)
    replica.eval()
    with contextlib.suppress(TypeError, RuntimeError):  # it holds something like a lock, which stays shared
        replica = copy.deepcopy(replica, copied)
    for weight in replica.parameters():
        weight.requires_grad_(False)
    return replica
