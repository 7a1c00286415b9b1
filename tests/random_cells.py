"""Cells of random ops."""

import torch
import torch.nn.functional as F
from torch import nn

# Each takes two `[rows, width]` values, the context `[rows, length, width]` and a weight, and gives another value.
# None has a jump that rounding could cross.
OPS = [
    lambda a, b, c, w: a @ w,
    lambda a, b, c, w: F.linear(torch.cat([a, b], 1), torch.cat([w, w.t()], 1), w[0]),
    lambda a, b, c, w: a * b.sigmoid() + w[-1],
    lambda a, b, c, w: torch.lerp(a, b, w[0].sigmoid()),
    lambda a, b, c, w: F.silu(a) - F.softplus(b),
    lambda a, b, c, w: a / (1 + b * b).sqrt(),
    lambda a, b, c, w: a + b.detach(),
    lambda a, b, c, w: F.layer_norm(a, a.shape[1:], w[0], eps=0.1),
    lambda a, b, c, w: a.softmax(1).cumsum(1) * b,
    lambda a, b, c, w: a - b.logsumexp(1, True),
    lambda a, b, c, w: a.roll(1, 1) + b.flip(1),
    lambda a, b, c, w: F.pad(a[:, 1::2], (0, (a.shape[1] + 1) // 2)) + b[:, -1:],
    lambda a, b, c, w: a[:, torch.arange(a.shape[1]) // 2],
    lambda a, b, c, w: (a[:, :, None] * b[:, None] + w).tanh().mean(1),
    lambda a, b, c, w: ((a[:, :, None] @ b[:, None]).transpose(1, 2).sin() @ a[:, :, None])[..., 0] / len(w),
    lambda a, b, c, w: ((c @ a[:, :, None]).softmax(1).transpose(1, 2) @ c)[:, 0],
    lambda a, b, c, w: ((c @ w + a[:, None]).tanh() * b[:, None]).mean(1),
    lambda a, b, c, w: a * c[:, 0] + c.mean(1).sin() @ w,
    lambda a, b, c, w: w[1].expand_as(a).tanh() @ w,
]


def positive(a, b):
    """A positive definite matrix of 3 by 3."""
    u, v = a[:, :3, None].tanh(), b[:, -3:, None].tanh()
    return u @ u.mT + v @ v.mT + torch.eye(3).to(a)


def image(a, b):
    return torch.stack([a, b, a * b], 1)[:, None]


# These have kernels on the CPU alone.
CPU_OPS = [
    lambda a, b, c, w: F.conv1d(a[:, None], w[None, :1, :3], padding=1)[:, 0] + b,
    lambda a, b, c, w: F.conv1d(torch.stack([a, b], 1), w[:2, None, :3], None, 1, 2, 2, groups=2).prod(1),
    lambda a, b, c, w: F.conv2d(image(a, b), w[None, None, :3, :3], stride=(2, 1), padding=1).sum((1, 2)),
    lambda a, b, c, w: F.max_pool2d(image(a, b), 3, 1, (0, 1))[:, 0, 0],
    lambda a, b, c, w: F.avg_pool1d(c * a[:, None], 3, 1, 1)[:, -1],
    lambda a, b, c, w: a.sigmoid().cumprod(1) + b.sort(1).values,
    lambda a, b, c, w: a * b.topk(2).values.sum(1, True),
    lambda a, b, c, w: torch.linalg.inv(positive(a, b))[:, 0] @ w[:3],
    lambda a, b, c, w: torch.linalg.solve(positive(a, b), c[:, 0, :3]) @ w[:3],
    lambda a, b, c, w: torch.linalg.solve_triangular(
        torch.linalg.cholesky(positive(a, b)), w[:3].expand(len(a), 3, -1), upper=False
    )[:, -1],
    lambda a, b, c, w: a * positive(a, b).logdet()[:, None] + b / positive(b, a).det()[:, None],
    lambda a, b, c, w: (torch.complex(a, b) * torch.complex(w[0], w[1]).exp()).real,
]
# This has no kernel, so a cell that has it in its loop is staged.
TORCH_OPS = [lambda a, b, c, w: a.logcumsumexp(1)]


class RandomCell(nn.Module):
    returns_output = True

    def __init__(self, choose, width):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(width, width) / width**0.5 for _ in range(3))
        self.weights[2].requires_grad_(choose.random() < 0.7)
        self.first = nn.Parameter(torch.randn(width))
        self.leaves, self.program = choose.randint(1, 3), []
        for known in range(1 + self.leaves, 1 + self.leaves + choose.randint(3, 8)):
            op = choose.choice(choose.choices([OPS, CPU_OPS, TORCH_OPS], [82, 15, 3])[0])
            self.program.append((op, choose.randrange(max(known - 3, 0), known), choose.randrange(known), known % 3))
        self.results = [-choose.randint(1, 4) for _ in range(self.leaves + choose.randint(1, 2))]

    def initial_state(self, n):
        return [self.first.expand(n, -1) * (leaf + 1) for leaf in range(self.leaves)]

    def forward(self, x, state, context):
        values = [x, *state]
        for op, a, b, weight in self.program:
            values.append(op(values[a], values[b], context, self.weights[weight]))
        results = [values[position] for position in self.results]
        return tuple(results[self.leaves :]), [value.tanh() / 2 for value in results[: self.leaves]]
