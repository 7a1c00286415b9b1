"""`generate`, against a float64 loop over each row alone."""

import copy

import pytest
import torch
from oracle import assert_close, each, gradients, tensors, widen
from torch import nn

import anyrnn

BACKENDS = ["fused", "reference"]
WORDS, END = 11, 11  # the end mark has no embedding, so no row may go on after it


class Decoder(nn.Module):
    def __init__(self, samples=False):
        super().__init__()
        self.words, self.gru, self.head = nn.Embedding(WORDS, 7), nn.GRUCell(7, 19), nn.Linear(19, WORDS + 1)
        self.first, self.samples = nn.Parameter(torch.randn(19)), samples

    def initial_state(self, n):
        return self.first.expand(n, -1), self.first.new_zeros(n)

    def forward(self, token, state, context=None):
        h, score = state
        h = self.gru(self.words(token), h)
        if context is not None:
            h = h + ((context @ h[:, :, None]).softmax(1) * context).sum(1)
        logits = 4 * self.head(h) + score[:, None].detach() * -(torch.arange(WORDS + 1) == END).float()
        token = torch.multinomial(logits.softmax(1), 1)[:, 0] if self.samples else logits.argmax(1)
        return token, (h, score + logits.log_softmax(1).gather(1, token[:, None])[:, 0] / 4)


class Walker(nn.Module):
    """Its output is nested, and has a gradient."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(5, 5)

    def forward(self, x, h):
        h = torch.tanh(self.mix(x["at"]) + h)
        return {"at": x["at"] / 2 + h, "way": x["way"] + h.abs().mean(1)}, h


def ended(token):
    return token == END


def row_by_row(cell, x, state, steps, until, context):
    ys, finals, lengths = [], [], []
    for b in range(len(tensors(x)[0])):
        x_b, s, c = each(lambda leaf, b=b: leaf[b : b + 1], (x, state, context))
        y = [each(torch.zeros_like, x_b)] * steps
        for t in range(steps):
            x_b, s = cell(x_b, s) if c is None else cell(x_b, s, context=c)
            y[t] = x_b
            if until is not None and until(x_b):
                break
        ys, finals, lengths = [*ys, each(lambda *leaves: torch.stack(leaves), *y)], [*finals, s], [*lengths, t + 1]
    joined = each(lambda *leaves: torch.cat(leaves, 1), *ys), each(lambda *leaves: torch.cat(leaves), *finals)
    return joined, lengths


def compare(cell, x, state, steps, until, context=None, **options):
    given = each(lambda leaf: leaf.detach().requires_grad_(leaf.is_floating_point()), (x, state, context))
    wide = each(lambda leaf: widen(leaf.detach()).requires_grad_(leaf.is_floating_point()), given)
    twin = copy.deepcopy(cell).double()
    y, final, lengths = anyrnn.generate(cell, *given[:2], steps=steps, until=until, context=given[2], **options)
    assert all(leaf.is_contiguous() for leaf in tensors(y))
    y = each(lambda leaf: leaf.transpose(0, 1), y) if options.get("batch_first") else y
    first = twin.initial_state(len(lengths)) if state is None else wide[1]
    expected, counts = row_by_row(twin, wide[0], first, steps, until, wide[2])
    assert lengths.dtype is torch.int64 and lengths.tolist() == counts
    found, expected = tensors((y, final)), tensors(expected)
    upstream = [torch.randn(leaf.shape) for leaf in found]
    found += gradients(found, upstream, [*tensors(given), *cell.parameters()])
    expected += gradients(expected, upstream, [*tensors(wide), *twin.parameters()])
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_close(ours, theirs, f"tensor {position}", 3e-5, 0.1)
    return lengths


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [1, 7, 101])
def test_greedy_decoding(rows, backend):
    cell, token = Decoder(), torch.randint(WORDS, (rows,))
    state = torch.randn(rows, 19), torch.randn(rows)
    lengths = compare(cell, token, state, 60, ended, backend=backend)
    assert rows == 1 or len(lengths.unique()) > 2
    compare(cell, token, None, 3, ended, backend=backend, batch_first=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_context_of_any_length(backend, captures):
    cell = Decoder()
    for length in (5, 23):
        compare(cell, torch.randint(WORDS, (9,)), None, 40, ended, torch.randn(9, length, 19), backend=backend)
    assert len(captures) == (backend == "fused")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("until", [None, lambda x: x["way"][:, None] > 4])
def test_gradients_pass_from_an_output_to_the_next_input(until, backend):
    x = {"at": torch.randn(9, 5), "way": 4 * torch.rand(9)}
    compare(Walker(), x, torch.randn(9, 5), 12, until, backend=backend)


def test_float64_and_one_step():
    x = {"at": torch.randn(3, 5).double(), "way": torch.rand(3).double()}
    compare(Walker().double(), x, torch.randn(3, 5).double(), 6, None)
    compare(Decoder(), torch.randint(WORDS, (3,)), None, 1, ended)
    with pytest.warns(UserWarning, match="float64"):
        compare(Walker().double(), x, torch.randn(3, 5).double(), 6, lambda x: x["way"] > 2)


def test_a_stock_cell_from_zeros_and_a_complex_one():
    cell, x = nn.GRUCell(4, 4), torch.randn(3, 4)
    y, h, lengths = anyrnn.generate(cell, x, steps=2, backend="fused")
    assert_close(h, cell(cell(x), cell(x)))
    assert torch.equal(y[1], h) and lengths.tolist() == [2, 2, 2]
    c, zeros = torch.tensor([0.3 + 0.7j, 1 + 0j, 0.1j]), torch.zeros(3, dtype=torch.complex64)
    escapes = {"steps": 20, "until": lambda z: z.abs() > 2, "context": c}
    step = lambda z, s, context: (z * z + context, s)  # noqa: E731
    ours, theirs = (anyrnn.generate(step, zeros, zeros, **escapes, backend=backend) for backend in BACKENDS)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("steps", [5, 300])
def test_samples_and_the_generator_are_those_of_a_batched_loop(steps, backend):
    cell, first = Decoder(samples=True), torch.randint(WORDS, (13,))
    cell.head.bias.data[END] = -5

    torch.manual_seed(3)
    token, state, going, tokens = first, cell.initial_state(13), torch.ones(13, dtype=torch.bool), []
    while going.any() and len(tokens) < steps:
        token, following = cell(token.clamp(max=WORDS - 1), state)
        state = torch.where(going[:, None], following[0], state[0]), torch.where(going, following[1], state[1])
        tokens.append(token * going)
        going = going & ~ended(token)
    expected = torch.rand(3), *torch.autograd.grad(state[1].sum(), cell.parameters())
    assert len(tokens) == 5 or 40 < len(tokens) < 300

    torch.manual_seed(3)
    y, (_, score), _ = anyrnn.generate(cell, first, steps=steps, until=ended, backend=backend)
    assert torch.equal(y[: len(tokens)], torch.stack(tokens)) and not y[len(tokens) :].any()
    grads = torch.autograd.grad(score.sum(), cell.parameters())
    for ours, theirs in zip([torch.rand(3), *grads], expected):
        assert_close(ours, theirs, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_a_second_derivative():
    cell, x, found = Walker(), {"at": torch.randn(4, 5, requires_grad=True), "way": torch.arange(4.0)}, []
    for backend in BACKENDS:
        h = anyrnn.generate(cell, x, torch.ones(4, 5), steps=9, until=lambda x: x["way"] > 4, backend=backend)[1]
        slope = torch.autograd.grad(h.square().sum(), x["at"], create_graph=True)[0]
        found.append(torch.autograd.grad(slope.square().sum(), cell.mix.weight)[0])
    assert_close(*found, tolerance=1e-4)


def test_what_is_kept_for_backward_does_not_follow_steps():
    kept, x = [], {"at": torch.randn(4, 5), "way": torch.zeros(4)}
    with torch.autograd.graph.saved_tensors_hooks(lambda leaf: kept.append(leaf.untyped_storage().nbytes()), id):
        anyrnn.generate(Walker(), x, torch.ones(4, 5), steps=100_000, until=lambda x: x["way"] > 4, backend="fused")
    assert 0 < sum(kept) < 2000


@pytest.mark.parametrize(("steps", "rows"), [(0, 3), (4, 0)])
def test_nothing_to_do(steps, rows):
    y, (h, _), lengths = anyrnn.generate(Decoder(), torch.zeros(rows).long(), steps=steps, until=ended)
    assert (y.shape, h.shape, lengths.tolist()) == ((steps, rows), (rows, 19), [0] * rows)


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"steps": 2.5}, TypeError, "steps must be an integer"),
        ({"steps": None}, TypeError, "steps must be an integer"),
        ({"steps": -1}, ValueError, "steps must not be negative"),
        ({"until": END}, TypeError, "until must be a function"),
        ({"until": lambda y: (y > 0).any()}, ValueError, "until must give a bool for each of the 3 rows"),
        ({"until": lambda y: y > 0}, ValueError, r"until must give a bool.*bool\[3, 4\]"),
        ({"until": lambda y: y.sum(1)}, ValueError, "until must give a bool"),
        ({"until": lambda y: False}, ValueError, "until must give a bool"),
        ({"cell": nn.GRUCell(4, 6)}, ValueError, r"must be like x = float32\[3, 4\], but is float32\[3, 6\]"),
        ({"cell": lambda x, h: ((x, x), h), "state": torch.zeros(3)}, ValueError, "output is its next input"),
        ({"x": torch.zeros(3, 5), "state": torch.zeros(3, 4)}, ValueError, r"x = float32\[3, 5\]"),
        ({"x": torch.zeros(())}, ValueError, r"x must be \[B, ...\]"),
        ({"state": torch.zeros(2, 4)}, ValueError, "state must be row first"),
        ({"batch_first": "yes"}, TypeError, "batch_first must be True or False"),
    ],
)
def test_bad_arguments(change, error, message, backend):
    with pytest.raises(error, match=message):
        anyrnn.generate(**{"cell": nn.GRUCell(4, 4), "x": torch.zeros(3, 4), "steps": 5, "backend": backend} | change)


def test_a_trace_is_refused():
    with pytest.raises(anyrnn.NotFusable, match="cannot be exported or traced"):
        torch.jit.trace(lambda x: anyrnn.generate(lambda x, h: (x, h), x, x, steps=2)[0], torch.zeros(2))
