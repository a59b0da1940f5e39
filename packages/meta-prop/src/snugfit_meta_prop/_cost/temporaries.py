"""What kernels allocate besides their outputs. `tests/test_temporaries.py` measures each entry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

from snugfit._graph.effects import is_foreign
from snugfit._graph.infer import meta_arguments, plain_dispatch
from snugfit._graph.layouts import (
    HALF,
    KEEPS_ELEMENTS,
    attention_backend,
    is_channels_last,
    is_dense_channels_last,
)
from snugfit._graph.values import is_contiguous, is_dense
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_kernels import attention_workspace
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import FUSED_ATTENTION, REDUCTIONS, entry, is_pointwise, operators

# These only want their tensors contiguous.
_NO_WORKSPACE = set(
    operators(
        "full zeros ones empty arange eye linspace scalar_tensor rand randn randint rand_like randn_like "
        "new_empty_strided tril triu tril_.default triu_.default stack index_select scatter scatter_.src "
        "scatter_.value scatter_add glu pixel_shuffle pixel_unshuffle _softmax _log_softmax nll_loss_forward "
        "nll_loss2d_forward native_batch_norm native_layer_norm reflection_pad1d replication_pad1d dot "
        "fill_.Scalar fill_.Tensor zero_.default bernoulli_.float uniform_.default normal_.default "
        "masked_fill_.Scalar masked_fill_.Tensor floor_divide_.Tensor _prelu_kernel "
        "grid_sampler_2d grid_sampler_3d histc _assert_async _assert_tensor_metadata"
    )
)
_NUMBERS_GO_TO_DEVICE = set(operators("where pow.Scalar float_power.Scalar"))
_CONVERTS_ITSELF = set(operators("_to_copy copy.default copy_.default clone contiguous fill"))


def own_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    """The sizes of the allocations alive at the kernel's peak; None if the operator has no entry."""
    return TEMPORARIES[call.op](call, outputs) if call.op in TEMPORARIES else None


def usual_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    if call.op in _CONVERTS_ITSELF:
        moves = len({t.device for t in (*call.inputs, *outputs)}) > 1
        return copies(call.inputs) if moves else _transposing_tile(call.inputs)
    if is_pointwise(call.op):
        if outputs[0].device.type == "cpu":
            return _promoted(call, outputs[0])
        if call.op in _NUMBERS_GO_TO_DEVICE:
            return [16 for each in call.args if isinstance(each, int | float)]
        # A real result, such as a magnitude, is first computed as a complex one.
        return [t.nbytes for t in call.inputs[:1] if t.dtype.is_complex and not outputs[0].dtype.is_complex]
    if call.op in REDUCTIONS:
        return _reduction(call, outputs)
    if call.op in _NO_WORKSPACE or is_foreign(call.op):
        return copies([*call.inputs, *outputs])
    # Nobody has measured this kernel, and unknown is not zero: allow a copy of its inputs and two results.
    return [tensor.nbytes for tensor in (*call.inputs, *outputs, *outputs)]


def copies(tensors: Sequence[TensorMetadata]) -> list[int]:
    return [tensor.nbytes for tensor in tensors if not is_contiguous(tensor)] + _transposing_tile(tensors)


def _transposing_tile(tensors: Sequence[TensorMetadata]) -> list[int]:
    """The CPU transposes a matrix through a buffer of 60 × 60 elements, or 120 × 120 bytes."""
    turned = (t for t in tensors if t.ndim == 2 and t.stride == (1, t.shape[0]) and not is_contiguous(t))
    sizes = [
        3600 * (t.dtype.itemsize if t.dtype.itemsize > 1 else 4)
        for t in turned
        if t.device.type == "cpu" and t.numel >= 3600
    ]
    return sorted(sizes)[-1:]


def _wide(tensor: TensorMetadata) -> int:
    """The size of an element in the dtype that kernels accumulate in."""
    return max(tensor.dtype.itemsize, 4)


def _promoted(call: OpCall, output: TensorMetadata) -> list[int]:
    """The CPU converts each input to the common dtype first, where CUDA converts as it reads."""
    tensors = call.inputs
    if call.op in _HAS_CONDITION:
        tensors = tuple(t for at, t in enumerate(tensors) if at != _HAS_CONDITION[call.op])
    common = output.dtype
    for tensor in tensors:
        common = torch.promote_types(common, tensor.dtype) if tensor.shape else common
    if output.dtype == torch.bool and not common.is_floating_point:
        numbers = [type(each) for each in call.args if isinstance(each, int | float)]
        common = (
            torch.float32
            if float in numbers
            else torch.int64
            if int in numbers and common == torch.bool
            else common
        )
    sizes = [tensor.numel * common.itemsize for tensor in tensors if tensor.dtype != common]
    return sizes + [output.numel * common.itemsize] * (output.dtype not in (common, torch.bool))


_HAS_CONDITION = {
    **dict.fromkeys(operators("where"), 0),
    **dict.fromkeys(operators("masked_fill masked_fill_.Scalar masked_fill_.Tensor"), 1),
}
_WIDENS_HALF_ON_CPU = set(operators("mean linalg_vector_norm"))
_SUMS = set(operators("sum.default sum.dim_IntList"))
_WANTS_CONTIGUOUS = set(operators("max.default min.default aminmax"))
_WIDE_STATE = set(operators("var std var_mean std_mean argmax argmin max.dim min.dim aminmax"))
_MOST_BLOCKS = 2200
_FLATTENS = set(operators("argmax argmin"))
_KEEPS_DTYPE = set(operators("argmax argmin count_nonzero"))


def _reduction(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    cuda = source.device.type == "cuda"
    converts = source.dtype != output.dtype and call.op not in _KEEPS_DTYPE
    if cuda and source.dtype in HALF and output.dtype == torch.float32:
        converts = False
    sizes = [source.numel * output.dtype.itemsize] * converts
    if call.op in _FLATTENS and call["dim"] is None:
        sizes += copies([source])
    if cuda:
        return sizes + _staging(call, output)
    if source.dtype in HALF and (call.op in _WIDENS_HALF_ON_CPU or (not converts and _sums_apart(call))):
        sizes += [4 * source.numel, 4 * output.numel]
    elif source.dtype in HALF:
        sizes += [4 * output.numel]
    return [*sizes, 16 * torch.get_num_threads(), *copies([source] * (call.op in _WANTS_CONTIGUOUS))]


def _sums_apart(call: OpCall) -> bool:
    """Whether this is a sum over dimensions that do not merge into one."""
    if call.op not in _SUMS:
        return False
    source = call.inputs[0]
    dims = call.named().get("dim") or range(source.ndim)
    spans = sorted(
        (source.stride[dim], source.shape[dim]) for dim in dims if source.ndim and source.shape[dim] > 1
    )
    return any(step * size != outer for (step, size), (outer, _) in pairwise(spans))


def _staging(call: OpCall, output: TensorMetadata) -> list[int]:
    """CUDA blocks that share an output meet in a buffer, once each thread has 256 values to reduce."""
    source, dims = call.inputs[0], call.named().get("dim")
    count, state = (
        source.numel // max(output.numel, 1),
        32 if call.op in _WIDE_STATE else max(_wide(output), 4),
    )
    innermost = min(
        range(source.ndim), key=lambda dim: (source.shape[dim] < 2, source.stride[dim]), default=0
    )
    if not dims or innermost in [dim % source.ndim for dim in ([dims] if isinstance(dims, int) else dims)]:
        return [state * (output.numel + 2 * _MOST_BLOCKS + source.numel // 8192), 4 * output.numel] * (
            count >= 8192
        )
    # Threads of a block hold different outputs, and the buffer has a slot for each of them, for each output.
    width = min(1 << (output.numel - 1).bit_length(), 128)
    height = max(512 // width, 4)
    blocks = min(
        -(-count // (16 * height)), max(_MOST_BLOCKS * width // max(output.numel, 1), count // 1024) + 1
    )
    return [state * output.numel * width * blocks, 4 * output.numel] * (count >= 256 * height and blocks > 1)


@entry(TEMPORARIES, "index.Tensor")
def _index(call: OpCall, outputs: Outputs) -> list[int]:
    """Indices become int64, and on CUDA contiguous at their common shape if their strides differ."""
    source, *indices = call.inputs
    moved = [8 * t.numel for t in indices if t.dtype != torch.int64 or t.device != source.device]
    if source.device.type == "cuda" and len(indices) > 1:
        moved += [8 * math.prod(torch.broadcast_shapes(*(t.shape for t in indices)))] * len(indices)
    return moved


@entry(TEMPORARIES, "cat")
def _concatenation(call: OpCall, outputs: Outputs) -> list[int]:
    return [t.numel * outputs[0].dtype.itemsize for t in call.inputs if t.dtype != outputs[0].dtype]


@entry(TEMPORARIES, "gather")
def _gather(call: OpCall, outputs: Outputs) -> list[int]:
    return [4 * outputs[0].numel] * (outputs[0].device.type == "cpu" and outputs[0].dtype in HALF)


@entry(TEMPORARIES, "gelu_.default silu_.default mish_.default elu_.default hardswish_.default")
@entry(TEMPORARIES, "hardtanh_.default leaky_relu_.default")
@entry(TEMPORARIES, "empty_strided constant_pad_nd flip repeat select_scatter slice_scatter")
def _reads_any_strides(call: OpCall, outputs: Outputs) -> list[int]:
    return []


@entry(TEMPORARIES, "embedding")
def _embedding(call: OpCall, outputs: Outputs) -> list[int]:
    return copies(call.inputs[1:] if call.inputs[0].device.type == "cuda" else call.inputs)


@entry(TEMPORARIES, "layer_norm.default")
def _layer_norm(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    rows = source.numel // max(math.prod(call["normalized_shape"]), 1)
    return [*copies(call.inputs), *[rows * _wide(source)] * 2]


@entry(TEMPORARIES, "rms_norm.default")
def _rms_norm(call: OpCall, outputs: Outputs) -> list[int] | None:
    fused = call.inputs[0].device.type == "cuda" and len({tensor.dtype for tensor in call.inputs}) == 1
    return _layer_norm(call, outputs)[:-1] if fused else _eager_rms_norm(call)


def _eager_rms_norm(call: OpCall) -> list[int]:
    source = call.inputs[0]
    whole, rows = source.numel * _wide(source), source.numel // max(math.prod(call["normalized_shape"]), 1)
    return [whole] * (3 if source.dtype in HALF else 1) + [rows * _wide(source)] * 3 + copies([source])


@entry(TEMPORARIES, "group_norm.default batch_norm.default")
def _channel_norm(call: OpCall, outputs: Outputs) -> list[int]:
    source, cpu = call.inputs[0], call.inputs[0].device.type == "cpu"
    as_it_is = is_contiguous(source) or (is_dense_channels_last(source) and is_channels_last(outputs[0]))
    samples = source.shape[0] if call.op is torch.ops.aten.group_norm.default else 1
    per_channel = samples * source.shape[1] * _wide(source)
    if call.op is torch.ops.aten.batch_norm.default and not call["training"]:
        # With given statistics it reads any strides, unless cuDNN takes it.
        as_it_is |= cpu or call["weight"] is None or source.dtype == torch.bfloat16
    return [source.nbytes] * (not as_it_is) + [per_channel] * (4 + 2 * cpu * torch.get_num_threads())


@entry(TEMPORARIES, "softmax.int log_softmax.int")
def _softmax(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    widens_itself = source.device.type == "cuda" and (source.dtype, output.dtype) == (
        torch.float16,
        torch.float32,
    )
    rows = source.numel // max(source.shape[call["dim"]], 1) if source.ndim else 0
    if source.dtype == output.dtype or widens_itself:
        return [*copies([source]), 16 * rows * (call.op is torch.ops.aten.log_softmax.int)]
    return [output.nbytes] * (2 if is_dense(source) and not is_contiguous(source) else 1)


@entry(TEMPORARIES, "dropout.default")
def _dropout(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    return [source.numel if source.device.type == "cuda" and call["p"] < 1 else source.nbytes]


@entry(TEMPORARIES, "sort.default sort.stable")
def _sort(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    length = source.shape[call["dim"]] if source.ndim else 1
    if source.device.type == "cuda" and (length > 4096 or not is_contiguous(source)):
        return [source.nbytes] * 4 + [8 * source.numel] * 4 + [1 << 16]
    radix = source.ndim == 1 and not source.dtype.is_floating_point
    return [8 * length, *[source.nbytes, 8 * source.numel] * radix]


@entry(TEMPORARIES, "topk.default")
def _topk(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    if source.device.type != "cuda" or not source.ndim:
        return []
    # A radix select keeps 256 counters for each block of a row; then the results are sorted.
    rows = source.numel // max(source.shape[call["dim"]], 1)
    blocks = rows + max(source.numel // 16384, min(source.numel // 1024, _MOST_BLOCKS))
    counters = (blocks * 530 + rows * 1060) * (source.numel >= 200 * rows)
    return [*copies([source]), counters, *[outputs[1].nbytes] * (8 if call["k"] > 4096 else 0)]


@entry(TEMPORARIES, "cumsum.default cumprod.default")
def _scan(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    states = [source.numel // 16 + 4096] * (source.device.type == "cuda")
    return (
        [output.nbytes] * (source.dtype != output.dtype)
        + copies([source] * (source.device.type == "cuda"))
        + states
    )


@entry(TEMPORARIES, "logsumexp.default")
def _logsumexp(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    whole = [source.numel * output.dtype.itemsize] * (1 + (source.dtype != output.dtype))
    return [*whole, *[output.numel * _wide(output)] * 4, *_reduction(call, outputs)]


@entry(TEMPORARIES, "max_pool1d max_pool2d max_pool3d")
def _max_pool(call: OpCall, outputs: Outputs) -> list[int]:
    per_channel = 16 * call.inputs[0].shape[1] * torch.get_num_threads()
    return [8 * outputs[0].numel, per_channel, *_image_copies(call, outputs)]


@entry(TEMPORARIES, "avg_pool2d avg_pool3d _adaptive_avg_pool2d reflection_pad2d replication_pad2d")
def _image_copies(call: OpCall, outputs: Outputs) -> list[int]:
    source = call.inputs[0]
    return [] if is_dense_channels_last(source) and is_channels_last(outputs[0]) else copies([source])


@entry(
    TEMPORARIES,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d",
)
@entry(TEMPORARIES, "upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact2d")
def _upsample(call: OpCall, outputs: Outputs) -> list[int]:
    """The CPU tabulates, along each axis, up to four source indices and their weights."""
    source, output = call.inputs[0], outputs[0]
    tables = [192 * sum(output.shape[2:])] * (source.device.type == "cpu")
    # Either device may go through the other layout: for few channels, and on the CPU for a small result.
    small = bool(tables) and source.ndim > 3 and sum(output.shape[-2:]) <= 128
    converts = small or (is_channels_last(source) and source.shape[1] < 16)
    return [*tables, *([source.nbytes, output.nbytes] if converts else _image_copies(call, outputs))]


@entry(
    TEMPORARIES, "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
def _elementwise_loss(call: OpCall, outputs: Outputs) -> list[int]:
    whole = max(tensor.numel for tensor in call.inputs) * _wide(outputs[0])
    count = 2 + ("logits" in call.op.name() and len(call.inputs) > 2)
    count -= call.op in KEEPS_ELEMENTS and outputs[0].dtype not in HALF
    return [whole] * count + [min(whole // 4, 1 << 22) + 512] * (outputs[0].device.type == "cuda")


@entry(TEMPORARIES, "_cdist_forward")
def _distances(call: OpCall, outputs: Outputs) -> list[int]:
    batch = math.prod(outputs[0].shape[:-2])
    return [batch * math.prod(tensor.shape[-2:]) * tensor.dtype.itemsize for tensor in call.inputs]


@entry(TEMPORARIES, "_euclidean_dist")
def _distances_by_product(call: OpCall, outputs: Outputs) -> list[int]:
    """Each side is squared, scaled, and joined with two more columns."""
    padded = [(t.numel + 4 * math.prod(t.shape[:-1])) * t.dtype.itemsize for t in call.inputs]
    # Half precision is squared and summed in float32, and oneDNN packs the product's operands.
    half = [4 * max(padded), torch.get_num_threads() << 20] * (outputs[0].dtype in HALF)
    return [*padded, max(padded), *half]


@entry(TEMPORARIES, "roll")
def _roll(call: OpCall, outputs: Outputs) -> list[int]:
    """One dimension at a time."""
    on_cuda = outputs[0].device.type == "cuda"
    return [outputs[0].nbytes] * (min(len(call["shifts"]), 3) - 1) + copies(call.inputs) * on_cuda


@entry(TEMPORARIES, "lstm.input gru.input rnn_tanh.input rnn_relu.input")
def _recurrent(call: OpCall, outputs: Outputs) -> list[int]:
    """A layer's gates for every step, its input and its steps' outputs, and the weights repacked."""
    scratch = 32 << 20 if outputs[0].device.type == "cuda" else 1 << 20
    return [8 * outputs[0].nbytes + 2 * sum(tensor.nbytes for tensor in call.inputs) + scratch]


@entry(TEMPORARIES, "_safe_softmax")
def _safe_softmax(call: OpCall, outputs: Outputs) -> list[int]:
    return [outputs[0].numel, outputs[0].numel // max(outputs[0].shape[call["dim"]], 1), *copies(call.inputs)]


@entry(TEMPORARIES, [FUSED_ATTENTION])
def _fused_attention(call: OpCall, outputs: Outputs) -> list[int]:
    with plain_dispatch():
        query, key, value, biases, keep, fill, _ = meta_arguments(call)[0]
        return [attention_workspace(query, key, value, biases, keep, outputs[0].device.type, fill=fill)]


@entry(TEMPORARIES, "scaled_dot_product_attention.default")
def _attention(call: OpCall, outputs: Outputs) -> list[int]:
    named, output = call.named(), outputs[0]
    query, key, value = named["query"], named["key"], named["value"]
    rows, keys, wide = math.prod(output.shape[:-1]), key.shape[-2], _wide(query)
    sizes, backend = mask_copies(call), attention_backend(call)
    if backend == "math":
        return sizes + _math_attention(call, output)
    if output.device.type == "cuda":
        if backend == "cudnn":
            return [*sizes, 1 << 16]
        if backend == "efficient":
            return sizes + [4 * output.numel] * (value.shape[-1] > 128 and output.dtype in HALF) + [1024]
        padded = [t.nbytes * 2 for t in (query, key, value, output)] * (query.shape[-1] % 8 != 0)
        # With too few rows to fill the card, flash attention splits the keys and keeps partial results.
        splits = min(128, keys // 128 + 1, 2 * 132 * 64 * 2 // max(math.prod(output.shape[:2]) * 64, rows))
        return [*padded, 4 * rows, 1024, *[splits * 4 * (output.numel + rows)] * (splits > 1)]
    return [*sizes, rows * wide, *cpu_flash_temporaries(call)]


def mask_copies(call: OpCall) -> list[int]:
    """Attention turns a mask of booleans into numbers. CUDA's fused kernels then pad its rows to eights."""
    (query, key), mask = call.inputs[:2], call["attn_mask"]
    if mask is None:
        return []
    keys, size, converts = key.shape[-2], query.dtype.itemsize, mask.dtype == torch.bool
    ragged = mask.stride[-1] != 1 or any(step % 8 for step in mask.stride[:-1])
    ragged |= converts and mask.shape[-1] % 8 != 0
    pads = ragged and query.device.type == "cuda" and attention_backend(call) != "math"
    return [mask.numel * size] * converts + [mask.numel // max(mask.shape[-1], 1) * (keys + 8) * size] * pads


def cpu_flash_temporaries(call: OpCall) -> list[int]:
    (query, key, value), mask = call.inputs[:3], call["attn_mask"]
    block = min(query.shape[-2], 256 if query.shape[-2] >= 768 else 64 if query.shape[-2] >= 192 else 32)
    span, threads = min(key.shape[-2], 512), torch.get_num_threads()
    sizes = [threads * block * (span + 2 + value.shape[-1]) * _wide(query)]
    if query.dtype in HALF:
        sizes += [threads * ((block + query.shape[-1] + 1) * (span + 1) * 2 + (1 << 16))]
        sizes += [key.nbytes, value.nbytes] * private.cpu_has_amx()
    return sizes + copies([mask] if mask is not None and mask.stride[-1] != 1 else [])


def _math_attention(call: OpCall, output: TensorMetadata) -> list[int]:
    """In float32 at least: scaled copies of the operands, the scores, their softmax and a mask of -inf."""
    query, key, value = call.inputs[:3]
    batch, wide = math.prod(output.shape[:-2]), _wide(query)
    scores = batch * query.shape[-2] * key.shape[-2]
    sides = [batch * math.prod(tensor.shape[-2:]) * wide for tensor in (query, key, value)]
    half, grouped = query.dtype in HALF, bool(call["enable_gqa"]) and key.shape[:-2] != query.shape[:-2]
    sizes = [scores * wide, scores * wide, scores * (wide + 1 if call["dropout_p"] else 2 if half else 1)]
    sizes += [sides[0], sides[1], *sides * half, *sides[1:] * grouped, output.numel * wide * half]
    sizes += sides[2:] * (not is_contiguous(value))
    sizes += [query.shape[-2] * key.shape[-2] * (wide + 1)] * bool(call["is_causal"])
    return [*sizes, batch * query.shape[-2]]
