"""Compares a traced step with the cell itself, on real numbers.

A trace on many rows cannot see `if len(x) == 1`, and the meaning of `scan` is that of each row alone. The
comparison is also a net under the lowering rules.
"""

import torch
from torch import Tensor, nn

from anyrnn._capture.signature import Signature
from anyrnn._cell.call import gradients, take_step
from anyrnn._cell.samples import Sampler, Slot
from anyrnn._cell.sandbox import trial
from anyrnn._compiler.evaluate import Evaluator
from anyrnn._compiler.ir import Step, ancestors
from anyrnn._errors import NotFusable, first_line

MAX_ROWS = 1024
TOLERANCE = 3e-4
# Rounding can tip one sample over a threshold; a real difference shows in every draw.
DRAWS = 3


def crosscheck(cell: nn.Module, weights: list[Tensor], signature: Signature, step: Step, rows: int) -> None:
    sampler = Sampler()
    copies = [
        sampler.weight(weight.detach()).requires_grad_(needed)
        for weight, needed in zip(weights, signature.weights_need_grad)
    ]
    by_id = dict(zip(map(id, weights), copies))
    nodes = [node for node in ancestors(step.results()) if node.op != "input"]
    evaluator = Evaluator(nodes, signature.inputs[0].device)

    def agrees(count: int, signed: bool) -> bool:
        inputs, state = (
            [sampler.rows(slot, count, signed) for slot in slots] for slots in (signature.inputs, signature.state)
        )
        for leaf, needed in zip(inputs + state, [*signature.inputs_need_grad, *step.next_state_grads]):
            leaf.requires_grad_(bool(needed))
        stepped = take_step(run.cell, signature.form, inputs, state)
        results = stepped.outputs + stepped.state
        upstream_nodes = step.output_grads + step.next_state_grads
        upstream = [
            sampler.rows(Slot.of(leaf), count, True) if node else None for node, leaf in zip(upstream_nodes, results)
        ]
        expected = [*results, *gradients(results, upstream, copies + inputs + state)]
        used = [copy if id(weight) in run.swapped else weight for weight, copy in zip(weights, copies)]
        values = {node: weight.detach().reshape(node.shape) for node, weight in zip(step.weights, used)}
        for node, given in zip([*step.inputs, *step.state, *upstream_nodes], [*inputs, *state, *upstream]):
            if node is not None and given is not None:
                values[node] = given.detach().reshape(count, *node.shape)
        evaluator(values, count)
        return all(
            _close(values[node] if node else None, tensor)
            for node, tensor in zip(step.results(), expected, strict=True)
        )

    with trial(cell, lambda tensor: by_id.get(id(tensor), tensor)) as run:
        for count, signed in dict.fromkeys([(1, False), (1, True), (2, True), (min(max(rows, 1), MAX_ROWS), True)]):
            batch = "one row" if count == 1 else f"{count} rows"
            try:
                same = any(agrees(count, signed) for _ in range(DRAWS))
            except Exception as error:
                raise NotFusable(f"it fails on {batch} ({first_line(error)})") from error
            if not same:
                raise NotFusable(f"on {batch} it does not compute what it does on many")
    if run.effect:
        raise NotFusable(run.effect)


def _close(found: Tensor | None, expected: Tensor | None) -> bool:
    if found is None or expected is None:
        return found is expected or not (expected if found is None else found).any()  # type: ignore[union-attr]
    if found.numel() != expected.numel():
        return False
    found, expected = found.reshape(-1).cpu().double(), expected.detach().reshape(-1).cpu().double()
    finite = expected.isfinite()
    if not torch.equal(finite, found.isfinite()):
        return False
    if not finite.any():
        return True
    return bool((found - expected)[finite].abs().max() <= TOLERANCE * expected[finite].abs().max().clamp(min=1))
