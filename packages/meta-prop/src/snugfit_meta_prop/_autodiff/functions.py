"""A custom `Function` as ordinary nodes: its forward's operators, and one node that carries its backward's.

That node passes its arguments through: the results, the `Function`'s tensors, and what the backward reads.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from snugfit.internal.effects import is_foreign, is_operator
from snugfit.internal.graphs import Adjoint, Backward, CustomFunction, Emitter, NodeInfo, aten
from snugfit.internal.layouts import dense_like
from snugfit.internal.operators import instances, operators, substitute
from snugfit_meta_prop._autodiff.versions import TrackingEmitter
from snugfit_meta_prop._derivatives.spellings import laid_out_like, spread

_IN_ONE_OPERAND = set(
    operators(
        "_to_copy.default clone.default contiguous.default neg.default sum.default sum.dim_IntList "
        "mean.default mean.dim mul.Tensor mul.Scalar mm.default bmm.default "
        "matmul.default einsum.default"
    )
)
_IN_THE_FIRST = set(operators("div.Tensor div.Scalar index.Tensor index_select.default gather.default"))
_IN_ALL = set(operators("add.Tensor sub.Tensor cat.default stack.default"))


class Purified(NamedTuple):
    graph: fx.Graph
    outputs: Sequence[fx.Node]
    written: Sequence[int]
    """The placeholders that it wrote into."""
    storages: Sequence[fx.Node]
    """For each output: the node that allocated its memory."""


Purify = Callable[[fx.Graph], Purified | None]


def with_derivative(*tensors: Any) -> Any:
    """A node's target."""
    return tensors


def spell_out(
    emit: TrackingEmitter,
    function: CustomFunction,
    tensors: Sequence[fx.Node],
    read: Callable[[str], fx.Node],
    purify: Purify,
) -> fx.Node | None:
    """Adds the nodes, or none if they would not do. `read` gives the value of a node outside it, by name."""
    backward: Any = function.backward
    names = list(dict.fromkeys(x for each in backward.adjoints for x in each.operands if isinstance(x, str)))
    own = {node.name for node in function.body.nodes if node.op == "call_function"}
    body, count = _returning(function.body, [name for name in names if name in own])
    forward, adjoints = purify(body), [purify(each.graph) for each in backward.adjoints]
    if forward is None or forward.written or None in adjoints:
        return None
    made = [name for name in names if name in own]
    # It may write into its cotangents, and into what nothing else can see.
    storages = forward.storages
    private = {x for x, at in zip(made, storages[count:], strict=True) if storages.count(at) == 1}
    private -= {x for x, at in zip(made, storages[count:], strict=True) if at.op == "placeholder"}
    for adjoint, pure in zip(backward.adjoints, adjoints, strict=True):
        written = [adjoint.operands[at] for at in pure.written]  # type: ignore[union-attr]
        if any(isinstance(x, str) and (x not in private or adjoint.operands.count(x) > 1) for x in written):
            return None
    given = (emit.detached(read(str(each.target))) for each in body.find_nodes(op="placeholder"))
    values = _copied(emit, forward, list(given))
    saved = dict(zip(made, values[count:], strict=True))
    args = [*values[:count], *tensors, *(saved.get(x) or emit.detached(read(x)) for x in names)]
    places = {name: count + len(tensors) + at for at, name in enumerate(names)}
    node = emit.add(with_derivative, args, {}, function.apply.cls.__name__, tuple(map(emit.value, args)))
    info = NodeInfo(node)
    info.passes_through, info.repeatable = 0, True
    info.own_backward = replace(
        backward, adjoints=[_placed(*pair, places) for pair in zip(backward.adjoints, adjoints, strict=True)]
    )
    return node


def _returning(body: fx.Graph, names: Sequence[str]) -> tuple[fx.Graph, int]:
    """A copy that returns these nodes after its results, and the number of those."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    results: Any = graph.graph_copy(body, copies)
    by_name = {node.name: copy for node, copy in copies.items()}
    graph.output((*results, *map(by_name.__getitem__, names)))
    return graph, len(results)


def _placed(adjoint: Adjoint, pure: Any, places: Mapping[str, int]) -> Adjoint:
    """An operand is now a position among the node's arguments: that of a result stands for its cotangent."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(pure.graph, copies)
    graph.output(tuple(map(copies.__getitem__, pure.outputs)))
    operands = [places[each] if isinstance(each, str) else each for each in adjoint.operands]
    return Adjoint(graph, operands, [*adjoint.gradients, *[None] * len(places)])


def _copied(emit: TrackingEmitter, pure: Purified, inputs: Sequence[fx.Node]) -> list[fx.Node]:
    copies = dict(zip(pure.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in (each for each in pure.graph.nodes if each.op == "call_function"):
        args, kwargs = substitute((node.args, dict(node.kwargs)), fx.Node, copies.__getitem__)
        info = NodeInfo(node)
        copy = NodeInfo(made := emit.add(node.target, args, kwargs, _name(node), info.tensor_meta))
        copy.repeatable, copy.passes_through, copies[node] = info.repeatable, info.passes_through, made
    return [copies[each] for each in pure.outputs]


def _name(node: Any) -> str:
    return str(node.target.overloadpacket.__name__ if is_operator(node.target) else node.target.__name__)


def pulled_back(
    emit: Emitter,
    backward: Backward,
    args: Sequence[fx.Node],
    cotangents: Sequence[fx.Node | None],
    run: Callable[[fx.Node, Any, Any], Any],
) -> list[fx.Node | None]:
    """The gradients of `args`. `run(node, args, kwargs)` adds one call, of which no gradient is taken."""
    count = len(args) - len(backward.adjoints[0].gradients)
    present = {at for at in range(count) if cotangents[at]}
    matching = (each for each in backward.adjoints if {x for x in each.operands if x < count} == present)  # type: ignore[operator]
    adjoint: Any = next(matching, backward.adjoints[0])
    values: dict[fx.Node, Any] = {}
    for node, at in zip(adjoint.graph.find_nodes(op="placeholder"), adjoint.operands, strict=True):
        values[node] = args[at] if at >= count else cotangents[at] or spread(emit, emit.value(args[at]), 0)

    def as_traced(node: fx.Node) -> Any:
        """Another library's kernel may take no other layout."""
        like = NodeInfo(node).tensor_meta
        return laid_out_like(emit, values[node], like if 0 not in like.stride else dense_like(like))

    for node in (each for each in adjoint.graph.nodes if each.op == "call_function"):
        read = as_traced if is_operator(node.target) and is_foreign(node.target) else values.__getitem__
        values[node] = run(node, *substitute((node.args, dict(node.kwargs)), fx.Node, read))
    outputs = adjoint.graph.output_node().args[0]
    return [None if at is None else values[outputs[at]] for at in (*[None] * count, *adjoint.gradients)]


def is_linear(node: fx.Node) -> bool:
    """Whether twice the cotangents are sure to give twice the gradients."""
    backward: Any = NodeInfo(node).own_backward
    return all(_is_linear(each, len(node.args) - len(each.gradients)) for each in backward.adjoints)


def _is_linear(adjoint: Any, count: int) -> bool:
    inputs = zip(adjoint.graph.find_nodes(op="placeholder"), adjoint.operands, strict=True)
    scaled = {node for node, at in inputs if at < count}
    for node in (each for each in adjoint.graph.nodes if each.op == "call_function"):
        flags = [each in scaled for each in instances((node.args, node.kwargs), fx.Node)]
        if not any(flags):
            continue
        if node.target in _IN_ALL:
            holds = all(flags) and len(flags) > 1
        elif node.target in _IN_THE_FIRST or getattr(node.target, "is_view", False):
            holds = not any(flags[1:]) and node.target is not aten.view.dtype
        else:
            holds = sum(flags) == 1 and node.target in _IN_ONE_OPERAND
        dtype = getattr(NodeInfo(node).tensor_meta, "dtype", None)
        if not (holds and dtype and dtype.is_floating_point):
            return False
        scaled.add(node)
    return scaled.issuperset(adjoint.graph.output_node().all_input_nodes)
