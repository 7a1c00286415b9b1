"""The GPU kernels beside cuDNN, the loop and TorchRL: forward and backward, with 2% starts, by the shared method."""

import argparse
import copy
import statistics
from unittest import mock

import torch
from measure import ratio, take_turns, worst_error
from torch import nn
from workloads import LayerNormLSTM

import anyrnn
from anyrnn._nn import packing

SHAPES = [f"256,{rows},{hidden}" for rows in (64, 1024) for hidden in (64, 128, 256)] + ["1024,16,768"]
# The most that a result may differ from the float64 loop, unless the loop in that precision is as far off.
TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "bfloat16": 4e-2, "float16": 5e-3}
# Each ratio is the time of the first over that of the second.
RATIOS = [
    ("custom loop", "custom", "at least 20"),
    ("custom", "cuDNN", "at most 1.5"),
    ("TorchRL", "LSTM, starts", "over 1"),
    ("cuDNN", "anyrnn.nn.LSTM", "at least 1"),
    ("cuDNN", "LSTM", ""),
    ("layer, starts, cuDNN", "layer, starts, kernels", "over 1 up to H=256"),
    ("layer, lengths, cuDNN", "layer, lengths, kernels", "over 1 up to H=256"),
]


def loop(cell, x, starts):
    state, outputs = (x.new_zeros(x.shape[1], cell.hidden_size),) * 2, []
    for x_t, kept in zip(x.unbind(0), (~starts).to(x.dtype).unsqueeze(-1)):
        state = cell(x_t, (state[0] * kept, state[1] * kept))
        outputs.append(state[0])
    return torch.stack(outputs)


def torchrl_peer(layer, starts, backend):
    """Its module and its function of x, or None if it is not installed."""
    try:
        from tensordict import TensorDict
        from torchrl.modules import LSTMModule, set_recurrent_mode
    except ImportError:
        return None
    size, weight = layer.hidden_size, layer.weight_hh_l0
    module = LSTMModule(size, size, in_key="x", out_key="y", recurrent_backend=backend).to(weight)
    module.lstm.load_state_dict(layer.state_dict())
    is_init = starts.T[..., None].contiguous()

    def run(x):
        with set_recurrent_mode(True):
            batch = TensorDict({"x": x.transpose(0, 1), "is_init": is_init}, is_init.shape[:2])
            return module(batch)["y"].transpose(0, 1)

    return module, run


def contenders(steps, rows, hidden, device, dtype):
    """Groups that compute the same: the loop's cell, starts and output mask, and by name a module and its function."""
    torch.manual_seed(0)
    starts = torch.rand(steps, rows, device=device) < 0.02
    lengths = torch.randint(max(steps // 10, 1), steps + 1, (rows,))
    never, inside = torch.zeros_like(starts), (torch.arange(steps)[:, None] < lengths).to(device)[..., None]
    custom, cell = (kind(hidden, hidden).to(device, dtype) for kind in (LayerNormLSTM, nn.LSTMCell))
    stock = nn.LSTM(hidden, hidden).to(device, dtype)
    stock.load_state_dict({f"{name}_l0": weight for name, weight in cell.state_dict().items()})
    layer = anyrnn.convert(copy.deepcopy(stock))
    layer.flatten_parameters()

    def routed(kernels, **flags):
        def choice(*_):
            return kernels

        def run(x):
            with mock.patch.object(packing, "gpu_kernels_win", choice):
                return layer(x, **flags)[0]

        return run

    def scan(cell, **flags):
        return lambda x: anyrnn.scan(cell, x, backend="triton", **flags)[0]

    groups = [
        (custom, starts, 1, {"custom": (custom, scan(custom, starts=starts))}),
        (cell, never, 1, {"LSTM": (cell, scan(cell)), "cuDNN": (stock, lambda x: stock(x)[0])}),
        (cell, starts, 1, {"LSTM, starts": (cell, scan(cell, starts=starts))}),
        (cell, never, inside, {}),
    ]
    groups[0][3]["custom loop"] = custom, lambda x: loop(custom, x, starts)
    groups[1][3]["anyrnn.nn.LSTM"] = layer, lambda x: layer(x)[0]
    for way in ("kernels", "cuDNN"):
        groups[2][3][f"layer, starts, {way}"] = layer, routed(way == "kernels", starts=starts)
        groups[3][3][f"layer, lengths, {way}"] = layer, routed(way == "kernels", lengths=lengths)
    if hidden <= 256 and (peer := torchrl_peer(stock, starts, "triton" if device.type == "cuda" else "pad")):
        groups[2][3]["TorchRL"] = peer
    return groups


def measure(shape, device, precision, seconds, failures):
    dtype = getattr(torch, precision, torch.float32)
    x, upstream = torch.randn(2, *shape, device=device).to(dtype)

    def training(module, run, x):
        x = x.detach().requires_grad_()

        def train():
            y = run(x)
            results = y, *torch.autograd.grad(y, [x, *module.parameters()], upstream.to(y.dtype))
            if device.type == "cuda":
                torch.cuda.synchronize()
            return results

        return train

    timed = {}
    for cell, starts, inside, group in contenders(*shape, device, dtype):
        exact, plain = (
            training(own, lambda x, own=own, starts=starts, inside=inside: loop(own, x, starts) * inside, x.to(kind))()
            for kind in (torch.float64, dtype)
            for own in [copy.deepcopy(cell).to(kind)]
        )
        allowed = max(TOLERANCES[precision], 10 * worst_error(plain, exact))
        for name, (module, run) in group.items():
            train = training(module, run, x)
            try:
                if (error := worst_error(train(), exact)) > allowed:
                    raise ValueError(f"it differs from the float64 loop by {error:.1e} relative")
                timed[name] = train
            except Exception as failure:  # the other figures are still worth having
                failures.append(f"{name}, {precision}, T,B,H = {shape}: {failure!r}")
    return take_turns(timed, seconds, 7 if seconds else 2)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="T,B,H")
    parser.add_argument("--precisions", nargs="+", default=["float32", "tf32", "bfloat16"], choices=list(TOLERANCES))
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu only tries the program, interpreted")
    options = parser.parse_args(arguments)
    print(torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "No GPU: times mean nothing")
    failures = []
    for precision in options.precisions:
        # These also set the newer fp32_precision. The other way round, a peer that reads them would get an error.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
        for shape in options.shapes:
            times = measure(tuple(map(int, shape.split(","))), options.device, precision, options.seconds, failures)
            print(f"\n{precision}, T,B,H = {shape}")
            print("  ms:", "; ".join(f"{name} {1e3 * statistics.median(own):.2f}" for name, own in times.items()))
            for first, second, target in RATIOS:
                found = ratio(times[first], times[second]) if first in times and second in times else "not measured"
                print(f"  {first} / {second}: {found}" + f"  (target: {target})" * bool(target), flush=True)
    if failures:
        raise SystemExit("\n".join(["These failed:", *failures]))


if __name__ == "__main__":
    main()
