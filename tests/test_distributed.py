"""torchrun and DistributedDataParallel against a float64 loop in one process, and the recipes of distributed.md."""

import copy
import os
import subprocess
import sys

import distributed_worker as worker
import pytest
import torch
from cells import Nested
from distributed_worker import HIDDEN, HISTORY, LANES, RANKS, STAGES, WAYS, manual
from keyed_oracle import KeyedLoop
from oracle import assert_close, each, row_by_row, tensors, widen

import anyrnn


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """By number of ranks, and then by rank."""
    folder = tmp_path_factory.mktemp("ranks")
    # The ranks meet through files, because torch's TCP store would listen on every interface.
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/meeting"]
    command += [f"--log-dir={folder}/logs", worker.__file__, folder]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as torchrun:
        try:
            errors = torchrun.communicate(timeout=600)[1]
        finally:
            torchrun.terminate()  # unlike a kill, this lets it end its ranks
    assert torchrun.returncode == 0, errors
    return {
        ranks: [torch.load(folder / f"found {rank} of {ranks}", weights_only=True) for rank in range(ranks)]
        for ranks in STAGES
    }


def assert_gradients(of_ranks, model, loss):
    """Every rank has the gradient of the whole loss."""
    expected = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    for grads in of_ranks:
        for (name, ours), theirs in zip(grads.items(), expected, strict=True):
            assert_close(ours, theirs, name)


def in_turn(found, name):
    """For each round of all stages, the gradients of its ranks."""
    return [grads for ranks in STAGES for grads in zip(*(rank[name] for rank in found[ranks]), strict=True)]


def events_loss(loop, x, keys, starts, upstream):
    total = 0
    for key in dict.fromkeys(keys):
        own = [i for i, other in enumerate(keys) if other == key]
        y = loop.run(key, [(widen(x[i : i + 1]), None, starts[i], True) for i in own])
        total = total + (torch.cat(y) * upstream[own]).sum()
    return total


def keyed_loop():
    return KeyedLoop(worker.Remembering("reference").rnn.cell, HISTORY)


@pytest.mark.parametrize(("backend", "options"), [*WAYS, ("bounded", "plain")])
def test_scan(found, backend, options):
    model = worker.Scanning().double()
    for number in range(5):
        loss = 0
        for rank in range(RANKS):
            x, state, flags, upstream = worker.batch(number, rank)
            if x.numel():
                initial = model.cell.initial_state(x.shape[1])
                state = initial if state is None else each(widen, state)
                y, _ = row_by_row(model.cell, model.encode(x.double()), state, initial, **flags)
                loss = loss + (y * upstream).sum()
        assert_gradients([rank["scan", backend, options][number] for rank in found[RANKS]], model, loss)


@pytest.mark.parametrize(("backend", "options"), WAYS)
def test_fold_with_unequal_numbers_of_chunks(found, backend, options):
    model = worker.Folding(backend).double()
    for number in range(3):
        loss, states = 0, {}
        for chunk in (chunk for rank in range(RANKS) for chunk in worker.stream(number, rank)):
            for x, key, start, upstream in zip(*chunk.values()):
                state = model.cell.initial_state(1) if start or int(key) not in states else states[int(key)]
                state = states[int(key)] = model.cell(model.encode(x[None].double()), state)
                loss = loss + model.loss(state[0], {"upstream": upstream}).sum()
        loss = loss + sum((state[0] * worker.volume_upstream(number)[key]).sum() for key, state in states.items())
        assert_gradients([rank["fold", backend, options][number] for rank in found[RANKS]], model, loss)


@pytest.mark.parametrize(("backend", "options"), WAYS)
def test_history_sharded_by_key_and_resumed_on_fewer_ranks(found, backend, options):
    loop, rounds = keyed_loop(), in_turn(found, ("events", backend, options))
    assert len(rounds) == 8
    for number, grads in enumerate(rounds):
        assert_gradients(grads, loop.cell, events_loss(loop, *worker.events(number)))


def test_each_key_lives_on_one_rank(found):
    for ranks, rounds in STAGES.items():
        seen = {key for number in range(rounds.stop) for key in worker.events(number)[1]}
        assert all(len(rank["keys"]) for rank in found[ranks])
        assert sorted(key for rank in found[ranks] for key in rank["keys"]) == sorted(seen)


@pytest.mark.parametrize("way", ["connected", "accumulated"])
def test_several_calls_for_one_reduction(found, way):
    loop = keyed_loop()
    loop.connected = way == "connected"
    loss = sum(events_loss(loop, *worker.events(number)) for number in range(3))
    assert_gradients([rank[way] for rank in found[RANKS]], loop.cell, loss)


def test_lanes_resumed_in_mid_epoch_on_fewer_ranks(found):
    loop, lanes = keyed_loop(), anyrnn.data.Lanes(worker.sequences(), LANES, worker.CHUNK, shuffle=True)
    lanes.set_epoch(1)
    for ((x, upstream), mask, starts), grads in zip(lanes, in_turn(found, "lanes"), strict=True):
        loss = 0
        for b in range(LANES):
            steps = [(x[t, b, None].double(), None, starts[t, b], mask[t, b]) for t in range(len(x))]
            loss = loss + sum((y * upstream[t, b]).sum() for t, y in enumerate(loop.run(b, steps)) if y is not None)
        assert_gradients(grads, loop.cell, loss)


def test_lanes_refuse_a_distributed_sampler(found):
    assert all("use_distributed_sampler=False" in rank["sampler"] for rank in found[2] + found[3])
    assert found[1][0]["sampler"] is None


def test_a_wrapped_part_is_refused(found):
    assert ["wrap the whole model" in message for message in found[RANKS][0]["wrapped"]] == [True] * 6


def test_the_manuals_training_loop(found):
    torch.manual_seed(0)  # as rank 0 does
    model = manual.Model().double()
    cell, state, optimizer = model.rnn.cell, torch.zeros(LANES, 32).double(), torch.optim.SGD(model.parameters(), 0.1)
    for (x, target), mask, starts in anyrnn.data.Lanes(worker.sequences(8, 1, scale=4), LANES, 50, shuffle=True):
        y, state = row_by_row(cell, x.double(), state.detach(), torch.zeros_like(state), mask=mask, starts=starts)
        optimizer.zero_grad()
        (model.head(y) - target)[mask].square().mean().backward()
        optimizer.step()
    for rank in found[RANKS]:
        for name, expected in model.state_dict().items():
            assert_close(rank["manual"][name], expected, name)


KEYS = {
    "integers": [-5, 0, 1, 2, 3, 70, 1 << 40],
    "unsigned": [0, 1, 2, 3, 4, 5, (1 << 64) - 1],
    "coordinates": [(i % 3, -i) for i in range(7)],
    "strings": ["", "a", "ab", "ü", "\ud800", "user 1", "user 2"],
}


def train_on(shards, keys, signal, grad=True):
    """The output of each key, and the gradient of them all."""
    outputs, cell = {}, shards[0].cell
    cell.zero_grad()
    for rank, rnn in enumerate(shards):
        x, own = manual.own_events(signal, keys, rank, len(shards))
        with torch.set_grad_enabled(grad):
            y = rnn.step({"signal": x, "hold": x[:, 0] > 1}, keys=own)["read"]
        outputs |= dict(zip(own, y))
        if grad:
            (y * x[:, :2]).sum().backward()
    return [outputs[key] for key in keys], [weight.grad for weight in cell.parameters()]


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 5), (12, 2)])
def test_resharding_keeps_everything(tmp_path, kind, before, after):
    """Among the shards are empty ones, and ones that have state but no history."""
    cell, keys = Nested(3, HIDDEN).double(), KEYS[kind]
    whole, *shards = (anyrnn.Stateful(cell, history=HISTORY, backend="reference") for _ in range(1 + before + after))
    old, new, paths = shards[:before], shards[before:], [tmp_path / str(rank) for rank in range(before)]
    trained = [key for key in keys if before == 1 or manual.owner(key, before) != manual.owner(keys[0], before)]
    assert len(trained) > 1
    for some, grad in (([key for key in keys if key not in trained], False), (trained, True), (trained[1:] * 4, True)):
        signal = torch.randn(len(some), 3).double()
        train_on([whole], some, signal, grad), train_on(old, some, signal, grad)
    for rnn, path in zip(old, paths):
        rnn.save(path)
    for rank, rnn in enumerate(new):
        manual.resume(rnn, paths, rank, after)

    def times(rnns):
        listed = [(rnn.keys(), rnn.snapshot()["tensors"]["used_at"].tolist()) for rnn in rnns]
        return {repr(k): t for keys, used in listed for k, t in zip(keys if kind == "strings" else keys.tolist(), used)}

    assert times(new) == times(old) and sum(len(rnn.keys()) for rnn in new) == len(keys)
    signal = torch.randn(len(keys), 3).double()
    expected = copy.deepcopy(each(torch.Tensor.detach, train_on([whole], keys, signal)))
    for ours, theirs in zip(tensors(train_on(new, keys, signal)), tensors(expected), strict=True):
        assert_close(ours, theirs, tolerance=1e-12)


@pytest.mark.parametrize(("keys", "message"), [(None, "a key occurs twice"), (["a", "b"], "the shards differ")])
def test_shards_that_do_not_fit_together(tmp_path, keys, message):
    rnn = anyrnn.Stateful(torch.nn.GRUCell(3, HIDDEN), backend="reference")
    for name, own in (("0", None), ("1", keys)):
        rnn.clear()
        rnn.step(torch.randn(2, 3), keys=own)
        rnn.save(tmp_path / name)
    state = rnn.state()
    with pytest.raises(ValueError, match=message):
        manual.resume(rnn, [tmp_path / "0", tmp_path / "1"], 0, 1)
    assert torch.equal(rnn.state(), state)
