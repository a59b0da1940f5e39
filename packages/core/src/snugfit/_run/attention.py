"""Torch's attention, in a plan whose sizes change from call to call.

Where torch prefers cuDNN's kernels, each new shape must first be set up. On an H100 that takes 56 ms for the
forward pass, as long again in the thread that runs it a second time, and 67 ms for the backward pass. So a
shape takes torch's next fused kernel, until it has run for so long that cuDNN would have paid for itself.
The price of cuDNN's call covers that kernel too.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from snugfit._graph.layouts import attention_backend, attention_result
from snugfit._hardware.settings import Settings
from snugfit._operators.values import OpCall, TensorMetadata, has_strides, instances, substitute
from snugfit._python.switches import Switch
from snugfit._sizes.symbols import current_values

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_NO_CUDNN = Switch(
    torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp, lambda _: False
)
# The forward flops after which each has lost what the set-up takes: in inference, and in training.
_PAYS_OFF_FLOPS = {"flash": (4e13, 4e13), "efficient": (4e13, 1.2e13)}
# The efficient kernel needs more memory for wider heads.
_WIDEST_HEAD, _MOST_SHAPES = 128, 256


@dataclass
class _Shape:
    calls_without_cudnn: float = 0


def attention_in_range(*args: Any, **kwargs: Any) -> Any:
    if not (current_values() and args[0].is_cuda):
        return ATTENTION(*args, **kwargs)
    call = OpCall(ATTENTION, *substitute((args, kwargs), torch.Tensor, TensorMetadata.of))
    tensors = instances((args, kwargs), torch.Tensor)
    wanted = tuple(each.requires_grad and torch.is_grad_enabled() for each in tensors)
    if (shape := _shape(call, wanted, Settings.now())).calls_without_cudnn < 1:
        return ATTENTION(*args, **kwargs)
    shape.calls_without_cudnn -= 1
    hold = _NO_CUDNN.hold()
    try:
        return ATTENTION(*args, **kwargs)
    finally:
        hold.end()


@lru_cache(maxsize=_MOST_SHAPES)
def _shape(call: OpCall, wanted: tuple[bool, ...], settings: Settings) -> _Shape:
    query, key, value = call.inputs[:3]
    # Each kernel draws its dropout in its own way.
    if call["dropout_p"] or settings.deterministic or max(query.shape[-1], value.shape[-1]) > _WIDEST_HEAD:
        return _Shape()
    if attention_backend(call, wanted) != "cudnn":
        return _Shape()
    planned = attention_result(call, query._replace(shape=(*query.shape[:-1], value.shape[-1])), wanted)
    hold = _NO_CUDNN.hold()
    try:
        other, result = attention_backend(call, wanted), attention_result(call, planned, wanted)
    except RuntimeError:  # The user has left no other kernel on.
        return _Shape()
    finally:
        hold.end()
    flops = (query.numel + planned.numel) * key.shape[-2] * (1 if call["is_causal"] else 2)
    return _Shape(
        _PAYS_OFF_FLOPS.get(other, (0, 0))[any(wanted)] / flops * has_strides(planned, result.stride)
    )
