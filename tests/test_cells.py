"""The ready cells against their papers' equations, and the wrappers on cells of every form."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cells import Elman, Nested, Sliced, sequence
from oracle import assert_close, compare, each, random_flags, tensors
from torch import einsum, nn, sigmoid, tanh
from torch.nn.functional import silu, softplus
from torch.nn.utils import parametrize, prune

import anyrnn
from anyrnn import cells
from anyrnn.cells import DropConnect, SLSTMCell, Zoneout


def normalised(value, norm):
    centred = value - value.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt() * norm.weight + norm.bias


def layer_norm_lstm(cell, x, h, c):
    gates = normalised(x @ cell.weight_ih.T, cell.norm_ih) + normalised(h @ cell.weight_hh.T, cell.norm_hh)
    i, f, g, o = gates.tensor_split(4, 1)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(normalised(c, cell.norm_c)), c


def layer_norm_gru(cell, x, h):
    size, w, u = cell.hidden_size, cell.weight_ih, cell.weight_hh
    gates = normalised(x @ w[:-size].T, cell.norm_ih) + normalised(h @ u[:-size].T, cell.norm_hh)
    r, z = sigmoid(gates[:, :size]), sigmoid(gates[:, size:])
    new = tanh(normalised(x @ w[-size:].T, cell.norm_in) + r * normalised(h @ u[-size:].T, cell.norm_hn))
    return (h + z * (new - h),)


def peephole_lstm(cell, x, h, c):
    w, u, b = (weight.tensor_split(4) for weight in (cell.weight_ih, cell.weight_hh, cell.bias))
    i = sigmoid(x @ w[0].T + h @ u[0].T + c @ cell.weight_ch[0].diag() + b[0])
    f = sigmoid(x @ w[1].T + h @ u[1].T + c @ cell.weight_ch[1].diag() + b[1])
    c = f * c + i * tanh(x @ w[2].T + h @ u[2].T + b[2])
    return sigmoid(x @ w[3].T + h @ u[3].T + c @ cell.weight_ch[2].diag() + b[3]) * tanh(c), c


def ind_rnn(cell, x, h):
    return ((x @ cell.weight_ih.T + h @ cell.weight_hh.diag() + cell.bias).clamp(min=0),)


def li_gru(cell, x, h):
    w, u = cell.weight_ih.tensor_split(2), cell.weight_hh.tensor_split(2)
    z = sigmoid(normalised(x @ w[0].T, cell.norm_iz) + h @ u[0].T)
    new = (normalised(x @ w[1].T, cell.norm_in) + h @ u[1].T).clamp(min=0)
    return (new + z * (h - new),)


def min_gru(cell, x, h):
    w, b = cell.weight_ih.tensor_split(2), cell.bias.tensor_split(2)
    return (h + sigmoid(x @ w[0].T + b[0]) * (x @ w[1].T + b[1] - h),)


def unstabilised_slstm(cell, x, h, c, n):
    w, b = cell.weight_ih.tensor_split(4), cell.bias.tensor_split(4)
    i, f, z, o = (x @ w[k].T + h @ torch.block_diag(*cell.weight_hh[:, k]).T + b[k] for k in range(4))
    c, n = sigmoid(f) * c + i.exp() * tanh(z), sigmoid(f) * n + i.exp()
    return sigmoid(o) * c / n, c, n


def convolved(x, weight, bias=0):
    """Over all of time, by torch's own convolution."""
    padded = nn.functional.pad(x.permute(1, 2, 0), (3, 0))
    return silu(nn.functional.conv1d(padded, weight.T[:, None], groups=x.shape[2]).permute(2, 0, 1) + bias)


def decays(logs):
    """`[t, s, ...]`: what is left at step t of step s, and 0 for later ones."""
    total, is_later = logs.cumsum(0), torch.ones(len(logs), len(logs), dtype=torch.bool).triu(1)
    return (total[:, None] - total).masked_fill(is_later[(..., *[None] * (logs.dim() - 1))], -torch.inf).exp()


def rms_normalised(value, norm):
    return value / (value.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm.weight


def mamba(cell, x):
    u, gate = (x @ cell.weight_ih.T).tensor_split(2, 2)
    u = convolved(u, cell.weight_conv, cell.bias_conv)
    low_rank, b, c = (u @ cell.weight_select.T).tensor_split([1, 1 + cell.state_size], 2)
    dt = softplus(low_rank @ cell.weight_dt.T + cell.bias_dt)
    y = einsum("tsbdn,sbn,tbn,sbd->tbd", decays(-dt[..., None] * cell.log_rate.exp()), b, c, dt * u)
    return (y + cell.skip * u) * silu(gate)


def mamba_2(cell, x):
    """In the dual form, as masked attention."""
    (u, gate), size = (x @ cell.weight_ih.T).tensor_split(2, 2), cell.state_size
    b_and_c, dt = (x @ cell.weight_select.T).tensor_split([2 * size], 2)
    u, b, c = convolved(torch.cat([u, b_and_c], 2), cell.weight_conv, cell.bias_conv).tensor_split([21, 21 + size], 2)
    u, dt = u.unflatten(2, (3, 7)), softplus(dt + cell.bias_dt)
    y = einsum("tsbh,sbn,tbn,sbh,sbhp->tbhp", decays(-dt * cell.log_rate.exp()), b, c, dt, u) + cell.skip[:, None] * u
    return rms_normalised(y.flatten(2) * silu(gate), cell.norm)


def gated_delta(cell, x):
    """With the paper's transition matrices."""
    mixed, gate = (x @ cell.weight_ih.T).tensor_split([63], 2)
    q, k, v = convolved(mixed, cell.weight_conv).view(*x.shape[:2], 3, 3, 7, 1).unbind(2)
    q, k = q / q.norm(dim=3, keepdim=True), k / k.norm(dim=3, keepdim=True)
    dt, beta = (x @ cell.weight_rates.T).tensor_split(2, 2)
    alpha, beta = (
        (-cell.log_rate.exp() * softplus(dt + cell.bias_dt)).exp()[..., None, None],
        sigmoid(beta)[..., None, None],
    )
    s, outputs = x.new_zeros(7, 7), []
    for t in range(len(x)):
        s = s @ (alpha[t] * (torch.eye(7) - beta[t] * k[t] @ k[t].mT)) + beta[t] * v[t] @ k[t].mT
        outputs.append((s @ q[t])[..., 0])
    return rms_normalised(torch.stack(outputs), cell.norm).flatten(2) * silu(gate)


def unstabilised_mlstm(cell, x):
    """In the parallel form."""
    q, k, v, o = (x @ cell.weight_ih.T + cell.bias).view(*x.shape[:2], 4, 3, 7).unbind(2)
    i, f = (x @ cell.weight_gates.T + cell.bias_gates).tensor_split(2, 2)
    scores = decays(sigmoid(f).log()) * i.exp() * einsum("tbhd,sbhd->tsbh", q, k) / 7**0.5
    return (sigmoid(o) * einsum("tsbh,sbhd->tbhd", scores, v) / scores.sum(1).abs().clamp(min=1)[..., None]).flatten(2)


def lru(cell, x):
    """As a convolution in complex numbers."""
    b_real, b_imag, d = cell.weight_ih.tensor_split(3)
    b, c = torch.complex(b_real, b_imag), torch.complex(*cell.weight_out.tensor_split(2, 1))
    lags = torch.arange(len(x))[:, None] - torch.arange(len(x))
    powers = (lags[..., None] * torch.complex(-cell.log_rate.exp(), cell.log_phase.exp())).exp() * (lags >= 0)[
        ..., None
    ]
    return (einsum("tsn,sbn->tbn", powers, cell.log_gain.exp() * (x.to(b) @ b.T)) @ c.T).real + x @ d.T


OVER_TIME = {
    "MambaCell": mamba,
    "Mamba2Cell": mamba_2,
    "GatedDeltaCell": gated_delta,
    "MLSTMCell": unstabilised_mlstm,
    "LRUCell": lru,
}
WITH_HEADS = ("SLSTMCell", "Mamba2Cell", "GatedDeltaCell", "MLSTMCell")
EQUATIONS = {  # with the number of tensors that they carry
    "LayerNormLSTMCell": (layer_norm_lstm, 2),
    "LayerNormGRUCell": (layer_norm_gru, 1),
    "PeepholeLSTMCell": (peephole_lstm, 2),
    "IndRNNCell": (ind_rnn, 1),
    "LiGRUCell": (li_gru, 1),
    "MinGRUCell": (min_gru, 1),
    "SLSTMCell": (unstabilised_slstm, 3),
}
ready = pytest.mark.parametrize("name", EQUATIONS | OVER_TIME)
wrappers = pytest.mark.parametrize("wrapper", [Zoneout, DropConnect])


def build(name, **options):
    return getattr(cells, name)(5, 21, **options, **({"num_heads": 3} if name in WITH_HEADS else {}))


@torch.no_grad()
def shaken(cell):
    """No weight keeps a 0 or a 1 behind which a mistake could hide."""
    for weight in cell.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.1)
    return cell


def by_hand(cell, x, state=None):
    outputs = []
    for x_t in x:
        state = cell(x_t, state)
        outputs.append(tensors(state)[0])
    return torch.stack(outputs)


def assert_same_training(cell, found, expected, tolerance=1e-5):
    assert_close(found, expected, "y", tolerance)
    upstream = torch.randn_like(found)
    grads = [torch.autograd.grad(y, list(cell.parameters()), upstream) for y in (found, expected)]
    for (name, _), ours, theirs in zip(cell.named_parameters(), *grads, strict=True):
        assert theirs.any()
        assert_close(ours, theirs, name, tolerance)


def seeded(run, *args, **options):
    torch.manual_seed(1)
    return run(*args, **options)


def train_scan(cell, x, state=None, **options):
    return anyrnn.scan(cell, x, state, backend="fused", **options)


def test_only_the_cells_are_public():
    assert {name for name in dir(cells) if not name.startswith("_")} == {
        *EQUATIONS,
        *OVER_TIME,
        "Zoneout",
        "DropConnect",
    }


@pytest.mark.parametrize("name", OVER_TIME)
def test_a_linear_cell_follows_its_equations(name):
    cell, x = shaken(build(name, dtype=torch.float64)), 2 * torch.randn(9, 4, 5, dtype=torch.float64)
    assert_same_training(cell, by_hand(cell, x), OVER_TIME[name](cell, x), 1e-10)


@pytest.mark.parametrize("name", ["MambaCell", "GatedDeltaCell", "MLSTMCell"])
def test_a_large_cell_runs_in_slices(name, small_slices):
    cell, x = getattr(cells, name)(5, 135, **({"num_heads": 3} if name in WITH_HEADS else {})), torch.randn(9, 3, 5)
    compare(cell, x, **random_flags(9, 3))
    y, _ = anyrnn.scan(cell, x)
    assert_same_training(cell, y, by_hand(cell, x))
    assert "in slices" in str(anyrnn.explain(cell, x))


@pytest.mark.parametrize("name", EQUATIONS)
def test_a_cell_follows_its_equations(name):
    cell, x = shaken(build(name, dtype=torch.float64)), torch.randn(9, 4, 5, dtype=torch.float64)
    step, carried = EQUATIONS[name]
    state, expected = [x.new_zeros(4, 21)] * carried, []
    for x_t in x:
        state = step(cell, x_t, *state)
        expected.append(state[0])
    assert_same_training(cell, by_hand(cell, x), torch.stack(expected), 1e-10)


@ready
def test_a_cell_fuses(name):
    compare(shaken(build(name)), torch.randn(9, 5, 5), **random_flags(9, 5))


@ready
@torch.no_grad()
def test_a_new_cell_stays_in_range_over_a_long_sequence(name):
    y = by_hand(build(name), torch.randn(500, 2, 5))
    assert y[-100:].std() > 0.01 and y.abs().max() < 100


@ready
def test_device_dtype_and_reset(name):
    cell = build(name, device="meta", dtype=torch.bfloat16)
    assert (cell.input_size, cell.hidden_size) == (5, 21)
    for tensor in [*cell.parameters(), *tensors(cell.initial_state(2))]:
        assert (tensor.device.type, tensor.dtype) == ("meta", torch.bfloat16)
    for weight in cell.to_empty(device="cpu").parameters():
        nn.init.constant_(weight, torch.nan)
    cell.reset_parameters()
    assert all(weight.isfinite().all() for weight in cell.parameters())


@ready
def test_a_cell_pickles_by_its_public_name(name):
    cell, x = build(name), torch.randn(3, 2, 5)
    assert b"anyrnn.cells._" not in pickle.dumps(cell)
    assert torch.equal(by_hand(pickle.loads(pickle.dumps(cell)), x), by_hand(cell, x))


@pytest.mark.parametrize("bias", [-300.0, 300.0])
@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_slstm_is_stable_where_its_input_gate_leaves_float32(bias, backend):
    cell, x = build("SLSTMCell"), torch.randn(9, 4, 5)
    expected = by_hand(cell, x)
    with torch.no_grad():
        cell.bias[:21] += bias  # scales c and n alike
    y, _ = anyrnn.scan(cell, x, backend=backend)
    assert_close(y, expected, tolerance=1e-4)  # float32 resolves 300 to 3e-5
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(y.sum(), list(cell.parameters())))


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: cells.MinGRUCell(3, 0), ValueError, "hidden_size must be at least 1"),
        (lambda: cells.LiGRUCell(3.0, 4), TypeError, "input_size must be an integer"),
        (lambda: SLSTMCell(3, 10, 4), ValueError, "multiple of num_heads"),
        (lambda: cells.IndRNNCell(3, 4)(torch.ones(3)), ValueError, r"x must be \[rows, 3\]"),
        (lambda: cells.MinGRUCell(3, 4)(torch.ones(2, 3), torch.ones(2, 1)), ValueError, r"h of shape \(2, 4\)"),
        (lambda: cells.PeepholeLSTMCell(3, 4)(torch.ones(2, 3), torch.ones(2, 4)), ValueError, "state must be h, c"),
        (lambda: Zoneout(nn.GRUCell(3, 4), 1.5), ValueError, "p must be a probability"),
        (lambda: Zoneout(nn.GRUCell(3, 4), torch.nan), ValueError, "p must be a probability"),
        (lambda: Zoneout(nn.GRUCell(3, 4), (0.1, 0.5)), TypeError, "p must be a number"),
        (lambda: Zoneout(nn.GRUCell, 0.1), TypeError, "cell must be an nn.Module"),
        (lambda: Zoneout(nn.LSTM(3, 4), 0.1), TypeError, "LSTM takes a sequence"),
        (lambda: Zoneout(nn.Bilinear(3, 4, 5), 0.1)(torch.ones(2, 3), torch.ones(2, 4)), ValueError, "next state"),
        (lambda: DropConnect(Elman(), 0.1), ValueError, "no weight_hh; choose from.*from_h.weight"),
        (lambda: DropConnect(Elman(), 0.1, "from_h"), ValueError, r"has no \['from_h'\]"),
        (lambda: DropConnect(Elman(), 0.1, [torch.ones(2)]), TypeError, "weights must be a parameter's name"),
        (lambda: DropConnect(nn.LazyLinear(3), 0.1, "weight"), ValueError, "lazy parameters"),
    ],
)
def test_misuse_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


class Counting(nn.Module):
    """Writes to its state, and gives `h` both as it is and doubled."""

    def initial_state(self, n):
        return {"h": torch.zeros(n, 50), "c": torch.zeros(n, 50), "steps": torch.zeros(n, dtype=torch.long)}

    def forward(self, x, state, context):
        h = state["h"].add_(x * context)
        return (h, 2 * h), {"steps": state["steps"] + 1, "c": state["c"] + 1, "h": h}


class ReadOut(nn.Module):
    """Its `(y, h)` looks like `(h, c)`."""

    returns_output = True

    def __init__(self, inputs, hidden):
        super().__init__()
        self.gru = nn.GRUCell(inputs, hidden)

    def forward(self, x, h=None):
        h = self.gru(x, h)
        return 3 * h, h


def wrap(wrapper, cell, p=0.3):
    names = {Nested: ["mix.weight", "rate"], Sliced: "weight"}.get(type(cell))
    wrapped = DropConnect(cell, p, names) if wrapper is DropConnect else Zoneout(cell, p)
    wrapped.returns_output = getattr(cell, "returns_output", False)
    return wrapped


def test_zoneout_keeps_each_float_with_probability_p():
    (y, doubled), state = train_scan(Zoneout(Counting(), 0.3), torch.ones(40, 20, 1), context=torch.ones(20, 1))
    before = torch.cat([torch.zeros(1, 20, 50), y[:-1]])
    advanced = y - before
    assert set(advanced.unique().tolist()) == {0, 1}
    assert advanced.mean() == pytest.approx(0.7, abs=0.01)
    for axis in range(3):  # steps, rows and units all draw their own
        assert advanced.diff(dim=axis).abs().mean() == pytest.approx(2 * 0.3 * 0.7, abs=0.02)
    assert torch.equal(y[-1], state["h"]) and torch.equal(doubled, 2 * (before + 1))
    assert state["c"].mean() == pytest.approx(28, abs=0.5) and not torch.equal(state["c"], state["h"])
    assert state["steps"].eq(40).all()


@pytest.mark.parametrize("training", [True, False])
def test_zoneout_follows_its_equations(training):
    cell, x = nn.LSTMCell(5, 7), torch.randn(9, 4, 5)

    def expected():
        state, outputs = [torch.zeros(4, 7)] * 2, []
        for x_t in x:
            keep = [torch.empty(4, 7).bernoulli_(0.3) if training else 0.3 for _ in state]
            state = [d * old + (1 - d) * new for d, old, new in zip(keep, state, cell(x_t, state))]
            outputs.append(state[0])
        return torch.stack(outputs)

    zoneout = Zoneout(cell, 0.3).train(training)
    assert_same_training(cell, seeded(train_scan, zoneout, x)[0], seeded(expected))
    assert_same_training(cell, seeded(by_hand, zoneout, x), seeded(expected))


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("run", [by_hand, lambda cell, x: train_scan(cell, x)[0]], ids=["by hand", "scan"])
def test_dropconnect_follows_its_equations(cached, run):
    cell, x = nn.RNNCell(5, 7), torch.randn(9, 4, 5)

    def expected():
        h, outputs, mask = torch.zeros(4, 7), [], None
        for x_t in x:
            mask = mask if cached and mask is not None else torch.empty(7, 7).bernoulli_(0.7) / 0.7
            h = tanh(x_t @ cell.weight_ih.T + cell.bias_ih + h @ (mask * cell.weight_hh).T + cell.bias_hh)
            outputs.append(h)
        return torch.stack(outputs)

    dropping = DropConnect(cell, 0.3)
    found = seeded(parametrize.cached()(run) if cached else run, dropping, x)
    assert_same_training(cell, found, seeded(expected))
    assert torch.equal(by_hand(dropping.eval(), x), by_hand(cell, x))


@wrappers
@pytest.mark.parametrize("cell_type", [nn.LSTMCell, SLSTMCell, Nested, Sliced, ReadOut])
def test_a_wrapper_fuses_in_eval(wrapper, cell_type):
    cell = cell_type(5, 7)
    compare(wrap(wrapper, cell).eval(), sequence(cell, 9, 5, 5), **random_flags(9, 5))


@wrappers
@pytest.mark.parametrize("cell_type", [nn.LSTMCell, Nested, ReadOut])
def test_a_wrapper_trains_as_in_a_loop_by_hand(wrapper, cell_type):
    cell = cell_type(5, 7)
    wrapped, x = wrap(wrapper, cell), sequence(cell, 6, 2, 5)  # with two rows, a tensor passes for (h, c)

    def expected():
        state, outputs = None, []
        for t in range(6):
            result = wrapped(each(lambda leaf, t=t: leaf[t], x), state)
            y, state = result if wrapped.returns_output else (result[0], result)
            outputs.append(tensors(y)[0])
        return torch.stack(outputs)

    assert_same_training(cell, tensors(seeded(train_scan, wrapped, x)[0])[0], seeded(expected))


def test_wrappers_nest_either_way_inside_cached():
    cell, x = nn.LSTMCell(5, 7), torch.randn(6, 3, 5)
    outer, inner = DropConnect(Zoneout(cell, 0.2), 0.3), Zoneout(DropConnect(cell, 0.3), 0.2)
    with parametrize.cached():
        assert_same_training(cell, seeded(by_hand, inner, x), seeded(by_hand, outer, x))


@wrappers
def test_a_wrapper_leaves_the_cell_as_it_is(wrapper):
    cell, x = nn.LSTMCell(5, 7), torch.randn(6, 3, 5)
    before, weights, wrapped = by_hand(cell, x), list(cell.parameters()), wrapper(cell, 0.5)
    with ThreadPoolExecutor(4) as pool:
        assert not any(torch.equal(y, before) for y in pool.map(by_hand, [wrapped] * 40, [x] * 40))
    assert type(cell) is nn.LSTMCell and torch.equal(by_hand(cell, x), before)
    assert list(map(id, wrapped.parameters())) == list(map(id, weights))
    assert list(wrapped.state_dict()) == [f"cell.{name}" for name in cell.state_dict()]
    assert (wrapped.cell, wrapped.input_size, wrapped.hidden_size) == (cell, 5, 7)
    wrapped.p = 0
    assert torch.equal(by_hand(wrapped, x), before)


def saved_and_loaded(cell):
    torch.save(cell, file := io.BytesIO())
    assert b"anyrnn.cells._" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@wrappers
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_of_a_wrapper_is_its_own(wrapper, duplicate):
    wrapped, x = wrapper(cells.PeepholeLSTMCell(5, 7), 0.5), torch.randn(6, 3, 5)
    twin = duplicate(wrapped)
    assert torch.equal(seeded(by_hand, twin, x), seeded(by_hand, wrapped, x))
    with parametrize.cached():
        assert not torch.equal(by_hand(twin, x), by_hand(wrapped, x))
    assert twin.double().initial_state(1)[0].dtype == by_hand(twin, x.double()).dtype == torch.float64
    assert wrapped.initial_state(1)[0].dtype == torch.float32


@wrappers
def test_a_wrapper_can_be_frozen(wrapper):
    wrapped, x = wrapper(cells.LayerNormGRUCell(5, 7), 0.3), torch.randn(6, 3, 5)
    rnn = anyrnn.Stateful(anyrnn.freeze(wrapped), backend="fused")
    assert_close(torch.stack([rnn.step(x_t) for x_t in x]), by_hand(wrapped.eval(), x))


def test_a_pruned_weight_is_dropped_inside_cached():
    cell, x = DropConnect(prune.l1_unstructured(nn.GRUCell(3, 5), "weight_hh", 0.2), 0.9), torch.randn(6, 4, 3)
    with parametrize.cached():
        expected = anyrnn.scan(cell, x, backend="reference")[0]
        with pytest.warns(UserWarning, match="reference loop"):
            assert_close(anyrnn.scan(cell, x)[0], expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_factors_of_weight_norm_are_not_dropped_by_default():
    with pytest.raises(ValueError, match="has no weight_hh"):
        DropConnect(nn.utils.weight_norm(nn.GRUCell(3, 5), "weight_hh"), 0.5)


def test_zoneout_keeps_the_order_of_a_result():
    class Turning(nn.Module):
        def forward(self, x, state):
            return {"h": state["h"] + x, "c": state["c"] - x}

    state = {"c": torch.zeros(2, 1), "h": torch.zeros(2, 1)}
    assert anyrnn.scan(Zoneout(Turning(), 0), torch.ones(3, 2, 1), state)[0][:, 0, 0].tolist() == [1, 2, 3]


def test_a_wrapper_follows_its_attributes():
    wrapper = Zoneout(Elman(), 0.1)
    wrapper.cell = Elman(3, 7)
    assert wrapper.initial_state(2).shape == (2, 7)
    with pytest.raises(ValueError, match="probability"):
        wrapper.p = 5
