"""Weights that torch's own utilities derive from others, computed once for a call and not at every step."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from anyrnn._cell.replica import replicate
from anyrnn._torch import is_caching
from anyrnn._watch.snapshot import ObjectSnapshot


def _pure_hooks(module: nn.Module) -> dict[int, Any]:
    """These set an attribute from the weights alone, and so come to the same at every step."""
    pure = (WeightNorm, prune.BasePruningMethod) + (() if module.training else (SpectralNorm,))
    return {key: hook for key, hook in module._forward_pre_hooks.items() if isinstance(hook, pure)}


def _derives(hook: Any) -> tuple[str, list[str]] | None:
    """The attribute that one of torch's hooks sets, and the parameters that it reads for that."""
    if isinstance(hook, prune.BasePruningMethod):
        return hook._tensor_name, [f"{hook._tensor_name}_orig"]
    if isinstance(hook, (WeightNorm, SpectralNorm)):
        return hook.name, [f"{hook.name}_{suffix}" for suffix in ("g", "v", "orig")]
    return None


def left_by_hooks(cell: nn.Module) -> set[int]:
    """The ids of the weights that such hooks have last set, which no later step will read."""
    hooks = [(module, _derives(hook)) for module in cell.modules() for hook in module._forward_pre_hooks.values()]
    return {id(vars(module).get(derives[0])) for module, derives in hooks if derives}


def with_weights_derived(cell: nn.Module) -> nn.Module | None:
    """A copy that holds those weights as plain tensors, with their graph. None if the cell has none.

    It lacks what they are derived from, so that a step that would swap those fails, and is left to the loop.
    """
    copies: dict[int, Any] = {}
    reached = ObjectSnapshot(cell).modules
    if not is_caching() and not any(map(_pure_hooks, (*cell.modules(), *reached))):
        return None
    replicate(cell, lambda tensor: tensor, copies)
    modules = [module for module in dict.fromkeys([*cell.modules(), *reached]) if id(module) in copies]
    hooks = list(map(_pure_hooks, modules))
    cached = [is_caching() and parametrize.is_parametrized(module) for module in modules]
    if not any(hooks) and not any(cached):
        return None
    for module, own in zip(modules, hooks):
        for hook in own.values():
            hook(module, ())
    copies.clear()
    replica = replicate(cell, lambda tensor: tensor, copies)
    for module, own, is_cached in zip(modules, hooks, cached):
        copy = copies[id(module)]
        for key in own:
            name, sources = _derives(copy._forward_pre_hooks.pop(key)) or ("", [])
            copy._parameters[name] = vars(copy).pop(name)
            for source in sources:
                copy._parameters.pop(source, None)
        if is_cached:
            names = list(copy._modules.pop("parametrizations")._modules)
            copy.__class__ = parametrize.type_before_parametrizations(module)
            copy._parameters.update({name: getattr(module, name) for name in names})
    return replica
