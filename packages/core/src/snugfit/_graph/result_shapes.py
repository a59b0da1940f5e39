"""The shapes of results, for operators whose meta kernel pins symbols or is slow with them.

A rule compares the lengths that the kernel would, so that a call which it refuses meets no plan's conditions.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from snugfit._graph.elementwise import is_iterated
from snugfit._operators.values import OpCall, TensorMetadata, operators
from snugfit._sizes.arithmetic import common_shape

Shape = tuple[int, ...]


def result_shapes(call: OpCall, known: Sequence[TensorMetadata]) -> list[Shape] | None:
    """`known` has the results at the present sizes. None where the kernel is to be asked."""
    rule = _RULES.get(call.op) or (_broadcast if is_iterated(call.op) and call.inputs else None)
    return rule(call, known) if rule else None


def _same(*shapes: Sequence[int]) -> None:
    if any(tuple(each) != tuple(shapes[0]) for each in shapes):
        raise ValueError(f"{shapes} differ")


def _broadcast(call: OpCall, known: Sequence[TensorMetadata]) -> list[Shape]:
    return [common_shape(*(each.shape for each in call.inputs))]


def _class_loss(call: OpCall, known: Sequence[TensorMetadata]) -> list[Shape]:
    scores, target, weight = call["self"].shape, call["target"], call["weight"]
    at = int(len(scores) > 1)
    places = (*scores[:at], *scores[at + 1 :])
    _same(target.shape, scores if target.dtype.is_floating_point else places)
    _same(scores[at : at + 1], *([weight.shape] if weight else ()))
    return [places if each.ndim else () for each in known]


def _group_norm(call: OpCall, known: Sequence[TensorMetadata]) -> list[Shape]:
    shape = call.inputs[0].shape
    _same(shape[1:2], *(each.shape for each in call.inputs[1:]))
    _same((shape[1] % call["num_groups"],), (0,))
    return [shape]


def _pool(rank: int, call: OpCall, known: Sequence[TensorMetadata]) -> list[Shape] | None:
    named, shape = call.named(), call.inputs[0].shape
    if named["ceil_mode"]:
        return None
    window, padding = named["kernel_size"], named["padding"]
    options = window, named["stride"] or window, padding, named.get("dilation", 1)
    per_side = (
        [each] * rank if isinstance(each, int) else list(each) * (rank // len(each)) for each in options
    )
    sides = [
        (length + 2 * pad - dilation * (size - 1) - 1) // stride + 1
        for length, size, stride, pad, dilation in zip(shape[-rank:], *per_side, strict=True)
    ]
    return [(*shape[:-rank], *sides)] * len(known)


def _recurrent(call: OpCall, known: Sequence[TensorMetadata]) -> list[Shape]:
    source, states = call.inputs[0].shape, [each.shape for each in call.inputs[1 : len(known)]]
    _same((source[not call["batch_first"]],), *(each[1:2] for each in states))
    return [(*source[:2], known[0].shape[2]), *states]


def _upsample_backward(call: OpCall, known: Sequence[TensorMetadata]) -> list[Shape]:
    _same(call.inputs[0].shape, (*call["input_size"][:2], *call["output_size"]))
    return [tuple(call["input_size"])]


_UPSAMPLINGS = (
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
_RULES: dict[Any, Callable[[OpCall, Sequence[TensorMetadata]], list[Shape] | None]] = {
    **dict.fromkeys(
        operators("cross_entropy_loss.default nll_loss.default nll_loss_nd.default nll_loss_forward.default"),
        _class_loss,
    ),
    **dict.fromkeys(
        operators(" ".join(f"{x}_backward.default" for x in _UPSAMPLINGS.split())), _upsample_backward
    ),
    **{
        op: partial(_pool, n)
        for n in (1, 2, 3)
        for op in operators(f"max_pool{n}d.default max_pool{n}d_with_indices.default avg_pool{n}d.default")
    },
    **dict.fromkeys(operators("group_norm.default"), _group_norm),
    **dict.fromkeys(operators("lstm.input gru.input rnn_tanh.input rnn_relu.input"), _recurrent),
}
