"""Rewrites a call that cannot be fused as it is into one that can, and its results back.

Each adapter is a cell around the call's own, in ordinary PyTorch, which is watched and traced like any other. It takes
flat tuples, and gives `(output, state)`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import Grid
from anyrnn._batch.operands import Operands
from anyrnn._cell.function import FunctionCell, kind_of, name_of
from anyrnn._cell.step import StepResult, StepSpec, take_step
from anyrnn._core import trees
from anyrnn._core.errors import NotFusable
from anyrnn._core.trees import LEAF, Structure
from anyrnn._run.arguments import Call
from anyrnn._watch.attributes import Attribute, shapes_of

Finish = Callable[[StepResult], StepResult]


class Adapted(NamedTuple):
    call: Call
    finish: Finish = lambda stepped: stepped
    carried: int = 0  # so many of the state's leaves, the last, are attributes, which no flag acts on

    def then(self, cell: "Adapter", operands: Operands, finish: Finish, **changes: Any) -> "Adapted":
        form = StepSpec(trees.flat(operands.sequences), trees.flat(operands.constants), trees.flat(operands.state))
        form = form._replace(is_one_row=isinstance(cell, _OneRow), is_exported=self.call.form.is_exported)
        call = dataclasses.replace(
            self.call, cell=cell, form=form, operands=operands, guard=None, record=None, **changes
        )
        return self._replace(call=call, finish=lambda stepped: self.finish(finish(stepped)))


class Adapter(FunctionCell):
    def __init__(self, call: Call) -> None:
        super().__init__(call.cell)
        self.label, self.kind, self.form = name_of(call.cell), kind_of(call.cell), call.form

    def forward(self, x: tuple[Tensor, ...], state: tuple[Tensor, ...], context: tuple[Tensor, ...] = ()) -> Any:
        outputs, structure, following = self.step([*x, *context], [*state])
        return trees.unflatten(structure, outputs), tuple(following)

    def step(self, inputs: list[Tensor], state: list[Tensor]) -> StepResult:
        cell: Any = self.function
        return take_step(cell, self.form, inputs, state)


# Complex numbers.


class _Parts(NamedTuple):
    real: Tensor
    imag: Tensor


def _split(leaves: Sequence[Tensor]) -> list[Tensor]:
    return [part for leaf in leaves for part in ((leaf.real, leaf.imag) if leaf.is_complex() else (leaf,))]


def _joined(parts: Sequence[Tensor], is_complex: Sequence[bool]) -> list[Tensor]:
    remaining = iter(parts)
    return [torch.complex(next(remaining), next(remaining)) if pair else next(remaining) for pair in is_complex]


class _OnRealParts(Adapter):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.inputs = tuple([leaf.is_complex() for leaf in call.operands.inputs])
        self.state = tuple([leaf.is_complex() for leaf in call.operands.state])

    def step(self, inputs: list[Tensor], state: list[Tensor]) -> StepResult:
        outputs, structure, following = super().step(_joined(inputs, self.inputs), _joined(state, self.state))
        if tuple([leaf.is_complex() for leaf in following]) != self.state:
            raise NotFusable("its state is complex after a step but not before, or the other way round")
        nested = trees.unflatten(
            structure, [_Parts(*_split([leaf])) if leaf.is_complex() else leaf for leaf in outputs]
        )
        return StepResult(*trees.flatten(nested, "the cell's output"), _split(following))


def on_real_parts(adapted: Adapted) -> Adapted:
    given, cell = adapted.call.operands, _OnRealParts(adapted.call)

    def finish(stepped: StepResult) -> StepResult:
        is_complex: list[bool] = []

        def without_parts(structure: Structure) -> Structure:
            if structure.kind in (_Parts, Tensor):
                is_complex.append(structure.kind is _Parts)
                return LEAF
            return structure._replace(children=tuple(map(without_parts, structure.children)))

        structure = without_parts(stepped.structure)
        return StepResult(_joined(stepped.outputs, is_complex), structure, _joined(stepped.state, cell.state))

    groups = given.sequences, given.constants, given.state, given.initial
    return adapted.then(cell, Operands.of(*map(_split, groups)), finish)


# Attributes.


class _Carrying(Adapter):
    def __init__(self, call: Call, attributes: Sequence[Attribute]) -> None:
        super().__init__(call)
        self.attributes, self.count = tuple(attributes), len(call.operands.state)

    def step(self, inputs: list[Tensor], state: list[Tensor]) -> StepResult:
        earlier, carried = [each.table[each.key] for each in self.attributes], iter(state[self.count :])
        try:
            for each in self.attributes:
                leaves = [next(carried) for _ in each.shapes]
                each.table[each.key] = trees.unflatten(
                    each.structure, [leaves[0].detach()] if each.in_place else leaves
                )
            stepped = super().step(inputs, state[: self.count])
            stored = [leaf for each in self.attributes for leaf in each.leaves() or ()]
        finally:
            for each, value in zip(self.attributes, earlier):
                each.table[each.key] = value
        return stepped._replace(state=stepped.state + stored)


def carrying(adapted: Adapted, attributes: Sequence[Attribute]) -> Adapted:
    """Afterwards they hold what the loop would leave there."""
    call, first = adapted.call, list[Tensor]()
    grid, given = call.layout, call.operands
    assert isinstance(grid, Grid)
    for each in attributes:
        leaves = each.leaves()
        if leaves is not None and shapes_of(leaves) == each.shapes:
            first += [leaf.clone() if each.in_place else leaf if each.is_read else leaf.detach() for leaf in leaves]
        else:
            first += [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in each.shapes]

    def finish(stepped: StepResult) -> StepResult:
        remaining, taken = iter(stepped.state[len(given.state) :]), grid.taken()[_last_step(grid)]
        known: dict[int, Tensor] = {}
        for each in attributes:
            leaves = [leaf if has_graph else leaf.detach() for has_graph, leaf in zip(each.has_graph, remaining)]
            leaves = leaves if taken.all() else [leaf[torch.from_numpy(taken)] for leaf in leaves]
            if each.in_place:
                target = each.table[
                    each.key
                ]  # BatchNorm writes without autograd's knowing, and other graphs rely on it
                (target.data if each.key in ("running_mean", "running_var") else target).copy_(leaves[0])
            else:
                leaves = list(map(known.setdefault, each.identities, leaves))
                each.table[each.key] = trees.unflatten(each.structure, leaves)
        return stepped._replace(state=stepped.state[: len(given.state)])

    initial = given.initial and given.initial + [torch.zeros_like(leaf) for leaf in first]
    operands = Operands(given.inputs, given.state + first, initial, given.constants)
    return adapted.then(_Carrying(call, attributes), operands, finish)._replace(carried=len(first))


def _last_step(grid: Grid) -> int:
    return int(np.flatnonzero(grid.counts_by_step())[0 if grid.reverse else -1])


def may_carry(call: Call, attributes: Sequence[Attribute], as_one_row: bool) -> bool:
    """As each row's own state, lengths and flags would act on them, and in the loop they do not."""
    grid = call.layout
    if not isinstance(grid, Grid) or call.keyed or grid.halts or not grid.counts().any():
        return False
    if as_one_row:
        return True
    if any(each.in_place or shape[:1] != (grid.rows,) for each in attributes for shape, *_ in each.shapes):
        return False
    if grid.full and grid.marks() is None:
        return True
    later = slice(0, _last_step(grid)) if grid.reverse else slice(_last_step(grid) + 1, None)
    ends_later = any(flags is not None and flags[later].any() for flags in grid.boundaries(0, grid.steps))
    return not ends_later and not any(each.is_read for each in attributes)


# A whole batch as one row.


class _OneRow(Adapter):
    def __init__(self, call: Call, flags: list[str], resets: int) -> None:
        """These `flags` come last among the sequences, and act on so many leaves of the state."""
        super().__init__(call)
        self.flags, self.resets, self.sequences = flags, resets, len(call.operands.sequences)
        self.initial = call.operands.initial

    def step(self, inputs: list[Tensor], state: list[Tensor]) -> StepResult:
        inputs, state = [leaf.squeeze(0) for leaf in inputs], [leaf.squeeze(0) for leaf in state]
        for name in self.flags:
            rows = inputs.pop(self.sequences)
            for at, leaf in enumerate(state[: self.resets]):
                other = leaf.detach() if name == "detach" else self.initial[at] if self.initial else leaf.new_zeros(())
                state[at] = torch.where(rows.view(-1, *[1] * (leaf.dim() - 1)), other, leaf)
        outputs, structure, following = super().step(inputs, state)
        return StepResult([leaf[None] for leaf in outputs], structure, [leaf[None] for leaf in following])


def as_one_row(adapted: Adapted) -> Adapted:
    """For a grid in which every row takes every step."""
    call, given, grid = adapted.call, adapted.call.operands, adapted.call.layout
    assert isinstance(grid, Grid)
    starts, detach = grid.boundaries(0, grid.steps)
    flags = {name: torch.from_numpy(of) for name, of in (("detach", detach), ("starts", starts)) if of is not None}
    sequences = [leaf.unsqueeze(1) for leaf in (*given.sequences, *flags.values())]
    constants, state = ([leaf.unsqueeze(0) for leaf in leaves] for leaves in (given.constants, given.state))

    def finish(stepped: StepResult) -> StepResult:
        outputs = [leaf.squeeze(1) for leaf in stepped.outputs]
        if grid.batch_first:
            outputs = [leaf.transpose(0, 1).contiguous().transpose(0, 1) for leaf in outputs]
        return StepResult(outputs, stepped.structure, [leaf.squeeze(0) for leaf in stepped.state])

    cell = _OneRow(call, list(flags), len(state) - adapted.carried)
    layout = Grid(grid.steps, 1, reverse=grid.reverse)
    return adapted.then(cell, Operands.of(sequences, constants, state, []), finish, layout=layout)


# A first step that differs.


def first_and_rest(call: Call) -> tuple[Call, Callable[[list[Tensor]], Call]]:
    """The first step alone, and from its state all the others."""
    grid, given = call.layout, call.operands
    assert isinstance(grid, Grid)
    cut = grid.steps - 1 if grid.reverse else 1
    pieces = [leaf.split([cut, grid.steps - cut]) for leaf in given.sequences]

    def part(is_first: bool, state: list[Tensor]) -> Call:
        at = int(is_first is grid.reverse)
        operands = Operands.of([pair[at] for pair in pieces], given.constants, state, given.initial)
        layout = grid.between(cut, grid.steps) if at else grid.between(0, cut)
        return dataclasses.replace(call, operands=operands, layout=layout, record=None, is_remainder=not is_first)

    return dataclasses.replace(part(True, given.state), memory=None), lambda state: part(False, state)


def joined_in_time(grid: Any, first: StepResult, rest: StepResult) -> StepResult:
    pairs = zip(rest.outputs, first.outputs) if grid.reverse else zip(first.outputs, rest.outputs)
    if grid.batch_first:
        outputs = [torch.cat([leaf.transpose(0, 1) for leaf in pair], 1).transpose(0, 1) for pair in pairs]
    else:
        outputs = [torch.cat(pair) for pair in pairs]
    return rest._replace(outputs=outputs)
