"""Turns a kernel's text into something to launch. Triton keeps the machine code in its own cache."""

import contextlib
import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from anyrnn._codegen.triton import interpreter
from anyrnn._codegen.triton.frames import NUMBERS, Kernel
from anyrnn._core.errors import logger

OLDEST = (3, 6)
OLDEST_CARD = (8, 0)
MAX_LOADED = 512
# Backward computes cheap values again and may compare them with stored ones, so both must round alike.
# NVIDIA's math library would take subnormal numbers for zeros, which torch does not.
OPTIONS = {"enable_fp_fusion": False, "num_stages": 3} | ({} if torch.version.hip else {"enable_reflect_ftz": False})

_NARROW = "def narrow(x, dtype: tl.constexpr):\n    return x.to(dtype)\n"


def why_not(device: torch.device) -> str | None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST:
        return f"GPU kernels need Triton {OLDEST[0]}.{OLDEST[1]} or later, and this is {triton.__version__}"
    if interpreter.is_on():
        return None
    if device.type == "cuda":
        if not torch.version.hip and (card := torch.cuda.get_device_capability(device)) < OLDEST_CARD:
            return f"Triton needs compute capability 8.0 or later, and this card has {card[0]}.{card[1]}"
        return None
    return (
        f"its tensors are on {device}, and GPU kernels take them only on CUDA, or under Triton's interpreter, "
        "for which TRITON_INTERPRET=1 must be set before triton is imported"
    )


def _define(text: str, names: dict[str, Any], **options: Any) -> Any:
    """Triton reads a function's source, so the text is filed where `inspect` finds it."""
    filename = f"<anyrnn kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    namespace = {"__name__": __name__, "tl": tl, **names}
    exec(compile(text, filename, "exec"), namespace)
    return triton.jit(namespace[text[len("def ") : text.index("(")]], **options)


@functools.lru_cache(MAX_LOADED)
def load(text: str) -> Any:
    """Sizes are not specialised on, so that a new T or B compiles nothing."""
    logger.info("GPU kernel %s: handed to Triton to compile", text[len("def ") : text.index("(")])
    if interpreter.is_on():
        return _define(text, interpreter.NAMES)
    names = {"math": libdevice, "dot": tl.dot, "turns": tl.range, "narrow": _define(_NARROW, {})}
    return _define(text, names, do_not_specialize=NUMBERS)


def launch(kernel: Kernel, count: int, arguments: Sequence[Any], device: torch.device) -> None:
    """On so many rows or tokens, in the device's current stream."""
    if not count:
        return
    run = load(kernel.text)[(-(-count // kernel.tiling.rows),)]
    context: contextlib.AbstractContextManager[Any]
    context = interpreter.running() if interpreter.is_on() else torch.cuda.device(device)
    with context:
        run(*arguments, num_warps=kernel.tiling.warps, **OPTIONS)
