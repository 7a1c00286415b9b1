"""The examples and the benchmarks of state and keys, on tiny made-up input."""

import copy
import json
import re
import shutil
import wave

import attention
import cartpole
import earthquakes
import flights
import keyed
import numpy as np
import pandas as pd
import ppo
import pytest
import safetensors.torch
import shakespeare
import streaming
import torch
import untouched
import voice_activity
from oracle import assert_close, each, row_by_row, widen


def test_cartpole(capsys, monkeypatch):
    spec = cartpole.gymnasium.registry["CartPole-v1"]
    monkeypatch.setattr(spec, "max_episode_steps", 20)  # so that some episodes run out of time
    cartpole.main(["--updates", "3"])
    assert 8 < int(re.search(r"episodes: (\d+)", capsys.readouterr().out)[1]) <= 20


def test_untouched(capsys, tmp_path):
    chorales = np.random.default_rng(0).integers(40, 80, (3, 9, 30, 4)).tolist()
    (path := tmp_path / "chorales.json").write_text(json.dumps(dict(zip(["train", "valid", "test"], chorales))))
    untouched.main([str(path), "--epochs", "2"])
    plain, fused = map(float, re.findall(r"NLL ([\d.]+)", printed := capsys.readouterr().out))
    assert abs(plain - fused) < 1e-3 and ": fused, " in printed


def test_flights(capsys, tmp_path):
    rng = np.random.default_rng(0)
    bounds = {"month": (1, 13), "day": (1, 29), "hour": (5, 23), "minute": (0, 60), "distance": (90, 3000)}
    table = pd.DataFrame({name: rng.integers(*bound, 300) for name, bound in bounds.items()})
    table = table.assign(year=2013, dep_delay=rng.normal(9, 30, 300), tailnum=rng.choice(["N1", "N2", "N3", None], 300))
    table.to_csv(tmp_path / "flights.csv")
    flights.main([str(tmp_path / "flights.csv"), "--epochs", "2"])
    assert float(capsys.readouterr().out.split()[-1]) < 1e-6


@torch.no_grad()
def test_voice_activity(capsys, tmp_path):
    network, paths = voice_activity.Network(), [str(tmp_path / name) for name in ("weights", "a.wav", "p.npy")]
    for weight in network.parameters():
        weight.mul_(3)
    safetensors.torch.save_file(network.state_dict(), paths[0])
    with wave.open(paths[1], "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).integers(-3000, 3000, 12 * 512, dtype="<i2").tobytes())
    audio = torch.cat([torch.zeros(64), voice_activity.read_windows(paths[1]).flatten()]).unfold(0, 576, 512)
    state, expected = None, []
    for features in network.encode(audio):
        state = network.lstm_cell(features[None], state)
        expected.append(network.decide(state[0]).item())
    np.save(paths[2], expected)
    voice_activity.main([*paths[:2], "--expected", paths[2], "--streams", "7"])
    assert "Largest difference" in capsys.readouterr().out
    if shutil.which("cc"):
        voice_activity.main([*paths[:2], "--expected", paths[2], "--target", "native"])
        assert "Largest difference" in capsys.readouterr().out
    np.save(paths[2], expected[::-1])
    with pytest.raises(SystemExit, match="more than 1e-5"):
        voice_activity.main([*paths[:2], "--expected", paths[2], "--streams", "7"])


def test_the_benchmarks_agree_with_their_peers(capsys):
    keyed.main(["--parts", "history", "events", "--scale", "0.001", "--seconds", "0"])
    streaming.main(["--widths", "19", "--stored", "300", "--active", "50", "--seconds", "0"])
    printed = capsys.readouterr().out
    assert (printed.count("packed nn.LSTM"), printed.count("H=19")) == (3, 2)


def test_earthquakes(capsys, tmp_path):
    rng = np.random.default_rng(0)
    for year in range(1990, 1994):
        times = pd.date_range(f"{year}-01-01", f"{year}-12-31", 60).strftime("%Y-%m-%dT%H:%M:%S.000Z")
        places = {"latitude": rng.uniform(34, 37, 60), "longitude": rng.uniform(-122, -121, 60), "depth": -1}
        pd.DataFrame({"time": times, **places, "mag": 2}).to_csv(tmp_path / f"{year}.csv.gz")
    earthquakes.main([str(tmp_path), "--epochs", "2", "--picture", str(tmp_path / "volume.png")])
    assert len(re.findall(r"  \d\.\d{4}\n", capsys.readouterr().out)) == 3
    assert (tmp_path / "volume.png").read_bytes().startswith(b"\x89PNG")


def test_attention(capsys):
    attention.main(["--updates", "3"])
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
    model = attention.Translator()
    model(*attention.make_examples(5)).square().sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_ppo(capsys, monkeypatch):
    monkeypatch.setattr(ppo.gymnasium.registry["CartPole-v1"], "max_episode_steps", 20)
    monkeypatch.setattr(ppo, "EPOCHS", 2)
    ppo.main(["--steps", "512", "--methods", "scan", "loop"])
    fused, looped = map(float, re.findall(r"return (\S+)", capsys.readouterr().out))
    assert 8 < fused == looped <= 20


def test_ppo_has_the_loss_and_gradients_of_the_masked_loop(monkeypatch):
    monkeypatch.setattr(ppo.gymnasium.registry["CartPole-v1"], "max_episode_steps", 20)
    networks = torch.nn.ModuleList([ppo.Network(2, ppo.scan), ppo.Network(1, ppo.scan)])
    worlds, states = ppo.Worlds(ppo.AGENTS, 0), (ppo.zeros(ppo.AGENTS),) * 2
    for _ in range(2):  # the second begins inside episodes
        rollout, states = ppo.collect(*networks, worlds, states)
    assert rollout.starts[1:].any() and not rollout.starts[0].all()
    logits, _ = networks[0](rollout.seen, rollout.states[0], rollout.starts)
    assert_close(ppo.policy(logits).log_prob(rollout.actions), rollout.log_probs, "the rollout, run again")

    with torch.no_grad():
        networks[0].head[-1].weight.add_(torch.randn(2, ppo.HIDDEN))  # so that some ratios are clipped
    looped = copy.deepcopy(networks).double()
    looped[0].recur = looped[1].recur = ppo.masked_loop
    loss, expected = ppo.objective(*networks, rollout, 0.2), ppo.objective(*looped, each(widen, rollout), 0.2)
    (loss + expected).backward()
    assert_close(loss, expected, "loss")
    for (name, ours), theirs in zip(networks.named_parameters(), looped.parameters(), strict=True):
        assert theirs.grad.any()
        assert_close(ours.grad, theirs.grad, name)


@pytest.fixture
def recite(tmp_path, monkeypatch):
    """Runs the Lightning example for two epochs of 8 steps. Gives the training and validation losses by step."""
    for name, size in {"LANES": 3, "CHUNK": 37, "EMBEDDING": 5, "HIDDEN": 19}.items():
        monkeypatch.setattr(shakespeare, name, size)
    (tmp_path / "text").write_text("".join(np.random.default_rng(0).choice(["to ", "be ", "or ", "no\n"], 320)))

    def run(folder, *options):
        shakespeare.main([str(tmp_path / "text"), str(tmp_path / folder), "--epochs", "2", *map(str, options)])
        log = pd.read_csv(max((tmp_path / folder).glob("version_*/metrics.csv")), index_col="step")
        return [log[name].dropna().to_dict() if name in log else {} for name in ("loss", "validation")]

    return run


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_shakespeare_resumes_with_the_same_losses(recite):
    training, validation = recite("unbroken")
    assert list(training) == list(range(16)) and list(validation) == [3, 7, 11, 15]
    assert training[15] < training[0] and validation[15] < validation[3]
    # In the first epoch, just before a validation, at an epoch's end, and in the second epoch.
    for saved in (5, 4, 8, 10):
        recite(f"saved at {saved}", "--save-every", saved, "--stop-after", saved + 1)
        resumed = recite(f"saved at {saved}", "--resume")
        assert resumed[0] == {step: loss for step, loss in training.items() if step >= saved}
        assert {step: loss for step, loss in resumed[1].items() if step >= saved} == {
            step: loss for step, loss in validation.items() if step >= saved
        }


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_shakespeare_is_a_loop_that_detaches_and_never_validates(recite, tmp_path):
    training, _ = recite("run")
    torch.manual_seed(0)
    symbols, lanes, _ = shakespeare.read_text(tmp_path / "text")
    model = shakespeare.Model(symbols).double()
    optimizer, zeros = model.configure_optimizers(), tuple(torch.zeros(2, 3, 19).double())
    state = zeros
    for step, ((x, following), mask, starts) in enumerate([*lanes, *lanes]):
        y, state = row_by_row(
            model.rnn.cell, model.embed(x), each(torch.Tensor.detach, state), zeros, mask=mask, starts=starts
        )
        loss = torch.nn.functional.cross_entropy(model.read(y[mask]), following[mask])
        assert_close(torch.tensor(training[step]), loss, f"step {step}")
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
