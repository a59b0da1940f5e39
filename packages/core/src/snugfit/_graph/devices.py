"""The device that a graph runs on, and the same graph on another."""

from collections import Counter
from functools import cache
from typing import Any

import torch
from torch import fx

from snugfit._graph.nodes import NodeInfo
from snugfit._graph.sized import mapped
from snugfit._hardware.devices import CPU, concrete_device
from snugfit._operators.values import TensorMetadata, instances, substitute


def main_device(graph: fx.Graph) -> torch.device:
    """The accelerator that holds most of the graph's tensors; the CPU if it uses none."""
    weight: Counter[torch.device] = Counter()
    for node in graph.nodes:
        for tensor in instances(NodeInfo(node).tensor_meta, TensorMetadata):
            if tensor.device != CPU:
                weight[tensor.device] += tensor.nbytes + 1
    return weight.most_common(1)[0][0] if weight else CPU


def retargeted(graph: fx.Graph, device: torch.device) -> tuple[fx.Graph, torch.device]:
    """A copy of `graph`, for analysis, in which all that was on its main device is on `device`."""
    old, new = main_device(graph), concrete_device(device)

    @cache
    def move(value: Any) -> Any:
        if isinstance(value, TensorMetadata):
            return value._replace(device=move(value.device))
        return new if concrete_device(value) == old else value

    def moved(value: Any) -> Any:
        return substitute(value, (TensorMetadata, torch.device), move)

    return (graph if old == new else mapped(graph, moved)), new
