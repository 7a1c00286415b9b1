"""A compiled call under torch.func's `vmap` and `grad`.

A `vmap` over inputs is more rows. One over weights, or around `grad`, where each sample has a gradient of its own for
the weights, is a run for each sample.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrnn._batch.layout import ARRAYS, Grid
from anyrnn._cell.step import gradients
from anyrnn._core.modes import name_of_transform, suspended_transforms
from anyrnn._run import autograd
from anyrnn._run.autograd import Grads, WholeRun
from anyrnn._run.route import kernels_take_transforms
from anyrnn._torch import add_batch_dim, in_transform, transform_stack, unwrap_batched, vmap_size

Dims = Sequence[int | None]


def run_transformed(run: WholeRun, tensors: list[Tensor]) -> list[Tensor]:
    levels = transform_stack()
    if not levels:
        differentiable = run.executor.program.interface.differentiable
        return list(autograd.apply(run, *tensors)) if differentiable else run.forward(tensors, False)[0]
    if name_of_transform(levels[-1].key()) == "Grad":
        return list(_Forward.apply(_Sample(run), *tensors))  # type: ignore[no-untyped-call]
    level, size = levels[-1].level(), vmap_size(levels[-1])
    tensors, dims = map(list, zip(*[unwrap_batched(tensor, level) for tensor in tensors]))
    with suspended_transforms(1):
        if any(dim is not None for dim in dims[: run.weights_end]):
            samples = [run_transformed(run.over(run.layout), sample) for sample in _samples(tensors, dims, size)]
            results, result_dims = _stacked(samples)
        else:
            results, result_dims = _as_rows(run, tensors, dims, size)
    return [add_batch_dim(result, dim, level) for result, dim in zip(results, result_dims)]


def _as_rows(run: WholeRun, tensors: list[Tensor], dims: Dims, size: int) -> tuple[list[Any], Dims]:
    grid = run.layout
    assert isinstance(grid, Grid)
    folded = tensors[: run.weights_end]
    for position in range(run.weights_end, len(tensors)):
        tensor, dim, axis = tensors[position], dims[position], int(position < run.sequences_end)
        if dim is None:
            tensor = tensor.unsqueeze(axis).expand(*tensor.shape[:axis], size, *tensor.shape[axis:])
        elif dim != axis:
            tensor = tensor.movedim(dim, axis)
        folded.append(tensor.flatten(axis, axis + 1))
    arrays: dict[str, Any] = {
        name: np.tile(array, size) for name in ARRAYS if (array := getattr(grid, name)) is not None
    }
    wide = run.over(Grid(grid.steps, size * grid.rows, **arrays, reverse=grid.reverse, batch_first=grid.batch_first))
    results, outputs = run_transformed(wide, folded), len(run.executor.program.interface.outputs)
    axes = [int(position < outputs) for position in range(len(results))]
    return [torch.unflatten(result, axis, (size, grid.rows)) for result, axis in zip(results, axes)], axes


def _samples(tensors: Sequence[Any], dims: Dims, size: int) -> list[list[Any]]:
    columns = [[tensor] * size if dim is None else tensor.unbind(dim) for tensor, dim in zip(tensors, dims)]
    return list(map(list, zip(*columns)))


def _applied(function: Any, tensors: Sequence[Any]) -> Any:
    """`apply` would take as long as a small sample, and is needed only for a transform or a graph further out."""
    if in_transform() or (torch.is_grad_enabled() and any(leaf is not None and leaf.requires_grad for leaf in tensors)):
        return function.apply
    return torch.no_grad()(function.forward)


def _stacked(samples: Sequence[Sequence[Any]]) -> tuple[Any, Any]:
    results = tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*samples))
    return results, tuple(None if result is None else 0 for result in results)


class _Sample:
    """A run and its tape. Under a `vmap` of its tensors, it has one of these for each sample instead."""

    def __init__(self, run: WholeRun) -> None:
        self.run, self.tape, self.samples = run.over(run.layout), list[Tensor](), list[_Sample]()


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(sample: _Sample, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, sample.tape = sample.run.forward(tensors, sample.run.executor.program.interface.differentiable)
        return tuple(results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.sample = inputs[0]
        autograd.save(ctx, ctx.sample.run, inputs[1:], [], output)

    @staticmethod
    def vmap(info: Any, dims: Any, sample: _Sample, *tensors: Tensor) -> Any:
        size, apply = info.batch_size, _applied(_Forward, tensors)
        sample.samples = [_Sample(sample.run) for _ in range(size)]
        return _stacked([apply(own, *each) for own, each in zip(sample.samples, _samples(tensors, dims[1:], size))])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needed, grads = ctx.saved_tensors, ctx.needs_input_grad[1:], autograd.dense(upstream)
        if all(grad is None for grad in grads):
            return (None,) * (len(needed) + 1)
        if not kernels_take_transforms():
            return None, *ctx.sample.run.backward_in_loop(tensors, grads)
        return None, *_Backward.apply(_Request(ctx.sample, needed), *tensors, *grads)  # type: ignore[no-untyped-call]


@dataclasses.dataclass
class _Request:
    sample: _Sample
    needed: Sequence[bool]


class _Backward(torch.autograd.Function):
    """Its tensors are those of forward, and then the gradients of the results."""

    @staticmethod
    def forward(request: _Request, *tensors: Any) -> tuple[Tensor | None, ...]:
        sample, count = request.sample, len(request.needed)
        grads = sample.run.backward(tensors[:count], sample.tape, list(tensors[count:]), request.needed)
        return tuple(grad if grad is None else grad.to(leaf.dtype) for grad, leaf in zip(grads, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.request = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, dims: Any, request: _Request, *tensors: Any) -> Any:
        """If only the gradients are mapped, as by `jacrev`, all samples have one tape."""
        was_mapped = any(dim is not None for dim in dims[1 : 1 + len(request.needed)])
        samples = request.sample.samples if was_mapped else [request.sample] * info.batch_size
        pairs, apply = zip(samples, _samples(tensors, dims[1:], info.batch_size)), _applied(_Backward, tensors)
        return _stacked([apply(_Request(sample, request.needed), *each) for sample, each in pairs])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, create_graph = ctx.request.needed, torch.is_grad_enabled()
        with torch.enable_grad():
            given: list[Any] = [leaf if leaf is None else leaf.view_as(leaf) for leaf in ctx.saved_tensors]
            for leaf, need in zip(given, needed):
                if need and not leaf.requires_grad:
                    leaf.requires_grad_()
            firsts: Grads = ctx.request.sample.run.backward_in_loop(given[: len(needed)], given[len(needed) :])
            pairs = [(first, grad) for first, grad in zip(firsts, upstream) if first is not None]
            sources = [torch.empty(0) if leaf is None else leaf for leaf in given]
            return None, *gradients([first for first, _ in pairs], [grad for _, grad in pairs], sources, create_graph)
