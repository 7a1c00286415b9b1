"""Splits a step into stages that each run over all of time, so that a large state can be taken slice by slice.

Leaves of the state that feed each other are a *group*, and groups come in the order that they feed one another. A large
one with independent slices is a sliced stage, and other ones go to the ordinary kernel. What lies between groups has no
carry, and is left to torch. Only narrow values pass from stage to stage, and nothing of a sliced state is kept for
backward but checkpoints. A state of a few numbers is one sliced stage, with rows for slices.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anyrnn._compiler.hoist import Stage
from anyrnn._compiler.ir import Kind, Node, Shape, StepGraph, ancestors
from anyrnn._compiler.ops import FUNCTIONS, POINTWISE, READ_DENSELY, REDUCTIONS
from anyrnn._compiler.partition import Sweep, partition
from anyrnn._compiler.slices import Carry, Label, Lowering, Sliced, Slicer, is_sum_of_outer_products
from anyrnn._compiler.time import constant_over_time, following
from anyrnn._compiler.views import dense_strides
from anyrnn._core.errors import NotFusable

# A group with fewer elements in a row stays in the first-level cache as it is. Several stages need the second size.
LARGE, LARGE_FOR_STAGES = 2048, 8192
# Of the scalar ops in a step whose lanes are rows. A function such as tanh counts as many.
MAX_NARROW_OPS, FUNCTION_OPS = 96, 12
MIN_LANES, MAX_AXES = 8, 4
MAX_KERNEL_PRODUCT = 1 << 19

Runs = Callable[[Node], bool]


class Group(NamedTuple):
    positions: tuple[int, ...]  # in the carry
    sizes: Shape | None = None  # of its sliced axes; None if it is not sliced, and empty if its slices are rows
    labels: tuple[Label, ...] = ()  # by leaf


@dataclass(eq=False)
class Part:
    """A stage. `work` is a `Stage` for torch, a `Sweep` for the ordinary kernel, or `Sliced`."""

    group: Group | None
    reads: list[Node]  # sequences and shared values
    gives: list[Node]  # sequences and sums
    work: Stage | Sweep | Sliced


@dataclass(eq=False)
class Stages:
    parts: list[Part] = field(default_factory=list)
    finish: Stage = field(default_factory=lambda: Stage([], [], []))

    def reads(self) -> set[Node]:
        return {node for part in self.parts for node in part.reads}


class Pipeline:
    def __init__(self, step: StepGraph, forward: Sweep, backward: Sweep, runs: Runs) -> None:
        """Raises `NotFusable` unless there is something to slice. `backward` is for a loss that uses all results."""
        self._carry, self._runs = forward.carry, runs
        self.is_narrow = _is_narrow(forward, backward, runs)
        positions = tuple(forward.carry)
        self.groups = [Group(positions, (), ((),) * len(positions))] if self.is_narrow else _groups(forward, runs)
        sliced = [group for group in self.groups if group.sizes is not None]
        per_row = constant_over_time(ancestors(step.results()), step.context)
        if not sliced or any(node.op in ("matmul", "torch") for node in per_row):
            raise NotFusable("its state has no independent slices")
        self._widest = max(sum(forward.carry[at][0].size for at in group.positions) for group in sliced) // 2

        # Backward reads what forward has computed outside the slices anyway, or passed on from them.
        first = self._stages(forward, (), ())
        if len(first.parts) > 1 and not self.is_narrow and 2 * self._widest < LARGE_FOR_STAGES:
            raise NotFusable("its state is too small to repay several stages")
        computed = {node for part in first.parts for node in (*part.gives, *_outside_slices(part))}
        worth_keeping = {node.base for node in forward.tape} | first.reads()
        kept = {node for node in computed & worth_keeping if node.kind is Kind.ROW and node.op not in ("view", "const")}
        kept |= {node for group in self.groups if group.sizes is None for node, _ in _of(forward.carry, group).values()}
        reads = self._stages(backward, kept, ()).reads() if backward.carry or backward.outputs or backward.sums else ()
        self.saved = sorted(kept.intersection(reads), key=lambda node: node.index)
        self.forward = self._stages(forward, (), self.saved)

    def backward(self, sweep: Sweep) -> Stages:
        return self._stages(sweep, self.saved, ())

    def _stages(self, sweep: Sweep, given: Collection[Node], more: Sequence[Node]) -> Stages:
        groups = self.groups[::-1] if sweep.backward else list(self.groups)
        if flags := tuple(at for at in sweep.carry if at not in self._carry):  # they depend only on each other
            own = Group(flags, (), ((),) * len(flags))
            groups = (
                [Group(groups[0].positions + flags, (), groups[0].labels + own.labels)]
                if self.is_narrow
                else [own, *groups]
            )
        stages = _Builder(sweep, self._carry, groups, set(given), self._runs, self.is_narrow, self._widest).build(more)
        passed = [node for part in stages.parts for node in (*part.reads, *part.gives)]
        passed += [node for part in stages.parts if part.group is None for node in _outside_slices(part)]
        if not self.is_narrow and any(node.kind is Kind.ROW and node.size > self._widest for node in passed):
            raise NotFusable("values as large as its state come and go at each step")
        return stages


def is_sequence(node: Node) -> bool:
    """One that the call gives."""
    return node.op == "input" and node.params[0] in ("inputs", "output_grads", "noise")


def _of(carry: Carry, group: Group) -> Carry:
    return {at: carry[at] for at in group.positions if at in carry}


def _outside_slices(part: Part) -> list[Node]:
    work = part.work
    nodes = work.nodes if isinstance(work, Stage) else work.row_values() if isinstance(work, Sweep) else []
    return [node for node in nodes if node.op not in ("view", "const")]


def _ops_of(node: Node) -> int:
    if node.op in ("view", "const", "input", "copy", "cat"):
        return 0
    if node.op in ("matmul", "outer"):
        return int(math.prod(node.params))
    return max(node.size, node.args[0].size) * (FUNCTION_OPS if node.op in FUNCTIONS else 1)


def _is_narrow(forward: Sweep, backward: Sweep, runs: Runs) -> bool:
    values, slicer = forward.row_values(), Slicer((), {}, runs)
    nodes = [*values, *backward.row_values(), *backward.sums]
    is_small = sum(map(_ops_of, values)) <= MAX_NARROW_OPS and max(node.size for node in nodes) <= MAX_NARROW_OPS
    return is_small and all(map(slicer.accept, nodes))


def _groups(forward: Sweep, runs: Runs) -> list[Group]:
    carry = forward.carry
    if sum(entering.size for entering, _ in carry.values()) < LARGE:
        return []
    needs = {at: set(ancestors([leaving])) for at, (_, leaving) in carry.items()}
    fed_by = {at: {at, *(other for other in carry if carry[other][0] in needs[at])} for at in carry}
    for middle, at in itertools.product(carry, carry):
        fed_by[at] |= fed_by[middle] if middle in fed_by[at] else set()
    cycles = dict.fromkeys(tuple(other for other in carry if fed_by[other] == fed_by[at]) for at in carry)
    pending, groups = [_sliced(forward, positions, runs) for positions in cycles], list[Group]()
    while pending:
        done = {at for group in groups for at in group.positions}
        ready = [group for group in pending if fed_by[group.positions[0]] <= done.union(group.positions)]
        pending.remove(group := min(ready, key=lambda group: group.sizes is not None))
        if groups and group.sizes is groups[-1].sizes is None:
            group = Group(groups.pop().positions + group.positions)
        groups.append(group)
    return groups


def _sliced(forward: Sweep, positions: tuple[int, ...], runs: Runs) -> Group:
    carry = _of(forward.carry, Group(positions))
    leaves = [entering for entering, _ in carry.values()]
    if sum(leaf.size for leaf in leaves) < LARGE:
        return Group(positions)
    nodes = ancestors([*forward.outputs.values(), *(leaving for _, leaving in forward.carry.values())])
    nodes = sorted(following(leaves, nodes).difference(leaves), key=lambda node: node.index)
    largest = max(leaves, key=lambda leaf: leaf.size)

    def summed_axes(group: Group) -> set[int] | None:
        """Those that forward sums a large value over. None unless the slices are independent."""
        slicer = Slicer(group.sizes or (), dict(zip(leaves, group.labels)), runs)
        left = set[Node]()
        for node in nodes:
            if not left.isdisjoint(node.args) or not slicer.accept(node):
                left.add(node)
        for entering, leaving in carry.values():
            if leaving in left or slicer.labels.get(leaving, slicer.labels[entering]) != slicer.labels[entering]:
                return None
        leaving_slices = [arg.base for node in left for arg in node.args if arg.base in slicer.labels]
        if any(2 * node.size > largest.size and not _is_spread(node) for node in leaving_slices):
            return None
        return {axis for node, axes in slicer.partial.items() for axis in axes if node.args[0].size >= largest.size}

    axes = []
    for stride, size in _candidates(largest, nodes):
        choices = [[stride] if leaf.shape == largest.shape else _strides_of(leaf, size) for leaf in leaves]
        for strides in itertools.islice(itertools.product(*choices), 16):
            group = Group(positions, (size,), tuple((each,) for each in strides))
            if (summed := summed_axes(group)) is not None:
                axes.append((size < MIN_LANES, bool(summed), -size / (-(-size // 16) * 16), stride, group))
                break
    if not axes or min(axes)[0]:
        return Group(positions)
    lanes, *others = sorted(axes)
    chosen = [lanes[-1], *(axis[-1] for axis in others if not axis[1])][:MAX_AXES]
    labels = tuple(tuple(axis.labels[at][0] for axis in chosen) for at in range(len(leaves)))
    group = Group(positions, tuple(axis.sizes[0] for axis in chosen if axis.sizes), labels)
    return lanes[-1] if summed_axes(group) is None else group


def _is_spread(node: Node, depth: int = 4) -> bool:
    """As an outer product is: it follows element by element, in a few ops, from narrower values."""
    if node.op in POINTWISE and node.kind is Kind.ROW:
        return depth > 0 and all(_is_spread(arg, depth - 1) for arg in node.args)
    return node.is_broadcast or is_sum_of_outer_products(node) or node.op == "const" or node.kind is Kind.SHARED


def _strides_of(leaf: Node, size: int) -> list[int]:
    return [stride for own, stride in zip(leaf.shape, dense_strides(leaf.shape)) if own == size]


def _candidates(leaf: Node, nodes: Iterable[Node]) -> list[tuple[int, int]]:
    """Strides and sizes: the finest dimensions that the leaf is seen in."""
    edges = {1, leaf.size, *dense_strides(leaf.shape)}
    for node in nodes:
        if node.op == "view" and node.size == node.base.size == leaf.size:
            finer = sorted(edges.union(node.params.strides) - {0})
            if not any(high % low for low, high in itertools.pairwise(finer)):
                edges = set(finer)
    return [(low, high // low) for low, high in itertools.pairwise(sorted(edges))]


class _Builder:
    """Stage `2 * k + 1` is that of group `k`, and the even ones are torch's."""

    def __init__(
        self,
        sweep: Sweep,
        state: Carry,
        groups: list[Group],
        given: set[Node],
        runs: Runs,
        is_narrow: bool,
        widest: int,
    ) -> None:
        self._sweep, self._given, self._runs, self._is_narrow = sweep, given, runs, is_narrow
        self._widest = widest
        self._groups = {2 * at + 1: group for at, group in enumerate(groups)}
        self._carries = {at: _of(sweep.carry, group) for at, group in self._groups.items()}
        recomputed = [at for at, group in self._groups.items() if sweep.backward and group.sizes is not None]
        self._states = {at: _of(state, self._groups[at]) if at in recomputed else {} for at in self._groups}
        self._slicers: dict[int, Slicer] = {}
        self._stage: dict[Node, int] = {}
        for at, group in self._groups.items():
            pairs = [*self._carries[at].items(), *self._states[at].items()]
            self._stage |= {entering: at for _, (entering, _) in pairs}
            if group.sizes is not None:
                labels = dict(zip(group.positions, group.labels))
                self._slicers[at] = Slicer(group.sizes, {pair[0]: labels[position] for position, pair in pairs}, runs)
        self._wanted: dict[int, dict[Node, None]] = {at: {} for at in range(2 * len(groups) + 1)}

    def build(self, more: Sequence[Node]) -> Stages:
        sweep = self._sweep
        summed = [node for node in ancestors(sweep.weight_grads.values(), self._given) if node.kind is Kind.SUMMED]
        sums = [node for node in summed if all(arg.kind is not Kind.SUMMED for arg in node.args)]
        results = [*sweep.outputs.values(), *more, *sums]
        self._place(results)
        for node in results:
            if not self._is_at_hand(node):
                self._wanted[self._stage[node]][node] = None
        parts = []
        for at in reversed(self._wanted):
            if self._wanted[at] or self._carries.get(at):
                parts.append(part := self._part(at))
                for node in part.reads:
                    if node.kind is Kind.ROW and not self._is_at_hand(node):
                        self._wanted[self._stage[node]][node] = None
        return Stages(parts[::-1], Stage.between(sums, sweep.weight_grads.values()))

    def _is_at_hand(self, node: Node) -> bool:
        return node in self._given or is_sequence(node)

    def _place(self, results: list[Node]) -> None:
        leaving = {
            at: [new for _, new in (*self._carries[at].values(), *self._states[at].values())] for at in self._groups
        }
        loops = {at: set(ancestors(nodes, self._given)) for at, nodes in leaving.items()}
        for node in ancestors([*results, *itertools.chain(*leaving.values())], self._given):
            if node in self._stage:
                continue
            if node.kind is Kind.SHARED or node.op == "const" or node in self._given:
                self._stage[node] = 0
                continue
            at = max([int(self._is_narrow), *(self._stage[arg] for arg in node.args)])
            if (later := self._stage_like(node, at, loops)) is not None:
                at = later
            elif at in self._slicers:
                at += not self._slicers[at].accept(node)
            elif at in self._groups and node not in loops[at]:
                at += not self._suits_loop(node)
            if at + 1 in self._groups and at + 1 not in self._slicers and node.op in READ_DENSELY:
                at += self._suits_loop(node)
            self._stage[node] = at
        for at, nodes in leaving.items():
            slicer, pairs = self._slicers.get(at), [*self._carries[at].values(), *self._states[at].values()]
            is_late = any(self._stage[node] > at for node in nodes)
            if is_late or (
                slicer and any(slicer.labels.get(new, slicer.labels[old]) != slicer.labels[old] for old, new in pairs)
            ):
                raise NotFusable("the slices of its state depend on each other")

    def _suits_loop(self, node: Node) -> bool:
        """The ordinary kernel spares it a pass through memory. Torch has all threads for a large product."""
        if node.op in ("matmul", "outer"):
            return self._runs(node) and math.prod(node.params) <= MAX_KERNEL_PRODUCT
        return self._runs(node) and max(value.size for value in (node, *node.args)) <= self._widest

    def _stage_like(self, node: Node, first: int, loops: dict[int, set[Node]]) -> int | None:
        """A sliced one that takes this sum of a value as large as its state, though that has no carry."""
        if node.op not in (*REDUCTIONS, "total") or first in self._groups or is_sum_of_outer_products(node):
            return None
        for at, loop in loops.items():
            if node in loop:
                return None
            if at > first and at in self._slicers and self._slicers[at].accept_like_state(node):
                return at
        return None

    def _has_no_carry(self, node: Node) -> bool:
        """So any later stage may compute it for itself."""
        is_computed = node.kind is Kind.ROW and not self._is_at_hand(node)
        return is_computed and (self._stage[node] not in self._groups or _is_spread(node)) and self._runs(node)

    def _part(self, at: int) -> Part:
        gives, group = list(self._wanted[at]), self._groups.get(at)
        if at in self._slicers:
            lowering = Lowering(self._slicers[at], self._has_no_carry)
            sliced = lowering.sliced
            lowering.enter(self._carries[at], "carry")
            lowering.enter(self._states[at], "state")
            sliced.carry, sliced.state = lowering.carried(self._carries[at]), lowering.carried(self._states[at])
            for node in gives:
                lowering.give(node)
            return Part(group, list(dict.fromkeys(port.base for port in sliced.reads.values())), gives, sliced)

        def is_inside(node: Node) -> bool:
            if self._is_at_hand(node) or node.kind is Kind.SHARED:
                return False
            is_cheap = group is not None and node.op in (*POINTWISE, *REDUCTIONS, "cat") and self._has_no_carry(node)
            return self._stage[node] == at or node.op in ("view", "const") or is_cheap

        carry = self._carries.get(at, {})
        roots, outside = [*gives, *(new for _, new in carry.values())], {n for n in self._stage if not is_inside(n)}
        nodes = ancestors(roots, outside)
        reads = [node for node in nodes if node in outside]
        if group is None:
            return Part(None, reads, gives, Stage(reads, [node for node in nodes if node not in outside], gives))
        rows = [node for node in reads if node.kind is Kind.ROW]
        inputs = {node: ("hoisted", position) for position, node in enumerate(rows)}
        outputs = dict(enumerate(node for node in gives if node.kind is Kind.ROW))
        sums = dict(enumerate(node for node in gives if node.kind is Kind.SUMMED))
        own = {group.positions.index(position): pair for position, pair in carry.items()}
        ends = Sweep(self._sweep.backward, [], inputs, outputs, own, [], sums, [], [], [], [], [])
        return Part(group, rows, gives, partition(ends))
