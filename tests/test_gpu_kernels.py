"""What the GPU kernels have of their own. The comparisons that all backends share run on them in the other files."""

import contextlib
import copy
import math
import types
from unittest import mock

import pytest
import torch
from cells import Elman, LayerNormLSTM, Nested, Sliced, sequence
from expressions import EDGES, NAMES, Apply
from family_cells import FAMILIES
from gpu import DEVICE, moved
from oracle import assert_close, compare, gradients, random_flags, scan, tensors
from torch import nn
from unpadded import compare as compare_unpadded
from unpadded import packed

import anyrnn
from anyrnn._codegen.triton import body, graphs, jit, plan

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture
def stepwise(monkeypatch):
    """Any loop with a product counts as too wide for one kernel."""
    monkeypatch.setattr(plan, "MAX_LOOP_WEIGHTS", 0)


def loops(launched):
    return [kernel for kernel in launched if kernel.text.startswith(("def forward_loop", "def backward_loop"))]


def test_a_narrow_loop_is_one_launch_in_each_direction(launched):
    cell = LayerNormLSTM(3, 5)
    compare(cell, torch.randn(2, 3, 3), backend="triton")
    launched.clear()
    compare(cell, torch.randn(5, 19, 3), backend="triton", **random_flags(5, 19))
    assert len(loops(launched)) == 2


def test_a_wide_loop_is_one_kernel_for_each_step(launched):
    cell = nn.LSTMCell(3, 291)
    compare(cell, torch.randn(1, 1, 3), backend="triton")
    launched.clear()
    compare(cell, torch.randn(3, 3, 3), backend="triton", **random_flags(3, 3))
    assert len(loops(launched)) == 2 * (3 + 1) and not any("dot(" in kernel.text for kernel in launched)


@pytest.mark.parametrize("cell_type", [nn.GRUCell, LayerNormLSTM, Nested, Sliced])
def test_step_by_step(cell_type, stepwise):
    cell = cell_type(2, 11)
    x, flags = sequence(cell, 5, 4, 2), random_flags(5, 4)
    compare(cell, x, backend="triton", reverse=cell_type is Nested, batch_first=cell_type is Sliced, **flags)


def test_step_by_step_with_several_products_and_context(stepwise):
    family = FAMILIES["additive-attention"](4, 3, 7)
    compare(family.cell, family.x, context=family.context, backend="triton", **random_flags(4, 3))


def test_step_by_step_drops_the_rows_that_have_ended(stepwise):
    lengths = [1, 9, 2, 1, 4, 1]
    compare_unpadded(Nested(3, 6), packed, lengths, "triton", starts=torch.rand(9, 6) < 0.2)


@pytest.mark.parametrize("name", ["on-lstm", "mlstm", "slstm"])
def test_values_of_many_tiles(name, monkeypatch):
    monkeypatch.setattr(plan, "ELEMENTS_PER_WARP", 16)
    family = FAMILIES[name](2, 3, 24)
    compare(family.cell, family.x, backend="triton", lengths=[2, 1, 2])


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it is the interpreter that is watched")
def test_the_watch_finds_a_missing_barrier(monkeypatch):
    monkeypatch.setattr(body, "BARRIER", "pass")
    with pytest.raises(anyrnn.NotFusable, match="a barrier is missing"):
        compare(nn.LSTMCell(2, 13), torch.randn(2, 2, 2), backend="triton")


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU has real graphs")
def test_steps_are_captured_once_and_replayed(stepwise, monkeypatch):
    """As in a real capture, nothing runs until it is replayed."""
    captured, replays, launch, mm = None, [], jit.launch, torch.mm

    def recording(function):
        return lambda *args, **kwargs: (
            function(*args, **kwargs) if captured is None else captured.append(lambda: function(*args, **kwargs))
        )

    class Graph(list):
        def capture_begin(self, **_):
            nonlocal captured
            captured = self

        def capture_end(self):
            nonlocal captured
            captured = None

        def replay(self):
            replays.append([launch() for launch in self])

    cuda = mock.MagicMock(CUDAGraph=Graph)
    monkeypatch.setattr(graphs, "torch", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "_side_stream", mock.MagicMock())
    monkeypatch.setattr(jit, "launch", recording(launch))
    monkeypatch.setattr(torch, "mm", recording(mm))
    cell, x, starts = nn.RNNCell(2, 9), torch.randn(23, 2, 2), torch.rand(23, 2) < 0.1
    compare(cell, x[:3], backend="triton", starts=starts[:3])
    assert replays, "the check at first use reaches the graph, even if the call does not"
    replays.clear()
    compare(cell, x, backend="triton", starts=starts)
    assert [len(replay) for replay in replays] == [2 * graphs.STEPS_PER_GRAPH] * 2 * (22 // graphs.STEPS_PER_GRAPH)


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("hidden", [64, 100, 256, 300, 768])
@pytest.mark.parametrize("cell_type", [nn.LSTMCell, nn.GRUCell, LayerNormLSTM])
def test_real_sizes(cell_type, hidden):
    x, flags = torch.randn(41, 37, 50), random_flags(41, 37)
    compare(cell_type(50, hidden), x, backend="triton", tolerance=3e-5, **flags)


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("hidden", [64, 300])
def test_on_the_callers_stream_and_each_device(hidden):
    cell, x = nn.LSTMCell(8, hidden), torch.randn(40, 5, 8)
    expected = anyrnn.scan(cell, x, backend="reference")[0]
    for index in range(torch.cuda.device_count()):
        there, stream = copy.deepcopy(cell).cuda(index), torch.cuda.Stream(index)
        anyrnn.scan(there, late := torch.zeros(40, 5, 8, device=index), backend="triton")
        source, busy = x.cuda(index), torch.ones(8192, 8192, device=index)
        torch.cuda.synchronize(index)
        with torch.cuda.stream(stream), torch.cuda.device(0):
            late.copy_(source + 0 * (busy @ busy)[0, 0])  # a kernel on another stream would not wait for this
            assert_close(anyrnn.scan(there, late, backend="triton")[0].cpu(), expected)


@pytest.mark.gpu(real=True)
def test_offsets_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("it needs 24 GB")
    x = torch.zeros(33, 1 << 16, 1 << 10, device=DEVICE)
    x[-1, -1] = torch.arange(1 << 10)
    y, _ = anyrnn.scan(Apply(torch.neg), x, x[0], backend="triton")
    assert torch.equal(y[-1, -1], -x[-1, -1]) and not y[0].any()


def test_whatever_picks_a_row_is_64_bit():
    code = anyrnn.explain(nn.GRUCell(2, 3).to(DEVICE), torch.randn(2, 2, 2, device=DEVICE), backend="triton").code
    assert code.count("tl.program_id(0)") == code.count("tl.program_id(0).to(tl.int64)") == code.count("def ")


def test_functions_and_their_edge_cases():
    functions = [getattr(torch, name) for name in (*NAMES, "relu", "sign", "neg", "round")]
    functions += [lambda x: x.amax(1, True).expand_as(x), lambda x: x.argmin(1, True).expand_as(x).float()]
    functions += [lambda x: torch.maximum(x, x.roll(1, 1)), lambda x: 1 / -x, lambda x: x.cumsum(1)]
    x = torch.tensor([*EDGES, 0.2, 0.6, *range(-8, 8), *torch.linspace(-30, 30, 96)]).view(1, -1, 16)
    cell = Apply(lambda x: torch.stack([function(x) for function in functions], 1))
    y, _ = scan(cell, x, torch.zeros(8, len(functions), 16), backend="triton")
    torch.testing.assert_close(y[0], cell(x[0].double(), None).float(), rtol=1e-6, atol=1.2e-38, equal_nan=True)


def test_gates_saturate_exactly():
    x = torch.logspace(math.log10(18), 38, 64).view(1, 4, 16)
    cell = Apply(lambda x: x.sigmoid() + (-x - 100).sigmoid() + x.tanh() - (-x).tanh())
    assert (scan(cell, x, x[0], backend="triton")[0] == 3).all()


@contextlib.contextmanager
def tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_products_follow_torchs_tf32_setting(launched):
    cell, x = nn.GRUCell(3, 21), torch.randn(3, 2, 3)
    for setting, word, tolerance in ((contextlib.nullcontext(), '"ieee"', 1e-5), (tf32(), '"tf32"', 5e-3)):
        launched.clear()
        with setting:
            compare(cell, x, backend="triton", tolerance=tolerance)
        assert all(word in kernel.text for kernel in loops(launched))


@pytest.fixture
def operands(monkeypatch):
    """Those of each `tl.dot`, which the interpreter now cuts to TF32 as tensor cores do."""
    from triton.runtime.interpreter import TensorHandle
    from triton.runtime.interpreter import interpreter_builder as builder

    seen, create_dot = [], builder.create_dot

    def truncating(left, right, *rest):
        seen.append((left.data, right.data))
        cut = [TensorHandle((side.data.view("i4") & -(1 << 13)).view("f4"), side.dtype) for side in (left, right)]
        return create_dot(*cut, *rest)

    monkeypatch.setattr(builder, "create_dot", truncating)
    return seen


class Rotation(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.matrix = nn.Parameter(matrix)

    def forward(self, x, h):
        return h @ self.matrix + x


def test_tf32_does_not_shrink_the_state(operands):
    """Cut and not rounded, it loses 0.07% at each step, and so does its gradient."""
    cell, state = Rotation(nn.init.orthogonal_(torch.empty(29, 29))), torch.randn(5, 29, requires_grad=True)
    upstream = torch.randn(5, 29)
    with tf32():
        _, final = scan(cell, torch.zeros(60, 5, 29), state, backend="triton")
        (grad,) = torch.autograd.grad(final, state, upstream)
    assert operands or DEVICE.type == "cuda"
    assert abs(final.norm() / state.norm() - 1) < 3e-3 > abs(grad.norm() / upstream.norm() - 1)


def test_tf32_rounds_both_sides_to_nearest_and_keeps_nan(operands):
    ulp, all_ones = 2.0**-10, torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    numbers = torch.cat(
        [torch.tensor([1 + 0.4 * ulp, 1 + 0.6 * ulp, -1 - 0.6 * ulp, 2 - 0.1 * ulp, math.inf]), all_ones]
    )
    expected = torch.tensor([1, 1 + ulp, -1 - ulp, 2, math.inf, math.nan, math.nan])

    def product(left, right):
        state, matrix = torch.zeros(len(left), 3), torch.zeros(3, 3)
        state[:, 0], matrix[0] = left, right
        with tf32(), torch.no_grad():
            return scan(Rotation(matrix), torch.zeros(1, len(left), 3), state, backend="triton")[1]

    of_weights = [product(torch.ones(1), number)[0, 0] for number in numbers]
    for found in (product(numbers, 1)[:, 0], torch.stack(of_weights)):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def errors_beside_the_loop(cell, x, setting=contextlib.nullcontext, **options):
    """The kernels' errors against float64, and those of the reference loop in the same precision."""

    def outcome(cell, x, backend):
        cell, x = copy.deepcopy(cell).to(DEVICE), x.detach().to(DEVICE).requires_grad_()
        with setting():
            results = tensors(anyrnn.scan(cell, x, backend=backend, **options))
        torch.manual_seed(1)
        upstream = [torch.randn(leaf.shape).bfloat16().to(DEVICE) for leaf in results]
        return moved(results + gradients(results, upstream, [x, *cell.parameters()]), "cpu")

    exact, ours, theirs = (
        outcome(copy.deepcopy(cell).double(), x.double(), "reference"),
        *(outcome(cell, x, backend) for backend in ("triton", "reference")),
    )
    assert [leaf.dtype for leaf in ours] == [leaf.dtype for leaf in theirs]
    return [
        [float((a.detach() - b.detach()).norm() / b.detach().norm()) for a, b in zip(side, exact)]
        for side in (ours, theirs)
    ]


def assert_as_accurate(ours, theirs, dtype):
    for own, loop in zip(ours, theirs):
        assert own <= max(2 * loop, torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("cell_type", [nn.LSTMCell, LayerNormLSTM])
def test_half_precision(cell_type, dtype):
    cell, x = cell_type(7, 19).to(dtype), torch.randn(5, 4, 7).to(dtype)
    assert_as_accurate(*errors_beside_the_loop(cell, x, **random_flags(5, 4)), dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_adds_up_in_float32(dtype):
    """In the dtype itself, the sums would stall or overflow, and the factor would be 1."""
    x = torch.full((1, 1, 4096), 100.0, dtype=dtype)

    def function(x):
        return torch.stack([x.mean(1), (x / 100).sum(1), ((x + 1) * 0.9999 - 101).float().to(dtype)[:, 0]], 1)

    y, _ = scan(Apply(function), x, torch.zeros(1, 3, dtype=dtype), backend="triton")
    assert torch.equal(y[0], function(x[0])) and y[0, 0, :2].tolist() == [100, 4096]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("cell_type", [Elman, LayerNormLSTM])
def test_autocast(cell_type, dtype, launched):
    cell, x, starts = cell_type(7, 19), torch.randn(4, 3, 7), torch.eye(4, 3, dtype=bool).roll(1, 0)
    assert_as_accurate(
        *errors_beside_the_loop(cell, x, lambda: torch.autocast(DEVICE.type, dtype), starts=starts), dtype
    )
    assert all(str(dtype).replace("torch", "tl") in kernel.text for kernel in loops(launched))


@pytest.mark.parametrize("memory", [None, 9000])
@pytest.mark.filterwarnings("ignore:anyrnn runs the backward")
def test_second_derivatives_under_autocast(memory):
    cell, x, found = Elman().to(DEVICE), torch.randn(12, 3, 3, device=DEVICE, requires_grad=True), []
    for options in ({"backend": "triton", "memory": memory}, {"backend": "reference"}):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y, _ = anyrnn.scan(cell, x, **options)
        (slope,) = torch.autograd.grad(y.float().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), cell.from_h.weight)[0])
    assert_close(*found, tolerance=3e-2)


@pytest.mark.parametrize("layer_type", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_layer_inside_a_cell(layer_type):
    class Wrapping(nn.Module):
        returns_output = True

        def __init__(self):
            super().__init__()
            self.layer = layer_type(3, 4)

        def forward(self, x, state):
            paired = layer_type is nn.LSTM
            y, final = self.layer(x[None], tuple(leaf[None] for leaf in state) if paired else state[0][None])
            return y[0], [leaf[0] for leaf in (final if paired else [final])]

    state = [torch.randn(2, 4) for _ in range(1 + (layer_type is nn.LSTM))]
    compare(Wrapping(), torch.randn(3, 2, 3), state, backend="triton")
