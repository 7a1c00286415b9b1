"""A thin layer over llvmlite's builder, so that kernels read as the arithmetic and loops that they are."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from anyrnn._compiler.sizes import Size

BOOL, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
VOID = ir.VoidType()

Type = Any


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def _element(of: Type) -> Type:
    return of.element if isinstance(of, ir.VectorType) else of


def _suffix(of: Type) -> str:
    if isinstance(of, ir.VectorType):
        return f"v{of.count}{of.element.intrinsic_name}"
    return "p0" if of == POINTER else str(of.intrinsic_name)


class Value:
    """A number, pointer or vector in a kernel. Arithmetic is IEEE's: nothing is fused or reordered unasked."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw, self.type = code, raw, raw.type

    def _apply(self, for_integers: str, for_floats: str, other: Any) -> "Value":
        emit = getattr(self.code.builder, for_floats if self.is_float else for_integers)
        return Value(self.code, emit(self.raw, self.like(other).raw))

    def _compare(self, sign: str, other: Any) -> "Value":
        builder = self.code.builder
        for_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        compare = for_floats if self.is_float else builder.icmp_signed
        return Value(self.code, compare(sign, self.raw, self.like(other).raw))

    def __add__(self, other: Any) -> "Value":
        if self.type == POINTER:  # pointers move in bytes
            return Value(self.code, self.code.builder.gep(self.raw, [self.code.value(other).raw], source_etype=I8))
        return self._apply("add", "fadd", other)

    def __sub__(self, other: Any) -> "Value":
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._apply("mul", "fmul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self._apply("", "fdiv", other)

    def __floordiv__(self, other: Any) -> "Value":
        return self._apply("sdiv", "", other)

    def __and__(self, other: Any) -> "Value":
        return self._apply("and_", "", other)

    def __or__(self, other: Any) -> "Value":
        return self._apply("or_", "", other)

    def __xor__(self, other: Any) -> "Value":
        return self._apply("xor", "", other)

    def __lshift__(self, other: Any) -> "Value":
        return self._apply("shl", "", other)

    def __rshift__(self, other: Any) -> "Value":
        return self._apply("ashr", "", other)

    def unsigned_shift(self, bits: int) -> "Value":
        return self._apply("lshr", "", bits)

    def __radd__(self, other: Any) -> "Value":
        return self.like(other) + self

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __rmul__(self, other: Any) -> "Value":
        return self.like(other) * self

    def __rtruediv__(self, other: Any) -> "Value":
        return self.like(other) / self

    def __lt__(self, other: Any) -> "Value":
        return self._compare("<", other)

    def __le__(self, other: Any) -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Any) -> "Value":
        return self._compare(">=", other)

    def eq(self, other: Any) -> "Value":
        return self._compare("==", other)

    def ne(self, other: Any) -> "Value":
        return self._compare("!=", other)

    def __neg__(self) -> "Value":
        return Value(self.code, self.code.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ (1 if self.element == BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known in Python; use Code.when or Value.choose")

    @property
    def element(self) -> Type:
        return _element(self.type)

    @property
    def lanes(self) -> int:
        return int(self.type.count)

    @property
    def is_float(self) -> bool:
        return self.element in (F32, F64)

    def like(self, other: Any) -> "Value":
        return self.code.value(other, self.type)

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        model = next((side for side in (if_true, if_false) if isinstance(side, Value)), self.code.value(0))
        return Value(self.code, self.code.builder.select(self.raw, model.like(if_true).raw, model.like(if_false).raw))

    def at_most(self, bound: "Value | float") -> "Value":
        """NaN stays NaN, here and in `at_least`."""
        return (self > bound).choose(bound, self)

    def at_least(self, bound: "Value | float") -> "Value":
        return (self < bound).choose(bound, self)

    def convert(self, how: str, element: Type) -> "Value":
        """`how` is one of LLVM's casts, such as "sitofp" or "bitcast"."""
        wanted = vector(element, self.lanes) if isinstance(self.type, ir.VectorType) else element
        return Value(self.code, getattr(self.code.builder, how)(self.raw, wanted))

    def intrinsic(self, name: str, *others: Any) -> "Value":
        return self.code.call(f"llvm.{name}.{_suffix(self.type)}", self.type, self, *map(self.like, others))

    def fma(self, factor: Any, addend: Any) -> "Value":
        return self.intrinsic("fmuladd", factor, addend)

    def saturate_to(self, element: Type) -> "Value":
        wanted = vector(element, self.lanes)
        return self.code.call(f"llvm.fptosi.sat.{_suffix(wanted)}.{_suffix(self.type)}", wanted, self)

    def splat(self, lanes: int) -> "Value":
        return self.code.vector([self]).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        picks = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return Value(
            self.code, self.code.builder.shuffle_vector(self.raw, (self if other is None else other).raw, picks)
        )

    def lane(self, index: Any) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.raw, self.code.value(index).raw))

    def with_lane(self, index: Any, item: "Value") -> "Value":
        return Value(self.code, self.code.builder.insert_element(self.raw, item.raw, self.code.value(index).raw))

    def across_lanes(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """A vector of one lane."""
        value = self
        while (half := value.lanes // 2) > 0:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value

    def any(self) -> "Value":
        return self.code.call(f"llvm.vector.reduce.or.{_suffix(self.type)}", BOOL, self)

    def load(self, of: Type = I64) -> "Value":
        return Value(self.code, self.code.builder.load(self.raw, typ=of, align=1))

    def store(self, value: Any) -> None:
        self.code.builder.store(self.code.value(value).raw, self.raw, align=1)

    def load_where(self, mask: "Value", of: Type) -> "Value":
        """The other lanes touch no memory, and are 0."""
        alignment, zeros = self.code.value(1, I32), self.code.value(0, of)
        return self.code.call(f"llvm.masked.load.{_suffix(of)}.p0", of, self, alignment, mask, zeros)

    def store_where(self, mask: "Value", value: "Value") -> None:
        self.code.call(f"llvm.masked.store.{_suffix(value.type)}.p0", VOID, value, self, self.code.value(1, I32), mask)

    def claim(self, count: "Value | int") -> "Value":
        """Adds to an int64 that all workers share, and gives what it was."""
        return Value(self.code, self.code.builder.atomic_rmw("add", self.raw, self.code.value(count).raw, "monotonic"))

    def __getitem__(self, index: "Value | int") -> "Value":
        """An entry of an array of int64."""
        return (self + index * 8).load()

    def __setitem__(self, index: Any, value: Any) -> None:
        (self + index * 8).store(value)


class Variable:
    def __init__(self, code: "Code", initial: Any) -> None:
        initial = code.value(initial)
        self._code, self._type = code, initial.type
        self._spec = code.reserve(initial.type).raw
        self.value = code.value(initial)

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._spec, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(self._code.value(new, self._type).raw, self._spec)


class Code:
    """One function that returns nothing, while it is being written."""

    def __init__(self, module: Any, name: str, parameters: Sequence[Type]) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(VOID, parameters), name)
        self.function.attributes.add("nounwind")
        self.function.attributes.add("noinline")
        self._slots = ir.IRBuilder(self.function.append_basic_block("specs"))
        self.builder = ir.IRBuilder(self.function.append_basic_block("start"))
        self._slots.position_before(self._slots.branch(self.builder.block))
        self.parameters = [Value(self, parameter) for parameter in self.function.args]
        self.extents: list[Value] = []

    def finish(self) -> None:
        self.builder.ret_void()

    def value(self, given: Any, of: Type = I64) -> Value:
        if isinstance(given, Value):
            return given
        if isinstance(given, Size):
            return self._size(given, of)
        number = float(given) if _element(of) in (F32, F64) else int(given)
        constant = ir.Constant(_element(of), number)
        if isinstance(of, ir.VectorType):
            constant = ir.Constant(of, [constant] * of.count)
        return Value(self, constant)

    def _size(self, size: Size, of: Type) -> Value:
        value: Value = size.at(self.extents)
        if (element := _element(of)) != I64:
            value = value.convert("sitofp" if element in (F32, F64) else "trunc", element)
        return value.splat(of.count) if isinstance(of, ir.VectorType) else value

    def vector(self, items: Sequence[Value]) -> Value:
        result = Value(self, ir.Constant(vector(items[0].type, len(items)), ir.Undefined))
        for index, item in enumerate(items):
            result = result.with_lane(index, item)
        return result

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, ir.Constant(vector(I32, lanes), list(range(lanes))))

    def reserve(self, of: Type) -> Value:
        """Room on the stack."""
        spec = self._slots.alloca(of)
        spec.type = POINTER
        return Value(self, spec)

    def variable(self, initial: Any) -> Variable:
        return Variable(self, initial)

    def comment(self, text: str) -> None:
        self.builder.comment(text)

    def call(self, name: str, returns: Type, *arguments: Any) -> Value:
        raws = [self.value(argument).raw for argument in arguments]
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(returns, [raw.type for raw in raws]), name)
        return Value(self, self.builder.call(self.module.globals[name], raws))

    @contextlib.contextmanager
    def apart(self, arguments: Sequence[Value]) -> Iterator["Code"]:
        """Calls a new function, to be written in the context. LLVM's time grows fast with the size of one."""
        count, arguments = len(arguments), [*arguments, *self.extents]
        inner = Code(self.module, self.module.get_unique_name("part"), [argument.type for argument in arguments])
        inner.function.linkage = "internal"
        inner.parameters, inner.extents = inner.parameters[:count], inner.parameters[count:]
        yield inner
        inner.finish()
        self.call(inner.function.name, VOID, *arguments)

    def copy(self, target: Value, source: Value, nbytes: Any) -> None:
        self.call("llvm.memcpy.p0.p0.i64", VOID, target, source, nbytes, self.value(0, BOOL))

    def clear(self, target: Value, nbytes: Any) -> None:
        self.call("llvm.memset.p0.i64", VOID, target, self.value(0, I8), nbytes, self.value(0, BOOL))

    def prefetch(self, address: Value) -> None:
        self.call("llvm.prefetch.p0", VOID, address, *(self.value(option, I32) for option in (0, 3, 1)))

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextlib.contextmanager
    def either(self, condition: Value) -> Iterator[tuple[Any, Any]]:
        """Gives a context for each branch."""
        with self.builder.if_else(condition.raw) as branches:
            yield branches

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Gives a function that leaves it unless its argument holds."""
        top, done = self.function.append_basic_block("top"), self.function.append_basic_block("done")
        self.builder.branch(top)
        self.builder.position_at_end(top)

        def only_while(condition: Value) -> None:
            onward = self.function.append_basic_block("on")
            self.builder.cbranch(condition.raw, onward, done)
            self.builder.position_at_end(onward)

        yield only_while
        self.builder.branch(top)
        self.builder.position_at_end(done)

    @contextlib.contextmanager
    def loop(self, stop: Any, start: Any = 0, step: Any = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat() as only_while:
            index = counter.value
            only_while(index < stop)
            yield index
            counter.value = Value(self, self.builder.add(index.raw, self.value(step).raw, flags=["nsw"]))

    @contextlib.contextmanager
    def loops(self, shape: Sequence[int]) -> Iterator[list[Value]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.loop(size)) for size in shape]


def new_module() -> Any:
    """With a context of its own, so that equal code always has equal text."""
    return ir.Module(context=ir.Context())
