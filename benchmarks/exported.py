"""Exported C beside RTNeural and beside anyrnn's own frozen scan, on one thread."""

import argparse
import copy
import ctypes
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import state_cells
import torch
from family_cells import FAMILIES
from measure import ratio, require_same, take_turns
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from workloads import LayerNormLSTM

import anyrnn

SAMPLES, BLOCK = 64 * 256, 64
CHECKED_STEPS = 40  # a chaotic cell soon amplifies its rounding

IN_BLOCKS = """
#include "cell.c"
static cell_state stream;
extern "C" void play(int samples, const float *x, float *y)
{
    cell_init(&stream);
    for (int t = 0; t < samples; t += BLOCK_SAMPLES) cell_run(&stream, BLOCK_SAMPLES, x + t, y + t);
}
"""
WITH_RTNEURAL = """
#include <RTNeural/RTNeural.h>
static RTNeural::ModelT<float, 1, 1, RTNeural::LSTMLayerT<float, 1, WIDTH>, RTNeural::DenseT<float, WIDTH, 1>> model;

static std::vector<std::vector<float>> take(const float *&numbers, int rows, int columns)
{
    std::vector<std::vector<float>> matrix;
    for (int row = 0; row < rows; row++, numbers += columns) matrix.emplace_back(numbers, numbers + columns);
    return matrix;
}

extern "C" void set_weights(const float *numbers)
{
    model.get<0>().setWVals(take(numbers, 1, 4 * WIDTH));
    model.get<0>().setUVals(take(numbers, WIDTH, 4 * WIDTH));
    model.get<0>().setBVals(take(numbers, 1, 4 * WIDTH)[0]);
    model.get<1>().setWeights(take(numbers, 1, WIDTH));
    model.get<1>().setBias(numbers);
}

extern "C" void play(int samples, const float *x, float *y)
{
    model.reset();
    for (int t = 0; t < samples; t++) {
        alignas(64) float input[16] = {x[t]};
        y[t] = model.forward(input);
    }
}
"""


class Amplifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm, self.head = nn.LSTMCell(1, width), nn.Linear(width, 1)

    def forward(self, x, state=None):
        state = self.lstm(x, state)
        return self.head(state[0]), state


def build(folder, source, compiler, *flags):
    library = Path(tempfile.mkdtemp(dir=folder), "library.so")
    subprocess.run([*compiler, *flags, "-shared", "-fPIC", source, "-o", library], cwd=folder, check=True)
    return ctypes.CDLL(str(library))


def addresses(*tensors):
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


def in_float64(cell, x, context=None):
    x, context = tree_map(
        lambda leaf: leaf.double() if torch.is_tensor(leaf) and leaf.is_floating_point() else leaf, (x, context)
    )
    return anyrnn.scan(copy.deepcopy(cell).double().eval(), x, context=context, backend="reference")[0]


def audio(width, checkout, folder, compiler, seconds):
    cell, x = Amplifier(width), torch.randn(SAMPLES, 1, 1)
    anyrnn.export_c(cell, x, folder)
    (folder / "ours.cpp").write_text(IN_BLOCKS)
    (folder / "theirs.cpp").write_text(WITH_RTNEURAL)
    compiler = [*compiler, "-std=c++17", f"-DWIDTH={width}", f"-DBLOCK_SAMPLES={BLOCK}"]
    libraries, lstm = {"anyrnn": build(folder, "ours.cpp", compiler)}, cell.lstm
    weights = lstm.weight_ih.T, lstm.weight_hh.T, lstm.bias_ih + lstm.bias_hh, cell.head.weight, cell.head.bias
    weights = torch.cat([weight.flatten() for weight in weights])
    for backend, include, alignment in (("xsimd", "xsimd/include", 64), ("Eigen", "Eigen", 32)):
        flags = f"-DRTNEURAL_USE_{backend.upper()}=1", f"-DRTNEURAL_DEFAULT_ALIGNMENT={alignment}", f"-I{checkout}"
        libraries[backend] = build(folder, "theirs.cpp", compiler, "-w", *flags, f"-I{checkout}/modules/{include}")
        libraries[backend].set_weights(*addresses(weights))
    y, exact = torch.empty_like(x), in_float64(cell, x)
    runs = {name: lambda own=own: own.play(SAMPLES, *addresses(x, y)) for name, own in libraries.items()}
    for name, run in runs.items():
        run()
        require_same(name, [y], [exact], 0)
    times = take_turns(runs, seconds)
    ours = times.pop("anyrnn")
    peers = "   ".join(f"{ratio(theirs, ours)} over RTNeural with {name}" for name, theirs in times.items())
    print(f"  H = {width}: {1e9 * statistics.median(ours) / SAMPLES:.0f} ns a sample   {peers}", flush=True)


def of_width(cell_type, inputs, *sizes):
    return lambda: (cell_type(inputs, *sizes), torch.randn(1024, 1, inputs), None)


def of_family(name):
    def make():
        family = FAMILIES[name](256, 1, 64)
        return family.cell, family.x, family.context

    return make


def of_state(cell, steps=512):
    return lambda: (cell, cell.inputs(steps, 1), None)


CELLS = {
    "gru-32": of_width(nn.GRUCell, 32, 32),
    "gru-100": of_width(nn.GRUCell, 100, 100),
    "lstm-256": of_width(nn.LSTMCell, 256, 256),
    "two-layers": of_width(nn.LSTM, 40, 64, 2),
    "layer-norm": of_width(LayerNormLSTM, 64, 64),
    "lru": of_width(anyrnn.cells.LRUCell, 128, 128),
    "mamba": of_width(anyrnn.cells.MambaCell, 128, 256),
    **{name: of_family(name) for name in ("additive-attention", "embedding", "spiking", "conv-encoder")},
    "delta": of_state(state_cells.Delta(16, 128, 128)),
    "mamba-2": of_state(state_cells.Mamba2(24, 64, 128)),
    "biquad": of_state(state_cells.Biquad(), 100_000),
}


def beside_scan(name, folder, compiler, seconds):
    cell, x, context = CELLS[name]()
    anyrnn.export_c(cell, x, folder, context=context)
    library, frozen = build(folder, "cell.c", compiler, "-xc"), anyrnn.freeze(cell)
    state = ctypes.create_string_buffer(int(re.search(r"state +(\d+)", (folder / "cell.h").read_text())[1]))
    given = [leaf.contiguous() for leaf in tree_leaves((x, context)) if leaf is not None]
    exact = in_float64(cell, x, context)
    y = torch.empty(exact.shape)

    def exported():
        library.cell_init(state)
        library.cell_run(state, len(y), *addresses(*given, y))

    exported()
    require_same(name, [y[:CHECKED_STEPS]], [exact[:CHECKED_STEPS]], 0)
    ours, theirs = take_turns(
        {"C": exported, "scan": lambda: anyrnn.scan(frozen, x, context=context)}, seconds
    ).values()
    print(f"  {name:<20}{1e6 * statistics.median(ours) / len(y):8.3f} us a step   {ratio(theirs, ours)}", flush=True)


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtneural", type=Path, help="a checkout of RTNeural, with its submodules")
    parser.add_argument("--compiler", default="g++ -O3 -march=native")
    parser.add_argument("--cells", nargs="*", choices=CELLS, default=list(CELLS))
    parser.add_argument("--seconds", type=float, default=2, help="for each ratio")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder), args.compiler.split(), args.seconds
        print(f"LSTM(1, H) and a linear layer, in blocks of {BLOCK} samples; --rtneural adds it")
        for width in (16, 32, 64) if args.rtneural else ():
            audio(width, args.rtneural.resolve(), *given)
        print("Speed over the frozen scan of one row")
        for name in args.cells:
            beside_scan(name, *given)


if __name__ == "__main__":
    main()
