"""One sweep of one call: its memory, and its launches in order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anyrnn._codegen.triton import graphs
from anyrnn._codegen.triton.frames import INDICES, NUMBERS, Kernel
from anyrnn._codegen.triton.ops import stored_as
from anyrnn._codegen.triton.plan import LaunchPlan, Segment, of_rows, of_tokens
from anyrnn._codegen.triton.products import is_tf32, to_tf32
from anyrnn._codegen.triton.source import Buffer
from anyrnn._codegen.triton.walk import Phase, Walk, dense
from anyrnn._compiler.compound import failure
from anyrnn._compiler.evaluate import Values
from anyrnn._compiler.ir import Node

allocate = torch.empty


class Launch:
    def __init__(self, plan: LaunchPlan, walk: Walk, shared: Values, learns: bool = False) -> None:
        """With `learns`, gradients of the initial state are added up."""
        self._plan, self._walk, self._shared = plan, walk, shared
        self._memory: dict[str, Tensor] = {}
        self._zero_where_idle: set[Node] = set()
        self._failed: dict[Kernel, Tensor] = {}
        self._sources = torch.arange(walk.rows, device=walk.device)
        self._cursors = torch.empty_like(self._sources)
        self._learns = learns
        self._results: list[tuple[Node, Tensor]] = []

    def give(self, buffer: Buffer, tensor: Tensor) -> None:
        self._memory[buffer.name] = tensor

    def give_carry(self, position: int, first: Tensor | None, initial: Tensor | None) -> None:
        """None stands for zeros."""
        walk, buffer = self._walk, self._plan.carry[position]
        slots = torch.zeros((3, walk.rows, buffer.node.size), dtype=buffer.dtype, device=walk.device)
        for slot, rows in ((0, first), (2, initial)):
            if rows is not None:
                slots[slot] = walk.sorted(rows).reshape(slots.shape[1:])
        self.give(buffer, slots.flatten(0, 1))

    def last_carry(self, position: int) -> Tensor:
        return self._walk.restored(self.tensor(self._plan.carry[position]).index_select(0, self._sources))

    def write_to(self, sequences: Mapping[int, Tensor]) -> None:
        """They are zero where no step is taken. The tape must not lie in them, because the caller may change them."""
        sweep = self._plan.sweep
        for position, node in sweep.outputs.items():
            if (sequence := sequences.get(position)) is None:
                continue
            if of_tokens(node).name in self._memory or node in sweep.tape or not self._walk.lies_flat(sequence):
                self._results.append((node, sequence))
            else:
                self.give(of_tokens(node), self._walk.flat(sequence))
                self._zero_where_idle.add(node)

    def tensor(self, buffer: Buffer) -> Tensor:
        if buffer.name not in self._memory:
            self.give(buffer, self._make(buffer))
        return self._memory[buffer.name]

    def _make(self, buffer: Buffer) -> Tensor:
        walk, node = self._walk, buffer.node
        if buffer.role == "shared":
            return dense(self._shared[node])
        if buffer.role in ("matrix", "turned"):
            matrix = dense(self._matrix(node) if buffer.role == "matrix" else self._matrix(node).t())
            return to_tf32(matrix) if is_tf32(node.dtype, self._plan.precision) else matrix
        zeroed = buffer.adds_up
        if buffer.role == "tokens" and walk.idle is not None and node in self._plan.summed:
            zeroed = True
            self._zero_where_idle.add(node)
        shape = (walk.tokens if buffer.at == "token" else walk.rows, node.size)
        return (torch.zeros if zeroed else allocate)(shape, dtype=buffer.dtype, device=walk.device)

    def _matrix(self, product: Node) -> Tensor:
        return self._shared[product.args[1]].reshape(product.params[1:])

    def cleaned(self, node: Node) -> Tensor:
        """A value for all tokens, with zeros for those that no row takes: there it may be NaN."""
        if self._walk.idle is not None and node not in self._zero_where_idle:
            self._zero_where_idle.add(node)
            self.give(of_tokens(node), self.tensor(of_tokens(node)).masked_fill(self._walk.idle, 0))
        return self.tensor(of_tokens(node))

    def run(self) -> None:
        plan, walk = self._plan, self._walk
        for segment in plan.before:
            self._over_tokens(segment)
        if plan.stepwise:
            for phase in walk.phases[:: -1 if plan.sweep.backward else 1]:
                self._step_by_step(phase)
        elif kernel := plan.loop[0].kernel:
            self._bound(kernel, Phase(walk.rows, 0, walk.tokens))()
        for segment in plan.after:
            self._over_tokens(segment)
        for node, sequence in self._results:
            sequence.copy_(walk.unflat(self.cleaned(node), sequence.shape[2:]))
        for kernel, failed in self._failed.items():
            for node, flag in zip(kernel.checks, failed.tolist()):
                if flag:
                    raise failure(node)

    def _over_tokens(self, segment: Segment) -> None:
        walk = self._walk
        for node in segment.products:
            self._product(node, of_tokens, walk.tokens)()
            if walk.idle is not None and node in self._zero_where_idle:
                self.tensor(of_tokens(node)).masked_fill_(walk.idle, 0)
        if segment.kernel:
            self._bound(segment.kernel, Phase(walk.tokens, 0, 0))()

    def _step_by_step(self, phase: Phase) -> None:
        launches: list[Callable[[], object]] = []
        for segment in self._plan.loop[1:]:
            launches += [self._product(node, of_rows, phase.rows) for node in segment.products]
            launches += [self._bound(segment.kernel, phase)] if segment.kernel else []

        def step() -> None:
            for launch in launches:
                launch()

        # From just outside the phase, the last kernel has no step to finish, and only begins the first.
        self._cursors.fill_(phase.high if self._plan.sweep.backward else phase.low - 1)
        launches[-1]()
        graphs.repeat(step, phase.high - phase.low, self._walk.device)

    def _product(self, node: Node, kind: Callable[[Node], Buffer], count: int) -> Callable[[], object]:
        (m, k, n), matrix = node.params, self._matrix(node)
        left, result = self.tensor(kind(node.args[0]))[:count], self.tensor(kind(node))[:count]
        left, result = left.view(count * m, k), result.view(count * m, n)
        return lambda: torch.mm(left, matrix, out=result)

    def _bound(self, kernel: Kernel, phase: Phase) -> Callable[[], None]:
        from anyrnn._codegen.triton import jit

        walk = self._walk
        if kernel.checks and kernel not in self._failed:
            self._failed[kernel] = torch.zeros(len(kernel.checks), dtype=INDICES["failed"], device=walk.device)
        indices = {"lengths": walk.lengths, "firsts": walk.firsts, "events": walk.events, "marks": walk.marks}
        indices.update(cursors=self._cursors, sources=self._sources, failed=self._failed.get(kernel))
        numbers = {"count": phase.rows, "low": phase.low, "high": phase.high, "learns": int(self._learns)}
        numbers.update(rows=walk.rows, stride=walk.stride, row_stride=walk.row_stride)
        numbers.update(indexed=int(walk.events is not None), marked=int(walk.marks is not None))
        tensors: Sequence[Tensor | None] = [*map(self._checked, kernel.buffers), *map(indices.get, INDICES)]
        arguments: list[Any] = [
            (self._cursors if tensor is None else tensor).view(dtype)  # what is absent is never read
            for tensor, dtype in zip(tensors, kernel.pointers.values())
        ]
        arguments += map(numbers.get, NUMBERS)
        return lambda: jit.launch(kernel, phase.rows, arguments, walk.device)

    def _checked(self, buffer: Buffer) -> Tensor | None:
        """A kernel trusts its pointers."""
        if buffer.role == "initial_sum" and not self._learns:
            return None
        walk, tensor = self._walk, self.tensor(buffer)
        rows = {"token": walk.tokens, "row": walk.rows, None: 1}.get(buffer.at, 3 * walk.rows)
        size = rows * (buffer.node.args[1] if buffer.role in ("matrix", "turned") else buffer.node).size
        if (tensor.numel(), tensor.dtype, tensor.device) != (size, buffer.dtype, walk.device):
            raise RuntimeError(
                f"a kernel expected {size} numbers of {buffer.dtype} on {walk.device}, but was given "
                f"{tensor.numel()} of {tensor.dtype} on {tensor.device}; was a tensor changed since forward?"
            )
        return tensor.view(stored_as(tensor.dtype))
