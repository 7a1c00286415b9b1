"""A scan under torch.compile. Dynamo traces `trace_scan`, and this module is imported only then.

1. Dynamo traces one step of the cell into a subgraph, once for each of a few numbers of rows. So it guards whatever the
   step reads, and lifts the tensors that it reads, wherever they live.
2. A placeholder node takes those steps' results and the call's tensors, and gives results of the right shapes.
3. At compile time, `_link` makes a program from the subgraphs, and turns the placeholder into the op.

If any of this fails, the graph breaks, and the call runs as it does without torch.compile.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from anyrnn import _torch
from anyrnn._cell.function import FunctionCell
from anyrnn._cell.reach import trained_by
from anyrnn._cell.step import StepSpec, invoke, is_pair, read_result
from anyrnn._cell.stock import layer_step
from anyrnn._core import trees
from anyrnn._core.errors import NotFusable, first_line
from anyrnn._core.modes import isolated, outside_tracers
from anyrnn._core.no_dynamo import break_graph
from anyrnn._core.specs import RowSpec, Sampler
from anyrnn._core.trees import LEAF, NOTHING, Structure
from anyrnn._graph.op import op_for
from anyrnn._graph.patches import ROWS_DO_NOT_FIT
from anyrnn._graph.request import Request, capture_of, made_up_call, op_call, spec_of
from anyrnn._graph.subgraphs import SubgraphCell, step_argument, step_results
from anyrnn._run.bound_cell import BoundCell, FrozenBase, bind_cell
from anyrnn._torch import in_transform
from anyrnn._watch.zeros import find_zero_state

comptime, wrap = _torch.optional(_torch.COMPTIME), _torch.optional(_torch.WRAP)

# Odd and even, and unlikely to equal a width.
ROW_COUNTS = (2003, 1994)
_OPTIONS = {"lengths", "mask", "starts", "detach", "context", "reverse", "batch_first", "memory", "shares", "backend"}
_WAY_OUT = "anyrnn.explain(cell, x) names the line; without fullgraph=True, the call runs between two graphs"

# A step's arguments follow from this, since Dynamo traces a custom backward only for those that require grad.
with outside_tracers(), isolated(True):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)
_answers = threading.local()


def trace_scan(cell: Any, x: Any, state: Any = None, **options: Any) -> tuple[Any, Any]:
    if comptime is None or wrap is None:
        break_graph("anyrnn cannot compile a scan with this version of torch; leave out fullgraph=True")
    if not options.keys() <= _OPTIONS:
        raise TypeError(f"scan got an unexpected keyword among {list(options)}")
    cell = cell._inner if isinstance(cell, FrozenBase) else cell
    is_layer = isinstance(cell, nn.RNNBase)
    request = Request(x, options, is_layer and cell.batch_first)
    if request.obstacle:
        break_graph(
            f"anyrnn cannot compile this scan, because {request.obstacle}; change that, or leave out fullgraph=True"
        )
    if in_transform():
        break_graph(
            "anyrnn cannot compile a scan inside vmap or grad; leave out fullgraph=True, or compile around less"
        )
    if isinstance(cell, nn.Module) and any(module._forward_pre_hooks for module in cell.modules()):
        break_graph(
            "anyrnn cannot compile a cell with hooks, as prune and the old weight_norm add; use "
            "torch.nn.utils.parametrizations, or leave out fullgraph=True"
        )
    if any(of is not None and not isinstance(of, Tensor) for of in request.given_flags):
        prefer_break()  # each list would be compiled anew
    cell, initial_state = layer_step(cell) if is_layer else (cell, _initial_state_of(cell))
    needs_initial = initial_state is not None and (state is None or request.has_starts)
    initial = initial_state(request.rows) if needs_initial else None

    # Where the call's own number is a symbol, a step is traced on that too, for Dynamo to guard what it asks of it.
    symbolic = [] if has_static_value(request.rows) else [request.rows]
    counts = [*ROW_COUNTS, _ask_present_value(request.rows)]
    form, from_none = StepSpec(request.x, request.context, NOTHING), []
    if state is None and initial is None:
        traced = _steps(cell, request, form, None, counts + symbolic)
        from_none, result = [mark for mark, _ in traced], traced[0][1]
        if is_pair(result) and not isinstance(cell, nn.LSTMCell) and _ask_whether_state_is_second(cell, request):
            result = result[1]
        leaves, structure = trees.flatten(result, "state")
        state = trees.unflatten(structure, [_zeros(request.sequences[0], request.rows, leaf) for leaf in leaves])
    leaves, starts_from, structure = request.read_state(state, initial)
    if initial_state is not None and initial is None and torch.is_grad_enabled() and isinstance(cell, nn.Module):
        leaves = _tied(leaves, cell)
    form = StepSpec(request.x, request.context, structure)
    traced = _steps(cell, request, form, leaves, counts + symbolic)
    outputs, output_structure, following = traced[0][1]
    groups = request.sequences, request.constants, leaves, starts_from
    steps = [mark for mark, _ in traced], from_none
    results = _placeholder(*groups, request.flags(), request.settings(), counts, *steps, outputs, following)
    comptime(_link)
    y, final = results[: len(outputs)], results[len(outputs) : len(outputs) + len(leaves)]
    return trees.unflatten(output_structure, y), trees.unflatten(structure, final)


def prefer_break() -> None:
    """Breaks the graph, unless that is an error."""
    comptime(_break_unless_whole)


def _break_unless_whole(context: Any) -> None:
    translator = _torch.translator_of(context).output.root_tx
    if not (translator.one_graph or getattr(translator, "error_on_graph_break", False)):
        context.graph_break("anyrnn runs this call between two graphs")


def _initial_state_of(cell: Any) -> Any:
    """As `BoundCell` and `FunctionCell` find it."""
    found = getattr(cell, "initial_state", None)
    while found is None and isinstance(cell, functools.partial):
        cell = cell.func
        found = getattr(cell, "initial_state", None)
    if found is None and not isinstance(cell, nn.Module) and getattr(cell, "__name__", "") in ("forward", "__call__"):
        found = getattr(getattr(cell, "__self__", None), "initial_state", None)
    return found if found is not None and not isinstance(found, Tensor) else None


def _steps(cell: Any, request: Request, form: StepSpec, state: list[Tensor] | None, counts: list[int]) -> list[Any]:
    try:
        return [wrap(_step, cell, request, form, state, rows) for rows in counts]
    except RuntimeError as failure:  # from torch 2.14, an op that fails on fake tensors raises in the traced code
        break_graph(f"{ROWS_DO_NOT_FIT}\n{failure.args[0] if failure.args else ''}")
        raise


def _step(cell: Any, request: Request, form: StepSpec, state: list[Tensor] | None, rows: int) -> tuple[Tensor, Any]:
    inputs = [step_argument(_ANCHOR, leaf, 2, rows) for leaf in request.sequences]
    inputs += [step_argument(_ANCHOR, leaf, 1, rows) for leaf in request.constants]
    if state is None:
        result = invoke(cell, form, inputs, None)
        return step_results(trees.flatten(result, "the cell's result")[0]), result
    given = [step_argument(_ANCHOR, leaf, 1, rows) for leaf in state]
    result = invoke(cell, form, inputs, trees.unflatten(form.state, given))
    stepped = read_result(result, form, inputs, given)
    return step_results(stepped.outputs + stepped.state), (stepped.outputs, stepped.structure, stepped.state)


def _zeros(x: Tensor, rows: int, like: Tensor) -> Tensor:
    return x.new_zeros((rows, *like.shape[1:]), dtype=like.dtype)


def _tied(state: list[Tensor], cell: nn.Module) -> list[Tensor]:
    """As `with_idle_weights`."""
    comptime(_find_initial_weights)
    names = _answer()
    for name, weight in cell.named_parameters() if names else ():
        if name in names:
            zero = weight.unsqueeze(0)[:0].sum().real
            state = [leaf + zero.to(leaf) if leaf.is_floating_point() else leaf for leaf in state]
    return state


def _ask_present_value(size: Any) -> int:
    comptime(_find_present_value)
    return int(_answer())


def _find_present_value(context: Any) -> None:
    """Without a guard."""
    size = context.get_local("size")
    _answers.last = int(size.as_fake().node.hint) if size.is_dynamic() else size.as_python_constant()


def _ask_whether_state_is_second(cell: Any, request: Request) -> bool:
    leaves, structure = request.sequences + request.constants, (request.x, request.context)  # noqa: F841
    count = len(request.sequences)  # noqa: F841
    comptime(_find_whether_state_is_second)
    return bool(_answer())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _answer() -> Any:
    """`comptime` gives nothing back."""
    return _answers.last


def _real_value(context: Any, name: str) -> Any:
    """None for what exists only in the trace."""
    variable = _torch.variable_of(context.get_local(name)).realize()
    try:
        return variable.as_python_constant()
    except NotImplementedError:
        return getattr(variable, "value", None) if variable.source else None


def _find_initial_weights(context: Any) -> None:
    cell = _real_value(context, "cell")
    trained = set(map(id, trained_by(cell.initial_state))) if cell is not None else set()
    _answers.last = tuple(name for name, weight in cell.named_parameters() if id(weight) in trained) if trained else ()


def _find_whether_state_is_second(context: Any) -> None:
    """A pair may be the state, or the output and the state. Only trials on the cell itself can tell."""
    cell, count = _real_value(context, "cell"), _real_value(context, "count")
    leaves = [proxy.node.meta["example_value"] for proxy in context.get_local("leaves").as_proxy()]
    x, constants = context.get_local("structure").as_python_constant()
    form = StepSpec(x, constants, NOTHING)
    try:
        if cell is None:
            raise NotFusable("it is made inside the compiled code")
        with outside_tracers(), isolated(False):
            inputs = [Sampler().rows(spec_of(leaf, 1 + (at < count)), 3) for at, leaf in enumerate(leaves)]
            _answers.last = find_zero_state(bind_cell(cell).cell, form, inputs).is_second
    except (NotFusable, ValueError, TypeError) as why:
        context.graph_break(f"anyrnn cannot find the state of this cell, because {why}; pass state= to scan")


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _placeholder(
    sequences: list[Tensor],
    constants: list[Tensor],
    state: list[Tensor],
    initial: list[Tensor],
    flags: list[Tensor | None],
    settings: tuple[Any, ...],
    counts: list[int],
    steps: list[Tensor],
    from_none: list[Tensor],
    outputs: list[Tensor],
    following: list[Tensor],
) -> list[Tensor]:
    y = [leaf[0].expand(*sequences[0].shape[:2], *leaf.shape[1:]) for leaf in outputs]
    final = [new[0].expand(old.shape) for new, old in zip(following, state)]
    return [leaf.clone(memory_format=torch.contiguous_format) for leaf in y + final]


def _link(context: Any) -> None:
    graph, output = context.graph(), _torch.translator_of(context).output
    node = next(node for node in reversed(graph.nodes) if node.target is _placeholder)
    subgraphs = [mark.args[0] for marks in node.args[7:9] for mark in marks]
    concrete = [mark.args[0] for marks in node.args[7:9] for mark in marks[: len(node.args[6])]]
    grad, failure = torch.is_grad_enabled(), ""
    # A float that changes is a weight if it can be, and otherwise a constant, for whose every value Dynamo compiles.
    for floats_as_tensors in (True, False):
        try:
            with outside_tracers(), isolated(grad):
                _replace(node, SubgraphCell.of(concrete, node.args[6], output.nn_modules, floats_as_tensors))
            break
        except (NotFusable, ValueError) as refusal:
            failure = str(refusal) if isinstance(refusal, NotFusable) else first_line(refusal)
    else:
        context.graph_break(f"anyrnn cannot compile this cell into one op, because {failure}. {_WAY_OUT}")
    for subgraph in subgraphs:
        for dead in (*subgraph.users, subgraph, subgraph.args[0]):
            output.remove_node(dead)


def _replace(node: Any, cell: SubgraphCell) -> None:
    sequences, constants, state, initial, flags, settings, _, _, from_none, *_ = node.args

    def described(nodes: Sequence[fx.Node], leading: int) -> list[tuple[RowSpec, bool]]:
        return [(spec_of(leaf, leading), leaf.requires_grad) for leaf in map(_value_of, nodes)]

    def flat(nodes: Sequence[fx.Node]) -> Structure:
        return Structure(tuple, (), (LEAF,) * len(nodes))

    learns = [_value_of(leaf).requires_grad for leaf in (*state, *initial)]
    groups = described(sequences, 2), described(constants, 1), [(spec, any(learns)) for spec, _ in described(state, 1)]
    form = StepSpec(flat(sequences), flat(constants) if constants else NOTHING, flat(state))
    step = FunctionCell(cell)
    step.label = "the cell"
    call = made_up_call(BoundCell(step, step), form, groups, cell.counts[-1])
    if from_none:
        find_zero_state(step, form._replace(state=NOTHING), [leaf[0] for leaf in call.operands.inputs], restarts=True)
    record, capture = capture_of(call)
    interface, samples = capture.program.interface, capture.weights(record)
    if [spec.dtype for spec in interface.outputs + interface.state] != [leaf.dtype for leaf in _value_of(node)]:
        raise NotFusable("the dtypes of its results change from the first step to the next; begin with the later ones")
    tensors = [*map(cell.node_of, samples), *sequences, *constants, *state, *initial]
    settings = [guard_scalar(_value_of(each)) if isinstance(each, fx.Node) else each for each in settings]
    arguments = op_call(capture.program, samples, tensors, flags, settings, interface.differentiable)
    node.target, node.args, node.kwargs = op_for(capture.program), tuple(arguments), {}


def _value_of(node: fx.Node) -> Any:
    return node.meta["example_value"]
