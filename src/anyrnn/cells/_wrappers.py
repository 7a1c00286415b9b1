"""Regularisers that wrap any cell, and leave it as it is."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from anyrnn._cell.step import StepSpec, is_pair
from anyrnn._core import trees
from anyrnn._core.errors import sketch
from anyrnn._watch.zeros import find_zero_state

# functional_call swaps weights in the module itself, so two threads at once could leave a masked one there.
_SWAPPING = threading.RLock()


def _read_probability(p: Any) -> float:
    if not isinstance(p, Real) or isinstance(p, bool):
        raise TypeError(f"p must be a number from 0 to 1, but is {p!r}")
    if not 0 <= float(p) <= 1:
        raise ValueError(f"p must be a probability from 0 to 1, but is {p}")
    return float(p)


def _each(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Maps the tensors of values that nest alike."""
    if isinstance(tree, dict):
        items = {key: _each(function, tree[key], *(other[key] for other in others)) for key in tree}
        return items if isinstance(tree, defaultdict) else type(tree)(items)
    if isinstance(tree, (tuple, list)):
        parts = [_each(function, *alike) for alike in zip(tree, *others)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    return function(tree, *others) if isinstance(tree, Tensor) else tree


def _alike(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return isinstance(new, dict) and old.keys() == new.keys() and all(_alike(old[key], new[key]) for key in old)
    if isinstance(old, (tuple, list)):
        return isinstance(new, (tuple, list)) and len(old) == len(new) and all(map(_alike, old, new))
    return isinstance(new, Tensor) and old.shape == new.shape if isinstance(old, Tensor) else new is None


class _Wrapper(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise TypeError(f"cell must be an nn.Module that takes one step, but is {cell!r}")
        if isinstance(cell, nn.RNNBase):
            raise TypeError(
                f"cell must take one step, but {type(cell).__name__} takes a sequence; "
                f"wrap a cell for each layer, such as nn.LSTMCell, in {type(self).__name__}"
            )
        self.cell, self.training = cell, cell.training

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "cell":
            self._adopt(value)

    def _adopt(self, cell: nn.Module) -> None:
        vars(self).pop("initial_state", None)
        # scan asks whether these exist, so the wrapper has only those that the cell has.
        if callable(start := getattr(cell, "initial_state", None)):
            vars(self)["initial_state"] = start
        vars(self).update({name: getattr(cell, name) for name in ("input_size", "hidden_size") if hasattr(cell, name)})
        self._has_initial_state = callable(start)

    def _start(self, x: Any) -> Any:
        """None if the cell has no `initial_state`."""
        cell: Any = self.cell
        leaves: list[Tensor] = []
        _each(leaves.append, x)
        return cell.initial_state(len(leaves[0])) if self._has_initial_state else None


class Zoneout(_Wrapper):
    """In training, each float of the state keeps its old value with probability `p`. In eval it takes the expectation.

    Krueger et al. 2017, "Zoneout: Regularizing RNNs by Randomly Preserving Hidden Activations".
    Integers and bools always advance. An output that is itself a tensor of the state is zoned out with it.
    """

    def __init__(self, cell: nn.Module, p: float) -> None:
        super().__init__(cell)
        self.p = p

    @property
    def p(self) -> float:
        return self._p

    @p.setter
    def p(self, p: float) -> None:
        self._p = _read_probability(p)

    def extra_repr(self) -> str:
        return f"p={self.p}"

    def forward(self, x: Any, state: Any = None, **context: Any) -> Any:
        if state is None and (state := self._start(x)) is None:
            state = zero_state(self.cell, x, context.get("context"))
        result = self.cell(x, _each(torch.clone, state), **context)  # the cell may write to its state
        if _alike(state, result):
            return _each(self._mix, result, state)
        if not (is_pair(result) and _alike(state, result[1])):
            raise ValueError(
                f"the cell must return its next state, or (output, next state), nested and shaped like state = "
                f"{sketch(state)}, but returned {sketch(result)}"
            )
        output, following = result
        zoned = _each(self._mix, following, state)
        swaps: dict[int, Tensor] = {}
        _each(lambda new, mixed: swaps.setdefault(id(new), mixed), following, zoned)
        return _each(lambda leaf: swaps.get(id(leaf), leaf), output), zoned

    def _mix(self, new: Tensor, old: Tensor) -> Tensor:
        if not new.is_floating_point() or self.p == 0:
            return new
        if self.training:
            return torch.where(new.new_empty(new.shape).bernoulli_(self.p).bool(), old, new)
        return self.p * old + (1 - self.p) * new


class _Draw(nn.Module):
    def __init__(self, shape: tuple[int, ...], p: float) -> None:
        super().__init__()
        self.shape, self.p = shape, p

    def forward(self, like: Tensor) -> Tensor:
        return nn.functional.dropout(like.new_ones(self.shape), self.p)


class _Mask(nn.Module):
    """`value` is a parametrization, so it is drawn at each reading, or once inside `parametrize.cached()`."""

    value: Tensor
    parametrizations: Any

    def __init__(self, weight: Tensor, p: float) -> None:
        super().__init__()
        like = weight.new_ones(())
        self.register_buffer("value", like)  # only its device and dtype count
        parametrize.register_parametrization(self, "value", _Draw(tuple(weight.shape), p), unsafe=True)
        self.parametrizations.value.register_buffer("original", like, persistent=False)

    @property
    def draw(self) -> Any:
        return self.parametrizations.value[0]


class DropConnect(_Wrapper):
    """In training, drops each element of some weights with probability `p`, and scales the rest by `1 / (1 - p)`.

    Wan et al. 2013, "Regularization of Neural Networks using DropConnect", on the recurrent weights as in Merity,
    Keskar and Socher 2018, "Regularizing and Optimizing LSTM Language Models". All rows share a mask. It is new at
    each step, or lasts for a whole `torch.nn.utils.parametrize.cached()` block, which is Merity's way and the fast one.

    `weights` are names from `cell.named_parameters()`; by default, those whose last part begins with `weight_hh`.
    """

    def __init__(self, cell: nn.Module, p: float, weights: str | Sequence[str] | None = None) -> None:
        super().__init__(cell)
        p, known = _read_probability(p), dict(cell.named_parameters())
        if weights is None:
            # A direction and a length, as weight_norm keeps them, are not the elements of a weight.
            recurrent = [name for name in known if name.rpartition(".")[2].startswith("weight_hh")]
            weights = [name for name in recurrent if not name.endswith(("_g", "_v"))]
        if not isinstance(weights, Sequence) or not all(isinstance(name, str) for name in weights):
            raise TypeError(f"weights must be a parameter's name or a list of names, but is a {type(weights).__name__}")
        self._names = (weights,) if isinstance(weights, str) else tuple(dict.fromkeys(weights))
        if not self._names or not known.keys() >= set(self._names):
            problem = f"has no {sorted(set(self._names) - known.keys())}" if self._names else "has no weight_hh"
            raise ValueError(
                f"weights must name the parameters to drop, but {type(cell).__name__} {problem}; "
                f"choose from {list(known)}"
            )
        if any(nn.parameter.is_lazy(known[name]) for name in self._names):
            raise ValueError(f"{type(cell).__name__} has lazy parameters; run it once before you wrap it")
        self._make_masks(p)

    @property
    def p(self) -> float:
        return float(self._masks[0].draw.p)

    @p.setter
    def p(self, p: float) -> None:
        for mask in self._masks:
            mask.draw.p = _read_probability(p)

    # Copies get new masks: torch refuses to pickle a parametrised module, and its deep copies share one cache entry.
    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        return state | {"_modules": self._modules | {"_masks": None}, "p": self.p}

    def __setstate__(self, state: dict[str, Any]) -> None:
        p = state.pop("p")
        nn.Module.__setstate__(self, state)
        self._make_masks(p)

    def _make_masks(self, p: float) -> None:
        weights = dict(self.cell.named_parameters())
        self._masks: Any = nn.ModuleList(_Mask(weights[name], p) for name in self._names).train(self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}, weights={list(self._names)}"

    def forward(self, x: Any, state: Any = None, **context: Any) -> Any:
        state = self._start(x) if state is None else state
        if not self.training:
            return self.cell(x, state, **context)
        with _SWAPPING:
            weights = dict(self.cell.named_parameters())
            dropped = {name: weights[name] * mask.value for name, mask in zip(self._names, self._masks)}
            return torch.func.functional_call(self.cell, dropped, (x, state), context)


def zero_state(cell: nn.Module, x: Any, context: Any) -> Any:
    (steps, x_structure), (constants, context_structure) = trees.flatten(x, "x"), trees.flatten(context, "context")
    form = StepSpec(x_structure, context_structure, trees.NOTHING)
    found = find_zero_state(cell, form, steps + constants)
    return trees.unflatten(found.structure, [spec.zeros(len(steps[0])) for spec in found.specs])
