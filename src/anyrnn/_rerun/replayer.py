"""A copy of a module that can run a stretch of its past again, with the same result and no effect on the original.

A `CellState` is what a stretch depends on beside its arguments and the weights: the random generators, what the
modules hold as attributes, and their `OutsideState`.
"""

import contextlib
import copy
import gc
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from anyrnn._cell.replica import Swapping, replicate
from anyrnn._cell.step import gradients, graph_of
from anyrnn._core.errors import describe
from anyrnn._core.generators import devices_of, from_bytes, get_draws, set_draws, to_bytes
from anyrnn._rerun.outside import OutsideState, same, without_gradient_hooks
from anyrnn._rerun.stored import Place, lost_gradient, places_of, refusing, stored_tensors, with_floats
from anyrnn._torch import is_caching, uncached
from anyrnn._watch.derived import left_by_hooks
from anyrnn._watch.holders import Holder
from anyrnn._watch.snapshot import ATOMS, MODULE_INTERNALS, ObjectSnapshot

SMALL_BYTES = 64 << 10

_NOTHING = torch.empty(0, 0, device="cpu")


class CellState(NamedTuple):
    draws: dict[Any, bytes]  # of torch's generators
    values: dict[Place, Any]  # the modules' attributes that may differ from the replayer's
    outside: tuple[int, dict[int, Any]]


class _Kept(NamedTuple):
    """An attribute that stays in memory, since it may not go to disk."""

    position: int


class Replayer:
    def __init__(self, module: nn.Module, copy_weights: bool) -> None:
        """Without `copy_weights`, the caller sees to it that the weights stay as they are."""
        _require_copyable(module)
        self._module, self._snapshot = module, ObjectSnapshot(module, whole=True)
        self._known = dict(_values(module))
        named = set(map(id, self._snapshot.tensors))
        # A large tensor that the step does not name may be a parent model's data.
        attributes = {
            id(value)
            for value in self._known.values()
            if isinstance(value, Tensor) and (id(value) in named or value.numel() <= SMALL_BYTES)
        }
        self._own: dict[int, Tensor] = {}
        self._originals: list[Tensor] = []
        self._buffers: list[Tensor] = []

        def stand_in(tensor: Tensor) -> Tensor:
            is_weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
            if not is_weight and id(tensor) not in attributes:
                return tensor
            shared = is_weight and not copy_weights and not tensor.is_inference()
            own = self._own[id(tensor)] = tensor.detach() if shared else tensor.detach().clone()
            self._originals.append(tensor)
            self._buffers += [] if is_weight else [own]
            return own.requires_grad_(tensor.requires_grad)

        self._copies: dict[int, Any] = {}
        self._base = replicate(module, stand_in, self._copies)
        modules = {number for number, part in self._copies.items() if isinstance(part, nn.Module)}
        self._outside = OutsideState(self._snapshot, modules | self._own.keys())
        self._devices = devices_of([*self._originals, *self._snapshot.tensors])
        self._generators: dict[Any, tuple[Any, bytes]] = {}  # with their state at the call
        self._caches: dict[Any, int] = {}  # of `functools`, with their misses at the call
        self._take_in()
        kinds = {device.type for device in self._devices}
        self._autocasts = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self.sources: list[Tensor] = []  # all that a gradient can reach
        self._stand_ins: list[Tensor] = []
        self._objects: list[Any] = []
        self._replaced: set[Place] = set()
        self._with_graph: set[Place] | None = None  # where a run leaves a tensor that has a graph, if it leaves any
        self._probes: dict[Place, list[Tensor]] = {}
        self._running = self._base

    def _take_in(self) -> None:
        self._outside.take_in()
        for cache in self._snapshot.caches:
            self._caches.setdefault(cache, cache.cache_info().misses)
        generators: list[Any] = [*self._devices, *self._snapshot.generators]
        for generator in generators:
            key = generator if isinstance(generator, torch.device) else id(generator)
            self._generators.setdefault(key, (generator, get_draws(generator)))

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Around a first run of the module, which shows what else it reads."""
        self._snapshot.on_growth = self._take_in
        try:
            with self._snapshot.learning():
                self._take_in()
                yield
        finally:
            self._snapshot.on_growth = None

    @property
    def has_hooks(self) -> bool:
        return bool(self._snapshot.hooked)

    def choose_sources(self, read: Sequence[Tensor] | None = None) -> None:
        """A tensor with a graph counts only if it is `read`, or else named and not replaced: that may be freed."""
        named = [*self._snapshot.tensors, *(read or ())]
        if read is None:
            still_named = set(map(id, ObjectSnapshot(self._module, whole=True).tensors))
            read = [tensor for tensor in named if id(tensor) in still_named]
        found = [tensor for tensor in (*self._originals, *named, *self._module.parameters()) if tensor.is_leaf]
        stale = left_by_hooks(self._module)
        unique = {id(tensor): tensor for tensor in (*found, *read) if tensor.requires_grad and id(tensor) not in stale}
        self.sources = list(unique.values())
        # A leaf that the replayer cannot own, such as a global, stands for itself.
        for tensor in self.sources:
            if id(tensor) not in self._own and not tensor.is_leaf:
                self._own[id(tensor)] = tensor.detach().requires_grad_()
        self._stand_ins = [self._own.get(id(tensor), tensor) for tensor in self.sources]

    @contextlib.contextmanager
    def _casting(self, as_then: bool) -> Iterator[None]:
        """Autocast is as it was when the replayer was made, or else off."""
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self._autocasts:
                if as_then or enabled:
                    stack.enter_context(torch.autocast(kind, dtype, enabled and as_then, cache_enabled=False))
            yield

    def cell_state(self, module: nn.Module) -> CellState:
        """The present of the original, or of what `at` gave."""
        if len(list(module.modules())) > len(list(self._base.modules())):
            raise ValueError(
                "the model builds a submodule as it runs, so it cannot be copied for backward; run it once first"
            )
        values: dict[Place, Any] = {}
        for place, value in _values(module):
            known = self._known.get(place, self)
            if isinstance(value, Tensor):
                is_shared = value is known and id(known) not in self._own
                if not (value.requires_grad or is_shared or same(value, self._own.get(id(known), _NOTHING))):
                    values[place] = keep_as_bytes(value)
            elif type(value) in ATOMS:
                values |= {} if value is known else {place: value}
            elif value is not known and (module is self._module or place in self._replaced):
                self._objects.append(_shallow_copy(value))
                self._replaced.add(place)
                values[place] = _Kept(len(self._objects) - 1)
        return CellState(self._draws(), values, self._outside.cell_state())

    def _draws(self) -> dict[Any, bytes]:
        return {key: get_draws(generator) for key, (generator, _) in self._generators.items()}

    def cell_state_bytes(self) -> int:
        """Counts the small buffers, such as running means, which are the ones that tend to change."""
        tensors = [value for value in self._known.values() if isinstance(value, Tensor) and not value.requires_grad]
        draws = len(pickle.dumps((self._draws(), self._outside.cell_state())))
        return draws + sum(tensor.nbytes + 512 for tensor in tensors if tensor.nbytes <= SMALL_BYTES)

    def changed_weight(self) -> Tensor | None:
        """With `copy_weights`: one that no longer equals its copy."""
        pairs = zip(self.sources, self._stand_ins)
        return next((ours for ours, theirs in pairs if not same(ours, theirs)), None)

    @contextlib.contextmanager
    def at(self, cell_state: CellState, grad: bool = False, weights: list[Tensor] | None = None) -> Iterator[nn.Module]:
        """`weights` take the place of the sources. Where that is not possible, the list is changed to say so."""
        # A run may write to its buffers.
        swaps = {id(own): own.clone() for own in self._buffers}
        for position, (source, stand_in) in enumerate(zip(self.sources, self._stand_ins) if weights else ()):
            assert weights is not None
            if stand_in is source:
                weights[position] = source
            else:
                swaps[id(stand_in)] = stand_in.detach() + (weights[position] - weights[position].detach())
        # What forward has changed is set back in itself, and so is not the replayer's own.
        changed = self._outside.changed
        copies = {id(self._copies[key]): value for key, value in changed.items() if key in self._copies}
        self._running = replica = replicate(self._base, lambda tensor: swaps.get(id(tensor), tensor), dict(copies))
        modules, self._probes = list(replica.modules()), {}
        for place, value in cell_state.values.items():
            if isinstance(value, _Kept):
                value = _shallow_copy(self._objects[value.position])
            elif isinstance(value, (TensorBytes, Tensor)):
                value = value.tensor() if isinstance(value, TensorBytes) else value.clone()
            _set(modules[place.holder], place.key, self._probed(place, value) if grad else value)
        unheld = {
            id(source): swaps.get(id(stand_in), stand_in)
            for source, stand_in in zip(self.sources, self._stand_ins)
            if stand_in is not source and (copies or id(source) not in self._copies or not source.is_leaf)
        }

        def prepare(holder: Holder, contents: Any) -> Any:
            for place, key, item in places_of(holder, contents) if grad and self._with_graph else ():
                contents[key] = self._probed(place, item)
            return contents

        present = self._draws()
        filled = [cache for cache, misses in self._caches.items() if _has_new_tensors(cache, misses)]
        try:
            for cache in filled:
                cache.cache_clear()
            self._set_draws(cell_state.draws)
            with (
                self._outside.as_at(*cell_state.outside, prepare),
                uncached(),
                torch.set_grad_enabled(grad),
                self._casting(True),
                Swapping(lambda tensor: unheld.get(id(tensor), tensor)) if unheld else contextlib.nullcontext(),
            ):
                yield replica
        finally:
            self._set_draws(present)
            for cache in filled:
                cache.cache_clear()
                self._caches[cache] = -1

    def _set_draws(self, draws: dict[Any, bytes]) -> None:
        for key, (generator, first) in self._generators.items():
            set_draws(generator, draws.get(key, first))

    def _probed(self, place: Place, value: Any) -> Any:
        """Where an earlier stretch would have left a graph, a gradient that arrives is noticed."""

        def probe(tensor: Tensor) -> Tensor:
            self._probes.setdefault(place, []).append(leaf := tensor.detach().requires_grad_())
            with torch.enable_grad():
                return leaf.clone()  # which may be changed in place

        return with_floats(probe, value, self._snapshot.holders) if place in (self._with_graph or ()) else value

    def _stores(self, module: nn.Module) -> Iterator[tuple[Place, Any]]:
        yield from _values(module)
        for holder in self._outside.holders():
            if self._snapshot.changed_keys(holder):
                yield from ((place, item) for place, _, item in places_of(holder, holder.present()))

    def _graph_places(self) -> set[Place]:
        """Inside `at`."""
        weights = {id(tensor) for tensor in (*self.sources, *self._snapshot.tensors) if not tensor.is_leaf}
        return {
            place
            for place, value in self._stores(self._running)
            if any(leaf.grad_fn and id(leaf) not in weights for leaf in stored_tensors(value, self._snapshot.holders))
        }

    def _name(self, place: Place) -> str:
        if place.holder in self._snapshot.holders:
            return self._snapshot.name_of(self._snapshot.holders[place.holder].owner, place.key or "")
        return f"{list(self._module.named_modules())[place.holder][0]}.{place.key}".removeprefix(".")

    def finish(self, first: CellState, run_first: Callable[[nn.Module], object]) -> None:
        """If forward has stored tensors, runs its first stretch to find those that would have had a graph."""
        present, held = self.cell_state(self._module), set(map(id, self._snapshot.tensors))
        stored = [value for value in present.values.values() if isinstance(value, (TensorBytes, Tensor, _Kept))]
        if not stored and all(
            id(leaf) in held or leaf is self._known.get(place)
            for place, value in self._stores(self._module)
            if value is not self._known.get(place)
            for leaf in stored_tensors(value, self._snapshot.holders)
        ):
            return
        with self.at(first, grad=True) as replica:
            run_first(replica)
            self._with_graph = self._graph_places()
        modules = list(self._module.modules())
        for place, value in _values(self._module):
            if place in self._with_graph:
                _set(modules[place.holder], place.key, refusing(value, self._name(place), self._snapshot.holders))
        for holder in self._outside.holders():
            contents = holder.present()
            for place, key, item in places_of(holder, contents):
                if place in self._with_graph:
                    contents[key] = refusing(item, self._name(place), self._snapshot.holders)
            if keys := holder.changed(contents):
                holder.put_back(contents, keys)

    def gradients(
        self, results: Sequence[Tensor], upstream: Sequence[Tensor | None], own: Sequence[Tensor]
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Of the sources, and of the caller's own tensors, inside the `at` that made the results."""
        probes = [(place, leaf) for place, leaves in self._probes.items() for leaf in leaves]
        wanted = [*self._stand_ins, *own, *(leaf for _, leaf in probes)]
        _require_no_other_leaves(results, wanted)
        if self._with_graph is not None and (late := self._graph_places() - self._with_graph):
            raise lost_gradient(self._name(late.pop()))
        with without_gradient_hooks(self._stand_ins), torch.no_grad(), self._casting(False):
            grads = gradients(results, upstream, wanted)
        for (place, _), grad in zip(probes, grads[len(self._stand_ins) + len(own) :]):
            if grad is not None:
                raise RuntimeError(
                    f"the model keeps a tensor with a graph in {self._name(place)} from one step to a later one, and "
                    "that gradient cannot be recomputed; carry it in the state, or compute it anew at each step"
                )
        return grads[: len(self._stand_ins)], grads[len(self._stand_ins) :][: len(own)]


def _has_new_tensors(cache: Any, misses: int) -> bool:
    """Those that forward has put there have no graph. A cache that has had them once counts -1 misses."""
    is_filled = cache.cache_info().misses != misses
    return misses < 0 or (is_filled and any(isinstance(item, (Tensor, tuple)) for item in gc.get_referents(cache)))


def _values(module: nn.Module) -> Iterator[tuple[Place, Any]]:
    for number, part in enumerate(module.modules()):
        if not isinstance(part, torch.jit.ScriptModule):
            for name, value in (*vars(part).items(), *part._buffers.items()):
                if name not in MODULE_INTERNALS:
                    yield Place(number, name), value


def _set(module: nn.Module, name: Any, value: Any) -> None:
    (module._buffers if name in module._buffers else vars(module))[name] = value


def _shallow_copy(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, (list, dict, set)) else value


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
                "it, so its gradient would be lost; make it a parameter of the module, or read it at the first step too"
            )


class TensorBytes(NamedTuple):
    data: bytes
    dtype: torch.dtype
    shape: tuple[int, ...]

    def tensor(self) -> Tensor:
        return from_bytes(self.data).view(self.dtype).view(self.shape).clone()


def keep_as_bytes(tensor: Tensor) -> TensorBytes | Tensor:
    """A copy without a graph. It stays a tensor if bytes would lose anything of it."""
    plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    if not plain or special or not tensor.is_contiguous() or not tensor.numel():
        return tensor.detach().clone()
    elements = tensor.detach().as_strided((tensor.numel(),), (1,))
    return TensorBytes(to_bytes(elements.view(torch.uint8)), tensor.dtype, tuple(tensor.shape))
