"""The GPU kernels compile to machine code, which needs no GPU. Set CELLS in the environment for more."""

import json
import os

import pytest
from oracle import python

SOURCE = """
    import json, os, random, torch
    from torch import nn
    from cells import LayerNormLSTM
    from family_cells import FAMILIES
    from gpu_resources import compiling_for, computing_in, train, usage
    from anyrnn._compiler.ops import FUNCTIONS

    class Everything(nn.Module):
        def forward(self, x, state):
            h, count = state
            z = x + h
            for name in (*FUNCTIONS, "floor", "ceil", "round", "trunc", "abs", "neg"):
                two = name in ("pow", "fmod", "hypot", "copysign", "atan2")
                z = getattr(torch, name)(*[z.detach(), x][: 1 + two])
            grid = (x * z).view(-1, 3, 4)
            z = grid.softmax(1).cumsum(2).flatten(1) + grid.amin(2).cumprod(1).detach().repeat(1, 4)
            z = z.gather(1, (count // 3 % 12).expand(-1, 12)) * (z > 0).any(1, True) + z.argmax(1, True)
            return z.clamp(-1, float("inf")), count.abs() + 1

    report = {{}}

    def note(name, precision, cell, x, **options):
        with compiling_for({architecture}) as found, computing_in(precision) as dtype:
            train(cell.to(dtype), x.to(dtype) if x.is_floating_point() else x, **options)
            first = len(found)
            if not options:
                for steps, rows in ((1, 1), (16, 33)):
                    x = torch.randn(rows, steps, x.shape[2] + 1, dtype=dtype)[..., 1:]
                    train(cell, x, lengths=[steps] * rows, starts=torch.ones(rows, steps), batch_first=True)
        ptx = "".join(kernel.asm["ptx"] for kernel in found.values())
        report[name] = dict(zip(("registers", "spilled", "shared"), map(max, zip(*map(usage, found.values())))))
        report[name].update(recompiled=len(found) - first, tensor_cores="mma" in ptx, flushes="div.rn.ftz" in ptx)

    for precision, width in {designs}:
        note(f"{{precision}} {{width}}", precision, LayerNormLSTM(width, width), torch.randn(2, 3, width))
    state = torch.zeros(2, 12), torch.zeros(2, 1, dtype=torch.long)
    note("everything", "float32", Everything(), torch.randn(2, 2, 12), state=state)
    for name in set(FAMILIES) - {{"conv-lstm", "graph"}} if "CELLS" in os.environ else ():
        family = FAMILIES[name](24, 3, 64)
        note(name, "tf32", family.cell, family.x, context=family.context)
    print(json.dumps(report))
"""


@pytest.mark.parametrize(
    ("architecture", "designs"),
    [(80, [("float32", 64), ("float16", 100)]), (90, [("tf32", 256), ("bfloat16", 64), ("float32", 768)])],
)
@pytest.mark.sampled
def test_kernels_compile_once_and_fit(architecture, designs, tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    source = SOURCE.format(architecture=architecture, designs=designs)
    report = json.loads(python(source, env | {"TRITON_CACHE_DIR": str(tmp_path)}, timeout=900))
    for name, found in report.items():
        # The least shared memory that a program may have on any GPU since sm_80.
        assert found["shared"] <= 99 << 10 and not found["recompiled"] and not found["flushes"], name
    for precision, width in designs:
        found = report[f"{precision} {width}"]
        assert found["spilled"] <= 64 and found["tensor_cores"] == (precision != "float32"), found
