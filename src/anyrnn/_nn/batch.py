"""Brings the arguments of torch's layers to one form, and the results back."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anyrnn._batch.flags import lies_on, read_event_flags, read_flags, to_array
from anyrnn._batch.packed import data_of, is_unpadded, read_index, read_packed_flags
from anyrnn._core.errors import describe


class Batch(NamedTuple):
    x: Any  # `[T, B, features]`, packed or jagged
    state: tuple[Tensor, ...] | None  # each `[depths * directions, B, size]`
    batch_first: bool
    unbatched: bool

    def time_first(self, lengths: Any, **flags: Any) -> dict[str, Any]:
        """The keywords for `x`."""
        if is_unpadded(self.x):
            index = read_index(self.x, "input")
            flags = {name: read_packed_flags(of, name, index, self.batch_first) for name, of in flags.items()}
        elif self.unbatched:
            if lengths is not None and not to_array(lengths, "lengths").ndim:
                lengths = lengths[None] if isinstance(lengths, Tensor) else np.asarray([lengths])
            columns = {name: read_event_flags(of, name, len(self.x)) for name, of in flags.items()}
            flags = {name: None if of is None else of[:, None] for name, of in columns.items()}
        else:
            steps, rows = self.x.shape[:2]

            def turned(name: str, of: Any) -> Any:
                if lies_on(self.x.device, of, (rows, steps) if self.batch_first else (steps, rows)):
                    return of.T if self.batch_first else of
                return read_flags(of, name, steps, rows, self.batch_first)

            flags = {name: turned(name, of) for name, of in flags.items()}
        return {"lengths": lengths, **flags}

    def as_given(self, y: Any, state: tuple[Tensor, ...]) -> tuple[Any, Any]:
        if self.unbatched:
            y, state = y.squeeze(1), tuple([leaf.squeeze(1) for leaf in state])
        elif self.batch_first and not is_unpadded(y):
            y = y.transpose(0, 1)  # torch's is such a view too, and a dropout behind it draws in the order of memory
        return y, state if len(state) > 1 else state[0]


def read_batch(layer: nn.RNNBase, input: Any, hx: Any) -> Batch:
    """Sizes and dtypes are checked by the layer's own methods, which raise torch's errors."""
    name, sizes, unbatched = type(layer).__name__, None, False
    if is_unpadded(input):
        x, checked = input, data_of(input)
        sizes = torch.tensor([len(read_index(input, "input").lengths)], device="cpu")
    elif not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor or a PackedSequence, but is a {type(input).__name__}")
    elif input.dim() not in (2, 3):
        raise ValueError(f"input to {name} must be 2D or 3D, but is {describe(input)}")
    else:
        unbatched = input.dim() == 2
        checked = input.unsqueeze(0 if layer.batch_first else 1) if unbatched else input
        x = checked.transpose(0, 1) if layer.batch_first else checked
    layer.check_input(checked, sizes)
    state = None if hx is None else read_state(layer, hx, checked, sizes, unbatched)
    return Batch(x, state, layer.batch_first, unbatched)


def read_state(
    layer: nn.RNNBase, hx: Any, x: Tensor, sizes: Tensor | None, unbatched: bool = False
) -> tuple[Tensor, ...]:
    """`x` has a batch axis, or is the data of packed rows with these batch `sizes`."""
    name, paired = type(layer).__name__, layer.mode == "LSTM"
    leaves = hx if paired and isinstance(hx, (tuple, list)) else [hx]
    if len(leaves) != 1 + paired or not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"hx of {name} must be {'a pair of tensors, (h, c)' if paired else 'one tensor'}, but is not")
    if any(leaf.dim() != 3 - unbatched for leaf in leaves):
        raise RuntimeError(
            f"hx must be {3 - unbatched}-D for {'unbatched' if unbatched else 'batched'} input, "
            f"but is {', '.join(map(describe, leaves))}"
        )
    state = tuple([leaf.unsqueeze(1) if unbatched else leaf for leaf in leaves])
    expected = layer.get_expected_hidden_size(x, sizes)
    if paired:
        layer.check_hidden_size(state[0], expected, "Expected hidden[0] size {}, got {}")
        layer.check_hidden_size(state[1], (*expected[:2], layer.hidden_size), "Expected hidden[1] size {}, got {}")
    else:
        layer.check_hidden_size(state[0], expected)
    for leaf in leaves:
        if leaf.device != x.device or (leaf.dtype != x.dtype and not _is_autocast(leaf)):
            raise RuntimeError(
                f"hx of {name} must be {x.dtype} on {x.device}, as the input is, but is {leaf.dtype} on {leaf.device}"
            )
    return state


def _is_autocast(leaf: Tensor) -> bool:
    kind = leaf.device.type
    return leaf.is_floating_point() and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
