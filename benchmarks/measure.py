"""The method that all benchmarks share: compare results, warm up, take turns, report ratios."""

import math
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class Ratio:
    median: float
    low: float  # the quartiles
    high: float

    def __str__(self):
        return f"{self.median:.2f}x ({self.low:.2f}-{self.high:.2f})"


def worst_error(found, exact):
    pairs = zip(found, exact, strict=True)
    return max(float(((a - b).norm() / b.norm().clamp(min=1e-20)).detach().nan_to_num(math.inf)) for a, b in pairs)


def require_same(name, found, exact, rounding):
    """`rounding` is the error of a plain float32 loop, which a chaotic cell makes far larger than 1e-5."""
    if (error := worst_error(found, exact)) > max(1e-5, 10 * rounding):
        raise SystemExit(f"{name} differs from the float64 loop by {error:.1e} relative")


def take_turns(contenders, seconds, least_rounds=7):
    """The time of each contender in each round.

    A turn begins with 20 ms of untimed calls, in which the threads of the contender before it go to sleep.
    """
    times = {name: [] for name in contenders}
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < least_rounds or time.perf_counter() < deadline:
        for name, run in contenders.items():
            settle = time.perf_counter() + 0.02
            run()
            while time.perf_counter() < settle:
                run()
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
        rounds += 1
    return times


def ratio(slower, faster):
    low, median, high = statistics.quantiles([a / b for a, b in zip(slower, faster)], n=4)
    return Ratio(median, low, high)


def geometric_mean(values):
    return math.exp(statistics.fmean(map(math.log, values)))


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_during(run):
    """The most resident memory above the level before the call."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status_bytes("VmRSS")
    run()
    return status_bytes("VmHWM") - before


def matmul_rate():
    """FLOP/s of a 2048^3 product: the most that this machine gives."""
    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / statistics.median(take_turns({"mm": lambda: matrix @ matrix}, 0, 5)["mm"])
