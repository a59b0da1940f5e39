"""Puts one pass over the logits in the place of a cross-entropy with hard labels.

Eager widens the logits, takes their log-softmax and picks from that: two more tensors of their size, and as
many again in the backward. The divisor of a mean comes from the labels alone, so no gradient waits for it.
"""

from typing import Any

import torch
from torch import fx

from snugfit.plugin import Match, OneOf, Op, Rewrite, Steps, TensorMetadata
from snugfit_kernels._common.rules import is_contiguous
from snugfit_kernels._common.sizes import HALF_DTYPES

aten, ours = torch.ops.aten, torch.ops.snugfit

_LOG_SOFTMAXES = (aten.log_softmax.int, aten._log_softmax.default)
_MOVES = (
    aten._to_copy.default,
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


def _fuse(match: Match) -> fx.Node | None:
    named, early, late = match.named(), match["early"], match["late"] or []
    scores, labels = match.value(named["self"]), match.value(named["target"])
    casts = [step for step in (*early, *late) if step.target is aten._to_copy.default]
    # The kernel widens as it reads. Moves before the cast are left where they are.
    if early[:1] not in ([], casts[:1]) or not all(_widens(match, each.args[0], each) for each in casts):
        return None
    moves = [step for step in (*early, *late) if step not in casts]
    if not _suits(scores, labels, named, match):
        return None
    if (log_softmax := match["log_softmax"]) is not None:
        later = [step for step in late if step not in casts]
        if not _is_over_classes(match, log_softmax, later):
            return None
        scores = scores if later else match.value(log_softmax.args[0])
    if not _is_matrix(scores):
        return None
    source, classes, smoothing = match["logits"], scores.shape[1], named.get("label_smoothing", 0.0)
    for move in moves:
        source = match(move.target, source, *move.args[1:], **move.kwargs)
    rows = match.reshape(match.permute(source, _classes_last(scores)), [labels.numel, classes])
    flat = match.reshape(named["target"], [labels.numel])
    on, off = 1.0 - smoothing, smoothing / classes
    losses = match(ours.cross_entropy_rows.default, rows, flat, on, off, False)[0]
    # A loop ends before its total is read. Putting that off lets a second loss share the logits' loop.
    match.postpone()
    return _total(match, losses, flat, classes, named, match.value(match.node))


def _classes_last(scores: TensorMetadata) -> list[int]:
    return [0, *range(2, scores.ndim), 1]


def _suits(scores: TensorMetadata, labels: TensorMetadata, named: dict[str, Any], match: Match) -> bool:
    if scores.ndim < 2 or match.roughly(scores.shape[1]) < _FEWEST_CLASSES:
        return False
    if match.roughly(scores.numel) < _FEWEST_LOGITS:
        return False
    if labels.dtype != torch.int64 or labels.shape != (scores.shape[0], *scores.shape[2:]):
        return False
    smoothing = named.get("label_smoothing", 0.0)
    if named["weight"] is not None:
        weight = match.value(named["weight"])
        if smoothing or (weight.shape, weight.dtype) != (scores.shape[1:2], scores.dtype):
            return False
    return scores.dtype.is_floating_point and 0 <= smoothing <= 1


def _is_matrix(scores: TensorMetadata) -> bool:
    """Whether it takes no copy to see them as rows of classes."""
    shape, stride = (
        tuple(each[dim] for dim in _classes_last(scores)) for each in (scores.shape, scores.stride)
    )
    return scores.ndim == 2 or is_contiguous(scores._replace(shape=shape, stride=stride))


def _widens(match: Match, source: fx.Node, node: fx.Node) -> bool:
    before, after = match.value(source), match.value(node)
    return before.dtype in HALF_DTYPES and after.dtype == torch.float32 and before.device == after.device


def _is_over_classes(match: Match, log_softmax: Any, moves: list[fx.Node]) -> bool:
    """Whether it is taken over the very axis that the loss, after those moves, takes for its classes."""
    source, value = log_softmax.args[0], match.value(log_softmax)
    if match.value(source).dtype != value.dtype and not _widens(match, source, log_softmax):
        return False
    dim: int = match.named(log_softmax)["dim"] % value.ndim
    if not moves:
        return dim == 1
    keeps_rows = all(move.target is aten.reshape.default for move in moves)
    return keeps_rows and dim == value.ndim - 1 and match.value(moves[-1]).shape[1:] == value.shape[-1:]


def _total(
    edit: Match, losses: fx.Node, labels: fx.Node, classes: int, named: dict[str, Any], result: TensorMetadata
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
            ones = edit(aten.expand.default, one, [edit.value(labels).numel])
            counted = edit(ours.weigh_labels.default, ones, *weighing)
        total = edit(aten.div.Tensor, total, edit(aten.sum.default, counted, dtype=wide))
    return edit.reshape(edit.cast(total, result.dtype), result.shape)


_LOGITS = Steps("logits", _MOVES, "early")
_LOGS = Steps(Op(_LOG_SOFTMAXES, [_LOGITS, ...], "log_softmax"), _MOVES, "late")
_LOSSES = (
    Op([aten.cross_entropy_loss.default], [_LOGITS, ...]),
    Op([aten.nll_loss_nd.default, aten.nll_loss.default], [_LOGS, ...]),
)
REWRITE = Rewrite(OneOf(_LOSSES), _fuse)
