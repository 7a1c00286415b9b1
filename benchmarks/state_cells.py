"""Large and small states, each in its plain one-step form. `inputs(T, B)` gives a sequence for one."""

import torch
from torch import nn
from torch.nn.functional import logsigmoid, normalize, softplus


class Shaped(nn.Module):
    returns_output = True

    def __init__(self, *sizes):
        super().__init__()
        self.sizes = sizes
        self.register_buffer("zero", torch.zeros(()))

    def initial_state(self, n):
        return self.zero.new_zeros(n, *self.sizes)


class Delta(Shaped):
    """Of heads, keys and values."""

    def inputs(self, *axes):
        heads, keys, values = self.sizes
        q, k = normalize(torch.randn(2, *axes, heads, keys), dim=-1)
        return q, k, torch.randn(*axes, heads, values), -0.1 * torch.rand(*axes, heads), torch.rand(*axes, heads)

    def forward(self, x, s):
        q, k, v, g, beta = x
        s = s * g.exp()[..., None, None]
        s = s + k[..., None] * ((v - (s * k[..., None]).sum(-2)) * beta[..., None])[..., None, :]
        return (s * q[..., None]).sum(-2), s


class Mamba2(Shaped):
    """Of heads, channels and the state's size."""

    def inputs(self, *axes):
        heads, channels, size = self.sizes
        c, b = torch.randn(2, *axes, size) / size**0.5
        return c, b, torch.randn(*axes, heads, channels), -0.1 * torch.rand(*axes, heads)

    def forward(self, x, s):
        c, b, u, g = x
        s = s * g.exp()[..., None, None] + torch.einsum("bhp,bn->bhpn", u, b)
        return torch.einsum("bhpn,bn->bhp", s, c), s


class MLSTM(Shaped):
    """Of heads, keys and values."""

    def initial_state(self, n):
        return tuple(self.zero.new_zeros(n, *self.sizes[:axes]) for axes in (3, 2, 1))

    def inputs(self, *axes):
        heads, keys, values = self.sizes
        i, f = torch.randn(2, *axes, heads)
        return *torch.randn(2, *axes, heads, keys), torch.randn(*axes, heads, values), i, f + 3

    def forward(self, x, state):
        (q, k, v, i, f), (c, n, m) = x, state
        q, f = q * self.sizes[1] ** -0.5, logsigmoid(f) + m
        m = torch.maximum(f, i)
        i, f = torch.exp(i - m)[..., None], torch.exp(f - m)[..., None]
        c = f[..., None] * c + i[..., None] * (k[..., None] @ v[..., None, :])
        n = f * n + i * k
        scale = torch.maximum((q * n).sum(-1).abs(), torch.exp(-m)) + 1e-6
        return (q[..., None, :] @ c).squeeze(-2) / scale[..., None], (c, n, m)


class Mamba(Shaped):
    """Of channels and the state's size."""

    def __init__(self, channels, size):
        super().__init__(channels, size)
        self.a = nn.Parameter(-torch.arange(1.0, size + 1).repeat(channels, 1))

    def inputs(self, *axes):
        u, dt = torch.randn(2, *axes, self.sizes[0])
        return u, softplus(dt - 3), *torch.randn(2, *axes, self.sizes[1])

    def forward(self, x, s):
        u, dt, b, c = x
        s = torch.exp(dt[..., None] * self.a) * s + (dt * u)[..., None] * b[:, None]
        return (s * c[:, None]).sum(-1), s


class Biquad(Shaped):
    def __init__(self):
        super().__init__(1)
        self.b, self.a = nn.Parameter(torch.tensor([0.02, 0.04, 0.02])), nn.Parameter(torch.tensor([-1.56, 0.64]))

    def initial_state(self, n):
        return super().initial_state(n), super().initial_state(n)

    def inputs(self, *axes):
        return torch.randn(*axes, 1)

    def forward(self, x, z):
        b, a = self.b, self.a
        y = b[0] * x + z[0]
        return y, (b[1] * x - a[0] * y + z[1], b[2] * x - a[1] * y)
