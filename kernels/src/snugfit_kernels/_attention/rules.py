"""Attention's axes, costs and derivative. It divides by batch, head and query: a piece needs all its keys."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch

from snugfit.plugin import (
    Along,
    Axis,
    Cost,
    Derivative,
    OpCall,
    Part,
    Rates,
    Reduction,
    TensorMetadata,
    results_of,
)
from snugfit_kernels._attention.gradients import (
    gradient_workspace,
    pull_back,
    saves_statistics,
    statistics_workspace,
)
from snugfit_kernels._attention.operator import attention_workspace
from snugfit_kernels._attention.problem import Wanted, signature_of
from snugfit_kernels._common.rules import BLOCK_LAUNCHES, Rules, again, moving_seconds, on_meta
from snugfit_kernels._common.sizes import HALF_DTYPES

aten, ours = torch.ops.aten, torch.ops.snugfit


# Blocks make about ten passes over their scores, which stay in the cache.
_BLOCK_BYTES_A_SCORE = 16
_WANTED = {
    ours.attention_query_gradient.default: Wanted.QUERY,
    ours.attention_key_value_gradients.default: Wanted.KEY_AND_VALUE,
}


def _broadcast(tensor: TensorMetadata, from_end: int) -> Along | None:
    dim = tensor.ndim + from_end
    return Along(dim) if dim >= 0 and tensor.shape[dim] != 1 else None


def _of_scores(call: OpCall, result: TensorMetadata) -> Iterator[tuple[int, int, list[Along | None]]]:
    """For each batch axis and the queries: its place from the end, its size, and where the inputs have it."""
    key = 2 if "gradient" in call.named() else 1
    for from_end in range(-result.ndim, -1):
        places = [_broadcast(tensor, from_end) for tensor in call.inputs]
        if from_end == -2:
            places[key : key + 2] = None, None
        yield from_end, result.shape[from_end], places


def _by_query(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for from_end, size, places in _of_scores(call, output):
        yield Axis(size, places, Along(output.ndim + from_end))


def _by_key(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for from_end, size, places in _of_scores(call, call["gradient"]):
        own = Along(output.ndim + from_end)
        yield _added_up(call, size, places) if from_end == -2 else Axis(size, places, own)


def _by_bias(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for from_end, size, places in _of_scores(call, call["gradient"]):
        own = _broadcast(output, from_end)
        yield _added_up(call, size, places) if own is None else Axis(size, places, own)


def _added_up(call: OpCall, size: int, places: list[Along | None]) -> Axis:
    outputs = results_of(call)

    def apply(emit: Any, named: dict[str, Any], part: Part) -> Any:
        found = again(emit, call.op, named, wide=True)
        return found if len(outputs) > 1 else (found,)

    def merge(emit: Any, state: Sequence[Any], pieces: Sequence[Any]) -> None:
        for total, piece in zip(state, pieces, strict=True):
            emit(aten.add_.Tensor, total, piece)

    def finish(emit: Any, state: Sequence[Any]) -> Any:
        results = tuple(
            emit(aten._to_copy.default, total, dtype=output.dtype) if output.dtype in HALF_DTYPES else total
            for total, output in zip(state, outputs, strict=True)
        )
        return results if len(outputs) > 1 else results[0]

    state = [(each._replace(dtype=torch.promote_types(each.dtype, torch.float32)), 0.0) for each in outputs]
    return Axis(size, places, None, apply, Reduction(state, merge, finish))


def _work_seconds(result: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    """The softmax costs the same for any head width, so it weighs most on narrow heads."""
    rows, width = result.shape[-2:]
    busy = rates.busy_share(result.numel // max(rows * width, 1), rows, rates.tile)
    is_half = result.dtype in HALF_DTYPES
    # In float32: twice torch's rate on an H100, but never more than three tf32 products allow.
    wide = 2 * rates.fp32_attention_share * rates.fp32_flops
    wide = min(wide, rates.half_flops / 12) if result.device.type == "cuda" else wide
    rate = rates.half_flops * min(width / 118, 0.85) if is_half else wide
    return max(flops / max(rate * busy, 1), moving, 3 * rates.launch_seconds)


def _forward_cost(call: OpCall, result: TensorMetadata, rates: Rates) -> Cost:
    query, key, value, biases, keep, fill, _ = on_meta(list(call.named().values()))
    if call.op is ours.attention.default:
        size = attention_workspace(query, key, value, biases, keep, result.device.type, fill=fill)
    else:
        size = statistics_workspace(signature_of(query, key, value, biases, keep), result.device.type)
    flops = 2 * math.prod(result.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    work = _work_seconds(result, rates, flops, moving_seconds(call, rates, size))
    return Cost(flops, size, rates.kernel_seconds(work), is_uneven=True)


def _gradient_cost(call: OpCall, result: TensorMetadata, rates: Rates) -> Cost:
    """Two products make the scores and their gradient, and one more each gradient but a bias's."""
    named = call.named()
    wanted = _WANTED[call.op] if call.op in _WANTED else Wanted(named["index"])
    size = gradient_workspace(
        wanted, named.get("wide", False), on_meta(list(named.values())), result.device.type
    )
    (keys, head), value = named["key"].shape[-2:], named["value"].shape[-1]
    scores = math.prod(named["gradient"].shape[:-1]) * keys
    flops = (
        2 * scores * (head + value + {Wanted.QUERY: head, Wanted.KEY_AND_VALUE: head + value}.get(wanted, 0))
    )
    moving = moving_seconds(call, rates, size)
    if named["saved"]:  # The kernels are taken to keep the forward's rate.
        work = _work_seconds(named["gradient"], rates, flops, moving)
    else:
        passes = scores * _BLOCK_BYTES_A_SCORE / rates.bytes_per_second
        work = flops / rates.fp32_flops + passes + moving + BLOCK_LAUNCHES * rates.launch_seconds
    return Cost(flops, size, rates.kernel_seconds(work), is_uneven=True)


def _derivative(call: OpCall) -> Derivative:
    saves = saves_statistics(call["query"], call["value"], call["biases"], call["query"].device.type)

    def statistics(emit: Any, named: dict[str, Any]) -> Any:
        return again(emit, ours.attention_with_statistics.default, named) if saves else ()

    def forward(emit: Any, named: dict[str, Any]) -> tuple[Any, Any]:
        saved = statistics(emit, named)
        return saved[0] if saved else again(emit, call.op, named), saved

    def backward(
        emit: Any, named: dict[str, Any], saved: Any, cotangents: Any, wanted: Any, as_autograd: bool = False
    ) -> list[Any]:
        """Autograd saves only the operands. Python then holds all that it makes to the end, wanted or not."""
        saved, held = statistics(emit, named) if as_autograd else saved, list[Any]()

        def record(*arguments: Any) -> Any:
            found = emit(*arguments)
            held.extend(found if isinstance(found, tuple) else [found])
            return found

        found = pull_back(
            record, cotangents[0], list(named.values()), saved, wanted[: 3 + len(named["biases"])]
        )
        for node in (*saved, *held) if as_autograd else ():
            emit(aten._assert_tensor_metadata.default, node)
        pairs = zip_longest(found, call.inputs)
        return [each and _sum_to(emit, each, value.shape) for each, value in pairs]

    return Derivative(backward, forward, Derivative(partial(backward, as_autograd=True)))


def _sum_to(emit: Any, node: Any, shape: tuple[int, ...]) -> Any:
    full = emit.value(node).shape
    padded = (1,) * (len(full) - len(shape)) + shape
    if dims := [dim for dim, size in enumerate(full) if size != padded[dim]]:
        node = emit(aten.sum.dim_IntList, node, dims, True)
    return node if emit.value(node).shape == shape else emit(aten.reshape.default, node, list(shape))


RULES = {
    ours.attention.default: Rules(_by_query, _forward_cost, _derivative),
    ours.attention_with_statistics.default: Rules(_by_query, _forward_cost),
    ours.attention_query_gradient.default: Rules(_by_query, _gradient_cost),
    ours.attention_key_value_gradients.default: Rules(_by_key, _gradient_cost),
    ours.attention_bias_gradient.default: Rules(_by_bias, _gradient_cost),
}
