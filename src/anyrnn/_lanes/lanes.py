"""The public `Lanes`."""

import numbers
import operator
import pickle
from collections.abc import Iterable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import Dataset, get_worker_info

from anyrnn._batch.flags import to_array
from anyrnn._batch.layout import Integers
from anyrnn._core import trees
from anyrnn._core.errors import sketch
from anyrnn._core.specs import RowSpec
from anyrnn._lanes.arrange import Lane, arrange
from anyrnn._lanes.epoch import Epoch
from anyrnn._lanes.order import check_fetch, check_sampler
from anyrnn._lanes.sequences import for_worker, length_of, read_steps
from anyrnn._run.arguments import read_switch

MAX_LANES, MAX_CHUNK_STEPS = 1 << 20, 1 << 30


class Chunk(NamedTuple):
    x: Any  # `[chunk_length, batch_size, ...]`, nested like a sequence, and zero behind a lane's end
    mask: Tensor  # `[chunk_length, batch_size]`: there is a step
    starts: Tensor  # a sequence, or a lane, begins with it


class Lanes(Dataset[Chunk]):
    """Sequences laid end to end in `batch_size` lanes. Item `i` is chunk `i` of all lanes.

    >>> import torch, anyrnn
    >>> lanes = anyrnn.data.Lanes([torch.arange(5), torch.arange(2), torch.arange(3)], batch_size=2, chunk_length=3)
    >>> for chunk in torch.utils.data.DataLoader(lanes, batch_size=None):
    ...     print(chunk.x.T.tolist(), chunk.starts.T.int().tolist())
    [[0, 1, 2], [0, 1, 0]] [[1, 0, 0], [1, 0, 1]]
    [[3, 4, 0], [1, 2, 0]] [[0, 0, 0], [0, 0, 0]]

    Every step appears once in an epoch. Under `torch.distributed`, each rank gets `batch_size` lanes of its own
    and the same number of chunks. A DataLoader that shuffles or skips chunks is refused.

    Args:
        sequences: A list or dataset of tensors or arrays `[T, ...]`, or of tuples or dicts of them.
        batch_size: The number of lanes.
        chunk_length: The steps in a chunk.
        lengths: Of the sequences. If given, a sequence is read only when a chunk needs it, and only by slice.
        split: Cuts sequences so that lanes are equally long, as for one long text.
        shuffle: Orders the sequences anew for each `set_epoch`.
        seed: Of the shuffle. It must be the same on all ranks.
    """

    __module__ = "anyrnn.data"

    def __init__(
        self,
        sequences: Any,
        batch_size: int,
        chunk_length: int,
        *,
        lengths: Any = None,
        split: bool = False,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        self._rows, self._steps = _read_count(batch_size, "batch_size", 1), _read_count(chunk_length, "chunk_length", 1)
        if self._rows > MAX_LANES or self._rows * self._steps > MAX_CHUNK_STEPS:
            raise ValueError(
                f"batch_size may be at most {MAX_LANES:,}, and batch_size * chunk_length at most {MAX_CHUNK_STEPS:,}, "
                f"but they are {batch_size} and {chunk_length}; use smaller chunks"
            )
        self._split, self._shuffle = read_switch(split, "split"), read_switch(shuffle, "shuffle")
        self._seed = _read_count(seed, "seed", 0)
        single = isinstance(sequences, (Mapping, str, bytes)) or getattr(sequences, "ndim", None) == 0
        if single or not (hasattr(sequences, "__getitem__") or isinstance(sequences, Iterable)):
            raise TypeError(
                f"sequences must be a list or dataset of sequences, but is a {type(sequences).__name__}; "
                "put a single sequence in a list"
            )
        by_position = hasattr(sequences, "__getitem__") and not hasattr(sequences, "iloc")  # pandas indexes by label
        self._sequences = sequences if by_position else list(sequences)
        self._lengths = _read_lengths(lengths, self._sequences)
        self._epoch = Epoch(shared=self._shuffle)
        self._place = (0, 1)  # the rank, and how many there are
        self._arranged: tuple[Any, list[Lane], int] = (None, [], 0)
        self._form: tuple[trees.Structure, list[RowSpec], str] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order under `shuffle`, in persistent workers too. The number of chunks stays the same."""
        epoch = _read_count(epoch, "epoch", 0)
        if self._shuffle:
            self._epoch.set(epoch)

    def __len__(self) -> int:
        check_sampler()
        return self._lanes()[1]

    def __getitem__(self, index: int) -> Chunk:
        lanes, count = self._lanes()
        if not -count <= (index := operator.index(index)) < count:
            raise IndexError(f"there are {count} chunks, so there is no chunk {index}")
        check_fetch(self, index % count, count)
        start = index % count * self._steps
        end = start + self._steps
        mask, starts = np.zeros((2, self._steps, self._rows), dtype=np.bool_)
        pieces = []
        for row, (sequences, firsts, edges) in enumerate(lanes):
            mask[: max(edges[-1] - start, 0), row] = True
            behind = min(int(edges.searchsorted(end)), len(sequences))
            for piece in range(int(edges.searchsorted(start, "right")) - 1, behind):
                begin, stop = max(int(edges[piece]), start), min(int(edges[piece + 1]), end)
                first = int(firsts[piece] - edges[piece]) + begin
                starts[begin - start, row] = begin == edges[piece]
                leaves = self._read(int(sequences[piece]), first, first + stop - begin)
                pieces.append(((slice(begin - start, stop - start), row), leaves))
        if self._form is None:  # this rank's lanes have ended
            self._read(int(self._lengths.argmax()), 0, 1)
        assert self._form is not None
        x = [spec.zeros(self._steps, self._rows) for spec in self._form[1]]
        for place, leaves in pieces:
            for target, leaf in zip(x, leaves):
                target[place] = leaf
        return Chunk(trees.unflatten(self._form[0], x), torch.from_numpy(mask.copy()), torch.from_numpy(starts.copy()))

    def __getitems__(self, indices: Any) -> NoReturn:
        raise TypeError(
            "each item of Lanes is a whole batch already, so the DataLoader must not batch it again; "
            "write DataLoader(lanes, batch_size=None)"
        )

    def _read(self, sequence: int, first: int, end: int) -> list[Tensor]:
        name = f"sequences[{sequence}]"
        steps = read_steps(self._sequences[sequence], slice(first, end), name)
        leaves, structure = trees.flatten(steps, name)
        if not leaves or any(leaf.shape[:1] != (end - first,) for leaf in leaves):
            raise ValueError(
                f"{name} should have {self._lengths[sequence]} steps, but [{first}:{end}] of it is {sketch(steps)}; "
                "check lengths"
            )
        self._form = self._form or (structure, list(map(RowSpec.of, leaves)), f"steps of {name} are {sketch(steps)}")
        ordered = trees.flatten_like(self._form[0], steps)
        if ordered is None or list(map(RowSpec.of, ordered)) != self._form[1]:
            raise ValueError(
                f"all sequences must have the same parts, features and dtypes, but {self._form[2]} "
                f"and those of {name} are {sketch(steps)}"
            )
        return ordered

    def _find_place(self) -> tuple[int, int]:
        """Asked at each use, because the process group may be made later. A spawned worker has none."""
        if distributed.is_available() and distributed.is_initialized():
            self._place = distributed.get_rank(), distributed.get_world_size()
        elif get_worker_info() is None:
            self._place = 0, 1
        return self._place

    def _lanes(self) -> tuple[list[Lane], int]:
        """This rank's, and the number of chunks."""
        (rank, ranks), epoch = self._find_place(), self._epoch.get() if self._shuffle else 0
        if self._arranged[0] != (rank, ranks, epoch):
            shuffler = np.random.default_rng([self._seed, epoch]) if self._shuffle else None
            lanes = arrange(self._lengths, self._rows * ranks, self._split, shuffler)
            longest = max(int(lane.edges[-1]) for lane in lanes)
            self._arranged = (rank, ranks, epoch), lanes[rank::ranks], -(-longest // self._steps)
        return self._arranged[1:]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {**vars(self), "_place": self._find_place(), "_arranged": (None, [], 0), "_form": None}
        if get_spawning_popen() is not None:
            state.update(_sequences=None, sent=for_worker(self._sequences))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "sent" in state:  # by this program's own parent process
            self._sequences = pickle.loads(vars(self).pop("sent"))


def _read_count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, but is {value}")
    return int(value)


def _read_lengths(lengths: Any, sequences: Any) -> Integers:
    if lengths is None:
        return np.array([length_of(sequences[i], f"sequences[{i}]") for i in range(len(sequences))], dtype=np.int64)
    array = to_array(lengths, "lengths")
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"lengths must hold integers, but holds {array.dtype}")
    count = len(sequences) if hasattr(sequences, "__len__") else array.size
    if array.shape != (count,):
        raise ValueError(f"lengths must have shape [{count}], one for each sequence, but has shape {list(array.shape)}")
    if (array := array.astype(np.int64)).min(initial=0) < 0:
        raise ValueError(f"lengths must be 0 or more, but lengths[{array.argmin()}] is {array.min()}")
    return array
