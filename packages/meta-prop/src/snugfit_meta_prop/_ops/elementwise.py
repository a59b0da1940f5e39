"""Operators that work element by element. All have the same axes, so only the unusual are listed."""

from typing import cast

import torch
from torch import fx

from snugfit.internal.layouts import is_contiguous
from snugfit.internal.operators import infer, operators
from snugfit.internal.sizes import sizes_in
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._tables.costs import (
    TEMPORARIES,
    Guess,
    Outputs,
    copies,
    is_on_cpu,
    perhaps,
    wide_itemsize,
)
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten


def promoted(call: OpCall, output: TensorMetadata) -> list[int]:
    """The CPU converts each input to the common dtype first, where CUDA converts as it reads."""
    tensors = call.inputs
    if call.op in _HAS_CONDITION:
        tensors = tuple(t for at, t in enumerate(tensors) if at != _HAS_CONDITION[call.op])
    common = output.dtype
    for tensor in tensors:
        common = torch.promote_types(common, tensor.dtype) if tensor.shape else common
    if output.dtype == torch.bool and not (
        common.is_floating_point or common.is_complex or call.op in _HAS_CONDITION
    ):
        numbers = [type(each) for each in call.args if isinstance(each, int | float)]
        if float in numbers or (int in numbers and common == torch.bool):
            common = torch.float32 if float in numbers else torch.int64
    sizes = [tensor.numel * common.itemsize for tensor in tensors if tensor.dtype != common]
    return sizes + [output.numel * common.itemsize] * (output.dtype not in (common, torch.bool))


_HAS_CONDITION = {
    **dict.fromkeys(operators("where"), 0),
    **dict.fromkeys(operators("masked_fill masked_fill_.Scalar masked_fill_.Tensor"), 1),
}


@entry(TEMPORARIES, "log_sigmoid.default log_sigmoid_forward.default")
def _log_sigmoid_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU keeps a second result for the backward pass."""
    on_cpu, kept = outputs[0].device.type == "cpu", [outputs[0].nbytes] * (len(outputs) == 1)
    return [*kept, *copies(call.inputs)] * on_cpu


@entry(TEMPORARIES, "isinf.default")
def _isinf_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """It compares the magnitudes, or those of each part."""
    source = call.inputs[0]
    if source.dtype.is_complex:
        return [source.nbytes // 2, source.numel]
    return [source.nbytes] * source.dtype.is_floating_point


@entry(TEMPORARIES, "ldexp.Tensor ldexp_.default mvlgamma.default mvlgamma_.default")
def _spelled_out_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return [Guess(outputs[0].numel * 2 * wide_itemsize(outputs[0]) * (1 + call.named().get("p", 0)))]


@entry(TEMPORARIES, "gelu_backward.default")
def _gelu_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """oneDNN takes a contiguous input, and then copies the cotangent and the result if they are not."""
    sizes = copies([call.inputs[0], outputs[0]]) * (is_on_cpu(outputs) and is_contiguous(call.inputs[1]))
    return sizes if outputs[0].dtype is torch.float32 else perhaps(sizes)  # Other dtypes depend on the CPU.


@derivative("leaky_relu.default")
def _leaky_relu_derivative(site: Site) -> Linearised | None:
    emit, slope = site.emit, site.call["negative_slope"]
    if not site.in_place or slope < 0:
        return None
    result = site.forward()

    def pull_back(cotangents: Gradients) -> Gradients:
        return [emit.one(aten.leaky_relu_backward.default, cotangents[0], result, slope, True)]

    return Linearised(result, pull_back)


@derivative("log_sigmoid.default")
def _log_sigmoid_derivative(site: Site) -> Linearised | None:
    """Torch's own backward kernel reads a buffer that only the CPU fills."""

    def pull_back(cotangents: Gradients) -> Gradients:
        slope = site.emit(aten.sigmoid.default, site.emit(aten.neg.default, *site.inputs))
        return [site.emit.one(aten.mul.Tensor, cotangents[0], slope)]

    return None if site.form is Form.EAGER else Linearised(site.forward(), pull_back)


@derivative("pow.Tensor_Scalar square.default")
def _power_derivative(site: Site) -> Linearised | None:
    """Of a square, or of a power that is a symbol, which autograd's formula may pin."""
    emit, exponent = site.emit, site.named.get("exponent", 2)
    is_ours = exponent != 0 if sizes_in(exponent) else exponent == 2
    if site.form is Form.EAGER or not is_ours or not infer(site.call).output.dtype.is_floating_point:
        return None

    def pull_back(cotangents: Gradients) -> Gradients:
        (cotangent,), (source,) = cotangents, site.inputs
        if sizes_in(exponent):
            slope = emit(aten.mul.Tensor, emit(aten.pow.Tensor_Scalar, source, exponent - 1), exponent)
            return [emit.one(aten.mul.Tensor, slope, cotangent)]
        # After a sum or a mean the cotangent is expanded, and doubling it first leaves one pass.
        if cotangent is not None and cotangent.target is aten.expand.default:
            doubled = emit(aten.mul.Tensor, cast(fx.Node, cotangent.args[0]), 2)
            return [emit.one(aten.mul.Tensor, source, doubled)]
        return [emit.one(aten.mul.Tensor, emit(aten.mul.Tensor, source, 2), cotangent)]

    return Linearised(site.forward(), pull_back)
