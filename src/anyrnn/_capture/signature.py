"""What a trace depends on, apart from the cell itself. The numbers of rows and steps are not part of it."""

from typing import NamedTuple

import torch

from anyrnn._cell.call import Form
from anyrnn._cell.samples import Slot


class Signature(NamedTuple):
    form: Form
    inputs: tuple[Slot, ...]
    constants: int  # so many of the inputs, the last, are the same at every step
    state: tuple[Slot, ...]
    grad_enabled: bool
    differentiable: bool  # grad is enabled, and some tensor requires it
    inputs_need_grad: tuple[bool, ...]
    weights_need_grad: tuple[bool, ...]
    default_dtype: torch.dtype
    sealed: bool  # every call brings the same weights, with the same values
    on_gpu: bool = False  # or for its kernels, which also compute in half precision
    autocast: torch.dtype | None = None

    def casting(self) -> torch.autocast:
        """Autocast as it was at the call. Its cache of weights would outlive a trace."""
        return torch.autocast(self.inputs[0].device.type, self.autocast, self.autocast is not None, cache_enabled=False)
