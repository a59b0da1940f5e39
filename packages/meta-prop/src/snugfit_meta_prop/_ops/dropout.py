"""Dropout as a mask of booleans and an element-wise step, so that only a byte an element is saved."""

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import fx

from snugfit.internal.calls import plain_dispatch
from snugfit.internal.graphs import Emitter
from snugfit.internal.layouts import memory_order
from snugfit.internal.operators import infer
from snugfit.plugin import Axis, OpCall, Rates, TensorMetadata
from snugfit_kernels.internal import keyed_mask_workspace
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._derivatives.spellings import laid_out_like, spread
from snugfit_meta_prop._tables.axes import pointwise, rule
from snugfit_meta_prop._tables.costs import TEMPORARIES, WORK, Outputs, is_on_cpu, perhaps
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry

aten, ours = torch.ops.aten, torch.ops.snugfit


@rule([ours.keyed_mask.default])
def _keyed_mask_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return pointwise(call, output)


@entry(TEMPORARIES, "dropout.default")
def _dropout_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    return [source.numel if source.device.type == "cuda" and call["p"] < 1 else source.nbytes]


@entry(TEMPORARIES, "bernoulli.default bernoulli_.Tensor")
def _bernoulli_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """CUDA wants the probabilities in full precision."""
    probabilities = call.inputs[-1]
    return perhaps([probabilities.numel * 8]) * (probabilities.device.type == "cuda")


@entry(TEMPORARIES, "native_dropout.default")
def _native_dropout_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU draws integers, and then converts the mask."""
    return [max(outputs[0].nbytes, 4 * outputs[0].numel)] * is_on_cpu(outputs)


@entry(TEMPORARIES, "bernoulli.p")
def _bernoulli_mask_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return [4 * outputs[0].numel] * (is_on_cpu(outputs) and private.cpu_draws_through_mkl())


@entry(TEMPORARIES, "native_dropout_backward.default")
def _masked_and_scaled_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU converts the mask and multiplies by it, and then scales that."""
    source = call.inputs[0]
    return [outputs[0].nbytes] * is_on_cpu(outputs) + [source.nbytes] * (source.dtype != outputs[0].dtype)


# A call of one of our operators goes through Python and Triton's launcher.
_LAUNCHES = 4


@entry(TEMPORARIES, [ours.keyed_mask.default])
def _mask_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return [keyed_mask_workspace(outputs[0].shape, outputs[0].device.type)]


@entry(WORK, [ours.keyed_mask.default])
def _mask_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    """The hash is about 25 instructions on 32-bit integers, each the time of four FLOPs. On the CPU
    it is a dozen passes over a block."""
    each = 100 if output.device.type == "cuda" else 400
    return max(each * output.numel / rates.fp32_flops, moving, _LAUNCHES * rates.launch_seconds)


@derivative("dropout.default")
def _dropout_derivative(site: Site) -> Linearised | None:
    emit, (source,), (value,), p = site.emit, site.inputs, site.call.inputs, site.call["p"]
    if not site.call["train"] or not 0 < p < 1 or not value.numel or not value.dtype.is_floating_point:
        return None
    if value.device.type not in ("cpu", "cuda"):
        return None
    cpu, result = value.device.type == "cpu", None
    scale = _rounded_scale(p, value.dtype) if cpu else 1 / (1 - p)
    if site.form is Form.DIVIDED and value.ndim:
        mask = _keyed_mask(emit, value, p)
    elif not cpu:
        result, mask = emit(aten.native_dropout.default, source, p, True)
    elif site.form is Form.EAGER:
        mask = _drawn_mask(emit, value, p)
    else:
        mask = _drawn_mask(emit, value._replace(dtype=torch.bool), p)

    def pull_back(cotangents: Gradients) -> Gradients:
        return [each and _masked(emit, each, mask, scale) for each in cotangents]

    result = result or _masked(emit, source, mask, scale)
    return Linearised(laid_out_like(emit, result, infer(site.call).output), pull_back)


@lru_cache
def _rounded_scale(p: float, dtype: torch.dtype) -> float:
    """The CPU multiplies by a tensor that holds this."""
    with plain_dispatch():
        return float(torch.ones((), dtype=dtype, device="cpu").div_(1 - p))


def _drawn_mask(emit: Emitter, like: TensorMetadata, p: float) -> fx.Node:
    """Eager draws into an `empty_like` of its input. The draws depend on its layout, but not on its dtype."""
    noise = infer(OpCall(aten.empty_like.default, (like,))).output
    order = list(range(like.ndim)) if private.cpu_draws_through_mkl() else memory_order(noise)
    template = spread(emit, like._replace(shape=tuple(like.shape[dim] for dim in order)), 0)
    return emit.permute(emit(aten.bernoulli.p, template, 1 - p), [order.index(dim) for dim in sorted(order)])


def _keyed_mask(emit: Emitter, like: TensorMetadata, p: float) -> fx.Node:
    """Only a key for each index of each dimension is drawn, so any piece of the mask can be made alone."""
    options = {"dtype": torch.int64, "device": like.device}
    shape = like.shape if like.ndim > 1 else (1, *like.shape)
    rows, *others, columns = (
        emit(aten.randint.default, 1 << 62, [size, *[1] * (like.ndim - 1 - dim)], **options)
        for dim, size in enumerate(shape, like.ndim - len(shape))
    )
    for keys in others:
        rows = emit(aten.add.Tensor, rows, keys)
    return emit.reshape(emit(torch.ops.snugfit.keyed_mask.default, rows, columns, p), like.shape)


def _masked(emit: Emitter, node: fx.Node, mask: fx.Node, scale: float) -> fx.Node:
    if emit.value(mask).dtype != torch.bool:
        return emit.one(aten.mul.Tensor, node, mask)
    # CUDA's kernel writes a contiguous result, so it is given the dimensions in the order that they lie in.
    order = memory_order(emit.value(mask if 0 in emit.value(node).stride else node))
    product = emit(
        aten.native_dropout_backward.default, *(emit.permute(n, order) for n in (node, mask)), scale
    )
    return emit.permute(product, [order.index(dim) for dim in sorted(order)])
