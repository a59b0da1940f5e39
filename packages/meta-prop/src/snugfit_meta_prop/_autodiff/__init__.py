"""A whole training step: the forward pass, what it saves, and the backward pass."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx

from snugfit.internal.effects import is_operator
from snugfit.internal.graphs import NodeInfo, PureCall, Spelled, place_of
from snugfit.internal.operators import named_arguments
from snugfit.internal.ranks import is_collective, is_ordered
from snugfit.plugin import GraphFacts, NodeFacts, TrainingStep
from snugfit_meta_prop._autodiff import functions
from snugfit_meta_prop._autodiff.items import itemised
from snugfit_meta_prop._autodiff.joint import joint_graph, tracked_nodes
from snugfit_meta_prop._autodiff.opaque import Opaque
from snugfit_meta_prop._autodiff.plainly import call_plainly, run_plainly
from snugfit_meta_prop._autodiff.pure import purified
from snugfit_meta_prop._tables.derivatives import Form


def step_of(
    graph: fx.Graph,
    facts: Mapping[fx.Node, NodeFacts],
    device: torch.device,
    analyse: Callable[[fx.Graph], GraphFacts],
) -> TrainingStep:
    pure = purified(graph, facts, analyse)
    tracked = tracked_nodes(pure.graph)
    for node in tracked:
        NodeInfo(node).needs_gradient = True
    results: Any = pure.graph.output_node().args[0]
    differentiable = [at for at, node in enumerate(results) if node in tracked]
    freed = [node for node in pure.graph.nodes if NodeInfo(node).is_spent]
    spent = _reached(freed, tracked, lambda node: node.users)
    returned = [at for at in differentiable if at in pure.returned and results[at] not in spent]
    scalars = [results[at] for at in returned if NodeInfo(results[at]).tensor_meta.numel == 1]
    before_scalars = _ancestors(scalars, tracked)
    seeds = [
        at
        for at in returned
        if _base(results[at]) not in before_scalars or _is_only(results[at], scalars, tracked)
    ]
    before_results = _ancestors([results[at] for at in differentiable], tracked)
    eager = analyse(joint_graph(pure.graph, device, seeds, Form.EAGER))

    def differentiate(forward: fx.Graph, seeds: Sequence[int], *, divided: bool, early: bool) -> fx.Graph:
        return joint_graph(forward, device, seeds, Form.DIVIDED if divided else Form.PLANNED, early)

    return TrainingStep(
        forward=pure.graph,
        epilogue=pure.epilogue,
        written=pure.written,
        differentiable=differentiable,
        seeds=seeds,
        inner=[
            at for at, node in enumerate(pure.outputs) if node in before_results and node.op != "placeholder"
        ],
        is_linear=not any(map(_sees_gradients, pure.graph.nodes)),
        obstacle=pure.obstacle or _sparse_gradient(tracked),
        differentiate=differentiate,
        eager=eager,
        **itemised(eager),
        spelled=_spelled(graph, facts, analyse),
        run_plainly=run_plainly,
    )


def pure_call(
    graph: fx.Graph,
    facts: Mapping[fx.Node, NodeFacts],
    analyse: Callable[[fx.Graph], GraphFacts],
    for_a_step: bool = False,
) -> PureCall:
    keeps = () if for_a_step else (torch.ops.aten.batch_norm.default,)
    pure = purified(graph, facts, analyse, keeps, spells=False if for_a_step else None)
    tracked = tracked_nodes(pure.graph)
    for node in tracked:
        NodeInfo(node).needs_gradient = True
    spelled = _spelled(graph, facts, analyse) if for_a_step else None
    return PureCall(
        pure.graph, pure.epilogue, pure.obstacle or _sparse_gradient(tracked), spelled, call_plainly
    )


def _spelled(
    graph: fx.Graph, facts: Mapping[fx.Node, NodeFacts], analyse: Callable[[fx.Graph], GraphFacts]
) -> Spelled | None:
    calls = filter(None, (NodeInfo(node).function for node in graph.nodes))
    if not any(each.backward and each.backward.is_current for each in calls):
        return None
    forward = purified(graph, facts, analyse, spells=True).graph
    for node in tracked_nodes(forward):
        NodeInfo(node).needs_gradient = True
    own = filter(None, (NodeInfo(node).own_backward for node in forward.nodes))
    if not (guards := [each.is_current for each in own if each.is_current]):
        return None
    is_linear = not any(map(_sees_gradients, forward.nodes))
    return Spelled(forward, is_linear, lambda: all(guard() for guard in guards))


def _sees_gradients(node: fx.Node) -> bool:
    if is_collective(node.target) and not is_ordered(node.target):
        return True  # It adds other ranks' gradients, whose losses may be scaled otherwise.
    if NodeInfo(node).own_backward is not None:
        return not functions.is_linear(node)
    is_users = isinstance(node.target, Opaque) and node.target.by_users_code
    return is_users or callable(NodeInfo(node).watcher) or NodeInfo(node).passes_through is not None


def _sparse_gradient(tracked: set[fx.Node]) -> str | None:
    for node in sorted(node for node in tracked if is_operator(node.target)):
        named = named_arguments(node.target, node.args, node.kwargs)
        if named.get("sparse") is True or named.get("sparse_grad") is True:
            return f"{node.target} {place_of(node)} asks for a sparse gradient, and a plan's are dense"
    return None


def _base(node: fx.Node) -> fx.Node:
    """What it is a view of, or was gathered from."""
    while True:
        backward = NodeInfo(node.all_input_nodes[0]).own_backward if node.target is operator.getitem else None
        if backward is not None and backward.only_moves:
            node = cast(fx.Node, node.all_input_nodes[0].args[1])
        elif getattr(node.target, "is_view", False):
            node = node.all_input_nodes[0]
        else:
            return node


def _is_only(result: fx.Node, scalars: Sequence[fx.Node], tracked: set[fx.Node]) -> bool:
    """A scalar that is a view leads to itself, which does not count."""
    others = [each for each in scalars if each is not result]
    return result in scalars and _base(result) not in _ancestors(others, tracked)


def _ancestors(nodes: Sequence[fx.Node], tracked: set[fx.Node]) -> set[fx.Node]:
    """Those that a gradient of `nodes` would reach."""
    sources = [source for node in nodes for source in node.all_input_nodes]
    return _reached(sources, tracked, lambda node: node.all_input_nodes)


def _reached(
    nodes: Sequence[fx.Node], tracked: set[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]
) -> set[fx.Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) in tracked and node not in found:
            found.add(node)
            waiting += neighbours(node)
    return found
