"""The examples and the benchmarks of state and keys, on tiny made-up input."""

import re
import wave

import attention
import cartpole
import earthquakes
import flights
import keyed
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import streaming
import torch
import voice_activity


def test_cartpole(capsys, monkeypatch):
    spec = cartpole.gymnasium.registry["CartPole-v1"]
    monkeypatch.setattr(spec, "max_episode_steps", 20)  # so that some episodes run out of time
    cartpole.main(["--updates", "3"])
    assert 8 < int(re.search(r"episodes: (\d+)", capsys.readouterr().out)[1]) <= 20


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


@pytest.mark.filterwarnings("ignore:anyrnn")
def test_attention(capsys):
    attention.main(["--updates", "3"])
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
    model = attention.Translator()
    model(*attention.make_examples(5)).square().sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())
