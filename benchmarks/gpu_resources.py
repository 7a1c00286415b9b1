"""Compiles the GPU kernels on any machine, without running them, and reads the registers and spills of each.

The calls go through scan and Triton's own launcher, with a stand-in for the driver. TRITON_INTERPRET must not be set.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
import types
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget
from workloads import LayerNormLSTM

import anyrnn
from anyrnn._codegen.triton import jit, runner
from anyrnn._run import autograd, route

CELLS = {"LSTM": nn.LSTMCell, "GRU": nn.GRUCell, "LayerNorm LSTM": LayerNormLSTM}
PRECISIONS = ("float32", "tf32", "bfloat16", "float16")


class Usage(NamedTuple):
    registers: int  # of each thread
    spilled: int  # bytes, of each thread
    shared: int  # bytes, of each program


def usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return Usage(*map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups()), compiled.metadata.shared)


@contextlib.contextmanager
def compiling_for(architecture):
    """Gives a dict that gathers what would have been launched. Results are not computed."""
    found = {}

    def compile_only(kernel, count, arguments, device):
        options = {"num_warps": kernel.tiling.warps, **jit.OPTIONS}
        compiled = jit.load(kernel.text).warmup(*arguments, grid=(1,), **options)
        found[compiled.hash] = compiled

    driver = types.SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(jit, "launch", compile_only),
        mock.patch.object(runner, "why_no_triton", return_value=None),
        mock.patch.object(route, "find_fault", return_value=None),
        mock.patch.object(autograd, "has_faulty_backward", return_value=False),
    ):
        yield found


@contextlib.contextmanager
def computing_in(precision):
    """Gives the dtype."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        yield getattr(torch, precision, torch.float32)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def train(cell, x, **options):
    y, _ = anyrnn.scan(cell, x.requires_grad_(x.is_floating_point()), backend="triton", **options)
    y.backward(torch.ones_like(y))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", type=int, default=[80, 90])
    parser.add_argument("--cells", nargs="+", default=list(CELLS), choices=list(CELLS))
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 100, 256, 768])
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS[:3], choices=PRECISIONS)
    options = parser.parse_args(arguments)
    print("The most of any kernel, forward or backward, as registers / bytes spilled / KB of shared memory\n")
    print("| Cell | Precision | Target |", " | ".join(f"H={width}" for width in options.widths), "|")
    print("|---" * (3 + len(options.widths)) + "|")
    for name in options.cells:
        for precision in options.precisions:
            for architecture in options.architectures:
                row = [name, precision, f"sm_{architecture}"]
                for width in options.widths:
                    with compiling_for(architecture) as found, computing_in(precision) as dtype:
                        train(CELLS[name](width, width).to(dtype), torch.randn(2, 3, width, dtype=dtype))
                    registers, spilled, shared = map(max, zip(*map(usage, found.values())))
                    row.append(f"{registers} / {spilled} / {-(-shared // 1024)}")
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
