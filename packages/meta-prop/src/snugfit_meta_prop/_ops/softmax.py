"""Softmax, and the other operators that work along one dimension and divide along the rest."""

from collections.abc import Iterator

import torch

from snugfit.internal.layouts import is_contiguous, is_dense
from snugfit.plugin import Along, Axis, OpCall, TensorMetadata
from snugfit_meta_prop._tables.axes import first_input, other_dims, rule
from snugfit_meta_prop._tables.costs import (
    FLOPS,
    TEMPORARIES,
    Outputs,
    copies,
    is_on_cpu,
    normalising_flops,
    perhaps,
)
from snugfit_meta_prop._tables.operators import entry


@rule("_softmax_backward_data.default _log_softmax_backward_data.default _safe_softmax.default")
@rule("glu_backward.default")
def _along_one_dim_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim in other_dims(call["dim"], output.ndim):
        yield Axis(output.shape[dim], [Along(dim)] * len(call.inputs), Along(dim))


@rule("softmax.int log_softmax.int _softmax.default _log_softmax.default cumsum.default cumprod.default")
@rule("logcumsumexp.default sort.default sort.stable argsort.default argsort.stable glu.default")
def along_one_dim(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, other_dims(call["dim"], output.ndim))


entry(FLOPS, "softmax log_softmax _softmax _log_softmax _safe_softmax")(normalising_flops)


@entry(TEMPORARIES, "_softmax_backward_data.default _log_softmax_backward_data.default")
def _softmax_backward_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    cotangent = call.inputs[0]
    if not is_on_cpu(outputs):
        # CUDA multiplies the cotangent by the result first.
        return [*perhaps(copies(call.inputs)), *[cotangent.nbytes] * ("log" not in call.op.name())]
    return copies(call.inputs) if cotangent.dtype == call["input_dtype"] else perhaps(copies(call.inputs))


@entry(FLOPS, "_softmax_backward_data.default _log_softmax_backward_data.default")
def _softmax_backward_flops(call: OpCall, output: TensorMetadata) -> int:
    return 4 * output.numel


@entry(TEMPORARIES, "softmax.int log_softmax.int")
def _softmax_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    widens = source.dtype == torch.float16 and output.dtype == torch.float32
    rows = source.numel // max(source.shape[call["dim"]], 1) if source.ndim else 0
    if source.dtype == output.dtype or (widens and source.device.type == "cuda"):
        return [*copies([source]), *perhaps([16 * rows]) * (call.op is torch.ops.aten.log_softmax.int)]
    return [output.nbytes] * (2 if is_dense(source) and not is_contiguous(source) else 1)


@entry(TEMPORARIES, "_safe_softmax")
def _safe_softmax_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    rows = outputs[0].numel // max(outputs[0].shape[call["dim"]], 1)
    return [outputs[0].numel, rows, 16, *perhaps(copies(call.inputs))]
