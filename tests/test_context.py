"""`context=`: attention, and whatever else follows from it alone."""

import pytest
import torch
from decoders import ATTENTIONS, ROWS, STEPS, Decoder, additive, convolved, scaled, source
from family_cells import FAMILIES
from oracle import COMPILED, assert_close, compare, each, random_flags, scan, tensors
from torch import nn

import anyrnn
from anyrnn._trace import cache as trace_cache


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("name", ["dot-attention", "additive-attention"])
@pytest.mark.sampled
def test_two_sources(name, backend):
    family = FAMILIES[name](STEPS, ROWS, 19)
    for options in ({}, {"reverse": True, "memory": "900kB", **random_flags(STEPS, ROWS)}):
        compare(family.cell, family.x, context=family.context, backend=backend, **options)


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("backend", COMPILED)
def test_ways_to_attend(name, backend):
    cell, x, state = Decoder(ATTENTIONS[name]), torch.randn(6, ROWS, 3), torch.randn(ROWS, 18)
    memory, mask = source()
    memory[2] = torch.nan  # of a row that takes no step
    flags = random_flags(6, ROWS) | {"lengths": [6, 3, 0, 6, 1]}
    compare(cell, x, state, context=(memory, mask), backend=backend, floor=0.1, **flags)


def test_what_follows_from_the_context_alone_runs_once_for_each_row():
    context = each(lambda leaf: leaf.requires_grad_(leaf.is_floating_point()), source())
    report = anyrnn.explain(Decoder(additive), torch.randn(6, ROWS, 3), torch.zeros(ROWS, 18), context=context)
    wide = [title for title, lines in report.stages.items() if any("(n0, 18, 18)" in line for line in lines)]
    assert wide and all("once for each row" in title for title in wide)
    assert report.bytes_per_step < context[0][0].nbytes


@pytest.mark.parametrize("steps", [0, 6])
@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_a_loss_on_the_last_state_and_its_second_derivative(steps):
    cell, x = Decoder(additive), torch.randn(steps, ROWS, 3)
    context, results = each(lambda leaf: leaf.requires_grad_(leaf.is_floating_point()), source()), []
    for backend in ("fused", "reference"):
        state = anyrnn.scan(cell, x, torch.ones(ROWS, 18), context=context, backend=backend)[1]
        wanted, loss = [context[0], cell.keys.weight], state.square().sum()
        first = torch.autograd.grad(loss, wanted, retain_graph=True)
        slope = torch.autograd.grad(loss, context[0], create_graph=True)[0]
        results.append([*first, *(torch.autograd.grad(slope.square().sum(), wanted) if steps else ())])
    for ours, theirs in zip(*results):
        assert_close(ours, theirs, tolerance=3e-5)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("attend", [additive, convolved])
def test_a_loss_on_the_last_state_with_boundaries(attend, backend):
    cell, x, flags = Decoder(attend), torch.randn(9, ROWS, 3, requires_grad=True), random_flags(9, ROWS)
    context, results = each(lambda leaf: leaf.requires_grad_(leaf.is_floating_point()), source()), []
    for own in (backend, "reference"):
        state = scan(cell, x, torch.ones(ROWS, 18), context=context, backend=own, **flags)[1]
        results.append(
            torch.autograd.grad(state.square().sum(), [x, context[0], *cell.parameters()], allow_unused=True)
        )
    for ours, theirs in zip(*results):
        assert_close(ours, theirs, floor=0.1)


class Speaking(nn.Module):
    """Its context is a speaker's number, a source, and that source's length."""

    def __init__(self):
        super().__init__()
        self.speakers, self.gru = nn.Embedding(4, 18), nn.GRUCell(3 + 18, 5)

    def forward(self, x, h, context):
        speaker, memory, length = context
        last = memory.gather(1, (length - 1).view(-1, 1, 1).expand(-1, 1, 18))[:, 0]
        return self.gru(torch.cat([x, self.speakers(speaker) + last], 1), h)


def test_integers_in_the_context():
    cell, x = Speaking(), torch.randn(6, ROWS, 3, requires_grad=True)
    context = torch.randint(4, (ROWS,)), source()[0], torch.randint(1, 16, (ROWS,))
    compare(cell, x, context=context, **random_flags(6, ROWS))
    assert anyrnn.scan(cell, x[:0], context=context, backend="reference")[0].shape == (0, ROWS, 5)
    states = [anyrnn.scan(cell, x, context=context, backend=backend)[1] for backend in ("fused", "reference")]
    for ours, theirs in zip(*(torch.autograd.grad(state.sum(), [x, *cell.parameters()]) for state in states)):
        assert_close(ours, theirs)


def test_two_contexts_with_one_gradient_get_memory_of_their_own():
    class Adding(nn.Module):
        def forward(self, x, h, context):
            return h * x + (context[0] + context[1]).squeeze(1)

    context = [torch.randn(ROWS, 1, 3, requires_grad=True) for _ in range(2)]
    anyrnn.scan(Adding(), torch.randn(4, ROWS, 3), torch.zeros(ROWS, 3), context=context)[0].sum().backward()
    assert context[0].grad.data_ptr() != context[1].grad.data_ptr()


def test_check_and_stateful_take_context():
    cell, x, context = Decoder(scaled), torch.randn(6, ROWS, 3), source()
    assert "the gradient of context[0]" in anyrnn.check(
        cell, x, torch.zeros(ROWS, 18), context=context, backend="fused"
    )
    expected = anyrnn.scan(cell, x, torch.zeros(ROWS, 18), context=context)[0]
    rnn = anyrnn.Stateful(anyrnn.freeze(cell), backend="fused")
    rnn.set_state(range(ROWS), torch.zeros(ROWS, 18))
    found = [rnn(x[:3], context=context), *(rnn.step(x_t, context=context)[None] for x_t in x[3:])]
    assert_close(torch.cat(tensors(found)), expected)


def test_a_context_that_needs_a_kernel_for_each_length_goes_to_the_loop():
    cell = Decoder(lambda m, h, memory, mask: h * memory[:, ::2].sum(1))
    x, state = torch.randn(6, ROWS, 3), torch.zeros(ROWS, 18)
    anyrnn.scan(cell, x, state, context=source())
    trace_cache.notes_on(cell).retraces_left = 0
    with pytest.warns(UserWarning, match="keeps changing"):
        anyrnn.scan(cell, x, state, context=source(16))
    assert anyrnn.explain(cell, x, state, context=source()).backend == "fused"
