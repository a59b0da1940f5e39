"""Puts one pass over the logits in the place of a cross-entropy with hard labels.

Eager widens the logits, takes their log-softmax and picks from that: two more tensors of their size, and as
many again in the backward. The divisor of a mean comes from the labels alone, so no gradient waits for it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

import snugfit_kernels
from snugfit._graph.layouts import HALF
from snugfit._graph.values import TensorMetadata, is_contiguous, named_arguments
from snugfit.plugin import GraphFacts
from snugfit_autochunk._passes.editing import Editor, aten, value_of

assert snugfit_kernels.attention is not None  # Importing it defines the operators.
ours = torch.ops.snugfit

_LOSSES = (aten.cross_entropy_loss.default, aten.nll_loss_nd.default, aten.nll_loss.default)
_LOG_SOFTMAXES = (aten.log_softmax.int, aten._log_softmax.default)
_MOVES = (
    aten.reshape.default,
    aten.permute.default,
    aten.slice.Tensor,
    aten.select.int,
    aten.contiguous.default,
    aten.clone.default,
)
_NONE, _MEAN = 0, 1
# With fewer classes, the numbers kept for each row rival the row. With fewer logits, launches take the time.
_FEWEST_CLASSES, _FEWEST_LOGITS = 64, 1 << 15


@dataclass(frozen=True)
class _Logits:
    source: fx.Node
    moves: list[fx.Node]
    """The views and copies that lead from `source`, in order, to what the loss reads."""


def fuse_losses(graph: fx.Graph, facts: GraphFacts) -> bool:
    losses = [node for node in graph.nodes if node.target in _LOSSES and node in facts.nodes]
    fused = [node for node in losses if _fuse(node, facts)]
    return bool(fused)


def _fuse(loss: fx.Node, facts: GraphFacts) -> bool:
    named = named_arguments(loss.target, loss.args, loss.kwargs)
    scores, labels = (value_of(named[name], facts) for name in ("self", "target"))
    if not _suits(scores, labels, named, facts):
        return False
    logits = _traced_back(named["self"], facts)
    if loss.target is not aten.cross_entropy_loss.default:
        if not _is_log_softmax(logits, facts):
            return False
        source = logits.source.all_input_nodes[0]
        scores = scores if logits.moves else value_of(source, facts)
        before = _traced_back(source, facts)
        logits = _Logits(before.source, before.moves + logits.moves)
    if not _is_matrix(scores):
        return False
    writes = [node for node, known in facts.nodes.items() if known.writes]
    if any(logits.source < node < loss for node in writes):
        return False
    edit, source = Editor(loss, facts), logits.source
    for move in logits.moves:
        source = edit(move.target, source, *move.args[1:], **move.kwargs)
    rows = edit.reshape(edit.permute(source, _classes_last(scores)), [labels.numel, scores.shape[1]])
    classes, smoothing = scores.shape[1], named.get("label_smoothing", 0.0)
    flat = edit.reshape(named["target"], [labels.numel])
    losses = edit(ours.cross_entropy_rows.default, rows, flat, 1.0 - smoothing, smoothing / classes, False)[0]
    # A loop ends before its total is read. Putting that off lets a second loss share the logits' loop.
    latest = min([*loss.users, *(node for node in writes if loss < node)], default=loss)
    tail = Editor(latest, facts)
    tail.meta = edit.meta
    loss.replace_all_uses_with(_total(tail, losses, flat, classes, named, edit.value(loss)))
    return True


def _classes_last(scores: TensorMetadata) -> list[int]:
    return [0, *range(2, scores.ndim), 1]


def _suits(scores: TensorMetadata, labels: TensorMetadata, named: dict[str, Any], facts: GraphFacts) -> bool:
    if scores.ndim < 2 or scores.shape[1] < _FEWEST_CLASSES or scores.numel < _FEWEST_LOGITS:
        return False
    if labels.dtype != torch.int64 or labels.shape != (scores.shape[0], *scores.shape[2:]):
        return False
    smoothing = named.get("label_smoothing", 0.0)
    if named["weight"] is not None:
        weight = value_of(named["weight"], facts)
        if smoothing or (weight.shape, weight.dtype) != (scores.shape[1:2], scores.dtype):
            return False
    return scores.dtype.is_floating_point and 0 <= smoothing <= 1


def _is_matrix(scores: TensorMetadata) -> bool:
    """Whether it takes no copy to see them as rows of classes."""
    shape, stride = (
        tuple(each[dim] for dim in _classes_last(scores)) for each in (scores.shape, scores.stride)
    )
    return scores.ndim == 2 or is_contiguous(scores._replace(shape=shape, stride=stride))


def _traced_back(node: fx.Node, facts: GraphFacts) -> _Logits:
    """Past a cast from half precision, if only moves follow it and nothing else reads any of them."""
    moves: list[fx.Node] = []
    found = _Logits(node, [])
    while len(node.users) == 1 and (node.target in _MOVES or _widens(node, facts)):
        moves = [node, *moves] if node.target in _MOVES else moves
        is_cast, node = node.target not in _MOVES, node.all_input_nodes[0]
        if is_cast or node.target in _LOG_SOFTMAXES:
            found = _Logits(node, moves)
    return found


def _widens(node: fx.Node, facts: GraphFacts) -> bool:
    if node.target is not aten._to_copy.default:
        return False
    before, after = value_of(node.args[0], facts), value_of(node, facts)
    return bool(before.dtype in HALF and after.dtype == torch.float32 and before.device == after.device)


def _is_log_softmax(logits: _Logits, facts: GraphFacts) -> bool:
    """Whether the source is one, over the very axis that the loss takes for its classes."""
    node = logits.source
    if node.target not in _LOG_SOFTMAXES or len(node.users) != 1:
        return False
    before, value = value_of(node.args[0], facts), value_of(node, facts)
    if before.dtype != value.dtype and not (before.dtype in HALF and value.dtype == torch.float32):
        return False
    dim = named_arguments(node.target, node.args, node.kwargs)["dim"] % value.ndim
    if not logits.moves:
        return bool(dim == 1)
    shapes = [value_of(move, facts).shape for move in logits.moves]
    keeps_rows = all(move.target is aten.reshape.default for move in logits.moves)
    return bool(keeps_rows and dim == value.ndim - 1 and shapes[-1][1:] == value.shape[-1:])


def _total(
    edit: Editor,
    losses: fx.Node,
    labels: fx.Node,
    classes: int,
    named: dict[str, Any],
    result: TensorMetadata,
) -> fx.Node:
    wide = torch.promote_types(result.dtype, torch.float32)
    weighing = labels, named["weight"] and edit.cast(named["weight"], wide), classes, named["ignore_index"]
    total = edit(ours.weigh_labels.default, losses, *weighing)
    if named["reduction"] != _NONE:
        total = edit(aten.sum.default, total)
    if named["reduction"] == _MEAN:
        if named["weight"] is None:
            counted = edit(aten.ne.Scalar, labels, named["ignore_index"])
        else:
            one = edit(aten.full.default, [1], 1, dtype=wide, device=result.device)
            counted = edit(
                ours.weigh_labels.default,
                edit(aten.expand.default, one, [edit.value(labels).numel]),
                *weighing,
            )
        total = edit(aten.div.Tensor, total, edit(aten.sum.default, counted, dtype=wide))
    return edit.reshape(edit.cast(total, result.dtype), result.shape)
