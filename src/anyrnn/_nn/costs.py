"""Whether a call is faster on the kernels than in torch's own op. In doubt it is not.

A scan costs a fixed time to set up and launch, and gives each thread whole rows. Torch has two ways:

- An LSTM without projection, on rows of one length, is oneDNN's kernel. Ours gains a little on each token, so it
  needs many tokens, and nothing once the products are large enough to be all that counts.
- All else is a loop of ops, which pays for its dispatch at each step, so ours needs only enough steps.

The thresholds lie beyond the break-even points that `benchmarks/layers.py --force` shows.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from anyrnn._backends.build import why_no_triton
from anyrnn._backends.triton.plan import MAX_LOOP_WEIGHTS

# Sizes are counted in the weights of one direction at one depth, which is also its multiply-adds for each token.
_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
# Beyond this, torch gains by dividing one row's product among threads, so each of ours must have several rows.
WIDE, WIDE_ROWS_PER_THREAD = 1 << 18, 4
# Beyond both of these, a step of torch's loop is one large product, which runs as fast as ours.
HUGE, HUGE_ROWS_PER_THREAD = 1 << 20, 64

ONEDNN_STEPS, ONEDNN_TOKENS, ONEDNN_WIDEST = 16, 1536, 1 << 19
TRAINING_STEPS, INFERENCE_STEPS = 10, 24
# Beside so many multiply-adds, the fixed cost no longer counts.
MUCH_WORK = 40_000_000


def gpu_kernels_win(layer: nn.RNNBase, x: torch.Tensor) -> bool:
    """For a call with lengths or flags, which cuDNN takes only as packed rows. Any other call is cuDNN's.

    One launch for the whole loop, with the flags on the device, beats packing on the host and a launch for each step.
    A wider loop takes such launches too, and gains nothing. `benchmarks/gpu_speed.py` times both ways.
    """
    weights = (_GATES[layer.mode] * layer.hidden_size) * (layer.proj_size or layer.hidden_size)
    weights += layer.proj_size * layer.hidden_size
    return weights <= MAX_LOOP_WEIGHTS and x.dtype is not torch.float64 and why_no_triton(x.device) is None


def kernels_win(layer: nn.RNNBase, input: Any) -> bool:
    """`input` is a tensor or a `PackedSequence`, of any shape."""
    time_axis, packed = int(layer.batch_first), isinstance(input, PackedSequence)
    data = input.data if packed else input
    if (axes := data.dim()) == 3:
        steps = data.size(time_axis)
    elif axes == 2:
        steps = len(input.batch_sizes) if packed else data.size(0)
    else:
        return False
    if steps < TRAINING_STEPS or not data.is_cpu or not (tokens := data.numel() // layer.input_size):
        return False

    gates, output = _GATES[layer.mode], layer.proj_size or layer.hidden_size
    onednn = gates == 4 and not layer.proj_size and (not packed or int(input.batch_sizes[0]) * steps == tokens)
    if onednn:
        least = ONEDNN_STEPS
    else:
        training = torch.is_grad_enabled() and (data.requires_grad or any(w.requires_grad for w in layer.parameters()))
        least = TRAINING_STEPS if training else INFERENCE_STEPS
    if steps < least or (onednn and tokens < ONEDNN_TOKENS):
        return False

    upper_input = output * (1 + layer.bidirectional) if layer.num_layers > 1 else layer.input_size
    weights = [gates * layer.hidden_size * (size + output) for size in (layer.input_size, upper_input)]
    rows_per_thread = tokens / steps / torch.get_num_threads()
    if max(weights) > WIDE and rows_per_thread < WIDE_ROWS_PER_THREAD:
        return False
    if onednn:
        return rows_per_thread >= 1 and max(weights) <= ONEDNN_WIDEST
    if max(weights) > HUGE and rows_per_thread > HUGE_ROWS_PER_THREAD and not packed:
        return False
    # A plain RNN's loop has half the ops, and a packed call's index doubles our fixed cost.
    return bool(tokens * min(weights) >= MUCH_WORK or steps >= least * (2 if gates == 1 else 1) * (2 if packed else 1))
