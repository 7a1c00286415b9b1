"""Writes the values that one tile of a pass needs, each at most once.

A load cannot pass an earlier store, which might be to the same memory. So loads are written in batches, ahead of the
products and arithmetic, and then wait for memory together; stores follow the batch's arithmetic.
"""

from collections import defaultdict
from collections.abc import Callable, Container

from anyrnn._codegen.triton import ops
from anyrnn._codegen.triton.passes import is_reshape
from anyrnn._codegen.triton.products import Product, multiply
from anyrnn._codegen.triton.source import Buffer, Lines, Source
from anyrnn._codegen.triton.tiles import Place, load, through
from anyrnn._compiler.ir import Kind, Node

# Each holds registers until it is used.
LOADS_PER_BATCH = 16

# Where a value from outside the pass is: in a variable, in memory, or nowhere, so that it must be worked out.
Locate = Callable[[Node, Place], str | Buffer | None]


class Values:
    def __init__(
        self, source: Source, lines: Lines, shape: tuple[int, ...], locate: Locate, inlined: Container[Node]
    ) -> None:
        self._source, self._lines, self._shape, self._locate, self._inlined = source, lines, shape, locate, inlined
        self._known: dict[tuple[Node, str], str] = {}
        self._indices: dict[str, str] = {}
        self._products: dict[Node, list[Product]] = defaultdict(list)
        self._index_lines, self._load_lines, self._product_lines = lines.gap(), lines.gap(), lines.gap()
        self._loads, self._stores = 0, lines.detached()
        self.vector: tuple[str, Place] | None = None  # of a row's several, and the columns within it

    def let(self, node: Node, expression: str) -> str:
        return self._source.let(self._lines, f"v{node.index}", expression)

    def at(self, place: Place, index: str) -> Place:
        """`index` follows from that of `place`."""
        if index not in self._indices:
            self._indices[index] = self._source.let(self._lines if place.is_computed else self._index_lines, "i", index)
        return place._replace(element=self._indices[index])

    def room_for_stores(self) -> Lines:
        return self._stores.gap()

    def end_task(self) -> None:
        if self._loads >= LOADS_PER_BATCH:
            self._lines.attach(self._stores)
            self._loads, self._stores, self._load_lines = 0, self._lines.detached(), self._lines.gap()

    def finish(self) -> None:
        self._lines.attach(self._stores)
        for products in self._products.values():
            multiply(
                self._source,
                self._product_lines,
                products,
                self._shape[1],
                lambda along, turn, node=products[0].node: self._left_side(node, along, turn),  # type: ignore[misc]
            )

    def get(self, node: Node, place: Place) -> str:
        if (key := (node, place.element)) in self._known:
            return self._known[key]
        if (found := self._locate(node, place)) is None:
            return self.compute(node, place)
        if isinstance(found, str):
            return self._known.setdefault(key, self.let(node, found))
        self._loads += 1
        loaded = ops.from_memory(load(self._source, found, place), node.dtype)
        lines = self._lines if place.is_computed else self._load_lines
        return self._known.setdefault(key, self._source.let(lines, f"v{node.index}", loaded))

    def compute(self, node: Node, place: Place) -> str:
        return self._known.setdefault((node, place.element), self.let(node, self._expression(node, place)))

    def _expression(self, node: Node, place: Place) -> str:
        match node.op:
            case "const":
                return ops.full((1,) * place.rank, node.params, node.dtype)
            case "view":
                return self.get(node.base, place if is_reshape(node) else self._viewed(node, place))
            case "matmul":
                product = Product(self._source.name("product"), node, self.vector[1] if self.vector else place)
                self._products[node.args[0]].append(product)
                return ops.rounded(product.total, node.dtype)
            case "take":
                (table, index), width = node.args, node.params[1]
                entry = self.get(index, self.at(place, f"{place.element} // {width}"))
                taken = place._replace(within=place.mask, is_computed=True)
                return self.get(table, self.at(taken, f"{entry} * {width} + {place.element} % {width}"))
            case "checked":
                ok, value = (self.get(arg, place) for arg in node.args)
                self._source.checks.append(node)
                flag = f"failed + {ops.full(self._shape, len(self._source.checks) - 1, ops.INDEX)}"
                self._stores.add(f"tl.store({flag}, 1, {place.mask} & ({ok} == 0))")
                return f"tl.where({ok}, {value}, {ops.full((1,) * place.rank, node.params.harmless, node.dtype)})"
        return ops.pointwise(node, *[self.get(arg, place) for arg in node.args])

    def _viewed(self, view: Node, place: Place) -> Place:
        index, offset = through(view.params, place.element), view.params.offset
        if index or view.base in self._inlined:  # a product needs the whole tile
            return self.at(place, index or f"{place.element} * 0 + {offset}")
        return self.at(Place("", None, place.rank), ops.full((1,) * place.rank, offset, ops.INDEX))

    def _left_side(self, product: Node, along: Place, turn: int) -> str:
        left, lines, shape = product.args[0], self._product_lines, (self._shape[0], turn)
        inner = Values(self._source, lines, shape, self._locate, ())
        place = inner.at(along, f"{self.vector[0]} * {product.params[1]} + {along.element}") if self.vector else along
        if isinstance(found := self._locate(left, place), Buffer) and left.kind is Kind.ROW:
            return inner.let(left, load(self._source, found, place))
        value = f"tl.broadcast_to(tl.where({place.mask}, {inner.get(left, place)}, 0.0), {shape})"
        return inner.let(left, ops.to_memory(value, left.dtype))
