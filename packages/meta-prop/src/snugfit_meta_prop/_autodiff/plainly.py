"""Runs a pure graph under autograd itself, so that it can be differentiated to any order."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import substitute
from snugfit_meta_prop._autodiff.epilogue import with_history
from snugfit_meta_prop._autodiff.versions import with_gradient_of


def run_plainly(forward: fx.Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    values: dict[fx.Node, Any] = dict(zip(forward.find_nodes(op="placeholder"), inputs, strict=True))
    last_reader = {source: node for node in forward.nodes for source in node.all_input_nodes}
    for node in (each for each in forward.nodes if each.op == "call_function"):
        args, kwargs = substitute((node.args, dict(node.kwargs)), fx.Node, values.__getitem__)
        values[node] = call_plainly(node, args, kwargs)
        del args, kwargs
        for source in node.all_input_nodes:
            if last_reader[source] is node:
                del values[source]
    return [values[each] for each in forward.output_node().args[0]]  # type: ignore[union-attr, index]


def call_plainly(node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = _with_gradient_of if node.target is with_gradient_of else node.target
    result = target(*args, **kwargs)
    if callable(register := NodeInfo(node).watcher) and result.requires_grad:
        register(result)
    return result


def _with_gradient_of(value: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    return with_history(value, source), source
