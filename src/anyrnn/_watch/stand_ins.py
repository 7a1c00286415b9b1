"""Plain tensors in place of those that a step cannot be watched on: torch.func's wrappers, and a tracer's fakes."""

import torch
from torch import Tensor, nn

from anyrnn._cell.replica import swapped
from anyrnn._cell.stock import is_stock
from anyrnn._core.errors import NotFusable
from anyrnn._core.modes import has_values
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._torch import (
    FakeTensor,
    FunctionalTensor,
    batch_dim_of,
    count_dispatch_modes,
    is_wrapped,
    unwrapped,
    without_torch_function,
)
from anyrnn._watch.snapshot import ObjectSnapshot


class StandIns:
    """For use where transforms and tracers are suspended."""

    def __init__(self) -> None:
        self._made: dict[int, Tensor] = {}  # by the id of the original
        self._originals: dict[int, Tensor] = {}  # by the id of the stand-in

    def of(self, tensor: Tensor) -> Tensor:
        with without_torch_function():  # a watched step may be the first to meet it
            if id(tensor) not in self._made:
                if count_dispatch_modes() or not _needs_stand_in(tensor):  # anyrnn's own trace has fakes too
                    return tensor
                made = self._made[id(tensor)] = _first_sample(tensor) if is_wrapped(tensor) else made_up_weight(tensor)
                self._originals[id(made)] = tensor
        return self._made[id(tensor)]

    def remember(self, made: list[Tensor], originals: list[Tensor]) -> None:
        self._originals.update(zip(map(id, made), map(self.original, originals)))

    def original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(id(tensor), tensor)

    def cell(self, cell: nn.Module, always: bool = False) -> nn.Module:
        """Unless `always`, it is the cell itself if no tensor that its code names needs a stand-in."""
        if not always:
            named = list(cell.parameters()) + ([] if is_stock(cell) else ObjectSnapshot(cell).tensors)
            if all(map(has_values, named)):
                return cell
        return swapped(cell, self.of)


def _needs_stand_in(tensor: Tensor) -> bool:
    return is_wrapped(tensor) or isinstance(tensor, (FakeTensor, FunctionalTensor))


def _first_sample(tensor: Tensor) -> Tensor:
    requires_grad, batch_dims = False, []
    while is_wrapped(tensor):
        requires_grad |= tensor.requires_grad
        batch_dims.append(batch_dim_of(tensor))
        tensor = unwrapped(tensor)
    sample = tensor.detach()
    for dim in reversed([dim for dim in batch_dims if dim >= 0]):
        if not sample.shape[dim]:
            raise NotFusable("vmap maps it over nothing")
        sample = sample.select(dim, 0)
    if requires_grad or tensor.requires_grad:
        return (sample.clone() if sample.is_inference() else sample).requires_grad_()
    return sample


def made_up_weight(like: Tensor) -> Tensor:
    """A matrix is small and of both signs, so that no gate saturates. A vector may be a variance."""
    spec = RowSpec(tuple(map(int, like.shape)), like.dtype, like.device)
    is_matrix = like.dim() > 1 and like.is_floating_point()
    values = Sampler().rows(spec, 1, signed=is_matrix)[0]
    scaled = values * max(values[:1].numel(), 1) ** -0.5 if is_matrix else values.clone()
    with torch.enable_grad():
        return scaled.requires_grad_(like.requires_grad)
