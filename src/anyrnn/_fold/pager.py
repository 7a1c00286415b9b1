"""Moves a long spool between the system's file cache and the disk, beside the fold's own work.

Left alone, the cache would grow with the stream, and a reader that goes backwards would wait for every page that
had been dropped. Only what the disk has already taken is dropped here, so a slow disk delays nothing: its backlog
stays in the cache. Linux only.
"""

import ctypes
import errno
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

# So much stays in the cache behind the writer, and is fetched ahead of the reader. A shorter spool is left alone.
WINDOW_BYTES = 64 << 20
SLICE_BYTES = 16 << 20

_WRITE_AND_WAIT = 1 | 2 | 4
_DATA_LOST = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


@functools.cache
def _sync_file_range() -> Any:
    if sys.platform != "linux" or not hasattr(library := ctypes.CDLL(None, use_errno=True), "sync_file_range"):
        return None
    library.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    return library.sync_file_range


def _write_out(handle: int, start: int, size: int) -> None:
    if _sync_file_range()(handle, start, size, _WRITE_AND_WAIT):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))


class Pager:
    """Its thread lives only while there is work, and has a handle of its own, so that nothing need wait for it."""

    def __init__(self, handle: int) -> None:
        self._handle, self._active = handle, _sync_file_range() is not None
        self._owner = os.getpid()  # a forked copy must leave the file as it is
        self._thread: threading.Thread | None = None
        self._failure: OSError | None = None
        self._dropped = 0  # from here on, the cache still has the file
        self._length = 0
        self._reader: int | None = None
        self._needed: int | None = None  # nothing from here on will be read again

    def wrote(self, length: int) -> None:
        self._length = length
        self._wake()

    def read_back_to(self, position: int, for_good: bool) -> None:
        self._reader, self._needed = position, position if for_good else None
        self._wake()

    def stop(self) -> None:
        self._active = False

    def require_intact(self) -> None:
        """The system reports a failed write only once, and here it was the thread that heard of it."""
        if self._failure is not None:
            raise OSError(*self._failure.args)

    def _next_job(self) -> Callable[[int], None] | None:
        if not self._active or os.getpid() != self._owner:
            return None
        if self._reader is None:
            return self._drop if self._length - self._dropped >= WINDOW_BYTES + SLICE_BYTES else None
        if self._dropped and self._reader - self._dropped < WINDOW_BYTES:
            return self._fetch
        if self._needed is not None and self._length - self._needed >= WINDOW_BYTES:
            return self._shorten
        return None

    def _drop(self, handle: int) -> None:
        _write_out(handle, self._dropped, SLICE_BYTES)
        os.posix_fadvise(handle, self._dropped, SLICE_BYTES, os.POSIX_FADV_DONTNEED)
        self._dropped += SLICE_BYTES

    def _fetch(self, handle: int) -> None:
        """Advice would bring only as much as the system reads ahead. This brings it all, and copies nothing."""
        self._dropped -= SLICE_BYTES
        with open(os.devnull, "wb", buffering=0) as nowhere:
            os.sendfile(nowhere.fileno(), handle, self._dropped, SLICE_BYTES)

    def _shorten(self, handle: int) -> None:
        if (needed := self._needed) is not None:
            os.ftruncate(handle, needed)
            self._length = needed

    def _wake(self) -> None:
        if self._next_job() and not (self._thread and self._thread.is_alive()):
            try:
                handle = os.dup(self._handle)
            except OSError:
                return
            self._thread = threading.Thread(target=self._work, args=[handle], name="anyrnn-pager", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # no thread is to be had, and the fold is right without one
                self._active = False
                os.close(handle)

    def _work(self, handle: int) -> None:
        try:
            while job := self._next_job():
                job(handle)
        except OSError as error:
            self._active = False
            if error.errno in _DATA_LOST:
                self._failure = error
        finally:
            os.close(handle)
