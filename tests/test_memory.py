"""`memory=`: the schedule, and that nothing but memory and time depends on the budget."""

import copy
import functools
import gc
import itertools
import random
import types

import pytest
import torch
from budgets import least_for
from cells import Elman, LayerNormLSTM, Nested, sequence
from hypothesis import given, settings
from hypothesis import strategies as st
from keyed_programs import Program, WithContext
from oracle import BACKENDS, assert_close, by_hand, compare, python, random_flags, scan, tensors
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyrnn
from anyrnn._rerun.replayer import TensorBytes, keep_as_bytes
from anyrnn._run.arguments import read_memory
from anyrnn._run.checkpoint import schedule
from anyrnn._run.checkpoint.schedule import Advance, choose_schedule, least_budget, moves
from anyrnn._state import replaying

pytestmark = pytest.mark.filterwarnings("ignore:anyrnn's history trains the cell only", "ignore:anyrnn runs")


@functools.cache
def fewest_advances(leaves, spare):
    """By trying every place for the next state. It cannot be done without room for one."""
    if leaves == 1 or not spare:
        return 0 if leaves == 1 else float("inf")
    return min(k + fewest_advances(leaves - k, spare - 1) + fewest_advances(k, spare) for k in range(1, leaves))


def play(leaves, states):
    """How often each leaf is passed over."""
    kept, passes, order = [0], [0] * leaves, []
    for move in moves(leaves, states):
        if isinstance(move, Advance):
            assert kept[-1] == move.start < move.end
            kept.append(move.end)
            passes[move.start : move.end] = [count + 1 for count in passes[move.start : move.end]]
        else:
            order.append(kept.pop())
            assert order[-1] == move.leaf
        assert len(kept) <= states
    assert order == list(reversed(range(leaves)))
    return passes


def test_the_schedule_recomputes_as_little_as_possible():
    for leaves, states in itertools.product(range(1, 60), range(2, 9)):
        assert sum(play(leaves, states)) == fewest_advances(leaves, states - 1)


@settings(max_examples=200)
@given(steps=st.integers(1, 3000), step=st.integers(1, 10**7), state=st.integers(1, 10**7), more=st.floats(1, 300))
def test_a_plan_fits_its_budget_and_has_one_level_where_that_fits(steps, step, state, more):
    least = least_budget(steps, step, state)
    assert choose_schedule(steps, step, state, least - 1) is None
    for budget in (least, int(least * more)):
        leaf, states = choose_schedule(steps, step, state, budget)
        assert leaf * step + (states - 1) * state <= budget
        one_level = any(size * step + (-(-steps // size) - 1) * state <= budget for size in range(1, steps + 1))
        assert max(play(-(-steps // leaf), states)) <= (1 if one_level else schedule.MAX_PASSES)


@pytest.mark.parametrize(
    ("text", "size"), [("200MB", 2 * 10**8), ("1.5 GiB", 3 << 29), ("64k", 64_000), ("12", 12), (2e6, 2 * 10**6)]
)
def test_sizes(text, size):
    assert read_memory(text) == size


@pytest.mark.parametrize("memory", ["much", "-5MB", "5 MBit", "", -1, float("nan"), True, [5]])
def test_bad_sizes(memory):
    with pytest.raises((TypeError, ValueError), match="memory must be a number of bytes"):
        anyrnn.scan(nn.GRUCell(3, 5), torch.ones(2, 2, 3), memory=memory)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_least_budget_works_and_less_is_refused(backend):
    x = torch.randn(17 if backend == "triton" else 40, 3, 3)
    run = functools.partial(compare, nn.LSTMCell(3, 19), x, backend=backend)
    run(memory=(least := least_for(run)))
    with pytest.raises(ValueError, match=f"at least {least} bytes.*but is {least - 1}"):
        run(memory=least - 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cell_type", [Nested, WithContext])
@settings(max_examples=8)
@given(reverse=st.booleans(), batch_first=st.booleans(), more=st.floats(1, 5), seed=st.integers(0, 1 << 16))
def test_against_the_float64_loop(cell_type, backend, left_out, reverse, batch_first, more, seed):
    if left_out(backend):
        return
    torch.manual_seed(seed)
    cell, options = (
        cell_type(3, 5),
        {name: flags for name, flags in random_flags(17, 4).items() if torch.rand(()) < 0.8},
    )
    options |= {"context": torch.randn(4, 2)} if cell_type is WithContext else {}
    state = torch.randn(4, 5) if cell_type is WithContext else None
    x = sequence(cell, 17, 4, 3)
    options |= {"backend": backend, "reverse": reverse, "batch_first": batch_first}
    run = functools.partial(compare, cell, x, state, **options)
    run(memory=int(more * least_for(run)))


@pytest.mark.parametrize(("backend", "memory"), [("fused", 9000), ("staged", 300_000), ("reference", 600_000)])
@pytest.mark.parametrize("cell_type", [Nested, WithContext])
@pytest.mark.parametrize("history", [0, 3])
def test_stateful(cell_type, backend, memory, history, monkeypatch):
    monkeypatch.setattr(replaying, "PIECE_BYTES", 1000)
    program = Program(cell_type(3, 5), history, backend, False, int, seed=history, memory=memory)
    for _ in range(12):
        program.round()


@pytest.mark.parametrize("backend", BACKENDS)
def test_skewed_events_and_a_long_history(backend):
    size = 30 if backend == "triton" else 90  # its interpreter is slow
    cell, keys = LayerNormLSTM(3, 5), torch.randint(1, 9, (size,)) * (torch.rand(size) < 0.5)
    x, starts, upstream = torch.randn(2, size, 3, requires_grad=True), torch.rand(size) < 0.05, torch.randn(size, 5)

    def run(memory):
        rnn = anyrnn.Stateful(cell, history=None, memory=memory)
        rnn._calls.policy.backend = backend
        y = [rnn.step(events, keys=keys, starts=starts.roll(n)) for n, events in enumerate(x)][-1]
        return [y, *rnn.state(), *torch.autograd.grad(y, [x, *cell.parameters()], upstream)]

    list(map(assert_close, run(int(1.3 * least_for(run))), run(None)))


def assert_same_as_unbounded(make, more=1.5, seed=torch.manual_seed, prepare=lambda cell: None):
    """Results, gradients, what the cell holds afterwards, and the next random number."""
    x, flags = torch.randn(25, 4, 3, requires_grad=True), {"starts": torch.rand(25, 4) < 0.1}
    model = make()

    def run(memory):
        cell = copy.deepcopy(model)
        seed(1)
        y, h = anyrnn.scan(cell, x, memory=memory, **flags)
        prepare(cell)
        between = torch.rand(3)
        grads = torch.autograd.grad(y.square().sum() + h.sum(), [x, *cell.parameters()], retain_graph=True)
        again = torch.autograd.grad(y.square().sum() + h.sum(), [x, *cell.parameters()])
        return [y, h, *grads, *again, *cell.buffers(), between, torch.rand(3)]

    for ours, theirs in zip(run(int(more * least_for(run))), run(None), strict=True):
        assert_close(ours, theirs, floor=1)


def test_a_submodule_that_is_built_on_the_way_is_named():
    class Building(Elman):
        def mix(self, x, h):
            self.late = getattr(self, "late", None) or nn.Linear(5, 5)
            return self.late(super().mix(x, h))

    with pytest.raises(ValueError, match="builds a submodule as it runs"):
        anyrnn.scan(Building(), torch.randn(200, 4, 3), memory="100KB", backend="reference")


def unsettled_spectral_norm():
    """Each step of its power iteration moves the gradient."""
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
    nn.init.orthogonal_(layer.parametrizations.weight.original).data.mul_(torch.linspace(0.8, 1, 5))
    return layer


@pytest.mark.parametrize("more", [1, 4])
@pytest.mark.parametrize("make", [lambda: nn.Dropout(0.4), lambda: nn.BatchNorm1d(5), unsettled_spectral_norm])
def test_cells_that_draw_or_change(make, more):
    assert_same_as_unbounded(lambda: Elman(shape=make()), more, prepare=nn.Module.eval)


def test_a_cell_with_a_counter_its_own_generator_and_a_mask_drawn_once():
    class Moody(Elman):
        def __init__(self):
            super().__init__()
            self.steps, self.generator = 0, torch.Generator().manual_seed(3)

        def forward(self, x, h):
            self.steps += 1
            if not hasattr(self, "mask"):
                self.mask = torch.rand(5)
            self.last = super().forward(x, h) * self.mask  # with a graph, but never read again
            return self.last * random.random() + torch.rand(5, generator=self.generator) / self.steps

    assert_same_as_unbounded(Moody, seed=lambda seed: (torch.manual_seed(seed), random.seed(seed)))


def test_under_autocast():
    cell, x = nn.RNNCell(3, 5), torch.randn(30, 2, 3)

    def run(memory):
        with torch.autocast("cpu", cache_enabled=False):
            y, _ = anyrnn.scan(cell, x, memory=memory)
        return [y, *torch.autograd.grad(y.sum(), cell.parameters())]

    list(map(assert_close, run(2 * least_for(run)), run(None)))


STEPS_TAKEN = []
HIDDEN_GAIN = torch.ones(5, requires_grad=True)


class Wandering(Elman):
    def forward(self, x, h):
        STEPS_TAKEN.append(None)
        return super().forward(x, h) + 0.01 * len(STEPS_TAKEN)


class Caching(Elman):
    weight = None

    def forward(self, x, h):
        self.weight = self.from_h.weight.sigmoid() if self.weight is None else self.weight
        return torch.tanh(self.from_x(x) + h @ self.weight)


class Tallying(Elman):
    """Only its output depends on what it changes."""

    def __init__(self):
        super().__init__()
        self.tally = {"steps": 0}

    def forward(self, x, h):
        self.tally["steps"] += 1
        return (h := super().forward(x, h)) * self.tally["steps"], h


class Attending(Elman):
    """To its own past, which it keeps in a list."""

    def __init__(self):
        super().__init__()
        self.past = []

    def forward(self, x, h):
        self.past.append(super().forward(x, h))
        return self.past[-1] + self.past[max(len(self.past) - 3, 0)]


class Late(Elman):
    """It first reads a trained global at a later step."""

    steps = 0

    def forward(self, x, h):
        self.steps += 1
        return super().forward(x, h) * (late_gain() if self.steps > 20 else 1)


def late_gain():
    return HIDDEN_GAIN


@pytest.mark.parametrize("make", [Wandering, Tallying])
def test_what_a_cell_changes_outside_its_attributes_is_set_back(make):
    assert_same_as_unbounded(make, seed=lambda seed: (torch.manual_seed(seed), STEPS_TAKEN.clear()))
    assert len(STEPS_TAKEN) == (25 if make is Wandering else 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Elman(shape=lambda z: z + torch.is_grad_enabled()), "gave another result"),
        (Caching, "graph in weight from one step"),
        (Attending, "graph in past from one step"),
        (Late, "gradient would be lost"),
    ],
)
def test_what_cannot_be_recomputed_is_an_error_and_no_wrong_gradient(make, message):
    run = functools.partial(anyrnn.scan, make(), torch.randn(30, 2, 3), backend="reference")
    y, _ = run(memory=2 * least_for(run))
    with pytest.raises(RuntimeError, match=message):
        y.sum().backward()


def test_a_cell_that_advances_an_iterator_is_refused():
    steps = itertools.count()
    cell = Elman(shape=lambda z: z.detach() if next(steps) % 9 == 8 else z)
    with pytest.raises(ValueError, match="advances the iterator steps"):
        anyrnn.scan(cell, torch.randn(30, 2, 3), memory=100_000)
    assert next(steps) == 0


class Penalised(Elman):
    def __init__(self, where):
        super().__init__()
        self.where, self.total, self.terms, self.named, self.sizes = where, 0, [], {}, []
        self.posterior, self.records = None, []

    def forward(self, x, h):
        h = super().forward(x, h)
        penalty = h.square().mean()
        self.sizes.append(penalty.detach())
        if self.where == "total":
            self.total = self.total + penalty
        elif self.where == "terms":
            self.terms.append(penalty)
        elif self.where == "posterior":
            self.posterior = torch.distributions.Normal(penalty, 1.0)
        elif self.where == "records":
            self.records.append(types.SimpleNamespace(penalty=penalty))
        else:
            self.named["last"] = penalty
        return h

    def penalty(self):
        objects = sum(record.penalty for record in self.records) + (self.posterior.mean if self.posterior else 0)
        return objects + self.total + sum(self.terms) + sum(self.named.values())


@pytest.mark.parametrize("call", ["scan", "fold"])
@pytest.mark.parametrize("where", ["total", "terms", "named", "posterior", "records"])
def test_a_loss_that_is_stored_on_the_cell_can_be_read_but_not_trained_on(where, call):
    cell, x = Penalised(where), torch.randn(30, 2, 3)
    twin = copy.deepcopy(cell)
    if call == "scan":
        h = anyrnn.scan(cell, x, memory=3 * least_for(functools.partial(anyrnn.scan, cell, x)))[1]
    else:
        h = anyrnn.fold(cell, ({"x": step, "keys": [0, 1]} for step in x)).state
    expected = by_hand(twin, x, torch.zeros(2, 5))[1]
    assert_close(
        *(torch.autograd.grad(state.sum(), of.from_h.weight)[0] for state, of in ((h, cell), (expected, twin)))
    )
    assert_close(cell.penalty(), twin.penalty())
    assert_close(torch.stack(cell.sizes), torch.stack(twin.sizes))
    assert not any(size.requires_grad for size in cell.sizes)
    with pytest.raises(RuntimeError, match=f"stores in .*{where}.* has no gradient"):
        cell.penalty().backward()


@pytest.mark.filterwarnings("ignore:anyrnn runs")
def test_a_cache_that_forward_has_filled_without_a_graph():
    weight, x = torch.randn(3, 3, requires_grad=True), torch.randn(6, 2, 3)
    squashed = functools.lru_cache(lambda: weight.tanh())

    def cell(x, h):
        return torch.tanh(x if h is None else x + h @ squashed())

    found = anyrnn.fold(cell, ({"x": part.flatten(0, 1), "keys": [0, 1] * 2} for part in x.split(2))).state
    grads = [torch.autograd.grad(found.sum(), weight)[0]]
    assert_close(*grads, *torch.autograd.grad(by_hand(cell, x, None)[1].sum(), weight))


def test_one_level_runs_each_step_twice():
    cell, x, counted = nn.GRUCell(3, 5), torch.randn(100, 7, 3), itertools.count()
    cell.register_forward_hook(lambda *_: next(counted) * 0 or None)
    run = functools.partial(anyrnn.scan, cell, x, torch.zeros(7, 5))
    y, _ = run(memory=10 * least_for(run))
    y.sum().backward()
    assert next(counted) == 200


@pytest.mark.parametrize("backend", BACKENDS)
def test_unused_results_second_derivatives_and_checkpoint(backend):
    cell, x = Nested(3, 5), sequence(Nested(3, 5), 20, 2, 3)
    x["signal"].requires_grad_()

    def run(memory):
        y, state = scan(cell, x, backend=backend, memory=memory)
        assert not y["positive"].requires_grad
        grads = torch.autograd.grad(state["memory"].h.sum(), cell.parameters(), allow_unused=True, retain_graph=True)
        (slope,) = torch.autograd.grad(y["read"].sum(), x["signal"], create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), cell.mix.weight)
        y, _ = checkpoint(scan, cell, x, backend=backend, memory=memory, use_reentrant=False)
        return [*grads, *second, *torch.autograd.grad(y["read"].sum(), cell.parameters())]

    for ours, theirs in zip(run(2 * least_for(run)), run(None), strict=True):
        assert (ours is None) == (theirs is None)
        assert_close(ours, theirs)


def test_kernels_give_the_same_bits_and_notice_changed_input():
    cell, x, flags = LayerNormLSTM(7, 67), torch.randn(300, 9, 7), random_flags(300, 9)
    found = anyrnn.scan(cell, x, memory="300kB", **flags)
    assert all(map(torch.equal, tensors(found), tensors(anyrnn.scan(cell, x, **flags))))
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found[0].sum().backward()


def test_without_grad_there_is_nothing_to_bound():
    with torch.no_grad():
        assert anyrnn.scan(nn.GRUCell(3, 5), torch.ones(9, 2, 3), memory=0)[0].shape == (9, 2, 5)


@pytest.mark.parametrize(("backend", "steps"), [("fused", 20_000), ("reference", 2000)])
def test_resident_memory_stays_within_the_budget(backend, steps):
    printed = python(f"""
        import bounded
        print(bounded.peak_bytes("{backend}", ({steps}, 32, 4, 64), 10_000_000))
    """)
    assert int(printed) < 10e6 + 20e6


@pytest.mark.parametrize(
    "mix",
    [
        "(z[:, :, None] + h[:, None]).mean(1)",
        "torch.einsum('bi,bj,ij->bj', z, h, table[:128]) / 99 + z",
        "z + torch.cdist(z.detach(), table).amin(1, True) / 99",
    ],
)
def test_large_temporaries_that_are_not_saved_stay_within_the_budget(mix):
    printed = python(f"""
        import torch, anyrnn, measure
        table, x = torch.randn(2048, 128), torch.randn(120, 16, 128, requires_grad=True)

        class Cell(torch.nn.Module):
            def forward(self, z, h):
                return torch.tanh({mix})

        def run(steps=120):
            y, _ = anyrnn.scan(Cell(), x[:steps], torch.zeros(16, 128), memory=15_000_000, backend="reference")
            y.backward(torch.ones_like(y))

        run(2)
        print(measure.peak_during(run))
    """)
    assert int(printed) < 15e6 + 20e6


@pytest.mark.parametrize("call", ["keyed", "padded"])
def test_a_temporary_that_even_one_row_needs_in_full_stays_within_the_budget(call):
    printed = python(f"""
        import torch, anyrnn, measure
        table, x = torch.randn(4096, 128), torch.randn(100, 64, 128)
        options = dict(memory=10_000_000, backend="reference")

        class Cell(torch.nn.Linear):
            def forward(self, x, h=None):
                return torch.tanh(x + (table + self.bias).mean(0) * (0 if h is None else h))

        def keyed(steps):
            keys = torch.arange(steps) * (torch.arange(steps) < 64)
            return anyrnn.Stateful(Cell(1, 128), **options).step(x[:steps, 0], keys=keys)

        def padded(steps):
            return anyrnn.scan(Cell(1, 128), x[:steps], lengths=[steps] + 63 * [1], **options)[0]

        def run(steps=100):
            y = {call}(steps)
            y.backward(y.new_ones(1).expand_as(y))

        run(2)
        print(measure.peak_during(run) - {call}(100).nbytes)
    """)
    assert int(printed) < 10e6 + 20e6


@pytest.mark.parametrize(
    ("backend", "shape"), [("reference", nn.Sequential(nn.Dropout(), nn.BatchNorm1d(5))), ("fused", nn.Dropout())]
)
def test_checkpoints_share_one_allocation(backend, shape):
    """A small tensor at each would pin a gap in the heap, as large as one of the cell's temporaries."""

    def owners():
        gc.collect()
        return sum(type(item) is torch.Tensor and item._base is None for item in gc.get_objects())

    def held(memory):
        before = owners()
        y, _ = run(memory=memory)
        return len(y.grad_fn.run._kept.stack), owners() - before

    run = functools.partial(anyrnn.scan, Elman(shape=shape), torch.randn(1500, 9, 3), backend=backend)
    least = least_for(run)
    run(memory=least)
    (few, with_few), (many, with_many) = held(least), held(12 * least)
    assert many > few + 5 and with_many <= with_few + 2


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3),
        torch.tensor([True, False]),
        torch.randn(3, 5).bfloat16(),
        torch.randn(3, 5)[1:],
        torch.randn(3, 5)[:1, 2],
        torch.randn(3, 5).T,
        torch.randn(3, dtype=torch.complex64),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.randn(0, 2),
        torch.eye(3).to_sparse(),
    ],
)
def test_a_stowed_tensor_is_a_whole_copy(tensor):
    expected, stowed = tensor.clone(), keep_as_bytes(tensor)
    tensor.zero_()
    torch.testing.assert_close(stowed.tensor() if isinstance(stowed, TensorBytes) else stowed, expected, rtol=0, atol=0)


def test_a_budget_under_the_users_profiler():
    cell, x = nn.GRUCell(3, 5), torch.randn(30, 2, 3)
    run = functools.partial(anyrnn.scan, cell, x, backend="reference")
    memory = 2 * least_for(run)
    with torch.profiler.profile(profile_memory=True) as profile:
        y, _ = run(memory=memory)
    assert_close(y, run()[0])
    assert sum(event.name == "aten::gru_cell" for event in profile.events()) >= len(x)
