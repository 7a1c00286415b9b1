"""Training speed of anyrnn beside its peers: float32, forward and backward, through the public API."""

import argparse
import importlib.util
import os
import shutil
import statistics
from collections import defaultdict

import torch
from measure import geometric_mean, matmul_rate, ratio, require_same, take_turns, worst_error
from workloads import WORKLOADS

SHAPES = {"S": (128, 8, 32), "M": (128, 32, 64), "L": (128, 32, 128), "XL": (128, 64, 256)}
ODD_SHAPES = ["100,5,19", "77,13,67", "201,27,100", "128,45,190", "128,9,250", "128,16,192", "33,61,177"]
TITLES = {
    "dense": "LSTM",
    "ragged": "LSTM on unequal lengths",
    "episodes": "LSTM with episode starts",
    "gru": "GRU",
    "custom": "LayerNorm LSTM",
}


def read_shape(text):
    return SHAPES.get(text) or tuple(map(int, text.split(",")))


def contenders_for(workload, case, skipped):
    contenders = {"anyrnn": case.ours}
    exact = case.reference(torch.float64)
    # In a chaotic cell one run's rounding varies thirtyfold by chance, so it is sampled three times.
    rounding = max(worst_error(case.reference(torch.float32, nudge), exact) for nudge in (-1, 0, 1))
    require_same("anyrnn", case.ours(), exact, rounding)
    for name, run in case.peers.items():
        if name not in skipped:
            require_same(name, run(), exact, rounding)
            contenders[name] = run
    if "JAX" not in skipped:
        import jax_peers

        if workload in jax_peers.STEPS:
            contenders["JAX"] = jax_peers.contender(workload, case)
            require_same("JAX", jax_peers.to_torch(contenders["JAX"]()), exact, rounding)
    return contenders


def draw(speeds, shapes, path):
    """`speeds` has a ratio for each shape, by workload and peer."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.45 * len(speeds)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(shapes)
    for at, shape in enumerate(shapes):
        places = [row - 0.4 + (at + 0.5) * height for row in range(len(speeds))]
        widths = [ratios[at] - 1 for ratios in speeds.values()]
        bars = axes.barh(places, widths, height, left=1, label="{1} rows of width {2}".format(*read_shape(shape)))
        axes.bar_label(bars, [f"{width + 1:.1f}x" for width in widths], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel=f"anyrnn's speed over the peer's, training on {torch.get_num_threads()} CPU threads")
    axes.set_xticks([1, 2, 5, 10, 20], ["the peer", "2x", "5x", "10x", "20x"])
    axes.set_yticks(range(len(speeds)), [f"{TITLES[workload]}\nover {peer}" for workload, peer in speeds], fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(shapes), frameon=False, fontsize=9)
    figure.savefig(path, dpi=120)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), help="S, M, L, XL, or T,B,H")
    parser.add_argument("--odd", action="store_const", const=ODD_SHAPES, dest="shapes", help="odd shapes instead")
    parser.add_argument("--seconds", type=float, default=4, help="for each workload and shape")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help='such as JAX or "compiled cell"')
    parser.add_argument("--plot", metavar="FILE", help="draws the ratios; needs matplotlib")
    args = parser.parse_args(argv)
    if importlib.util.find_spec("jax") is None:
        print('JAX is left out; pip install ".[jax]" adds it.')
        args.skip.append("JAX")

    if shutil.which(os.environ.get("CXX", "g++")) is None:
        print("The compiled cell is left out: torch.compile needs a C++ compiler.")
        args.skip.append("compiled cell")

    rate = matmul_rate()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, matmul rate {rate / 1e9:.0f} GFLOP/s")
    print("Ratios are the peer's time over anyrnn's: the median, with quartiles.")
    speeds = {}
    for workload in args.workloads:
        print(f"\n{workload}")
        medians = defaultdict(list)
        for shape in args.shapes:
            case = WORKLOADS[workload](*read_shape(shape))
            times = take_turns(contenders_for(workload, case, args.skip), args.seconds)
            ours = times.pop("anyrnn")
            seconds = statistics.median(ours)
            line = f"  {shape:<11}{seconds * 1e3:8.2f} ms {case.flop / seconds / rate:5.0%} of the matmul rate"
            for peer, theirs in times.items():
                medians[peer].append(ratio(theirs, ours).median)
                line += f"   {peer} {ratio(theirs, ours)}"
            print(line, flush=True)
        print("  geometric mean:", ", ".join(f"{peer} {geometric_mean(of):.2f}x" for peer, of in medians.items()))
        speeds |= {(workload, peer): ratios for peer, ratios in medians.items()}
    if args.plot:
        draw(speeds, args.shapes, args.plot)


if __name__ == "__main__":
    main()
