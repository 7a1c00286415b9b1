"""Convolutions, pooling, linear algebra, products and sorting in the loop."""

import pytest
import torch
from as_the_loop import Step, assert_as_the_loop
from oracle import compare, random_flags
from torch import nn
from torch.nn import functional

import anyrnn

CONVOLUTIONS = {
    "plain": (lambda: nn.Conv2d(4, 4, 3, padding=1), (4, 5, 7)),
    "same, even": (lambda: nn.Conv2d(4, 9, (2, 4), padding="same", bias=False), (4, 6, 5)),
    "strided": (lambda: nn.Conv2d(3, 11, (3, 2), stride=(2, 3), padding=(1, 2), dilation=(2, 1)), (3, 9, 7)),
    "grouped": (lambda: nn.Conv2d(6, 4, 3, groups=2), (6, 5, 5)),
    "depthwise": (lambda: nn.Conv1d(19, 19, 4, groups=19, padding=3), (19, 4)),
    "depthwise, twice": (lambda: nn.Conv2d(3, 6, 3, groups=3, stride=2, padding=1), (3, 6, 5)),
    "long": (lambda: nn.Conv1d(2, 5, 7, padding=3, dilation=2), (2, 23)),
    "max": (lambda: nn.MaxPool2d(3, 2, 1), (3, 7, 6)),
    "max, 1-D": (lambda: nn.MaxPool1d(2, dilation=2), (3, 9)),
    "average": (lambda: nn.AvgPool2d(2), (3, 7, 6)),
    "average, inside": (lambda: nn.AvgPool1d(3, 2, 1, count_include_pad=False), (5, 8)),
}


def through_layer(self, x, h):
    return torch.tanh(x + self.back(self.layer(h).flatten(1)).view(h.shape))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_window_on_the_state(name):
    make, shape = CONVOLUTIONS[name]
    layer, h = make(), torch.randn(3, *shape)
    cell = Step(through_layer, layer=layer, back=nn.Linear(layer(h)[0].numel(), h[0].numel()))
    cell.returns_output = True
    compare(cell, torch.randn(5, *h.shape), h, tolerance=2e-5)
    compare(cell, torch.randn(5, *h.shape), h, tolerance=2e-5, **random_flags(5, 3))


def test_a_large_convolution_stays_torchs():
    cell = Step(lambda self, x, h: self.layer(h).tanh() + x, layer=nn.Conv2d(32, 32, 3, padding=1))
    report = anyrnn.explain(cell, torch.randn(2, 2, 32, 32, 32), torch.randn(2, 32, 32, 32))
    assert report.backend == "staged" and "convolution" in report.reason


def positive(m):
    return m @ m.mT / m.shape[-1] + torch.eye(m.shape[-1], dtype=m.dtype)


def turned(m):
    """It needs pivots."""
    return positive(m).roll(1, -1) + m / 9


MATRICES = {
    "inv": lambda m, x: turned(m).inverse(),
    "inv_ex": lambda m, x: torch.linalg.inv_ex(turned(m)).inverse,
    "solve": lambda m, x: torch.linalg.solve(turned(m), x),
    "solve, right": lambda m, x: torch.linalg.solve(turned(m), x, left=False),
    "solve, vector": lambda m, x: torch.linalg.solve(turned(m), x[:, 0])[:, None] * x,
    "cholesky": lambda m, x: torch.linalg.cholesky(positive(m)),
    "cholesky, upper": lambda m, x: torch.linalg.cholesky(positive(m) + m.tril(-1), upper=True),
    "cholesky_solve": lambda m, x: torch.cholesky_solve(x, torch.linalg.cholesky(positive(m))),
    "triangular": lambda m, x: torch.linalg.solve_triangular(positive(m), x, upper=False),
    "unit": lambda m, x: torch.linalg.solve_triangular(m / 2, x, upper=True, left=False, unitriangular=True),
    "det": lambda m, x: torch.det(turned(m) / 1.3)[:, None, None] * x,
    "logdet": lambda m, x: torch.logdet(positive(m))[:, None, None] * x / 4,
    "slogdet": lambda m, x: torch.mul(*torch.linalg.slogdet(turned(m)))[:, None, None] * x / 4,
    "prod": lambda m, x: m.relu().add(x.round()).prod(1, keepdim=True) + m.prod(-1)[..., None] * x,
    "cumprod": lambda m, x: (m * (x > -1)).cumprod(1) + m.cumprod(-1),
    "sort": lambda m, x: m.sort(1).values + x.gather(2, m.argsort(descending=True)),
    "topk": lambda m, x: x * m.flatten(1).topk(1).values[..., None] + m.topk(1, 1, largest=False).indices / 9,
}


@pytest.mark.parametrize(
    ("name", "size"), [(name, 5) for name in MATRICES] + [("inv", 1), ("inv", 16), ("cholesky", 16)]
)
@pytest.mark.sampled
def test_a_matrix_of_the_state(name, size):
    cell = Step(lambda self, x, h: torch.tanh(MATRICES[name](h @ self.w + x / 3, x)), w=(size, size))
    assert_as_the_loop(cell, torch.randn(4, 3, size, size), torch.randn(3, size, size) / 2, tolerance=1e-4)


def test_the_largest_of_many():
    def step(self, x, h):
        values, places = (x + h).topk(4)
        return torch.tanh(x + values @ self.w + places.sum(1, keepdim=True) / 999)

    assert_as_the_loop(Step(step, w=(4, 301)), torch.randn(5, 3, 301), torch.randn(3, 301))


@pytest.mark.parametrize("function", [torch.linalg.inv, torch.linalg.cholesky])
def test_a_singular_matrix_gets_torchs_error(function):
    x = torch.eye(3).repeat(6, 4, 1, 1)
    cell, h = Step(lambda self, x, h: function(x * (1 + h[:, :1, :1].square()))), torch.zeros(4, 3, 3)
    anyrnn.scan(cell, x, h, backend="fused")
    x[4, 2] = 1
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 2"):
        anyrnn.scan(cell, x, h, backend="fused")
    assert anyrnn.scan(cell, x, h, lengths=[6, 6, 4, 6], backend="fused")[0].isfinite().all()


def test_a_determinant_of_zero_is_the_loops():
    x = torch.eye(3).repeat(5, 2, 1, 1)
    x[3, 1, 2] = 0
    cell = Step(lambda self, x, h: torch.det(x * h[:, :1, None].cos())[:, None] + h / 2)
    assert_as_the_loop(cell, x, torch.rand(2, 1), backend="auto")


def test_a_kalman_filter_that_takes_only_covariances():
    def step(self, z, state):
        mean, spread = state
        gain = spread[:, :, :2] @ torch.cholesky_inverse(torch.eye(2, dtype=z.dtype)) / 1
        factor = torch.linalg.cholesky(spread[:, :2, :2] + 1e-3 * torch.eye(2, dtype=z.dtype))
        gain = torch.cholesky_solve(gain.mT, factor).mT
        mean = mean + (gain @ (z - mean[:, :2])[..., None])[..., 0]
        spread = self.f @ (spread - gain @ spread[:, :2]) @ self.f.T + torch.eye(4, dtype=z.dtype)
        return functional.linear(mean, self.f), (spread + spread.mT) / 2

    state = torch.randn(3, 4), positive(torch.randn(3, 4, 4))
    assert_as_the_loop(Step(step, f=(4, 4)), torch.randn(7, 3, 2), state, tolerance=1e-4)
