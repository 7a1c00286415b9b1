"""Writes the passes of a kernel for one step of its rows. The frame has set `live`, and the variables that pick rows.

Tiles have a bounded size, so registers do not grow with a cell's width. What a later pass reads goes through memory
that only this program touches, behind a barrier, unless it is a single tile that is still in registers.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from anyrnn._backends.triton import ops
from anyrnn._backends.triton.passes import Part, Pass, Schedule, Split, is_free, is_reshape, split_of
from anyrnn._backends.triton.source import BARRIER, Buffer, Lines, Source
from anyrnn._backends.triton.tiles import Place, both, load, power_of_two, store, through
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.ops import REDUCTIONS, RUNNING

# The least that `tl.dot` takes along the summed axis, and the least that is worth it along the other.
MIN_DOT = 16
# Products with the same left side share a loop, up to this many, and so many bytes of weights at each turn.
MAX_SHARED_DOTS, MAX_DOT_BYTES = 4, 32 << 10


class _Dot(NamedTuple):
    total: str
    node: Node
    columns: Place


class Body:
    def __init__(self, source: Source, given: Mapping[Node, Buffer], writes: Sequence[Buffer], scratch_at: str) -> None:
        self._source, self._lines, self._given, self._scratch_at = source, source.lines, given, scratch_at
        self._rows = source.tiling.rows
        self._targets: dict[Node, list[Buffer]] = defaultdict(list)
        for buffer in writes:
            self._targets[buffer.node].append(buffer)
        self._schedule = Schedule(list(self._targets), given)
        self._stores: list[tuple[Lines, Node, Place, str]] = []  # filled in once it is known what is read again
        self._resident: dict[tuple[Node, int], str] = {}  # by the width of the tile
        self._synchronised = 0  # the passes before this one are behind a barrier

    def write(self) -> None:
        for self._position, own in enumerate(self._schedule.passes):
            self._barrier = self._lines.gap()
            self._pass(own)
        for lines, node, place, value in self._stores:
            lines.add(*[store(self._source, buffer, place, value) for buffer in self._targets[node]])

    def _let(self, stem: str, expression: str, lines: Lines | None = None) -> str:
        if expression.isidentifier():
            return expression
        (lines or self._lines).add(f"{(name := self._source.name(stem))} = {expression}")
        return name

    @contextlib.contextmanager
    def _tiles(self, size: int, width: int, axes: str, rank: int = 2) -> Iterator[Place]:
        start = self._source.name("start")
        with self._lines.under(f"for {start} in range(0, {size}, {width})" if size > width else None):
            index = self._let("i", f"{start} + " * (size > width) + f"tl.arange(0, {width})[{axes}]")
            yield Place(index, self._let("inside", f"{index} < {size}") if size % width else None, rank)

    def _pass(self, own: Pass) -> None:
        budget = self._source.tiling.elements // self._rows
        size = own.split.count if own.split else own.size // own.vectors
        width = max(min(power_of_two(size), budget), MIN_DOT if own.multiplies else 1)
        self._whole: str | None = None  # the index, if one tile is the whole pass
        if own.split and not own.is_flat:
            return self._pass_of_three_axes(own, own.split, budget)
        self._shape: tuple[int, ...] = self._rows, width
        self._vector = self._source.name("vector") if own.vectors > 1 else None
        totals = self._begin_totals(own)
        with (
            self._lines.under(self._vector and f"for {self._vector} in range({own.vectors})"),
            self._tiles(size, width, "None, :") as along,
        ):
            self._columns = along
            place = along.moved(self._let("i", f"{self._vector} * {size} + {along.index}")) if self._vector else along
            self._whole = place.index if own.size <= width and own.is_flat else None
            self._tasks(own, place, along, None, totals)
        self._end_totals(totals, Place(ops.full((1, 1), 0, ops.INDEX), None))

    def _pass_of_three_axes(self, own: Pass, split: Split, budget: int) -> None:
        """Rows, results, and what each result combines. The axis that is contiguous gets the longer side."""
        longer = min(power_of_two(split.count if split.inner == 1 else split.results), budget)
        shorter = min(power_of_two(split.results if split.inner == 1 else split.count), budget // longer)
        self._shape = (self._rows, shorter, longer) if split.inner == 1 else (self._rows, longer, shorter)
        with self._tiles(split.results, self._shape[1], "None, :, None", 3) as result:
            totals = self._begin_totals(own)
            with self._tiles(split.count, self._shape[2], "None, None, :", 3) as along:
                outer, inner = f"{result.index} // {split.inner}", f"{result.index} % {split.inner}"
                index = f"({outer} * {split.count} + {along.index}) * {split.inner} + {inner}"
                place = Place(self._let("i", index), both(result.within, along.within), 3)
                self._tasks(own, place, along, result, totals)
            self._end_totals(totals, result)

    def _begin_totals(self, own: Pass) -> dict[Node, str]:
        totals = {}
        for node in own.tasks:
            if isinstance(node, Node) and self._is_computed(node) and split_of(node):
                shape = (*self._shape[:-1], 1) if node.op in RUNNING else self._shape
                totals[node] = self._let("total", ops.full(shape, _neutral(node), node.dtype))
        return totals

    def _end_totals(self, totals: dict[Node, str], result: Place) -> None:
        for node, total in totals.items():
            if node.op not in RUNNING:
                value = ops.reduced(_combiner(node), node.dtype, total, result.rank - 1)
                self._give(node, result, value := self._let(f"v{node.index}", ops.rounded(value, node.dtype)))
                if result.rank == 2:
                    self._resident[node, 1] = value

    def _is_computed(self, node: Node) -> bool:
        return node in self._schedule.last_pass

    def _tasks(self, own: Pass, place: Place, along: Place, result: Place | None, totals: dict[Node, str]) -> None:
        self._known: dict[tuple[Node, str], str] = {}
        self._indices: dict[str, str] = {}
        self._dots: dict[Node, list[_Dot]] = defaultdict(list)
        self._head = self._lines.gap()  # indices, and then products
        for task in own.tasks:
            if isinstance(task, Part):
                part = task.joined.args[task.position]
                self._give(task.joined, place.moved(f"({_within_cat(task, place.index)})"), self._value(part, place))
            elif task in totals:
                self._combine(task, totals[task], place, along, result)
            elif self._is_computed(task):
                self._give(task, place, value := self._compute(task, place))
                self._known[task, place.index] = value
                if self._whole:
                    self._resident[task, self._shape[1]] = value
            else:
                self._give(task, place, self._value(task, place))
        for left, dots in self._dots.items():
            for first in range(0, len(dots), MAX_SHARED_DOTS):
                self._multiply(left, dots[first : first + MAX_SHARED_DOTS])

    def _give(self, node: Node, place: Place, value: str) -> None:
        self._stores.append((self._lines.gap(), node, place, value))

    def _combine(self, node: Node, total: str, place: Place, along: Place, result: Place | None) -> None:
        if node.op == "put":
            term = self._put(node, place, along, result.index if result else "0")
        else:
            term = " * ".join(self._value(arg, place) for arg in node.args)
        neutral = ops.full((1,) * place.rank, _neutral(node), node.dtype)
        term = self._let("term", f"tl.where({place.within}, {term}, {neutral})" if place.within else term)
        if node.op not in RUNNING:
            return self._lines.add(f"{total} = {ops.exactly(_combiner(node), node.dtype, total, term)}")
        axis, width = place.rank - 1, self._shape[-1]
        scan = f"tl.{node.op}(tl.broadcast_to({term}, {self._shape}), {axis}).to({ops.register_type(node.dtype)})"
        value = self._let(f"v{node.index}", ops.exactly(_combiner(node), node.dtype, total, scan))
        last = self._let("last", f"tl.where({along.index} % {width} == {width - 1}, {value}, 0)")
        self._lines.add(f"{total} = {ops.reduced('add', node.dtype, last, axis)}")
        self._give(node, place, value)

    def _put(self, node: Node, place: Place, along: Place, result: str) -> str:
        """Each result adds up the rows that name it, which needs no atomics and so repeats exactly."""
        (rows, index), width = node.args, node.params[1]
        entry = self._value(index, along)
        value = self._value(rows, place.moved(self._let("i", f"{along.index} * {width} + {result} % {width}")))
        return f"tl.where({entry} == {result} // {width}, {value}, {ops.full((1,) * place.rank, 0, node.dtype)})"

    def _value(self, node: Node, place: Place) -> str:
        if (key := (node, place.index)) not in self._known:
            self._known[key] = self._find(node, place)
        return self._known[key]

    def _find(self, node: Node, place: Place) -> str:
        if (node, 1) in self._resident:
            return self._let(f"v{node.index}", place.per_row(self._resident[node, 1]))
        if place.index == self._whole and (node, self._shape[1]) in self._resident:
            return self._resident[node, self._shape[1]]
        if (home := self._home(node)) is not None:
            return self._let(f"v{node.index}", ops.from_memory(load(self._source, home, place), node.dtype))
        return self._compute(node, place)

    def _home(self, node: Node) -> Buffer | None:
        """None for a value that is worked out wherever it is used."""
        if node in self._given:
            return self._given[node]
        if node.kind is Kind.SHARED and node.op not in ("view", "const"):
            return Buffer("shared", node)
        if not self._is_computed(node):
            return None
        if self._schedule.last_pass[node] >= self._synchronised:
            self._barrier.add(BARRIER)
            self._synchronised = self._position
        if all(buffer.adds_up for buffer in self._targets[node]):
            self._targets[node].append(Buffer("scratch", node, self._scratch_at))
        return next(buffer for buffer in self._targets[node] if not buffer.adds_up)

    def _compute(self, node: Node, place: Place) -> str:
        stem = f"v{node.index}"
        match node.op:
            case "const":
                return self._let(stem, ops.full((1,) * place.rank, node.params, node.dtype))
            case "view":
                return self._value(node.base, place if is_reshape(node) else self._viewed(node, place))
            case "matmul":
                columns = self._columns if self._vector else place
                self._dots[node.args[0]].append(dot := _Dot(self._source.name("product"), node, columns))
                return self._let(stem, ops.rounded(dot.total, node.dtype))
            case "take":
                (table, index), width = node.args, node.params[1]
                entry = self._value(index, place.moved(self._let("i", f"{place.index} // {width}")))
                at = self._source.name("taken")
                self._lines.add(f"{at} = {entry} * {width} + {place.index} % {width}")
                return self._value(table, Place(at, place.mask, place.rank))
            case "checked":
                return self._checked(node, place)
        return self._let(stem, ops.pointwise(node, *[self._value(arg, place) for arg in node.args]))

    def _viewed(self, view: Node, place: Place) -> Place:
        index, offset = through(view.params, place.index), view.params.offset
        if view.base not in self._schedule.inlined:
            one = Place(ops.full((1,) * place.rank, offset, ops.INDEX), None, place.rank)
            return place.moved(self._let("i", index)) if index else one
        index = index or f"{place.index} * 0 + {offset}"  # a product needs the whole tile
        if index not in self._indices:
            self._indices[index] = self._let("i", index, self._head)
        return place.moved(self._indices[index])

    def _checked(self, node: Node, place: Place) -> str:
        ok, value = (self._value(arg, place) for arg in node.args)
        self._source.checks.append(node)
        flag = f"failed + {ops.full(self._shape, len(self._source.checks) - 1, ops.INDEX)}"
        self._lines.add(f"tl.store({flag}, 1, {place.mask} & ({ok} == 0))")
        harmless = ops.full((1,) * place.rank, node.params.harmless, node.dtype)
        return self._let(f"v{node.index}", f"tl.where({ok}, {value}, {harmless})")

    def _multiply(self, left: Node, dots: list[_Dot]) -> None:
        depth, dtype, tiling = dots[0].node.params[1], left.dtype, self._source.tiling
        tensor_cores = dtype.itemsize < 4 or tiling.precision != "ieee"
        # Without tensor cores, both sides of a turn are held in registers.
        most = MAX_DOT_BYTES // (power_of_two(len(dots)) * self._shape[1] * dtype.itemsize) if tensor_cores else 0
        turn = max(min(power_of_two(depth), most), MIN_DOT)
        outside, self._lines, self._known = self._lines, self._head, {}
        self._lines.add(*[f"{dot.total} = {ops.full(self._shape, 0, dtype)}" for dot in dots])
        with self._tiles(depth, turn, "None, :") as along:
            place = along.moved(f"{self._vector} * {depth} + {along.index}") if self._vector else along
            rows = self._left_side(left, place.moved(self._let("i", place.index)), turn)
            down = self._let("i", f"tl.reshape({along.index}, ({turn}, 1))")
            for total, node, columns in dots:
                width = node.params[2]
                # Tensor cores read along the summed axis, and plain products across it.
                role, index = ("turned", f"{columns.index} * {depth} + {down}")
                role, index = (role, index) if tensor_cores else ("matrix", f"{down} * {width} + {columns.index}")
                at = Place(f"({index})", both(along.within and f"({down} < {depth})", columns.within))
                weights = load(self._source, Buffer(role, node), at)
                self._lines.add(f'{total} = dot({rows}, {weights}, {total}, input_precision="{tiling.precision}")')
        self._lines = outside

    def _left_side(self, left: Node, place: Place, turn: int) -> str:
        if not is_free(left) and (home := self._home(left)) is not None:
            return self._let("left", load(self._source, home, place))
        value = f"tl.broadcast_to(tl.where({place.mask}, {self._value(left, place)}, 0.0), {self._rows, turn})"
        return self._let("left", ops.to_memory(value, left.dtype))


def _combiner(node: Node) -> str:
    return {**REDUCTIONS, **RUNNING, "put": "add"}[node.op]


def _neutral(node: Node) -> float:
    return ops.neutral(_combiner(node), node.dtype)


def _within_cat(part: Part, index: str) -> str:
    joined, outer = part.joined, part.joined.params
    width = joined.args[part.position].size // outer
    before = sum(earlier.size for earlier in joined.args[: part.position]) // outer
    return f"{index} + {before}" if outer == 1 else f"{index} // {width} * {joined.size // outer} + {index} % {width} + {before}"
