"""Runs a trace with symbols as it stands, so that its guesses are checked and its results are eager's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from snugfit._graph.effects import is_differentiable
from snugfit._graph.sized import mapped
from snugfit._operators.values import substitute
from snugfit._sizes.conditions import evaluated
from snugfit._sizes.symbols import Size, current_values


def as_it_stands(source: fx.Graph) -> Callable[..., Any]:
    graph = mapped(source, lambda value: value)
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            node.args, node.kwargs = substitute(
                (node.args, dict(node.kwargs)),
                Size,
                lambda size: graph.call_function(size_now, (repr(size),)),
            )
    forward = fx.GraphModule(torch.nn.Module(), graph, "Replayed").forward
    return torch.enable_grad()(forward) if is_differentiable(source) else forward


def size_now(source: str) -> Any:
    return evaluated(source, current_values() or {})
