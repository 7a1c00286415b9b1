"""Documents laid end to end in the rows of a batch, and cut into chunks of time."""

import math
import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyrnn._demo.model import BEGIN

ROWS, STEPS = 32, 128
IGNORED = -100  # the target of padding
MAX_HELD_OUT = 30_000


class Chunk(NamedTuple):
    previous: Tensor  # [STEPS, ROWS]
    target: Tensor
    lengths: Tensor


def hold_out(documents: list[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Sets a tenth aside: whole documents where there are enough, and else the end of each."""
    if len(documents) >= 10:
        chosen = set(range(5, len(documents), 10))
        training = [document for index, document in enumerate(documents) if index not in chosen]
        held_out = [documents[index] for index in sorted(chosen)][: MAX_HELD_OUT // 500]
        return training, [document[: MAX_HELD_OUT // len(held_out)] for document in held_out]
    cuts = [math.ceil(0.9 * len(document)) for document in documents]
    ends = [document[cut:] for document, cut in zip(documents, cuts) if cut < len(document)]
    return [document[:cut] for document, cut in zip(documents, cuts)], ends


def chunks(documents: list[bytes], order: random.Random) -> list[Chunk]:
    """One pass over the documents. They run on from the end of one row into the next, so rows are equally long."""
    documents = order.sample(documents, len(documents))
    target = torch.from_numpy(np.frombuffer(b"".join(documents), dtype=np.uint8).astype(np.int16))
    previous = target.roll(1)
    previous[np.cumsum([0, *map(len, documents[:-1])])] = BEGIN
    steps = math.ceil(len(target) / ROWS)
    previous[::steps] = BEGIN
    previous, target = (
        torch.nn.functional.pad(stream, (0, steps * ROWS - len(stream)), value=padding).view(ROWS, steps).t()
        for stream, padding in ((previous, 0), (target, IGNORED))
    )
    return [Chunk(x, y, (y != IGNORED).sum(0)) for x, y in zip(previous.split(STEPS), target.split(STEPS))]
