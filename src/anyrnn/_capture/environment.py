"""The state of torch around a call, and tensors that are not plain memory."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals

from anyrnn._cell.sandbox import is_trial
from anyrnn._torch import without_saved_tensor_hooks
from anyrnn._transfer import CPU

_PLAIN = (Tensor, nn.Parameter)
_STRIDED = torch.strided
_has_storage = torch._C._has_storage


def find_obstacle(tensors: Iterable[Tensor], device: torch.device, casts: bool = False) -> str | None:
    """Why this call must go through torch's own ops, where transforms, modes and subclasses can see them.

    With `casts`, the backend follows autocast itself.
    """
    if torch._C._are_functorch_transforms_active():
        return "it is called under a torch.func transform"
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or is_trial():
        return "it is called under a tracer or a TorchDispatchMode"
    if device != CPU and device.type == "meta":
        return "its tensors are on the meta device"
    if not casts and autocast_dtype(device):
        return "it is called under autocast"
    if (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    ):
        return "a hook is registered for all modules, and must run at every step"
    return find_unplain(tensors)


def find_unplain(tensors: Iterable[Tensor]) -> str | None:
    forward_mode = forward_ad._current_level >= 0
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return f"it is given a tensor of the subclass {type(tensor).__name__}"
        if tensor.layout is not _STRIDED or not _has_storage(tensor):
            return "it is given a sparse or batched tensor"
        if forward_mode and forward_ad.unpack_dual(tensor).tangent is not None:
            return "it is given a dual tensor of forward-mode autograd"
    return None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def matmul_precision() -> str:
    """Of float32 products on a GPU."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def is_intercepted() -> bool:
    """A quick and rough test, which holds whenever torch's state could be an obstacle, and during backward."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._is_any_autocast_enabled()
        or torch._C._current_graph_task_id() != -1
        or forward_ad._current_level >= 0
        or (torch._C._len_torch_function_stack() > 0 and is_trial())
    )


def is_transformed(tensors: Iterable[Tensor]) -> bool:
    """The tensors stand for more than their values, so they cannot be copied about outside the graph."""
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing() or forward_ad._current_level >= 0:
        return True
    return any(type(tensor) not in _PLAIN or tensor.is_meta or not torch._C._has_storage(tensor) for tensor in tensors)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """During backward: `retain_graph` holds."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def isolated(grad: bool) -> Iterator[None]:
    """Hides the caller's autograd settings from a trial run, and the run from a checkpoint around the call.

    Its backward stays on this thread. A GPU's own thread may be in another backward, waiting for a lock held here.
    """
    with (
        without_saved_tensor_hooks(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def uncompiled(cell: nn.Module) -> nn.Module:
    """The module inside the wrapper that `torch.compile(cell)` returns."""
    inner = cell._modules.get("_orig_mod") if type(cell).__name__ == "OptimizedModule" else None
    return cell if inner is None else inner
