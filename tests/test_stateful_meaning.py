"""Stateful's values and gradients, over random programs, against a loop over each key alone."""

import contextlib
import copy
import functools
import io
import random

import pytest
import torch
from cells import LayerNormLSTM, Nested, sequence
from hypothesis import given, settings
from hypothesis import strategies as st
from keyed_oracle import KeyedLoop, Track
from oracle import assert_close, each, gradients, tensors, widen
from torch import nn

import anyrnn
from anyrnn._state import history as history_module

pytestmark = pytest.mark.filterwarnings("ignore:anyrnn's history trains the cell only")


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


@pytest.mark.parametrize("backend", ["fused", "staged", "reference"])
@pytest.mark.parametrize("cell_type", [nn.LSTMCell, Nested, WithContext])
@settings(max_examples=12)
@given(
    history=st.sampled_from([0, 1, 3, None]),
    batch_first=st.booleans(),
    kind=st.sampled_from([int, str, lambda key: (key % 2, -key)]),
    seed=st.integers(0, 1 << 16),
)
def test_random_programs(cell_type, backend, history, batch_first, kind, seed):
    torch.manual_seed(seed)
    program = Program(cell_type(3, 5), history, backend, batch_first, kind, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history_module, "MIN_LOG_STEPS", 0)
        for _ in range(7):
            program.round()


def test_alternate_halves_detached_get_plain_autograds_gradients_in_level_memory():
    cell = nn.LSTMCell(3, 19)
    rnn, wide = anyrnn.Stateful(cell, history=None), copy.deepcopy(cell).double()
    state, capacities = (torch.zeros(4, 19).double(),) * 2, []
    for t in range(400):
        x, upstream = torch.randn(4, 3), torch.randn(4, 19)
        found = torch.autograd.grad(rnn.step(x), cell.parameters(), upstream)
        if t < 40:
            state = wide(x.double(), state)
            expected = torch.autograd.grad(state[0], wide.parameters(), upstream.double(), retain_graph=True)
            list(map(assert_close, found, expected))
        if t % 3 == 2:
            half = torch.arange(4) % 2 == t // 3 % 2
            rnn.detach(half.nonzero()[:, 0])
            state = tuple(torch.where(half[:, None], leaf.detach(), leaf) for leaf in state)
        capacities.append(rnn._table.history.log.capacity)
    assert max(capacities) == capacities[0]


def test_outputs_do_not_depend_on_history_even_while_the_weights_change():
    cell = LayerNormLSTM(3, 19)
    rnns = [anyrnn.Stateful(cell, history=history) for history in (0, 2, None)]
    for x in torch.randn(6, 3, 5, 3):
        first, *others = (rnn(x) for rnn in rnns)
        assert all(torch.equal(first, other) for other in others)
        cell.from_h.weight.data.mul_(1.3).add_(0.1)


@pytest.mark.parametrize(("history", "replayed"), [(0, 0), (3, 3), (6, 6), (None, 16)])
def test_a_call_costs_its_own_steps_and_its_history(history, replayed):
    cell, steps = nn.GRUCell(3, 5), []
    rnn = anyrnn.Stateful(cell, history=history, backend="reference")
    cell.register_forward_hook(lambda _, args, __: steps.append(len(args[0])))
    for x in torch.randn(5, 4, 2, 3):
        steps.clear()
        rnn(x).sum().backward()
    assert steps == [2] * (4 + replayed)


@pytest.mark.parametrize("connected", [False, True])
def test_a_nan_in_the_past_does_not_survive_a_start(connected):
    cell = nn.GRUCell(3, 5)
    rnn, x = anyrnn.Stateful(cell, history=None), torch.randn(2, 3)
    rnn.step(torch.tensor([[torch.nan] * 3, [1.0] * 3]))
    with rnn.connected() if connected else contextlib.nullcontext():
        rnn.step(x, starts=[True, False]).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in cell.parameters())


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_heavily_skewed_keys(backend):
    cell, keys = nn.GRUCell(3, 19), torch.cat([torch.zeros(300).long(), torch.randint(1, 150, (333,))])
    keys, x = keys[torch.randperm(633)], torch.randn(633, 3, requires_grad=True)
    y = anyrnn.Stateful(cell, backend=backend).step(x, keys=keys)
    wide, states, outputs = copy.deepcopy(cell).double(), {}, []
    for key, event in zip(keys.tolist(), x.double()):
        states[key] = wide(event, states.get(key))
        outputs.append(states[key])
    upstream = torch.randn_like(y)
    found = [y, *torch.autograd.grad(y, [x, *cell.parameters()], upstream)]
    expected = [torch.stack(outputs), *torch.autograd.grad(outputs, [x, *wide.parameters()], list(upstream.double()))]
    list(map(assert_close, found, expected))


def test_second_derivatives_through_repeated_keys():
    cell, keys = nn.RNNCell(2, 3).double(), [4, 1, 4, 4, 2, 1]
    step = functools.partial(anyrnn.Stateful(cell).step, keys=keys, update=False)
    assert torch.autograd.gradgradcheck(step, torch.randn(6, 2, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_steps_chunks_and_interleaved_streams_equal_the_whole_sequence(frozen):
    cell, x = LayerNormLSTM(7, 19), torch.randn(12, 101, 7)
    whole, final = anyrnn.scan(cell, x)
    stepped, chunked, alone, mixed = (
        anyrnn.Stateful(anyrnn.freeze(cell)) if frozen else anyrnn.Stateful(cell, backend="fused") for _ in range(4)
    )
    assert torch.equal(torch.stack([stepped.step(events) for events in x]), whole)
    assert torch.equal(torch.cat([chunked(chunk) for chunk in x.split(5)]), whole)
    assert torch.equal(torch.stack([alone.step(events) for events in x[:, 3:4]]), whole[:, 3:4])
    times = torch.zeros(101).long()
    while len(waiting := (times < 12).nonzero()[:, 0]):
        keys = waiting[torch.randperm(len(waiting))[:60]]
        assert torch.equal(mixed.step(x[times[keys], keys], keys=keys), whole[times[keys], keys])
        times[keys] += 1
    assert all(map(torch.equal, mixed.state(range(101)) + stepped.state(), final + final))
