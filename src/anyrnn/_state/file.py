"""A snapshot in one safetensors file, which is replaced whole or not at all."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from anyrnn._core.errors import dtype_name
from anyrnn._state.snapshot import Snapshot, Unreadable, require_known_format

MAX_HEADER_BYTES = 4 << 20
# On Windows a file cannot be replaced while it is being read, so a save waits for up to so many seconds.
READER_SECONDS = 10
# A save holds this file of its folder open, and Windows then lets nobody remove it.
_MARK = "in use"


def write_file(path: str | os.PathLike[str], snapshot: Snapshot) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in snapshot["tensors"].items()}
    described = {name: value for name, value in snapshot.items() if name not in ("format", "version", "tensors")}
    if pairs := [name for name, tensor in tensors.items() if tensor.is_complex()]:  # safetensors lacks their dtypes
        tensors |= {name: torch.view_as_real(tensors[name].resolve_conj()) for name in pairs}
        described["complex"] = pairs
    description = json.dumps(described)
    metadata = {"format": snapshot["format"], "version": str(snapshot["version"]), "description": description}
    metadata["sha256"] = _checksum(description, tensors)
    if len(json.dumps(description)) + 200 * len(tensors) > MAX_HEADER_BYTES:
        raise ValueError(f"the state has too many tensors for a file's header, of at most {MAX_HEADER_BYTES >> 20} MB")
    try:
        with _replacing(Path(os.path.realpath(path))) as draft:
            safetensors.torch.save_file(tensors, draft, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        message = f"could not save the state to {os.fspath(path)}: {reason}. A file that was there is unchanged"
        raise OSError(getattr(error, "errno", None) or errno.EIO, message) from error


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. It lies in a folder of its own, because the writer may make further files."""
    if _is_special(path):
        raise OSError(errno.EINVAL, "it is not a regular file")
    prefix = f".{path.name[:40]}.anyrnn-draft-"
    with _saving_in(path.parent, prefix), tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder:
        draft = Path(folder, "state")
        draft.touch()
        mode = (path if path.is_file() else draft).stat().st_mode
        with Path(folder, _MARK).open("w"):
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            _replace(draft, path)


def _replace(draft: Path, path: Path) -> None:
    deadline = time.monotonic() + READER_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(0.002)
    draft.replace(path)


@contextlib.contextmanager
def _saving_in(folder: Path, prefix: str) -> Iterator[None]:
    """Removes the drafts of killed saves, if no other save is under way here, and then makes the new name durable."""
    if sys.platform == "win32":
        for name in os.listdir(folder):
            if name.startswith(prefix):
                with contextlib.suppress(OSError):
                    (folder / name / _MARK).unlink()
                    shutil.rmtree(folder / name)
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for name in os.listdir(folder):
                if name.startswith(prefix):
                    shutil.rmtree(folder / name, ignore_errors=True)
        with contextlib.suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(handle)
    finally:
        os.close(handle)


def read_file(path: str | os.PathLike[str]) -> Snapshot:
    """Opens it once and maps nothing, because another process may replace or shorten it meanwhile."""
    if _is_special(Path(path)):
        raise Unreadable("it is not a regular file")
    with open(path, "rb", buffering=0) as file:
        try:
            metadata = _read_metadata(file)
            version = metadata.get("version", "")
            require_known_format(metadata.get("format"), int(version) if version.isdecimal() else version)
            file.seek(0)
            tensors = safetensors.torch.load(file.read())
            if _checksum(metadata["description"], tensors) != metadata["sha256"]:
                raise Unreadable("it is corrupt: its checksum does not match")
            described = json.loads(metadata["description"])
            tensors |= {name: torch.view_as_complex(tensors[name]) for name in described.pop("complex", ())}
            return {**described, "format": metadata["format"], "version": int(version), "tensors": tensors}
        except Unreadable:
            raise
        except (safetensors.SafetensorError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise Unreadable(f"it is truncated or corrupt ({error})") from error


def _read_metadata(file: BinaryIO) -> Any:
    start = file.read(9)
    header_bytes = int.from_bytes(start[:8], "little")
    if len(start) == 9 and (start[8:] != b"{" or not header_bytes):
        raise Unreadable("it is corrupt, or not a safetensors file")
    if header_bytes > MAX_HEADER_BYTES:
        raise Unreadable(f"it is corrupt, or not anyrnn's: its header is over the limit of {MAX_HEADER_BYTES >> 20} MB")
    if len(start) < 9 or len(header := b"{" + file.read(header_bytes - 1)) < header_bytes:
        raise Unreadable("it is truncated")
    return json.loads(header).get("__metadata__") or {}


def _is_special(path: Path) -> bool:
    """A pipe or a device: to read it might never end, and to save would put a file in its place."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {dtype_name(tensor.dtype)} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
