"""Cells whose state falls into slices, in many spellings, and a generator of random ones."""

import torch
from state_cells import MLSTM, Biquad, Delta, Mamba, Mamba2, Shaped
from torch import einsum, nn


class ByMatmul(Delta):
    def forward(self, x, s):
        q, k, v, g, beta = x
        s = g.exp()[..., None, None] * s
        s = s + k[..., None] @ (beta[..., None, None] * (v[..., None, :] - k[..., None, :] @ s))
        return (q[..., None, :] @ s).flatten(1), s


class Transposed(Delta):
    def initial_state(self, n):
        return super().initial_state(n).mT.contiguous()

    def forward(self, x, s):
        q, k, v, g, beta = x
        s = einsum("bhvk,bh->bhvk", s, g.exp())
        s = s + einsum("bhv,bhk,bh->bhvk", v - einsum("bhvk,bhk->bhv", s, k), k, beta)
        return einsum("bhvk,bhk->bhv", s, q), s


class Flat(Delta):
    def initial_state(self, n):
        return super().initial_state(n).flatten(1)

    def forward(self, x, s):
        y, s = super().forward(x, s.view(-1, *self.sizes))
        return y, s.flatten(1)


class HeadsLast(Delta):
    def initial_state(self, n):
        return super().initial_state(n).movedim(1, 3).contiguous()

    def forward(self, x, s):
        y, s = super().forward(x, s.movedim(3, 1))
        return y, s.movedim(1, 3)


class WithBonus(Delta):
    """As RWKV-6: a decay for each key, and an output from the state before."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.bonus, self.rate = nn.Parameter(torch.randn(sizes[:2])), nn.Parameter(torch.rand(sizes[:2]))

    def forward(self, x, s):
        q, k, v, g, _ = x
        pair = k[..., None] * v[..., None, :]
        y = ((s + self.bonus[..., None] * pair) * q[..., None]).sum(-2)
        return y, (g[..., None] * self.rate).exp()[..., None] * s + pair


class Momentum(Delta):
    """Two large leaves that feed each other, one of them learned."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.first = nn.Parameter(torch.randn(sizes) / 4)

    def initial_state(self, n):
        return self.first.expand(n, -1, -1, -1), super().initial_state(n)

    def forward(self, x, state):
        (q, k, v, g, beta), (s, speed) = x, state
        error = v - einsum("bhkv,bhk->bhv", s, k).tanh()
        speed = 0.5 * speed + einsum("bhk,bhv,bh->bhkv", k, error, beta)
        s = s * g.exp()[..., None, None] + speed
        return einsum("bhkv,bhk->bhv", s, q), (s, speed)


class Stacked(Delta):
    """The first state's output is the second's input."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.mix = nn.Linear(sizes[2], sizes[2])

    def initial_state(self, n):
        return super().initial_state(n), super().initial_state(n)

    def forward(self, x, state):
        y, first = super().forward(x, state[0])
        y, second = super().forward((*x[:2], self.mix(y), *x[3:]), state[1])
        return y, (first, second)


class LowRank(Delta):
    """An update of rank two, two queries for each head, and a learned read-out."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.read = nn.Parameter(torch.randn(sizes))

    def forward(self, x, s):
        q, k, v, g, _ = x
        keys = torch.stack([q, k], 2)
        s = s * g.exp()[..., None, None] + keys.mT @ torch.stack([v, v.sin()], 2)
        return (einsum("bhgk,bhkv->bhgv", keys, s), einsum("bhkv,hkv->bh", s, self.read)), s


class Smoother(Shaped):
    """A narrow state with a product, a function and an integer."""

    def __init__(self):
        super().__init__(2)
        self.mix = nn.Linear(3, 2)

    def initial_state(self, n):
        return super().initial_state(n), torch.zeros(n, dtype=torch.long)

    def inputs(self, *axes):
        return torch.randn(*axes, 1)

    def forward(self, x, state):
        h, count = state
        h = self.mix(torch.cat([x, h], 1)).tanh()
        return (h.sum(1) / (count + 1), count > 3), (h, count + 1)


SLICED = {
    "broadcast": lambda: Delta(3, 37, 21),
    "matmul": lambda: ByMatmul(2, 33, 32),
    "transposed": lambda: Transposed(3, 20, 35),
    "flat": lambda: Flat(2, 16, 64),
    "heads last": lambda: HeadsLast(17, 12, 11),
    "bonus": lambda: WithBonus(3, 37, 21),
    "momentum": lambda: Momentum(2, 19, 33),
    "stacked": lambda: Stacked(2, 33, 32),
    "low rank": lambda: LowRank(3, 33, 21),
    "mamba-2": lambda: Mamba2(3, 19, 40),
    "mlstm": lambda: MLSTM(3, 33, 35),
    "mamba": lambda: Mamba(150, 16),
    "biquad": Biquad,
    "smoother": Smoother,
}


class RandomSliced(Shaped):
    """Random updates of a state of three axes. Some leave it no slices."""

    def __init__(self, choose):
        super().__init__(*(choose.choice([2, 3, 8, 9, 17]) for _ in range(3)))
        self.plan = [
            (choose.randrange(8), choose.randrange(3), choose.randrange(3)) for _ in range(choose.randint(2, 4))
        ]
        self.read = choose.randrange(3), choose.randrange(4)
        self.weight = nn.Parameter(torch.rand(self.sizes))

    def inputs(self, *axes):
        return tuple(torch.randn(*axes, size) for size in self.sizes)

    def forward(self, x, s):
        along = [x[0][:, :, None, None], x[1][:, None, :, None], x[2][:, None, None, :]]
        before = s
        for kind, first, second in self.plan:
            a, b = along[first], along[second]
            s = [
                lambda s, a, b, axis: s * a.sigmoid() + b,
                lambda s, a, b, axis: 0.5 * s + a * b,
                lambda s, a, b, axis: s * self.weight + a,
                lambda s, a, b, axis: (s + a).tanh() * b.cos(),
                lambda s, a, b, axis: 0.7 * s - (s * a.tanh()).mean(axis, keepdim=True) * b.sigmoid() + b,
                lambda s, a, b, axis: torch.where(a > 0, s, b) * 0.9,
                lambda s, a, b, axis: (s + a).roll(1, axis) / 2,
                lambda s, a, b, axis: s / (1 + self.weight.mean(axis - 1, keepdim=True)) + b.sin(),
            ][kind](s, a, b, first + 1)
        axis, how = self.read
        terms = (before if how == 0 else s) * along[axis]
        y = terms.sum(axis + 1)
        return [y, y.tanh(), y.sum(1), terms.sum((1, 2, 3)) + y.logsumexp((1, 2))][how], s
