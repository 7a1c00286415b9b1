"""Which steps of which sequence lie where. The longest lane is equally long in every epoch."""

import heapq
from typing import NamedTuple

import numpy as np

from anyrnn._batch.layout import Integers


class Lane(NamedTuple):
    """Pieces of sequences, end to end."""

    sequences: Integers
    firsts: Integers  # the step of its sequence that each piece begins with
    edges: Integers  # in the lane: where each piece begins, and where the last ends


def arrange(lengths: Integers, count: int, split: bool, shuffler: np.random.Generator | None) -> list[Lane]:
    order = np.flatnonzero(lengths)
    if shuffler is not None:
        order = shuffler.permutation(order)
    if split:
        return _cut_evenly(lengths, order, count)
    # Dealt longest first, the lanes' lengths do not depend on the shuffle.
    dealt = order if shuffler is None else order[np.argsort(-lengths[order], kind="stable")]
    lane_of = np.zeros(len(lengths), dtype=np.int64)
    ends = [(0, lane) for lane in range(count)]
    for sequence, length in zip(dealt.tolist(), lengths[dealt].tolist()):
        end, lane_of[sequence] = ends[0]
        heapq.heapreplace(ends, (end + length, ends[0][1]))
    lanes = lane_of[order] if shuffler is None else shuffler.permutation(count)[lane_of[order]]
    groups = np.split(order[lanes.argsort(kind="stable")], np.bincount(lanes, minlength=count).cumsum()[:-1])
    return [Lane(group, np.zeros_like(group), np.concatenate([[0], lengths[group].cumsum()])) for group in groups]


def _cut_evenly(lengths: Integers, order: Integers, count: int) -> list[Lane]:
    edges = np.concatenate([[0], lengths[order].cumsum()])
    share, longer = divmod(int(edges[-1]), count)
    lanes = []
    for lane in range(count):
        start = lane * share + min(lane, longer)
        end = start + share + (lane < longer)
        first = int(edges.searchsorted(start, "right")) - 1
        last = int(edges.searchsorted(end, "left")) if end > start else first
        inside = edges[first : last + 1].clip(start, end)
        lanes.append(Lane(order[first:last], inside[:-1] - edges[first:last], inside - start))
    return lanes
