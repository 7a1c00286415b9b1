"""Finding a cell's form and its initial state."""

import copy

import pytest
import torch
from cells import Elman, Memory, Nested, sequence
from gpu import DEVICE
from oracle import BACKENDS, assert_close, compare, scan
from torch import nn

import anyrnn

backends = pytest.mark.parametrize("backend", BACKENDS)


class Stateless(nn.Module):
    """Has no `initial_state`; `step` says what it does with a state of None."""

    def __init__(self, step):
        super().__init__()
        self.lstm, self.gru, self.step = nn.LSTMCell(3, 5), nn.GRUCell(3, 5), step
        self.h0 = nn.Parameter(torch.zeros(5))

    def forward(self, x, state):
        return self.step(self, x, state)


def output_and_h(m, x, h):
    h = m.gru(x, h)
    return 2 * h, h


def output_and_h_c(m, x, state):
    h, c = m.lstm(x, state)
    return c, (h, c)


def unpacks(m, x, state):
    h, c = (x.new_zeros(len(x), 5),) * 2 if state is None else state
    return m.lstm(x, (h, c))


@backends
@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize(("step", "returns_output"), [(output_and_h, True), (output_and_h_c, True), (unpacks, False)])
def test_the_form_is_probed(backend, rows, step, returns_output):
    cell = Stateless(step)
    cell.returns_output = returns_output
    compare(cell, torch.randn(4, rows, 3), backend=backend)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda m, x, h: torch.tanh(x + h), "failed"),
        (lambda m, x, h: m.gru(x, torch.ones(len(x), 5) if h is None else h), "None as zeros"),
        # A learned start that is still zero would otherwise never be trained.
        (lambda m, x, h: m.gru(x, m.h0.expand(len(x), 5) if h is None else h), "None as zeros"),
        (lambda m, x, state: (x, x), "could be"),
        (lambda m, x, state: x.sum(), "no state"),
    ],
)
def test_a_doubtful_state_asks_for_initial_state(step, message):
    with pytest.raises(ValueError, match=f"{message}.*initial_state"):
        anyrnn.scan(Stateless(step), torch.randn(4, 2, 3))


def test_the_probe_leaves_no_trace():
    cell = Stateless(lambda m, x, h: m.norm(nn.functional.dropout(m.gru(x, h))))
    cell.norm = nn.BatchNorm1d(5)
    twin, x = copy.deepcopy(cell), torch.randn(1, 4, 3)
    torch.manual_seed(1)
    y, _ = anyrnn.scan(cell, x, backend="reference")
    torch.manual_seed(1)
    assert torch.equal(y[0], twin(x[0], None))
    assert torch.equal(cell.norm.running_mean, twin.norm.running_mean)


@backends
def test_results_keep_their_types_and_dict_order_does_not_matter(backend):
    cell = Nested(7, 19)
    x = sequence(cell, 4, 3, 7)
    y, state = scan(cell, x, backend=backend)
    assert (y["positive"].dtype, type(state["memory"]), state["unused"]) == (torch.bool, Memory, None)
    assert state["count"].tolist() == [4, 4, 4]
    reordered = dict(reversed(cell.initial_state(3).items()))
    assert_close(scan(cell, x, reordered, backend=backend)[0]["read"], y["read"])


@backends
def test_one_tensor_as_two_leaves_of_the_state(backend):
    cell, x, z = nn.LSTMCell(3, 5), torch.randn(4, 2, 3), torch.randn(2, 5, requires_grad=True)
    y, _ = scan(cell, x, (z, z), backend=backend)
    state, expected = (z, z), []
    for x_t in x:
        state = cell(x_t, state)
        expected.append(state[0])
    assert_close(y, torch.stack(expected))
    assert_close(*(torch.autograd.grad(out.square().sum(), z)[0] for out in (y, torch.stack(expected))))


@backends
def test_an_unused_learned_initial_state_stays_in_the_graph(backend):
    cell = Nested(7, 19)
    state = {**cell.initial_state(3), "memory": Memory(torch.ones(3, 19), torch.ones(3, 2, 19))}
    if backend == "triton":  # only leaves are kept in the graph, and weights that `scan` moves are not leaves
        cell.to(DEVICE)
    scan(cell, sequence(cell, 4, 3, 7), state, backend=backend)[0]["read"].sum().backward()
    assert torch.equal(cell.h0.grad.cpu(), torch.zeros(19))


@pytest.mark.filterwarnings("ignore:anyrnn")
def test_lazy_modules():
    cell, x = Elman(), torch.randn(4, 2, 3)
    cell.from_x = nn.LazyLinear(5)
    first, _ = anyrnn.scan(cell, x)
    assert_close(anyrnn.scan(cell, x, backend="fused")[0], first)


def test_a_compiled_cell():
    cell, x = nn.GRUCell(3, 5), torch.randn(4, 2, 3)
    assert torch.equal(anyrnn.scan(torch.compile(cell), x, backend="fused")[0], anyrnn.scan(cell, x)[0])
