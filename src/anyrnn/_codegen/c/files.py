"""Puts the header and the source of an export together."""

import math
import re
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import torch
from torch import Tensor

from anyrnn._codegen.c.loops import BAD_INDEX, BAD_VALUE
from anyrnn._codegen.c.lower import Lowered, spaced
from anyrnn._codegen.c.stages import Stages, Stream
from anyrnn._codegen.c.storage import ALIGNMENT, BYTES, Scratch, Tables
from anyrnn._codegen.c.text import INTEGERS, Place, Text, ctype_of, for_comment, words
from anyrnn._compiler.ir import Node, Shape, StepGraph, ancestors

# A block is as long as fits the first of these. Where products or tiles need more steps, it may fill the second.
BLOCK_BYTES, LARGE_BLOCK_BYTES = 4 << 10, 1 << 20
MAX_BLOCK, PRODUCT_BLOCK, TILE_BLOCK = 64, 16, 32
# What an optimising compiler may spill, beside the arrays: in all, and for each pass.
SPILL_BYTES, PASS_SPILL_BYTES = 2048, 256


class Pointer(NamedTuple):
    """One of the caller's tensors, as it has one step of one row."""

    name: str
    shape: Shape
    dtype: torch.dtype

    @property
    def ctype(self) -> str:
        return "uint8_t" if self.dtype is torch.bool else ctype_of(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (1 + self.dtype.is_complex)

    def described(self, leading: str = "") -> str:
        axes = leading + "".join(f"[{size}]" for size in self.shape)
        kind = "[2], real and imaginary" if self.dtype.is_complex else ", each 0 or 1" * (self.dtype is torch.bool)
        return f"{axes or '[1]'}{kind}"


class Export(NamedTuple):
    name: str
    title: str  # of the cell
    steps: list[Lowered]  # if there are two, the first is for a stream's first step
    sequences: list[Pointer]
    context: list[Pointer]
    outputs: list[Pointer]
    state: list[tuple[str, Tensor]]  # the name and the initial value of each real leaf


def write_files(export: Export) -> tuple[str, str]:
    """The header and the source."""
    writer = _Writer(export)
    source = writer.source()
    return writer.header(), source


def _with_pointers(lowered: Lowered, export: Export) -> StepGraph:
    """Its inputs and outputs are as the caller has them: bools as bytes, and complex numbers as pairs."""
    graph, given, results = lowered.graph, iter(lowered.inputs), iter(lowered.outputs)
    inputs, outputs, new = [], [], dict[Node, Node]()
    for at, pointer in enumerate(export.sequences + export.context, len(lowered.inputs)):
        node = next(given)
        if pointer.dtype.is_complex:
            inputs.append(pairs := graph.input("inputs", at, (pointer.size,), node.dtype))
            new |= {part: graph.view(pairs, spaced(node.shape, own)) for own, part in enumerate([node, next(given)])}
        elif pointer.dtype is torch.bool:
            inputs.append(graph.input("inputs", at, node.shape, torch.uint8))
            new[node] = graph.cast(inputs[-1], torch.bool)
        else:
            inputs.append(node)
    for node in ancestors([*lowered.outputs, *lowered.next_state]):
        if any(arg in new for arg in node.args):
            new[node] = graph.rebuild(node, [new.get(arg, arg) for arg in node.args])
    for pointer in export.outputs:
        parts = [new.get(node := next(results), node) for _ in range(1 + pointer.dtype.is_complex)]
        whole = graph.for_each_row(lowered.interleaved(*parts) if len(parts) > 1 else parts[0])
        outputs.append(graph.pointwise("copy", whole) if whole.op == "input" else whole)
    following = [graph.for_each_row(new.get(node, node)) for node in lowered.next_state]
    context = inputs[len(export.sequences) :]
    return StepGraph([], inputs, lowered.state, [], [], outputs, following, [], [], [], context, [])


class _Writer:
    def __init__(self, export: Export) -> None:
        self._export, self._name, self._tables, self._scratch = export, export.name, Tables(), Scratch()
        self._pointers = [*export.sequences, *export.context, *export.outputs]
        self._initial = [value for _, value in export.state]
        self._tiled: set[int] = set()
        self._has_products = False

    def _signature(self, name: str) -> str:
        outputs = self._export.outputs
        pointers = [f"{'const ' * (each not in outputs)}{each.ctype} *{each.name}" for each in self._pointers]
        return f"int {name}({', '.join([f'{self._name}_state *s', 'int steps', *pointers])})"

    def source(self) -> str:
        name, steps, text = self._name, self._export.steps, Text()
        if len(steps) == 1:
            self._write_run(text, self._signature(f"{name}_run"), steps[0])
        else:
            self._write_run(text, f"static {self._signature('first_step')}", steps[0])
            self._write_run(text, f"static {self._signature('later_steps')}", steps[1])
            self._write_dispatch(text)
        text(f"void {name}_init({name}_state *s)")
        with text.block():
            text("memset(s, 0, sizeof *s);")
            for (member, _), value in zip(self._export.state, self._initial):
                if value.any() or value.signbit().any():
                    table = self._tables.add(value, "int64_t" if value.dtype in INTEGERS else "float")
                    text(f"memcpy(s->{member}, {table.pointer}, sizeof s->{member});")
        includes = [f'#include "{name}.h"\n', *(f"#include <{header}.h>" for header in ("math", "string"))]
        parts = [self._title(), "\n".join(includes), *_runtime(words(str(text))), *self._tables.definitions, str(text)]
        return "\n\n".join(parts) + "\n"

    def _write_dispatch(self, text: Text) -> None:
        arguments = ", ".join(pointer.name for pointer in self._pointers)
        text(self._signature(f"{self._name}_run"))
        with text.block():
            text("int status = 0;")
            with text.block("if (steps > 0 && !s->has_begun)"):
                text(f"status = first_step(s, 1, {arguments});", "s->has_begun = 1;", "steps--;")
                text(*(f"{each.name} += {each.size};" for each in self._export.sequences + self._export.outputs))
            text(f"return status | later_steps(s, steps, {arguments});")
        text("")

    def _write_run(self, text: Text, signature: str, lowered: Lowered) -> None:
        export, step, block = self._export, _with_pointers(lowered, self._export), f"{self._name}_BLOCK"
        self._scratch.begin_function()
        stages = Stages(lowered, step, [f"s->{name}" for name, _ in export.state], self._tables, self._scratch, block)
        for node, pointer in zip(step.inputs, self._pointers):
            stages.streams[node] = Stream(Place(pointer.name, pointer.ctype), pointer.size * (node not in step.context))
        body, each_block = Text(1), Text(2)
        stages.write(body, each_block, may_slice=len(export.steps) == 1)
        read = words(f"{body}\n{each_block}")
        unread = [each for each in export.sequences + export.context if each.name not in read]
        for at, (tiles, port) in stages.tiled.items():
            self._tiled.add(at)
            self._initial[at] = tiles.arranged(self._initial[at], port)
        self._has_products |= any(line.startswith(" " * 8 + "product(") for line in each_block.lines)
        with body.block("while (steps > 0)"):
            body(f"const int n = steps < {block} ? steps : {block};")
            body.lines += each_block.lines
            body("", "/* The outputs go last, so that one may lie where an input does. */")
            for node, pointer in zip(stages.outputs, export.outputs):
                (start, ctype), pitch = stages.streams[node]
                if (ctype, pitch) == (pointer.ctype, pointer.size):
                    body(f"memmove({pointer.name}, {start}, (size_t)n * {pitch} * sizeof *{pointer.name});")
                    continue
                with body.loop("t", "n"), body.loop("i", pointer.size):
                    body(f"{pointer.name}[t * {pointer.size} + i] = ({pointer.ctype})({start})[t * {pitch} + i];")
            body(*(f"{each.name} += n * {each.size};" for each in export.sequences + export.outputs), "steps -= n;")
        used = words(str(body))
        text(signature)
        with text.block():
            for arena in sorted(used.intersection(self._scratch.sizes)):
                is_float = arena.endswith("floats")
                text(
                    f"float *const {arena} = aligned(s->{arena});"
                    if is_float
                    else f"int64_t *const {arena} = s->{arena};"
                )
            text("int status = 0;", *(f"(void){each.name};" for each in unread))
            text.lines += body.lines
            text("return status;")
        text("")

    def _title(self) -> str:
        return f"/* {for_comment(self._export.title)}, exported by anyrnn. */"

    def _block(self) -> int:
        sizes = self._scratch.sizes
        nbytes = max(4 * sizes["block_floats"] + 8 * sizes["block_integers"], 1)
        least = TILE_BLOCK if self._tiled else PRODUCT_BLOCK if self._has_products else 1
        steps = min(max(BLOCK_BYTES // nbytes, min(least, LARGE_BLOCK_BYTES // nbytes), 1), MAX_BLOCK)
        return steps if steps < 4 else steps // 4 * 4

    def _members(self) -> tuple[list[str], int]:
        """With the size of the struct."""
        members = []  # the type, the length, its text, and a comment
        for at, (name, value) in enumerate(self._export.state):
            shape = Pointer(name, tuple(value.shape), value.dtype).described() + ", tile after tile" * (
                at in self._tiled
            )
            members.append(
                ("int64_t" if value.dtype in INTEGERS else "float", value.numel(), f"{name}[{value.numel()}]", shape)
            )
        if len(self._export.steps) > 1:
            members.append(("int32_t", 1, "has_begun", "the first step differs"))
        for arena, size in sorted(self._scratch.sizes.items()):
            spare, per_step = (ALIGNMENT - 1) * arena.endswith("floats"), arena.startswith("block")
            length = f"{size}{f' * {self._name}_BLOCK' * per_step}{f' + {spare}' * (spare > 0)}"
            count = size * (self._block() if per_step else 1) + spare
            members.append(("float" if spare else "int64_t", count, f"{arena}[{length}]", "scratch"))
        nbytes = 0
        for ctype, count, _, _ in members:
            nbytes += -nbytes % BYTES[ctype] + count * BYTES[ctype]
        lines = [f"{ctype} {declared}; /* {comment} */" for ctype, _, declared, comment in members]
        return lines, nbytes + -nbytes % max(BYTES[ctype] for ctype, *_ in members)

    def header(self) -> str:
        name, export, (members, nbytes) = self._name, self._export, self._members()
        width = max(len(pointer.name) for pointer in self._pointers)
        pointers = [
            f" *   {each.name:<{width}}  {each.ctype} {each.described('' if each in export.context else '[steps]')}"
            for each in self._pointers
        ]
        return _HEADER.format(
            title=self._title(),
            name=name,
            weights=self._tables.nbytes,
            state=nbytes,
            stack=self._scratch.stack_bytes + SPILL_BYTES + PASS_SPILL_BYTES * self._scratch.passes,
            block=self._block(),
            bad_index=BAD_INDEX,
            bad_value=BAD_VALUE,
            members="\n".join(f"    {line}" for line in members),
            pointers="\n".join(pointers),
            run=self._signature(f"{name}_run"),
        )


def _runtime(used: set[str]) -> Sequence[str]:
    """Its definitions, and those of its functions that these words need. Each comes after those that it calls."""
    kept = []
    for part in reversed(resources.files(__package__).joinpath("runtime.h").read_text("ascii").strip().split("\n\n")):
        function = re.search(r"^(?:INLINE|static) \w+ \*?(\w+)\(", part, re.MULTILINE)
        if function is None or function[1] in used:
            kept.append(part)
            used = used | words(part)
    return kept[::-1]


_HEADER = """{title}

/* Memory, in bytes:
 *   weights  {weights}, all const
 *   state    {state} for each stream
 *   stack    under {stack} in an optimised build
 * Nothing here allocates, locks or writes to a global. */

#ifndef ANYRNN_{name}_H
#define ANYRNN_{name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* So many steps are taken together. Any number from 1 works: a lower one makes the state smaller, and runs slower. */
#define {name}_BLOCK {block}

/* The bits of what {name}_run returns. */
#define {name}_BAD_INDEX {bad_index} /* an index was out of range, and entry 0 was read in its place */
#define {name}_BAD_VALUE {bad_value} /* an assert failed, or the data took a branch that was not exported */

/* One stream. It is plain data, which may be copied. */
typedef struct {name}_state {{
{members}
}} {name}_state;

/* Sets a stream to the cell's initial state. */
void {name}_init({name}_state *s);

/* Takes any number of steps. Each array is dense, with its last axis side by side:
{pointers}
 * An output may lie where an input of its size does.
 * It returns 0 if all went well. Otherwise the outputs and the state are not the cell's. */
{run};

#ifdef __cplusplus
}}
#endif

#endif
"""
