"""The operator `snugfit::attention`, and the memory that a call of it needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit_kernels._attention.gradients import pull_back, saves_statistics
from snugfit_kernels._attention.problem import Arguments, check_operands, output_strides, signature_of
from snugfit_kernels._attention.routing import Target, choose_route
from snugfit_kernels._common.operator import LIBRARY, common_device, define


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
    the heads is a view; below that it is contiguous. Autograd differentiates it once.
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
    signature, target = signature_of(query, key, value, biases, keep), Target.now(device_type)
    # A route depends on the fill only through whether it swallows the scores: -inf does, and 0 does not.
    fills = (-torch.inf, 0.0) if fill is None and keep is not None else (fill or 0.0,)
    return max(choose_route(signature, each, target).workspace_bytes for each in fills)


def _run(*given: Any) -> Tensor:
    route = choose_route(signature_of(*given[:5]), given[5], Target.now(given[0].device.type))
    return route.run(Arguments(*given))


def _fake(query: Tensor, key: Tensor, value: Tensor, biases: list[Tensor], keep: Any, *_: float) -> Tensor:
    common_device("attention", [query, key, value, *biases, *([] if keep is None else [keep])])
    shape = check_operands(signature_of(query, key, value, biases, keep))
    return query.new_empty_strided(shape, output_strides(shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    query, key, value, biases, keep, *ctx.numbers = inputs
    ctx.save_for_backward(query, key, value, keep, *biases)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "snugfit::attention has no double backward, and create_graph=True asks for one. "
            "Use attention_twin."
        )
    query, key, value, keep, *biases = ctx.saved_tensors
    operands, saved = (query, key, value, biases, keep, *ctx.numbers), ()
    if saves_statistics(query, value, biases, query.device.type):
        saved = torch.ops.snugfit.attention_with_statistics.default(*operands)
    wanted = [*ctx.needs_input_grad[:3], *ctx.needs_input_grad[3]]
    found = pull_back(lambda op, *arguments: op(*arguments), gradient, operands, saved, wanted)
    # Autograd itself sums a gradient over the axes that its tensor broadcasts along.
    return *found[:3], found[3:], None, None, None


define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor[] biases, Tensor? keep,"
    " float fill, float scale) -> Tensor",
    _run,
    _fake,
)
torch.library.register_autograd("snugfit::attention", _backward, setup_context=_save, lib=LIBRARY)
