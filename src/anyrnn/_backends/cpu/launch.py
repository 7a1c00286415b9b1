"""A compiled sweep, and the only place where a tensor becomes a pointer."""

import array
import math
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from anyrnn._backends.cpu import jit, threads
from anyrnn._backends.cpu.frame import scratch_layout
from anyrnn._backends.cpu.kernel import PREPARE, RUN, emit_kernel
from anyrnn._backends.cpu.plan import Plan
from anyrnn._backends.cpu.schedule import CACHE_LINE, Region, Schedule, round_up
from anyrnn._backends.cpu.target import Target
from anyrnn._compiler.evaluate import Evaluator, Values
from anyrnn._compiler.ir import Kind, Node, ancestors
from anyrnn._compiler.partition import Sweep
from anyrnn._errors import describe, dtype_name

# A block is as large as stays in the second-level cache, but deep enough for its products to run at full rate.
BLOCK_BYTES = 256 << 10
MIN_BLOCK_TOKENS, MAX_BLOCK_TOKENS = 96, 192
MAX_TILE_ROWS = 48
# Very wide cells get fewer tokens than that.
MAX_SCRATCH_BYTES = 32 << 20
# Python sees Ctrl-C only between launches, so one does no more than this for each worker: about 0.1 s.
WORK_PER_LAUNCH = 1 << 31

_CPU = torch.device("cpu")


def allocate(nbytes: int) -> Tensor:
    """Aligned bytes. NumPy asks the system for huge pages, which makes a large buffer's first touch far cheaper."""
    if nbytes < 4 << 20:
        return torch.empty(nbytes, dtype=torch.uint8, device=_CPU)
    memory = torch.from_numpy(np.empty(nbytes + CACHE_LINE, dtype=np.uint8))
    start = -memory.data_ptr() % CACHE_LINE
    return memory[start : start + nbytes]


class Arguments:
    """The job of one launch, with every tensor that it points into kept alive."""

    def __init__(self) -> None:
        self.values: dict[Hashable, int] = {}
        self._alive: list[object] = []

    def _address(self, tensor: Tensor, what: object, dtype: torch.dtype, fits: bool, reach: int) -> int:
        """`reach` is the index of the last element that the kernel may touch."""
        if not fits or tensor.dtype is not dtype or not tensor.is_cpu:
            raise RuntimeError(
                f"scan's kernel expected other sizes, or {dtype_name(dtype)} on the CPU, for {what}, which is "
                f"{describe(tensor)}; was it replaced or resized between forward and backward?"
            )
        address = tensor.data_ptr()
        if (
            tensor.numel()
            and (tensor.storage_offset() + reach + 1) * dtype.itemsize > tensor.untyped_storage().nbytes()
        ):
            raise RuntimeError(f"the memory of {what}, {describe(tensor)}, has been freed or shrunk")
        self._alive.append(tensor)
        return address

    def whole(self, key: Hashable, tensor: Tensor, size: int, dtype: torch.dtype) -> None:
        tensor = _readable(tensor).contiguous()
        self.values[key] = self._address(
            tensor, "a weight or saved tensor", dtype, tensor.numel() == size, size - 1
        )

    def rows(self, role: str, position: int, tensor: Tensor, leading: tuple[int, ...], node: Node) -> None:
        """A tensor `[T, B, ...]` or `[B, ...]`, with any strides for those, which holds values of `node`."""
        tensor, axes = _readable(tensor), len(leading)
        shape, strides = tensor.shape, tensor.stride()
        if not _is_dense(shape[axes:], strides[axes:]):
            # What is only repeated over rows or steps, like the gradient of a sum, is copied once.
            once = tuple(slice(None) if stride else slice(1) for stride in strides[:axes])
            tensor = tensor[once].contiguous().expand(shape)
            strides = tensor.stride()
        size = math.prod(shape[axes:])
        reach = sum((count - 1) * stride for count, stride in zip(leading, strides)) + size - 1
        fits = shape[:axes] == leading and size == node.size
        self.values[role, position, "address"] = self._address(tensor, role, node.dtype, fits, reach)
        self.values[role, position, "row"] = strides[axes - 1] * node.dtype.itemsize
        self.values[role, position, "step"] = strides[0] * node.dtype.itemsize

    def same_rows(self, role: str, position: int, address: int) -> None:
        self.values[role, position, "address"] = address
        self.values[role, position, "row"] = 0


def _readable(tensor: Tensor) -> Tensor:
    """Some tensors only stand for their values: lazily negated ones, and autograd's zeros without memory."""
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def work_per_token(sweep: Sweep) -> int:
    """Roughly, in multiply-adds."""
    nodes = [node for node in sweep.before + sweep.loop + sweep.after if node.op != "view"]
    return 256 + sum(
        math.prod(node.params) if node.op in ("matmul", "outer") else 64 + 8 * node.size for node in nodes
    )


class Kernel:
    def __init__(self, sweep: Sweep, target: Target, recorded: bool) -> None:
        self.sweep = sweep
        self.schedule = Schedule(sweep.hoisting_only_products(), target.lanes)
        self.module, self._keys = emit_kernel(self.schedule, recorded)
        self._code = jit.load(self.module, target)
        self._prepare, self._run = (threads.Task(self._code.addresses[name]) for name in (PREPARE, RUN))

        self._operands = [key for key in self._keys if isinstance(key, Node)]
        finishing = [arg for node in sweep.finish for arg in node.args] + list(sweep.weight_grads.values())
        shared = ancestors(self._operands + [node for node in finishing if node.kind is Kind.SHARED])
        self._weights = [node for node in shared if node.op == "input"]
        self._once = Evaluator([node for node in shared if node.op != "input"], _CPU)
        self._finish = Evaluator(sweep.finish, _CPU)

        pitches = self.schedule.pitches
        self.tape_bytes_per_token = pitches[Region.TAPE] + 8 if recorded else 0
        tokens = max(BLOCK_BYTES // (pitches[Region.BLOCK] + pitches[Region.TAPE] + 1), MIN_BLOCK_TOKENS)
        self._block_tokens = min(tokens, MAX_BLOCK_TOKENS)
        self._blocks_per_launch = max(WORK_PER_LAUNCH // (work_per_token(sweep) * self._block_tokens), 1)
        self._layout = scratch_layout(
            self.schedule, min(MAX_TILE_ROWS, self._block_tokens), self._block_tokens
        )

    def launch(self, arguments: Arguments, plan: Plan, weights: dict[int, Tensor]) -> dict[int, Tensor]:
        """Runs the sweep, and gives the gradients of the weights, if any."""
        values: Values = {}
        for node in self._weights:
            weight = weights[node.params[1]]
            values[node] = weight if weight.shape == node.shape else weight.reshape(node.shape)
        self._once(values)
        for node in self._operands:
            arguments.whole(node, values[node], node.size, node.dtype)

        panel_bytes = self.schedule.panel_bytes
        memory = allocate(panel_bytes + plan.workers * self._layout["scratch_bytes"])
        unfinished = array.array("q", [0] * plan.workers)
        known = {**self._layout, **plan.arguments, **arguments.values}
        known["panels"] = memory.data_ptr()
        known["scratch"] = memory.data_ptr() + panel_bytes
        known["unfinished"] = unfinished.buffer_info()[0]
        known["blocks_per_launch"] = self._blocks_per_launch
        job = array.array("q", [known[key] for key in self._keys])

        self._prepare(plan.workers, job.buffer_info()[0])
        self._run(plan.workers, job.buffer_info()[0])
        while any(unfinished):
            for worker in range(plan.workers):
                unfinished[worker] = 0
            self._run(plan.workers, job.buffer_info()[0])

        if not self.sweep.weight_grads:
            return {}
        floats = memory.view(torch.float32)
        start = int(floats.storage_offset()) + (panel_bytes + self._layout["accumulators"]) // 4
        for node, total in self.schedule.accumulators.items():
            sizes, strides = [total.height, total.width], [total.pitch // 4, 1]
            if total.transposed:
                sizes, strides = sizes[::-1], strides[::-1]
            shares = floats.as_strided(
                [plan.workers, *sizes],
                [self._layout["scratch_bytes"] // 4, *strides],
                start + total.offset // 4,
            )
            values[node] = shares.sum(0).reshape(node.shape)
        self._finish(values)
        return {position: values[node] for position, node in self.sweep.weight_grads.items()}

    def tape_layout(self, plan: Plan, rows: int) -> tuple[int, int, int]:
        """The tape's capacity in tokens, where its records begin, and its size."""
        capacity = round_up(plan.tokens, CACHE_LINE)
        records = self.schedule.region_bytes(Region.TAPE, capacity)
        return capacity, records, records + 8 * (plan.tokens + rows)
