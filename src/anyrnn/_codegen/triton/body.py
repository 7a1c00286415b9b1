"""Writes the passes of a kernel for one step of its rows. The frame has set `live`, and the variables that pick rows.

Tiles have a bounded size, so registers do not grow with a cell's width. What a later pass reads goes through memory
that only this program touches, behind a barrier, unless it is a single tile that is still in registers.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from anyrnn._codegen.triton import ops
from anyrnn._codegen.triton.passes import Part, Pass, Schedule, Split, split_of
from anyrnn._codegen.triton.products import MIN_DOT
from anyrnn._codegen.triton.source import BARRIER, Buffer, Lines, Source
from anyrnn._codegen.triton.tiles import Place, both, power_of_two, store, tiles
from anyrnn._codegen.triton.values import Values
from anyrnn._compiler.ir import Kind, Node
from anyrnn._compiler.ops import RUNNING


class Body:
    def __init__(self, source: Source, given: Mapping[Node, Buffer], writes: Sequence[Buffer], scratch_at: str) -> None:
        self._source, self._lines, self._given, self._scratch_at = source, source.lines, given, scratch_at
        self._rows, self._budget = source.tiling.rows, source.tiling.elements // source.tiling.rows
        self._targets: dict[Node, list[Buffer]] = defaultdict(list)
        for buffer in writes:
            self._targets[buffer.node].append(buffer)
        self._schedule = Schedule(list(self._targets), given)
        self._stores: list[tuple[Lines, Node, Place, str]] = []  # filled in once it is known what is read again
        self._resident: dict[tuple[Node, int], str] = {}  # by the width of the tile
        self._synchronised = 0  # the passes before this one are behind a barrier

    def write(self) -> None:
        for position, own in enumerate(self._schedule.passes):
            self._position, self._barrier = position, self._lines.gap()
            self._whole: str | None = None  # the index, if one tile is the whole pass
            if own.split and not own.is_flat:
                self._pass_of_three_axes(own, own.split)
            else:
                self._pass(own)
        for lines, node, place, value in self._stores:
            lines.add(*[store(self._source, buffer, place, value) for buffer in self._targets[node]])

    def _let(self, stem: str, expression: str) -> str:
        return self._source.let(self._lines, stem, expression)

    def _new_values(self) -> Values:
        return Values(self._source, self._lines, self._shape, self._locate, self._schedule.inlined)

    def _pass(self, own: Pass) -> None:
        size = own.size // own.vectors
        width = max(min(power_of_two(size), self._budget), MIN_DOT if own.multiplies else 1)
        self._shape: tuple[int, ...] = self._rows, width
        vector = self._source.name("vector") if own.vectors > 1 else None
        totals = self._begin_totals(own)
        with (
            self._lines.under(vector and f"for {vector} in range({own.vectors})"),
            tiles(self._source, self._lines, size, width, "None, :") as along,
        ):
            values, place = self._new_values(), along
            if vector:
                values.vector, place = (vector, along), values.at(along, f"{vector} * {size} + {along.element}")
            self._whole = place.element if size <= width and not vector else None
            self._tasks(own, values, totals, place, along, "0")
        self._end_totals(totals, Place(ops.full((1, 1), 0, ops.INDEX), None))

    def _pass_of_three_axes(self, own: Pass, split: Split) -> None:
        """Rows, results, and what each result combines. The axis that is contiguous gets the longer side."""
        longer = min(power_of_two(split.length if split.inner == 1 else split.results), self._budget)
        shorter = min(power_of_two(split.results if split.inner == 1 else split.length), self._budget // longer)
        self._shape = (self._rows, shorter, longer) if split.inner == 1 else (self._rows, longer, shorter)
        with tiles(self._source, self._lines, split.results, self._shape[1], "None, :, None") as result:
            totals = self._begin_totals(own)
            with tiles(self._source, self._lines, split.length, self._shape[2], "None, None, :") as along:
                outer, inner = f"{result.element} // {split.inner}", f"{result.element} % {split.inner}"
                index = self._let("i", f"({outer} * {split.length} + {along.element}) * {split.inner} + {inner}")
                place = Place(index, both(result.within, along.within), 3)
                self._tasks(own, self._new_values(), totals, place, along, result.element)
            self._end_totals(totals, result)

    def _begin_totals(self, own: Pass) -> dict[Node, str]:
        totals = {}
        for node in own.tasks:
            if isinstance(node, Node) and node in self._schedule.last_pass and split_of(node):
                shape = (*self._shape[:-1], 1) if node.op in RUNNING else self._shape
                totals[node] = self._let("total", ops.neutral(node, shape))
        return totals

    def _end_totals(self, totals: dict[Node, str], result: Place) -> None:
        for node, total in totals.items():
            if node.op not in RUNNING:
                value = ops.reduced(ops.combiner(node), node.dtype, total, result.rank - 1)
                value = self._let(f"v{node.index}", ops.rounded(value, node.dtype))
                self._stores.append((self._lines.gap(), node, result, value))
                if result.rank == 2:
                    self._resident[node, 1] = value

    def _tasks(
        self, own: Pass, values: Values, totals: dict[Node, str], place: Place, along: Place, result: str
    ) -> None:
        def give(node: Node, value: str, at: Place = place) -> None:
            self._stores.append((values.room_for_stores(), node, at, value))

        for task in own.tasks:
            if isinstance(task, Part):
                value = values.get(task.joined.args[task.position], place)
                give(task.joined, value, values.at(place, _within_cat(task, place.element)))
            elif task in totals:
                term = self._let("term", _term(task, values, place, along, result))
                if task.op in RUNNING:
                    give(task, self._run_on(task, totals[task], term, along))
                else:
                    self._lines.add(f"{totals[task]} = {ops.combined(task, totals[task], term)}")
            elif task in self._schedule.last_pass:
                give(task, value := values.compute(task, place))
                if self._whole:
                    self._resident[task, self._shape[1]] = value
            else:
                give(task, values.get(task, place))
            values.end_task()
        values.finish()

    def _run_on(self, node: Node, total: str, term: str, along: Place) -> str:
        """A running sum or product, which `total` carries from one tile to the next."""
        axis, width = along.rank - 1, self._shape[-1]
        scan = f"tl.{node.op}(tl.broadcast_to({term}, {self._shape}), {axis}).to({ops.register_type(node.dtype)})"
        value = self._let(f"v{node.index}", ops.combined(node, total, scan))
        last = self._let("last", f"tl.where({along.element} % {width} == {width - 1}, {value}, 0)")
        self._lines.add(f"{total} = {ops.reduced('add', node.dtype, last, axis)}")
        return value

    def _locate(self, node: Node, place: Place) -> str | Buffer | None:
        if (node, 1) in self._resident:
            return place.per_row(self._resident[node, 1])
        if place.element == self._whole and (node, self._shape[1]) in self._resident:
            return self._resident[node, self._shape[1]]
        if node in self._given:
            return self._given[node]
        if node.kind is Kind.SHARED and node.op not in ("view", "const"):
            return Buffer("shared", node)
        if node not in self._schedule.last_pass:
            return None
        if self._schedule.last_pass[node] >= self._synchronised:
            self._barrier.add(BARRIER)
            self._synchronised = self._position
        if all(buffer.adds_up for buffer in self._targets[node]):
            self._targets[node].append(Buffer("scratch", node, self._scratch_at))
        return next(buffer for buffer in self._targets[node] if not buffer.adds_up)


def _term(node: Node, values: Values, place: Place, along: Place, result: str) -> str:
    """What a tile adds to a reduction."""
    neutral = ops.neutral(node, (1,) * place.rank)
    if node.op == "put":  # each result adds up the rows that name it, which needs no atomics and repeats exactly
        (rows, index), width = node.args, node.params[1]
        value = values.get(rows, values.at(place, f"{along.element} * {width} + {result} % {width}"))
        term = f"tl.where({values.get(index, along)} == {result} // {width}, {value}, {neutral})"
    else:
        term = " * ".join(values.get(arg, place) for arg in node.args)
    return f"tl.where({place.within}, {term}, {neutral})" if place.within else term


def _within_cat(part: Part, index: str) -> str:
    joined, outer = part.joined, part.joined.params
    width = joined.args[part.position].size // outer
    before = sum(earlier.size for earlier in joined.args[: part.position]) // outer
    return f"{index if outer == 1 else f'{index} // {width} * {joined.size // outer} + {index} % {width}'} + {before}"
