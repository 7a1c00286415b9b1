"""Refuses a DataLoader that does not take the chunks in order, since state would pass between unrelated ones.

Torch tells a dataset nothing about its loader, so this looks at the call stack. Torch's shuffling samplers ask for
the length, and are refused then, before any chunk. Any other order shows at the first fetch that breaks it.
"""

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from torch.utils.data import DistributedSampler, RandomSampler, get_worker_info

_WAY_OUT = "for a new order in each epoch, pass shuffle=True to Lanes itself, and call set_epoch"


class _Fetch(NamedTuple):
    item: object  # the index that the loader asked its dataset for, which may be a wrapper
    chunk: int | None  # None if the wrapper reads several chunks for an item, and so has an order of its own


# A loader makes a fetcher for each epoch and worker. This has each one's last fetch, by the id of the Lanes.
_fetches: "weakref.WeakKeyDictionary[object, dict[int, _Fetch]]" = weakref.WeakKeyDictionary()


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def check_sampler() -> None:
    """For `__len__`."""
    for frame in _callers():
        if frame.f_code is RandomSampler.__init__.__code__:
            raise ValueError(
                "each chunk of Lanes continues the one before it, so the DataLoader must have neither shuffle=True "
                f"nor a RandomSampler; {_WAY_OUT}"
            )
        # Lightning adds such a sampler unasked, and has it shuffle even on one rank.
        if frame.f_code is DistributedSampler.__init__.__code__:
            arguments = frame.f_locals
            if arguments["shuffle"] or arguments["num_replicas"] > 1:
                raise ValueError(
                    "Lanes already gives each rank its own lanes, and a DistributedSampler would skip or shuffle "
                    "their chunks; use none, and in Lightning pass Trainer(use_distributed_sampler=False)"
                )


def check_fetch(lanes: object, chunk: int, count: int) -> None:
    """For `__getitem__`. Outside a DataLoader, any chunk may be read."""
    frame = next((frame for frame in _callers() if frame.f_code.co_qualname == "_MapDatasetFetcher.fetch"), None)
    if frame is None:
        return
    item, fetches = frame.f_locals["possibly_batched_index"], _fetches.setdefault(frame.f_locals["self"], {})
    last = fetches.get(id(lanes))
    if last is not None and (last.chunk is None or (last.item is item and last.chunk != chunk)):
        fetches[id(lanes)] = _Fetch(item, None)
        return
    if last is not None and last.chunk is not None and last.item is not item:
        stride = _stride(frame)
        # Chunk 0 starts all lanes, so an epoch may begin again there.
        begins_again = chunk == 0 if stride == 1 else chunk == (last.chunk + stride) % count
        if chunk != last.chunk + stride and not begins_again:
            where = f" in one of its {stride} workers" if stride > 1 else ""
            raise ValueError(
                f"each chunk of Lanes continues the one before it, but the DataLoader asked for chunk {chunk} after "
                f"chunk {last.chunk}{where}; use no sampler or Subset that reorders or skips chunks (in Lightning, "
                f"pass use_distributed_sampler=False), and {_WAY_OUT}"
            )
    fetches[id(lanes)] = _Fetch(item, chunk)


def _stride(fetch: FrameType) -> int:
    """A loader deals the indices to its workers in turn. One without workers may itself run inside a worker."""
    worker, caller = get_worker_info(), fetch.f_back
    return worker.num_workers if worker and caller and caller.f_code.co_name == "_worker_loop" else 1
