"""Cells that fuse only as a rewritten call: complex ones, those that store attributes or mix rows, and branches."""

import copy
import dataclasses

import pytest
import torch
from as_the_loop import Step, assert_as_the_loop, assert_near, leaves_of, stored_in, widened
from oracle import random_flags
from torch import distributions, nn
from torch.utils import _pytree

import anyrnn

T, B, H = 7, 5, 9


def rand(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype)


def boundaries():
    return {"starts": torch.rand(T, B) < 0.2, "detach": torch.rand(T, B) < 0.2}


def assert_as_the_reference(cell, x, state, backend="fused", **options):
    """For flags under which the reference loop is the meaning: what the cell sees, and is left with."""
    twin, found = copy.deepcopy(cell), []
    for own, way in ((cell, backend), (twin, "reference")):
        torch.manual_seed(1)
        given = x.detach().requires_grad_()
        results = leaves_of(anyrnn.scan(own, given, state, backend=way, **options)) + stored_in(own)
        loss = sum((leaf * torch.randn_like(leaf)).real.sum() for leaf in results if leaf.requires_grad)
        found.append([*results, *torch.autograd.grad(loss, [given, *own.parameters()], allow_unused=True)])
    for position, (ours, theirs) in enumerate(zip(*found, strict=True)):
        assert_near(ours, theirs if theirs is None else widened(theirs), 3e-5, f"tensor {position}")


COMPLEX = {
    "diagonal": lambda s, x, h: torch.exp(-s.a.abs() + 1j * s.a.imag) * h + x @ s.w,
    "dense": lambda s, x, h: nn.functional.linear(h, s.w, s.a) / 2 + x.conj() * (0.5 - 1j),
    "gated": lambda s, x, h: (h @ s.w.mH + x).sgn() * (h.abs() + s.a.real).relu().tanh(),
    "parts": lambda s, x, h: torch.complex(h.imag.tanh(), (h * x).real.sin()) / (3 + s.a) + 1 / (x + 9),
    "polar": lambda s, x, h: torch.polar(x.abs().tanh(), h.angle()) * s.a + (h / 4).exp() - (h / 4) ** 2,
    "moves": lambda s, x, h: torch.cat([h[:, 2:], x[:, :2].real], 1).flip(1) * s.a + h.mean(1, keepdim=True),
    "within rows": lambda s, x, h: torch.einsum("bi,bj,jk->bk", x, h, s.w) / 9 + torch.where(x.real > 0, h, 0.5) / 2,
    "as real": lambda s, x, h: torch.view_as_complex(torch.view_as_real(h * s.a + x).tanh()),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex(name):
    cell = Step(COMPLEX[name], torch.complex64, a=(H,), w=(H, H))
    x, h = rand(T, B, H, dtype=torch.complex64), rand(B, H, dtype=torch.complex64)
    assert_as_the_loop(cell, x, h)
    assert_as_the_reference(cell, x, h, **random_flags(T, B))


class Lru(nn.Module):
    def __init__(self):
        super().__init__()
        self.nu, self.theta = nn.Parameter(rand(H)), nn.Parameter(rand(H))
        self.b, self.c = nn.Parameter(rand(2, 3, H)), nn.Parameter(rand(2, H, 4))

    def forward(self, x, h):
        b = torch.complex(*self.b)
        h = torch.exp(torch.complex(-self.nu.exp(), self.theta)) * h + x.to(b.dtype) @ b
        return (h @ torch.complex(*self.c)).real, h


def test_complex_state_of_a_real_cell():
    assert_as_the_loop(Lru(), rand(T, B, 3), rand(B, H, dtype=torch.complex64), **boundaries(), reverse=True)
    assert_as_the_loop(Lru(), rand(40, B, 3), rand(B, H, dtype=torch.complex64), memory="9kB")


def test_a_complex_output_of_a_real_state():
    def cell(x, h):
        return {"z": torch.complex(h, x), "h": h}, h.sin() + x

    x = rand(T, B, H)
    ours, theirs = (anyrnn.scan(cell, x, x[0], backend=backend) for backend in ("fused", "reference"))
    torch.testing.assert_close(ours, theirs)


def scratch(self, x, h):
    self.v = h
    self.fired = (self.v > 0).to(x.dtype)
    self.v = torch.tanh(self.v @ self.w + x) - self.fired / 3
    self.pair = x.cos(), self.v * 2
    return self.v


def hidden(self, x, h):
    self.trace = x.new_zeros(x.shape) if self.trace is None else self.trace
    self.trace = 0.8 * self.trace + h @ self.w
    return torch.tanh(x + self.trace)


def cached(self, x, h, context):
    if self.keys is None:
        self.keys = context @ self.w
    return torch.tanh(x + h * self.keys)


@pytest.mark.parametrize("options", [{}, {"reverse": True}, boundaries(), {"memory": "5kB"}])
@pytest.mark.parametrize("step", [scratch, hidden])
def test_attributes_hold_what_the_loop_leaves(step, options):
    cell = Step(step, w=(H, H), trace=None)
    for _ in range(3):
        assert_as_the_loop(cell, rand(T, B, H), rand(B, H), **options)
        cell.trace = None if cell.trace is None else cell.trace.detach()


@pytest.mark.parametrize("reverse", [False, True])
def test_attributes_under_lengths(reverse):
    cell = Step(scratch, w=(H, H))
    for lengths in ([7, 3, 7, 1, 5], [2, 6, 1, 6, 6]):
        assert_as_the_reference(cell, rand(T, B, H), rand(B, H), lengths=lengths, reverse=reverse, backend="auto")
        cell.v, cell.pair = cell.v.detach(), tuple(leaf.detach() for leaf in cell.pair)
    assert anyrnn.explain(cell, rand(T, B, H), rand(B, H), lengths=[7, 3, 7, 1, 5]).backend == "fused"


def test_an_attribute_that_is_read_takes_no_lengths():
    cell = Step(hidden, w=(H, H), trace=rand(B, H))
    report = anyrnn.explain(cell, rand(T, B, H), rand(B, H), lengths=[7, 3, 7, 1, 5])
    assert report.backend == "reference" and "trace" in report.reason


def test_a_cache_that_the_first_step_fills():
    cell = Step(cached, w=(H, H), keys=None)
    for _ in range(3):
        cell.keys = None
        assert anyrnn.explain(cell, rand(T, B, H), rand(B, H), context=rand(B, H)).backend == "fused"
        assert cell.keys is None
        assert_as_the_loop(cell, rand(T, B, H), rand(B, H), context=rand(B, H))


def normalised(self, x, h):
    return self.norm(h @ self.w + x).tanh()


MIXING = {
    "batch norm": lambda: Step(normalised, w=(H, H), norm=nn.BatchNorm1d(H)),
    "a mask": lambda: Step(lambda s, x, h: torch.tanh((h * s.mask) @ s.w + x), w=(H, H), mask=rand(B, H)),
    "a graph": lambda: Step(lambda s, x, h: torch.tanh(s.a @ h @ s.w.exp() / 9 + x), w=(H, H), a=(B, B)),
    "attention": lambda: Step(lambda s, x, h: ((h @ s.w) @ x.T).softmax(-1) @ h + x / len(x), w=(H, H)),
    "a row": lambda: Step(lambda s, x, h: torch.tanh(x + h[0] @ s.w + h.roll(1, 0) * s.b), w=(H, H), b=(H,)),
    "complex": lambda: Step(lambda s, x, h: ((h - h.mean(0)).to(s.w.dtype) @ s.w).imag + x, torch.complex64, w=(H, H)),
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix(name):
    cell = MIXING[name]()
    assert_as_the_loop(cell, rand(T, B, H), rand(B, H), tolerance=1e-4)
    assert_as_the_loop(cell, rand(T, B, H), rand(B, H), tolerance=1e-4, reverse=True, **boundaries())
    assert_as_the_reference(cell, rand(B, T, H), rand(B, H), batch_first=True)
    assert anyrnn.explain(cell, rand(T, B, H), rand(B, H), lengths=[7, 3, 7, 1, 5]).backend == "reference"


@pytest.mark.parametrize(("rows", "width"), [(17, 19), (33, 12), (40, 65)])
def test_a_batch_of_many_rows_as_one(rows, width):
    cell = Step(normalised, w=(width, width), norm=nn.BatchNorm1d(width))
    assert_as_the_loop(cell, rand(30, rows, width), rand(rows, width), tolerance=3e-4)


def test_noise_in_rows_that_mix_is_the_loops():
    cell = Step(lambda s, x, h: nn.functional.dropout(torch.tanh(x + h.mean(0) @ s.w), 0.3), w=(H, H))
    assert_as_the_reference(cell, rand(T, B, H), rand(B, H))


def asserting(self, x, h):
    assert not torch.isnan(x).any(), "x holds NaN"
    assert (h.abs() < 50).all()
    return torch.tanh(h @ self.w + x)


def validated(self, x, h):
    return torch.tanh(distributions.Normal(h @ self.w, x.exp(), validate_args=True).log_prob(x) / 9)


def first_apart(self, x, state):
    h, n = state
    top = x if torch.all(n == 0) else torch.maximum(x, h @ self.w)
    return top.tanh(), n + 1


def now_and_then(self, x, h):
    return torch.tanh(x + (h @ self.w if (x > 2).any() else h))


@pytest.mark.parametrize("step", [asserting, validated])
def test_checks_that_hold(step):
    assert_as_the_loop(Step(step, w=(H, H)), rand(T, B, H) / 2, rand(B, H))
    assert_as_the_reference(Step(step, w=(H, H)), rand(T, B, H) / 2, rand(B, H), **random_flags(T, B))


@pytest.mark.parametrize(("step", "message"), [(asserting, "x holds NaN"), (validated, "Expected parameter scale")])
def test_a_check_that_fails_raises_the_loops_error(step, message):
    cell, x = Step(step, w=(H, H)), rand(T, B, H)
    anyrnn.scan(cell, x, rand(B, H), backend="fused")
    x[5, 3, 1] = torch.nan
    with pytest.raises((AssertionError, ValueError), match=message):
        anyrnn.scan(cell, x, rand(B, H))


@pytest.mark.filterwarnings("error")
def test_a_first_step_that_goes_another_way(captures):
    cell = Step(first_apart, w=(H, H))
    for _ in range(3):
        assert_as_the_loop(cell, rand(T, B, H), (rand(B, H), torch.zeros(B, 1)))
    assert len(captures) == 2
    assert anyrnn.explain(cell, rand(T, B, H), (rand(B, H), torch.zeros(B, 1))).backend == "fused"


def test_a_branch_that_changes_gives_the_loops_numbers_and_noise():
    cell = Step(lambda s, x, h: now_and_then(s, x, h) + torch.randn_like(h), w=(H, H))
    with pytest.warns(UserWarning, match="does not go the same way"):
        assert_as_the_reference(cell, rand(T, B, H), rand(B, H), backend="auto")
    for _ in range(2):
        assert_as_the_reference(cell, rand(T, B, H), rand(B, H), backend="auto")


def passing(self, x, h):
    keep = self.edges[0] != self.edges[1]
    edges, weights = self.edges[:, keep], self.weights[keep]
    weights *= 2 / self.limit.item()
    sent = (h @ self.w).index_select(1, edges[0]) * weights[:, None]
    return torch.tanh(x + torch.zeros_like(h).scatter_add_(1, edges[1].view(1, -1, 1).expand_as(sent), sent))


def test_shapes_that_follow_from_constants():
    cell = Step(passing, w=(H, H), weights=(23,), edges=torch.randint(6, (2, 23)), limit=torch.tensor(3.0))
    for _ in range(4):
        assert_as_the_loop(cell, rand(T, B, 6, H), rand(B, 6, H))
        cell.edges[0, :9] = torch.randint(6, (9,))
        cell.limit += 1
    assert_as_the_reference(cell, rand(T, B, 6, H), rand(B, 6, H), **random_flags(T, B))


def test_a_shape_that_follows_from_data_written_through_a_view_takes_the_loop():
    def step(self, x, h):
        room = torch.zeros(len(x), H + 1, dtype=x.dtype)
        room[:, 1:].copy_(x)
        return torch.tanh(h @ self.w + room[room > 0].mean())

    assert_as_the_loop(Step(step, w=(H, H)), rand(T, B, H), rand(B, H), backend="auto")


@dataclasses.dataclass(frozen=True, slots=True)
class Memory:
    h: torch.Tensor
    extra: dict
    unused: None = None


class Box:
    def __init__(self, value, scale):
        self.value, self.scale = value, scale


_pytree.register_pytree_node(Box, lambda box: ([box.value], [box.scale]), lambda items, scale: Box(*items, *scale))


def boxed(x, state):
    h = torch.tanh(x.value * x.scale + state.h + state.extra["c"])
    return Box(h * 2, 7), Memory(h, {"c": state.h})


def test_dataclasses_and_pytree_nodes(tmp_path):
    x, state = rand(T, B, H), Memory(rand(B, H), {"c": rand(B, H)})
    for scale in (2, 3):
        y, final = anyrnn.scan(boxed, Box(x, scale), state, backend="fused")
        expected = state
        for t in range(T):
            output, expected = boxed(Box(x[t], scale), expected)
        assert (type(y), y.scale, type(final)) == (Box, 7, Memory)
        torch.testing.assert_close((y.value[-1], final.h, final.extra), (output.value, expected.h, expected.extra))

    class Cell(nn.Module):
        def initial_state(self, n):
            return Memory(torch.zeros(n, H), {"c": torch.ones(n, H)})

        def forward(self, x, state):
            return boxed(x, state)

    first, second = anyrnn.Stateful(Cell()), anyrnn.Stateful(Cell())
    first(Box(x, 2))
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    with torch.no_grad():
        for t in range(T):
            torch.testing.assert_close(second.step(Box(x[t], 2)).value, first.step(Box(x[t], 2)).value)
    assert type(second.state()) is Memory


def handing_on(self, x, h):
    self.before, self.last = self.last, torch.tanh(x + h @ self.w)
    self.same = self.last
    return self.last / 2


@pytest.mark.parametrize("starts", [None, torch.arange(T)[:, None].expand(T, B) == T - 1])
def test_an_attribute_that_is_only_handed_on(starts):
    cell = Step(handing_on, w=(H, H), last=rand(B, H), before=rand(B, H), same=rand(B, H))
    assert_as_the_loop(cell, rand(T, B, H), rand(B, H), starts=starts, backend="auto")
    assert cell.before.requires_grad and cell.same is cell.last


def test_batch_norm_that_has_also_run_outside_the_scan():
    cell = Step(normalised, w=(H, H), norm=nn.BatchNorm1d(H))
    earlier = cell.norm(rand(B, H) @ cell.w)
    anyrnn.scan(cell, rand(T, B, H), earlier, backend="fused")[0].square().sum().backward()
    assert cell.w.grad.any()


def test_a_dataclass_with_a_tensor_that_is_no_field_is_refused():
    state = dataclasses.make_dataclass("State", ["h"])(rand(B, H))
    state.extra = rand(B, H)
    with pytest.raises(TypeError, match="extra would be lost"):
        anyrnn.scan(lambda x, state: state, rand(T, B, H), state)


def test_a_buffer_that_is_wrapped_in_a_variable():
    cell = Step(lambda s, x, h: torch.tanh(x + h @ (s.w * torch.autograd.Variable(s.mask))), w=(H, H), mask=rand(H, H))
    assert_as_the_loop(cell, rand(T, B, H), rand(B, H))
