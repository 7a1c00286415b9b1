"""Steps from packages on PyPI, unchanged, under scan and in a plain loop. `make bench` installs them."""

import argparse
import importlib.util
import statistics
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from families import seeded
from measure import ratio, take_turns, worst_error
from torch import nn

import anyrnn

CASES = {}


@dataclass
class Case:
    step: object  # gives (output, state)
    x: torch.Tensor
    state: object
    weights: object
    context: object = None


def case(make):
    CASES[make.__name__.replace("_", "-")] = make
    return make


def alone(path):
    """A module without its package's `__init__`, which may import trainers and plotting."""
    package, _, rest = path.partition(".")
    file = Path(importlib.util.find_spec(package).submodule_search_locations[0], *rest.split(".")).with_suffix(".py")
    spec = importlib.util.spec_from_file_location(path.replace(".", "_"), file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@case
def snntorch_leaky():
    import snntorch

    neuron = snntorch.Leaky(0.9, learn_beta=True)
    return Case(neuron, torch.randn(100, 64, 256), torch.zeros(64, 256), neuron.parameters())


@case
def ncps_cfc():
    from ncps.torch import CfCCell

    cell = CfCCell(64, 64)
    return Case(lambda x, h: cell(x, h, 1.0), torch.randn(100, 32, 64), torch.zeros(32, 64), cell.parameters())


@case
def xlstm_slstm():
    pointwise = alone("xlstm.blocks.slstm.src.vanilla.slstm").slstm_forward_pointwise
    mix, bias = nn.Linear(128, 512, bias=False), torch.zeros(1, 512, requires_grad=True)

    def step(x, state):
        following = pointwise(x, mix(state[0]), bias, torch.stack(state), {})[0].unbind()
        return following[0], following

    return Case(step, torch.randn(128, 8, 512), tuple(torch.zeros(4, 8, 128)), [mix.weight, bias])


@case
def mambapy_step():
    from mambapy.mamba import MambaBlock, MambaConfig

    block = MambaBlock(MambaConfig(d_model=64, n_layers=1, pscan=False))
    state = torch.zeros(4, 128, 16), torch.zeros(4, 128, 3)
    return Case(block.step, torch.randn(128, 4, 64), state, block.parameters())


def _lru(on_pairs):
    lru = alone("LRU_pytorch.LRU").LRU(64, 64, 64)

    def step(x, h):
        size, angle = torch.exp(-lru.nu_log.exp()), lru.theta_log.exp()
        b = lru.gamma_log.exp()[:, None] * lru.B
        if not on_pairs:
            h = torch.polar(size, angle) * h + x.to(b.dtype) @ b.T
            return (h @ lru.C.T).real + x @ lru.D.T, h
        (real, imag), cos, sin = h, size * angle.cos(), size * angle.sin()
        real, imag = cos * real - sin * imag + x @ b.real.T, cos * imag + sin * real + x @ b.imag.T
        return real @ lru.C.real.T - imag @ lru.C.imag.T + x @ lru.D.T, (real, imag)

    state = tuple(torch.zeros(2, 8, 64)) if on_pairs else torch.zeros(8, 64, dtype=torch.complex64)
    return Case(step, torch.randn(128, 8, 64), state, lru.parameters())


@case
def lru():
    return _lru(on_pairs=False)


@case
def lru_on_real_pairs():
    return _lru(on_pairs=True)


@case
def ligru_with_mask():
    """The loop body of SpeechBrain's `LiGRU_Layer`, which has no step of its own."""
    mix, mask = nn.Linear(512, 1024, bias=False), nn.functional.dropout(torch.ones(8, 512), 0.2)

    def step(x, h):
        candidate, gate = (x + mix(h)).chunk(2, 1)
        h = gate.sigmoid() * h + (1 - gate.sigmoid()) * candidate.tanh() * mask
        return h, h

    return Case(step, torch.randn(100, 8, 1024), torch.zeros(8, 512), mix.parameters())


@case
def tacotron2_decoder():
    sizes = 80, 1, 512, 1024, 2000, 0.1, True, 1024, 128, 32, 31, 0.1, 256, 0.5
    decoder, memory = alone("torchaudio.models.tacotron2")._Decoder(*sizes), torch.randn(8, 60, 512)
    *state, _ = decoder._initialize_decoder_states(memory)

    def step(x, state, context):
        frame, _, *following = decoder.decode(x, *state[:5], state[5].clone(), state[6], *context)
        return frame, tuple(following)

    mask = torch.arange(60) >= torch.randint(30, 61, (8, 1))
    context = memory, decoder.attention_layer.memory_layer(memory).detach(), mask
    return Case(step, torch.randn(24, 8, 256), tuple(state), decoder.parameters(), context)


@case
def torch_kf_filter():
    from torch_kf import GaussianState, KalmanFilter

    moves = (torch.eye(4) + torch.eye(4).roll(2, 1).triu() / 9).requires_grad_()
    kalman = KalmanFilter(moves, torch.eye(4)[:2], torch.eye(4) / 9, torch.eye(2))

    def step(measure, state):
        state = kalman.update(kalman.predict(state), measure)
        return state.mean, state

    state = GaussianState(torch.zeros(100, 4, 1), torch.eye(4).repeat(100, 1, 1))
    return Case(step, torch.randn(100, 100, 2, 1), state, [moves])


@case
def gconv_gru():
    cell, edges = (
        alone("torch_geometric_temporal.nn.recurrent.gconv_gru").GConvGRU(4, 32, 2),
        torch.randint(20, (2, 102)),
    )
    weights = torch.rand(102)
    return Case(
        lambda x, h: (cell(x, edges, weights, h),) * 2, torch.randn(50, 20, 4), torch.zeros(20, 32), cell.parameters()
    )


def _conv_lstm(channels, side, steps, rows):
    cell = alone("metnet.layers.ConvLSTM").ConvLSTMCell(channels, channels, 3)

    def step(x, state):
        state = cell(x, state)
        return state[0], state

    x = torch.randn(steps, rows, channels, side, side)
    return Case(step, x, (torch.zeros_like(x[0]), torch.zeros_like(x[0])), cell.parameters())


@case
def conv_lstm_32():
    return _conv_lstm(32, 32, 10, 4)


@case
def conv_lstm_8():
    return _conv_lstm(8, 8, 32, 8)


@case
def batch_norm_lstm():
    from_x, from_h = (nn.Sequential(nn.Linear(64, 256, bias=False), nn.BatchNorm1d(256)) for _ in range(2))

    def step(x, state):
        i, f, g, o = (from_x(x) + from_h(state[0])).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)

    weights = [*from_x.parameters(), *from_h.parameters()]
    return Case(step, torch.randn(128, 32, 64), tuple(torch.randn(2, 32, 64)), weights)


def loop(case, x):
    state, outputs, extra = case.state, [], {} if case.context is None else {"context": case.context}
    for x_t in x.unbind():
        y, state = case.step(x_t, state, **extra)
        outputs.append(y)
    return torch.stack(outputs)


def scan(case, x):
    return anyrnn.scan(case.step, x, case.state, context=case.context)[0]


def contender(run, case, upstream, nudge=0):
    """Without `upstream` it is inference."""
    x = (case.x.view(torch.int32) + nudge).view(torch.float32).requires_grad_(upstream is not None)

    def call():
        with torch.set_grad_enabled(upstream is not None):
            y = run(case, x)
        grads = () if upstream is None else torch.autograd.grad(y, [x, *case.weights], upstream, allow_unused=True)
        return [y, *(grad for grad in grads if grad is not None)]

    return call


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    args = parser.parse_args(argv)
    print("The loop's time over anyrnn's, in training and in inference: the median, with quartiles.")
    for name in args.only:
        torch.manual_seed(0)
        case = CASES[name]()
        case.weights = [weight for weight in case.weights if weight.requires_grad]
        line = f"  {name:<20}"
        for upstream in (torch.randn_like(contender(loop, case, None)()[0]), None):
            contenders = {"anyrnn": contender(scan, case, upstream), "loop": contender(loop, case, upstream)}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "anyrnn")  # the table names the backend
                expected = seeded(contenders["loop"])
                rounding = worst_error(seeded(contender(loop, case, upstream, 1)), expected)
                if (error := worst_error(seeded(contenders["anyrnn"]), expected)) > max(1e-5, 10 * rounding):
                    raise SystemExit(f"{name} differs from its loop by {error:.1e} relative")
                times = take_turns(contenders, args.seconds, 5)
            line += f"{1e3 * statistics.median(times['anyrnn']):8.2f} ms  {ratio(times['loop'], times['anyrnn'])!s:<24}"
        report = anyrnn.explain(case.step, case.x, case.state, context=case.context)
        print(line, report.backend, report.reason or "", flush=True)


if __name__ == "__main__":
    main()
