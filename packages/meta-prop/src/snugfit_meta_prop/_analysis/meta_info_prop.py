"""The public face of the analysis."""

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit.internal.effects import is_operator
from snugfit.internal.graphs import NodeInfo, main_device, retargeted
from snugfit.plugin import GraphFacts
from snugfit_meta_prop._analysis.propagate import analyse


class MetaInfoProp:
    """Analyses a graph from `symbolic_trace` or the capture hook, which knows its inputs' metadata.

    `device` is the one to count bytes and time for. It need not be present; by default it is the graph's.
    """

    def __init__(self, module: fx.GraphModule, *, device: torch.device | str | None = None) -> None:
        self._graph = module.graph
        self._device = None if device is None else torch.device(device)

    def run(self) -> GraphFacts:
        """Sets `meta["tensor_meta"]` and `meta["facts"]` on each node, and returns the graph's facts."""
        nodes = list(self._graph.nodes)
        inputs = (each for node in nodes if is_operator(node.target) for each in node.all_input_nodes)
        if any(node.op in ("call_module", "call_method") for node in nodes) or any(
            not is_operator(each.target) and NodeInfo(each).tensor_meta is None for each in inputs
        ):
            raise SnugfitError(
                "MetaInfoProp needs a graph of ATen operators that knows its inputs. "
                "Make one with snugfit_fx_tracing.symbolic_trace(model, meta_args={...})."
            )
        graph, device = self._graph, main_device(self._graph)
        if self._device is not None:
            graph, device = retargeted(graph, self._device)
        facts = analyse(graph, device)
        own = dict(zip(graph.nodes, nodes, strict=True))
        for analysed, node in own.items():
            node.meta["facts"] = facts.nodes[analysed]
            if graph is self._graph and facts.nodes[node].value is not None:
                NodeInfo(node).tensor_meta = facts.nodes[node].value
        return facts
