"""Forecasts next quarter's earthquakes in a volume of the crust, with an LSTM state for each voxel.

Two workers read the catalogue file by file. `fold` runs the LSTM on each voxel's events as they arrive, a 3-D
convolutional network reads the resulting volume, and one backward trains the encoder, the LSTM and that network.

The data is a folder of yearly files, such as 1987.csv.gz, of the Northern California Earthquake Data Center:
github.com/NCEDC/NCSS-catalogs.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import trange

import anyrnn

# Latitude, longitude and depth in km.
CORNER, VOXEL, SHAPE = np.array([35.0, -125.0, 0.0]), np.array([0.25, 0.25, 5.0]), (28, 30, 4)
LOOK_BACK, HELD_OUT = 4, 8  # quarters
HIDDEN = 16


def read_events(path):
    """Each event's time in quarters, its voxel and its magnitude."""
    table = pd.read_csv(path, usecols=["time", "latitude", "longitude", "depth", "mag"], encoding_errors="replace")
    time = pd.to_datetime(table.time).dt
    quarters = (4 * time.year + 4 * (time.day_of_year - 1 + time.hour / 24) / 366).to_numpy()
    table["depth"] = table.depth.clip(0, 19)  # some lie above sea level
    voxels = np.floor((table[["latitude", "longitude", "depth"]].to_numpy() - CORNER) / VOXEL).astype(np.int64)
    inside = ((voxels >= 0) & (voxels < SHAPE)).all(1)
    return quarters[inside], voxels[inside], table.mag.fillna(0).to_numpy()[inside]


class Catalogue(Dataset):
    """An item is a file. Each of its events goes to every forecast that looks back on it, as that sample's own."""

    def __init__(self, paths, forecasts):
        self.paths, self.forecasts = paths, forecasts

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        quarters, voxels, magnitudes = read_events(self.paths[index])
        ages = self.forecasts[:, None] - quarters
        samples, events = np.nonzero((ages > 0) & (ages <= LOOK_BACK))
        age = ages[samples, events]
        x = np.stack([magnitudes[events] - 1.5, age / 2 - 1, np.log(age + 0.01) / 2], 1)
        return {"x": x.astype(np.float32), "keys": np.column_stack([samples, voxels[events]])}


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.cell = nn.Sequential(nn.Linear(3, HIDDEN), nn.Tanh()), nn.LSTMCell(HIDDEN, HIDDEN)
        self.head = nn.Sequential(nn.Conv3d(2 * HIDDEN, 16, 1), nn.ReLU(), nn.Conv3d(16, 1, 3, padding=1))
        # With the forget gate open, c can count some hundred events.
        self.cell.bias_hh.data[HIDDEN : 2 * HIDDEN] = torch.linspace(0, 6, HIDDEN)

    def forward(self, loader):
        """log(1 + count) of each forecast's quarter."""
        result = anyrnn.fold(self.cell, loader, encode=self.encode)
        features = torch.cat([result.output, result.state[1].asinh()], 1)
        volume = anyrnn.to_dense(result.keys, features, (len(loader.dataset.forecasts), *SHAPE))
        return self.head(volume.movedim(-1, 1))[:, 0]


def count_events(paths):
    """The first quarter's number, and log(1 + count) as [quarters, *SHAPE]."""
    quarters, voxels, _ = map(np.concatenate, zip(*map(read_events, paths)))
    first = int(quarters.min())
    counts = np.zeros((int(quarters.max()) - first + 1, *SHAPE), np.float32)
    np.add.at(counts, (quarters.astype(int) - first, *voxels.T), 1)
    return first, torch.from_numpy(counts).log1p()


def draw(volumes, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    for position, (title, volume) in enumerate(volumes.items(), 1):
        places = (volume > 0.5).nonzero().numpy()
        latitude, longitude, depth = (CORNER + VOXEL * (places + 0.5)).T
        axes, size = figure.add_subplot(1, len(volumes), position, projection="3d"), volume[tuple(places.T)]
        dots = axes.scatter(longitude, latitude, depth, c=size, s=6 * size, vmin=0, vmax=6, depthshade=False)
        axes.set(
            title=title,
            xlabel="Longitude",
            ylabel="Latitude",
            zlabel="km",
            xlim=(-125, -117.5),
            ylim=(35, 42),
            zlim=(20, 0),
        )
        axes.locator_params(nbins=4)
    figure.colorbar(dots, label="log(1 + events)", shrink=0.6, pad=0.15)
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--picture", default="earthquakes.png")
    args = parser.parse_args(argv)
    if len(paths := sorted(args.folder.glob("*.csv.gz"))) < 4:
        raise SystemExit(f"{args.folder} must hold at least four years as *.csv.gz")
    first, counts = count_events(paths)
    training, held_out = np.split(np.arange(LOOK_BACK, len(counts)), [-HELD_OUT])
    loaders = [DataLoader(Catalogue(paths, first + of), batch_size=None, num_workers=2) for of in (training, held_out)]

    torch.manual_seed(0)
    model = Forecaster()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    for _ in (bar := trange(args.epochs, desc="training")):
        loss = nn.functional.mse_loss(model(loaders[0]), counts[training])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix_str(f"error {loss.item() ** 0.5:.3f}")

    with torch.no_grad():
        forecasts = {"the last quarter": counts[held_out - 1], "LSTM and convolution": model(loaders[1])}
    forecasts["the mean of the last four"] = sum(counts[held_out - back] for back in range(1, 5)) / 4
    print(f"Root mean square error of log(1 + count), on {HELD_OUT} held-out quarters:")
    for name, forecast in forecasts.items():
        print(f"  {name:<28}{nn.functional.mse_loss(forecast, counts[held_out]).sqrt():.4f}")
    draw(
        {"Forecast for the last quarter": forecasts["LSTM and convolution"][-1], "What happened": counts[-1]},
        args.picture,
    )
    print(f"A picture of the volume is in {args.picture}")


if __name__ == "__main__":
    main()
