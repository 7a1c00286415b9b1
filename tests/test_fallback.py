"""What cannot be fused runs right in the reference loop, with one warning that says why."""

import copy
import inspect
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cells import Elman
from oracle import assert_close, compare
from torch import nn

import anyrnn

X = torch.linspace(-2, 2, 60).view(5, 4, 3).sin()
LOG = []
CALLS = 0


class Centred(torch.autograd.Function):
    """Its forward treats rows alone, but its backward does not."""

    @staticmethod
    def forward(ctx, z):
        return z.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.1, 0.1)


class Decayed(Clipped):
    @staticmethod
    def backward(ctx, grad):
        return grad + 0.5


def counts(m, z):
    m.count += 1
    return z + m.count


def logs(m, z):
    LOG.append(z)
    return z


def counts_globally(m, z):
    global CALLS
    CALLS += 1
    return z / CALLS


def clips_its_weight(m, z):
    m.from_h.weight.data.clamp_(-0.2, 0.2)
    return z


def replaces_data(m, z):
    z = z.clone()
    z.data = z.data.round()
    return z


def hooks_a_tensor(m, z):
    z.register_hook(lambda grad: grad * 2)
    return z


def swallows_errors(m, z):
    try:
        return z * len(z.nonzero())
    except Exception:
        return z


def with_numpy(m, z):
    return z * torch.from_numpy(np.cos(z.detach().numpy()))


REASONS = {
    "size from data": (lambda m, z: z * len(z.unique()), "unique.* at .*test_fallback.py:.* size depends on the data"),
    "caught": (swallows_errors, "nonzero at .* size depends on the data"),
    "item": (lambda m, z: z / z[:, 0].sum().item(), r"\.item\(\)"),
    "numpy": (with_numpy, "numpy"),
    "batch mean": (lambda m, z: z - z.mean(0), "mean at .* mixes the rows"),
    "batch sum": (lambda m, z: z + z.sum(0), "add at .* mixes the rows"),
    "batch max": (lambda m, z: z / z.abs().max(), "max at .* mixes the rows"),
    "batch norm": (lambda m, z: m.norm(z), "writes to norm.num_batches_tracked"),
    "batch statistics": (lambda m, z: F.batch_norm(z, None, None, training=True), "batch_norm"),
    "rows shifted": (lambda m, z: z.roll(1, 0), "roll at .* mixes the rows"),
    "rows compared": (lambda m, z: (z @ z.t()) @ z, "mm at .* mixes the rows"),
    "rows scrambled": (lambda m, z: z.t().reshape(z.shape), "mixes the rows"),
    "first row": (lambda m, z: z + z[0], "select at .* mixes the rows"),
    "row numbers": (lambda m, z: z + torch.arange(len(z))[:, None], "as long as the batch"),
    "divided by rows": (lambda m, z: z / len(z), "number of rows"),
    "slightly by rows": (lambda m, z: z + 1e-9 * z.shape[0], "number of rows"),
    "one row apart": (lambda m, z: z * 2 if len(z) > 1 else z, "on one row"),
    "many rows apart": (lambda m, z: z * 2 if len(z) > 100 else z, "on one row"),
    "these rows apart": (lambda m, z: z * 2 if len(z) == 4 else z, "on 4 rows"),
    "backward mixes": (lambda m, z: Centred.apply(z), "mean in backward at .*test_fallback.py.* mixes the rows"),
    "weight gradient clipped": (lambda m, z: z * Clipped.apply(m.from_h.bias), "clamp in backward .* not linear"),
    "weight gradient shifted": (lambda m, z: z * Decayed.apply(m.from_h.bias), "add in backward .* not linear"),
    "rows sorted": (lambda m, z: z.sort(0).values, "sort at .* mixes the rows"),
    "rows summed up": (lambda m, z: z.cumsum(0), "cumsum at .* mixes the rows"),
    "rows chosen": (lambda m, z: z[(z[:, 0] > 9).long()], "index at .* mixes the rows"),
    "rows convolved": (lambda m, z: F.conv1d(z.t()[None], z.new_ones(5, 5, 3), padding=1)[0].t(), "mixes the rows"),
    "rows pooled": (lambda m, z: F.avg_pool1d(z.t(), 3, 1, 1).t(), "avg_pool.* mixes the rows"),
    "median of all": (lambda m, z: z - z.median(), "median at .* mixes the rows"),
    "rare noise": (lambda m, z: z + torch.poisson(z.detach().abs()), "poisson at .* draws random numbers"),
    "seeded noise": (
        lambda m, z: z * torch.rand(z.shape, generator=torch.default_generator),
        "generator of its own",
    ),
    "python random": (lambda m, z: z * 2 if random.random() < 1e-9 else z, "random numbers in Python"),
    "numpy random": (lambda m, z: z * np.random.rand(), "random numbers in Python"),
    "own generator": (lambda m, z: z * m.generator.random(), "random numbers in Python"),
    "buffer write": (counts, "writes to count"),
    "global list": (logs, "writes to LOG"),
    "global write": (counts_globally, "writes to CALLS"),
    "weight write": (clips_its_weight, "writes to from_h.weight"),
    "data replaced": (replaces_data, r"assigning to \.data"),
    "tensor hook": (hooks_a_tensor, "register_hook"),
    "asks autograd": (lambda m, z: z * 2 if z.requires_grad else z, "whether a tensor requires grad"),
}


class Doing(Elman):
    def __init__(self, extra):
        super().__init__()
        self.extra, self.norm, self.generator = extra, nn.BatchNorm1d(5), np.random.default_rng(0)
        self.register_buffer("count", torch.ones(()))

    def forward(self, x, h):
        return torch.tanh(self.extra(self, self.mix(x, h)))


def plain_loop(cell, x):
    h, outputs = cell.initial_state(x.shape[1]), []
    for x_t in x:
        h = cell(x_t, h)
        outputs.append(h)
    return torch.stack(outputs)


def outcome(run, cell):
    global CALLS
    CALLS = 0
    LOG.clear()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    y = run(cell, X)
    (y * X[:, :, :1]).sum().backward()
    return [y, torch.tensor([CALLS, len(LOG)]), *cell.buffers(), *(weight.grad for weight in cell.parameters())]


# These fuse when every row takes every step.
AS_ONE_ROW = [
    name
    for name in REASONS
    if name.startswith(("batch ", "rows ", "weight gradient")) or name.endswith((" rows", " apart", " mixes"))
]
AS_ONE_ROW = [name for name in [*AS_ONE_ROW, "first row", "row numbers"] if name != "rows convolved"]


@pytest.mark.parametrize("name", AS_ONE_ROW)
def test_a_whole_batch_fuses_as_one_row_and_a_ragged_one_says_why_not(name):
    extra, reason = REASONS[name]
    cell = Doing(extra)
    twin, wide = copy.deepcopy(cell), copy.deepcopy(cell).double()
    found = outcome(lambda cell, x: anyrnn.scan(cell, x, backend="fused")[0], cell)
    exact = outcome(lambda cell, x: plain_loop(cell, x.double()), wide)
    for ours, loops, expected in zip(found, outcome(plain_loop, twin), exact, strict=True):
        rounding = 0 if ours is None else (loops - expected).abs().max()  # which a norm over four rows magnifies
        assert_close(ours, expected, floor=max(0.1, 4e5 * float(rounding)))
    with pytest.raises(anyrnn.NotFusable, match=reason):
        anyrnn.scan(twin, X, lengths=[5, 2, 5, 5], backend="fused")


@pytest.mark.parametrize("name", [name for name in REASONS if name not in AS_ONE_ROW])
def test_it_runs_as_the_plain_loop_would(name):
    extra, reason = REASONS[name]
    cell = Doing(extra)
    twin, third = copy.deepcopy(cell), copy.deepcopy(cell)
    with pytest.warns(UserWarning, match=f"anyrnn runs Doing in the reference loop.*({reason})") as caught:
        found = outcome(lambda cell, x: anyrnn.scan(cell, x)[0], cell)
    assert [warning.filename for warning in caught] == [__file__]
    for ours, theirs in zip(found, outcome(plain_loop, twin), strict=True):
        assert_close(ours, theirs)
    anyrnn.scan(cell, X)  # a second warning would be an error here
    with pytest.raises(anyrnn.NotFusable, match=reason):
        anyrnn.scan(third, X, backend="fused")


def test_the_warning_names_the_line():
    class Centring(Elman):
        def forward(self, x, h):
            mixed = self.mix(x, h)
            return mixed - mixed.mean(0)

    line = inspect.getsourcelines(Centring.forward)[1] + 2
    with pytest.warns(UserWarning, match=f"mean at {__file__}:{line} "):
        anyrnn.scan(Centring(), X, lengths=[5, 2, 5, 5])


def test_rows_are_mixed_only_while_they_are_active():
    cell = Elman(shape=lambda z: z - z.mean(0))
    x = X.clone()
    x[2:, 1] = torch.nan
    y, _ = anyrnn.scan(cell, x, lengths=[5, 2, 5, 5], backend="reference")
    assert_close(y[2, [0, 2, 3]], cell(x[2, [0, 2, 3]], y[1, [0, 2, 3]]))


@pytest.mark.parametrize("register", [nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
def test_a_hook_runs_at_every_step_while_it_is_there(register):
    cell, seen = nn.GRUCell(3, 5), []
    anyrnn.scan(cell, X)
    handle = register(cell, lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="it has a forward"):
        anyrnn.scan(cell, X)
    assert len(seen) == len(X)
    handle.remove()
    compare(cell, X)


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_a_cell_that_works_in_place_harms_nothing(backend):
    class Accumulates(nn.Module):
        def forward(self, x, total):
            return total.add_(x.mul_(2))

    x, state = X.clone(), torch.zeros(4, 3)
    y, _ = anyrnn.scan(Accumulates(), x, state, backend=backend)
    assert_close(y, 2 * X.cumsum(0))
    assert torch.equal(x, X)
    assert not state.any()


def test_a_step_past_the_size_limit(monkeypatch):
    monkeypatch.setattr("anyrnn._compiler.graph.MAX_NODES", 500)

    def long(z):
        for _ in range(300):
            z = z.sin() * 1.01
        return z

    assert "limit of 500 operations" in anyrnn.explain(Elman(shape=long), X).reason
