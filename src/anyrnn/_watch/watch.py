"""Runs one real step before each call, to learn what the cell computes now. Its record is the key of the kernel.

The step must be the same at every time, and so change nothing. When a cell's settings or its record are new, or it
did change something, a second step follows. If that one records the same and changes nothing more, the first has only
filled a cache. Otherwise both are taken back, and the cell is one for the loop.
"""

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from anyrnn._cell.step import StepSpec, invoke, read_result
from anyrnn._core import trees
from anyrnn._core.compare import is_close
from anyrnn._core.errors import first_line
from anyrnn._core.modes import autocast_state
from anyrnn._core.trees import mapped
from anyrnn._torch import in_transform, is_caching, missing, uncached
from anyrnn._watch.attributes import Attribute, attributes_among, shapes_of
from anyrnn._watch.guard import Draws
from anyrnn._watch.record import Key, Log, Recording, bridged
from anyrnn._watch.replay import Differs, Replay, Script, blank, may_be_scripted
from anyrnn._watch.sandbox import Changes, MeetsHook, Sandbox, hook_kind, recorded
from anyrnn._watch.scope import Irreversible
from anyrnn._watch.snapshot import ObjectSnapshot, switches_of


@dataclass(slots=True)
class Record:
    key: Hashable  # all but the numbers
    log: Log
    rows: int
    obstacle: str | None = None  # why only the loop can run this step
    snapshot: ObjectSnapshot | None = None  # none for torch's own cells, which are not watched
    result: Any = None  # as the cell gave it, without a graph
    error: Exception | None = None  # that the step raised
    effects: tuple[int, str] | None = None  # as `Watching.avoid` takes them
    attributes: Sequence[Attribute] = ()  # if the obstacle is only that it stores tensors in these
    first_differs: bool = False  # the obstacle may be gone after a first step
    met_hook: bool = False
    is_replayed: bool = False  # so its result has no values
    frozen: bool = False  # neither the cell nor the values of its weights can change

    @property
    def weights(self) -> list[Tensor]:
        return self.log.weights

    def weight_names(self, cell: nn.Module) -> list[str]:
        return names_of(self.weights, cell, self.snapshot)


def names_of(weights: Sequence[Tensor], cell: nn.Module, snapshot: ObjectSnapshot | None) -> list[str]:
    """As in the cell's `state_dict`, or else as its code reaches them."""
    own = {id(tensor): name for name, tensor in (*cell.named_parameters(), *cell.named_buffers())}
    names = [own.get(id(weight)) or (snapshot.name_of(weight) if snapshot else "") for weight in weights]
    return [name if name and name not in names[:at] else f"tensor {at}" for at, name in enumerate(names)]


def refused(obstacle: str, snapshot: ObjectSnapshot | None = None, error: Exception | None = None) -> Record:
    return Record((), Log(), 0, obstacle, snapshot, error=error)


class Watching(NamedTuple):
    weights: Sequence[Tensor] = ()  # these come first among the record's
    avoid: tuple[int, str] | None = None  # the `switches_of` settings under which the step is known to have this effect


PLAINLY = Watching()


def watch(
    cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Sequence[Tensor] | None, how: Watching = PLAINLY
) -> Record:
    """Of `cell(x, None)` without a `state`."""
    if missing:
        return refused(f"this version of torch has no {missing[0]}")
    sandbox = Sandbox(cell, runs_hooks=False)
    snapshot, caching = sandbox.snapshot, is_caching()
    if how.avoid and switches_of(snapshot.settings) == how.avoid[0]:
        return Record((), Log(), 0, how.avoid[1], snapshot, effects=how.avoid)
    try:
        with sandbox, uncached() if caching else contextlib.nullcontext():
            record = _settle(sandbox, _Stepper(cell, form, inputs, state, how.weights, snapshot))
        if caching and any(map(parametrize.is_parametrized, snapshot.modules)):
            record.obstacle = "it reads a parametrised weight that it does not hold, inside parametrize.cached()"
        return record
    except MeetsHook as met:
        module = met.args[0]
        record = refused(f"{snapshot.name_of(module) or 'it'} has a {hook_kind(module)}, which must run at every step")
        record.met_hook = True
        return record
    except Irreversible as why:
        return refused(str(why), snapshot)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return refused(f"it fails on a step ({first_line(error)})", snapshot, error.with_traceback(None))


def _script_key(
    snapshot: ObjectSnapshot,
    form: StepSpec,
    inputs: Sequence[Tensor],
    state: Sequence[Tensor] | None,
    rows: int,
    leading: int,
) -> tuple[Any, ...]:
    return (
        form.x,
        form.context,
        state and form.state,
        rows,
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        autocast_state(),
        *[(tuple(leaf.shape)[leading:], leaf.dtype, leaf.device, leaf.requires_grad) for leaf in inputs],
        *[(tuple(leaf.shape)[1:], leaf.dtype, leaf.device) for leaf in state or ()],
        *snapshot.settings,
    )


def watch_again(
    cell: nn.Module,
    form: StepSpec,
    inputs: Sequence[Tensor],
    state: Sequence[Tensor] | None,
    rows: int,
    snapshot: ObjectSnapshot | None = None,
) -> Record | None:
    """As a `Replay`, whose result has no values. None unless the step does what it has done under these settings.

    Only the kinds of the arguments count. `inputs` are whole sequences. `snapshot` may be that of a replay just made.
    """
    snapshot = snapshot or ObjectSnapshot(cell, light=True)
    scripts, key = snapshot.scope.scripts, _script_key(snapshot, form, inputs, state, rows, 2)
    found = scripts.get(key)
    if not found or snapshot.hooked or snapshot.opaque or snapshot.irreversible or is_caching():
        return None
    script, earlier = found
    references = script.references()
    try:
        weights = _replay(script, cell, form, len(inputs), state is not None)
    except (Differs, Exception):
        weights = None
    finally:
        changed = snapshot.holders and snapshot.undo()
    if weights is None or changed or script.references() != references:
        # One that has never worked would only cost time.
        scripts[key] = None if script.has_worked else False
        return None
    script.has_worked, log = True, script.log
    log = Log(log.ops, log.numbers, log.users, weights, log.backwards, log.drawing, answers=log.answers)
    return Record(earlier.key, log, rows, None, snapshot, earlier.result, is_replayed=True)


def _replay(script: Script, cell: nn.Module, form: StepSpec, inputs: int, has_state: bool) -> list[Tensor]:
    replay = Replay(script)
    state = trees.unflatten(form.state, script.given[inputs:]) if has_state else None
    with recorded(replay):
        result = invoke(cell, form, script.given[:inputs], state)
    if nodes := replay.close(*trees.flatten(result, "the cell's result")):
        replay.add_backwards(nodes)
    replay.require_ended(script)
    return replay.log.weights


def _settle(sandbox: Sandbox, step: "_Stepper") -> Record:
    snapshot, scope = sandbox.snapshot, sandbox.snapshot.scope
    settings, switches = snapshot.fingerprint(), snapshot.settings
    learns = settings not in scope.settled
    scripts, key = scope.scripts, step.script_key()
    # Only a step that has come before is worth a script. Others have a float that changes at every call.
    first, escaped = step(learns, scripted=not learns and scripts.get(key, False) is None)
    script = step.script
    changes = snapshot.changes()
    whole = hash((settings, first.key, *first.log.numbers))
    if not (changes or escaped or first.log.written) and whole in scope.settled:
        sandbox.keep = True
        if script is not None and not first.obstacle and first.log.first_reading is None and not snapshot.reseeds:
            scripts[key] = script, Record(first.key, script.log, first.rows, result=mapped(blank, first.result))
        else:
            scope.expect(key)
        return first

    attributes = attributes_among(snapshot, changes, first.log)
    if attributes and not first.obstacle and not step.writes_graph and _were_there(attributes, changes):
        scope.settle(settings)
        first.attributes, first.obstacle = attributes, sandbox.effect(changes, first.log.written)
        return first

    present = snapshot.present()
    second, escaped = step(learns or bool(changes) or escaped)
    later = snapshot.changes(present)
    effect = sandbox.effect(later, first.log.written)
    stores_only = effect and not step.writes_graph and attributes_among(snapshot, later, second.log)
    if effect is None and escaped:
        effect = "it keeps a tensor that it has computed"
    if effect is None and snapshot.reseeds and first.log.drawing:
        effect = "it sets the state of a random generator"
    first.effects = None if effect is None or stores_only else (switches_of(switches), effect)
    first.first_differs = bool(stores_only)
    if effect is None and not _alike(first, second):
        first.first_differs = bool(changes)
        effect = sandbox.effect(snapshot.changes(), []) or "what it computes changes from one step to the next"
    if effect is None:
        sandbox.keep = True
        scope.settle(settings, whole)
        scope.expect(key)
    first.obstacle = effect or first.obstacle
    return first


def _were_there(attributes: Sequence[Attribute], changes: Changes) -> bool:
    """Each held tensors with the same features before the step."""
    before = {(id(holder.owner), key): holder.contents.get(key) for holder, keys in changes for key in keys}
    for each in attributes:
        leaves = None if each.in_place else trees.flatten_like(each.structure, before[id(each.owner), each.key])
        old = each.shapes if each.in_place else shapes_of(leaves or [])
        if [(shape[1:], *rest) for shape, *rest in old] != [(shape[1:], *rest) for shape, *rest in each.shapes]:
            return False
    return True


def _alike(first: Record, second: Record) -> bool:
    if first.key != second.key or first.log.numbers != second.log.numbers:
        return False
    # A step may make a weight anew each time, as from a NumPy array.
    answered = set(map(id, trees.tensors_in(first.log.answers)))
    pairs = zip(first.weights, second.weights)
    return all(
        ours is theirs or _equal(ours.detach() if id(ours) in answered else ours, theirs) for ours, theirs in pairs
    )


def _equal(left: Tensor, right: Tensor) -> bool:
    plain = type(left) is Tensor and left.layout is torch.strided and not left.is_meta and not left.requires_grad
    return plain and is_close(left, right)


class _Stepper:
    def __init__(
        self,
        cell: nn.Module,
        form: StepSpec,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor] | None,
        weights: Sequence[Tensor],
        snapshot: ObjectSnapshot,
    ) -> None:
        self._cell, self._form, self._inputs, self._state = cell, form, inputs, state
        self._weights, self._snapshot, self._draws = weights, snapshot, Draws()
        self.script: Script | None = None
        self.writes_graph = False

    def script_key(self) -> tuple[Any, ...]:
        return _script_key(self._snapshot, self._form, self._inputs, self._state, len(self._inputs[0]), 1)

    def __call__(self, learns: bool, scripted: bool = False) -> tuple[Record, bool]:
        """Also says whether a tensor that the step made has outlived it."""
        with self._snapshot.learning(may_print=False) if learns else contextlib.nullcontext():
            was_opaque = self._snapshot.opaque
            record, made = self._run(scripted and not was_opaque and not self._weights)
            if self._snapshot.opaque and not was_opaque:
                record, made = self._run(False)
        return record, any(reference() is not None for reference in made)

    def _run(self, scripted: bool) -> tuple[Record, list["weakref.ref[Tensor]"]]:
        recording, form = Recording(self._draws), self._form
        inputs = [_copy(leaf, leaf.requires_grad) for leaf in self._inputs]
        # As in a trace, every float of the state is taken to require grad.
        state = [_copy(leaf, leaf.is_floating_point()) for leaf in self._state or ()]
        recording.give(inputs + state)
        recording.calls = [] if scripted else None
        for weight in self._weights:
            recording.code_of(weight)
        given = None if self._state is None else trees.unflatten(form.state, state)
        with recorded(recording), bridged(True) if self._snapshot.opaque else contextlib.nullcontext():
            result = invoke(self._cell, form, inputs, given)
        leaves, structure = trees.flatten(result, "the cell's result")
        if self._state is not None:
            read_result(result, form, inputs, state)
        if nodes := recording.close(leaves, structure):
            recording.add_backwards(nodes)
        log, self.writes_graph = recording.log, recording.writes_graph
        self.script = Script(recording, len(inputs + state)) if scripted and may_be_scripted(recording) else None
        result = trees.unflatten(structure, [leaf.detach() for leaf in leaves])
        record = Record(key_of(log), log, len(inputs[0]), log.obstacle, self._snapshot, result)
        weights = set(map(id, log.weights))  # which a cast may give back as they are
        made = [leaf for leaf in recording.made if id(leaf) not in weights]
        if log.answers:  # their graph may hold what they were made from
            made = [leaf for code, leaf in enumerate(recording.made) if not recording.is_constant(code)]
        return record, list(map(weakref.ref, made))


def key_of(log: Log) -> Key:
    """What follows a reading of values depends on the data, and the trace refuses the reading itself."""
    if log.first_reading is not None:
        log.numbers, log.users = [], []
        return Key(tuple(log.ops[: log.first_reading + 1]))
    kinds = [(weight.shape, weight.dtype, weight.device) for weight in log.weights]
    return Key((*log.ops, *kinds))


def _copy(leaf: Tensor, requires_grad: bool) -> Tensor:
    """The step may work on it in place."""
    is_plain = type(leaf) is Tensor and not in_transform()
    if requires_grad and not leaf.requires_grad and is_plain and torch.is_grad_enabled():
        leaf = (leaf.clone() if leaf.is_inference() else leaf.detach()).requires_grad_()
    return leaf.clone(memory_format=torch.contiguous_format)
