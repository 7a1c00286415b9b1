"""Object code on disk. The cache only ever saves time: a file that is missing, damaged or unwritable is a miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MAX_FILES = 2000

_DIGEST_BYTES = 32


def _folder() -> Path:
    if chosen := os.environ.get("ANYRNN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anyrnn"


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        data = (_folder() / f"{key}.kernel").read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return None
    code = data[_DIGEST_BYTES:]
    return code if data[:_DIGEST_BYTES] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # With this ending, what a killed process leaves is evicted in its turn.
        handle, partial = tempfile.mkstemp(dir=folder, suffix=".partial.kernel")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(partial, folder / f"{key}.kernel")
        finally:
            Path(partial).unlink(missing_ok=True)
        files = list(folder.glob("*.kernel"))
        if len(files) > MAX_FILES:
            for old in sorted(files, key=os.path.getmtime)[: MAX_FILES // 4]:
                old.unlink(missing_ok=True)
