"""Runs the code for Arm NEON under QEMU, and compares its results with the float64 loop. `make test-arm` starts it.

Python stays on this processor. The guard pages know all memory that a launch may touch, so that goes to a small Arm
program, which is linked with the kernel, and comes back.
"""

import ctypes
import functools
import random
import subprocess
import tempfile
from pathlib import Path

import bounds
import guard_pages
import numpy as np
import torch
from expressions import EXPRESSIONS
from processors import FOREIGN

from anyrnn._codegen.cpu import jit, keymap, matmul, plan, runner, stretch, threads
from anyrnn._codegen.cpu.schedule import round_up
from anyrnn._codegen.cpu.target import host

NEON = FOREIGN["NEON"][0]
BASE, ARGUMENTS = 1 << 32, 9
# Reads an image of memory that begins with the arguments, calls the kernel, and writes the image back.
MAIN = f"""
#include <sys/mman.h>
#include <unistd.h>
void KERNEL();
int main(void) {{
    long *a = mmap((void *){BASE}, 1 << 28, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    long size = 0, count;
    while ((count = read(0, (char *)a + size, 1 << 16)) > 0) size += count;
    KERNEL({", ".join(f"a[{position}]" for position in range(ARGUMENTS))});
    return write(1, a, size) != size;
}}
"""


class Emulator:
    def __init__(self, folder):
        self.folder, self.functions, self.spans = folder, {}, []
        (folder / "main.c").write_text(MAIN)
        (folder / "library.o").write_bytes(jit.compile_object(str(matmul.emit_library(NEON)), NEON))
        self.compile, self.link = functools.cache(self.compile), functools.cache(self.link)

    def compile(self, module):
        (path := self.folder / f"{id(module)}.o").write_bytes(jit.compile_object(str(module), NEON))
        return path

    def link(self, module, name):
        code = self.compile(module)
        program = code.with_suffix(f".{name}")
        command = ["aarch64-linux-gnu-gcc", "-static", "-w", f"-DKERNEL={name}", "main.c", code, "library.o", "-lm"]
        subprocess.run([*command, "-o", program], cwd=self.folder, check=True)
        return program

    def call(self, address, *arguments, job=None):
        places, end = {}, 8 * ARGUMENTS
        for start, size in self.spans:
            places[start], end = end, round_up(end + size + 1, 8)
        image = np.zeros(end, np.uint8)
        for start, size in self.spans:
            image[places[start] :][:size] = np.frombuffer(ctypes.string_at(start, size), np.uint8)
        words = image.view(np.int64)
        words[: len(arguments)] = arguments
        in_job = range(places[job] // 8, (places[job] + dict(self.spans)[job]) // 8) if job else ()
        for position in (*range(ARGUMENTS), *in_job):
            if words[position] in places:
                words[position] = BASE + places[words[position]]
        program = self.link(*self.functions[address])
        after = subprocess.run(
            ["qemu-aarch64", program], input=image.tobytes(), stdout=subprocess.PIPE, check=True
        ).stdout
        for start, size in self.spans:
            ctypes.memmove(start, after[places[start] : places[start] + size], size)


def install(emulator):
    load, like_neon = jit.load, host()._replace(lanes=NEON.lanes, registers=NEON.registers)
    runner.host = stretch.host = lambda: like_neon

    def remembering(module, target):
        code = load(module, target)
        emulator.functions.update({address: (module, name) for name, address in code.addresses.items()})
        return code

    jit.load = remembering
    threads.Task.__call__ = lambda task, workers, job, *_: emulator.call(task._address, 0, workers, job, job=job)
    routines = keymap._routines()
    for name, address in routines["kept alive"].addresses.items():
        routines[name] = functools.partial(emulator.call, address)
    fence = guard_pages.install()
    on_copies = fence.on_copies

    def noting(call, spans):
        emulator.spans = [(fence.guarded(*span), span[1]) for span in spans]
        on_copies(call, spans)

    fence.on_copies = noting
    return fence


def main():
    runner.WORK_PER_WORKER, plan.MIN_WAKINGS_SAVED = 1, 0
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        fence = install(Emulator(Path(folder)))
        kinds = (bounds.scans, bounds.events, bounds.stretches, bounds.expressions)
        for cases in [
            *(kind(random.Random(seed)) for seed in range(3) for kind in kinds),
            *map(bounds.ops, EXPRESSIONS),
        ]:
            for case in cases:
                case()
            fence.release()
    print("Right on emulated Arm. Launches:", dict(fence.launches))


if __name__ == "__main__":
    main()
