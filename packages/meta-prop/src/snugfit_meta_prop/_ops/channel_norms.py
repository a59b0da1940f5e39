"""Batch, instance and group norm. Each derivative gives the input's gradient apart from the parameters'."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import Emitter
from snugfit.internal.layouts import (
    HALF,
    dense_strides,
    has_strides,
    is_channels_last,
    is_contiguous,
    is_dense_channels_last,
)
from snugfit.internal.operators import Emit, infer, operators
from snugfit.plugin import Along, Axis, OpCall, Part, Rates, Reduction, TensorMetadata
from snugfit_kernels.internal import widens_to_sum
from snugfit_meta_prop._derivatives.spellings import laid_out_like
from snugfit_meta_prop._ops.unlisted import usual_temporaries
from snugfit_meta_prop._tables.axes import again, counting, first_input, merge_moments, places, rule, summed
from snugfit_meta_prop._tables.costs import (
    FLOPS,
    TEMPORARIES,
    WORK,
    Outputs,
    copies,
    normalising_flops,
    perhaps,
    wide_itemsize,
)
from snugfit_meta_prop._tables.derivatives import (
    LEARNED,
    Form,
    Gradients,
    Linearised,
    Site,
    by_name,
    derivative,
    is_plain,
    wanted_names,
)
from snugfit_meta_prop._tables.operators import entry

aten, ours = torch.ops.aten, torch.ops.snugfit

_GIVEN_MOMENTS = [ours.normalise.default, ours.norm_sums.default, ours.norm_input_gradient.default]
_IN_TWO_PASSES = [ours.norm_moments.default, *_GIVEN_MOMENTS]
# Of one block of threads in a norm, on an H200.
_ELEMENTS_A_SECOND = 1.4e9


@rule([ours.norm_moments.default])
def _moments_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    shape, groups = call["source"].shape, call["groups"]

    if groups is None:
        yield Axis(shape[1], [Along(1)], Along(0))
        yield _pooled_moments(call, output, 0)
    else:
        yield Axis(shape[0], [Along(0)], Along(0))
        yield Axis(groups, [Along(1, inner=shape[1] // groups)], Along(1), counting(call.op, "groups"))
    yield from (_pooled_moments(call, output, dim) for dim in range(2, len(shape)))


def _pooled_moments(call: OpCall, output: TensorMetadata, dim: int) -> Axis:
    """Pieces are weighted by their length."""
    size = call["source"].shape[dim]

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        steps = emit(aten.full.default, [], part.stop - part.start, dtype=torch.float64, device=output.device)
        return steps, *again(emit, call.op, named)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        moments = emit(aten.div.Tensor, state[1], size), state[2]
        return tuple(emit(aten._to_copy.default, each, dtype=output.dtype) for each in moments)

    total = output._replace(dtype=torch.float64)
    state = [(total._replace(shape=(), stride=()), 0.0), (total, 0.0), (total, 0.0)]
    return Axis(size, [Along(dim)], None, apply, Reduction(state, merge_moments, finish))


@rule(_GIVEN_MOMENTS)
def _with_moments_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    shape, moments, reduces = call["source"].shape, call["mean"].shape, call.op is ours.norm_sums.default
    per_sample, width = len(moments) == 2, shape[1] // moments[-1]
    for dim, size in enumerate(shape):
        image, group, total, parameter = Along(dim), None, None, None
        if dim == 1:
            size, image, parameter = moments[-1], Along(1, inner=width), Along(0, inner=width)
            group, total = Along(len(moments) - 1), Along(len(moments) - 1, inner=width)
        elif dim == 0 and per_sample:
            group = total = Along(0)
        found = {"gradient": image, "source": image, "variance": group, "mean": group}
        inputs = places(call, **found, dots=total, sums=total, weight=parameter, bias=parameter)
        if reduces and total is None:
            yield summed(call, size, inputs)
        else:
            yield Axis(size, inputs, total if reduces else image)


def _channels(call: OpCall, output: TensorMetadata) -> Axis:
    return Axis(output.shape[1], [Along(1), *[Along(0)] * (len(call.inputs) - 1)], Along(1))


@rule("batch_norm.default")
def _batch_norm_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield _channels(call, output)
    if not call["training"]:
        yield from first_input(call, output, set(range(output.ndim)) - {1})


@rule("instance_norm.default")
def _instance_norm_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield _channels(call, output)
    yield from first_input(call, output, [0])


@rule("group_norm.default")
def _group_norm_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield from first_input(call, output, [0])
    width = output.shape[1] // call["num_groups"]
    weights = [Along(0, inner=width)] * (len(call.inputs) - 1)
    channels = Along(1, inner=width)
    yield Axis(call["num_groups"], [channels, *weights], channels, counting(call.op, "num_groups"))


@rule("prelu.default")
def _prelu_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    shared = call.inputs[1].numel == 1
    yield from first_input(call, output, (dim for dim in range(output.ndim) if shared or dim != 1))
    if not shared:
        yield _channels(call, output)


_CHANNEL_GRADIENTS = operators("native_batch_norm_backward.default native_group_norm_backward.default")
# CUDA's channels-last reductions meet in a buffer with a few values a channel for each of up to 128 blocks.
_STAGED_VALUES = 4 * 128
# cuDNN's batch norm does not say what it will take for channels-last images. The most seen was 0.2 MiB.
CUDNN_NORM_BYTES = 4 << 20


def channel_staging(source: TensorMetadata, channels: int) -> list[int]:
    """The partial totals of a reduction to channels."""
    if source.device.type == "cpu":
        return [2 * torch.get_num_threads() * channels * wide_itemsize(source)]
    is_staged = source.stride[1] == 1 or source.numel == channels
    return [_STAGED_VALUES * channels * wide_itemsize(source)] * is_staged


@entry(TEMPORARIES, [aten.native_batch_norm.default, *_CHANNEL_GRADIENTS, aten.native_group_norm.default])
def _channels_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, grouped = call["input"], "group" in call.op.name()
    channels, last = source.shape[1] * (source.shape[0] if grouped else 1), is_channels_last(source)
    images = [each for each in call.inputs[:2] if each.shape == source.shape]
    sizes = [each.nbytes for each in images if not (is_dense_channels_last if last else is_contiguous)(each)]
    if call.op is aten.native_batch_norm.default and sizes:
        sizes = [source.numel * wide_itemsize(source)]
    if source.device.type == "cuda":
        sizes += [CUDNN_NORM_BYTES] * (last and not grouped)
        if call.op is aten.native_batch_norm.default and not is_contiguous(source):  # It calls `var_mean`.
            moments = OpCall(aten.var_mean.correction, (source, [0, *range(2, source.ndim)]))
            sizes += usual_temporaries(moments, infer(moments).output)
    elif call.op in _CHANNEL_GRADIENTS and not grouped:
        # With any other layout it goes element by element, and widens half precision first.
        sizes = [source.numel * wide_itemsize(source)] * (3 * (source.dtype in HALF) * bool(sizes))
        sizes += [source.nbytes] * call["output_mask"][0]  # It allocates the input's gradient twice.
    return perhaps([*sizes, *channel_staging(source, channels), *[channels * wide_itemsize(source)] * 10])


def _is_per_sample(call: OpCall) -> bool:
    named = call.named()
    return bool(named["mean"].ndim == 2 if "mean" in named else named["groups"] is not None)


def _works_channels_last(call: OpCall) -> bool:
    source: TensorMetadata = call["source"]
    last = source.ndim in (4, 5) and source.stride[1] == 1 < source.shape[1] <= source.stride[-1]
    return last and not (_is_per_sample(call) and source.shape[0] > 1)


def _sums_widely(call: OpCall) -> bool:
    source, last = call["source"], _works_channels_last(call)
    return call.op is ours.norm_sums.default and widens_to_sum(source.dtype, last, source.device.type)


def _summing(source: TensorMetadata, per_sample: bool) -> list[int]:
    """What it takes to sum a contiguous float32 image to its channels."""
    shape = (*source.shape, 1)
    products = source._replace(shape=shape, stride=dense_strides(shape), dtype=torch.float32)
    call = OpCall(aten.sum.dim_IntList, (products, [*[0] * (not per_sample), *range(2, len(shape))]))
    return usual_temporaries(call, [infer(call).output])


@entry(TEMPORARIES, _IN_TWO_PASSES)
def _two_passes_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    named = call.named()
    source, gradient = named["source"], named.get("gradient")
    samples, wide = source.shape[0] if _is_per_sample(call) else 1, source.numel * wide_itemsize(source)
    as_it_is = is_dense_channels_last if _works_channels_last(call) else is_contiguous
    vectors = [samples * source.shape[1] * wide_itemsize(source)] * 10
    if _sums_widely(call):
        return [wide, *vectors, *_summing(source, _is_per_sample(call))]
    if call.op is not ours.norm_input_gradient.default:
        sizes = [each.nbytes for each in (source, gradient) if each and not as_it_is(each)]
        reduces = call.op is not ours.normalise.default
        return [*sizes, *vectors, *channel_staging(source, samples * source.shape[1]) * reduces]
    if source.dtype not in HALF:
        return [source.nbytes] * (not as_it_is(source)) + vectors
    # The result is worked out in float32, beside a float32 copy of one image; it is narrowed last.
    return [wide, wide - source.nbytes, *vectors]


@entry(WORK, _IN_TWO_PASSES)
def _two_pass_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    """Each launches several small kernels, and the reductions read their images twice or slowly."""
    if _sums_widely(call):  # Five passes move 30 bytes for each 4 of the two images.
        return max(7.5 * moving, 10 * rates.launch_seconds)
    launches = 10 if call.op is ours.norm_input_gradient.default else 4
    return max(2 * moving, launches * rates.launch_seconds)


@entry(TEMPORARIES, "group_norm.default batch_norm.default")
def _channel_norm_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, cpu = call.inputs[0], call.inputs[0].device.type == "cpu"
    if not source.numel:
        return []
    as_it_is = is_contiguous(source) or (is_dense_channels_last(source) and is_channels_last(outputs[0]))
    samples = source.shape[0] if call.op is torch.ops.aten.group_norm.default else 1
    per_channel = samples * source.shape[1] * wide_itemsize(source)
    if call.op is torch.ops.aten.batch_norm.default and not call["training"]:
        # With given statistics it reads any strides, unless cuDNN takes it.
        as_it_is |= cpu or call["weight"] is None or source.dtype == torch.bfloat16
    vectors = perhaps([*[per_channel] * (4 + 2 * cpu * torch.get_num_threads()), *copies(call.inputs[1:])])
    if not cpu and call.op is torch.ops.aten.batch_norm.default and call["training"]:
        # It is the slow `var_mean` where neither cuDNN nor a kernel of torch's reads these strides.
        moments = OpCall(torch.ops.aten.var_mean.correction, (source, [0, *range(2, source.ndim)]))
        slow = usual_temporaries(moments, infer(moments).output) * (not as_it_is)
        cudnn = [CUDNN_NORM_BYTES] * is_channels_last(source)
        vectors += perhaps([*channel_staging(source, source.shape[1]), *slow, *cudnn])
    if as_it_is or call.op is torch.ops.aten.group_norm.default:
        return [source.nbytes] * (not as_it_is) + vectors
    return [*perhaps([source.numel * wide_itemsize(source)]), *vectors]


@entry(WORK, "group_norm.default native_group_norm.default")
@entry(WORK, "native_batch_norm.default native_batch_norm_backward.default")
def _by_blocks_seconds(
    call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float
) -> float:
    """Torch gives each group or channel to one block of threads, so a few large ones leave a GPU idle."""
    named, source = call.named(), call.inputs[0]
    groups, is_half = named.get("num_groups", named.get("group")), source.dtype in HALF
    by_channel = is_half and is_contiguous(source) and named.get("training", named.get("train"))
    if source.device.type != "cuda" or not source.numel or not (groups or by_channel):
        return 1.5 * moving
    blocks, passes = (source.shape[0] * groups, 1) if groups else (source.shape[1], 2)
    return 1.5 * moving + passes * source.numel / min(blocks, 4 * rates.tiles) / _ELEMENTS_A_SECOND


entry(FLOPS, "group_norm native_group_norm.default native_batch_norm.default")(normalising_flops)
entry(FLOPS, [*_IN_TWO_PASSES, *_CHANNEL_GRADIENTS])(normalising_flops)


def batch_moments(emit: Emitter, source: fx.Node, per_sample: bool) -> tuple[fx.Node, fx.Node]:
    """The biased variance and the mean, in float32 or wider. The shape is (N, C) per sample, else (C,)."""
    return _moments(emit, source, emit.value(source).shape[1] if per_sample else None)


def _moments(emit: Emitter, source: fx.Node, groups: int | None) -> tuple[fx.Node, fx.Node]:
    variance, mean = emit(ours.norm_moments.default, source, groups)
    return variance, mean


@derivative("batch_norm.default instance_norm.default group_norm.default")
def _channel_norm_derivative(site: Site) -> Linearised | None:
    named, shape = site.named, site.call.inputs[0].shape
    if not is_plain(site) or wanted_names(site) - set(LEARNED):
        return None
    own = named.get("training", named.get("use_input_stats", True))
    if site.form is Form.EAGER:
        return _eager_group_norm(site) if "num_groups" in named else _eager_batch_norm(site, own)
    if not own:
        return _with_given_moments(site)
    if named.get("running_mean") is not None or named.get("running_var") is not None:
        return None
    groups = None if "training" in named else named.get("num_groups", shape[1])
    return _with_own_moments(site, groups, math.prod(shape[2:]) * (shape[0] if groups is None else 1))


def _parameter_gradients(emit: Emitter, sums: Sequence[fx.Node]) -> dict[str, fx.Node]:
    def total(each: fx.Node) -> fx.Node:
        return emit.one(aten.sum.dim_IntList, each, [0]) if emit.value(each).ndim == 2 else each

    return {"weight": total(sums[0]), "bias": total(sums[1])}


def _with_own_moments(site: Site, groups: int | None, count: int) -> Linearised:
    emit, named = site.emit, site.named
    source, weight, eps = named["input"], named["weight"], named["eps"]
    moments = _moments(emit, source, groups)
    result = emit(ours.normalise.default, source, *moments, weight, named["bias"], eps)

    def pull_back(gradients: Gradients) -> Gradients:
        shared = gradients[0], source, *moments
        sums = emit(ours.norm_sums.default, *shared, eps)
        found = _parameter_gradients(emit, sums)
        found["input"] = emit(ours.norm_input_gradient.default, *shared, weight, *sums, count, eps)
        return by_name(site, found)

    return Linearised(laid_out_like(emit, result, infer(site.call).output), pull_back)


def _with_given_moments(site: Site) -> Linearised:
    emit, named = site.emit, site.named
    source, variance, mean, eps = (named[name] for name in ("input", "running_var", "running_mean", "eps"))

    def pull_back(gradients: Gradients) -> Gradients:
        sums = emit(ours.norm_sums.default, gradients[0], source, variance, mean, eps)
        found, zero = _parameter_gradients(emit, sums), emit(aten.zeros_like.default, mean)
        found["input"] = emit(
            ours.normalise.default, gradients[0], variance, zero, named["weight"], None, eps
        )
        return by_name(site, found)

    result = emit(ours.normalise.default, source, variance, mean, named["weight"], named["bias"], eps)
    return Linearised(laid_out_like(emit, result, infer(site.call).output), pull_back)


def _dense(emit: Emitter, node: fx.Node | None, channels_last: bool) -> fx.Node:
    assert node is not None
    value = emit.value(node)
    order = [0, *range(2, value.ndim), 1] if channels_last else None
    return node if has_strides(value, dense_strides(value.shape, order)) else emit.copy(node, order)


def _eager_batch_norm(site: Site, training: bool) -> Linearised:
    """Instance norm is a batch norm of one sample, made of all the samples' channels."""
    emit, named, value = site.emit, site.named, site.call.inputs[0]
    source, shape = named["input"], value.shape
    names = "weight", "bias", *(() if training else ("running_mean", "running_var"))
    vectors = [*(named[name] for name in names), None, None][:4]
    if "use_input_stats" in named:
        shape = (1, shape[0] * shape[1], *shape[2:])
        source = emit.reshape(_dense(emit, source, False), shape)
        vectors = [each and emit(aten.repeat.default, each, [value.shape[0]]) for each in vectors]
    elif value.device.type == "cuda":
        source = _dense(emit, source, is_channels_last(value))  # cuDNN saves the copy that it is given.
    result, *saved = emit(aten.native_batch_norm.default, source, *vectors, training, 0.0, named["eps"])

    def pull_back(gradients: Gradients) -> Gradients:
        assert gradients[0] is not None
        arguments = emit.reshape(gradients[0], shape), source, vectors[0], *vectors[2:], *saved, training
        mask = [name in wanted_names(site) for name in LEARNED]
        spread, *totals = emit(aten.native_batch_norm_backward.default, *arguments, named["eps"], mask)
        if shape != value.shape:
            totals = [t and emit(aten.sum.dim_IntList, emit.reshape(t, value.shape[:2]), [0]) for t in totals]
        found = spread and emit.reshape(spread, value.shape), *totals
        return by_name(site, dict(zip(LEARNED, found, strict=True)))

    return Linearised(emit.reshape(result, value.shape), pull_back)


def _eager_group_norm(site: Site) -> Linearised:
    emit, named, value = site.emit, site.named, site.call.inputs[0]
    last = value.device.type == "cpu" and is_channels_last(value)
    source, weight = _dense(emit, named["input"], last), named["weight"]
    sizes = *value.shape[:2], math.prod(value.shape[2:]), named["num_groups"]
    result, *saved = emit(aten.native_group_norm.default, source, weight, named["bias"], *sizes, named["eps"])

    def pull_back(gradients: Gradients) -> Gradients:
        mask, gradient = [name in wanted_names(site) for name in LEARNED], _dense(emit, gradients[0], last)
        found = emit(aten.native_group_norm_backward.default, gradient, source, *saved, weight, *sizes, mask)
        return by_name(site, dict(zip(LEARNED, found, strict=True)))

    return Linearised(result, pull_back)
