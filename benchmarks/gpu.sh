#!/bin/sh
# Runs the GPU tests and then the GPU benchmarks, with the Python at hand. Arguments go to gpu_speed.py.
# It needs a CUDA build of torch, and: pip install ".[dev]" torchrl
set -eu
cd "$(dirname "$0")/.."
python="${PYTHON:-python3}"
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
unset TRITON_INTERPRET

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU")'
status=0
"$python" -m pytest -n "${WORKERS:-8}" --continue-on-collection-errors --all-on-triton \
    -k "triton or gpu" --ignore tests/test_gpu_compiling.py || status=$?
"$python" benchmarks/gpu_speed.py "$@"
exit "$status"
