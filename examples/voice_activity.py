"""Runs the published weights of Silero VAD on many concurrent audio streams, each with its own state.

The weights are silero_vad_16k.safetensors of the silero-vad package (MIT; github.com/snakers4/silero-vad).
Every stream plays the same recording, but joins at its own time and stalls at random, as callers do.
With --target, the whole step is exported as C instead, and runs one stream with no Python.
"""

import argparse
import subprocess
import tempfile
import time
import wave
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from c_targets import HERE, TARGETS
from torch import nn
from tqdm import tqdm

import anyrnn

WINDOW, OVERLAP, RATE = 512, 64, 16_000


class Overlap(nn.Module):
    """A cell without weights: it puts the end of a stream's last window in front of the next."""

    def initial_state(self, n):
        return torch.zeros(n, OVERLAP)

    def forward(self, window, before):
        return torch.cat([before, window], 1), window[:, -OVERLAP:]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        self.conv1, self.conv2 = nn.Conv1d(129, 128, 3, 1, 1), nn.Conv1d(128, 64, 3, 2, 1)
        self.conv3, self.conv4 = nn.Conv1d(64, 64, 3, 2, 1), nn.Conv1d(64, 128, 3, 1, 1)
        self.lstm_cell, self.final_conv = nn.LSTMCell(128, 128), nn.Conv1d(128, 1, 1)

    def encode(self, audio):
        real, imaginary = self.stft_conv(nn.functional.pad(audio[:, None], (0, OVERLAP), "reflect")).chunk(2, 1)
        x = (real.square() + imaginary.square()).sqrt()
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = conv(x).relu()
        return x[:, :, 0]

    def decide(self, h):
        return self.final_conv(h.relu()[:, :, None]).sigmoid().flatten()

    def initial_state(self, n):
        return tuple(self.conv1.bias.new_zeros(n, size) for size in (OVERLAP, 128, 128))

    def forward(self, window, state):
        before, *memory = state
        h, c = self.lstm_cell(self.encode(torch.cat([before, window], 1)), tuple(memory))
        return self.decide(h), (window[:, -OVERLAP:], h, c)


def read_windows(path):
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise SystemExit(f"{path} must be mono, 16 bits, at {RATE} Hz")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    return torch.tensor(samples[: len(samples) // WINDOW * WINDOW] / 32768).float().view(-1, WINDOW)


@torch.inference_mode()
def listen(network, windows, streams):
    """The probability of speech in each window of each stream."""
    overlap, memory = (anyrnn.Stateful(anyrnn.freeze(cell)) for cell in (Overlap(), network.lstm_cell))
    callers, heard = np.array([f"caller {number}" for number in range(streams)]), torch.zeros(streams).long()
    joins, tick = torch.randint(len(windows) // 10 + 1, (streams,)), 0
    speech = torch.zeros(streams, len(windows))
    with tqdm(total=speech.numel(), desc="listening", unit=" windows") as bar:
        while (heard < len(windows)).any():
            ready = ((joins <= (tick := tick + 1)) & (heard < len(windows)) & (torch.rand(streams) < 0.9)).nonzero()[
                :, 0
            ]
            if len(ready):
                keys = callers[ready.numpy()]
                audio = overlap.step(windows[heard[ready]], keys=keys)
                speech[ready, heard[ready]] = network.decide(memory.step(network.encode(audio), keys=keys))
                heard[ready] += 1
                for rnn in (overlap, memory):
                    rnn.forget(keys[(heard[ready] == len(windows)).numpy()])
                bar.update(len(ready))
    return speech


def listen_in_c(network, windows, target, folder):
    target.require()
    anyrnn.export_c(network, windows[:2, None], folder, name="silero")
    (folder / "audio.pcm").write_bytes((windows * 32768).short().numpy().tobytes())
    subprocess.run([*target.build, "-I.", "silero.c", HERE / "listen.c", "-lm", "-o", "listen"], cwd=folder, check=True)
    start = time.perf_counter()
    printed = subprocess.run([*target.start, "./listen"], cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    print(
        f"One stream, at {windows.numel() / RATE / (time.perf_counter() - start):,.0f} seconds of audio in each second"
    )
    return torch.tensor([float(line) for line in printed.split()])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="silero_vad_16k.safetensors")
    parser.add_argument("audio", help="a WAV file: mono, 16 bits, 16 kHz")
    parser.add_argument("--expected", help="a .npy file of the probabilities that the makers' model gives")
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--target", choices=TARGETS, help="run it as C, built for this")
    parser.add_argument("--folder", help="keep the C files here")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    network, windows = Network(), read_windows(args.audio)
    network.load_state_dict(safetensors.torch.load_file(args.weights))
    if args.target:
        with tempfile.TemporaryDirectory() as folder:
            speech = listen_in_c(network, windows, TARGETS[args.target], Path(args.folder or folder))
    else:
        start = time.perf_counter()
        speech = listen(network, windows, args.streams)
        speed = speech.numel() * WINDOW / RATE / (time.perf_counter() - start)
        print(f"{args.streams} streams, at {speed:,.0f} seconds of audio in each second")
    print(f"{(speech > 0.5).float().mean():.0%} of the windows hold speech")
    if args.expected:
        difference = (speech - torch.from_numpy(np.load(args.expected))).abs().max()
        print(f"Largest difference from the expected probabilities: {difference:.1e}")
        if not difference <= 1e-5:
            raise SystemExit("that is more than 1e-5")


if __name__ == "__main__":
    main()
