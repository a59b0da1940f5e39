"""Norms and their gradients, in float32 from their inputs to their results."""

from collections.abc import Sequence
from typing import Any

from snugfit_autochunk._generate.indices import Index, NotFusibleError
from snugfit_autochunk._generate.lazy import Lazy, formula
from snugfit_autochunk._generate.ops.reductions import along_rows, reduction, shared
from snugfit_autochunk._generate.ops.views import reshape
from snugfit_autochunk._generate.rules import RuleSite, ours, rule
from snugfit_autochunk._generate.values import WIDE

Optional = Lazy | None


def _row_mean(site: RuleSite, source: Lazy) -> Lazy:
    total, width = along_rows(site, "sum", source), source.shape[-1]
    return formula("tl.div_rn({}, {})", total, width) if site.dtype == WIDE else total * (1 / width)


def _inverse_root(site: RuleSite, variance: Lazy, eps: float) -> Lazy:
    """Every thread that has a part of a row computes it, so the exact one is kept for float32."""
    text = "quotient(1.0, tl.sqrt_rn({} + {}), True)" if site.dtype == WIDE else "libdevice.rsqrt({} + {})"
    return formula(text, variance, eps, instructions=4)


def _affine(source: Lazy, weight: Optional, bias: Optional) -> Lazy:
    if weight is not None and bias is not None:
        return formula("tl.fma({}, {}, {})", source, weight, bias)
    source = source if weight is None else source * weight
    return source if bias is None else source + bias


def _check_last(shape: Sequence[int]) -> None:
    if len(shape) != 1:
        raise NotFusibleError


def _over_rows(source: Lazy) -> Lazy:
    if len(source.shape) == 1:
        raise NotFusibleError
    return shared("sum", source, range(len(source.shape) - 1), False)[0]


@rule("native_layer_norm.default")
def _layer_norm_with_statistics(
    site: RuleSite, source: Lazy, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> list[Lazy]:
    _check_last(shape)
    mean = _row_mean(site, source)
    centred = source - mean
    # A second mean takes out the first one's rounding, which is large where a row's mean dwarfs its spread.
    if source.dtype == WIDE:
        rest = _row_mean(site, centred)
        centred, mean = centred - rest, mean + rest
    scale = _inverse_root(site, _row_mean(site, centred * centred), eps)
    return [_affine(centred * scale, weight, bias), mean, scale]


@rule("layer_norm.default")
def _layer_norm(site: RuleSite, *arguments: Any) -> Lazy:
    return _layer_norm_with_statistics(site, *arguments[:5])[0]


@rule("", ours.layer_norm.default)
def _our_layer_norm(site: RuleSite, source: Lazy, *arguments: Any) -> Lazy:
    return _layer_norm(site, source, source.shape[-1:], *arguments)


@rule("native_layer_norm_backward.default")
def _layer_norm_gradients(
    site: RuleSite, gradient: Lazy, source: Lazy, shape: Sequence[int], mean: Lazy, scale: Lazy, *rest: Any
) -> list[Lazy]:
    _check_last(shape)
    normal, weighted = (source - mean) * scale, _affine(gradient, rest[0], None)
    own = (weighted - _row_mean(site, weighted) - normal * _row_mean(site, weighted * normal)) * scale
    return [own, _over_rows(gradient * normal), _over_rows(gradient)]


@rule("_fused_rms_norm.default")
def _rms_norm_with_statistics(
    site: RuleSite, source: Lazy, shape: Sequence[int], weight: Optional, eps: float | None
) -> list[Lazy]:
    _check_last(shape)
    if eps is None:  # Which dtype's epsilon that means depends on the version of torch.
        raise NotFusibleError
    scale = _inverse_root(site, _row_mean(site, source * source), eps)
    return [_affine(source * scale, weight, None), scale]


@rule("rms_norm.default")
def _rms_norm(site: RuleSite, *arguments: Any) -> Lazy:
    return _rms_norm_with_statistics(site, *arguments)[0]


@rule("_fused_rms_norm_backward.default")
def _rms_norm_gradients(
    site: RuleSite, gradient: Lazy, source: Lazy, shape: Sequence[int], scale: Lazy, weight: Optional, _: Any
) -> list[Lazy]:
    _check_last(shape)
    normal, weighted = source * scale, _affine(gradient, weight, None)
    return [(weighted - normal * _row_mean(site, weighted * normal)) * scale, _over_rows(gradient * normal)]


def _by_channel(source: Lazy, values: Lazy) -> Lazy:
    """For each element of an image, from values of shape (channels,) or (batch, groups)."""
    width = source.shape[1] // values.shape[-1]
    shape = (values.shape[0] if len(values.shape) == 2 else 1, source.shape[1], *[1] * len(source.shape[2:]))

    def place(index: Index) -> Index:
        return (index[0], index[1].divided(width)[0])[-len(values.shape) :]

    return values.seen_as(shape, place, range(len(shape)))


@rule("", ours.normalise.default)
def _normalise(
    site: RuleSite, source: Lazy, variance: Lazy, mean: Lazy, weight: Optional, bias: Optional, eps: float
) -> Lazy:
    scale = _by_channel(source, _inverse_root(site, variance, eps))
    scale = scale if weight is None else scale * _by_channel(source, weight)
    return _affine(source - _by_channel(source, mean), scale, bias and _by_channel(source, bias))


@rule("batch_norm.default")
def _batch_norm(site: RuleSite, source: Lazy, weight: Optional, bias: Optional, *rest: Any) -> Lazy:
    mean, variance, is_training, _, eps, _ = rest
    if is_training:
        raise NotFusibleError
    return _normalise(site, source, variance, mean, weight, bias, eps)


@rule("", ours.norm_moments.default)
def _moments(site: RuleSite, source: Lazy, groups: int | None) -> list[Lazy]:
    if groups is None:
        return shared("moments", source, [0, *range(2, len(source.shape))], False, 2)
    grouped = reshape(site, source, [source.shape[0], groups, -1, *source.shape[2:]])
    return shared("moments", grouped, range(2, len(grouped.shape)), False, 2)


@rule("", ours.norm_sums.default)
def _sums(site: RuleSite, gradient: Lazy, source: Lazy, variance: Lazy, mean: Lazy, eps: float) -> list[Lazy]:
    dims = [*[0] * (len(mean.shape) == 1), *range(2, len(source.shape))]
    if not dims:
        raise NotFusibleError
    normal = _normalise(site, source, variance, mean, None, None, eps)
    return [shared("sum", each, dims, False)[0] for each in (gradient * normal, gradient)]


@rule("", ours.norm_input_gradient.default)
def _input_gradient(
    site: RuleSite, gradient: Lazy, source: Lazy, variance: Lazy, mean: Lazy, weight: Optional, *rest: Any
) -> Lazy:
    dots, sums, count, eps = rest
    width = source.shape[1] // mean.shape[-1]
    site.space.fixed.append(width)

    def of_group(totals: Lazy) -> Lazy:
        weighted = _affine(totals, weight, None) * (1 / (count * width))
        return _by_channel(source, _group_sums(site, weighted, width))

    normal = _normalise(site, source, variance, mean, None, None, eps)
    weighted = _affine(gradient, weight and _by_channel(source, weight), None)
    return (weighted - of_group(sums) - normal * of_group(dots)) * _by_channel(
        source, _inverse_root(site, variance, eps)
    )


def _group_sums(site: RuleSite, values: Lazy, width: int) -> Lazy:
    if width == 1:
        return values
    return reduction("sum", site, reshape(site, values, [*values.shape[:-1], -1, width]), -1)
