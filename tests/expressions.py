"""Expressions that use each op, and the cells that hold them."""

import math

import torch
import torch.nn.functional as F
from torch import nn

NAMES = ["exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "atan", "sin", "cos", "sqrt", "rsqrt"]
EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 88.7, 88.73, -87.4, -103.9, -104.1, 1e-45, 3.4e38]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, state):
        return self.function(x)


def in_place(z):
    z = z.clone()
    z[:, :2] = z[:, 2:4] * 2
    z[:, -1].mul_(0.5)
    z[:, ::3] += 1
    return z.relu_()


def filled(z):
    out = torch.empty_like(z)
    out[:, :5], out[:, 5:] = z[:, -5:].sin(), 0.25
    return out.masked_fill_(z < -1, 0.5)


def without_grad(z):
    with torch.no_grad():
        scale = z.abs().amax(-1, keepdim=True) + 1
    return z / scale + z.data * 0.1


def grid(z):
    return z[:, :18].reshape(-1, 3, 6)


def widen(z):
    return F.pad(z.flatten(1), (0, 19 - z.shape[1:].numel()))


def column(values):
    return values.unsqueeze(-1)


EXPRESSIONS = {
    "activations": lambda z: (
        F.relu(z) + F.leaky_relu(z, 0.1) - F.elu(z) + F.selu(z) - F.celu(z, 0.5) + F.silu(z) - F.mish(z)
    ),
    "smooth activations": lambda z: (
        F.gelu(z) - F.gelu(z, approximate="tanh") * 0.5 + F.softplus(z, 2) + F.logsigmoid(z) + F.softsign(z)
    ),
    "hard activations": lambda z: (
        F.hardtanh(z) - F.hardsigmoid(z) + F.hardswish(z) - F.relu6(z * 5) / 5 + F.threshold(z, 0.1, -1)
    ),
    "shrinks": lambda z: F.softshrink(z) + F.hardshrink(z) + F.tanhshrink(z) + F.prelu(z, z.new_full([1], 0.25)),
    "glu": lambda z: widen(F.glu(z[:, :18])),
    "exponentials": lambda z: (
        (-z.abs()).exp()
        + z.expm1() * 0.1
        + z.exp2() * 0.1
        - (z * z + 1).log()
        + z.abs().log1p()
        - (z * z + 2).log2()
        + (z * z + 2).log10()
    ),
    "powers": lambda z: (
        (z**2 - z**3 + z.square() + (z * z + 1) ** 1.7 + 2**z + (z * z + 1) ** -2 + (z * z + 1) ** z.tanh()) / 20
    ),
    "roots": lambda z: (
        (z * z + 1).sqrt() - (z * z + 2).rsqrt() + (z * z + 1).reciprocal() - 1 / (z.abs() + 3) + (z * z + 1) ** 0.5 - 1
    ),
    "trigonometry": lambda z: z.sin() + (3 * z).cos() + z.atan() + z.erf() - z.erfc() + (z.tanh() / 2).tan(),
    "rare functions": lambda z: (
        z.sinh() / z.cosh()
        + (z.tanh() / 2).asin()
        - (z.tanh() / 2).acos()
        + z.asinh()
        + (z.tanh() / 2).atanh()
        + torch.atan2(z, z * z + 1)
    ),
    "logit": lambda z: torch.logit(z.sigmoid() * 0.8 + 0.1) + torch.logaddexp(z, -z) - 1,
    "rounding": lambda z: (
        z + (z.floor() + z.ceil() - z.round() - z.trunc() + z.sign()) * 0.1 + z.frac() * 0.1 + z % 0.7 - z.fmod(0.9)
    ),
    "quotients": lambda z: z + (z // 0.3).detach() * 0.1 + torch.div(z, -0.7, rounding_mode="trunc") * 0.1,
    "signs": lambda z: torch.copysign(z.cos(), z) + z.signbit() - torch.hypot(z, z.cos()) + torch.fmax(z, z.cos()),
    "dot products": lambda z: z * column(torch.einsum("bi,bi->b", z, z.cos())) / 9,
    "straight through": lambda z: z + (z.round() - z).detach(),
    "clamps": lambda z: (
        z.clamp(-0.5, 0.3) + z.clamp(min=0.1) - z.clamp_max(-0.2) + z.clamp(z.sin(), z.cos() + 2) - z.clip(max=1)
    ),
    "extremes": lambda z: (
        torch.maximum(z, z.cos()) + torch.minimum(z, -z * 2) + torch.max(z, z * z) - torch.min(z, z.new_tensor(0.2))
    ),
    "where": lambda z: (
        torch.where((z > 0) & ~(z >= 1) | (z < -1), z, z * z)
        + torch.where(z <= 0.2, 1.0, z)
        + z.masked_fill(z != z, 0) * (z > 0.5)
    ),
    "logic": lambda z: (
        z * torch.logical_xor(z > 0, z.abs() > 1)
        + (z > 0).any(1, True) * 0.1
        - (z > -1).all(1, True).to(z.dtype)
        + z.nan_to_num() * z.isfinite()
    ),
    "integers": lambda z: (
        z + ((z * 3).long() * 2 - 1).abs().clamp(max=4).int() * 0.1 + (z > 0).sum(1, keepdim=True) / 19
    ),
    "fused multiply": lambda z: (
        torch.addcmul(z, z, z.cos(), value=0.5)
        + torch.addcdiv(z, z, z * z + 1)
        - torch.lerp(z, -z, 0.3)
        + torch.add(z, z, alpha=-0.5)
        + (1 - z)
    ),
    "sums": lambda z: z - z.mean(-1, keepdim=True) + column(z.sum(1)) / 19 + column((z * z).sum(dim=[1])) / 50,
    "max and min": lambda z: (
        z
        - z.amax(1, keepdim=True)
        - column(z.amin(-1))
        + z.max(1, keepdim=True).values
        - column(z.min(dim=-1)[0])
        - 2
        + column(z.argmax(1)) / 19
    ),
    "spread": lambda z: (
        z / (z.std(-1, keepdim=True) + 0.1) + column(z.var(1, unbiased=False)) - column(torch.std_mean(z, 1)[1])
    ),
    "norms": lambda z: z / z.norm(dim=1, keepdim=True) + F.normalize(z, p=1) + column(F.cosine_similarity(z, z.cos())),
    "softmax": lambda z: z.softmax(-1) + z.log_softmax(1) * 0.1 + z.logsumexp(1, keepdim=True) * 0.1,
    "layer norms": lambda z: (
        F.layer_norm(z, [19]) * 0.5 + F.rms_norm(z, [19], eps=1e-5) * 0.3 + widen(F.layer_norm(grid(z), [3, 6])) * 0.3
    ),
    "group norm": lambda z: widen(F.group_norm(z[:, :18], 3)),
    "inner reductions": lambda z: (
        widen(grid(z).sum(1)) + widen(grid(z).amax(2)) + widen(grid(z).softmax(1)) + column(grid(z).mean((1, 2)))
    ),
    "long inner reduction": lambda z: (z[:, :, None] * z[:, None, :].cos()).mean(1),
    "splits": lambda z: (
        torch.cat([*z.split([4, 1, 14], 1)[::-1]], 1)
        + torch.cat(z.chunk(3, -1)[::-1], -1)
        + torch.hstack(z.tensor_split(2, 1))
    ),
    "slices": lambda z: (
        widen(z[:, 1::2]) + widen(z[:, -3:]) + z[:, 4, None] + widen(z.narrow(1, 2, 5)) + z[..., :] + z[:, :1]
    ),
    "stacks": lambda z: (
        widen(torch.stack(grid(z).unbind(1)[::-1], 1)) + widen(torch.stack([z[:, :9], z[:, 9:18].cos()], -1))
    ),
    "rows inside": lambda z: (
        torch.stack([z, z.cos()]).mean(0) + (z.t() * 0.5).t() + widen(grid(z).permute(2, 0, 1).sin().permute(1, 0, 2))
    ),
    "rows merged": lambda z: widen(z[:, :18].reshape(-1, 6).softmax(-1).reshape(len(z), 18)),
    "moves": lambda z: (
        z.roll(3, 1)
        - z.flip(1)
        + widen(grid(z).transpose(1, 2))
        + widen(z[:, :6].repeat(1, 3))
        + F.pad(z, (2, -2), value=0.5)
    ),
    "constants": lambda z: (
        z * torch.linspace(0.5, 1, 19, device=z.device)
        + torch.ones(len(z), 19).to(z.device) / 4
        - torch.full_like(z, 0.1)
        + (torch.tensor([0.25] * 19) * torch.arange(19)).to(z.device) / 16
    ),
    "empty slice": lambda z: torch.cat([z[:, :0], z, z[:, 19:]], 1),
    "running sums": lambda z: (
        z.softmax(1).cumsum(1)
        + widen(grid(z).cumsum(1)) / 3
        + (z > 0).cumsum(-1) / 19
        + z.sigmoid().cumprod(1).detach()
    ),
    "products within a row": lambda z: (
        widen(grid(z) @ grid(z).cos().transpose(1, 2)) / 6
        + widen((grid(z).transpose(1, 2) @ grid(z).sin())[:, :3]) / 3
        + widen(torch.bmm(z[:, None, :3], grid(z)))
    ),
    "wide matrices": lambda z: (
        (
            torch.einsum("bij,bj->bi", (z[:, :, None] - z[:, None, :]).tanh(), z.cos())
            + (z[:, :, None] * z.sin()[:, None, :]).softmax(1).amax(1)
        )
        / 9
    ),
    "rows behind": lambda z: widen(grid(z).transpose(0, 1).reshape(-1, 6).softmax(1).view(3, -1, 6).transpose(0, 1)),
    "gathers": lambda z: (
        (
            z.gather(1, (z.detach() * 5).long() % 19)
            + z[:, torch.arange(19) * 7 % 19 - 3]
            + widen(grid(z).index_select(1, torch.tensor([2, 2, 0], device=z.device)))
            + widen(grid(z)[torch.arange(len(z)), z[:, :3].argmax(1)])
        )
        / 2
    ),
    "scatters": lambda z: (
        (
            z.scatter_add(1, (z.detach()[:, :7] * 5).long() % 19, z[:, :7].cos())
            + z.index_add(1, torch.tensor([3, 3, 0], device=z.device), z[:, :3])
            + z.index_put((torch.arange(len(z)), z.argmin(1)), z[:, 0] * 2)
            + F.one_hot(z.argmax(1), 19)
        )
        / 3
    ),
    "whole numbers": lambda z: (
        z
        + ((z * 9).long() // 4 + (z * 9).int() % -3 + torch.fmod((z * 9).long(), (z[:, :1] > 0) * 5 - 2)) / 9
        + torch.div((z * 9).long(), -2, rounding_mode="trunc") / 9
    ),
    "in place": in_place,
    "filled": filled,
    "no_grad": without_grad,
}


class Binarise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.sign()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.saved_tensors[0].abs() > 0.3] = 0
        return grad


class Weighted(nn.Module):
    def __init__(self, step):
        super().__init__()
        shapes = {"w": (6, 6), "u": (6, 3), "heads": (2, 3, 3), "v": (6,), "s": ()}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 3))
        self.register_buffer("pattern", torch.rand(6, 6) < 0.5)
        self.step = step

    def forward(self, x, h):
        return torch.tanh(F.linear(x, self.u) + self.step(self, h))


USES_OF_WEIGHTS = {
    "tied": lambda m, h: (h @ m.w).tanh() @ m.w.t(),
    "from the left": lambda m, h: (m.w @ h.t()).t(),
    "sliced": lambda m, h: torch.cat([h @ part.t() for part in m.w.chunk(3)][::-1], 1) + h[:, :2] @ m.w[1:3],
    "joined": lambda m, h: h @ torch.cat([m.u, m.w[:, :3]], 1),
    "antisymmetric": lambda m, h: h @ (m.w - m.w.t() - 0.1 * torch.eye(6, device=h.device)),
    "masked": lambda m, h: h @ (m.w * m.pattern) + h @ m.w.tril(),
    "low rank": lambda m, h: h @ (m.u @ m.u.t()) + h @ torch.diag(m.v),
    "squashed": lambda m, h: (
        h * F.softplus(m.v) * m.s.exp() + m.v.softmax(0) * h + h * m.v.clamp(-0.2, 0.2).abs() + h / (1 + m.v**2)
    ),
    "normalised": lambda m, h: h @ F.normalize(m.w) + h @ (m.w / m.w.norm()) + h * m.w.mean(0) + h * m.v.amax(),
    "vector": lambda m, h: h * (h @ m.v)[:, None] + (h * m.v).sum(1, keepdim=True) * m.v[2],
    "einsum": lambda m, h: torch.einsum("bi,ji->bj", h, m.w),
    "heads": lambda m, h: torch.einsum("bhi,hij->bhj", h.view(-1, 2, 3), m.heads).flatten(1),
    "each of several vectors": lambda m, h: (h.view(-1, 2, 3) @ m.heads[0]).flatten(1),
    "expanded": lambda m, h: (
        m.v.expand(len(h), 6) @ m.w + m.v.repeat(h.size(0), 1) * h + torch.cat([h[:, :3], m.v[:3].expand(len(h), 3)], 1)
    ),
    "addmm": lambda m, h: torch.addmm(m.v, h, m.w, beta=0.5, alpha=2),
    "detached": lambda m, h: h @ m.w.detach() + h * (m.v + (m.v.sign() - m.v).detach()) + h * m.s.round(),
    "binarised": lambda m, h: h @ Binarise.apply(m.w) / 4,
    "standardised": lambda m, h: h @ F.layer_norm(m.w, [6]) / 4,
    "looked up": lambda m, h: (
        m.w[h.argmax(1)] + F.embedding(h.argmin(1), m.w, padding_idx=1) + h * m.v[[5, 0, 0, 1, 2, 3]]
    ),
    "repeated for each row": lambda m, h: torch.bmm(m.w.expand(len(h), 6, 6), h[:, :, None])[..., 0],
    "group norm": lambda m, h: F.group_norm(h, 2, m.v, m.v.flip(0), eps=0.1),
    "orthogonal": lambda m, h: (
        h @ (m.w - m.w.t()).matrix_exp() + h @ torch.linalg.solve(m.w + 3 * torch.eye(6, device=h.device), m.w)
    ),
    "no state": lambda m, h: m.v,
}
