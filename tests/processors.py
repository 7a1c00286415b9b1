"""Processors that this one is not."""

from anyrnn._codegen.cpu.target import Target

X86 = "x86_64-unknown-linux-gnu"
# With what its products must be made of.
FOREIGN = {
    "AVX-512": (Target(X86, "skylake-avx512", "", 16, 32), r"vfmadd\w+ps\s.*%zmm"),
    "NEON": (Target("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32), r"fmla\s+v\d+\.4s"),
}
