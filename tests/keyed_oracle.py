"""The meaning of Stateful, one key and one step at a time in float64. It shares no code with the package."""

import copy
from dataclasses import dataclass, field

import torch
from oracle import each, tensors, widen


@dataclass
class Track:
    state: object  # detached
    past: list = field(default_factory=list)  # (x, context, the state before) of each step since the last cut
    from_initial: bool = False  # the first of them, or else the state itself, is the initial state
    live: object = None  # inside a connection, the state with its graph


class KeyedLoop:
    def __init__(self, cell, history, zeros=None):
        """`zeros` is the initial state of one row, for a cell without `initial_state`."""
        self.cell, self.history, self.zeros = copy.deepcopy(cell).double(), history, zeros
        self.tracks, self.connected = {}, False

    def initial(self):
        return each(widen, self.cell.initial_state(1) if self.zeros is None else self.zeros)

    def apply(self, x, context, state):
        result = self.cell(x, state, **{} if context is None else {"context": context})
        return result if getattr(self.cell, "returns_output", False) else (tensors(result)[0], result)

    def recall(self, key):
        if (track := self.tracks.get(key)) is None:
            return self.initial()
        if track.live is not None:
            return track.live
        if self.history == 0:
            return track.state
        past = track.past if self.history is None else track.past[-self.history :]
        if track.from_initial and len(past) == len(track.past):
            state = self.initial()
        else:
            state = past[0][2] if past else track.state
        for x, context, _ in past:
            state = self.apply(x, context, state)[1]
        return state

    def run(self, key, steps, update=True):
        """`steps` are (x, context, start, taken) for one row. Gives an output for each, or None if not taken."""
        state, outputs = self.recall(key), []
        old = self.tracks.get(key, Track(None, from_initial=True))
        track = Track(None, list(old.past), old.from_initial, old.live)
        moved = key not in self.tracks
        for x, context, start, taken in steps:
            if start:
                state, track.past, track.from_initial = self.initial(), [], True
            output = None
            if taken:
                track.past.append(each(torch.Tensor.detach, (x, context, state)))
                output, state = self.apply(x, context, state)
            moved |= bool(start or taken)
            outputs.append(output)
        track.state = each(torch.Tensor.detach, state)
        track.live = state if self.connected and moved else track.live
        if update:
            self.tracks[key] = track if torch.is_grad_enabled() else Track(track.state)
        return outputs

    def detach(self, keys):
        for key in self.tracks.keys() & keys:
            self.tracks[key] = Track(self.tracks[key].state)

    def disconnect(self):
        self.connected = False
        for track in self.tracks.values():
            track.live = None
