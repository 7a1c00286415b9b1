"""Gives torch's CPU build a CUDA device, as a pytest plugin. `make test-cuda` builds its C++ half and loads it.

Everything above the device is torch's own: CUDA's autocast, the choice of ops for CUDA tensors, and the device's thread
in backward. Below it, ops run on the CPU and kernels in Triton's interpreter. There are no streams, graphs or cuDNN.
"""

import ctypes
import os
import types

os.environ.update(TRITON_INTERPRET="1", OMP_WAIT_POLICY="PASSIVE")
library = ctypes.CDLL(os.environ["EMULATED_CUDA"])  # torch looks for CUDA once, as it is imported

import pytest  # noqa: E402
import torch  # noqa: E402
from torch._decomp import decomposition_table  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402

from anyrnn._codegen.triton import graphs, jit  # noqa: E402

aten, own = torch.ops.aten, torch.ops.emulated_cuda


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def fused_lstm_cell(from_x, from_h, c, bias_x=None, bias_h=None):
    gates = sum(wide(part) for part in (from_x, from_h, bias_x, bias_h) if part is not None)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return tuple(leaf.to(from_x.dtype) for leaf in (o * c.tanh(), c, torch.cat([i, f, g, o], 1)))


def fused_lstm_cell_backward(to_h, to_c, old_c, c, gates, has_bias):
    (i, f, g, o), squashed = wide(gates).chunk(4, 1), wide(c).tanh()
    to_h, to_c = (torch.zeros_like(squashed) if grad is None else wide(grad) for grad in (to_h, to_c))
    to_c = to_c + to_h * o * (1 - squashed**2)
    slopes = [to_c * g * i * (1 - i), to_c * old_c * f * (1 - f), to_c * i * (1 - g**2), to_h * squashed * o * (1 - o)]
    to_gates = torch.cat(slopes, 1).to(c.dtype)
    return to_gates, (to_c * f).to(c.dtype), to_gates.sum(0) if has_bias else None


def fused_gru_cell(from_x, from_h, h, bias_x=None, bias_h=None):
    (r, z, n), (h_r, h_z, h_n) = (
        (wide(part) + (0 if bias is None else bias)).chunk(3, 1) for part, bias in ((from_x, bias_x), (from_h, bias_h))
    )
    r, z = (r + h_r).sigmoid(), (z + h_z).sigmoid()
    n = (n + r * h_n).tanh()
    return (n + z * (h - n)).to(from_x.dtype), torch.cat([r, z, n, h, h_n], 1).to(from_x.dtype)


def fused_gru_cell_backward(grad, kept, has_bias):
    r, z, n, h, h_n = wide(kept).chunk(5, 1)
    to_z, to_n = grad * (h - n) * z * (1 - z), grad * (1 - z) * (1 - n**2)
    to_x, to_h = (torch.cat([to_n * h_n * r * (1 - r), to_z, last], 1).to(grad.dtype) for last in (to_n, to_n * r))
    return to_x, to_h, (grad * z).to(grad.dtype), *(side.sum(0) if has_bias else None for side in (to_x, to_h))


# The CPU has no kernel for these, or one with other dtypes.
DECOMPOSED = (
    "_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data",
    "native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward",
)  # fmt: skip
IN_PYTHON = {
    "_thnn_fused_lstm_cell": fused_lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": fused_lstm_cell_backward,
    "_thnn_fused_gru_cell": fused_gru_cell,
    "_thnn_fused_gru_cell_backward": fused_gru_cell_backward,
    **{name: decomposition_table[getattr(aten, name).default] for name in DECOMPOSED},
}
# These have one kernel for all devices, which then looks for the device's own code.
SHARED = ("copy_",)

kernels = torch.library.Library("aten", "IMPL", "CUDA")
for name, kernel in IN_PYTHON.items():
    kernels.impl(name, kernel)
for name in torch._C._dispatch_get_all_op_names():
    short = name.removeprefix("aten::")
    runs_on_cpu = short in SHARED or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
    if runs_on_cpu and short != name and short not in IN_PYTHON:
        library.run_on_host_too(short.encode())


def set_rng_state(state, *_):
    with torch._C._DisableFuncTorch():
        own.set_rng_state(state)


def get_rng_state(*_):
    with torch._C._DisableFuncTorch():
        return own.get_rng_state()


def seed(number):
    set_rng_state(torch.Generator().manual_seed(number ^ 1).get_state())  # other numbers than the CPU's


def as_torchs(function):
    """A watched step tells torch's code from the user's by its module."""
    return types.FunctionType(function.__code__, globals() | {"__name__": "torch.cuda.random"})


vars(torch.cuda).update(
    _lazy_init=lambda: None,
    is_available=lambda: True,
    is_initialized=lambda: True,
    is_bf16_supported=lambda *_, **__: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    _exchange_device=lambda _: 0,
    _maybe_exchange_device=lambda _: 0,
    get_device_properties=lambda *_: types.SimpleNamespace(name="emulated", major=9, minor=0),
    is_current_stream_capturing=lambda: False,
    Event=lambda: types.SimpleNamespace(record=lambda: None, synchronize=lambda: None),
    get_rng_state=as_torchs(get_rng_state),
    set_rng_state=as_torchs(set_rng_state),
    manual_seed_all=seed,
)
graphs.can_capture = lambda device: False
torch.backends.cudnn.is_acceptable = lambda tensor: tensor.is_cuda  # so that layers try to flatten their weights


def launch_on_host(kernel, count, arguments, device, launch=jit.launch):
    strays = [name for name, tensor in zip(kernel.pointers, arguments) if tensor.device != device]
    assert not strays, f"a kernel on {device} is given {strays} from elsewhere"
    launch(kernel, count, tree_map_only(torch.Tensor, lambda leaf: own.on_host(leaf.detach()), arguments), device)


jit.launch = launch_on_host


def pytest_runtest_setup(item):
    if any(mark.kwargs.get("real") for mark in item.iter_markers("gpu")):
        pytest.skip("the GPU is emulated")
