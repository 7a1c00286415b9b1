"""The subgraphs that Dynamo has made of one step, on a few numbers of rows, as a cell for any number."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from anyrnn._core.errors import NotFusable
from anyrnn._watch.stand_ins import made_up_weight

_NAMED = ("get_attr", "call_module")
_DEPENDS_ON_ROWS = "what it computes depends on the number of rows"


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def step_argument(anchor: Tensor, like: Tensor, leading: int, rows: int) -> Tensor:
    """In a subgraph, these nodes are the step's arguments, in order."""
    features = [int(size) for size in like.shape[leading:]]
    return anchor.to(like.device, like.dtype).expand(rows, *features).clone(memory_format=torch.contiguous_format)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def step_results(leaves: list[Tensor]) -> Tensor:
    """In a subgraph, its arguments are the step's results."""
    return leaves[0].new_empty(0)


class _Rows:
    """Of the step that is running. A custom backward reads it later, when no other step has run."""

    def __init__(self) -> None:
        self.count = 0

    def times(self, factor: int) -> int:
        return factor * self.count


class _Function(torch.autograd.Function):
    """A custom Function that Dynamo has traced. Its own stand-in keeps what is saved until the next collection."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, options: dict[str, Any], *args: Any) -> Any:
        if options.get("dirty_idx"):
            raise NotFusable("a custom Function changes its argument in place")
        results, saved = forward(*args)
        ctx.run, ctx.others = backward, [None if isinstance(value, Tensor) else value for value in saved]
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in saved])
        listed = results if isinstance(results, (tuple, list)) else [results]
        ctx.mark_non_differentiable(*[listed[at] for at in options["non_differentiable_idx"]])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others)]
        return None, None, None, *ctx.run(*grads, *saved)


def _apply(forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **options: Any) -> Any:
    return _Function.apply(forward.forward, backward.forward, options, *args)  # type: ignore[no-untyped-call]


class _Step:
    def __init__(self, module: fx.GraphModule, weights: list[Any]) -> None:
        self.forward, self.weights = module.forward, weights


class SubgraphCell:
    """Takes flat tuples, and gives `(outputs, state)`. It reads made-up weights, each in place of a node."""

    def __init__(self, modules: Mapping[str, Any], counts: Sequence[Any], floats_as_tensors: bool) -> None:
        self._modules, self.counts, self._floats_as_tensors = modules, counts, floats_as_tensors
        self._rows = _Rows()
        self._weights: dict[fx.Node, Tensor] = {}
        self._steps: list[_Step] = []  # from a state, and from None
        self._state = 0

    @staticmethod
    def of(
        calls: Sequence[fx.Node], counts: Sequence[Any], modules: Mapping[str, Any], floats_as_tensors: bool
    ) -> "SubgraphCell":
        """`calls` call the subgraphs, one for each of the `counts`. Those for a state of None may follow."""
        cell = SubgraphCell(modules, counts, floats_as_tensors)
        cell._steps = [cell._step_of(calls[at : at + len(counts)]) for at in range(0, len(calls), len(counts))]
        return cell

    def __call__(self, x: tuple[Tensor, ...], state: Any, context: tuple[Tensor, ...] = ()) -> Any:
        step, self._rows.count = self._steps[state is None], x[0].shape[0]
        results = step.forward(*step.weights, *x, *context, *state or ())
        count = self._steps[0].forward.__code__.co_argcount - 1 - len(self._steps[0].weights) - len(x) - len(context)
        return tuple(results[: len(results) - count] or results[:1]), tuple(results[-count:])

    def node_of(self, weight: Tensor) -> fx.Node:
        for node, own in self._weights.items():
            if own is weight:
                return node
        raise NotFusable("it reads a tensor that torch.compile has not seen")

    def _step_of(self, calls: Sequence[Any]) -> _Step:
        modules, given = [], []
        for call in calls:
            module = self._modules[call.args[0].target]
            outer = dict(zip(module.graph.find_nodes(op="placeholder"), call.args[1:], strict=True))
            plain, kept = _without_symbols(module)
            modules.append(plain)
            given.append([outer[node] for node in kept])
        if any(arguments != given[0] for arguments in given):
            raise NotFusable(_DEPENDS_ON_ROWS)
        module = self._for_any_rows(modules)
        graph = module.graph
        lifted = dict(zip(graph.find_nodes(op="placeholder"), given[0], strict=True))
        (results,), (output,) = graph.find_nodes(op="call_function", target=step_results), graph.find_nodes(op="output")
        output.args = (results.args[0],)
        graph.erase_node(results)
        first = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first):
            pairs = [
                (node, graph.placeholder("argument")) for node in list(graph.nodes) if node.target is step_argument
            ]
        for node, argument in pairs:
            argument.target = argument.name
            node.replace_all_uses_with(argument)
            graph.erase_node(node)
        module.recompile()
        return _Step(module, [self._value_for(node, outer) for node, outer in lifted.items()])

    def _value_for(self, placeholder: fx.Node, outer: Any) -> Any:
        if not placeholder.users:
            return None
        value = outer.meta["example_value"]
        if self._floats_as_tensors and isinstance(value, torch.SymFloat) and outer.target == "item":
            outer = outer.args[0]
            value = outer.meta["example_value"]
        if not isinstance(value, Tensor):
            return guard_scalar(value)
        if outer not in self._weights:
            self._weights[outer] = made_up_weight(value)
        return self._weights[outer]

    def _for_any_rows(self, modules: Sequence[fx.GraphModule]) -> fx.GraphModule:
        """A copy of the first, in which each integer that follows the number of rows is computed from it."""
        graph, attributes, new = fx.Graph(), dict[str, Any](), dict[fx.Node, fx.Node]()
        positions = {node: at for module in modules for at, node in enumerate(module.graph.nodes)}
        if len({len(module.graph.nodes) for module in modules}) > 1:
            raise NotFusable(_DEPENDS_ON_ROWS)

        def merged(values: tuple[Any, ...]) -> Any:
            first = values[0]
            if isinstance(first, fx.Node) and all(positions.get(value) == positions[first] for value in values):
                return new[first]
            if all(type(value) is type(first) and value == first for value in values) or repr(first) == "nan":
                return first
            factor = first // self.counts[0] if type(first) is int else 0
            if list(values) != [factor * count for count in self.counts] or not factor:
                raise NotFusable(_DEPENDS_ON_ROWS)
            return graph.call_function(_times, (graph.get_attr("rows"), factor))

        attributes["rows"] = self._rows
        for nodes in zip(*(module.graph.nodes for module in modules)):
            node, leaves = nodes[0], [_leaves((each.args, each.kwargs)) for each in nodes]
            is_named = node.op in ("placeholder", "get_attr")
            if any(each.op != node.op or (each.target != node.target and not is_named) for each in nodes):
                raise NotFusable(_DEPENDS_ON_ROWS)
            if node.op in _NAMED:
                parts = [operator.attrgetter(each.target)(module) for each, module in zip(nodes, modules)]
                attributes[node.target] = (
                    self._for_any_rows(parts) if isinstance(parts[0], fx.GraphModule) else parts[0]
                )
            values = iter([merged(values) for values in zip(*leaves, strict=True)])
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), lambda _: next(values))  # noqa: B023
            target = _apply if getattr(node.target, "__name__", "") == "autograd_function_apply" else node.target
            new[node] = graph.create_node(node.op, target, args, kwargs, node.name)
        return fx.GraphModule(attributes, graph)


def _without_symbols(module: fx.GraphModule) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Sizes become constants. With the placeholders that are left."""
    graph, new, kept = fx.Graph(), dict[fx.Node, Any](), []
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if isinstance(value, int) or (isinstance(value, (torch.SymInt, torch.SymBool)) and value.node.has_hint()):
            new[node] = guard_scalar(value) if node.users else None  # T and B are passed in any case
        elif isinstance(value, torch.Size):
            new[node] = tuple(map(guard_scalar, value))
        else:
            new[node] = graph.node_copy(node, new.__getitem__)
            kept += [node] if node.op == "placeholder" else []
    inner = {node.target: operator.attrgetter(node.target)(module) for node in graph.nodes if node.op in _NAMED}
    return fx.GraphModule(inner, graph), kept


def _times(rows: _Rows, factor: int) -> int:
    return rows.times(factor)


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    fx.node.map_aggregate(value, leaves.append)
    return leaves
