"""One step of a cell of either form, on flat lists of tensors."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._core import trees
from anyrnn._core.errors import describe, sketch
from anyrnn._core.trees import Structure


class StepSpec(NamedTuple):
    """How the cell's arguments nest. A step's inputs are the leaves of `x`, then those of `context`."""

    x: Structure
    context: Structure
    state: Structure
    # The output becomes `(output, state)`, with the state that the step began from and no gradient through it.
    reveals_state: bool = False
    # The loop gives the cell all rows at every step, also those that do not take it.
    keeps_places: bool = False
    # The call has a single row, which holds a whole batch.
    is_one_row: bool = False
    # The positions of inputs in which all rows are the same, so that the cell may take the first for all.
    shared: tuple[int, ...] = ()
    # It will run without torch, so an op that can be written in others must be, also outside the loop.
    is_exported: bool = False

    def input_names(self) -> list[str]:
        return trees.paths(self.x, "x") + trees.paths(self.context, "context")

    def state_names(self) -> list[str]:
        return trees.paths(self.state, "state")


class StepResult(NamedTuple):
    outputs: list[Tensor]
    structure: Structure  # of the outputs
    state: list[Tensor]


StepFunction = Callable[[Sequence[Tensor], Sequence[Tensor]], StepResult]  # from the inputs and the state


class StateMismatch(ValueError):
    """The cell ran, but its result is not a next state for the state it was given."""


def invoke(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Any) -> Any:
    leaves = iter(inputs)
    x = trees.unflatten(form.x, leaves)
    context = trees.unflatten(form.context, leaves)
    return cell(x, state) if context is None else cell(x, state, context=context)


def take_step(cell: nn.Module, form: StepSpec, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> StepResult:
    """The cell gets copies, so one that works in place changes neither the caller's tensors nor earlier outputs."""
    given = trees.unflatten(form.state, _copies(state))
    return revealing(read_result(invoke(cell, form, _copies(inputs), given), form, inputs, state), form, state)


def revealing(stepped: StepResult, form: StepSpec, state: Sequence[Tensor]) -> StepResult:
    if not form.reveals_state:
        return stepped
    outputs = stepped.outputs + [leaf.detach() for leaf in state]
    return StepResult(outputs, trees.pair(stepped.structure, form.state), stepped.state)


def stepper(cell: nn.Module, form: StepSpec) -> StepFunction:
    """`take_step` for a loop. Most cells nest nothing but a tuple of state, and so need no walk over trees."""
    single, contiguous = form.state == trees.LEAF, torch.contiguous_format
    flat = single or (form.state.kind is tuple and set(form.state.children) == {trees.LEAF})
    if not flat or (form.x, form.context, form.reveals_state) != (trees.LEAF, trees.NOTHING, False):
        return _Stepper(cell, form)

    def step(inputs: Sequence[Tensor], state: Sequence[Tensor]) -> StepResult:
        given = [leaf.clone(memory_format=contiguous) for leaf in state]
        result = cell(inputs[0].clone(memory_format=contiguous), given[0] if single else tuple(given))
        if _follows(following := (result,) if single else result, state):
            return StepResult([following[0]], trees.LEAF, [*following])
        if type(result) is tuple and len(result) == 2 and type(output := result[0]) is Tensor:
            following = result[1:] if single else result[1]
            if _follows(following, state) and output.shape[:1] == inputs[0].shape[:1]:
                return StepResult([output], trees.LEAF, [*following])
        return read_result(result, form, inputs, state)

    return step


class _Stepper:
    """One copy of the context serves all steps, unless the cell writes to it."""

    def __init__(self, cell: nn.Module, form: StepSpec) -> None:
        self._cell, self._form, self._sequences = cell, form, len(trees.paths(form.x, "x"))
        self._kept: dict[int, tuple[Tensor, Tensor, int]] = {}  # by position: the original, its copy, and its version

    def _context(self, position: int, leaf: Tensor) -> Tensor:
        original, copy, version = self._kept.get(position, (None, leaf, 0))
        if original is not leaf or copy._version != version:
            copy = leaf.clone(memory_format=torch.contiguous_format)
            if not copy.is_inference():
                self._kept[position] = leaf, copy, copy._version
        return copy

    def __call__(self, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> StepResult:
        form, context = self._form, enumerate(inputs[self._sequences :])
        given = _copies(inputs[: self._sequences]) + [self._context(*pair) for pair in context]
        result = invoke(self._cell, form, given, trees.unflatten(form.state, _copies(state)))
        return revealing(read_result(result, form, inputs, state), form, state)


def _follows(leaves: Any, state: Sequence[Tensor]) -> bool:
    if type(leaves) is not tuple or len(leaves) != len(state):
        return False
    for new, old in zip(leaves, state):  # noqa: SIM110 (a generator would cost a call for each leaf of each step)
        if type(new) is not Tensor or new.shape != old.shape:
            return False
    return True


def read_result(result: Any, form: StepSpec, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> StepResult:
    # No result fits both forms: a state cannot nest like a pair that holds itself.
    if (following := _as_state(result, form, state)) is not None:
        return StepResult(trees.flatten(result, "the cell's result")[0][:1], trees.LEAF, following)
    if is_pair(result) and (following := _as_state(result[1], form, state)) is not None:
        outputs, structure = trees.flatten(result[0], "the cell's output")
        rows = inputs[0].shape[0]
        for position, output in enumerate(outputs):
            if output.shape[:1] != (rows,):
                name = trees.paths(structure, "output")[position]
                raise StateMismatch(
                    f"the cell's {name} must be row first, but for {rows} rows it is {describe(output)}"
                )
        return StepResult(outputs, structure, following)
    given = trees.unflatten(form.state, state)
    raise StateMismatch(
        f"the cell must return its next state, or (output, next state), nested and shaped like state = "
        f"{sketch(given)}, but returned {sketch(result)}; check state, or the cell's initial_state"
    )


def _copies(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous, as in a trace: which random number an element gets depends on its place in memory."""
    return [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves]


def is_pair(result: Any) -> bool:
    return isinstance(result, (tuple, list)) and len(result) == 2


def _as_state(tree: Any, form: StepSpec, state: Sequence[Tensor]) -> list[Tensor] | None:
    leaves = trees.flatten_like(form.state, tree)
    for new, old in zip(leaves or (), state):
        if new.shape != old.shape:
            return None
    return leaves


def graph_of(results: Sequence[Tensor], stops: Container[Any] = ()) -> set[Any]:
    """The nodes of autograd's graph behind the results."""
    found: set[Any] = set()
    pending = [result.grad_fn for result in results]
    while pending:
        if (node := pending.pop()) is not None and node not in found and node not in stops:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def gradients(
    results: Sequence[Tensor], upstream: Sequence[Tensor | None], sources: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor | None]:
    """`torch.autograd.grad`, with None wherever no gradient comes or goes."""
    pairs = [(result, grad) for result, grad in zip(results, upstream) if grad is not None and result.requires_grad]
    wanted = [source for source in sources if source.requires_grad]
    if not pairs or not wanted:
        return [None] * len(sources)
    used, grads = zip(*pairs)
    found = iter(torch.autograd.grad(used, wanted, grads, allow_unused=True, create_graph=create_graph))
    return [next(found) if source.requires_grad else None for source in sources]
