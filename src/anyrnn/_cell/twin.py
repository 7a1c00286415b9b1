"""A copy of a module that can run a stretch of its past again, with the same result and no effect on the original.

A *moment* is what a stretch depends on beside its arguments and the weights: the random generators, and the
numbers and tensors that the modules hold as attributes and may change as they run.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._cell.call import gradients, graph_of
from anyrnn._cell.replica import replicate
from anyrnn._cell.sandbox import get_draws, set_draws
from anyrnn._cell.watch import Watch
from anyrnn._errors import describe

# Torch changes some buffers, such as running means, and leaves no trace. One this small is copied regardless.
SMALL_BYTES = 64 << 10
# Relative. Without grad, torch takes other routes through some layers, which round differently.
TOLERANCE = 1e-3

_Place = tuple[int, str]  # the number of a submodule, and the name of its attribute or buffer


class Moment(NamedTuple):
    draws: list[Any]
    values: dict[_Place, Any]  # those that may differ from the twin's


class Twin:
    def __init__(self, module: nn.Module, copy_weights: bool) -> None:
        """Without `copy_weights`, the caller sees to it that the weights stay as they are."""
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
        self.sources = [tensor for tensor in self._originals if tensor.requires_grad]
        self._stand_ins = [self._own.get(id(tensor), tensor) for tensor in self.sources]
        self._outside = [(tensor, tensor.detach().clone()) for tensor in self._originals if id(tensor) not in self._own]
        self._known = {place: (value, _version(value)) for place, value in _values(module)}
        self._generators = [*watch.generators, torch.default_generator]
        self._generators += [torch.cuda.default_generators[index] for index in _gpus()]
        device = next((tensor.device.type for tensor in self._originals if not tensor.is_meta), "cpu")
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._assigned = False  # a run has put a new tensor on a module
        self._with_graph: set[_Place] | None = None  # where such a tensor has a graph, once that is known
        self._probes: dict[_Place, Tensor] = {}
        self._graph_checked = False

    def moment(self, module: nn.Module) -> Moment:
        """The present of the original, or of what `at` gave."""
        values = {}
        for place, value in _values(module):
            known, version = self._known.get(place, (self, 0))
            if not isinstance(value, Tensor):
                if value is not known:
                    values[place] = value
            elif not value.requires_grad:
                self._assigned |= module is self._module and value is not known
                untouched = (value is known and _version(value) == version) or value is self._own.get(id(known))
                if value.nbytes <= SMALL_BYTES or not untouched or (value is not known and _version(value)):
                    values[place] = value.detach().clone()
        return Moment(list(map(get_draws, self._generators)), values)

    def moment_bytes(self) -> int:
        tensors = [value for value, _ in self._known.values() if isinstance(value, Tensor) and not value.requires_grad]
        draws = list(map(get_draws, self._generators))
        return len(pickle.dumps(draws)) + sum(tensor.nbytes + 512 for tensor in tensors if tensor.nbytes <= SMALL_BYTES)

    def changed_weight(self) -> Tensor | None:
        """With `copy_weights`: one that no longer equals its copy."""
        pairs = zip(self.sources, self._stand_ins)
        return next((ours for ours, theirs in pairs if not _equal(ours, theirs)), None)

    @contextlib.contextmanager
    def at(self, moment: Moment, grad: bool = False, weights: list[Tensor] | None = None) -> Iterator[nn.Module]:
        """`weights` take the place of the sources. Where that is not possible, the list is changed to say so."""
        for tensor, copy in self._outside:
            if not _equal(tensor.detach(), copy):
                raise RuntimeError(
                    f"a global tensor that the model reads, {describe(tensor)}, has changed since the call, which "
                    "backward must run again; change it after backward, or make it an attribute of the module"
                )
        swaps = {}
        for position, (source, stand_in) in enumerate(zip(self.sources, self._stand_ins) if weights else ()):
            assert weights is not None
            if stand_in is source:
                weights[position] = source
            else:
                swaps[id(stand_in)] = stand_in.detach() + (weights[position] - weights[position].detach())
        replica = replicate(self._base, lambda tensor: swaps.get(id(tensor), tensor))
        modules, self._probes = list(replica.modules()), {}
        for place, value in moment.values.items():
            if isinstance(value, Tensor):
                value = value.clone()
                if grad and place in (self._with_graph or ()) and value.is_floating_point():
                    self._probes[place] = value.requires_grad_()
            module, name = modules[place[0]], place[1]
            (module._buffers if name in module._buffers else vars(module))[name] = value
        present = list(map(get_draws, self._generators))
        try:
            list(map(set_draws, self._generators, moment.draws))
            with torch.set_grad_enabled(grad), torch.autocast(*self._autocast, cache_enabled=False):
                yield replica
        finally:
            list(map(set_draws, self._generators, present))

    @property
    def needs_rehearsal(self) -> bool:
        return self._assigned and self._with_graph is None

    def rehearse(self, first: Moment, run: Callable[[nn.Module], object]) -> None:
        """Learns which attributes get a graph, by a run of the first stretch. Most modules need none."""
        if self.needs_rehearsal:
            with self.at(first, grad=True) as replica:
                run(replica)
            found = _values(replica)
            self._with_graph = {place for place, value in found if isinstance(value, Tensor) and value.grad_fn}

    def gradients(
        self, results: Sequence[Tensor], upstream: Sequence[Tensor | None], own: Sequence[Tensor]
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Of the sources, and of the caller's own tensors, for what has just been run inside `at`."""
        wanted = [*self._stand_ins, *own, *self._probes.values()]
        if not self._graph_checked:
            _require_no_other_leaves(results, wanted)
        grads = gradients(results, upstream, wanted)
        for (_, name), grad in zip(self._probes, grads[len(self._stand_ins) + len(own) :]):
            if grad is not None:
                raise RuntimeError(
                    f"the model keeps a tensor with a graph in its attribute {name} from one step to a later one, and "
                    "that gradient cannot be recomputed; carry it in the state, or compute it anew at each step"
                )
        self._graph_checked = True
        return grads[: len(self._stand_ins)], grads[len(self._stand_ins) :][: len(own)]


def require_repeated(found: Sequence[Tensor], expected: Sequence[Tensor], name: str) -> None:
    """The net under all that a moment cannot know of."""
    for ours, theirs in zip(found, expected):
        ours, theirs = (leaf.detach().to(torch.promote_types(leaf.dtype, torch.float32)) for leaf in (ours, theirs))
        scale = float(theirs.abs().nan_to_num(0, 0, 0).max()) if theirs.numel() else 0
        if not torch.allclose(ours, theirs.to(ours.dtype), rtol=0, atol=TOLERANCE * scale, equal_nan=True):
            raise RuntimeError(
                f"{name} gave another result when backward ran it again, so its gradient would be wrong; it must not "
                "depend on grad mode, or on anything that changes apart from its own attributes and random generators"
            )


def _values(module: nn.Module) -> Iterator[tuple[_Place, Any]]:
    for number, part in enumerate(module.modules()):
        if not isinstance(part, torch.jit.ScriptModule):
            for name, value in (*vars(part).items(), *part._buffers.items()):
                if value is None or isinstance(value, (int, float, str, Tensor)):
                    yield (number, name), value


def _version(value: Any) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _equal(left: Tensor, right: Tensor) -> bool:
    if left is right or left.is_meta or left.layout is not torch.strided:
        return True
    alike = (left.shape, left.dtype, left.device) == (right.shape, right.dtype, right.device)
    return alike and (torch.equal(left, right) or torch.allclose(left, right, 0, 0, equal_nan=True))


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def _require_no_other_leaves(results: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    known = set(map(id, wanted))
    for node in graph_of(results, {tensor.grad_fn for tensor in wanted}):
        leaf = getattr(node, "variable", None)
        if leaf is not None and id(leaf) not in known and leaf.is_leaf:
            raise RuntimeError(
                f"the model reads a tensor that requires grad, {describe(leaf)}, from a place where anyrnn cannot find "
                "it, so its gradient would be lost; make it a parameter of the module"
            )
