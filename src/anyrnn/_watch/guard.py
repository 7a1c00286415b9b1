"""Below autograd, keeps one op from writing to tensors that outlive a trial, and from torch's own generators."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyrnn._core.generators import devices_of, drawing_again, random_state
from anyrnn._torch import COMPOSITE_KEY, LightDispatchMode


class WriteRefused(Exception):
    """Raised before the op has run. Its argument is the tensor."""


class Draws:
    """Generators of a trial's own. To wind torch's back afterwards would repeat other threads' numbers."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def on(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


class WriteGuard(LightDispatchMode):
    def __init__(self, is_outside: Callable[[Tensor], bool], draws: Draws, alike: bool = False) -> None:
        """With `alike`, all elements of a draw are the same."""
        self._is_outside, self._draws, self._alike = is_outside, draws, alike
        self.written: list[Tensor] = []
        self.reads_values = False
        self.drawn: str | None = None  # the name of an op that drew

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _written(func, args, kwargs):
            self.written.append(tensor)
            if self._is_outside(tensor):
                raise WriteRefused(tensor)
        self.reads_values |= depends_on_values(func, args)
        if not draws(func, args, kwargs):
            return func(*args, **kwargs)
        self.drawn = self.drawn or func.overloadpacket.__name__
        result = self._draw(func, args, kwargs)
        if self._alike:
            for leaf in result if isinstance(result, tuple) else [result]:
                if leaf is not None and leaf.numel() and not leaf.is_complex():
                    leaf.copy_(leaf.max().expand_as(leaf))
        return result

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        like = next((arg.device for arg in args if isinstance(arg, Tensor)), "cpu")
        device = torch.device(kwargs.get("device") or like)
        if device.type == "meta":
            return func(*args, **kwargs)
        names, generator = [argument.name for argument in func._schema.arguments], self._draws.on(device)
        if "generator" in names:
            return func(*args[: names.index("generator")], **kwargs | {"generator": generator})
        if func.has_kernel_for_dispatch_key(COMPOSITE_KEY):  # it is made of ops that take one
            with self:
                return func._op_dk(COMPOSITE_KEY, *args, **kwargs)
        with drawing_again(device, generator.get_state()):
            result = func(*args, **kwargs)
            generator.set_state(random_state(device))
        return result


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = {argument.name: argument.default_value for argument in op._schema.arguments}
    given.update(zip(list(given), args), **kwargs)
    return given


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    normalises = "batch_norm" in op.__name__ and "backward" not in op.__name__
    if not op._schema.is_mutable and not normalises:
        return []
    given = _by_name(op, args, kwargs)
    names = [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]
    if normalises and given.get("training"):  # its schema does not own up to that
        names += ["running_mean", "running_var"]
    values = [given.get(name) for name in names]
    leaves = [leaf for value in values for leaf in (value if isinstance(value, (list, tuple)) else [value])]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def depends_on_values(op: Any, args: Any) -> bool:
    """It gives a number, or a tensor whose shape the values decide."""
    if op.overloadpacket.__name__ == "index":
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Ops such as attention are marked as random even when their dropout is off."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = _by_name(op, args, kwargs)
    return all(given.get(name, True) not in (0, False) for name in ("dropout_p", "dropout", "train", "training"))


# The beginnings of their names.
_ASSERTING = (
    *("__getitem__", "__setitem__", "index", "gather", "scatter", "take", "put", "embedding", "one_hot", "max_unpool"),
    *("multinomial", "bernoulli", "normal", "poisson", "binary_cross_entropy", "cross_entropy", "nll_loss"),
)


def checked_on_host() -> contextlib.AbstractContextManager[Any]:
    return _HostCheck() if len(devices_of(())) > 1 else contextlib.nullcontext()


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(is_on_gpu, value))
    return type(value) in (Tensor, nn.Parameter) and not (value.is_cpu or value.is_meta)


def _on_host(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_host, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


class _HostCheck(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        risky = args[1:2] if name.startswith("__") else [*args, *kwargs.values()]  # a plain slice is checked anyway
        if name.startswith(_ASSERTING) and is_on_gpu(risky):
            options = {key: _on_host(value) for key, value in kwargs.items() if key != "generator"}
            with torch.random.fork_rng([]), contextlib.suppress(NotImplementedError):
                func(*_on_host(args), **options)
        return func(*args, **kwargs)
