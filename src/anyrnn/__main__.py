"""The command line. It imports torch only once there is work for it."""

import argparse
import math
import sys

from anyrnn import __version__
from anyrnn._demo.text import UnusableText, read_documents


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, but got {text!r}")
    return seconds


def _main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m anyrnn", description="Run a recurrent cell, written in plain PyTorch, as a fused kernel."
    )
    parser.add_argument("--version", action="version", version=f"anyrnn {__version__}")
    summary = "train a byte-level language model, and time it beside a plain PyTorch loop"
    demo = parser.add_subparsers(dest="command", required=True).add_parser("demo", help=summary, description=summary)
    demo.add_argument("files", nargs="*", metavar="FILE", help="text to learn (default: Python's own help topics)")
    demo.add_argument("--seconds", type=_seconds, default=45.0, help="how long to train (default: 45)")
    args = parser.parse_args()
    try:
        documents = read_documents(args.files)
        from anyrnn._demo.train import run_demo

        run_demo(documents, args.seconds)
    except UnusableText as error:
        print(f"anyrnn demo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(_main())
