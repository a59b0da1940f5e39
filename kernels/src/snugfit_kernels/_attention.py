"""The operator `snugfit::attention`, and the memory that a call of it needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._problem import check_operands, output_strides, signature_of
from ._routing import choose_route

# Not torch.library.custom_op, which wraps every call in more layers of Python.
_LIBRARY = torch.library.Library("snugfit", "FRAGMENT")
_LIBRARY.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor[] biases, Tensor? keep,"
    " float fill, float scale) -> Tensor",
    # The workspace depends on strides, so a compiler has to keep those that were planned for.
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    biases: list[Tensor],
    keep: Tensor | None,
    fill: float,
    scale: float,
) -> Tensor:
    """Compute `softmax(where(keep, query @ key.mT * scale + sum(biases), fill)) @ value`, scores unstored.

    `query` is (..., Lq, D), `key` (..., Lk, D) and `value` (..., Lk, Dv), with any strides and batch axes
    that broadcast. Up to two floating `biases` and the boolean `keep` broadcast against the scores.
    The result is (..., Lq, Dv). From rank 4 on it lies in memory as (..., Lq, H, Dv), so that merging
    the heads is a view; below that it is contiguous. There is no backward.
    """
    result: Tensor = torch.ops.snugfit.attention.default(query, key, value, biases, keep, fill, scale)
    return result


def attention_workspace(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    biases: Sequence[Tensor],
    keep: Tensor | None,
    device_type: str,
    *,
    fill: float | None = None,
) -> int:
    """The peak bytes that `attention` allocates on `device_type` beyond its output.

    Only shapes, strides and dtypes are read, so meta tensors will do and no GPU is needed. The answer holds
    for every `fill`; with a `keep` on the CPU, naming the `fill` can make it smaller.
    """
    signature, threads = signature_of(query, key, value, biases, keep), torch.get_num_threads()
    # A route depends on the fill only through whether it swallows the scores: -inf does, and 0 does not.
    fills = (-torch.inf, 0.0) if fill is None and keep is not None else (fill or 0.0,)
    return max(choose_route(signature, device_type, each, threads).workspace_bytes for each in fills)


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    biases: list[Tensor],
    keep: Tensor | None,
    fill: float,
    scale: float,
) -> Tensor:
    tensors = [query, key, value, *biases] if keep is None else [query, key, value, *biases, keep]
    device = _common_device(tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise NotImplementedError(
            "attention has no backward, and an input requires a gradient. "
            "Call it under torch.no_grad(), or use attention_twin."
        )
    signature = signature_of(query, key, value, biases, keep)
    route = choose_route(signature, device.type, fill, torch.get_num_threads())
    if torch.is_autocast_enabled(device.type):  # the operands' dtypes are final
        with torch.autocast(device.type, enabled=False):
            return route.run(query, key, value, biases, keep, fill, scale)
    return route.run(query, key, value, biases, keep, fill, scale)


def _fake(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    biases: list[Tensor],
    keep: Tensor | None,
    fill: float,
    scale: float,
) -> Tensor:
    _common_device([query, key, value, *biases] if keep is None else [query, key, value, *biases, keep])
    shape = check_operands(signature_of(query, key, value, biases, keep))
    return query.new_empty_strided(shape, output_strides(shape))


def _common_device(tensors: list[Tensor]) -> torch.device:
    device = tensors[0].device
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"attention needs its operands on one device, got {device} and {tensor.device}.")
    return device


_LIBRARY.impl("attention", _run, "CompositeExplicitAutograd")
torch.library.register_fake("snugfit::attention", _fake, lib=_LIBRARY)
