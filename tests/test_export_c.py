"""Cells as C, compiled and compared with the float64 loop. LONG=1 takes every case through every compiler.

C_TARGET names another machine to build most cases for.
"""

import ctypes
import os
import random
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from c_programs import COMPILER, NATIVE, SANITIZERS, WARNINGS, call, compare_in_c, run_program
from c_targets import TARGETS
from cells import Elman, LayerNormLSTM, Nested, Spiking, sequence
from expressions import EDGES, EXPRESSIONS, NAMES
from family_cells import FAMILIES
from oracle import assert_close
from random_cells import OPS, TORCH_OPS, RandomCell
from sliced_cells import SLICED, RandomSliced
from torch import nn

import anyrnn
from anyrnn import cells
from anyrnn._compiler import pipeline

pytestmark = pytest.mark.skipif(COMPILER is None, reason="there is no C compiler")

LONG = bool(os.environ.get("LONG"))
PLAIN = [COMPILER, "-std=c99", "-O0", "-DANYRNN_PLAIN_C", *WARNINGS, *SANITIZERS]
EVERY = [
    PLAIN,
    [COMPILER, "-std=c99", "-O3", "-march=native", *WARNINGS],
    [COMPILER, "-std=c99", "-O2", *WARNINGS],
    ["c++", "-x", "c++", "-O2", "-march=native", *WARNINGS],
    ["clang", "-std=c99", "-O1", "-march=native", *WARNINGS, *SANITIZERS],
    ["clang++", "-x", "c++", "-O2", "-march=native", "-mno-avx512f", *WARNINGS],
]
EVERY = [build for build in EVERY if build[0] and shutil.which(build[0])]
BUILDS = EVERY if LONG else [NATIVE]
if target := TARGETS.get(os.environ.get("C_TARGET")):
    BUILDS = [(target.build, target.start)]


def some(cases, share):
    return list(cases)[:: 1 if LONG else share]


class Step(nn.Module):
    """Any function, between a state of its own and the output."""

    returns_output = True

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def initial_state(self, n):
        return torch.ones(n)

    def forward(self, x, scale):
        y = self.function(x, **dict(self.parts.items()))
        return y * scale.view(-1, *[1] * (y.dim() - 1)), scale / 2 + 0.4


def test_every_compiler(tmp_path):
    fast = [COMPILER, "-Ofast", "-march=native", *WARNINGS]
    compare_in_c(LayerNormLSTM(37, 19), 3 * torch.randn(41, 2, 37), tmp_path, builds=[*EVERY, fast])


@pytest.mark.parametrize("cell_type", some([nn.LSTMCell, Nested, Spiking, nn.GRUCell, cells.LRUCell, Elman], 2))
def test_cells(cell_type, tmp_path):
    cell = cell_type(7, 70)
    compare_in_c(cell, sequence(cell, 23, 3, 7), tmp_path, builds=BUILDS)


@pytest.mark.parametrize("kind", some([nn.LSTM, nn.GRU], 2))
def test_stacked_layers(kind, tmp_path):
    layer, x = kind(33, 35, 3, dropout=0.5, **{"proj_size": 17} if kind is nn.LSTM else {}), torch.randn(21, 2, 33)
    expected = layer.double().eval()(x.double())[0][:, 0].detach()
    compare_in_c(layer.float().train(), x, tmp_path, builds=BUILDS, expected=[expected])
    assert layer.training


@pytest.mark.parametrize("seed", range(120 if LONG else 5))
def test_random_cells(seed, tmp_path):
    choose = random.Random(seed)
    width = choose.choice([3, 7, 16, 37])
    cell, x, context = RandomCell(choose, width), torch.randn(9, 2, width), torch.randn(2, choose.choice([1, 9]), width)
    cell.program = [(OPS[0] if op in TORCH_OPS else op, *rest) for op, *rest in cell.program]
    compare_in_c(cell, x, tmp_path, context=context, builds=[BUILDS[seed % len(BUILDS)]], tolerance=3e-5)


@pytest.mark.parametrize("name", some(EXPRESSIONS, 12))
def test_ops(name, tmp_path):
    builds = [PLAIN, BUILDS[len(name) % len(BUILDS)]] if LONG else BUILDS
    compare_in_c(Elman(3, 19, EXPRESSIONS[name]), torch.randn(5, 3, 3), tmp_path, builds=builds, tolerance=3e-5)


@pytest.mark.parametrize("name", list(FAMILIES) if LONG else ["additive-attention", "embedding", "conv-encoder"])
def test_families(name, tmp_path):
    family = FAMILIES[name](9, 2, 20)
    compare_in_c(family.cell, family.x, tmp_path, context=family.context, builds=BUILDS)


@pytest.mark.parametrize("name", list(SLICED) if LONG else ["momentum", "mlstm", "mamba", "smoother"])
def test_large_and_small_states(name, tmp_path, small_slices):
    cell = SLICED[name]()
    compare_in_c(cell, cell.inputs(40, 2), tmp_path, builds=BUILDS, tolerance=2e-5)
    assert ("tile after tile" in (tmp_path / "cell.h").read_text()) == (name not in ("biquad", "smoother"))


@pytest.mark.parametrize("seed", range(30 if LONG else 1))
def test_random_slices(seed, tmp_path, monkeypatch, small_slices):
    monkeypatch.setattr(pipeline, "LARGE", 1)
    cell = RandomSliced(random.Random(seed))
    compare_in_c(cell, cell.inputs(9, 2), tmp_path, builds=[BUILDS[seed % len(BUILDS)]], tolerance=2e-5)


ENCODERS = {
    "a spectrum": lambda: Step(lambda x: torch.fft.rfft(F.pad(x[:, 0], (2, 3), "reflect")).abs().log1p()),
    "convolutions": lambda: Step(
        lambda x, a, norm, b, c: c(b(F.gelu(norm(a(x))))).flatten(1).softmax(1),
        a=nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), padding_mode="circular"),
        norm=nn.BatchNorm2d(6),
        b=nn.Conv2d(6, 12, 3, padding=1, groups=3),
        c=nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d((2, 3)), nn.GroupNorm(2, 12)),
    ),
    "up and down": lambda: Step(
        lambda x, up, down: down(F.interpolate(up(x), scale_factor=1.5, mode="bilinear")[:, None]),
        up=nn.ConvTranspose2d(4, 3, 3, 2),
        down=nn.Conv3d(1, 9, 2, 2, 1, bias=False),
    ),
    "there and back": lambda: Step(lambda x: torch.fft.irfft(torch.fft.rfft(x[:, 0]) * x[:, 1, :, :5].sigmoid())),
    "a short-time spectrum": lambda: Step(
        lambda x: torch.stft(x.flatten(1), 32, window=torch.hann_window(32).to(x), return_complex=True).abs()
    ),
    "depthwise": lambda: Step(lambda x, a: a(x[:, :, 0]), a=nn.Conv1d(4, 8, 4, padding="same", groups=4)),
    "the largest": lambda: Step(lambda x: x.flatten(1).topk(3).values + x[:, 0, 0].sort().indices[:, :3]),
}


@pytest.mark.parametrize("name", list(ENCODERS)[: None if LONG else 3])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_work_outside_the_loop(name, tmp_path):
    compare_in_c(ENCODERS[name](), torch.randn(7, 2, 4, 7, 9), tmp_path, builds=BUILDS)


def test_functions_are_as_exact_as_the_kernels(tmp_path):
    x = torch.cat(
        [torch.randn(3000) * 3, torch.randn(3000).mul(12).exp(), torch.linspace(-87, 88, 3000), torch.tensor(EDGES)]
    )
    x = torch.cat([x, -x])

    def every(x):
        return tuple(getattr(torch, name)(x) for name in NAMES)

    anyrnn.export_c(lambda x, h: (every(x), h), x[None, None], tmp_path, state=torch.zeros(1, 1))
    for build in (NATIVE, PLAIN):
        found, _ = run_program(tmp_path, [x[None]], [], [x[None]] * len(NAMES), build)
        for name, ours, exact in zip(NAMES, found, every(x.double())):
            assert torch.allclose(ours[0], exact.float(), 4e-7, 2e-38, equal_nan=True), name


class Mixed(nn.Module):
    returns_output = True

    def __init__(self):
        super().__init__()
        self.table, self.angle = nn.Embedding(11, 5), nn.Parameter(torch.rand(5))

    def initial_state(self, n):
        return {"z": torch.full((n, 5), 1j), "count": torch.full((n,), 3), "seen": torch.zeros(n, dtype=torch.bool)}

    def forward(self, x, state, context):
        z = state["z"] * torch.polar(0.9 * torch.ones_like(self.angle), self.angle) + x["*/ wave"] * context[0]
        z = z + self.table(x["token"]) * x["is_on"][:, None]
        count, seen = state["count"] * 5 % 7 + x["small"], state["seen"] | (x["token"] == 3)
        return (z, count.int(), seen, z.real.argmax(1), x["token"], context[1]), {"z": z, "count": count, "seen": seen}


def mixed_inputs(steps):
    x = {"token": torch.randint(11, (steps, 2)), "*/ wave": torch.randn(steps, 2, 5, dtype=torch.cfloat)}
    x |= {"is_on": torch.rand(steps, 2) < 0.5, "small": torch.randint(-9, 9, (steps, 2), dtype=torch.int8)}
    return x | {"unread": torch.ones(steps, 2)}, (torch.randn(2, 5), torch.randn(2, 2), torch.ones(2, 1))


def test_every_dtype_and_hostile_names(tmp_path):
    cell, (x, context) = type("*/ oops \\\n??/ é", (Mixed,), {})(), mixed_inputs(9)
    compare_in_c(cell, x, tmp_path, context=context, builds=[*BUILDS, PLAIN])
    header = (tmp_path / "cell.h").read_text()
    assert "const int64_t *x_token, const float *x_wave, const uint8_t *x_is_on, const int8_t *x_small" in header
    assert "[steps][5][2], real and imaginary" in header


@pytest.mark.parametrize("token", [11, -1, 1 << 62, -(1 << 63)])
def test_an_index_out_of_range_is_reported(token, tmp_path):
    anyrnn.export_c(Step(lambda x, table: table(x), table=nn.Embedding(11, 20)), torch.ones(3, 2).long(), tmp_path)
    assert run_program(tmp_path, [torch.tensor([1, token, 2])], [], [torch.ones(3, 20)], PLAIN)[1] == 1


class Branching(Elman):
    def forward(self, x, h):
        assert (x < 50).all()
        return super().forward(x, h) if h.any() else self.from_x(x).cos()


class Neuron(nn.Module):
    """Keeps its potential in an attribute, which its first step makes."""

    returns_output = True

    def __init__(self, first):
        super().__init__()
        self.potential, self.first = None, first

    def initial_state(self, n):
        return torch.zeros(n, 1)

    def forward(self, x, unused):
        is_new = self.potential is None or self.potential.shape != x.shape
        self.potential = 0.9 * (self.first * x if is_new else self.potential) + x
        return self.potential.tanh(), unused


def test_a_first_step_that_differs(tmp_path):
    x = torch.randn(9, 2, 3)
    compare_in_c(Branching(3, 5), x, tmp_path, state=torch.zeros(2, 5), builds=BUILDS)
    assert run_program(tmp_path, [x[:, 0] + 100], [], [torch.ones(9, 5)])[1] == 2
    compare_in_c(Neuron(0), x, tmp_path, builds=BUILDS)
    with pytest.raises(ValueError, match="its first step differs"):
        anyrnn.export_c(Neuron(1), x, tmp_path)
    (used := Neuron(0))(x[0], None)
    with pytest.raises(ValueError, match="an earlier batch"):
        anyrnn.export_c(used, x, tmp_path)


def test_a_cell_of_one_row_and_one_in_half_precision(tmp_path):
    compare_in_c(Step(lambda x: x.view(1, -1).cumsum(1)), torch.randn(5, 1, 3, 2), tmp_path)
    compare_in_c(nn.GRUCell(3, 5).bfloat16(), torch.randn(5, 2, 3).bfloat16(), tmp_path)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.half().float() + x.bfloat16().float()) * (x[:, :1] / 2**20).half().float(),
        lambda x: F.adaptive_avg_pool1d(x.relu().log()[:, None], 11)[:, 0],
        lambda x: (x > 0).any(1, True) * x.long().isnan().logical_not(),
    ],
)
def test_roundings_infinities_and_bools(function, tmp_path):
    cell, x = Step(function), torch.randn(5, 2, 19) + 1
    compare_in_c(cell, x, tmp_path, builds=EVERY[-2:], expected=[anyrnn.scan(cell, x, backend="reference")[0][:, 0]])


def test_the_header_is_true(tmp_path):
    cell, x = Step(lambda x, a: a(x).tanh(), a=nn.Linear(40, 40)), torch.randn(50, 1, 40)
    anyrnn.export_c(cell, x, tmp_path, name="amp")
    header = (tmp_path / "amp.h").read_text()
    weights, state, stack = (
        int(re.search(rf"{word} +(?:under )?(\d+)", header)[1]) for word in ("weights", "state", "stack")
    )
    assert weights == 4 * (41 * 40 + 1)
    (tmp_path / "size.c").write_text('#include "amp.h"\nint size(void) { return sizeof(amp_state); }')
    call([*NATIVE, "-O2", "-fstack-usage", "-fPIC", "-c", "amp.c", "size.c"], tmp_path)
    assert max(int(line.split()[-2]) for line in (tmp_path / "amp.su").read_text().splitlines()) < stack
    assert set(re.findall(r"#include <(.*)>", header + (tmp_path / "amp.c").read_text())) <= {
        "math.h",
        "stddef.h",
        "stdint.h",
        "string.h",
    }
    call([COMPILER, "-shared", "amp.o", "size.o", "-o", "amp.so"], tmp_path)
    library, room, both = ctypes.CDLL(str(tmp_path / "amp.so")), ctypes.create_string_buffer(state), x.clone()
    assert library.size() == state
    library.amp_init(room)
    assert library.amp_run(room, 50, *[ctypes.c_void_p(both.data_ptr())] * 2) == 0
    assert_close(both, anyrnn.scan(cell, x)[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + torch.randn_like(x), r"random numbers in eval mode \(normal at .*test_export_c.py:\d+"),
        (lambda x: x.lgamma(), r"lgamma at .*test_export_c.py:\d+ has no form in C"),
        (lambda x: x.double().sin().float(), r"at .*test_export_c.py:\d+ computes in float64"),
        (lambda x: x * x.sum().item(), r"test_export_c.py:\d+"),
    ],
)
def test_a_refusal_names_the_line_and_writes_nothing(function, message, tmp_path):
    (tmp_path / "cell.h").write_text("old")
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(ValueError, match=f"cannot export Step, because .*{message}"):
            anyrnn.export_c(Step(function), torch.rand(3, 2, 4), folder)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["", "2x", "a-b", "../x", "é", "a\n", "int", "math"])
def test_a_name_must_be_an_identifier(name, tmp_path):
    with pytest.raises(ValueError, match="name must be a C identifier"):
        anyrnn.export_c(nn.GRUCell(3, 4), torch.ones(2, 2, 3), tmp_path, name=name)
    assert not list(tmp_path.iterdir())


class WholeSequences(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.encoder, self.layer, self.head = nn.Linear(3, 8), layer, nn.Linear(16, 2)

    def forward(self, x, h=None):
        y, h = self.layer(self.encoder(x).relu(), h)
        return self.head(y), h


@pytest.mark.parametrize("layer", [nn.GRU(8, 16, batch_first=True), nn.LSTM(8, 16, 2)])
def test_a_model_of_whole_sequences_is_shown_the_lines_that_it_needs(layer, tmp_path):
    model, x, names = WholeSequences(layer), torch.randn(9, 4, 3), {"torch": torch}
    for use in (lambda: anyrnn.Stateful(model)(x), lambda: anyrnn.export_c(model, x, tmp_path)):
        with pytest.raises(ValueError, match=r"pass Step\(model\)") as refusal:
            use()
    exec(str(refusal.value).partition("instead:")[2], names)
    expected = model(x.transpose(0, 1))[0].transpose(0, 1) if layer.batch_first else model(x)[0]
    assert_close(anyrnn.Stateful(names["Step"](model))(x), expected)
    compare_in_c(names["Step"](model), x, tmp_path, expected=[expected[:, 0].detach()])
