"""Where the GPU kernels run in tests: on a GPU if there is one, and otherwise under Triton's interpreter, watched.

The interpreter runs a program's threads as one, so it would not show a missing barrier. The watch does.
"""

import contextlib
import importlib.util
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import anyrnn
from anyrnn._cell.replica import replicate

HAS_TRITON = importlib.util.find_spec("triton") is not None
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
if DEVICE.type == "cuda":  # the tests' tolerances are those of float32, forward and backward
    torch.backends.cudnn.allow_tf32 = False


def _is_packed(tree):
    return isinstance(tree, torch.nn.utils.rnn.PackedSequence)


def moved(tree, device):
    kinds = (torch.Tensor, torch.nn.utils.rnn.PackedSequence)
    return tree_map_only(kinds, lambda leaf: leaf.to(device), tree, is_leaf=_is_packed)


def scan(cell, x, state, **options):
    """With arguments and results on the CPU. Gradients find their way back."""
    if DEVICE.type == "cpu":
        return anyrnn.scan(cell, x, state, **options)
    x, state, options = moved((x, state, options), DEVICE)
    return moved(anyrnn.scan(replicate(cell, lambda weight: weight.to(DEVICE)), x, state, **options), "cpu")


class Watch:
    """Of one launch. Each element is stamped with the program that last read or wrote it, and its count of barriers."""

    def __init__(self, kernel, arguments):
        self.tensors = [(name, tensor) for name, tensor in zip(kernel.pointers, arguments) if tensor.numel()]
        self.stamps, self.program, self.barriers = {}, 0, 0

    def access(self, addresses, mask, writes):
        addresses = addresses[np.broadcast_to(mask != 0, addresses.shape)].astype(np.int64)
        if not addresses.size:
            return
        for name, tensor in self.tensors:  # noqa: B007
            if 0 <= addresses[0] - tensor.data_ptr() < tensor.nbytes:
                break
        at = (addresses - tensor.data_ptr()) // tensor.itemsize
        assert at.min() >= 0 and at.max() < tensor.numel(), f"a kernel reaches outside {name}"
        if name == "failed" or name.startswith(("shared", "matrix", "turned")):
            assert writes == (name == "failed")
            return
        if tensor.data_ptr() not in self.stamps:
            self.stamps[tensor.data_ptr()] = np.full((2, tensor.numel()), -1)
        read, written = self.stamps[tensor.data_ptr()]
        now = self.program << 32 | self.barriers
        # A sum is stored after the load that it comes from.
        for earlier in [written[at], read[at]] if writes and "sum" not in name else [written[at]]:
            assert not (earlier == now).any(), f"a barrier is missing before a use of {name}"
            assert ((earlier < 0) | (earlier >> 32 == self.program)).all(), f"two programs share {name}"
        (written if writes else read)[at] = now


@contextlib.contextmanager
def watched():
    """Gives the list of the kernels launched. Memory that should not be read before it is written starts as NaN."""
    if not HAS_TRITON:
        yield []
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    from anyrnn._codegen.triton import jit, launch

    run, launched, watch = jit.launch, [], None

    def watched_launch(kernel, count, arguments, device):
        nonlocal watch
        watch = Watch(kernel, arguments)
        launched.append(kernel)
        run(kernel, count, arguments, device)

    def noting(method, note):
        original = getattr(builder, method)
        stack.enter_context(mock.patch.object(builder, method, lambda *args: (note(*args), original(*args))[1]))

    def dirty(shape, dtype, device):
        return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 255, dtype=torch.uint8, device=device).view(dtype)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(jit, "launch", watched_launch))
        stack.enter_context(mock.patch.object(launch, "allocate", dirty))
        if DEVICE.type == "cpu":
            noting("create_masked_load", lambda at, mask, *_: watch.access(at.data, mask.data, False))
            noting("create_masked_store", lambda at, _, mask, *__: watch.access(at.data, mask.data, True))
            noting("create_barrier", lambda *_: setattr(watch, "barriers", watch.barriers + 1))
            noting("set_grid_idx", lambda program, *_: setattr(watch, "program", program))
        yield launched
