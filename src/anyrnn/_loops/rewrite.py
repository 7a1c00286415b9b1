"""Rewrites a function so that each of its loops asks a *site* for its items.

The loop stays where it is, with its own lines. Ahead of it goes a copy of its body, as a function that shares the
variables and is only ever run in trials:

    def body(item):
        nonlocal h, t
        t = item
        h = cell(x[t], h)
    for t in site.enter(body, range(steps)):
        h = cell(x[t], h)

The syntax decides nothing else.
"""

import __future__

import ast
import copy
import dis
import functools
import inspect
import math
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from anyrnn._core.errors import PACKAGE

# No Python name begins with a dot.
YIELDED, _BODY, _ITEM, _ELEMENT = ".yielded", ".body", ".item", ".element"
NO_SOURCE = "Python has not kept its source"

_LOOPING = {dis.opmap[name] for name in dis.opmap if name == "FOR_ITER" or "BACKWARD" in name}
_SEES_LOCALS = {"locals", "vars", "eval", "exec"}
_ON_NUMBERS = {"len", "type", "int", "float", *dir(math)}
_JOINS = ("stack", "cat", "concat")
_CONSUMERS = ("list", "tuple", "sum")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class LoopCode(NamedTuple):
    source: str  # file and line
    temporaries: frozenset[str]  # locals that each step sets, before anything can read them or end the step
    dead: frozenset[str]  # locals that nothing reads after the loop
    may_break: bool
    emits: bool  # each step yields, or gives an element of a comprehension
    is_generator: bool
    is_joined: bool  # its function calls `stack`, `cat` or `sum`


class NoRewrite(Exception):
    """Its argument says why."""


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from codes_in(constant)


def has_loops(code: types.CodeType) -> bool:
    return any(not _LOOPING.isdisjoint(each.co_code[::2]) for each in codes_in(code))


def is_rewritten(code: types.CodeType) -> bool:
    return any(each.co_name.startswith(_BODY) for each in codes_in(code))


def _tree_of(code: types.CodeType) -> ast.Module:
    try:
        return _parsed("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        raise NoRewrite(NO_SOURCE) from None


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python has given those on import
        return ast.parse(text)


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def _alone(statements: Sequence[ast.stmt], line: int) -> ast.stmt | None:
    """The outermost function around this line, in nothing but its classes."""
    for node in statements:
        first = _first_line(node) if isinstance(node, ast.FunctionDef) else node.lineno
        if not first <= line <= (node.end_lineno or line):
            continue
        if isinstance(node, ast.FunctionDef):
            return node
        inner = [child for child in _own(node) if isinstance(child, ast.stmt) and child is not node]
        found = _alone(node.body if isinstance(node, ast.ClassDef) else inner, line)
        if found and isinstance(node, ast.ClassDef):
            node = copy.copy(node)
            node.body = [found]
            return node
        return found
    return None


def rewrite(code: types.CodeType, make_site: Callable[[LoopCode], Any]) -> types.CodeType:
    """Raises `NoRewrite`, also if the file is no longer what the code was compiled from."""
    tree = _tree_of(code)
    if (outer := _alone(tree.body, code.co_firstlineno)) is None:
        raise NoRewrite("it is no function with a name")

    def compiled(statements: list[ast.stmt]) -> types.CodeType | None:
        flags = code.co_flags & __future__.annotations.compiler_flag
        with warnings.catch_warnings(action="ignore"):
            module = compile(ast.Module(statements, []), code.co_filename, "exec", flags, dont_inherit=True)
        place = code.co_name, code.co_firstlineno
        return next((each for each in codes_in(module) if (each.co_name, each.co_firstlineno) == place), None)

    # Python compiles a call on an imported name otherwise, but not in a notebook, which compiles each statement alone.
    imports = [node for node in _own(*tree.body) if isinstance(node, (ast.Import, ast.ImportFrom))]
    imports = [node for node in imports if getattr(node, "module", "") != "__future__"]
    if all(compiled([*before, outer]) != code for before in (imports, [])):
        raise NoRewrite("its source is not what it was compiled from")
    outer, sites = copy.deepcopy(outer), dict[str, Any]()
    place = code.co_name, code.co_firstlineno
    for node in ast.walk(outer):
        if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == place:
            _Function(node, code.co_filename, sites, make_site).rewrite()
            break
    new = compiled([ast.fix_missing_locations(outer)]) if sites else code
    if new is None or new.co_freevars != code.co_freevars:
        raise NoRewrite("its variables cannot be shared")
    return _with_sites(new, sites) if sites else code


def _with_sites(code: types.CodeType, sites: dict[str, Any]) -> types.CodeType:
    constants = [sites.get(each, each) if type(each) is str else each for each in code.co_consts]
    return code.replace(co_consts=tuple(_with_sites(c, sites) if type(c) is types.CodeType else c for c in constants))


def _own(*nodes: ast.AST, stops: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    """These and all below them, but nothing inside a nested function or class."""
    for node in nodes:
        yield node
        if not isinstance(node, stops):
            yield from _own(*ast.iter_child_nodes(node), stops=stops)


def _bound(*nodes: ast.AST) -> set[str]:
    names = {node.target.id for node in _own(*nodes) if isinstance(node, ast.NamedExpr)}
    for node in _own(*nodes, stops=_SCOPES + _COMPREHENSIONS):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)
    return names


def _loaded(*nodes: ast.AST) -> set[str]:
    found = [each for node in nodes for each in ast.walk(node)]
    found += [
        ast.Name(n.target.id, ast.Load()) for n in found if isinstance(n, ast.AugAssign) and hasattr(n.target, "id")
    ]
    return {node.id for node in found if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)}


def _jumps(statement: ast.stmt, kinds: tuple[type, ...]) -> bool:
    """Out of the step."""
    in_this_loop = _own(statement, stops=(*_SCOPES, ast.For, ast.While))
    return any(isinstance(n, kinds) for n in in_this_loop) or any(isinstance(n, ast.Return) for n in _own(statement))


def _name(name: str, stores: bool = False) -> ast.Name:
    return ast.Name(name, ast.Store() if stores else ast.Load())


def _called_name(node: ast.Call) -> str | None:
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)


def _body_of(site: Any) -> str:
    return f"{_BODY} {site[1:]}"


def _call(owner: ast.expr, method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(owner, method, ast.Load()), list(arguments), [])


def _entered(site: ast.Constant, iterable: ast.expr) -> ast.Call:
    calls = [iterable]
    for call in calls:
        if isinstance(call, ast.Call) and (name := _called_name(call)) in ("enumerate", "zip", "unbind"):
            call.func = ast.copy_location(_call(site, "iterating", call.func), call.func)
            calls += call.args if name != "unbind" else []
    return _call(site, "enter", _name(_body_of(site.value)), iterable)


class _Function(ast.NodeTransformer):
    def __init__(
        self, node: ast.FunctionDef, file: str, sites: dict[str, Any], make_site: Callable[[LoopCode], Any]
    ) -> None:
        self._node, self._file, self._sites, self._make_site = node, file, sites, make_site
        own = list(_own(*node.body))
        self._globals = {name for each in own if isinstance(each, ast.Global) for name in each.names}
        self._shared = self._globals | {name for each in own if isinstance(each, ast.Nonlocal) for name in each.names}
        self._shared |= _loaded(*(each for each in own if isinstance(each, (*_SCOPES, ast.GeneratorExp))))
        self._reads = [
            each for each in ast.walk(node) if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store)
        ]
        self._reads += [
            each.target for each in own if isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name)
        ]
        loops = [each for each in own if isinstance(each, (ast.For, ast.While))]
        self._nested = {id(inner) for loop in loops for inner in ast.walk(loop) if inner is not loop}
        called = {_called_name(each) for each in own if isinstance(each, ast.Call)}
        self._joins = not called.isdisjoint((*_JOINS, "sum", "vstack", "hstack"))
        self._ahead: list[ast.stmt] = []  # of the statement that is being visited

    def rewrite(self) -> None:
        if _SEES_LOCALS.isdisjoint(_loaded(self._node)):
            self._node.body = [new for statement in self._node.body for new in self.visit(statement)]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef):
            _Function(node, self._file, self._sites, self._make_site).rewrite()
        if isinstance(node, (*_SCOPES, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            return [node] if isinstance(node, ast.stmt) else node
        if not isinstance(node, ast.stmt):
            return super().visit(node)
        outer, self._ahead = self._ahead, []
        new = super().visit(node)
        ahead, self._ahead = self._ahead, outer
        return [*ahead, new]

    def _site(self, at: Any, body: list[ast.stmt], own: Iterable[str] = (), emits: bool = False) -> ast.Constant:
        """Defines the copy of the body. The names in `own` are its locals."""
        temporaries, loaded = set[str](), set(self._shared)
        for statement in body:
            if _jumps(statement, (ast.Break, ast.Continue)):
                break
            loaded |= _loaded(statement)
            temporaries |= _bound(statement) - loaded if isinstance(statement, (ast.Assign, ast.AnnAssign)) else set()
        inside = {id(node) for statement in body for node in ast.walk(statement)}
        dead = _bound(*body) - self._shared - {node.id for node in self._reads if id(node) not in inside}
        dead &= temporaries if id(at) in self._nested else dead  # or its next run might read them
        may_break = any(_jumps(statement, (ast.Break,)) for statement in body)
        key, is_generator = f"\0site {len(self._sites)}", emits and isinstance(at, ast.stmt)
        code = LoopCode(
            f"{self._file}:{at.lineno}",
            frozenset(temporaries),
            frozenset(dead),
            may_break,
            emits,
            is_generator,
            self._joins,
        )
        self._sites[key] = self._make_site(code)

        bound, arguments = _bound(*body).difference(own), self._node.args
        first = [argument.arg for argument in arguments.posonlyargs + arguments.args][:1]
        declared = (ast.Nonlocal, bound - self._globals), (ast.Global, self._globals)
        lines: list[ast.stmt] = [kind(sorted(names)) for kind, names in declared if names]
        lines += map(_Copy(key, first).visit, copy.deepcopy(body))
        function: Any = ast.parse("def body(item): pass").body[0]
        function.name, function.args.args[0].arg, function.body = _body_of(key), _ITEM, lines
        ahead = [ast.Assign([_name(YIELDED, True)], ast.Constant(None))] * emits + [function]
        for node in [*ahead, function.args.args[0]]:
            ast.copy_location(node, at)
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
        self._ahead += ahead
        return ast.Constant(key)

    def _statement_site(self, node: ast.For | ast.While, first: ast.stmt) -> ast.Constant | None:
        """A loop that yields must do so once in each step, whatever happens."""
        body = [ast.copy_location(first, node.target if isinstance(node, ast.For) else node.test), *node.body]
        found = [each for each in _own(*body) if isinstance(each, (ast.Yield, ast.YieldFrom, ast.Await))]
        plain = [each for each in node.body if isinstance(each, ast.Expr) and isinstance(each.value, ast.Yield)]
        jumps = any(_jumps(statement, (ast.Break, ast.Continue)) for statement in node.body)
        if found and (len(found) != len(plain) or jumps or isinstance(node, ast.While)):
            return None
        site = self._site(node, body, emits=bool(found))
        for statement in plain:
            value = statement.value.value or ast.Constant(None)  # type: ignore[attr-defined]
            statement.value = ast.copy_location(ast.YieldFrom(_call(site, "emit", value)), statement)
        return site

    def visit_For(self, node: ast.For) -> ast.AST:
        site = self._statement_site(node, ast.Assign([node.target], _name(_ITEM)))
        self.generic_visit(node)
        if site:
            node.iter = ast.copy_location(_entered(site, node.iter), node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        ends = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), node.test)
        if node.orelse or (site := self._statement_site(node, ends)) is None:
            return self.generic_visit(node)
        name = _name(_body_of(site.value))
        body = [ends, *(new for statement in node.body for new in self.visit(statement))]
        return ast.copy_location(ast.For(_name(_ELEMENT, True), _call(site, "repeat", name), body, []), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.func, "id", "") in _CONSUMERS and node.args and isinstance(node.args[0], ast.GeneratorExp):
            self.visit_ListComp(node.args[0])
        if self._sites and _called_name(node) in _JOINS:
            node.func = ast.copy_location(_call(ast.Constant(next(iter(self._sites))), "joining", node.func), node.func)
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        loop, *others = node.generators
        works = any(isinstance(each, (ast.Call, ast.BinOp)) for each in ast.walk(node.elt))
        waits = any(isinstance(each, ast.Await) for each in ast.walk(node))
        if others or loop.ifs or loop.is_async or waits or not works:
            return node
        body: list[ast.stmt] = [ast.Assign([loop.target], _name(_ITEM)), ast.Expr(ast.Yield(node.elt))]
        site = self._site(node, [ast.copy_location(each, node.elt) for each in body], _bound(loop.target), emits=True)
        loop.iter = ast.copy_location(_entered(site, loop.iter), loop.iter)
        loop.ifs = [ast.copy_location(_call(site, "hold", node.elt), node.elt)]  # `:=` is not allowed in an iterable
        elements = ast.copy_location(_call(site, "release"), node.elt)
        node.generators.append(ast.comprehension(_name(_ELEMENT, True), elements, [], 0))
        node.elt = ast.copy_location(_name(_ELEMENT), node.elt)
        return node


class _Copy(ast.NodeTransformer):
    """Makes a step a function, which returns whether the loop ends."""

    def __init__(self, site: str, first_argument: list[str]) -> None:
        self._site, self._first_argument = site, first_argument
        self._in_inner_loop = False

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, _SCOPES) else ast.copy_location(super().visit(node), node)

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        orelse, node.orelse = node.orelse, []
        outer, self._in_inner_loop = self._in_inner_loop, True
        self.generic_visit(node)
        self._in_inner_loop = outer
        node.orelse = list(map(self.visit, orelse))
        return node

    visit_While = visit_For

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.AST:
        return node if self._in_inner_loop else ast.Return(ast.Constant(isinstance(node, ast.Break)))

    visit_Continue = visit_Break

    def visit_Return(self, _: ast.Return) -> ast.AST:
        return ast.Return(ast.Constant(True))

    def visit_Global(self, _: ast.Global) -> ast.AST:
        return ast.Pass()

    def visit_Nonlocal(self, _: ast.Nonlocal) -> ast.AST:
        return ast.Pass()

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.Assign([self.visit(node.target)], self.visit(node.value)) if node.value else ast.Pass()

    def visit_Yield(self, node: ast.Yield) -> ast.AST:
        return _call(_name(YIELDED), "append", self.visit(node.value or ast.Constant(None)))

    def visit_Subscript(self, node: ast.Subscript, helper: str = "indexed") -> ast.AST:
        inner, node.slice = node.value, self.visit(node.slice)
        is_second = isinstance(inner, ast.Subscript) and helper == "indexed"
        inner = self.visit_Subscript(inner, "indexed_twice") if is_second else self.visit(inner)  # type: ignore[arg-type, assignment]
        node.value = ast.copy_location(_call(ast.Constant(self._site), helper, inner), node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _called_name(node)
        self.generic_visit(node)
        if name == "super" and not node.args:
            node.args = list(map(_name, ["__class__", *self._first_argument]))
        elif name in _ON_NUMBERS:
            node.func = ast.copy_location(_call(ast.Constant(self._site), "called", node.func), node.func)
        return node


def is_consumed_at_once(generator: types.FrameType) -> bool:
    """Whether `list` or the like is running this generator, so that nothing happens between its steps."""
    caller = generator.f_back
    while caller and caller.f_code.co_filename.startswith(PACKAGE):
        caller = caller.f_back
    return caller is not None and _is_consumer(caller.f_code, caller.f_lasti)


@functools.lru_cache(maxsize=256)
def _is_consumer(code: types.CodeType, instruction: int) -> bool:
    try:
        tree = _tree_of(code)
    except NoRewrite:
        return False
    position = list(code.co_positions())[instruction // 2]
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Call)
            and (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) == position
        ):
            inner = node.args[0].func if node.args and isinstance(node.args[0], ast.Call) else None
            return getattr(node.func, "id", "") in _CONSUMERS and getattr(inner, "id", "") not in ("map", "filter")
    return False
