"""Long runs whose memory must stay level. As a program: `soak.py calls 100000` or `soak.py cells 1000`."""

import ctypes
import gc
import itertools
import mmap
import random
import sys
import weakref
from pathlib import Path

import torch
from cells import Elman
from oracle import compare, random_flags
from torch import nn

import anyrnn

READINGS = 10


def resident_megabytes():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def calls(choose):
    """Each yield follows one call, of another size than the last."""
    cell = nn.LSTMCell(7, 19)
    trained, served = anyrnn.Stateful(cell, history=3), anyrnn.Stateful(anyrnn.freeze(cell))
    for number in itertools.count():
        steps, rows = choose.randint(1, 40), choose.randint(1, 30)
        x, flags = torch.randn(steps, rows, 7), random_flags(steps, rows)
        keys = [str(number + key) for key in choose.sample(range(60), rows)]
        if number % 1000 == 0:
            compare(cell, x, **flags)
        if number % 4 == 0:
            anyrnn.scan(cell, x, reverse=choose.random() < 0.5, **flags)[0].sum().backward()
        elif number % 4 == 1:
            anyrnn.scan(cell, x, lengths=flags["lengths"])  # a graph that is dropped without a backward
        elif number % 4 == 2:
            trained(x, keys=keys, starts=flags["starts"]).sum().backward()
        else:
            served.step(x[0], keys=list(map(int, keys)))
        trained.forget([str(number)])
        served.forget([number])
        yield


def cells(choose):
    """Each yield follows the death of a cell that needed kernels of its own. Every other one had its own class too."""
    for number in itertools.count():
        cell = (type("Passing", (Elman,), {}) if number % 2 else Elman)(choose.randint(1, 20), choose.randint(1, 40))
        cell.shape = lambda z, gain=1 + number / 4096: z * gain
        x = torch.randn(3, 2, cell.from_x.in_features)
        compare(cell, x, floor=0.1)
        if number % 4 == 0:
            rnn = anyrnn.Stateful(anyrnn.freeze(cell))
            for _ in range(4):
                rnn.step(x[0])
            del rnn
        weight = weakref.ref(cell.from_h.weight)
        del cell
        if number % 10 == 0:
            gc.collect()
            assert weight() is None, "a dead cell's weights were kept"
        yield


def soak(work, count):
    """The resident memory, in MB, after each tenth of the run."""
    torch.manual_seed(0)
    turns, readings = work(random.Random(0)), []
    for _ in range(READINGS):
        for _ in range(count // READINGS):
            next(turns)
        readings.append(resident_megabytes())
    return readings


if __name__ == "__main__":
    print(*(f"{reading:.1f}" for reading in soak({"calls": calls, "cells": cells}[sys.argv[1]], int(sys.argv[2]))))
