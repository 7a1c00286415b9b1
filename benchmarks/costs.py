"""What a scan costs apart from time per step: compiling a new cell, and peak memory. Linux only.

Each figure comes from a process of its own, since neither can be measured twice in one.
"""

import argparse
import os
import tempfile
import time

import torch
from measure import in_new_process, peak_during
from torch import nn
from workloads import LayerNormLSTM

import anyrnn

CELLS = {"nn.LSTMCell": nn.LSTMCell, "nn.GRUCell": nn.GRUCell, "LayerNorm LSTM": LayerNormLSTM}
# T, B, input, hidden
MEMORY_SHAPES = [(128, 32, 64, 64), (128, 64, 256, 256), (2048, 32, 16, 128)]


def first_step_seconds(name, cache):
    """Forward and backward, with anyrnn's imports but not torch's own, which any optimizer makes too."""
    os.environ["ANYRNN_CACHE_DIR"] = cache
    cell, x = CELLS[name](64, 64), torch.randn(8, 4, 64, requires_grad=True)
    torch.optim.SGD(cell.parameters())
    start = time.perf_counter()
    anyrnn.scan(cell, x, backend="fused")[0].sum().backward()
    return time.perf_counter() - start


def peak_bytes(ours, grad, shape):
    """Resident memory above the level before the call. It includes y and the gradients."""
    steps, rows, inputs, hidden = shape
    module = (nn.LSTMCell if ours else nn.LSTM)(inputs, hidden)
    x, upstream = torch.randn(steps, rows, inputs, requires_grad=grad), torch.randn(steps, rows, hidden)

    def run(length):
        with torch.set_grad_enabled(grad):
            y, _ = anyrnn.scan(module, x[:length]) if ours else module(x[:length])
        if grad:
            torch.autograd.grad(y, [x, *module.parameters()], upstream[:length])

    run(2)
    return peak_during(lambda: run(steps))


class Decoder(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embed, self.gru = nn.Embedding(words, 64), nn.GRUCell(64, 16)

    def forward(self, token, h):
        return self.gru(self.embed(token), h)


def first_call_bytes(ours, embeds):
    """Of a training step with 128 MB of weights, once a small cell has brought in the imports."""
    tokens = torch.randint(10, (5, 4))
    anyrnn.scan(Decoder(10), tokens)[0].sum().backward()
    cell, x = (Decoder(500_000), tokens) if embeds else (nn.LSTMCell(2000, 2000), torch.randn(5, 4, 2000))
    return peak_during(lambda: anyrnn.scan(cell, x, backend="auto" if ours else "reference")[0].sum().backward())


def main(argv=None):
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    print("First training step of a new cell, in seconds")
    for name in CELLS:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (in_new_process(first_step_seconds, name, cache) for _ in range(2))
        print(f"  {name:<16}{cold:5.2f} with an empty cache, {warm:5.2f} with its kernels cached", flush=True)
    print("\nPeak memory in MB, of anyrnn.scan(nn.LSTMCell) and of nn.LSTM")
    for shape in MEMORY_SHAPES:
        line = (
            "  T={} B={} input={} hidden={}".format(*shape).ljust(38)
            + f"y {4e-6 * shape[0] * shape[1] * shape[3]:5.1f}"
        )
        for title, grad in (("training", True), ("no_grad", False)):
            ours, theirs = (in_new_process(peak_bytes, side, grad, shape) / 1e6 for side in (True, False))
            line += f"   {title} {ours:6.1f} / {theirs:6.1f} = {ours / theirs:.2f}"
        print(line, flush=True)
    print("\nPeak memory in MB of the first call on 128 MB of weights, and of the loop")
    for title, embeds in (("an embedding", True), ("an LSTM", False)):
        ours, theirs = (in_new_process(first_call_bytes, side, embeds) / 1e6 for side in (True, False))
        print(f"  {title:<14}{ours:6.1f} / {theirs:6.1f} = {ours / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()
