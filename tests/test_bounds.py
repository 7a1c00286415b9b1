"""No generated code reads or writes outside a buffer. Set LONG=1 for more sizes, every vector width and every op."""

import ast
import os
import signal
import sys

import pytest
from oracle import python


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and protects pages")
def test_generated_code_stays_inside_its_buffers():
    program = f"""
        import bounds
        fence = bounds.main({24 if os.environ.get("LONG") else 1})
        print(bounds.end_with_too_little(fence))
    """
    launches, endings = map(ast.literal_eval, python(program, timeout=7200).splitlines())
    assert launches.keys() == {"prepare", "run", "gather", "step", "stretch", "probe", "remove"}
    assert endings == [0] + [-signal.SIGSEGV] * 4
