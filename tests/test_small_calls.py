"""Small calls that repeat take a remembered route, and arguments that were bound once."""

import copy
import itertools

import pytest
import torch
from torch import nn

import anyrnn
from anyrnn._codegen.cpu import runner
from anyrnn._codegen.cpu.binder import Binder


@pytest.fixture(autouse=True)
def bound(monkeypatch, captures):
    """Grows by one for each launch that a binder makes."""
    launches, call = [], Binder.__call__
    monkeypatch.setattr(runner, "WORK_PER_WORKER", 400_000)
    monkeypatch.setattr(Binder, "__call__", lambda *args: launches.append(1) or call(*args))
    return launches


class Learned(nn.Module):
    """With a learned start, a weight that is used twice, and a state that it never reads."""

    def __init__(self):
        super().__init__()
        self.gru, self.h0, self.gain = nn.GRUCell(5, 7), nn.Parameter(torch.randn(7)), nn.Parameter(torch.randn(7))

    def initial_state(self, n):
        return self.h0.expand(n, -1), self.h0.new_zeros(n, 7)

    def forward(self, x, state):
        h = self.gru(x, state[0])
        return h * self.gain + self.gain, (h, h.square())


def by_hand(cell, x, state, reverse, starts):
    ys = [None] * len(x)
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        if starts is not None:
            fresh = cell.initial_state(x.shape[1]) if isinstance(cell, Learned) else None
            pairs = zip(leaves_of(state), fresh or (0, 0))
            begun = tuple(torch.where(starts[t, :, None], new, old) for old, new in pairs)
            state = begun if isinstance(state, tuple) else begun[0]
        result = cell(x[t], state)
        ys[t], state = result if isinstance(cell, Learned) else (leaves_of(result)[0], result)
    return torch.stack(ys), state


def leaves_of(state):
    return state if isinstance(state, tuple) else (state,)


def require_right(cell, steps=4, rows=3, *, given=False, reverse=False, batch_first=False, starts=None, summed=False):
    twin, count = copy.deepcopy(cell).double(), 2 if isinstance(cell, (nn.LSTMCell, Learned)) else 1
    x, *state = tensors = [torch.randn(steps, rows, 5), *torch.randn(count * given, rows, 7)]
    wide = [leaf.double().requires_grad_() for leaf in tensors]
    for leaf in tensors:
        leaf.requires_grad_()

    def nested(leaves):
        return (tuple(leaves) if count == 2 else leaves[0]) if given else None

    turn = (lambda leaf: leaf.transpose(0, 1)) if batch_first else (lambda leaf: leaf)
    flags = {} if starts is None else {"starts": turn(starts)}
    y, final = anyrnn.scan(cell, turn(x).contiguous(), nested(state), reverse=reverse, batch_first=batch_first, **flags)
    first = twin.initial_state(rows) if isinstance(cell, Learned) and not given else nested(wide[1:])
    exact_y, exact_final = by_hand(twin, wide[0], first, reverse, starts)
    found, expected = [turn(y), *leaves_of(final)], [exact_y, *leaves_of(exact_final)]
    upstream = [torch.randn_like(leaf) for leaf in found]
    for results, sources in ((found, [*tensors, *cell.parameters()]), (expected, [*wide, *twin.parameters()])):
        loss = results[0].sum() if summed else sum((leaf * grad).sum() for leaf, grad in zip(results, upstream))
        results += torch.autograd.grad(loss, [leaf for leaf in sources if leaf.requires_grad], allow_unused=True)
    for ours, theirs in zip(found, expected, strict=True):
        if ours is None or theirs is None:
            assert all(grad is None or not grad.any() for grad in (ours, theirs))
        else:
            torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [lambda: nn.LSTMCell(5, 7), lambda: nn.GRUCell(5, 7, bias=False), Learned])
def test_every_form_again_and_again(make, bound):
    cell = make()
    forms = [{}, {"given": True}, {"reverse": True}, {"batch_first": True}, {"summed": True}, {"rows": 1}]
    forms += [{"steps": 3, "rows": 3}, {"steps": 3, "rows": 3, "batch_first": True, "given": True}]
    for _ in range(3):
        for form in forms:
            require_right(cell, **form)
        require_right(cell, given=True, starts=torch.rand(4, 3) < 0.4)
    assert len(bound) >= 3 * len(forms)


def test_a_remembered_route_follows_the_cell():
    cell = nn.RNNCell(5, 7)
    changes = [
        lambda: cell.weight_hh.data.mul_(0.5),
        lambda: setattr(cell, "weight_hh", nn.Parameter(torch.randn(7, 7).t() / 3)),
        lambda: setattr(cell, "nonlinearity", "relu"),
        lambda: cell.bias_ih.requires_grad_(False),
        lambda: cell.bias_ih.requires_grad_(True),
        lambda: setattr(cell, "bias_hh", cell.bias_ih),
    ]
    for change in changes:
        require_right(cell)
        require_right(cell)
        change()
    require_right(cell)

    x = torch.randn(4, 3, 5)
    for _ in range(2):
        anyrnn.scan(cell, x)
    cell.initial_state = lambda n: torch.ones(n, 7)
    torch.testing.assert_close(anyrnn.scan(cell, x)[0][0], cell(x[0], torch.ones(3, 7)))


def test_results_and_gradients_have_memory_of_their_own():
    cell, x = nn.LSTMCell(5, 7), torch.randn(4, 3, 5)
    expected = anyrnn.scan(cell, x, backend="reference")[0].detach()
    for _ in range(3):
        cell.zero_grad()
        y, state = anyrnn.scan(cell, x)
        torch.testing.assert_close(y, expected)
        y.sum().backward()
        assert cell.bias_ih.grad.data_ptr() != cell.bias_hh.grad.data_ptr()
        for leaf in (y, *state):
            leaf.detach().fill_(9)


def test_a_route_from_inference_mode_serves_training_of_the_input():
    cell, x = nn.GRUCell(5, 7), torch.randn(4, 3, 5)
    with torch.inference_mode():
        for _ in range(2):
            anyrnn.scan(cell, x)
    with torch.no_grad():
        assert not anyrnn.scan(cell, x)[0].is_inference()
    require_right(cell)


def test_bound_on_threads_whose_number_changes(bound, monkeypatch, thread_count):
    monkeypatch.setattr(runner, "WORK_PER_WORKER", 1)
    cell, grad = nn.LSTMCell(5, 7), torch.autograd.grad
    for forward, backward in [(2, 2), (1, 3), (3, 1), (2, 1), (1, 1), (3, 2)]:
        thread_count(forward)
        monkeypatch.setattr(
            torch.autograd, "grad", lambda *args, n=backward, **kw: thread_count(n) or grad(*args, **kw)
        )
        require_right(cell, steps=9, rows=7, given=True)
    assert len(bound) == 12


def test_a_remembered_route_under_vmap():
    cell = nn.GRUCell(5, 7)
    twin = copy.deepcopy(cell).double()
    # All sizes are equal, so only the mapped axes tell these calls apart.
    forms = [(0, None), (1, None), (2, 0), (0, 1), (None, 0), (None, 1)]
    for learns, (x_dim, h_dim) in itertools.product([False, True, False, True], forms):
        x = torch.randn(*[3] * (2 + (x_dim is not None)), 5, requires_grad=learns)
        h = torch.randn(*[3] * (1 + (h_dim is not None)), 7, requires_grad=learns)
        y = torch.vmap(lambda x, h: anyrnn.scan(cell, x, h)[0], (x_dim, h_dim))(x, h)
        samples = [[leaf] * 3 if dim is None else leaf.unbind(dim) for leaf, dim in ((x, x_dim), (h, h_dim))]
        exact = torch.stack([by_hand(twin, x.double(), h.double(), False, None)[0] for x, h in zip(*samples)])
        upstream, given = torch.randn_like(y), [x, h] if learns else []
        found = y, *torch.autograd.grad(y, [*given, *cell.parameters()], upstream)
        expected = exact, *torch.autograd.grad(exact, [*given, *twin.parameters()], upstream.double())
        torch.testing.assert_close(found, [leaf.float() for leaf in expected], rtol=1e-4, atol=1e-5)
