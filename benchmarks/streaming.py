"""Inference with `Stateful(freeze(cell)).step`: one stream beside ONNX Runtime, and many by key beside PyTorch."""

import argparse
import importlib.util
import io
import itertools
import statistics
import warnings

import numpy as np
import torch
from measure import ratio, require_same, take_turns
from torch import nn

import anyrnn

STEPS = 200  # of one stream, in each timed turn


class Flat(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x, h, c):
        result = self.module(x, (h, c))
        return result[1] if isinstance(self.module, nn.LSTM) else result


def onnx_stream(module, xs):
    """Its inputs are NumPy arrays already."""
    import onnxruntime

    xs = list((xs[:, None] if isinstance(module, nn.LSTM) else xs).numpy())
    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    with warnings.catch_warnings(action="ignore"):
        example = tuple(torch.zeros(xs[0].shape) for _ in range(3))
        torch.onnx.export(Flat(module), example, file, input_names=["x", "h", "c"], dynamo=False)
    options.intra_op_num_threads = 1
    session, state = onnxruntime.InferenceSession(file.getvalue(), options), [np.zeros_like(xs[0])] * 2

    def run():
        h, c = state
        for x in xs:
            h, c = session.run(None, {"x": x, "h": h, "c": c})
        state[:] = h, c
        return [torch.from_numpy(h).view(1, -1)]

    return run


def one_stream(width, with_onnx, seconds):
    torch.manual_seed(0)
    layer, cell, xs = nn.LSTM(width, width), nn.LSTMCell(width, width), torch.randn(STEPS, 1, width)
    cell.load_state_dict({name.removesuffix("_l0"): weight for name, weight in layer.state_dict().items()})
    rnn, events, state = anyrnn.Stateful(anyrnn.freeze(cell)), list(xs), [None]

    def ours():
        for x in events:
            y = rnn.step(x)
        return [y]

    @torch.inference_mode()
    def plain():
        for x in events:
            state[0] = cell(x, state[0])
        return state[0][:1]

    contenders = {"anyrnn": ours, "LSTMCell": plain}
    if with_onnx:
        contenders |= {"ONNX of LSTMCell": onnx_stream(cell, xs), "ONNX's LSTM op": onnx_stream(layer, xs)}
    report(width, contenders, seconds, STEPS)


def many_streams(width, stored, active, seconds):
    torch.manual_seed(0)
    cell, x, rng = nn.LSTMCell(width, width), torch.randn(active, width), np.random.default_rng(0)
    rnn, h, c = anyrnn.Stateful(anyrnn.freeze(cell)), torch.randn(stored, width), torch.randn(stored, width)
    rnn.set_state(torch.arange(stored), (h, c))
    batches = [torch.from_numpy(rng.choice(stored, active, replace=False)) for _ in range(500)]
    our_keys, their_keys = itertools.cycle(batches), itertools.cycle(batches)

    @torch.inference_mode()
    def by_hand():
        keys = next(their_keys)
        new_h, new_c = cell(x, (h.index_select(0, keys), c.index_select(0, keys)))
        h.index_copy_(0, keys, new_h)
        c.index_copy_(0, keys, new_c)
        return [new_h]

    contenders = {"anyrnn": lambda: [rnn.step(x, keys=next(our_keys))], "gather, LSTMCell, scatter": by_hand}
    report(width, contenders, seconds, 1)


def report(width, contenders, seconds, steps):
    found, *others = (run() for run in contenders.values())
    for name, theirs in zip(list(contenders)[1:], others):
        require_same(name, theirs, found, 0)
    times = take_turns(contenders, seconds)
    ours = times.pop("anyrnn")
    ratios = "   ".join(f"{name} {ratio(theirs, ours)}" for name, theirs in times.items())
    print(f"  H={width:<4}{statistics.median(ours) / steps * 1e6:8.1f} us   {ratios}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", nargs="+", type=int, default=[32, 64, 128, 256])
    parser.add_argument("--stored", type=int, default=1_000_000, help="streams in the table")
    parser.add_argument("--active", type=int, default=1000, help="streams in each step")
    parser.add_argument("--seconds", type=float, default=4, help="for each width")
    args = parser.parse_args(argv)
    if not (with_onnx := all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))):
        print('ONNX Runtime is left out; pip install ".[bench]" adds it.')
    print("Ratios are the peer's time over anyrnn's: the median, with quartiles.\n\nOne LSTM stream on one thread")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for width in args.widths:
        one_stream(width, with_onnx, args.seconds)
    torch.set_num_threads(threads)
    print(f"\n{args.active:,} streams out of {args.stored:,}, on {threads} threads")
    for width in args.widths:
        many_streams(width, args.stored, args.active, args.seconds)


if __name__ == "__main__":
    main()
