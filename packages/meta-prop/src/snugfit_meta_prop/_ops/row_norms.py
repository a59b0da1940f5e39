"""Layer and RMS norm. Each derivative gives the input's gradient apart from the parameters', a reduction."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import fx

from snugfit.internal.backends import is_fused_rms_norm
from snugfit.internal.layouts import HALF
from snugfit.internal.operators import Emit, operators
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

aten = torch.ops.aten

_ROW_GRADIENTS = operators("native_layer_norm_backward.default _fused_rms_norm_backward.default")
_ROW_KERNELS = [*operators("layer_norm native_layer_norm.default _fused_rms_norm.default"), *_ROW_GRADIENTS]


@rule("native_layer_norm.default _fused_rms_norm.default")
@rule("layer_norm.default rms_norm.default")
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


def _rows(call: OpCall) -> int:
    return int(math.prod(call["input"].shape[: -len(call["normalized_shape"])]))


@entry(WORK, _ROW_KERNELS)
def _layer_norm_seconds(
    call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float
) -> float:
    """CUDA gives each row a whole block of threads, however short the row."""
    return max(1.3 * moving, _rows(call) * 0.17e-6 / rates.tiles * (output.device.type == "cuda"))


@entry(TEMPORARIES, "native_layer_norm.default _fused_rms_norm.default")
def _rows_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return copies(call.inputs)


@entry(TEMPORARIES, _ROW_GRADIENTS)
def _row_gradients_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, width = call["input"], math.prod(call["normalized_shape"])
    # Each thread has its own totals; on CUDA, each block of at least 32 rows may, where rows are many.
    cuda = min(_rows(call) // 32, 1 << 15, (1 << 20) // max(width, 1)) + 1
    totals = (
        2 * width * wide_itemsize(source) * (torch.get_num_threads() if source.device.type == "cpu" else cuda)
    )
    return [*copies(call.inputs), *perhaps([totals // 2, totals // 2, 1024]) * any(call["output_mask"][1:])]


@entry(TEMPORARIES, "layer_norm.default")
def _layer_norm_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    return [*copies(call.inputs), *[_rows(call) * wide_itemsize(source)] * 2]


@entry(TEMPORARIES, "rms_norm.default")
def _rms_norm_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    if call.inputs[0].dtype.is_complex:
        return [Guess(call.inputs[0].nbytes)] * 2
    fused = call.inputs[0].device.type == "cuda" and len({tensor.dtype for tensor in call.inputs}) == 1
    return _layer_norm_temporaries(call, outputs)[:-1] if fused else _eager_rms_norm(call)


def _eager_rms_norm(call: OpCall) -> list[int]:
    source = call.inputs[0]
    whole = source.numel * wide_itemsize(source)
    weights = [each.numel * wide_itemsize(source) for each in call.inputs[1:] if each.dtype in HALF]
    more = [*[whole] * 2 * (source.dtype in HALF), *weights, *copies([source])]
    # With no weight, the squares may be freed before the result is made.
    squares = [whole] if call["weight"] is not None else perhaps([whole])
    return [*squares, *[_rows(call) * wide_itemsize(source)] * 3, *perhaps(more)]


entry(FLOPS, [*_ROW_KERNELS, *operators("rms_norm")])(normalising_flops)


@derivative("layer_norm.default")
def _layer_norm_derivative(site: Site) -> Linearised | None:
    kernels = aten.native_layer_norm.default, aten.native_layer_norm_backward.default
    return _by_kernels(site, *kernels, LEARNED) if is_plain(site) else None


@derivative("rms_norm.default")
def _rms_norm_derivative(site: Site) -> Linearised | None:
    if not is_plain(site):
        return None
    if is_fused_rms_norm(site.call):
        return _by_kernels(
            site, aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default, LEARNED[:2]
        )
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


def _by_kernels(site: Site, forward: Any, backward: Any, names: Sequence[str]) -> Linearised:
    """`names` are those of the input and the parameters."""
    emit, wanted, shape = site.emit, wanted_names(site), site.named["normalized_shape"]
    source, *parameters = (site.named[name] for name in names)
    result, *statistics = emit(forward, source, shape, *parameters, site.named["eps"])

    def pull_back(gradients: Gradients) -> Gradients:
        found: dict[str, fx.Node] = {}
        for group in [wanted] if site.form is Form.EAGER else [wanted - {"input"}, wanted & {"input"}]:
            if any(mask := [name in group for name in names]):
                made = emit(backward, gradients[0], source, shape, *statistics, *parameters, mask)
                found.update(compress(zip(names, made, strict=True), mask))
        return by_name(site, found)

    return Linearised(result, pull_back)
