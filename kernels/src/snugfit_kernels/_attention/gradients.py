"""The operators that attention's backward is made of. Each makes one pass over the scores.

`saved` is empty, or three tensors that spare the Triton kernels a pass over each row of scores:

- for the query's gradient, the results of `attention_with_statistics`: the output, each row's highest
  score, and the base-2 logarithm of its sum of weights. Their sum, the logsumexp, would not do: a large
  mask swallows the logarithm;
- for the others, the offsets that the query's gradient returns, and the same two statistics.

The gradients of query, key and value have the result's batch axes, and lie in memory as it does. With
`wide`, a gradient of half precision is returned as float32.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit_kernels._attention.problem import (
    Arguments,
    Layout,
    Signature,
    Wanted,
    check_operands,
    dense_layout,
    layout_of,
    output_strides,
    signature_of,
)
from snugfit_kernels._attention.routes.blockwise_gradients import BlockwiseGradient
from snugfit_kernels._attention.routes.tiled import has_kernel
from snugfit_kernels._attention.routes.tiled_gradients import TritonGradient
from snugfit_kernels._attention.routing import Target, choose_gradient_route, choose_statistics_route
from snugfit_kernels._common.operator import define
from snugfit_kernels._common.sizes import wide_dtype
from snugfit_kernels._common.switch import uses_triton

_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor[] biases, Tensor? keep"
_BACKWARD = f"Tensor gradient, {_OPERANDS}, Tensor[] saved, float fill, float scale"


def saves_statistics(query: Any, value: Any, biases: Sequence[Any], device_type: str) -> bool:
    """Whether the gradients of this call are faster with `saved` tensors. Only shapes and dtypes are read."""
    widest = max(query.shape[-1], value.shape[-1])
    return uses_triton(device_type) and has_kernel(query.dtype, widest, [bias.dtype for bias in biases])


def statistics_workspace(signature: Signature, device_type: str) -> int:
    return choose_statistics_route(signature, Target.now(device_type)).workspace_bytes


def gradient_workspace(wanted: Wanted, wide: bool, operands: Sequence[Any], device_type: str) -> int:
    """The peak bytes beyond the outputs. `operands` are the operator's tensors, up to `saved`."""
    route = _plan(*_layouts(operands), wanted, wide, Target.now(device_type))[1]
    return 0 if route is None else route.workspace_bytes


def _layouts(operands: Sequence[Any]) -> tuple[Signature, tuple[Layout, ...]]:
    return signature_of(*operands[1:6]), (layout_of(operands[0]), *map(layout_of, operands[6]))


def _output_layouts(
    signature: Signature, given: Sequence[Layout], wanted: Wanted, wide: bool
) -> list[Layout]:
    """Also checks the result's gradient and the saved tensors, which are `given`."""
    shape, (key, _, dtype) = check_operands(signature), signature[1]
    column = ((*shape[:-1], 1), torch.float32)
    expected = [(shape, dtype), (shape, dtype) if wanted is Wanted.QUERY else column, column, column]
    if (found := [(tuple(each[0]), each[2]) for each in given]) not in (expected[:1], expected):
        raise ValueError(f"attention's backward needs a gradient and saved tensors {expected}, got {found}.")
    if wanted < Wanted.QUERY:
        sizes, _, dtype = signature[3][wanted]
        return [dense_layout(tuple(sizes), wide_dtype(dtype) if wide else dtype)]
    if wanted is Wanted.QUERY:
        sizes = (*shape[:-1], key[-1])
        return [(sizes, output_strides(sizes), dtype), dense_layout(*column)]
    shapes = [(*shape[:-2], key[-2], width) for width in (key[-1], shape[-1])]
    return [(each, output_strides(each), wide_dtype(dtype) if wide else dtype) for each in shapes]


@functools.lru_cache(maxsize=4096)
def _plan(
    signature: Signature, given: tuple[Layout, ...], wanted: Wanted, wide: bool, target: Target
) -> tuple[list[Layout], TritonGradient | BlockwiseGradient | None]:
    outputs = _output_layouts(signature, given, wanted, wide)
    extras = (*given, *outputs)
    return outputs, choose_gradient_route(signature, extras, wanted, len(given) > 1, target)


def _new(like: Tensor, layouts: Sequence[Layout]) -> tuple[Tensor, ...]:
    return tuple([like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts])


def _run(wanted: Wanted, wide: bool, operands: Sequence[Any]) -> tuple[Tensor, ...]:
    gradient, *tensors, saved, fill, scale = operands
    layouts, route = _plan(*_layouts(operands), wanted, wide, Target.now(gradient.device.type))
    outputs = _new(gradient, layouts)
    if route is None:
        return tuple(each.zero_() for each in outputs)
    route.run(gradient, Arguments._make([*tensors, fill, scale]), saved, outputs)
    return outputs


def _fake(wanted: Wanted, wide: bool, operands: Sequence[Any]) -> tuple[Tensor, ...]:
    return _new(operands[0], _output_layouts(*_layouts(operands), wanted, wide))


def _bias(index: int, biases: Sequence[Tensor]) -> Wanted:
    if not 0 <= index < len(biases):
        raise IndexError(
            f"attention has {len(biases)} biases, and the gradient of number {index} was asked for."
        )
    return Wanted(index)


def _run_with_statistics(*operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    query = operands[0]
    route = choose_statistics_route(signature_of(*operands[:5]), Target.now(query.device.type))
    shape = (*route.problem.output_shape[:-1], 1)
    statistics = query.new_empty(shape, dtype=torch.float32), query.new_empty(shape, dtype=torch.float32)
    return route.run(Arguments(*operands), statistics), *statistics


def _fake_with_statistics(*operands: Any) -> tuple[Tensor, ...]:
    shape = check_operands(signature_of(*operands[:5]))
    column = dense_layout((*shape[:-1], 1), torch.float32)
    return _new(operands[0], [(shape, output_strides(shape), operands[0].dtype), column, column])


define(
    f"attention_with_statistics({_OPERANDS}, float fill, float scale) -> (Tensor, Tensor, Tensor)",
    _run_with_statistics,
    _fake_with_statistics,
)
define(
    f"attention_query_gradient({_BACKWARD}) -> (Tensor, Tensor)",
    lambda *given: _run(Wanted.QUERY, False, given),
    lambda *given: _fake(Wanted.QUERY, False, given),
)
define(
    f"attention_key_value_gradients({_BACKWARD}, bool wide) -> (Tensor, Tensor)",
    lambda *given: _run(Wanted.KEY_AND_VALUE, given[-1], given[:-1]),
    lambda *given: _fake(Wanted.KEY_AND_VALUE, given[-1], given[:-1]),
)
define(
    f"attention_bias_gradient({_BACKWARD}, int index, bool wide) -> Tensor",
    lambda *given: _run(_bias(given[-2], given[4]), given[-1], given[:-2])[0],
    lambda *given: _fake(_bias(given[-2], given[4]), given[-1], given[:-2])[0],
)


def pull_back(
    call: Any, gradient: Any, operands: Sequence[Any], saved: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """The gradients of query, key, value and each bias, where `wanted`; the first three are not yet summed
    over the axes that they broadcast along. `call(operator, *arguments)` runs an operator or records it."""
    ours, tensors, numbers = torch.ops.snugfit, (gradient, *operands[:5]), operands[5:]
    for_query = for_key = for_value = None
    if wanted[0] or saved:
        for_query, offsets = call(ours.attention_query_gradient.default, *tensors, list(saved), *numbers)
        saved = saved and [offsets, *saved[1:]]
    shared = (*tensors, list(saved), *numbers)
    for_biases = [
        call(ours.attention_bias_gradient.default, *shared, index, False) if want else None
        for index, want in enumerate(wanted[3:])
    ]
    if wanted[1] or wanted[2]:
        for_key, for_value = call(ours.attention_key_value_gradients.default, *shared, False)
    found = [for_query, for_key, for_value, *for_biases]
    return [each if want else None for each, want in zip(found, wanted, strict=True)]
