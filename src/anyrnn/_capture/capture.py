"""A cell and a signature become a program, or a reason why not."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from anyrnn._capture.crosscheck import crosscheck
from anyrnn._capture.environment import isolated
from anyrnn._capture.signature import Signature
from anyrnn._capture.trace import trace
from anyrnn._cell.call import take_step
from anyrnn._cell.probe import ROWS
from anyrnn._cell.rehearsal import rehearsed
from anyrnn._cell.replica import replicate
from anyrnn._cell.samples import Sampler, Slot, with_fitting_integers
from anyrnn._cell.sandbox import trial
from anyrnn._cell.watch import Guard
from anyrnn._compiler.ir import Node, Step, ancestors
from anyrnn._compiler.program import Program
from anyrnn._errors import NotFusable, first_line
from anyrnn._tree import Structure

# Numbers of rows to trace on: odd and even, and unlikely to divide any width.
_ROW_COUNTS = (2003, 2 * 997, 2011, 2 * 991, 2017, 2 * 983)


@dataclass(eq=False)
class Capture:
    program: Program
    signature: Signature
    output_structure: Structure
    output_slots: tuple[Slot, ...]
    weights_read: tuple[int, ...]  # positions among the tensors that the guard gives
    guard: Guard
    template: nn.Module  # the cell as it was traced, holding placeholders that take no memory
    placeholders: list[Tensor | None]
    runners: dict[str, Any] = field(default_factory=dict)  # what backends have made of the program

    def revive(self, cell: nn.Module, weights: list[Tensor]) -> nn.Module:
        """A copy of the cell as it was at the call, whatever has been done to it since, given the tensors it read."""
        found = self.guard(cell)
        model, held = (self.template, self.placeholders) if isinstance(found, str) else (cell, found)
        unplaced = {id(held[position]): weight for position, weight in zip(self.weights_read, weights)}
        revived = replicate(model, lambda tensor: unplaced.pop(id(tensor), tensor))
        # What the copy does not own, such as a global, cannot be put back.
        found = self.guard(revived) if isinstance(found, str) else found
        if isinstance(found, str) or not all(
            torch.equal(found[position], weight)
            for position, weight in zip(self.weights_read, weights)
            if id(held[position]) in unplaced
        ):
            raise RuntimeError(
                "a global that the cell reads has changed since scan was called, so the cell cannot be run again "
                "for a higher derivative; change it after backward, or make it an attribute of the cell"
            )
        return revived


def capture(cell: nn.Module, weights: dict[str, Tensor], guard: Guard, signature: Signature, rows: int) -> Capture:
    sizes = [size for slot in signature.inputs + signature.state for size in slot.features]
    sizes += [size for weight in weights.values() for size in weight.shape]
    counts = [count for count in _ROW_COUNTS if all(size % count for size in sizes if size)]
    with isolated(signature.grad_enabled), torch.autocast(signature.inputs[0].device.type, enabled=False):
        sampler, following = with_fitting_integers(lambda sampler: _try_step(cell, signature, sampler))
        for _ in signature.state if signature.autocast else ():  # a precision may pass from one leaf to the next
            signature = signature._replace(state=tuple(map(_settled, signature.state, following)))
            following = _try_step(cell, signature, sampler)[1]
        first, second = (trace(cell, weights, signature, count) for count in (*counts, *_ROW_COUNTS)[:2])
        if (node := _first_difference(first.step, second.step)) is not None:
            raise NotFusable(
                f"what it computes at {node.source} depends on the number of rows, or changes from call to call"
            )
        crosscheck(cell, list(weights.values()), signature, first.step, rows, sampler)
        placeholders: dict[int, Tensor] = {}
        template = replicate(cell, lambda tensor: placeholders.setdefault(id(tensor), _placeholder(tensor)))
    return Capture(
        Program(first.graph, first.step),
        signature,
        first.output_structure,
        first.output_slots,
        first.weights_read,
        guard,
        template,
        [placeholders.get(id(weight)) for weight in weights.values()],
    )


def _placeholder(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _settled(slot: Slot, following: Tensor) -> Slot:
    """Under autocast, the state has from the first step the precision that the cell gives it."""
    floats = slot.dtype.is_floating_point and following.is_floating_point()
    return slot._replace(dtype=following.dtype) if floats else slot


def _try_step(cell: nn.Module, signature: Signature, sampler: Sampler) -> tuple[Sampler, list[Tensor]]:
    """Looks for effects on real tensors, so that a cell that stores what it computes never gets to store a fake one."""
    samples = [[sampler.rows(slot, ROWS) for slot in slots] for slots in (signature.inputs, signature.state)]
    try:
        with trial(cell, sampler.weight) as run, signature.casting(), rehearsed():
            stepped = take_step(run.cell, signature.form, *samples)
    except Exception as error:
        raise NotFusable(f"it fails on made-up input ({first_line(error)})") from error
    if run.effect:
        raise NotFusable(run.effect)
    return sampler, stepped.state


def _first_difference(first: Step, second: Step) -> Node | None:
    def spell(step: Step) -> tuple[list[Node], list[object]]:
        nodes = ancestors(step.results())
        order = {node: position for position, node in enumerate(nodes)}
        lines = [(n.op, [order[arg] for arg in n.args], repr(n.params), n.shape, n.dtype, n.kind) for n in nodes]
        noise = [(draw.node.params, draw.node.shape, *draw[1:]) for draw in step.noise]
        return nodes, [*lines, [[node and order[node] for node in step.results()], noise]]

    (nodes, ours), (_, theirs) = spell(first), spell(second)
    return next((node for node, a, b in zip([*nodes, nodes[-1]], ours, theirs) if a != b), None)
