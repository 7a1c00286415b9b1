"""Code for other processors: run where this one can, and otherwise compiled."""

import functools
import platform
import re
import struct

import pytest
import torch
from cells import Elman, LayerNormLSTM
from expressions import EXPRESSIONS
from llvmlite import binding as llvm
from oracle import assert_close, compare, random_flags
from processors import FOREIGN, X86

import anyrnn
from anyrnn._codegen.cpu import jit, keymap, matmul, runner, stretch, target
from anyrnn._codegen.cpu.target import Target
from anyrnn._trace import cache as trace_cache


def mixed(z):
    return sum(EXPRESSIONS[name](z) for name in ("trigonometry", "rounding", "integers", "softmax", "gathers")) / 5


def around_an_op_of_torchs(z):
    return (z.sin() * z + 1).logcumsumexp(1).cos() * z.sigmoid()


def use_every_kind_of_code():
    cell, x = LayerNormLSTM(7, 33), torch.randn(5, 7, 7)
    y, _ = compare(cell, x)
    compare(cell, x, **random_flags(5, 7))
    rnn = anyrnn.Stateful(anyrnn.freeze(cell))
    assert_close(torch.stack([rnn.step(step, keys=range(7)) for step in x]), y)
    compare(Elman(7, 19, mixed), x[:2])
    compare(Elman(7, 19, around_an_op_of_torchs), x, backend="auto")


def generate_for(chosen, monkeypatch):
    for module in (runner, stretch, keymap):
        monkeypatch.setattr(module, "host", lambda: chosen)
    monkeypatch.setattr(trace_cache, "traces", trace_cache.TraceCache())
    monkeypatch.setattr(keymap, "_routines", functools.cache(keymap._routines.__wrapped__))


def undefined_symbols(code):
    """Of a 64-bit ELF object."""
    (table,), (count,) = struct.unpack_from("<Q", code, 0x28), struct.unpack_from("<H", code, 0x3C)
    sections = [struct.unpack_from("<IIQQQQI", code, table + 64 * number) for number in range(count)]
    *_, start, size, strings = next(section for section in sections if section[1] == 2)
    symbols = struct.iter_unpack("<IBBHQQ", code[start + 24 : start + size])
    return {
        code[sections[strings][4] + name :].split(b"\0")[0].decode() for name, _, _, home, *_ in symbols if not home
    }


def require_provided_symbols(module, code):
    """LLVM would end the process on any other."""
    declared = {function.name for function in module.functions if function.is_declaration}
    assert undefined_symbols(code) <= {*declared, *jit._IMPLICIT}


@pytest.mark.parametrize("name", FOREIGN)
def test_code_runs_at_a_processors_width_and_compiles_for_it(name, monkeypatch):
    (foreign, product), modules, load = FOREIGN[name], [], jit.load
    monkeypatch.setattr(jit, "load", lambda module, chosen: modules.append(module) or load(module, chosen))
    generate_for(target.host()._replace(lanes=foreign.lanes, registers=foreign.registers), monkeypatch)
    use_every_kind_of_code()
    assert {"run", "step", "stretch", "probe"} <= {function.name for module in modules for function in module.functions}
    for module in [module for module in modules if f"{matmul.PRODUCT}_1" not in module.globals]:
        require_provided_symbols(module, jit.compile_object(str(module), foreign))
    library = llvm.parse_assembly(str(matmul.emit_library(foreign)))
    assert re.search(product, jit._machine(foreign).emit_assembly(library))


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it runs x86-64 code")
def test_code_for_the_first_x86_64_runs(monkeypatch):
    """SSE2 has no fused multiply and no rounding, so LLVM calls the C library."""
    generate_for(Target(X86, "x86-64", "", 4, 16), monkeypatch)
    compare(Elman(7, 19, mixed), torch.randn(3, 7, 7), **random_flags(3, 7))


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        (X86, ["avx", "avx512f"], (16, 32)),
        (X86, ["avx"], (8, 16)),
        (X86, ["sse2"], (4, 16)),
        ("aarch64-unknown-linux-gnu", ["neon"], (4, 32)),
        ("arm64-apple-darwin", None, (4, 32)),
    ],
)
def test_the_width_follows_the_processor(triple, features, expected, monkeypatch):
    def listed():
        if features is None:
            raise RuntimeError("failed to get host cpu features.")
        return llvm.FeatureMap(dict.fromkeys(features, True))

    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_features", listed)
    assert target.host.__wrapped__()[3:] == expected
