"""When a later torch drops a private name, results stay right."""

import os
import re
from pathlib import Path

import pytest
from oracle import python

from anyrnn import _torch

NAMES = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', Path(_torch.__file__).read_text())))

# Each name is hidden while anyrnn looks for it, in a process of its own. Torch itself goes on using its own.
PROGRAM = """
    import functools, importlib, os, sys, traceback, warnings, torch
    import llvmlite.binding, torch._dynamo  # once, and not in each process
    from torch import nn
    torch.set_num_threads(1)

    class Counting(nn.GRUCell):
        def __init__(self):
            super().__init__(3, 5)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, h):
            self.calls += 1
            return super().forward(x, h)

    def run(path):
        module, _, name = path.partition(":")
        real = functools.reduce

        def reduce(function, parts, *start):
            if function is getattr and parts == name.split(".") and start[0].__name__ == module:
                raise AttributeError(name)
            return real(function, parts, *start)

        functools.reduce = reduce
        import anyrnn
        from anyrnn import _torch
        functools.reduce = real
        warnings.simplefilter("ignore")
        cell, x, lengths = Counting(), torch.randn(4, 2, 3), torch.tensor([4, 3])
        for backend in ("reference", "auto"):
            cell.calls.zero_()
            y, h = anyrnn.scan(cell, x, lengths=lengths, backend=backend)
            assert cell.calls == 4
            assert torch.allclose(y[1], cell(x[1], cell(x[0], None)), atol=1e-6) and not y[3, 1].any()
            y.sum().backward()
            assert torch.allclose(anyrnn.Stateful(cell, backend=backend).step(x[0]), y[0], atol=1e-6)
        if _torch.missing:
            assert path.replace(":", ".") in anyrnn.explain(nn.GRUCell(3, 5), x).reason

    for path in {names!r}:
        if not os.fork():
            try:
                run(path)
            except BaseException:
                print(path, traceback.format_exc(), flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks for each name")
def test_the_reference_loop_needs_none():
    assert len(NAMES) > 40
    assert python(PROGRAM.format(names=NAMES), timeout=400) == ""
