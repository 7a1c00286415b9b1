"""Random programs of calls on a Stateful, beside the keyed loop."""

import contextlib
import io
import random

import torch
from cells import sequence
from keyed_oracle import KeyedLoop, Track
from oracle import assert_close, each, gradients, tensors, widen
from torch import nn

import anyrnn


class WithContext(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.cell, self.gain = nn.GRUCell(inputs, hidden), nn.Linear(2, hidden)

    def forward(self, x, h, context):
        return self.cell(x, h) * self.gain(context).sigmoid()


class Program:
    """Makes the same random calls on a Stateful and on the loop."""

    def __init__(self, cell, history, backend, batch_first, kind, seed, memory=None):
        self.cell, self.batch_first, self.kind, self.random = cell, batch_first, kind, random.Random(seed)
        self.rnn = anyrnn.Stateful(cell, history=history, batch_first=batch_first, memory=memory)
        self.rnn._calls.policy.backend = backend  # "staged" is not public
        zeros = {nn.LSTMCell: (torch.zeros(1, 5),) * 2, WithContext: torch.zeros(1, 5)}.get(type(cell))
        self.loop = KeyedLoop(cell, history, zeros)
        self.results, self.sources = [], []  # pairs of ours and the loop's

    def some_keys(self, distinct=True):
        if distinct:
            return [self.kind(key) for key in self.random.sample(range(7), self.random.randint(1, 5))]
        return [
            self.kind(min(self.random.randrange(7), self.random.randrange(7)))
            for _ in range(self.random.randint(1, 13))
        ]

    def source(self, tree):
        ours = each(lambda leaf: leaf.requires_grad_(leaf.is_floating_point()), tree)
        theirs = each(lambda leaf: widen(leaf.detach()).requires_grad_(leaf.is_floating_point()), tree)
        self.sources += zip(tensors(ours), tensors(theirs))
        return ours, theirs

    def context(self, rows):
        return self.source(torch.randn(rows, 2)) if isinstance(self.cell, WithContext) else (None, None)

    def note(self, ours, theirs):
        for position, leaf in enumerate(tensors(ours)):
            self.results.append((leaf, torch.zeros_like(leaf) if theirs is None else tensors(theirs)[position]))

    def chunk(self):
        keys, steps = self.some_keys(), self.random.randint(0, 4)
        (x, wide), (context, wide_context) = (
            self.source(sequence(self.cell, steps, len(keys), 3)),
            self.context(len(keys)),
        )
        lengths = torch.randint(0, steps + 1, (len(keys),))
        mask, starts = torch.rand(steps, len(keys)) < 0.8, torch.rand(steps, len(keys)) < self.random.choice([0, 0.2])
        turn = (lambda leaf: leaf.transpose(0, 1)) if self.batch_first else (lambda leaf: leaf)
        y = self.rnn(each(turn, x), keys=keys, lengths=lengths, mask=turn(mask), starts=turn(starts), context=context)
        for b, key in enumerate(keys):
            row = each(lambda leaf, b=b: leaf[b : b + 1], wide_context)
            picks = [lambda leaf, t=t, b=b: leaf[t, b : b + 1] for t in range(steps)]
            outputs = self.loop.run(
                key, [(each(picks[t], wide), row, starts[t, b], mask[t, b]) for t in range(lengths[b])]
            )
            for pick, output in zip(picks, outputs + [None] * steps):
                self.note(each(pick, each(turn, y)), output)

    def step(self):
        keys, update = self.some_keys(self.random.random() < 0.3), self.random.random() < 0.8
        events = each(lambda leaf: leaf[0].clone(), sequence(self.cell, 1, len(keys), 3))
        (x, wide), (context, wide_context) = self.source(events), self.context(len(keys))
        starts = torch.rand(len(keys)) < 0.2 if self.random.random() < 0.5 else None
        y = self.rnn.step(x, keys=keys, starts=starts, context=context, update=update)
        for key in dict.fromkeys(keys):
            picks = [lambda leaf, n=n: leaf[n : n + 1] for n in range(len(keys)) if keys[n] == key]
            steps = [(each(p, wide), each(p, wide_context), starts is not None and p(starts), True) for p in picks]
            for pick, output in zip(picks, self.loop.run(key, steps, update)):
                self.note(each(pick, y), output)

    def without_grad(self):
        with torch.no_grad():
            self.random.choice([self.chunk, self.step])()

    def detach(self):
        self.rnn.detach(keys := self.some_keys())
        self.loop.detach(keys)

    def forget(self):
        self.rnn.forget(keys := self.some_keys()[:2])
        for key in keys:
            self.loop.tracks.pop(key, None)

    def read(self):
        if self.loop.tracks:
            state = self.rnn.state(keys := self.some_keys(distinct=False))
            for n, key in enumerate(keys):
                with torch.set_grad_enabled(self.loop.connected):
                    theirs = each(torch.clone, self.loop.recall(key))
                self.note(each(lambda leaf, n=n: leaf[n : n + 1], state), theirs)

    def write(self):
        if self.loop.tracks:
            keys = self.some_keys()
            state, wide = self.source(each(lambda leaf: leaf.detach() + torch.ones_like(leaf), self.rnn.state(keys)))
            self.rnn.set_state(keys, state)
            for n, key in enumerate(keys):
                row = each(lambda leaf, n=n: leaf[n : n + 1], wide)
                self.loop.tracks[key] = Track(each(torch.Tensor.detach, row), live=row if self.loop.connected else None)

    def restart(self):
        if not self.loop.connected:
            torch.save(self.rnn.snapshot(), file := io.BytesIO())
            self.rnn.clear()
            self.rnn.restore(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    def round(self):
        self.loop.connected = self.random.random() < 0.4
        actions = [self.chunk, self.step] * 4
        actions += [self.without_grad, self.detach, self.forget, self.read, self.read, self.write, self.restart]
        with self.rnn.connected() if self.loop.connected else contextlib.nullcontext():
            for action in self.random.choices(actions, k=self.random.randint(1, 5)):
                action()
        self.loop.disconnect()
        for ours, theirs in self.results:
            assert_close(ours, theirs, "a result", floor=1)
        upstream = [torch.randn(ours.shape) for ours, _ in self.results]
        sources = self.sources + list(zip(self.cell.parameters(), self.loop.cell.parameters()))
        found = [gradients([pair[i] for pair in self.results], upstream, [pair[i] for pair in sources]) for i in (0, 1)]
        for ours, theirs in zip(*found):
            assert_close(ours, theirs, "a gradient", floor=1)
        stored = self.rnn.keys()
        stored = stored if isinstance(stored, list) else stored.tolist()
        assert sorted(tuple(key) if isinstance(key, list) else key for key in stored) == sorted(self.loop.tracks)
        self.results, self.sources = [], []
