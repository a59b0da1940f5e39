"""Layer and RMS norm. Each derivative gives the input's gradient apart from the parameters', a reduction."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from snugfit.internal.backends import is_fused_rms_norm
from snugfit.internal.layouts import HALF
from snugfit.internal.operators import Emit
from snugfit.plugin import Along, Axis, OpCall, Part, Rates, TensorMetadata
from snugfit_meta_prop._tables.axes import again, first_input, places, rule, summed
from snugfit_meta_prop._tables.costs import (
    FLOPS,
    TEMPORARIES,
    WORK,
    Guess,
    Outputs,
    copies,
    normalising_flops,
    perhaps,
    wide_dtype_of,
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
from snugfit_meta_prop._tables.operators import entry, operators

aten = torch.ops.aten


@rule("native_layer_norm.default _fused_rms_norm.default")
def _rows_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - len(call["normalized_shape"])))


@rule("native_layer_norm_backward.default _fused_rms_norm_backward.default")
def _rows_backward_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        # The kernels read the statistics as contiguous, whatever their strides.
        dense = {
            name: emit(aten.contiguous.default, named[name]) for name in ("mean", "rstd") if name in named
        }
        return again(emit, call.op, named, **dense)

    shape, (of_input, *of_parameters) = call["input"].shape, call["output_mask"]
    for dim, size in enumerate(shape[: len(shape) - len(call["normalized_shape"])]):
        inputs = places(call, **dict.fromkeys(("grad_out", "input", "mean", "rstd"), Along(dim)))
        if not of_input:
            yield summed(call, size, inputs, apply)
        elif not any(of_parameters):
            yield Axis(size, inputs, Along(dim), apply)


@rule("layer_norm.default rms_norm.default")
def _over_last_dims_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(output.ndim - len(call["normalized_shape"])))


@entry(WORK, "layer_norm.default")
def _layer_norm_seconds(
    call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float
) -> float:
    """CUDA gives each row a whole block of threads, however short the row."""
    rows = output.numel // max(math.prod(call["normalized_shape"]), 1)
    return max(1.3 * moving, rows * 0.17e-6 / rates.tiles * (output.device.type == "cuda"))


_ROW_GRADIENTS = operators("native_layer_norm_backward.default _fused_rms_norm_backward.default")


@entry(TEMPORARIES, "native_layer_norm.default _fused_rms_norm.default")
def _rows_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return copies(call.inputs)


@entry(TEMPORARIES, _ROW_GRADIENTS)
def _row_gradients_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, width = call["input"], math.prod(call["normalized_shape"])
    # Each thread has its own totals; on CUDA, each block of at least 32 rows may, where rows are many.
    rows = source.numel // max(width, 1)
    cuda = min(rows // 32, 1 << 15, (1 << 20) // max(width, 1)) + 1
    totals = (
        2 * width * wide_dtype_of(source) * (torch.get_num_threads() if source.device.type == "cpu" else cuda)
    )
    return [*copies(call.inputs), *perhaps([totals // 2, totals // 2, 1024]) * any(call["output_mask"][1:])]


@entry(WORK, [*operators("native_layer_norm.default _fused_rms_norm.default"), *_ROW_GRADIENTS])
def _row_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    return WORK[aten.layer_norm.default](call, call["input"], rates, flops, moving)


@entry(TEMPORARIES, "layer_norm.default")
def _layer_norm_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    rows = source.numel // max(math.prod(call["normalized_shape"]), 1)
    return [*copies(call.inputs), *[rows * wide_itemsize(source)] * 2]


@entry(TEMPORARIES, "rms_norm.default")
def _rms_norm_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    if call.inputs[0].dtype.is_complex:
        return [Guess(call.inputs[0].nbytes)] * 2
    fused = call.inputs[0].device.type == "cuda" and len({tensor.dtype for tensor in call.inputs}) == 1
    return _layer_norm_temporaries(call, outputs)[:-1] if fused else _eager_rms_norm(call)


def _eager_rms_norm(call: OpCall) -> list[int]:
    source = call.inputs[0]
    whole = source.numel * wide_itemsize(source)
    rows = source.numel // max(math.prod(call["normalized_shape"]), 1)
    weights = [each.numel * wide_itemsize(source) for each in call.inputs[1:] if each.dtype in HALF]
    more = [*[whole] * 2 * (source.dtype in HALF), *weights, *copies([source])]
    # With no weight, the squares may be freed before the result is made.
    squares = [whole] if call["weight"] is not None else perhaps([whole])
    return [*squares, *[rows * wide_itemsize(source)] * 3, *perhaps(more)]


entry(
    FLOPS,
    [*operators("layer_norm rms_norm native_layer_norm.default _fused_rms_norm.default"), *_ROW_GRADIENTS],
)(normalising_flops)


@derivative("layer_norm.default")
def _layer_norm_derivative(site: Site) -> Linearised | None:
    if not is_plain(site):
        return None
    emit, named, wanted = site.emit, site.named, wanted_names(site)
    source, shape, weight, bias = (named[name] for name in ("input", "normalized_shape", "weight", "bias"))
    result, mean, scale = emit(aten.native_layer_norm.default, source, shape, weight, bias, named["eps"])

    def pull_back(gradients: Gradients) -> Gradients:
        def backward(*mask: bool) -> Any:
            arguments = gradients[0], source, shape, mean, scale, weight, bias, list(mask)
            return emit(aten.native_layer_norm_backward.default, *arguments) if any(mask) else [None] * 3

        if site.form is Form.EAGER:
            return by_name(
                site, dict(zip(LEARNED, backward(*(name in wanted for name in LEARNED)), strict=True))
            )
        found = dict(zip(LEARNED, backward(False, "weight" in wanted, "bias" in wanted), strict=True))
        return by_name(site, {**found, "input": backward("input" in wanted, False, False)[0]})

    return Linearised(result, pull_back)


@derivative("rms_norm.default")
def _rms_norm_derivative(site: Site) -> Linearised | None:
    if not is_plain(site):
        return None
    if is_fused_rms_norm(site.call):
        return _fused_rms_norm(site)
    if site.form is Form.EAGER:
        return None
    emit, named, wanted = site.emit, site.named, wanted_names(site)
    value, weight = site.call.inputs[0], named["weight"]
    wide, first = torch.promote_types(value.dtype, torch.float32), value.ndim - len(named["normalized_shape"])
    row, eps = list(range(first, value.ndim)), torch.finfo(wide).eps if named["eps"] is None else named["eps"]

    def row_mean(left: fx.Node, right: fx.Node) -> fx.Node:
        return emit.one(aten.mean.dim, emit(aten.mul.Tensor, left, right), row, True)

    def pull_back(gradients: Gradients) -> Gradients:
        assert gradients[0] is not None
        source, found = emit.cast(named["input"], wide), {}
        scale = emit(aten.rsqrt.default, emit(aten.add.Tensor, row_mean(source, source), eps))
        unit, gradient = emit(aten.mul.Tensor, source, scale), emit.cast(gradients[0], wide)
        if "weight" in wanted:
            each = emit(aten.mul.Tensor, gradient, unit)
            found["weight"] = emit(aten.sum.dim_IntList, each, list(range(first))) if first else each
        gradient = gradient if weight is None else emit(aten.mul.Tensor, gradient, weight)
        across = emit(aten.addcmul.default, gradient, unit, row_mean(gradient, unit), value=-1)
        return by_name(site, {**found, "input": emit(aten.mul.Tensor, across, scale)})

    return Linearised(site.forward(), pull_back)


def _fused_rms_norm(site: Site) -> Linearised:
    emit, named, wanted = site.emit, site.named, wanted_names(site)
    source, shape, weight = named["input"], named["normalized_shape"], named["weight"]
    result, scale = emit(aten._fused_rms_norm.default, source, shape, weight, named["eps"])

    def pull_back(gradients: Gradients) -> Gradients:
        def backward(*mask: bool) -> Any:
            arguments = gradients[0], source, shape, scale, weight, list(mask)
            return emit(aten._fused_rms_norm_backward.default, *arguments) if any(mask) else [None] * 2

        if site.form is Form.EAGER:
            both = backward("input" in wanted, "weight" in wanted)
            return by_name(site, {"input": both[0], "weight": both[1]})
        found = {"weight": backward(False, "weight" in wanted)[1]}
        return by_name(site, {**found, "input": backward("input" in wanted, False)[0]})

    return Linearised(result, pull_back)
