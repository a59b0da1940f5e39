"""Gives narrow layer norms and float32 linear layers to our kernels, where torch's are twice as slow."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from snugfit._graph.values import is_contiguous, named_arguments
from snugfit._torch_private import uses_tf32
from snugfit.plugin import GraphFacts
from snugfit_autochunk._passes.editing import Editor, aten, value_of
from snugfit_kernels._layer_norm import has_layer_norm_kernel
from snugfit_kernels._linear import has_linear_kernel, linear_workspace

ours = torch.ops.snugfit
_PRODUCTS = (aten.linear.default, aten.addmm.default, aten.matmul.default, aten.mm.default)
# With fewer rows, launching from Python takes longer than torch's kernels do, and splitting a weight too.
_FEWEST_ROWS = 8192
_FEWEST_COLUMNS = 32


def use_layer_norm_kernel(graph: fx.Graph, facts: GraphFacts) -> bool:
    changed = False
    for node in graph.find_nodes(op="call_function", target=aten.layer_norm.default):
        named = named_arguments(node.target, node.args, node.kwargs)
        source, dtypes = (
            value_of(named["input"], facts),
            {value_of(n, facts).dtype for n in node.all_input_nodes},
        )
        width, is_by_row = source.shape[-1], len(named["normalized_shape"]) == 1
        if (
            is_by_row
            and source.numel >= _FEWEST_ROWS * width
            and has_layer_norm_kernel(width, dtypes, source.device.type)
        ):
            operands = (named[name] for name in ("input", "weight", "bias", "eps"))
            node.target, node.args, node.kwargs, changed = ours.layer_norm.default, tuple(operands), {}, True
    return changed


def use_linear_kernel(graph: fx.Graph, facts: GraphFacts, most_workspace_bytes: int) -> bool:
    if uses_tf32("matmul"):  # The user has asked for one product in place of three.
        return False
    products = [node for node in graph.nodes if node.target in _PRODUCTS]
    changed = [node for node in products if _as_linear(node, facts, most_workspace_bytes)]
    return bool(changed)


def _as_linear(node: fx.Node, facts: GraphFacts, most_workspace_bytes: int) -> bool:
    is_linear, operands = node.target is aten.linear.default, list[Any](node.args)
    operands = [*operands[1:], operands[0]] if node.target is aten.addmm.default else [*operands, None]
    source, right, bias = operands[:3]
    result, matrix = value_of(node, facts), value_of(right, facts)
    if node.kwargs or not has_linear_kernel(result.dtype, result.device.type) or not is_contiguous(result):
        return False
    if matrix.ndim < 2 or set(matrix.shape[:-2]) - {1} or value_of(source, facts).ndim != result.ndim:
        return False
    shape = matrix.shape if is_linear else matrix.shape[:-3:-1]
    if bias is not None and value_of(bias, facts).shape != shape[:1]:
        return False
    if min(shape) < _FEWEST_COLUMNS or result.numel < _FEWEST_ROWS * shape[0]:
        return False
    if linear_workspace(shape) > most_workspace_bytes:
        return False
    edit = Editor(node, facts)
    weight = right if is_linear else edit.transpose(edit.reshape(right, matrix.shape[-2:]))
    node.replace_all_uses_with(edit(ours.linear.default, source, weight, bias))
    return True
