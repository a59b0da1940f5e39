"""Gives the copies that transpose to our tiled kernel, on CUDA, where torch's own is many times slower."""

from __future__ import annotations

import torch
from torch import fx

import snugfit_kernels
from snugfit._graph.values import TensorMetadata, is_contiguous
from snugfit.plugin import GraphFacts
from snugfit_autochunk._passes.editing import Editor, aten

assert snugfit_kernels.dense_copy is not None  # Importing it defines the operator.
_TILED = torch.ops.snugfit.dense_copy.default
# These start by making their input contiguous.
_COPY_FIRST = (aten.layer_norm.default, aten.softmax.int, aten.log_softmax.int)
# Below this, launching from Python takes longer than torch's copy does.
_SMALLEST_BYTES = 4 << 20


def use_tiled_copies(graph: fx.Graph, facts: GraphFacts) -> bool:
    changed = False
    for node in list(graph.nodes):
        is_copy = node.target is aten.clone.default and is_contiguous(facts.nodes[node].value)
        if (is_copy or node.target in _COPY_FIRST) and _transposes(
            facts.nodes[node.all_input_nodes[0]].value
        ):
            if is_copy:
                node.target, node.kwargs = _TILED, {}
            else:
                node.update_arg(0, Editor(node, facts)(_TILED, node.args[0]))
            changed = True
    return changed


def _transposes(source: TensorMetadata) -> bool:
    steps = [step for size, step in zip(source.shape, source.stride, strict=True) if size > 1]
    return source.device.type == "cuda" and source.nbytes >= _SMALLEST_BYTES and 1 in steps[:-1]
