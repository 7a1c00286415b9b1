"""Whole models that hold a scan or a layer, for the tools that turn a model into a graph."""

import torch
from cells import Elman, LayerNormLSTM
from oracle import assert_close, random_flags, tensors
from torch import nn

import anyrnn


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return v.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs()).square()


class FromNone(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTMCell(3, 5), nn.Linear(5, 2)

    def forward(self, x, state):
        h, c = self.lstm(x, state)
        return self.head(h), (h, c)


class Paired(nn.GRUCell):
    def forward(self, x, h):
        h = super().forward(x, h)
        return h.sin(), h


class Learned(Elman):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.randn(5))

    def initial_state(self, n):
        return self.start.expand(n, 5)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.keys, self.gru = nn.Embedding(9, 3), nn.Linear(3, 5), nn.GRUCell(6, 5)

    def initial_state(self, n):
        return {"h": self.keys.weight.new_zeros(n, 5)}

    def forward(self, x, state, context):
        weights = (self.keys(context) @ state["h"][..., None]).softmax(1)
        return {
            "h": self.gru(torch.cat([self.embed(x["token"]) + x["noise"], (weights * context).sum(1)], 1), state["h"])
        }


class Model(nn.Module):
    """An encoder, and then `rnn`, which is a layer, or a cell that is scanned."""

    def __init__(self, rnn, flags=("lengths", "mask", "starts"), arguments=lambda x: {"x": x}, **options):
        super().__init__()
        self.encode, self.rnn, self.flags, self.arguments, self.options = (
            nn.Linear(3, 3),
            rnn,
            flags,
            arguments,
            options,
        )
        self.batch_first = options.get("batch_first") or getattr(rnn, "batch_first", False)

    def forward(self, x, lengths=None, mask=None, starts=None, detach=None):
        given = {"lengths": lengths, "mask": mask, "starts": starts, "detach": detach}
        flags, x = {name: given[name] for name in self.flags}, self.encode(x)
        if isinstance(self.rnn, (nn.RNNBase, anyrnn.nn.Recurrent)):
            y, state = self.rnn(x, **flags, **self.options)
        else:
            y, state = anyrnn.scan(self.rnn, **self.arguments(x), **flags, **self.options)
        while not isinstance(state, torch.Tensor):
            state = state["h"] if isinstance(state, dict) else state[-1]
        return y, state


def with_context(x):
    return {"x": {"token": x.argmax(-1), "noise": x}, "context": torch.stack([x[0], x[1].flip(-1)], 1)}


MODELS = {
    "torch's cell": lambda: Model(nn.LSTMCell(3, 5), ()),
    "every flag": lambda: Model(LayerNormLSTM(3, 5), ("lengths", "mask", "starts", "detach"), reverse=True),
    "learned state": lambda: Model(Learned(), batch_first=True),
    "given state": lambda: Model(Learned(), ("lengths",), lambda x: {"x": x, "state": x[0, :, :1].repeat(1, 5)}),
    "from None": lambda: Model(FromNone()),
    "a pair": lambda: Model(Paired(3, 5), ("lengths",)),
    "custom backward": lambda: Model(Elman(shape=lambda z: Spike.apply(z))),
    "context": lambda: Model(Attending(), arguments=with_context),
    "dropout": lambda: Model(Elman(shape=nn.Dropout(0.3))),
    "memory": lambda: Model(nn.GRUCell(3, 5), memory="9kB"),
    "frozen": lambda: Model(anyrnn.freeze(LayerNormLSTM(3, 5))),
    "staged": lambda: Model(Elman(shape=lambda z: z.sort(-1).values)),
    "two layers": lambda: Model(anyrnn.nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, proj_size=4)),
    "a plain layer": lambda: Model(anyrnn.nn.GRU(3, 5), ()),
    "Recurrent": lambda: Model(
        anyrnn.nn.Recurrent([nn.GRU(3, 5, 2), nn.GRUCell(10, 5)], reverse_cells=[Elman(), nn.RNNCell(10, 5)])
    ),
}


def call_for(model, steps, rows):
    flags = {name: of for name, of in random_flags(steps, rows).items() if name in model.flags}
    x = torch.randn(steps, rows, 3)
    if model.batch_first:
        x, flags = x.transpose(0, 1), {name: of.T if of.dim() == 2 else of for name, of in flags.items()}
    return x.contiguous().requires_grad_(), {name: of.contiguous() for name, of in flags.items()}


def assert_same_as_eager(other, model, x, flags, weights=None):
    """`weights` are the other's, if they are not the model's own."""
    found = []
    for run, own in ((other, weights or list(model.parameters())), (model, list(model.parameters()))):
        torch.manual_seed(5)
        results = tensors(run(x, **flags))
        grads = torch.autograd.grad(
            results, [x, *own], [torch.randn(leaf.shape) for leaf in results], allow_unused=True
        )
        found.append([*results, *grads])
    for position, (ours, theirs) in enumerate(zip(*found, strict=True)):
        assert_close(ours, theirs, f"tensor {position}")
