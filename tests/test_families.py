"""A cell of each family, as people write them."""

import copy

import families
import pytest
import torch
import torch.nn.functional as F
from cells import Elman
from family_cells import FAMILIES
from oracle import COMPILED, assert_close, compare, random_flags
from torch import nn
from torch.nn.utils import prune

import anyrnn


@pytest.mark.parametrize("name", ["embedding", "on-lstm", "slstm", "mlstm", "spiking", "conv-encoder"])
@pytest.mark.parametrize("backend", COMPILED)
def test_family(name, backend):
    family = FAMILIES[name](6, 5, 36)
    compare(family.cell, family.x, backend=backend, **random_flags(6, 5))


@pytest.mark.parametrize("heavy", [1, 1 << 30], ids=["step by step", "in blocks"])
def test_a_large_convolution_in_the_loop_is_staged(heavy, monkeypatch, captures):
    monkeypatch.setattr("anyrnn._trace.respelled.MAX_WINDOW_ELEMENTS", 0)
    monkeypatch.setattr("anyrnn._codegen.staged.HEAVY_ELEMENTS", heavy)
    family = FAMILIES["conv-lstm"](5, 3, 12)
    report = anyrnn.explain(family.cell, family.x)
    assert report.backend == "staged" and "convolution at" in report.reason
    for options in ({"batch_first": True}, random_flags(5, 3), {"memory": "4MB", "reverse": True}):
        compare(family.cell, family.x, backend="auto", **options)
    weight = family.cell.conv.weight
    last = [anyrnn.scan(family.cell, family.x, backend=backend)[1][0] for backend in ("auto", "reference")]
    assert_close(*(torch.autograd.grad(h.square().sum(), weight)[0] for h in last))
    with pytest.raises(anyrnn.NotFusable, match="the next state depends on it"):
        anyrnn.scan(family.cell, family.x, lengths=[5, 2, 5], backend="fused")


def test_the_benchmark_agrees_with_its_loops(capsys):
    families.main(["--shape", "6,5,36", "--seconds", "0", "--only", "dropconnect-cached", "slstm"])
    assert capsys.readouterr().out.count("fused") == 2


class Clockwork(nn.Module):
    """A counter chooses which units move and indexes a table; the last guess is the next token."""

    returns_output = True

    def __init__(self):
        super().__init__()
        self.words, self.phases = nn.Embedding(11, 6), nn.Embedding(4, 6)
        self.layers = nn.ModuleList([nn.GRUCell(9, 6), nn.GRUCell(6, 6)])
        self.read = nn.Linear(6, 11)
        self.read.weight = self.words.weight
        self.register_buffer("periods", torch.tensor([1, 1, 2, 2, 3, 3]))

    def initial_state(self, n):
        return self.read.weight.new_zeros(n, 2, 6), self.periods.new_zeros(n), self.periods.new_ones(n)

    def forward(self, x, state):
        h, clock, word = state
        low = self.layers[0](torch.cat([x, self.words(word) + self.phases(clock % 4)], 1), h[:, 0])
        high = torch.where(clock[:, None] % self.periods == 0, self.layers[1](low, h[:, 1]), h[:, 1])
        scores = self.read(high)
        return scores, (torch.stack([low, high], 1), clock + 1, scores.argmax(1))


@pytest.mark.parametrize("backend", COMPILED)
def test_counters_lookups_and_tied_weights(backend):
    compare(Clockwork(), torch.randn(9, 5, 3), backend=backend, **random_flags(9, 5))


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("wrong", [-1, 1000, 1 << 40])
def test_a_token_out_of_range_is_an_error_only_where_it_is_read(backend, wrong):
    family = FAMILIES["embedding"](6, 5, 36)
    family.x[4, 2] = wrong
    compare(family.cell, family.x, backend=backend, lengths=[6, 6, 4, 0, 1])
    with pytest.raises(IndexError, match=r"out of range for 1000 entries at .*family_cells\.py"):
        compare(family.cell, family.x, backend=backend)


def test_a_failed_lookup_leaves_stored_state_alone():
    rnn = anyrnn.Stateful(anyrnn.freeze(FAMILIES["embedding"](1, 1, 36).cell))
    for _ in range(4):
        rnn.step(torch.tensor([1, 2]))
    before = rnn.state()
    with pytest.raises(IndexError):
        rnn.step(torch.tensor([3, 1000]))
    assert all(map(torch.equal, before, rnn.state()))


def test_an_integer_divided_by_zero_is_an_error():
    class Dividing(nn.Module):
        def forward(self, x, total):
            return total + 100 // (x + 1)

    class Thirds(nn.Module):
        def forward(self, x, _):
            return x // 3

    x, state = torch.tensor([[[6], [-2], [-8]]]), torch.zeros(3, 1, dtype=torch.long)
    assert anyrnn.scan(Dividing(), x, state, backend="fused")[1].tolist() == [[14], [-100], [-15]]
    least = torch.full((1, 3, 1), -128, dtype=torch.int8)
    assert anyrnn.scan(Thirds(), least, least[0], backend="fused")[1].tolist() == [[-43]] * 3
    with pytest.raises(RuntimeError, match="divided by zero"):
        anyrnn.scan(Dividing(), x + 1, state, backend="fused")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "derive", [nn.utils.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.3)], ids=["norm", "prune"]
)
def test_weights_that_a_hook_derives(derive):
    cell, x = Elman(3, 19), torch.randn(4, 5, 3)
    derive(cell.from_h)
    cell.returns_output = False
    optimizer = torch.optim.SGD(cell.parameters(), 0.1)
    for memory in (None, None, 6000):
        found = anyrnn.scan(cell, x, backend="fused", memory=memory)[0]
        ours = torch.autograd.grad(found.square().sum(), list(cell.parameters()))
        optimizer.zero_grad()
        (expected := families.loop(cell, x, None)).square().sum().backward()
        for left, right in zip([found, *ours], [expected, *(weight.grad for weight in cell.parameters())]):
            assert_close(left, right)
        optimizer.step()
        anyrnn.fold(cell, [{"x": x[0], "keys": [0, 1, 0, 2, 3]}], backend="fused").output.sum().backward()


def test_torchs_layers_inside_a_step():
    class Tutorial(nn.Module):
        returns_output = True

        def __init__(self):
            super().__init__()
            self.letters, self.words = nn.LSTM(3, 5, batch_first=True), nn.GRU(5, 7, 2)
            self.score = nn.Bilinear(5, 7, 2)

        def forward(self, x, h):
            word = self.letters(x)[0][:, -1]
            y, h = self.words(word[None], h.transpose(0, 1))
            return self.score(word, y[0]), h.transpose(0, 1)

    compare(Tutorial(), torch.randn(4, 5, 2, 3), torch.randn(5, 2, 7), **random_flags(4, 5))


@torch.library.custom_op("anyrnn_tests::ranks", mutates_args=())
def ranks(x: torch.Tensor) -> torch.Tensor:
    return x.argsort(-1).to(x.dtype)


ranks.register_fake(torch.empty_like)


class Around(nn.Module):
    """Any op on the way in and on the way out."""

    returns_output = True

    def __init__(self, encode, decode):
        super().__init__()
        self.encode, self.decode, self.gru = encode, decode, nn.GRUCell(12, 12)
        self.filters, self.gain = nn.Parameter(torch.randn(3, 3, 3) / 3), nn.Parameter(torch.rand(12) + 0.5)

    def forward(self, x, h):
        h = self.gru(self.encode(self, x), h)
        return self.decode(self, x, h), h


def convolved(m, z):
    return F.conv1d(F.pad(z.view(-1, 3, 4), (1, 1), "reflect"), m.filters).flatten(1)


OUTSIDE_THE_LOOP = {
    "sorting": (lambda m, x: (x * m.gain).sort(1).values + x.topk(12).indices / 9, lambda m, x, h: h.median(1).values),
    "both ends": (convolved, lambda m, x, h: {"image": convolved(m, h.tanh() * x)[:, ::2], "h": h[:, 3:]}),
    "a spectrum": (lambda m, x: torch.fft.fft(x * m.gain).abs() / 3, lambda m, x, h: h),
    "linear algebra": (
        lambda m, x: torch.linalg.solve(
            m.filters[0] / 4 + torch.eye(3) * (3 + x[:, :1, None] ** 2), x.view(-1, 3, 4)
        ).flatten(1),
        lambda m, x, h: h.logcumsumexp(1),
    ),
    "resampling": (
        lambda m, x: F.interpolate(F.max_pool1d(x.view(-1, 2, 6), 2), 6, mode="linear").flatten(1),
        lambda m, x, h: h.unfold(1, 4, 2).sin(),
    ),
    "norms between convolutions": (
        lambda m, x: convolved(m, F.gelu(F.group_norm(convolved(m, x).view(-1, 3, 4), 1, m.gain[:3]))),
        lambda m, x, h: h,
    ),
    "float64": (lambda m, x: (x * m.gain).double().lgamma().clamp(max=3).to(x.dtype), lambda m, x, h: h),
    "a custom op": (lambda m, x: x + ranks(x.detach()) / 9, lambda m, x, h: h),
}


@pytest.mark.parametrize("name", OUTSIDE_THE_LOOP)
def test_work_outside_the_loop_may_use_any_op(name, monkeypatch):
    monkeypatch.setattr("anyrnn._run.hoisted.BLOCK_ELEMENTS", 200)
    cell, x, flags = Around(*OUTSIDE_THE_LOOP[name]), torch.rand(7, 5, 12) + 0.1, random_flags(7, 5)
    compare(cell, x, torch.randn(5, 12), batch_first=True)
    x[~flags["mask"]] = torch.nan
    compare(cell, x, torch.randn(5, 12), reverse=True, **flags)
    compare(cell, x, torch.randn(5, 12), backend="staged", **flags)
    compare(cell, x, torch.randn(5, 12), lengths=[0] * 5)


def test_hoisted_work_under_a_budget_and_on_events():
    cell, x = Around(*OUTSIDE_THE_LOOP["both ends"]), torch.rand(60, 5, 12)
    compare(cell, x, torch.randn(5, 12), memory="100kB", **random_flags(60, 5))
    keys, results = torch.randint(4, (300,)), []
    for own, options in (
        (cell, {"memory": "150kB", "backend": "fused"}),
        (copy.deepcopy(cell).double(), {"backend": "reference"}),
    ):
        rnn = anyrnn.Stateful(own, **options)
        y = rnn.step(x.flatten(0, 1).to(own.gain.dtype), keys=keys)["image"]
        results.append([y, *torch.autograd.grad(y.square().sum(), [own.filters, *own.gru.parameters()])])
    for ours, theirs in zip(*results):
        assert_close(ours, theirs)


@pytest.mark.parametrize("memory", [None, "100kB"])
def test_an_output_that_the_decoder_also_reads_may_be_changed_in_place(memory):
    cell, x, grads = Around(lambda m, x: x, lambda m, x, h: (h, h.logcumsumexp(1))), torch.rand(60, 5, 12), []
    for options in ({"backend": "fused", "memory": memory}, {"backend": "reference"}):
        h, decoded = anyrnn.scan(cell, x, **options)[0]
        grads.append(torch.autograd.grad((h.mul_(3) + decoded.square()).sum(), cell.gru.weight_hh)[0])
    assert_close(*grads)


def test_a_loss_on_the_last_state_alone_skips_the_decoder():
    cell, x = Around(*OUTSIDE_THE_LOOP["both ends"]), torch.rand(7, 5, 12, requires_grad=True)
    grads = [
        torch.autograd.grad(anyrnn.scan(cell, x, backend=backend)[1].square().sum(), [x, cell.filters])
        for backend in ("fused", "reference")
    ]
    for ours, theirs in zip(*grads):
        assert_close(ours, theirs)


def test_raw_pixels_and_a_short_time_transform_need_no_gradient():
    def encode(m, x):
        window = torch.hann_window(10, dtype=m.gain.dtype)
        wave = (x // 2).to(m.gain.dtype) / 128
        return torch.stft(wave, 10, 6, window=window, center=False, return_complex=True).abs().flatten(1)

    compare(Around(encode, lambda m, x, h: h), torch.randint(256, (7, 5, 16), dtype=torch.uint8), torch.randn(5, 12))
