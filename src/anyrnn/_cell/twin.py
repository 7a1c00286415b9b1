"""A copy of a module that can run a stretch of its past again, with the same result and no effect on the original.

A *moment* is what a stretch depends on beside its arguments and the weights: the random generators, and the
numbers and tensors that the modules hold as attributes and may change as they run.
"""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from anyrnn._cell.call import gradients, graph_of
from anyrnn._cell.derived import is_caching, left_by_hooks, uncached
from anyrnn._cell.generator import devices_of
from anyrnn._cell.replica import replicate
from anyrnn._cell.sandbox import get_draws, set_draws
from anyrnn._cell.stowed import Stowed, stow
from anyrnn._cell.surroundings import Surroundings, same, without_gradient_hooks
from anyrnn._cell.watch import Watch
from anyrnn._errors import describe

SMALL_BYTES = 64 << 10

_NOTHING = torch.empty(0, 0, device="cpu")
_Place = tuple[int, str]  # the number of a submodule, and the name of its attribute or buffer


class Moment(NamedTuple):
    draws: list[Any]
    values: dict[_Place, Any]  # those that may differ from the twin's


class Twin:
    def __init__(self, module: nn.Module, copy_weights: bool) -> None:
        """Without `copy_weights`, the caller sees to it that the weights stay as they are."""
        _require_copyable(module)
        self._module = module
        self._own: dict[int, Tensor] = {}
        originals: dict[int, Tensor] = {}

        def stand_in(tensor: Tensor) -> Tensor:
            originals[id(tensor)] = tensor
            shared = not copy_weights and (tensor.requires_grad or isinstance(tensor, nn.Parameter))
            own = tensor.detach() if shared and not tensor.is_inference() else tensor.detach().clone()
            return self._own.setdefault(id(tensor), own.requires_grad_(tensor.requires_grad))

        self._base = replicate(module, stand_in)
        watch = Watch(module)
        originals.update({id(tensor): tensor for tensor in (*watch.tensors.values(), *module.parameters())})
        self._originals = list(originals.values())
        # All that a gradient can reach. What the twin cannot own, such as a global, stands for itself.
        stale = left_by_hooks(module)
        self.sources = [tensor for tensor in self._originals if tensor.requires_grad and id(tensor) not in stale]
        self._stand_ins = [self._own.get(id(tensor), tensor) for tensor in self.sources]
        fixed = {id(tensor) for tensor in self._originals if tensor.requires_grad or isinstance(tensor, nn.Parameter)}
        self._buffers = [own for key, own in self._own.items() if key not in fixed]
        self._surroundings = Surroundings(watch, Watch(self._base))
        self._held, self._unwatched = watch.tensors, watch.obstacle is not None
        self._known = dict(_values(module))
        devices = devices_of(self._originals)
        self._generators = [*watch.generators, *devices]
        kinds = {device.type for device in devices}
        self._autocasts = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self._with_graph: set[_Place] = set()  # where a run leaves a tensor that has a graph
        self._probes: dict[_Place, Tensor] = {}
        self._graph_checked = False

    @contextlib.contextmanager
    def _casting(self, as_then: bool) -> Iterator[None]:
        """Autocast is as it was when the twin was made, or else off."""
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self._autocasts:
                if as_then or enabled:
                    stack.enter_context(torch.autocast(kind, dtype, enabled and as_then, cache_enabled=False))
            yield

    def moment(self, module: nn.Module) -> Moment:
        """The present of the original, or of what `at` gave."""
        values = {}
        for place, value in _values(module):
            known = self._known.get(place, self)
            if not isinstance(value, Tensor):
                if value is not known:
                    values[place] = value
            elif not value.requires_grad and not same(value, self._own.get(id(known), _NOTHING)):
                values[place] = stow(value)
        return Moment(list(map(get_draws, self._generators)), values)

    def moment_bytes(self) -> int:
        """Counts the small buffers, such as running means, which are the ones that tend to change."""
        tensors = [value for value in self._known.values() if isinstance(value, Tensor) and not value.requires_grad]
        draws = list(map(get_draws, self._generators))
        return len(pickle.dumps(draws)) + sum(tensor.nbytes + 512 for tensor in tensors if tensor.nbytes <= SMALL_BYTES)

    def changed_weight(self) -> Tensor | None:
        """With `copy_weights`: one that no longer equals its copy."""
        pairs = zip(self.sources, self._stand_ins)
        return next((ours for ours, theirs in pairs if not same(ours, theirs)), None)

    @contextlib.contextmanager
    def at(self, moment: Moment, grad: bool = False, weights: list[Tensor] | None = None) -> Iterator[nn.Module]:
        """`weights` take the place of the sources. Where that is not possible, the list is changed to say so."""
        # A run may write to its buffers.
        swaps = {id(own): own.clone() for own in self._buffers}
        for position, (source, stand_in) in enumerate(zip(self.sources, self._stand_ins) if weights else ()):
            assert weights is not None
            if stand_in is source:
                weights[position] = source
            else:
                swaps[id(stand_in)] = stand_in.detach() + (weights[position] - weights[position].detach())
        replica = replicate(self._base, lambda tensor: swaps.get(id(tensor), tensor))
        modules, self._probes = list(replica.modules()), {}
        for place, value in moment.values.items():
            if isinstance(value, (Stowed, Tensor)):
                value = value.tensor() if isinstance(value, Stowed) else value.clone()
                if grad and place in self._with_graph and value.is_floating_point():
                    self._probes[place] = value.requires_grad_()
                    with torch.enable_grad():
                        value = value.clone()  # which may be changed in place
            module, name = modules[place[0]], place[1]
            (module._buffers if name in module._buffers else vars(module))[name] = value
        present = list(map(get_draws, self._generators))
        try:
            list(map(set_draws, self._generators, moment.draws))
            with (
                self._surroundings.as_they_were(),
                uncached(),
                torch.set_grad_enabled(grad),
                self._casting(True),
            ):
                yield replica
        finally:
            list(map(set_draws, self._generators, present))

    def rehearse(self, run_first: Callable[[], nn.Module]) -> None:
        """After forward: if that left new tensors on the module, finds out which would have had a graph.

        `run_first` runs the first stretch inside `at`, with grad, and gives the copy that it used.
        """
        held = set(map(id, self._held.values()))
        if all(id(tensor) in held for tensor in Watch(self._module).tensors.values()):
            return
        replica = run_first()
        self._with_graph = {place for place, value in _values(replica) if isinstance(value, Tensor) and value.grad_fn}
        for name, tensor in Watch(replica).tensors.items():
            # One that had a graph before is a weight that a hook computes, as under pruning.
            if tensor.grad_fn and not (name in self._held and self._held[name].grad_fn):
                warnings.warn(
                    "anyrnn runs forward without a graph under memory= and in fold, so the tensor that the model "
                    f"stores in {name} has no gradient. To train on it, return it as an output, or from fold's loss; "
                    "otherwise detach it.",
                    stacklevel=2,
                )
                return

    def gradients(
        self, results: Sequence[Tensor], upstream: Sequence[Tensor | None], own: Sequence[Tensor]
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Of the sources, and of the caller's own tensors, inside the `at` that made the results."""
        wanted = [*self._stand_ins, *own, *self._probes.values()]
        if self._unwatched or not self._graph_checked:
            _require_no_other_leaves(results, wanted)
        with without_gradient_hooks(self._stand_ins), torch.no_grad(), self._casting(False):
            grads = gradients(results, upstream, wanted)
        for (_, name), grad in zip(self._probes, grads[len(self._stand_ins) + len(own) :]):
            if grad is not None:
                raise RuntimeError(
                    f"the model keeps a tensor with a graph in its attribute {name} from one step to a later one, and "
                    "that gradient cannot be recomputed; carry it in the state, or compute it anew at each step"
                )
        self._graph_checked = True
        return grads[: len(self._stand_ins)], grads[len(self._stand_ins) :][: len(own)]


def _values(module: nn.Module) -> Iterator[tuple[_Place, Any]]:
    for number, part in enumerate(module.modules()):
        if not isinstance(part, torch.jit.ScriptModule):
            for name, value in (*vars(part).items(), *part._buffers.items()):
                if value is None or isinstance(value, (int, float, str, Tensor)):
                    yield (number, name), value


def _require_copyable(module: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ValueError("the model has lazy parameters, which cannot be copied for backward; run it once first")
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules()):
        raise TypeError(
            "fold and memory= run modules again during backward, which DistributedDataParallel does not allow; "
            "wrap the whole model and not a part of it, and call anyrnn in its forward"
        )
    if is_caching() and any(map(parametrize.is_parametrized, module.modules())):
        raise ValueError(
            "fold, and memory= on the reference loop, cannot run a parametrised model inside parametrize.cached(), "
            "whose weights would lose their graph; call them outside that block"
        )


def _require_no_other_leaves(results: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    known = set(map(id, wanted))
    for node in graph_of(results, {tensor.grad_fn for tensor in wanted}):
        leaf = getattr(node, "variable", None)
        if leaf is not None and id(leaf) not in known and leaf.is_leaf:
            raise RuntimeError(
                f"the model reads a tensor that requires grad, {describe(leaf)}, from a place where anyrnn cannot find "
                "it, so its gradient would be lost; make it a parameter of the module"
            )
