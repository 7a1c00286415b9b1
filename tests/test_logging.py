"""`ANYRNN_LOG=1` says what is traced and compiled, and which way each call runs."""

import os
import re

from oracle import python

PROGRAM = """
    import sys, torch, anyrnn
    sys.stderr = sys.stdout
    cell, x = torch.nn.GRUCell(3, 5), torch.randn(4, 2, 3)
    for backend in ("auto", "auto", "reference"):
        anyrnn.scan(cell, x, backend=backend)
    anyrnn.scan(cell.double(), x.double())
"""


def test_each_trace_compile_and_route_with_its_reason():
    printed = python(PROGRAM, os.environ | {"ANYRNN_LOG": "1"})
    assert (
        re.findall(r"anyrnn: trace of GRUCell, because (.*): \d", printed)
        == ["no step with these ops has been seen"] * 2
    )
    assert re.search(r"anyrnn: CPU code \w+: (compiled|read from the cache) in \d", printed)
    routes = re.findall(r"anyrnn: route of GRUCell, 4 steps of 2 rows: (.*)", printed)
    assert routes[:3] == ["fused", "fused", 'reference, because backend="reference" was asked for']
    assert routes[3].startswith("staged, because it computes in float64")


def test_it_is_silent_otherwise():
    assert python(PROGRAM, os.environ | {"ANYRNN_LOG": "0"}) == ""
