"""A number that a process shares with its own DataLoader workers, persistent ones too, and with no other."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info


class Epoch:
    def __init__(self, shared: bool) -> None:
        self._number, self._owner, self._cell = 0, os.getpid(), _cell(0) if shared else None

    def set(self, number: int) -> None:
        self._number = number
        self._own().fill_(number)

    def get(self) -> int:
        return int(self._own())

    def _own(self) -> Tensor:
        if self._cell is None or (self._owner != os.getpid() and get_worker_info() is None):
            self._owner, self._cell = os.getpid(), _cell(self._number)
        return self._cell

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._cell is not None and not self._cell.is_shared():  # a plain copy
            self._owner, self._cell = os.getpid(), _cell(self._number)


def _cell(number: int) -> Tensor:
    with torch.inference_mode(False):
        cell = torch.tensor(number, device="cpu")
    with contextlib.suppress(RuntimeError):  # without shared memory there are no workers either
        cell.share_memory_()
    return cell
