"""A program as text, which is how a compiled or exported graph holds it.

The text is `anyrnn-<version>:` and then JSON, deflated and in base64. The JSON has the nodes in order, the step and the
interface. Values that JSON lacks are lists that begin with a tag. It names no device: that is the tensors'.
"""

import base64
import dataclasses
import functools
import json
import os
import zlib
from typing import Any

import torch

from anyrnn._compiler.graph import Graph
from anyrnn._compiler.ir import (
    DRAWS,
    Argument,
    Check,
    Draw,
    Kind,
    Node,
    Number,
    Rows,
    StepGraph,
    TorchCall,
    Wanted,
    ancestors,
)
from anyrnn._compiler.ops import OPS
from anyrnn._compiler.program import Interface, Program
from anyrnn._compiler.views import Strides
from anyrnn._core.errors import NotFusable, OtherBranch
from anyrnn._core.specs import RowSpec
from anyrnn._torch import OpOverload

PREFIX = "anyrnn-1:"

_RECORDS = {kind.__name__: kind for kind in (Argument, Check, Draw, Interface, Number, Rows, RowSpec, Strides, Wanted)}
_DATACLASSES = {kind.__name__: kind for kind in (StepGraph, TorchCall)}
_NAMED = {
    "torch.tensor": torch.tensor,
    **{error.__name__: error for error in (IndexError, RuntimeError, ValueError, ZeroDivisionError, OtherBranch)},
    **{str(kind): kind for kind in Kind},
    **{
        str(value): value
        for value in vars(torch).values()
        if type(value) in (torch.dtype, torch.layout, torch.memory_format)
    },
}
_NAMES = {value: name for name, value in _NAMED.items()}


def to_text(program: Program) -> str:
    nodes = ancestors(program.step.nodes())
    numbers = {node: number for number, node in enumerate(nodes)}

    def encode(value: Any) -> Any:
        name = type(value).__name__
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Node):
            return ["node", numbers[value]]
        if name in _DATACLASSES:
            return [name, *(encode(getattr(value, field.name)) for field in dataclasses.fields(value))]
        if isinstance(value, (list, tuple)):
            return [name if name in _RECORDS or name == "list" else "tuple", *map(encode, value)]
        if isinstance(value, dict):
            return ["dict", *map(encode, value.items())]
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        if isinstance(value, torch.device):
            return ["device"]
        if isinstance(value, OpOverload):
            return ["op", *str(value).split(".")]
        if value in _NAMES:
            return ["named", _NAMES[value]]
        raise NotFusable(f"it passes an op a {name}, which cannot be saved")

    lines = [(n.op, n.args, n.params, n.shape, n.dtype, n.kind, os.path.basename(n.source)) for n in nodes]
    parts = [list(map(encode, lines)), encode(program.step), encode(program.interface._replace(frozen=False))]
    return PREFIX + base64.b64encode(zlib.compress(json.dumps(parts).encode())).decode()


@functools.lru_cache(maxsize=256)
def from_text(text: str, device: torch.device) -> Program:
    if not text.startswith(PREFIX):
        raise ValueError(f"this program was saved as {text.partition(':')[0][:20]!r}; upgrade anyrnn to load it")
    graph, nodes = Graph(), list[Node]()

    def decode(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        tag, items = value[0], list(map(decode, value[1:]))
        match tag:
            case "node":
                return nodes[items[0]]
            case "list":
                return items
            case "tuple":
                return tuple(items)
            case "dict":
                return dict(items)
            case "complex":
                return complex(*items)
            case "device":
                return device
            case "op":
                return functools.reduce(getattr, items, torch.ops)
            case "named":
                return _NAMED[items[0]]
        return _checked((_RECORDS | _DATACLASSES)[tag](*items))

    try:
        lines, step, interface = json.loads(zlib.decompress(base64.b64decode(text.removeprefix(PREFIX))))
        for line in lines:
            op, args, params, shape, dtype, kind, graph.source = decode(line)
            nodes.append(_checked(graph.add(op, args, params, shape, dtype, kind)))
        return Program(graph, decode(step), decode(interface))
    except (ValueError, TypeError, LookupError, AttributeError, zlib.error) as error:
        raise ValueError(
            f"anyrnn cannot load this program ({error!r}); it is damaged, or uses an op whose package is not imported"
        ) from error


def _checked(value: Any) -> Any:
    """What is written into generated code must be a name or a number, and nothing else."""
    numbers: Any = []
    if isinstance(value, Node):
        free = value.op in ("input", "const", "view", "checked", "torch") or value.params is None
        numbers = [*value.shape, *([] if free else value.params if type(value.params) is tuple else [value.params])]
        kind = {"view": Strides, "torch": TorchCall}.get(value.op, object)
        valid = value.op in OPS and isinstance(value.params, kind) and isinstance(value.dtype, torch.dtype)
    elif isinstance(value, TorchCall):
        numbers, valid = [value.result or 0, value.outer], all(name.isidentifier() for name in value.kwargs)
    elif isinstance(value, (Strides, Argument, Rows)):
        numbers = [number for field in value for number in (field if type(field) is tuple else [field or 0])]
        valid = True
    else:
        valid = not isinstance(value, Draw) or value.method in DRAWS
    if not valid or any(type(number) is not int for number in numbers):
        raise ValueError(f"a {type(value).__name__} is malformed")
    return value
