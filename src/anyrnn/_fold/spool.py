"""Records on disk, written in order and read in any, that go away with the object."""

import contextlib
import io
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch
from torch import Tensor

_PREFIX = "anyrnn-spool-"


class Spool:
    """A record is its pickle, then its tensors' bytes, with its size before and behind. Only this process reads it."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self._folder = tempfile.gettempdir() if folder is None else os.fspath(folder)
        with self._explained():
            os.makedirs(self._folder, exist_ok=True)
            _remove_abandoned(self._folder)
            handle, path = tempfile.mkstemp(prefix=_PREFIX, dir=self._folder)
        self._file: BinaryIO = open(handle, "r+b", buffering=0)  # noqa: SIM115
        self._remove = weakref.finalize(self, _remove, self._file, path, os.getpid())
        self._end, self._lock = 0, threading.Lock()
        _try_lock(handle)

    def close(self) -> None:
        self._remove()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"fold could not write what backward needs to {self._folder}: {error.strerror}; "
                "make room there, or pass another folder as spool=",
            ) from error

    def append(self, record: Any) -> None:
        pickler = _Writer(head := io.BytesIO())
        pickler.dump(record)
        # Not `getbuffer`, which crashes Python 3.12 when an error leaves it to the garbage collector.
        parts = [memoryview(head.getvalue()), *map(_bytes_of, pickler.tensors)]
        size = sum(part.nbytes for part in parts)
        sizes = memoryview(size.to_bytes(8, "little") + parts[0].nbytes.to_bytes(8, "little"))
        with self._explained():
            for part in (sizes, *parts, sizes):
                while part.nbytes:
                    part = part[self._file.write(part) :]
        self._end += size + 32

    def forwards(self) -> Iterator[Any]:
        start = 0
        while start < self._end:
            record, start = self._record_at(start)
            yield record

    def backwards(self) -> Iterator[Any]:
        start = self._end
        while start:
            with self._lock:
                self._file.seek(start - 16)
                start -= int.from_bytes(self._read(8), "little") + 32
            yield self._record_at(start)[0]

    def _record_at(self, start: int) -> tuple[Any, int]:
        with self._lock:
            self._file.seek(start)
            size, head = (int.from_bytes(self._read(8), "little") for _ in range(2))
            record = _Reader(io.BytesIO(self._read(head)), self._file).load()
        return record, start + size + 32

    def _read(self, size: int) -> bytearray:
        _fill(self._file, memoryview(data := bytearray(size)))
        return data


class _Writer(pickle.Pickler):
    """Left to itself, pickle would copy a view's whole storage, and copy it twice."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested or value.is_quantized:
            return None
        self.tensors.append(value.detach().resolve_conj().resolve_neg().cpu())
        return tuple(value.shape), value.dtype, value.device


class _Reader(pickle.Unpickler):
    def __init__(self, head: BinaryIO, file: BinaryIO) -> None:
        super().__init__(head)
        self._file = file

    def persistent_load(self, described: Any) -> Tensor:
        shape, dtype, device = described
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        _fill(self._file, _bytes_of(tensor))
        return tensor.to(device)


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


def _fill(file: Any, target: memoryview) -> None:
    while target.nbytes:
        if not (count := file.readinto(target)):
            raise OSError("fold's spool file has been cut short since it was written")
        target = target[count:]


def _remove(file: BinaryIO, path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker's copy
        with contextlib.suppress(OSError), file:
            file.truncate(0)  # a forked worker may hold it open
        with contextlib.suppress(OSError):
            os.remove(path)


def _try_lock(handle: int) -> bool:
    if sys.platform == "win32":  # which removes no file that is open
        return True
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _remove_abandoned(folder: str) -> None:
    """Those of killed processes, whose locks have ended with them. A file in use stays readable even if removed."""
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if name.startswith(_PREFIX) and os.path.isfile(path):
            with contextlib.suppress(OSError):
                with open(path, "rb") as file:
                    is_free = _try_lock(file.fileno())
                if is_free:
                    os.remove(path)
