"""Batch, instance and group norm, and their gradients, each as a reduction and an element-wise step.

Torch fuses the two, so its operators cannot be run on a part of an image. These four use the same kernels.
Statistics have shape (C,) if they span the batch, and else (N, groups). None has a backward.
"""

import torch
from torch import Tensor

from snugfit_kernels._common.operator import define
from snugfit_kernels._common.sizes import wide_dtype
from snugfit_kernels._gradients.image_layouts import dense, empty, lies_channels_last

aten = torch.ops.aten


def _last(source: Tensor, per_sample: bool) -> bool:
    """Whether to work with the channels last. Samples become further channels only with them first."""
    return lies_channels_last(source) and not (per_sample and source.shape[0] > 1)


def _as_batch(tensor: Tensor, last: bool, per_sample: bool) -> Tensor:
    tensor = dense(tensor, last)
    return tensor.view(1, tensor.shape[0] * tensor.shape[1], -1) if per_sample and len(tensor) > 1 else tensor


def _per_channel(source: Tensor, values: Tensor, per_sample: bool) -> Tensor:
    """A value for each channel of `_as_batch`, from one for each group or each channel."""
    values = values.to(wide_dtype(source.dtype))
    if not per_sample:
        return values.contiguous()
    batch, width = source.shape[0], source.shape[1] // values.shape[-1]
    return values[..., None].expand(batch, -1, width).contiguous().view(-1)


def _moments(source: Tensor, groups: int | None) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean, in float32 or wider."""
    per_sample = groups is not None
    batch = _as_batch(source, _last(source, per_sample), per_sample)
    # The CPU answers in the dtype of the running statistics.
    running = (
        [None, None] if source.is_cuda else batch.new_zeros(2, batch.shape[1], dtype=wide_dtype(source.dtype))
    )
    mean, variance = aten.batch_norm_update_stats.default(batch, *running, 0.0)
    if groups is None:
        return variance, mean
    variance, mean = (each.view(len(source), groups, -1) for each in (variance, mean))
    between, mean = torch.var_mean(mean, -1, correction=0)
    return between.add_(variance.mean(-1)), mean


def _normalise(
    source: Tensor, variance: Tensor, mean: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    per_sample = mean.ndim == 2
    last = _last(source, per_sample)
    vectors = (
        t if t is None else _per_channel(source, t, per_sample) for t in (weight, bias, mean, variance)
    )
    batch = _as_batch(source, last, per_sample)
    result: Tensor = aten.native_batch_norm.default(batch, *vectors, False, 0.0, eps)[0]
    return dense(result.view(source.shape), last)


def _sums(
    gradient: Tensor, source: Tensor, variance: Tensor, mean: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The weight's and the bias's gradients; for each sample, if samples have their own statistics."""
    per_sample = mean.ndim == 2
    last = _last(source, per_sample)
    scale = _per_channel(source, variance, per_sample).add(eps).rsqrt_()
    centre = _per_channel(source, mean, per_sample)
    if widens_to_sum(source.dtype, last, source.device.type):
        return _wide_sums(gradient, source, centre, scale, per_sample)
    batches = (_as_batch(each, last, per_sample) for each in (gradient, source))
    # Only the dtype of the weight matters here.
    _, dots, sums = aten.native_batch_norm_backward.default(
        *batches, scale, None, None, centre, scale, True, eps, [False, True, True]
    )
    return (dots.view(source.shape[:2]), sums.view(source.shape[:2])) if per_sample else (dots, sums)


def widens_to_sum(dtype: torch.dtype, channels_last: bool, device_type: str) -> bool:
    """With the channels first, CUDA's batch norm rounds each product and partial sum to the image's dtype."""
    return device_type == "cuda" and dtype.itemsize < 4 and not channels_last


def _wide_sums(
    gradient: Tensor, source: Tensor, centre: Tensor, scale: Tensor, per_sample: bool
) -> tuple[Tensor, Tensor]:
    """The same in the dtype of `centre`, beside one image of that dtype."""
    shape = source.shape[0 if per_sample else 1 : 2]
    dims = [*[0] * (not per_sample), *range(2, source.ndim + 1)]
    # The added dimension leaves vectors something to sum over.
    gradient, source = gradient[..., None], source[..., None]
    products = centre.new_empty(source.shape)
    torch.sub(source, centre.view(*shape, *[1] * (source.ndim - 2)), out=products)
    dots = products.mul_(gradient).sum(dims).mul_(scale.view(shape))
    return dots, products.copy_(gradient).sum(dims)


def _input_gradient(
    gradient: Tensor,
    source: Tensor,
    variance: Tensor,
    mean: Tensor,
    weight: Tensor | None,
    dots: Tensor,
    sums: Tensor,
    count: int,
    eps: float,
) -> Tensor:
    """`dots` and `sums` come from `norm_sums`, over `count` elements each."""
    per_sample, scale = mean.ndim == 2, variance.add(eps).rsqrt_()
    totals = torch.stack([dots, sums])
    totals = totals if weight is None else totals.mul_(weight)
    totals = totals.view(2, *mean.shape, -1).mean(-1) if per_sample else totals
    slope, offset = totals.mul_(scale).div_(-count)
    wide = dense(source, _last(source, per_sample)).to(wide_dtype(source.dtype))
    result = _normalise(wide, variance, mean, slope, offset, eps)
    del wide
    scale = _per_channel(source, scale, per_sample).view(-1, source.shape[1])
    scale = scale if weight is None else scale * weight
    return result.addcmul_(gradient, scale.view(*scale.shape, *[1] * (source.ndim - 2))).to(source.dtype)


def _like_source(source: Tensor, mean: Tensor) -> Tensor:
    return empty(source, source.shape, _last(source, mean.ndim == 2))


def _pair(source: Tensor, groups: int | None) -> tuple[Tensor, Tensor]:
    shape = (source.shape[1],) if groups is None else (source.shape[0], groups)
    wide = wide_dtype(source.dtype)
    return source.new_empty(shape, dtype=wide), source.new_empty(shape, dtype=wide)


define("norm_moments(Tensor source, int? groups) -> (Tensor, Tensor)", _moments, _pair)
define(
    "normalise(Tensor source, Tensor variance, Tensor mean, Tensor? weight, Tensor? bias, float eps) "
    "-> Tensor",
    _normalise,
    lambda source, variance, mean, *_: _like_source(source, mean),
)
define(
    "norm_sums(Tensor gradient, Tensor source, Tensor variance, Tensor mean, float eps) -> (Tensor, Tensor)",
    _sums,
    lambda gradient, source, variance, mean, eps: _pair(source, source.shape[1] if mean.ndim == 2 else None),
)
define(
    "norm_input_gradient(Tensor gradient, Tensor source, Tensor variance, Tensor mean, Tensor? weight, "
    "Tensor dots, Tensor sums, SymInt count, float eps) -> Tensor",
    _input_gradient,
    lambda gradient, source, variance, mean, *_: _like_source(source, mean),
)
