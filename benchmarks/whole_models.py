"""`fuse` on whole models of `transformers`, with random weights. The last two have no loop over time."""

import argparse
import copy
import statistics
import sys
import warnings

import torch
from measure import ratio, take_turns, worst_error

import anyrnn

sys.modules["torchaudio"] = None  # transformers would import it, and its CUDA build does not load beside a CPU torch

TEXT = {"vocab_size": 1000, "hidden_size": 256}
MODELS = {
    "Mamba": ("MambaForCausalLM", TEXT | {"num_hidden_layers": 4}),
    "RWKV": ("RwkvForCausalLM", TEXT | {"num_hidden_layers": 4}),
    "RecurrentGemma": (
        "RecurrentGemmaForCausalLM",
        TEXT | {"num_hidden_layers": 3, "lru_width": 256, "intermediate_size": 768, "num_attention_heads": 4},
    ),
    "GPT-2": ("GPT2LMHeadModel", {"vocab_size": 1000, "n_embd": 256, "n_layer": 12, "n_head": 4}),
    "ResNet": ("ResNetForImageClassification", {"depths": [2] * 4, "layer_type": "basic", "hidden_sizes": [64] * 4}),
}


def contender(model, x, trains):
    def run():
        with torch.set_grad_enabled(trains):
            y = model(x, **({"use_cache": not trains} if model.can_generate() else {})).logits
        grads = torch.autograd.grad(y, list(model.parameters()), y.detach().cos(), allow_unused=True) if trains else ()
        return [y, *(grad for grad in grads if grad is not None)]

    return run


def main(argv=None):
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--seconds", type=float, default=4, help="for each figure")
    args = parser.parse_args(argv)
    warnings.filterwarnings("ignore", "anyrnn")
    transformers.logging.set_verbosity_error()
    print("The plain model's time over the fused one's, in training and in inference, on 2 rows of 128 tokens.")
    for name in args.only:
        torch.manual_seed(0)
        kind = getattr(transformers, MODELS[name][0])
        plain = kind(kind.config_class(**MODELS[name][1])).eval()
        fused, line = anyrnn.fuse(copy.deepcopy(plain)), f"  {name:<16}"
        x = torch.randn(2, 3, 96, 96) if name == "ResNet" else torch.randint(3, 1000, (2, 128))
        for trains in (True, False):
            contenders = {"anyrnn": contender(fused, x, trains), "plain": contender(plain, x, trains)}
            if (error := max(worst_error(contenders["anyrnn"](), contenders["plain"]()) for _ in range(2))) > 1e-4:
                raise SystemExit(f"{name} differs from the plain model by {error:.1e} relative")
            times = take_turns(contenders, args.seconds)
            line += (
                f"{1e3 * statistics.median(times['anyrnn']):8.1f} ms  {ratio(times['plain'], times['anyrnn'])!s:<24}"
            )
        if plain.can_generate():
            texts = [model.generate(x[:, :40], max_new_tokens=16, do_sample=False) for model in (plain, fused)]
            if not torch.equal(*texts):
                raise SystemExit(f"{name} generates other tokens")
        print(line, sum(entry.backend == "fused" for entry in anyrnn.report(fused)), "loop(s) fused", flush=True)


if __name__ == "__main__":
    main()
