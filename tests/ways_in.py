"""A model around each way into anyrnn, with the same model as a float64 loop."""

import copy

import pytest
import torch
from oracle import row_by_row
from torch import func, nn

import anyrnn
from anyrnn._run.checkpoint import bounded

STEPS, ROWS, WIDTH = 5, 3, 3
LENGTHS = [5, 2, 4]
STARTS = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 1], [0, 0, 0]], dtype=torch.bool)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.h0 = nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Parameter(torch.randn(WIDTH))

    def initial_state(self, n):
        return self.h0.expand(n, -1)

    def forward(self, x, h):
        gate, new = self.mix(torch.cat([x, h], 1)).chunk(2, 1)
        return h + gate.sigmoid() * (new.tanh() - h)


def loop(cell, x, **options):
    initial = cell.initial_state(ROWS)
    return row_by_row(cell, x, initial, initial, **{"lengths": LENGTHS, "starts": STARTS} | options)


class Scanning(nn.Module):
    memory, by_hand = None, False

    def __init__(self):
        super().__init__()
        self.encode, self.cell, self.head = nn.Linear(2, WIDTH), Cell(), nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head((self.loop if self.by_hand else self.run)(x)).sin()

    def run(self, x):
        return anyrnn.scan(self.cell, self.encode(x), lengths=LENGTHS, starts=STARTS, memory=self.memory)[0]

    def loop(self, x):
        return loop(self.cell, self.encode(x))[0]


class Bounded(Scanning):
    memory = "1MB"


@pytest.fixture(autouse=True)
def _no_whole_tape_under_a_budget(monkeypatch):
    class Timeline(bounded.Timeline):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.whole_bytes = 1 << 60

    monkeypatch.setattr(bounded, "Timeline", Timeline)


class Layer(Scanning):
    def __init__(self):
        super().__init__()
        self.cell = anyrnn.nn.RNN(WIDTH, WIDTH)

    def run(self, x):
        return self.cell(self.encode(x), lengths=LENGTHS, starts=STARTS)[0]

    def loop(self, x):
        def step(x, h):
            layer = self.cell
            return (x @ layer.weight_ih_l0.T + layer.bias_ih_l0 + h @ layer.weight_hh_l0.T + layer.bias_hh_l0).tanh()

        step.initial_state = lambda n: x.new_zeros(n, WIDTH)
        return loop(step, self.encode(x))[0]


class Stack(Scanning):
    def __init__(self):
        super().__init__()
        self.cell, self.head = anyrnn.nn.Recurrent(self.cell, reverse_cells=Cell()), nn.Linear(2 * WIDTH, 1)

    run = Layer.run

    def loop(self, x):
        pairs = (self.cell.cells[0], False), (self.cell.reverse_cells[0], True)
        return torch.cat([loop(cell, self.encode(x), reverse=reverse)[0] for cell, reverse in pairs], -1)


class Folding(Scanning):
    def run(self, x):
        chunks = [
            {"x": x[times].flatten(0, 1), "keys": [2, 0, 1] * len(times), "starts": STARTS[times].flatten()}
            for times in ([0, 1], [2], [3, 4])
        ]
        result = anyrnn.fold(self.cell, chunks, encode=self.encode, loss=lambda y, _: y.square().mean(1))
        return anyrnn.to_dense(result.keys, result.output + result.state, 3) * result.loss

    def loop(self, x):
        y, h = loop(self.cell, self.encode(x), lengths=None)
        return 2 * h[[1, 2, 0]] * y.square().mean(2).sum()


class Connected(Scanning):
    """Begins anew at each call, so that it is a function of its weights."""

    def __init__(self, **options):
        super().__init__()
        self.cell = anyrnn.Stateful(self.cell, **options)

    def run(self, x):
        self.cell.clear()
        with self.cell.connected():
            first = self.cell(self.encode(x[:4]), keys=torch.tensor([7, 8, 9]), starts=STARTS[:4])
            self.cell.set_state([8], 2 * self.cell.state([8]))
            return torch.cat([first, self.cell.step(self.encode(x[4]), keys=[7, 8, 9])[None]])

    def loop(self, x):
        first, h = loop(self.cell.cell, self.encode(x[:4]), lengths=None)
        return torch.cat([first, self.cell.cell(self.encode(x[4]), h * torch.tensor([[1], [2], [1]]))[None]])


class History(Connected):
    def __init__(self):
        super().__init__(history=None)
        self.encode = nn.ConstantPad1d((0, 1), 0.5)

    def run(self, x):
        self.cell.clear()
        calls = [self.cell(self.encode(x[times]), starts=STARTS[times]) for times in ([0, 1], [2, 3])]
        return torch.cat([*calls, self.cell.step(self.encode(x[4]))[None]])

    def loop(self, x):
        return loop(self.cell.cell, self.encode(x), lengths=None)[0]


STATELESS = [Scanning, Bounded, Layer, Stack]
ALL = [*STATELESS, Folding, Connected, History]


def example(kind):
    """The model, the same as a float64 loop, and an input."""
    model = kind()
    exact = copy.deepcopy(model).double()
    exact.by_hand = True
    return model, exact, torch.randn(STEPS, ROWS, 2)


def of_weights(model):
    return lambda weights, x: func.functional_call(model, weights, x)


def summed(model):
    return lambda weights, x: func.functional_call(model, weights, x).cos().sum()


def each(function, weights):
    return {name: function(weight) for name, weight in weights.items()}


def with_duals(model, weights, x):
    with torch.autograd.forward_ad.dual_level():
        duals = each(lambda weight: torch.autograd.forward_ad.make_dual(weight, weight.cos()), weights)
        return torch.autograd.forward_ad.unpack_dual(of_weights(model)(duals, x))


DERIVATIVES = {
    "grad": lambda model, weights, x: func.grad(summed(model))(weights, x),
    "jvp": lambda model, weights, x: func.jvp(
        lambda of: of_weights(model)(of, x), (weights,), (each(torch.cos, weights),)
    ),
    "jacrev": lambda model, weights, x: func.jacrev(of_weights(model))(weights, x),
    "hessian": lambda model, weights, x: func.hessian(summed(model))(weights, x),
    "duals": with_duals,
}
MAPS = {
    "inputs": lambda model, weights, x: func.vmap(model)(torch.stack([x, -x])),
    "ensemble": lambda model, weights, x: func.vmap(of_weights(model), (0, None))(
        each(lambda weight: torch.stack([weight, weight.sin()]), weights), x
    ),
    "grad of each sample": lambda model, weights, x: func.vmap(func.grad(summed(model)), (None, 0))(
        weights, torch.stack([x, -x])
    ),
}


class Stock(nn.Module):
    """torch's cells, whose state must be probed for, and calls that torch's layers would take."""

    by_hand = False

    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.LSTMCell(2, 3), nn.GRUCell(3, 3, bias=False), nn.RNNCell(3, 3, True, "relu")])
        self.layers = nn.ModuleList([anyrnn.nn.LSTM(3, 3), anyrnn.nn.GRU(3, 3)])

    def forward(self, x):
        for cell in self.cells:
            x = anyrnn.scan(cell, x)[0] if not self.by_hand else self.loop(cell, x)
        for layer in self.layers:
            x = layer(x)[0] if not self.by_hand else self.loop(layer, x)
        return x

    def loop(self, module, x):
        w_ih, w_hh, b_ih, b_hh = [*module.parameters(), 0, 0][:4]
        h, c, y = x.new_zeros(ROWS, 3), 0, []
        for x_t in x:
            from_x, from_h = (x_t @ w_ih.T + b_ih).split(3, 1), (h @ w_hh.T + b_hh).split(3, 1)
            sums = list(map(torch.add, from_x, from_h))
            if len(sums) == 4:
                c = sums[1].sigmoid() * c + sums[0].sigmoid() * sums[2].tanh()
                h = sums[3].sigmoid() * c.tanh()
            elif len(sums) == 3:
                h = torch.lerp((from_x[2] + sums[0].sigmoid() * from_h[2]).tanh(), h, sums[1].sigmoid())
            else:
                h = sums[0].relu()
            y.append(h)
        return torch.stack(y)
