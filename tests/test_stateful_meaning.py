"""Stateful's values and gradients, over random programs, against a loop over each key alone."""

import contextlib
import copy
import functools

import pytest
import torch
from cells import LayerNormLSTM, Nested
from hypothesis import given, settings
from hypothesis import strategies as st
from keyed_programs import Program, WithContext
from oracle import assert_close
from torch import nn

import anyrnn
from anyrnn._state import history as history_module

pytestmark = pytest.mark.filterwarnings("ignore:anyrnn's history trains the cell only")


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


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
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
