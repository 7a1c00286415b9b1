"""Builds an exported cell with a small program around it, and compares that with the float64 loop."""

import copy
import re
import shutil
import subprocess

import numpy as np
import torch
from oracle import assert_close, each, tensors

import anyrnn

WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
COMPILER = shutil.which("cc")
NATIVE = [COMPILER, "-std=c99", "-O1", "-march=native", *WARNINGS]

# It takes the steps in uneven pieces, and goes on each time from a copy of the state at another alignment.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "{name}.h"

int main(void)
{{
    FILE *in = fopen("input.bin", "rb"), *out = fopen("output.bin", "wb");
    char *room = (char *)malloc(sizeof({name}_state));
    {name}_state *s = ({name}_state *)(void *)room;
    int status = 0, n = 0;
{reads}
    {name}_init(s);
    for (int t = 0; t < {steps}; t += n) {{
        char *other = (char *)malloc(sizeof *s + 8 * (t % 3));
        s = ({name}_state *)memcpy(other + 8 * (t % 3), s, sizeof *s);
        free(room);
        room = other;
        n = t < 3 ? t + 1 : {steps} - t;
        n = n < {steps} - t ? n : {steps} - t;
        status |= {name}_run(s, n, {arguments});
    }}
{writes}
    fwrite(&status, sizeof status, 1, out);
    free(room);
    return fclose(in) | fclose(out);
}}
"""


def write_program(folder, sequences, context, outputs, name="cell"):
    """All are tensors of one row: `[T, ...]`, or `[...]` in the context."""
    declared = re.search(rf"int {name}_run\(.*?int steps, (.*)\);", (folder / f"{name}.h").read_text())[1]
    types = [argument.removeprefix("const ").split()[0] for argument in declared.split(", ")]
    reads, arguments, writes = [], [], []
    for at, (ctype, leaf) in enumerate(zip(types, [*sequences, *context, *outputs], strict=True)):
        reads.append(f"{ctype} *p{at} = ({ctype} *)malloc({leaf.nbytes});")
        is_context = 0 <= at - len(sequences) < len(context)
        arguments.append(f"p{at} + t * {0 if is_context else leaf[0].nbytes} / sizeof *p{at}")
        if at < len(sequences) + len(context):
            reads.append(f"if (fread(p{at}, 1, {leaf.nbytes}, in) != {leaf.nbytes}) abort();")
        else:
            writes.append(f"fwrite(p{at}, 1, {leaf.nbytes}, out);")
        writes.append(f"free(p{at});")
    parts = {"reads": "\n".join(reads), "arguments": ", ".join(arguments), "writes": "\n".join(writes)}
    (folder / "main.c").write_text(MAIN.format(name=name, steps=len(sequences[0]), **parts))
    (folder / "input.bin").write_bytes(b"".join(leaf.numpy().tobytes() for leaf in (*sequences, *context)))


def read_outputs(folder, outputs):
    """With the status."""
    data, found = (folder / "output.bin").read_bytes(), []
    for like in outputs:
        found.append(torch.from_numpy(np.frombuffer(data[: like.nbytes], like.numpy().dtype).copy()).view(like.shape))
        data = data[like.nbytes :]
    return found, int.from_bytes(data, "little")


def call(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0 and not done.stderr, (done.stdout + done.stderr)[:1200]


def run_program(folder, sequences, context, outputs, build=NATIVE, start=(), name="cell"):
    write_program(folder, sequences, context, outputs, name)
    call([*build, f"{name}.c", "main.c", "-lm", "-o", "program"], folder)
    call([*start, "./program"], folder)
    return read_outputs(folder, outputs)


def _with(floats, complexes):
    return lambda leaf: leaf.to(floats if leaf.is_floating_point() else complexes if leaf.is_complex() else leaf.dtype)


def in_float64(cell, x, state=None, context=None):
    """The outputs of the first row."""
    wide = copy.deepcopy(cell).double().eval()
    x, state, context = each(_with(torch.float64, torch.complex128), (x, state, context))
    state = wide.initial_state(tensors(x)[0].shape[1]) if hasattr(wide, "initial_state") else state
    state, outputs = each(_with(torch.float64, torch.complex128), state), []
    for t in range(len(tensors(x)[0])):
        result = wide(each(lambda leaf, t=t: leaf[t], x), state, **{} if context is None else {"context": context})
        y, state = result if getattr(cell, "returns_output", False) else (tensors(result)[0], result)
        outputs.append(tensors(y))
    return [torch.stack(leaves)[:, 0].detach() for leaves in zip(*outputs)]


def compare_in_c(cell, x, folder, state=None, context=None, builds=(NATIVE,), tolerance=1e-5, expected=None):
    """A build is a command, or that and the one that starts the program."""
    expected = expected or in_float64(cell, x, state, context)
    anyrnn.export_c(cell, x, folder, state=state, context=context)
    narrow = _with(torch.float32, torch.complex64)
    given = [narrow(leaf[:, 0]) for leaf in tensors(x)], [narrow(leaf[0]) for leaf in tensors(context)]
    for build in builds:
        commands = build if isinstance(build, tuple) else (build,)
        found, status = run_program(folder, *given, list(map(narrow, expected)), *commands)
        assert status == 0
        for at, pair in enumerate(zip(found, expected, strict=True)):
            ours, theirs = (torch.view_as_real(leaf) if leaf.is_complex() else leaf for leaf in pair)
            assert torch.equal(ours.isnan(), theirs.isnan())
            assert_close(ours.double().nan_to_num(), theirs.double().nan_to_num(), f"output {at}", tolerance, 0.1)
