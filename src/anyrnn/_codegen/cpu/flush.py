"""Has a thread round subnormal results to zero for a while. Subnormal arguments still count as they are."""

import contextlib
from collections.abc import Iterator
from typing import Any

from anyrnn._codegen.cpu.code import I32, POINTER, VOID, Code
from anyrnn._codegen.cpu.target import Target

BEGIN, END = "anyrnn_begin_flushing", "anyrnn_end_flushing"

_FLUSH_TO_ZERO = 1 << 15  # in x86's MXCSR


@contextlib.contextmanager
def flushing(code: Code) -> Iterator[None]:
    """The threads are torch's, so each gets its own mode back."""
    saved = code.reserve(I32)
    code.call(BEGIN, VOID, saved)
    yield
    code.call(END, VOID, saved)


def emit_routines(module: Any, target: Target) -> None:
    """They do nothing on Arm, whose mode would take subnormal arguments for zeros too."""
    begin, end = (Code(module, name, [POINTER]) for name in (BEGIN, END))
    if target.triple.startswith("x86"):
        (saved,), changed = begin.parameters, begin.reserve(I32)
        begin.call("llvm.x86.sse.stmxcsr", VOID, saved)
        changed.store(saved.load(I32) | _FLUSH_TO_ZERO)
        begin.call("llvm.x86.sse.ldmxcsr", VOID, changed)
        end.call("llvm.x86.sse.ldmxcsr", VOID, *end.parameters)
    begin.finish()
    end.finish()
