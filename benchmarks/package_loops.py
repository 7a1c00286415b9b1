"""Loops from packages on PyPI, unedited, with and without `fuse`. `make bench` installs them."""

import argparse
import ast
import importlib.machinery
import importlib.util
import os
import statistics
import sys
import tempfile
import time
import types
import typing
import warnings
from pathlib import Path

import torch
from families import seeded
from measure import geometric_mean, ratio, take_turns, worst_error
from torch import nn
from torch.utils._pytree import tree_leaves

import anyrnn

LOOPS = {}


def loop(make):
    """It gives a function of no arguments, and the tensors to train: none for a loop that only runs forward."""
    LOOPS[make.__name__.replace("_", "-")] = make
    return make


def bare(package):
    """Makes a package importable without its `__init__` files, which may import trainers and plotting."""
    for end in range(1, package.count(".") + 2):
        parts = package.split(".")[:end]
        if (name := ".".join(parts)) not in sys.modules:
            root = (
                sys.modules[parts[0]].__path__ if end > 1 else importlib.util.find_spec(name).submodule_search_locations
            )
            sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
            sys.modules[name].__path__ = [str(Path(root[0], *parts[1:]))]


def imported(path):
    bare(path.rpartition(".")[0])
    return importlib.import_module(path)


def definitions(path, *names, **known):
    """These alone, from a module whose imports are not all installed."""
    bare(package := path.rpartition(".")[0])
    file = Path(sys.modules[package].__path__[0], path.rpartition(".")[2] + ".py")
    tree = ast.parse(file.read_text())
    future = [node for node in tree.body if getattr(node, "module", "") == "__future__"]
    tree.body = future + [node for node in tree.body if getattr(node, "name", "") in names]
    namespace = vars(typing) | {"__name__": path, "torch": torch, "nn": nn, "Tensor": torch.Tensor, **known}
    exec(compile(tree, file, "exec"), namespace)
    return types.SimpleNamespace(**namespace)


def rand(*shape):
    return torch.randn(shape, requires_grad=True)


def called(module, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    return lambda: module(*args, **kwargs), [*tensors, *getattr(module, "parameters", list)()]


@loop
def snntorch():
    import snntorch

    neuron, x = snntorch.Leaky(0.9, learn_beta=True), rand(100, 64, 256)

    def run():
        mem, spikes = neuron.init_leaky(), []
        for step in range(len(x)):
            spike, mem = neuron(x[step], mem)
            spikes.append(spike)
        return torch.stack(spikes)

    return run, [x, neuron.beta]


@loop
def sinabs():
    bare("sinabs")
    neuron, x = importlib.import_module("sinabs.layers").LIF(tau_mem=10.0), rand(64, 100, 256)
    return lambda: (neuron.reset_states(), neuron(x))[1], [x, neuron.tau_mem]


@loop
def ncps():
    from ncps.torch import CfC

    return called(CfC(64, 64), rand(32, 100, 64))


@loop
def xlstm():
    bare("xlstm.blocks.slstm.src")
    vanilla = importlib.import_module("xlstm.blocks.slstm.src.vanilla")
    weights = (torch.randn(4, 128, 32) / 9).requires_grad_(), rand(512)
    pointwise = vanilla.slstm_pointwise_function_registry["slstm"]
    run, tensors = called(vanilla.slstm_forward, rand(128, 8, 512), torch.zeros(4, 8, 128), *weights, pointwise)
    return lambda: run()[0][0], tensors


@loop
def mambapy():
    from mambapy.mamba import MambaBlock, MambaConfig

    return called(MambaBlock(MambaConfig(d_model=64, n_layers=1, pscan=False)), rand(4, 128, 64))


@loop
def lru():
    return called(imported("LRU_pytorch.LRU").LRU(64, 64, 64), rand(8, 128, 64))


@loop
def rwkv():
    function = definitions("transformers.models.rwkv.modeling_rwkv", "rwkv_linear_attention_cpu")
    return called(function.rwkv_linear_attention_cpu, rand(768), rand(768), rand(4, 128, 768), rand(4, 128, 768))


@loop
def fla():
    gates = (-torch.rand(4, 128, 4, 64)).requires_grad_()
    return called(imported("fla.ops.gla.naive").naive_recurrent_gla, *(rand(4, 128, 4, 64) for _ in range(3)), gates)


@loop
def speechbrain():
    layer = definitions("speechbrain.nnet.RNN", "LiGRU_Layer").LiGRU_Layer(512, 512, 1, 8, 0.2, "tanh")
    x = rand(8, 100, 512)
    return lambda: (setattr(layer, "drop_mask_cnt", 0), layer(x))[1], [x, *layer.parameters()]


@loop
def tacotron2():
    sizes = 80, 1, 512, 1024, 2000, 0.1, True, 1024, 128, 32, 31, 0.1, 256, 0.5
    lengths = torch.tensor([60, *torch.randint(30, 61, (7,))])
    decoder = imported("torchaudio.models.tacotron2")._Decoder(*sizes)
    return called(decoder, rand(8, 60, 512), torch.randn(8, 80, 24), lengths)


@loop
def lfilter():
    function = definitions("torchaudio.functional.filtering", "_lfilter_core_generic_loop")._lfilter_core_generic_loop
    x, poles = torch.randn(8, 1, 4000), torch.tensor([[0.5, -0.9, 1.0]])
    return lambda: (y := torch.zeros(8, 1, 4002), function(x.clone(), poles, y))[0], []


@loop
def crf():
    from torchcrf import CRF

    model, scores, mask = CRF(17), rand(50, 32, 17), torch.arange(50)[:, None] < torch.randint(1, 51, (32,))
    return lambda: model._compute_normalizer(scores, mask), [scores, *model.parameters()]


@loop
def torch_kf():
    from torch_kf import GaussianState, KalmanFilter

    moves = torch.eye(4) + torch.eye(4).roll(2, 1).triu() / 9
    kalman, measures = (
        KalmanFilter(moves, torch.eye(4)[:2], torch.eye(4) / 9, torch.eye(2)),
        torch.randn(100, 100, 2, 1),
    )
    state = GaussianState(torch.zeros(100, 4, 1), torch.eye(4).repeat(100, 1, 1))
    return lambda: kalman.filter(state, measures, return_all=True).mean, []


@loop
def dreamer():
    models = imported("sheeprl.models.models")
    sampling = definitions("sheeprl.algos.dreamer_v2.utils", "compute_stochastic_state", **vars(torch.distributions))
    known = vars(models) | vars(sampling) | {"probs_to_logits": torch.distributions.utils.probs_to_logits}
    agent = definitions("sheeprl.algos.dreamer_v3.agent", "RSSM", "RecurrentModel", **known)
    posterior, prior = (models.MLP(size, 1024, [512], activation=nn.SiLU) for size in (1024, 512))
    model = agent.RSSM(agent.RecurrentModel(1024 + 6, 512, 512), posterior, prior, {})
    actions, seen, is_first = torch.randn(64, 16, 6), rand(64, 16, 512), (torch.rand(64, 16, 1) < 0.02).float()

    def run():
        initial, states = model.get_initial_states((1, 16)), []
        h, z = map(torch.zeros_like, initial)
        for t in range(64):
            h, z, _ = model.dynamic(z, h, actions[t : t + 1], seen[t : t + 1], is_first[t : t + 1], initial)
            states.append(h)
        return torch.cat(states)

    return run, [seen, *model.parameters()]


@loop
def torchrl():
    found = definitions(
        "torchrl.objectives.value.functional", "generalized_advantage_estimate", _transpose_time=lambda f: f
    )
    values, done = torch.randn(3, 16, 512, 1), torch.rand(16, 512, 1) < 0.02
    return lambda: found.generalized_advantage_estimate(0.99, 0.95, *values, done), []


@loop
def torchdiffeq():
    from torchdiffeq import odeint

    field, first, times = (
        nn.Sequential(nn.Linear(4, 50), nn.Tanh(), nn.Linear(50, 4)),
        rand(32, 4),
        torch.linspace(0, 2, 100),
    )
    return lambda: odeint(lambda _, y: field(y), first, times, method="rk4"), [first, *field.parameters()]


@loop
def neuralhydrology():
    class Base(nn.Module):
        output_size = 1

        def __init__(self, cfg):
            super().__init__()

    class Inputs(Base):
        statics_output_size, dynamics_output_size = 27, 5

        def forward(self, data, concatenate_output):
            return data

    known = {"BaseModel": Base, "InputLayer": Inputs, "Config": object, "get_head": lambda **_: lambda h: {}}
    found = definitions("neuralhydrology.modelzoo.ealstm", "EALSTM", "_DynamicGates", **known)
    model = found.EALSTM(types.SimpleNamespace(hidden_size=256, output_dropout=0.0, initial_forget_bias=3))
    return called(model, (torch.randn(270, 16, 5), torch.randn(16, 27)))


@loop
def gconv_gru():
    cell = imported("torch_geometric_temporal.nn.recurrent.gconv_gru").GConvGRU(4, 32, 2)
    x, edges, weights = rand(50, 20, 4), torch.randint(20, (2, 102)), torch.rand(102)

    def run():
        h, states = None, []
        for snapshot in x:
            h = cell(snapshot, edges, weights, h)
            states.append(h)
        return torch.stack(states)

    return run, [x, *cell.parameters()]


@loop
def metnet():
    return called(imported("metnet.layers.ConvLSTM").ConvLSTM(32, 32, 3, 1), rand(4, 10, 32, 32, 32))


@loop
def pypots():
    bare("pypots.nn.modules.grud")
    model = imported("pypots.nn.modules.brits.backbone").BackboneRITS(48, 35, 128)
    inputs = {
        "X": torch.randn(32, 48, 35),
        "missing_mask": torch.rand(32, 48, 35).round(),
        "deltas": torch.rand(32, 48, 35),
    }
    return called(model, {"forward": inputs}, "forward")


def contender(run, trained):
    def call():
        with torch.set_grad_enabled(bool(trained)):
            results = [leaf for leaf in tree_leaves(run()) if isinstance(leaf, torch.Tensor)]
        used = [leaf for leaf in results if leaf.requires_grad]
        if used and not upstream:
            upstream.extend(torch.randn(leaf.shape, generator=torch.Generator().manual_seed(0)) for leaf in used)
        grads = torch.autograd.grad(used, trained, upstream, allow_unused=True) if used else ()
        return [*results, *(grad for grad in grads if grad is not None)]

    upstream = []
    return call


def sensitivity(run, trained):
    """How far the results move when the trained tensors do by one unit in their last place."""
    expected, values = seeded(run), [tensor.data for tensor in trained]
    for tensor in trained:
        tensor.data = tensor.data * (1 + 2.0**-23)
    error = worst_error(seeded(run), expected)
    for tensor, value in zip(trained, values):
        tensor.data = value
    return error


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LOOPS, default=list(LOOPS), metavar="NAME")
    parser.add_argument("--seconds", type=float, default=2, help="for each loop")
    parser.add_argument("--inference", action="store_true")
    args = parser.parse_args(argv)
    warnings.filterwarnings("ignore", "anyrnn")  # the table gives the reasons
    print("The first call's extra time, a later call's time, and the package's time over that, with quartiles.")
    gains, compiles = [], []
    for name in args.only:
        torch.manual_seed(0)
        run, trained = LOOPS[name]()
        fused, trained = anyrnn.fuse(run), [] if args.inference else trained
        contenders = {"anyrnn": contender(fused, trained), "plain": contender(run, trained)}
        rounding = sensitivity(contenders["plain"], trained)
        expected, start = seeded(contenders["plain"]), time.perf_counter()
        first = seeded(contenders["anyrnn"])
        first_time = time.perf_counter() - start
        if (error := max(worst_error(found, expected) for found in (first, seeded(contenders["anyrnn"])))) > max(
            1e-5, 10 * rounding
        ):
            raise SystemExit(f"{name} differs from the package's own loop by {error:.1e} relative")
        times = take_turns(contenders, args.seconds, 5)
        ours, gain = statistics.median(times["anyrnn"]), ratio(times["plain"], times["anyrnn"])
        gains, compiles = [*gains, gain.median], [*compiles, first_time - ours]
        ways = {
            entry.reason or entry.backend: None for entry in anyrnn.report(fused) if "fewer" not in str(entry.reason)
        }
        print(f"  {name:<18}{compiles[-1]:5.1f} s {1e3 * ours:8.2f} ms  {gain!s:<24}", "; ".join(ways), flush=True)
    print(
        f"{sum(gain >= 2 for gain in gains)} of {len(gains)} gain 2x or more.",
        end=" ",
    )
    print(f"Geometric mean {geometric_mean(gains):.2f}x, least {min(gains):.2f}x.", end=" ")
    print(f"Median compile time {statistics.median(compiles):.1f} s.")


if __name__ == "__main__":
    # Kernels from an earlier run would hide the compile time.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANYRNN_CACHE_DIR"] = cache
        main()
