"""The state of torch's default generator on a device."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def devices_of(tensors: Iterable[Tensor]) -> list[torch.device]:
    """Where a module with these tensors may draw. It may have none, so every GPU counts once torch has started them."""
    devices = [torch.device("cpu")]
    if (kind := torch.accelerator.current_accelerator()) is not None:
        devices += [tensor.device for tensor in tensors if tensor.device.type == kind.type]
        if getattr(module := torch.get_device_module(kind), "is_initialized", bool)():
            devices += [torch.device(kind.type, index) for index in range(module.device_count())]
    return list(dict.fromkeys(devices))


def random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def get_draws(generator: torch.Generator | torch.device) -> bytes:
    """A device stands for its default generator."""
    return to_bytes(random_state(generator) if isinstance(generator, torch.device) else generator.get_state())


def set_draws(generator: torch.Generator | torch.device, draws: bytes) -> None:
    if isinstance(generator, torch.device):
        set_random_state(generator, from_bytes(draws))
    else:
        generator.set_state(from_bytes(draws))


@contextlib.contextmanager
def drawing_again(device: torch.device, state: Tensor | None) -> Iterator[None]:
    """From an earlier `random_state`, if there is one. The caller's generator is as it was afterwards."""
    if state is None:
        yield
        return
    present = random_state(device)
    try:
        set_random_state(device, state)
        yield
    finally:
        set_random_state(device, present)


def to_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
