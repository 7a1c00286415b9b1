"""How to build an exported cell, with a `main` of your own, for this machine, for WebAssembly and for a Cortex-M4."""

import shutil
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent / "c"
STRICT = ["-std=c99", "-O2", "-Wall", "-Wextra", "-pedantic", "-Werror"]


class Target(NamedTuple):
    build: list  # to be followed by the sources
    start: list  # to be followed by the program
    packages: str  # in Debian

    def require(self):
        if missing := [command[0] for command in (self.build, self.start) if command and not shutil.which(command[0])]:
            raise SystemExit(f"{' and '.join(missing)} not found; in Debian: apt install {self.packages}")


TARGETS = {
    "native": Target(["cc", *STRICT, "-march=native"], [], "gcc"),
    "wasm": Target(
        ["clang", *STRICT, "--target=wasm32-wasi", "-msimd128"],
        ["node", "--no-warnings", HERE / "run_wasi.mjs"],
        "clang lld wasi-libc libclang-rt-dev-wasm32 nodejs",
    ),
    "cortex-m4": Target(
        [
            *("arm-none-eabi-gcc", *STRICT, "-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
            *("--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", HERE / "cortex_m4.c"),
        ],
        [
            *("qemu-system-arm", "-machine", "mps2-an386", "-display", "none", "-monitor", "none", "-serial", "none"),
            *("-semihosting", "-kernel"),
        ],
        "gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm",
    ),
}
