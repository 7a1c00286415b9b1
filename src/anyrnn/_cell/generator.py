"""The state of torch's default generator on a device."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def drawing_again(device: torch.device, state: Tensor | None) -> Iterator[None]:
    """From an earlier `random_state`, if there is one. The caller's generator is as it was afterwards."""
    if state is None:
        yield
        return
    present = random_state(device)
    try:
        _set_random_state(device, state)
        yield
    finally:
        _set_random_state(device, present)
