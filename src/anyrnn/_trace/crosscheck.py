"""Compares a traced step with the cell itself, on real numbers.

A trace on many rows cannot see `if len(x) == 1`, and the meaning of `scan` is that of each row alone. The
comparison is also a net under the lowering rules.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyrnn._batch.operands import Tokens
from anyrnn._cell.replica import replicate
from anyrnn._cell.step import gradients, take_step
from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.graph import MIXES_ROWS
from anyrnn._compiler.ir import HALVES, Draw, Kind, Node, StepGraph, ancestors
from anyrnn._compiler.sizes import FIXED, Extents
from anyrnn._core.compare import is_close
from anyrnn._core.errors import NotFusable, first_line
from anyrnn._core.modes import matmul_precision
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._trace.trace import Signature, Trace
from anyrnn._watch.guard import Draws, WriteGuard, checked_on_host
from anyrnn._watch.probe import MISFITS
from anyrnn._watch.record import Recording
from anyrnn._watch.sandbox import trial
from anyrnn._watch.watch import Record

MAX_ROWS = 1024
TOLERANCE, HALF_ROUNDINGS = 3e-4, 6
# Rounding can tip one sample over a threshold; a real difference shows in every draw.
DRAWS = 3
FEW_ROWS = 5


def tolerance_of(step: StepGraph, device: torch.device, has_layers: bool = False) -> float:
    nodes = ancestors(step.results())
    halves = {node.dtype for node in nodes}.intersection(HALVES)
    # TF32 has the precision of float16. cuDNN uses it by default, for convolutions and recurrent layers.
    may_use_cudnn = has_layers or any(node.op == "torch" and "conv" in node.params.name for node in nodes)
    if device.type != "cpu" and (may_use_cudnn or matmul_precision() == "tf32"):
        halves.add(torch.float16)
    return max([TOLERANCE, *(HALF_ROUNDINGS * torch.finfo(dtype).eps for dtype in halves)])


class Examples(NamedTuple):
    """Arguments for a step: made up, or for a cell that takes only some, such as a covariance, the call's own."""

    signature: Signature
    sampler: Sampler
    real: Tokens | None = None

    def step(self, count: int, signed: bool = False) -> list[list[Tensor]]:
        """The inputs and the state."""
        inputs, state = self._rows(count, signed)
        for at in self.signature.form.shared:
            inputs[at] = inputs[at][[0] * count]
        return [inputs, state]

    def _rows(self, count: int, signed: bool) -> list[list[Tensor]]:
        groups = self.signature.inputs, self.signature.state
        if self.real is None:
            return [[self.sampler.rows(spec, count, signed) for spec in specs] for specs in groups]
        rows = [row % len(self.real[0][0]) for row in range(count)]
        return [[leaf.detach()[rows].to(spec.dtype) for leaf, spec in zip(*pair)] for pair in zip(self.real, groups)]

    def weight(self, weight: Tensor) -> Tensor:
        return self.sampler.weight(weight) if self.real is None else weight.clone()


class Unfit(NotFusable):
    """The cell fails on these examples."""


def crosscheck(cell: nn.Module, record: Record, traced: Trace, examples: Examples, extents: Extents = FIXED) -> None:
    step, (signature, sampler, _) = traced.step, examples
    copies = [
        examples.weight(weight.detach()).requires_grad_(needed)
        for weight, needed in zip(record.weights, signature.weights_need_grad)
    ]
    swaps = dict(zip(map(id, record.weights), copies))
    held: dict[int, Tensor] = {}
    replica = replicate(cell, lambda tensor: held.setdefault(id(tensor), swaps.get(id(tensor), tensor)))
    numbers = {derived.position: derived.tensor(record.log.numbers) for derived in traced.derived}
    noise_of = [draw.given({("weights", at): number for at, number in numbers.items()}) for draw in step.noise]
    seeds = itertools.count()
    nodes = [node for node in ancestors(step.results()) if node.op != "input"]
    device = signature.inputs[0].device
    has_layers = any(isinstance(module, nn.RNNBase) for module in cell.modules())
    evaluator, tolerance = Evaluator(nodes, device), tolerance_of(step, device, has_layers)
    on_rows = [node for node in nodes if node.op == "torch" and any(arg.kind is Kind.ROW for arg in node.args)]

    def agrees(count: int, signed: bool) -> bool:
        inputs, state = examples.step(count, signed)
        state = [leaf.to(node.dtype) for leaf, node in zip(state, step.state)]  # as autocast has settled it
        for leaf, needed in zip(inputs + state, [*signature.inputs_need_grad, *step.next_state_grads]):
            leaf.requires_grad_(bool(needed))
        seed = next(seeds)
        with WriteGuard(lambda _: False, Draws(seed)):
            noise = {draw.node: _drawn(draw, count, device, extents) for draw in noise_of}
        recording = Recording(Draws(seed), dict(swaps), answers=record.log.answers)
        with signature.casting(), trial(replica, recording) as run:
            stepped = take_step(replica, signature.form, inputs, state)
        results = stepped.outputs + stepped.state
        if [leaf.dtype for leaf in results] != [node.dtype for node in step.outputs + step.next_state]:
            return False
        upstream_nodes = step.output_grads + step.next_state_grads
        upstream = [
            sampler.rows(RowSpec.of(leaf), count, True) if node else None for node, leaf in zip(upstream_nodes, results)
        ]
        expected = [*results, *gradients(results, upstream, copies + inputs + state)]
        # A weight that each step makes anew has no copy there.
        read = set(map(id, run.log.weights))
        used = [
            copy if id(copy) in read or id(weight) in held else weight for weight, copy in zip(record.weights, copies)
        ]
        values = {node: weight.detach().reshape(node.shape) for node, weight in zip(step.weights, used)}
        values |= {traced.graph.input("weights", at, (), number.dtype): number for at, number in numbers.items()}
        for node, given in zip([*step.inputs, *step.state, *upstream_nodes], [*inputs, *state, *upstream]):
            if node is not None and given is not None:
                values[node] = given.detach().reshape(count, *extents.shape(node.shape))
        values = evaluator(values | noise, count, extents)
        pairs = zip(step.results(), expected, strict=True)
        same = all(is_close(values[node] if node else None, tensor, tolerance) for node, tensor in pairs)
        # The weights' gradients go first, since they may be most of the memory.
        del pairs, expected
        values = {node: value for node, value in values.items() if node.kind is not Kind.SUMMED}
        for node in on_rows if count == FEW_ROWS else ():
            if not _keeps_rows_apart(node, values, sampler, tolerance, extents):
                raise NotFusable(f"{node.params.name} at {node.source} {MIXES_ROWS}")
        return same

    trials = [(FEW_ROWS, False)] if on_rows else []
    trials += [(1, False), (1, True), (2, True), (min(record.rows, MAX_ROWS), True)]
    for count, signed in dict.fromkeys([(1, False), (1, True)] if signature.form.is_one_row else trials):
        batch = "one row" if count == 1 else f"{count} rows"
        try:
            same = any(agrees(count, signed) for _ in range(DRAWS))
        except NotFusable:
            raise
        except Exception as error:
            if signed and step.noise:  # made-up numbers need not be probabilities
                continue
            raise Unfit(f"it fails on {batch} ({first_line(error)})") from error
        if not same:
            failure = Unfit if traced.requirements else NotFusable  # a made-up matrix may be nearly singular
            raise failure(f"on {batch} it does not compute what it does on many")


def _drawn(draw: Draw, rows: int, device: torch.device, extents: Extents) -> Tensor:
    spec, draw = (
        RowSpec(extents.shape(draw.node.shape), draw.node.dtype, device),
        draw._replace(outer=extents(draw.outer)),
    )
    return draw.fill(spec.zeros(rows) if draw.node.kind is Kind.ROW else spec.zeros())


def _keeps_rows_apart(node: Node, values: Values, sampler: Sampler, tolerance: float, extents: Extents) -> bool:
    """An op that is left to torch must give each row what it gives that row alone, or else the sum of those."""
    evaluate = Evaluator([node], next(values[arg].device for arg in node.args if arg.kind is Kind.ROW))

    def alone(args: Values, row: int) -> Tensor:
        own = {arg: value[row : row + 1] if arg.kind is Kind.ROW else value for arg, value in args.items()}
        return evaluate(own, 1, extents)[node]

    def holds(args: Values) -> bool:
        if node.kind is Kind.ROW:
            expected = torch.cat([alone(args, row) for row in range(FEW_ROWS)])
        else:
            expected = alone(args, 0).clone()
            for row in range(1, FEW_ROWS):
                expected += alone(args, row)
        return is_close(evaluate(dict(args), FEW_ROWS, extents)[node], expected, tolerance)

    given = {arg: values[arg] for arg in node.args}
    if not holds(given):
        return False
    # Once more, in case the rows happened to be alike. Integers beside floats may be indices that nothing checks.
    rows = [arg for arg in node.args if arg.kind is Kind.ROW]
    for arg in [arg for arg in rows if arg.dtype.is_floating_point or arg.dtype.is_complex] or rows:
        shaken = sampler.rows(RowSpec(extents.shape(arg.shape), torch.float32, given[arg].device), FEW_ROWS)
        given[arg] = given[arg] + shaken if arg.dtype.is_floating_point else (shaken > 0.5).to(arg.dtype)
    try:
        with checked_on_host():
            return holds(given)
    except MISFITS:
        return True
