"""Finds attention spelled out as product, scale, biases, mask, softmax, product, and makes it one call."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from snugfit.plugin import Match, Op, Rewrite, Steps
from snugfit_kernels._attention.problem import MAX_BIASES, MAX_RANK

aten = torch.ops.aten
_PRODUCTS = (aten.matmul.default, aten.bmm.default)
_SOFTMAXES = (aten.softmax.int, aten._softmax.default)
_NEUTRAL = (aten._to_copy.default, aten.reshape.default, aten.clone.default)


@dataclass
class _Scores:
    """`where(all(keeps), query @ key * scale + sum(bias * its factor), fill)`, as far as it has been read."""

    scale: float = 1.0
    biases: list[tuple[fx.Node, float]] = field(default_factory=list)
    keeps: list[tuple[fx.Node, bool]] = field(default_factory=list)
    """Each mask, and whether it marks the scores that are kept or those that are filled."""
    fill: float = -math.inf
    shape: tuple[int, ...] | None = None
    """The shape that the scores have where biases and masks broadcast against them."""


class _Attention:
    def __init__(self, match: Match) -> None:
        self._match, self._value = match, match.value

    def fuse(self) -> fx.Node | None:
        match = self._match
        first, softmax, path, mixing = match["product"], match["softmax"], match["steps"], match["casts"]
        path, mixing, shape = [first, *path], [*mixing, match.node], self._value(softmax).shape
        if not 2 <= len(shape) <= MAX_RANK or softmax.args[1] not in (-1, len(shape) - 1) or 0 in shape:
            return None
        *_, query, key = first.args[: 2 + (first.target is aten.baddbmm.default)]
        weights, value = (softmax, *mixing)[-2], match["value"]
        if min(self._value(each).ndim for each in (query, key, value)) < 2 or value is weights:
            return None
        if self._value(match.node).shape[:-1] != self._value(weights).shape[:-1]:
            return None
        if not all(map(self._is_neutral, mixing[:-1])) or not self._has_kernels_precision(
            [*path, softmax], mixing
        ):
            return None
        scores = self._read(path)
        return None if scores is None else self._replace(scores, self._value(first).shape, query, key)

    def _read(self, path: list[fx.Node]) -> _Scores | None:
        """From the product of queries and keys to the softmax."""
        scores, first = _Scores(), path[0]
        if first.target is aten.baddbmm.default:
            named = self._match.named(first)
            scores.scale = named["alpha"]
            if named["beta"]:
                scores.biases, scores.shape = [(named["self"], named["beta"])], self._value(first).shape
        for before, node in pairwise(path):
            if self._value(before).numel != self._value(node).numel or node.args.count(before) != 1:
                return None
            if not (
                self._is_neutral(node)
                or (node.target in _STEPS and _STEPS[node.target](self, scores, node, before))
            ):
                return None
        return scores

    def _has_kernels_precision(self, scores: list[fx.Node], mixing: list[fx.Node]) -> bool:
        """The kernel keeps its scores in float32 or wider, and rounds its weights to the values' dtype.

        Any other cast changes values on purpose, as fake quantisation does. The rounding that ends an
        in-place step, such as `scores += bias`, is that step's own.
        """
        own = self._value(mixing[-1]).dtype
        if not own.is_floating_point or own.itemsize < 2:
            return False
        dtypes = {self._value(node).dtype for node in (*scores, *mixing)}
        return dtypes <= {own, torch.promote_types(own, torch.float32)} and all(
            self._value(after).dtype.itemsize >= self._value(before).dtype.itemsize
            or before.meta.get("in_place")
            for before, after in pairwise(scores)
        )

    def _is_neutral(self, node: fx.Node) -> bool:
        """A cast between floating types, a copy, or a regrouping of the batch dimensions."""
        if node.target not in _NEUTRAL:
            return False
        before, after = self._value(node.all_input_nodes[0]), self._value(node)
        same = before.shape[-2:] == after.shape[-2:] and before.device == after.device
        return same and before.dtype.is_floating_point and after.dtype.is_floating_point

    def _number(self, value: Any) -> float | None:
        if isinstance(value, int | float):
            return float(value)
        if not isinstance(value, fx.Node) or value.target is not aten.full.default:
            return None
        if self._value(value).numel != 1 or any(
            value in each.writes for each in self._match.facts.nodes.values()
        ):
            return None
        return float(torch.tensor(value.args[1], dtype=self._value(value).dtype))

    def _broadcasts(self, scores: _Scores, node: fx.Node) -> bool:
        scores.shape = scores.shape or self._value(node).shape
        return scores.shape == self._value(node).shape

    def scaled(self, scores: _Scores, node: fx.Node, before: fx.Node) -> bool:
        divides = node.target in (aten.div.Tensor, aten.div.Scalar)
        number = self._number(node.args[1] if node.args[0] is before else None if divides else node.args[0])
        if not number or number < 0 or math.isinf(number):
            return False
        factor = 1 / number if divides else number
        scores.scale, scores.fill = scores.scale * factor, scores.fill * factor
        scores.biases = [(bias, weight * factor) for bias, weight in scores.biases]
        return True

    def biased(self, scores: _Scores, node: fx.Node, before: fx.Node) -> bool:
        bias = node.args[1] if node.args[0] is before else node.args[0]
        if node.kwargs or not isinstance(bias, fx.Node) or (scores.keeps and scores.fill != -math.inf):
            return False
        scores.biases.append((bias, 1.0))
        value = self._value(bias)
        usable = value.dtype.is_floating_point and value.device == self._value(node).device
        return usable and self._broadcasts(scores, node)

    def masked(self, scores: _Scores, node: fx.Node, before: fx.Node) -> bool:
        if node.target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
            source, mask, other = node.args
            kept = False
        else:
            mask, kept = node.args[0], node.args[1] is before
            source, other = node.args[1:] if kept else node.args[:0:-1]
        fill = self._number(other)
        if source is not before or fill is None or (scores.keeps and fill != scores.fill):
            return False
        assert isinstance(mask, fx.Node)
        scores.keeps.append((mask, kept))
        scores.fill = fill
        return self._value(mask).dtype == torch.bool and self._broadcasts(scores, node)

    def _replace(self, scores: _Scores, shape: tuple[int, ...], query: Any, key: Any) -> fx.Node | None:
        edit, last = self._match, self._match.node
        value, result = edit["value"], self._value(last)
        batch = (scores.shape or shape)[:-2]
        dtypes = {self._value(each).dtype for each in (query, key, value, last)}
        if len(dtypes) > 1 or len(batch) + 2 > MAX_RANK:
            return None

        def regrouped(node: fx.Node, its_batch: tuple[int, ...]) -> fx.Node:
            matrix = self._value(node).shape[-2:]
            if its_batch == batch:
                return node
            if self._value(node).shape[:-2] != its_batch:
                node = edit(aten.expand.default, node, [*its_batch, *matrix])
            return edit.reshape(node, [*batch, *matrix])

        query, scale = self._without_scale(query)
        operands = [regrouped(query, shape[:-2]), regrouped(edit.transpose(key), shape[:-2])]
        operands.append(regrouped(value, result.shape[:-2]))
        biases = [
            bias if weight == 1 else edit(aten.mul.Tensor, bias, weight) for bias, weight in scores.biases
        ]
        while len(biases) > MAX_BIASES:
            biases.sort(key=lambda bias: self._value(bias).numel)
            biases[:2] = [edit(aten.add.Tensor, *biases[:2])]
        keep = None
        for mask, kept in scores.keeps:
            mask = mask if kept else edit(aten.logical_not.default, mask)
            keep = mask if keep is None else edit(aten.logical_and.default, keep, mask)
        numbers = scores.fill, float(scores.scale * scale)
        fused = edit(torch.ops.snugfit.attention.default, *operands, biases, keep, *numbers)
        return edit.reshape(fused, result.shape)

    def _without_scale(self, query: fx.Node) -> tuple[fx.Node, float]:
        """`query * number` is a whole pass over the queries, which the kernel does for nothing."""
        scaled = _Scores()
        if query.target in _STEPS and _STEPS[query.target] is _Attention.scaled and len(query.users) == 1:
            source = query.all_input_nodes[0]
            before, after = self._value(source), self._value(query)
            alike = (before.shape, before.dtype) == (after.shape, after.dtype)
            if alike and self._match.is_steady(query) and self.scaled(scaled, query, source):
                return source, scaled.scale
        return query, 1.0


_STEPS: dict[Any, Callable[[_Attention, _Scores, fx.Node, fx.Node], bool]] = {
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar), _Attention.scaled),
    aten.add.Tensor: _Attention.biased,
    **dict.fromkeys((aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.where.self), _Attention.masked),
    **dict.fromkeys((aten.where.ScalarOther, aten.where.ScalarSelf), _Attention.masked),
}


_SCORES = Steps(
    Op([*_PRODUCTS, aten.baddbmm.default], name="product"), [*_STEPS, *_NEUTRAL], "steps", most=11
)
_WEIGHTS = Steps(Op(_SOFTMAXES, [_SCORES, ...], "softmax"), _NEUTRAL, "casts")
REWRITE = Rewrite(Op(_PRODUCTS, [_WEIGHTS, "value"]), lambda match: _Attention(match).fuse())
