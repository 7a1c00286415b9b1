"""Writes a pass as C loops. Floats and bools run on vectors along one axis; integers and tiny passes, one by one."""

import contextlib
import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from anyrnn._codegen.c.text import INTEGERS, Place, Text, address, for_comment, literal, offset
from anyrnn._compiler.ir import Node, ancestors
from anyrnn._compiler.ops import FUNCTIONS, REDUCTIONS, RUNNING
from anyrnn._compiler.passes import WHOLE, Pass
from anyrnn._compiler.views import Strides, dense_strides

BAD_INDEX, BAD_VALUE = 1, 2
# The widest vector, and the ops that a function or a strided access costs.
LANES, FUNCTION_COST, STRIDED_COST = 16, 12, 16
# The sums of so many columns are to stay in registers.
MAX_UNROLLED = 128

_OWN_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITS = {"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}"}
_ANY = {"copy": "{}", **{name: f"{{}} {sign} {{}}" for name, sign in _COMPARISONS.items()}}
_ARITHMETIC = {**_ANY, "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-({})"}
_BOOLS = {**_ANY, **_BITS, "bitwise_not": "{} == 0", "add": "{} | {}", "maximum": "{} | {}"}
_BOOLS |= {"mul": "{} & {}", "minimum": "{} & {}"}
_INTEGERS = {**_ANY, **_BITS, "bitwise_not": "~{}", "maximum": "{0} > {1} ? {0} : {1}"}
_INTEGERS |= {"minimum": "{0} < {1} ? {0} : {1}", "quotient": "quotient({}, {})", "neg": "0 - (uint64_t){}"}
# Signed overflow is undefined in C, and wraps in torch.
_INTEGERS |= {
    name: f"(uint64_t){{}} {sign} (uint64_t){{}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))
}
_INTEGERS["abs"] = "{0} < 0 ? 0 - (uint64_t){0} : (uint64_t){0}"
_IN_LIBRARY = {"abs": "fabsf", "round": "rintf"}


def domain_of(node: Node) -> bool:
    """Whether it has to do with integers."""
    return any(value.dtype in INTEGERS for value in (node, *(node.args if node.op not in WHOLE else ())))


def write_pass(
    text: Text,
    item: Pass,
    memory: Mapping[Any, Place],
    in_memory: Collection[Node],
    layouts: Mapping[Any, Strides],
    packed: Callable[[Node], str],
) -> None:
    """`layouts` has those of results that do not lie densely. `packed` names a product's weight."""
    whole = [node for node in item.nodes if node.op in WHOLE]
    roots = [*(store.value for store in item.stores), *(arg for node in item.nodes for arg in node.args)]
    nodes = whole or [node for node in ancestors(roots, in_memory) if node not in in_memory] + item.nodes
    text(comment_on(nodes))
    if not whole:
        _Loops(text, item, memory, in_memory, layouts).write()
        return
    node = whole[0]
    source, *others = (_start(memory, arg) for arg in node.args[: 1 if node.op == "matmul" else 2])
    if node.op == "matmul":
        m, k, n = node.params
        text(f"product({memory[node].pointer}, {source.pointer}, {k}, {packed(node)}, {m}, {k}, {n});")
    elif node.op in RUNNING:
        _write_running(text, node, memory[node], source)
    else:
        _write_indexed(text, node, memory[node], source, others[0])


def comment_on(nodes: Collection[Node]) -> str:
    ops = dict.fromkeys(node.op for node in nodes if node.op not in ("view", "const", "copy"))
    sources = [os.path.basename(node.source) for node in nodes if node.op in ops and node.source]
    return f"/* {for_comment(', '.join(ops) or 'copy')}{''.join(f' ({for_comment(s)})' for s in sources[-1:])} */"


def _start(memory: Mapping[Any, Place], node: Node) -> Place:
    if node in memory:
        return memory[node]
    return memory[node.base]._replace(pointer=address(memory[node.base].pointer, node.params.offset))


def _at(place: Place, index: str) -> str:
    return f"({place.pointer})[{index}]" if " " in place.pointer else f"{place.pointer}[{index}]"


def _write_indexed(text: Text, node: Node, result: Place, source: Place, index: Place) -> None:
    width = node.params[1]
    if node.op == "put":
        text(f"memset({result.pointer}, 0, {node.size} * sizeof({result.ctype}));")
    here, there = offset(("i", width), ("j", width > 1)), offset((_at(index, "i"), width), ("j", width > 1))
    with text.loop("i", node.args[1].size), text.loop("j", width) if width > 1 else contextlib.nullcontext():
        if node.op == "take":
            text(f"{_at(result, here)} = {_at(source, there)};")
        else:
            total = _scalar(
                "maximum" if node.dtype is torch.bool else "add",
                torch.float32 if result.ctype == "float" else node.dtype,
            )
            text(f"{_at(result, there)} = {total.format(_at(result, there), _at(source, here))};")


def _write_running(text: Text, node: Node, result: Place, source: Place) -> None:
    """Floats are combined in float64, as torch does."""
    length, inner = node.shape[node.params], dense_strides(node.shape)[node.params]
    index = offset(("i", length * inner), ("k", inner), ("j", 1))
    with text.loop("i", node.size // (length * inner)), text.loop("j", inner):
        text(f"{'double' if result.ctype == 'float' else 'int64_t'} total = {int(node.op == 'cumprod')};")
        with text.loop("k", length):
            text(f"total = {_scalar(RUNNING[node.op], node.dtype).format('total', _at(source, index))};")
            text(f"{_at(result, index)} = ({result.ctype})total;")


def _scalar(op: str, dtype: torch.dtype) -> str:
    """`dtype` is that of the last operand."""
    if op == "where":
        return "{} ? {} : {}"
    if dtype is torch.bool:
        return _BOOLS[op]
    if dtype in INTEGERS:
        return _INTEGERS[op] if op in _ANY else f"({INTEGERS[dtype]})({_INTEGERS[op]})"
    if op in _ARITHMETIC:
        return _ARITHMETIC[op]
    if op in ("maximum", "minimum"):
        return f"first(vec_{op}(splat({{}}), splat({{}})))"
    if op in _OWN_FUNCTIONS:
        return f"first(vec_{op}(splat({{}})))"
    return f"{_IN_LIBRARY.get(op, f'{op}f')}({', '.join(['{}'] * _arity(op))})"


def _vector(op: str, dtype: torch.dtype) -> str:
    if op == "where":
        return "choose_mask({}, {}, {})" if dtype is torch.bool else "choose({}, {}, {})"
    if dtype is torch.bool or op in _ARITHMETIC:
        return _scalar(op, dtype)
    operands = ", ".join(["{}"] * _arity(op))
    if op in (*_OWN_FUNCTIONS, "maximum", "minimum", "abs", "copysign"):
        return f"vec_{op}({operands})"
    return f"each_lane{_arity(op)}({_IN_LIBRARY.get(op, f'{op}f')}, {operands})"


def _arity(op: str) -> int:
    return 2 if op in ("pow", "fmod", "hypot", "copysign", "atan2", "maximum", "minimum") else 1


def _neutral(node: Node) -> float:
    if node.op in ("sum", "dot"):
        return 0
    if node.dtype is torch.bool:
        return node.op == "amin"
    if node.dtype in INTEGERS:
        return torch.iinfo(node.dtype).max if node.op == "amin" else torch.iinfo(node.dtype).min
    return math.inf if node.op == "amin" else -math.inf


class _Loops:
    def __init__(
        self,
        text: Text,
        item: Pass,
        memory: Mapping[Any, Place],
        in_memory: Collection[Node],
        layouts: Mapping[Any, Strides],
    ) -> None:
        self._text, self._item, self._memory = text, item, memory
        roots = [*(store.value for store in item.stores), *(arg for node in item.nodes for arg in node.args)]
        views = {node for node in ancestors(roots, in_memory) if node.op == "view"}
        self._nodes = ancestors(roots, {*in_memory, *views})
        dense = Strides.dense(item.shape)
        # By node for a load, and by position for a store.
        self._layouts: dict[Any, Strides] = {node: node.params for node in views.intersection(self._nodes)}
        self._layouts |= {node: dense for node in self._nodes if node in in_memory}
        self._layouts |= {at: layouts.get(store.target, store.layout) for at, store in enumerate(item.stores)}
        for node in item.nodes:
            strides = [*dense_strides(node.shape)]
            strides.insert(node.params, 0)
            self._layouts[node] = Strides(item.shape, tuple(strides))
        self._shape, self._axis = list(item.shape), item.axis
        self._merge_axes()
        self._along = None if item.domain else self._choose_axis()
        self._indices = [f"i{axis}" for axis in range(len(self._shape))]
        self._broadcasts = [node for node in self._nodes if self._is_broadcast(node)]

    def _is_broadcast(self, node: Node) -> bool:
        """Whether it is a load of one number for all lanes."""
        return self._along is not None and node in self._layouts and not self._layouts[node].strides[self._along]

    def _merge_axes(self) -> None:
        for axis in reversed(range(len(self._shape) - 1)):
            size, layouts = self._shape[axis + 1], self._layouts
            if self._axis in (axis, axis + 1) or any(s[axis] != size * s[axis + 1] for _, s, _ in layouts.values()):
                continue
            self._shape[axis : axis + 2] = [self._shape[axis] * size]
            self._axis = self._axis - 1 if self._axis is not None and self._axis > axis else self._axis
            for key, layout in layouts.items():
                layouts[key] = layout._replace(strides=layout.strides[:axis] + layout.strides[axis + 1 :])

    def _choose_axis(self) -> int | None:
        """That of the vectors, if those repay."""
        ops = sum(FUNCTION_COST if node.op in FUNCTIONS else 1 for node in self._nodes) + len(self._item.stores)

        def cost(axis: int) -> float:
            size, strided = self._shape[axis], sum(strides[axis] > 1 for _, strides, _ in self._layouts.values())
            extra = (STRIDED_COST * min(size, LANES) / LANES) * strided + 2 * len(self._layouts) * (size < 4)
            return (-(-size // LANES) * (ops + extra) + 8 * (axis == self._axis)) / size

        best = min(reversed(range(len(self._shape))), key=cost, default=None)
        return best if best is not None and cost(best) < ops else None

    def _loop(self, axis: int, unrolls: bool = False) -> contextlib.ExitStack:
        stack, index, size = contextlib.ExitStack(), self._indices[axis], self._shape[axis]
        if axis != self._along:
            stack.enter_context(self._text.loop(index, size))
            return stack
        pragma = "UNROLLED " if unrolls and size <= MAX_UNROLLED else ""
        head = f"{pragma}for (int {index} = 0; {index} < {size}; {index} += LANES)"
        stack.enter_context(self._text.block(head))
        self._count = f"LANES_AT({index}, {size})" if size % LANES else "LANES"
        return stack

    def write(self) -> None:
        text, axis, along, reductions = self._text, self._axis, self._along, self._item.nodes
        with contextlib.ExitStack() as stack:
            outer = [each for each in range(len(self._shape)) if each not in (axis, along)]
            for each in outer:
                stack.enter_context(self._loop(each))
            if not outer and (axis is not None or along is None or self._broadcasts):
                stack.enter_context(text.block())
            if axis is None:
                self._inner_loop(along)
            elif along in (None, axis):
                for node in reductions:
                    text(f"{self._type(node)} {_name(node)} = {self._constant(_neutral(node), node)};")
                self._inner_loop(axis)
                for node in reductions:
                    self._finish(node)
            else:
                with self._loop(along, unrolls=True):
                    for node in reductions:
                        self._store(self._memory[node], node, node, self._constant(_neutral(node), node))
                with self._loop(axis):
                    self._inner_loop(along, unrolls=True)

    def _inner_loop(self, axis: int | None, unrolls: bool = False) -> None:
        # Left inside, these would be loaded again after each store, which the compiler must assume to alias them.
        for node in self._broadcasts:
            self._define(node)
        with contextlib.nullcontext() if axis is None else self._loop(axis, unrolls):
            self._body()

    def _define(self, node: Node) -> None:
        value = self._load(node) if node in self._layouts else self._computed(node)
        self._text(f"const {self._type(node)} {_name(node)} = {value};")

    def _type(self, node: Node) -> str:
        if node.dtype in INTEGERS:
            return "int64_t"
        scalar, vector = ("int", "mask") if node.dtype is torch.bool else ("float", "vec")
        return scalar if self._along is None else vector

    def _constant(self, value: float, like: Node) -> str:
        if like.dtype in INTEGERS or (like.dtype is torch.bool and self._along is None):
            return literal(value, "int")
        if self._along is None:
            return literal(value)
        return f"splat({literal(value)})" + " != 0.0f" * (like.dtype is torch.bool)

    def _access(self, place: Place, key: Any) -> tuple[str, str, int]:
        """The element, its address, and the stride along the vector."""
        _, strides, start = self._layouts[key]
        terms: list[tuple[str, int] | int] = [*zip(self._indices, strides), start]
        stride = 0 if self._along is None else strides[self._along]
        return _at(place, offset(*terms)), address(place.pointer, *terms), stride

    def _load(self, node: Node) -> str:
        element, start, stride = self._access(self._memory[node if node in self._memory else node.base], node)
        if stride:
            element = f"load({start}, {self._count})" if stride == 1 else f"gather({start}, {stride}, {self._count})"
        elif self._along is not None:
            element = f"splat({element})"
        return f"{element} != 0.0f" if node.dtype is torch.bool else element

    def _store(self, place: Place, key: Any, like: Node, value: str) -> None:
        element, start, stride = self._access(place, key)
        if like.dtype is torch.bool:
            value = f"({value}) ? 1.0f : 0.0f" if self._along is None else f"ones_where({value})"
        if self._along is None:
            self._text(f"{element} = {value};")
        elif stride == 1:
            self._text(f"store({start}, {value}, {self._count});")
        else:
            self._text(f"scatter({start}, {stride}, {value}, {self._count});")

    def _apply(self, op: str, dtype: torch.dtype, *args: str) -> str:
        return (_scalar if self._along is None else _vector)(op, dtype).format(*args)

    def _body(self) -> None:
        """All loads come before the stores, which may write over them."""
        text = self._text
        for node in self._nodes:
            if node not in self._broadcasts:
                self._define(node)
        for node in self._item.nodes:
            args, name = list(map(_name, node.args)), _name(node)
            term = f"({self._apply('mul', node.dtype, *args)})" if node.op == "dot" else args[0]
            if self._along not in (None, self._axis):
                text(f"const {self._type(node)} {name} = {self._load(node)};")
                self._store(self._memory[node], node, node, self._apply(REDUCTIONS[node.op], node.dtype, name, term))
                continue
            if self._along is not None and self._count != "LANES":
                unused = f"({self._constant(_neutral(node), node)})"
                term = f"({self._apply('where', node.dtype, f'first_lanes({self._count})', term, unused)})"
            text(f"{name} = {self._apply(REDUCTIONS[node.op], node.dtype, name, term)};")
        for at, store in enumerate(self._item.stores):
            self._store(self._memory[store.target], at, store.value, _name(store.value))

    def _finish(self, node: Node) -> None:
        if self._along is None:
            self._store(self._memory[node], node, node, _name(node))
            return
        lanes = f"ones_where({_name(node)})" if node.dtype is torch.bool else _name(node)
        op = {"amax": "maximum", "amin": "minimum"}.get(node.op, "maximum" if node.dtype is torch.bool else "sum")
        self._text(f"{self._access(self._memory[node], node)[0]} = {op}_of_lanes({lanes});")

    def _computed(self, node: Node) -> str:
        args = list(map(_name, node.args))
        if node.op == "const":
            return self._constant(node.params, node)
        if node.op == "checked":
            fails = f"!{args[0]}"
            if self._along is not None:
                fails = f"any_fails({args[0]}, {self._count})"
            self._text(f"if ({fails}) status |= {BAD_INDEX if node.params.error is IndexError else BAD_VALUE};")
            return self._apply("where", node.dtype, *args, f"({self._constant(node.params.harmless, node)})")
        if node.op != "cast":
            return self._apply(node.op, node.args[-1].dtype, *args)
        source = node.args[0].dtype
        if node.params:
            rounding = f"rounded_to_{node.params}"
            return f"{rounding}({args[0]})" if self._along is None else f"each_lane1({rounding}, {args[0]})"
        if node.dtype is torch.bool:
            return f"{args[0]} != {'0' if source in INTEGERS else '0.0f'}"
        if node.dtype in INTEGERS:
            return f"({INTEGERS[node.dtype]}){f'to_integer({args[0]})' if source.is_floating_point else args[0]}"
        return f"(float){args[0]}" if self._along is None else f"ones_where({args[0]})"


def _name(node: Node) -> str:
    return f"v{node.index}"
