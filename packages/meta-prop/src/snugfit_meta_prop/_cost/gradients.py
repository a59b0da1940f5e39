"""What the operators in autograd's formulas allocate. `tests/test_derivatives.py` measures each entry."""

from __future__ import annotations

from snugfit._graph.values import is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._cost import attention_gradients
from snugfit_meta_prop._cost.copies import copies, perhaps
from snugfit_meta_prop._cost.scatters import sorting
from snugfit_meta_prop._cost.tables import FLOPS, TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry

__all__ = ["attention_gradients"]


def _on_cpu(outputs: Outputs) -> bool:
    return outputs[0].device.type == "cpu"


@entry(TEMPORARIES, "slice_backward.default select_backward.default glu_backward.default")
def _reads_any_strides(call: OpCall, outputs: Outputs) -> list[int]:
    return []


@entry(TEMPORARIES, "gelu_backward.default")
def _gelu_backward(call: OpCall, outputs: Outputs) -> list[int]:
    """oneDNN takes a contiguous input, and then copies the cotangent and the result if they are not."""
    return copies([call.inputs[0], outputs[0]]) * (_on_cpu(outputs) and is_contiguous(call.inputs[1]))


@entry(TEMPORARIES, "native_dropout.default")
def _native_dropout(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU draws integers, and then converts the mask."""
    return [max(outputs[0].nbytes, 4 * outputs[0].numel)] * _on_cpu(outputs)


@entry(TEMPORARIES, "bernoulli.p")
def _bernoulli(call: OpCall, outputs: Outputs) -> list[int]:
    return [4 * outputs[0].numel] * (_on_cpu(outputs) and private.cpu_draws_through_mkl())


@entry(TEMPORARIES, "native_dropout_backward.default")
def _masked_and_scaled(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU converts the mask and multiplies by it, and then scales that."""
    source = call.inputs[0]
    return [outputs[0].nbytes] * _on_cpu(outputs) + [source.nbytes] * (source.dtype != outputs[0].dtype)


@entry(TEMPORARIES, "_softmax_backward_data.default _log_softmax_backward_data.default")
def _softmax_backward(call: OpCall, outputs: Outputs) -> list[int]:
    cotangent = call.inputs[0]
    if not _on_cpu(outputs):
        # CUDA multiplies the cotangent by the result first.
        return [*perhaps(copies(call.inputs)), *[cotangent.nbytes] * ("log" not in call.op.name())]
    return copies(call.inputs) if cotangent.dtype == call["input_dtype"] else perhaps(copies(call.inputs))


@entry(FLOPS, "_softmax_backward_data.default _log_softmax_backward_data.default")
def _softmax_backward_flops(call: OpCall, output: TensorMetadata) -> int:
    return 4 * output.numel


@entry(TEMPORARIES, "nll_loss_backward.default nll_loss2d_backward.default")
def _nll_backward(call: OpCall, outputs: Outputs) -> list[int]:
    """The scores give only their shape, but CUDA may copy them too."""
    return copies([call.inputs[0], *call.inputs[2:]]) + perhaps(copies(call.inputs[1:2])) * (
        not _on_cpu(outputs)
    )


@entry(TEMPORARIES, "mse_loss_backward.default smooth_l1_loss_backward.default huber_loss_backward.default")
@entry(TEMPORARIES, "binary_cross_entropy_backward.default")
def _loss_backward(call: OpCall, outputs: Outputs) -> list[int]:
    common = max(each.dtype.itemsize for each in call.inputs)
    mixed = len({each.dtype for each in call.inputs}) > 1
    return [outputs[0].numel * common] * 3 * mixed


@entry(TEMPORARIES, "embedding_dense_backward.default")
def _embedding_backward(call: OpCall, outputs: Outputs) -> list[int]:
    (cotangent, indices), (rows, width) = call.inputs, outputs[0].shape
    if _on_cpu(outputs):
        return copies(call.inputs)
    # Each run of up to ten equal indices is first summed into a row of full precision.
    runs = indices.numel // 10 + min(indices.numel, rows)
    partial_sums = runs * width * max(cotangent.dtype.itemsize, 4)
    # Up to 3,072 indices have a kernel with no workspace.
    is_sorted = indices.numel > 3072 or call["scale_grad_by_freq"]
    return [*copies(call.inputs), *[*perhaps([partial_sums]), *sorting(indices.numel + runs)] * is_sorted]
