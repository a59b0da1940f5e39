"""Where a real kernel lays its output out differently from the meta device, and which kernel runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from snugfit._hardware.cards import Card, card_of, is_real
from snugfit._operators.values import (
    OpCall,
    TensorMetadata,
    dense_strides,
    has_strides,
    is_contiguous,
    memory_order,
    operators,
    substitute,
)
from snugfit._sizes.symbols import in_numbers
from snugfit._torch_private import attention_choice, onednn_takes, tensor_without_memory

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)
Outputs = tuple[TensorMetadata | None, ...]


def attention_backend(call: OpCall, wanted: Sequence[bool] = ()) -> str:
    """The kernel behind `scaled_dot_product_attention`. `wanted` says which inputs require a gradient.

    Torch says which, if the card is here. Otherwise it is worked out; in doubt it is "math", the largest.
    """
    call = in_numbers(call)
    named = call.named()
    query, key, value, mask = named["query"], named["key"], named["value"], named["attn_mask"]
    operands = (query, key, value)
    if is_real(query.device) and query.numel and key.numel:
        return _chosen_by_torch(call, wanted)
    if any(t.ndim != 4 or t.stride[-1] != 1 or t.shape[0] != query.shape[0] or not t.numel for t in operands):
        return "math"
    if key.shape[1] != value.shape[1] or (query.shape[1] != key.shape[1] and not named["enable_gqa"]):
        return "math"
    flash = torch.backends.cuda.flash_sdp_enabled() and query.shape[-1] == value.shape[-1]
    if query.device.type != "cuda":
        takes_mask = mask is None or (mask.ndim in (2, 4) and not any(wanted[3:]))
        return "flash" if flash and takes_mask and not named["dropout_p"] else "math"
    card = card_of(query.device)
    if flash and _suits_flash(named, card, any(wanted[:3])):
        return "flash"
    return "efficient" if _suits_efficient(named, card) else "math"


def _suits_flash(named: Mapping[str, Any], card: Card, learns: bool) -> bool:
    query, width = named["query"], named["query"].shape[-1]
    if learns and width > 192 and not card.has_large_shared_memory and (width <= 224 or named["dropout_p"]):
        return False  # The backward pass of these would not fit.
    square = not named["is_causal"] or query.shape[2] == named["key"].shape[2]
    plain = query.dtype in HALF and named["attn_mask"] is None
    return card.is_ampere_or_later and plain and square and width <= 256


def _suits_efficient(named: Mapping[str, Any], card: Card) -> bool:
    query, key, value, mask = named["query"], named["key"], named["value"], named["attn_mask"]
    dtypes = (torch.float32, *HALF) if card.is_ampere_or_later else (torch.float32, torch.float16)
    by_tensor_cores = card.is_ampere_or_later or (query.dtype in HALF and card.capability >= (7, 0))
    aligned = all(t.shape[-1] * t.dtype.itemsize % 16 == 0 for t in (query, key, value))
    plain_mask = mask is None or mask.stride[-1] == 1 or mask.shape[-1] == 1
    usable = query.dtype in dtypes and plain_mask and query.shape[1] == key.shape[1]
    return usable and (aligned or not by_tensor_cores) and torch.backends.cuda.mem_efficient_sdp_enabled()


def _chosen_by_torch(call: OpCall, wanted: Sequence[bool]) -> str:
    flags = iter(wanted)

    def described(value: TensorMetadata) -> Any:
        return tensor_without_memory(_Described, value, next(flags, False))

    # Torch looks at the inputs' flags only where gradients are on, and planning has them off.
    with torch.inference_mode(False), torch.enable_grad():
        args, kwargs = substitute((call.args, call.kwargs), TensorMetadata, described)
        choice = SDPBackend(attention_choice(args, kwargs))
    return str(choice.name.lower().removesuffix("_attention"))


class _Described(torch.Tensor):
    """A CUDA tensor with no memory, for torch to read the shape and strides of."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented


def is_channels_last(tensor: TensorMetadata) -> bool:
    """As kernels judge it: strides rise in that order, gaps or not, even on dimensions of length 1."""
    if tensor.ndim not in (4, 5) or not tensor.stride[1] or not tensor.numel:
        return False
    least = 0
    for dim in reversed(_channels_last(tensor.ndim)):
        if tensor.stride[dim] < least or (dim == 0 and least == tensor.stride[1]):
            return False
        least = tensor.stride[dim] * tensor.shape[dim]
    return True


def channels_last_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return dense_strides(shape, _channels_last(len(shape)))


def is_dense_channels_last(tensor: TensorMetadata) -> bool:
    return tensor.ndim in (4, 5) and has_strides(tensor, channels_last_strides(tensor.shape))


def _channels_last(ndim: int) -> list[int]:
    return [0, *range(2, ndim), 1]


def _laid_out(output: TensorMetadata, *, channels_last: bool) -> TensorMetadata:
    order = _channels_last(output.ndim) if channels_last else None
    return output._replace(stride=dense_strides(output.shape, order))


def attention_result(call: OpCall, output: TensorMetadata, wanted: Sequence[bool] = ()) -> TensorMetadata:
    backend = attention_backend(call, wanted)
    if backend == "math":
        return output
    if backend == "flash" and output.device.type == "cuda" and (ragged := -output.shape[-1] % 8):
        # It is a slice of the result for heads that were padded to eights.
        return output._replace(stride=dense_strides((*output.shape[:-1], output.shape[-1] + ragged)))
    order = memory_order(call.inputs[0]) if backend != "efficient" else [0, 2, 1, 3]
    return output._replace(stride=dense_strides(output.shape, order))


def uses_cudnn(image: TensorMetadata) -> bool:
    """Whether CUDA may give a convolution of it to cuDNN, rather than unfolding it."""
    has_kernels = image.dtype is not torch.bfloat16 or card_of(image.device).is_ampere_or_later
    return has_kernels and torch.backends.cudnn.enabled


def uses_onednn(image: TensorMetadata, kernel: Sequence[int], named: Mapping[str, Any]) -> bool:
    """Whether the CPU gives this convolution of a batch to oneDNN, rather than unfolding the image."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if image.dtype != torch.float32:
        return image.dtype in HALF and onednn_takes(image.dtype)
    unit_steps = all(step == 1 for name in ("stride", "dilation") for step in named[name])
    height, width = (1, 1, *kernel)[-2:]
    batch = image.shape[0]
    worth_it = (
        named["groups"] > 1 or min(height, width) > 3 or batch > 1 or math.prod(image.shape[:4]) > 20480
    )
    return worth_it and (not unit_steps or batch >= 16 or height * width > 1 or torch.get_num_threads() > 1)


def convolves_channels_last(image: TensorMetadata, weight: TensorMetadata, named: Mapping[str, Any]) -> bool:
    if image.ndim != weight.ndim or not (is_channels_last(image) or is_channels_last(weight)):
        return False
    if image.device.type == "cuda":
        return image.dtype != torch.float64 and uses_cudnn(image)
    return image.ndim == 4 or uses_onednn(image, weight.shape[2:], named)


def _convolution(call: OpCall, output: TensorMetadata) -> TensorMetadata:
    return _laid_out(
        output, channels_last=convolves_channels_last(call.inputs[0], call.inputs[1], call.named())
    )


def _batch_norm(call: OpCall, output: TensorMetadata) -> TensorMetadata:
    source = call.inputs[0]
    last = is_channels_last(source) or is_dense_channels_last(source)
    return _laid_out(output, channels_last=last and not is_contiguous(source))


def is_fused_rms_norm(call: OpCall) -> bool:
    source = call.inputs[0]
    alike = len({tensor.dtype for tensor in call.inputs}) == 1
    return source.device.type == "cuda" and alike and not is_channels_last(source)


def _dense_as(output: TensorMetadata | None, dtype: torch.dtype, *, channels_last: bool = False) -> Any:
    return output and _laid_out(output, channels_last=channels_last)._replace(dtype=dtype)


def _norm_and_statistics(call: OpCall, outputs: Outputs) -> Outputs:
    """The CPU keeps statistics in the parameters' dtype; CUDA widens them, but for group norm."""
    source, cuda = call.inputs[0], call.inputs[0].device.type == "cuda"
    grouped = call.op is aten.native_group_norm.default
    dtype = torch.promote_types(
        source.dtype, torch.float32 if cuda and not grouped else call.inputs[-1].dtype
    )
    result = _dense_as(
        outputs[0], source.dtype, channels_last=grouped and not cuda and is_channels_last(source)
    )
    return result, *(_dense_as(each, dtype) for each in outputs[1:])


def _row_norm_gradients(call: OpCall, outputs: Outputs) -> Outputs:
    named = call.named()
    owners = [named.get(name) or named["input"] for name in ("input", "weight", "bias")]
    return tuple(
        _dense_as(output, owner.dtype) if wanted else None
        for output, owner, wanted in zip(outputs, owners, named["output_mask"], strict=False)
    )


def _channel_norm_gradients(call: OpCall, outputs: Outputs) -> Outputs:
    source, weight, mask = call["input"], call["weight"], call["output_mask"]
    spread = outputs[0] and _dense_as(outputs[0], source.dtype, channels_last=is_channels_last(source))
    found = spread, *(_dense_as(each, (weight or source).dtype) for each in outputs[1:])
    return tuple(each if wanted else None for each, wanted in zip(found, mask, strict=True))


def _native_batch_norm(call: OpCall, outputs: Outputs) -> Outputs:
    return outputs[0] and _batch_norm(call, outputs[0]), *outputs[1:]


def _convolution_gradients(call: OpCall, outputs: Outputs) -> Outputs:
    last = convolves_channels_last(call["input"], call["weight"], call.named())
    images = (each and _laid_out(each, channels_last=last) for each in outputs[:2])
    found = zip((*images, outputs[2]), call["output_mask"], strict=True)
    return tuple(each if wanted else None for each, wanted in found)


def _channels_last_on_cpu(call: OpCall, output: TensorMetadata) -> TensorMetadata:
    return _laid_out(output, channels_last=output.device.type == "cpu" and is_channels_last(call.inputs[0]))


def _pad(call: OpCall, output: TensorMetadata) -> TensorMetadata:
    if call.named().get("mode") in ("constant", "circular"):
        return output
    images = len(call.args[1]) == 2 * (output.ndim - 2)
    return _channels_last_on_cpu(call, output) if images else _contiguous(call, output)


def _contiguous_on_cpu(call: OpCall, output: TensorMetadata) -> TensorMetadata:
    return _contiguous(call, output) if output.device.type == "cpu" else output


def _contiguous(call: OpCall, output: TensorMetadata) -> TensorMetadata:
    return _laid_out(output, channels_last=False)


CONVOLUTIONS = operators(
    "conv1d.default conv1d.padding conv2d.default conv2d.padding conv3d.default conv3d.padding "
    "conv_transpose1d.default conv_transpose2d.input conv_transpose3d.input convolution.default"
)

# The scalar that these return lies in the storage that held the loss of each element.
KEEPS_ELEMENTS = operators("mse_loss.default smooth_l1_loss.default im2col.default col2im.default")

OUTPUT_LAYOUTS: dict[Any, Callable[[OpCall, Any], Any]] = {
    aten.scaled_dot_product_attention.default: attention_result,
    aten.group_norm.default: _channels_last_on_cpu,
    aten.layer_norm.default: _contiguous,
    **dict.fromkeys(
        (aten.native_layer_norm.default, aten.native_group_norm.default, aten._fused_rms_norm.default),
        _norm_and_statistics,
    ),
    aten.native_layer_norm_backward.default: _row_norm_gradients,
    aten._fused_rms_norm_backward.default: _row_norm_gradients,
    aten.native_batch_norm.default: _native_batch_norm,
    aten.native_batch_norm_backward.default: _channel_norm_gradients,
    aten.native_group_norm_backward.default: _channel_norm_gradients,
    aten.convolution_backward.default: _convolution_gradients,
    aten.log_sigmoid.default: _contiguous_on_cpu,
    **dict.fromkeys(
        (aten.pow.Scalar, aten.float_power.Scalar, aten.rrelu.default, aten.mvlgamma.default), _contiguous
    ),
    **dict.fromkeys((aten.pad.default, aten.reflection_pad2d.default, aten.replication_pad2d.default), _pad),
    aten.batch_norm.default: _batch_norm,
    **dict.fromkeys(CONVOLUTIONS, _convolution),
}
