"""The device that a graph runs on, and the same graph on another."""

from __future__ import annotations

from collections import Counter
from functools import cache
from typing import Any

import torch
from torch import fx

from snugfit._graph.infer import CPU, concrete_device
from snugfit._graph.values import TensorMetadata, instances, substitute


def main_device(graph: fx.Graph) -> torch.device:
    """The accelerator that holds most of the graph's tensors; the CPU if it uses none."""
    weight: Counter[torch.device] = Counter()
    for node in graph.nodes:
        for tensor in instances(node.meta.get("tensor_meta"), TensorMetadata):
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

    @cache
    def copy_of(source: fx.Graph) -> fx.Graph:
        result, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in source.nodes:
            copy = copies[node] = result.node_copy(node, lambda each: copies[each])
            if any(instances((copy.args, copy.kwargs), torch.device)):
                copy.args, copy.kwargs = substitute((copy.args, copy.kwargs), torch.device, move)
            if "tensor_meta" in node.meta:
                copy.meta["tensor_meta"] = substitute(node.meta["tensor_meta"], TensorMetadata, move)
            copy.meta.update(
                {
                    key: copy_of(node.meta[key])
                    for key in ("body", "both_passes", "adjoint")
                    if key in node.meta
                }
            )
        return result

    return (graph if old == new else copy_of(graph)), new


def in_blocks(device: torch.device, size: int) -> int:
    """The least that the allocator counts for so many bytes. CUDA's deals in blocks of 512."""
    return -(-size // 512) * 512 if device.type == "cuda" else size
