"""A training call under autocast, half precision, torch.compile, torch.export and torch.func, beside the plain call."""

import argparse
import copy

import torch
from measure import ratio, require_same, take_turns
from speed import SHAPES
from torch import func, nn
from workloads import LayerNormLSTM

import anyrnn


class Model(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return anyrnn.scan(self.cell, x)[0]


def training(run, model, x, upstream):
    x, upstream = (
        x.detach().requires_grad_(),
        {dtype: upstream.to(dtype) for dtype in (x.dtype, torch.bfloat16, torch.float32)},
    )

    def contender():
        y = run(x)
        return y, *torch.autograd.grad(y, [x, *model.parameters()], upstream[y.dtype])

    return contender


def report(name, ours, theirs, seconds, rounding=0):
    require_same(name, [leaf.float() for leaf in ours()], theirs(), rounding)
    times = take_turns({"ours": ours, "theirs": theirs}, seconds)
    print(f"  {name:<44}{ratio(times['ours'], times['theirs'])}", flush=True)


def per_sample(model, x):
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss(weights, row):
        return func.functional_call(model, weights, row[:, None]).square().sum()

    def row_by_row():
        grads = [torch.autograd.grad(model(row[:, None]).square().sum(), model.parameters()) for row in x.unbind(1)]
        return list(map(torch.stack, zip(*grads)))

    return lambda: list(func.vmap(func.grad(loss), (None, 1))(weights, x).values()), row_by_row


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["S", "M"])
    parser.add_argument("--seconds", type=float, default=2, help="for each line")
    args = parser.parse_args(argv)
    print("Time over that of the plain float32 call: the median, with quartiles.")
    for kind in (nn.GRUCell, LayerNormLSTM):
        for shape in args.shapes:
            print(f"\n{kind.__name__}, {shape}")
            torch.manual_seed(0)
            steps, rows, width = SHAPES[shape]
            model, (x, upstream) = Model(kind(width, width)), torch.randn(2, steps, rows, width)
            for weight in (x, upstream, *model.parameters()):  # so that all precisions begin from the same numbers
                weight.data = weight.data.bfloat16().float()
            plain = training(model, model, x, upstream)
            report("autocast", training(torch.autocast("cpu")(model), model, x, upstream), plain, args.seconds, 1e-3)
            for dtype in (torch.bfloat16, torch.float16):
                half = copy.deepcopy(model).to(dtype)
                report(str(dtype), training(half, half, x.to(dtype), upstream), plain, args.seconds, 1e-3)
            torch.compiler.reset()
            report(
                "torch.compile", training(torch.compile(model, fullgraph=True), model, x, upstream), plain, args.seconds
            )
            exported = torch.export.export(model, (x,)).module()
            report("torch.export", training(exported, model, x, upstream), plain, args.seconds)
            mapped = func.vmap(lambda row, model=model: model(row[:, None])[:, 0], 1, 1)
            report("vmap over the rows", training(mapped, model, x, upstream), plain, args.seconds)
            inference = [torch.no_grad()(lambda run=run, x=x: [run(x)]) for run in (mapped, model)]
            report("the same without grad", *inference, args.seconds)
            report("each row's gradient, over a call for each", *per_sample(model, x), args.seconds, 1e-4)


if __name__ == "__main__":
    main()
