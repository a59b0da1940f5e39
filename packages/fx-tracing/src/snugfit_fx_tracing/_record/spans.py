"""The latest nodes of a graph that is being recorded, as a graph of their own."""

import itertools

from torch import fx

from snugfit.internal.graphs import NodeInfo


def since(last: fx.Node) -> list[fx.Node]:
    later = itertools.takewhile(lambda node: node is not last, reversed(last.graph.nodes))
    return [node for node in later if node.op != "placeholder"][::-1]


def extract(nodes: list[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
    body, copies = fx.Graph(), {}
    inside = set(nodes)
    for source in dict.fromkeys([*(each for node in nodes for each in node.all_input_nodes), *outputs]):
        if source not in inside:
            copies[source] = body.placeholder(source.name)
            NodeInfo(copies[source]).tensor_meta = NodeInfo(source).tensor_meta
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
        NodeInfo(copies[node]).requires_grad = False
    body.output(tuple(copies[node] for node in outputs))
    return body
