"""Random wrong arguments and damaged state: a right result or a clear error. Set LONG=1 for many more."""

import copy
import faulthandler
import json
import os
import random
import re
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from cells import Elman, Nested, sequence
from oracle import assert_close, each, row_by_row, tensors
from torch import nn

import anyrnn
from anyrnn._state import file as state_file

SCALE = 25 if os.environ.get("LONG") else 1
PACKAGE = str(Path(anyrnn.__file__).parent)
T, B = 4, 3
UNSUPPORTED = "not implemented for '|meta tensor; no data"  # torch's own words for a dtype or device
ALSO_CALLED = {"cells": "cell"}


@pytest.fixture(autouse=True)
def _a_hang_ends_the_run():
    faulthandler.dump_traceback_later(600 * SCALE, exit=True, file=sys.__stderr__)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
    faulthandler.cancel_dump_traceback_later()


def circular():
    (items := []).append(items)
    return items


ODD = [
    *(None, True, False, 0, 1, -1, 3, 2**31, 2**63, 10**400, -(10**400), 0.5, 1e300, float("nan"), float("inf"), 1j),
    *("", "a", "1", "\0", "9" * 400, b"\xff", (), [], {}, set(), [None], [[]], {1: 2}, range(3), ..., slice(2), int),
    *(np.int8(2), np.float16(1), np.True_, np.datetime64(1, "s"), np.zeros(()), np.zeros(B, "i4,i4"), Path("a")),
    *(torch.tensor(1), torch.zeros(0), torch.Size([3]), torch.float32, nn.Identity(), object(), circular()),
]
DTYPES = "bool uint8 int8 int32 int64 uint64 float16 bfloat16 float32 float64 complex64 float8_e5m2".split()  # noqa: SIM905


def in_turn(choose, tensor):
    """The same values in other memory."""
    order = choose.sample(range(tensor.dim()), tensor.dim())
    spaced = torch.empty_permuted([2 * size + 1 for size in tensor.shape], order, dtype=tensor.dtype)
    return spaced[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def poked(choose, tensor):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    tensor.view(-1)[choose.randrange(tensor.numel())] = choose.choice([-1, 0, 1, 2, 5, 127, 2**62, -(2**63)])
    return tensor


CHANGES = [
    *[in_turn, poked] * 3,
    *[lambda choose, t: t.to(getattr(torch, choose.choice(DTYPES)))] * 3,
    lambda choose, t: t.narrow(choose.randrange(t.dim()), 0, choose.randrange(3)),
    lambda choose, t: t.unsqueeze(choose.randint(0, t.dim())),
    lambda choose, t: t.select(choose.randrange(t.dim()), 0),
    lambda choose, t: t.narrow(choose.randrange(t.dim()), 0, 1).expand_as(t),
    lambda choose, t: t.transpose(0, -1),
    lambda choose, t: torch.cat([t, t], choose.randrange(t.dim())),
    lambda choose, t: torch.complex(t, t).conj().imag,  # negated lazily
    lambda choose, t: choose.choice([t.to("meta"), t.to_sparse(), torch.nested.as_nested_tensor([t, t])]),
    lambda choose, t: torch.inference_mode()(t.clone)(),
    lambda choose, t: nn.Parameter(t),
    lambda choose, t: t.tolist(),
    lambda choose, t: t.numpy()[::-1],
    lambda choose, t: t.numpy().astype(choose.choice([">i4", ">f8", object, str])),
    lambda choose, t: choose.choice([(t,), [t, t], {"a": t}, list(t)]),
]


def changed(choose, value):
    """Something near `value`, or something odd."""
    if isinstance(value, (dict, list, tuple)) and value and choose.random() < 0.8:
        items = dict(value) if isinstance(value, dict) else dict(enumerate(value))
        key = choose.choice(list(items))
        if choose.random() < 0.15:
            del items[key]
        else:
            items[key] = changed(choose, items[key])
        return items if isinstance(value, dict) else list(items.values())
    while isinstance(value, torch.Tensor) and choose.random() < 0.85:
        try:
            return choose.choice(CHANGES)(choose, value)
        except (RuntimeError, TypeError, ValueError, IndexError):  # that change does not suit this tensor
            continue
    return choose.choice(ODD)


def near(choose, arguments):
    names = choose.sample(list(arguments), min(choose.choice([1, 1, 2]), len(arguments)))
    return arguments | {name: changed(choose, arguments[name]) for name in names}, names


class Trials:
    """Collects the unclear errors, so that one run shows them all."""

    def __init__(self):
        self.faults, self.refused, self.accepted = {}, 0, 0

    def attempt(self, function, arguments, names, allowed=(TypeError, ValueError)):
        """The result in a list, or None after an error. A clear one is anyrnn's own, and names an argument."""
        try:
            result = function(**arguments)
        except Exception as error:
            self.refused += 1
            where = traceback.extract_tb(error.__traceback__)[-1]
            own = where.filename.startswith(PACKAGE) and where.line.startswith("raise")
            named = re.search("|".join(rf"\b{ALSO_CALLED.get(name, name)}" for name in arguments), str(error))
            # What the cell raises passes through, and a layer raises what torch's would.
            the_cells = where.name == "forward" and not where.filename.startswith(PACKAGE)
            as_torchs = function is _layer and (own or where.filename.endswith("rnn.py"))
            unsupported = isinstance(error, NotImplementedError) and re.search(UNSUPPORTED, str(error))
            if not (the_cells or as_torchs or unsupported or (own and named and isinstance(error, allowed))):
                shown = {name: repr(arguments[name])[:100] for name in names}
                self.faults.setdefault((where.filename, where.lineno), f"{error!r:.200} from {shown}")
            return None
        self.accepted += 1
        return [result]

    def conclude(self):
        print(f"{self.accepted} accepted, {self.refused} refused")
        if self.faults:
            pytest.fail("\n".join(f"{file}:{line}: {fault}" for (file, line), fault in self.faults.items()))
        assert self.accepted > 0 < self.refused


def flags():
    return {"lengths": torch.tensor([4, 0, 2]), "mask": torch.rand(T, B) < 0.8, "starts": torch.rand(T, B) < 0.3}


class Steered(Elman):
    def forward(self, x, h, context=None):
        return super().forward(x, h if context is None else h * context)


def expected_of(
    cell, x, state=None, *, batch_first=False, context=None, reverse=False, memory=None, backend=None, **rest
):
    """From the float64 loop, on arguments that scan has accepted."""

    def plain(value):
        return None if value is None else torch.tensor(np.array(value.tolist() if hasattr(value, "tolist") else value))

    x, options = x.detach().double(), {name: plain(value) for name, value in rest.items()}
    if batch_first:
        x = x.transpose(0, 1)
        options = {name: value if value is None or name == "lengths" else value.T for name, value in options.items()}
    wide = copy.deepcopy(cell).double()
    initial = wide.initial_state(x.shape[1])
    state, context = each(lambda leaf: leaf.detach().double(), (state, context))
    y, final = row_by_row(
        wide, x, initial if state is None else state, initial, context=context, reverse=reverse, **options
    )
    return y.transpose(0, 1) if batch_first else y, final, wide


def test_scan():
    choose, trials, cell = random.Random(0), Trials(), Steered(3, 5)
    for _ in range(200 * SCALE):
        good = {"x": torch.randn(T, B, 3), "state": torch.randn(B, 5), "context": torch.randn(B, 5), **flags()}
        good |= {"detach": torch.rand(T, B) < 0.3, "reverse": True, "batch_first": False}
        arguments, names = near(choose, good | {"memory": None, "backend": "auto", "cell": cell})
        if result := trials.attempt(anyrnn.scan, arguments, names):
            *expected, wide = expected_of(**arguments)
            upstream = torch.randn(result[0][0].shape)
            found = [*result[0], *torch.autograd.grad(result[0][0], cell.parameters(), upstream)]
            expected += torch.autograd.grad(expected[0], wide.parameters(), upstream.double())
            for pair in zip(found, expected, strict=True):
                if all(
                    leaf.double().abs().max() < 100
                    for leaf in tensors([arguments[name] for name in ("x", "state", "context")])
                ):
                    assert_close(*pair, str(names), tolerance=1e-4, floor=0.1)
    trials.conclude()


@pytest.mark.parametrize("frozen", [False, True])
def test_stateful(frozen, tmp_path, monkeypatch):
    """The kernels and the reference loop take the same calls, and one that is refused changes nothing."""
    monkeypatch.chdir(tmp_path)
    choose, trials, cell = random.Random(1), Trials(), nn.GRUCell(3, 5)
    rnn = anyrnn.Stateful(anyrnn.freeze(cell) if frozen else cell, history=0 if frozen else 2)
    loop = anyrnn.Stateful(cell, backend="reference")
    for _ in range(100 * SCALE):
        keys = torch.tensor(choose.sample(range(6), B))
        method, good = choose.choice(
            [
                ("forward", {"x": torch.randn(T, B, 3), "keys": keys, "context": None, **flags()}),
                *[("step", {"x": torch.randn(B, 3), "keys": keys, "starts": keys > 4, "update": True})] * 2,
                ("step", {"x": torch.randn(B, 3), "keys": keys}),
                ("set_state", {"keys": keys, "state": torch.randn(B, 5)}),
                (choose.choice(["state", "detach", "forget"]), {"keys": keys}),
                ("forget_idle", {"seconds": 1e6}),
            ]
        )
        for of in (rnn, loop):
            of.clear()
            for _ in range(3 if frozen else 1):
                of.step(torch.ones(B, 3), keys=keys if frozen else [0, 1, 2])
        arguments, names = near(choose, good)
        before = rnn.snapshot()["tensors"]
        if not (result := trials.attempt(getattr(rnn, method), arguments, names)):
            assert all(map(torch.equal, before.values(), rnn.snapshot()["tensors"].values()))
        elif method != "forget_idle":
            expected = tensors([getattr(loop, method)(**arguments), loop.state()])
            for pair in zip(tensors([result, rnn.state()]), expected, strict=True):
                assert_close(*pair, f"{method} {names}", tolerance=1e-4)
    trials.conclude()


def _fold(cell, x, keys, starts, events, **options):
    result = anyrnn.fold(cell, [{"x": x, "keys": keys, "starts": starts}] * 2 if events is _fold else events, **options)
    if result.state.requires_grad:
        result.state.sum().backward()
    rnn = anyrnn.Stateful(cell, backend="reference")
    for _ in range(2):
        rnn.step(x if options["encode"] is None else options["encode"](x), keys=keys, starts=starts)
    assert_close(result.state, rnn.state(result.keys), tolerance=1e-4)


def _to_dense(keys, values, shape):
    volume = anyrnn.to_dense(keys, values, shape)
    for leaf, rows in zip(tensors(volume), tensors(values)):
        for key, row in zip(keys, rows) if rows.is_cpu else ():
            assert leaf[tuple(int(number) for number in (key if np.ndim(key) else [key]))].tolist() == row.tolist()


def _lanes(**arguments):
    lanes = anyrnn.data.Lanes(**arguments)
    steps = sum(int(lanes[index].mask.sum()) for index in range(len(lanes)))
    lengths = arguments["lengths"]
    assert lengths is None or steps == sum(map(int, lengths))


def _layer(input, hx, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layer = anyrnn.nn.GRU(3, 5)
    y, _ = layer(input, hx, **options)
    assert y.shape[-1] == 5


GRU = nn.GRUCell(3, 5)
ENTRIES = {
    "Stateful": lambda: (
        anyrnn.Stateful,
        {"cell": GRU, "history": 2, "batch_first": True, "memory": 9, "backend": "auto"},
    ),
    "fold": lambda: (
        _fold,
        {"cell": GRU, "events": _fold, "x": torch.randn(5, 3), "keys": torch.randint(3, (5, 2))}
        | {"starts": torch.rand(5) < 0.3, "encode": None, "backend": "auto"},
    ),
    "to_dense": lambda: (
        _to_dense,
        {"keys": torch.tensor([[0, 1], [2, 2]]), "values": torch.randn(2, 3), "shape": (3, 4)},
    ),
    "Lanes": lambda: (
        _lanes,
        {"sequences": [torch.randn(5, 2), torch.randn(3, 2)], "batch_size": 2, "chunk_length": 3}
        | {"lengths": torch.tensor([5, 3]), "split": False, "shuffle": True, "seed": 0},
    ),
    "layer": lambda: (_layer, {"input": torch.randn(T, B, 3), "hx": torch.randn(1, B, 5), **flags()}),
    "Recurrent": lambda: (
        anyrnn.nn.Recurrent,
        {"cells": [GRU], "reverse_cells": [GRU], "dropout": 0.0, "batch_first": True},
    ),
    "freeze": lambda: (anyrnn.freeze, {"cell": GRU}),
    "convert": lambda: (anyrnn.convert, {"model": GRU}),
}


@pytest.mark.parametrize("name", ENTRIES)
def test_other_entries(name):
    choose, trials = random.Random(2), Trials()
    trials.attempt(*ENTRIES[name](), [])
    for _ in range(80 * SCALE):
        function, good = ENTRIES[name]()
        trials.attempt(function, *near(choose, good))
    trials.conclude()


@pytest.fixture(params=[None, ["a", "", "é"], [(1, 2), (2, 1), (0, -1)]])
def trained(request):
    cell = Nested(3, 5)
    rnn, x = anyrnn.Stateful(cell, history=3, backend="reference"), sequence(cell, 2, B, 3)
    rnn(x, keys=request.param, lengths=[2, 1, 0])
    return rnn, x


def load_and_use(trials, rnn, x, load, **source):
    """What is refused changes nothing. What is accepted is a table that works, or refuses a call clearly."""
    good = rnn.snapshot()
    if not trials.attempt(load, source, source, ValueError):
        assert all(map(torch.equal, good["tensors"].values(), rnn.snapshot()["tensors"].values()))
        return
    rnn.restore(rnn.snapshot())
    keys = rnn.keys()
    assert all(len(leaf) == len(keys) for leaf in tensors(rnn.state()))
    if len(keys) == B and (y := trials.attempt(rnn.forward, {"x": x, "keys": keys, "context": None}, [])):
        y[0]["read"].sum().backward()
    rnn.restore(good)


def test_snapshots(trained):
    (rnn, x), choose, trials = trained, random.Random(3), Trials()
    for _ in range(80 * SCALE):
        snapshot = rnn.snapshot()
        part = choose.choice(["tensors"] * 6 + list(snapshot))
        snapshot[part] = changed(choose, snapshot[part])
        load_and_use(trials, rnn, x, lambda snapshot: rnn.restore(snapshot), snapshot=snapshot)
    trials.conclude()


def test_files(trained, tmp_path):
    """Damage to the bytes and the header, and files whose checksum is right for wrong contents."""
    (rnn, x), choose, trials = trained, random.Random(4), Trials()
    rnn.save(path := tmp_path / "state")
    whole, stored = path.read_bytes(), safetensors.torch.load_file(path)
    stored = each(torch.clone, stored)
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])

    def as_json(value):
        try:
            return json.dumps(value, default=str)
        except ValueError:  # it is circular
            return "[" * 100_000

    def spliced():
        start, source = choose.randrange(len(whole)), choose.randrange(len(whole))
        return whole[:start] + whole[source : source + choose.randrange(40)] + whole[start + choose.randrange(40) :]

    def reheaded():
        text = as_json(changed(choose, header)).encode()
        return len(text).to_bytes(8, "little") + text + whole[end:]

    def resealed():
        metadata = header["__metadata__"]
        description, contents = json.loads(metadata["description"]), dict(stored)
        name = choose.choice(list(contents))
        if choose.random() < 0.5:
            description = changed(choose, description)
        elif (
            type(new := changed(choose, contents[name])) is torch.Tensor
            and new.is_cpu
            and not (new.is_sparse or new.is_nested)
        ):
            contents[name] = new.resolve_neg().clone(memory_format=torch.contiguous_format)
        text = as_json(description)
        return safetensors.torch.save(
            contents, metadata | {"description": text, "sha256": state_file._checksum(text, contents)}
        )

    for _ in range(80 * SCALE):
        path.write_bytes(choose.choice([spliced, reheaded, resealed, resealed])())
        load_and_use(trials, rnn, x, lambda file: rnn.load(file), file=path)
    trials.conclude()
