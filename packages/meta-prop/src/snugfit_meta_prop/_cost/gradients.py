"""What the operators in autograd's formulas allocate. `tests/test_derivatives.py` measures each entry."""

from __future__ import annotations

import math

import torch

from snugfit._graph.layouts import HALF
from snugfit._graph.values import is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._cost import attention_gradients
from snugfit_meta_prop._cost.copies import copies
from snugfit_meta_prop._cost.tables import FLOPS, TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry

__all__ = ["attention_gradients"]


def _on_cpu(outputs: Outputs) -> bool:
    return outputs[0].device.type == "cpu"


def _sorting(count: int) -> list[int]:
    """CUDA adds rows in a fixed order by sorting their indices, with the positions that they came from."""
    return [8 * count] * 8 + [1 << 16]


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
    return [outputs[0].nbytes] * _on_cpu(outputs)


@entry(TEMPORARIES, "_softmax_backward_data.default _log_softmax_backward_data.default")
def _softmax_backward(call: OpCall, outputs: Outputs) -> list[int]:
    cotangent = call.inputs[0]
    if not _on_cpu(outputs):
        # CUDA multiplies the cotangent by the result first.
        return [*copies(call.inputs), *[cotangent.nbytes] * ("log" not in call.op.name())]
    return copies(call.inputs)


@entry(FLOPS, "_softmax_backward_data.default _log_softmax_backward_data.default")
def _softmax_backward_flops(call: OpCall, output: TensorMetadata) -> int:
    return 4 * output.numel


@entry(TEMPORARIES, "nll_loss_backward.default nll_loss2d_backward.default")
def _nll_backward(call: OpCall, outputs: Outputs) -> list[int]:
    """The scores give only their shape."""
    return copies([call.inputs[0], *call.inputs[2:]])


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
    return [*copies(call.inputs), partial_sums, *_sorting(indices.numel + runs)]


@entry(TEMPORARIES, "index_add.default index_add_.default")
def _index_add(call: OpCall, outputs: Outputs) -> list[int]:
    (_, index, source), output = call.inputs, outputs[0]
    if not _on_cpu(outputs):
        # Deterministic algorithms go through `index_put`.
        return [source.nbytes, *copies([output]), *_sorting(index.numel)]
    return _scattering(output, index.numel) + copies([index])


@entry(TEMPORARIES, "scatter.src scatter.value scatter_add.default")
def _scatter(call: OpCall, outputs: Outputs) -> list[int]:
    output, index = outputs[0], call.inputs[1]
    if not _on_cpu(outputs):
        ordered = torch.are_deterministic_algorithms_enabled()
        return [index.numel * output.dtype.itemsize, *_sorting(index.numel * output.ndim)] * ordered
    return _scattering(output, index.shape[0] if 0 in index.stride else 0)


def _scattering(output: TensorMetadata, rows: int) -> list[int]:
    """The CPU adds half precision in float32, and sorts the indices of whole rows."""
    sorting = [8 * rows] * 4 + [8 * (output.shape[0] + 1)] * 2 if rows and output.ndim else []
    return [4 * output.numel] * (output.dtype in HALF) + sorting


@entry(TEMPORARIES, "index_put.default _index_put_impl.default")
def _index_put(call: OpCall, outputs: Outputs) -> list[int] | None:
    (_, *indices, values), output = call.inputs, outputs[0]
    if any(each.dtype in (torch.bool, torch.uint8) for each in indices):
        # A mask becomes an index for each of its dimensions.
        count = max(each.numel for each in indices)
        sizes = [8 * each.numel * each.ndim for each in indices]
    else:
        count = math.prod(torch.broadcast_shapes(*(each.shape for each in indices)))
        sizes = [8 * each.numel for each in indices if each.dtype != torch.int64 or not _on_cpu(outputs)]
    if _on_cpu(outputs):
        return sizes
    indexed = math.prod(size for size, index in zip(output.shape, call["indices"], strict=False) if index)
    spread = max(count * output.nbytes // max(indexed, 1), values.nbytes)
    # The indexed dimensions are moved to the front, which copies the result unless they stand there.
    moved = None in call["indices"] or not is_contiguous(output)
    return [*sizes, *[8 * count] * len(indices), *_sorting(count), spread, *[output.nbytes] * moved]
